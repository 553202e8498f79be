"""A file with a long past: a thousand real turns, copied in SQL under new ids, sessions and times."""

import os
from contextlib import closing
from pathlib import Path

import apsw
import trio

from coordinator import Agent, open_coordinator
from coordinator.cli.bench.echo import echo, run_client
from coordinator.cli.bench.tally import Tally
from coordinator_storage.journal.sqlite.layout import layout_of
from coordinator_storage.schema import SCHEMA
from coordinator_storage.submissions.tables import COUNTERS

from ..contenders import ours
from ..trial import Figures
from .checks import require

_SESSIONS = 100
_TURNS_EACH = 10
TEMPLATE_TURNS = _SESSIONS * _TURNS_EACH
_TICK_MS = 4295  # An id begins with eight hex digits of time, which count in units of 2**32 ns.


def session_id(copy: int, number: int) -> str:
    return f"copy{copy:06}-{number}"


def spread_ids(copies: int) -> list[str]:
    """A hundred sessions, from all over the file."""
    return [session_id(number * copies // _SESSIONS, number) for number in range(_SESSIONS)]


async def _run_turns(path: Path, sessions: int, copy: int = 0) -> None:
    async with open_coordinator(path, agents=[Agent("echo", echo)]) as hub, trio.open_nursery() as nursery:
        for number in range(sessions):
            tally = Tally(count=_TURNS_EACH, first=number * _TURNS_EACH)
            nursery.start_soon(
                run_client, hub, hub.session("echo", session_id(copy, number)), tally, 200, False
            )


def _copied(column: str) -> str:
    """The SQL for this column in copy number `:copy`, which is `:age` ticks older than the template."""
    renamed = f"""replace("{column}", 'copy000000', printf('copy%06d', :copy))"""
    if column == "submission_id":
        return "older(submission_id, :age)"
    if column == "sequence":
        return f"sequence + :copy * {TEMPLATE_TURNS}"
    if column.endswith("_at"):
        return f'iif("{column}", "{column}" - :age * {_TICK_MS}, "{column}")'
    return renamed if column in ("session_key", "id") else f'"{column}"'


def _multiply(template: Path, path: Path, copies: int) -> None:
    with closing(apsw.Connection(str(path))) as file:
        file.create_scalar_function("older", lambda id, age: f"{int(id[:8], 16) - age:08x}{id[8:]}")
        file.execute("pragma journal_mode=off; pragma synchronous=off; pragma cache_size=-65536").fetchall()
        file.execute("attach ? as template", (str(template),))
        statements = []
        for table in SCHEMA.tables:
            if table is not COUNTERS:
                values = ", ".join(f'{_copied(name)} as "{name}"' for name in table.names)
                statements.append(
                    layout_of(table).insert_from(f'(select {values} from template."{table.name}")')
                )
        with file:
            for copy in range(copies):
                file.execute(";".join(statements), {"copy": copy, "age": copies - copy})
            file.execute("insert into main.counters select name, value * ? from template.counters", (copies,))
        settled = file.execute("select count(*) from main.submissions where settled_at is not null").get
        require(settled, copies * TEMPLATE_TURNS, "the settled rows")
    with path.open("rb") as written:
        os.fsync(written.fileno())


async def _check_copies(path: Path, copies: int) -> None:
    async with open_coordinator(path, agents=[Agent("echo", echo)]) as hub:
        for id in spread_ids(copies):
            inputs = await hub.session("echo", id).history(kinds=["input"])
            require(len(inputs), _TURNS_EACH, "the inputs of a copied session")
            submission = await hub.get(inputs[0].submission_id)
            require(submission.result, submission.input.message.body, "a copied echo")


def fill(folder: Path, database: str, copies: int) -> Figures:
    path = Path(database)
    trio.run(_run_turns, folder / "template.db", _SESSIONS)
    trio.run(_run_turns, path, 0)
    _multiply(folder / "template.db", path, copies)
    trio.run(_check_copies, path, copies)
    return {"turns": copies * TEMPLATE_TURNS, "file_mib": path.stat().st_size / 2**20}


def size(folder: Path, copies: int) -> Figures:
    """What real turns add to a file. Copied rows arrive in another order, and fill pages differently."""
    empty, full, turns = folder / "empty.db", folder / "full.db", copies * TEMPLATE_TURNS
    trio.run(_run_turns, empty, 0)
    for copy in range(copies):
        trio.run(_run_turns, full, _SESSIONS, copy)
    return {"turns": turns, "file_mib": (full.stat().st_size - empty.stat().st_size) / 2**20}


def create(folder: Path, database: str) -> Figures:
    """An empty file that has its tables, so that the time to open it does not include making them."""
    trio.run(_run_turns, Path(database), 0)
    return {}


def measure(folder: Path, database: str, copies: int, seconds: float) -> Figures:
    return ours.measure(folder, "sessions-100", seconds, database=database, ids=spread_ids(copies))
