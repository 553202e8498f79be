"""The console of `create_app`, on both loops and every backend, and the times that its waterfall shows."""

import json
from contextlib import suppress

import anyio
import pytest

from coordinator import StepFailed, Subtask
from coordinator.console import rendering
from coordinator.console.wording import address, legible
from coordinator.http import create_app
from coordinator_storage.inspection.bounded.waterfall import read_waterfall
from coordinator_storage.turns.spans import MOST_SPANS

from ...console.scene import (
    AGENT,
    HOSTILE,
    MARKUP,
    TENANT,
    TOKEN,
    Scene,
    client_of,
    signed_in,
    until,
    words_of,
)
from .rigs import until_state


@pytest.fixture(autouse=True)
def compiled_templates():
    """A virtual clock would leap while a thread compiled them."""
    rendering._templates()


async def test_every_page_is_served_and_makes_no_commit_and_an_action_reaches_the_hub(
    open_coordinator, database
):
    scene = Scene()
    async with open_coordinator(database, **scene.options) as hub, signed_in(hub) as client:
        pages = await scene.fill(hub)
        await client.get("")
        commits = hub.statistics().commits
        for path in pages.values():
            response = await client.get(path)
            assert MARKUP[:28] in words_of(response)
            assert "<img src=x" not in response.text
        assert hub.statistics().commits == commits

        overview = words_of(await client.get(""))
        for words in "1 question", "1 failed turn", "1 dead reply", "1 of 3 in 5 min", "of 1 message":
            assert words in overview
        (question,) = await hub.questions()
        said = await client.post(address("answer", id=question.id), data={"answer": HOSTILE})
        assert "Answered" in words_of(said)
        assert (await hub.wait(question.submission_id)).result == HOSTILE
        late = await client.post(address("answer", id=question.id), data={"answer": "another"})
        assert "yours was not used" in words_of(late, 409)


async def test_sessions_are_found_by_any_part_of_a_name_by_a_turn_and_by_each_filter(
    open_coordinator, database
):
    async with open_coordinator(database, **Scene().options) as hub, signed_in(hub) as client:
        turn = await hub.session(AGENT, "Alice").prompt("hello", tenant=TENANT)
        await hub.session(AGENT, "malice").send("ask")
        await hub.session(AGENT, "bob").set_name("builder")
        await hub.session(AGENT, "alien").prompt("hello")
        await hub.session(AGENT, "alien").delete()
        await until(hub.questions)

        async def found(**query):
            words = words_of(await client.get(address("sessions", **query)))
            return [id for id in ("Alice", "malice", "bob", "alien") if f"{AGENT}/{id}" in words]

        assert await found(all=1) == await found(agent=AGENT) == ["Alice", "malice", "bob"]
        assert await found(q="ali") == await found() == ["Alice", "malice"]
        assert await found(q=turn.submission_id) == await found(tenant=TENANT) == ["Alice"]
        assert await found(q="BUILD") == ["bob"]
        assert await found(state="waiting") == await found(state="busy", q="ali") == ["malice"]
        assert await found(state="idle") == ["Alice", "bob"]
        assert await found(agent="other") == await found(state="running") == await found(q="a%e") == []


@pytest.mark.any_backend
async def test_a_stream_begins_with_the_draft_and_ends_with_the_hub(open_coordinator, database):
    scene, heard = Scene(), anyio.Event()

    async def overheard(scope, receive, send):
        async def pass_on(message):
            await send(message)
            if b"aside" in message.get("body", b""):
                heard.set()

        await create_app(hub, token=TOKEN)(scope, receive, pass_on)

    async def stop_once_heard():
        await heard.wait()
        await hub.stop()

    async with open_coordinator(database, **scene.options) as hub, client_of(overheard) as client:
        await client.post("sign-in", data={"token": TOKEN})
        await (session := hub.session(AGENT, "alice")).send("stream")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(stop_once_heard)
            response = await client.get(address("events", key=session.key))
    events = [json.loads(line.removeprefix("data: ")) for line in response.text.splitlines() if line]
    assert [it["text"] for it in events if "text" in it] == [legible(f"delta {HOSTILE}")]
    assert "Content-Security-Policy" in response.headers


