"""The ledger with no loop and no disk: above all, the rules that no store operation reaches."""

from itertools import product, takewhile

import attrs
import pytest
from msgspec.structs import asdict, replace

from coordinator_storage import Durability, Route
from coordinator_storage.journal import Batch, Transaction
from coordinator_storage.submissions.ledger import UNREADABLE, Admission, SubmissionLedger, Verdict, may_join
from coordinator_storage.submissions.records import Failure, SettledRecord
from coordinator_storage.submissions.sequence import Sequence
from coordinator_storage.submissions.tables import SUBMISSIONS, Reservation, SubmissionRow, failure_of
from coordinator_storage.submissions.transitions import TRANSITIONS, BrokenInvariant, advance
from coordinator_storage.testing.submissions.steps import SESSION, completed, direct, ids


class Bench:
    """A ledger whose every change is checked against the rows that it wrote."""

    def __init__(self, *queued):
        self.ledger = SubmissionLedger(SESSION, Sequence())
        self.now = 100
        self.disk = {}
        self.rows = {id: self.do("admit_once", direct(id), Admission()) for id in queued}
        for id in queued:
            self.do("mark_ready", id)

    def do(self, method, *arguments, **options):
        transaction = Transaction(self.now)
        result = getattr(self.ledger, method)(transaction, *arguments, **options)
        batch = Batch()
        batch.add(transaction)
        self.written = [id for (id,) in batch.rows.get(SUBMISSIONS, {})]
        self.disk |= batch.rows.get(SUBMISSIONS, {})
        stored = sorted((SubmissionRow(*row) for row in self.disk.values()), key=lambda row: row.sequence)
        reloaded = SubmissionLedger(SESSION, Sequence(), [row for row in stored if row.settled_at is None])
        assert list(map(asdict, reloaded.rows())) == list(map(asdict, self.ledger.rows()))
        assert list(reloaded.queue) == list(self.ledger.queue)
        assert reloaded.attached.keys() == self.ledger.attached.keys()
        return result

    def claim(self, id):
        return self.do("claim", id, "first", "owner", 500)

    def join(self, id):
        self.do("claim_for_join", self.ledger.running, self.rows[id])
        self.do("finalize_join", self.rows[id])


def test_the_legal_moves_are_those_of_the_lifecycle():
    assert {(before, after) for (before, _), after in TRANSITIONS.items()} == {
        *(("queued", after) for after in ("running", "joining", "settled")),
        *(("running", after) for after in ("running", "queued", "terminalizing", "settled")),
        ("terminalizing", "settled"),
        *(("joining", after) for after in ("joined", "queued")),
        *(("joined", after) for after in ("settled", "queued")),
    }
    with pytest.raises(BrokenInvariant, match="a settled submission cannot settle"):
        advance("settled", "settle")


def test_refusals_and_repeats_write_nothing():
    bench = Bench("a", "b")
    host = bench.claim("a")
    repeats = [("apply_input", host, None), ("request_recovery", host), ("request_abort", [host])]
    for repeat in repeats:
        bench.do(*repeat)
    bench.now += 1
    for call in [*repeats, ("mark_ready", "b"), ("claim", "b", "x", "x", 1), ("requeue", host)]:
        bench.do(*call)
        assert bench.written == [], call


def test_the_fence_names_the_submission_the_attempt_and_the_status():
    bench = Bench("a", "b")
    host, owned = bench.claim("a"), bench.ledger.owned
    assert [owned("a", "first"), owned("a", "other"), owned("b", "first")] == [host, None, None]
    bench.do("reserve", host, Reservation("record", completed("a")))
    assert [owned("a", "first"), owned("a", "first", or_reserved=True)] == [None, host]


def test_an_admission_is_unready_and_has_no_origin():
    plain = Bench().do("admit_once", direct("plain"), Admission())
    assert (plain.origin, plain.hop_count, plain.canonical_ready_at) == (None, 0, None)


def test_an_empty_session_has_nothing_to_claim():
    assert Bench().claim("a") is None


def test_a_row_is_found_wherever_it_is():
    bench = Bench("host", "joined", "queued")
    bench.claim("host")
    bench.join("joined")
    assert {id: bench.ledger.find(id) for id in [*bench.rows, "other"]} == bench.rows | {"other": None}


def test_a_requeued_row_keeps_its_count_and_its_deadline_and_nothing_else_of_the_attempt():
    bench = Bench("a")
    queued = asdict(bench.rows["a"])
    host = bench.claim("a")
    spent = {"attempt_count": 1, "timeout_at": host.timeout_at}
    bench.do("request_recovery", host)
    assert bench.do("requeue", host)
    assert asdict(host) == queued | spent


def test_only_a_direct_submission_can_reserve_its_settlement():
    bench = Bench()
    bench.do("admit_once", attrs.evolve(direct("a"), kind="dispatch"), Admission())
    bench.do("mark_ready", "a")
    assert bench.do("reserve", bench.claim("a"), Reservation("record", completed("a"))) is False
    assert bench.written == []


@pytest.mark.parametrize(
    ("record", "verdict"),
    [
        ({"outcome": "completed"}, Verdict("completed")),
        ({"outcome": "completed", "result_text": ""}, Verdict("completed", '""')),
        ({"outcome": "failed", "error": "no"}, Verdict("failed", None, Failure("raised", "", "no"))),
        ({"outcome": "failed", "result_text": "x"}, Verdict("failed", None, Failure("raised", "", "failed"))),
        ({"outcome": "aborted"}, Verdict("aborted", None, Failure("aborted", "", "aborted"))),
    ],
)
def test_a_reserved_settlement_ends_as_its_record_says(record, verdict):
    bench = Bench("a")
    host = bench.claim("a")
    bench.do("reserve", host, Reservation("record", SettledRecord(submission_id="a", **record)))
    assert Verdict.reserved_by(host) == verdict


