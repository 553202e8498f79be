"""Cases for messages that a running turn absorbs."""

from functools import partial
from typing import Any

from ...submission_store import SubmissionStore
from ...submissions.records import OUTCOMES, Route
from ..base import Contract, case, expect_equal, expect_fields, present, race
from .steps import (
    SESSION,
    attempt,
    claim,
    direct,
    dispatch,
    enqueue,
    get,
    ids,
    reserve,
    start,
    start_with_joins,
    statuses,
)


async def _expect_ended_with_host(store: SubmissionStore, **ending: object) -> None:
    expect_fields(await get(store, "joined"), status="settled", joined_into="host", **ending)
    expect_fields(await get(store, "joining"), status="queued", joined_into=None, outcome=None)
    expect_equal(await store.list_joined_submissions("host"), [])
    expect_equal(ids(await store.list_runnable_submissions()), ["joining"])


class JoinCases(Contract[SubmissionStore]):
    @case
    async def test_a_host_claims_both_kinds_behind_it_in_order(self, store: SubmissionStore) -> None:
        host = await start(store, dispatch("host"))
        before = await get(store, "host")
        for input in (direct("z"), dispatch("elsewhere", id="bob"), dispatch("y")):
            await enqueue(store, input)
        joining = await store.claim_joinable_submissions(host, "chat")
        expect_equal(ids(joining), ["z", "y"])
        for row in joining:
            expect_fields(row, status="joining", joined_into="host", attempt_count=0)
        expect_equal(await store.list_joined_submissions("host"), joining)
        expect_equal(await store.list_joined_submissions("z"), [])
        expect_equal(await store.claim_joinable_submissions(host, "chat"), [])
        expect_equal(await store.claim_submission(claim("z")), None)
        expect_equal(await store.list_running_submissions(), [before])

    @case
    async def test_the_walk_stops_at_a_row_that_may_not_join(self, store: SubmissionStore) -> None:
        barriers: dict[str, dict[str, Any]] = {
            "unready": {},
            "isolated": {"join_while_busy": False},
            "route": {"reply_to": Route("mail", 7)},
            "generation": {"instance_uid": "other"},
        }
        for name, fields in barriers.items():
            host = await start(store, dispatch(f"{name} host", id=name))
            await enqueue(store, dispatch(f"{name} before", id=name))
            await store.admit_dispatch(dispatch(name, id=name, **fields))
            if fields:
                await store.mark_submission_canonical_ready(name)
            await enqueue(store, dispatch(f"{name} after", id=name))
            expect_equal(ids(await store.claim_joinable_submissions(host, "chat")), [f"{name} before"])
            expect_equal(await statuses(store, name, f"{name} after"), ["queued", "queued"])

    @case
    async def test_routes_are_compared_as_json_without_meta(self, store: SubmissionStore) -> None:
        host = await start(store, dispatch("host", reply_to=Route("mail", {"a": 1, "b": 2}, meta=1)))
        await enqueue(store, dispatch("same", reply_to=Route("mail", {"b": 2.0, "a": 1}, meta=2)))
        await enqueue(store, dispatch("other", reply_to=Route("mail", {"a": True, "b": 2})))
        expect_equal(ids(await store.claim_joinable_submissions(host, "chat")), ["same"])

    @case
    async def test_nothing_joins_under_another_agents_name(self, store: SubmissionStore) -> None:
        host = await start(store, dispatch("host"))
        await enqueue(store, dispatch("a"))
        expect_equal(await store.claim_joinable_submissions(host, "other"), [])

    @case
    async def test_an_isolated_or_aborted_host_takes_none(self, store: SubmissionStore) -> None:
        isolated = await start(store, dispatch("isolated", id="bob", join_while_busy=False))
        aborted = await start(store, dispatch("aborted"))
        await store.request_session_abort(SESSION)
        await enqueue(store, dispatch("a", id="bob"))
        await enqueue(store, dispatch("b"))
        for host in (isolated, aborted):
            expect_equal(await store.claim_joinable_submissions(host, "chat"), [])

    @case
    async def test_concurrent_walks_claim_each_row_once(self, store: SubmissionStore) -> None:
        host = await start(store, dispatch("host"))
        for name in "abc":
            await enqueue(store, dispatch(name))
        walks = await race(*[partial(store.claim_joinable_submissions, host, "chat")] * 4)
        expect_equal(sorted(name for walk in walks for name in ids(walk)), list("abc"))

    @case
    async def test_each_step_of_a_join_needs_the_one_before(self, store: SubmissionStore) -> None:
        host = await start_with_joins(store)
        for name in ("joined", "queued", "host", "unknown"):
            expect_equal(await store.finalize_joined_submission(host, name), False)
            expect_equal(await store.revert_joining_submission(host, name), False)
        for name in ("joining", "queued", "host", "unknown"):
            expect_equal(await store.settle_joined_submission(host, name, "completed"), False)
        names = ("joined", "joining", "queued")
        expect_equal(await statuses(store, *names), list(names))
        expect_equal(ids(await store.list_joined_submissions("host")), ["joined", "joining"])

    @case
    async def test_only_its_own_host_moves_a_join(self, store: SubmissionStore) -> None:
        await start_with_joins(store)
        for stranger in (await start(store, direct("other", id="bob")), attempt("host", "stale")):
            expect_equal(await store.finalize_joined_submission(stranger, "joining"), False)
            expect_equal(await store.revert_joining_submission(stranger, "joining"), False)
            expect_equal(await store.settle_joined_submission(stranger, "joined", "completed"), False)

    @case
    async def test_a_reverted_row_gets_its_old_place_back(self, store: SubmissionStore) -> None:
        host = await start(store, dispatch("host"))
        before = [await enqueue(store, dispatch(name)) for name in "ab"]
        await store.claim_joinable_submissions(host, "chat")
        await enqueue(store, dispatch("c"))
        for name in "ab":
            expect_equal(await store.revert_joining_submission(host, name), True)
        expect_equal([await get(store, name) for name in "ab"], before)
        expect_equal(ids(await store.claim_joinable_submissions(host, "chat")), list("abc"))

    @case
    async def test_a_reverted_row_inherits_an_abort(self, store: SubmissionStore) -> None:
        host = await start_with_joins(store)
        expect_equal(await store.request_session_abort(SESSION), ["host", "queued"])
        await store.revert_joining_submission(host, "joining")
        present((await get(store, "joining")).abort_requested_at)

    @case
    async def test_a_row_left_by_a_settled_host_inherits_an_abort(self, store: SubmissionStore) -> None:
        host = await start_with_joins(store)
        await reserve(store, host)
        expect_equal(await store.request_session_abort(SESSION), ["queued"])
        await store.finalize_submission_settlement(host, "record")
        present((await get(store, "joining")).abort_requested_at)

    @case
    async def test_a_join_settles_once_with_the_outcome_given(self, store: SubmissionStore) -> None:
        host = await start(store, direct("host"))
        for outcome in OUTCOMES:
            await enqueue(store, dispatch(outcome))
            await store.claim_joinable_submissions(host, "chat")
            await store.finalize_joined_submission(host, outcome)
            error = None if outcome == "completed" else "why"
            expect_equal(await store.settle_joined_submission(host, outcome, outcome, error), True)
            expect_equal(await store.settle_joined_submission(host, outcome, "failed", "again"), False)
            expect_fields(await get(store, outcome), status="settled", outcome=outcome, error=error)
        expect_equal(await store.list_joined_submissions("host"), [])
        expect_fields(await get(store, "host"), status="running")

    @case
    async def test_a_terminalizing_host_may_settle_a_join(self, store: SubmissionStore) -> None:
        host = await start_with_joins(store)
        await reserve(store, host)
        expect_equal(await store.settle_joined_submission(host, "joined", "completed"), True)

    @case
    async def test_completing_a_host_ends_its_joins(self, store: SubmissionStore) -> None:
        await store.complete_submission(await start_with_joins(store), result=[1])
        await _expect_ended_with_host(store, outcome="completed", result=[1])

    @case
    async def test_failing_a_host_ends_its_joins(self, store: SubmissionStore) -> None:
        await store.fail_submission(await start_with_joins(store), "it broke")
        await _expect_ended_with_host(store, outcome="failed", error="it broke")

    @case
    async def test_finalizing_a_host_ends_its_joins(self, store: SubmissionStore) -> None:
        host = await start_with_joins(store)
        await reserve(store, host)
        await store.finalize_submission_settlement(host, "record")
        await _expect_ended_with_host(store, outcome="completed", result="done")

    @case
    async def test_a_requeue_reverts_joining_rows_but_not_joined_ones(self, store: SubmissionStore) -> None:
        host = await start_with_joins(store)
        expect_equal(await store.requeue_submission_before_input_applied(host), False)
        expect_equal(await statuses(store, "host", "joining"), ["running", "joining"])
        await store.settle_joined_submission(host, "joined", "completed")
        expect_equal(await store.requeue_submission_before_input_applied(host), True)
        expect_equal(await statuses(store, "host", "joining"), ["queued", "queued"])
        expect_equal(ids(await store.list_runnable_submissions()), ["host"])
