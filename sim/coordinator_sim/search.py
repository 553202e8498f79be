"""Looking for a failure, and for the fewest faults that cause it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import attrs

from coordinator import Agent
from coordinator_storage import InvalidInput

from .comparing import CHECK, Comparer
from .faults import CRASHES, Fault, check_schedule
from .injector import DiskCall
from .machine import Violation
from .program import PerBoot, Setup
from .recording import Recording
from .reports import Report, SimulationFailed, Summary
from .run import run
from .world import Scenario

_SHRINKING_RUNS = 200
_SHRINKING_WORK = 3_000_000


@attrs.frozen
class Subject:
    """Something to simulate. `setup(seed)` is called for each run; `replay(seed)` is how to repeat it.

    If it `compares`, a run with a fault must also be like some run without.
    """

    setup: Callable[[int], Setup]
    replay: Callable[[int], str]
    compares: bool = False
    _comparers: dict[int, Comparer] = attrs.field(factory=dict, init=False, eq=False)

    def run(self, seed: int, schedule: Sequence[Fault] | None = None) -> Report:
        if not (self.compares and schedule):
            return run(self.setup(seed), seed, schedule)
        if seed not in self._comparers:
            self._comparers[seed] = Comparer(partial(self.setup, seed), seed)
        report = run(self.setup(seed), seed, schedule, recording=(recording := Recording()))
        if report.violation is None and (difference := self._comparers[seed].difference(report, recording)):
            return attrs.evolve(report, violation=Violation(CHECK, difference))
        return report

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
        if not isinstance(seeds, Iterable):
            raise InvalidInput(f"seeds must be something like range(1000), not {seeds!r:.60}")
        summary = Summary()
        for seed in seeds:
            summary.add(self.check(seed, shrink=shrink))
        if not summary.runs:
            raise InvalidInput("seeds is empty, so nothing was checked; pass something like range(1000)")
        return summary

    def crash_points(self, seed: int, *, full: bool = False) -> list[str]:
        """Where to crash the run without faults: at each tick, and in its calls to the disk."""
        calls: list[DiskCall] = []
        plain = run(self.setup(seed), seed, (), calls)
        if plain.violation is not None:
            raise SimulationFailed(plain, plain, self.replay(seed)) from plain.violation.cause
        kinds = ("tick", "stop") if self.compares else ("tick",)
        return [f"{kind}:{tick}" for tick in range(1, plain.ticks + 1) for kind in kinds] + [
            f"{kind}:{number}"
            for number, (call, following) in enumerate(zip_longest(calls, calls[1:]), 1)
            for kind in (CRASHES if full else _telling_crashes(call, following))
        ]

    def crash_everywhere(self, seed: int, *, full: bool = False) -> Summary:
        summary = Summary()
        for fault in map(crash_at, self.crash_points(seed, full=full)):
            try:
                summary.add(self.check(seed, [fault], shrink=False))
            except SimulationFailed as failure:
                failure.replay = f"simulate(..., seed={seed}, schedule=[{fault!r}])"
                if failure.check == CHECK:
                    failure.replay = f"crash_everywhere(..., seed={seed}, compare=True)"
                raise
        return summary


def _telling_crashes(call: DiskCall, following: DiskCall | None) -> Sequence[str]:
    """The crashes in this call that can leave the next boot something new to find.

    A crash comes before its call takes effect. A commit counts only once its last write has been made,
    and a checkpoint that was cut short is made again from the log. So in a stretch of writes to one file,
    each kill and each power loss leaves the same rows, and one kill stands for all. That rests on SQLite's
    atomic commit, which the full search does not take on trust.
    """
    if call.call != "write":
        return CRASHES
    return () if following == call else ("kill",)


def crash_at(point: str) -> Fault:
    """The fault that one of `Subject.crash_points` stands for."""
    kind, _, digits = point.partition(":")
    if kind not in ("tick", "stop", *CRASHES) or not digits.isdecimal():
        raise InvalidInput(f"{point!r:.60} is not a crash point, such as tick:7, stop:7 or power_loss:30")
    if kind in ("tick", "stop"):  # A restart of seed 0 skips the drain, in which most steps would end.
        return Fault(kind="kill" if kind == "tick" else "restart", tick=int(digits), outlasts_calm=True)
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
    agents: PerBoot[Agent],
    seed: int = 0,
    schedule: Sequence[Fault] | None = None,
    shrink: bool = True,
    **options: Any,
) -> Report:
    """Run `await scenario(world)` under the faults that `seed` draws, or raise `SimulationFailed`.

    The options are `faults`, `sinks`, `adapters`, `daemon`, `handlers`, `time_limit`, `tolerate`, and those
    of `open_coordinator`. A `schedule` replaces the drawn faults. Shrinking runs a failed scenario again.
    """
    faults = None if schedule is None else check_schedule(schedule)
    return _subject(scenario, {"agents": agents, **options}).check(seed, faults, shrink=shrink)


def sweep(
    scenario: Scenario,
    *,
    agents: PerBoot[Agent],
    seeds: Iterable[int] = range(1000),
    shrink: bool = True,
    **options: Any,
) -> Summary:
    """`simulate` each seed, up to the first that fails."""
    return _subject(scenario, {"agents": agents, **options}).sweep(seeds, shrink=shrink)


def crash_everywhere(
    scenario: Scenario,
    *,
    agents: PerBoot[Agent],
    seed: int = 0,
    full: bool = False,
    compare: bool = False,
    **options: Any,
) -> Summary:
    """Run once without faults, and then once for each tick and each stage of a commit, crashing there.

    With `full`, crash in every single write to the disk too. With `compare`, also stop cleanly at each tick,
    and require of each turn an outcome, result, notes, state and effects that it can have without a restart.
    """
    subject = attrs.evolve(_subject(scenario, {"agents": agents, **options}), compares=compare)
    return subject.crash_everywhere(seed, full=full)
