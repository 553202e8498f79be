"""Handing out the turns of one measurement, and counting those that come back right."""

import math
from time import perf_counter

import attrs


class WrongEcho(Exception):
    """A turn's result was not its message, so the measurement is void."""


def body_of(number: int, size_bytes: int) -> str:
    """A message of exactly this size, which differs from its neighbours."""
    return str(number).rjust(size_bytes, "x")[-size_bytes:]


@attrs.define
class Tally:
    """The clock starts with the first turn taken, and stops with the last one recorded.

    It hands out `count` turns at most, and stops after `seconds` once it has handed out `least`.
    """

    count: float = math.inf
    seconds: float = math.inf
    first: int = 0
    least: int = 0
    taken: int = attrs.field(default=0, init=False)
    latencies: list[float] = attrs.field(factory=list, init=False)
    _started_at: float = attrs.field(default=0.0, init=False)
    _ended_at: float = attrs.field(default=0.0, init=False)

    def take(self) -> int | None:
        """The number of the next turn, or `None` once the count or the time is used up."""
        if not self.taken:
            self._started_at = perf_counter()
        elif self.taken >= self.count or (
            self.taken >= self.least and perf_counter() - self._started_at >= self.seconds
        ):
            return None
        self.taken += 1
        return self.first + self.taken - 1

    def record(self, sent_at: float, body: str, echo: object) -> None:
        if echo != body:
            raise WrongEcho(f"sent {body[-40:]!r} and got {echo!r:.60}")
        self._ended_at = perf_counter()
        self.latencies.append(self._ended_at - sent_at)

    def summary(self) -> dict[str, float]:
        latencies, seconds = sorted(self.latencies), self._ended_at - self._started_at
        return {
            "turns": len(latencies),
            "seconds": seconds,
            "turns_per_second": len(latencies) / seconds,
            "p50_ms": 1000 * latencies[math.ceil(0.5 * len(latencies)) - 1],
            "p99_ms": 1000 * latencies[math.ceil(0.99 * len(latencies)) - 1],
        }
