"""Reading all that a session needs in memory. That follows its unfinished work, and never its history."""

import sys

from ..journal import Journal, Lookup
from ..submissions.inputs import split_session_key
from ..submissions.tables import SubmissionRow, unsettled
from ..turns.calls import CallRow, waiting
from .history import last_entry
from .ledger import SessionLedger
from .tables import INSTANCES, SESSIONS, STATES, SessionRow


async def read_session(
    journal: Journal, key: str
) -> tuple[SessionLedger, list[SubmissionRow], list[CallRow]]:
    """Its ledger, its unsettled rows and its open waits. No change to those may be pending."""
    agent, id, name = split_session_key(key)
    sessions, instances, states, rows, last = await journal.read(
        Lookup(SESSIONS, (key,)),
        Lookup(INSTANCES, (agent, id)),
        Lookup(STATES, (key,)),
        unsettled(key),
        last_entry(key),
    )
    row: SessionRow = sessions[0] if sessions else SessionRow(key, agent, id, name)
    row.session_key, row.agent, row.name = key, sys.intern(agent), sys.intern(name)  # Many stay in memory.
    ledger = SessionLedger(row, last_offset=max(row.expired_offset, last[0][0] if last else 0))
    if sessions and row.deleted_at is None:
        (ledger.instance,) = instances
        ledger.state = states[0].state if states else None
    has_begun = any(row.attempt_id is not None for row in rows)
    return ledger, rows, await journal.select(waiting(key)) if has_begun else []
