"""Each target, and whether the results meet it."""

from collections.abc import Iterator

import attrs

from ..results import Results
from ..sections import SCALING_SIZES
from .markdown import number, table

SOAK_FIGURES = {"resident_mib": "memory", "file_mib": "file", "wal_mib": "WAL"}


@attrs.frozen
class Target:
    """`cause` is shown while it is missed. Any title may stand alone, since a verdict decides its table."""

    title: str
    value: float | None
    least: float | None = None
    most: float | None = None
    cause: str = "Not known"

    @property
    def is_met(self) -> bool:
        return self.value >= self.least if self.least is not None else self.value <= self.most

    def row(self) -> list[str]:
        goal = f"≥{self.least:g}" if self.least is not None else f"≤{self.most:g}"
        return [self.title, goal, number(self.value)]


def ratio(above: float | None, below: float | None) -> float | None:
    return None if above is None or below is None else above / below


def _peers(results: Results) -> Iterator[Target]:
    median, ours = results.median, results.median("sessions-100")
    for peer, name, least in [("dbos", "DBOS", 35), ("huey", "huey", 7), ("floor", "the floor", 0.22)]:
        yield Target(f"Against {name}", ratio(ours, median("sessions-100", peer)), least, cause="See below")
    keys = ratio(median("sessions-100-keys"), ours)
    yield Target("Keys, against none", keys, least=0.85, cause="A hash, a read and another row")
    yield Target("1,000 sessions, against 100", ratio(median("sessions-1000"), ours), least=0.8)
    yield Target("asyncio, against trio", ratio(median("asyncio"), ours), least=0.9)
    steps = ratio(median("three-steps-asyncio"), median("three-steps"))
    yield Target("asyncio, against trio: three steps", steps, least=0.9, cause="A task for each step")
    p50 = ratio(*(median("one-in-flight", contender, "p50_ms") for contender in ("ours", "huey")))
    cause = "Both commits cross to a thread, so no sync stalls the loop"
    yield Target("One in flight: p50, against huey's", p50, most=0.9, cause=cause)
    yield Target("One in flight: commits", median("one-in-flight", figure="commits_per_turn"), most=2)


def _postgres(results: Results) -> Iterator[Target]:
    rates = (results.median("postgres-sessions-100", contender) for contender in ("ours", "dbos"))
    yield Target("Against DBOS, on Postgres", ratio(*rates), least=10, cause="See below")


def _directory(results: Results) -> Iterator[Target]:
    share = ratio(results.median("with"), results.median("without"))
    yield Target("Directory's hooks, against none", share, least=0.95)


def _sharing(results: Results) -> Iterator[Target]:
    for caller, loop, title in [
        ("follower", "asyncio", "asyncio"),
        ("follower", "trio", "trio"),
        ("blocking", "asyncio", "blocking"),
    ]:
        forwarded, local = (results.median(f"{who}-{loop}", figure="p50_ms") for who in (caller, "local"))
        yield Target(
            f"Forwarding adds, ms: {title}",
            forwarded - local,
            most=2,
            cause="httpx and h11 in Python, and waking two idle processes",
        )
    yield Target("Slowest takeover on SQLite, s", max(results.values("takeover", figure="seconds")), most=1)


def _aged(results: Results) -> Iterator[Target]:
    def against_empty(figure: str) -> float | None:
        return ratio(results.median("aged", figure=figure), results.median("empty", figure=figure))

    (file,) = results.figures("size")
    cause = "Ids and session keys repeat in three tables; integer keys would not"
    yield Target("File bytes a turn", file["file_mib"] * 2**20 / file["turns"], most=700, cause=cause)
    yield Target("Old file, against empty: throughput", against_empty("turns_per_second"), least=0.8)
    yield Target("Old file, against empty: opening", against_empty("open_ms"), most=1.5)
    yield Target("Old file, against empty: memory", against_empty("resident_mib"), most=1.5)


def _console(results: Results) -> Iterator[Target]:
    for case, backend in ("pages", "SQLite"), ("postgres-pages", "Postgres"):
        for run in results.figures(case):
            slowest = max(it["median_ms"] for it in run["pages"].values())
            yield Target(f"Slowest console page on {backend}: median, ms", slowest, most=200)


def _scaling(results: Results) -> Iterator[Target]:
    for job in SCALING_SIZES:
        times = (results.median(f"{job}-{size}", figure="seconds") for size in ("10x", "1x"))
        yield Target(f"Time for tenfold {job}", ratio(*times), most=12)


def _parked(results: Results) -> Iterator[Target]:
    (empty,), (parked,), (restarted,) = map(results.figures, ("empty", "parked", "restarted"))
    title, cause = f"{parked['turns']:,} parked turns", "Each keeps its handler's task and frames"
    for loop, case in [("trio", "parked"), ("asyncio", "parked-asyncio")]:
        yield Target(f"{title}, MiB: {loop}", results.median(case, figure="added_mib"), most=130, cause=cause)
    commits = sum(run["figures"]["idle_commits"] for run in results.measurements)
    yield Target("Parked turns: commits", commits, most=0)
    yield Target("Parked turns: tasks after restart", restarted["tasks"] - empty["tasks"], most=0)


def _quarter_peaks(results: Results, figure: str) -> list[float]:
    values = [sample[figure] for sample in results.figures("soak")[0]["samples"]]
    return [max(values[len(values) * n // 4 : len(values) * (n + 1) // 4]) for n in range(4)]


def _soak(results: Results) -> Iterator[Target]:
    for figure, title in SOAK_FIGURES.items():
        peaks = _quarter_peaks(results, figure)
        yield Target(f"Soak growth: {title}", peaks[3] / peaks[1], most=1.1)


_BY_SECTION = {
    "peers": _peers,
    "postgres": _postgres,
    "directory": _directory,
    "sharing": _sharing,
    "aged": _aged,
    "console": _console,
    "scaling": _scaling,
    "parked": _parked,
    "soak": _soak,
}


def targets_tables(measured: dict[str, Results]) -> str:
    found = [t for name, find in _BY_SECTION.items() if name in measured for t in find(measured[name])]
    targets = [target for target in found if target.value is not None]
    missed = table(
        ["**Missed**", "Target", "Measured", "Cause"], [[*t.row(), t.cause] for t in targets if not t.is_met]
    )
    met = table(["Met", "Target", "Measured"], [target.row() for target in targets if target.is_met])
    return f"{missed}\n\n{met}".strip()
