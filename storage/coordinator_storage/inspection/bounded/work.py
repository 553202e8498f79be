"""The owner, and as much of the unfinished work as a page can afford to read."""

from collections import Counter
from typing import Any

import attrs
import trio

from ...completions.tables import owed
from ...journal import Journal, Query
from ...submissions.tables import SubmissionRow, unsettled
from ...turns import calls
from ..diagnosis import Owner, turn_state
from ..paging import Report
from ..survey import look_for_owner
from .taking import Count, in_groups, rows_in_a_read

_MOST_PAGES = 6
_MOST_WAITS = 2048


@attrs.frozen
class Work:
    owner: Owner
    states: dict[str, str]
    """Of the busy sessions, by key, in the order of their index."""
    queued: list[SubmissionRow]
    is_whole: bool
    goes_on_after: str | None
    """The last session that was read, if there may be more."""

    def count_states(self) -> Counter[str]:
        return Counter(self.states.values())


def ready_at(row: SubmissionRow) -> int:
    """A delayed message begins to wait only when it is due."""
    return row.canonical_ready_at or row.accepted_at


async def read_work(journal: Journal, after: str | None = None) -> Work:
    owner = await look_for_owner(journal)
    rows, is_whole, goes_on_after = await _read_rows(journal, after)
    await trio.lowlevel.checkpoint()
    heads: dict[str, SubmissionRow] = {}
    for row in rows:
        heads.setdefault(row.session_key, row)
    now = journal.environment.now_ms()
    for head in heads.values():
        owner.observe(head, now)
    waiting = await _having_waits(journal, [key for key, it in heads.items() if it.pause_reason == "woken"])
    states: dict[str, str] = {
        key: turn_state(head, owner, now, has_waits=key in waiting) for key, head in heads.items()
    }
    return Work(owner, states, [row for row in rows if row.status == "queued"], is_whole, goes_on_after)


async def _read_rows(journal: Journal, after: str | None) -> tuple[list[SubmissionRow], bool, str | None]:
    """A backlog that fills a page is left at that, so that it cannot hide every other session."""
    size = journal.environment.tuning.page_rows
    query, is_whole = attrs.evolve(unsettled(), limit=size), True
    rows: list[SubmissionRow] = []
    if after is not None:
        query.where = [*query.where, ("session_key", ">", after)]
    for _ in range(_MOST_PAGES):
        rows += (page := await journal.select(query))
        if len(page) < size:
            return rows, is_whole, None
        if page[0].session_key == page[-1].session_key:
            query.where, is_whole = [*unsettled().where, ("session_key", ">", page[-1].session_key)], False
        else:
            query.where = [*unsettled().where, (query.order, ">", query.position_of(page[-1]))]
        await trio.lowlevel.checkpoint()
    return rows, False, rows[-1].session_key


async def _having_waits(journal: Journal, keys: list[str]) -> set[str]:
    found: set[str] = set()
    async for some in in_groups(keys, rows_in_a_read(journal)):
        query: Query[Any] = attrs.evolve(calls.waiting(), columns=("session_key",), limit=_MOST_WAITS)
        query.where = [*query.where, ("session_key", "in", tuple(some))]
        found.update(key for (key,) in await journal.select(query))
    return found


async def count_subagents(journal: Journal, key: str, tasks: list[Report], most: int) -> Count:
    """`tasks` are up to `most` of those of the session's first open dispatches, and it may have more."""
    if len(tasks) in (0, most):
        return Count(len(tasks), not tasks)
    listed = len({task["dispatch_id"] for task in tasks})
    query: Query[Any] = attrs.evolve(owed(key), limit=listed + 1, columns=("dispatch_id",))
    return Count(len(tasks), len(await journal.select(query)) <= listed)
