"""What needs a person: open questions, failed turns that nobody has retried, and dead replies."""

from contextlib import aclosing
from typing import Any

import attrs
import trio

from ...journal import Journal
from ...outbox import items
from ...sessions.settled import Search, SubmissionInfo, list_settled, needs_retry
from ...turns import calls
from ...values import ABSENT, loads, loads_optional
from ..paging import Report, pick
from ..survey import list_outbox, report_item
from .taking import MOST_ITEMS, Count, look_up_some, take

RECENT_MS = 86_400_000

_MOST_WAITS = 2048
_MOST_FAILURES = 255
_MOST_DEAD = 255


@attrs.frozen
class Failures:
    turns: list[SubmissionInfo]
    goes_on_after: str | None


@attrs.frozen
class Attention:
    question_ids: list[str]
    """The oldest first."""
    waits_go_on_after: str | None
    """Questions share an index with all waits. This is the last session whose waits were read."""
    failures: Failures
    """Of the last `RECENT_MS`."""
    dead_items: list[items.ItemRow]
    has_all_dead: bool

    @property
    def questions(self) -> Count:
        return Count(len(self.question_ids), self.waits_go_on_after is None)

    @property
    def failed(self) -> Count:
        return Count(len(self.failures.turns), self.failures.goes_on_after is None)

    @property
    def dead(self) -> Count:
        return Count(len(self.dead_items), self.has_all_dead)

    @property
    def total(self) -> Count:
        counts = self.questions, self.failed, self.dead
        return Count(sum(it.value for it in counts), all(it.is_whole for it in counts))


async def read_attention(journal: Journal) -> Attention:
    question_ids, goes_on_after = await find_questions(journal, None)
    failures = await read_failures(journal, journal.environment.now_ms() - RECENT_MS, None)
    dead, has_all_dead = await take(journal, attrs.evolve(items.dead(), descending=True), _MOST_DEAD)
    return Attention(question_ids, goes_on_after, failures, dead, has_all_dead)


async def find_questions(journal: Journal, after: str | None) -> tuple[list[str], str | None]:
    """Those of the sessions after that key, oldest first, and the key to go on from."""
    query: Any = attrs.evolve(calls.waiting(), columns=("session_key", "call_id", "kind", "waiting_since"))
    if after is not None:
        query.where = [*query.where, ("session_key", ">", after)]
    waits, is_whole = await take(journal, query, _MOST_WAITS)
    asked = sorted((since, id) for _, id, kind, since in waits if kind == "ask")
    return [id for _, id in asked], None if is_whole else waits[-1][0]


async def find_questions_of(journal: Journal, session_key: str) -> list[str]:
    """Those of one session's turn, oldest first."""
    columns = ("call_id", "kind", "waiting_since")
    query: Any = attrs.evolve(calls.waiting(session_key), columns=columns, limit=_MOST_WAITS)
    asked = sorted((since, id) for id, kind, since in await journal.select(query) if kind == "ask")
    return [id for _, id in asked]


async def read_failures(journal: Journal, since: int, after: str | None) -> Failures:
    """Newest first. An older format has no index of them, so there they are picked from all that settled."""
    search = Search(None if journal.backend.is_older_format else "failed", None, ABSENT, max(0, since))
    await trio.lowlevel.checkpoint()
    found = await list_settled(journal, search, after, _MOST_FAILURES + 1)
    turns = [it for it in found if it.outcome == "failed" and needs_retry(it)]
    return Failures(turns, found[-1].cursor if len(found) > _MOST_FAILURES else None)


async def read_questions(journal: Journal, ids: list[str]) -> list[Report]:
    """Those that are still open, or the first of them if they are large."""
    return [
        pick(row, "name", "session_key", "submission_id", "waiting_since", "due_at")
        | {"id": row.call_id, "data": loads_optional(row.data), "route": loads_optional(row.route)}
        | {"schema": loads_optional(row.answer_schema)}
        for row in await look_up_some(journal, calls.CALLS, [calls.key_of(id) for id in ids])
        if row is not None and row.status == "waiting"
    ]


async def read_dead(journal: Journal, rows: list[items.ItemRow]) -> list[Report]:
    """With their bodies, and so only the first of them if those are large."""
    bodies = await look_up_some(journal, items.ITEM_BODIES, [(row.item_id,) for row in rows])
    return [
        report_item(row, None, journal.environment.now_ms()) | {"body": loads(body.body)}
        for row, body in zip(rows, bodies, strict=False)
        if body is not None
    ]


async def read_undelivered(journal: Journal) -> tuple[list[Report], bool]:
    """The oldest pending items of the outbox, and whether those are all."""
    pending: list[Report] = []
    async with aclosing(list_outbox(journal)) as outbox:
        async for item in outbox:
            if item["state"] == "dead":
                break
            if len(pending) == MOST_ITEMS:
                return pending, False
            pending.append(item)
    return pending, True
