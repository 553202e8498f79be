"""Odd names for a file, a column and a call, and the wrong loop."""

import asyncio

import pytest
import trio

from coordinator_storage import InvalidInput, Unavailable, copy_database, open_store
from coordinator_storage.journal import Query
from coordinator_storage.submissions.tables import SUBMISSIONS
from coordinator_storage.turns.calls import CallRow


@pytest.mark.parametrize("name", ["file:bot.db?mode=ro", "bot#1%20.db"])
async def test_a_name_is_never_read_as_a_uri(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    async with open_store(name):
        pass
    assert (tmp_path / name).stat().st_size


@pytest.mark.parametrize(
    ("name", "error", "cause"),
    [("\udcff.db", InvalidInput, "not valid Unicode"), ("x" * 300, Unavailable, "too long")],
    ids=["undecodable", "long"],
)
async def test_a_name_that_cannot_be_opened_is_refused_with_the_cause(tmp_path, name, error, cause):
    with pytest.raises(error, match=cause):
        async with open_store(tmp_path / name):
            pass
    assert not list(tmp_path.iterdir())


async def test_a_mistyped_column_is_an_error_and_not_a_string(tmp_path):
    async with open_store(tmp_path / "bot.db") as store:
        journal = await store._source()
        with pytest.raises(KeyError, match="setled_at"):
            await journal.select(Query(SUBMISSIONS, [("setled_at", "is not", None)]))


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("model#1", "'model'"),
        ("plan#1/a%2Fb#1#12", "'a/b#1' (use 12 of that name) inside step 'plan'"),
        ("a\nb#1", r"'a\nb'"),
    ],
)
def test_a_call_is_named_as_its_handler_named_it(path, words):
    assert CallRow("submission", "call", "session", path, "step", "digest").in_words == words


def test_under_asyncio_a_store_and_a_copy_say_how_to_run_them_and_that_works(tmp_path):
    source, target = tmp_path / "bot.db", tmp_path / "copy.db"

    async def create():
        async with open_store(source):
            pass

    async def main():
        with pytest.raises(RuntimeError, match=r"open_store runs under trio.*to_thread\(trio.run"):
            await create()
        with pytest.raises(RuntimeError, match=r"copy_database runs under trio.*to_thread\(trio.run"):
            await copy_database(source, target)
        assert not list(tmp_path.iterdir())
        await asyncio.to_thread(trio.run, create)
        await asyncio.to_thread(trio.run, copy_database, source, target)

    asyncio.run(main())
    assert target.exists()
