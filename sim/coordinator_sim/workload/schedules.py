"""A periodic schedule that is set again and again, aborted and deleted; and one that is for a single time."""

import random
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from coordinator import Agent, Busy, Closed, Session, Turn, Unavailable
from coordinator_storage.values import EPOCH

from ..clock import sleep
from ..machine import is_alive
from .feature import Feature, Settings

_AGENT = "scheduled"


class Schedules(Feature):
    branches = ("schedule.skipped", "missed times were folded", "single time was served")
    ticks = 40

    def __init__(self, settings: Settings, source: random.Random) -> None:
        super().__init__(settings, source)
        self._period = source.choice((1, 3, 7))
        self._options: dict[str, Any] = {
            "every": self._period,
            "overlap": source.choice(("skip", "queue")),
            "catch_up": source.choice((None, self._period / 4)),
        }
        self._runs: dict[tuple[str, int], str] = {}
        self._last_due = self._phase = -1

    def agents(self) -> Iterable[Agent]:
        return [Agent(_AGENT, self._handle, max_attempts=100, timeout=1e7)]

    async def _handle(self, turn: Turn) -> None:
        require, run = self.world.require, turn.schedule
        require(run is not None, "one run for a due time", f"{turn.submission_id} is for no schedule")
        if run is None or not is_alive():
            return
        first = self._runs.setdefault((run.name, run.due_at), turn.submission_id)
        require(first == turn.submission_id, "one run for a due time", f"{run} ran twice")
        with suppress(Unavailable, Closed):
            submission = await turn.hub.get(turn.submission_id)
            late_ms = submission.accepted_at - run.due_at if submission else 0
            require(late_ms >= 0, "no run is early", f"{run} was admitted {-late_ms} ms early")
            if run.name == "tick":
                await self._judge_tick(turn, run.due_at, late_ms)

    async def _judge_tick(self, turn: Turn, due_at: int, late_ms: int) -> None:
        require, period_ms, catch_up = self.world.require, self._period * 1000, self._options["catch_up"]
        if 0 <= self._last_due < due_at - period_ms and self._options["overlap"] == "queue":
            self.world.reached("missed times were folded")
        self._last_due = due_at
        self._check_phase(due_at)
        require(late_ms < period_ms, "missed times fold", f"a run was admitted {late_ms} ms late")
        require(not catch_up or late_ms <= catch_up * 1000, "catch_up", f"a run was {late_ms} ms late")
        await sleep(self._period * self.random.choice((0.1, 0.1, 0.1, 1.3)))
        if self._options["overlap"] == "skip":
            status = await turn.session.status()
            is_alone = not status.backlog or status.submission_id != turn.submission_id
            require(is_alone, "runs do not overlap", "one is queued behind this one")

    def _check_phase(self, due_at: int) -> None:
        phase = due_at % (self._period * 1000)
        if is_alive() and self._phase < 0:
            self._phase = phase
        self.world.require(phase == self._phase, "no drift", f"{due_at} is not a whole period from the first")

    async def drive(self) -> None:
        hub, require = self.world.hub, self.world.require
        await self.idle(0.2)
        periodic, single = hub.session(_AGENT, "periodic"), hub.session(_AGENT, "single")
        at = EPOCH + timedelta(milliseconds=self.world.now_ms() + self._period * 500)
        for _ in range(self.some(2, 4)):
            self._check_phase((await periodic.schedule("tick", "go", **self._options)).next_at or 0)
            await single.schedule("once", "go", at=at)
            await sleep(self._period * self.random.uniform(0.3, 2))
            if self.chance(0.3):
                await periodic.abort()
            require(await periodic.schedules(), "a schedule stays", "it is gone")
        await self._remove(periodic)
        await self._wait_for(single)

    async def _remove(self, session: Session) -> None:
        # A run that is waiting for a slot keeps a session busy for as long as its schedule stands.
        if self.settings.max_running < 256 or self._options["overlap"] == "queue" or self.chance(0.5):
            await session.unschedule("tick")
        else:
            for _ in range(5):
                with suppress(Busy):
                    await session.delete()
                    break
                await sleep(self._period / 3)
            else:
                await session.unschedule("tick")
        self.world.require(not await session.schedules(), "a schedule goes", "it was removed, and is listed")

    async def _wait_for(self, session: Session) -> None:
        pause = 0.1
        while (schedule := (await session.schedules())[0]).last_outcome is None:
            if schedule.next_at is not None and self.count_faults("clock_back"):  # It may be days away.
                await session.unschedule("once")
                return
            is_served = schedule.next_at is not None or schedule.last_submission_id is not None
            self.world.require(is_served, "no run is lost", f"{schedule} has no time left, and had no run")
            await sleep(pause := min(pause * 1.5, 30))
        self.world.reached("single time was served")
        self.world.require(("once", schedule.at) in self._runs, "no run is lost", f"{schedule} never ran")
