"""The outbox's rows. An item is written in the commit that causes it, and deleted once delivered."""

from typing import Any

from ..journal import Index, Query, Row, Table


class ItemRow(Row):
    item_id: str
    sequence: int
    kind: str
    """It picks the deliverer: `reply` for a sink, anything else for work inside the coordinator."""
    lane: str
    """The items of one lane are delivered in order, and lanes do not hold each other up."""
    sink: str | None
    session_key: str
    submission_id: str | None
    created_at: int
    attempt: int = 0
    put_off_at: int = 0
    due_at: int = 0
    claimed_at: int | None = None
    """Set while an at-most-once delivery is under way."""
    failing_since: int | None = None
    dead_at: int | None = None
    last_error: str | None = None
    tenant: str | None = None


class ItemBodyRow(Row):
    """Kept apart, so that a retry does not rewrite it."""

    item_id: str
    body: str


class SinkPauseRow(Row):
    """A sink has asked that none of its routes be tried for a while."""

    sink: str
    paused_at: int
    until: int


ITEMS = Table(
    "debts",
    ItemRow,
    stored_as={"item_id": "debt_id"},
    indexes=[
        Index("debts_pending", ("sequence",), where=("dead_at", "is", None)),
        Index("debts_dead", ("sequence",), where=("dead_at", "is not", None)),
    ],
)
ITEM_BODIES = Table("debt_bodies", ItemBodyRow, large=True, stored_as={"item_id": "debt_id"})
SINK_PAUSES = Table("sink_pauses", SinkPauseRow)

TABLES = (ITEMS, ITEM_BODIES, SINK_PAUSES)

TO_FORMAT_2: list[str | Table[Any]] = [SINK_PAUSES, "alter table debts add column tenant text"]


def pending() -> Query[ItemRow]:
    return Query(ITEMS, [("dead_at", "is", None)], ("sequence",), index="debts_pending")


def dead() -> Query[ItemRow]:
    return Query(ITEMS, [("dead_at", "is not", None)], ("sequence",), index="debts_dead")
