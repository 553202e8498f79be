"""How a session moves on: it starts its head, follows its attempt, settles, or recovers.

`advance` is a command that the actor runs after every other, and whenever the session is woken, until
it returns `False`. It acts on how things stand, and never on what has just happened. So a wake too many
does no harm, and the same code serves a new message, a freed slot and the first look after a crash.

Each call makes one transaction at most, and so does all its reading first. While it reads, nothing else
changes the session, but the coordinator may begin to stop. That is why it asks again after a read.
"""

import logging
from functools import partial
from typing import Literal, TypeAlias

from coordinator_storage.journal import Transaction
from coordinator_storage.sessions.instances import is_meant_for, new_instance, uid_for
from coordinator_storage.sessions.tables import INSTANCES
from coordinator_storage.submissions import recovery
from coordinator_storage.submissions.ledger import UNREADABLE, Verdict
from coordinator_storage.submissions.records import DURABILITY_DEFAULT_TIMEOUT_MS, Failure, SubmissionInput
from coordinator_storage.submissions.recovery import Recovery
from coordinator_storage.submissions.tables import MARKERS, MarkerRow, SubmissionRow, retried_by
from coordinator_storage.submissions.transitions import BrokenInvariant
from coordinator_storage.turns.calls import CallRow, read_outline
from coordinator_storage.values import to_ms

from ..settings import AgentOptions
from .attempt import Attempt
from .commands import Reading, get, query
from .parking import follow
from .session import Hold, SessionState
from .settling import ABORTED, MISADDRESSED, TIMED_OUT, finish, is_misaddressed, settle

logger = logging.getLogger("coordinator")

_Ending: TypeAlias = Literal["aborted", "timed_out"]
_ENDINGS: dict[Recovery, _Ending] = {Recovery.ABORT: "aborted", Recovery.TIMED_OUT: "timed_out"}
_IN_WORDS = {
    Recovery.FINALIZE: "ends with the outcome that it had stored",
    Recovery.ABORT: "is aborted",
    Recovery.EXHAUSTED: "has used up its attempts",
    Recovery.TIMED_OUT: "has timed out",
    Recovery.RESUME: "resumes",
    Recovery.REQUEUE: "is queued again",
}


def advance(session: SessionState, tx: Transaction) -> bool | Reading[bool]:
    """Take the session's next step, and say whether there may be another."""
    if (attempt := session.attempt) is not None:
        if attempt.has_ended:
            return finish(session, tx, attempt)
        follow(session, tx, attempt)
        return False
    if session.phase != "ready":
        session.move("look")
    head = session.submissions.head
    if head is None or session.is_asleep:
        session.shared.scheduler.release(session.key)
        session.move("rest" if head is None else "sleep")
        return False
    if not session.shared.scheduler.is_open:
        session.hold("stopping")
        return False
    return _begin(session, tx, head) if head.status == "queued" else _recover(session, tx, head)


def _create_session(session: SessionState, tx: Transaction, head: SubmissionRow) -> Reading[bool]:
    """A program that drove the store admitted the head, and made no session for it. Say if there is one."""
    row = session.ledger.row
    input = yield from session.payloads.get(session.submissions, head)
    instance = yield from get(INSTANCES, row.agent, row.id)
    if input is not None and is_meant_for(input, instance):
        instance = instance or new_instance(row, uid_for(input), input.tenant_id, input.initial_data)
        session.ledger.create(tx, instance)
    return session.ledger.exists


def _is_early(session: SessionState, what: str, until_ms: int, longest_ms: int) -> bool:
    """Say whether that time is yet to come. The session comes back then, whatever the wall clock does."""
    shared, timer = session.shared, ("head", session.key, what)
    if session.has_waited_out(what) or until_ms <= shared.environment.now_ms():
        shared.timers.cancel(timer)
        return False
    if shared.timers.callback_of(timer) is None:
        seconds = shared.timers.seconds_until(until_ms, until_ms - longest_ms)
        shared.effects.remind(timer, seconds, session.key, SessionState.note_waited_out, what)
        if what.startswith("unregistered"):
            logger.warning(
                "session %r waits for agent %r, which is not registered", session.key, session.agent
            )
    return True


def _must_wait(session: SessionState, reason: Hold, whose: str, until_ms: int, longest_ms: int) -> bool:
    if is_early := _is_early(session, f"{reason} {whose}", until_ms, longest_ms):
        session.hold(reason)
    return is_early


