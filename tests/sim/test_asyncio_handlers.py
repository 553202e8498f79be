"""`handlers="asyncio"`: asyncio code on virtual time, the same for each seed."""

import asyncio
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import anyio
import pytest
import trio

from coordinator import Agent, Route, Sink
from coordinator_sim import Faults, SimulationFailed, crash_everywhere, effect, simulate, sweep


def settle(handler):
    settlements = []

    async def scenario(world):
        settlements.append(await world.hub.session("a", "1").prompt("go"))

    simulate(scenario, agents=[Agent("a", handler)], handlers="asyncio", faults=Faults.none())
    return settlements[0]


async def work(label):
    async def linger(number):
        try:
            await asyncio.Event().wait()
        finally:
            effect(f"{label} {number} ends")

    with suppress(TimeoutError):
        async with asyncio.timeout(2), asyncio.TaskGroup() as group:  # It cancels a set of tasks.
            for number in range(6):
                group.create_task(linger(number))
    return label


async def busy(turn):
    labels = await asyncio.gather(*(turn.step(label, work, label) for label in "xy"))
    with suppress(TimeoutError):
        async with asyncio.timeout(3):
            await turn.step("slow", asyncio.sleep, 3600)
    await turn.ask("unheard", "?", timeout=60)
    return "".join(labels)


async def deliver(item):
    await asyncio.sleep(1)
    effect(f"delivered {item.kind}")


async def conversation(world):
    receipt = await world.hub.session("a", "1").send("go", reply_to=Route("out", 1))
    assert (await world.hub.wait(receipt.submission_id)).result == "xy"
    await world.hub.wait_idle()
    assert world.effects["delivered settlement"] >= 1


BUSY = {
    "agents": [Agent("a", busy, max_attempts=100)],
    "sinks": [Sink("out", deliver)],
    "handlers": "asyncio",
}


def digests():
    return [simulate(conversation, seed=seed, **BUSY).digest for seed in range(4)]


def test_a_seed_repeats_in_another_process():
    child = subprocess.run(
        [sys.executable, "-c", f"from {__name__} import digests; print(digests())"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "123"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (child.stdout, child.stderr) == (f"{digests()}\n", "")
    assert len(set(digests())) == 4


def test_gathered_steps_timeouts_and_sinks_survive_crashes():
    assert sweep(conversation, seeds=range(20), **BUSY).crashes > 0


def test_a_steps_timeout_around_a_question_starts_again_after_a_kill():
    async def handler(turn):
        await turn.step("approval", turn.ask, "may", "?", timeout=60)

    async def scenario(world):
        receipt = await world.hub.session("a", "1").send("go")
        await trio.sleep(10)
        await world.kill()
        assert "60" in (await world.hub.wait(receipt.submission_id)).error.message

    options = {"handlers": "asyncio", "faults": Faults.none(), "time_limit": 600}
    assert simulate(scenario, agents=[Agent("a", handler)], **options).crashes == 1


def test_an_effect_outside_a_step_is_caught():
    async def careless(turn):
        effect("charge")
        await turn.step("receipt", asyncio.sleep, 1)

    async def scenario(world):
        await world.hub.session("a", "1").prompt("go")
        assert world.effects["charge"] == 1

    with pytest.raises(SimulationFailed):
        crash_everywhere(scenario, agents=[Agent("a", careless)], handlers="asyncio")


def test_sleeps_and_deadlines_follow_the_simulated_clock():
    async def handler(turn):
        start = asyncio.get_running_loop().time()
        await asyncio.sleep(600)
        with anyio.move_on_after(300):
            await anyio.sleep_forever()
        return asyncio.get_running_loop().time() - start

    assert settle(handler).result == pytest.approx(900)


def test_time_passes_while_anyio_polls_a_step_that_is_slow_to_cancel():
    async def slow_to_cancel():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(1)

    async def handler(turn):
        with anyio.move_on_after(1) as scope:
            await turn.step("slow", slow_to_cancel)
        return scope.cancelled_caught

    assert settle(handler).result is True


def test_work_for_a_thread_runs_on_the_spot():
    async def handler(turn):
        return [await run(threading.get_ident) for run in (asyncio.to_thread, anyio.to_thread.run_sync)]

    assert settle(handler).result == [threading.get_ident()] * 2


def test_the_network_is_refused_with_advice():
    async def handler(turn):
        await asyncio.open_unix_connection("absent.socket")

    assert "fake client" in settle(handler).error.message


def test_a_daemon_and_the_tasks_that_it_starts_die_with_their_boot():
    ended, tasks = [], []

    async def stubborn():
        try:
            while True:
                with suppress(asyncio.CancelledError):
                    await asyncio.sleep(1)
        finally:
            ended.append(True)

    async def daemon(hub):
        tasks.append(asyncio.create_task(stubborn()))
        effect((await hub.session("a", "1").prompt("from the daemon")).result)

    async def echo(turn):
        return turn.message.body

    async def scenario(world):
        await trio.sleep(10)
        await world.kill()
        await trio.sleep(10)

    options = {"daemon": daemon, "handlers": "asyncio", "faults": Faults.none()}
    assert simulate(scenario, agents=[Agent("a", echo)], **options).effects == {"from the daemon": 2}
    assert len(ended) == len(tasks) == 2
    assert asyncio._get_running_loop() is None


@pytest.mark.parametrize(
    "handler", [lambda _: asyncio.sleep(1), lambda turn: turn.step("s", asyncio.sleep, 1)]
)
def test_an_asyncio_handler_that_is_left_on_trio_does_not_pass_unrun(handler):
    async def scenario(world):
        await world.hub.session("a", "1").send("go")

    with pytest.raises(SimulationFailed, match='set handlers="asyncio"'):
        simulate(scenario, agents=[Agent("a", handler)], faults=Faults.none())
