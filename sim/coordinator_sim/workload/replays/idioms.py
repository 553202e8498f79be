"""Concurrency and cancellation, as people write them on each loop."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeAlias

import trio

Job: TypeAlias = Callable[[], Coroutine[Any, Any, int]]
"""A branch. It returns its own position."""


class Idioms(Protocol):
    cancelled: type[BaseException]

    def shield(self, is_shielded: bool) -> AbstractContextManager[object]: ...

    async def together(self, jobs: Sequence[Job], style: int) -> list[int] | None:
        """Run all, and return the order in which they ended if the idiom shows it."""

    async def race(self, jobs: Sequence[Job], style: int, awaits_losers: bool) -> int:
        """Return the first to end, and cancel the others."""


class OnTrio:
    cancelled: type[BaseException] = trio.Cancelled

    def shield(self, is_shielded: bool) -> AbstractContextManager[object]:
        return trio.CancelScope(shield=is_shielded)

    async def together(self, jobs: Sequence[Job], style: int) -> None:
        async with trio.open_nursery() as nursery:
            for job in jobs[style % 2 :]:
                nursery.start_soon(job)
            if style % 2:
                await jobs[0]()

    async def race(self, jobs: Sequence[Job], style: int, awaits_losers: bool) -> int:
        ended: list[int] = []

        async def run(job: Job) -> None:
            ended.append(await job())
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            for job in jobs:
                nursery.start_soon(run, job)
        await trio.lowlevel.checkpoint_if_cancelled()  # Branches that swallowed it have won nothing.
        return ended[0]


class OnAsyncio:
    cancelled: type[BaseException] = asyncio.CancelledError

    def shield(self, is_shielded: bool) -> AbstractContextManager[object]:
        """A task is cancelled once, so its cleanup needs no shield."""
        return nullcontext()

    async def together(self, jobs: Sequence[Job], style: int) -> list[int] | None:
        if style % 3 == 0:
            async with asyncio.TaskGroup() as group:
                for job in jobs:
                    group.create_task(job())
            return None
        tasks = [asyncio.create_task(job()) for job in jobs]
        try:
            if style % 3 == 1:
                return [await next_to_end for next_to_end in asyncio.as_completed(tasks)]
            if style % 2:
                await asyncio.gather(*tasks)
            else:
                for task in tasks:
                    await task
            return None
        finally:
            # A cancelled `gather` has passed that on, and a second cancellation would end their cleanup.
            await _cancel_and_wait(tasks, [task for task in tasks if not task.cancelling()])

    async def race(self, jobs: Sequence[Job], style: int, awaits_losers: bool) -> int:
        tasks = [asyncio.create_task(job()) for job in jobs]
        try:
            if style % 2:
                return await next(iter(asyncio.as_completed(tasks)))
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return min(task.result() for task in done)
        finally:
            if awaits_losers:
                await _cancel_and_wait(tasks, tasks)
            else:
                for task in tasks:
                    task.cancel()
                    task.add_done_callback(lambda task: task.cancelled() or task.exception())


async def _cancel_and_wait(tasks: Sequence[asyncio.Task[int]], doomed: Sequence[asyncio.Task[int]]) -> None:
    for task in doomed:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


IDIOMS: dict[str, Idioms] = {"trio": OnTrio(), "asyncio": OnAsyncio()}
