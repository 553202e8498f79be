"""Mistakes in a user's handler that a run reports although the scenario asserts nothing."""

import asyncio
import copy
from contextlib import suppress
from functools import partial

import pytest
import trio

from coordinator import Agent, ReplayMismatch, StepFailed, Turn
from coordinator_sim import Faults, SimulationFailed, crash_everywhere, simulate, sweep


@pytest.fixture(params=["trio", "asyncio"])
def loop(request):
    return request.param


@pytest.fixture
def play(loop):
    return lambda handler, **options: simulate(
        killed_once, agents=[Agent("a", handler)], handlers=loop, faults=Faults.none(), **options
    )


async def killed_once(world):
    await world.hub.session("a", "1").send("go")
    await trio.sleep(5)
    await world.kill()


async def echo(value):
    return value


async def fickle(turn):
    await turn.step("stamp", echo, turn.attempt)
    await turn.sleep("nap", 10)


async def add_reply(messages):
    messages.append("reply")


def test_a_turn_that_dies_of_a_replay_mismatch_fails_the_run_unless_that_is_tolerated(play):
    with pytest.raises(
        SimulationFailed, match=r'stamp.*inside a step.*tolerate=\["replay mismatch"\]'
    ) as caught:
        play(fickle, tolerate=["changed argument"])
    assert caught.value.check == "replay mismatch"
    assert play(fickle, tolerate=["replay mismatch"]).outcomes == {"failed": 1}


@pytest.mark.parametrize("search", [partial(sweep, seeds=range(3)), crash_everywhere])
def test_each_search_reports_a_replay_mismatch_and_can_tolerate_it(search):
    with pytest.raises(SimulationFailed, match=r"\[replay mismatch\]"):
        search(killed_once, agents=[Agent("a", fickle)])
    assert search(killed_once, agents=[Agent("a", fickle)], tolerate="replay mismatch").errors["raised"]


def test_a_replay_mismatch_is_seen_inside_a_group_and_behind_another_error(play, loop):
    async def wrapping(turn):
        try:
            await turn.step("stamp", echo, turn.attempt)
        except ReplayMismatch as error:
            raise RuntimeError("the tool failed") from error

    async def handler(turn):
        async with trio.open_nursery() if loop == "trio" else asyncio.TaskGroup() as group:
            group.start_soon(wrapping, turn) if loop == "trio" else group.create_task(wrapping(turn))
        await turn.sleep("nap", 10)

    with pytest.raises(SimulationFailed, match=r"\[replay mismatch\]"):
        play(handler)


def test_a_replay_mismatch_that_is_known_only_after_the_handler_returns_is_the_handlers_too(play, loop):
    async def handler(turn):
        async with trio.open_nursery() if loop == "trio" else asyncio.TaskGroup() as group:
            group.start_soon(fickle, turn) if loop == "trio" else group.create_task(fickle(turn))

    with pytest.raises(SimulationFailed, match=r"\[replay mismatch\]"):
        play(handler)
    assert play(handler, tolerate=["replay mismatch"]).outcomes == {"failed": 1}


def test_a_handler_may_catch_a_replay_mismatch(play):
    async def handler(turn):
        with suppress(ReplayMismatch):
            await fickle(turn)

    assert play(handler).outcomes == {"completed": 1}


def test_a_step_that_changes_its_argument_fails_the_run_unless_that_is_tolerated(play):
    async def handler(turn):
        await turn.step("model", add_reply, ["hello"], timeout=5)

    words = r'argument 1 of step \'model\'.*return the new value.*tolerate=\["changed argument"\]'
    with pytest.raises(SimulationFailed, match=words) as caught:
        play(handler, tolerate=["replay mismatch"])
    assert caught.value.check == "changed argument"
    assert play(handler, tolerate=["changed argument"]).outcomes == {"completed": 1}


async def change_deeply(request):
    request["messages"][0]["seen"] = True


async def change_and_raise(messages):
    messages.clear()
    raise KeyError


@pytest.mark.parametrize(
    "step",
    [
        lambda turn: turn.step("s", change_deeply, {"messages": ({"seen": 1},)}),
        lambda turn: turn.step("s", change_and_raise, [1]),
        lambda turn: turn.step("s", partial(add_reply, [])),
        lambda turn: turn.step("s", partial(add_reply, messages=[])),
        lambda turn: turn.step("s", add_reply, [turn.state]),
        lambda turn: turn.step("outer", lambda: turn.step("s", add_reply, [])),
    ],
)
def test_a_change_is_seen_wherever_the_step_makes_it(play, step):
    async def handler(turn):
        with suppress(StepFailed):
            await step(turn)

    with pytest.raises(SimulationFailed, match=r"\[changed argument\].*step 's'"):
        play(handler)


def test_a_step_may_change_the_state_a_client_or_a_copy(play):
    class Client:
        calls = 0

    async def use(client, pool):
        client.calls += 1
        pool.pop()

    async def handler(turn):
        assert issubclass(type(turn), Turn)
        assert copy.copy(turn).submission_id == turn.submission_id
        turn.state = {"messages": [{}]}
        await turn.step("whole", change_deeply, turn.state)
        await turn.step("part", add_reply, turn.state["messages"])
        await turn.step("wrapped", change_deeply, {"messages": [turn.state]})
        await turn.step("client", use, Client(), [Client()])
        messages = [float("nan")]
        messages.append(await turn.step("read", lambda messages: add_reply([*messages]), messages))

    assert play(handler).outcomes == {"completed": 1}
