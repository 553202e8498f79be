"""Cases for running a submission: claims, the fence, recovery, leases, markers and aborts."""

from functools import partial

import attrs

from ...submission_store import SubmissionStore
from ...submissions.records import (
    DURABILITY_DEFAULT_MAX_ATTEMPTS,
    DURABILITY_DEFAULT_TIMEOUT_MS,
    LEASE_DURATION_MS,
    AttemptRef,
    Durability,
    Lease,
)
from ..base import AWKWARD_TEXTS, Contract, case, expect, expect_equal, expect_fields, present, race
from .steps import (
    FAR_FUTURE,
    SESSION,
    attempt,
    claim,
    completed,
    direct,
    dispatch,
    enqueue,
    get,
    ids,
    let_time_pass,
    reserve,
    start,
    start_with_joins,
    statuses,
    store_time,
)

_BUDGET = Durability(max_retry=3, timeout_at=FAR_FUTURE + 1)


async def _expect_fenced(store: SubmissionStore, stale: AttemptRef) -> None:
    """Every operation that needs a running attempt refuses this one, and writes nothing."""
    names = (stale.submission_id, "host", "joined", "joining", "queued")
    before = [await store.get_submission(name) for name in names]
    expect_equal(await store.replace_submission_attempt(stale, "next"), None)
    expect_equal(await store.mark_submission_input_applied(stale), False)
    expect_equal(await store.request_submission_recovery(stale), False)
    expect_equal(await store.requeue_submission_before_input_applied(stale), False)
    expect_equal(await store.reserve_submission_settlement(stale, "other", completed(names[0])), None)
    expect_equal(await store.finalize_submission_settlement(stale, "other"), False)
    expect_equal(await store.complete_submission(stale), False)
    expect_equal(await store.fail_submission(stale, "late"), False)
    expect_equal(await store.claim_joinable_submissions(stale, "chat"), [])
    expect_equal(await store.finalize_joined_submission(stale, "joining"), False)
    expect_equal(await store.revert_joining_submission(stale, "joining"), False)
    expect_equal([await store.get_submission(name) for name in names], before)


