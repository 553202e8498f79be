"""Joining and leaving the directory, and the name and inbound policy that a member has there."""

from typing import Any

import attrs

from coordinator_storage.directory import ledger
from coordinator_storage.directory.ledger import moment_of
from coordinator_storage.directory.records import DirectoryEntry, NameLeaseRecord
from coordinator_storage.directory.tables import (
    CURSORS,
    HeldEnvelopeRow,
    HoldRow,
    LeaseRow,
    SubscriptionRow,
    held_envelopes_of,
    holder_of,
    holds_of,
    leases_held_by,
    leases_on,
    subscriptions_of,
    subscriptions_to,
)
from coordinator_storage.errors import Conflict, InvalidInput, NotFound
from coordinator_storage.journal import Lookup, Transaction
from coordinator_storage.journal.tables import Read
from coordinator_storage.sessions.tables import INSTANCES
from coordinator_storage.values import Absent

from ...actors.actor import read
from ...core.admission import creation, prepare_creation
from ...core.commands import Addition, Reading, get, look, prepare, query
from ...core.session import SessionState
from .adapters import Inbound, adapter_for
from .roster import Roster, address_of, is_gone, is_reachable, key_at
from .router import Router


@attrs.frozen
class Renaming:
    """A change of name that is known to be allowed. Apply it before the next read."""

    address: str
    name: str | None
    tenant: str | None
    leases: list[LeaseRow]
    """The address's own, and those of a holder of the name that is gone."""
    namesakes: list[LeaseRow]
    """The address's leases on the name, released ones too."""
    also: list[list[Any]]

    def apply(self, tx: Transaction, generation: int) -> None:
        wanted = (self.address, self.name, generation)
        ending = [row for row in self.leases if (row.address, row.name, row.generation) != wanted]
        ledger.release_names(tx, ending, tx.now * 1000)
        if self.name is not None and len(ending) == len(self.leases):
            record = NameLeaseRecord(
                name=self.name,
                address=self.address,
                generation=generation,
                tenant=self.tenant,
                claimed_at=moment_of(tx),
            )
            ledger.claim_name(
                tx, (), record, self.namesakes, ends_with_holder=key_at(self.address) is not None
            )


def prepare_renaming(
    roster: Roster, address: str, name: str | None, tenant: str | None, *also: Read
) -> Reading[Renaming]:
    """Raises `Conflict` if the name is taken. The `also` reads are answered as of the same moment."""
    rivals = holder_of(name or "", tenant, ledger.owner_of(address))
    void = []
    for row in (yield from look(rivals))[0]:
        if is_gone((yield from query(lambda _, holder: roster.find(holder), row.address)), row.generation):
            void.append(row)
    holders, own, namesakes, *found = yield from look(
        rivals, leases_held_by(address), leases_on(address, name or ""), *also
    )
    # An outside runtime may have come back during that read.
    void = [
        row for row in holders if row in void and is_gone(roster.outside.get(row.address), row.generation)
    ]
    ledger.check_name_is_free([row for row in holders if row not in void], address)
    leases = own + [row for row in void if row.address != address]
    return Renaming(address, name, tenant, leases, namesakes, found)


def set_name(
    session: SessionState, tx: Transaction, roster: Roster, name: str | None, tenant: str | Absent | None
) -> Reading[None]:
    row = session.ledger.row
    if isinstance(tenant, Absent):
        instance = session.ledger.instance or (yield from get(INSTANCES, row.agent, row.id))
        tenant = instance.tenant if instance else None
    renaming = yield from prepare_renaming(
        roster, address_of(row), name, tenant, Lookup(INSTANCES, (row.agent, row.id))
    )
    creation(session, tenant, next(iter(renaming.also[0]), None))(tx)
    renaming.apply(tx, row.generation)
    row.display_name = name
    session.ledger.save(tx)


def set_inbound(
    session: SessionState, tx: Transaction, policy: Inbound | None, tenant: str | Absent | None
) -> Reading[None]:
    (yield from prepare_creation(session, tenant))(tx)
    session.ledger.row.inbound = policy
    session.ledger.save(tx)


def _check_outside(address: str) -> None:
    if key_at(address) is not None:
        raise InvalidInput(f"{address} is for one of this coordinator's sessions, not for an outside runtime")


class Membership:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._roster = router.roster
        self._journal = router.engine.journal

    async def register(self, entry: DirectoryEntry) -> None:
        _check_outside(entry.address)
        if adapter_for(self._router.engine.settings, entry) is None:
            raise InvalidInput(
                f"no adapter has the runtime_kind {entry.runtime_kind!r}; pass one in adapters=[...]"
            )
        name = entry.display_name if is_reachable(entry) else None
        renaming = await read(
            self._journal,
            prepare_renaming(
                self._roster, entry.address, name, entry.tenant, subscriptions_to(entry.address)
            ),
        )
        if (known := self._roster.outside.get(entry.address)) is not None:
            if known.tenant != entry.tenant:
                raise Conflict(f"{entry.address} is registered for another tenant; use another address")
            if known.generation > entry.generation:
                raise Conflict(f"{entry.address} is at generation {known.generation}, which cannot go down")
        tx = self._journal.begin()
        renaming.apply(tx, entry.generation)
        self._update(tx, entry, renaming.also[0])
        self._journal.submit(tx)

    def _update(self, tx: Transaction, entry: DirectoryEntry, subscriptions: list[SubscriptionRow]) -> None:
        self._roster.put(tx, entry, entry.status)
        if entry.status == "idle":
            self._router.notices.fire(tx, subscriptions, entry)
        else:
            self._router.notices.drop(
                tx, [row for row in subscriptions if is_gone(entry, row.target_generation)]
            )

    async def report_idle(self, address: str) -> None:
        _check_outside(address)
        [subscriptions] = await self._journal.look(subscriptions_to(address))
        entry = self._roster.outside.get(address)
        if entry is None or not is_reachable(entry):
            raise NotFound(f"no live runtime has the address {address}; register it first")
        tx = self._journal.begin()
        self._router.notices.fire(tx, subscriptions, self._roster.put(tx, entry, "idle"))
        self._journal.submit(tx)

    async def forget(self, address: str) -> None:
        _check_outside(address)
        leave = await read(self._journal, prepare([self._leaving(address, "forgotten")]))
        tx = self._journal.begin()
        leave(tx)
        self._roster.remove(tx, address)
        self._journal.submit(tx)

    def on_delete(self, session: SessionState) -> Addition | None:
        return self._leaving(address_of(session.ledger.row), "deleted") if session.ledger.exists else None

    def _leaving(self, address: str, how: str) -> Addition:
        """Leave nothing that a later holder of the address could inherit."""

        def apply(
            tx: Transaction,
            holds: list[HoldRow],
            bodies: list[HeldEnvelopeRow],
            leases: list[LeaseRow],
            *subscriptions: list[SubscriptionRow],
        ) -> None:
            self._router.holds.refuse_all(tx, holds, bodies, f"the receiver was {how} while it was held")
            ledger.release_names(tx, leases, tx.now * 1000)
            self._router.notices.drop(tx, [row for rows in subscriptions for row in rows])
            tx.delete(CURSORS, address)
            for child in self._roster.descendants({address}):
                self._roster.put(tx, child, "archived")

        mail = (holds_of(address), held_envelopes_of(address))
        subscriptions = (subscriptions_to(address), subscriptions_of(address))
        return Addition(apply, [*mail, leases_held_by(address), *subscriptions])
