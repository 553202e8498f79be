"""What the journal's stores promise beyond the contracts: durability, healing, limits and bad rows."""

import attrs
import pytest
import trio

from coordinator_storage import (
    Busy,
    Closed,
    Conflict,
    Durability,
    InvalidInput,
    Lease,
    Limits,
    Message,
    Unavailable,
    open_store,
)
from coordinator_storage.submissions.tables import PAYLOADS, PayloadRow
from coordinator_storage.testing.completions.steps import Dispatch, resource
from coordinator_storage.testing.submissions.steps import (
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
    start_with_joins,
    statuses,
)

from .rigs import SetClock, Tap


@pytest.fixture
def clock():
    return SetClock(page_rows=2, idle_actors=1)


@pytest.fixture
async def store(database, clock):
    async with open_store(database, environment=clock, limits=Limits(message_bytes=10_000)) as store:
        yield store


@pytest.fixture
def submissions(store):
    return store.submissions


# Durability


async def test_everything_survives_a_reopening(durable_database):
    async def observe(store):
        return [
            [await get(store.submissions, id) for id in ("host", "joined", "joining", "queued")],
            await store.submissions.list_pending_submission_settlements(),
            await store.submissions.list_attempt_markers(),
            await store.submissions.admit_dispatch(dispatch("deleted")),
            await Dispatch(store.completions).owed(),
        ]

    async with open_store(durable_database) as store:
        host = await start_with_joins(store.submissions)
        await store.submissions.insert_attempt_marker(host)
        await store.submissions.request_session_abort(SESSION)
        await reserve(store.submissions, host)
        await store.submissions.complete_submission(
            await start(store.submissions, dispatch("deleted", id="x"))
        )
        last = await get(store.submissions, "deleted")
        await store.submissions.delete_session_submissions(last.store_session_id)
        await Dispatch(store.completions).prepare(resource())
        before = await observe(store)
    async with open_store(durable_database) as store:
        assert all(before)
        assert await observe(store) == before
        assert (await store.submissions.admit_direct(direct("new"))).sequence > last.sequence
        assert await store.submissions.finalize_submission_settlement(host, "record")
        assert (await get(store.submissions, "joining")).abort_requested_at is not None


async def test_a_reader_follows_the_owner(durable_database):
    async with open_store(durable_database) as owner, open_store(durable_database, read_only=True) as reader:
        host = await start_with_joins(owner.submissions)
        assert ids(await reader.submissions.list_joined_submissions("host")) == ["joined", "joining"]
        await owner.submissions.revert_joining_submission(host, "joining")
        assert ids(await reader.submissions.list_joined_submissions("host")) == ["joined"]
        ready_for_salvage = await Dispatch(owner.completions).prepare(resource())
        assert await Dispatch(reader.completions).owed() == []
        assert await ready_for_salvage.owed() == await Dispatch(reader.completions).owed() != []


REVEALERS = {
    "read": lambda store: store.submissions.get_submission("a"),
    "list": lambda store: store.submissions.list_unready_submissions(),
    "any": lambda store: store.submissions.has_unsettled_submissions(),
    "replay": lambda store: store.submissions.admit_direct(direct("a")),
    "conflict": lambda store: store.submissions.admit_direct(direct("a", id="bob")),
    "busy": lambda store: store.submissions.delete_session_submissions(SESSION),
    "refused claim": lambda store: store.submissions.claim_submission(claim("a")),
    "same seed": lambda store: Dispatch(store.completions).begin(),
    "other seed": lambda store: Dispatch(store.completions, mode="chain").begin(),
    "other reservation": lambda store: Dispatch(store.completions, reservation_id="other").require(),
}


@pytest.mark.parametrize("reveal", REVEALERS.values(), ids=REVEALERS)
async def test_no_answer_reveals_a_write_that_then_fails(store, reveal):
    tap = await Tap.on(store)
    tap.hold()
    tap.fail_next = "before"

    async def expect_unavailable(call):
        with pytest.raises(Unavailable):
            await call(store)

    async with trio.open_nursery() as nursery:
        for call in (REVEALERS["replay"], REVEALERS["same seed"], reveal):
            nursery.start_soon(expect_unavailable, call)
            await tap.wait_until_stuck()
        tap.release()


@pytest.mark.parametrize(("when", "landed"), [("before", False), ("after", True)])
async def test_a_store_heals_from_a_failed_commit_and_believes_only_the_disk(
    store, submissions, when, landed
):
    await enqueue(submissions, dispatch("a"))
    (await Tap.on(store)).fail_next = when
    with pytest.raises(Unavailable, match="may or may not"):
        await submissions.claim_submission(claim("a"))
    assert (await submissions.claim_submission(claim("a", "second")) is None) == landed
    assert await submissions.complete_submission(attempt("a")) == landed


async def test_concurrent_callers_share_commits(store, submissions):
    tap = await Tap.on(store)
    tap.hold()
    async with trio.open_nursery() as nursery:
        for number in range(20):
            nursery.start_soon(submissions.admit_dispatch, dispatch(str(number), id=str(number)))
        await tap.wait_until_stuck()
        tap.release()
    assert len(tap.batches) == 2
    assert len(await submissions.list_unready_submissions()) == 20


