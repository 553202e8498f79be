"""Asking work to stop. An abort settles nothing itself: it stamps rows, and cancels the live attempt."""

from functools import partial

from coordinator_storage.journal import Transaction
from coordinator_storage.sessions.tables import ABORT_KEYS, DELAYED, AbortKeyRow
from coordinator_storage.submissions.tables import SubmissionRow
from coordinator_storage.values import dumps, loads

from .actor import SessionActor
from .additions import prepare_additions
from .admission import release


def _stamp(actor: SessionActor, tx: Transaction, rows: list[SubmissionRow]) -> list[str]:
    ids = actor.ledger.request_abort(tx, rows)
    if actor.attempt is not None and actor.attempt.row.submission_id in ids:
        tx.after(partial(actor.attempt.cancel, "aborted"))
    return ids


async def abort_session(actor: SessionActor, key: str | None = None) -> list[str]:
    if key is not None and (earlier := await actor.journal.get(ABORT_KEYS, actor.key, key)):
        return list(loads(earlier.submission_ids))
    add_rows = await prepare_additions(actor.journal, [hook(actor, None) for hook in actor.runtime.on_abort])
    tx = actor.begin()
    ids = _stamp(actor, tx, list(actor.ledger.rows()))
    if key is not None:
        tx.put(ABORT_KEYS, AbortKeyRow(actor.key, key, tx.now, dumps(ids)))
    add_rows(tx)
    actor.submit(tx)
    return ids


async def abort_submission(actor: SessionActor, submission_id: str) -> bool:
    row = actor.ledger.find(submission_id)
    if row is None and (delayed := await actor.journal.get(DELAYED, submission_id)):
        tx = actor.begin()
        _stamp(actor, tx, [release(actor, tx, delayed)])
        actor.submit(tx)
        return True
    if row is None or row.status not in ("queued", "running"):
        return False
    hooks = actor.runtime.on_abort
    add_rows = await prepare_additions(actor.journal, [hook(actor, submission_id) for hook in hooks])
    tx = actor.begin()
    _stamp(actor, tx, [row, *actor.ledger.list_attached()] if row is actor.ledger.host else [row])
    add_rows(tx)
    actor.submit(tx)
    return True
