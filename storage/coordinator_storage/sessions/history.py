"""Reading a session's history."""

from collections.abc import Collection, Set
from typing import get_args

import attrs
import trio

from ..codec import to_json
from ..errors import InvalidInput
from ..journal import Condition, Journal, Lookup, Query
from ..submissions.inputs import message_to_json
from ..submissions.reading import read_settlement
from ..submissions.tables import PAYLOADS, SUBMISSIONS, SubmissionRow, read_input
from ..values import Json, check_integer, loads_optional
from .tables import HISTORY, EntryKind, HistoryRow, SessionRow


@attrs.frozen(kw_only=True)
class Entry:
    """One item of a session's history. Offsets start at 1, and are never used again."""

    offset: int
    kind: EntryKind
    submission_id: str
    data: Json
    session_key: str


def check_kinds(kinds: Collection[str] | None) -> tuple[str, ...] | None:
    if kinds is None:
        return None
    wanted = tuple(kinds) if isinstance(kinds, list | tuple | Set) else (kinds,)
    for kind in wanted:
        if kind not in get_args(EntryKind):
            raise InvalidInput(f"{kind!r:.60} is not a kind of entry; use {', '.join(get_args(EntryKind))}")
    return tuple(dict.fromkeys(wanted))


def last_entry(session_key: str) -> Query[HistoryRow]:
    where: list[Condition] = [("session_key", "=", session_key)]
    return Query(HISTORY, where, ("offset",), descending=True, limit=1, columns=("offset",))


async def read_history(
    journal: Journal,
    session_key: str,
    *,
    after: int | None = None,
    before: int | None = None,
    kinds: Collection[str] | None = None,
    limit: int | None = None,
) -> list[Entry]:
    """The durable entries strictly between two offsets, oldest first.

    A `limit` keeps the oldest of them if `after` is given, and the newest otherwise.
    """
    where: list[Condition] = [("session_key", "=", session_key)]
    return await _read_range(journal, where, after, before, kinds, limit, newest=after is None)


async def _read_range(
    journal: Journal,
    common: list[Condition],
    after: int | None,
    before: int | None,
    kinds: Collection[str] | None,
    limit: int | None,
    *,
    newest: bool,
) -> list[Entry]:
    for name, value in (("after", after), ("before", before), ("limit", limit)):
        if value is not None:
            check_integer(value, name)
    if (wanted := check_kinds(kinds)) is not None:
        common.append(("kind", "in", wanted))
    backwards = limit is not None and newest
    page_rows = journal.environment.tuning.page_rows
    entries: list[Entry] = []
    while limit is None or len(entries) < limit:
        where = [*common, ("offset", ">", after or 0)]
        if before is not None:
            where.append(("offset", "<", before))
        size = page_rows if limit is None else min(page_rows, limit - len(entries))
        rows = await journal.select(Query(HISTORY, where, ("offset",), descending=backwards, limit=size))
        entries += await _entries(journal, rows)
        if len(rows) < size:
            break
        after, before = (after, rows[-1].offset) if backwards else (rows[-1].offset, before)
        await trio.lowlevel.checkpoint()
    return entries[::-1] if backwards else entries


async def _entries(journal: Journal, rows: list[HistoryRow]) -> list[Entry]:
    """Fill in inputs and settlements. An entry whose submission was deleted meanwhile is left out."""
    reads = dict.fromkeys(
        (table, row.submission_id)
        for row in rows
        for table in {"input": (SUBMISSIONS, PAYLOADS), "settlement": (SUBMISSIONS,)}.get(row.kind, ())
    )
    answers = await journal.read(*(Lookup(table, (id,)) for table, id in reads)) if reads else []
    found = dict(zip(reads, answers, strict=True))
    entries = []
    for row in rows:
        if row.kind in ("note", "summary"):
            data = loads_optional(row.data)
        elif not (submissions := found[SUBMISSIONS, row.submission_id]):
            continue
        elif row.kind == "input":
            input = read_input(submissions[0], found[PAYLOADS, row.submission_id])
            data = {**message_to_json(input.message), "actor": input.actor} if input else {"body": ""}
            data["joined_into"] = row.data
        elif settlement := await read_settlement(journal, submissions[0]):
            data = to_json(settlement)
        else:
            continue
        entries.append(
            Entry(
                offset=row.offset,
                kind=row.kind,
                submission_id=row.submission_id,
                data=data,
                session_key=row.session_key,
            )
        )
    return entries


async def read_turn_history(
    journal: Journal,
    session: SessionRow,
    turn: SubmissionRow,
    kinds: Collection[str] | None,
    limit: int | None,
) -> list[Entry]:
    """The newest summary and the entries from there to the turn, of which `limit` keeps the last."""
    await trio.lowlevel.checkpoint()
    key, summary = session.session_key, session.summary_offset
    # A message that had joined another turn has its own input among them, which is not its past.
    entries = await _read_range(
        journal,
        [("session_key", "=", key), ("offset", "!=", turn.input_offset)],
        turn.history_after,
        (turn.history_until or 0) + 1,
        kinds,
        limit,
        newest=True,
    )
    if summary and (limit is None or len(entries) < limit):
        entries[:0] = await read_history(journal, key, after=summary - 1, before=summary + 1, kinds=kinds)
    return entries
