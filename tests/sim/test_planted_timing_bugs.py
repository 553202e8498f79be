"""The checks of schedules, bursts, fair slots and rates can fail."""

from datetime import datetime, timedelta
from functools import partial
from zoneinfo import ZoneInfo

import attrs
import pytest
import trio
from cronsim import CronSim
from msgspec.structs import replace

from coordinator import Turn
from coordinator.core import aborting, admission, lifecycle, parking, scheduler
from coordinator.core.attempt import Attempt
from coordinator.core.commands import get
from coordinator.core.scheduler import Scheduler
from coordinator.core.session import SessionState
from coordinator.features import schedules, waits
from coordinator.features.outbox import relay
from coordinator.features.rates import Permit, Rates, Window
from coordinator.features.subagents import dispatching
from coordinator.handlers import joins
from coordinator.handlers.steps import Step
from coordinator.settings import Settings
from coordinator_sim.workload.feature import Feature
from coordinator_storage.inspection import diagnosis
from coordinator_storage.loops import Future
from coordinator_storage.rates import RATE_PAUSES, RATE_USES
from coordinator_storage.schedules import timetable
from coordinator_storage.schedules.timetable import Timetable
from coordinator_storage.submissions.ledger import SubmissionLedger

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


@pytest.mark.parametrize(
    ("check", "word", "first"), [("catch_up", "catch_up", 34), ("runs do not overlap", "unsettled", 10)]
)
def test_a_run_that_is_not_skipped(plant, check, word, first):
    plant(
        schedules, "_why_skipped", lambda real, *args: None if word in (real(*args) or word) else real(*args)
    )
    caught(features=["Schedules"], first=first, within=200, checks={check})


def test_an_abort_that_removes_the_schedule(monkeypatch):
    monkeypatch.setattr(schedules.Schedules, "on_abort", lambda it, session, *_: it.on_delete(session, False))
    caught(features=["Schedules"], within=20, checks={"a schedule stays"})


def test_a_deletion_that_leaves_the_schedule(monkeypatch):
    monkeypatch.setattr(schedules.Schedules, "on_delete", lambda *_: None)
    caught(features=["Schedules"], first=4, within=100, checks={"a schedule goes"})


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
    caught(features=["Schedules"], first=18, within=200, checks={"each time is run or counted"})


def test_a_cron_time_that_keeps_the_seconds_of_now(plant):
    plant(timetable, "_next_match", lambda real, cron, tz, after: after + 59_000)
    caught(features=["Schedules"], first=4, within=20, checks={"no drift"})


def test_a_message_that_is_sent_before_its_time(plant):
    def prepare(real, session, request, *also):
        request.due_at = None
        return real(session, request, *also)

    plant(admission, "prepare_admission", prepare)
    caught(features=["Schedules"], within=10, checks={"no run is early"})


def test_a_sleep_that_ends_before_its_time(plant):
    plant(Turn, "sleep", lambda real, turn, name, until: real(turn, name, 0.1))
    caught(features=["Schedules"], within=10, checks={"no run is early"})


def test_a_period_that_first_fires_at_once(plant):
    plant(Timetable, "first", lambda real, it, now: now if it.every_ms else real(it, now))
    caught(features=["Schedules"], within=5, checks={"a period first fires after one"})


def test_a_run_that_is_skipped_where_it_should_queue(plant):
    def skip(real, session, row, late):
        return real(session, replace(row, overlap="skip"), late)

    plant(schedules, "_why_skipped", skip)
    caught(features=["Schedules"], within=200, checks={"overlapping runs queue"})


def test_a_turn_that_is_not_told_of_its_schedule(monkeypatch):
    monkeypatch.setattr(Turn, "schedule", None)
    caught(features=["Schedules"], within=5, checks={"one run for a due time"})


def test_a_last_outcome_that_is_wrong(plant):
    plant(schedules, "note_ending", lambda real, tx, row, run: real(tx, row, replace(run, outcome="failed")))
    caught(features=["Schedules"], within=5, checks={"the last outcome is shown"})


