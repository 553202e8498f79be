"""Dispatches that a host begins for work of its own, and how their notices reach local sessions."""

import logging
from collections.abc import Callable
from typing import Any

import trio

from coordinator_storage.codec import copy_record, from_json, to_json
from coordinator_storage.completions.ledger import DispatchLedger
from coordinator_storage.completions.records import (
    CompletionAbandonInput,
    CompletionAppliedReceipt,
    CompletionIntent,
    CompletionProvider,
    CompletionTarget,
)
from coordinator_storage.completions.registry import ProviderRegistry
from coordinator_storage.completions.store import CompletionStore
from coordinator_storage.completions.tables import DISPATCHES, owed
from coordinator_storage.errors import InvalidInput, Unavailable
from coordinator_storage.journal import JournalSource, Lookup, Query, Transaction
from coordinator_storage.sessions.tables import SESSIONS
from coordinator_storage.submissions.inputs import split_session_key
from coordinator_storage.values import Json, Limits

from ..actors.actor import SessionActor
from ..actors.admission import prepare_admission
from ..actors.detached import run_detached
from ..actors.runtime import Runtime
from ..outbox.outbox import Outbox
from .dispatching import notice_request

logger = logging.getLogger("coordinator")

_POLL_SECONDS = 1.0
_PROVIDER_TIMEOUT_SECONDS = 60.0


class _JournalProvider(CompletionStore):
    """Lets go of a dispatch's pins when it closes."""

    on_closed: Callable[[str], None]

    async def acknowledge_applied(self, receipt: CompletionAppliedReceipt) -> None:
        await super().acknowledge_applied(receipt)
        self.on_closed(receipt.dispatch_id)

    async def abandon_dispatch(self, input: CompletionAbandonInput) -> None:
        await super().abandon_dispatch(input)
        dispatch = await (await self._source()).get(DISPATCHES, input.dispatch_id)
        if dispatch is None or dispatch.closed_at is not None:
            self.on_closed(input.dispatch_id)


class Providers(ProviderRegistry):
    """`hub.providers`. The journal's own provider is registered from the start."""

    def __init__(self, source: JournalSource, limits: Limits, collector: Callable[[], "Collector"]) -> None:
        super().__init__()
        self._source = source
        self._limits = limits
        self._collector = collector
        self._own = _JournalProvider(source, limits, lambda tx, target: collector().owe(tx, target))
        self._own.on_closed = self._unpin
        self._changed = trio.lowlevel.ParkingLot()
        self.register(self._own)
        self.subscribe(lambda _: self._changed.unpark_all())

    def pin_dispatch(self, dispatch_id: str, provider: CompletionProvider) -> Callable[[], None]:
        self._changed.unpark_all()
        return super().pin_dispatch(dispatch_id, provider)

    async def notify(self, target: CompletionTarget) -> None:
        """Say that a provider of your own has something for `target`, so that it need not be polled for."""
        target = copy_record(target, CompletionTarget, self._limits)
        journal = await self._source()
        tx = journal.begin()
        self._collector().owe(tx, target)
        await journal.commit(tx)

    def _foreign(self) -> list[CompletionProvider]:
        providers = [self.current(), *(pin.provider for pin in self._pins.values())]
        return list({id(p): p for p in providers if p is not None and p is not self._own}.values())


