"""The directory as the host sees it."""

import builtins
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager

from coordinator_storage.directory.addresses import Address, looks_like_address
from coordinator_storage.directory.checks import check_address, check_display_name, clean_entry
from coordinator_storage.directory.records import DeliveryOutcome, DirectoryEntry, HeldMessageRecord
from coordinator_storage.directory.store import CursorStore, DeliveryRecordStore, MailboxStore
from coordinator_storage.errors import CoordinatorError, InvalidInput, NotFound
from coordinator_storage.journal import JournalSource
from coordinator_storage.turns.calls import derive_id
from coordinator_storage.values import Limits, check_integer, check_name, check_text, dumps

from ...actors.engine import Deliverer, Engine, Feature
from ...core.commands import Addition, Ending
from ...core.session import SessionState
from ...limiter import ByteLimiter
from ..outbox.outbox import Outbox
from .envelopes import Draft, recipient_flaw
from .membership import Membership
from .recovery import DirectoryRecovery, recover
from .roster import Viewpoint, resolve
from .router import Router

_MOST_ENTRIES_IN_A_PAGE = 10_000


class Messaging(Feature):
    """The directory's parts, for one opening of the journal."""

    recovery: DirectoryRecovery

    def __init__(self, engine: Engine, outbox: Outbox) -> None:
        self.router = Router(engine, outbox)
        self.membership = Membership(self.router)

    def deliverers(self) -> Mapping[str, Deliverer]:
        engine, notices = self.router.engine, self.router.notices
        return {
            "mail": self.router.resume,
            "idle": lambda body: engine.call(body["session"], notices.notify, body),
        }

    def on_settle(self, session: SessionState, ending: Ending) -> Addition | None:
        return self.router.notices.on_settle(session)

    def on_delete(self, session: SessionState, by_retention: bool) -> Addition | None:
        return self.membership.on_delete(session)

    async def recover(self) -> None:
        self.recovery = await recover(self.router)

    def is_idle(self) -> bool:
        return not self.router.flights

    def is_working(self) -> bool:
        return bool(self.router.flights)


