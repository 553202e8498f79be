"""A person who keeps typing: debounce, interruptions, and waiting for a follow-up."""

import anyio
import pytest

from coordinator import Agent, InvalidInput, Route, Subtask
from coordinator.testing import run_turn
from coordinator_storage import DispatchInput, Message, open_store

from .rigs import HOUR, MOMENT, Gates, Outside, result_of, settled, until, until_state


async def gathering(turn):
    return [anyio.current_time(), turn.message.body, *(it.body for it in await turn.take())]


PATIENT = Agent("chat", gathering, debounce=2, max_debounce=5)


@pytest.mark.virtual_time
@pytest.mark.parametrize(
    ("fragments", "expected"),
    [("a", [[2, "a"]]), ("ab", [[3.5, *"ab"]]), ("abcde", [[5, *"abcd"], [8, "e"]])],
)
async def test_a_turn_starts_when_it_is_quiet_or_has_waited_the_maximum(open_hub, fragments, expected):
    async with open_hub(PATIENT) as hub:
        session, began, receipts = hub.session("chat", "alice"), anyio.current_time(), []
        for fragment in fragments:
            receipts.append(await session.send(fragment))
            assert "quiet" in (await session.status()).reason
            await anyio.sleep(1.5)
        turns = [it.result for it in await settled(hub, receipts) if it.answered_by is None]
    assert [[round(at - began, 2), *bodies] for at, *bodies in turns] == expected


async def test_a_prompt_does_not_wait_nor_does_what_is_ahead_of_it(open_hub):
    gates = Gates()
    async with open_hub(Agent("chat", gates.chat, debounce=HOUR)) as hub:
        session = hub.session("chat", "alice")
        await session.send("a")
        await anyio.sleep(MOMENT)
        assert (await session.status()).state == "queued"
        assert await result_of(session, "b") == "b"
        await session.send("hold", join=False)
        await gates.reached("hold")
        receipts = [await session.send(body, join=body != "d") for body in "cde"]
        gates.open("hold")
        assert [it.result for it in await settled(hub, receipts[:2])] == ["c", "d"]
        await session.abort()
        assert (await hub.wait(receipts[2].submission_id)).outcome == "aborted"


@pytest.mark.virtual_time
@pytest.mark.reopens
async def test_fragments_and_their_wait_outlast_a_restart(restarting):
    async with restarting(PATIENT) as hub:
        began, receipts = anyio.current_time(), await hub.session("chat", "alice").send_many(["a", "b"])
        await anyio.sleep(1)
    async with restarting(PATIENT) as hub:
        at, *bodies = (await hub.wait(receipts[0].submission_id)).result
    assert (round(at - began, 2), bodies) == (2, ["a", "b"])


async def test_an_interruption_aborts_the_running_turn_alone_and_only_once(open_hub):
    gates = Gates()
    async with open_hub(gates.chat) as hub:
        session = hub.session("chat", "alice")
        receipts = await session.send_many(["hold 1", "hold 2"])
        await gates.reached("hold 1")
        receipts.append(await session.send("wait!", interrupt=True, key="k"))
        await gates.reached("hold 2")
        assert (await session.send("wait!", interrupt=True, key="k")).duplicate
        gates.open("hold 2")
        assert [it.result or it.outcome for it in await settled(hub, receipts)] == [
            "aborted",
            "hold 2",
            "wait!",
        ]
        assert await result_of(session, "idle", interrupt=True) == "idle"


async def test_an_interruption_reaches_a_parked_turn_and_its_subagents(open_hub):
    async def chat(turn):
        return (
            turn.message.body
            if turn.message.body == "stop"
            else await turn.call("help", Subtask("a", "helper", "go"))
        )

    async def helper(turn):
        await turn.ask("may I", None)

    async with open_hub(chat, helper) as hub:
        session = hub.session("chat", "alice")
        first = await session.send("go")
        await until(hub.questions)
        assert await result_of(session, "stop", interrupt=True) == "stop"
        await hub.wait_idle()
        assert ((await hub.wait(first.submission_id)).outcome, await hub.questions()) == ("aborted", [])


async def listening(turn):
    return [it.body for it in await turn.take(lambda message: message.body != "no", wait=True)]


@pytest.mark.reopens
async def test_waiting_for_a_follow_up_holds_no_slot_and_outlasts_a_restart(restarting):
    async with restarting(listening) as hub:
        first = await (session := hub.session("listening", "alice")).send("a")
        await until_state(session, "waiting")
        assert "follow-up" in (await session.status()).reason
        assert hub.statistics().running == 0
    async with restarting(listening) as hub:
        await hub.session("listening", "alice").send_many(["b", "c"])
        assert (await hub.wait(first.submission_id)).result == ["b", "c"]


