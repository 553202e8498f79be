"""Bugs that the simulator found, each as a script: a seed's meaning shifts as the code changes."""

import pytest
import trio
import trio.testing

from coordinator import Agent, Unavailable, open_coordinator
from coordinator_storage import Environment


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
