"""A handler that uses asyncio's own tools cannot tell that it was restarted."""

import asyncio
import gc
from contextlib import suppress

import pytest

from coordinator import Agent, StaleAttempt
from coordinator.aio import open_coordinator

from ..api.rigs import Gates, until, until_state
from .conftest import on_asyncio

REPLAYS = 6


async def as_completed(calls):
    return [await call for call in asyncio.as_completed(calls)]


async def wait_for_first(calls):
    done, pending = await asyncio.wait(map(asyncio.create_task, calls), return_when=asyncio.FIRST_COMPLETED)
    return [task.result() for task in done] + await asyncio.gather(*pending)


async def cancel_the_loser(calls):
    done, (loser,) = await asyncio.wait(map(asyncio.create_task, calls), return_when=asyncio.FIRST_COMPLETED)
    loser.cancel()
    return [task.result() for task in done]


async def gather(calls):
    return await asyncio.gather(*calls)


@pytest.mark.parametrize(
    ("combine", "expected"),
    [
        (as_completed, ["y", "x"]),
        (wait_for_first, ["y", "x"]),
        (cancel_the_loser, ["y"]),
        (gather, ["x", "y"]),
    ],
)
@on_asyncio
async def test_two_steps_of_one_name_combine_alike_in_every_replay(path, combine, expected):
    gates, seen = Gates(), []

    async def chat(turn):
        seen.append(await combine([turn.step("search", gates.stop_at, word) for word in "xy"]))
        await asyncio.Event().wait()

    def open_hub():
        return open_coordinator(path, agents=[Agent("chat", chat)], drain=0)

    async with open_hub() as hub:
        await hub.session("chat", "alice").send("go")
        await until(lambda: len(gates.arrivals) == 2)
        commits = hub.statistics().commits
        gates.open("y")
        await until(lambda: hub.statistics().commits > commits)
        if combine is cancel_the_loser:
            await until(lambda: seen)
        gates.open("x")
        await until(lambda: seen)
    for count in range(2, REPLAYS + 2):
        async with open_hub():
            await until(lambda count=count: len(seen) == count)
    assert seen == [expected] * (REPLAYS + 1)
    assert sorted(gates.arrivals) == ["x", "y"]


@on_asyncio
async def test_an_unshielded_step_in_a_finally_block_runs_at_an_abort_and_not_at_a_stop(path):
    gates = Gates()
    gates.open("release")

    async def chat(turn):
        try:
            await turn.step("think", gates.stop_at, "think")
        finally:
            await turn.step("release", gates.stop_at, "release")

    async with open_coordinator(path, agents=[Agent("chat", chat)], drain=0) as hub:
        receipt = await hub.session("chat", "alice").send("go")
        await gates.reached("think")
    async with open_coordinator(path, agents=[Agent("chat", chat)]) as hub:
        await gates.reached("think", times=2)
        await hub.abort(receipt.submission_id)
        assert (await hub.wait(receipt.submission_id)).outcome == "aborted"
    assert gates.arrivals == ["think", "think", "release"]


@pytest.mark.parametrize("call", ["step", "take", "history", "emit"])
@on_asyncio
async def test_a_stop_leaves_asyncio_no_error_to_log_in_a_task_that_the_handler_made(path, call):
    begun, stopped, errors = asyncio.Event(), asyncio.Event(), []

    async def stubborn():
        begun.set()
        with suppress(asyncio.CancelledError):
            await stopped.wait()

    async def branch(turn):
        try:
            if call == "step":  # It ends during the stop. The others begin after it.
                await turn.step("work", stubborn)
            await stubborn()
            turn.emit("late") if call == "emit" else await getattr(turn, call)()
        except StaleAttempt:
            errors.append(call)
            raise

    async def chat(turn):
        await asyncio.wait([asyncio.create_task(branch(turn))])

    async with open_coordinator(path, agents=[Agent("chat", chat)], drain=0) as hub:
        await hub.session("chat", "alice").send("go")
        await begun.wait()
    stopped.set()
    await until(lambda: errors)
    gc.collect()  # Asyncio logs when it frees a task, and `on_asyncio` would fail on that.


@on_asyncio
async def test_nor_in_a_task_that_waits_for_another_session(path):
    gates, tasks = Gates(), []

    async def asker(turn):
        tasks.append(asyncio.create_task(turn.hub.session("chat", "bob").prompt("hold")))
        await asyncio.wait(tasks)

    agents = [Agent("asker", asker), Agent("chat", gates.chat)]
    async with open_coordinator(path, agents=agents, drain=0) as hub:
        await hub.session("asker", "alice").send("go")
        await until(lambda: gates.arrivals)
        await until_state(hub.session("asker", "alice"), "waiting")
    await until(tasks[0].done)
    assert not tasks.pop().cancelled()
    gc.collect()


@on_asyncio
async def test_a_task_that_outlives_a_finished_turn_still_has_its_error_logged(path):
    settled, logged, tasks = asyncio.Event(), [], []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: logged.append(context["exception"]))

    async def late(turn):
        await settled.wait()
        await turn.now()

    async def chat(turn):
        tasks.append(asyncio.create_task(late(turn)))

    async with open_coordinator(path, agents=[Agent("chat", chat)]) as hub:
        await hub.session("chat", "alice").prompt("go")
        settled.set()
        await asyncio.wait([tasks.pop()])
    gc.collect()
    assert [type(error) for error in logged] == [StaleAttempt]
