"""Refusing what a crash would break: a recorded call in a node, and a `once` tool outside its step."""

import contextvars
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler

from ... import InvalidInput, Turn

is_in_node: contextvars.ContextVar[bool] = contextvars.ContextVar("is_in_node", default=False)
"""Inside the graph, and not inside a tool's step."""
is_in_once_step: contextvars.ContextVar[bool] = contextvars.ContextVar("is_in_once_step", default=False)

_NOT_FOR_NODES = ("ask", "call", "now", "post", "sleep", "spawn", "step", "take", "tell", "append", "compact")


class OnceGuard(BaseCallbackHandler):
    """Only the copies in a `ToolNode` make steps, but a callback sees the tool however it is reached."""

    run_inline = raise_error = True
    ignore_chain = ignore_chat_model = ignore_llm = True

    def __init__(self, once: frozenset[str]) -> None:
        self._once = once

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **_: Any) -> None:
        if serialized["name"] in self._once and not is_in_once_step.get():
            raise InvalidInput(
                f"{serialized['name']!r} is marked once, and a crash would repeat this call; let a ToolNode "
                "that is a node make it, with its own tool and with awrap_tool_call if it has a wrapper"
            )


def guarded(turn: Turn) -> Turn:
    """The turn, for the graph's context. A replay would never find the calls that a finished node made."""

    def outside_nodes(name: str, method: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        if is_in_node.get():
            raise InvalidInput(
                f"turn.{name} is inside a node, which a replay would skip; move it into a tool"
            )
        return method(*args, **keywords)

    twin = copy.copy(turn)
    for name in _NOT_FOR_NODES:
        setattr(twin, name, partial(outside_nodes, name, getattr(turn, name)))
    return twin
