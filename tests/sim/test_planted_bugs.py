"""The checkers can fail: each test patches a bug into the product, and the simulator must find it.

Each budget of seeds is several times what its bug needs on average, since seeds shift as code changes.
"""

import pytest
import trio

import coordinator.session
from coordinator import Agent, Turn
from coordinator.actors.actor import SessionActor
from coordinator.actors.tasks import Tasks
from coordinator.core.attempt import Attempt
from coordinator.core.commands import AtOnce
from coordinator.handlers import recorder
from coordinator.handlers.recorder import Recorder
from coordinator_sim import Faults, SimulationFailed, sweep
from coordinator_sim.faults import KINDS
from coordinator_storage import loops
from coordinator_storage.journal import Journal, sqlite
from coordinator_storage.sessions.ledger import SessionLedger
from coordinator_storage.sessions.tables import KEYS
from coordinator_storage.submissions import recovery
from coordinator_storage.submissions.ledger import SubmissionLedger

from .planting import caught

LOSSES = {"no receipt lost", "nothing taken back", "one outcome", "one receipt for a key"}
STEPS = {"a recorded step runs once", "a once step runs once"}


def test_commits_that_are_not_synced_are_caught(monkeypatch):
    monkeypatch.setattr(sqlite, "SYNCHRONOUS", "normal")
    caught(features=["Turns"], first=5, within=30, checks=LOSSES | STEPS)


def test_a_receipt_before_its_commit_is_caught(monkeypatch):
    admit = coordinator.session.admit

    def admit_hastily(session, tx, request):
        return AtOnce((yield from admit(session, tx, request)))

    monkeypatch.setattr(coordinator.session, "admit", admit_hastily)
    caught(features=["Turns"], first=4, within=30, checks=LOSSES)


def test_a_missing_attempt_fence_is_caught(monkeypatch):
    def unfenced(session, tx, attempt, command, args):
        return command(session, tx, attempt, *args)

    monkeypatch.setattr(recorder, "_if_owner", unfenced)
    monkeypatch.setattr(Attempt, "check", lambda attempt: None)
    caught(features=["Turns"], within=150, checks={"stale attempt", *STEPS})


def test_a_missing_checkpoint_at_open_is_caught(monkeypatch):
    """It takes a kill just before a sync, and a power loss before the next: too rare in a busy workload."""

    async def echo(turn):
        return turn.attempt

    async def scenario(world):
        for number in range(6):
            await world.hub.session("echo", "a").prompt(str(number))
            await trio.sleep(1)

    monkeypatch.setattr(sqlite.SqliteBackend, "_truncate_wal", lambda backend: True)
    faults = Faults(**{**dict.fromkeys(KINDS, 0), "kill": 1, "power_loss": 1}, span=40)
    with pytest.raises(SimulationFailed) as failure:
        sweep(scenario, agents=[Agent("echo", echo)], faults=faults, seeds=range(87, 687))
    assert failure.value.check in LOSSES
    assert {fault.kind for fault in failure.value.schedule} == {"kill", "power_loss"}


def test_a_join_left_on_a_settled_host_is_caught(monkeypatch):
    settle = SubmissionLedger.settle

    def settle_the_host_alone(ledger, tx, row, verdict):
        ledger.attached.clear()
        return settle(ledger, tx, row, verdict)

    monkeypatch.setattr(SubmissionLedger, "settle", settle_the_host_alone)
    caught(features=["Turns"], within=20, checks={"nothing owed", "liveness", "scenario", "joins"})


def test_a_step_that_runs_again_is_caught(monkeypatch):
    read = Recorder.read

    async def overlook_finished_steps(recorder, call_id):
        row = await read(recorder, call_id)
        if (row.kind, row.status) == ("step", "done"):
            row.status, row.tries = "running", None
        return row

    monkeypatch.setattr(Recorder, "read", overlook_finished_steps)
    caught(features=["Turns"], within=40, checks=STEPS)


def test_a_once_step_that_leaves_no_mark_is_caught(monkeypatch):
    store = Recorder.store

    async def skip_the_mark(recorder, call, status="done", also=None):
        if status != "started":
            await store(recorder, call, status, also)

    monkeypatch.setattr(Recorder, "store", skip_the_mark)
    caught(features=["Turns"], first=8, within=100, checks={"a once step runs once"})


