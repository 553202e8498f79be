"""The demo's script, and what the user sees of it."""

import json
import signal
import tempfile
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click
import trio
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from ..console import port_option, run_until_signal
from .showroom import open_daemon, show
from .tally import Tally, count_up, read_recorded_steps

_FIRST_MESSAGES = {"alice": "asyncio", "bob": "email", "carol": "multiprocessing", "dave": "xml"}
_FOLLOW_UPS = {"alice": "json", "bob": "http", "carol": "logging"}
_LAST_MESSAGE = {"dave": "urllib"}
_STEPS_BEFORE_FOLLOW_UPS = 14
_STEPS_BEFORE_THE_KILL = 38
_PATIENCE_SECONDS = 60.0


class Stage:
    """It shows the daemon's events as they come, and remembers what the tally needs."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._bars = {user: progress.add_task(user, total=None, note="") for user in _FIRST_MESSAGES}
        self._replayed: Counter[str] = Counter()
        self._joined: set[str] = set()
        self.seen: Counter[str] = Counter()
        self.acknowledged: dict[str, list[str]] = {}
        self.recorded: dict[str, set[str]] = {}
        self.repeated_steps = 0

    def announce(self, text: str) -> None:
        self._progress.console.print(f"\n[bold]{text}")

    def say(self, text: str) -> None:
        self._progress.console.print(f"  {text}")

    def mark_all(self, note: str) -> None:
        for bar in self._bars.values():
            self._progress.update(bar, note=note)

    def show(self, event: dict[str, Any]) -> None:
        self.seen[event["event"]] += 1
        user = event["user"]
        who, bar = f"[cyan]{user:5}[/]", self._bars[user]
        match event:
            case {"event": "acknowledged", "duplicate": True}:
                self.say(f"{who} sends [bold]{event['package']}[/] again, and gets the first receipt back")
            case {"event": "acknowledged"}:
                self.acknowledged.setdefault(event["session_key"], []).append(event["submission_id"])
                self.say(f"{who} asks for [bold]{event['package']}[/]: acknowledged")
            case {"event": "started", "attempt": attempt} if attempt > 1:
                self.say(f"{who} [green]resumes[/] the turn, as attempt {attempt}")
            case {"event": "running", "file": file}:
                self.repeated_steps += file in self.recorded.get(user, ())
                self._progress.update(bar, note=file)
                if replayed := self._replayed.pop(user, 0):
                    self.say(f"{who} [green]replayed[/] {replayed} steps, and goes on with {file}")
            case {"event": "indexed" | "replayed", "done": done, "left": left}:
                self._replayed[user] += event["event"] == "replayed"
                self._progress.update(bar, completed=done, total=done + left)
            case {"event": "joined", "package": package} if package not in self._joined:
                self._joined.add(package)
                self.say(f"{who} has [bold]{package}[/] [magenta]join[/] the running turn")
            case {"event": "finished"}:
                self._progress.update(bar, note="[green]done")
                self.say(f"{who} is done: {event['definitions']:,} definitions in {event['files']} files")


class Daemon:
    def __init__(self, process: trio.Process, stage: Stage) -> None:
        if process.stdio is None:
            raise ValueError("the daemon needs pipes for its input and its output")
        self.process = process
        self._pipes = process.stdio
        self._stage = stage
        self._unfinished_line = b""

    async def _receive(self) -> bool:
        """Show the next events. Returns `False` once the daemon has no more."""
        try:
            with trio.fail_after(_PATIENCE_SECONDS):
                data = await self._pipes.receive_some()
        except trio.TooSlowError:
            raise click.ClickException(f"the daemon was silent for {_PATIENCE_SECONDS:.0f} s") from None
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        for line in lines:
            self._stage.show(json.loads(line))
        return bool(data)

    async def follow_until(self, event: str, count: int) -> None:
        while self._stage.seen[event] < count:
            if not await self._receive():
                raise click.ClickException(
                    f"the daemon exited early, with status {await self.process.wait()}"
                )

    async def send(self, messages: dict[str, str]) -> None:
        expected = self._stage.seen["acknowledged"] + len(messages)
        lines = [json.dumps({"user": user, "package": package}) + "\n" for user, package in messages.items()]
        await self._pipes.send_all("".join(lines).encode())
        await self.follow_until("acknowledged", expected)

    async def follow_to_its_end(self) -> int:
        await self._pipes.send_eof()
        while await self._receive():
            pass
        return await self.process.wait()


@asynccontextmanager
async def _open_daemon(database: Path, pace: float, stage: Stage) -> AsyncIterator[Daemon]:
    async with open_daemon("daemon", database, pace) as process:
        yield Daemon(process, stage)


async def _play(database: Path, pace: float, stage: Stage) -> None:
    async with _open_daemon(database, pace, stage) as daemon:
        stage.announce(f"1. A daemon (pid {daemon.process.pid}) indexes Python's library, a file to a step")
        await daemon.send(_FIRST_MESSAGES)
        await daemon.follow_until("indexed", _STEPS_BEFORE_FOLLOW_UPS)
        stage.announce("2. Follow-ups arrive in mid-turn")
        await daemon.send(_FOLLOW_UPS)
        await daemon.follow_until("indexed", _STEPS_BEFORE_THE_KILL)
        await daemon.send(_LAST_MESSAGE)
        daemon.process.send_signal(signal.SIGKILL)
        exit_status = await daemon.follow_to_its_end()
        stage.announce(f"[red]3. kill -9 {daemon.process.pid}")
    stage.mark_all("[red]killed")
    stage.recorded = await read_recorded_steps(database)
    steps = sum(map(len, stage.recorded.values()))
    stage.say(f"the daemon died of signal {-exit_status}, holding leases that last an hour")
    stage.say(f"the database has {len(stage.recorded)} unfinished turns, and {steps} recorded steps")
    await trio.sleep(5 * pace)
    async with _open_daemon(database, pace, stage) as daemon:
        stage.announce(f"4. A new daemon (pid {daemon.process.pid}) opens the same file")
        await daemon.send(_LAST_MESSAGE)
        if exit_status := await daemon.follow_to_its_end():
            stage.say(f"[red]the daemon exited with status {exit_status}")


def _tally_table(tally: Tally, stage: Stage) -> Table:
    def fault(count: int) -> str:
        return f"[bold {'red' if count else 'green'}]{count}"

    table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    table.add_column()
    table.add_column(justify="right")
    table.add_row("messages acknowledged", str(tally.acknowledged))
    table.add_row("completed", str(tally.completed))
    table.add_row("joined a running turn", str(tally.joined))
    table.add_row("turns resumed", str(tally.resumed))
    table.add_row("lost", fault(tally.lost))
    table.add_row("settled twice", fault(tally.settled_twice))
    table.add_row("out of order", fault(tally.reordered))
    table.add_row("recorded steps run again", fault(stage.repeated_steps))
    table.add_row("broken invariants", fault(tally.findings))
    return table


async def _run(database: Path, pace: float) -> bool:
    console = Console(highlight=False)
    columns = (
        TextColumn("  [cyan]{task.description}"),
        BarColumn(30),
        MofNCompleteColumn(),
        "{task.fields[note]}",
    )
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        stage = Stage(progress)
        await _play(database, pace, stage)
    tally = await count_up(database, stage.acknowledged)
    stage.announce("5. The tally, from the database")
    console.print(_tally_table(tally, stage))
    return tally.is_clean and not stage.repeated_steps


@click.command()
@click.option(
    "--keep", type=click.Path(path_type=Path), metavar="FILE", help="Use this new file, and keep it."
)
@click.option(
    "--pace",
    type=click.FloatRange(0.05, 5),
    default=0.45,
    show_default=True,
    metavar="SECONDS",
    help="How long each step pauses, so that it can be watched.",
)
@click.option(
    "--console", "has_console", is_flag=True, help="Run a lively daemon until Ctrl-C, with the web console."
)
@port_option
def demo(keep: Path | None, pace: float, has_console: bool, port: int) -> None:
    """Kill a daemon in mid-turn, and watch the next one finish.

    Exits with 1 if any message was lost, reordered or settled twice.
    """
    if keep is not None and (keep.exists() or not keep.parent.is_dir()):
        raise click.BadParameter("it must be a new file in a folder that exists", param_hint="--keep")
    if port and not has_console:
        raise click.UsageError("--port is the console's, so it needs --console")
    with tempfile.TemporaryDirectory() as folder:
        database = keep or Path(folder, "demo.db")
        if has_console:
            run_until_signal(partial(show, database, pace, port))
            return
        if not trio.run(_run, database, pace):
            raise click.ClickException("the tally shows a broken promise")
    click.echo("\nEvery acknowledged message was answered once, in order.")
