"""Copies and backups hold every row, or none."""

import itertools
import signal
import subprocess
import sys

import pytest
import trio
from click.testing import CliRunner

from coordinator.cli.copy import copy
from coordinator_storage import InvalidInput, Locked, NotFound, Unavailable, copy_database
from coordinator_storage.environment import Environment
from coordinator_storage.journal import Batch, Query, transfer
from coordinator_storage.schema import SCHEMA
from coordinator_storage.submissions.tables import PAYLOADS

from ..postgres_server import execute
from .notes import connected

ROWS = 20
TOTAL = ROWS * len(SCHEMA.tables)
NOTHING = [[]] * len(SCHEMA.tables)


def rows_for_every_table(numbers):
    def value(column, number):
        if column.is_optional and number % 3 == 0:
            return None
        return number if column.is_integer else f"{column.name}\0é{number}"

    batch = Batch()
    for table in SCHEMA.tables:
        rows = [tuple(value(column, number) for column in table.columns) for number in numbers]
        batch.rows[table] = {row[: table.key_size]: row for row in rows}
    return batch


async def fill(database):
    async with connected(database, schema=SCHEMA) as backend:
        await backend.commit(rows_for_every_table(range(ROWS)))
    return await contents(database)


async def contents(database, **options):
    async with connected(database, schema=SCHEMA, read_only=True, **options) as backend:
        found = await backend.read([Query(table) for table in SCHEMA.tables])
    return [sorted(rows) for rows in found]


async def test_every_row_survives_a_tour_of_both_backends(postgres_database, tmp_path):
    original = await fill(tmp_path / "a.db")
    progress = []
    await copy_database(tmp_path / "a.db", postgres_database, on_progress=lambda *both: progress.append(both))
    await copy_database(postgres_database, postgres_database, target_namespace="b")
    assert await copy_database(postgres_database, tmp_path / "b.db", source_namespace="b") == TOTAL
    assert await contents(tmp_path / "b.db") == original == await contents(tmp_path / "a.db")
    assert progress == sorted(progress) and progress[-1] == (TOTAL, TOTAL)


async def test_a_target_that_has_rows_is_left_as_it_was(durable_database, tmp_path):
    await fill(tmp_path / "a.db")
    async with connected(durable_database, schema=SCHEMA) as backend:
        batch = Batch()
        batch.rows[PAYLOADS] = {("mine",): ("mine", "{}", None, None)}
        await backend.commit(batch)
    before = await contents(durable_database)
    with pytest.raises(InvalidInput, match="not empty"):
        await copy_database(tmp_path / "a.db", durable_database)
    assert await contents(durable_database) == before


async def test_a_source_that_is_missing_or_running_is_refused(durable_database, tmp_path):
    with pytest.raises(NotFound):
        await copy_database(durable_database, tmp_path / "b.db")
    async with connected(durable_database, schema=SCHEMA):
        with pytest.raises(Locked):
            await copy_database(durable_database, tmp_path / "b.db")
    assert not (tmp_path / "b.db").exists()


KILLED_HALFWAY = """
import functools, os, signal, sys, trio
from coordinator_storage import copy_database
def die(done, total):
    if done > total / 2:
        os.kill(os.getpid(), signal.SIGKILL)
trio.run(functools.partial(copy_database, *sys.argv[1:], on_progress=die))
"""


@pytest.mark.parametrize("interruption", ["cancelled", "killed"])
async def test_an_interrupted_copy_leaves_nothing_and_can_be_repeated(
    durable_database, tmp_path, interruption
):
    original = await fill(tmp_path / "a.db")
    if interruption == "killed":
        target = durable_database + ("&takeover_after=2" if "://" in durable_database else "")
        command = [sys.executable, "-c", KILLED_HALFWAY, tmp_path / "a.db", target]
        assert subprocess.run(command).returncode == -signal.SIGKILL
    else:
        with trio.CancelScope() as scope:
            await copy_database(
                tmp_path / "a.db", durable_database, on_progress=lambda done, _: done > 50 and scope.cancel()
            )
    assert await contents(durable_database) == NOTHING
    await copy_database(tmp_path / "a.db", durable_database, lock_timeout=30)
    assert await contents(durable_database) == original


async def test_a_copy_whose_source_was_taken_over_meanwhile_keeps_nothing(postgres_database, tmp_path):
    def take_over(done, total):
        if done == total:
            execute(postgres_database, "update coordinator_default.coordinator_owner set epoch = epoch + 1")

    await fill(postgres_database)
    with pytest.raises(Unavailable):
        await copy_database(postgres_database, tmp_path / "b.db", on_progress=take_over)
    assert await contents(tmp_path / "b.db") == NOTHING


async def test_a_backup_is_one_moment_of_a_running_owner(postgres_database, tmp_path):
    async def write():
        for number in itertools.count(ROWS):
            await owner.commit(rows_for_every_table([number]))
            await trio.lowlevel.checkpoint()

    await fill(postgres_database)
    (folder := tmp_path / "backups").mkdir()
    async with connected(postgres_database, schema=SCHEMA) as owner, trio.open_nursery() as nursery:
        nursery.start_soon(write)
        await owner.backup(folder / "b.db")
        nursery.cancel_scope.cancel()
    assert [(path.name, path.stat().st_mode & 0o777) for path in folder.iterdir()] == [("b.db", 0o600)]
    (size,) = set(map(len, await contents(folder / "b.db")))
    assert ROWS <= size < len((await contents(postgres_database))[0])


async def test_pages_of_large_rows_are_short(monkeypatch):
    monkeypatch.setattr(transfer, "_PAGE_CHARACTERS", 3500)
    async with connected(":memory:", schema=SCHEMA) as backend:
        batch = Batch()
        batch.rows[PAYLOADS] = {(str(number),): (str(number), "x" * 1000, None, None) for number in range(12)}
        await backend.commit(batch)
        pages = transfer.read_pages(backend.read, SCHEMA, Environment())
        assert [len(page.rows[PAYLOADS]) async for page in pages] == [1, 2, 3, 3, 3]


def test_the_command_copies_once_and_then_refuses(postgres_database, tmp_path):
    trio.run(fill, tmp_path / "a.db")
    arguments = [str(tmp_path / "a.db"), f"{postgres_database}&password=hunter2", "--target-namespace", "eu"]
    first, second = (CliRunner().invoke(copy, arguments) for _ in range(2))
    assert (first.exit_code, second.exit_code) == (0, 1)
    assert f"Copied {TOTAL} rows" in first.stdout
    assert "the target is not empty" in second.stderr
    assert "hunter2" not in first.output + second.output
