"""The directory contract, as cases that any implementation of `DirectoryStore` must pass."""

from datetime import UTC, datetime, timedelta, timezone
from functools import partial
from typing import Any

import attrs
import pytest

from ..directory.addresses import Address
from ..directory.records import (
    Capabilities,
    DeliveryOutcome,
    DeliveryRecord,
    DirectoryEntry,
    Envelope,
    HeldMessageRecord,
    IdleSubscriptionRecord,
    NameLeaseRecord,
    ProcessIdentity,
)
from ..directory.store import DirectoryStore
from ..errors import Conflict
from .base import AWKWARD_TEXTS, Contract, case, expect_equal, present, race

ANN, BOB = "session:ann", "session:bob"
DELIVERED = DeliveryOutcome(status="delivered")


def day(number: int) -> datetime:
    return datetime(2030, 1, number, 12, 0, 0, 123456, tzinfo=UTC)


def entry(address: str = ANN, **fields: Any) -> DirectoryEntry:
    return DirectoryEntry(address=address, runtime_kind="shell", **fields)


def envelope(message_id: str, body: str = "hello") -> Envelope:
    return Envelope(message_id=message_id, sender=BOB, to=ANN, body=body, created_at=1, expires_at=2)


def held(message_id: str, receiver: str = ANN, *, at: int = 5, body: str = "hello") -> HeldMessageRecord:
    message = envelope(message_id, body)
    return HeldMessageRecord(
        message_id=message_id, receiver=receiver, reason="ask", kind="explicit", held_at=at, message=message
    )


def delivery(message_id: str, on: int = 1, **fields: Any) -> DeliveryRecord:
    return DeliveryRecord(
        message_id=message_id, message=envelope(message_id), to_generation=3, updated_at=day(on), **fields
    )


def subscription(message_id: str, at: int = 1) -> IdleSubscriptionRecord:
    return IdleSubscriptionRecord(
        message_id=message_id, subscriber=BOB, target=ANN, target_generation=2, created_at=at, expires_at=9
    )


def lease(name: str, address: str = ANN, *, generation: int = 1, **fields: Any) -> NameLeaseRecord:
    return NameLeaseRecord(name=name, address=address, generation=generation, claimed_at=day(1), **fields)


