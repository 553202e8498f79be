"""A bug for each checker of subagents, replies, waits and the directory, patched into the product.

Each budget of seeds is several times what its bug needs on average, since seeds shift as code changes.
"""

import itertools

import attrs
from msgspec.structs import replace

from coordinator import Coordinator
from coordinator.core.attempt import Attempt
from coordinator.features.messaging import envelopes, notices, recovery, router
from coordinator.features.messaging.holds import Holds
from coordinator.features.messaging.receivers import LocalReceiver
from coordinator.features.messaging.roster import Viewpoint
from coordinator.features.outbox.outbox import Outbox
from coordinator.features.outbox.relay import RelayRun
from coordinator.features.subagents import dispatching, providers
from coordinator.features.subagents.dispatching import Subagents
from coordinator.features.subagents.stopping import Stopper
from coordinator.handlers import recorder
from coordinator.supervisors import reconciler
from coordinator_storage import submission_store
from coordinator_storage.completions.ledger import DispatchLedger
from coordinator_storage.directory import ledger
from coordinator_storage.directory.tables import CLAIMS, DELIVERIES, HOLDS, SUBSCRIPTIONS
from coordinator_storage.journal import Query
from coordinator_storage.submissions.ledger import SubmissionLedger

from .planting import caught

# Subagents


def test_a_notice_that_is_admitted_twice_is_caught(monkeypatch):
    notice_request, deliver = dispatching.notice_request, Subagents._deliver

    def keyless(*args, **options):
        request = notice_request(*args, **options)
        request.items = [type(item)(item.message) for item in request.items]
        return request

    async def deliver_notices_twice(subagents, command, body):
        for _ in range(2 if command == subagents._notify else 1):
            await deliver(subagents, command, body)

    monkeypatch.setattr(dispatching, "notice_request", keyless)
    monkeypatch.setattr(Subagents, "_deliver", deliver_notices_twice)
    caught(features=["Subagents"], first=4, within=40, checks={"a parent hears once"})


def test_a_parent_that_is_never_told_is_caught(monkeypatch):
    def tell_nobody(subagents, session, tx, dispatch_id):
        pass

    monkeypatch.setattr(Subagents, "_notify", tell_nobody)
    caught(features=["Subagents"], first=4, within=40, checks={"a parent hears once", "nothing owed"})


def test_a_failed_child_reported_as_completed_is_caught(monkeypatch):
    monkeypatch.setitem(dispatching.COMPLETION_OUTCOMES, "failed", "completed")
    caught(
        features=["Subagents"],
        first=5,
        within=80,
        checks={"a parent hears the truth", "dependencies come first"},
    )


def test_a_task_that_starts_twice_is_caught(monkeypatch):
    begin = Subagents.begin

    def begin_twice(subagents, tx, attempt, call, subtasks, reply_target, trace):
        if reply_target:
            again = replace(call, call_id=f"{call.call_id} again")
            begin(subagents, tx, attempt, again, subtasks, reply_target, trace)
        return begin(subagents, tx, attempt, call, subtasks, reply_target, trace)

    monkeypatch.setattr(Subagents, "begin", begin_twice)
    caught(features=["Subagents"], within=40, checks={"a task starts once"})


def test_a_task_that_waits_for_only_one_dependency_is_caught(monkeypatch):
    def start_at_once(subagents, tx, ledger, plan, task):
        subagents._add_item(tx, "start", task.session_key, ledger.row.dispatch_id, task.name)

    monkeypatch.setattr(Subagents, "_consider", start_at_once)
    caught(features=["Subagents"], first=5, within=60, checks={"dependencies come first"})


def test_a_dispatch_that_stays_owed_is_caught(monkeypatch):
    monkeypatch.setattr(DispatchLedger, "close", lambda *args: None)
    caught(features=["Subagents"], within=20, checks={"nothing owed"})


def test_an_abort_that_leaves_the_children_running_is_caught(monkeypatch):
    monkeypatch.setattr(Stopper, "on_abort", lambda *args: None)
    caught(features=["Subagents"], first=19, within=200, checks={"aborts reach down"})


def test_a_notice_for_a_deleted_parents_successor_is_caught(monkeypatch):
    monkeypatch.setattr(Stopper, "on_delete", lambda *args: None)
    monkeypatch.setattr(dispatching, "place_of", lambda row: row.id if row.parent_key else "place")
    caught(features=["Subagents"], within=200, checks={"a successor hears nothing"})