# Daylight saving


def on_the_wall(cron, tz, after):
    """That time of day on the next few days, whether it occurs or not."""
    minute, hour = map(int, cron.split()[:2])
    now = datetime.fromtimestamp(after / 1000, ZoneInfo(tz))
    for days in range(3):
        yield (now + timedelta(days)).replace(hour=hour, minute=minute, second=0, microsecond=0, fold=0)


def first_after(after, moments):
    return min(ms for it in moments if (ms := round(it.timestamp() * 1000)) > after)


def fires_twice(real, cron, tz, after):
    second = first_after(after, (it.replace(fold=1) for it in on_the_wall(cron, tz, after)))
    is_repeat = datetime.fromtimestamp(second / 1000, ZoneInfo(tz)).fold
    return min(second, real(cron, tz, after)) if is_repeat else real(cron, tz, after)


def overshoots_the_gap(real, cron, tz, after):
    return first_after(after, on_the_wall(cron, tz, after))


def keeps_its_offset(real, cron, tz, after):
    offset = datetime.fromtimestamp(after / 1000, ZoneInfo(tz)).utcoffset() // timedelta(milliseconds=1)
    return real(cron, "UTC", after + offset) - offset


def trusts_cronsim(real, cron, tz, after):
    return round(next(CronSim(cron, datetime.fromtimestamp(after // 1000, ZoneInfo(tz)))).timestamp() * 1000)


@pytest.mark.parametrize("bug", [fires_twice, overshoots_the_gap, keeps_its_offset, trusts_cronsim])
def test_a_time_of_day_that_a_change_of_the_clock_upsets(plant, bug):
    plant(timetable, "_next_match", bug)
    caught(features=["DaylightSaving"], within=30, checks={"daylight saving"})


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
    monkeypatch.setattr(joins, "_most_taken", lambda session: 1)
    caught(features=["Bursts"], first=6, within=50, checks={"take gets every fragment"})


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


def test_a_wait_in_vain_that_goes_on(monkeypatch):
    monkeypatch.setattr(parking, "_waits_in_vain", lambda *_: False)
    caught(features=["Bursts"], within=5, checks={"liveness"})


def test_a_wait_that_gives_up_beside_a_step_or_a_sleep(plant):
    def open_wait(real, session, tx, attempt, wait):
        real(session, tx, attempt, wait)
        if wait.kind == "follow_up" and not attempt.input.join_while_busy:
            waits.schedule_expiry(session.shared.effects, wait, 0.25)

    plant(SessionState, "open_wait", open_wait)
    caught(features=["Bursts"], within=100, checks={"a take gives up last"})


def test_a_wait_that_takes_what_cannot_join(monkeypatch):
    monkeypatch.setattr(joins, "may_join", lambda *_: True)
    caught(features=["Bursts"], within=20, checks={"a take in vain is empty"})


def test_a_priority_that_passes_a_message_of_its_own_session(plant):
    def admit(real, session, tx, input, priority):
        row = real(session, tx, input, priority)
        session.submissions.queue.move_to_end(row.submission_id, last=not priority)
        return row

    plant(SessionState, "admit", admit)
    caught(features=["Bursts"], within=5, checks={"order"})


# What status() and show say


@pytest.mark.parametrize(
    ("feature", "cause"),
    [
        ("Bursts", "debounce"),
        ("Permits", "rate"),
        *(("Fairness", cause) for cause in ("tenant_cap", "agent_cap", "priority", "tenants")),
    ],
)
def test_a_cause_that_is_not_stored_for_show(plant, feature, cause):
    def note_wait(real, ledger, tx, head, noted):
        real(ledger, tx, head, None if noted and noted.split()[0] == cause else noted)

    plant(SubmissionLedger, "note_wait", note_wait)
    caught(features=[feature], within=200, checks={"show names the cause"})


def test_a_follow_up_that_show_takes_for_a_question(plant):
    plant(diagnosis, "_explain_wait", lambda real, wait, now: real(replace(wait, kind="ask"), now))
    caught(features=["Bursts"], within=20, checks={"show names the cause"})


def test_a_status_that_blames_a_stop_which_nobody_asked_for(plant):
    plant(SessionState, "_why_not_running", lambda *_: "the coordinator is stopping")
    caught(features=["Permits"], within=20, checks={"status names the cause"})


def test_a_status_that_names_no_rate(plant):
    def why(real, session):
        return "it waits" if session.attempt and session.attempt.waits_for else real(session)

    plant(SessionState, "_why_not_running", why)
    caught(features=["Permits"], within=20, checks={"status names the cause"})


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
    plant(Feature, "require_cause", lambda *_: trio.lowlevel.checkpoint())  # Its order must tell.
    caught(features=["Fairness"], within=50, checks={check})


def test_a_head_start_with_no_bound(monkeypatch):
    monkeypatch.setattr(scheduler, "PRIORITY_SECONDS", 10**6)
    caught(features=["Fairness"], first=5, within=200, checks={"priority"})


def test_a_subagent_that_inherits_no_priority(plant):
    plant(dispatching, "Plan", lambda real, **fields: real(**{**fields, "priority": None}))
    caught(features=["Fairness"], first=5, within=50, checks={"priority"})


# Rates


@pytest.mark.parametrize(
    ("table", "check", "first"),
    [(RATE_USES, "rate", 0), (RATE_PAUSES, "a pause holds", 47)],
    ids=["use", "pause"],
)
def test_a_rate_that_a_restart_forgets(monkeypatch, table, check, first):
    never_store(monkeypatch, table)
    caught(features=["Rates"], first=first, within=200, checks={check})


def test_a_cost_that_counts_as_one(plant):
    plant(Window, "request", lambda real, window, tenant, cost, on_grant: real(window, tenant, 1, on_grant))
    caught(features=["Rates"], within=10, checks={"rate"})


def test_one_line_for_all_tenants(plant):
    plant(Window, "request", lambda real, window, tenant, cost, on_grant: real(window, None, cost, on_grant))
    caught(features=["Rates"], first=4, within=200, checks={"tenants share a rate"})


def test_a_wait_for_a_rate_that_does_not_park(monkeypatch):
    monkeypatch.setattr(Attempt, "add_wait", lambda *_: None)
    caught(features=["Rates"], first=17, within=100, checks={"waiting for a rate is free"})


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


def test_a_retry_after_that_pauses_nothing(monkeypatch):
    monkeypatch.setattr(Window, "pause", lambda *_: None)
    caught(features=["Rates"], within=50, checks={"a pause holds"})


def test_a_delivery_that_costs_nothing(plant):
    def request(real, window, tenant, cost, on_grant):
        return real(window, tenant, 0 if isinstance(on_grant, partial) else cost, on_grant)

    plant(Window, "request", request)
    caught(features=["Rates"], within=50, checks={"rate"})


def test_a_permit_that_never_lapses(monkeypatch):
    monkeypatch.setattr(Permit, "lapse", lambda _: None)
    caught(features=["Permits"], within=100, checks={"an unclaimed permit lapses"})


def test_a_lapsed_permit_that_is_used_all_the_same(monkeypatch):
    monkeypatch.setattr(Permit, "claim", lambda permit: permit._window.keep(permit) or True)
    caught(features=["Permits"], within=100, checks={"rate"})


def test_a_wait_for_a_rate_that_keeps_its_slot(plant):
    def follow(real, session, tx, attempt):
        if not attempt.waits_for or attempt.ending:
            real(session, tx, attempt)

    plant(lifecycle, "follow", follow)
    plant(Feature, "require_cause", lambda *_: trio.lowlevel.checkpoint())  # The slot itself must tell.
    caught(features=["Permits"], within=100, checks={"a rate's waiter holds no slot"})


def test_a_cost_above_the_limit_that_is_let_wait(monkeypatch):
    monkeypatch.setattr(Settings, "cost", lambda settings, rate, cost: cost)
    caught(features=["Permits"], within=20, checks={"a cost above the limit is refused"})
