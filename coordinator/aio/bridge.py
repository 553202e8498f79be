"""Awaiting across two event loops that share a thread.

Each crossing is a task on the far side, in a copy of the caller's context. Cancelling the caller cancels
that task, and the caller waits to see how it ends, just as if it had awaited the function itself.
"""

import asyncio
import contextvars
import math
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, Generic, TypeVar, cast

import trio
from trio.lowlevel import Abort

from coordinator import Closed

from .cancellation import hold_cancellation

T = TypeVar("T")

_LAST_CALLS_SECONDS = 1.0

# A durable wait looks for a deadline around it, such as a step's timeout. Calls are shown one that never
# comes, since the real one must reach them through the asyncio code in between, which may shield them.
_deadline_shown = contextvars.ContextVar("coordinator deadline", default=math.inf)


class _Crossing(Generic[T]):
    def __init__(self, fn: Callable[[], Awaitable[T]]) -> None:
        self._fn = fn
        self._value: T | None = None
        self._error: BaseException | None = None

    def result(self) -> T:
        if self._error is None:
            return cast("T", self._value)
        try:
            raise self._error
        finally:
            self._error = None  # Its traceback holds this object.


class TrioCall(_Crossing[T]):
    """Trio code that asyncio waits for."""

    def __init__(self, fn: Callable[[], Awaitable[T]]) -> None:
        super().__init__(fn)
        self.scope = trio.CancelScope(deadline=_deadline_shown.get())
        self.ended = asyncio.Event()
        self.on_end: list[Callable[[], object]] = [self.ended.set]
        self._context = contextvars.copy_context()

    async def run(self) -> None:
        for variable, value in self._context.items():
            variable.set(value)
        try:
            with self.scope:
                self._value = await self._fn()
        except BaseException as error:  # Nothing may escape a system task.
            self._error = error
        for callback in self.on_end:
            callback()


