"""Removing settled and delayed submissions, with all that is stored under their ids."""

from collections.abc import Sequence
from typing import Any

from ..journal import Condition, Journal, Query, Table, Transaction
from ..submissions.tables import MARKERS, PAYLOADS, RECEIPTS, SUBMISSIONS, ReceiptRow
from ..turns.calls import CALLS
from .tables import DELAYED, SESSIONS, SessionRow

_IDS_IN_ONE_DELETE = 500


async def list_for_deletion(journal: Journal, session_key: str) -> list[Any]:
    """The id, kind, admission time and sequence of each submission of the session."""
    await journal.flush()
    return await journal.select_all(
        Query(
            SUBMISSIONS,
            [("session_key", "=", session_key)],
            ("sequence",),
            index="submissions_by_session",
            columns=("submission_id", "kind", "accepted_at", "sequence"),
        )
    )


def drop_submissions(tx: Transaction, submission_ids: Sequence[str]) -> None:
    for submission_id in submission_ids:
        tx.delete(SUBMISSIONS, submission_id)
        tx.delete(PAYLOADS, submission_id)
    _drop_rows_under(tx, CALLS, submission_ids)


def _drop_rows_under(tx: Transaction, table: Table[Any], submission_ids: Sequence[str]) -> None:
    for start in range(0, len(submission_ids), _IDS_IN_ONE_DELETE):
        tx.delete_where(table, ("submission_id", "in", submission_ids[start : start + _IDS_IN_ONE_DELETE]))


def drop_leaving_receipts(tx: Transaction, rows: list[Any]) -> None:
    """Drop what `list_for_deletion` found."""
    submission_ids = [submission_id for submission_id, *_ in rows]
    drop_submissions(tx, submission_ids)
    _drop_rows_under(tx, MARKERS, submission_ids)  # A program that drives the store may have left some.
    for submission_id, kind, accepted_at, _ in rows:
        if kind == "dispatch":
            tx.put(RECEIPTS, ReceiptRow(submission_id, accepted_at))


async def drop_delayed(journal: Journal, tx: Transaction, session: SessionRow) -> int:
    """For a session with no actor: drop its delayed messages as if they had settled, and return how many."""
    where: list[Condition] = [("session_key", "=", session.session_key)]
    rows = await journal.select_all(Query(DELAYED, where, ("position",), index="delayed_by_session"))
    if rows:
        drop_leaving_receipts(tx, [(row.submission_id, row.kind, row.accepted_at, 0) for row in rows])
        for row in rows:
            tx.delete(DELAYED, row.submission_id)
        session.delayed_count = 0
        tx.put(SESSIONS, session)
    return len(rows)
