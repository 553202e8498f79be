"""Scripted runs of turns that wait: for a person, and for subagents."""

import attrs
import pytest
import trio

from coordinator import Agent, Subtask
from coordinator_sim import Faults, effect, simulate, sweep

DAY_SECONDS = 86400


@pytest.mark.parametrize("seed", range(3))
def test_an_approval_after_two_days_and_several_crashes_resumes_its_turn(seed):
    async def draft():
        effect("drafted")
        return "the contract"

    async def clerk(turn):
        document = await turn.step("draft", draft)
        return [document, await turn.ask("approve", document), turn.attempt]

    async def scenario(world):
        receipt = await world.hub.session("clerk", "a").send("draw it up")
        for interrupt in (world.kill, world.power_loss, world.restart, world.power_loss, world.kill):
            await trio.sleep(2 * DAY_SECONDS / 5)
            await interrupt()
        (question,) = await world.hub.questions()
        assert question.data == "the contract"
        assert await world.hub.answer(question.id, "approved")
        assert (await world.hub.wait(receipt.submission_id)).result == ["the contract", "approved", 2]

    agents = [Agent("clerk", clerk, max_attempts=1, timeout=60)]
    report = simulate(scenario, agents=agents, faults=Faults.none(), seed=seed)
    assert (report.crashes, report.effects["drafted"]) == (4, 1)
    assert report.seconds > 2 * DAY_SECONDS


def test_nested_subagents_finish_with_one_run_slot_under_crashes():
    async def count_leaves(turn):
        depth = int(turn.message.body)
        if depth == 0:
            await trio.sleep(0.1)
            return 1
        halves = [Subtask(name, "tree", str(depth - 1)) for name in ("left", "right")]
        return sum(half.result for half in (await turn.call("split", *halves)).results.values())

    async def scenario(world):
        assert (await world.hub.session("tree", "root").prompt("3")).result == 8

    summary = sweep(
        scenario,
        agents=[Agent("tree", count_leaves, max_attempts=100)],
        max_running=1,
        faults=attrs.evolve(Faults.only("kill", "power_loss"), span=100),
        seeds=range(6),
    )
    assert summary.submissions == 15 * summary.runs
    assert summary.crashes >= 3 * summary.runs
