"""Which provider each unfinished dispatch is pinned to."""

from collections import Counter
from collections.abc import Callable

import attrs
import trio

from ..errors import Conflict
from .records import CompletionProvider


@attrs.define(eq=False)
class _Pin:
    provider: CompletionProvider
    count: int = 0


class Pins:
    def __init__(self) -> None:
        self._pins: dict[str, _Pin] = {}
        self._pinned_by_provider: Counter[int] = Counter()
        """Keyed by `id`, as a provider need not be hashable. Its pins keep it alive."""
        self._unpinned = trio.lowlevel.ParkingLot()

    def provider_of(self, dispatch_id: str) -> CompletionProvider | None:
        pin = self._pins.get(dispatch_id)
        return pin.provider if pin else None

    def providers(self) -> list[CompletionProvider]:
        """One for each pinned dispatch."""
        return [pin.provider for pin in self._pins.values()]

    def add(self, dispatch_id: str, provider: CompletionProvider) -> Callable[[], None]:
        """Return a function that takes this one count away, once."""
        if dispatch_id not in self._pins:
            self._pins[dispatch_id] = _Pin(provider)
            self._pinned_by_provider[id(provider)] += 1
        pin = self._pins[dispatch_id]
        if pin.provider is not provider:
            raise Conflict(f"dispatch {dispatch_id!r} is pinned to another provider")
        pin.count += 1
        released = False

        def release() -> None:
            nonlocal released
            if not released:
                released = True
                pin.count -= 1
                if not pin.count and self._pins.get(dispatch_id) is pin:
                    self.drop(dispatch_id)

        return release

    def drop(self, dispatch_id: str) -> None:
        """Unpin a dispatch, whatever its count."""
        if pin := self._pins.pop(dispatch_id, None):
            self._pinned_by_provider[id(pin.provider)] -= 1
            if not self._pinned_by_provider[id(pin.provider)]:
                del self._pinned_by_provider[id(pin.provider)]
                self._unpinned.unpark_all()

    async def wait_until_unused(self, provider: CompletionProvider) -> None:
        await trio.lowlevel.checkpoint()
        while id(provider) in self._pinned_by_provider:
            await self._unpinned.park()