def test_a_forgotten_key_is_caught(monkeypatch):
    look_each = Journal.look_each

    async def overlook_keys(journal, groups):
        return (
            [[] if read.table is KEYS else rows for read, rows in zip(reads, found, strict=True)]
            for reads, found in zip(groups, await look_each(journal, groups), strict=True)
        )

    monkeypatch.setattr(Journal, "look_each", overlook_keys)
    caught(features=["Turns"], within=10, checks={"one receipt for a key"})


def test_an_actor_that_reloads_before_its_commit_is_durable_is_caught(monkeypatch):
    monkeypatch.setattr(SessionActor, "retire", lambda actor: actor._leave(actor._activations))
    checks = {"one outcome", "order", "once in the history", "history stands", "nothing taken back", "state"}
    caught(features=["Turns"], within=150, checks=checks | {"liveness", "internal error"})


def test_attempts_past_the_budget_are_caught(monkeypatch):
    monkeypatch.setattr(recovery, "interruptions", lambda row: 0)
    caught(features=["Turns"], first=6, within=100, checks={"budget"})


def test_a_queue_out_of_order_is_caught(monkeypatch):
    enqueue = SubmissionLedger.enqueue

    def jump_the_queue(ledger, tx, row):
        enqueue(ledger, tx, row)
        ledger.queue.move_to_end(row.submission_id, last=False)

    monkeypatch.setattr(SubmissionLedger, "enqueue", jump_the_queue)
    caught(features=["Turns"], within=10, checks={"order", "joins"})


def test_an_input_that_enters_the_history_twice_is_caught(monkeypatch):
    enter_input = SessionLedger.enter_input

    def enter_again(session, tx, row):
        row.input_offset = None
        enter_input(session, tx, row)

    monkeypatch.setattr(SessionLedger, "enter_input", enter_again)
    caught(features=["Turns"], within=10, checks={"once in the history"})


def test_an_abandoned_attempt_that_runs_on_is_caught(monkeypatch):
    def abandon_without_cancelling(attempt):
        attempt.is_fenced = True
        attempt.end(None)

    monkeypatch.setattr(Attempt, "abandon", abandon_without_cancelling)
    caught(features=["Turns"], first=9, within=150, checks={"no overlap"})


def test_a_bug_that_a_restart_would_hide_is_caught(monkeypatch):
    save_state = SessionLedger.save_state
    calls = iter(range(1000))

    def fail_now_and_then(session, tx, state):
        save_state(session, tx, state)
        return 1 / (next(calls) % 7 - 6)

    monkeypatch.setattr(SessionLedger, "save_state", fail_now_and_then)
    caught(features=["Turns"], within=5, checks={"internal error"})


def test_a_bug_in_a_commit_that_a_reopening_would_hide_is_caught(monkeypatch):
    commit, calls = sqlite.SqliteBackend.commit, iter(range(100_000))

    async def fail_once(backend, batch):
        await commit(backend, batch)
        return 1 / (next(calls) - 5)

    monkeypatch.setattr(sqlite.SqliteBackend, "commit", fail_once)
    caught(features=["Watches"], within=5, checks={"internal error"})


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
def test_a_bug_that_only_fails_a_turn_is_caught(monkeypatch, loop):
    monkeypatch.setattr(Turn, "append", lambda turn, data: {}[data])
    caught(features=["Watches"], within=1, checks={"unexpected error"}, loop=loop)


def test_an_error_that_escapes_into_the_asyncio_loop_is_caught(monkeypatch):
    start = Tasks.start

    def start_with_a_broken_callback(tasks, fn, body):
        start(tasks, fn, body)
        tasks._loop_for(fn).call_soon(loops._asyncio_task)

    monkeypatch.setattr(Tasks, "start", start_with_a_broken_callback)
    caught(features=["Watches"], within=1, checks={"internal error"}, loop="asyncio")


def test_a_joined_message_that_is_settled_unread_is_caught(monkeypatch):
    monkeypatch.setattr(Attempt, "has_taken", lambda attempt, row: True)
    caught(features=["BareStore"], first=114, within=600, checks={"joins"})


def test_an_asyncio_handler_that_is_never_cancelled_is_caught(monkeypatch):
    run = Tasks._run_on_asyncio
    monkeypatch.setattr(
        Tasks, "_run_on_asyncio", lambda tasks, body: run(tasks, lambda _: body(lambda: None))
    )
    caught(features=["Turns"], first=1, within=100, checks={"no overlap"}, loop="asyncio")
