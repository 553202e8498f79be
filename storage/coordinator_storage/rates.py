"""How the uses of a rate, and a pause of one, are stored."""

from .journal import Row, Table


class RateUseRow(Row):
    """One try of a step, or one delivery. It is stored before that may start, and deleted once it is old."""

    sequence: int
    rate: str
    cost: int
    started_at: int | None = None


class RatePauseRow(Row):
    rate: str
    paused_at: int
    until: int


RATE_USES = Table("rate_uses", RateUseRow)
RATE_PAUSES = Table("rate_pauses", RatePauseRow)

TABLES = (RATE_USES, RATE_PAUSES)
