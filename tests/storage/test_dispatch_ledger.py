"""A dispatch's rules that the completion contract cannot reach, or leaves open."""

import pytest

from coordinator_storage.completions.ledger import (
    KEPT_AFTER_CLOSING_MS,
    SUMMARY_BYTES,
    DispatchLedger,
    prune_dispatches,
)
from coordinator_storage.completions.tables import TABLES, TASK_MESSAGES, TaskMessageRow
from coordinator_storage.errors import Conflict
from coordinator_storage.journal import Query, Schema, Transaction
from coordinator_storage.testing.completions.steps import CREATED_AT, Dispatch, resource

from .rigs import open_journal


@pytest.fixture
def tx():
    return Transaction(0)


def begin(tx, *, kind="single", published=("task",), **seed):
    ledger = DispatchLedger.begin(tx, Dispatch(None, **seed).seed)
    if kind is not None:
        ledger.require_notification(tx, kind, CREATED_AT + 1)
    for task in published:
        ledger.stage(tx, resource(task), CREATED_AT + 2)
        ledger.commit(tx, f"of {task}", CREATED_AT + 3)
    return ledger


def test_a_publication_can_be_read_and_counted_as_soon_as_it_is_staged(tx):
    ledger = begin(tx, published=())
    assert (ledger.resource("of task"), ledger.publication_count) == (None, 0)
    ledger.stage(tx, resource(), 1)
    assert (ledger.resource("of task"), ledger.publication_count) == (resource(), 1)
    assert ledger.committed() == []


@pytest.mark.parametrize(("asked", "kind"), [(None, "single"), ("failure", "failure")])
def test_a_salvaged_notice_is_of_the_required_kind_unless_another_is_asked_for(tx, asked, kind):
    assert begin(tx).salvage(tx, asked).kind == kind


def test_a_salvaged_notice_is_dated_by_its_last_event_even_an_uncommitted_one(tx):
    ledger = begin(tx)
    ledger.stage(tx, resource("extra"), CREATED_AT + 9)
    intent = ledger.salvage(tx)
    assert (intent.finalized_at, intent.resources) == (CREATED_AT + 9, (resource(),))


@pytest.mark.parametrize("options", [{"kind": None}, {"expected_tasks": ()}], ids=str)
def test_a_dispatch_that_requires_no_notice_or_expects_no_task_is_not_salvaged(tx, options):
    ledger = begin(tx, **options)
    assert (ledger.salvage(tx), ledger.row.status) == (None, "open")


@pytest.mark.parametrize(
    "end", [lambda it, tx: it.salvage(tx), lambda it, tx: it.abandon(tx, "no", 1)], ids=["final", "abandoned"]
)
def test_only_an_open_dispatch_is_salvaged_or_takes_a_requirement(tx, end):
    ledger = begin(tx)
    end(ledger, tx)
    later = Transaction(1)
    ledger.require_notification(later, "failure", CREATED_AT + 9)
    assert (ledger.salvage(later), ledger.row.notification, later.changes) == (None, "single", [])


@pytest.mark.parametrize(("finalized", "status"), [(False, "abandoned"), (True, "applied")])
def test_a_dispatch_is_closed_once_with_a_reason_of_bounded_length(tx, finalized, status):
    ledger = begin(tx)
    if finalized:
        ledger.salvage(tx)
    ledger.close(tx, 5, "x" * (SUMMARY_BYTES + 1))
    ledger.close(tx, 6, "again")
    assert (ledger.row.status, ledger.row.closed_at, ledger.row.reason) == (status, 5, "x" * SUMMARY_BYTES)


async def test_a_closed_dispatch_is_kept_for_its_full_time_and_then_goes_with_all_its_rows():
    async with open_journal(":memory:", Schema(TABLES, version=1)) as journal:
        tx = journal.begin()
        for id, closed_at in [("old", 9), ("just kept", 10)]:
            begin(tx, dispatch_id=id).close(tx, closed_at)
            tx.put(TASK_MESSAGES, TaskMessageRow(id, "task", "{}"))
        tx.defer()
        journal.submit(tx)
        await prune_dispatches(journal, 10 + KEPT_AFTER_CLOSING_MS)
        for table in TABLES:
            assert [row.dispatch_id for row in await journal.select(Query(table))] == ["just kept"]
        assert await DispatchLedger.load(journal, "old") is None


def test_a_salvage_that_the_host_asked_for_overrules_its_wording_but_never_its_outcome(tx):
    ledger = begin(tx)
    intent = ledger.salvage(tx, by="host")
    assert ledger.finalize(tx, "graph", "completed", "other words", [], 9) == intent
    with pytest.raises(Conflict, match="already finalized as completed"):
        ledger.finalize(tx, "single", "failed", intent.summary, ["of task"], 9)
