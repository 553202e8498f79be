"""Looking for a failure, and for the fewest faults that cause it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs

from coordinator import Agent
from coordinator_storage import InvalidInput

from .faults import CRASHES, Fault
from .program import PerLife, Scenario, Setup
from .reports import Report, SimulationFailed, Summary
from .run import run

_SHRINKING_RUNS = 200
_SHRINKING_WORK = 3_000_000


@attrs.frozen
class Subject:
    """Something to simulate. `setup(seed)` is called for each run; `replay(seed)` is how to repeat it."""

    setup: Callable[[int], Setup]
    replay: Callable[[int], str]

    def run(self, seed: int, schedule: Sequence[Fault] | None = None) -> Report:
        return run(self.setup(seed), seed, schedule)

    def check(self, seed: int, schedule: Sequence[Fault] | None = None, *, shrink: bool = True) -> Report:
        report = self.run(seed, schedule)
        if report.violation is None:
            return report
        shortest = self._shrink(report) if shrink else report
        raise SimulationFailed(report, shortest, self.replay(seed)) from report.violation.cause

    def _shrink(self, failed: Report) -> Report:
        """Leave faults out, for as long as the same check fails."""
        runs = work = 0
        candidates = _shorter(failed.schedule)
        while runs < _SHRINKING_RUNS and work < _SHRINKING_WORK:
            if (schedule := next(candidates, None)) is None:
                break
            report = self.run(failed.seed, schedule)
            runs, work = runs + 1, work + report.work
            if report.violation and failed.violation and report.violation.check == failed.violation.check:
                failed, candidates = report, _shorter(schedule)
        return failed

    def sweep(self, seeds: Iterable[int], *, shrink: bool = True) -> Summary:
        summary = Summary()
        for seed in seeds:
            summary.add(self.check(seed, shrink=shrink))
        if not summary.runs:
            raise InvalidInput("seeds is empty, so nothing was checked; pass something like range(1000)")
        return summary

    def crash_points(self, seed: int) -> list[str]:
        """A kill and a power loss at each disk call of the run without faults, and a kill at each tick."""
        plain = self.check(seed, ())
        return [f"tick:{tick}" for tick in range(1, plain.ticks + 1)] + [
            f"{kind}:{call}" for call in range(1, plain.disk_calls + 1) for kind in CRASHES
        ]

    def crash_everywhere(self, seed: int) -> Summary:
        summary = Summary()
        for fault in map(crash_at, self.crash_points(seed)):
            try:
                summary.add(self.check(seed, [fault], shrink=False))
            except SimulationFailed as failure:
                failure.replay = f"simulate(..., seed={seed}, schedule=[{fault!r}])"
                raise
        return summary


def crash_at(point: str) -> Fault:
    """The fault that one of `Subject.crash_points` stands for."""
    kind, _, digits = point.partition(":")
    if kind not in ("tick", *CRASHES) or not digits.isdecimal():
        raise InvalidInput(f"{point!r:.60} is not a crash point, such as tick:7, kill:30 or power_loss:30")
    if kind == "tick":
        return Fault(kind="kill", tick=int(digits), outlasts_calm=True)
    return Fault(
        kind=kind, tick=0, moment="disk call", count=int(digits), seed=int(digits), outlasts_calm=True
    )


def _shorter(schedule: Sequence[Fault]) -> Iterator[Sequence[Fault]]:
    """The boldest cuts first: all faults, all but one, then ever shorter stretches."""
    if schedule:
        yield ()
    if len(schedule) > 2:
        yield from ([fault] for fault in schedule)
    size = len(schedule) // 2
    while size:
        for start in reversed(range(0, len(schedule), size)):
            yield [*schedule[:start], *schedule[start + size :]]
        size //= 2


def _subject(scenario: Scenario, keywords: dict[str, Any]) -> Subject:
    setup = Setup.from_keywords(scenario, keywords)
    name = getattr(scenario, "__name__", "scenario")
    return Subject(lambda _: setup, lambda seed: f"simulate({name}, ..., seed={seed})")


def simulate(
    scenario: Scenario,
    *,
    agents: PerLife[Agent],
    seed: int = 0,
    schedule: Sequence[Fault] | None = None,
    shrink: bool = True,
    **options: Any,
) -> Report:
    """Run `await scenario(world)` under the faults that `seed` draws, or raise `SimulationFailed`.

    The options are `faults`, `sinks`, `adapters`, `daemon`, `handlers`, `time_limit`, and those of
    `open_coordinator`. A `schedule` replaces the drawn faults. Shrinking runs a failed scenario again.
    """
    return _subject(scenario, {"agents": agents, **options}).check(seed, schedule, shrink=shrink)


def sweep(
    scenario: Scenario,
    *,
    agents: PerLife[Agent],
    seeds: Iterable[int] = range(1000),
    shrink: bool = True,
    **options: Any,
) -> Summary:
    """`simulate` each seed, up to the first that fails."""
    return _subject(scenario, {"agents": agents, **options}).sweep(seeds, shrink=shrink)


def crash_everywhere(scenario: Scenario, *, agents: PerLife[Agent], seed: int = 0, **options: Any) -> Summary:
    """Run once without faults, and then once for each disk call and step boundary, crashing there."""
    return _subject(scenario, {"agents": agents, **options}).crash_everywhere(seed)
