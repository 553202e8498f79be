"""One run of an agent in a turn: what goes in, what joins it, and what is remembered of it."""

from collections.abc import Collection, Sequence
from functools import cache, partial
from typing import Any

import pydantic_ai
from pydantic_ai import FunctionToolset, UsageLimits
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import ReinjectSystemPrompt
from pydantic_ai.messages import ModelMessage, UserContent
from pydantic_ai.toolsets import CombinedToolset

from coordinator_storage.values import Json

from ... import Agent, InvalidInput, Route, Turn
from .. import _shared
from .._shared import REMEMBERED_TURNS, Maker, Options
from . import failures, messages
from .engine import Durability
from .steps import Run, running

_NOTE = "pydantic_ai"


def as_agent(
    name: str,
    agent: AbstractAgent[Any, Any],
    *,
    deps: Maker | None = None,
    once: Collection[str] = (),
    remember: int = REMEMBERED_TURNS,
    ask_to: Route | None = None,
    rate: str | None = None,
    usage_limits: UsageLimits | None = None,
    **options: Any,
) -> Agent:
    """An `Agent` for `coordinator.aio.open_coordinator`, which answers each message with a pydantic-ai agent.

    A turn's result is the final output, as JSON. No finished model request or tool call is made again after
    a crash, and a call that needs approval waits for `session.answer(True)` or `hub.answer(id, True)`.

    deps: A function of the turn, plain or async, that makes the dependencies. It runs in each attempt.
    once: The names of the tools that a crash must not repeat. The model is told of a call that was cut short.
    remember: How many earlier turns the model sees.
    ask_to: Where approvals go, in place of the turn's `reply_to`. Then only `hub.answer` answers them.
    rate: The name of a `Rate`. Each model request waits for room in it, and a provider's 429 pauses it.
    usage_limits: pydantic-ai's limits, for each turn.

    Other options, such as `timeout` and `debounce`, are those of `Agent`.
    """
    shared = Options(once, remember, ask_to, rate)
    _shared.check_maker(deps, "deps")
    _check(agent, usage_limits)

    async def handler(turn: Turn) -> Json:
        _shared.require_asyncio("pydantic-ai")
        prompt = messages.prompt_of(turn.message)
        note = partial(messages.dump, [], [prompt], keeps_unanswered=not _has_hooks(agent))
        with _shared.remembering_if_cancelled(turn, shared, _NOTE, note):
            made = await _shared.make(deps, turn)
        return await _run(turn, agent, prompt, made, shared, usage_limits)

    return Agent(name, handler, **options)


async def run(
    turn: Turn,
    agent: AbstractAgent[Any, Any],
    prompt: str | Sequence[UserContent] | None = None,
    *,
    deps: Any = None,
    once: Collection[str] = (),
    remember: int = REMEMBERED_TURNS,
    ask_to: Route | None = None,
    rate: str | None = None,
    usage_limits: UsageLimits | None = None,
) -> Json:
    """In a handler, answer `prompt`, or else the turn's message, and return the agent's final output as JSON.

    `deps` are the dependencies themselves. The other options are those of `as_agent`.
    In a step or a tool, the run is no part of the chat: it has no memory, follow-ups or events.
    """
    _shared.require_asyncio("pydantic-ai")
    _check(agent, usage_limits)
    prompt = messages.prompt_of(turn.message) if prompt is None else prompt
    return await _run(turn, agent, prompt, deps, Options(once, remember, ask_to, rate), usage_limits)


def _check(agent: object, usage_limits: object) -> None:
    if not isinstance(agent, AbstractAgent):
        kind = type(agent)
        raise InvalidInput(f"the agent must be a pydantic_ai.Agent, not {kind.__module__}.{kind.__name__}")
    if not isinstance(usage_limits, UsageLimits | None):
        raise InvalidInput(f"usage_limits must be a UsageLimits(...), not {type(usage_limits).__name__}")


def _check_once(agent: AbstractAgent[Any, Any], once: frozenset[str]) -> None:
    """A misspelled name would leave its tool free to run twice. Only plain toolsets have fixed names."""
    toolsets, names = list(agent.toolsets), set[str]()
    while toolsets:
        toolset = toolsets.pop()
        if isinstance(toolset, CombinedToolset):
            toolsets += toolset.toolsets
        elif isinstance(toolset, FunctionToolset) and not any(it.prepare for it in toolset.tools.values()):
            names.update(toolset.tools)
        else:
            return
    if unknown := once - names:
        raise InvalidInput(f"once names {sorted(unknown)}, but the agent's tools are {sorted(names)}")


@cache
def _built_in_capabilities() -> frozenset[type]:
    return frozenset(map(type, pydantic_ai.Agent().root_capability.capabilities))


def _has_hooks(agent: AbstractAgent[Any, Any]) -> bool:
    """Any capability of the user's may be there to keep some messages from the model."""
    return not _built_in_capabilities().issuperset(map(type, agent.effective_root_capability.capabilities))


async def _run(
    turn: Turn,
    agent: AbstractAgent[Any, Any],
    prompt: str | Sequence[UserContent],
    deps: Any,
    options: Options,
    usage_limits: UsageLimits | None,
) -> Json:
    _check_once(agent, options.once)
    ours = Run.begin(turn, options)
    ours.unsent.append(prompt)
    said: list[ModelMessage] = []
    was_refused = False
    try:
        history = messages.load(await _shared.recall(turn, options, _NOTE)) if ours.is_chat else []
        with running(ours):
            async with agent.iter(
                prompt,
                message_history=history,
                deps=deps,
                usage_limits=usage_limits,
                run_id=ours.id,
                infer_name=False,
                capabilities=[ReinjectSystemPrompt(), Durability()],
            ) as theirs:
                try:
                    node: Any = theirs.next_node
                    while not agent.is_end_node(node):
                        if ours.is_chat and agent.is_model_request_node(node):
                            for message in await turn.take(messages.is_readable):
                                theirs.enqueue(*messages.content_of(message))
                                ours.unsent.append(messages.prompt_of(message))
                        node = await theirs.next(node)
                finally:
                    said = theirs.new_messages()
        if theirs.result is None:
            raise RuntimeError("the agent's run ended without a result")
        said = theirs.result.new_messages()
        return messages.to_json(theirs.result.output)
    except Exception as error:
        was_refused = turn.cancel_reason is None and not failures.is_outage(error)
        raise
    finally:
        if ours.is_chat:
            is_unjudged = bool(ours.unsent) and _has_hooks(agent)
            note = messages.dump(said, ours.unsent, keeps_unanswered=not (was_refused or is_unjudged))
            _shared.remember(turn, options, _NOTE, note)