class Directory:
    """`hub.directory`: finding sessions and outside runtimes, and the mail between them.

    Without `tenant`, `list`, `resolve` and `send` see only what belongs to no tenant. The other methods check
    no tenant, so do not give them to a model as tools.
    """

    def __init__(
        self, source: JournalSource, limits: Limits, limiter: ByteLimiter, current: Callable[[], Messaging]
    ) -> None:
        self._source = source
        self._limits = limits
        self._limiter = limiter
        self._current = current
        self._deliveries = DeliveryRecordStore(source, limits)
        self._mailboxes = MailboxStore(source, limits)
        self.cursors = CursorStore(source, limits)

    @asynccontextmanager
    async def _durably(self) -> AsyncIterator[Messaging]:
        """Neither an answer nor a refusal leaves before what it reveals is durable."""
        journal = await self._source()
        try:
            yield self._current()
        except CoordinatorError:
            await journal.flush()
            raise
        await journal.flush()

    def _check_tenant(self, tenant: str | None) -> str | None:
        return None if tenant is None else check_name(tenant, "tenant", self._limits)

    def _check_id(self, message_id: str) -> str:
        return check_name(message_id, "message_id", self._limits)

    # Looking

    async def list(
        self,
        *,
        tenant: str | None = None,
        owner: str | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> builtins.list[DirectoryEntry]:
        """A tenant's sessions and outside runtimes, by address. `owner` adds the children in its tree.

        With `limit` it is a page of them. For the next, pass the last one's `address` as `after`.
        """
        owner_id = None if owner is None else Address.parse(owner).session_id
        tenant = self._check_tenant(tenant)
        after = "" if after is None else check_address(after)
        if limit is not None:
            check_integer(limit, "limit", most=_MOST_ENTRIES_IN_A_PAGE)
        async with self._durably() as messaging:
            return await messaging.router.roster.list_entries(tenant, owner_id, after, limit)

    async def resolve(self, to: str, *, tenant: str | None = None) -> DirectoryEntry:
        """The entry that an address or a name means. Raises `NotFound`, with the reason, if there is none."""
        if flaw := recipient_flaw(check_text(to, "to"), self._limits):
            raise InvalidInput(flaw)
        if looks_like_address(to):
            Address.parse(to)
        async with self._durably() as messaging:
            router, viewpoint = messaging.router, Viewpoint(self._check_tenant(tenant))
            found = await resolve(router.engine.journal, router.roster, to, viewpoint)
            if isinstance(found, DeliveryOutcome):
                raise NotFound(found.reason)
            return found

    async def receipt(self, message_id: str) -> DeliveryOutcome | None:
        """A message's outcome as it stands. That of held mail changes when the hold ends."""
        record = await self._deliveries.get(message_id)
        return record.outcome if record else None

    async def recovery(self) -> DirectoryRecovery:
        """What was put right when the database was last opened."""
        async with self._durably() as messaging:
            return messaging.recovery

    # Sending

    async def send(
        self,
        to: str,
        body: str,
        *,
        key: str | None = None,
        tenant: str | None = None,
        sender: str | None = None,
        in_reply_to: str | None = None,
    ) -> DeliveryOutcome:
        """Send mail to an address or a name: as your program, or for `sender`, whose tenant then applies.

        The same `key`, sender and `to` give the first receipt again. `in_reply_to` is the id of the
        message that caused this one, so that its hops are still counted through an outside runtime.
        """
        draft, tenant = Draft.of(to, body, False, self._limits), self._check_tenant(tenant)
        key = None if key is None else check_name(key, "key", self._limits)
        await self._limiter.enter(len(draft.body))
        try:
            hop_count = 0 if in_reply_to is None else await self._hop_count_of(in_reply_to) + 1
            entry = None if sender is None else await self._sender_at(sender, tenant)
            router = self._current().router
            message_id = router.engine.environment.new_id()
            if key is not None:
                message_id = derive_id(dumps([entry.tenant if entry else tenant, sender, draft.to, key]))
            return await router.send(
                message_id, draft, entry, tenant, hop_count, router.engine.settings.current_trace()
            )
        finally:
            self._limiter.leave(len(draft.body))

    async def _hop_count_of(self, message_id: str) -> int:
        if (record := await self._deliveries.get(message_id)) is None:
            raise NotFound(f"there is no message {message_id!r}; in_reply_to is an envelope's message_id")
        return record.message.hop_count

    async def _sender_at(self, address: str, tenant: str | None) -> DirectoryEntry:
        async with self._durably() as messaging:
            entry = await messaging.router.roster.find(check_text(address, "sender"))
            if entry is None or tenant not in (None, entry.tenant):
                raise NotFound(f"nobody has the sender's address {address}; register it first")
            return entry

    # Held mail

    async def held(self, address: str) -> builtins.list[HeldMessageRecord]:
        """The mail that is held for a receiver, oldest first."""
        return await self._mailboxes.list_held(address)

    async def release(self, address: str, message_id: str) -> DeliveryOutcome:
        """Deliver held mail, and return its receipt. It stays `held` while the receiver has no room."""
        return await self._current().router.release(check_address(address), self._check_id(message_id))

    async def discard(self, address: str, message_id: str) -> bool:
        """Refuse held mail. Returns `False` if it is not held."""
        holds = self._current().router.holds
        return await holds.refuse(
            check_address(address), self._check_id(message_id), "the receiver discarded it"
        )

    # Runtimes outside this process

    async def register(self, entry: DirectoryEntry) -> None:
        """Add or replace an entry. Raises `Conflict` if its name is taken, or its generation has passed."""
        entry = clean_entry(entry, self._limits)
        if entry.display_name is not None:
            check_display_name(entry.display_name, self._limits)
        async with self._durably() as messaging:
            await messaging.membership.register(entry)

    async def forget(self, address: str) -> None:
        """Remove an entry, with its cursor, its name, its held mail and the subscriptions to it."""
        async with self._durably() as messaging:
            await messaging.membership.forget(check_address(address))

    async def report_idle(self, address: str) -> None:
        """Mark a runtime idle, and tell those who asked to know."""
        async with self._durably() as messaging:
            await messaging.membership.report_idle(check_address(address))
