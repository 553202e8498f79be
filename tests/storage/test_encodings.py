"""A SQLite file holds some columns in shorter forms, and nothing above the backend can tell."""

import apsw
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator import Agent, open_coordinator
from coordinator_storage import Unavailable, open_store
from coordinator_storage.inspection.paging import rows
from coordinator_storage.journal import Batch, Index, Journal, Lookup, Query, Row, Schema, Table, open_backend
from coordinator_storage.journal.encodings import HEX, affixes, choice, since
from coordinator_storage.schema import SCHEMA
from coordinator_storage.testing.submissions.steps import direct

from .rigs import SetClock


class Item(Row):
    id: str
    session: str
    status: str | None
    at: int
    later: int | None


ITEMS = Table(
    "items",
    Item,
    large=True,
    indexes=[Index("items_by_session", ("session", "id"))],
    encodings={
        "id": HEX,
        "session": affixes("a:", "z"),
        "status": choice("open", "shut"),
        "later": since("at"),
    },
)

texts = st.one_of(
    st.text("0af", max_size=4),
    st.text("0aF:z\0é", max_size=4),
    st.text(":z\0é", max_size=3).map("a:{}".format),
    st.sampled_from(["open", "shut", "0", "1", "a:", "a:z", "az"]),
)
times = st.sampled_from([0, 1, 2**40, 2**63 - 1])
items = st.builds(Item, texts, texts, st.none() | texts, times, st.none() | times)


async def check_round_trip(stored, sought):
    environment = SetClock(page_rows=2)
    async with open_backend(":memory:", Schema((ITEMS,), 1), environment) as backend:
        journal = Journal(backend, environment)
        tx = journal.begin()
        for item in stored:
            tx.put(ITEMS, item)
        journal.submit(tx)
        await backend.commit(journal.open_batch)

        async def found(*where, **options):
            return sorted(item.id for item in await journal.select(Query(ITEMS, where, **options)))

        def expected(test):
            return sorted(item.id for item in stored if test(item))

        for item in stored:
            assert await journal.read(Lookup(ITEMS, (item.id,))) == [[item]]
        for name in "id", "session", "status":
            assert await found((name, "=", sought[0])) == expected(
                lambda it, n=name: getattr(it, n) == sought[0]
            )
            assert await found((name, "in", sought)) == expected(lambda it, n=name: getattr(it, n) in sought)
        begun = [("session", ">=", "a::"), ("session", "<", "a:;")]
        assert await found(*begun) == expected(lambda it: it.session.startswith("a::"))
        assert await found(("later", ">", 1)) == expected(lambda it: (it.later or 0) > 1)
        assert await found(("status", "is", None)) == expected(lambda it: it.status is None)
        for order, index in (("id",), None), (("session", "id"), "items_by_session"):
            for descending in False, True:
                query = Query(ITEMS, order=order, index=index, descending=descending)
                assert sorted([it.id async for it in rows(journal, query)]) == await found()
                assert sorted(it.id for it in await journal.select_all(query)) == await found()
        shown = backend._reader.execute("select * from items").fetchall()
        assert sorted(shown, key=repr) == sorted(map(ITEMS.pack, stored), key=repr)

        tx = journal.begin()
        tx.delete(ITEMS, sought[0])
        tx.delete_where(ITEMS, ("session", "in", sought))
        batch = Batch()
        batch.add(tx)
        await backend.commit(batch)
        assert await found() == expected(lambda it: it.id != sought[0] and it.session not in sought)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(items, max_size=9, unique_by=lambda item: item.id), st.lists(texts, min_size=1, max_size=3))
def test_any_value_comes_back_and_is_found_paged_and_deleted(stored, sought):
    trio.run(check_round_trip, stored, sought)


def test_the_words_keep_their_numbers():
    """A file would otherwise open, and mean something else."""
    tables, file = {table.name: table for table in SCHEMA.tables}, apsw.Connection(":memory:")
    for place, words in {
        "submissions.kind": "dispatch direct",
        "submissions.status": "settled running queued joining joined terminalizing",
        "submissions.outcome": "completed failed aborted",
        "history.kind": "input settlement note summary",
    }.items():
        table, column = place.split(".")
        for number, word in enumerate(words.split()):
            assert file.execute(f"select {tables[table].encodings[column].decode.format(number)}").get == word


async def test_an_echo_turn_takes_under_900_bytes(tmp_path):
    async def echo(turn):
        return turn.message.body

    async def chat(session):
        for _ in range(40):
            await session.prompt("x" * 200)

    async with open_coordinator(tmp_path / "bot.db", agents=[Agent("echo", echo)]):
        pass
    empty = (tmp_path / "bot.db").stat().st_size
    async with (
        open_coordinator(tmp_path / "bot.db", agents=[Agent("echo", echo)]) as hub,
        trio.open_nursery() as nursery,
    ):
        for number in range(50):
            nursery.start_soon(chat, hub.session("echo", str(number)))
    assert ((tmp_path / "bot.db").stat().st_size - empty) / 2000 < 900


@pytest.mark.parametrize("loop", [1, 2, 7])
async def test_an_index_that_leads_in_a_circle_is_reported(loop):
    class Damaged:
        environment, pages = SetClock(page_rows=1), 0

        async def read(self, *_):
            return [[(0,)], [(-1,)]]

        async def select(self, _):
            self.pages += 1
            return [(self.pages if self.pages < 5 else 5 + self.pages % loop,)]

    with pytest.raises(Unavailable, match="out of order"):
        async for _ in rows(Damaged(), Query(ITEMS, order=("at",), columns=("at",))):
            pass


async def test_busy_sessions_are_listed_by_key(database):
    names = [(id, name) for id in ("a", "a0") for name in ("b", "default", "e", "my default", "z")]
    async with open_store(database) as store:
        for id, name in names:
            await store.submissions.admit_direct(direct(id + name, id=id, session=name))
        keys = [session["key"] async for session in store.inspector.sessions(busy=True)]
    assert (len(keys), keys) == (len(names), sorted(keys))
