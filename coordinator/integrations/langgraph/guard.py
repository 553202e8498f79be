"""Refusing what a crash would break: a recorded call in a node, and a `once` tool outside its step."""

import contextvars
from typing import Any, cast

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
    return cast("Turn", _GuardedTurn(turn))


class _GuardedTurn:
    """The turn, for the graph's context. A replay would never find the calls that a finished node made."""

    _turn: Turn

    def __init__(self, turn: Turn) -> None:
        vars(self)["_turn"] = turn

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Turn  # The context's schema may check.

    def __getattr__(self, name: str) -> object:
        if name in _NOT_FOR_NODES and is_in_node.get():
            raise InvalidInput(
                f"turn.{name} is inside a node, which a replay would skip; move it into a tool"
            )
        return getattr(object.__getattribute__(self, "_turn"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._turn, name, value)
