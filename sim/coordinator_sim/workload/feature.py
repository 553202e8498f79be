"""The built-in workload is a list of features that run side by side, and know nothing of each other."""

import random
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, ClassVar, TypeVar

import apsw
import attrs

from coordinator import Agent, Busy, Limits, NotFound, Question, Rate, Session, Settlement, StepFailed
from coordinator.traces import Tracer

from ..clock import sleep
from ..determinism import log_uniform, stream
from ..machine import is_alive
from ..program import LOOPS, Loop
from ..world import World
from .zones import CLOCK_CHANGES, ClockChange

T = TypeVar("T")

_RUNTIMES_ERRORS = ("Cancelled", "CancelledError", "Closed", "ReplayMismatch", "StaleAttempt", "Unavailable")
"""The witness judges a `ReplayMismatch`. The others come of faults."""


def _error_names(error: BaseException) -> list[str]:
    if isinstance(error, BaseExceptionGroup):
        return [name for part in error.exceptions for name in _error_names(part)]
    return [error.type if isinstance(error, StepFailed) else type(error).__name__]


def default_loop(seed: int) -> Loop:
    """They alternate, so that any range of seeds has as many of each."""
    return LOOPS[seed % 2]


@attrs.frozen(kw_only=True)
class Settings:
    """What a seed decides for all features. From `max_running` on, it goes to `open_coordinator`."""

    scale: float
    """1 in a sweep. Less under `crash_everywhere`, whose cost is the square of the workload's."""
    busy_seconds: float
    """About how long the clients keep sending."""
    loop: Loop
    """For handlers, sinks and adapters. Clients are always on trio."""
    clock_change: ClockChange
    """The run begins shortly before it."""
    max_running: int
    lease: float
    cancel_grace: float
    drain: float
    retain: float | None
    limits: Limits
    max_running_per_tenant: int | None

    @classmethod
    def draw(cls, seed: int, scale: float, loop: Loop | None = None) -> "Settings":
        source = stream(seed, "settings")
        return cls(
            scale=scale,
            loop=loop or default_loop(seed),
            clock_change=stream(seed, "clock change").choice(CLOCK_CHANGES),
            busy_seconds=log_uniform(source, 0.5, 60) * scale,
            max_running=source.choice((1, 2, 4, 256, 256)),
            lease=source.choice((6.0, 30.0, 30.0, 90.0)),
            cancel_grace=source.choice((0.1, 2.0, 10.0)),
            drain=source.choice((0.0, 0.3, 10.0)),
            retain=log_uniform(source, 1, 100) if source.random() < 0.25 else None,
            limits=Limits(backlog=source.choice((6, 10_000, 10_000, 10_000))),
            max_running_per_tenant=source.choice((None, None, 1, 2)),
        )

    def options(self) -> dict[str, Any]:
        ours = attrs.filters.exclude("scale", "busy_seconds", "loop", "clock_change")
        return attrs.asdict(self, recurse=False, filter=ours)


