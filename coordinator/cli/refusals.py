"""Errors that a command reports in one line, wherever in a group of tasks they were raised."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from coordinator_storage.errors import first_leaf

from .terminal import inert


@contextmanager
def reporting(*kinds: type[Exception]) -> Iterator[None]:
    """It raises outside `except*`, which before Python 3.11.4 would put the new error in a group."""
    try:
        yield
    except* kinds as group:
        error = first_leaf(group)
    else:
        return
    raise click.ClickException(inert(error)) from None
