"""The operator's commands. Each opens the database as a reader, so it is safe beside a live owner."""

import json
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from datetime import UTC, datetime
from functools import wraps
from pathlib import Path
from typing import Any

import click
import trio
from rich.console import Console

from coordinator_storage import CoordinatorError, Store, open_store
from coordinator_storage.environment import Environment

from . import views
from .endless import until_dismissed
from .terminal import Columns, Report, inert, print_line, print_rows

_ROWS_IN_A_TABLE = 1000
_UNIT_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}

_limit = click.option(
    "--limit", type=click.IntRange(min=1), default=100, show_default=True, help="The most rows to print."
)
_all = click.option("--all", "is_unlimited", is_flag=True, help="Print every row, whatever --limit says.")
_after = click.option("--after", type=click.IntRange(min=0), metavar="OFFSET", help="Start after this entry.")
_kinds = click.option(
    "--kind", "kinds", multiple=True, type=click.Choice(["input", "note", "summary", "settlement"])
)


def _epoch_ms(_context: click.Context, _option: click.Parameter, text: str | None) -> int:
    """The moment that is `90m` ago, or that an ISO 8601 text names. Like all that we print, it is in UTC."""
    if text is None:
        return 0
    if (ago := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([a-z]+)", text)) and ago[2] in _UNIT_SECONDS:
        return max(0, Environment().now_ms() - round(float(ago[1]) * _UNIT_SECONDS[ago[2]] * 1000))
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise click.BadParameter(
            f"{text!r:.60} is neither an age, like 30m, 1h or 7d, nor a time, like 2026-01-31T09:00"
        ) from None
    return max(0, round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000))


def _reading(command: Callable[..., Awaitable[int | None]]) -> click.Command:
    """Make a command of `async def command(store, as_json, ...)`, which may return an exit status."""

    async def run(database: str, namespace: str | None, options: dict[str, Any]) -> int | None:
        async with open_store(database, read_only=True, namespace=namespace) as store:
            return await command(store, **options)

    @click.command()
    @click.argument("database")
    @click.option("--namespace", metavar="NAME", help="The namespace, if DATABASE is a postgresql:// URL.")
    @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    @wraps(command)
    def invoke(database: str, namespace: str | None, **options: Any) -> None:
        if database == ":memory:":
            raise click.ClickException('":memory:" is private to its process; name a file or a URL')
        try:
            exit_status = trio.run(run, database, namespace, options)
        except CoordinatorError as error:
            raise click.ClickException(inert(error)) from None
        except (ValueError, KeyError, TypeError) as error:
            advice = "`coordinator check` tells whether the database is damaged"
            raise click.ClickException(
                inert(f"a stored row cannot be read ({error!r:.200}); {advice}")
            ) from error
        click.get_current_context().exit(exit_status or 0)

    return invoke


def _print(report: Report, as_json: bool, view: Callable[[Report], None]) -> None:
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        view(report)


async def _print_all(
    reports: AsyncGenerator[Report, None], as_json: bool, columns: Columns, limit: int | None
) -> None:
    """Print as the rows come: one JSON array with a row to a line, or tables of a bounded length."""
    count, has_more, table = 0, False, list[list[object]]()
    async with aclosing(reports):
        async for report in reports:
            if has_more := count == limit:
                break
            if as_json:
                click.echo(f"{',' if count else '['}\n{json.dumps(report)}", nl=False)
            else:
                table.append([cell(report) for cell in columns.values()])
            count += 1
            if len(table) == _ROWS_IN_A_TABLE:
                print_rows(list(columns), table)
                table.clear()
    if as_json:
        click.echo("\n]" if count else "[]")
    elif count:
        print_rows(list(columns), table)
    else:
        click.echo("None.")
    if has_more:
        click.echo(f"There are more than these {count:,}; use --limit or --all.", err=True)


@_reading
async def status(store: Store, as_json: bool) -> None:
    """Show whether an owner is alive, recent failures, and all unfinished work."""
    _print(await store.inspector.status(), as_json, views.print_status)


@_reading
@click.option("--agent", metavar="NAME", help="Only this agent's sessions.")
@click.option("--busy", is_flag=True, help="Only sessions with unsettled work.")
@_limit
@_all
async def sessions(
    store: Store, as_json: bool, agent: str | None, busy: bool, limit: int, is_unlimited: bool
) -> None:
    """List the sessions, and what each is doing."""
    reports = store.inspector.sessions(agent=agent, busy=busy)
    await _print_all(reports, as_json, views.SESSIONS, None if is_unlimited else limit)


