"""The collector asks the providers what a session is owed, and admits each notice under its delivery id."""

import logging
from collections.abc import Callable
from typing import Any

import trio

from coordinator_storage.codec import copy_record, from_json, to_json
from coordinator_storage.completions.ledger import DispatchLedger
from coordinator_storage.completions.records import (
    CompletionAppliedReceipt,
    CompletionIntent,
    CompletionProvider,
    CompletionTarget,
)
from coordinator_storage.completions.tables import DISPATCHES, owed
from coordinator_storage.errors import InvalidInput, Unavailable
from coordinator_storage.journal import Lookup, Query, Transaction
from coordinator_storage.sessions.tables import SESSIONS
from coordinator_storage.submissions.inputs import split_session_key
from coordinator_storage.values import Json

from ..actors.actor import SessionActor
from ..actors.admission import prepare_admission
from ..actors.detached import run_detached
from ..actors.runtime import Runtime
from ..outbox.outbox import Outbox
from .dispatching import notice_request
from .plans import workspace_of
from .providers import KnownProviders

logger = logging.getLogger("coordinator")

_POLL_SECONDS = 1.0
_PROVIDER_TIMEOUT_SECONDS = 60.0


class Collector:
    def __init__(self, runtime: Runtime, outbox: Outbox, providers: KnownProviders) -> None:
        self._runtime = runtime
        self._outbox = outbox
        self._providers = providers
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
        for intent in await self._providers.own.list_recoverable(target):
            await self._runtime.call(target.session_id, self._admit, intent, True)
        if not await self._collect_foreign(target):
            raise Unavailable("a provider failed, and will be asked again")

    async def _collect_foreign(self, target: CompletionTarget) -> bool:
        """Return whether every provider answered. One that fails holds up no other."""
        all_answered = True
        for provider in self._providers.foreign():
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
                self._providers.pins.drop(intent.dispatch_id)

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
        if workspace_of(request.tenant) != workspace:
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
                tx.after(lambda: self._providers.pins.drop(intent.dispatch_id))
        actor.submit(tx)
        return True

    async def poll(self) -> None:
        """A provider answers only for a target, so while there is a foreign one, go round the sessions."""
        journal, after = self._runtime.journal, ""
        while True:
            while not self._providers.foreign():
                await self._providers.changed.park()
            limit = self._runtime.environment.tuning.page_rows
            page = await journal.select(
                Query(SESSIONS, [("session_key", ">", after)], SESSIONS.key, limit=limit)
            )
            after = page[-1].session_key if len(page) == limit else ""
            for session in page:
                target = CompletionTarget(
                    workspace_id=workspace_of(session.tenant), session_id=session.session_key
                )
                await self._collect_foreign(target)
            await trio.sleep(_POLL_SECONDS)
