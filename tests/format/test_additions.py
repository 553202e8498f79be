"""All that format 2 added is still read, and its unfinished work is finished."""

import json
import shutil
import subprocess
import sys
import typing
from contextlib import closing
from pathlib import Path

import apsw
import pytest
import trio

from coordinator import InvalidInput
from coordinator_storage.schema import SCHEMA

from ..coordinator.api.rigs import HOUR
from .additions import FIXTURE, SECRETS, Additions, first_id
from .daemon import LATER_SECONDS, MADE_AT_MS
from .test_format import Later, check, moved, settlement

UNFINISHED = [
    *("apologize, hangs", "fetch, fails", "daily", "single", "second", "search, floods", "listen", "heard"),
    *("ahead of retried, hangs", "reply, fails", "slow, hangs", "report on slow, hangs, fails"),
    *("report on ahead of failed, hangs, fails", "report on quick, fails", "count, fails"),
]
"""The steps that were cut short, or had yet to run."""
REPLIES = [
    ("down", "tried", None),
    ("user", ["at last"], "first"),
    ("user", ["daily", LATER_SECONDS * 1000], "first"),
    ("user", ["taken"], "last"),
    (1, "late", None),
]


@pytest.fixture
async def database(tmp_path, target):
    return await moved(shutil.copy(FIXTURE, tmp_path / "copy.db"), target)


def values_in(path):
    """For each column of the present schema, the values that the file has."""
    with closing(apsw.Connection(str(path))) as connection:
        assert connection.execute("pragma user_version").get == SCHEMA.version
        return {
            f"{table.name}.{name}": {it for (it,) in connection.execute(f'select "{name}" from {table.name}')}
            for table in SCHEMA.tables
            for name in table.names
        }


def test_the_fixtures_of_format_2_have_a_value_in_every_column_and_a_call_in_every_state(tmp_path):
    first, second = (values_in(shutil.copy(it, tmp_path)) for it in FIXTURE.parent.glob("format-2*.sqlite"))
    values = {place: (first[place] | second[place]) - {None} for place in first}
    assert [place for place, found in values.items() if not found] == []
    hints = typing.get_type_hints(next(it for it in SCHEMA.tables if it.name == "calls").row_type)
    for column in "kind", "status":
        assert values[f"calls.{column}"] == set(typing.get_args(hints[column]))
    assert min(values["calls.calls_begun"]) < 0 == min(values["calls.position"])
    assert [-1] in [json.loads(it)[2] for it in values["calls.state"]]
    assert values["erasures.stage"] == {"rows", "files"}
    assert {"settled", "sweep"} < values["debts.kind"]


WRITE = """
import sys
from importlib import import_module
from pathlib import Path
from tests.format.make_fixture import write
for name in "make_fixture", "additions":
    write(import_module(f"tests.format.{name}").make, Path(sys.argv[1], name))
"""


def test_the_programs_that_write_fixtures_still_run(tmp_path):
    subprocess.run([sys.executable, "-c", WRITE, tmp_path], cwd=Path(__file__).parents[2], check=True)
    assert values_in(tmp_path / "make_fixture")["holds.kind"] == {"default", "explicit"}
    assert values_in(tmp_path / "additions")["erasures.stage"] == {None, "rows", "files"}


async def results_of(session):
    return [entry.data["result"] for entry in await session.history(kinds=["settlement"])]


async def finish_schedules(hub):
    """They run for a moment, so that each time that was missed has its one run."""
    before = {(it.session_key.split(":")[2], it.name): it for it in await hub.schedules()}
    assert before["running", "often"].skipped > 0
    assert before["failing", "often"].every == 4
    await trio.sleep(1)
    for id in "failing", "running":
        assert await hub.session("digest", id).unschedule("often")


async def check_schedules(hub):
    due = LATER_SECONDS * 1000
    alice = hub.session("digest", "alice")
    assert sorted(await results_of(alice)) == [["daily", due], ["single", due]]
    assert [it.next_at for it in await alice.schedules()] == [MADE_AT_MS + due + 24 * HOUR * 1000, None]
    assert (await settlement(hub, "digest", "running")).result[0] == "often"


async def finish_waits(hub):
    (question,) = await hub.questions()
    assert (question.data, question.is_for_user) == ("new", False)
    with pytest.raises(InvalidInput):
        await hub.answer(question.id, "not a list")
    assert await hub.answer(question.id, [2])
    assert await hub.session("asker", "answered").answer([1], key="answer")
    listener = hub.session("listener", "waiting")
    await listener.send("at last", reply_to=(await hub.get(await first_id(listener))).input.reply_to)
    (held,) = await hub.directory.held(address := hub.session("echo", "renamed").address)
    await hub.directory.release(address, held.message_id)


async def check_turns(hub):
    for agent, id, results in [
        ("worker", "1", [["2027-01-15", {"seen": ["é"]}, ["a", "b"], ["apologize, hangs", "fetch, fails"]]]),
        ("typist", "1", [["a", "b"]] * 2),
        ("echo", "timed", ["go"]),
        ("echo", "renamed", ["held"]),
        ("asker", "staff", [[2]]),
        ("listener", "waiting", [["at last"]] * 2),
        ("listener", "retried", [None, None, [], ["taken"]]),
        ("limited", "1", [["first", "second"]]),
        ("flooded", "1", ["search, floods"]),
        ("parent", "failed", [None, "by hand", "quick"]),
        ("parent", "aborted", [None, "slow, hangs"]),
        ("adder", "1", [["kept"], None, ["kept", "the retry's", "count, fails"]]),
    ]:
        assert await results_of(hub.session(agent, id)) == results, (agent, id)
    assert (await settlement(hub, "holder", "1")).outcome == "aborted"


async def test_a_coordinator_finishes_all_its_work_and_repeats_no_step(database, tmp_path, autojump_clock):
    assert SECRETS["in rows"].encode() in FIXTURE.read_bytes()
    additions = Additions(hangs=False)
    await check(database)
    async with additions.open(database, Later()) as hub:
        await finish_schedules(hub)
        await finish_waits(hub)
        await hub.retry((await hub.session("adder", "1").history(kinds=["input"]))[-1].submission_id)
        await trio.sleep(HOUR - 2 * LATER_SECONDS - 60)
        assert "second" not in additions.effects  # The rate's window is still full.
        await trio.sleep(2 * LATER_SECONDS)
        await check_schedules(hub)
        await check_turns(hub)
        await hub.session("echo", "erased").prompt("back again")
        await hub.erase("echo", "erased", key="request")
        assert await results_of(hub.session("echo", "erased")) == ["back again"]
        await hub.backup(tmp_path / "backup.db")
    await check(database)
    files = list(tmp_path.iterdir()) if isinstance(database, Path) else [tmp_path / "backup.db"]
    gone = [*SECRETS.values(), "mail to sweep"]
    assert [(it.name, text) for it in files for text in gone if text.encode() in it.read_bytes()] == []
    assert sorted(it for it in additions.effects if not it.startswith("digest")) == sorted(UNFINISHED)
    assert (
        sorted(((it.route.target, it.data["result"], it.last_meta) for it in additions.items), key=str)
        == REPLIES
    )
