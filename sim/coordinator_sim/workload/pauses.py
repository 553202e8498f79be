"""A sink that asks for a pause of all its routes, which a restart must not end."""

import random
from collections.abc import Iterable

import trio

from coordinator import Agent, Outgoing, RetryAfter, Route, Sink, Turn

from ..clock import sleep
from ..determinism import log_uniform
from ..machine import is_alive
from .feature import Feature, Settings

_AGENT, _SINK = "banned", "strict"


class SinkPauses(Feature):
    branches = ("a stored pause met a restart", "relay.closed_question")
    ticks = 20
    errors = ("RetryAfter",)

    def __init__(self, settings: Settings, source: random.Random) -> None:
        super().__init__(settings, source)
        self._seconds = log_uniform(source, 5, 40)
        self._has_asked = trio.Event()
        self._until = 0.0
        self._upsets = 0
        self._is_stored = False
        self._is_withdrawn = False

    def agents(self) -> Iterable[Agent]:
        return [Agent(_AGENT, self._handle, max_attempts=100, timeout=1e7)]

    def sinks(self) -> Iterable[Sink]:
        return [Sink(_SINK, self._deliver)]

    async def _send(self, body: str) -> None:
        receipt = await self.world.hub.session(_AGENT, body).send(body, reply_to=Route(_SINK, body))
        await self.settlement(receipt.submission_id)

    async def drive(self) -> None:
        await self.idle(0.3)
        await self._send("first")
        await self._has_asked.wait()
        await sleep(0.01)
        # Commits are ordered, so a later one of the same opening shows that the pause is stored.
        await self.world.hub.session(_AGENT, "witness").send("witness")
        self._is_stored = self.count_upsets() == self._upsets and not self.world.faults["restart"]
        if self._is_stored and self.chance(0.3):
            self.world.reached("a stored pause met a restart")
            await self.world.kill()
        await self._send("question")
        self._is_withdrawn = self._is_paused()

    async def _handle(self, turn: Turn) -> str:
        if turn.message.body == "question":
            await turn.ask("approve", None, timeout=0.1)
        return turn.message.body

    def _is_paused(self) -> bool:
        is_early = trio.current_time() < self._until - 0.002
        return self._is_stored and is_early and not self.world.faults["clock_forward"]

    async def _deliver(self, item: Outgoing) -> None:
        if not is_alive():
            return
        if not self._has_asked.is_set():
            self._until, self._upsets = trio.current_time() + self._seconds, self.count_upsets()
            self._has_asked.set()
            raise RetryAfter(self._seconds, whole_sink=True)
        self.world.require(not self._is_paused(), "sink pause", f"{item} came before {self._until:.3f}")
        is_stale = item.kind == "question" and self._is_withdrawn
        self.world.require(not is_stale, "closed question", f"{item} came after its turn had ended")