class DirectoryStoreContract(Contract[DirectoryStore]):
    """Subclass it as `Test...`, with an `open_store` that gives an empty directory store."""

    @case
    async def test_a_new_store_is_empty(self, store: DirectoryStore) -> None:
        expect_equal(await store.load(), [])
        expect_equal(await store.cursors.all(), {})
        expect_equal(await store.mailboxes.receivers(), [])
        expect_equal(await store.deliveries.claimed_without_receipt(), [])
        expect_equal(await store.subscriptions.list(), [])
        expect_equal(await store.names.held(), [])

    @case
    async def test_removing_what_is_absent_does_nothing(self, store: DirectoryStore) -> None:
        await store.upsert(entry(BOB))
        await store.remove(ANN)
        await store.cursors.remove(ANN)
        await store.mailboxes.clear(ANN)
        await store.subscriptions.remove("m1")
        await store.names.release("scout", ANN, day(2))
        expect_equal(await store.mailboxes.take_held(ANN, "m1"), None)
        expect_equal(await store.names.lookup("scout"), [])
        expect_equal(await store.load(), [entry(BOB)])

    # Entries and cursors

    @case
    async def test_an_entry_comes_back_with_every_field(self, store: DirectoryStore) -> None:
        full = entry(
            "agent:ann:c1",
            status="running",
            generation=7,
            tenant="acme",
            display_name="scout",
            parent_address=ANN,
            capabilities=Capabilities(message=False, resume=True, notify_when_idle=True, reply=True),
            process_identity=ProcessIdentity(pid=41, started_at="8812"),
            updated_at=day(3),
            transport="pipe",
            title="Survey",
            mode="code",
            cwd="/srv",
            selection={"model": ["small", 1.5, None]},
            backend_session_id="b-1",
            config_dir="/srv/config",
            remote_config="allow",
        )
        await store.upsert(full)
        expect_equal(await store.load(), [full])

    @case
    async def test_upsert_replaces_the_whole_entry(self, store: DirectoryStore) -> None:
        await store.upsert(entry(config_dir="/srv/config"))
        await store.upsert(entry(status="exited"))
        expect_equal(await store.load(), [entry(status="exited")])

    @case
    async def test_a_stored_entry_is_a_copy(self, store: DirectoryStore) -> None:
        selection = {"model": "small"}
        await store.upsert(entry(selection=selection))
        selection["model"] = "large"
        (await store.load())[0].selection["model"] = "huge"
        expect_equal(await store.load(), [entry(selection={"model": "small"})])

    @case
    async def test_remove_does_not_cascade(self, store: DirectoryStore) -> None:
        child = entry("agent:ann:c1", parent_address=ANN)
        await store.upsert(entry())
        await store.upsert(child)
        await store.cursors.set(ANN, "17")
        await store.mailboxes.hold(held("m1"))
        await store.subscriptions.add(subscription("m2"))
        await store.names.claim(lease("scout"))
        await store.remove(ANN)
        expect_equal(await store.load(), [child])
        expect_equal(await store.cursors.get(ANN), "17")
        expect_equal(await store.mailboxes.list_held(ANN), [held("m1")])
        expect_equal(await store.subscriptions.list(), [subscription("m2")])
        expect_equal(await store.names.held(), [lease("scout")])

    @case
    async def test_each_address_has_one_cursor(self, store: DirectoryStore) -> None:
        await store.cursors.set(ANN, "1")
        await store.cursors.set(ANN, "2")
        await store.cursors.set(BOB, "")
        expect_equal(await store.cursors.all(), {ANN: "2", BOB: ""})
        await store.cursors.remove(ANN)
        expect_equal([await store.cursors.get(ANN), await store.cursors.get(BOB)], [None, ""])

    @case
    async def test_awkward_text_is_kept_as_it_is(self, store: DirectoryStore) -> None:
        for text in AWKWARD_TEXTS:
            address = str(Address(session_id=text))
            await store.cursors.set(address, text)
            await store.mailboxes.hold(held(text, address, body=text))
            await store.names.claim(lease(text, address))
            expect_equal(await store.cursors.get(address), text)
            expect_equal(await store.mailboxes.take_held(address, text), held(text, address, body=text))
            expect_equal(await store.names.lookup(text), [lease(text, address)])

    # Held mail

    @case
    async def test_held_mail_is_listed_oldest_first(self, store: DirectoryStore) -> None:
        lapsing = attrs.evolve(held("z", at=1), kind="default", expires_at=300_001)
        for record in (held("m"), held("c"), lapsing, held("x"), held("other", BOB)):
            await store.mailboxes.hold(record)
        expect_equal(await store.mailboxes.list_held(ANN), [lapsing, held("m"), held("c"), held("x")])

    @case
    async def test_holding_an_id_twice_keeps_one(self, store: DirectoryStore) -> None:
        await race(*[partial(store.mailboxes.hold, held("m1"))] * 3)
        await store.mailboxes.hold(held("m1", at=9, body="another"))
        expect_equal(await store.mailboxes.list_held(ANN), [held("m1")])

    @case
    async def test_one_of_several_takers_gets_held_mail(self, store: DirectoryStore) -> None:
        await store.mailboxes.hold(held("m1"))
        expect_equal(await store.mailboxes.take_held(BOB, "m1"), None)
        taken = await race(*[partial(store.mailboxes.take_held, ANN, "m1")] * 4)
        expect_equal([record for record in taken if record], [held("m1")])
        expect_equal(await store.mailboxes.receivers(), [])

    @case
    async def test_clear_empties_one_mailbox(self, store: DirectoryStore) -> None:
        for record in (held("m1"), held("m2"), held("m1", BOB)):
            await store.mailboxes.hold(record)
        expect_equal(sorted(await store.mailboxes.receivers()), [ANN, BOB])
        await store.mailboxes.clear(ANN)
        expect_equal(await store.mailboxes.receivers(), [BOB])
        expect_equal(await store.mailboxes.list_held(ANN), [])

    # Deliveries

    @case
    async def test_a_claim_is_listed_until_it_has_a_receipt(self, store: DirectoryStore) -> None:
        expect_equal(await store.deliveries.get("m1"), None)
        await store.deliveries.put(delivery("m1"))
        expect_equal(await store.deliveries.claimed_without_receipt(), [])
        await store.deliveries.put(delivery("m1", claimed_by="shell"))
        expect_equal(await store.deliveries.claimed_without_receipt(), [delivery("m1", claimed_by="shell")])
        outcome = DeliveryOutcome(status="ambiguous", message_id="m1", reason="two", candidates=(ANN, BOB))
        receipted = delivery("m1", 2, claimed_by="shell", outcome=outcome)
        await store.deliveries.put(receipted)
        expect_equal(await store.deliveries.claimed_without_receipt(), [])
        expect_equal(await store.deliveries.get("m1"), receipted)

    @case
    async def test_one_of_several_claims_on_a_delivery_wins(self, store: DirectoryStore) -> None:
        await store.deliveries.put(delivery("m1"))
        won = await race(*[partial(store.deliveries.claim, delivery("m1", claimed_by=k)) for k in "abc"])
        expect_equal(sorted(won), [False, False, True])
        expect_equal(present(await store.deliveries.get("m1")).claimed_by, "abc"[won.index(True)])

    @case
    async def test_a_claim_stores_a_delivery_that_was_never_put(self, store: DirectoryStore) -> None:
        expect_equal(await store.deliveries.claim(delivery("m1", claimed_by="shell")), True)
        expect_equal(await store.deliveries.get("m1"), delivery("m1", claimed_by="shell"))

    @case
    async def test_a_delivery_with_a_receipt_cannot_be_claimed(self, store: DirectoryStore) -> None:
        await store.deliveries.put(delivery("m1", outcome=DELIVERED))
        expect_equal(await store.deliveries.claim(delivery("m1", claimed_by="shell")), False)
        expect_equal(await store.deliveries.get("m1"), delivery("m1", outcome=DELIVERED))

    @case
    async def test_pruning_drops_only_older_receipts(self, store: DirectoryStore) -> None:
        await store.deliveries.put(delivery("old", 1, claimed_by="shell", outcome=DELIVERED))
        kept = [delivery("new", 5, outcome=DELIVERED), delivery("claim", claimed_by="x"), delivery("bare")]
        for record in kept:
            await store.deliveries.put(record)
        expect_equal(await store.deliveries.prune(day(5).astimezone(timezone(timedelta(hours=9)))), 1)
        expect_equal(await store.deliveries.get("old"), None)
        expect_equal([await store.deliveries.get(record.message_id) for record in kept], kept)

    @case
    async def test_pruning_keeps_the_receipt_of_held_mail(self, store: DirectoryStore) -> None:
        await store.deliveries.put(delivery("m1", outcome=DeliveryOutcome(status="held")))
        await store.mailboxes.hold(held("m1"))
        expect_equal(await store.deliveries.prune(day(9)), 0)
        await store.mailboxes.take_held(ANN, "m1")
        expect_equal(await store.deliveries.prune(day(9)), 1)

    # Idle subscriptions

    @case
    async def test_a_subscription_stays_until_it_is_removed(self, store: DirectoryStore) -> None:
        for record in (subscription("b", 1), subscription("a", 2), subscription("b", 1)):
            await store.subscriptions.add(record)
        listed = await store.subscriptions.list()
        expect_equal(sorted(listed, key=lambda it: it.created_at), [subscription("b"), subscription("a", 2)])
        await store.subscriptions.remove("b")
        expect_equal(await store.subscriptions.list(), [subscription("a", 2)])

    # Names

    @case
    async def test_one_of_several_claims_on_a_name_wins(self, store: DirectoryStore) -> None:
        async def claim(address: str) -> list[NameLeaseRecord]:
            try:
                await store.names.claim(lease("scout", address))
            except Conflict:
                return []
            return [lease("scout", address)]

        results = await race(*[partial(claim, f"session:{number}") for number in range(4)])
        winners = [record for result in results for record in result]
        expect_equal(len(winners), 1)
        expect_equal(await store.names.lookup("scout"), winners)

    @case
    async def test_a_holder_that_claims_again_holds_one_lease(self, store: DirectoryStore) -> None:
        for generation in (1, 1, 2):
            await store.names.claim(lease("scout", generation=generation))
        expect_equal(await store.names.held(), [lease("scout", generation=2)])

    @case
    async def test_a_released_name_is_remembered_and_free(self, store: DirectoryStore) -> None:
        await store.names.claim(lease("scout"))
        await store.names.release("scout", BOB, day(2))
        expect_equal(await store.names.held(), [lease("scout")])
        await store.names.release("scout", ANN, day(3))
        await store.names.release("scout", ANN, day(4))
        await store.names.claim(lease("scout", BOB))
        expect_equal(
            set(await store.names.lookup("scout")), {lease("scout", released_at=day(3)), lease("scout", BOB)}
        )
        expect_equal(await store.names.held(), [lease("scout", BOB)])

    @case
    async def test_names_are_leased_within_a_tenant_or_an_owner(self, store: DirectoryStore) -> None:
        leases = [lease("scout", address) for address in (ANN, "agent:ann:c1", "agent:bob:c1")]
        foreign = lease("scout", BOB, tenant="acme")
        for record in (*leases, foreign):
            await store.names.claim(record)
        with pytest.raises(Conflict):
            await store.names.claim(lease("scout", "agent:ann:c2"))
        expect_equal(set(await store.names.lookup("scout")), set(leases))
        expect_equal(await store.names.lookup("scout", tenant="acme"), [foreign])

    @case
    async def test_pruning_drops_only_names_released_earlier(self, store: DirectoryStore) -> None:
        for name in ("old", "new", "held"):
            await store.names.claim(lease(name))
        await store.names.release("old", ANN, day(2))
        await store.names.release("new", ANN, day(5))
        expect_equal(await store.names.prune(day(5)), 1)
        expect_equal(await store.names.lookup("old"), [])
        expect_equal(await store.names.lookup("new"), [lease("new", released_at=day(5))])
        expect_equal(await store.names.held(), [lease("held")])
