"""The providers of dispatches that a host begins for work of its own."""

from collections.abc import Callable
from typing import TypeAlias

import trio

from coordinator_storage.codec import copy_record
from coordinator_storage.completions.pins import Pins
from coordinator_storage.completions.records import (
    CompletionAbandonInput,
    CompletionAppliedReceipt,
    CompletionProvider,
    CompletionTarget,
)
from coordinator_storage.completions.registry import ProviderRegistry, RegistrySnapshot
from coordinator_storage.completions.store import CompletionStore
from coordinator_storage.completions.tables import DISPATCHES
from coordinator_storage.journal import JournalSource, Transaction
from coordinator_storage.values import Limits

_Owe: TypeAlias = Callable[[Transaction, CompletionTarget], None]
"""Adds the debt that has the collector ask what a target is owed."""


class _JournalProvider(CompletionStore):
    """Lets go of a dispatch's pins when it closes."""

    def __init__(self, source: JournalSource, limits: Limits, owe: _Owe, pins: Pins) -> None:
        super().__init__(source, limits, owe)
        self._pins = pins

    async def acknowledge_applied(self, receipt: CompletionAppliedReceipt) -> None:
        await super().acknowledge_applied(receipt)
        self._pins.drop(receipt.dispatch_id)

    async def abandon_dispatch(self, input: CompletionAbandonInput) -> None:
        await super().abandon_dispatch(input)
        dispatch = await (await self._source()).get(DISPATCHES, input.dispatch_id)
        if dispatch is None or dispatch.closed_at is not None:
            self._pins.drop(input.dispatch_id)


class KnownProviders:
    """What the host tells `hub.providers`, for the collector to read. It outlives a life of the journal."""

    def __init__(self, source: JournalSource, limits: Limits, owe: _Owe) -> None:
        self.owe = owe
        self.pins = Pins()
        self.own = _JournalProvider(source, limits, owe, self.pins)
        self.changed = trio.lowlevel.ParkingLot()
        self._current: CompletionProvider | None = None

    def note_current(self, snapshot: RegistrySnapshot) -> None:
        self._current = snapshot.provider
        self.changed.unpark_all()

    def foreign(self) -> list[CompletionProvider]:
        """The host's own providers that are current or pinned, each once."""
        providers = [self._current, *self.pins.providers()]
        return list({id(p): p for p in providers if p is not None and p is not self.own}.values())


class Providers(ProviderRegistry):
    """`hub.providers`. The journal's own provider is registered from the start."""

    def __init__(self, source: JournalSource, limits: Limits, known: KnownProviders) -> None:
        super().__init__()
        self._source = source
        self._limits = limits
        self._known = known
        self._pins = known.pins
        self.register(known.own)
        self.subscribe(known.note_current)

    def pin_dispatch(self, dispatch_id: str, provider: CompletionProvider) -> Callable[[], None]:
        self._known.changed.unpark_all()
        return super().pin_dispatch(dispatch_id, provider)

    async def notify(self, target: CompletionTarget) -> None:
        """Say that a provider of your own has something for `target`, so that it need not be polled for."""
        target = copy_record(target, CompletionTarget, self._limits)
        journal = await self._source()
        tx = journal.begin()
        self._known.owe(tx, target)
        await journal.commit(tx)
