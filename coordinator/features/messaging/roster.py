"""Who exists, and whom a sender means: an address, else one of its children's ids, else a name.

Our own sessions are read from their rows, and outside runtimes are kept in memory.
"""

import heapq
from collections.abc import Iterable, Mapping
from itertools import islice
from operator import attrgetter

import attrs

from coordinator_storage.directory.addresses import Address, looks_like_address, session_address
from coordinator_storage.directory.ledger import moment_of, put_entry
from coordinator_storage.directory.listing import list_by_address
from coordinator_storage.directory.records import Capabilities, DeliveryOutcome, DirectoryEntry, EntryStatus
from coordinator_storage.directory.tables import ENTRIES, LeaseRow, a_release_of, from_us, holder_of
from coordinator_storage.errors import InvalidInput
from coordinator_storage.journal import Journal, Query, Transaction
from coordinator_storage.loops import checkpoint, for_each
from coordinator_storage.sessions.tables import SESSIONS, SessionRow
from coordinator_storage.submissions.inputs import split_session_key
from coordinator_storage.values import show

from ...actors.engine import Engine
from .envelopes import refused

_OWN_KIND = "coordinator"
_OWN_CAPABILITIES = Capabilities(notify_when_idle=True, reply=True)


def key_at(address: str) -> str | None:
    """The key of the session that would have this address, or `None` if only an outside runtime could."""
    parsed = Address.parse(address)
    key = parsed.child_id or parsed.session_id
    try:
        split_session_key(key)
    except InvalidInput:
        return None
    return key


def address_of(row: SessionRow) -> str:
    return session_address(row.session_key, row.root_key)


def is_reachable(entry: DirectoryEntry) -> bool:
    """Live, or stopped in a way that mail can undo."""
    return entry.is_live or (entry.capabilities.resume and entry.status != "archived")


def is_gone(entry: DirectoryEntry | None, generation: int) -> bool:
    """Say whether that generation's names and subscriptions are void. Our sessions outlast a deploy."""
    if entry is None or generation not in (0, entry.generation):
        return True
    return not is_reachable(entry) and key_at(entry.address) is None


class Roster:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._outside: dict[str, DirectoryEntry] = {}

    @property
    def outside(self) -> Mapping[str, DirectoryEntry]:
        return self._outside

    async def load(self) -> None:
        for row in await self._engine.journal.select_all(Query(ENTRIES, order=ENTRIES.key)):
            self._outside[row.address] = row.record()
            await checkpoint()

    def entry_of(self, row: SessionRow) -> DirectoryEntry:
        status: EntryStatus = "running" if row.session_key in self._engine.work.busy else "idle"
        parent_root = None if row.parent_key == row.root_key else row.root_key
        parsed = Address(
            session_id=row.root_key or row.session_key, child_id=row.root_key and row.session_key
        )
        return DirectoryEntry(
            address=str(parsed),
            parsed=parsed,
            runtime_kind=_OWN_KIND,
            status=status if row.agent in self._engine.settings.agents else "unavailable",
            generation=row.generation,
            tenant=row.tenant,
            display_name=row.display_name,
            parent_address=row.parent_key and session_address(row.parent_key, parent_root),
            capabilities=_OWN_CAPABILITIES,
            updated_at=from_us(row.created_at * 1000),
        )

    async def find(self, address: str) -> DirectoryEntry | None:
        if (key := key_at(address)) is None:
            return self.outside.get(address)
        row = await self._engine.journal.get(SESSIONS, key)
        if row is None or row.deleted_at is not None or address_of(row) != address:
            return None
        return self.entry_of(row)

    async def list_entries(
        self, tenant: str | None, owner_id: str | None, after: str, limit: int | None
    ) -> list[DirectoryEntry]:
        """A tenant's sessions and outside runtimes, and the children of one, by address from `after` on."""
        journal, address = self._engine.journal, attrgetter("address")
        runs: list[Iterable[DirectoryEntry]] = [
            map(self.entry_of, await list_by_address(journal, tenant, owner_id, after, limit))
        ]
        size, outside = journal.environment.tuning.page_rows, list(self._outside.values())
        for first in range(0, len(outside), size):
            seen = (it for it in outside[first : first + size] if it.tenant == tenant and it.address > after)
            listed = (it for it in seen if it.object_kind == "session" or it.parsed.session_id == owner_id)
            runs.append(sorted(listed, key=address))
            await checkpoint()
        entries: list[DirectoryEntry] = []
        await for_each(islice(heapq.merge(*runs, key=address), limit), entries.append)
        return entries

    def put(self, tx: Transaction, entry: DirectoryEntry, status: EntryStatus) -> DirectoryEntry:
        entry = self._outside[entry.address] = attrs.evolve(entry, status=status, updated_at=moment_of(tx))
        put_entry(tx, entry)
        return entry

    def remove(self, tx: Transaction, address: str) -> None:
        tx.delete(ENTRIES, address)
        self._outside.pop(address, None)

    def descendants(self, addresses: set[str]) -> list[DirectoryEntry]:
        """The outside runtimes that these have as children, at any depth."""
        children: dict[str, list[DirectoryEntry]] = {}
        for entry in self.outside.values():
            if entry.parent_address is not None:
                children.setdefault(entry.parent_address, []).append(entry)
        found = [child for parent in list(children) if parent in addresses for child in children.pop(parent)]
        for entry in found:  # It grows as it is read. Each list is taken once, so a cycle ends.
            found += children.pop(entry.address, ())
        return found


