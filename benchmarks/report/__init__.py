"""From results to the marked regions of a page."""

import re
from collections.abc import Iterable

from ..results import Results
from ..sections import SECTIONS
from .tables import BY_SECTION, machines
from .targets import targets_tables

_GROWTH = ("scaling", "parked", "schedules", "names", "aged", "console", "sharing", "soak")


def _not_measured(sections: Iterable[str]) -> str:
    listed = ", ".join(sections)
    return f"\n\nNot measured: {listed}." if listed else ""


def render(measured: dict[str, Results]) -> dict[str, str]:
    """The Markdown of each region, by its name."""
    regions = {name: show(measured[name]) for name, show in BY_SECTION.items() if name in measured}
    if growth := [f"- {regions.pop(name)}" for name in _GROWTH if name in regions]:
        regions["growth"] = "\n".join(growth)
    machine = machines(measured) + _not_measured(name for name in SECTIONS if name not in measured)
    return {**regions, "targets": targets_tables(measured), "machine": machine}


def rewrite(page: str, regions: dict[str, str]) -> str:
    """Fill each `<!-- begin NAME -->` ... `<!-- end -->`. One with no results is never left stale."""

    def fill(match: re.Match[str]) -> str:
        return f"<!-- begin {match[1]} -->\n\n{regions.get(match[1], 'Not measured.')}\n\n<!-- end -->"

    return re.sub(r"<!-- begin ([\w-]+) -->.*?<!-- end -->", fill, page, flags=re.S)
