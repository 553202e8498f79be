"""A page does not take the part that it read for the whole."""

import re

import anyio
import attrs
import pytest
import trio

import coordinator.aio
from coordinator import Agent, RetryAfter, Route, Session, Sink, Subtask, open_coordinator
from coordinator.console import pages
from coordinator.console.wording import address
from coordinator_storage.environment import Environment, Tuning
from coordinator_storage.inspection import details
from coordinator_storage.inspection.bounded import attention, timetables, waterfall, work
from coordinator_storage.turns import calls

from .scene import link_in, signed_in, until, words_of


async def chat(turn):
    match turn.message.body:
        case "sleep":
            await turn.sleep("nap", 600)
        case "ask":
            await turn.ask("approve", "May I?")
        case "work":
            await turn.step("first", trio.sleep, 1)
            await turn.step("second", trio.sleep_forever)
        case "many":
            for name in "abc":
                await turn.spawn(name, Subtask(name, "chat", "sleep"))
            await turn.take()
            async with trio.open_nursery() as nursery:
                for name in "abc":
                    nursery.start_soon(turn.ask, name, "May I?")
        case "delegate":
            for name in "first", "second":
                await turn.call(name, Subtask(f"{name}-task", "chat", "help"))
    return "done"


async def refuse(item):
    raise ConnectionError


def open_hub():
    return open_coordinator(":memory:", agents=[Agent("chat", chat)], sinks=[Sink("down", refuse)], drain=0)


@pytest.fixture
async def crowded(monkeypatch):
    """A client, and a turn whose question lies past more sleeping turns than a page reads."""
    monkeypatch.setattr(Environment, "tuning", Tuning(page_rows=2))
    monkeypatch.setattr(attention, "_MOST_WAITS", 2)
    monkeypatch.setattr(work, "_MOST_PAGES", 1)
    async with open_hub() as hub, signed_in(hub) as client:
        for id in "abc":
            await hub.session("chat", id).send("sleep")
        asking = await hub.session("chat", "z").send("ask")
        while (
            len(await hub._inspect(lambda journal: journal.select(attrs.evolve(calls.waiting(), limit=9))))
            < 4
        ):
            await trio.sleep(0.01)
        yield client, asking.submission_id


async def test_the_overview_gives_no_all_clear_for_what_it_did_not_read(crowded):
    client, _ = crowded
    page = await client.get("")
    assert "Nothing needs you" not in words_of(page)
    assert link_in(page, "Look further") == "inbox"


async def test_a_turn_past_the_bounds_has_its_true_state_and_its_question(crowded):
    client, id = crowded
    words = words_of(await client.get(address("turn", id=id)))
    assert f"Turn {id[:12]} waiting" in words
    assert "May I? Yes No" in words


async def test_late_deliveries_past_their_bound_are_a_lower_bound(monkeypatch):
    monkeypatch.setattr(attention, "MOST_ITEMS", 1)
    async with open_hub() as hub, signed_in(hub) as client:
        for id in "ab":
            await hub.session("chat", id).prompt("hello", reply_to=Route("down", id))
        while "late deliver" not in (words := words_of(await client.get(""))):
            await trio.sleep(0.01)
        assert "1+ late deliveries" in words


async def test_subagents_that_were_not_read_are_a_link_away(monkeypatch):
    monkeypatch.setattr(waterfall, "_MOST_DISPATCHES", 1)
    async with open_hub() as hub, signed_in(hub) as client:
        turn = await hub.session("chat", "alice").prompt("delegate")
        page = await client.get(address("turn", id=turn.submission_id))
        assert page.text.count('class="lane subagent"') == 1
        onward = link_in(page, "Show its subagents")
        assert onward is not None
        assert ">second-task</bdi></a>" in (await client.get(onward)).text


async def test_schedules_say_when_they_were_not_all_searched(monkeypatch):
    monkeypatch.setattr(timetables, "MOST_SEARCHED", 1)
    async with open_hub() as hub, signed_in(hub) as client:
        for name in "ab":
            await hub.session("chat", "alice").schedule(name, "hello", cron="0 9 1 1 *")
        assert "coordinator schedules lists all" in words_of(await client.get("schedules"))