async def test_a_follow_up_that_is_there_already_or_falls_due_is_taken(open_hub):
    async with open_hub(listening) as hub:
        session = hub.session("listening", "alice")
        assert (await settled(hub, await session.send_many(["a", "b"])))[0].result == ["b"]
        receipts = [await session.send("c"), await session.send("d", delay=MOMENT)]
        assert (await settled(hub, receipts))[0].result == ["d"]


async def test_a_message_that_cannot_join_does_not_make_the_wait_spin(open_hub):
    async with open_hub(listening) as hub:
        session = hub.session("listening", "alice")
        await session.send_many(["a", "no"])
        await anyio.sleep(MOMENT)
        await until(lambda: is_parked(session))
        commits = hub.statistics().commits
        await session.send("behind it")
        await anyio.sleep(MOMENT)
        assert (await is_parked(session), hub.statistics().commits) == (True, commits + 1)


async def is_parked(session):
    return (await session.status()).state == "waiting"


@pytest.mark.reopens
async def test_a_follow_up_races_a_step_and_wins_again_on_replay(restarting):
    gates = Gates()

    async def chat(turn):
        async def first(call):
            ends.append(await call)
            race.cancel_scope.cancel()

        texts = [turn.message.body]
        while True:
            ends = []
            async with anyio.create_task_group() as race:
                race.start_soon(first, turn.step("model", gates.stop_at, " ".join(texts)))
                race.start_soon(first, turn.take(wait=True))
            if not (more := [it.body for end in ends if isinstance(end, list) for it in end]):
                return ends
            texts += more

    async with restarting(chat) as hub:
        receipt = await hub.session("chat", "alice").send("a")
        await gates.reached("a")
        await hub.session("chat", "alice").send("b")
        await gates.reached("a b")
    gates.open("a b")
    async with restarting(chat) as hub:
        assert (await hub.wait(receipt.submission_id)).result == ["a b"]
    assert gates.arrivals == ["a", "a b", "a b"]


@pytest.mark.virtual_time
@pytest.mark.reopens
async def test_a_message_from_the_bare_store_wakes_the_wait(open_hub, database):
    async with open_hub(listening) as hub:
        first = await (session := hub.session("listening", "alice")).send("a")
        await until_state(session, "waiting")
    async with open_store(database) as store:
        await store.submissions.admit_dispatch(
            DispatchInput(
                dispatch_id="d",
                agent="listening",
                id="alice",
                message=Message("b"),
                accepted_at=1,
                instance_uid=first.uid,
            )
        )
    async with open_hub(listening) as hub:
        assert (await hub.wait(first.submission_id)).result == ["b"]


async def test_a_reply_has_the_meta_of_the_last_message_taken(open_hub):
    async def chat(turn):
        await turn.post("before", "typing")
        await turn.take()
        await turn.post("elsewhere", "audit", to=Route("out", "log", meta="its own"))
        await turn.post("after", "typing")
        return "done"

    outside = Outside()
    async with open_hub(Agent("chat", chat, debounce=HOUR), sinks=[outside.sink]) as hub:
        session = hub.session("chat", "alice")
        for number in range(3):
            await session.send("hi", reply_to=Route("out", 7, meta=number))
        await session.prompt("now")
        await hub.wait_idle()
    ours = [(it.route.meta, it.last_meta) for it in outside.delivered if it.route.target == 7]
    assert ours == [(0, 0), (0, 2), (0, 2)]
    assert {it.last_meta for it in outside.delivered if it.route.target == "log"} == {"its own"}


async def test_a_unit_test_neither_waits_nor_hangs():
    async def rated(turn):
        return await turn.step("model", anyio.sleep, 0, rate="openai", cost=5)

    assert (await run_turn(Agent("chat", rated, debounce=HOUR), "a")).outcome == "completed"
    with pytest.raises(InvalidInput, match="follow-up"):
        await run_turn(listening, "a")


@pytest.mark.virtual_time
async def test_a_wait_names_what_is_in_its_way_and_ends_once_another_branch_takes_that(open_hub):
    async def chat(turn):
        async def take_later():
            await turn.sleep("later", 60)
            await turn.take(lambda it: it.body == "more", name="more")

        async with anyio.create_task_group() as group:
            group.start_soon(take_later)
            return [it.body for it in await turn.take(lambda it: it.body == "stop", wait=True)]

    async with open_hub(chat) as hub:
        session = hub.session("chat", "alice")
        first, more, _ = [await session.send(body) for body in ("go", "more", "stop")]
        await anyio.sleep(1)
        assert f"{more.submission_id!r}, cannot join" in (await session.status()).reason
        assert (await hub.wait(first.submission_id)).result == ["stop"]


async def test_an_interruption_with_no_message_aborts_nothing(open_hub):
    gates = Gates()
    async with open_hub(gates.chat) as hub:
        receipt = await (session := hub.session("chat", "alice")).send("hold")
        await gates.reached("hold")
        await session.send_many([], interrupt=True)
        gates.open("hold")
        assert (await hub.wait(receipt.submission_id)).outcome == "completed"