def _waits_for_quiet(session: SessionState, head: SubmissionRow, agent: AgentOptions) -> Reading[bool]:
    """Both terms count from times that the rows have, so a restart neither ends one nor starts it again."""
    input = yield from session.payloads.get(session.submissions, head)
    newest = next(reversed(session.submissions.queue.values()))
    quiet_ms = to_ms(agent.debounce)
    most_ms = 10 * quiet_ms if agent.max_debounce is None else to_ms(agent.max_debounce)
    return (
        session.shared.scheduler.slot_of(session.key) == "none"  # Once in line, it keeps its place.
        and input is not None
        and input.join_while_busy
        and session.may_gather(head)
        and _is_early(session, f"oldest {head.sequence}", (head.canonical_ready_at or 0) + most_ms, most_ms)
        and _must_wait(
            session, "debounce", str(newest.sequence), (newest.canonical_ready_at or 0) + quiet_ms, quiet_ms
        )
    )


def _begin(session: SessionState, tx: Transaction, head: SubmissionRow) -> Reading[bool]:
    """Start or settle a queued head."""
    shared, submissions = session.shared, session.submissions
    if not session.ledger.exists and (yield from _create_session(session, tx, head)):
        return True
    agent, verdict = shared.settings.agents.get(session.agent), None
    if head.abort_requested_at is not None:
        shared.environment.reached("head.aborted")
        verdict = ABORTED
    elif agent is None:
        longest_ms = DURABILITY_DEFAULT_TIMEOUT_MS
        if _must_wait(session, "unregistered", head.submission_id, head.accepted_at + longest_ms, longest_ms):
            return False
        message = f"no agent named {session.agent!r} was registered in time"
        verdict = Verdict("failed", None, Failure("unknown_agent", "", message))
    elif agent.debounce and (yield from _waits_for_quiet(session, head, agent)):
        submissions.note_wait(tx, head, "debounce")
        session.payloads.trim()
        return False
    elif not session.request_slot(tx, head):
        session.payloads.trim()
        return False
    input = yield from session.payloads.get(submissions, head)
    if verdict or agent is None or input is None or is_misaddressed(session, head, input):
        yield from settle(session, tx, head, input, verdict or (MISADDRESSED if input else UNREADABLE))
        return True
    inherited = None
    if head.origin and retried_by(head.origin):
        inherited = yield from query(read_outline, head.submission_id)
    if not shared.scheduler.is_open:
        return True
    attempt_id, lease_ends_at = shared.new_attempt_id(), tx.now + shared.settings.lease_ms
    if not submissions.claim(tx, head.submission_id, attempt_id, shared.owner_id, lease_ends_at):
        raise BrokenInvariant(f"the head of session {session.key!r} cannot be claimed")
    if (budget := input.durability) is not None:
        submissions.apply_input(tx, head, budget.max_retry, budget.timeout_at)
    else:
        first_claimed_at = head.timeout_at - DURABILITY_DEFAULT_TIMEOUT_MS
        submissions.apply_input(tx, head, agent.max_attempts, first_claimed_at + to_ms(agent.timeout))
    _start_attempt(session, tx, head, input, inherited or None)
    return False


def _start_attempt(
    session: SessionState,
    tx: Transaction,
    row: SubmissionRow,
    input: SubmissionInput,
    records: list[CallRow] | None,
) -> Attempt:
    """The claim, the marker and the input go in one commit, and the handler starts after it."""
    shared, ledger = session.shared, session.ledger
    attempt = Attempt(row, input, ledger, records, shared.settings, shared.timers, shared.effects)
    ledger.enter_turn(tx, row)
    for joined in session.submissions.list_attached():
        ledger.enter_input(tx, joined)
    tx.put(MARKERS, MarkerRow(row.submission_id, attempt.id, tx.now))
    session.payloads.drop(row)
    session.attach(attempt)
    attempt.note_write(tx)
    attempt.start_clock(tx.now)
    session.publish_entries(tx)  # Watchers hear of the input before any delta.
    tx.after(partial(shared.effects.launch, attempt))
    return attempt


# Recovery


def _waits_for_lease(session: SessionState, row: SubmissionRow) -> Reading[bool]:
    """Honour the lease and the marker of an owner that may still be alive."""
    shared, lease_ms = session.shared, session.shared.settings.lease_ms
    marker = yield from get(MARKERS, row.submission_id, row.attempt_id)
    presumed_dead_at = recovery.presumed_dead_at(row, marker.created_at if marker else None, lease_ms)
    # Another owner's lease may be of any length.
    longest_ms = lease_ms + 1 if row.owner_id == shared.owner_id else presumed_dead_at
    if _must_wait(session, "lease", row.attempt_id or "", presumed_dead_at, longest_ms):
        return True
    if presumed_dead_at:
        shared.environment.reached("recovery.lease_lapsed")
    return False


