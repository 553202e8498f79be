"""An ordered log of records, durable through a turn.

A graph resumes where it stopped, and a handler replays from the top. This joins the two. The handler's own
task makes one step after another, and each returns the records that have been added since the last. The
steps have no arguments, so a replay makes the same ones whatever the graph would now do, and reads the log
back. The first step whose function is called marks the end of the log, and the graph starts there.

A record takes effect only when its step returns it, in the first attempt as on replay. The wait for
records is outside the steps, so that the turn can be parked while a tool waits for a subagent.
"""

import asyncio
import json
from collections import deque
from collections.abc import AsyncGenerator, Callable
from typing import TypeAlias

import attrs

from coordinator_storage.values import Json

from ... import Turn

Record: TypeAlias = dict[str, Json]

_BATCH_BYTES = 2**14
"""Records that are stored together must fit `Limits.message_bytes`, which a host may have lowered."""


@attrs.frozen
class _Waiting:
    record: Record
    size: int
    applied: asyncio.Future[None]


class Log:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._queue: deque[_Waiting] = deque()
        self._batch: list[_Waiting] = []
        self._stirred = asyncio.Event()
        self._error: BaseException | None = None
        self._is_closed = False
        self.has_writer = False
        """The reader clears it at a record that is the writer's last."""

    async def add(self, record: Record) -> None:
        """Return once it is durable, and has taken effect."""
        if self._is_closed or self._error is not None:
            raise asyncio.CancelledError
        waiting = _Waiting(record, len(json.dumps(record)), asyncio.get_running_loop().create_future())
        self._queue.append(waiting)
        self._stirred.set()
        await waiting.applied

    def fail(self, error: BaseException) -> None:
        """End the log with a failed step, after the records that are waiting. A replay fails there too."""
        self._error = self._error or error
        self._stirred.set()

    async def read(self, start: Callable[[], object]) -> AsyncGenerator[Record, None]:
        """Yield each record. When there is none left to replay, `start` must start the writer."""
        while True:
            while self.has_writer and not self._queue and self._error is None:
                self._stirred.clear()
                await self._stirred.wait()
            for record in await self._turn.step("graph", self._next_batch, start):
                yield record
            for waiting in self._batch:
                if not waiting.applied.done():
                    waiting.applied.set_result(None)
            self._batch.clear()

    async def _next_batch(self, start: Callable[[], object]) -> list[Record]:
        if not self.has_writer:
            self.has_writer = True
            start()
            await asyncio.sleep(0)  # If it has a record at once, that saves a commit.
        if self._error is not None and not self._queue:
            raise self._error
        room = _BATCH_BYTES
        while self._queue and (self._queue[0].size <= room or not self._batch):
            room -= self._queue[0].size
            self._batch.append(self._queue.popleft())
        return [waiting.record for waiting in self._batch]

    def close(self) -> None:
        """Nothing more is stored, so cancel all that wait for that."""
        self._is_closed = True
        for waiting in (*self._batch, *self._queue):
            waiting.applied.cancel()
