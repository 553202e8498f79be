"""A session's rules, with no loop and no disk."""

import random
import re
from pathlib import Path

import pytest

from coordinator import Conflict, Message
from coordinator.core import phases
from coordinator.core.admission import Incoming, Request, admit
from coordinator.core.frames import Activity
from coordinator.core.removal import abort_session
from coordinator.core.session import SessionState
from coordinator_storage.submissions.tables import failure_of
from coordinator_storage.submissions.transitions import BrokenInvariant

from .bench import Bench


def test_a_handler_starts_only_once_its_claim_is_durable():
    bench = Bench()
    id = bench.send(alice := bench.session())
    assert (alice.phase, bench.stored(id).status, bench.launched) == ("running", "running", [])
    bench.commit()
    assert bench.launched == [alice.attempt]
    bench.complete(alice)
    assert (alice.phase, bench.stored(id).outcome) == ("idle", "completed")


def test_a_sessions_messages_run_one_at_a_time_and_in_order():
    bench = Bench()
    ids = [bench.send(alice := bench.session(), body) for body in "abc"]
    bench.commit()
    for started in range(1, 4):
        assert [attempt.row.submission_id for attempt in bench.launched] == ids[:started]
        bench.complete(alice)


def test_a_session_is_busy_from_the_admission_however_late_it_advances():
    bench = Bench()
    bench.run_alone(alice := bench.session(), admit, Request(items=[Incoming(Message(body="hi"))]))
    assert list(bench.shared.work.busy) == [alice.key]


def test_a_key_admits_one_message():
    bench = Bench()
    first = bench.send(alice := bench.session(), "hi", key="k")
    assert bench.send(alice, "hi", key="k") == first
    with pytest.raises(Conflict):
        bench.send(alice, "bye", key="k")
    assert not alice.submissions.queue


def test_a_freed_slot_goes_to_the_session_that_has_waited_longest():
    bench = Bench(max_running=1)
    alice, bob, carol = (bench.start(id)[0] for id in ("alice", "bob", "carol"))
    bench.send(alice)
    bench.complete(alice)
    assert [it.phase for it in (alice, bob, carol)] == ["ready", "running", "ready"]
    bench.complete(bob)
    assert [it.phase for it in (alice, bob, carol)] == ["ready", "idle", "running"]


def test_a_parked_turn_holds_no_slot_and_spends_no_time():
    bench = Bench(max_running=1, timeout=20)
    alice, id = bench.start()
    bench.pass_time(5)
    _, ended = bench.sleep(alice, 100)
    bob, _ = bench.start("bob")
    assert (alice.phase, bob.phase, bench.stored(id).pause_reason) == ("parked", "running", "parked")
    bench.pass_time(100)
    assert (alice.phase, bench.stored(id).pause_reason, ended.done) == ("woken", "woken", False)
    bench.complete(bob)
    assert (alice.phase, ended.done, alice.attempt.ms_left) == ("running", True, 15_000)


def test_after_a_crash_a_parked_turn_sleeps_and_a_running_one_resumes():
    bench = Bench()
    bench.sleep(bench.start("alice")[0], 100)
    bench.start("bob")
    bench = Bench(bench.memory)
    alice, bob = bench.session("alice"), bench.session("bob")
    assert (alice.phase, bob.phase, bob.attempt.number) == ("asleep", "running", 2)


def test_a_turn_that_crashes_too_often_fails():
    bench = Bench(max_attempts=2)
    _, id = bench.start()
    assert Bench(bench.memory, max_attempts=2).session().phase == "running"
    assert Bench(bench.memory, max_attempts=2).session().phase == "idle"
    assert failure_of(bench.stored(id)).code == "exhausted"


def test_a_stop_costs_no_attempt():
    bench = Bench(max_attempts=1)
    alice, _ = bench.start()
    bench.shared.scheduler.close()
    alice.attempt.stop()
    alice.attempt.end(None)
    bench.commit()
    assert alice.phase == "held"
    assert Bench(bench.memory, max_attempts=1).session().phase == "running"


def test_an_abort_reaches_the_handler_once_it_is_durable_and_outlasts_one_that_ignores_it():
    bench = Bench()
    alice, id = bench.start()
    bench.run(alice, abort_session)
    assert not bench.cancelled
    bench.commit()
    assert (alice.phase, bench.cancelled) == ("cancelling", [alice.attempt])
    bench.pass_time(10)
    assert (alice.phase, bench.stored(id).outcome) == ("idle", "aborted")


def test_a_freeze_does_not_use_up_the_time_that_a_cleanup_replay_has():
    bench = Bench()
    alice, _ = bench.start()
    bench.run(alice, abort_session)
    bench = Bench(bench.memory)
    alice = bench.session()
    bench.commit()
    bench.pass_time(3600)
    assert (alice.phase, bench.cancelled) == ("cancelling", [])
    for _ in range(8):
        bench.pass_time(1.25)
    assert bench.cancelled == [alice.attempt]


def test_a_session_whose_agent_is_missing_is_held_and_says_so():
    bench = Bench(agents=())
    alice, _ = bench.start()
    assert bench.run(alice, SessionState.status).reason == "agent 'chat' is not registered"


def test_a_slot_that_disagrees_with_the_phase_stops_the_work():
    bench = Bench()
    alice, _ = bench.start()
    bench.shared.scheduler.release(alice.key)
    with pytest.raises(BrokenInvariant, match="is running, but"):
        alice.check()
    with pytest.raises(BrokenInvariant, match="running cannot park"):
        alice.move("park")


def wander(seed):
    """Do things at random to three sessions that share a slot. The bench checks each as it comes to rest."""
    source, bench, calls = random.Random(seed), Bench(max_running=1), {}
    for number in range(60):
        session = bench.session(source.choice("abc"))
        attempt = session.attempt
        acts = ["sleep", "block", "unblock", "work", "pause", "end"] * 2 if attempt else []
        match source.choice(["send", "send", "time", "abort", "crash", *acts]):
            case "send":
                bench.send(session)
            case "time":
                bench.pass_time(source.choice((1, 100)))
            case "abort":
                bench.run(session, abort_session)
            case "crash" if source.random() < 0.3:
                bench = Bench(bench.memory, max_running=1, agents=source.choice([(), ["chat"], ["chat"]]))
                continue
            case "sleep" if session.phase == "running":
                bench.sleep(session, 50, f"nap {number}")
            case "block" | "work" as act if (attempt, act) not in calls:
                attempt.replay.enter(calls.setdefault((attempt, act), Activity(None)))
                attempt.count_blocking_waits(act == "block")
            case "unblock" if activity := calls.pop((attempt, "block"), None):
                attempt.count_blocking_waits(-1)
                attempt.replay.leave(activity)
            case "pause" if activity := calls.pop((attempt, "work"), None):
                attempt.replay.leave(activity)
            case "end":
                bench.complete(session)
        bench.wake(session.key)
        bench.commit()


def test_every_move_in_the_table_is_made_and_leaves_the_session_as_its_phase_says(monkeypatch):
    made, after = set(), phases.after
    monkeypatch.setattr(phases, "after", lambda phase, move: made.add((phase, move)) or after(phase, move))
    for seed in range(200):
        wander(seed)
    assert made == {(phase, move) for phase, moves in phases.MOVES.items() for move in moves}


def test_the_manual_shows_the_table():
    page = (Path(__file__).parents[3] / "docs/internals/architecture.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \|.*\| ((?:\w+ → \w+(?:, )?)+) \|$", page, re.M)
    assert {phase: dict(re.findall(r"(\w+) → (\w+)", moves)) for phase, moves in rows} == phases.MOVES
