"""`turn.state`, and what each step changes in it.

A replay skips a finished step, so the step's changes are recorded with it. The state is a plain dict, so
they are found by comparing copies, whenever other code than last time may have been at it.

Whose a change is must be worked out, since code keeps references across an await. A step's own coroutine
reports each time that it is resumed and suspended, so what changes in between is the step's. Other code
is seen only when it asks for the state: the handler, its branches, and a step's tasks and threads. Then
a change goes to the last that asked, and to each step whose task or thread has ever asked. If none has
just asked, it goes to every step that is running. A change that no step records would be lost.
"""

import enum
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import TypeAlias

from coordinator_storage.errors import InvalidInput
from coordinator_storage.turns.changes import (
    SAME_ORDER,
    Change,
    Path,
    applied,
    change_of,
    describe,
    differences,
    merged,
    rebased,
    size_before,
)
from coordinator_storage.values import Cleaner, Json, Limits, dumps, loads

from .frames import Call

_Containers: TypeAlias = dict[Path, object]


class _Anyone(enum.Enum):
    ANYONE = enum.auto()


class TurnState:
    def __init__(self, stored: str | None, limits: Limits) -> None:
        self.is_used = False
        self.value: Json = None
        self._stored = stored or "{}"
        self._limits = limits
        self._seen: Json = None
        self._containers: _Containers = {}
        self._user: Call | _Anyone | None = _Anyone.ANYONE
        self._changed: dict[Call, dict[Path, Change]] = {}
        """For each running step, the parts that it changed."""
        self._mingled: set[Call] = set()
        """The running steps whose parts may hold the changes of other code too."""
        self._resumed: list[Call] = []
        """The steps whose coroutines are executing, the innermost last."""
        self._unseen: dict[Call, bool] = {}
        """The running steps whose tasks or threads may hold a reference, and whether it is a thread."""

    def load(self, step: Call | None = None) -> Json:
        """The state, for a thread, which may change it at any time."""
        self._note_unseen(step, is_thread=True)
        if not self.is_used:
            self.value, self._seen = loads(self._stored), loads(self._stored)
            self._containers = dict(_containers_in(self.value, ()))
            self.is_used = True
        self._user = _Anyone.ANYONE
        return self.value

    def use(self, step: Call | None) -> Json:
        """The state, for the code of this step, or with `None` for the handler's own."""
        self._pass_to(step)
        if not self._resumed:
            self._note_unseen(step, is_thread=False)
        return self.value

    def _note_unseen(self, step: Call | None, *, is_thread: bool) -> None:
        if step is not None and step in self._changed:
            self._unseen[step] = is_thread or self._unseen.get(step, False)

    def _pass_to(self, step: Call | None) -> None:
        if not self.is_used:
            self.load()
        elif step is not self._user and self._changed:
            self._compare()
        self._user = step

    def resume(self, step: Call) -> None:
        if self.is_used and step is not self._user:
            self._compare_if_unequal()
        self._resumed.append(step)
        self._user = step

    def suspend(self, step: Call) -> None:
        is_alone = not self.is_used or len(self._changed) <= sum(1 for _ in step.lineage())
        if not is_alone:
            self._compare_if_unequal()
        self._resumed.pop()
        if not (is_alone and self.is_used):
            self._user = _Anyone.ANYONE

    def _compare_if_unequal(self) -> None:
        """It runs at each await of a step that streams, and `==` is far quicker than a copy."""
        with suppress(Exception):  # An object that is not JSON may refuse to be compared.
            if self.value == self._seen:
                return
        self._compare()

    def _authors(self) -> Iterable[Call]:
        """The steps that may have made the changes since the last comparison."""
        user = self._user
        if isinstance(user, _Anyone) and not self._resumed:
            return self._changed
        # While a step's coroutine executes, no task can, but a thread may.
        unseen = [step for step, is_thread in list(self._unseen.items()) if is_thread or not self._resumed]
        steps = [None if isinstance(user, _Anyone) else user, *self._resumed[-1:], *unseen]
        return [each for step in steps if step for each in step.lineage()]

    def replace(self, value: Json, step: Call | None) -> None:
        self.use(step)
        self.value = value

    def _compare(self) -> None:
        cleaner = Cleaner("turn.state", self._limits, nan_as_none=True, convert=lambda _: None)
        # A state that cannot be stored fails the turn at its end. A thread may be changing it, too.
        with suppress(InvalidInput, RuntimeError):
            old, self._seen = self._seen, cleaner.copy(self.value)
            before, self._containers = self._containers, dict(_containers_in(self.value, ()))
            if self._changed and dumps(old) != dumps(self._seen):
                records = [self._changed[step] for step in self._authors() if step in self._changed]
                for path, start in differences(old, self._seen, ()) if records else ():
                    change = change_of(old, path, start, before.get(path) is not self._containers.get(path))
                    for parts in records if change != Change(SAME_ORDER) else ():
                        parts[path] = merged(parts.get(path, change), change)
                if not self._has_one_author():
                    self._mingled.update(self._changed)
        self._user = _Anyone.ANYONE

    def _has_one_author(self) -> bool:
        """Say whether the changes are known to be a step's, beside which only the steps around it run."""
        innermost = next(reversed(self._changed))
        is_known = self._user is innermost and not self._unseen
        return is_known and set(innermost.lineage()) >= self._changed.keys()

    def begin(self, step: Call) -> None:
        if self.is_used:
            self._compare()
        self._changed[step] = {}

    def is_following(self, step: Call) -> bool:
        return step in self._changed

    def changes_of(self, step: Call) -> list[Json]:
        if not self.is_used:
            return []
        self._compare()
        return describe(self._changed[step], self._seen)

    def end(self, step: Call) -> None:
        self._changed.pop(step, None)
        self._unseen.pop(step, None)
        self._mingled.discard(step)
        if self._changed and self._user is not _Anyone.ANYONE:
            self._compare()  # Or what the last code to ask has changed would count as everyone's.
        self._user = _Anyone.ANYONE

    @cached_property
    def _first(self) -> Json:
        return loads(self._stored)

    def sizes_before(self, step: Call, changes: list[Json]) -> list[int | None]:
        # A branch may have seen the step's items, and would add them itself if it came first in a retry.
        is_alone = step not in self._mingled and not any(it.frame.has_branches for it in step.lineage())
        parts = self._changed[step]
        return [size_before(path, is_alone and parts[path].is_addition, self._first) for path, *_ in changes]

    def apply(self, changes: list[Json], within: Call | None, sizes: list[int | None] | None = None) -> None:
        """Make recorded changes again. They count as changes of the step that they are `within`.

        With `sizes`, they may be those of a turn that began with another state.
        """
        self._pass_to(within)
        if sizes is not None:
            changes = rebased(changes, sizes, self._first, self.value)
        self.value = applied(changes, self.value)
        if self._changed:
            self._compare()


def _containers_in(value: Json, path: Path) -> Iterator[tuple[Path, object]]:
    yield path, value
    for key, item in value.items() if isinstance(value, dict) else ():
        if isinstance(item, dict | list):
            yield from _containers_in(item, (*path, key))
