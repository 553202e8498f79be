"""Each statement can use exactly one index, as with SQLite's `indexed by`.

The planner's own choice is often wrong for a table that has just been created or has just grown, and
a prepared statement keeps it. So every index is partial, on a test that is always true and is its
alone. A statement picks an index by repeating that test.
"""

import zlib
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

from ..tables import Index, Table
from .encoding import abbreviate_sql, head_bytes

Shape: TypeAlias = tuple[tuple[str | tuple[str, ...], str], ...]
"""Conditions, without their values."""


def is_integer(table: Table[Any], column: str) -> bool:
    return table.columns[table.position[column]].is_integer


def primary_key(table: Table[Any]) -> Index:
    return Index(f"{table.name}_by_primary_key", table.key)


def every_index(table: Table[Any]) -> list[Index]:
    return [primary_key(table), *table.indexes]


@cache
def abbreviated(table: Table[Any]) -> frozenset[str]:
    indexed = {column for index in every_index(table) for column in index.columns}
    return frozenset(column for column in indexed if not is_integer(table, column))


def compared(table: Table[Any], *columns: str) -> str:
    """The columns as they are indexed, compared and sorted."""
    head = head_bytes(table)
    return ", ".join(abbreviate_sql(c, head) if c in abbreviated(table) else f'"{c}"' for c in columns)


def predicate(table: Table[Any], index: Index) -> str:
    own_test = f'num_nulls("{table.name}"."{table.key[0]}") <> {-1 - zlib.crc32(index.name.encode())}'
    return f"{own_test} and {index.predicate}" if index.where else own_test


def definition(table: Table[Any], index: Index) -> str:
    return f"({compared(table, *index.columns)}) where {predicate(table, index)}"


def choose(table: Table[Any], name: str | None, shape: Shape, order: Sequence[str] = ()) -> Index:
    """The index named, or else the first that starts with a column which is tested or sorted by."""
    indexes = every_index(table)
    if name is not None:
        return {index.name: index for index in indexes}[name]
    usable = [index for index in indexes if index.where is None or index.where[:2] in shape]
    tested = [column if isinstance(column, str) else column[0] for column, _ in shape]
    fitting = (index for columns in (tested, order[:1]) for index in usable if index.columns[0] in columns)
    return next(fitting, indexes[0])
