"""Handlers drawn from the seed, none of which may be able to tell that it was restarted."""

import random
from collections.abc import Iterable
from contextlib import suppress

import trio

from coordinator import Agent, NotFound, Session

from ...clock import sleep
from ..feature import Settings
from .hosting import GUEST, NO_TIMEOUT, PROBE, Programs
from .interpreter import costly_faults
from .log import Log
from .oracle import Oracle
from .programs import DURATIONS, LONG_SLEEP, draw_program


class Replays(Programs):
    branches = (
        *(f"replayed turn {code}" for code in ("completed", "raised", "aborted", "timed_out")),
        "replay cleaned up",
        "replay saw a race",
        "replay went on with a later try",
        "replay outlasted its timeout",
    )
    ticks = 170
    sink, child = "replayed", "generated child"

    def __init__(self, settings: Settings, source: random.Random) -> None:
        super().__init__(settings, source)
        self._patient = Agent(
            "generated", self.handle, max_attempts=source.choice((2, 100, 100, 100)), timeout=NO_TIMEOUT
        )
        timeout = source.choice((0.1, 1.0, 3 * settings.lease))
        self._timed = Agent("generated and timed", self.handle, max_attempts=100, timeout=timeout)

    def agents(self) -> Iterable[Agent]:
        return [self._patient, self._timed, *super().agents()]

    # Clients

    async def play(self) -> None:
        async with trio.open_nursery() as nursery:
            for number in range(self.some(2, 4)):
                await self.idle(0.15)
                nursery.start_soon(self._play, f"program {number}")

    async def _play(self, name: str) -> None:
        source = random.Random(self.random.getrandbits(64))
        (fate,) = source.choices(("left alone", "aborted", "timed"), (5, 3, 1.5))
        endings: dict[str, list[str | None]] = {
            "left alone": [None],
            "aborted": [None, None, "ask", "hang"],
            "timed": [None, None, "hang"],
        }
        stuck_in = source.choice(endings[fate])
        program = draw_program(source, may_be_cancelled=fate != "left alone", stuck_in=stuck_in)
        agent = self._timed if fate == "timed" else self._patient
        log = self.logs[name] = Log(name, agent, program, source, self.world.now_ms(), self.child)
        log.alarm_moment = source.randint(1, 60 if stuck_in else 15)
        session = self.world.hub.session(agent.name, name)
        id = (await session.send(name, reply_to=self.route(log))).submission_id
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._interfere, log, id, fate == "aborted")
            nursery.start_soon(self._restart_during_sleep, log)
            for _ in range(source.randint(0, 2) if "kind='take'" in repr(program) else 0):
                nursery.start_soon(self._send_guest, log, session)
            log.settlement = await self.settlement(id)
            log.costly_faults = costly_faults(self.world)
            log.alarm.set()
            log.dozing.set()
        await self._look_back(log, session, id)

    async def _send_guest(self, log: Log, session: Session) -> None:
        await sleep(log.random.choice(DURATIONS))
        id = (await session.send(GUEST, reply_to=self.route(log))).submission_id
        log.guests[id] = await self.settlement(id)

    async def _interfere(self, log: Log, id: str, aborts: bool) -> None:
        """Random faults seldom fall right beside an abort, and never keep the process down for long."""
        world, source = self.world, log.random
        await log.alarm.wait()
        await sleep(source.choice(DURATIONS) * source.random())
        if log.settlement is not None:
            return
        if self._gets_outage(log):
            await world.run_store(lambda _: sleep(log.agent.timeout), kill=source.random() < 0.7)
            world.reached("replay outlasted its timeout")
        elif source.random() < 0.25:
            await source.choice((world.kill, world.restart))()
        if aborts:
            log.abort_asked_at = trio.current_time()
            with suppress(NotFound):
                log.is_abort_acknowledged = await world.hub.abort(id)
            if source.random() < 0.25:
                await sleep(source.choice(DURATIONS[:4]))
                await source.choice((world.kill, world.restart))()

    async def _restart_during_sleep(self, log: Log) -> None:
        """Faults are drawn by ticks, and a parked turn makes none."""
        await log.dozing.wait()
        if log.settlement is None and log.random.random() < 0.6:
            await sleep(log.random.uniform(0, LONG_SLEEP))
            await log.random.choice((self.world.kill, self.world.restart))()

    def _gets_outage(self, log: Log) -> bool:
        return self.settings.lease < log.agent.timeout < NO_TIMEOUT and log.random.random() < 0.7

    async def _look_back(self, log: Log, session: Session, id: str) -> None:
        if submission := await self.world.hub.get(id):
            log.attempt_count = submission.attempt_count
        if self.settings.retain is None:
            entries = await session.history()
            log.notes = [entry.data for entry in entries if entry.kind == "note"]
            if any(attempt.state for attempt in log.attempts) or any(any(c.state_after) for c in log.calls):
                log.state = (await session.prompt(PROBE)).result

    # Checks

    async def check(self) -> None:
        for log in self.logs.values():
            for check, message in Oracle(log, self.settings, self.world.faults).findings():
                self.world.require(False, check, f"{log.name} on {self.settings.loop}: {message}")
            self._count_branches(log)

    def _count_branches(self, log: Log) -> None:
        if log.settlement is None or len(log.attempts) < 2:
            return
        reached, last = self.world.reached, log.attempts[-1]
        reached(f"replayed turn {log.settlement.error.code if log.settlement.error else 'completed'}")
        if last.follows_abort and any(run.call.attempt is last for run in log.executions):
            reached("replay cleaned up")
        if any(aspect == "was won by branch" for _, aspect in last.facts.keys() & log.attempts[0].facts):
            reached("replay saw a race")
        failed = {
            run.call.key for run in log.executions if run.ending == "raised" and run.call.attempt is not last
        }
        if any(run.call.key in failed for run in log.executions if run.call.attempt is last):
            reached("replay went on with a later try")
