"""Where handlers run: each in a new task, alone in a nursery that a system task holds open.

No nursery of ours can hold a handler, as one that ignores cancellation would keep it from closing.
And a cancel scope costs more than a task, so a nursery that was never cancelled is used again.
"""

import contextvars
import logging
from collections.abc import Awaitable, Callable
from typing import TypeAlias

import trio

logger = logging.getLogger("coordinator")

Occupant: TypeAlias = Callable[[trio.Nursery], Awaitable[None]]


def _occupy(berth: trio.Nursery, occupant: Occupant) -> None:
    berth.start_soon(occupant, berth, name="coordinator turn")


class Berths:
    def __init__(self, context: contextvars.Context, spare: int) -> None:
        self._context = context
        self._spare = spare
        self._free: list[trio.Nursery] = []

    def start(self, occupant: Occupant) -> None:
        """Run `occupant(berth)` in a copy of the host's context. Cancelling that nursery cancels it alone."""
        while self._free:
            berth = self._free.pop()
            if not berth.cancel_scope.cancel_called:
                self._context.run(_occupy, berth, occupant)
                return
        trio.lowlevel.spawn_system_task(self._hold, occupant, context=self._context.copy())

    def vacate(self, berth: trio.Nursery) -> None:
        """The last thing that an occupant does."""
        if len(self._free) < self._spare:
            self._free.append(berth)
        else:
            berth.cancel_scope.cancel()

    async def _hold(self, occupant: Occupant) -> None:
        try:
            async with trio.open_nursery() as berth:
                _occupy(berth, occupant)
                await trio.sleep_forever()
        except* Exception:
            logger.warning("a handler left a cancel scope or a nursery open", exc_info=True)

    @trio.lowlevel.enable_ki_protection
    async def keep(self) -> None:
        """Keep the spare berths until cancelled."""
        try:
            await trio.sleep_forever()
        finally:
            self._spare = 0
            while self._free:
                self._free.pop().cancel_scope.cancel()
