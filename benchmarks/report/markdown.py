"""Numbers and tables as the page shows them."""

import math
import statistics
from collections.abc import Iterable, Sequence


def number(value: float) -> str:
    """A count in full, and anything else to three significant digits."""
    if isinstance(value, int) or not value:
        return f"{value:,.0f}"
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.{max(0, 2 - math.floor(math.log10(abs(rounded))))}f}"


def spread(values: Sequence[float]) -> str:
    """The median, and the range if there is one."""
    if not values:
        return "n/a"
    median, least, most = (number(pick(values)) for pick in (statistics.median, min, max))
    return median if len(values) == 1 else f"{median} ({least}\N{EN DASH}{most})"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Nothing, if there are no rows."""
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if lines[1:] else ""
