"""Checking every row beside a live owner.

The walk crosses the owner's commits, so an expectation that fails in it is only a suspicion. It becomes
a finding if it fails again when the row and all that it refers to are read in one snapshot.
"""

from collections.abc import Callable
from itertools import islice
from typing import Any

from ..errors import Unavailable
from ..journal import Journal, JournalSource, Lookup, Query, Table
from ..schema import SCHEMA
from .invariants import EXPECTATIONS, Expectation
from .paging import LARGE_ROWS_IN_A_PAGE, Report, pages

MOST_FINDINGS = 100
SHORT_READ_BYTES = 128 * 2**20
"""The database's own check cannot be cut into pages, so past this size it is made only on request."""

_CONFIRMATIONS = 5
_ROW_BYTES = 64


def _expected_of(table: Table[Any], row: object) -> list[Expectation]:
    return list(EXPECTATIONS[table](row)) if table in EXPECTATIONS else []


def _broken(expected: list[Expectation], answers: list[list[Any]]) -> list[Expectation]:
    found = iter(answers)
    return [one for one in expected if not one.holds(*islice(found, len(one.reads)))]


async def _suspects(journal: Journal, table: Table[Any], page: list[Any]) -> list[Any]:
    expected = [_expected_of(table, row) for row in page]
    reads = [read for of_row in expected for one in of_row for read in one.reads]
    answers = iter(await journal.read(*reads) if reads else ())
    return [
        row
        for row, of_row in zip(page, expected, strict=True)
        if _broken(of_row, list(islice(answers, sum(len(one.reads) for one in of_row))))
    ]


async def _confirm(journal: Journal, table: Table[Any], row: object) -> list[Report]:
    key = table.pack(row)[: table.key_size]
    for _ in range(_CONFIRMATIONS):
        expected = _expected_of(table, row)
        again, *answers = await journal.read(
            Lookup(table, key), *(read for one in expected for read in one.reads)
        )
        if not again:
            break
        if table.pack(again[0]) == table.pack(row):
            return [
                {
                    "invariant": one.invariant,
                    "table": table.name,
                    "key": list(key),
                    "problem": one.problem,
                }
                for one in _broken(expected, answers)
            ]
        row = again[0]
    return []


def _damage(problem: str) -> Report:
    return {"invariant": "storage", "table": None, "key": [], "problem": problem}


class Checker:
    def __init__(self, source: JournalSource, on_progress: Callable[[int], object] | None) -> None:
        self._source = source
        self._on_progress = on_progress
        self._findings: list[Report] = []
        self._rows = 0
        self._bytes = 0

    async def run(self, *, full: bool) -> Report:
        journal = await self._source()
        try:
            for table in SCHEMA.tables:
                await self._walk(journal, table)
        except UnicodeDecodeError:
            self._findings.append(_damage(f"the table {table.name} holds text that is not UTF-8"))
        except (Unavailable, TypeError, ValueError):
            # Damaged pages give rows of any shape. If the pages are sound, the fault lies elsewhere.
            if not await self._check_storage():
                raise
            return self._report(storage_checked=True)
        storage_checked = full or self._bytes <= SHORT_READ_BYTES
        if storage_checked:
            await self._check_storage()
        return self._report(storage_checked=storage_checked)

    async def _walk(self, journal: Journal, table: Table[Any]) -> None:
        size = LARGE_ROWS_IN_A_PAGE if table.large else None
        async for page in pages(journal, Query(table, order=table.key), size):
            if len(self._findings) > MOST_FINDINGS:
                return
            for row in await _suspects(journal, table, page):
                self._findings += await _confirm(journal, table, row)
            self._rows += len(page)
            self._bytes += _ROW_BYTES * len(page)
            self._bytes += sum(len(value) for row in page for value in table.pack(row) if type(value) is str)
            if self._on_progress is not None:
                self._on_progress(self._rows)

    async def _check_storage(self) -> bool:
        """Say whether the database has complaints. They go first, since they may explain the rest."""
        complaints = await (await self._source()).backend.check_integrity()
        self._findings[:0] = map(_damage, complaints)
        return bool(complaints)

    def _report(self, *, storage_checked: bool) -> Report:
        return {
            "ok": not self._findings,
            "rows": self._rows,
            "storage_checked": storage_checked,
            "findings": self._findings[:MOST_FINDINGS],
            "more_findings": len(self._findings) > MOST_FINDINGS,
        }
