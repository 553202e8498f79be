"""Numbers and tables as the page shows them."""

import math
import statistics
from collections.abc import Iterable, Sequence


def number(value: float) -> str:
    """A count in full, and anything else to three significant digits."""
    if isinstance(value, int) or not value:
        return f"{value:,.0f}"
    decimals = 2 - math.floor(math.log10(abs(value)))
    return f"{round(value, decimals):,.{max(0, decimals)}f}"


def spread(values: Sequence[float]) -> str:
    """The median, and the range if there is one."""
    if not values:
        return "n/a"
    median = number(statistics.median(values))
    return median if len(values) == 1 else f"{median} ({number(min(values))} to {number(max(values))})"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
