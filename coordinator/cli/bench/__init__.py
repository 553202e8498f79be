"""`coordinator bench`."""

import json
import secrets
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import apsw
import click
import trio
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from coordinator import Agent, CoordinatorError, open_coordinator

from ..refusals import reporting
from .echo import echo, run_client
from .floor import measure_floor
from .tally import Tally, WrongEcho

_REDRAW_SECONDS = 0.5


@click.command()
@click.option(
    "--sessions",
    type=click.IntRange(1, 100_000),
    default=100,
    show_default=True,
    help="Each has one client, with one message in flight.",
)
@click.option(
    "--count", type=click.IntRange(1, 10_000_000), default=10_000, show_default=True, help="Turns in all."
)
@click.option(
    "--payload-size",
    type=click.IntRange(1, 8 * 2**20),
    default=200,
    show_default=True,
    metavar="BYTES",
    help="The size of each message, and of its echo.",
)
@click.option("--keys", is_flag=True, help="Give every message an idempotency key.")
@click.option(
    "--database",
    metavar="DATABASE",
    help="A new file, :memory:, or a postgresql:// URL, which gets a new namespace. It is kept."
    "  [default: a temporary file]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def bench(
    sessions: int, count: int, payload_size: int, keys: bool, database: str | None, as_json: bool
) -> None:
    """Measure durable turns per second, and their latency, with an echo handler.

    The floor is bare SQLite writing the rows of as many turns, 256 to a commit, on the same disk
    (for Postgres, in a temporary folder).
    """
    sessions = min(sessions, count)
    namespace = f"bench_{secrets.token_hex(4)}" if database and "://" in database else None
    parent = None if database in (None, ":memory:") or namespace else _folder_of_new_file(Path(str(database)))
    with (
        reporting(CoordinatorError, WrongEcho, OSError, apsw.Error),
        tempfile.TemporaryDirectory(prefix="bench-", dir=parent) as folder,
    ):
        database = database or str(Path(folder, "bench.db"))
        figures = _measure(database, namespace, sessions, count, payload_size, keys)
        floor = Tally(count)
        floor_path = database if database == ":memory:" else str(Path(folder, "floor.db"))
        measure_floor(floor_path, floor, sessions=sessions, payload_bytes=payload_size)
    floor_rate = floor.summary()["turns_per_second"]
    figures |= {
        "floor_turns_per_second": floor_rate,
        "share_of_floor": figures["turns_per_second"] / floor_rate,
        "sessions": sessions,
        "payload_bytes": payload_size,
        "keys": keys,
        "namespace": namespace,
    }
    click.echo(json.dumps(figures) if as_json else _describe(figures))


def _folder_of_new_file(path: Path) -> Path:
    if not path.parent.is_dir():
        raise click.ClickException("the database's folder does not exist; create it first")
    if path.exists() and (path.is_dir() or path.stat().st_size):
        raise click.ClickException(f"{path} exists already, and the benchmark would fill it; name a new file")
    return path.parent


def _measure(
    database: str, namespace: str | None, sessions: int, count: int, payload_bytes: int, keys: bool
) -> dict[str, Any]:
    tally = Tally(count)

    async def run(redraw: Callable[[], None]) -> int:
        async with open_coordinator(database, agents=[Agent("echo", echo)], namespace=namespace) as hub:
            commits_before = hub.statistics().commits
            async with trio.open_nursery() as nursery:
                for number in range(sessions):
                    nursery.start_soon(
                        run_client, hub, hub.session("echo", str(number)), tally, payload_bytes, keys
                    )
                while len(tally.latencies) < count:
                    redraw()
                    await trio.sleep(_REDRAW_SECONDS)
            return hub.statistics().commits - commits_before

    # A bar that redraws itself does so from a thread, which would compete for the GIL.
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
        bar = progress.add_task("Running turns", total=count)
        commits = trio.run(run, lambda: progress.update(bar, completed=len(tally.latencies), refresh=True))
    return {**tally.summary(), "commits_per_turn": commits / count}


def _describe(figures: dict[str, Any]) -> str:
    lines = [
        "turns       {turns:,} of {payload_bytes:,} bytes on {sessions:,} sessions, in {seconds:.2f} s",
        "throughput  {turns_per_second:,.0f} turns/s",
        "latency     p50 {p50_ms:.2f} ms, p99 {p99_ms:.2f} ms",
        "commits     {commits_per_turn:.3f} for each turn",
        "floor       {floor_turns_per_second:,.0f} turns/s, of which this is {share_of_floor:.0%}",
    ]
    if figures["namespace"]:
        lines.append("clean up    drop schema coordinator_{namespace} cascade")
    return "\n".join(lines).format(**figures)
