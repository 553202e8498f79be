"""Batches and reads as statements. Rows travel as one array for each column, so the SQL never varies."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count
from typing import Any, TypeAlias

from ..changes import Batch
from ..sql import quote
from ..tables import Condition, Query, Table, Values
from .connection import Statement
from .encoding import abbreviate, abbreviate_sql, encode, encode_array, gather_array, head_bytes

Key: TypeAlias = tuple[bytes | None, ...]
"""A primary key, encoded as its index holds it."""

_Shape: TypeAlias = tuple[tuple[str | tuple[str, ...], str], ...]
"""Conditions, without their values."""

_STATEMENT_BYTES = 64 * 2**20  # The protocol allows 1 GiB.


def _is_integer(table: Table[Any], column: str) -> bool:
    return table.columns[table.position[column]].is_integer


def type_of(table: Table[Any], column: str) -> str:
    return "bigint" if _is_integer(table, column) else "bytea"


@cache
def _abbreviated(table: Table[Any]) -> frozenset[str]:
    indexed = {*table.key, *(column for index in table.indexes for column in index.columns)}
    return frozenset(column for column in indexed if not _is_integer(table, column))


def compared(table: Table[Any], *columns: str) -> str:
    """The columns as they are indexed, compared and sorted."""
    head = head_bytes(table)
    return ", ".join(
        abbreviate_sql(name, head) if name in _abbreviated(table) else f'"{name}"' for name in columns
    )


def _comparable(table: Table[Any], column: str, value: Any) -> bytes | None:
    if isinstance(value, str) and column in _abbreviated(table):
        return abbreviate(value, head_bytes(table))
    return encode(value)


def _arrays(table: Table[Any], columns: Sequence[str]) -> str:
    return ", ".join(
        f'unnest(${n}::{type_of(table, name)}[]) as "{name}"' for n, name in enumerate(columns, 1)
    )


# Conditions


def _render_shape(table: Table[Any], shape: _Shape, numbers: Iterator[int]) -> str:
    terms = []
    for column, op in shape:
        columns = (column,) if isinstance(column, str) else column
        if op in ("is", "is not"):
            terms.append(f'"{column}" {op} null')
            continue
        marks = ", ".join(f"${next(numbers)}::{type_of(table, name)}" for name in columns)
        left = compared(table, *columns)
        terms.append(f"{left} = any({marks}[])" if op == "in" else f"({left}) {op} ({marks})")
    return " and ".join(terms) or "true"


def _split(table: Table[Any], where: Sequence[Condition]) -> tuple[_Shape, list[bytes | None]]:
    parameters: list[bytes | None] = []
    for column, op, value in where:
        if not isinstance(column, str):
            parameters += (_comparable(table, *pair) for pair in zip(column, value, strict=True))
        elif op == "in":
            choices = [_comparable(table, column, choice) for choice in value]
            parameters.append(gather_array(choices, is_integer=_is_integer(table, column)))
        elif op not in ("is", "is not"):
            parameters.append(_comparable(table, column, value))
    return tuple([condition[:2] for condition in where]), parameters


# Reading


@cache
def _select(
    table: Table[Any], wanted: tuple[str, ...] | None, shape: _Shape, order: tuple[str, ...], descending: bool
) -> str:
    numbers = count(1)
    sql = f'select {quote(wanted) if wanted else "count(*)"} from "{table.name}"'
    sql += f" where {_render_shape(table, shape, numbers)}"
    if order and wanted:
        direction = " desc" if descending else ""
        sql += " order by " + ", ".join(compared(table, name) + direction for name in order)
    return f"{sql} limit ${next(numbers)}::bigint"


def select(query: Query[Any]) -> Statement:
    shape, parameters = _split(query.table, query.where)
    wanted = None if query.count else query.columns or query.table.names
    sql = _select(query.table, wanted, shape, query.order, query.descending)
    return sql, [*parameters, encode(query.limit)]


def encode_key(table: Table[Any], key: Values) -> Key:
    head = head_bytes(table)
    return tuple([abbreviate(value, head) if isinstance(value, str) else encode(value) for value in key])


def _key_arrays(table: Table[Any], keys: Sequence[Key]) -> list[bytes]:
    columns = zip(table.columns, zip(*keys, strict=True), strict=False)
    return [gather_array(values, is_integer=column.is_integer) for column, values in columns]


@cache
def _find(table: Table[Any], wanted: str) -> str:
    """The `limit` keeps the planner from making a join of it: each key is one descent of the index."""
    matches = " and ".join(f'{compared(table, name)} = sought."{name}"' for name in table.key)
    return (
        f"select found.* from (select {_arrays(table, table.key)}) sought, "
        f'lateral (select {wanted or quote(table.names)} from "{table.name}" where {matches} limit 1) found'
    )


def look_up(table: Table[Any], keys: Sequence[Key]) -> Statement:
    """Select the rows that have these keys."""
    return _find(table, ""), _key_arrays(table, keys)


# Writing


@cache
def _upsert(table: Table[Any]) -> str:
    updates = ", ".join(f'"{name}" = excluded."{name}"' for name in table.changing)
    return (
        f'insert into "{table.name}" ({quote(table.names)}) select {_arrays(table, table.names)} '
        f"on conflict ({compared(table, *table.key)}) do {f'update set {updates}' if updates else 'nothing'}"
    )


def _upserts(table: Table[Any], rows: list[Values]) -> Iterator[Statement]:
    columns = zip(table.columns, zip(*rows, strict=True), strict=True)
    arrays = [encode_array(values, is_integer=column.is_integer) for column, values in columns]
    if len(rows) == 1 or sum(map(len, arrays)) <= _STATEMENT_BYTES:
        yield _upsert(table), arrays
    else:
        del arrays
        yield from _upserts(table, rows[: len(rows) // 2])
        yield from _upserts(table, rows[len(rows) // 2 :])


def batch_statements(batch: Batch) -> Iterator[Statement]:
    for table, where in batch.range_deletes:
        shape, parameters = _split(table, where)
        yield f'delete from "{table.name}" where {_render_shape(table, shape, count(1))}', parameters
    for table, changed in batch.rows.items():
        rows = [row for row in changed.values() if row is not None]
        if len(rows) < len(changed):
            keys = [encode_key(table, key) for key, row in changed.items() if row is None]
            sql = f'delete from "{table.name}" where ctid = any(array({_find(table, "ctid")}))'
            yield sql, _key_arrays(table, keys)
        if rows:
            yield from _upserts(table, rows)