def _stop_clock(session: SessionState, tx: Transaction, row: SubmissionRow) -> bool:
    """Time in which nobody runs the turn does not count. Say whether the row had to be told so."""
    shared = session.shared
    if (
        row.pause_reason is None
        and (left := shared.interruptions.ms_left_if_blameless(row.attempt_id)) is not None
    ):
        shared.environment.reached("recovery.free_restart")
        session.submissions.pause(tx, row, "stopped", left)
    elif row.time_left_ms is None and row.input_applied_at is not None and row.status == "running":
        left = recovery.time_left_when_last_seen(row, shared.settings.lease_ms, tx.now)
        session.submissions.pause(tx, row, None, left)
        tx.defer()
    return bool(tx.changes)


def _recover(session: SessionState, tx: Transaction, row: SubmissionRow) -> Reading[bool]:
    """Deal with a running row that has no attempt here."""
    shared = session.shared
    if not session.is_known_interrupted(row) and (yield from _waits_for_lease(session, row)):
        return False
    if _stop_clock(session, tx, row) or (
        not session.ledger.exists and (yield from _create_session(session, tx, row))
    ):
        return True
    input = yield from session.payloads.get(session.submissions, row)
    durability = input.durability if input else None
    decision = recovery.decide(row, durability, tx.now)
    is_registered = session.agent in shared.settings.agents
    is_owed_cleanup = input and is_registered and recovery.is_owed_cleanup(row, durability)
    ending = _ENDINGS.get(decision) if is_owed_cleanup else None
    if ending or (decision is Recovery.RESUME and input is not None):
        if _must_wait_to_resume(session, tx, row, input, needs_slot=not ending):
            session.payloads.trim()
            return False
        if not is_registered:
            decision = Recovery.TIMED_OUT
    shared.environment.reached(f"recovery.{decision.value}")
    if not ending and (verdict := _verdict(session, decision, row, input)):
        yield from settle(session, tx, row, input, verdict)
    elif decision is Recovery.REQUEUE:
        tx.delete(MARKERS, row.submission_id, row.attempt_id)
        session.submissions.revert(tx, session.submissions.list_attached())
        session.submissions.requeue(tx, row)
    elif input is not None:
        records = yield from query(read_outline, row.submission_id)
        if not shared.scheduler.is_open:
            return True
        _resume(session, tx, row, input, records, ending)
    logger.info(
        "submission %r in session %r was interrupted, and %s",
        row.submission_id,
        session.key,
        _IN_WORDS[decision],
    )
    shared.counts["recoveries"] += 1
    return True


def _must_wait_to_resume(
    session: SessionState,
    tx: Transaction,
    row: SubmissionRow,
    input: SubmissionInput | None,
    *,
    needs_slot: bool,
) -> bool:
    shared = session.shared
    if session.agent not in shared.settings.agents:
        until_ms = recovery.deadline(row, input.durability if input else None, shared.environment.now_ms())
        longest_ms = until_ms - (row.started_at or 0)
        return _must_wait(session, "unregistered", row.attempt_id or "", until_ms, longest_ms)
    if shared.interruptions.is_suspect(row.attempt_id):
        session.hold("suspect")
        return True
    if needs_slot:
        return not session.request_slot(tx, row)
    shared.scheduler.release(session.key)  # Cleanup would need none in a handler that was still there.
    return False


def _verdict(
    session: SessionState, decision: Recovery, row: SubmissionRow, input: SubmissionInput | None
) -> Verdict | None:
    match decision:
        case Recovery.FINALIZE:
            return Verdict.reserved_by(row)
        case Recovery.ABORT:
            return ABORTED
        case Recovery.EXHAUSTED:
            message = f"interrupted {recovery.interruptions(row)} times, which uses up its attempts"
            return Verdict("failed", None, Failure("exhausted", "", message))
        case Recovery.TIMED_OUT:
            return TIMED_OUT
    if input is None:
        return UNREADABLE
    return MISADDRESSED if is_misaddressed(session, row, input) else None


def _resume(
    session: SessionState,
    tx: Transaction,
    row: SubmissionRow,
    input: SubmissionInput,
    records: list[CallRow],
    ending: _Ending | None,
) -> None:
    """Give the row a new attempt. With an `ending`, that is for the handler's cleanup alone."""
    shared, submissions = session.shared, session.submissions
    if ending:
        shared.environment.reached("replay.cleanup")
        row.cleanup_at = tx.now
    tx.delete(MARKERS, row.submission_id, row.attempt_id)
    submissions.revert_unfinished_joins(tx)
    lease = (shared.owner_id, tx.now + shared.settings.lease_ms)
    submissions.replace_attempt(tx, row, shared.new_attempt_id(), lease)
    attempt = _start_attempt(session, tx, row, input, records)
    if ending:
        attempt.cancel(ending)
