"""One database: daemons that are killed, two that finish their work, and then the audit."""

import json
import multiprocessing
import signal
import subprocess
import sys
import time
from pathlib import Path

import trio

from coordinator_storage import open_store

from ..postgres_server import execute
from . import daemon
from .witness import Violation, Witness, require

_MOST_EVENTS = 800
_SILENCE_SECONDS, _FINISHING_SECONDS = 60, 180

# A fork of a process that has done the imports starts in milliseconds, and has no other state.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([f"{__package__}.preload"])


def play_round(database, folder, kills, source, plant=None):
    """Return what was exercised, or raise `Violation`. Each daemon first calls `plant`, to get a bug."""
    with open(folder / "events.jsonl", "w") as log:
        witness = Witness(log)
        for _ in range(kills):
            # Counting events, and not seconds, gives a busy machine as much work to do as an idle one.
            is_early = witness.is_open and source.random() < 0.15
            events = 1 if is_early else source.randint(2, _MOST_EVENTS)
            # A kill right after a report is the likeliest to take back what was reported.
            delay = source.uniform(0, 0.03) if is_early or source.random() < 0.5 else 0
            _run_daemon(database, witness, plant, ("trio", "asyncio")[witness.boot % 2], (events, delay))
            # A reader recovers SQLite's log, and as a rule that should be left to the next daemon.
            if source.random() < 0.4:
                trio.run(_check, database, witness)
            witness.check_erasures(_contents(database))
        for loop in "asyncio", "trio":  # Only the first can finish the frameworks' turns.
            _run_daemon(database, witness, plant, loop, None)
    witness.check_erasures(_contents(database))
    witness.check_histories(trio.run(_read_histories, database, witness.kept_sessions()))
    command = [Path(sys.executable).with_name("coordinator"), "check", database, "--full"]
    checked = subprocess.run(command, capture_output=True, text=True, check=False)
    require(checked.returncode == 0, "check", checked.stdout + checked.stderr)
    witness.counts["checks"] += 1
    witness.judge(daemon.STORIES_ON["asyncio"])
    return witness.counts


def _run_daemon(database, witness, plant, loop, kill_at):
    """Kill it after so many events and then so many seconds, or with `None` let it finish all its work."""
    ours, theirs = _processes.Pipe(duplex=False)
    is_last = kill_at is None
    process = _processes.Process(
        target=daemon.main, args=(theirs, database, loop, witness.begin_boot(), is_last, plant)
    )
    process.start()
    theirs.close()
    heard, give_up_at = 0, time.monotonic() + _FINISHING_SECONDS
    try:
        while True:
            if not ours.poll(_SILENCE_SECONDS) or time.monotonic() > give_up_at:
                raise Violation("liveness", f"the daemon did not finish; unfinished: {witness.unfinished()}")
            try:
                witness.hear(*json.loads(ours.recv_bytes()))
            except EOFError:  # All that it said before it died has been heard.
                break
            heard += 1
            if kill_at and heard == kill_at[0]:
                time.sleep(kill_at[1])
                process.kill()
        process.join()
    finally:
        process.kill()
        process.join()
        ours.close()
    is_expected = process.exitcode == (0 if is_last else -signal.SIGKILL)
    require(is_expected, "process", f"the daemon ended with status {process.exitcode}")
    if not is_last:
        witness.saw_kill()


async def _check(database, witness):
    async with open_store(database, read_only=True) as store:
        findings = (await store.inspector.check(full=True))["findings"]
    require(not findings, "check", str(findings))
    witness.counts["checks"] += 1


async def _read_histories(database, keys):
    async with open_store(database, read_only=True) as store:
        return {key: [entry async for entry in store.inspector.history(key)] for key in keys}


def _contents(database):
    """Every byte of SQLite's files, or every row on Postgres."""
    if not database.startswith("postgresql:"):
        return b"".join(path.read_bytes() for path in Path(database).parent.glob(f"{Path(database).name}*"))
    tables = execute(
        database, "select schemaname, tablename from pg_tables where schemaname ~ '^coordinator'"
    )
    rows = [execute(database, f'select * from "{schema}"."{table}"') for schema, table in tables]
    return repr(rows).encode()
