"""Waiting for a settlement, through reopenings of the journal."""

from coordinator_storage.errors import NotFound, Unavailable
from coordinator_storage.journal import Journal, Lookup
from coordinator_storage.loops import Future
from coordinator_storage.sessions.tables import DELAYED
from coordinator_storage.submissions.reading import read_settlement
from coordinator_storage.submissions.records import Settlement
from coordinator_storage.submissions.tables import SUBMISSIONS, SubmissionRow, settlement_of

from .actors.engine import Engine
from .actors.tasks import Caller
from .core.frames import Activity
from .core.subscribers import Settled
from .features.waits import Waits
from .supervisors.root import Root


async def find_submission(journal: Journal, submission_id: str) -> SubmissionRow | None:
    """The current row. A message that is still delayed has sequence 0."""
    rows, delayed = await journal.look(
        Lookup(SUBMISSIONS, (submission_id,)), Lookup(DELAYED, (submission_id,))
    )
    return rows[0] if rows else delayed[0].as_submission() if delayed else None


def unknown_submission(submission_id: str) -> NotFound:
    return NotFound(f"there is no submission {submission_id!r:.100}: it never existed, or has been deleted")


async def wait_for_settlement(root: Root, submission_id: str) -> Settlement:
    while True:
        settled = None
        try:
            engine = root.current()
            settled, caller = root.subscribers.add_waiter(submission_id), engine.current_caller()
            must_read = caller is not None or not engine.work.is_known_unsettled(submission_id)
            if must_read and (settlement := await _read_or_wait(engine, caller, submission_id, settled)):
                return settlement
            if rows := await settled.wait():
                return settlement_of(*rows)
        except Unavailable:
            await root.available()
        finally:
            if settled is not None and not settled.done:
                root.subscribers.remove_waiter(submission_id, settled)


async def _read_or_wait(
    engine: Engine, caller: Caller | None, submission_id: str, settled: Future[Settled | None]
) -> Settlement | None:
    """Return the settlement if there is one. If not, a turn waits here, without its slot."""
    row = await find_submission(engine.journal, submission_id)
    if row is None or row.outcome is not None:
        settlement = None if row is None else await read_settlement(engine.journal, row)
        await engine.journal.flush()
        if settlement is None and not settled.done:
            raise unknown_submission(submission_id)
        return settlement
    if caller is not None and not settled.done:
        attempt = caller.attempt
        attempt.replay.enter(activity := Activity(caller.frame.step))
        try:
            with engine.feature(Waits).blocked(attempt, row.session_key):
                await settled.wait()
            if (permission := attempt.permission()) is not None:
                await permission.wait()
            attempt.check()
        finally:
            attempt.replay.leave(activity)
            attempt.notice_activity()
            engine.tasks.allow_for_stop(attempt)
    return None
