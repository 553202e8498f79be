"""Dropping old receipts and released names, a page to a commit."""

from typing import Any

from ..journal import Condition, Journal, Lookup, Query, Table
from .tables import DELIVERIES, HOLDS, LEASES, PAST_LEASES

_DAY_MS = 24 * 3_600_000
RECEIPTS_KEPT_MS = 30 * _DAY_MS
NAMES_KEPT_MS = 7 * _DAY_MS


async def prune_receipts(journal: Journal, before_us: int) -> int:
    """A claim without a receipt stays, and so does the receipt of a message that is still held."""
    order = ("receipted_us", "message_id")
    old: list[Condition] = [("receipted_us", "is not", None), ("receipted_us", "<", before_us)]
    query: Query[Any] = Query(DELIVERIES, old, order, index="deliveries_by_age", columns=order)
    page: list[Any] = []
    dropped = 0
    await journal.flush()
    while page := await journal.next_page(query, page):
        ids = [message_id for _, message_id in page]
        holds, *current = await journal.look(
            Query(HOLDS, [("message_id", "in", ids)], index="holds_by_id"),
            *(Lookup(DELIVERIES, (message_id,)) for message_id in ids),
        )
        held = {row.message_id for row in holds}
        tx = journal.begin()
        for row in (row for rows in current for row in rows):
            if row.message_id not in held and DELIVERIES.matches(DELIVERIES.pack(row), old):
                tx.delete(DELIVERIES, row.message_id)
        dropped += len(tx.changes)
        await journal.commit(tx)
    return dropped


async def prune_leases(journal: Journal, before_us: int) -> int:
    """A lease that is held stays."""
    past = await _prune_released(journal, PAST_LEASES, "past_leases_released", before_us)
    return past + await _prune_released(journal, LEASES, "leases_released", before_us)


async def _prune_released(journal: Journal, table: Table[Any], index: str, before_us: int) -> int:
    old: list[Condition] = [("released_us", "is not", None), ("released_us", "<", before_us)]
    query = Query(table, old, limit=journal.environment.tuning.page_rows, index=index, columns=table.key)
    dropped = 0
    await journal.flush()
    while keys := await journal.select(query):
        current = await journal.look(*(Lookup(table, tuple(key)) for key in keys))
        tx = journal.begin()
        for key, rows in zip(keys, current, strict=True):
            if rows and table.matches(table.pack(rows[0]), old):
                tx.delete(table, *key)
        dropped += len(tx.changes)
        await journal.commit(tx)
    return dropped


async def prune_directory(journal: Journal) -> None:
    now = journal.environment.now_ms()
    await prune_receipts(journal, (now - RECEIPTS_KEPT_MS) * 1000)
    await prune_leases(journal, (now - NAMES_KEPT_MS) * 1000)
