"""What a run, a sweep and a failure say about themselves."""

import json
import os
from collections import Counter
from pathlib import Path

import attrs

from .faults import Fault
from .machine import Violation
from .trace import Event, chrome_trace, printable, timeline

_EVENTS_SHOWN, _SESSIONS_SHOWN = 16, 6


@attrs.frozen(kw_only=True)
class Report:
    """One run. Two runs with one `digest` did the same things at the same simulated times."""

    seed: int
    digest: str
    crashes: int
    submissions: int
    seconds: float
    ticks: int = attrs.field(repr=False)
    disk_calls: int = attrs.field(repr=False)
    work: int = attrs.field(repr=False)
    effects: Counter[str]
    faults: Counter[str]
    branches: Counter[str] = attrs.field(repr=False)
    schedule: tuple[Fault, ...] = attrs.field(repr=False)
    trace: tuple[Event, ...] = attrs.field(repr=False)
    violation: Violation | None = attrs.field(repr=False)
    outcomes: Counter[str] = attrs.field(factory=Counter, eq=False)
    """How many submissions were `completed`, `failed` and `aborted`."""
    errors: Counter[str] = attrs.field(factory=Counter, eq=False)
    """Those that failed, by the `code` of their error."""

    def timeline(self, *, last: int | None = None) -> str:
        """The events of each session, or the `last` of them."""
        return timeline(self.trace, last=last)

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Write every event in the Chrome trace format, which Perfetto opens."""
        Path(path).write_text(json.dumps(chrome_trace(self.trace)))


@attrs.define(kw_only=True)
class Summary:
    """The totals of many runs."""

    runs: int = 0
    crashes: int = 0
    submissions: int = 0
    seconds: float = 0.0
    faults: Counter[str] = attrs.field(factory=Counter)
    branches: Counter[str] = attrs.field(factory=Counter, repr=False)
    outcomes: Counter[str] = attrs.field(factory=Counter, eq=False)
    errors: Counter[str] = attrs.field(factory=Counter, eq=False)

    def add(self, other: "Report | Summary") -> None:
        """Count a run, or the runs of another summary, into this one."""
        self.runs += other.runs if isinstance(other, Summary) else 1
        self.crashes += other.crashes
        self.submissions += other.submissions
        self.seconds += other.seconds
        self.faults.update(other.faults)
        self.branches.update(other.branches)
        self.outcomes.update(other.outcomes)
        self.errors.update(other.errors)


class SimulationFailed(AssertionError):
    """A scenario or a checker failed. `report` is the seed's own run, and `shortest` the shrunk one."""

    def __init__(self, report: Report, shortest: Report, replay: str) -> None:
        super().__init__(report, shortest, replay)
        self.report = report
        self.shortest = shortest
        self.replay = replay
        self.seed = report.seed
        self.trace = report.trace
        self.schedule = shortest.schedule
        self.check = report.violation.check if report.violation else ""

    def __str__(self) -> str:
        first, last = (run.violation.message if run.violation else "" for run in (self.report, self.shortest))
        lines = [f"seed {self.seed} failed [{self.check}]: {first:.2000}", f"Replay: {self.replay}", ""]
        if self.schedule:
            counts = f"{len(self.schedule)} of {len(self.report.schedule)} faults"
            lines += [f"Shortest schedule found ({counts}):", *(f"  {fault}" for fault in self.schedule)]
        else:
            lines.append("It fails with no random fault.")
        if last != first:
            lines.append(f"Then it fails with: {last:.2000}")
        events = timeline(self.shortest.trace, last=_EVENTS_SHOWN, lanes=_SESSIONS_SHOWN)
        return "\n".join([*map(printable, "\n".join(lines).split("\n")), "", events])