async def test_a_cancelled_operation_happens_wholly_or_not_at_all(submissions, clock):
    names = ["a", "b", "c"]
    for name in names:
        await start(submissions, dispatch(name, id=name))

    async def cancel_after(steps, scope):
        for _ in range(steps):
            await trio.lowlevel.checkpoint()
        scope.cancel()

    for steps in range(12):
        clock.now += 1
        async with trio.open_nursery() as nursery:
            nursery.start_soon(cancel_after, steps, nursery.cancel_scope)
            await submissions.renew_leases("owner", names)
        assert len({row.lease_expires_at for row in await submissions.list_running_submissions()}) == 1


async def test_an_id_may_be_used_again_in_the_commit_that_deletes_it(store, submissions):
    await submissions.complete_submission(await start(submissions, direct("a")))
    journal, tap = await store._source(), await Tap.on(store)
    select_all = journal.select_all

    async def select_while_another_commit_starts(query):
        tap.hold()
        nursery.start_soon(Dispatch(store.completions).begin)
        await tap.wait_for_commits(1)
        return await select_all(query)

    journal.select_all = select_while_another_commit_starts
    async with trio.open_nursery() as nursery:
        nursery.start_soon(submissions.delete_session_submissions, SESSION)
        await tap.wait_for_commits(1)
        nursery.start_soon(submissions.admit_direct, direct("a", id="bob"))
        await tap.wait_until_stuck()
        tap.release()
    assert len(tap.batches) == 2
    assert (await get(submissions, "a")).input == direct("a", id="bob")


async def test_renewing_more_sessions_than_are_cached_loses_no_renewal(submissions, clock):
    for name in "abcd":
        await start(submissions, dispatch(name, id=name), expires_at=1)
    await enqueue(submissions, dispatch("behind a", id="a"))
    await submissions.renew_leases("owner", [*"abcd", "behind a"])
    await submissions.request_submission_recovery(attempt("a"))
    assert (await get(submissions, "a")).lease_expires_at == clock.now + 30_000


async def test_a_lease_has_expired_only_once_its_time_is_past(submissions, clock):
    await start(submissions, dispatch("a"), expires_at=clock.now)
    assert await submissions.list_expired_submissions() == []
    clock.now += 1
    assert ids(await submissions.list_expired_submissions()) == ["a"]


async def test_a_closed_store_says_so(database):
    async with open_store(database) as store:
        pass
    for call in (store.submissions.has_unsettled_submissions, Dispatch(store.completions).begin):
        with pytest.raises(Closed, match="async with"):
            await call()


# Bad input


async def test_bad_arguments_are_refused_by_name_and_change_nothing(store, submissions):
    host = await start_with_joins(submissions)
    tap = await Tap.on(store)
    for reason, call, *arguments in [
        ("takes a DispatchInput", submissions.admit_dispatch, direct("a")),
        ("takes a SubmissionInput", submissions.admit_direct, dispatch("a")),
        ("too large", submissions.admit_direct, direct("a", message=Message("x" * 10_001))),
        ("longer than 256", submissions.admit_direct, direct("a" * 257)),
        ("accepted_at", submissions.admit_direct, direct("a", accepted_at=2**63)),
        ("actor must be a dict", submissions.admit_direct, direct("a", actor="me")),
        ("submission_id must be a string", submissions.get_submission, 7),
        ("lone surrogate", submissions.get_submission, "\ud800"),
        ("lone surrogate", submissions.request_session_abort, "\ud800"),
        ("attempt_id", submissions.claim_submission, claim("queued", "")),
        ("lease_expires_at", submissions.claim_submission, claim("queued", expires_at=1.5)),
        (
            "owner_id",
            submissions.replace_submission_attempt,
            host,
            "x",
            Lease(owner_id="", lease_expires_at=1),
        ),
        ("max_retry", submissions.mark_submission_input_applied, host, Durability(max_retry=0, timeout_at=1)),
        ("not one string", submissions.renew_leases, "owner", "host"),
        ("an outcome is one of", submissions.settle_joined_submission, host, "joined", "done"),
        ("takes a SettledRecord", submissions.reserve_submission_settlement, host, "r", {}),
        (
            "type is",
            submissions.reserve_submission_settlement,
            host,
            "r",
            attrs.evolve(completed("host"), type="x"),
        ),
        ("must be a string", submissions.reserve_submission_settlement, host, "r", completed("host", 7)),
        ("NaN", lambda: submissions.complete_submission(host, result=float("nan"))),
    ]:
        with pytest.raises(InvalidInput, match=reason):
            await call(*arguments)
    assert tap.batches == []
    assert await submissions.complete_submission(host)


