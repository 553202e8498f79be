"""A person who keeps typing: debounce, interruptions, and waiting for a follow-up."""

from datetime import UTC, datetime
from itertools import pairwise

import anyio
import pytest
import trio

from coordinator import Agent, InvalidInput, Limits, Rate, Route, Subtask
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


@pytest.mark.reopens
async def test_one_take_gets_a_whole_burst_and_so_does_its_replay(restarting):
    gates, fragments = Gates(), [str(number) for number in range(300)]

    async def chat(turn):
        taken = [turn.message, *await turn.take()]
        await gates.stop_at()
        return [it.body for it in taken]

    async with restarting(Agent("chat", chat, debounce=MOMENT)) as hub:
        receipts = await hub.session("chat", "alice").send_many(fragments)
        await gates.reached()
    gates.open()
    async with restarting(chat) as hub:
        assert (await hub.wait(receipts[-1].submission_id)).result == fragments


async def test_a_burst_is_still_taken_within_the_bytes_of_one_message(open_hub):
    async def chat(turn):
        return [len(await turn.take()) for _ in range(3)]

    async with open_hub(Agent("chat", chat, debounce=MOMENT), limits=Limits(message_bytes=10_000)) as hub:
        receipts = await hub.session("chat", "alice").send_many(["x" * 4000] * 5)
        assert (await hub.wait(receipts[-1].submission_id)).result == [2, 2, 0]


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


@pytest.mark.virtual_time
async def test_a_message_that_cannot_join_does_not_make_the_wait_spin(open_hub):
    async def chat(turn):
        async with anyio.create_task_group() as group:
            group.start_soon(turn.sleep, "patience", HOUR)
            await listening(turn)

    async with open_hub(chat) as hub:
        session = hub.session("chat", "alice")
        await session.send_many(["a", "no"])
        await anyio.sleep(1)
        await until(lambda: is_parked(session))
        commits = hub.statistics().commits
        await session.send("behind it")
        await anyio.sleep(60)
        assert (await is_parked(session), hub.statistics().commits) == (True, commits + 1)


async def listening_once(turn):
    return await listening(turn) if turn.message.body == "listen" else turn.message.body


@pytest.mark.parametrize("obstacle", ["prompt", "alone", "schedule", "elsewhere", "rejected", "aborted"])
async def test_a_wait_ends_empty_when_the_next_message_cannot_join(open_hub, obstacle):
    async def chat(turn):
        await gates.stop_at()
        return await listening_once(turn)

    gates = Gates()
    async with open_hub(chat, sinks=[Outside().sink]) as hub:
        first = await (session := hub.session("chat", "alice")).send("listen")
        if obstacle == "aborted":
            await hub.abort((await session.send("never mind")).submission_id)
        gates.open()
        if obstacle == "prompt":
            assert await result_of(session, "now") == "now"
        elif obstacle == "schedule":
            await session.schedule("reminder", "now", at=datetime(2001, 1, 1, tzinfo=UTC))
        elif obstacle != "aborted":
            route = Route("out", 7) if obstacle == "elsewhere" else None
            await session.send(
                "no" if obstacle == "rejected" else "yes", join=obstacle != "alone", reply_to=route
            )
        assert (await hub.wait(first.submission_id)).result == []


async def test_a_wait_ends_empty_in_a_turn_that_nothing_can_join(open_hub):
    async with open_hub(listening) as hub:
        assert await result_of(hub.session("listening", "alice")) == []