async def test_a_scheduled_run_is_not_given_the_outcome_of_the_one_before():
    async with open_hub() as hub, signed_in(hub) as client:
        await hub.session("chat", "alice").schedule("often", "ask", every=1, overlap="skip")
        (question,) = await until(hub.questions)
        await hub.answer(question.id, True)
        await until(hub.questions)
        words = words_of(await client.get("schedules"))
        assert re.search("unsettled .* the one before completed", words)


@pytest.mark.parametrize("listed", [1, 3])
async def test_what_a_session_and_a_turn_have_too_many_of_is_marked(monkeypatch, listed):
    monkeypatch.setattr(details, "_MOST_DISPATCHES", 2)
    for module in details, pages:
        monkeypatch.setattr(module, "MOST_LISTED", 2)
    monkeypatch.setattr(pages, "_LISTED", listed)
    async with open_hub() as hub, signed_in(hub) as client:
        session = hub.session("chat", "alice")
        turn = await session.send("many")
        await session.send_many(["one", "two", "three"])
        while len(await hub.questions()) < 3:
            await trio.sleep(0.01)
        of_session = words_of(await client.get(address("session", key=session.key)))
        of_turn = words_of(await client.get(address("turn", id=turn.submission_id)))
    assert ("The first 1 of 1+." if listed == 1 else "The first 2 of 2+.") in of_session
    assert "It took 2+ more messages" in of_turn
    for words in of_session, of_turn:
        assert (words.count("Yes No"), "More questions are in the inbox" in words) == (listed, listed < 3)


async def test_a_silent_owners_turn_shows_the_time_since_its_last_recorded_call(autojump_clock, monkeypatch):
    monkeypatch.setattr(Session, "status", lambda _: trio.sleep_forever())
    clock = autojump_clock.current_time
    monkeypatch.setattr(Environment, "now_ms", lambda _: 1_800_000_000_000 + round(1000 * clock()))
    async with open_hub() as hub, signed_in(hub) as client:
        await client.get("")
        page = address("turn", id=(await hub.session("chat", "alice").send("work")).submission_id)
        await trio.sleep(0.5)
        assert "Since this attempt began so far: 600 ms" in words_of(await client.get(page))
        await trio.sleep(7.3)
        assert "Since its last recorded call so far: 7 s" in words_of(await client.get(page))
        await hub.session("chat", "alice").abort()
        await hub.wait_idle()
        assert "Since" not in words_of(await client.get(page))


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
def test_the_owner_says_which_steps_are_running(durable_database, loop, monkeypatch):
    monkeypatch.setattr(pages, "_ASKING_SECONDS", 60)
    module, tries = coordinator if loop == "trio" else coordinator.aio, []

    async def flaky():
        tries.append(1)
        if len(tries) == 1:
            raise RetryAfter(0)
        await anyio.sleep_forever()

    async def nests(turn):
        async def outer():
            await turn.step("first", anyio.sleep, 0)
            await turn.step("flaky", flaky, retries=1)

        await turn.step("outer", outer)

    async def main():
        options = {"agents": [Agent("chat", nests)], "shared": True, "drain": 0}
        async with module.open_coordinator(durable_database, **options) as owner:
            page = address("turn", id=(await owner.session("chat", "alice").send("go")).submission_id)
            while len(tries) < 2:
                await anyio.sleep(0.01)
            async with module.connect(durable_database) as other:
                for hub in owner, other:
                    steps = (await hub.session("chat", "alice").status()).running_steps
                    assert list(steps) == ["outer#1", "outer#1/flaky#1"]
                    async with signed_in(hub) as client:
                        response = await client.get(page)
                    words = words_of(response)
                    assert re.search("outer running .* first try .* flaky 2 tries running", words)
                    assert response.text.count('class="step running"') == 2
                    assert "Since" not in words

    anyio.run(main, backend=loop)
