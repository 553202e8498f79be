"""How many messages settled over time, and how long they took. Nothing is stored for this.

A bar of the chart is counted from an index, up to a bound. Past that it is estimated, and not from how
quickly its first rows came, which a burst would make absurd. Every submission takes a number from one
rising counter, as do some other things. The bar's first rows show how far apart those numbers lie, and its
last rows how far the counter has gone. Medians keep out the few turns that waited long with an old number.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import attrs

from ...journal import Condition, Journal, Query
from ...submissions.inputs import split_session_key
from ...submissions.tables import SUBMISSIONS
from .taking import in_groups, pages_in_a_read, take

MOST_IN_A_BAR = 255
SAMPLE = 1000

_LAST_IN_A_BAR = 31
_BARS_IN_A_PAGE = 6
_ORDER = ("settled_at", "sequence")


class Settled(NamedTuple):
    settled_at: int
    sequence: int
    submission_id: str
    session_key: str
    outcome: str
    accepted_at: int
    canonical_ready_at: int | None
    input_applied_at: int | None

    @property
    def took_ms(self) -> int:
        return max(0, self.settled_at - (self.canonical_ready_at or self.accepted_at))

    @property
    def queued_ms(self) -> int:
        return max(0, self.took_ms - (self.settled_at - (self.input_applied_at or self.settled_at)))


@attrs.frozen
class Bar:
    since: int
    settled: int
    failed: int
    is_exact: bool


@attrs.frozen
class Latency:
    median_ms: int
    p95_ms: int

    @classmethod
    def of(cls, times: list[int]) -> "Latency":
        times = sorted(times)
        return cls(times[len(times) // 2], times[len(times) * 95 // 100])


@attrs.frozen
class Summary:
    """Of some settled messages."""

    count: int
    failed: int
    queued: Latency
    took: Latency

    @classmethod
    def of(cls, rows: Sequence[Settled]) -> "Summary":
        failed = sum(row.outcome == "failed" for row in rows)
        queued, took = Latency.of([it.queued_ms for it in rows]), Latency.of([it.took_ms for it in rows])
        return cls(len(rows), failed, queued, took)


def _settled(*where: Condition) -> Query[Any]:
    return Query(SUBMISSIONS, [("settled_at", "is not", None), *where], _ORDER, index="submissions_by_age")


def _failed(*where: Condition) -> Query[Any]:
    failed: list[Condition] = [("failure", "is not", None), ("outcome", "=", "failed")]
    return Query(SUBMISSIONS, [*failed, *where], _ORDER, index="submissions_failed")


async def first_settled_at(journal: Journal) -> int | None:
    found = await journal.select(attrs.evolve(_settled(), limit=1, columns=("settled_at",)))
    return int(found[0][0]) if found else None


async def read_newest(journal: Journal, since: int, most: int = SAMPLE) -> tuple[list[Settled], bool]:
    query = attrs.evolve(_settled(("settled_at", ">=", since)), descending=True, columns=Settled._fields)
    rows, is_whole = await take(journal, query, most)
    return list(map(Settled._make, rows)), is_whole


def by_agent(rows: Sequence[Settled]) -> dict[str, Summary]:
    """The busiest first."""
    groups: defaultdict[str, list[Settled]] = defaultdict(list)
    for row in rows:
        groups[split_session_key(row.session_key)[0]].append(row)
    return {agent: Summary.of(groups[agent]) for agent in sorted(groups, key=lambda it: -len(groups[it]))}


async def read_bars(journal: Journal, edges: Sequence[int], newest: Sequence[Settled]) -> list[Bar]:
    """An older format has no index of failures, so there only those among `newest` are counted."""
    spans = list(pairwise(edges))
    ranges: list[list[Condition]] = [[("settled_at", ">=", a), ("settled_at", "<", b)] for a, b in spans]
    settled = await _count(journal, [_settled(*where) for where in ranges])
    if journal.backend.is_older_format:
        times = [row.settled_at for row in newest if row.outcome == "failed"]
        failed = [sum(a <= time < b for time in times) for a, b in spans]
    else:
        failed = await _count(journal, [_failed(*where) for where in ranges])
    return [
        Bar(since, max(all, bad), bad, max(all, bad) <= MOST_IN_A_BAR)
        for since, all, bad in zip(edges, settled, failed, strict=False)
    ]


async def _count(journal: Journal, queries: list[Query[Any]]) -> list[int]:
    counts, size = [], _BARS_IN_A_PAGE * pages_in_a_read(journal)
    async for some in in_groups([attrs.evolve(it, columns=("sequence",)) for it in queries], size):
        firsts = await journal.read(*(attrs.evolve(query, limit=MOST_IN_A_BAR + 1) for query in some))
        ends = [
            attrs.evolve(query, limit=_LAST_IN_A_BAR, descending=True)
            for query, first in zip(some, firsts, strict=True)
            if len(first) > MOST_IN_A_BAR
        ]
        lasts = iter(await journal.read(*ends) if ends else ())
        for first in firsts:
            last = next(lasts) if len(first) > MOST_IN_A_BAR else None  # Retention may have emptied it since.
            counts.append(estimate([n for (n,) in first], [n for (n,) in last]) if last else len(first))
    return counts


def estimate(first: list[int], last: list[int]) -> int:
    """How many rows a range has, from the distinct sequence numbers of its first and its last."""
    first, quarter = sorted(first), len(first) // 4
    spacing = (first[3 * quarter] - first[quarter]) / (2 * quarter)
    between = (median(last) - median(first)) / spacing
    return max(len(first), round(between + (len(first) + len(last)) / 2))
