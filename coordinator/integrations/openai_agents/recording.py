"""Steps that carry their changes to the SDK's context with them.

The SDK invites tools to write to `ctx.context`. A replay makes a new context and skips those tools, so each
step stores the fields that differ from when the last step ended, and a replay sets them again. Measuring
from the last end, and not from the step's own start, keeps parallel steps right: a replay hands back ends
in their first order, so after each the context is as it then was.
"""

import dataclasses
from collections.abc import Awaitable, Callable
from copy import deepcopy
from typing import Any, TypeAlias

import attrs

from coordinator_storage.values import Json

from ... import Turn
from .._shared import is_in_step, logger
from .values import is_data, pack, unpack

Work: TypeAlias = Callable[[], Awaitable[Json]]

_MARK = "openai_agents"
"""Tells our own record from a value that `run_turn` was given in its place."""


def _fields_of(context: Any) -> dict[str, object]:
    if isinstance(context, dict):
        return {name: value for name, value in context.items() if type(name) is str}
    fields = dict(getattr(context, "__dict__", {}))
    if dataclasses.is_dataclass(context):  # These two may have slots.
        fields |= {it.name: getattr(context, it.name, None) for it in dataclasses.fields(context)}
    elif attrs.has(type(context)):
        fields |= {it.name: getattr(context, it.name, None) for it in attrs.fields(type(context))}
    return {name: value for name, value in fields.items() if not name.startswith("_")}


class Recording:
    def __init__(self, turn: Turn, context: Any) -> None:
        self.turn = turn
        self.is_in_chat = not is_in_step(turn)
        self._context = context
        self._seen = deepcopy(self._followed())

    def show(self, emit: Callable[..., None], *event: Json) -> None:
        """A run inside a step is no part of the chat, so its text must not mix with the answer."""
        if self.is_in_chat:
            emit(self.turn, *event)

    async def step(self, name: str, work: Work, *identity: Json, read: Callable[[Json], Any]) -> Any:
        """`read` turns what `work` returned into the value, at first as on replay."""
        return await self.around(name, work, identity, read, lambda inner: inner())

    async def around(
        self,
        name: str,
        work: Work,
        identity: tuple[Json, ...],
        read: Callable[[Json], Any],
        surround: Callable[[Work], Awaitable[Json]],
    ) -> Any:
        """Like `step`, but the step's body is `surround`, which runs the work and returns its record."""
        has_run = False

        async def record() -> Json:
            nonlocal has_run
            result, has_run = await work(), True
            changes = self._take_changes()
            return result if type(result) is str and not changes else {_MARK: result, "context": changes}

        stored = await self.turn.step(name, lambda *_: surround(record), *identity)
        if _is_ours(stored) and not has_run:
            self._apply(stored["context"])
        return value_of(stored, read)

    def _followed(self) -> dict[str, object]:
        """The coordinator follows `turn.state` itself, and stores less than a whole field to do so."""
        if not (fields := _fields_of(self._context).items()) or self._context is (state := self.turn.state):
            return {}
        in_state = {id(part) for part in (state, *state.values()) if isinstance(part, dict | list)}
        return {name: value for name, value in fields if id(value) not in in_state and is_data(value)}

    def _take_changes(self) -> dict[str, Json]:
        """Each field's packed value, or `None` for one that was deleted."""
        fields, before = self._followed(), self._seen
        changes: dict[str, Json] = dict.fromkeys(sorted(before.keys() - _fields_of(self._context).keys()))
        for name in changes:
            del before[name]
        for name, value in fields.items():
            if name in before and before[name] == value:
                continue
            before[name] = deepcopy(value)
            if packed := pack(value, type(self._context), name):
                changes[name] = packed
            else:
                logger.warning(
                    "a restart would lose the change to %r in the context of submission %r; "
                    "annotate that field with its type, or keep JSON in it",
                    *(name, self.turn.submission_id),
                )
        return changes

    def _apply(self, changes: dict[str, Json]) -> None:
        context = self._context
        for name, packed in changes.items():
            if packed is None:
                (context if isinstance(context, dict) else vars(context)).pop(name, None)
                self._seen.pop(name, None)
                continue
            value = unpack(packed, type(context), name)
            self._seen[name] = deepcopy(value)
            if isinstance(context, dict):
                context[name] = value
            else:
                object.__setattr__(context, name, value)  # A frozen context's list can change too.


def _is_ours(stored: Json) -> bool:
    return isinstance(stored, dict) and _MARK in stored


def value_of(stored: Json, read: Callable[[Json], Any]) -> Any:
    return read(stored[_MARK]) if _is_ours(stored) else stored
