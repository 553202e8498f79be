"""Odd names for a file, and for a column."""

import pytest

from coordinator_storage import InvalidInput, Unavailable, open_store
from coordinator_storage.journal import Query
from coordinator_storage.submissions.tables import SUBMISSIONS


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
