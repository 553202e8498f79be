"""Random sequences of operations give the same answers and rows as the model."""

import threading
from concurrent.futures import Future
from dataclasses import asdict
from functools import partial

import trio
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from coordinator_storage import Busy, Conflict, Durability, Lease, SettledRecord, open_store
from coordinator_storage.testing.submissions.steps import attempt, claim, direct, dispatch, ids

from .model import Model
from .rigs import SetClock

IDS = list("abcdefgh")
DATA = st.data()
KINDS = st.sampled_from(["direct", "dispatch"])
SESSIONS = st.sampled_from(["x", "x", "x", "y"])
NAMES = st.sampled_from(["one", "two"])
EXPIRIES = st.sampled_from([0, 1010, 10**9])
OUTCOMES = st.sampled_from(["completed", "failed", "aborted"])
MOSTLY = st.sampled_from([True] * 5 + [False])
MODEL_ONLY = {"session", "joins", "reserved", "aborted_while_attached_at"}


def plain(answer):
    return (
        [plain(item) for item in answer]
        if isinstance(answer, list)
        else getattr(answer, "submission_id", answer)
    )


class StoreAgainstModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.model = Model()
        # Tiny pages and a tiny cache, so that paging and reloading happen all the time.
        self.clock = SetClock(self.model.now, page_rows=2, idle_actors=1)
        opened = Future()
        self.thread = threading.Thread(target=trio.run, args=(self.serve, opened), daemon=True)
        self.thread.start()
        self.store, self.token, self.finished = opened.result(60)

    async def serve(self, opened):
        finished = trio.Event()
        async with open_store(":memory:", environment=self.clock) as store:
            opened.set_result((store.submissions, trio.lowlevel.current_trio_token(), finished))
            await finished.wait()

    def teardown(self):
        self.token.run_sync_soon(self.finished.set)
        self.thread.join()

    def call(self, operation, *arguments):
        return plain(trio.from_thread.run(operation, *arguments, trio_token=self.token))

    def pick(self, data, likely):
        """Mostly the id of a row for which the operation makes sense, and otherwise any."""
        return data.draw(st.sampled_from([row.submission_id for row in likely] * 30 + IDS))

    def pick_host(self, data):
        id = self.pick(data, self.model.having("running", "terminalizing"))
        row = self.model.rows.get(id)
        return id, row.attempt_id if row and row.attempt_id and data.draw(MOSTLY) else data.draw(NAMES)

    @initialize(kind=KINDS, joins=st.lists(st.booleans(), max_size=3), queued=st.integers(0, 2))
    def begin_with_a_busy_session(self, kind, joins, queued):
        """A host, its joins and a queue, since chance alone would seldom build all three."""
        host = ("a", "one")
        self.admit("a", kind, "x", joins=True, ready=True)
        self.model.claim(*host, "one", 1010)
        self.call(self.store.claim_submission, claim(*host, owner_id="one", expires_at=1010))
        for id, finalized in zip("bcd", joins, strict=False):
            self.admit(id, kind, "x", joins=True, ready=True)
            self.model.claim_joinable(*host)
            self.call(self.store.claim_joinable_submissions, attempt(*host), "chat")
            if finalized:
                self.model.finalize_join(*host, id)
                self.call(self.store.finalize_joined_submission, attempt(*host), id)
        for id in "ef"[:queued]:
            self.admit(id, kind, "x", joins=True, ready=True)

    @rule(
        id=st.sampled_from(IDS),
        kind=KINDS,
        session=SESSIONS,
        joins=MOSTLY,
        ready=MOSTLY,
    )
    def admit(self, id, kind, session, joins, ready):
        fields = {"id": session, "join_while_busy": joins}
        if kind == "dispatch":
            answer = self.call(self.store.admit_dispatch, dispatch(id, **fields)).kind
        else:
            try:
                answer = self.call(self.store.admit_direct, direct(id, **fields)) and "submission"
            except Conflict:
                answer = "conflict"
        assert answer == self.model.admit(id, kind, session, joins)
        if ready:
            assert self.call(self.store.mark_submission_canonical_ready, id) == self.model.mark_ready(id)

    @rule(data=DATA, name=NAMES, owner=NAMES, expires_at=EXPIRIES)
    def claim(self, data, name, owner, expires_at):
        id = self.pick(data, self.model.runnable())
        answer = self.call(
            self.store.claim_submission, claim(id, name, owner_id=owner, expires_at=expires_at)
        )
        assert answer == self.model.claim(id, name, owner, expires_at)

    @rule(data=DATA, name=NAMES, lease=st.none() | st.tuples(NAMES, EXPIRIES))
    def replace(self, data, name, lease):
        host = self.pick_host(data)
        new = lease and Lease(owner_id=lease[0], lease_expires_at=lease[1])
        answer = self.call(self.store.replace_submission_attempt, attempt(*host), name, new)
        assert answer == self.model.replace(*host, name, lease)

    @rule(data=DATA, budget=st.sampled_from([None, (3, 5000)]))
    def apply_input(self, data, budget):
        host = self.pick_host(data)
        durability = budget and Durability(max_retry=budget[0], timeout_at=budget[1])
        answer = self.call(self.store.mark_submission_input_applied, attempt(*host), durability)
        assert answer is self.model.apply_input(*host, budget)

    def move_the_host(self, data, operation, expected, *arguments):
        host = self.pick_host(data)
        assert self.call(operation, attempt(*host), *arguments) == expected(*host)

    @rule(data=DATA)
    def request_recovery(self, data):
        self.move_the_host(data, self.store.request_submission_recovery, self.model.request_recovery)

    @rule(data=DATA)
    def requeue(self, data):
        self.move_the_host(data, self.store.requeue_submission_before_input_applied, self.model.requeue)

    @rule(data=DATA)
    def complete(self, data):
        self.move_the_host(data, self.store.complete_submission, partial(self.model.end, outcome="completed"))

    @rule(data=DATA)
    def fail(self, data):
        self.move_the_host(data, self.store.fail_submission, partial(self.model.end, outcome="failed"), "why")

    @rule(data=DATA)
    def claim_joinable(self, data):
        self.move_the_host(data, self.store.claim_joinable_submissions, self.model.claim_joinable, "chat")

    @rule(data=DATA, record_id=NAMES, outcome=OUTCOMES)
    def reserve(self, data, record_id, outcome):
        host = self.pick_host(data)
        record = SettledRecord(submission_id=host[0], outcome=outcome)
        answer = self.call(self.store.reserve_submission_settlement, attempt(*host), record_id, record)
        assert answer == self.model.reserve(*host, record_id, outcome)

    @rule(data=DATA, record_id=NAMES)
    def finalize(self, data, record_id):
        host = self.pick_host(data)
        answer = self.call(self.store.finalize_submission_settlement, attempt(*host), record_id)
        assert answer is self.model.finalize(*host, record_id)

    @rule(data=DATA, move=st.sampled_from(["finalize", "finalize", "revert", "settle"]), outcome=OUTCOMES)
    def move_a_join(self, data, move, outcome):
        store, model, host = self.store, self.model, self.pick_host(data)
        id = self.pick(data, model.having("joining", "joined"))
        operation, expected, *rest = {
            "finalize": (store.finalize_joined_submission, model.finalize_join),
            "revert": (store.revert_joining_submission, model.revert_join),
            "settle": (store.settle_joined_submission, model.settle_join, outcome),
        }[move]
        assert self.call(operation, attempt(*host), id, *rest) is expected(*host, id, *rest)

    @rule(session=SESSIONS)
    def abort(self, session):
        answer = self.call(self.store.request_session_abort, f"agent:chat:{session}:default")
        assert answer == self.model.abort(session)

    @rule(owner=NAMES, listed=st.lists(st.sampled_from(IDS), max_size=8))
    def renew(self, owner, listed):
        self.call(self.store.renew_leases, owner, listed)
        self.model.renew(owner, listed)

    @rule(key=st.tuples(st.sampled_from("ab"), NAMES), insert=MOSTLY)
    def mark(self, key, insert):
        self.call(
            self.store.insert_attempt_marker if insert else self.store.delete_attempt_marker, attempt(*key)
        )
        self.model.markers.setdefault(key, self.model.now) if insert else self.model.markers.pop(key, None)

    @rule(session=SESSIONS)
    def delete(self, session):
        try:
            answer = self.call(self.store.delete_session_submissions, f"agent:chat:{session}:default")
        except Busy:
            answer = "busy"
        assert answer == self.model.delete(session)

    @invariant()
    def everything_that_can_be_seen_agrees(self):
        self.call(self.compare_rows)
        self.call(self.compare_lists)
        self.clock.now = self.model.now = self.model.now + 1

    async def compare_rows(self):
        found = [row for id in IDS if (row := await self.store.get_submission(id))]
        found.sort(key=lambda row: row.sequence)
        assert ids(found) == list(self.model.rows)
        for row in found:
            expected = {
                k: v for k, v in asdict(self.model.rows[row.submission_id]).items() if k not in MODEL_ONLY
            }
            assert {name: getattr(row, name) for name in expected} == expected

    async def compare_lists(self):
        store, model = self.store, self.model
        running = model.having("running")
        assert await store.has_unsettled_submissions() is bool(model.unsettled())
        for operation, expected in [
            (store.list_runnable_submissions, model.runnable()),
            (store.list_unready_submissions, [r for r in model.having("queued") if not r.canonical_ready_at]),
            (store.list_running_submissions, running),
            (store.list_expired_submissions, [r for r in running if 0 < r.lease_expires_at < model.now]),
            (store.list_pending_submission_settlements, model.having("terminalizing")),
            *((partial(store.list_joined_submissions, id), model.attached(id)) for id in ids(running)),
        ]:
            assert ids(await operation()) == ids(expected)
        markers = await store.list_attempt_markers()
        assert {(each.submission_id, each.attempt_id): each.created_at for each in markers} == model.markers


TestStoreAgainstModel = StoreAgainstModel.TestCase
TestStoreAgainstModel.settings = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    stateful_step_count=20,
    suppress_health_check=[HealthCheck.too_slow],
)
