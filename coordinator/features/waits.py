"""The two ways for a turn to wait without a slot.

A *durable wait* is a recorded call that stays open until something ends it: `ask`, `sleep`, `call`, or a
step between two tries. A *blocking wait* is for another submission, and is not stored.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from msgspec.structs import replace

from coordinator_storage.errors import Deadlock
from coordinator_storage.journal import Transaction
from coordinator_storage.loops import Future
from coordinator_storage.turns.calls import CALLS, CallRow, key_of
from coordinator_storage.values import to_ms

from ..actors.engine import Feature
from ..core.attempt import Attempt
from ..core.commands import Addition, AtOnce, Ending, Reading, get, prepare
from ..core.frames import Call
from ..core.session import Effects, SessionState
from .subagents.dispatching import callers_of, dispatch_id_of
from .subagents.stopping import Stopper

Opening: TypeAlias = Callable[[Transaction, CallRow], object]
"""Adds the rows that go with a wait's first commit."""


class Waits(Feature):
    def __init__(self, stopper: Stopper) -> None:
        self._stopper = stopper
        self._blocked_on: dict[str, list[Attempt]] = {}
        """By session, the attempts that wait for one of its submissions."""

    # Durable waits

    def cancel(
        self, session: SessionState, tx: Transaction, attempt: Attempt, call: Call
    ) -> Reading[AtOnce[CallRow]]:
        """The handler has stopped waiting for this call. Returns its row."""
        wait, row = session.waits.get(call.row.call_id), call.row
        if wait is not None:
            withdraw = yield from prepare([self._withdrawing(session, [wait])])
            wait.state = row.state
            withdraw(tx)
            return AtOnce(wait)
        if call.kind != "step":  # It may have ended without the handler hearing of it.
            row = (yield from get(CALLS, *key_of(row.call_id))) or row
        row.status, row.waiting_since = "cancelled", None
        session.record(tx, attempt, row)
        session.mark_woken(tx)
        return AtOnce(row)

    def _withdrawing(self, session: SessionState, waits: list[CallRow]) -> Addition:
        """End these waits, and abandon the subagents that they were waiting for."""
        dispatch_ids = [dispatch_id_of(wait.call_id) for wait in waits if wait.kind == "call"]
        abandoning = self._stopper.abandoning(dispatch_ids, "its turn stopped waiting")

        def apply(tx: Transaction, *found: list[object]) -> None:
            for wait in waits:
                session.end_wait(tx, wait, "cancelled")
            abandoning.apply(tx, *found)

        return Addition(apply, abandoning.reads)

    def on_settle(self, session: SessionState, _: Ending) -> Addition | None:
        return self._withdrawing(session, list(session.waits.values())) if session.waits else None

    # Blocking waits

    def check_for_deadlock(self, attempt: Attempt, session_key: str) -> None:
        """Refuse to wait on a session whose running turn is this one, or is itself waiting for this one."""
        seen: set[str] = set()
        blocked = [attempt]
        while blocked:
            waiter = blocked.pop()
            keys = {waiter.row.session_key, *callers_of(waiter)} - seen
            if session_key in keys:
                raise Deadlock(
                    f"work in session {session_key!r} is queued behind a turn that waits for this one; "
                    "send it without waiting, or use turn.take()"
                )
            seen |= keys
            blocked += [other for key in keys for other in self._blocked_on.get(key, ())]

    @contextmanager
    def blocked(self, attempt: Attempt, session_key: str) -> Iterator[None]:
        self.check_for_deadlock(attempt, session_key)
        self._blocked_on.setdefault(session_key, []).append(attempt)
        attempt.count_blocking_waits(+1)
        attempt.notice_activity()
        try:
            yield
        finally:
            attempt.count_blocking_waits(-1)
            self._blocked_on[session_key].remove(attempt)
            if not self._blocked_on[session_key]:
                del self._blocked_on[session_key]


def open_wait(
    session: SessionState,
    tx: Transaction,
    attempt: Attempt,
    row: CallRow,
    seconds: float | None,
    opening: Opening | None,
    ended: Future[CallRow],
) -> Reading[None]:
    """Open the call's wait, unless an earlier attempt has. `ended` gets the row when the turn may go on."""
    if row.status != "waiting":
        wait = replace(row, status="waiting", waiting_since=tx.now, created_at=tx.now)
        if seconds is not None:
            wait.due_at = tx.now + to_ms(seconds)
        if opening is not None:
            opening(tx, wait)
        if seconds is not None:
            schedule_expiry(session.shared.effects, wait, seconds)
        session.open_wait(tx, attempt, wait)
    elif row.call_id not in session.waits:  # It has ended since the replay looked.
        ended.set((yield from get(CALLS, *key_of(row.call_id))))
        return
    attempt.add_wait(row.call_id, ended)
    if row.kind == "follow_up":
        session.offer_follow_up(tx)


def schedule_expiry(effects: Effects, wait: CallRow, seconds: float) -> None:
    id = wait.call_id
    effects.remind(id, seconds, wait.session_key, _expire, id, wait.due_at, due_at=wait.due_at)


def _expire(session: SessionState, tx: Transaction, call_id: str, due_at: int | None) -> None:
    """A step's backoffs share an id, so the timer of one says which it is for."""
    if (wait := session.waits.get(call_id)) and due_at == wait.due_at:
        session.end_wait(tx, wait, "expired")
