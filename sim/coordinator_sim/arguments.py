"""Finds a step that changes an argument in place. A replay skips the step, and so loses the change."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

from coordinator import Turn

_Container: TypeAlias = dict[Any, Any] | list[Any] | tuple[Any, ...]
_Snapshot: TypeAlias = list[tuple[_Container, list[Any]]]
"""Each container inside a value, with what it held. Identity tells which of them belong to `turn.state`."""

_Scalar = str | int | float | None


class WrappedTurn(Turn):
    """The same turn as the one that it is given, whose fields it shares, with some methods overridden."""

    __slots__ = ("_turn",)

    def __init__(self, turn: Turn) -> None:
        self._turn, self.__dict__ = turn, vars(turn)


class WatchedTurn(WrappedTurn):
    """A turn that calls `on_change(step, argument)` when a step ends with an argument changed.

    It adds no checkpoint, so it does not alter the schedule.
    """

    __slots__ = ("_on_change",)

    def __init__(self, turn: Turn, on_change: Callable[[str, str], object]) -> None:
        super().__init__(turn)
        self._on_change = on_change

    async def step(self, name: str, fn: Any, *args: object, **options: Any) -> Any:
        snapshots = {label: _snapshot(value) for label, value in _arguments(fn, args)}
        json_only = {label: snapshot for label, snapshot in snapshots.items() if _is_json(snapshot)}
        try:
            return await self._turn.step(name, fn, *args, **options)
        finally:
            for label, snapshot in json_only.items():
                changed = {id(part) for part, held in snapshot if not _holds(part, held)}
                # Reading `turn.state` makes the turn save it, so it is read only when something changed.
                if changed and changed - {id(part) for part, _ in _snapshot(self._turn.state)}:
                    self._on_change(name, label)


def _arguments(fn: object, args: tuple[object, ...]) -> Iterator[tuple[str, object]]:
    """All that `fn` is called with, under the labels that its author would use."""
    if isinstance(fn, partial):
        args = (*fn.args, *args)
        yield from ((repr(keyword), value) for keyword, value in fn.keywords.items())
    yield from ((str(position), value) for position, value in enumerate(args, 1))


def _items(part: _Container) -> list[Any]:
    return [*part, *part.values()] if isinstance(part, dict) else list(part)


def _snapshot(value: object) -> _Snapshot:
    found: dict[int, tuple[_Container, list[Any]]] = {}
    pending = [value]
    while pending:
        part = pending.pop()
        if isinstance(part, dict | list | tuple) and id(part) not in found:
            found[id(part)] = part, (items := _items(part))
            pending += items
    return list(found.values())


def _is_json(snapshot: _Snapshot) -> bool:
    return all(isinstance(item, _Scalar | dict | list | tuple) for _, held in snapshot for item in held)


def _holds(part: _Container, held: list[Any]) -> bool:
    items = _items(part)
    return len(items) == len(held) and all(
        new is old or (type(new) is type(old) and isinstance(old, _Scalar) and new == old)
        for new, old in zip(items, held, strict=True)
    )