def test_a_salvage_that_does_not_wait_for_the_host_is_caught(monkeypatch):
    monkeypatch.setattr(providers, "GRACE_SECONDS", 0)
    caught(features=["Subagents"], first=4, within=200, checks={"a host has its say"})


def test_a_verdict_that_salvage_overrules_in_silence_is_caught(monkeypatch):
    monkeypatch.setattr(DispatchLedger, "_check_not_overruled", lambda *args: None)
    caught(features=["Subagents"], first=6, within=200, checks={"a host has its say"})


# Replies


def test_an_item_that_is_dropped_when_its_sink_fails_is_caught(monkeypatch):
    monkeypatch.setattr(RelayRun, "_put_off", lambda relay, item, seconds, cause: relay._mark_done(item))
    caught(features=["Replies"], within=20, checks={"delivered or dead"})


def test_items_that_overtake_each_other_are_caught(monkeypatch):
    accept = RelayRun._accept
    monkeypatch.setattr(RelayRun, "_accept", lambda relay, it: accept(relay, replace(it, lane=it.item_id)))
    caught(features=["Replies"], within=20, checks={"replies in order"})


def test_a_claim_that_a_restart_forgets_is_caught(monkeypatch):
    accept = RelayRun._accept
    monkeypatch.setattr(RelayRun, "_accept", lambda relay, it: accept(relay, replace(it, claimed_at=None)))
    caught(features=["Replies"], within=60, checks={"at most once"})


def test_a_retry_after_that_is_ignored_is_caught(monkeypatch):
    put_off = RelayRun._put_off
    monkeypatch.setattr(RelayRun, "_put_off", lambda relay, item, seconds, why: put_off(relay, item, 0, why))
    caught(features=["Replies"], within=30, checks={"retry after"})


def test_a_reply_that_leaves_before_its_commit_is_caught(monkeypatch):
    enqueue = Outbox.enqueue

    def enqueue_hastily(outbox, tx, item):
        with monkeypatch.context() as patch:
            patch.setattr(type(tx), "after", lambda tx, callback: callback())
            enqueue(outbox, tx, item)

    monkeypatch.setattr(Outbox, "enqueue", enqueue_hastily)
    caught(features=["Replies"], first=32, within=300, checks={"no reply taken back"})


# Waits


def test_a_late_answer_that_is_said_to_win_is_caught(monkeypatch):
    answer = Coordinator.answer

    async def always_win(hub, question_id, value):
        await answer(hub, question_id, value)
        return True

    monkeypatch.setattr(Coordinator, "answer", always_win)
    caught(features=["Waits"], within=20, checks={"the first answer wins"})


def test_a_crash_that_costs_a_parked_turn_an_attempt_is_caught(monkeypatch):
    replace_attempt = SubmissionLedger.replace_attempt

    def count_every_attempt(ledger, tx, row, *args):
        replace_attempt(ledger, tx, row, *args)
        row.excused_attempts = 0

    monkeypatch.setattr(SubmissionLedger, "replace_attempt", count_every_attempt)
    caught(features=["Waits"], within=80, checks={"parking is free"})


def test_a_parked_turn_that_is_replayed_at_every_open_is_caught(monkeypatch):
    monkeypatch.setattr(Attempt, "pause_reason", "woken")
    caught(features=["Waits"], within=150, checks={"parking is free"})


def test_timers_that_all_fire_at_a_restart_are_caught(monkeypatch):
    schedule = reconciler.schedule_expiry
    monkeypatch.setattr(reconciler, "schedule_expiry", lambda engine, wait, _: schedule(engine, wait, 0))
    caught(features=["Waits"], within=40, checks={"timers are never early"})


def test_a_wait_that_a_replay_cannot_recognize_is_caught(monkeypatch):
    serial = itertools.count()
    monkeypatch.setattr(recorder, "digest", lambda arguments: str(next(serial)))
    caught(features=["Waits"], within=20, checks={"waits end", "replay mismatch"})


# The directory


def test_a_repeat_that_ignores_its_receipt_is_caught(monkeypatch):
    send = router.Router._send

    async def forget_then_send(self, envelope, *rest):
        tx = self._journal.begin()
        tx.delete(DELIVERIES, envelope.message_id)
        self._journal.submit(tx)
        return await send(self, envelope, *rest)

    monkeypatch.setattr(router.Router, "_send", forget_then_send)
    checks = {"one receipt for a message", "mail is admitted once", "handed over once"}
    caught(features=["Directory"], within=30, checks=checks)


