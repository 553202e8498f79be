"""Trio's rule, in an asyncio task: an operation is either cancelled or done, and its caller learns which."""

import asyncio
from collections.abc import Callable
from typing import Any

import attrs


@attrs.frozen
class HeldCancellation:
    """A `CancelledError` that was caught, and is still owed to its task: raise it, or postpone it."""

    error: asyncio.CancelledError
    _task: asyncio.Task[Any]
    _earlier_requests: int

    def postpone(self) -> None:
        """Deliver it at the task's next await."""
        self._task.get_loop().call_soon(self._deliver)

    def _deliver(self) -> None:
        # An `asyncio.timeout` whose block has ended meanwhile has withdrawn its request.
        if not self._task.done() and self._task.cancelling() > self._earlier_requests:
            self._task.uncancel()
            self._task.cancel(*self.error.args[:1])


class Latch:
    """An event for one waiter, that outlasts the waiter's cancellation."""

    is_set = False
    _waiter: asyncio.Future[None] | None = None

    def set(self) -> None:
        self.is_set = True
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self, on_cancel: Callable[[], object] = lambda: None) -> HeldCancellation | None:
        """Wait until it is set, however often the task is cancelled."""
        task = asyncio.current_task()
        if task is None:
            raise RuntimeError("the coordinator must be awaited in an asyncio task")
        held, requests = None, task.cancelling()
        while not self.is_set:
            self._waiter = task.get_loop().create_future()
            try:
                await self._waiter
            except asyncio.CancelledError as error:
                requests = max(0, min(requests, task.cancelling() - 1))
                held = HeldCancellation(error, task, requests)
                on_cancel()
        return held

    async def wait_shielded(self) -> None:
        if held := await self.wait():
            held.postpone()
