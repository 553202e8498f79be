"""Finding the submissions that have outlived their retention, and deleting old keys."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from ..journal import Condition, Journal, Lookup, Query, Table
from ..journal.tables import Operator
from ..submissions.tables import PAYLOADS, RECEIPTS, SUBMISSIONS
from ..turns.calls import ANSWER_KEYS
from .tables import ABORT_KEYS, KEYS


class _Aged(NamedTuple):
    submission_id: str
    settled_at: int | None
    input_offset: int | None
    settlement_offset: int | None
    joined_into: str | None
    origin: str | None

    @property
    def last_offset(self) -> int:
        """That of its last entry. A bare store that settles a turn enters no settlement."""
        return self.settlement_offset or self.input_offset or 0


async def _list_oldest(journal: Journal, session_key: str, limit: int) -> list[_Aged]:
    await journal.flush()
    where: list[Condition] = [("session_key", "=", session_key)]
    oldest: Query[Any] = Query(
        SUBMISSIONS, where, ("sequence",), limit=limit, index="submissions_by_session", columns=_Aged._fields
    )
    return [_Aged(*row) for row in await journal.select(oldest)]


def settled(op: Operator, cutoff: int) -> Query[Any]:
    """The time, the sequence and the session of each row that settled on that side of the cutoff."""
    order = ("settled_at", "sequence")
    where: list[Condition] = [("settled_at", "is not", None), ("settled_at", op, cutoff)]
    return Query(SUBMISSIONS, where, order, index="submissions_by_age", columns=(*order, "session_key"))


async def find_expired(
    journal: Journal,
    session_key: str,
    cutoff: int,
    seen_after: int | None,
    is_needed: Callable[[Journal, str], Awaitable[bool]],
) -> tuple[int, list[str]]:
    """Of a page of the oldest rows that settled before `cutoff`: their last offset, and the ids that may go.

    A running turn sees the entries after `seen_after`, and its next attempt must see the same. `is_needed`
    is asked about each origin, and can keep the row.
    """
    page_rows = journal.environment.tuning.page_rows + 1
    rows = await _list_oldest(journal, session_key, page_rows + 1)
    old: list[_Aged] = []
    for row in rows[:page_rows]:
        if row.settled_at is None or row.settled_at >= cutoff:
            break
        if row.origin and await is_needed(journal, row.origin):
            break
        old.append(row)
    going = dict.fromkeys(
        it.submission_id for it in old if seen_after is None or it.last_offset <= seen_after
    )
    for row in rows:
        if row.joined_into is not None and row.submission_id not in going:  # It needs that one's result.
            going.pop(row.joined_into, None)
    return max((row.last_offset for row in old), default=0), list(going)


async def expire_keys(journal: Journal, cutoff: int) -> None:
    tables: list[Table[Any]] = [KEYS, ABORT_KEYS, ANSWER_KEYS, RECEIPTS]
    for table in tables:
        order = ("accepted_at", *table.key)
        query = Query(table, [("accepted_at", "<", cutoff)], order, index=f"{table.name}_by_age")
        page: list[Any] = []
        while page := await journal.next_page(query, page):
            tx = journal.begin()
            for row in page:
                # A key stays for as long as its message does, however long that was delayed.
                if table is not KEYS or not (await journal.read(Lookup(PAYLOADS, (row.submission_id,))))[0]:
                    tx.delete(table, *table.pack(row)[: table.key_size])
            await journal.commit(tx)
