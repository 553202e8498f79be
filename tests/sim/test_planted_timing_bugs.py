"""The checks of schedules, bursts, fair slots and rates can fail."""

import attrs
import pytest

from coordinator import Turn
from coordinator.core import aborting, admission, lifecycle, scheduler
from coordinator.core.attempt import Attempt
from coordinator.core.commands import get
from coordinator.core.scheduler import Scheduler
from coordinator.core.session import SessionState
from coordinator.features import schedules
from coordinator.features.outbox import relay
from coordinator.features.rates import Rates, Window
from coordinator.features.subagents import dispatching
from coordinator.handlers import joins
from coordinator.handlers.steps import Step
from coordinator_storage.loops import Future
from coordinator_storage.rates import RATE_PAUSES, RATE_USES
from coordinator_storage.schedules import timetable
from coordinator_storage.schedules.timetable import Timetable

from .planting import caught, never_store


@pytest.fixture
def plant(monkeypatch):
    def plant(owner, name, bug):
        """`bug` is given the real function, and then its arguments."""
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **options: bug(real, *args, **options))

    return plant


def having(**changes):
    """A bug that calls the real function with those fields of its last argument changed."""
    return lambda real, *args: real(*args[:-1], attrs.evolve(args[-1], **changes))


# Schedules


def test_a_next_time_that_is_stored_after_the_run(plant):
    def serve(real, feature, session, tx, name):
        yield from real(feature, session, tx, name)
        late = [change for change in tx.changes if change[0] is schedules.SCHEDULES]
        tx.changes[:] = [change for change in tx.changes if change not in late]

        def store():
            (later := feature._engine.journal.begin()).changes += late
            feature._engine.journal.submit(later)

        tx.after(store)

    plant(schedules.Schedules, "_serve", serve)
    caught(features=["Schedules"], within=200, checks={"one run for a due time", "runs do not overlap"})


def test_a_single_time_that_is_dropped(plant):
    plant(
        schedules,
        "_why_skipped",
        lambda real, session, row, late: "lost" if row.at else real(session, row, late),
    )
    caught(features=["Schedules"], within=5, checks={"no run is lost"})


def test_a_period_that_counts_from_the_run(plant):
    plant(Timetable, "latest", lambda real, timetable, due, now: now if timetable.every_ms else due)
    caught(features=["Schedules"], within=100, checks={"no drift"})


def test_a_schedule_that_starts_again_each_time_that_it_is_set(monkeypatch):
    digests = iter(range(10**6))
    monkeypatch.setattr(schedules, "digest", lambda _: str(next(digests)))
    caught(features=["Schedules"], within=5, checks={"no drift", "one run for a due time"})


def test_missed_times_that_each_get_a_run(plant):
    plant(Timetable, "latest", lambda real, timetable, due, now: due)
    caught(features=["Schedules"], within=100, checks={"missed times fold"})


@pytest.mark.parametrize(("check", "word"), [("catch_up", "catch_up"), ("runs do not overlap", "unsettled")])
def test_a_run_that_is_not_skipped(plant, check, word):
    plant(
        schedules, "_why_skipped", lambda real, *args: None if word in (real(*args) or word) else real(*args)
    )
    caught(features=["Schedules"], within=200, checks={check})


def test_an_abort_that_removes_the_schedule(monkeypatch):
    monkeypatch.setattr(schedules.Schedules, "on_abort", lambda it, session, *_: it.on_delete(session, False))
    caught(features=["Schedules"], within=20, checks={"a schedule stays"})


def test_a_deletion_that_leaves_the_schedule(monkeypatch):
    monkeypatch.setattr(schedules.Schedules, "on_delete", lambda *_: None)
    caught(features=["Schedules"], within=100, checks={"a schedule goes"})


def test_a_replacement_that_keeps_the_old_message(plant):
    def put(real, feature, session, tx, row, content, tenant):
        old = yield from get(schedules.SCHEDULED_MESSAGES, session.key, row.name)
        return (yield from real(feature, session, tx, row, old or content, tenant))

    plant(schedules.Schedules, "put", put)
    caught(features=["Schedules"], within=5, checks={"a schedule is replaced whole"})


def test_a_skip_that_is_not_counted(plant):
    def skip(real, session, row, late):
        row.skipped -= bool(why := real(session, row, late))
        return why

    plant(schedules, "_why_skipped", skip)
    caught(features=["Schedules"], within=200, checks={"each time is run or counted"})


def test_a_cron_time_that_keeps_the_seconds_of_now(plant):
    plant(timetable, "_next_match", lambda real, cron, tz, after: after + 59_000)
    caught(features=["Schedules"], within=20, checks={"no drift"})


def test_a_message_that_is_sent_before_its_time(plant):
    def prepare(real, session, request, *also):
        request.due_at = None
        return real(session, request, *also)

    plant(admission, "prepare_admission", prepare)
    caught(features=["Schedules"], within=10, checks={"no run is early"})


def test_a_sleep_that_ends_before_its_time(plant):
    plant(Turn, "sleep", lambda real, turn, name, until: real(turn, name, 0.1))
    caught(features=["Schedules"], within=10, checks={"no run is early"})


# Bursts


def test_a_prompt_that_waits_for_quiet(plant):
    def wait(real, session, head, agent):
        if agent.debounce > 1:
            return lifecycle._must_wait(session, "debounce", "", head.accepted_at + 10**10, 10**10)
        return (yield from real(session, head, agent))

    plant(lifecycle, "_waits_for_quiet", wait)
    caught(features=["Bursts"], within=5, checks={"liveness"})


