"""Aborting one submission, with all that has joined it.

An abort settles nothing itself. It stamps rows, which `advance` then settles in their order, and it
cancels the attempt once that stamp is durable.
"""

from functools import partial

from coordinator_storage.journal import Transaction
from coordinator_storage.submissions.tables import SubmissionRow

from .commands import Reading, prepare
from .session import SessionState


def stamp(session: SessionState, tx: Transaction, rows: list[SubmissionRow]) -> list[str]:
    ids = session.submissions.request_abort(tx, rows)
    if session.attempt is not None and session.attempt.row.submission_id in ids:
        tx.after(partial(session.attempt.cancel, "aborted"))
    return ids


def abort_row(session: SessionState, tx: Transaction, row: SubmissionRow) -> Reading[bool]:
    if row.status not in ("queued", "running"):
        return False
    submissions, hooks = session.submissions, session.shared.hooks
    add_rows = yield from prepare(it.on_abort(session, row.submission_id, True) for it in hooks)
    stamp(session, tx, [row, *submissions.list_attached()] if row is submissions.running else [row])
    add_rows(tx)
    return True
