"""The providers of dispatches that a host begins for work of its own."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import trio

from coordinator_storage.codec import copy_record
from coordinator_storage.completions.pins import Pins
from coordinator_storage.completions.records import (
    CompletionAbandonInput,
    CompletionDispatchHandle,
    CompletionDispatchSeed,
    CompletionIntent,
    CompletionProvider,
    CompletionTarget,
)
from coordinator_storage.completions.registry import ProviderRegistry, RegistrySnapshot
from coordinator_storage.completions.store import CompletionStore
from coordinator_storage.completions.tables import DispatchRow
from coordinator_storage.errors import NotFound
from coordinator_storage.journal import Journal, JournalSource, Transaction
from coordinator_storage.loops import Signal
from coordinator_storage.submissions.inputs import split_session_key
from coordinator_storage.values import Limits

from ...actors.tasks import Tasks

_AskLater: TypeAlias = Callable[[Transaction, CompletionTarget], None]
"""Adds the outbox item that has the collector ask for a target's notices."""

GRACE_SECONDS = 5.0


class Graces:
    """The time that a host has to finalize a dispatch, before the collector salvages it.

    Salvage is for a host that died between its last publication and `finalize_delivery`. One that has
    just written to the dispatch is alive, and may yet give another outcome than its tasks would suggest.
    So each write starts the grace again. It is kept in memory alone: the host that wrote before this
    open is gone, and there is nobody to wait for.
    """

    def __init__(self) -> None:
        self._ends: OrderedDict[str, float] = OrderedDict()
        """By dispatch id, the soonest first."""

    def start(self, dispatch_id: str) -> None:
        now = trio.current_time()
        self._ends.pop(dispatch_id, None)
        while self._ends and next(iter(self._ends.values())) <= now:
            self._ends.popitem(last=False)
        self._ends[dispatch_id] = now + GRACE_SECONDS

    def seconds_left(self, dispatch_id: str) -> float:
        now = trio.current_time()
        return max(0.0, self._ends.get(dispatch_id, now) - now)


class _JournalProvider(CompletionStore):
    """Keeps the pins and the graces in step with what the host writes.

    A pin comes and goes in a commit's callbacks, which run in the order of the writes and whether or
    not the caller is still waiting. So a dispatch is never pinned after it has closed.
    """

    def __init__(self, source: JournalSource, limits: Limits, known: "KnownProviders") -> None:
        super().__init__(source, limits, known.ask_later)
        self._known = known

    def _note_write(self, journal: Journal, row: DispatchRow, *, is_beginning: bool) -> None:
        known, id = self._known, row.dispatch_id
        if row.closed_at is not None:
            journal.when_durable(partial(known.note_closed, id))
            return
        if is_beginning:
            journal.when_durable(partial(known.note_begun, id))
        if row.status == "open":
            known.graces.start(id)
            journal.when_durable(partial(known.graces.start, id))  # A slow commit is not the host's delay.
        else:
            journal.when_durable(partial(known.on_decided, id))


class KnownProviders:
    """What the host tells `hub.providers`, for the collector to read. It outlives a reopening.

    `on_decided` is given the id of a dispatch that needs no salvage any more.
    """

    def __init__(
        self, source: JournalSource, limits: Limits, ask_later: _AskLater, on_decided: Callable[[str], None]
    ) -> None:
        self.ask_later = ask_later
        self.on_decided = on_decided
        self.pins = Pins()
        self.graces = Graces()
        self.own = _JournalProvider(source, limits, self)
        self.changed = Signal()
        self._current: CompletionProvider | None = None

    def note_current(self, snapshot: RegistrySnapshot) -> None:
        self._current = snapshot.provider
        self.changed.notify()

    def note_begun(self, dispatch_id: str) -> None:
        """Pin one of the journal's dispatches, unless the host has pinned it to a wrapper of ours."""
        if (pinned := self.pins.provider_of(dispatch_id)) is None or pinned is self.own:
            self.pins.add(dispatch_id, self.own)

    def note_closed(self, dispatch_id: str) -> None:
        self.pins.drop(dispatch_id)
        self.on_decided(dispatch_id)

    async def list_own(
        self, target: CompletionTarget, may_salvage: Callable[[str], bool]
    ) -> list[CompletionIntent]:
        return await self.own._list_owed(target, "coordinator", may_salvage)

    def foreign(self) -> list[CompletionProvider]:
        """The host's own providers that are current or pinned, each once."""
        providers = [self._current, *self.pins.providers()]
        return list({id(p): p for p in providers if p is not None and p is not self.own}.values())

    def pinned_by_hand(self) -> list[CompletionProvider]:
        """Those of them with a pin whose target is unknown."""
        return [provider for provider in self.foreign() if None in self.pins.targets_of(provider)]

    def with_unknown_targets(self) -> list[CompletionProvider]:
        """Those of them that could owe any session."""
        return [p for p in self.foreign() if p is self._current or None in self.pins.targets_of(p)]


