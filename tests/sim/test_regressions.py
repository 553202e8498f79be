"""Bugs that the simulator found, each as a script: a seed's meaning shifts as the code changes."""

import pytest
import trio
import trio.testing

from coordinator import Agent, Unavailable, open_coordinator
from coordinator_sim import Fault, simulate
from coordinator_storage.environment import Environment


async def echo(turn):
    return turn.message.body


@pytest.mark.parametrize("failing_read", range(1, 8))
def test_a_read_that_fails_as_the_open_is_cancelled_leaves_the_event_loop_standing(tmp_path, failing_read):
    class FailingRead(Environment):
        reads = 0

        async def peek(self, fn):
            self.reads += 1
            if self.reads != failing_read:
                return fn()
            block.cancel()
            with trio.CancelScope(shield=True):
                await trio.sleep(1)
            raise Unavailable("the connection broke")

    async def open_twice():
        with block:
            async with open_coordinator(tmp_path / "x.db", agents=agents, environment=FailingRead()):
                await trio.sleep(5)
        async with open_coordinator(tmp_path / "x.db", agents=agents) as hub:
            return (await hub.session("echo", "a").prompt("still here")).result

    block, agents = trio.CancelScope(), [Agent("echo", echo)]
    assert trio.run(open_twice, clock=trio.testing.MockClock(autojump_threshold=0)) == "still here"


def test_a_clock_set_back_gives_a_resumed_turn_no_more_than_its_timeout():
    async def hang(turn):
        await trio.sleep_forever()

    async def scenario(world):
        receipt = await world.hub.session("hang", "a").send("hello")
        world.jump_clock(-86400)
        await world.kill()
        assert (await world.hub.wait(receipt.submission_id)).error.code == "timed_out"

    simulate(scenario, agents=[Agent("hang", hang, timeout=60)], schedule=[], time_limit=120)


def test_a_clock_set_back_does_not_put_off_the_recovery_of_a_lost_attempt():
    async def slow(turn):
        await trio.sleep(1)
        return turn.attempt

    async def scenario(world):
        receipt = await world.hub.session("slow", "a").send("hello")
        world.jump_clock(-86400)
        assert (await world.hub.wait(receipt.submission_id)).result == 2

    lost = Fault(kind="lost_attempt", tick=1)
    simulate(scenario, agents=[Agent("slow", slow)], schedule=[lost], lease=30, time_limit=120)