class Collector:
    """Asks the providers what a session is owed, and admits each notice under its delivery id."""

    def __init__(self, runtime: Runtime, outbox: Outbox, providers: Providers) -> None:
        self._runtime = runtime
        self._outbox = outbox
        self._providers = providers
        self.on_closed = providers._unpin
        outbox.deliverers["collect"] = self._collect

    def owe(self, tx: Transaction, target: CompletionTarget) -> None:
        """A target that is not a local session is the host's own business."""
        try:
            agent, _, _ = split_session_key(target.session_id)
        except InvalidInput:
            return
        if agent in self._runtime.settings.agents:
            lane = f"collect {target.session_id}"
            self._outbox.owe(tx, "collect", target.session_id, to_json(target), lane=lane)

    async def recover(self) -> None:
        """A program that drove the store may have left notices due, with no debt to say so."""
        journal = self._runtime.journal
        rows = await journal.select_all(owed())
        tx = journal.begin()
        for target in dict.fromkeys(
            DispatchLedger(r).seed.target for r in rows if not r.plan and r.notification
        ):
            self.owe(tx, target)
        journal.submit(tx)

    async def _collect(self, body: Json) -> None:
        target = from_json(body, CompletionTarget)
        for intent in await self._providers._own.list_recoverable(target):
            await self._runtime.call(target.session_id, self._admit, intent, True)
        if not await self._collect_foreign(target):
            raise Unavailable("a provider failed, and will be asked again")

    async def _collect_foreign(self, target: CompletionTarget) -> bool:
        """Return whether every provider answered. One that fails holds up no other."""
        all_answered = True
        for provider in self._providers._foreign():
            try:
                await self._collect_from(provider, target)
            except Exception:
                self._runtime.journal.check()
                logger.warning("a provider failed for session %r", target.session_id, exc_info=True)
                all_answered = False
        return all_answered

    async def _ask(self, method: Callable[[Any], Any], argument: object) -> Any:
        with trio.fail_after(_PROVIDER_TIMEOUT_SECONDS):
            return await run_detached(self._runtime.settings, method, argument)

    async def _collect_from(self, provider: CompletionProvider, target: CompletionTarget) -> None:
        """Once the notice is in our journal it cannot be lost, so the provider is acknowledged at once."""
        for listed in await self._ask(provider.list_recoverable, target):
            try:
                intent = copy_record(listed, CompletionIntent, self._runtime.settings.limits)
            except InvalidInput as error:
                logger.warning("a provider's intent for session %r is skipped: %s", target.session_id, error)
                continue
            if await self._runtime.call(target.session_id, self._admit, intent, False):
                receipt = CompletionAppliedReceipt(
                    delivery_id=intent.delivery_id,
                    dispatch_id=intent.dispatch_id,
                    target=intent.target,
                    content_revision=intent.content_revision,
                    applied_at=self._runtime.environment.now_ms(),
                )
                await self._ask(provider.acknowledge_applied, receipt)
                self.on_closed(intent.dispatch_id)

    async def _admit(self, actor: SessionActor, intent: CompletionIntent, is_ours: bool) -> bool:
        """Return whether the intent has been dealt with. It is not, if the session is another tenant's."""
        session, workspace = actor.session.row, intent.target.workspace_id
        request = notice_request(intent, None, origin={"completion": intent.dispatch_id} if is_ours else None)
        admission = await prepare_admission(actor, request, Lookup(DISPATCHES, (intent.dispatch_id,)))
        dispatches = admission.also[0] if is_ours else []
        if is_ours and not (dispatches and dispatches[0].plan is None and dispatches[0].closed_at is None):
            return True
        instance = admission.instance
        request.tenant = instance.tenant if instance else None if workspace == "default" else workspace
        if (request.tenant or "default") != workspace:
            logger.warning("dispatch %r names session %r in another workspace", intent.dispatch_id, actor.key)
            return False
        tx = actor.begin()
        if session.deleted_at is None and (
            session.generation <= 1 or is_ours or session.created_at <= intent.created_at
        ):
            admission.apply(tx)
        else:
            for dispatch in dispatches:
                DispatchLedger(dispatch).close(tx, tx.now, "its session was deleted")
                tx.after(lambda: self.on_closed(intent.dispatch_id))
        actor.submit(tx)
        return True

    async def poll(self) -> None:
        """A provider answers only for a target, so while there is a foreign one, go round the sessions."""
        journal, after = self._runtime.journal, ""
        while True:
            while not self._providers._foreign():
                await self._providers._changed.park()
            limit = self._runtime.environment.tuning.page_rows
            page = await journal.select(
                Query(SESSIONS, [("session_key", ">", after)], SESSIONS.key, limit=limit)
            )
            after = page[-1].session_key if len(page) == limit else ""
            for session in page:
                target = CompletionTarget(
                    workspace_id=session.tenant or "default", session_id=session.session_key
                )
                await self._collect_foreign(target)
            await trio.sleep(_POLL_SECONDS)
