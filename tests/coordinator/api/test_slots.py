"""Run slots, and turns that wait for other submissions."""

from functools import partial

import anyio
import pytest

from coordinator import Agent, Deadlock, Subtask

from .rigs import MOMENT, Gates, echo, gather, result_of, settled, until_state, value_of


async def test_slots_are_first_come_first_served_and_a_backlog_does_not_keep_one(open_hub):
    gates, order = Gates(), []

    async def chat(turn):
        order.append(turn.message.body)
        await gates.chat(turn)

    async with open_hub(chat, max_running=1) as hub:
        await hub.session("chat", "alice").send_many(["hold", "alice 2", "alice 3"])
        for id in ("carol", "bob"):
            await hub.session("chat", id).send(id)
        gates.open("hold")
        await hub.wait_idle()
    assert order == ["hold", "carol", "bob", "alice 2", "alice 3"]


@pytest.mark.any_backend
async def test_an_agents_own_limit_holds_up_no_other_agent(open_hub):
    gates = Gates()
    async with open_hub(Agent("chat", gates.chat, max_running=2), echo, max_running=3) as hub:
        receipts = [await hub.session("chat", id).send(f"hold {id}") for id in "abcd"]
        assert await result_of(hub.session("echo", "alice")) == "go"
        assert sorted(gates.arrivals) == ["hold a", "hold b"]
        gates.open("hold a")
        await gates.reached("hold c")
        assert (hub.statistics().running, hub.statistics().waiting_for_slot) == (2, 1)
        gates.open("hold b", "hold c", "hold d")
        assert {s.outcome for s in await settled(hub, receipts)} == {"completed"}


@pytest.mark.any_backend
async def test_a_message_that_waits_for_a_slot_is_aborted_without_one(open_hub):
    gates = Gates()
    async with open_hub(gates.chat, max_running=1) as hub:
        await hub.session("chat", "alice").send("hold")
        receipt = await hub.session("chat", "bob").send("queued")
        await hub.abort(receipt.submission_id)
        assert (await hub.wait(receipt.submission_id)).outcome == "aborted"
        gates.open("hold")
        assert await result_of(hub.session("chat", "carol")) == "go"


async def test_a_turn_that_wakes_runs_no_step_until_it_has_a_slot_again(open_hub):
    gates = Gates()

    async def asker(turn):
        await turn.ask("approve", None)
        await turn.step("after", gates.stop_at, "after")

    async with open_hub(asker, gates.chat, max_running=1) as hub:
        await hub.session("asker", "alice").send("go")
        await hub.session("chat", "bob").send("hold")
        await gates.reached("hold")
        await hub.answer((await hub.questions())[0].id, True)
        await anyio.sleep(MOMENT)
        assert gates.arrivals == ["hold"]
        gates.open("hold")
        await gates.reached("after")


@pytest.mark.any_backend
@pytest.mark.parametrize("where", ["in the handler", "in a step", "in two branches"])
async def test_wait_and_prompt_inside_a_turn_give_up_its_slot(open_hub, where):
    async def chat(turn):
        prompt = partial(result_of, turn.hub.session("echo", "bob"))

        async def send_and_wait():
            receipt = await turn.hub.session("echo", "carol").send("go")
            return (await turn.hub.wait(receipt.submission_id)).result

        if where == "in a step":
            return [await turn.step("prompt", prompt), await turn.step("wait", send_and_wait)]
        if where == "in two branches":
            return await gather(prompt, send_and_wait)
        return [await prompt(), await send_and_wait()]

    async with open_hub(chat, echo, max_running=1) as hub:
        assert await result_of(hub.session("chat", "alice")) == ["go", "go"]


async def test_waiting_for_work_behind_oneself_is_a_deadlock_but_for_settled_work_is_not(open_hub):
    async def chat(turn):
        if turn.message.body != "wait":
            return turn.message.body
        behind = await turn.session.send("behind")
        for wait in (
            partial(turn.session.prompt, "never sent"),
            partial(turn.hub.wait, behind.submission_id),
            partial(turn.hub.wait, turn.submission_id),
        ):
            with pytest.raises(Deadlock, match="behind"):
                await wait()
        return (await turn.hub.wait(earlier.submission_id)).result

    async with open_hub(chat) as hub:
        earlier = await hub.session("chat", "alice").prompt("earlier")
        assert await result_of(hub.session("chat", "alice"), "wait") == "earlier"
        await hub.wait_idle()
        assert hub.statistics().submissions == 3


@pytest.mark.any_backend
async def test_two_turns_that_wait_for_each_other_are_a_deadlock(open_hub):
    gates = Gates()

    async def chat(turn):
        if turn.message.body in ("alice", "bob"):
            await gates.stop_at(turn.session.id)
            await turn.hub.session("chat", turn.message.body).prompt("hello")

    async with open_hub(chat) as hub:
        receipts = [await hub.session("chat", id).send(to) for id, to in [("alice", "bob"), ("bob", "alice")]]
        gates.open("alice")
        await until_state(hub.session("chat", "alice"), "waiting")
        gates.open("bob")
        alice, bob = await settled(hub, receipts)
    assert (alice.outcome, bob.error.type) == ("completed", "Deadlock")


@pytest.mark.any_backend
async def test_a_subagent_that_waits_for_its_caller_is_a_deadlock(open_hub):
    async def parent(turn):
        return (await turn.call("call", Subtask("task", "child", "go"))).results["task"].error.type

    async def child(turn):
        await turn.hub.session("parent", "alice").prompt("hello")

    async with open_hub(parent, child) as hub:
        assert await result_of(hub.session("parent", "alice")) == "Deadlock"


@pytest.mark.any_backend
async def test_a_turn_with_a_branch_at_work_keeps_its_slot(open_hub):
    gates = Gates()

    async def mixed(turn):
        await gather(partial(turn.ask, "approve", None), partial(turn.step, "work", gates.stop_at))
        return await turn.step("last", value_of, 1)

    async with open_hub(mixed, echo, max_running=1) as hub:
        await hub.session("mixed", "alice").send("go")
        await gates.reached()
        receipt = await hub.session("echo", "bob").send("go")
        await anyio.sleep(MOMENT)
        assert (await hub.get(receipt.submission_id)).status == "queued"
        gates.open()
        assert (await hub.wait(receipt.submission_id)).result == "go"
