"""Readers, quick and slow, who must get every entry of a session once and in order."""

from collections.abc import Iterable
from itertools import pairwise

import trio

from coordinator import Agent, Entry, Turn
from coordinator_storage import loops

from .feature import Feature

_AGENT = "watched"


async def _stream(turn: Turn) -> None:
    async def speak() -> None:
        for word in range(6):
            turn.emit(word)
        await loops.sleep(0.1)

    await turn.step("speak", speak)
    await turn.take()
    turn.append("said")


class Watches(Feature):
    branches = ("watcher got a delta",)
    ticks = 30

    def agents(self) -> Iterable[Agent]:
        return [Agent(_AGENT, _stream, max_attempts=100, timeout=1e7)]

    async def drive(self) -> None:
        self._session = self.world.hub.session(_AGENT, "one")
        self._offsets: list[int] = []
        self._last_offset: int | None = None
        self._caught_up = trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._watch_session)
            if self.chance(0.3):
                nursery.start_soon(self._watch_hub)
            for _ in range(self.some(2, 5)):
                await self.idle(0.2)
                receipt = await self._session.send("speak")
            await self.settlement(receipt.submission_id)
            self._last_offset = max(
                (entry.offset for entry in await self._session.history(limit=1)), default=0
            )
            # Retention may take entries before a late reader has come to them.
            if self.settings.retain is None and self._offsets[-1:] != [self._last_offset]:
                await self._caught_up.wait()
            nursery.cancel_scope.cancel()

    async def _watch_session(self) -> None:
        is_slow = self.chance(0.5)
        await self.idle(0.2)
        async with self._session.watch(after=0) as events:
            async for event in events:
                if not isinstance(event, Entry):
                    self.world.reached(f"watcher got a {type(event).__name__.lower()}")
                    continue
                self._offsets.append(event.offset)
                if event.offset == self._last_offset:
                    self._caught_up.set()
                if is_slow:
                    await self.idle(0.1)

    async def _watch_hub(self) -> None:
        last_offset = 0
        async with self.world.hub.watch(agent=_AGENT) as events:
            async for event in events:
                self.world.require(event.session_key == self._session.key, "watches", f"a stray {event}")
                if isinstance(event, Entry):
                    self.world.require(event.offset > last_offset, "watches", f"{event} after {last_offset}")
                    last_offset = event.offset

    async def check(self) -> None:
        gaps = [later - earlier for earlier, later in pairwise([0, *self._offsets])]
        is_sound = all(gap == 1 or (gap > 1 and self.settings.retain is not None) for gap in gaps)
        self.world.require(is_sound, "watches", f"a watcher got the offsets {self._offsets}")
