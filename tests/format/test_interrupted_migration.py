"""Whatever interrupts the migration of a file, the file is wholly in one format and has every row."""

import random
import shutil
from collections import Counter
from contextlib import closing, contextmanager, suppress
from itertools import count

import apsw
import pytest

from coordinator_sim.disk import Disk
from coordinator_sim.vfs import Mount
from coordinator_storage import Unavailable, open_store
from coordinator_storage.environment import Environment
from coordinator_storage.journal.sqlite import installing

from .test_format import FIXTURE


class Process(Environment):
    """One run of a program, with the database on a simulated disk."""

    has_descriptor_locks = False

    def __init__(self, mount):
        super().__init__()
        self.mount, self.vfs = mount, mount.name

    def stat(self, path):
        name = self.mount.simulated(path)
        return super().stat(path) if name is None else self.mount.stat(name)

    async def offload(self, fn):
        return fn()


@pytest.fixture
def start(tmp_path):
    numbers = count()

    @contextmanager
    def start(disk):
        (path := tmp_path / f"{next(numbers)}.db").touch()
        mount = Mount(disk, path)
        try:
            yield Process(mount)
        finally:
            mount.dispose()

    return start


async def migrate(process):
    async with open_store(process.mount.path, environment=process):
        pass


def contents(start, disk):
    with start(disk) as process, closing(apsw.Connection(str(process.mount.path), vfs=process.vfs)) as file:
        assert file.execute("pragma integrity_check").get == "ok"
        layout = file.execute("select type, name, sql from sqlite_schema order by name").fetchall()
        tables = [name for kind, name, _ in layout if kind == "table" and name != "coordinator_owner"]
        rows = [file.execute(f"select * from {name}").fetchall() for name in tables]
        return file.execute("pragma user_version").get, layout, rows


@pytest.mark.parametrize("fault", ["kill", "power loss", "full disk"])
async def test_a_fault_at_any_call_to_the_disk(start, fault):
    disk = Disk(FIXTURE.read_bytes())
    old, before = contents(start, disk), disk.calls
    with start(disk) as process:
        await migrate(process)
    calls, new, formats = disk.calls - before, contents(start, disk), set()

    for at in range(1, calls + 1):
        disk = Disk(FIXTURE.read_bytes())
        with start(disk) as process, suppress(Unavailable):

            def strike(*_, disk=disk, mount=process.mount, at=at):
                disk.is_full = disk.calls >= at and fault == "full disk"
                mount.is_attached = disk.calls < at or fault == "full disk"
                return True

            disk.before_call = strike
            await migrate(process)
        disk.before_call, disk.is_full = None, False
        if fault == "power loss":
            disk.lose_power(random.Random(at))
        found = contents(start, disk)
        assert found in (old, new), at
        formats.add(found[0])
        with start(disk) as process:
            await migrate(process)
        assert contents(start, disk) == new
    assert formats == {1, 2}


async def test_the_log_says_when_a_migration_begins_and_ends(start, caplog):
    disk = Disk(FIXTURE.read_bytes())
    for _ in range(2):
        with start(disk) as process:
            await migrate(process)
    began, ended = caplog.messages
    assert "from format 1 to 2" in began
    assert "now has format 2" in ended


async def test_the_log_follows_each_table_that_is_rewritten(start, caplog, monkeypatch):
    monkeypatch.setattr(installing, "_ROWS_AT_ONCE", 4)
    monkeypatch.setattr(installing, "_ROWS_BETWEEN_REPORTS", 8)
    caplog.set_level("INFO", "coordinator")
    with start(Disk(FIXTURE.read_bytes())) as process:
        await migrate(process)
    assert any(line.startswith("migrating the table history: 16 of ") for line in caplog.messages)


@pytest.mark.parametrize("rows_at_once", [1, 7, 1000])
async def test_every_value_of_every_row_is_kept(tmp_path, monkeypatch, rows_at_once):
    monkeypatch.setattr(installing, "_ROWS_AT_ONCE", rows_at_once)
    old, new = (shutil.copy(FIXTURE, tmp_path / name) for name in ("old.db", "new.db"))
    async with open_store(new):
        pass
    with closing(apsw.Connection(str(old))) as before, closing(apsw.Connection(str(new))) as after:
        for (table,) in before.execute("select name from sqlite_schema where type = 'table'").fetchall():
            columns = before.execute(
                "select group_concat('\"' || name || '\"') from pragma_table_info(?)", (table,)
            )
            sql = f"select {columns.get} from {table}"
            assert Counter(after.execute(sql)) == Counter(before.execute(sql)), table


async def test_large_rows_take_the_pages_that_they_had_and_a_users_views_go_on(tmp_path):
    path = shutil.copy(FIXTURE, tmp_path / "bot.db")
    with closing(apsw.Connection(str(path))) as file:
        file.executemany("insert into payloads values (?, ?)", [(str(n), "x" * 2**20) for n in range(16)])
        file.execute("create view mine as select count(*) from submissions natural join calls")
        count = file.execute("select * from mine").get
    size = path.stat().st_size
    async with open_store(path):
        pass
    assert path.stat().st_size < size + 2 * 2**20
    with closing(apsw.Connection(str(path))) as file:
        assert file.execute("select * from mine").get == count