def test_an_interruption_that_aborts_in_a_later_commit(plant):
    def abort_later(real, session, tx, row):
        session.shared.effects.remind("abort", 0.5, session.key, real, row)
        yield from ()

    plant(admission, "abort_row", abort_later)
    caught(features=["Bursts"], within=5, checks={"an interruption aborts one turn"})


@pytest.mark.parametrize(
    ("changes", "check"), [({"debounce": 0.4}, "debounce"), ({"max_debounce": 60}, "max_debounce")]
)
def test_a_debounce_that_is_too_short_or_too_long(plant, changes, check):
    plant(lifecycle, "_waits_for_quiet", having(**changes))
    caught(features=["Bursts"], within=100, checks={check})


def test_a_take_that_leaves_fragments(monkeypatch):
    monkeypatch.setattr(joins, "MAX_TAKEN", 1)
    caught(features=["Bursts"], within=50, checks={"take gets every fragment"})


def test_a_reply_that_quotes_the_first_fragment(plant):
    plant(
        relay,
        "outgoing_fields",
        lambda real, item, body: real(item, {**body, "last_meta": body["route"]["meta"]}),
    )
    caught(features=["Bursts"], within=10, checks={"a reply quotes the last"})


def test_a_redelivered_interruption_that_aborts_again(plant):
    def prepare(real, session, request, *also):
        found = yield from real(session, request, *also)
        if request.interrupts and found.keys and session.attempt:
            session.submissions.running.abort_requested_at = 1
            session.attempt.cancel("aborted")
        return found

    plant(admission, "prepare_admission", prepare)
    caught(features=["Bursts"], within=10, checks={"an interruption aborts one turn", "liveness"})


def test_an_interruption_that_aborts_the_queue(plant):
    plant(
        aborting, "stamp", lambda real, session, tx, rows: real(session, tx, list(session.submissions.rows()))
    )
    caught(features=["Bursts"], within=5, checks={"an interruption aborts one turn"})


def test_a_follow_up_that_ends_no_wait(monkeypatch):
    monkeypatch.setattr(SessionState, "offer_follow_up", lambda session, tx: None)
    caught(features=["Bursts"], within=5, checks={"liveness"})


def test_a_wait_that_is_not_told_when_its_way_is_clear(plant):
    def offer(real, session, tx):
        if not any(wait.data for wait in session.waits.values()):
            real(session, tx)

    plant(SessionState, "offer_follow_up", offer)
    caught(features=["Bursts"], within=10, checks={"liveness"})


# Slots


def test_a_status_that_names_no_cause(monkeypatch):
    monkeypatch.setattr(Scheduler, "why_waiting", lambda *_: None)
    caught(features=["Fairness"], within=50, checks={"status names the cause"})


@pytest.mark.parametrize(
    ("change", "check"),
    [
        (
            lambda tenant, priority: (tenant if "capped" in (tenant or "") else None, priority),
            "tenants take turns",
        ),
        (lambda tenant, priority: (tenant, 0), "priority"),
        (
            lambda tenant, priority: (None if "capped" in (tenant or "") else tenant, priority),
            "max_running_per_tenant",
        ),
    ],
    ids=["tenants", "priority", "cap"],
)
def test_a_scheduler_that_is_not_told(plant, change, check):
    plant(Scheduler, "request", lambda real, it, key, agent, *more: real(it, key, agent, *change(*more)))
    plant(Scheduler, "why_waiting", lambda real, it, key: real(it, key) or "priority")  # Its order must tell.
    caught(features=["Fairness"], within=50, checks={check})


def test_a_head_start_with_no_bound(monkeypatch):
    monkeypatch.setattr(scheduler, "PRIORITY_SECONDS", 10**6)
    caught(features=["Fairness"], within=200, checks={"priority"})


def test_a_subagent_that_inherits_no_priority(plant):
    plant(dispatching, "Plan", lambda real, **fields: real(**{**fields, "priority": None}))
    caught(features=["Fairness"], within=50, checks={"priority"})


# Rates


@pytest.mark.parametrize(
    ("table", "check"), [(RATE_USES, "rate"), (RATE_PAUSES, "a pause holds")], ids=["use", "pause"]
)
def test_a_rate_that_a_restart_forgets(monkeypatch, table, check):
    never_store(monkeypatch, table)
    caught(features=["Rates"], within=100, checks={check})


def test_a_cost_that_counts_as_one(plant):
    plant(Window, "request", lambda real, window, tenant, cost, on_grant: real(window, tenant, 1, on_grant))
    caught(features=["Rates"], within=10, checks={"rate"})


def test_one_line_for_all_tenants(plant):
    plant(Window, "request", lambda real, window, tenant, cost, on_grant: real(window, None, cost, on_grant))
    caught(features=["Rates"], within=200, checks={"tenants share a rate"})


def test_a_wait_for_a_rate_that_does_not_park(monkeypatch):
    monkeypatch.setattr(Attempt, "add_wait", lambda *_: None)
    caught(features=["Rates"], within=100, checks={"waiting for a rate is free"})


def test_a_replay_that_waits_for_the_rate(plant):
    async def run(real, step):
        if step.recorder.attempt.number > 1:
            granted = Future()
            permit = step.recorder.engine.feature(Rates)[step.rate].request(None, 1, granted.set)
            try:
                await granted.wait()
            finally:
                permit.close()
        return await real(step)

    plant(Step, "run", run)
    caught(features=["Rates"], within=200, checks={"a replay costs nothing", "waiting for a rate is free"})