class AttemptCases(Contract[SubmissionStore]):
    @case
    async def test_a_claim_records_the_attempt_and_the_default_budget(self, store: SubmissionStore) -> None:
        await enqueue(store, dispatch("a"))
        earliest = await store_time(store)
        claimed = present(await store.claim_submission(claim("a")))
        latest = await store_time(store)
        expect_fields(
            claimed,
            status="running",
            attempt_id="first",
            owner_id="owner",
            lease_expires_at=FAR_FUTURE,
            attempt_count=1,
            max_retry=DURABILITY_DEFAULT_MAX_ATTEMPTS,
            input_applied_at=None,
        )
        expect(earliest <= present(claimed.started_at) <= latest, "started_at is the time of the claim")
        expect(earliest <= claimed.timeout_at - DURABILITY_DEFAULT_TIMEOUT_MS <= latest, "it has an hour")
        expect_equal(await store.list_running_submissions(), [claimed])
        expect_equal(await store.has_unsettled_submissions(), True)

    @case
    async def test_a_session_runs_one_submission_at_a_time_in_order(self, store: SubmissionStore) -> None:
        for name in "abc":
            await enqueue(store, dispatch(name))
        for head in "abc":
            expect_equal(ids(await store.list_runnable_submissions()), [head])
            for other in "abc?".replace(head, ""):
                expect_equal(await store.claim_submission(claim(other)), None)
            present(await store.claim_submission(claim(head)))
            expect_equal(await store.list_runnable_submissions(), [])
            for name in "abc":
                expect_equal(await store.claim_submission(claim(name)), None)
            await store.complete_submission(attempt(head))
        expect_equal(await store.has_unsettled_submissions(), False)

    @case
    async def test_one_of_concurrent_claims_wins(self, store: SubmissionStore) -> None:
        await enqueue(store, dispatch("a"))
        await enqueue(store, dispatch("b"))
        claims = [claim(name, f"attempt {number}") for number in range(6) for name in "ba"]
        results = await race(*(partial(store.claim_submission, each) for each in claims))
        expect_equal([result for result in results if result], [await get(store, "a")])
        expect_fields(await get(store, "a"), attempt_count=1)

    @case
    async def test_only_the_running_attempt_may_act(self, store: SubmissionStore) -> None:
        host = await start_with_joins(store)
        for name in ("unknown", "queued", "joined", "joining"):
            await _expect_fenced(store, attempt(name))
        await _expect_fenced(store, attempt("host", "wrong"))
        await store.replace_submission_attempt(host, "second")
        await _expect_fenced(store, host)
        host = attempt("host", "second")
        await reserve(store, host)
        await _expect_fenced(store, host)
        await store.finalize_submission_settlement(host, "record")
        await _expect_fenced(store, host)

    @case
    async def test_a_lapsed_lease_stops_nobody(self, store: SubmissionStore) -> None:
        owned = await start(store, dispatch("a"), expires_at=1)
        expect_equal(await store.claim_submission(claim("a", "rival")), None)
        expect_equal(await store.mark_submission_input_applied(owned), True)
        expect_equal(await store.complete_submission(owned), True)

    @case
    async def test_the_first_applied_input_installs_the_budget(self, store: SubmissionStore) -> None:
        owned = await start(store, dispatch("a"))
        expect_equal(await store.mark_submission_input_applied(owned, _BUDGET), True)
        applied = await get(store, "a")
        present(applied.input_applied_at)
        expect_fields(applied, max_retry=3, timeout_at=_BUDGET.timeout_at)
        await let_time_pass()
        for budget in (None, Durability(max_retry=9, timeout_at=9)):
            expect_equal(await store.mark_submission_input_applied(owned, budget), True)
        expect_equal(await get(store, "a"), applied)

    @case
    async def test_input_applied_without_a_budget_gets_the_defaults(self, store: SubmissionStore) -> None:
        earliest = await store_time(store)
        await store.mark_submission_input_applied(await start(store, dispatch("a")))
        applied = await get(store, "a")
        expect_fields(applied, max_retry=DURABILITY_DEFAULT_MAX_ATTEMPTS)
        counted_from = applied.timeout_at - DURABILITY_DEFAULT_TIMEOUT_MS
        expect(earliest <= counted_from <= await store_time(store), "it has an hour")

    @case
    async def test_a_recovery_request_is_stamped_once(self, store: SubmissionStore) -> None:
        owned = await start(store, dispatch("a"))
        expect_equal(await store.request_submission_recovery(owned), True)
        stamp = present((await get(store, "a")).recovery_requested_at)
        await let_time_pass()
        expect_equal(await store.request_submission_recovery(owned), True)
        expect_fields(await get(store, "a"), status="running", recovery_requested_at=stamp)

    @case
    async def test_a_replaced_attempt_keeps_stamps_budget_and_joins(self, store: SubmissionStore) -> None:
        host = await start_with_joins(store)
        await store.mark_submission_input_applied(host, _BUDGET)
        await store.request_submission_recovery(host)
        await store.request_session_abort(SESSION)
        before = await get(store, "host")
        await let_time_pass()
        earliest = await store_time(store)
        after = present(await store.replace_submission_attempt(host, "second"))
        started_at = present(after.started_at)
        expect(started_at >= earliest, "started_at is the time of the replacement")
        expected = attrs.evolve(
            before, attempt_id="second", attempt_count=2, recovery_requested_at=None, started_at=started_at
        )
        expect_equal([after, await get(store, "host")], [expected, expected])
        expect_equal(await statuses(store, "joined", "joining"), ["joined", "joining"])
        expect_equal(await store.finalize_joined_submission(attempt("host", "second"), "joining"), True)

    @case
    async def test_one_of_concurrent_replacements_installs_its_lease(self, store: SubmissionStore) -> None:
        owned = await start(store, dispatch("a"))
        leases = [Lease(owner_id=name, lease_expires_at=7) for name in "wxyz"]
        results = await race(
            *(partial(store.replace_submission_attempt, owned, lease.owner_id, lease) for lease in leases)
        )
        now = await get(store, "a")
        expect_equal([result for result in results if result], [now])
        expect_fields(now, attempt_count=2, owner_id=now.attempt_id, lease_expires_at=7)

    @case
    async def test_a_requeued_row_keeps_its_place_count_and_deadline(self, store: SubmissionStore) -> None:
        owned = await start(store, dispatch("a"))
        await enqueue(store, dispatch("b"))
        await store.request_session_abort(SESSION)
        await store.request_submission_recovery(owned)
        before = await get(store, "a")
        expect_equal(await store.requeue_submission_before_input_applied(owned), True)
        (head,) = await store.list_runnable_submissions()
        expect_fields(head, status="queued", attempt_id=None, owner_id=None, lease_expires_at=0)
        kept = ("sequence", "canonical_ready_at", "attempt_count", "timeout_at", "abort_requested_at")
        expect_fields(head, **{name: getattr(before, name) for name in kept})
        await _expect_fenced(store, owned)
        await let_time_pass()
        again = await store.claim_submission(claim("a", "second"))
        expect_fields(again, attempt_count=2, timeout_at=before.timeout_at, recovery_requested_at=None)

    @case
    async def test_applied_input_is_never_requeued(self, store: SubmissionStore) -> None:
        owned = await start(store, dispatch("a"))
        await store.mark_submission_input_applied(owned)
        before = await get(store, "a")
        expect_equal(await store.requeue_submission_before_input_applied(owned), False)
        expect_equal(await get(store, "a"), before)

    @case
    async def test_only_running_rows_with_a_past_lease_are_expired(self, store: SubmissionStore) -> None:
        for name, expires_at in {
            "past": 1,
            "none": 0,
            "future": FAR_FUTURE,
            "done": 1,
            "reserved": 1,
        }.items():
            await start(store, direct(name, id=name), expires_at=expires_at)
        await enqueue(store, direct("queued"))
        await store.complete_submission(attempt("done"))
        await reserve(store, attempt("reserved"))
        expect_equal(ids(await store.list_expired_submissions()), ["past"])
        expect_equal(ids(await store.list_running_submissions()), ["past", "none", "future"])

    @case
    async def test_renewal_touches_only_the_owners_listed_running_rows(self, store: SubmissionStore) -> None:
        for name in ("mine", "theirs", "unlisted", "done", "reserved"):
            await start(
                store, direct(name, id=name), expires_at=1, owner_id="x" if name == "theirs" else "me"
            )
        await enqueue(store, direct("queued"))
        await store.complete_submission(attempt("done"))
        await reserve(store, attempt("reserved"))
        skipped = ["theirs", "done", "reserved", "queued"]
        before = [await get(store, name) for name in [*skipped, "unlisted"]]
        earliest = await store_time(store)
        await store.renew_leases("me", [])
        await store.renew_leases("me", ["unknown", *skipped, "mine", "mine"])
        renewed_at = (await get(store, "mine")).lease_expires_at - LEASE_DURATION_MS
        expect(earliest <= renewed_at <= await store_time(store), "the lease runs from the renewal")
        expect_equal([await get(store, name) for name in [*skipped, "unlisted"]], before)

    @case
    async def test_a_marker_keeps_its_first_time(self, store: SubmissionStore) -> None:
        await store.insert_attempt_marker(attempt("never admitted"))
        (marker,) = await store.list_attempt_markers()
        expect_fields(marker, submission_id="never admitted", attempt_id="first")
        await let_time_pass()
        await race(*[partial(store.insert_attempt_marker, attempt("never admitted"))] * 3)
        expect_equal(await store.list_attempt_markers(), [marker])

    @case
    async def test_a_marker_is_deleted_by_both_ids(self, store: SubmissionStore) -> None:
        kept = [("a", "y"), ("b", "x"), *((text, text) for text in AWKWARD_TEXTS)]
        for pair in [("a", "x"), *kept]:
            await store.insert_attempt_marker(attempt(*pair))
        for pair in [("a", "x"), ("a", "x"), ("b", "y"), ("nul", "nul")]:
            await store.delete_attempt_marker(attempt(*pair))
        markers = await store.list_attempt_markers()
        expect_equal(sorted((marker.submission_id, marker.attempt_id) for marker in markers), sorted(kept))

    @case
    async def test_an_abort_stamps_its_session_once_and_settles_nothing(self, store: SubmissionStore) -> None:
        expect_equal(await store.request_session_abort(SESSION), [])
        await store.complete_submission(await start(store, dispatch("settled")))
        await start(store, dispatch("running"))
        await store.admit_dispatch(dispatch("queued"))
        await enqueue(store, dispatch("elsewhere", id="bob"))
        expect_equal(await store.request_session_abort(SESSION), ["running", "queued"])
        stamp = present((await get(store, "running")).abort_requested_at)
        await enqueue(store, dispatch("later"))
        for name in ("settled", "elsewhere", "later"):
            expect_fields(await get(store, name), abort_requested_at=None)
        await let_time_pass()
        expect_equal(await store.request_session_abort(SESSION), ["running", "queued", "later"])
        expect_fields(await get(store, "running"), status="running", abort_requested_at=stamp)
        expect_fields(await get(store, "queued"), status="queued", abort_requested_at=stamp)

    @case
    async def test_an_abort_stamp_is_a_signal_and_no_outcome(self, store: SubmissionStore) -> None:
        await enqueue(store, dispatch("a"))
        await store.request_session_abort(SESSION)
        expect_equal(ids(await store.list_runnable_submissions()), ["a"])
        present(present(await store.claim_submission(claim("a"))).abort_requested_at)
        expect_equal(await store.complete_submission(attempt("a")), True)
        expect_fields(await get(store, "a"), outcome="completed")

    @case
    async def test_an_abort_leaves_a_reserved_outcome_alone(self, store: SubmissionStore) -> None:
        await reserve(store, await start(store, direct("a")))
        before = await get(store, "a")
        expect_equal(await store.request_session_abort(SESSION), [])
        expect_equal(await get(store, "a"), before)
