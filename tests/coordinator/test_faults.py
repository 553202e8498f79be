"""Faults inside a living process: the disk, a commit, an actor, a supervisor and the wall clock."""

import logging
from contextlib import suppress
from functools import partial

import pytest
import trio

from coordinator import Agent, Entry, Message, Reset, Route, Sink, Subtask, Unavailable, Undeliverable
from coordinator_storage.journal.sqlite import SqliteBackend

from .api.rigs import (
    CHAT,
    DAY,
    HOUR,
    Gates,
    Outside,
    echo,
    gather,
    inputs_of,
    result_of,
    settled,
    until,
    value_of,
)


def lose_the_next_commits_answer(hub, *, is_written):
    backend = hub._root.engine.journal.backend
    commit = backend.commit

    async def failing(batch):
        backend.commit = commit
        if is_written:
            await commit(batch)
        raise Unavailable("the disk stopped answering")

    backend.commit = failing


async def healed(hub):
    await until(lambda: hub.statistics().available)


async def test_a_full_disk_refuses_clearly_and_heals_without_a_restart(machine, autojump_clock):
    gates, heard = Gates(), []

    async def wait():
        heard.append(await hub.wait(running.submission_id))

    async with machine.open(Agent("chat", gates.chat, max_attempts=1, timeout=60)) as hub:
        session = hub.session("chat", "alice")
        running = await session.send("hold")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(wait)
            await trio.sleep(1)
            machine.disk_is_full = True
            for _ in range(3):
                with pytest.raises(Unavailable, match=r"full|space"):
                    await session.send("refused", key="k")
                await trio.sleep(100)
            assert heard == []
            gates.open("hold")
            machine.disk_is_full = False
        assert heard[0].result == "hold"
        await session.prompt("refused", key="k")
        assert await inputs_of(session) == ["hold", "refused"]
        assert hub.statistics().restarts >= 1


async def test_the_block_can_be_left_while_the_disk_is_full(machine, autojump_clock):
    gates = Gates()
    with trio.fail_after(HOUR):
        async with machine.open(gates.chat, drain=10) as hub:
            receipt = await hub.session("chat", "alice").send("hold")
            machine.disk_is_full = True
            await trio.sleep(60)
    machine.disk_is_full = False
    gates.open("hold")
    async with machine.open(gates.chat) as hub:
        assert (await hub.wait(receipt.submission_id)).result == "hold"


@pytest.mark.parametrize("is_written", [False, True])
async def test_a_send_whose_commit_failed_is_settled_once_when_retried_with_its_key(
    machine, autojump_clock, is_written
):
    async with machine.open(echo) as hub, hub.session("echo", "alice").watch() as events:
        session = hub.session("echo", "alice")
        lose_the_next_commits_answer(hub, is_written=is_written)
        with pytest.raises(Unavailable):
            await session.send("go", key="k")
        with pytest.raises(Unavailable, match="reopening"):
            await session.history()
        await healed(hub)
        assert (await session.send("go", key="k")).duplicate == is_written
        await hub.wait_idle()
        await hub.stop()
        assert [event.offset async for event in events if isinstance(event, Entry)] == [1, 2]


@pytest.mark.parametrize(("is_written", "attempt"), [(False, 2), (True, 1)])
async def test_a_settlement_whose_commit_failed_is_heard_and_replied_to_once(
    machine, autojump_clock, is_written, attempt
):
    outside = Outside()

    async def chat(turn):
        if turn.attempt == 1:
            lose_the_next_commits_answer(turn.hub, is_written=is_written)
        return turn.attempt

    async with machine.open(chat, sinks=[outside.sink]) as hub:
        assert await result_of(hub.session("chat", "alice"), reply_to=CHAT) == attempt
        await hub.wait_idle()
    assert outside.said == [attempt]


async def test_a_failed_commit_costs_an_attempt_only_to_turns_with_a_write_in_it(machine, autojump_clock):
    gates = Gates()

    async def writer(turn):
        lose_the_next_commits_answer(turn.hub, is_written=False)
        with suppress(Exception):
            await turn.step("step", value_of, 1)
        return "it took the failure for its own"

    agents = Agent("chat", gates.chat, max_attempts=1), Agent("writer", writer, max_attempts=1)
    async with machine.open(*agents) as hub, hub.watch(agent="chat") as events:
        bystander = await hub.session("chat", "alice").send("hold")
        await gates.reached("hold")
        assert (await hub.session("writer", "bob").prompt("go")).error.code == "exhausted"
        gates.open("hold")
        assert (await hub.wait(bystander.submission_id)).result == "hold"
        assert [type(await anext(events)) for _ in range(3)] == [Entry, Reset, Entry]


async def test_a_turn_that_ends_behind_a_commit_which_fails_keeps_its_time(machine, autojump_clock):
    gates = Gates()

    async def chat(turn):
        await gates.stop_at()
        await trio.sleep(30 if turn.attempt > 1 else 0)
        return "in time"

    async def stall_and_fail(batch):
        gates.open()
        await trio.sleep(1)
        raise Unavailable("the disk stopped answering")

    async with machine.open(chat, echo) as hub:
        receipt = await hub.session("chat", "alice").send("hi")
        await gates.reached()
        backend = hub._root.engine.journal.backend
        backend.commit = stall_and_fail
        with pytest.raises(Unavailable):
            await hub.session("echo", "bob").send("hi")
        del backend.commit
        assert (await hub.wait(receipt.submission_id)).result == "in time"


