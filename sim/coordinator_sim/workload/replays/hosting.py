"""The handler, the subagent and the people that every generated program needs."""

import math
import random
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, ClassVar

import trio

from coordinator import Agent, NotFound, Outgoing, Route, Sink, Turn
from coordinator_storage import loops

from ...clock import sleep
from ...machine import is_alive
from ..feature import Feature, Settings
from .idioms import IDIOMS
from .interpreter import Interpreter
from .log import SHARED_KEY, Log, answer_to
from .programs import DURATIONS

GUEST, PROBE, OTHER = "guest", "probe", "other"
NO_TIMEOUT = 1e7


class Programs(Feature):
    """Any message but those three is the key of a log in `logs`, whose program is then run."""

    errors = ("Bug", "Outage", "RetryAfter", "StepInterrupted", "TimeoutError")
    sink: ClassVar[str]
    child: ClassVar[str]

    def __init__(self, settings: Settings, source: random.Random) -> None:
        super().__init__(settings, source)
        self.logs: dict[str, Log] = {}
        self._report_question, self._questions = trio.open_memory_channel[tuple[str, str, float]](math.inf)

    def agents(self) -> Iterable[Agent]:
        return [Agent(self.child, self._serve, max_attempts=100, timeout=NO_TIMEOUT)]

    def sinks(self) -> Iterable[Sink]:
        return [Sink(self.sink, self._deliver)]

    def route(self, log: Log) -> Route:
        return Route(self.sink, log.name)

    async def handle(self, turn: Turn) -> Any:
        if turn.message.body == OTHER:
            turn.state.setdefault(SHARED_KEY, []).append(OTHER)
        if turn.message.body in (GUEST, PROBE, OTHER):
            return dict(turn.state)
        log = self.logs[turn.message.body]
        return await Interpreter(turn, log, IDIOMS[self.settings.loop], self.world).handle()

    async def _serve(self, turn: Turn) -> list[str]:
        await loops.sleep(self.random.choice(DURATIONS))
        return [answer_to(turn.message.body)]

    async def _deliver(self, item: Outgoing) -> None:
        if item.kind == "settlement" or not is_alive():
            return
        log, key = self.logs[item.route.target], item.data if item.kind == "post" else item.data["data"]
        if item.id not in log.items[key] and (delay := log.answer_delays.get(key)) is not None:
            with suppress(trio.ClosedResourceError):  # Every turn has ended without it.
                self._report_question.send_nowait((item.data["id"], key, delay))
        log.items[key][item.id] = None

    async def drive(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._play_and_close)
            async for question in self._questions:
                nursery.start_soon(self._answer, *question)

    async def play(self) -> None:
        """Send the programs, and return once they have settled."""
        raise NotImplementedError

    async def _play_and_close(self) -> None:
        with self._report_question:
            await self.play()

    async def _answer(self, id: str, key: str, delay: float) -> None:
        await sleep(delay)
        with suppress(NotFound):
            await self.world.hub.answer(id, answer_to(key))