def test_an_unreadable_message_fails_as_invalid():
    bench = Bench("a")
    (row,) = bench.do("settle", bench.rows["a"], UNREADABLE)
    assert (row.outcome, failure_of(row).code, failure_of(row).type) == ("failed", "invalid", "")


def test_a_queued_row_can_be_settled_from_anywhere_in_the_queue():
    bench = Bench("a", "b", "c")
    failure = Failure("unknown_agent", "", "no such agent")
    (settled,) = bench.do("settle", bench.rows["b"], Verdict("failed", None, failure))
    assert (settled.status, settled.settled_at, failure_of(settled)) == ("settled", 100, failure)
    assert ids(bench.ledger.rows()) == ["a", "c"]


def test_a_host_settles_with_its_joins_in_order_and_alone_stores_the_result():
    bench = Bench("host", "b", "c", "d")
    host = bench.claim("host")
    bench.join("c")
    bench.join("b")
    settled = bench.do("settle", host, Verdict("completed", '"answer"'))
    assert [(row.submission_id, row.result) for row in settled] == [
        ("host", '"answer"'),
        ("b", None),
        ("c", None),
    ]
    assert bench.ledger.head is bench.rows["d"]


def test_a_joined_row_returns_to_its_place_unapplied_and_with_the_abort():
    bench = Bench("host", "b", "c")
    bench.claim("host")
    bench.join("b")
    assert bench.do("request_abort", bench.ledger.rows()) == ["host", "c"]
    row = bench.rows["b"]
    assert row.input_applied_at == 100
    bench.do("revert", [row])
    assert (row.status, row.joined_into, row.input_applied_at, row.abort_requested_at) == (
        "queued",
        None,
        None,
        100,
    )
    assert list(bench.ledger.queue) == ["b", "c"]


@pytest.mark.parametrize("statuses", list(product(["queued", "joining", "joined"], repeat=3)), ids="-".join)
def test_a_resumed_turn_keeps_only_the_joins_that_overtake_nothing(statuses):
    behind = ["b", "c", "d"]
    bench = Bench("host", *behind)
    host = bench.claim("host")
    for id, status in zip(behind, statuses, strict=True):
        if status == "joined":
            bench.join(id)
        elif status == "joining":
            bench.do("claim_for_join", host, bench.rows[id])
    bench.do("revert_unfinished_joins")
    kept = len(list(takewhile(lambda status: status == "joined", statuses)))
    assert (ids(bench.ledger.list_attached()), list(bench.ledger.queue)) == (behind[:kept], behind[kept:])


def test_a_pause_stops_the_clock_and_covers_one_attempt():
    bench = Bench("a")
    host = bench.claim("a")
    bench.do("apply_input", host, Durability(max_retry=2, timeout_at=150))
    bench.do("pause", host, "stopped", 50)
    assert (host.pause_reason, host.time_left_ms, host.lease_expires_at) == ("stopped", 50, 0)
    for bench.now, count in [(9000, 2), (9010, 3)]:
        bench.do("replace_attempt", host, "next", ("heir", 9999))
        assert (host.attempt_count, host.excused_attempts, host.timeout_at) == (count, 1, 9050)
        assert (host.pause_reason, host.time_left_ms, host.lease_expires_at) == (None, None, 9999)


def test_a_wait_that_ends_in_the_same_attempt_moves_the_deadline_and_frees_no_attempt():
    bench = Bench("a")
    host = bench.claim("a")
    bench.do("pause", host, "parked", 0)
    bench.now = 9000
    bench.do("unpause", host, 9500)
    assert (host.timeout_at, host.lease_expires_at, host.pause_reason, host.excused_attempts) == (
        9000,
        9500,
        None,
        0,
    )


def test_a_clock_stopped_without_a_pause_keeps_the_lease_and_spends_the_attempt():
    bench = Bench("a")
    host = bench.claim("a")
    bench.do("pause", host, None, 50)
    bench.do("replace_attempt", host, "next", None)
    assert (host.timeout_at, host.lease_expires_at, host.excused_attempts) == (150, 500, 0)


def test_a_settled_row_keeps_no_pause_reason():
    bench = Bench("a")
    host = bench.claim("a")
    bench.do("pause", host, "parked", 50)
    bench.do("settle", host, Verdict.reported("aborted", None))
    assert (host.pause_reason, host.time_left_ms, failure_of(host).code) == (None, None, "aborted")


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("running", {"abort_requested_at": 0}),
        ("row", {"abort_requested_at": 0}),
        ("row", {"canonical_ready_at": None}),
        ("input", {"agent": "other"}),
        *(
            (part, change)
            for part in ("running_input", "input")
            for change in (
                None,
                {"join_while_busy": False},
                {"instance_uid": "x"},
                {"reply_to": Route("s", 1)},
            )
        ),
    ],
    ids=str,
)
def test_each_condition_alone_prevents_a_join(part, change):
    bench = Bench("host", "b")
    parts = {
        "running": bench.claim("host"),
        "running_input": direct("host"),
        "row": bench.rows["b"],
        "input": direct("b"),
    }
    assert may_join(**parts, agent="chat")
    changed = attrs.evolve if part.endswith("input") else replace
    parts[part] = change and changed(parts[part], **change)
    assert not may_join(**parts, agent="chat")
