"""Which provider takes new dispatches, and which ones still have unfinished dispatches."""

import logging
from collections.abc import Callable

import attrs

from .pins import Pins
from .records import CompletionProvider

logger = logging.getLogger("coordinator")


@attrs.frozen(kw_only=True)
class RegistrySnapshot:
    """The current provider, if any. `generation` rises at each change."""

    generation: int
    provider: CompletionProvider | None = None


class ProviderRegistry:
    """Which provider takes new dispatches, and which keeps each unfinished one. It lives in memory.

    `register`, `subscribe` and `pin_dispatch` each return a function that undoes that call, once.
    """

    def __init__(self) -> None:
        self._snapshot = RegistrySnapshot(generation=0)
        self._listeners: dict[object, Callable[[RegistrySnapshot], object]] = {}
        self._pins = Pins()

    def current(self) -> CompletionProvider | None:
        """The provider that takes new dispatches, if one is registered."""
        return self._snapshot.provider

    def snapshot(self) -> RegistrySnapshot:
        """The current provider, with a number that tells whether it has changed."""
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
        """The provider that a dispatch is pinned to, if any."""
        return self._pins.provider_of(dispatch_id)

    def pin_dispatch(self, dispatch_id: str, provider: CompletionProvider) -> Callable[[], None]:
        """Keep a dispatch with this provider, whatever is registered later. Pins are counted."""
        return self._pins.add(dispatch_id, provider)

    async def wait_for_provider_idle(self, provider: CompletionProvider) -> None:
        """Return once no dispatch is pinned to `provider`."""
        await self._pins.wait_until_unused(provider)
