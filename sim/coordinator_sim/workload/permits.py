"""A turn that waits for a rate, and gets its permit while its agent's one slot is taken.

Whoever has that slot keeps it until a third turn has made its call, which takes the lapse of that permit.
"""

import random
from collections.abc import Iterable

import trio

from coordinator import Agent, InvalidInput, Rate, Turn
from coordinator_storage.loops import runs_on_trio

from ..clock import sleep
from ..machine import is_alive
from .branching import move_on_after
from .feature import Feature, Settings

_CRAMPED, _FREE, _RATE = "one slot", "any slot", "scarce"
_PER = 10.0


class Permits(Feature):
    branches = ("show said rate", "a permit lapsed")
    ticks = 20

    def __init__(self, settings: Settings, source: random.Random) -> None:
        super().__init__(settings, source)
        self._calls: dict[str, float] = {}
        self._has_asked_again, self._is_released = trio.Event(), trio.Event()
        self._is_holding = False
        self._before: tuple[int, ...] | None = None

    def rates(self) -> Iterable[Rate]:
        return [Rate(_RATE, 1, per=_PER)]

    def agents(self) -> Iterable[Agent]:
        return [
            Agent(_CRAMPED, self._handle, max_running=1, max_attempts=100, timeout=1e7),
            Agent(_FREE, self._handle, max_attempts=100, timeout=1e7),
        ]

    async def _call(self, name: str) -> None:
        if is_alive():
            since = (now := trio.current_time()) - max(self._calls.values(), default=-_PER)
            is_fair = since >= _PER - 1e-6 or self.count_faults("clock_forward")
            self.world.require(is_fair, "rate", f"{name!r} came {since} s after the last call")
            self._calls[name] = now

    async def _handle(self, turn: Turn) -> None:
        if (body := turn.message.body) == "hold":
            self._is_holding = True
            await runs_on_trio(self._is_released.wait)()
            return
        before = self.disturbances()
        await turn.step("call", self._call, body, rate=_RATE)
        if body == "first":
            if is_alive() and not self._has_asked_again.is_set():
                self._before = before if turn.attempt == 1 else None
                self._has_asked_again.set()
            await turn.step("again", self._call, "again", rate=_RATE)
            return
        try:
            async with move_on_after(1):
                await turn.step("too dear", sleep, 0, rate=_RATE, cost=2)
        except InvalidInput:
            return
        self.world.require(False, "a cost above the limit is refused")

    async def drive(self) -> None:
        hub, require = self.world.hub, self.world.require
        await self.idle(0.3)
        await (waiter := hub.session(_CRAMPED, "waiter")).send("first")
        await self._has_asked_again.wait()
        granted_at = self._calls["first"] + _PER

        def is_undisturbed() -> bool:
            return self.disturbances() == self._before

        await self.require_cause(
            waiter, f"rate {_RATE!r}", "rate", lambda: is_undisturbed() and trio.current_time() < granted_at
        )
        if self.settings.max_running < 256:  # The slot that is held could be the one that the third needs.
            return
        await hub.session(_CRAMPED, "holder").send("hold")
        await hub.session(_FREE, "third").send("third")
        is_in_time = trio.current_time() < granted_at - 2
        await sleep(max(0, granted_at + _PER + 2 - trio.current_time()))
        if is_in_time and is_undisturbed():
            require(self._is_holding and "again" not in self._calls, "a rate's waiter holds no slot")
            require("third" in self._calls, "an unclaimed permit lapses", f"the calls were {self._calls}")
            self.world.reached("a permit lapsed")
        self._is_released.set()