def test_a_refusal_of_mail_that_was_admitted_is_caught(monkeypatch):
    take = LocalReceiver.take

    def take_and_deny(receiver, tx, envelope, trace):
        outcome = take(receiver, tx, envelope, trace)
        if outcome.status == "queued":
            return router.write_receipt(tx, envelope, envelopes.refused("it is busy"))
        return outcome

    monkeypatch.setattr(LocalReceiver, "take", take_and_deny)
    caught(features=["Directory"], within=60, checks={"mail is admitted once"})


def test_a_receipt_that_is_not_the_adapters_answer_is_caught(monkeypatch):
    hand_over = router.hand_over

    async def always_delivered(*args):
        return attrs.evolve(await hand_over(*args), status="delivered")

    monkeypatch.setattr(router, "hand_over", always_delivered)
    caught(features=["Directory"], within=100, checks={"receipts have causes"})


def test_an_uncertain_message_that_is_sent_again_is_caught(monkeypatch):
    async def drop_claims(router):
        journal = router.engine.journal
        tx = journal.begin()
        for claim in await journal.select_all(Query(CLAIMS, order=CLAIMS.key)):
            tx.delete(CLAIMS, claim.message_id)
            tx.delete(DELIVERIES, claim.message_id)
        await journal.commit(tx)
        return ()

    monkeypatch.setattr(recovery, "_finish_deliveries", drop_claims)
    caught(features=["Directory"], first=5, within=100, checks={"handed over once", "receipts have causes"})


def test_held_mail_that_a_restart_loses_is_caught(monkeypatch):
    async def drop_holds(holds):
        journal = holds._engine.journal
        rows = await journal.select_all(Query(HOLDS, order=HOLDS.key))
        for row in rows:
            await holds.refuse(row.receiver, row.message_id, "it was held in memory")

    monkeypatch.setattr(Holds, "load", drop_holds)
    caught(
        features=["Directory"], first=19, within=200, checks={"held mail survives", "receipts have causes"}
    )


def test_a_subscription_that_a_restart_loses_is_caught(monkeypatch):
    async def drop_subscriptions(router):
        journal = router.engine.journal
        tx = journal.begin()
        router.notices.drop(tx, await journal.select_all(Query(SUBSCRIPTIONS, order=SUBSCRIPTIONS.key)))
        await journal.commit(tx)
        return ()

    monkeypatch.setattr(recovery, "_sweep_subscriptions", drop_subscriptions)
    caught(features=["Directory"], first=44, within=200, checks={"one idle notice"})


def test_mail_for_a_later_generation_is_caught(monkeypatch):
    for module in (envelopes, notices):
        monkeypatch.setattr(module, "is_for", lambda generation, entry: entry is not None)
    caught(features=["Directory"], first=15, within=200, checks={"generations are apart"})


def test_mail_for_another_tenant_is_caught(monkeypatch):
    monkeypatch.setattr(Viewpoint, "sees", lambda viewpoint, entry: True)
    caught(features=["Directory"], first=9, within=50, checks={"tenants are apart"})


def test_a_name_with_two_holders_is_caught(monkeypatch):
    monkeypatch.setattr(ledger, "check_name_is_free", lambda holders, address: None)
    caught(features=["Directory"], within=50, checks={"a name has one holder"})


def test_a_ring_without_a_hop_budget_is_caught(monkeypatch):
    monkeypatch.setattr(router, "HOP_BUDGET", 1000)
    caught(features=["Directory"], within=100, checks={"a ring stops"})


# Between the bare store and a coordinator


async def do_nothing(*args):
    return 0


def test_a_delayed_message_that_outlives_the_stores_deletion_is_caught(monkeypatch):
    monkeypatch.setattr(submission_store, "drop_delayed", do_nothing)
    caught(features=["BareStore"], first=13, within=150, checks={"deletion"})


def test_an_envelope_with_no_claim_that_is_never_sent_is_caught(monkeypatch):
    monkeypatch.setattr(router.Router, "resume", do_nothing)
    caught(features=["BareStore"], first=5, within=150, checks={"mail is admitted once"})


def test_a_parent_that_never_hears_of_a_subtask_that_the_store_settled_is_caught(monkeypatch):
    monkeypatch.setattr(submission_store, "hand_over", do_nothing)
    caught(features=["BareStore"], first=15, within=150, checks={"liveness"})
