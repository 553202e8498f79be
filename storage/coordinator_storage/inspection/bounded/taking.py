"""Reading up to a bound, and letting the loop turn meanwhile."""

from collections.abc import AsyncIterator
from typing import Any, TypeVar

import attrs
import trio

from ...journal import Journal, Lookup, Query, Table
from ...journal.sqlite import SqliteBackend
from ..paging import LARGE_ROWS_IN_A_PAGE

T = TypeVar("T")

MOST_ITEMS = 1024
"""Of the outbox, in a search for those of one session or turn."""

_ENOUGH_BYTES = 2**20
_PAGES_IN_A_TRIP = 4


@attrs.frozen
class Count:
    value: int
    is_whole: bool
    """If not, there may be more."""


def pages_in_a_read(journal: Journal) -> int:
    """SQLite holds the loop while it reads. A server does not, but each read costs a round trip."""
    return 1 if isinstance(journal.backend, SqliteBackend) else _PAGES_IN_A_TRIP


def rows_in_a_read(journal: Journal) -> int:
    return journal.environment.tuning.page_rows * pages_in_a_read(journal)


async def take(journal: Journal, query: Query[Any], most: int) -> tuple[list[Any], bool]:
    """The query's order must be unique among its rows, and it must filter only by its index."""
    rows: list[Any] = []
    # Given two lower bounds, a database may seek to the looser one.
    start = "<" if query.descending else ">"
    filters = [it for it in query.where if it[1][0] != start or it[0] not in (query.order, query.order[0])]
    where = query.where
    while True:
        await trio.lowlevel.checkpoint()
        size = min(rows_in_a_read(journal), most + 1 - len(rows))
        rows += (page := await journal.select(attrs.evolve(query, where=where, limit=size)))
        if len(page) < size or len(rows) > most:
            return rows[:most], len(rows) <= most
        where = [*filters, (query.order, "<" if query.descending else ">", query.position_of(page[-1]))]


async def in_groups(items: list[T], size: int) -> AsyncIterator[list[T]]:
    """The loop turns before each."""
    for start in range(0, len(items), size):
        await trio.lowlevel.checkpoint()
        yield items[start : start + size]


async def look_up_some(journal: Journal, table: Table[T], keys: list[tuple[str, ...]]) -> list[T | None]:
    """The rows with those keys. Any may be as large as a message, so it stops once it has read enough."""
    rows: list[T | None] = []
    size = 0
    while len(rows) < len(keys) and size < _ENOUGH_BYTES:
        await trio.lowlevel.checkpoint()
        # The first are read one by one, in case all are large.
        some = keys[len(rows) : len(rows) + min(1 + len(rows), LARGE_ROWS_IN_A_PAGE)]
        for found in await journal.read(*(Lookup(table, key) for key in some)):
            rows.append(found[0] if found else None)
            size += sum(len(value) for row in found for value in table.pack(row) if isinstance(value, str))
    return rows
