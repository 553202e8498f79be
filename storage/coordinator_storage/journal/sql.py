"""The SQL that every backend shares: conditions, selects and upserts, with `?` for each value."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from .tables import Condition, Lookup, Query, Read, Table


@cache
def quote(names: tuple[str, ...]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def marks(count: int) -> str:
    return "(" + ", ".join("?" * count) + ")"


def render_conditions(where: Sequence[Condition]) -> tuple[str, list[Any]]:
    terms: list[str] = []
    values: list[Any] = []
    for column, op, value in where:
        if not isinstance(column, str):
            terms.append(f"({quote(column)}) {op} {marks(len(column))}")
            values += value
        elif op in ("is", "is not"):
            terms.append(f'"{column}" {op} null')
        elif op == "in":
            terms.append(f'"{column}" in {marks(len(value))}' if value else "false")
            values += value
        else:
            terms.append(f'"{column}" {op} ?')
            values.append(value)
    return " and ".join(terms) or "true", values


def as_query(read: Read) -> Query[Any]:
    if isinstance(read, Lookup):
        return Query(read.table, read.table.having_key(read.key))
    return read


def render_select(query: Query[Any], source: str) -> tuple[str, list[Any]]:
    conditions, values = render_conditions(query.where)
    wanted = "count(*)" if query.count else quote(query.columns or query.table.names)
    sql = f"select {wanted} from {source} where {conditions}"
    if query.order:
        direction = " desc" if query.descending else ""
        sql += " order by " + ", ".join(f'"{name}"{direction}' for name in query.order)
    if query.limit is not None:
        sql += f" limit {query.limit:d}"
    return sql, values


def render_on_conflict(table: Table[Any]) -> str:
    updates = ", ".join(f'"{name}" = excluded."{name}"' for name in table.changing)
    return f"on conflict ({quote(table.key)}) do " + (f"update set {updates}" if updates else "nothing")
