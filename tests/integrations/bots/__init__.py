"""One shop assistant, written in each framework as its users would. Each module has

    make(client, act, *, instructions=..., context=..., **options) -> Agent

which returns `as_agent("support", ...)` with those options. `client` is an `AsyncOpenAI`, `instructions` may
be an async function, and `context` makes the dependencies or the context. Each tool takes an `order: int`,
and returns `await act(its name, order)`:

    look_up    is plain
    charge     is marked `once`
    refund     needs approval, and asks `{"tool": "refund", "arguments": {"order": ...}}`
    whoami     passes the session's id, from its dependencies or context, in place of the order
"""

from importlib import import_module

FRAMEWORKS = ["pydantic_ai", "openai_agents", "langgraph"]


def make(framework, *args, **options):
    return import_module(f"{__name__}.{framework}").make(*args, **options)
