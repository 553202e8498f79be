"""The rows that the directory's rules write, among them those that no store operation shows."""

import pytest

from coordinator_storage.directory import ledger
from coordinator_storage.directory.tables import (
    CLAIMS,
    DELIVERIES,
    HELD_ENVELOPES,
    HOLDS,
    LEASES,
    ClaimRow,
    DeliveryRow,
    HoldRow,
    LeaseRow,
    to_us,
)
from coordinator_storage.journal import Batch, Transaction
from coordinator_storage.testing.directory import ANN, BOB, DELIVERED, day, delivery, held, lease


class Bench:
    """The rows that a series of rules has left."""

    def __init__(self):
        self.batch = Batch()

    def do(self, rule, *arguments, **options):
        transaction = Transaction(0)
        result = rule(transaction, *arguments, **options)
        self.batch.add(transaction)
        self.wrote = bool(transaction.changes)
        return result

    def stored(self, table, row_class=lambda *values: values):
        return [row_class(*row) for row in self.batch.rows.get(table, {}).values() if row]

    def hold(self, record):
        self.do(ledger.hold, self.stored(HOLDS, HoldRow), record)

    def claim_name(self, record, **options):
        holders = [row for row in self.stored(LEASES, LeaseRow) if row.released_us is None]
        self.do(ledger.claim_name, holders, record, **options)


def test_held_mail_stays_as_it_was_first_held():
    bench = Bench()
    bench.hold(held("m1"))
    bench.hold(held("m1", at=9, body="another"))
    assert not bench.wrote


def test_the_holds_of_one_millisecond_keep_their_order():
    bench = Bench()
    for id in "cba":
        bench.hold(held(id))
    rows = sorted(bench.stored(HOLDS, HoldRow), key=lambda row: (row.position, row.message_id))
    assert [row.message_id for row in rows] == ["c", "b", "a"]


def test_a_dropped_hold_leaves_no_body_behind():
    bench = Bench()
    bench.hold(held("m1"))
    bench.do(ledger.drop_holds, bench.stored(HOLDS, HoldRow))
    assert bench.stored(HOLDS) == bench.stored(HELD_ENVELOPES) == []


def test_a_delivery_that_was_never_stored_can_be_claimed_once():
    bench = Bench()
    for wins in (True, False):
        known = bench.stored(DELIVERIES, DeliveryRow)
        assert bench.do(ledger.claim_delivery, known, delivery("m1", claimed_by="shell")) is wins


@pytest.mark.parametrize(
    ("rule", "fields"),
    [
        (ledger.put_delivery, {"claimed_by": "shell", "outcome": DELIVERED}),
        (ledger.replace_delivery, {"outcome": DELIVERED}),
        (ledger.replace_delivery, {}),
    ],
)
def test_a_claim_ends_with_its_receipt_or_with_a_record_that_has_none(rule, fields):
    bench = Bench()
    bench.do(ledger.put_delivery, delivery("m1", claimed_by="shell"))
    assert bench.stored(CLAIMS, ClaimRow) == [ClaimRow("m1", ANN)]
    bench.do(rule, delivery("m1", **fields))
    assert bench.stored(CLAIMS) == []


def test_a_delivery_that_nobody_claimed_costs_no_write_to_the_claims():
    bench = Bench()
    bench.do(ledger.put_delivery, delivery("m1", outcome=DELIVERED))
    assert CLAIMS not in bench.batch.rows


def test_a_childs_name_is_leased_within_its_session_and_a_sessions_within_none():
    assert [ledger.owner_of(address) for address in ("agent:ann:c1", ANN)] == ["ann", ""]


@pytest.mark.parametrize("address", [ANN, BOB])
def test_storing_a_released_lease_neither_disturbs_the_holder_nor_holds_the_name(address):
    bench = Bench()
    records = [lease("scout", generation=2), lease("scout", address, released_at=day(2))]
    for record in records:
        bench.claim_name(record)
    assert [row.record() for row in bench.stored(LEASES, LeaseRow)] == records


@pytest.mark.parametrize(
    ("fields", "options", "verified"),
    [({}, {}, True), ({}, {"ends_with_holder": True}, False), ({"released_at": day(2)}, {}, False)],
)
def test_only_a_lease_that_could_outlive_its_holder_is_verified_at_open(fields, options, verified):
    bench = Bench()
    bench.claim_name(lease("scout", **fields), **options)
    [row] = bench.stored(LEASES, LeaseRow)
    assert (row.verify_at_open is not None) is verified


def test_a_released_lease_keeps_its_first_time_and_is_verified_no_more():
    bench = Bench()
    bench.claim_name(lease("scout"))
    for number in (2, 3):
        bench.do(ledger.release_names, bench.stored(LEASES, LeaseRow), to_us(day(number)))
    [row] = bench.stored(LEASES, LeaseRow)
    assert (row.record().released_at, row.verify_at_open) == (day(2), None)
