"""Reading a session's history, in pages that are bounded by bytes as well as by rows.

An entry may be of any size up to the limit on a message. So a page begins with the outlines of its
entries, which give their sizes, and then reads as many as fit, or else one alone.

An entry's time is not stored with it. An input has the time at which its submission was accepted. Every
other entry is written by the transaction that settles its submission, and so has the time of that.
"""

import math
from bisect import bisect_right
from collections.abc import Collection, Iterator, Set
from itertools import accumulate, chain
from typing import Any, get_args

import attrs

from ..codec import to_json
from ..errors import InvalidInput
from ..journal import Condition, Journal, Lookup, Query
from ..loops import checkpoint
from ..submissions.inputs import message_to_json
from ..submissions.reading import read_settlement
from ..submissions.tables import PAYLOADS, SUBMISSIONS, SubmissionRow, read_input
from ..values import Json, check_integer, loads_optional
from .tables import HISTORY, SESSIONS, EntryKind, HistoryRow, SessionRow

_PAGE_BYTES = 2**20

_SOURCES = {"input": (SUBMISSIONS, PAYLOADS), "settlement": (SUBMISSIONS,)}
"""Where an entry's data is, if not in its own row."""


@attrs.frozen(kw_only=True)
class Entry:
    """One item of a session's history. Offsets start at 1, and are never used again.

    For an "input", `data` is the message as a dict, and for a "settlement" the settlement as one. For a
    "note" or a "summary", it is what the handler passed to `turn.append` or `turn.compact`.

    `at` is in epoch milliseconds: when an input was accepted, or when the turn of any other entry settled. It
    is `None` if that is no longer known, and plays no part in comparisons.
    """

    offset: int
    kind: EntryKind
    submission_id: str
    data: Json
    session_key: str
    at: int | None = attrs.field(default=None, eq=False)


@attrs.define
class _Outline:
    offset: int
    kind: EntryKind
    submission_id: str
    size: int = 0
    """About the bytes that reading the entry takes."""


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
    return (await _read_range(journal, where, after, before, kinds, limit, newest=after is None))[0]


async def read_some_history(
    journal: Journal, session_key: str, *, after: int, before: int, limit: int, enough_bytes: int = 0
) -> tuple[list[Entry], int]:
    """The oldest entries between two offsets, and their size. It stops at a page that makes that enough."""
    where: list[Condition] = [("session_key", "=", session_key)]
    return await _read_range(journal, where, after, before, None, limit, enough_bytes=enough_bytes)


async def read_newest_history(
    journal: Journal, session_key: str, *, before: int | None, limit: int, enough_bytes: int
) -> list[Entry]:
    """Like `read_some_history`, from the other end."""
    where: list[Condition] = [("session_key", "=", session_key)]
    found = await _read_range(
        journal, where, None, before, None, limit, newest=True, enough_bytes=enough_bytes
    )
    return found[0]


async def _read_range(
    journal: Journal,
    common: list[Condition],
    after: int | None,
    before: int | None,
    kinds: Collection[str] | None,
    limit: int | None,
    *,
    newest: bool = False,
    enough_bytes: float = math.inf,
) -> tuple[list[Entry], int]:
    for name, value in (("after", after), ("before", before), ("limit", limit)):
        if value is not None:
            check_integer(value, name)
    if (wanted := check_kinds(kinds)) is not None:
        common.append(("kind", "in", wanted))
    backwards = limit is not None and newest
    page_rows = most_rows = journal.environment.tuning.page_rows
    entries: list[Entry] = []
    size = 0
    while limit is None or len(entries) < limit:
        where = [*common, ("offset", ">", after or 0)]
        if before is not None:
            where.append(("offset", "<", before))
        count = page_rows if limit is None else min(page_rows, limit - len(entries))
        query = Query(HISTORY, where, ("offset",), descending=backwards, limit=count)
        if not (outlines := await _read_outlines(journal, query)):
            break
        totals = list(accumulate(outline.size for outline in outlines))
        page = outlines[: max(1, bisect_right(totals, _PAGE_BYTES))]
        entries += await _entries(journal, common, page, backwards)
        size += totals[len(page) - 1]
        if len(page) == len(outlines) < count or (entries and size >= enough_bytes):
            break
        after, before = (after, page[-1].offset) if backwards else (page[-1].offset, before)
        page_rows = min(most_rows, 2 * len(page))
        await checkpoint()
    return entries[::-1] if backwards else entries, size


async def _read_outlines(journal: Journal, query: Query[Any]) -> list[_Outline]:
    query.columns = ("offset", "kind", "submission_id")
    outlines = [_Outline(*row) for row in await journal.select(query)]
    if ids := tuple(dict.fromkeys(each.submission_id for each in outlines if each.kind == "input")):
        sizes: Query[Any] = Query(
            SUBMISSIONS, [("submission_id", "in", ids)], columns=("submission_id", "payload_size")
        )
        payload_sizes = dict(await journal.select(sizes))
        for outline in outlines:
            if outline.kind == "input":
                outline.size += payload_sizes.get(outline.submission_id, 0)
    return outlines


def _times_of_notes(of_session: Condition, page: list[_Outline]) -> Iterator[Query[Any]]:
    """Each answer is a time, after the submission id or the offset that it belongs to."""
    if ids := tuple(dict.fromkeys(each.submission_id for each in page if each.kind not in _SOURCES)):
        yield Query(SUBMISSIONS, [("submission_id", "in", ids)], columns=("submission_id", "settled_at"))
    if any(each.kind == "summary" for each in page):
        yield Query(SESSIONS, [of_session], columns=("summary_offset", "summary_at"))


async def _entries(
    journal: Journal, common: list[Condition], page: list[_Outline], backwards: bool
) -> list[Entry]:
    """Read the entries themselves. One that was deleted meanwhile is left out. `common[0]` is the session."""
    reads = dict.fromkeys(
        (table, outline.submission_id) for outline in page for table in _SOURCES.get(outline.kind, ())
    )
    first, last = sorted((page[0].offset, page[-1].offset))
    where = [*common, ("offset", ">=", first), ("offset", "<=", last)]
    rows, *answers = await journal.read(
        Query(HISTORY, where, ("offset",), descending=backwards),
        *(Lookup(table, (id,)) for table, id in reads),
        *_times_of_notes(common[0], page),
    )
    found = dict(zip(reads, answers, strict=False))
    times = dict(chain.from_iterable(answers[len(reads) :]))
    entries = []
    for row in rows:
        if row.kind in ("note", "summary"):
            data, at = loads_optional(row.data), times.get(row.offset) or times.get(row.submission_id)
        elif not (submissions := found[SUBMISSIONS, row.submission_id]):
            continue
        elif row.kind == "input":
            input = read_input(submissions[0], found[PAYLOADS, row.submission_id])
            data = {**message_to_json(input.message), "actor": input.actor} if input else {"body": ""}
            data["joined_into"], at = row.data, submissions[0].accepted_at
        elif settlement := await read_settlement(journal, submissions[0]):
            data, at = to_json(settlement), submissions[0].settled_at
        else:
            continue
        entries.append(
            Entry(
                offset=row.offset,
                kind=row.kind,
                submission_id=row.submission_id,
                data=data,
                session_key=row.session_key,
                at=at,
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
    await checkpoint()
    key, summary = session.session_key, session.summary_offset
    # A message that had joined another turn has its own input among them, which is not its past.
    entries, _ = await _read_range(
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