class _AsyncioCall(_Crossing[T]):
    """Asyncio code that trio waits for."""

    def __init__(self, fn: Callable[[], Awaitable[T]], loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(fn)
        self._waiter: trio.lowlevel.Task | None = trio.lowlevel.current_task()
        context = contextvars.copy_context()
        if trio.current_effective_deadline() < math.inf:
            context.run(_deadline_shown.set, sys.float_info.max)
        self.task = loop.create_task(self._run(), name="coordinator callback", context=context)
        self.task.add_done_callback(self.release)

    async def _run(self) -> None:
        try:
            self._value = await self._fn()
        except (Exception, BaseExceptionGroup, SystemExit) as error:  # The last would end the loop.
            self._error = error

    def forward_cancellation(self, _: object) -> Abort:
        self.task.cancel()
        return Abort.FAILED

    def release(self, _: object = None) -> None:
        if self._waiter is not None:
            trio.lowlevel.reschedule(self._waiter)
            self._waiter = None


class Calls:
    """Calls into trio that are in flight, and that must not outlive their owner."""

    def __init__(self) -> None:
        self.is_closed = False
        self._running: dict[TrioCall[Any], None] = {}

    def add(self, call: TrioCall[Any]) -> None:
        self._running[call] = None
        call.on_end.append(lambda: self._running.pop(call))

    async def aclose(self, patience: float = 0) -> None:
        """In trio: cancel those that take more than `patience` seconds, and wait for them all."""
        self.is_closed = True
        for call in self._running:
            call.scope.deadline = trio.current_time() + patience
        while self._running:
            ended = trio.Event()
            next(reversed(self._running)).on_end.append(ended.set)
            with trio.CancelScope(shield=True):
                await ended.wait()


class Bridge:
    """`keep_trio` keeps trio running for a call that comes after the close.

    `is_swept` tells whether the program has cancelled all of the loop's tasks, as `asyncio.run` does at
    its end. That is a stop: it must not pass for a handler's failure, or for its own cancellation.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        keep_trio: Callable[[], AbstractAsyncContextManager[object]] = nullcontext,
        is_swept: Callable[[], object] = lambda: False,
    ) -> None:
        self.is_swept = is_swept
        self._loop = loop
        self._thread_id = threading.get_ident()
        self._keep_trio = keep_trio
        self._calls = Calls()
        self._unstarted: deque[TrioCall[Any]] = deque()
        self._callbacks: dict[_AsyncioCall[Any], None] = {}

    # From asyncio

    def start(self, fn: Callable[[], Awaitable[T]]) -> TrioCall[T]:
        call = TrioCall(fn)
        trio.lowlevel.spawn_system_task(
            self._run_oldest, name="coordinator call", context=contextvars.Context()
        )
        self._unstarted.append(call)
        return call

    async def _run_oldest(self) -> None:
        """Trio starts tasks in any order, and asyncio programs count on first come, first served."""
        await self._unstarted.popleft().run()

    async def in_trio(
        self,
        fn: Callable[[], Awaitable[T]],
        owner: Calls | None = None,
        cancel: Callable[[TrioCall[T]], object] = lambda call: call.scope.cancel(),
    ) -> T:
        """Await `fn()`. If it ends in spite of a cancellation, the next await is cancelled instead."""
        self._check_loop()
        if self._calls.is_closed:  # Only the object itself knows what it answers now.
            async with self._keep_trio():
                return await self._wait(self.start(fn), cancel)
        call = self.start(fn)
        self._calls.add(call)
        if owner is not None:
            owner.add(call)
        return await self._wait(call, cancel)

    async def _wait(self, call: TrioCall[T], cancel: Callable[[TrioCall[T]], object]) -> T:
        held = await hold_cancellation(call.ended, lambda: cancel(call))
        if call.scope.cancelled_caught:
            if held is not None:
                raise held.error
            if self._calls.is_closed:
                raise Closed("the coordinator has stopped; use it inside its `async with` block")
            raise asyncio.CancelledError("the turn that made this call has ended")
        if held is not None:
            held.postpone()
        return call.result()

    def _check_loop(self) -> None:
        if asyncio._get_running_loop() is not self._loop:
            raise RuntimeError(
                "this coordinator belongs to the asyncio loop that opened it; "
                "from another thread, use asyncio.run_coroutine_threadsafe"
            )

    def on_our_thread(self, fn: Callable[[], T]) -> T:
        """Call `fn()`. A worker thread waits while the loop does so."""
        if threading.get_ident() == self._thread_id or self._calls.is_closed:
            return fn()
        answer: Future[T] = Future()

        def run() -> None:
            try:
                answer.set_result(fn())
            except Exception as error:
                answer.set_exception(error)

        self._loop.call_soon_threadsafe(run)
        return answer.result()

    # From trio

    async def in_asyncio(self, fn: Callable[[], Awaitable[T]]) -> T:
        """Await `fn()`, in a task that is cancelled once if this one is."""
        call = _AsyncioCall(fn, self._loop)
        task = call.task
        self._callbacks[call] = None
        try:
            await trio.lowlevel.wait_task_rescheduled(call.forward_cancellation)
        finally:
            del self._callbacks[call]
        if task.cancelling() and self.is_swept():
            await trio.sleep_forever()
        if task.done() and not task.cancelled():
            if isinstance(task.exception(), KeyboardInterrupt):  # It has left the loop, to end the program.
                await trio.sleep_forever()
            task.result()
            return call.result()
        await trio.lowlevel.checkpoint_if_cancelled()
        if not task.done():
            raise Closed("the coordinator has stopped, and left this call behind")
        raise RuntimeError("it raised CancelledError, though the coordinator had not cancelled it")

    async def aclose(self) -> None:
        """In trio, after the coordinator has closed: leave behind what ignores cancellation."""
        for callback in list(self._callbacks):
            if not callback.task.cancelling():
                callback.task.cancel()
            callback.release()
        await self._calls.aclose(_LAST_CALLS_SECONDS)
