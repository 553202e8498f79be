"""From results to the marked regions of a page."""

import re

from ..results import Results
from .tables import BY_SECTION, machines
from .targets import targets_table


def render(measured: dict[str, Results]) -> dict[str, str]:
    """The Markdown of each region, by its name."""
    regions = {name: BY_SECTION[name](results) for name, results in measured.items()}
    return {**regions, "targets": targets_table(measured), "machine": machines(measured)}


def rewrite(page: str, regions: dict[str, str]) -> str:
    """Fill each `<!-- begin NAME -->` ... `<!-- end -->`. One with no results is never left stale."""

    def fill(match: re.Match[str]) -> str:
        return f"<!-- begin {match[1]} -->\n\n{regions.get(match[1], 'Not measured.')}\n\n<!-- end -->"

    return re.sub(r"<!-- begin ([\w-]+) -->.*?<!-- end -->", fill, page, flags=re.S)