@attrs.frozen
class Viewpoint:
    """Who is asking: a tenant, and the session at the root of the asker's tree. The host has no tree."""

    tenant: str | None
    owner_id: str | None = None

    @classmethod
    def of(cls, entry: DirectoryEntry) -> "Viewpoint":
        return cls(entry.tenant, entry.parsed.session_id)

    def sees(self, entry: DirectoryEntry) -> bool:
        is_anothers = entry.object_kind == "agent" and self.owner_id not in (None, entry.parsed.session_id)
        return entry.tenant == self.tenant and not is_anothers


def _not_found(to: str) -> DeliveryOutcome:
    """One answer for what is hidden and what is missing, so that it reveals nothing."""
    return DeliveryOutcome(status="not_found", reason=f"nobody has the address or the name {show(to)}")


async def resolve(
    journal: Journal, roster: Roster, to: str, viewpoint: Viewpoint
) -> DirectoryEntry | DeliveryOutcome:
    try:
        Address.parse(to)
    except InvalidInput as error:
        malformed = str(error)
    else:
        entry = await roster.find(to)
        return entry if entry and viewpoint.sees(entry) else _not_found(to)
    if viewpoint.owner_id is not None:
        child = await roster.find(str(Address(session_id=viewpoint.owner_id, child_id=to)))
        if child and viewpoint.sees(child):
            return child
    if looks_like_address(to):
        return refused(malformed)
    return await _resolve_name(journal, roster, to, viewpoint)


async def _resolve_name(
    journal: Journal, roster: Roster, name: str, viewpoint: Viewpoint
) -> DirectoryEntry | DeliveryOutcome:
    scopes = [(name, viewpoint.tenant, owner) for owner in dict.fromkeys(["", viewpoint.owner_id or ""])]
    leases: list[LeaseRow] = [
        row for rows in await journal.look(*(holder_of(*scope) for scope in scopes)) for row in rows
    ]
    holders = []
    for lease in leases:
        entry = await roster.find(lease.address)
        if entry and viewpoint.sees(entry) and not is_gone(entry, lease.generation):
            holders.append(entry)
    if len(holders) == 1:
        return holders[0]
    if holders:
        return DeliveryOutcome(
            status="ambiguous",
            reason=f"a session and a child are both named {name!r}; use an address",
            candidates=tuple(holder.address for holder in holders),
        )
    await journal.flush()
    past = [row for rows in await journal.read(*(a_release_of(*scope) for scope in scopes)) for row in rows]
    if leases or past:
        return refused(f"the name {name!r} is stale: its holder is gone, or gave it up")
    return _not_found(name)