class Feature:
    """Agents, the clients that use them, and the checks on both. One instance lasts through a whole run.

    Handlers of a crashed boot still unwind. What they see must not be recorded: guard that with
    `machine.is_alive()`. `world.require`, `world.reached` and `effect` guard themselves.
    """

    branches: ClassVar[tuple[str, ...]] = ()
    """The runtime's points and the `world.reached` cases that a sweep must come to."""

    ticks: ClassVar[int] = 0
    """About how many ticks the feature adds to a run, so that the faults are spread over all of it."""

    errors: ClassVar[tuple[str, ...]] = ()
    """The names of the exceptions that its handlers, steps and sinks raise on purpose."""

    tracer: Tracer | None = None
    """With one, the whole run is traced."""

    world: World
    """Set before any client or handler runs."""

    def __init__(self, settings: Settings, source: random.Random) -> None:
        self.settings = settings
        self.random = source

    # Called afresh for each boot of the process.

    def agents(self) -> Iterable[Agent]:
        return ()

    def sinks(self) -> Iterable[Any]:
        return ()

    def adapters(self) -> Iterable[Any]:
        return ()

    def rates(self) -> Iterable[Rate]:
        """These alone are asked for once."""
        return ()

    # Called once each, in this order.

    async def drive(self) -> None:
        """Be the clients. Faults are on at first, and this must return once they have stopped."""

    async def check(self) -> None:
        """Judge the outcome through `world.hub`. Faults are off, and the coordinator is idle."""

    def inspect(self, file: apsw.Connection) -> None:
        """Judge the database that the run has left."""

    def guarded(self, fn: Callable[[T], Awaitable[Any]]) -> Callable[[T], Awaitable[Any]]:
        """For a handler or a sink. Another error would only fail a turn, and skip its checks."""

        async def call(argument: T) -> Any:
            try:
                return await fn(argument)
            except (Exception, BaseExceptionGroup) as error:
                for name in _error_names(error):
                    if name not in (*_RUNTIMES_ERRORS, *self.errors) and is_alive():
                        message = f"a handler or a sink of {type(self).__name__} raised {error!r}"
                        self.world._machine.fail("unexpected error", message, error)
                raise

        return call

    # For subclasses.

    def some(self, low: int, high: int) -> int:
        """A count in that range, scaled down with the workload, and at least 1."""
        return max(1, round(self.random.randint(low, high) * self.settings.scale))

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def count_faults(self, *kinds: str) -> int:
        """Of those kinds, or of any. A check that such a fault would upset compares two counts."""
        faults = self.world.faults
        return sum(faults[kind] for kind in kinds) if kinds else faults.total()

    def count_upsets(self) -> int:
        """A write can fail just before a sink answers, so the reopening that follows counts too."""
        return self.world.faults.total() + self.world._machine.trace.branches["journal.reopened"]

    def disturbances(self) -> tuple[int, ...]:
        """What is kept in memory, such as a line, is judged only while this stays the same."""
        # A restart counts as a fault some time before it takes effect.
        boots = len(self.world._machine.boots)
        return self.count_faults(), boots, self.world.hub.statistics().restarts

    async def require_cause(self, session: Session, words: str, code: str, holds: Callable[[], bool]) -> None:
        """If the cause still `holds` after it, `status()` must have those words, and `show` that code."""
        await session.status()  # It looks again after a command, and the next answer waits for what it noted.
        boots = self.world._machine.boots
        first = len(boots) - 1
        reason = (await session.status()).reason or ""
        if "stopping" in reason and any(boot.stop_requested.is_set() for boot in boots[first:]):
            return  # That is true too, and comes before any other cause.
        if "restarting" in reason and self.world._machine.trace.branches["actor.restarted"]:
            return
        codes = [it["code"] for it in (await self.world._client.show(session.key))["reasons"]]
        if holds():
            self.world.reached(f"show said {code}")
            self.world.require(words in reason, "status names the cause", f"it says {reason!r}, for {code}")
            self.world.require(code in codes, "show names the cause", f"it says {codes}, for {code}")

    async def idle(self, share: float) -> None:
        """Sleep, on average for that share of the time that clients are busy."""
        await sleep(self.random.expovariate(1) * share * self.settings.busy_seconds)

    async def until_asked(self, session: Session, data: object) -> Question:
        """A session's questions take a read for each agent, so it asks for those only if anyone has it."""
        hub, pause = self.world.hub, 0.01
        while True:
            if any(it.data == data for it in await hub.questions()):
                for question in await hub.questions(session=session):
                    if question.data == data:
                        return question
            await sleep(pause := min(pause * 1.5, 5))

    async def delete_when_idle(self, session: Session) -> None:
        patience = 0.02
        while True:
            try:
                return await session.delete()
            except Busy:
                self.world.reached("delete refused as busy")
                await sleep(patience)
                patience *= 3

    async def settlement(self, submission_id: str) -> Settlement | None:
        """Wait for the outcome. `None` means that retention took it before it was asked for."""
        try:
            return await self.world.hub.wait(submission_id)
        except NotFound:
            self.world.require(
                self.settings.retain is not None, "no receipt lost", f"{submission_id} is gone"
            )
            return None
