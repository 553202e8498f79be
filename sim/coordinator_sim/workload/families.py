"""The tree of subagents that a seed draws, and how each task in it should end."""

import random
from collections.abc import Iterator

import attrs

from ..determinism import log_uniform

MODES: dict[str, dict[str, tuple[str, ...]]] = {
    "single": {"a": ()},
    "parallel": {"a": (), "b": ()},
    "chain": {"a": (), "b": ("a",)},
    "graph": {"a": (), "b": (), "c": ("a", "b")},
}
"""For each mode, its tasks and what they come after."""

_CONDUCTS = {"complete": 12, "fail": 2, "time out": 1, "hang": 2}
_OUTCOMES = {"complete": "completed", "fail": "failed", "time out": "failed", "hang": "aborted"}


@attrs.define(eq=False)
class Job:
    """One turn's work. Its `path` is its parent's, a slash, and its name."""

    path: str
    conduct: str
    seconds: float
    after: tuple["Job", ...] = ()
    brood: "Brood | None" = None

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def can_start(self) -> bool:
        return all(job.outcome == "completed" for job in self.after)

    @property
    def outcome(self) -> str:
        """How it ends, unless something above it is aborted."""
        return _OUTCOMES[self.conduct] if self.can_start else "aborted"

    def walk(self) -> Iterator["Job"]:
        yield self
        for job in self.brood.jobs if self.brood else ():
            yield from job.walk()


@attrs.define(eq=False)
class Brood:
    """One dispatch. `how` is "call", or else the reply target of a spawn."""

    how: str
    mode: str
    jobs: list[Job]


def draw_family(source: random.Random, path: str) -> Job:
    return Job(path, "complete", _draw_seconds(source), brood=_draw_brood(source, path, nesting=0.2))


def _draw_seconds(source: random.Random) -> float:
    return log_uniform(source, 0.002, 1)


def _draw_brood(source: random.Random, parent: str, nesting: float) -> Brood:
    mode, jobs = source.choice(list(MODES)), dict[str, Job]()
    for name, after in MODES[mode].items():
        (conduct,) = source.choices(list(_CONDUCTS), list(_CONDUCTS.values()))
        job = Job(f"{parent}/{name}", conduct, _draw_seconds(source), tuple(jobs[other] for other in after))
        if conduct in ("complete", "fail") and source.random() < nesting:
            job.brood = _draw_brood(source, job.path, nesting / 3)
        jobs[name] = job
    return Brood(source.choice(("call", "call", "caller", "main")), mode, list(jobs.values()))