async def test_a_fault_in_one_actor_restarts_that_session_alone(machine, autojump_clock):
    gates = Gates()
    async with machine.open(gates.chat) as hub:
        alice, bob = hub.session("chat", "alice"), hub.session("chat", "bob")
        receipts = [await alice.send("hold alice"), await bob.send("hold bob")]
        await trio.sleep(1)
        machine.faults["actor.message"] = 1
        with pytest.raises(Unavailable, match="same key"):
            await alice.send("next", key="k")
        receipts.append(await alice.send("next", key="k"))
        gates.open("hold alice", "hold bob")
        assert [s.result for s in await settled(hub, receipts)] == ["hold alice", "hold bob", "next"]
    assert gates.arrivals.count("hold bob") == 1


async def test_the_status_of_a_restarting_session_blames_no_run_slot(machine, autojump_clock):
    async with machine.open(Agent("echo", echo, debounce=HOUR)) as hub:
        session = hub.session("echo", "alice")
        await session.send("hi")
        machine.faults["actor.message"] = 1
        with pytest.raises(Unavailable):
            await session.status()
        assert (await session.status()).reason == "it is restarting after an internal error"
        assert "debounce" in (await session.status()).reason


@pytest.mark.parametrize("supervisor", ["relay", "leases", "reconciler", "janitor"])
async def test_a_supervisor_that_fails_is_restarted_and_does_its_job(machine, autojump_clock, supervisor):
    outside = Outside()
    machine.faults[f"supervisor.{supervisor}"] = 3
    agent = Agent("chat", Gates().chat, timeout=100)
    async with machine.open(agent, sinks=[outside.sink], retain=60) as hub:
        receipt = await hub.session("chat", "alice").send("hold", reply_to=CHAT)
        await trio.sleep(90)
        assert (await hub.get(receipt.submission_id)).lease_expires_at > machine.now_ms()
        await trio.sleep(200)
        assert [item.data["error"]["code"] for item in outside.delivered] == ["timed_out"]
        assert (await hub.get(receipt.submission_id), hub.statistics().restarts) == (None, 3)


async def test_an_attempt_lost_inside_the_process_is_recovered_by_its_lease(machine, autojump_clock):
    async def chat(turn):
        return turn.attempt

    machine.faults["attempt.ending"] = 1
    async with machine.open(chat, lease=30, max_running=1) as hub:
        assert await result_of(hub.session("chat", "alice")) == 2
    assert 30 <= trio.current_time() <= 61


@pytest.mark.parametrize("jump_ms", [2 * DAY * 1000, -2 * DAY * 1000])
async def test_a_jump_of_the_wall_clock_delays_no_timer_and_displaces_no_live_attempt(
    machine, autojump_clock, jump_ms
):
    ended = {}

    async def chat(turn):
        body = turn.message.body
        if body != "delayed":
            await (trio.sleep(50) if body == "work" else turn.sleep("sleep", 50))
        ended[body] = (round(trio.current_time()), turn.attempt)

    async with machine.open(Agent("chat", chat, timeout=60)) as hub:
        for body in ("work", "sleep", "delayed"):
            await hub.session("chat", body).send(body, delay=50 if body == "delayed" else None)
        await trio.sleep(5)
        machine.wall_clock_offset_ms = jump_ms
        await trio.sleep(60)
    due = 30 if jump_ms > 0 else 50
    assert ended == {"work": (50, 1), "sleep": (due, 1), "delayed": (due, 1)}


async def test_a_send_that_is_cancelled_at_any_point_harms_no_other(machine, autojump_clock):
    machine.tune(uncommitted_bytes=1)

    async def send_and_give_up(patience):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(partial(session.send, str(patience), key=str(patience)))
            for _ in range(patience):
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
        await session.send(str(patience), key=str(patience))

    async with machine.open(echo) as hub:
        session = hub.session("echo", "alice")
        await gather(*(partial(send_and_give_up, patience) for patience in range(20)))
        await hub.wait_idle()
        assert sorted(map(int, await inputs_of(session))) == list(range(20))


async def test_logs_carry_ids_and_no_bodies(machine, autojump_clock, caplog):
    caplog.set_level(logging.DEBUG)
    secret = "a private word"

    async def chat(turn):
        turn.append(secret)
        await turn.post("post", await turn.step("step", value_of, secret))
        await turn.call("call", Subtask("task", "echo", secret))
        await turn.ask("ask", secret, timeout=100)
        raise ValueError("no luck")

    async def refuse(item):
        raise Undeliverable(secret) if item.attempt > 1 else ConnectionError()

    options = {"sinks": [Outside(refuse).sink]}
    async with machine.open_until_killed(chat, echo, **options) as hub:
        session = hub.session("chat", "alice")
        receipt = await session.send(Message(secret, data=secret), reply_to=Route("out", secret))
        await trio.sleep(50)
    async with machine.open(chat, echo, **options) as hub:
        await hub.wait_idle()
    assert secret not in caplog.text
    for event in ("admitted", "starts", "interrupted", "raised", "settled"):
        lines = [message for message in caplog.messages if event in message]
        assert any(receipt.submission_id in line and session.key in line for line in lines), event


@pytest.mark.parametrize("outside_call", ["step", "sink"])
async def test_nothing_reaches_the_outside_once_ownership_may_have_lapsed(
    machine, autojump_clock, monkeypatch, outside_call
):
    lapsed, calls = [], []

    def check_ownership(backend):
        if lapsed:
            raise Unavailable(lapsed.pop())

    async def call(*_):
        calls.append(hub.statistics().restarts)

    async def chat(turn):
        if turn.attempt == 1:
            lapsed.append("the heartbeat lapsed")
        return await turn.step("buy", call) if outside_call == "step" else "reply"

    monkeypatch.setattr(SqliteBackend, "check_ownership", check_ownership)
    async with machine.open(chat, sinks=[Sink("out", call)]) as hub:
        await hub.session("chat", "alice").send("go", reply_to=CHAT)
        await hub.wait_idle()
    assert calls == [1]  # Only once it had reopened, and so was the owner again.
