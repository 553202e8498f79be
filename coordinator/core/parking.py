"""Keeping a session's phase, slot, lease and stored row in step with what its handler is doing.

A turn that only waits gives up its slot. If its waits are all durable, it is *parked*: its clock stands
still, it has no lease, and an interruption costs it nothing. After a restart it is not even replayed
until one of its waits ends. So two orders matter. The row says "parked" only while nothing but the end
of a wait can give the handler work. And a parked handler gets no work until the row that says otherwise
is durable, or a crash in that work would leave it asleep.

A turn that waits only for follow-ups, where none can join it, would hold up its session for good. It is
not parked: its waits expire. That is recorded like the end of any wait, so a replay need not judge it again.
But only calls are seen, so a branch that is between two of them looks like one that has ended. Hence the
turn must be found so several times in a row, and a loop that stalls uses up only one of those. A handler
that goes on asking is answered ever more slowly: it may be paying for a step each time.
"""

import logging

from coordinator_storage.journal import Transaction
from coordinator_storage.turns.calls import CALLS

from .attempt import Attempt
from .session import SessionState

logger = logging.getLogger("coordinator")

# When one branch of a handler ends a call while another waits, the first may be about to make its
# next call. Were the turn parked in that gap and the process killed, nothing would resume it.
# One that waits for a rate is resumed at open in any case, and so need not be quiet first.
_QUIET_SECONDS = 0.25

_LOOKS_IN_VAIN = 5
_PROMPT_EMPTY_TAKES = 10
_MOST_DOUBLINGS = 8

_CLOCK_DRIFT_MS = 1000


def follow(session: SessionState, tx: Transaction, attempt: Attempt) -> None:
    if attempt.ending is not None:
        if session.phase != "cancelling":
            session.move("cancel")
        store_interruption(session, tx, attempt)
        attempt.resume(tx)
    elif attempt.only_waits:
        _pause(session, tx, attempt)
    elif session.phase == "running" or _wake(session, tx, attempt):
        attempt.resume(tx)


def store_interruption(session: SessionState, tx: Transaction, attempt: Attempt) -> None:
    stopped, mark = attempt.take_stop(), attempt.take_mark()
    if (row := session.submissions.owned(attempt.row.submission_id, attempt.id)) is None:
        return
    if stopped == "at work" or (stopped and row.pause_reason is None):
        session.submissions.pause(tx, row, "woken" if row.pause_reason else "stopped", attempt.ms_left)
    elif mark is not None:  # If the process dies in the handler's cleanup, its replay is cancelled here too.
        attempt.note_write(tx)
        mark.created_at = tx.now
        tx.put(CALLS, mark)
        if attempt.cancel_reason == "timed_out":
            session.submissions.pause(tx, row, row.pause_reason, 0)
        tx.defer()


def _pause(session: SessionState, tx: Transaction, attempt: Attempt) -> None:
    if session.phase not in ("blocked", "parked"):
        attempt.pause()
        session.shared.scheduler.release(session.key)
        session.move("block")
    if attempt.is_blocked:
        if session.phase == "parked":
            _restart_clock(session, tx, attempt)
            session.move("unpark")
    elif _waits_in_vain(session, attempt):
        if session.shared.timers.callback_of(("in vain", attempt.id)) is None:
            _look_again(session, attempt, _LOOKS_IN_VAIN)
    elif attempt.waits_for or not (attempt.replay.has_overlapped or attempt.replay.root.is_concurrent):
        _park(session, tx, attempt.id)
    elif attempt.row.pause_reason != attempt.pause_reason:
        _park_when_quiet(session, attempt)
    session.submissions.note_wait(tx, attempt.row, attempt.waits_for)


def _paused(session: SessionState, attempt_id: str) -> Attempt | None:
    """For a timer: that attempt, if it still has nothing but durable waits."""
    attempt = session.attempt
    if attempt is None or attempt.id != attempt_id or session.phase not in ("blocked", "parked"):
        return None
    return attempt if attempt.only_waits and not attempt.is_blocked else None


