"""Batches and reads as statements. Rows travel as one array for each column, so the SQL never varies."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count, takewhile
from typing import Any, TypeAlias

from ..changes import Batch
from ..tables import Condition, Index, Query, Table, Values, quote
from .connection import Statement
from .encoding import abbreviate, encode, encode_array, gather_array, head_bytes
from .indexes import Shape, abbreviated, choose, compared, definition, is_integer, predicate, primary_key

Key: TypeAlias = tuple[bytes | None, ...]
"""A primary key, encoded as its index holds it."""

_STATEMENT_BYTES = 64 * 2**20  # The protocol allows 1 GiB.


def type_of(table: Table[Any], column: str) -> str:
    return "bigint" if is_integer(table, column) else "bytea"


def _comparable(table: Table[Any], column: str, value: Any) -> bytes | None:
    if isinstance(value, str) and column in abbreviated(table):
        return abbreviate(value, head_bytes(table))
    return encode(value)


def _arrays(table: Table[Any], columns: Sequence[str]) -> str:
    return ", ".join(
        f'unnest(${n}::{type_of(table, name)}[]) as "{name}"' for n, name in enumerate(columns, 1)
    )


# Conditions


def _render_where(table: Table[Any], index: Index, shape: Shape, numbers: Iterator[int]) -> str:
    terms = [predicate(table, index)]
    for column, op in shape:
        columns = (column,) if isinstance(column, str) else column
        left = compared(table, *columns)
        if op not in ("is", "is not"):
            marks = ", ".join(f"${next(numbers)}::{type_of(table, name)}" for name in columns)
            terms.append(f"{left} = any({marks}[])" if op == "in" else f"({left}) {op} ({marks})")
        elif (column, op, None) != index.where:
            terms.append(f"{left} {op} null")
    return " and ".join(terms)


def _split(table: Table[Any], where: Sequence[Condition]) -> tuple[Shape, list[bytes | None]]:
    parameters: list[bytes | None] = []
    for column, op, value in where:
        if not isinstance(column, str):
            parameters += (_comparable(table, *pair) for pair in zip(column, value, strict=True))
        elif op == "in":
            choices = [_comparable(table, column, choice) for choice in value]
            parameters.append(gather_array(choices, is_integer=is_integer(table, column)))
        elif op not in ("is", "is not"):
            parameters.append(_comparable(table, column, value))
    return tuple([condition[:2] for condition in where]), parameters


# Reading


@cache
def _select(
    table: Table[Any],
    index_name: str | None,
    wanted: tuple[str, ...] | None,
    shape: Shape,
    order: tuple[str, ...],
    descending: bool,
) -> str:
    index, numbers = choose(table, index_name, shape, order), count(1)
    sql = f'select {quote(wanted) if wanted else "count(*)"} from "{table.name}"'
    sql += f" where {_render_where(table, index, shape, numbers)}"
    if order and wanted:
        # The planner sees that a column which equals a value needs no sorting, but not one that is null.
        nulls = takewhile(lambda name: (name, "is") in shape, index.columns)
        direction = " desc" if descending else ""
        sql += " order by " + ", ".join(compared(table, name) + direction for name in (*nulls, *order))
    return f"{sql} limit ${next(numbers)}::bigint"


def select(query: Query[Any]) -> Statement:
    shape, parameters = _split(query.table, query.where)
    wanted = None if query.count else query.columns or query.table.names
    sql = _select(query.table, query.index, wanted, shape, query.order, query.descending)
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
    matches += f" and {predicate(table, primary_key(table))}"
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
        f"on conflict {definition(table, primary_key(table))} "
        f"do {f'update set {updates}' if updates else 'nothing'}"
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


@cache
def _delete_range(table: Table[Any], shape: Shape) -> str:
    conditions = _render_where(table, choose(table, None, shape), shape, count(1))
    return f'delete from "{table.name}" where {conditions}'


def batch_statements(batch: Batch) -> Iterator[Statement]:
    for table, where in batch.range_deletes:
        shape, parameters = _split(table, where)
        yield _delete_range(table, shape), parameters
    for table, changed in batch.rows.items():
        rows = [row for row in changed.values() if row is not None]
        if len(rows) < len(changed):
            keys = [encode_key(table, key) for key, row in changed.items() if row is None]
            sql = f'delete from "{table.name}" where ctid = any(array({_find(table, "ctid")}))'
            yield sql, _key_arrays(table, keys)
        if rows:
            yield from _upserts(table, rows)
