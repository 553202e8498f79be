"""The floor: the least that any SQLite design must write for a turn, with nothing around it.

A turn is one insert, two updates and two history inserts, under three indexes. There is no
event loop, no JSON, no handler and no reading, and each batch is one synced commit.
"""

from contextlib import closing
from itertools import islice
from time import perf_counter
from typing import Any

import apsw

from .tally import Tally, body_of

_BATCH_TURNS = 256
_BATCH_BYTES = 16 * 2**20

_SCHEMA = """
    create table submissions (
        sequence integer primary key, session text, status text, body text, result text
    );
    create table history (session text, position integer, kind text, sequence integer);
    create index submissions_by_session on submissions (session, sequence);
    create index submissions_unsettled on submissions (session, sequence) where status != 'settled';
    create index history_by_session on history (session, position);
"""
_STATEMENTS = (
    "insert into submissions values (?1, ?2, 'queued', ?3, null)",
    "update submissions set status = 'running' where sequence = ?1",
    "insert into history values (?2, 2 * ?1, 'input', ?1)",
    "update submissions set status = 'settled', result = ?3 where sequence = ?1",
    "insert into history values (?2, 2 * ?1 + 1, 'settlement', ?1)",
)
_PARAMETERS = (3, 1, 2, 3, 2)


def measure_floor(path: str, tally: Tally, *, sessions: int, payload_bytes: int) -> dict[str, Any]:
    """Write the tally's turns to a new database, and return the settings that SQLite reports."""
    batch_turns = max(1, min(_BATCH_TURNS, _BATCH_BYTES // payload_bytes))
    with closing(apsw.Connection(path)) as connection:
        connection.pragma("journal_mode", "wal")
        connection.pragma("synchronous", "full")
        connection.pragma("fullfsync", "on")
        connection.execute(_SCHEMA)
        while numbers := list(islice(iter(tally.take, None), batch_turns)):
            sent_at = perf_counter()
            rows = [(n, f"session-{n % sessions}", body_of(n, payload_bytes)) for n in numbers]
            with connection:
                for sql, size in zip(_STATEMENTS, _PARAMETERS, strict=True):
                    connection.executemany(sql, [row[:size] for row in rows])
            for _, _, body in rows:
                tally.record(sent_at, body, body)
        (settled,) = connection.execute("select count(*) from submissions where result = body").fetchall()[0]
        if settled != tally.taken:
            raise RuntimeError(f"the floor wrote {settled} of its {tally.taken} turns")
        return {name: connection.pragma(name) for name in ("journal_mode", "synchronous")}
