"""For each rule that hides a restart from a handler, a bug that breaks it and that generated handlers catch.

Each search starts at a seed that catches its bug. It goes on from there, since seeds shift as code changes.
"""

import pytest
from msgspec.structs import replace

from coordinator.core import frames
from coordinator.core.attempt import Attempt
from coordinator.core.replay import Replay
from coordinator.core.state import TurnState
from coordinator.handlers.recorder import Recorder
from coordinator_sim.program import LOOPS
from coordinator_sim.workload import built_in
from coordinator_sim.workload.replays import oracle, retry_oracle
from coordinator_storage.submissions import recovery
from coordinator_storage.turns import changes, inheriting

SEEDS_SEARCHED = 300


@pytest.fixture(params=LOOPS)
def caught(request, monkeypatch):
    """Some seed must fail one of the checks, and then pass with the bug taken out."""

    def caught(*checks, first, on_asyncio=None, feature="Replays"):
        subject = built_in([feature], loop=request.param)
        first = on_asyncio if request.param == "asyncio" and on_asyncio else first
        for seed in range(first, first + SEEDS_SEARCHED):
            if (violation := subject.run(seed).violation) and violation.check in checks:
                monkeypatch.undo()
                subject.check(seed, shrink=False)
                return
        pytest.fail(f"the bug survived {SEEDS_SEARCHED} seeds")

    return caught


def test_a_stop_that_records_what_the_handler_does_as_it_unwinds(monkeypatch, caught):
    def cancel_without_a_fence(attempt):
        attempt.replay.mark_cancellation = lambda reason: None
        attempt.tell("stopping")

    monkeypatch.setattr(Attempt, "abandon", cancel_without_a_fence)
    caught(oracle.RESULTS, oracle.SAME_RUN, first=24)


def test_an_abort_that_settles_a_turn_without_its_handler(monkeypatch, caught):
    monkeypatch.setattr(recovery, "is_owed_cleanup", lambda row, durability: False)
    caught(oracle.CLEANUP, first=0)


def test_results_that_are_handed_back_in_any_order(monkeypatch, caught):
    monkeypatch.setattr(frames.Frame, "follow", lambda frame, records: None)
    caught(oracle.SAME_RUN, first=0, on_asyncio=5)


@pytest.mark.parametrize("caught", ["trio"], indirect=True)
def test_calls_that_are_told_apart_by_their_order_alone(monkeypatch, caught):
    """asyncio does not shuffle tasks, so there the generated handlers make their calls in one order."""

    def next_in_line(uses, kind, digest):
        return uses.lowest if uses.lowest in uses.records else None

    monkeypatch.setattr(frames.Uses, "matching", next_in_line)
    caught(oracle.RESULTS, first=68)


def test_a_sleep_whose_length_is_part_of_its_identity(monkeypatch, caught):
    claim = Recorder._claim_despite_rival

    async def insist_on_the_same_length(recorder, call, *args, **options):
        await claim(recorder, call, *args, **options)
        if call.kind == "sleep" and call.earlier and call.earlier.digest != call.digest:
            recorder.replay._accept_change(call.earlier, "")

    monkeypatch.setattr(Recorder, "_claim_despite_rival", insist_on_the_same_length)
    caught("replay mismatch", first=3, on_asyncio=12)


def loading(monkeypatch, spoil):
    """Have a replay pass each record that it reads to `spoil`."""
    read = Recorder.read

    async def read_and_spoil(recorder, call_id):
        spoil(row := await read(recorder, call_id))
        return row

    monkeypatch.setattr(Recorder, "read", read_and_spoil)


def test_a_sleep_that_starts_again_in_a_replay(monkeypatch, caught):
    def forget_the_due_time(row):
        if row.kind == "sleep" and row.status == "expired":
            row.status = "running"

    loading(monkeypatch, forget_the_due_time)
    caught(oracle.DUE_TIMES, first=181)


def test_failed_tries_that_a_replay_forgets(monkeypatch, caught):
    def forget_the_tries(row):
        if row.kind == "step" and row.status in ("waiting", "expired"):
            row.tries = None

    loading(monkeypatch, forget_the_tries)
    caught(oracle.TRIES, first=66, on_asyncio=98)


def test_a_cancelled_step_that_is_not_recorded(monkeypatch, caught):
    record = Recorder._record_cancellation

    async def pass_over_steps(recorder, call):
        if call.kind != "step" or call.row.data:
            await record(recorder, call)

    monkeypatch.setattr(Recorder, "_record_cancellation", pass_over_steps)
    caught(oracle.RUNS_AGAIN, first=52)


def test_a_steps_change_to_the_state_that_is_not_recorded(monkeypatch, caught):
    monkeypatch.setattr(TurnState, "changes_of", lambda state, step: [])
    caught(oracle.STATE, first=0)


def test_downtime_that_counts_against_the_timeout(monkeypatch, caught):
    monkeypatch.setattr(
        recovery, "time_left_when_last_seen", lambda row, _, now: max(0, row.timeout_at - now)
    )
    caught(oracle.TIMEOUT, first=191)


# In a retry


def test_a_retry_that_takes_cleanup_for_a_sign_that_branches_were_done(monkeypatch, caught):
    monkeypatch.setattr(Replay, "may_be_anothers", lambda replay, call: call.frame.may_be_anothers(call))
    caught(oracle.RESULTS, retry_oracle.STANDS, first=35, on_asyncio=31, feature="RetriedReplays")


def test_a_retry_that_waits_for_the_ends_after_the_failure(monkeypatch, caught):
    monkeypatch.setattr(inheriting, "_order_ends_at", lambda rows, reopened: {})
    caught(retry_oracle.PROMPT, first=26, on_asyncio=17, feature="RetriedReplays")


def test_a_retry_that_forgets_the_steps_inside_an_unfinished_one(monkeypatch, caught):
    is_finished = inheriting._is_finished
    monkeypatch.setattr(inheriting, "_is_finished", lambda row: is_finished(row) and not row.place)
    caught(retry_oracle.STANDS, first=22, on_asyncio=68, feature="RetriedReplays")


def test_a_once_step_that_lost_a_race_and_is_interrupted_at_once_in_a_retry(monkeypatch, caught):
    interrupt = inheriting._as_interrupted
    monkeypatch.setattr(inheriting, "_as_interrupted", lambda row: interrupt(replace(row, position=None)))
    caught(retry_oracle.WINNERS, first=185, feature="RetriedReplays")


def test_an_inherited_addition_that_overwrites_the_retrys_own(monkeypatch, caught):
    monkeypatch.setattr(changes, "_added", lambda change, part: change)
    caught(oracle.STATE, first=6, feature="RetriedReplays")
