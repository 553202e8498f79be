"""Printing reports. All text passes through `inert`, so nothing that a user wrote acts on the terminal."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, TypeAlias

import click
from rich.cells import cell_len

Report: TypeAlias = Mapping[str, Any]
Columns: TypeAlias = Mapping[str, Callable[[Report], object]]

_PREVIEW_CHARACTERS = 200


def inert(value: object) -> str:
    """Spell out every character that is not printable: controls, line breaks and direction overrides."""
    text = "-" if value is None else str(value)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def preview(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) <= _PREVIEW_CHARACTERS:
        return text
    return f"{text[:_PREVIEW_CHARACTERS]}... ({len(text):,} characters)"


def moment(epoch_ms: int | None) -> str | None:
    if epoch_ms is None:
        return None
    try:
        return f"{datetime.fromtimestamp(epoch_ms // 1000, UTC):%Y-%m-%d %H:%M:%S}Z"
    except (OverflowError, ValueError):
        return "never"


def print_line(text: str, **style: Any) -> None:
    click.secho(inert(text), **style)


def print_heading(title: str) -> None:
    click.echo()
    print_line(title, bold=True)


def print_fields(fields: Mapping[str, object]) -> None:
    """A name and a value to a line, leaving out what is `None`."""
    _print_aligned([(name, value) for name, value in fields.items() if value is not None], has_header=False)


def print_table(columns: Columns, reports: Sequence[Report], *, title: str | None = None) -> None:
    if reports and title is not None:
        print_heading(title)
    print_rows(list(columns), [[cell(report) for cell in columns.values()] for report in reports])


def print_rows(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Nothing is wrapped or cut to fit, so that every id can be copied and every line found by grep."""
    if rows:
        _print_aligned([header, *rows], has_header=True)


def _print_aligned(rows: Iterable[Sequence[object]], *, has_header: bool) -> None:
    cells = [list(map(inert, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        line = "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        )
        click.secho(line.rstrip(), dim=(has_header and number == 0) or None)