def _park_when_quiet(session: SessionState, attempt: Attempt) -> None:
    shared, timer = session.shared, ("quiet", session.key)
    if shared.timers.callback_of(timer) is None:
        shared.effects.remind(timer, _QUIET_SECONDS, session.key, _park, attempt.id)


def _park(session: SessionState, tx: Transaction, attempt_id: str) -> None:
    attempt = _paused(session, attempt_id)
    if attempt and attempt.row.pause_reason != attempt.pause_reason and not _waits_in_vain(session, attempt):
        session.shared.environment.reached("turn.parked")
        session.submissions.pause(tx, attempt.row, attempt.pause_reason, attempt.stop_clock())
        if attempt.tracing is not None:
            attempt.tracing.park()
        if session.phase == "blocked":
            session.move("park")


def _waits_in_vain(session: SessionState, attempt: Attempt) -> bool:
    """For a turn whose waits are all durable. Only its own takes could move what is in their way."""
    return attempt.awaited == session.waits.keys() and all(
        wait.kind == "follow_up" and (not attempt.input.join_while_busy or session.is_in_the_way_of(wait))
        for wait in session.waits.values()
    )


def _look_again(session: SessionState, attempt: Attempt, looks: int) -> None:
    doublings = min(max(attempt.empty_takes + 1 - _PROMPT_EMPTY_TAKES, 0), _MOST_DOUBLINGS)
    seconds = _QUIET_SECONDS * 2**doublings / _LOOKS_IN_VAIN
    session.shared.effects.remind(
        ("in vain", attempt.id), seconds, session.key, _expire_if_in_vain, attempt.id, looks - 1
    )


def _expire_if_in_vain(session: SessionState, tx: Transaction, attempt_id: str, looks_left: int) -> None:
    if (attempt := _paused(session, attempt_id)) is None or not _waits_in_vain(session, attempt):
        return
    if looks_left:
        _look_again(session, attempt, looks_left)
        return
    session.shared.environment.reached("follow_up.in_vain")
    for wait in list(session.waits.values()):
        session.end_wait(tx, wait, "expired")
    attempt.note_empty_take()
    if attempt.empty_takes == _PROMPT_EMPTY_TAKES:
        logger.warning(
            "the handler of submission %r keeps calling turn.take(wait=True), though no message can join, "
            "and holds up session %r; end the turn when that returns []",
            attempt.row.submission_id,
            session.key,
        )


def _wake(session: SessionState, tx: Transaction, attempt: Attempt) -> bool:
    """Say whether it has got a slot."""
    if session.phase in ("blocked", "parked"):
        session.shared.timers.cancel(("quiet", session.key))
        session.shared.timers.cancel(("in vain", attempt.id))
        session.move("queue")
    session.mark_woken(tx)
    if not session.request_slot(tx, attempt.row):
        return False
    if session.phase == "woken":
        _restart_clock(session, tx, attempt)
    session.submissions.note_wait(tx, attempt.row, None)
    session.move("run")
    attempt.permit(tx)
    return True


def _restart_clock(session: SessionState, tx: Transaction, attempt: Attempt) -> None:
    session.submissions.unpause(tx, attempt.row, tx.now + session.shared.settings.lease_ms)
    attempt.start_clock(tx.now)
    if attempt.tracing is not None:
        attempt.tracing.wake()


def renew_lease(session: SessionState, tx: Transaction) -> None:
    """Show other owners and observers that the attempt is alive."""
    attempt = session.attempt
    if attempt is None or attempt.is_fenced or attempt.row.pause_reason is not None:
        return
    if attempt.ending is None and attempt.input.durability is None:
        # If the wall clock has been set, the stored deadline moves with it, for recovery to count from.
        deadline = tx.now + attempt.ms_left
        if abs(deadline - attempt.row.timeout_at) > _CLOCK_DRIFT_MS:
            attempt.row.timeout_at = deadline
    session.submissions.renew_lease(tx, attempt.row, tx.now + session.shared.settings.lease_ms)
