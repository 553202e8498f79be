"""The collector asks the providers what a session is owed, and admits each notice under its delivery id."""

import logging
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import attrs

from coordinator_storage.codec import from_json, from_text, to_json
from coordinator_storage.completions.checks import clean_intent, harmless_flaws
from coordinator_storage.completions.ledger import DispatchLedger
from coordinator_storage.completions.plans import place_of, workspace_of
from coordinator_storage.completions.records import (
    CompletionAppliedReceipt,
    CompletionDispatchSeed,
    CompletionIntent,
    CompletionProvider,
    CompletionTarget,
)
from coordinator_storage.completions.tables import DISPATCHES, owed
from coordinator_storage.errors import InvalidInput, Unavailable
from coordinator_storage.journal import Lookup, Transaction
from coordinator_storage.loops import checkpoint
from coordinator_storage.sessions.tables import KEYS, SESSIONS
from coordinator_storage.submissions.inputs import split_session_key
from coordinator_storage.values import Json, digest, show

from ...actors.engine import Deliverer, Engine, Feature, Job
from ...core.admission import Admission, Incoming, prepare_admission
from ...core.commands import Reading
from ...core.session import SessionState
from ..outbox.outbox import Outbox
from .dispatching import notice_request
from .polling import Poller
from .providers import KnownProviders

logger = logging.getLogger("coordinator")

_PROVIDER_TIMEOUT_SECONDS = 60.0
_MOST_WARNINGS_REMEMBERED = 4096
_TELLING_FIELDS = ("dispatch_id", "reservation_id", "created_at", "outcome", "summary", "resources")
"""Two intents that differ in one of these are two notices."""


