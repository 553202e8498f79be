"""Values in Postgres's binary format.

Text is stored as `bytea`, which holds NUL, sorts as SQLite does, and ignores the database's
encoding and locale.

An index entry holds about 2,700 bytes, and two session keys can be longer than that. So an index
has each text *abbreviated*: whole if it is short, and otherwise its head and then a hash of it all.
Equality is kept. So is order, except among long texts with one head, whose order is merely fixed.
"""

import hashlib
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import psycopg
from psycopg.adapt import AdaptersMap, Transformer
from psycopg.pq import Format
from psycopg.pq.abc import PGresult

from ..tables import Table, Values

_INDEXED_TEXT_BYTES = 2624
_HASH_BYTES = 32

_BYTEA, _BIGINT, _TEXT = (psycopg.postgres.types[name].oid for name in ("bytea", "int8", "text"))
_NULL = struct.pack("!i", -1)
_array_header = struct.Struct("!5i").pack
_length = struct.Struct("!i").pack
_integer = struct.Struct("!q").pack
_sized_integer = struct.Struct("!iq").pack


@cache
def head_bytes(table: Table[Any]) -> int:
    """The texts of the table's widest index share an entry."""
    texts = {column.name for column in table.columns if not column.is_integer}
    indexes = [table.key, *(index.columns for index in table.indexes)]
    return _INDEXED_TEXT_BYTES // max(1, *(len(texts.intersection(index)) for index in indexes)) - _HASH_BYTES


def abbreviate_sql(column: str, head: int) -> str:
    return (
        f'(case when length("{column}") <= {head} then "{column}" '
        f'else substr("{column}", 1, {head}) || sha256("{column}") end)'
    )


def abbreviate(text: str, head: int) -> bytes:
    data = text.encode()
    return data if len(data) <= head else data[:head] + hashlib.sha256(data).digest()


def encode(value: str | int | None) -> bytes | None:
    if value is None:
        return None
    return value.encode() if isinstance(value, str) else _integer(value)


def encode_array(values: Sequence[Any], *, is_integer: bool) -> bytes:
    """Encode integers or texts, any of which may be `None`."""
    if is_integer:
        items = [_NULL if value is None else _sized_integer(8, value) for value in values]
    else:
        items = [_NULL if value is None else _length(len(data := value.encode())) + data for value in values]
    return _array_header(1, 1, _BIGINT if is_integer else _BYTEA, len(items), 1) + b"".join(items)


def gather_array(encoded: Sequence[bytes | None], *, is_integer: bool) -> bytes:
    """Like `encode_array`, for values that are encoded already."""
    items = [_NULL if data is None else _length(len(data)) + data for data in encoded]
    return _array_header(1, 1, _BIGINT if is_integer else _BYTEA, len(items), 1) + b"".join(items)


class Decoder:
    """Turns results into rows, reading `bytea` as UTF-8."""

    connection = None

    def __init__(self) -> None:
        self.adapters = AdaptersMap(psycopg.adapters)
        if text_loader := self.adapters.get_loader(_TEXT, Format.BINARY):
            self.adapters.register_loader(_BYTEA, text_loader)
        self._transformer = Transformer(self)

    def rows(self, result: PGresult) -> list[Values]:
        if not result.ntuples:
            return []
        self._transformer.set_pgresult(result)
        rows: list[Values] = self._transformer.load_rows(0, result.ntuples, tuple)
        self._transformer.set_pgresult(None)
        return rows