class Providers(ProviderRegistry):
    """`hub.providers`. One that keeps dispatches in our own database is registered from the start."""

    def __init__(self, source: JournalSource, limits: Limits, known: KnownProviders, tasks: Tasks) -> None:
        super().__init__()
        self._tasks = tasks
        self._source = source
        self._limits = limits
        self._known = known
        self._pins = known.pins
        self.register(known.own)
        self.subscribe(known.note_current)

    def register(self, provider: CompletionProvider) -> Callable[[], None]:
        return self._tasks.call_from_any_thread(partial(super().register, provider))

    def subscribe(self, listener: Callable[[RegistrySnapshot], object]) -> Callable[[], None]:
        return self._tasks.call_from_any_thread(partial(super().subscribe, listener))

    def pin_dispatch(self, dispatch_id: str, provider: CompletionProvider) -> Callable[[], None]:
        return self._tasks.call_from_any_thread(partial(self._pin, dispatch_id, provider))

    def _pin(self, dispatch_id: str, provider: CompletionProvider) -> Callable[[], None]:
        self._known.changed.notify()
        return super().pin_dispatch(dispatch_id, provider)

    async def _provider_of(self, dispatch_id: str) -> CompletionProvider:
        (await self._source()).check_ownership()
        pinned = self.provider_for_dispatch(dispatch_id)
        if (provider := self.current() if pinned is None else pinned) is None:
            raise NotFound(f"no provider is registered to take dispatch {dispatch_id!r}; register one")
        return provider

    async def begin_dispatch(self, seed: CompletionDispatchSeed) -> CompletionDispatchHandle:
        """Begin a dispatch to a local session on the current provider, and pin it there."""
        seed = copy_record(seed, CompletionDispatchSeed, self._limits)
        split_session_key(seed.target.session_id)
        provider = await self._provider_of(seed.dispatch_id)
        if provider is self._known.own:
            return await provider.begin_dispatch(seed)
        release = self._pins.add(seed.dispatch_id, provider, seed.target)
        self._known.changed.notify()
        try:
            return await provider.begin_dispatch(seed)
        except BaseException:
            release()
            raise

    async def abandon_dispatch(self, input: CompletionAbandonInput) -> None:
        """Abandon a dispatch on the provider that it is pinned to, or else the current one, and unpin it."""
        input = copy_record(input, CompletionAbandonInput, self._limits)
        provider = await self._provider_of(input.dispatch_id)
        await provider.abandon_dispatch(input)
        if provider is not self._known.own:
            # Abandoning does nothing to a finalized dispatch, whose notice must still be collected.
            target = self._pins.target_of(input.dispatch_id)
            owed = () if target is None else await provider.list_recoverable(target)
            if not any(intent.dispatch_id == input.dispatch_id for intent in owed):
                self._pins.drop(input.dispatch_id)

    async def notify(self, target: CompletionTarget) -> None:
        """Say that a provider of your own has something for `target`, so that it need not be polled for."""
        target = copy_record(target, CompletionTarget, self._limits)
        journal = await self._source()
        tx = journal.begin()
        self._known.ask_later(tx, target)
        await journal.commit(tx)
