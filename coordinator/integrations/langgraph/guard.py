"""Keeping recorded calls out of nodes."""

import contextvars
from typing import cast

from ... import InvalidInput, Turn

is_in_node: contextvars.ContextVar[bool] = contextvars.ContextVar("is_in_node", default=False)
"""Inside the graph, and not inside a tool's step."""

_NOT_FOR_NODES = ("ask", "call", "now", "post", "sleep", "spawn", "step", "take", "tell", "append", "compact")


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
