"""A generated handler that fails or is aborted, and is retried until it has been repaired.

A restart must not show in a retry either, though tries and due times are left to `Replays`. Between the
turns, what finished must stand, and go to no other call.
"""

import random
from collections.abc import Iterable
from contextlib import suppress

import trio

from coordinator import Agent, NotFound

from ...clock import sleep
from ..feature import Settings
from .hosting import NO_TIMEOUT, OTHER, PROBE, Programs
from .interpreter import costly_faults
from .log import SHARED_KEY, Log
from .oracle import STATE
from .programs import DURATIONS, draw_failing_program
from .retry_oracle import PROMPT, RetryOracle

_NAME = "failing program"


class RetriedReplays(Programs):
    branches = ("retry was replayed", "retry saw a race", "retry swapped its branches", "retry was retried")
    ticks = 90
    sink, child = "replayed retry", "retried child"

    def __init__(self, settings: Settings, source: random.Random) -> None:
        super().__init__(settings, source)
        self._agent = Agent("generated and retried", self.handle, max_attempts=100, timeout=NO_TIMEOUT)

    def agents(self) -> Iterable[Agent]:
        return [self._agent, *super().agents()]

    async def play(self) -> None:
        await self.idle(0.15)
        source, hub = random.Random(self.random.getrandbits(64)), self.world.hub
        aborts = source.random() < 0.4
        program = draw_failing_program(source, may_be_cancelled=aborts)
        log = self.logs[_NAME] = Log(_NAME, self._agent, program, source, self.world.now_ms(), self.child)
        log.alarm_moment = source.randint(1, 20)
        session, other_turns = hub.session(self._agent.name, _NAME), 0
        if self.settings.retain is None:  # So the list is there, and steps only add to it.
            other_turns += (await session.prompt(OTHER)).outcome == "completed"
        receipt = await session.send(_NAME, reply_to=self.route(log))
        for retries_left in reversed(range(source.choice((1, 1, 2)))):
            await self._see_out(log, receipt.submission_id, aborts)
            if log.settlement is None or log.settlement.outcome == "completed":
                return
            if self.settings.retain is None and source.random() < 0.5:
                other_turns += (await session.prompt(OTHER)).outcome == "completed"
            log = self.logs[_NAME] = log.for_retry(is_repaired=not retries_left)
            try:
                receipt = await hub.retry(receipt.submission_id)
            except NotFound:
                self.world.require(self.settings.retain is not None, "no receipt lost", f"{receipt} is gone")
                return
        await self._see_out(log, receipt.submission_id, aborts=False)
        if self.settings.retain is None:
            notes = await session.history(kinds=["note"])
            log.notes = [it.data for it in notes if it.submission_id == receipt.submission_id]
            log.state = (await session.prompt(PROBE)).result
            is_kept = log.state.get(SHARED_KEY, []).count(OTHER) == other_turns
            self.world.require(is_kept, STATE, f"{other_turns} other turns added to {log.state}")

    async def _see_out(self, log: Log, id: str, aborts: bool) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._interfere, log, id, aborts)
            log.settlement = await self.settlement(id)
            log.costly_faults = costly_faults(self.world)
            log.alarm.set()
        if submission := await self.world.hub.get(id):
            log.attempt_count = submission.attempt_count

    async def _interfere(self, log: Log, id: str, aborts: bool) -> None:
        await log.alarm.wait()
        await sleep(log.random.choice(DURATIONS) * log.random.random())
        if log.settlement is None and log.retried and log.random.random() < 0.3:
            await log.random.choice((self.world.kill, self.world.restart))()
        if log.settlement is None and aborts:
            log.abort_asked_at = trio.current_time()
            with suppress(NotFound):
                log.is_abort_acknowledged = await self.world.hub.abort(id)

    async def check(self) -> None:
        world, last = self.world, self.logs[_NAME]
        logs = *last.retried, last
        for number, log in enumerate(logs, 1):
            for check, message in RetryOracle(log, self.settings, world.faults).findings():
                world.require(False, check, f"turn {number} on {self.settings.loop}: {message}")
        swaps = any(log.has_swapped for log in logs)
        if not (swaps or any(log.has_gone_on_after_a_bug for log in logs)):
            has_waited = world._machine.trace.branches["retry.lost_patience"]
            world.require(not has_waited, PROMPT, "a retry waited for an end, and gave up its order")
        if last.retried and last.settlement is not None:
            raced = any(aspect == "was won by branch" for run in last.attempts for _, aspect in run.facts)
            cases = len(last.attempts) > 1, raced, swaps, len(last.retried) > 1
            for branch, is_reached in zip(self.branches, cases, strict=True):
                if is_reached:
                    world.reached(branch)
