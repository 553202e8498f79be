"""A page costs the same however much is stored, says when it has met a bound, and leads on to the rest."""

import re
import shutil
from contextlib import asynccontextmanager
from types import SimpleNamespace

import apsw
import pytest
import trio

from benchmarks.probes import aged, pages
from coordinator import Agent, Subtask, connect, open_coordinator
from coordinator.console.app import Console
from coordinator.console.standalone import Standalone
from coordinator.console.wording import address, brief, duration, in_full
from coordinator_storage import open_store
from coordinator_storage.copying import copy_database
from coordinator_storage.environment import Environment, Tuning
from coordinator_storage.inspection.bounded import attention, searching, timetables, traffic, waterfall
from coordinator_storage.journal import Journal
from coordinator_storage.journal.postgres.connection import Connection
from coordinator_storage.journal.postgres.reading import Reader

from ..format.test_format import FIXTURE
from ..postgres.test_migration import old_file, old_namespace  # noqa: F401
from .scene import TOKEN, client_of, link_in, signed_in, until, words_of

TROUBLES = 30


@asynccontextmanager
async def reading(database):
    async def inspect(read):
        return await read(await store._source())

    app = Standalone(Console(inspect, None, TOKEN))
    async with open_store(database, read_only=True) as store, client_of(app) as client:
        await client.get(f"?token={TOKEN}")
        yield client, store


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Two alike, but that `large` has four times as much of everything."""
    made = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(aged, "_TURNS_EACH", 2)
        patch.setattr(aged, "TEMPLATE_TURNS", 200)
        for name, times in ("small", 1), ("large", 4):
            folder = tmp_path_factory.mktemp(name)
            made[name] = str(folder / "bot.db")
            aged.fill(folder, made[name], 6 * times)
            pages.add_trouble(folder, made[name], TROUBLES * times)
    return SimpleNamespace(**made)


@pytest.fixture
def low_bounds(monkeypatch):
    monkeypatch.setattr(Environment, "tuning", Tuning(page_rows=4))
    for module, names in {
        attention: ("_MOST_WAITS", "_MOST_FAILURES", "_MOST_DEAD", "MOST_ITEMS"),
        searching: ("PAGE", "MOST_SEARCHED"),
        timetables: ("PAGE", "MOST_SEARCHED"),
    }.items():
        for name in names:
            monkeypatch.setattr(module, name, 8)
    monkeypatch.setattr("coordinator.console.pages.MOST_ITEMS", 8)
    monkeypatch.setattr(waterfall, "MOST_READ", 5)
    monkeypatch.setattr(waterfall, "PAGE", 3)


async def test_no_page_does_more_work_in_a_database_four_times_as_large(files, low_bounds):
    async def instructions(database):
        counts = {}
        async with reading(database) as (client, store):
            entries = [it async for it in store.inspector.history("agent:troubled:steps:default")]
            ticks = []
            (await store._source()).backend._reader.set_progress_handler(lambda: bool(ticks.append(1)), 20)
            for path in (
                *("?window=7d", "sessions", "sessions?all=1", "sessions?q=nobody", "sessions?tenant=none"),
                *("sessions?state=running", "session?key=troubled/dead-1", "inbox", "inbox?failed=all"),
                *("schedules", f"turn?id={entries[0]['submission_id']}"),
            ):
                ticks.clear()
                words_of(await client.get(path))
                counts[re.sub("id=.*", "", path)] = len(ticks)
        return counts

    small, large = await instructions(files.small), await instructions(files.large)
    assert {path: (small[path], large[path]) for path in small if large[path] > 1.25 * small[path]} == {}


async def test_no_page_makes_many_round_trips_to_postgres(files, postgres_database, monkeypatch):
    await copy_database(files.small, postgres_database)
    trips, run = [], Reader._run
    monkeypatch.setattr(Reader, "_run", lambda *arguments: trips.append(1) or run(*arguments))
    async with reading(postgres_database) as (client, _):
        for path in "?window=7d", "sessions", "sessions?q=nobody", "session?key=troubled/ask-0", "inbox":
            trips.clear()
            words_of(await client.get(path))
            assert 0 < len(trips) <= 25, path


async def test_a_worker_keeps_its_connections_to_postgres_between_pages(postgres_database, monkeypatch):
    opened, open = [], Connection.open

    async def note(*arguments):
        opened.append(await open(*arguments))
        return opened[-1]

    async with open_coordinator(postgres_database, agents=[], shared=True):
        async with connect(postgres_database) as hub, signed_in(hub) as client:
            monkeypatch.setattr(Connection, "open", note)
            words_of(await client.get(""))
            at_first = len(opened)
            assert "Owner alive" in words_of(await client.get("inbox"))
            assert len(opened) == at_first > 0
        assert all(connection.is_broken for connection in opened)


async def test_a_session_with_many_subagents_costs_few_reads(monkeypatch):
    async def delegates(turn):
        if turn.message.body == "delegate":
            await turn.call("all", *(Subtask(str(number), "chat", "help") for number in range(60)))
        await turn.ask("approve", "May I?")

    async with (
        open_coordinator(":memory:", agents=[Agent("chat", delegates)]) as hub,
        signed_in(hub) as client,
    ):
        await hub.session("chat", "alice").send("delegate")
        await until(hub.questions)
        reads, fetch = [], Journal._fetch

        def count(*arguments):
            reads.append(trio.lowlevel.current_task())
            return fetch(*arguments)

        monkeypatch.setattr(Journal, "_fetch", count)
        assert "The first 20 of 20+" in words_of(await client.get("session?key=chat/alice"))
        assert 0 < reads.count(trio.lowlevel.current_task()) < 30


async def test_a_page_says_which_figures_are_estimates_samples_or_bounds(files, low_bounds):
    async with reading(files.large) as (client, store):
        overview = words_of(await client.get("?window=7d"))
        for words in (
            "bars are estimates. Times",
            "newest 1,000 messages. Only",
            "lower bound",
            "8+ questions",
            "troubled 241+ 120+",
        ):
            assert words in overview
        entries = [it async for it in store.inspector.history("agent:troubled:steps:default")]
        turn = await client.get(address("turn", id=entries[0]["submission_id"]))
        assert "these are a sample" in words_of(turn)
        assert (await client.get(link_in(turn, "Later calls"))).text.count('class="call"') == 2
        assert "Not every session has been searched" in words_of(await client.get("sessions?q=nobody"))
        # Its id is far past the stretch that one search walks.
        assert "troubled/steps" in words_of(await client.get("sessions?q=ste"))


@pytest.mark.parametrize(
    ("start", "onward", "pattern"),
    [
        ("sessions?agent=troubled", "(?:Next page|Search further)", r"troubled/dead-(\d+)"),
        ("sessions?state=waiting", "(?:Next page|Search further)", r"troubled/ask-(\d+)"),
        ("inbox", "(?:More questions|Look further)", r"troubled/ask-(\d+)"),
        ("inbox", "Look further back", r"troubled/fail-(\d+)"),
        ("schedules", "Later schedules", r"troubled/fail-(\d+)"),
    ],
)
async def test_the_links_onward_lead_to_everything_once(files, low_bounds, start, onward, pattern):
    path, seen = start, []
    async with reading(files.small) as (client, _):
        while path:
            page = await client.get(path)
            seen += map(int, re.findall(pattern, words_of(page)))
            path = link_in(page, onward)
    assert sorted(seen) == list(range(TROUBLES))


async def test_an_estimated_bar_is_near_the_true_count(files):
    async with open_store(files.large, read_only=True) as store:
        journal = await store._source()
        first = await traffic.first_settled_at(journal)
        edges = [first, first + 40_000, first + 80_000]
        bars = await traffic.read_bars(journal, edges, [])
    for bar in bars:
        sql = "select count(*) from submissions where settled_at >= ?1 and settled_at < ?1 + 40000"
        exact = apsw.Connection(files.large).execute(sql, (bar.since,)).get
        assert not bar.is_exact
        assert bar.settled == pytest.approx(exact, rel=0.05)


def test_an_estimate_bears_numbers_that_other_things_took_and_turns_that_waited_long():
    numbers = list(range(100_000, 130_000, 3))
    numbers[5:10], numbers[-3:] = range(5), range(10, 13)
    assert traffic.estimate(numbers[:256], numbers[-31:]) == pytest.approx(len(numbers), rel=0.05)


async def test_a_long_history_is_read_from_its_end_and_large_values_are_cut():
    async def chat(turn):
        return await turn.step("echo", echo, turn.message.body)

    async def echo(text):
        return [text]

    async with open_coordinator(":memory:", agents=[Agent("chat", chat)]) as hub, signed_in(hub) as client:
        for number in range(35):
            await hub.session("chat", "alice").prompt(f"message {number}.")
        turn = await hub.session("chat", "alice").prompt("x" * 300_000)
        newest = await client.get("session?key=chat/alice")
        earlier = await client.get(link_in(newest, "Earlier entries"))
        texts = words_of(newest) + words_of(earlier)
        assert [texts.count(f"message {number}.") for number in range(35)] == [2] * 35
        assert link_in(earlier, "Earlier entries") is None
        for page in newest, await client.get(address("turn", id=turn.submission_id)):
            assert "cut at" in words_of(page)
            assert len(page.text) < 150_000


def test_values_are_worded_at_their_edges():
    lengths = {
        0: "0 ms",
        999: "999 ms",
        1000: "1 s",
        59_949: "59.9 s",
        59_990: "1 min",
        90_000_000: "1 d 1 h",
    }
    assert {length: duration(length) for length in lengths} == lengths
    assert brief({"a": "b\nc" * 100}, 10) == '{"a": "b\\n…'
    assert in_full("abc", 3) == "abc"


async def visit_everything(database):
    """Every page that a link leads to, from the overview."""
    seen, waiting = {}, ["./", "sessions?all=1", "inbox?failed=all"]
    async with reading(database) as (client, _):
        while waiting:
            if (path := waiting.pop()) not in seen:
                page = await client.get(path)
                seen[path] = words_of(page) if page.status_code != 404 else ""
                links = re.findall(r'href="((?:turn\?id|session\?key)=[^"&]*|schedules)"', page.text)
                waiting += links
    return seen


@pytest.mark.parametrize("name", ["format-1.sqlite", "format-1-turns.sqlite"])
async def test_a_file_of_format_1_is_shown_and_stays_as_it_is(tmp_path, name):
    path = shutil.copy(FIXTURE.with_name(name), tmp_path / "old.db")
    seen = await visit_everything(path)
    assert "No owner is running" in seen["./"]
    assert any("Where the time went" in words and "waiting" in words for words in seen.values())
    assert path.read_bytes() == FIXTURE.with_name(name).read_bytes()


async def test_format_1_is_shown_on_postgres_too(old_namespace):  # noqa: F811
    async with reading(old_namespace) as (client, _):
        assert "No owner is running" in words_of(await client.get("?window=7d"))
        inbox = await client.get("inbox?failed=all")
        assert "Retry" in words_of(inbox)
        turn = re.search(r'href="(turn\?[^"]*)"', inbox.text)[1]
        assert "Where the time went" in words_of(await client.get(turn))
        assert "chat/alice" in words_of(await client.get("session?key=chat/alice"))
