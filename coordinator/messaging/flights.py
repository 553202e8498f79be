"""The sends that are under way. Each is a task of its own, so a caller that gives up stops nothing."""

from collections.abc import Awaitable, Callable
from copy import copy

import attrs
import trio

from coordinator_storage.directory.records import DeliveryOutcome
from coordinator_storage.errors import CoordinatorError, Unavailable

from ..actors.runtime import Runtime


@attrs.define
class _Flight:
    landed: trio.Event = attrs.field(factory=trio.Event)
    result: DeliveryOutcome | Exception | None = None


class Flights:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._flights: dict[object, _Flight] = {}

    def __bool__(self) -> bool:
        return bool(self._flights)

    async def join(self, key: object, job: Callable[[], Awaitable[DeliveryOutcome]]) -> DeliveryOutcome:
        """Start `job`, unless one is running under that key, and wait for its outcome."""
        await trio.lowlevel.checkpoint_if_cancelled()
        journal = self._runtime.journal
        journal.check()
        if (flight := self._flights.get(key)) is None:
            flight = self._flights[key] = _Flight()
            self._runtime.nursery.start_soon(self._fly, key, flight, job)
        await flight.landed.wait()
        if isinstance(flight.result, DeliveryOutcome):
            return flight.result
        journal.check()
        raise copy(flight.result or Unavailable("the send was cut short; retry it with the same key"))

    @trio.lowlevel.enable_ki_protection
    async def _fly(self, key: object, flight: _Flight, job: Callable[[], Awaitable[DeliveryOutcome]]) -> None:
        """An unforeseen error ends this life of the journal: it may have left a claim behind."""
        try:
            flight.result = await job()
        except CoordinatorError as error:
            flight.result = error
        finally:
            del self._flights[key]
            flight.landed.set()
            self._runtime.notice_quiet()