@pytest.mark.virtual_time
@pytest.mark.parametrize("rival", ["step", "sleep", "rate", "submission"])
async def test_a_wait_in_vain_lasts_for_as_long_as_its_turn_has_anything_else(open_hub, rival):
    async def chat(turn):
        rivals = {
            "step": lambda: turn.step("model", anyio.sleep, 60),
            "sleep": lambda: turn.sleep("rest", 60),
            "rate": lambda: turn.step("model", anyio.sleep, 0, rate="api"),
            "submission": lambda: turn.hub.session("slow", "bob").prompt("go"),
        }
        await turn.step("first", anyio.sleep, 0, rate="api")
        began = anyio.current_time()
        async with anyio.create_task_group() as group:
            group.start_soon(rivals[rival])
            return [await turn.take(wait=True), int(anyio.current_time() - began)]

    async def slow(turn):
        await anyio.sleep(60)

    async with open_hub(chat, slow, rates=[Rate("api", 1, per=60)]) as hub:
        assert await result_of(hub.session("chat", "alice")) == [[], 60]


@pytest.mark.virtual_time
@pytest.mark.reopens
async def test_a_turn_that_slept_through_a_restart_ends_its_wait_for_a_prompt(restarting):
    async with restarting(listening_once) as hub:
        first = await hub.session("listening_once", "alice").send("listen")
        await anyio.sleep(60)
    async with restarting(listening_once) as hub:
        assert await result_of(hub.session("listening_once", "alice"), "now") == "now"
        assert (await hub.wait(first.submission_id)).result == []


@pytest.mark.reopens
async def test_a_wait_that_ended_empty_does_so_on_replay_and_the_turn_can_clear_its_way(restarting):
    gates = Gates()

    async def chat(turn):
        heard = await listening(turn)
        cleared = await turn.take(lambda it: it.body == "no", name="clear")
        await gates.stop_at()
        return [heard, len(cleared), await listening(turn)]

    async with restarting(chat) as hub:
        first, *_ = await hub.session("chat", "alice").send_many(["a", "no", "yes"])
        await gates.reached()
    gates.open()
    async with restarting(chat) as hub:
        assert (await hub.wait(first.submission_id)).result == [[], 1, ["yes"]]


@pytest.mark.virtual_time
@pytest.mark.any_backend
async def test_a_handler_that_waits_in_vain_for_ever_is_slowed_and_named_and_times_out(open_hub, caplog):
    times = []

    async def chat(turn):
        while await turn.take(wait=True) == []:
            times.append(anyio.current_time())

    async with open_hub(Agent("chat", chat, timeout=600)) as hub:
        assert (await hub.session("chat", "alice").prompt("go")).error.code == "timed_out"
    gaps = [round(later - earlier, 2) for earlier, later in pairwise(times)]
    assert gaps == [*[0.25] * 9, 0.5, 1, 2, 4, 8, 16, 32, *[64] * 8]
    assert caplog.text.count("keeps calling turn.take(wait=True)") == 1


@pytest.mark.virtual_time
@pytest.mark.any_backend
async def test_a_turn_that_goes_on_taking_messages_is_not_slowed_by_its_empty_takes(open_hub):
    async def chat(turn):
        began = anyio.current_time()
        for _ in range(12):
            assert await listening(turn) == []
            await turn.take(lambda it: it.body == "no", name="clear")
            await turn.session.send("no")
        return round(anyio.current_time() - began, 2)

    async with open_hub(chat) as hub:
        first, _ = await hub.session("chat", "alice").send_many(["a", "no"])
        assert (await hub.wait(first.submission_id)).result == 3


@pytest.mark.virtual_time
@pytest.mark.any_backend
async def test_a_loop_that_stalls_between_two_steps_does_not_end_the_wait_that_races_them(open_hub):
    async def chat(turn):
        async def think():
            await turn.step("first", anyio.sleep, 1)
            for number in range(100):
                trio.lowlevel.current_clock().jump(1 if number == 50 else 0)
                await anyio.sleep(0)
            await turn.step("second", anyio.sleep, 1)
            race.cancel_scope.cancel()

        async with anyio.create_task_group() as race:
            race.start_soon(think)
            await turn.take(wait=True)
            race.cancel_scope.cancel()
            return "the take won"
        return "the steps won"

    async with open_hub(chat) as hub:
        assert await result_of(hub.session("chat", "alice")) == "the steps won"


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
