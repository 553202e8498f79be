"""Making a file's tables, or bringing them up from an older format. Either is one transaction."""

import logging
from typing import Any

import apsw

from ..tables import Schema, Table
from .layout import layout_of
from .stamps import create_stamp
from .statements import write

APPLICATION_ID = 0x53434F52  # "SCOR"

logger = logging.getLogger("coordinator")

_ROWS_AT_ONCE = 64
"""SQLite keeps in memory what one statement overwrites, and a row may be as large as a message."""
_ROWS_BETWEEN_REPORTS = 2**18


def install(connection: apsw.Connection, schema: Schema, stored: int, owner: str) -> None:
    """`stored` is the format that the file has, or 0 if it is empty."""
    if stored:
        steps = schema.upgrade_from(stored, lambda table: layout_of(table).create())
    else:
        steps = [sql for table in schema.tables for sql in layout_of(table).create()]
    steps += [f"pragma application_id={APPLICATION_ID}", f"pragma user_version={schema.version}"]

    def encode_tables() -> None:
        plain = {
            name for (name,) in connection.execute("select name from sqlite_schema where type = 'table'")
        }
        for table in schema.tables:
            if table.encodings and table.name in plain:
                _encode(connection, table)

    write(connection, [*create_stamp(owner), *((sql, ()) for sql in steps)], encode_tables)


def _encode(connection: apsw.Connection, table: Table[Any]) -> None:
    """Rewrite a plain table. Each row is deleted once it is copied, so the new table takes its pages."""
    layout = layout_of(table)
    total = connection.execute(f'select count(*) from "{table.name}"').get
    for index in table.indexes:
        connection.execute(f'drop index if exists "{index.name}"')
    connection.execute(";".join([f'alter table "{table.name}" rename to plain', *layout.create()]))
    first = f"plain order by rowid limit {_ROWS_AT_ONCE}"
    move = f"{layout.insert_from(first)}; delete from plain where rowid in (select rowid from {first})"
    for done in range(0, total, _ROWS_AT_ONCE):
        if done % _ROWS_BETWEEN_REPORTS == 0:
            logger.info("migrating the table %s: %d of %d rows are done", table.name, done, total)
        connection.execute(move)
    connection.execute("drop table plain")
