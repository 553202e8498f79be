"""Everything that is due later, on trio's monotonic clock."""

import heapq
import math
from collections.abc import Callable, Hashable
from itertools import count

import trio

from coordinator_storage.environment import Environment


def backoff(environment: Environment, failures: int, first: float, longest: float) -> float:
    """Seconds to wait after this many failures in a row: doubling, with up to a quarter more at random."""
    return min(longest, math.ldexp(first, min(failures - 1, 40)) * (1 + environment.random() / 4))


class Timers:
    """Each key has one timer at most. The reconciler runs them; a callback must not raise."""

    def __init__(self) -> None:
        self._now = trio.lowlevel.current_clock().current_time
        self._live: dict[Hashable, tuple[float, int, Callable[[], object]]] = {}
        self._heap: list[tuple[float, int, Hashable]] = []
        self._tickets = count()
        self._sleep = trio.CancelScope()
        self._sleeping_until = -math.inf

    def set(self, key: Hashable, seconds: float, callback: Callable[[], object]) -> None:
        due, ticket = self._now() + seconds, next(self._tickets)
        self._live[key] = (due, ticket, callback)
        heapq.heappush(self._heap, (due, ticket, key))
        if len(self._heap) > 2 * len(self._live) + 64:
            self._heap = [(due, ticket, key) for key, (due, ticket, _) in self._live.items()]
            heapq.heapify(self._heap)
        if due < self._sleeping_until:
            self._sleep.deadline = self._sleeping_until = due

    def cancel(self, key: Hashable) -> float | None:
        """Return the seconds that were left, if there was a timer."""
        timer = self._live.pop(key, None)
        return None if timer is None else timer[0] - self._now()

    def callback_of(self, key: Hashable) -> Callable[[], object] | None:
        return self._live[key][2] if key in self._live else None

    def seconds_left(self, key: Hashable) -> float | None:
        timer = self._live.get(key)
        return None if timer is None else timer[0] - self._now()

    def fire_due(self) -> None:
        now = self._now()
        while self._heap:
            due, ticket, key = self._heap[0]
            timer = self._live.get(key)
            is_live = timer is not None and timer[1] == ticket
            if is_live and due > now:
                return
            heapq.heappop(self._heap)
            if is_live:
                self._live.pop(key)[2]()

    async def wait_until_due(self) -> None:
        self._sleeping_until = self._heap[0][0] if self._heap else math.inf
        with trio.CancelScope(deadline=self._sleeping_until) as self._sleep:
            await trio.sleep_forever()