@pytest.mark.parametrize(
    "fields",
    [
        {"mode": "sideways"},
        {"target": None},
        {"origin_cwd": None},
        {"origin_cwd": "\ud800"},
        {"origin_cwd": "x" * 10_001},
        {"reservation_id": ""},
        {"expected_tasks": "task"},
        {"expected_tasks": (1,)},
        {"created_at": True},
        {"created_at": float("inf")},
        {"created_at": "1"},
        {"created_at": 2**63},
    ],
    ids=lambda fields: ascii(fields)[:40],
)
async def test_a_malformed_seed_is_refused(store, fields):
    with pytest.raises(InvalidInput):
        await Dispatch(store.completions, **fields).begin()
    await Dispatch(store.completions).begin()


async def test_a_malformed_publication_is_refused(store):
    dispatch = await Dispatch(store.completions).prepare()
    for fields in ({"uri": "file:///x"}, {"publication_id": ""}, {"outcome": "aborted"}, {"summary": 7}):
        with pytest.raises(InvalidInput):
            await dispatch.stage(resource(**fields))
    with pytest.raises(Conflict, match="stage it first"):
        await dispatch.commit(resource())


# Unreadable payloads


async def corrupt(store, *submission_ids, payload="{"):
    journal = await store._source()
    transaction = journal.begin()
    for id in submission_ids:
        transaction.delete(PAYLOADS, id) if payload is None else transaction.put(
            PAYLOADS, PayloadRow(id, payload)
        )
    await journal.commit(transaction)


async def assert_failed_as_unreadable(submissions, id):
    row = await get(submissions, id)
    assert (row.status, row.outcome, row.input) == ("settled", "failed", None)
    assert "not a readable message" in row.error


@pytest.mark.parametrize(
    "payload", [None, "", "null", "[]", '{"kind":"dispatch"}', "[" * 100_000], ids=range(6)
)
async def test_unreadable_heads_fail_and_stop_no_other_row(store, submissions, payload):
    for id, session in [("bad", "x"), ("worse", "x"), ("behind", "x"), ("elsewhere", "y")]:
        await enqueue(submissions, dispatch(id, id=session))
    await corrupt(store, "bad", "worse", payload=payload)
    assert ids(await submissions.list_runnable_submissions()) == ["behind", "elsewhere"]
    await assert_failed_as_unreadable(submissions, "worse")


MEETINGS = {
    "get": lambda submissions: submissions.get_submission("bad"),
    "list": lambda submissions: submissions.list_unready_submissions(),
    "ready": lambda submissions: submissions.mark_submission_canonical_ready("bad"),
    "claim": lambda submissions: submissions.claim_submission(claim("bad")),
}


@pytest.mark.parametrize("meet", MEETINGS.values(), ids=MEETINGS)
async def test_an_unreadable_row_fails_wherever_it_is_met(store, submissions, meet):
    await submissions.admit_dispatch(dispatch("bad"))
    await corrupt(store, "bad")
    await meet(submissions)
    assert not await submissions.has_unsettled_submissions()
    await assert_failed_as_unreadable(submissions, "bad")


async def test_an_unreadable_host_gives_its_joins_back(store, submissions):
    await start_with_joins(submissions)
    await corrupt(store, "host")
    assert await submissions.list_running_submissions() == []
    assert await statuses(submissions, "joined", "joining") == ["queued", "queued"]
    assert ids(await submissions.list_runnable_submissions()) == ["joined"]


async def test_unreadable_joins_fail_alone(store, submissions):
    host = await start_with_joins(submissions)
    await corrupt(store, "joined", "joining")
    assert await submissions.list_joined_submissions("host") == []
    assert await submissions.complete_submission(host)
    for id in ("joined", "joining"):
        await assert_failed_as_unreadable(submissions, id)


async def test_a_join_walk_stops_at_an_unreadable_row_and_fails_it(store, submissions):
    host = await start(submissions, dispatch("host"))
    for id in ("before", "bad", "after"):
        await enqueue(submissions, dispatch(id))
    await corrupt(store, "bad")
    assert ids(await submissions.claim_joinable_submissions(host, "chat")) == ["before"]
    assert ids(await submissions.claim_joinable_submissions(host, "chat")) == ["after"]
    await assert_failed_as_unreadable(submissions, "bad")


async def test_a_reserved_outcome_outlasts_its_payload(store, submissions):
    owned = await start(submissions, direct("a"))
    await reserve(submissions, owned)
    await corrupt(store, "a")
    assert await statuses(submissions, "a") == ["terminalizing"]
    assert await submissions.finalize_submission_settlement(owned, "record")
    assert (await get(submissions, "a")).result == "done"
    assert await submissions.delete_session_submissions(SESSION) == 1


async def test_a_reader_skips_an_unreadable_row_and_leaves_it(durable_database):
    async with open_store(durable_database) as owner, open_store(durable_database, read_only=True) as reader:
        await enqueue(owner.submissions, dispatch("bad"))
        await corrupt(owner, "bad")
        assert await reader.submissions.list_runnable_submissions() == []
        assert await statuses(reader.submissions, "bad") == ["queued"]
        with pytest.raises(Busy):
            await owner.submissions.delete_session_submissions(SESSION)
