"""The store-wide order of admissions."""

from ..journal import Journal, Transaction
from .tables import COUNTERS, CounterRow


class Sequence:
    """Hands out rising numbers. The last is stored by itself, so that deletes never free one."""

    def __init__(self, last: int = 0) -> None:
        self._row = CounterRow("sequence", last)

    @classmethod
    async def load(cls, journal: Journal) -> "Sequence":
        row = await journal.get(COUNTERS, "sequence")
        return cls(row.value if row else 0)

    def next(self, transaction: Transaction) -> int:
        self._row.value += 1
        transaction.put(COUNTERS, self._row)
        return self._row.value