async def waterfall_of(hub, receipt):
    return await hub._inspect(lambda journal: read_waterfall(journal, receipt.submission_id, 0, None, {}))


def seconds(fall, line):
    """Each span's start, length and attempt."""
    return [
        (round((it.began_at - fall.ready_at) / 1000), it.took_ms and round(it.took_ms / 1000), it.attempt)
        for it in line.spans
    ]


@pytest.mark.virtual_time
@pytest.mark.any_backend
async def test_the_waterfall_has_each_try_wait_and_subagent_at_its_time(open_hub):
    failures = [ConnectionError("down")]

    async def flaky():
        await anyio.sleep(10)
        if failures:
            raise failures.pop()

    async def helper(turn):
        await anyio.sleep(7)

    async def chat(turn):
        async def outer():
            await anyio.sleep(2)
            await turn.step("inner", anyio.sleep, 3)

        await turn.step("outer", outer)
        await turn.sleep("nap", 20)
        await turn.call("team", Subtask("only", "helper", "help"))
        await turn.step("flaky", flaky, retries=1)

    async with open_hub(chat, helper) as hub:
        fall = await waterfall_of(hub, await hub.session("chat", "alice").prompt("go"))
    assert {line.call.path: seconds(fall, line) for line in fall.lines} == {
        "outer#1": [(0, 5, 1)],
        "outer#1/inner#1": [(2, 3, 1)],
        "nap#1": [(5, 20, 1)],
        "team#1": [(25, 7, 1)],
        "flaky#1": [(32, 10, 1), (42, 10, 1)],
    }
    assert [line.call.name for line in fall.lines] == ["outer", "inner", "nap", "team", "flaky"]
    assert [span.error for span in fall.lines[-1].spans] == ["ConnectionError: down", None]
    (task,) = fall.lines[3].subagents
    assert (task.status, round((task.ended_at - task.began_at) / 1000)) == ("completed", 7)


@pytest.mark.virtual_time
@pytest.mark.any_backend
async def test_the_waterfall_places_each_restart_and_owns_up_to_an_attempt_that_recorded_nothing(open_hub):
    async def chat(turn):
        for number in range(3):
            await turn.step(f"step {number}", anyio.sleep, 10)

    for lifetime in 15, 12, 4:
        async with open_hub(chat) as hub:
            receipt = await hub.session("chat", "alice").send("go", key="k")
            await anyio.sleep(lifetime)
    async with open_hub(chat) as hub, signed_in(hub) as client:
        await hub.wait(receipt.submission_id)
        fall = await waterfall_of(hub, receipt)
        page = words_of(await client.get(address("turn", id=receipt.submission_id)))
    assert [seconds(fall, line) for line in fall.lines] == [[(0, 10, 1)], [(15, 10, 2)], [(31, 10, 4)]]
    starts = {it.number: round((it.began_at - fall.ready_at) / 1000) for it in fall.attempts}
    assert starts == {1: 0, 2: 15, 4: 31}
    assert "1 attempt recorded nothing" in page


@pytest.mark.virtual_time
@pytest.mark.any_backend
async def test_a_step_of_many_tries_keeps_its_first_and_its_newest(open_hub):
    async def fail():
        raise ValueError("x" * 5000)

    async def chat(turn):
        with suppress(StepFailed):
            await turn.step("hopeless", fail, retries=MOST_SPANS + 9)
        await turn.ask("now what", None)

    async with open_hub(chat) as hub:
        receipt = await (session := hub.session("chat", "alice")).send("go")
        await anyio.sleep(3600)
        await until_state(session, "waiting")
        step, question = (await waterfall_of(hub, receipt)).lines
    assert [span.number for span in step.spans] == [1, *range(12, MOST_SPANS + 11)]
    assert len(step.call.spans) < 5000
    assert [span.took_ms for span in question.spans] == [None]