@_reading
@click.argument("id")
async def show(store: Store, as_json: bool, id: str) -> None:
    """Explain a session, a submission or an outbox item.

    ID is a session, like chat/alice or agent:chat:alice:default, or the id of a submission, a
    question or an item of the outbox. The first characters of an id will do.
    """
    _print(await store.inspector.describe(id), as_json, views.print_description)


@_reading
@click.argument("session")
@_after
@_kinds
@_limit
@_all
async def history(
    store: Store,
    as_json: bool,
    session: str,
    after: int | None,
    kinds: tuple[str, ...],
    limit: int,
    is_unlimited: bool,
) -> None:
    """Print a session's newest entries, oldest first.

    SESSION is like chat/alice or agent:chat:alice:default, or is any id of that session's that `show` takes.
    """
    key = (await store.inspector.resolve(session))["session_key"]
    entries = store.inspector.history(
        key, after=after, kinds=kinds or None, limit=None if is_unlimited else limit
    )
    await _print_all(entries, as_json, views.ENTRIES, None)


@_reading
@click.argument("session", required=False)
@_after
@_kinds
async def tail(
    store: Store, as_json: bool, session: str | None, after: int | None, kinds: tuple[str, ...]
) -> None:
    """Follow the new entries of one session, or of all, until Ctrl-C.

    SESSION is named as for `history`, and need not exist yet. With --json, each line is one entry.
    """

    def notify(text: str) -> None:
        click.echo(inert(f"{text[0].upper()}{text[1:]}"), err=True)

    with until_dismissed():
        key = None
        if session is not None:
            key = (await store.inspector.resolve(session, must_exist=False))["session_key"]
        entries = store.inspector.tail(key, after=after, kinds=kinds or None, on_notice=notify)
        async with aclosing(entries):
            async for entry in entries:
                if as_json:
                    click.echo(json.dumps(entry))
                else:
                    views.print_entry(entry)


@_reading
@click.option(
    "--since", callback=_epoch_ms, metavar="WHEN", help="An age, like 30m, 1h or 7d, or a time in UTC."
)
@click.option("--agent", metavar="NAME", help="Only this agent's.")
@click.option("--aborted", is_flag=True, help="List the aborted ones instead.")
@_limit
@_all
async def failures(
    store: Store,
    as_json: bool,
    since: int,
    agent: str | None,
    aborted: bool,
    limit: int,
    is_unlimited: bool,
) -> None:
    """List the submissions that failed, newest first.

    A message that joined a turn failed with it, and one retry serves both.
    """
    reports = store.inspector.failures(since=since, agent=agent, aborted=aborted)
    await _print_all(reports, as_json, views.FAILURES, None if is_unlimited else limit)


@_reading
@click.option("--agent", metavar="NAME", help="Only this agent's.")
@_limit
@_all
async def schedules(store: Store, as_json: bool, agent: str | None, limit: int, is_unlimited: bool) -> None:
    """List the schedules, with the next run and the last of each."""
    reports = store.inspector.schedules(agent=agent)
    await _print_all(reports, as_json, views.SCHEDULES, None if is_unlimited else limit)


@_reading
@click.option("--dead", is_flag=True, help="Only the items that were given up.")
@_limit
@_all
async def outbox(store: Store, as_json: bool, dead: bool, limit: int, is_unlimited: bool) -> None:
    """List the replies that have not been delivered, and why."""
    await _print_all(store.inspector.outbox(dead=dead), as_json, views.ITEMS, None if is_unlimited else limit)


@_reading
@click.option("--full", is_flag=True, help="Make SQLite's own check however large the file: one long read.")
async def check(store: Store, as_json: bool, full: bool) -> int:
    """Check integrity and invariants. Exits with 1 on a finding."""
    with Console(stderr=True).status("Checking") as spinner:

        def show_progress(rows: int) -> None:
            spinner.update(f"Checked {rows:,} rows")

        report = await store.inspector.check(full=full, on_progress=show_progress)
    _print(report, as_json, views.print_check)
    return 0 if report["ok"] else 1


@_reading
@click.argument("target")
async def backup(store: Store, as_json: bool, target: str) -> None:
    """Write a consistent copy to the new SQLite file TARGET."""
    await store.backup(target)
    report = {"path": target, "bytes": Path(target).stat().st_size}
    _print(report, as_json, lambda _: print_line(f"Wrote {report['bytes']:,} bytes to {target}."))


COMMANDS = (status, sessions, show, history, tail, failures, schedules, outbox, check, backup)
