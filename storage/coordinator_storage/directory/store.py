"""The directory contract on the journal. Each operation is a ledger call and a wait for its commit."""

import builtins
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

from ..errors import InvalidInput
from ..journal import Condition, JournalSource, Lookup, Query, Transaction
from ..journal.tables import Read
from ..values import Limits, check_name, clean_json
from . import ledger
from .checks import check_address, check_moment, check_new_address, clean_entry, clean_record
from .pruning import prune_leases, prune_receipts
from .records import (
    DeliveryRecord,
    DirectoryEntry,
    HeldMessageRecord,
    IdleSubscriptionRecord,
    NameLeaseRecord,
)
from .tables import (
    CLAIMS,
    CURSORS,
    DELIVERIES,
    ENTRIES,
    HOLDS,
    LEASES,
    PAST_LEASES,
    SUBSCRIPTIONS,
    CursorRow,
    HeldEnvelopeRow,
    HoldRow,
    held_envelopes_of,
    held_leases,
    holds_of,
    leases_on,
    one_hold,
    to_us,
)

T = TypeVar("T")
R = TypeVar("R")


class _Part:
    def __init__(self, source: JournalSource, limits: Limits) -> None:
        self._source = source
        self._limits = limits

    async def _look(self, *reads: Read) -> list[list[Any]]:
        journal = await self._source()
        found = await journal.look(*reads)
        await journal.flush()
        return found

    async def _list(self, query: Query[R]) -> list[R]:
        journal = await self._source()
        await journal.flush()
        return await journal.select_all(query)

    async def _change(self, change: Callable[..., T], *reads: Read) -> T:
        """Call `change` with a transaction and the answer to each read, and commit."""
        journal = await self._source()
        found = await journal.look(*reads) if reads else []
        try:
            tx = journal.begin()
            result = change(tx, *found)
            journal.submit(tx)
        finally:
            await journal.flush()
        return result

    def _check_id(self, message_id: str) -> str:
        return check_name(message_id, "message_id", self._limits)


class CursorStore(_Part):
    """An adapter's place in each runtime's stream, as text that only the adapter understands."""

    async def get(self, address: str) -> str | None:
        """The cursor that was last set for this address, or `None`."""
        [rows] = await self._look(Lookup(CURSORS, (check_address(address),)))
        return rows[0].cursor if rows else None

    async def set(self, address: str, cursor: str) -> None:
        """Store an address's cursor durably, in place of its last."""
        if not isinstance(cursor, str):
            raise InvalidInput(f"a cursor must be a str, not {type(cursor).__name__}")
        row = CursorRow(check_new_address(address), clean_json(cursor, "the cursor", self._limits))
        await self._change(lambda tx: tx.put(CURSORS, row))

    async def remove(self, address: str) -> None:
        """Delete an address's cursor, if it has one."""
        address = check_address(address)
        await self._change(lambda tx: tx.delete(CURSORS, address))

    async def all(self) -> dict[str, str]:
        """Every cursor, by address."""
        return {row.address: row.cursor for row in await self._list(Query(CURSORS, order=CURSORS.key))}


class MailboxStore(_Part):
    """Held mail, by receiver. The store itself neither caps nor expires it."""

    async def list_held(self, receiver: str) -> list[HeldMessageRecord]:
        """The mail that is held for this address, oldest first."""
        receiver = check_address(receiver)
        holds, bodies = await self._look(holds_of(receiver), held_envelopes_of(receiver))
        envelopes = {row.message_id: row.envelope for row in bodies}
        return [row.record(envelopes[row.message_id]) for row in holds]

    async def hold(self, record: HeldMessageRecord) -> None:
        """Store mail for its receiver. Holding an id that it holds already does nothing."""
        record = clean_record(record, HeldMessageRecord, self._limits)
        await self._change(lambda tx, mailbox: ledger.hold(tx, mailbox, record), holds_of(record.receiver))

    async def take_held(self, receiver: str, message_id: str) -> HeldMessageRecord | None:
        """Remove a held message and return it. Of several callers, one gets it."""

        def take(
            tx: Transaction, holds: list[HoldRow], bodies: list[HeldEnvelopeRow]
        ) -> HeldMessageRecord | None:
            ledger.drop_holds(tx, holds)
            return holds[0].record(bodies[0].envelope) if holds else None

        return await self._change(take, *one_hold(check_address(receiver), self._check_id(message_id)))

    async def clear(self, receiver: str) -> None:
        """Delete all the mail that is held for this address."""
        await self._change(ledger.drop_holds, holds_of(check_address(receiver)))

    async def receivers(self) -> list[str]:
        """Every address that has held mail."""
        rows: list[Any] = await self._list(Query(HOLDS, order=HOLDS.key, columns=HOLDS.key))
        return list(dict.fromkeys(receiver for receiver, _ in rows))