class Collector(Feature):
    def __init__(self, engine: Engine, outbox: Outbox, providers: KnownProviders) -> None:
        self._engine = engine
        self._outbox = outbox
        self._providers = providers
        self._warned: set[tuple[str, str]] = set()
        self._in_grace: set[str] = set()
        """The dispatches that will be salvaged in a moment, unless their host finalizes them first."""

    def deliverers(self) -> Mapping[str, Deliverer]:
        return {"collect": self._collect}

    def workers(self) -> Mapping[str, Job]:
        return {
            "collector": Poller(self._engine, self._providers, self._try_collecting, self._try_pruning).run
        }

    def is_idle(self) -> bool:
        return not self._in_grace

    def ask_later(self, tx: Transaction, target: CompletionTarget) -> None:
        """A target that is not a local session is the host's own business."""
        try:
            agent, _, _ = split_session_key(target.session_id)
        except InvalidInput:
            return
        if agent in self._engine.settings.agents:
            lane = f"collect {target.session_id}"
            self._outbox.add(tx, "collect", target.session_id, to_json(target), lane=lane)

    async def recover(self) -> None:
        """Put the pins right, and look for notices that are due with no outbox item to say so.

        A program that drove the store leaves those, and so does a grace that a stop cut short.
        """
        journal, providers = self._engine.journal, self._providers
        columns = ("session_id", "dispatch_id", "owner", "notification", "seed")
        rows: list[Any] = await journal.select_all(attrs.evolve(owed(), columns=columns))
        pinned = dict.fromkeys(providers.pins.dispatches_of(providers.own))
        targets: set[CompletionTarget] = set()
        size = self._engine.environment.tuning.page_rows
        for start in range(0, len(rows), size):
            tx = journal.begin()
            for _, dispatch_id, owner, notification, seed in rows[start : start + size]:
                pinned.pop(dispatch_id, None)
                if owner is not None:  # Subagents'. A host's is pinned again if the host begins it again.
                    providers.note_begun(dispatch_id)
                elif (
                    notification and (target := from_text(seed, CompletionDispatchSeed).target) not in targets
                ):
                    targets.add(target)
                    self.ask_later(tx, target)
            await journal.commit(tx)
        for dispatch_id in pinned:
            if await journal.get(DISPATCHES, dispatch_id):  # The commit that closed it was said to fail.
                providers.note_closed(dispatch_id)
            await checkpoint()

    async def _collect(self, body: Json) -> None:
        target = from_json(body, CompletionTarget)
        for intent in await self._providers.list_own(target, partial(self._may_salvage, target)):
            await self._deliver(intent, is_ours=True)
        # One provider that fails holds up no other.
        if not all([await self._try_collecting(each, target) for each in self._providers.foreign()]):
            raise Unavailable("a provider failed, and will be asked again")

    # Salvage

    def _may_salvage(self, target: CompletionTarget, dispatch_id: str) -> bool:
        """If not yet, come back by a timer: an item that waited would hold up the target's other notices."""
        if seconds := self._providers.graces.seconds_left(dispatch_id):
            self._in_grace.add(dispatch_id)
            come_back = partial(self._come_back, target, dispatch_id)
            self._engine.timers.set(("grace", dispatch_id), seconds, come_back)
        return not seconds

    def _come_back(self, target: CompletionTarget, dispatch_id: str) -> None:
        journal = self._engine.journal
        if journal.failure is None:  # Otherwise the next opening finds it.
            tx = journal.begin()
            self.ask_later(tx, target)
            tx.after(partial(self.end_grace, dispatch_id))
            journal.submit(tx)

    def end_grace(self, dispatch_id: str) -> None:
        if dispatch_id in self._in_grace:
            self._in_grace.remove(dispatch_id)
            self._engine.timers.cancel(("grace", dispatch_id))
            self._engine.work.lessened.notify()

    # The host's own providers

    async def _ask(self, method: Callable[[Any], Any], argument: object) -> Any:
        return await self._engine.call_host(_PROVIDER_TIMEOUT_SECONDS, method, argument)

    async def _try_pruning(self, provider: CompletionProvider) -> None:
        try:
            await self._ask(provider.prune, self._engine.environment.now_ms())
        except Exception:
            self._engine.journal.check()
            logger.warning("a provider failed to prune", exc_info=True)

    async def _try_collecting(self, provider: CompletionProvider, target: CompletionTarget) -> bool:
        """Return whether the provider answered."""
        try:
            for intent in await self._screen(await self._ask(provider.list_recoverable, target), target):
                await self._collect_one(provider, intent)
        except Exception:
            self._engine.journal.check()
            logger.warning("a provider failed for session %r", target.session_id, exc_info=True)
            return False
        return True

    async def _screen(self, listing: Iterable[object], asked: CompletionTarget) -> list[CompletionIntent]:
        """Return the intents that are safe to act on. The rest stay with the provider, unacknowledged."""
        by_id: dict[str, list[CompletionIntent]] = {}
        for listed in list(listing):
            await checkpoint()
            try:
                intent = clean_intent(listed, asked, self._engine.settings.limits)
            except InvalidInput as error:
                self._warn(asked.session_id, f"is skipped: {error}")
                continue
            for flaw in harmless_flaws(intent, asked):
                self._warn(asked.session_id, f"departs from the contract: {flaw}")
            by_id.setdefault(intent.delivery_id, []).append(intent)
        safe = []
        for id, (first, *others) in by_id.items():
            if all(other == first for other in others):
                safe.append(first)
            else:  # The provider could take the acknowledgement of one for that of all.
                self._warn(asked.session_id, f"is skipped: several share the delivery_id {show(id)}")
        return safe

    async def _collect_one(self, provider: CompletionProvider, intent: CompletionIntent) -> None:
        """Once the notice is in our journal it cannot be lost, so the provider is acknowledged at once."""
        if await self._deliver(intent, is_ours=False):
            receipt = CompletionAppliedReceipt(
                delivery_id=intent.delivery_id,
                dispatch_id=intent.dispatch_id,
                target=intent.target,
                content_revision=intent.content_revision,
                applied_at=self._engine.environment.now_ms(),
            )
            await self._ask(provider.acknowledge_applied, receipt)
            self._providers.pins.drop(intent.dispatch_id)

    def _warn(self, session_key: str, problem: str) -> None:
        """What is skipped is listed again at every poll, and must not flood the log."""
        if (session_key, problem) not in self._warned:
            if len(self._warned) >= _MOST_WARNINGS_REMEMBERED:
                self._warned.clear()
            self._warned.add((session_key, problem))
            logger.warning("a provider's intent for session %r %s", session_key, problem)

    # Admission

    async def _deliver(self, intent: CompletionIntent, *, is_ours: bool) -> bool:
        """Return whether the intent has been dealt with, so that it may be acknowledged."""
        key, root_place = intent.target.session_id, None
        if intent.reply_target == "main":
            sessions, heard = await self._engine.journal.look(
                Lookup(SESSIONS, (key,)), Lookup(KEYS, (key, intent.delivery_id))
            )
            # In a database of format 1, the subagent itself may have been given the notice.
            if sessions and sessions[0].root_key and not heard:
                key, root_place = sessions[0].root_key, place_of(sessions[0]).partition(".")[0]
        return await self._engine.call(key, self._admit, intent, is_ours, root_place)

    def _admit(
        self,
        session: SessionState,
        tx: Transaction,
        intent: CompletionIntent,
        is_ours: bool,
        root_place: str | None,
    ) -> Reading[bool]:
        row, workspace = session.ledger.row, intent.target.workspace_id
        admission = yield from _prepare_notice(session, intent, is_ours)
        if admission is None:
            problem = f"another notice has had the delivery id of dispatch {intent.dispatch_id!r}"
            self._warn(session.key, f"is skipped: {problem}; give each dispatch ids of its own")
            return False
        dispatches = admission.also[0] if is_ours else []
        if is_ours and not (dispatches and dispatches[0].plan is None and dispatches[0].closed_at is None):
            return True
        instance, request = admission.instance, admission.request
        request.tenant = instance.tenant if instance else None if workspace == "default" else workspace
        if workspace_of(request.tenant) != workspace:
            self._warn(session.key, f"is skipped: dispatch {intent.dispatch_id!r} names another workspace")
            return False
        # Deleting a session closes our dispatches to it, but it cannot reach those of another provider.
        is_successor = row.generation > 1 and not is_ours and row.created_at > intent.created_at
        if row.deleted_at is None and not is_successor and root_place in (None, place_of(row)):
            admission.apply(tx)
        else:
            for dispatch in dispatches:
                DispatchLedger(dispatch).close(tx, tx.now, "its session was deleted")
                tx.after(partial(self._providers.note_closed, intent.dispatch_id))
        return True


def _prepare_notice(
    session: SessionState, intent: CompletionIntent, is_ours: bool
) -> Reading[Admission | None]:
    """Return `None` if a foreign intent's delivery id has been used for something else.

    A host can begin a dispatch with the ids of one that has been pruned, whose key we still have. The
    two must not pass for one. Our own intents are frozen, so other content proves a new dispatch, which
    gets a key of its own. Another provider may have changed an old intent, so it is left to explain.
    """
    request = notice_request(intent, None, origin={"completion": intent.dispatch_id} if is_ours else None)
    message, id = request.items[0].message, intent.delivery_id
    content = digest([message.data[name] for name in _TELLING_FIELDS])
    for key in (id, f"{id}:{content}") if is_ours else (id,):
        request.items = [Incoming(message, key, content)]
        admission = yield from prepare_admission(session, request, Lookup(DISPATCHES, (intent.dispatch_id,)))
        known = admission.keys.get(key)
        if known is None or known.digest in (content, id):  # Format 1 stored the id.
            return admission
    return None
