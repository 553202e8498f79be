"""The two kinds of receiver, behind the one interface that the router's rules are written against.

A rule calls `look`, and then the rest with no await in between.
"""

from typing import Any, Protocol

from coordinator_storage.directory.ledger import put_delivery
from coordinator_storage.directory.records import DeliveryOutcome, DirectoryEntry, Envelope
from coordinator_storage.directory.tables import claims_on
from coordinator_storage.journal import Journal, Transaction
from coordinator_storage.journal.tables import Read
from coordinator_storage.submissions.records import Message

from ..actors.actor import SessionActor
from ..actors.admission import Admission, Incoming, Request
from .adapters import Inbound
from .envelopes import delivery_record, write_receipt
from .roster import Roster, address_of

MOST_WAITING = 50
_FULL = f"the receiver's mailbox is full: {MOST_WAITING} messages wait for it"


class Receiver(Protocol):
    async def look(self, *reads: Read) -> list[list[Any]]: ...

    @property
    def entry(self) -> DirectoryEntry | None: ...

    @property
    def inbound(self) -> Inbound | None:
        """What `set_inbound` has set."""

    @property
    def is_idle(self) -> bool: ...

    def why_full(self) -> str | None: ...

    def begin(self) -> Transaction: ...

    def take(self, tx: Transaction, envelope: Envelope) -> DeliveryOutcome | None:
        """Deliver and write the receipt, or else claim the delivery for an adapter and return `None`."""

    def submit(self, tx: Transaction) -> None: ...


class LocalReceiver:
    """One of our sessions, inside its actor."""

    def __init__(self, actor: SessionActor, roster: Roster, address: str) -> None:
        self._actor = actor
        session = actor.session
        is_there = session.exists and address_of(session.row) == address
        self.entry = roster.entry_of(session.row) if is_there else None
        self.inbound = session.row.inbound

    async def look(self, *reads: Read) -> list[list[Any]]:
        return await self._actor.journal.look(*reads)

    @property
    def is_idle(self) -> bool:
        return self._actor.ledger.head is None

    def why_full(self) -> str | None:
        queue, backlog = self._actor.ledger.queue, self._actor.runtime.settings.limits.backlog
        if len(queue) >= backlog:
            return f"the receiver's backlog is full: {backlog} messages wait for it (Limits.backlog)"
        mail = sum(row.origin is not None and row.origin.startswith('{"mail"') for row in queue.values())
        return _FULL if mail >= MOST_WAITING else None

    def begin(self) -> Transaction:
        return self._actor.begin()

    def take(self, tx: Transaction, envelope: Envelope) -> DeliveryOutcome:
        session, was_idle = self._actor.session, self.is_idle
        data = {"sender": envelope.sender, "message_id": envelope.message_id, "hop_count": envelope.hop_count}
        request = Request(
            items=[Incoming(Message(envelope.body, kind="signal", type="message", data=data))],
            tenant=session.row.tenant,
            origin={"mail": envelope.message_id},
            hop_count=envelope.hop_count,
        )
        [receipt] = Admission(self._actor, request, session.instance, {}, []).apply(tx)
        outcome = DeliveryOutcome(
            status="delivered" if was_idle else "queued", submission_id=receipt.submission_id
        )
        return write_receipt(tx, envelope, outcome)

    def submit(self, tx: Transaction) -> None:
        self._actor.submit(tx)


class OutsideReceiver:
    """A runtime behind an adapter. What waits for it is what the adapter has yet to answer."""

    inbound = None

    def __init__(self, journal: Journal, roster: Roster, address: str) -> None:
        self._journal = journal
        self._roster = roster
        self._address = address
        self._claims = 0

    async def look(self, *reads: Read) -> list[list[Any]]:
        claims, *found = await self._journal.look(claims_on(self._address), *reads)
        self._claims = len(claims)
        return found

    @property
    def entry(self) -> DirectoryEntry | None:
        return self._roster.outside.get(self._address)

    @property
    def is_idle(self) -> bool:
        return not self._claims and self.entry is not None and self.entry.status == "idle"

    def why_full(self) -> str | None:
        return _FULL if self._claims >= MOST_WAITING else None

    def begin(self) -> Transaction:
        return self._journal.begin()

    def take(self, tx: Transaction, envelope: Envelope) -> None:
        self._claims += 1
        put_delivery(
            tx, delivery_record(tx, envelope, None, self._roster.outside[self._address].runtime_kind)
        )

    def submit(self, tx: Transaction) -> None:
        self._journal.submit(tx)
