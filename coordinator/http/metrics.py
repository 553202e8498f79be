"""The statistics and the measurements, in Prometheus's text format."""

from collections.abc import Iterator

import attrs
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from starlette.responses import Response

from ..measures import Distribution, Measurements
from ..records import Statistics

_COUNTERS = {
    "submissions": "Messages admitted.",
    "duplicates": "Messages recognized by their key, and not admitted again.",
    "turns": "Turns started.",
    "joins": "Messages that joined a running turn.",
    "completed": "Submissions that completed.",
    "failed": "Submissions that failed.",
    "aborted": "Submissions that were aborted.",
    "steps": "Steps run.",
    "replayed_calls": "Recorded calls that were answered from their record.",
    "recoveries": "Interrupted turns that were recovered.",
    "deliveries": "Outgoing items delivered.",
    "dead_items": "Outgoing items that were given up on.",
    "restarts": "Restarts of a part of the coordinator after a fault.",
    "commits": "Commits to the database.",
}

_GAUGES = {
    "available": "1 if the database is open and working.",
    "running": "Turns that hold a run slot.",
    "waiting_for_slot": "Turns that wait for a run slot.",
    "busy_sessions": "Sessions with unsettled work.",
    "actors": "Sessions in memory.",
    "pending_deliveries": "Outgoing items, and notices between sessions, that are not yet delivered.",
}


class Metrics(Response):
    media_type = "text/plain; version=0.0.4"


def _histogram(
    name: str, meaning: str, labels: list[str], series: dict[tuple[str, ...], Distribution]
) -> Metric:
    family = HistogramMetricFamily(name, meaning, labels=labels)
    for values, it in series.items():
        buckets = zip([*map(str, it.bounds), "+Inf"], it.counts, strict=True)
        family.add_metric(values, list(buckets), it.total_seconds)
    return family


def _measured(measured: Measurements) -> Iterator[Metric]:
    outcomes = CounterMetricFamily(
        "coordinator_outcomes", "Submissions settled.", labels=["agent", "outcome"]
    )
    for name, agent in measured.agents.items():
        for outcome, count in agent.outcomes.items():
            outcomes.add_metric([name, outcome], count)
    yield outcomes
    yield _histogram(
        "coordinator_queue_seconds",
        "From when a message was due until a turn began with it, or took it.",
        ["agent"],
        {(name,): agent.queue for name, agent in measured.agents.items()},
    )
    yield _histogram(
        "coordinator_turn_seconds",
        "From a turn's first start until it settled, with its waits and restarts.",
        ["agent"],
        {(name,): agent.turn for name, agent in measured.agents.items()},
    )
    yield _histogram("coordinator_commit_seconds", "How long a commit took.", [], {(): measured.commit})
    yield GaugeMetricFamily(
        "coordinator_oldest_message_age_seconds",
        "How long the oldest queued message has waited, or 0.",
        measured.oldest_message_seconds,
    )
    yield GaugeMetricFamily(
        "coordinator_oldest_reply_age_seconds",
        "The age of the oldest item for a sink that is neither delivered nor dead, or 0.",
        measured.oldest_reply_seconds,
    )


@attrs.frozen(eq=False)
class _Scrape(Collector):
    statistics: Statistics
    measurements: Measurements | None

    def collect(self) -> Iterator[Metric]:
        for family, meanings in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for field, meaning in meanings.items():
                yield family(f"coordinator_{field}", meaning, int(getattr(self.statistics, field)))
        if self.measurements is not None:
            yield from _measured(self.measurements)


def _with_integer(line: str) -> str:
    """The library writes `7.0` and `1.2e+07`, but a program may read a count with `int()`."""
    series, _, value = line.rpartition(" ")
    if series and not series.startswith("#") and (number := float(value)).is_integer():
        return f"{series} {int(number)}"
    return line


def render_metrics(statistics: Statistics, measurements: Measurements | None) -> Metrics:
    """The registry is this scrape's own, so that any number of apps can share a process."""
    registry = CollectorRegistry()
    registry.register(_Scrape(statistics, measurements))
    lines = generate_latest(registry).decode().split("\n")
    return Metrics("\n".join(map(_with_integer, lines)))
