"""Removing a session's data: all of it on request, or the oldest of it for retention."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from coordinator_storage.errors import Busy
from coordinator_storage.journal import Lookup, Query, Transaction
from coordinator_storage.sessions.deletion import drop_leaving_receipts, drop_submissions, list_for_deletion
from coordinator_storage.sessions.tables import DELAYED, INSTANCES, DelayedRow, InstanceRow
from coordinator_storage.submissions.tables import PAYLOADS, SUBMISSIONS

from .actor import SessionActor
from .additions import Addition, prepare_additions


async def delete_session(actor: SessionActor, by_retention: bool = False) -> None:
    runtime, journal = actor.runtime, actor.journal
    if actor.ledger.head is not None:
        raise Busy(f"session {actor.key!r} has unsettled work; wait for it, or abort it, and then delete")
    await journal.flush()
    submissions = await list_for_deletion(journal, actor.key)

    def drop(tx: Transaction, instances: list[InstanceRow], delayed: list[DelayedRow]) -> None:
        drop_leaving_receipts(tx, submissions)
        for row in delayed:
            tx.delete(DELAYED, row.submission_id)
            tx.delete(PAYLOADS, row.submission_id)
            tx.after(partial(runtime.timers.cancel, ("delayed", row.submission_id)))
            tx.after(partial(runtime.audience.wake, row.submission_id, None))
        if actor.session.exists:
            actor.session.delete(tx, instances[0])

    reads = (
        Lookup(INSTANCES, (actor.agent_name, actor.id)),
        Query(DELAYED, [("session_key", "=", actor.key)], index="delayed_by_session"),
    )
    # The features go first, while the session is still as they knew it.
    additions = [*(hook(actor, by_retention) for hook in runtime.on_delete), Addition(drop, reads)]
    add_rows = await prepare_additions(journal, additions)
    tx = actor.begin()
    add_rows(tx)
    actor.submit(tx)


class _Old(NamedTuple):
    submission_id: str
    settled_at: int | None
    settlement_offset: int | None
    joined_into: str | None
    origin: str | None


async def expire(actor: SessionActor, cutoff: int, is_needed: Callable[[str], Awaitable[bool]]) -> int:
    """Delete a page of the oldest submissions that settled before `cutoff`, and return how many went.

    `is_needed` is asked about each origin, and can keep the row.
    """
    journal, session = actor.journal, actor.session
    page_rows = journal.environment.tuning.page_rows + 1
    await journal.flush()
    query: Query[Any] = Query(
        SUBMISSIONS,
        [("session_key", "=", actor.key)],
        ("sequence",),
        limit=page_rows + 1,
        index="submissions_by_session",
        columns=_Old._fields,
    )
    rows = [_Old(*row) for row in await journal.select(query)]
    old: list[_Old] = []
    for row in rows[:page_rows]:
        if row.settled_at is None or row.settled_at >= cutoff or (row.origin and await is_needed(row.origin)):
            break
        old.append(row)
    if not old:
        return 0
    horizon = max(row.settlement_offset or 0 for row in old)
    host = actor.ledger.host
    if host is not None and host.history_after is not None:  # Its next attempt must see the same entries.
        old = [row for row in old if (row.settlement_offset or 0) <= host.history_after]
    going = dict.fromkeys(row.submission_id for row in old)
    for row in rows:
        if row.joined_into is not None and row.submission_id not in going:  # It needs its host's result.
            going.pop(row.joined_into, None)
    tx = actor.begin()
    drop_submissions(tx, list(going))
    session.expire(tx, horizon, list(going))
    actor.submit(tx)
    return len(going)
