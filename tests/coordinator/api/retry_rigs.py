"""Races, failures and restarts for the tests of retries."""

import anyio

from .rigs import retried


async def race(**branches):
    winners = []

    async def run(name):
        await branches[name]()
        winners.append(name)
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        for name in branches:
            group.start_soon(run, name)
    return winners[0]


async def down_at_first(turn):
    if not turn.retry_of:
        raise ConnectionError("down")


async def restart_in_a_retry(restarting, chat, gates, abort_after=None):
    """Returns the retry's settlement. The first turn is aborted once `abort_after()` returns."""
    async with restarting(chat) as hub:
        receipt = await hub.session("chat", "alice").send("go")
        if abort_after:
            await abort_after()
            await hub.abort(receipt.submission_id)
        await hub.wait(receipt.submission_id)
        retry = await hub.retry(receipt.submission_id)
        await gates.reached("restart")
    gates.open("restart")
    async with restarting(chat) as hub:
        return await hub.wait(retry.submission_id)


async def complete_by_a_retry(hub, receipt):
    assert (await hub.wait(receipt.submission_id)).outcome != "completed"
    assert (await retried(hub, receipt)).outcome == "completed"


async def interrupt_a_retry(restarting, chat, gates, then):
    if then == "restart":
        await restart_in_a_retry(restarting, chat, gates)
    else:
        gates.open("restart")
        async with restarting(chat) as hub:
            failed = await hub.session("chat", "alice").prompt("go")
            await complete_by_a_retry(hub, await hub.retry(failed.submission_id))
