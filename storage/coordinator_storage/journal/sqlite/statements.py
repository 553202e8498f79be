"""Batches and reads, as statements on one SQLite connection."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from typing import Any

import apsw

from ...errors import Unavailable
from ..changes import Batch
from ..tables import Lookup, Query, Read, Table, Values, as_query
from .layout import Layout, Statement, layout_found, layout_of

# apsw gives up the GIL at each statement, so rows go many to a statement. Each has a power of two, which
# keeps the statements few enough for the cache.
_MOST_ROWS = 128

_upsert = cache(Layout.upsert)
_delete = cache(Layout.delete)


@cache
def _lookup(table: Table[Any]) -> str:
    return layout_of(table).select(as_query(Lookup(table, table.key)))[0]


def _add_chunks(
    statements: list[Statement], sql: Callable[[Layout, int], str], layout: Layout, rows: list[Values]
) -> None:
    start = 0
    while left := len(rows) - start:
        size = min(1 << left.bit_length() - 1, _MOST_ROWS)
        values = rows[start] if size == 1 else list(chain.from_iterable(rows[start : start + size]))
        statements.append((sql(layout, size), values))
        start += size


def batch_statements(batch: Batch) -> list[Statement]:
    statements = [layout_of(table).delete_where(where) for table, where in batch.range_deletes]
    for table, changed in batch.rows.items():
        layout, rows = layout_of(table), [row for row in changed.values() if row is not None]
        if len(rows) < len(changed):
            _add_chunks(statements, _delete, layout, [key for key, row in changed.items() if row is None])
        _add_chunks(statements, _upsert, layout, rows)
    return statements


def execute(connection: apsw.Connection, statements: list[Statement]) -> None:
    cursor = connection.cursor()
    for sql, values in statements:
        cursor.execute(sql, values)


def write(
    connection: apsw.Connection,
    statements: list[Statement],
    before_commit: Callable[[], object] = lambda: None,
) -> None:
    try:
        execute(connection, [("begin immediate", ()), *statements])
        before_commit()
        connection.execute("commit")
    finally:
        if connection.in_transaction:
            connection.execute("rollback")


def _fetch(connection: apsw.Connection, read: Read) -> list[Values]:
    if isinstance(read, Lookup):
        return connection.execute(_lookup(read.table), read.key).fetchall()
    return connection.execute(*layout_of(read.table).select(read)).fetchall()


def fetch(connection: apsw.Connection, reads: Sequence[Read]) -> list[list[Values]]:
    if len(reads) == 1:
        return [_fetch(connection, reads[0])]
    with connection:
        found = [_fetch(connection, read) for read in reads]
    return found  # noqa: RET504


class OlderFormat:
    """Reads a file that has not been migrated: a table that it lacks is empty, and a column null."""

    def __init__(self, name: str, version: int) -> None:
        self._name = name
        self._first_version = version
        self._layouts: dict[tuple[Table[Any], int], Layout] = {}

    def fetch(self, connection: apsw.Connection, reads: Sequence[Read]) -> list[list[Values]]:
        with connection:
            version = connection.execute("pragma user_version").get  # An owner may migrate it at any time.
            found = [self._fetch(connection, version, as_query(read)) for read in reads]
        return found  # noqa: RET504

    def _fetch(self, connection: apsw.Connection, version: int, query: Query[Any]) -> list[Values]:
        if version != self._first_version and _may_go_on_from_old_order(query):
            raise Unavailable(f"an owner has just migrated {self._name}; read it again")
        if (key := (query.table, version)) not in self._layouts:
            self._layouts[key] = layout_found(connection, query.table)
        return connection.execute(*self._layouts[key].select(query)).fetchall()


def _may_go_on_from_old_order(query: Query[Any]) -> bool:
    """An encoding reorders an index, so a walk that spanned the migration would skip rows or repeat them."""
    ranged = (column for column, op, _ in query.where if op in ("<", "<=", ">", ">="))
    return any(
        name in query.table.encodings for it in ranged for name in ([it] if isinstance(it, str) else it)
    )
