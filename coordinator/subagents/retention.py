"""How long a child session, and the results in it, must be kept."""

from coordinator_storage.completions.tables import DISPATCHES
from coordinator_storage.journal import Journal, Query
from coordinator_storage.submissions.tables import SUBMISSIONS, SubmissionRow
from coordinator_storage.values import loads

from ..actors.actor import SessionActor
from .plans import place_of
from .stopping import below


def _submissions_of(actor: SessionActor) -> Query[SubmissionRow]:
    return Query(SUBMISSIONS, [("session_key", "=", actor.key)], index="submissions_by_session")


async def is_result_needed(journal: Journal, origin: str) -> bool:
    """Say whether a settled task's result is still owed, or could be read by a replay of its parent."""
    facts = loads(origin)
    if "task" not in facts:
        return False
    dispatch = await journal.get(DISPATCHES, facts["task"][0])
    if dispatch is not None and dispatch.closed_at is None:
        return True
    parent = await journal.get(SUBMISSIONS, facts["parent_submission"])
    return parent is not None and parent.settled_at is None


async def holds_needed_result(actor: SessionActor) -> bool:
    if actor.session.row.parent_key is not None:
        for row in (await actor.journal.look(_submissions_of(actor)))[0]:
            if row.origin is not None and await is_result_needed(actor.journal, row.origin):
                return True
    return False


async def is_spent(actor: SessionActor) -> bool:
    """Say whether this is a child session with nothing left in it, and nothing more to hear."""
    row = actor.session.row
    if row.parent_key is None or actor.session.state or row.summary_offset or row.delayed_count:
        return False
    return not any(await actor.journal.look(_submissions_of(actor), below(place_of(row))))
