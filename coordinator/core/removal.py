"""Taking work or data out of a session: aborting it, and deleting it."""

from functools import partial

from coordinator_storage.errors import Busy
from coordinator_storage.journal import Lookup, Query, Transaction
from coordinator_storage.sessions.deletion import drop_leaving_receipts, list_for_deletion
from coordinator_storage.sessions.tables import (
    ABORT_KEYS,
    DELAYED,
    INSTANCES,
    AbortKeyRow,
    DelayedRow,
    InstanceRow,
)
from coordinator_storage.submissions.tables import PAYLOADS, SubmissionRow
from coordinator_storage.values import dumps, loads

from .aborting import abort_row, stamp
from .admission import release
from .commands import Addition, Reading, get, look, prepare, query
from .session import SessionState


def _delayed_in(session: SessionState) -> Query[DelayedRow]:
    return Query(DELAYED, [("session_key", "=", session.key)], ("position",), index="delayed_by_session")


def _is_unheard_completion(row: SubmissionRow) -> bool:
    return row.status == "queued" and "completion" in loads(row.origin or "{}")


def abort_session(
    session: SessionState,
    tx: Transaction,
    key: str | None = None,
    subagents: bool = True,
    delayed: bool = False,
) -> Reading[list[str]]:
    if key is not None and (earlier := (yield from get(ABORT_KEYS, session.key, key))):
        return list(loads(earlier.submission_ids))
    not_due = (yield from look(_delayed_in(session)))[0] if delayed else []
    add_rows = yield from prepare(hooks.on_abort(session, None, subagents) for hooks in session.shared.hooks)
    for row in not_due:
        release(session, tx, row)
    rows = [row for row in session.submissions.rows() if subagents or not _is_unheard_completion(row)]
    ids = stamp(session, tx, rows)
    if key is not None:
        tx.put(ABORT_KEYS, AbortKeyRow(session.key, key, tx.now, dumps(ids)))
    add_rows(tx)
    return ids


def abort_submission(session: SessionState, tx: Transaction, submission_id: str) -> Reading[bool]:
    row = session.submissions.find(submission_id)
    if row is None and (delayed := (yield from get(DELAYED, submission_id))):
        stamp(session, tx, [release(session, tx, delayed)])
        return True
    return row is not None and (yield from abort_row(session, tx, row))


def delete_session(session: SessionState, tx: Transaction, by_retention: bool = False) -> Reading[None]:
    shared, ledger = session.shared, session.ledger
    if session.submissions.head is not None:
        raise Busy(f"session {session.key!r} has unsettled work; wait for it, or abort it, and then delete")
    submissions = yield from query(list_for_deletion, session.key)

    def drop(tx: Transaction, instances: list[InstanceRow], delayed: list[DelayedRow]) -> None:
        drop_leaving_receipts(tx, submissions)
        for row in delayed:
            tx.delete(DELAYED, row.submission_id)
            tx.delete(PAYLOADS, row.submission_id)
            tx.after(partial(shared.timers.cancel, ("delayed", row.submission_id)))
            tx.after(partial(shared.subscribers.publish_settled, row.submission_id, None))
        if ledger.exists:
            ledger.delete(tx, instances[0])

    reads = (
        Lookup(INSTANCES, (ledger.row.agent, ledger.row.id)),
        _delayed_in(session),
    )
    # The features go first, while the session is still as they knew it.
    additions = [*(hooks.on_delete(session, by_retention) for hooks in shared.hooks), Addition(drop, reads)]
    (yield from prepare(additions))(tx)
