"""What a handler or a sink of the workload needs that trio and asyncio spell differently."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeAlias

import trio

from coordinator_storage.loops import Future, on_trio

Branch: TypeAlias = Callable[[], Coroutine[Any, Any, object]]

CANCELLATIONS = (trio.Cancelled, asyncio.CancelledError)


@asynccontextmanager
async def beside(*branches: Branch, cancels: bool = False) -> AsyncIterator[None]:
    """Run the branches beside the block. At its end they are waited for, or cancelled if it `cancels`."""
    if on_trio():
        async with trio.open_nursery() as nursery:
            for branch in branches:
                nursery.start_soon(branch)
            yield
            if cancels:
                nursery.cancel_scope.cancel()
    else:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(branch()) for branch in branches]
            yield
            for task in tasks if cancels else ():
                task.cancel()


@asynccontextmanager
async def move_on_after(seconds: float) -> AsyncIterator[None]:
    if on_trio():
        with trio.move_on_after(seconds):
            yield
    else:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                yield


async def shielded(branch: Branch) -> None:
    """Run it to its end. A cancellation that comes meanwhile strikes the caller's next wait."""
    if on_trio():
        with trio.CancelScope(shield=True):
            await branch()
    else:
        ended: Future[None] = Future()
        task = asyncio.create_task(branch())
        task.add_done_callback(lambda _: ended.set())
        await ended.wait(shield=True)
        task.result()


async def sleep_forever() -> None:
    await Future[None]().wait()
