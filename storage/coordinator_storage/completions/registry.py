"""Which provider takes new dispatches, and which one each unfinished dispatch is pinned to."""

import logging
from collections import Counter
from collections.abc import Callable

import attrs
import trio

from ..errors import Conflict
from .records import CompletionProvider

logger = logging.getLogger("coordinator")


@attrs.frozen(kw_only=True)
class RegistrySnapshot:
    generation: int
    provider: CompletionProvider | None = None


@attrs.define(eq=False)
class _Pin:
    provider: CompletionProvider
    count: int = 0


class ProviderRegistry:
    """It lives in memory. Each function that a method returns undoes that call, once."""

    def __init__(self) -> None:
        self._snapshot = RegistrySnapshot(generation=0)
        self._pins: dict[str, _Pin] = {}
        self._pinned_by_provider: Counter[int] = Counter()
        """Keyed by `id`, as a provider need not be hashable. Its pins keep it alive."""
        self._listeners: dict[object, Callable[[RegistrySnapshot], object]] = {}
        self._unpinned = trio.lowlevel.ParkingLot()

    def current(self) -> CompletionProvider | None:
        return self._snapshot.provider

    def snapshot(self) -> RegistrySnapshot:
        return self._snapshot

    def register(self, provider: CompletionProvider) -> Callable[[], None]:
        """Replace the current provider. The result clears it, unless it was replaced in turn."""
        generation = self._snapshot.generation + 1
        self._install(provider)

        def dispose() -> None:
            if self._snapshot.generation == generation:
                self._install(None)

        return dispose

    def _install(self, provider: CompletionProvider | None) -> None:
        self._snapshot = RegistrySnapshot(generation=self._snapshot.generation + 1, provider=provider)
        for token, listener in list(self._listeners.items()):
            if token in self._listeners:  # An earlier listener may have unsubscribed it.
                self._tell(listener)

    def _tell(self, listener: Callable[[RegistrySnapshot], object]) -> None:
        try:
            listener(self._snapshot)
        except Exception:
            logger.exception("a listener of the provider registry raised, and was skipped")

    def subscribe(self, listener: Callable[[RegistrySnapshot], object]) -> Callable[[], None]:
        """Call `listener` now, and after each change."""
        token = object()
        self._listeners[token] = listener
        self._tell(listener)

        def unsubscribe() -> None:
            self._listeners.pop(token, None)

        return unsubscribe

    def provider_for_dispatch(self, dispatch_id: str) -> CompletionProvider | None:
        pin = self._pins.get(dispatch_id)
        return pin.provider if pin else None

    def pin_dispatch(self, dispatch_id: str, provider: CompletionProvider) -> Callable[[], None]:
        """Keep a dispatch with this provider, whatever is registered later. Pins are counted."""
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
                    self._unpin(dispatch_id)

        return release

    def _unpin(self, dispatch_id: str) -> None:
        if pin := self._pins.pop(dispatch_id, None):
            self._pinned_by_provider[id(pin.provider)] -= 1
            if not self._pinned_by_provider[id(pin.provider)]:
                del self._pinned_by_provider[id(pin.provider)]
                self._unpinned.unpark_all()

    async def wait_for_provider_idle(self, provider: CompletionProvider) -> None:
        """Return once no dispatch is pinned to `provider`."""
        await trio.lowlevel.checkpoint()
        while id(provider) in self._pinned_by_provider:
            await self._unpinned.park()
