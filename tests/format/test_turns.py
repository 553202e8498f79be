"""The turns that release 1.0 left unfinished are finished, and no finished step of theirs runs again."""

import shutil
from contextlib import closing

import apsw
import pytest

from coordinator import Conflict

from .test_format import Later, check, moved, settlement
from .turns import DAY, FIXTURE, Turns


@pytest.fixture
def open_old(target, tmp_path):
    return lambda: moved(shutil.copy(FIXTURE, tmp_path / "copy.db"), target)


def test_the_fixture_is_of_format_1(tmp_path):
    with closing(apsw.Connection(str(shutil.copy(FIXTURE, tmp_path / "copy.db")))) as connection:
        assert connection.execute("pragma user_version").get == 1
        statuses = {status for (status,) in connection.execute("select status from calls")}
    assert statuses == {"done", "failed", "started", "waiting", "cancelled"}


@pytest.mark.parametrize(
    ("case", "result", "effects"),
    [
        ("concurrent", ["a", "b", "c"], ["b"]),
        ("raced", ["quick", "after"], ["after"]),
        ("two_waits", ["yes", None], []),
        ("retried", ["fetch", "parse"], ["parse"]),
        ("backing_off", "model", ["model"]),
        ("cancelled_by_a_try", "inner", ["inner"]),
        ("once_in_a_retried_step", ["pay", "interrupted"], []),
        ("failed", [True, True, False], ["after"]),
        ("computed_sleep", "woke", []),
        ("awkward_arguments", [5, 1, 1, "after"], ["after"]),
    ],
)
async def test_a_turn_goes_on_from_where_it_was(open_old, case, result, effects, autojump_clock):
    database, turns = await open_old(), Turns(hangs=False)
    async with turns.open(database, Later(), [case]) as hub:
        for question in await hub.questions(session=hub.session(case, "1")):
            await hub.answer(question.id, "yes")
        settled = await settlement(hub, case, "1")
    assert (settled.error, settled.result, turns.effects) == (None, result, effects)
    await check(database)


async def test_an_abort_runs_the_cleanup_of_a_parked_turn(open_old, autojump_clock):
    turns = Turns(hangs=False)
    async with turns.open(await open_old(), Later(), ["holding"]) as hub:
        await hub.session("holding", "1").abort()
        assert (await settlement(hub, "holding", "1")).outcome == "aborted"
    assert turns.effects == ["release"]


@pytest.mark.parametrize(("key", "delay"), [("pending", 60), ("pending", None), ("due", 1), ("due", -DAY)])
async def test_a_key_that_was_stored_with_a_delay_still_dedupes(open_old, key, delay, autojump_clock):
    async with Turns(hangs=False).open(await open_old(), Later(), []) as hub:
        session = hub.session("echo", "1")
        assert (await session.send(key, key=key, delay=delay)).duplicate
        with pytest.raises(Conflict):
            await session.send("other", key=key, delay=delay)
