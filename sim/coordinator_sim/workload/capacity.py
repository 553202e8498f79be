"""Run slots and leases: `max_running` bounds the turns that work at once, and a long turn keeps its lease.

Both checks judge only what is certain. A turn counts against the slots only inside `_work`, where it waits
for nothing of the coordinator's, and only until it is cancelled. So the count leaves out waits, backoffs and
attempts that outlast their grace, and is never above the number of slots in use.
"""

import random
from collections.abc import Iterable
from contextlib import suppress

import trio

from coordinator import Agent, Closed, Turn, Unavailable

from ..clock import sleep
from ..determinism import log_uniform
from ..machine import Boot, current_boot
from .feature import Feature, Settings

_LIMITED, _UNLIMITED = "limited", "unlimited"
_DELAYING_FAULTS = ("pause", "clock_forward", "slow_commit", "supervisor_crash")
_LONGEST_DELAY_SECONDS = 25.0
"""How long such a fault can hold a renewal up: a slow commit takes up to 20 s, and a restart's backoff 5."""
_LEASE_READINGS = 4


class Capacity(Feature):
    branches = ("all slots in use", "an agent's slots in use", "lease outlasted")
    ticks = 30

    def __init__(self, settings: Settings, source: random.Random) -> None:
        super().__init__(settings, source)
        self._agent_limit = source.choice((1, 1, 2))
        self._working: dict[Turn, Boot | None] = {}

    def agents(self) -> Iterable[Agent]:
        return [Agent(_LIMITED, self._handle, max_running=self._agent_limit), Agent(_UNLIMITED, self._handle)]

    async def drive(self) -> None:
        """One burst, with one turn more than the agent may run."""
        await self.idle(0.3)
        agents = [_LIMITED] * (self._agent_limit + 1) + [_UNLIMITED]
        async with trio.open_nursery() as nursery:
            for number, agent in enumerate(agents):
                shape = self.random.choice(("plain", "step", "wait", "retry"))
                nursery.start_soon(self._send, agent, str(number), shape)
            if self.chance(0.25 * self.settings.scale):
                nursery.start_soon(self._send, _UNLIMITED, "long", "long")

    async def _send(self, agent: str, id: str, shape: str) -> None:
        receipt = await self.world.hub.session(agent, id).send(shape)
        await self.settlement(receipt.submission_id)

    async def _handle(self, turn: Turn) -> None:
        failures = [ConnectionError("the first try fails")]

        async def fail_once() -> None:
            await self._work(turn)
            if failures:
                raise failures.pop()

        match turn.message.body:
            case "plain":
                await self._work(turn)
            case "step":
                await turn.step("work", self._work, turn)
            case "wait":
                await turn.sleep("rest", 0.2)
                await self._work(turn)
            case "retry":
                await turn.step("work", fail_once, retries=100)
            case "long":
                await self._outlast_lease(turn)

    async def _work(self, turn: Turn) -> None:
        self._working[turn] = current_boot.get()
        try:
            self._check_slots()
            await sleep(log_uniform(self.random, 0.05, 0.5))
        finally:
            del self._working[turn]

    def _check_slots(self) -> None:
        agents = [
            turn.session.agent
            for turn, boot in self._working.items()
            if boot is not None and boot.is_alive and turn.cancel_reason is None
        ]
        for whose, working, limit, branch in (
            ("the coordinator's", len(agents), self.settings.max_running, "all slots in use"),
            ("the agent's", agents.count(_LIMITED), self._agent_limit, "an agent's slots in use"),
        ):
            message = f"{working} turns work at once, and {whose} max_running is {limit}"
            self.world.require(working <= limit, "max_running", message)
            if working == limit:
                self.world.reached(branch)

    async def _outlast_lease(self, turn: Turn) -> None:
        """The lease must be current whenever nothing has delayed its renewal for a while."""
        world, lease = self.world, self.settings.lease
        patience = _LONGEST_DELAY_SECONDS + lease / 2
        began = undisturbed_since = trio.current_time()
        delays = self._delays()
        for _ in range(_LEASE_READINGS):
            await sleep(1.1 * max(lease, patience) / (_LEASE_READINGS - 1))
            asked_at, asked_at_ms, submission = trio.current_time(), world.now_ms(), None
            with suppress(Unavailable, Closed):
                submission = await turn.hub.get(turn.submission_id)
            if delays != self._delays():
                delays, undisturbed_since = self._delays(), trio.current_time()
            elif submission and turn.cancel_reason is None and asked_at - undisturbed_since >= patience:
                lapsed_ms = asked_at_ms - submission.lease_expires_at
                message = f"{turn.submission_id} is running, and its lease lapsed {lapsed_ms} ms ago"
                world.require(lapsed_ms < 0, "leases", message)
                if asked_at - began > lease:
                    world.reached("lease outlasted")

    def _delays(self) -> int:
        return self.count_faults(*_DELAYING_FAULTS)
