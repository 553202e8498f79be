"""Calls from asyncio into trio, and the trio tasks that run them."""

import contextvars
import math
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar, cast

import trio

from .cancellation import Latch

T = TypeVar("T")

_MOST_IDLE_WORKERS = 256

# A durable wait looks for a deadline around it, such as a step's timeout. Calls are shown one that never
# comes, since the real one must reach them through the asyncio code in between, which may shield them.
deadline_shown = contextvars.ContextVar("coordinator deadline", default=math.inf)


class Crossing(Generic[T]):
    """A function that runs on one loop, and its outcome for the other."""

    value: T | None = None
    error: BaseException | None = None

    def result(self) -> T:
        if self.error is None:
            return cast("T", self.value)
        try:
            raise self.error
        finally:
            self.error = None  # Its traceback holds this object.


class TrioCall(Crossing[T]):
    was_cancelled = False
    _cancel_called = False
    _scope: trio.CancelScope | None = None

    def __init__(self, fn: Callable[[], Awaitable[T]], owners: "tuple[Calls, ...]" = ()) -> None:
        self.fn = fn
        self.ended = Latch()
        self._context = contextvars.copy_context()
        self._owners = owners
        for owner in owners:
            owner.running[self] = None

    def cancel(self) -> None:
        self._cancel_called = True
        if self._scope is not None:
            self._scope.cancel()

    def begin(self, scope: trio.CancelScope) -> None:
        """Take over the current task, whose context is empty, and its scope."""
        for variable, value in self._context.items():
            variable.set(value)
        self._scope = scope
        if scope.deadline != (deadline := deadline_shown.get()):
            scope.deadline = deadline
        if self._cancel_called:
            scope.cancel()

    def end(self) -> None:
        self._scope = None
        self.ended.set()
        for owner in self._owners:
            owner.remove(self)


class Calls:
    """Calls that are in flight, and that must not outlive their owner."""

    is_closed = False
    _emptied: trio.Event | None = None

    def __init__(self) -> None:
        self.running: dict[TrioCall[Any], None] = {}

    def remove(self, call: TrioCall[Any]) -> None:
        del self.running[call]
        if self._emptied is not None and not self.running:
            self._emptied.set()

    async def aclose(self, patience: float = 0) -> None:
        """In trio: cancel those that take more than `patience` seconds, and wait for them all."""
        self.is_closed = True
        if not self.running:
            return
        self._emptied = trio.Event()
        with trio.CancelScope(shield=True):
            with trio.move_on_after(patience):
                await self._emptied.wait()
            for call in self.running:
                call.cancel()
            await self._emptied.wait()


class Workers:
    """A task and a cancel scope cost as much as a whole call, so each pair serves until it is cancelled.

    Trio runs ready tasks in any order, and asyncio programs count on first come, first served. So a
    worker is not handed a call: it takes the oldest.
    """

    def __init__(self) -> None:
        self._unstarted: deque[TrioCall[Any]] = deque()
        self._idle = trio.lowlevel.ParkingLot()
        self._most_idle = _MOST_IDLE_WORKERS

    def start(self, call: TrioCall[Any]) -> None:
        if not self._idle.unpark():
            trio.lowlevel.spawn_system_task(
                self._work, name="coordinator call", context=contextvars.Context()
            )
        self._unstarted.append(call)

    def dismiss(self) -> None:
        """From now on, a worker ends with its call."""
        self._most_idle = 0
        self._idle.unpark_all()

    async def _work(self) -> None:
        task, scope, call = trio.lowlevel.current_task(), trio.CancelScope(), None
        try:
            with scope:
                while self._unstarted:
                    call = self._unstarted.popleft()
                    call.begin(scope)
                    call.value = await call.fn()
                    call.end()
                    call = None
                    if scope.cancel_called or len(self._idle) >= self._most_idle:
                        break
                    task.context = contextvars.Context()
                    await self._idle.park()
        except BaseException as error:  # Nothing may escape a system task.
            if call is not None:
                call.error = error
        if call is not None:
            call.was_cancelled = call.error is None
            call.end()
