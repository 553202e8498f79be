"""How a table is declared, once for every backend, and how its rows are asked for."""

import operator
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Generic, Literal, TypeAlias, TypeVar

import attrs
import msgspec

from .encodings import Encoding


class Row(msgspec.Struct, gc=False):
    """The base of every table's rows. Each turn makes and packs several, which a `Struct` does in C."""


R = TypeVar("R")

Values: TypeAlias = tuple[Any, ...]
"""A row as a backend sees it: one value for each column, the key first."""

Operator: TypeAlias = Literal["=", "!=", "<", "<=", ">", ">=", "in", "is", "is not"]

Condition: TypeAlias = tuple[str | tuple[str, ...], Operator, Any]
"""`(column, operator, value)`. `is` and `is not` take `None`; a tuple of columns compares in order."""

_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda value, choices: value in choices,
}


@attrs.frozen
class Column:
    name: str
    is_integer: bool
    is_optional: bool


@attrs.frozen
class Index:
    """An index, which is never unique. With `where`, it holds only rows that pass that null test."""

    name: str
    columns: tuple[str, ...]
    where: tuple[str, Literal["is", "is not"], None] | None = None

    @property
    def predicate(self) -> str:
        return f'"{self.where[0]}" {self.where[1]} null' if self.where else "true"


class Table(Generic[R]):
    """A table whose columns are the fields of `row_type`: integers or text.

    The first `key` fields are the primary key. The `fixed` fields after those never change once
    written, which spares their indexes. `large` says that rows may be far bigger than a page.
    `stored_as` gives the column of a field that has another name. Queries name columns.
    `encodings` make a `large` table's columns shorter in a SQLite file.
    """

    def __init__(
        self,
        name: str,
        row_type: type[R],
        *,
        key: int = 1,
        fixed: int = 0,
        large: bool = False,
        indexes: Sequence[Index] = (),
        stored_as: Mapping[str, str] = MappingProxyType({}),
        encodings: Mapping[str, Encoding] = MappingProxyType({}),
    ) -> None:
        self.name = name
        self.row_type: Callable[..., R] = row_type
        fields = typing.get_type_hints(row_type)
        self.columns = tuple(_column(stored_as.get(name, name), hint) for name, hint in fields.items())
        self.names = tuple(column.name for column in self.columns)
        self.key_size = key
        self.key = self.names[:key]
        self.changing = self.names[key + fixed :]
        self.has_fixed = fixed > 0
        self.large = large
        self.indexes = tuple(indexes)
        self.encodings = encodings
        self.pack: Callable[[R], Values] = msgspec.structs.astuple  # type: ignore[assignment]
        self.position = {name: position for position, name in enumerate(self.names)}

    def __repr__(self) -> str:
        return f"<Table {self.name}>"

    def having_key(self, key: Values) -> list[Condition]:
        return [(name, "=", value) for name, value in zip(self.key, key, strict=True)]

    def pick(self, values: Values, columns: Sequence[str]) -> Values:
        return tuple(values[self.position[name]] for name in columns)

    def matches(self, values: Values, where: Sequence[Condition]) -> bool:
        """Say whether SQL would find this row under `where`."""
        for column, op, expected in where:
            value = values[self.position[column]] if isinstance(column, str) else self.pick(values, column)
            if op in ("is", "is not"):
                if (value is None) != (op == "is"):
                    return False
            elif value is None or not _COMPARISONS[op](value, expected):
                return False
        return True


def _column(name: str, hint: Any) -> Column:
    options = typing.get_args(hint) or (hint,)
    return Column(name, is_integer=int in options, is_optional=type(None) in options)


@attrs.define
class Query(Generic[R]):
    """The rows that pass every condition. `index` names the one that the read must use.

    With `columns` the rows are bare tuples of those. With `count` there is one row: `(count,)`.
    """

    table: Table[R]
    where: Sequence[Condition] = ()
    order: tuple[str, ...] = ()
    descending: bool = False
    limit: int | None = None
    index: str | None = None
    columns: tuple[str, ...] | None = None
    count: bool = False

    def position_of(self, row: Any) -> Values:
        """The values that one of its rows is ordered by."""
        if self.columns:
            return tuple(row[self.columns.index(name)] for name in self.order)
        return self.table.pick(self.table.pack(row), self.order)


@attrs.define
class Lookup(Generic[R]):
    """The row with this primary key, if there is one."""

    table: Table[R]
    key: Values


Read: TypeAlias = Query[Any] | Lookup[Any]


def beginning_with(column: str, prefix: str) -> list[Condition]:
    """`prefix` ends in a separator, such as a colon or a dot."""
    return [(column, ">=", prefix), (column, "<", prefix[:-1] + chr(ord(prefix[-1]) + 1))]


def as_query(read: Read) -> Query[Any]:
    return Query(read.table, read.table.having_key(read.key)) if isinstance(read, Lookup) else read


def quote(names: Sequence[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


@attrs.frozen
class Schema:
    """One format of the database. `migrations[n]` are the steps that take format `n` to `n + 1`.

    A step is SQL that every backend accepts, or a table to create as it is declared.
    """

    tables: tuple[Table[Any], ...]
    version: int
    migrations: Mapping[int, Sequence[str | Table[Any]]] = attrs.field(factory=dict)

    def upgrade_from(self, version: int, create: Callable[[Table[Any]], Iterable[str]]) -> list[str]:
        steps = [step for older in range(version, self.version) for step in self.migrations[older]]
        return [sql for step in steps for sql in ([step] if isinstance(step, str) else create(step))]
