"""Cases for the one outcome of a submission, given at once or reserved first."""

from functools import partial

import attrs

from ...submission_store import SubmissionStore
from ...submissions.records import SettledRecord, SettlementObligation
from ..base import AWKWARD_TEXTS, Contract, case, expect, expect_equal, expect_fields, present, race
from .steps import (
    SESSION,
    attempt,
    claim,
    completed,
    direct,
    dispatch,
    enqueue,
    get,
    ids,
    reserve,
    start,
)


class EndingCases(Contract[SubmissionStore]):
    @case
    async def test_completion_stores_the_outcome_time_and_result(self, store: SubmissionStore) -> None:
        result = {"texts": list(AWKWARD_TEXTS), "none": None}
        expect_equal(await store.complete_submission(await start(store, dispatch("a")), result=result), True)
        settled = await get(store, "a")
        expect_fields(settled, status="settled", outcome="completed", result=result, error=None)
        expect(present(settled.settled_at) >= present(settled.started_at), "it settles after it starts")
        expect_equal(await store.has_unsettled_submissions(), False)
        expect_equal(await store.list_running_submissions(), [])

    @case
    async def test_failure_stores_the_errors_message(self, store: SubmissionStore) -> None:
        for name, error in {"text": "it broke", "exception": ValueError("it broke")}.items():
            expect_equal(await store.fail_submission(await start(store, dispatch(name)), error), True)
            expect_fields(await get(store, name), status="settled", outcome="failed", error="it broke")

    @case
    async def test_any_error_can_fail_a_submission(self, store: SubmissionStore) -> None:
        for number, error in enumerate([None, ValueError(), "lone \ud800", {"code": 7}]):
            expect_equal(await store.fail_submission(await start(store, dispatch(str(number))), error), True)
            expect_fields(await get(store, str(number)), outcome="failed")

    @case
    async def test_the_first_outcome_stands(self, store: SubmissionStore) -> None:
        owned = await start(store, dispatch("a"))
        await store.fail_submission(owned, "first")
        before = await get(store, "a")
        expect_equal(await store.complete_submission(owned), False)
        expect_equal(await store.fail_submission(owned, "second"), False)
        expect_equal(await get(store, "a"), before)

    @case
    async def test_one_of_concurrent_endings_wins(self, store: SubmissionStore) -> None:
        owned = await start(store, direct("a"))
        results = await race(
            partial(store.complete_submission, owned),
            partial(store.fail_submission, owned, "failed"),
            partial(store.requeue_submission_before_input_applied, owned),
        )
        expect_equal(sorted(results), [False, False, True])
        outcome = ["completed", "failed", None][results.index(True)]
        expect_fields(await get(store, "a"), outcome=outcome)

    @case
    async def test_a_reservation_is_owed_and_blocks_until_finalized(self, store: SubmissionStore) -> None:
        owned = await start(store, direct("a"))
        record = completed("a", "".join(AWKWARD_TEXTS))
        obligation = SettlementObligation(
            submission_id="a", store_session_id=SESSION, attempt_id="first", record_id="r\0:", record=record
        )
        expect_equal(await store.reserve_submission_settlement(owned, "r\0:", record), obligation)
        expect_fields(await get(store, "a"), status="terminalizing")
        expect_equal(await store.has_unsettled_submissions(), True)
        await enqueue(store, direct("b"))
        expect_equal(await store.list_pending_submission_settlements(), [obligation])
        expect_equal(await store.list_runnable_submissions(), [])
        expect_equal(await store.claim_submission(claim("b")), None)
        expect_equal(await store.finalize_submission_settlement(owned, "r\0:"), True)
        expect_fields(await get(store, "a"), status="settled", outcome="completed", result=record.result_text)
        expect_equal(await store.list_pending_submission_settlements(), [])
        expect_equal(ids(await store.list_runnable_submissions()), ["b"])

    @case
    async def test_only_an_exact_retry_gets_the_reservation(self, store: SubmissionStore) -> None:
        owned, record = await start(store, direct("a")), completed("a")
        first = present(await store.reserve_submission_settlement(owned, "record", record))
        expect_equal(await store.reserve_submission_settlement(owned, "record", record), first)
        for retry in [
            (owned, "other", record),
            (owned, "record", completed("a", "other")),
            (owned, "record", attrs.evolve(record, outcome="aborted")),
            (attempt("a", "other"), "record", record),
        ]:
            expect_equal(await store.reserve_submission_settlement(*retry), None)
        expect_equal(await store.list_pending_submission_settlements(), [first])

    @case
    async def test_one_of_concurrent_reservations_wins(self, store: SubmissionStore) -> None:
        owned = await start(store, direct("a"))
        results = await race(
            *(partial(store.reserve_submission_settlement, owned, name, completed("a")) for name in "wxyz")
        )
        expect_equal(
            [result for result in results if result], await store.list_pending_submission_settlements()
        )
        expect_equal(results.count(None), 3)

    @case
    async def test_only_a_direct_submission_reserves_its_own_record(self, store: SubmissionStore) -> None:
        dispatched, prompted = await start(store, dispatch("a")), await start(store, direct("b", id="bob"))
        for owned, named in [(dispatched, "a"), (prompted, "someone else")]:
            expect_equal(await store.reserve_submission_settlement(owned, "record", completed(named)), None)
            expect_fields(await get(store, owned.submission_id), status="running")

    @case
    async def test_finalizing_needs_the_attempt_and_the_record_id(self, store: SubmissionStore) -> None:
        owned = await start(store, direct("a"))
        expect_equal(await store.finalize_submission_settlement(owned, "record"), False)
        await reserve(store, owned)
        expect_equal(await store.finalize_submission_settlement(owned, "other"), False)
        expect_equal(await store.finalize_submission_settlement(attempt("a", "other"), "record"), False)
        results = await race(*[partial(store.finalize_submission_settlement, owned, "record")] * 3)
        expect_equal(sorted(results), [False, False, True])

    @case
    async def test_obligations_are_listed_in_order_and_give_the_outcome(self, store: SubmissionStore) -> None:
        records = [
            SettledRecord(submission_id="z", outcome="failed", error="it broke"),
            SettledRecord(submission_id="y", outcome="aborted", error="stopped"),
        ]
        owned = [await start(store, direct(name, id=name)) for name in "zy"]
        for index in (1, 0):
            await store.reserve_submission_settlement(owned[index], "record", records[index])
        expect_equal([owed.record for owed in await store.list_pending_submission_settlements()], records)
        for each, record in zip(owned, records, strict=True):
            await store.finalize_submission_settlement(each, "record")
            expect_fields(await get(store, each.submission_id), outcome=record.outcome, error=record.error)