class DeliveryRecordStore(_Part):
    """Each message's envelope, claim and receipt."""

    def _clean(self, record: DeliveryRecord) -> DeliveryRecord:
        record = clean_record(record, DeliveryRecord, self._limits)
        if record.claimed_by is not None:
            check_new_address(record.message.to)
        return record

    async def get(self, message_id: str) -> DeliveryRecord | None:
        """A message's record, or `None` if there is none or it was pruned."""
        [rows] = await self._look(Lookup(DELIVERIES, (self._check_id(message_id),)))
        return rows[0].record() if rows else None

    async def put(self, record: DeliveryRecord) -> None:
        """Store a record, in place of any with its message id."""
        record = self._clean(record)
        await self._change(lambda tx: ledger.replace_delivery(tx, record))

    async def claim(self, record: DeliveryRecord) -> bool:
        """Like `put`, unless the id has a claim or a receipt. Only a caller that gets `True` may deliver."""
        record = self._clean(record)
        if record.claimed_by is None or record.outcome is not None:
            raise InvalidInput("a claim is a DeliveryRecord with claimed_by and no outcome")
        return await self._change(
            lambda tx, known: ledger.claim_delivery(tx, known, record),
            Lookup(DELIVERIES, (record.message_id,)),
        )

    async def claimed_without_receipt(self) -> list[DeliveryRecord]:
        """The deliveries that began and have no outcome. After a crash, each may or may not have arrived."""
        claims = await self._list(Query(CLAIMS, order=CLAIMS.key))
        records = [await self.get(claim.message_id) for claim in claims]
        return [record for record in records if record and record.outcome is None]

    async def prune(self, receipted_before: datetime) -> int:
        """Drop older receipts, except those of messages that are still held. Returns how many went."""
        before_us = to_us(check_moment(receipted_before, "receipted_before"))
        return await prune_receipts(await self._source(), before_us)


class IdleSubscriptionStore(_Part):
    """Who is waiting to hear that someone is idle."""

    async def list(self) -> builtins.list[IdleSubscriptionRecord]:
        """Every subscription, oldest first, expired ones included."""
        rows = await self._list(Query(SUBSCRIPTIONS, order=SUBSCRIPTIONS.key))
        return [row.record() for row in sorted(rows, key=lambda row: row.created_at)]

    async def add(self, record: IdleSubscriptionRecord) -> None:
        """Store a subscription, in place of any with its message id."""
        record = clean_record(record, IdleSubscriptionRecord, self._limits)
        await self._change(lambda tx: ledger.subscribe(tx, record))

    async def remove(self, message_id: str) -> None:
        """Delete the subscription that this message made, if it is there."""
        message_id = self._check_id(message_id)
        await self._change(lambda tx: tx.delete(SUBSCRIPTIONS, message_id))


class NameLeaseStore(_Part):
    """A name has one holder among a tenant's sessions, and one among each session's children."""

    async def lookup(self, name: str, *, tenant: str | None = None) -> list[NameLeaseRecord]:
        """The tenant's leases on a name, held and released, oldest first."""
        name = check_name(name, "name", self._limits)
        scope = "" if tenant is None else check_name(tenant, "tenant", self._limits)
        where: list[Condition] = [("name", "=", name), ("tenant", "=", scope)]
        past, present = await self._look(
            Query(PAST_LEASES, where, ("released_us",), index="past_leases_by_name"),
            Query(LEASES, where, index="leases_by_name"),
        )
        rows = sorted([*past, *present], key=lambda row: (row.claimed_us, row.address, row.generation))
        return list(dict.fromkeys(row.record() for row in rows))

    async def claim(self, record: NameLeaseRecord) -> None:
        """Give a name to an address. Raises `Conflict` if another address holds it."""
        record = clean_record(record, NameLeaseRecord, self._limits)
        await self._change(
            lambda tx, holders, namesakes: ledger.claim_name(tx, holders, record, namesakes),
            ledger.rivals_of(record),
            leases_on(record.address, record.name),
        )

    async def release(self, name: str, address: str, released_at: datetime) -> None:
        """Give a name up. A lease that is released already keeps its first time."""
        released_us = to_us(check_moment(released_at, "released_at"))
        name = check_name(name, "name", self._limits)
        await self._change(
            lambda tx, leases: ledger.release_names(tx, leases, released_us),
            leases_on(check_address(address), name),
        )

    async def held(self) -> list[NameLeaseRecord]:
        """Every lease that is held, of every tenant."""
        return [row.record() for row in await self._list(held_leases())]

    async def prune(self, released_before: datetime) -> int:
        """Drop the leases that were released earlier. Returns how many went."""
        before_us = to_us(check_moment(released_before, "released_before"))
        return await prune_leases(await self._source(), before_us)


class DirectoryStore(_Part):
    """`store.directory`: the entries of outside runtimes, and the records of mail.

    It also has `cursors`, `mailboxes`, `deliveries`, `subscriptions` and `names`. They only store: no policy
    is applied, and nothing is delivered.
    """

    def __init__(self, source: JournalSource, limits: Limits) -> None:
        super().__init__(source, limits)
        self.cursors = CursorStore(source, limits)
        self.mailboxes = MailboxStore(source, limits)
        self.deliveries = DeliveryRecordStore(source, limits)
        self.subscriptions = IdleSubscriptionStore(source, limits)
        self.names = NameLeaseStore(source, limits)

    async def load(self) -> list[DirectoryEntry]:
        """Every entry, by address. A coordinator's own sessions have none."""
        return [row.record() for row in await self._list(Query(ENTRIES, order=ENTRIES.key))]

    async def upsert(self, entry: DirectoryEntry) -> None:
        """Store an entry, in place of the whole of any at its address."""
        entry = clean_entry(entry, self._limits)
        await self._change(lambda tx: ledger.put_entry(tx, entry))

    async def remove(self, address: str) -> None:
        """Only the entry goes: its cursor, mail, subscriptions and names stay."""
        address = check_address(address)
        await self._change(lambda tx: tx.delete(ENTRIES, address))
