"""A retry sees the ends that came after the failure in their first order, so a race keeps its winner."""

from functools import partial

import anyio
import pytest

from coordinator import StepFailed

from .rigs import DAY, Gates, gather, until, value_of

pytestmark = pytest.mark.reopens

QUOTES = ["first", "second", "third", "fourth"]


@pytest.mark.parametrize("ends_before_the_failure", [0, 1, 3])
async def test_ends_after_a_failed_step_keep_their_order_through_a_restart_and_a_second_retry(
    restarting, ends_before_the_failure, caplog
):
    gates, orders, booked, errors = Gates(), [], [], []

    async def book(name):
        booked.append(name)

    async def chat(turn):
        orders.append(order := [])

        async def notify():
            await gates.stop_at("notify")
            raise ConnectionError("down")

        async def tell_staff():
            try:
                await turn.step("notify", notify)
            except StepFailed as error:
                errors.append(error)

        async def quote(name):
            await turn.step(name, gates.stop_at, name)
            order.append(name)
            if len(order) == 1:
                await turn.step(f"book {name}", book, name)
            await turn.step(f"log {name}", value_of, name)
            if turn.retry_of:
                await turn.step(f"confirm {name}", value_of, name)

        await gather(tell_staff, *(partial(quote, name) for name in reversed(QUOTES)))
        if turn.retry_of:
            await gates.stop_at("restart")
        raise errors[-1]

    async with restarting(chat) as hub:
        receipt = await hub.session("chat", "alice").send("go")
        ends = [*QUOTES[:ends_before_the_failure], "notify", *QUOTES[ends_before_the_failure:]]
        for count, name in enumerate(ends, 1):
            await gates.reached(name)
            gates.open(name)
            await until(lambda count=count: len(orders[0]) + len(errors) == count)
        assert (await hub.wait(receipt.submission_id)).outcome == "failed"
        retry = await hub.retry(receipt.submission_id)
        await gates.reached("restart")
        await hub.session("chat", "bob").send("A commit makes the steps durable.", delay=DAY)
    gates.open("restart")
    async with restarting(chat) as hub:
        await hub.wait(retry.submission_id)
        await hub.wait((await hub.retry(retry.submission_id)).submission_id)
    assert (orders, booked) == ([QUOTES] * 4, ["first"])
    assert "has not come to" not in caplog.text


@pytest.mark.parametrize("passes", range(3))
async def test_an_end_that_was_on_its_way_at_the_abort_does_not_overtake_the_winner(open_hub, passes):
    gates, booked = Gates(), []

    async def book(name):
        booked.append(name)

    async def chat(turn):
        order = []

        async def quote(name):
            await turn.step(name, gates.stop_at, name)
            order.append(name)
            if len(order) == 1:
                await turn.step(f"book {name}", book, name)
                await gates.stop_at("think")

        await gather(partial(quote, "slow"), partial(quote, "fast"))

    gates.open("fast")
    async with open_hub(chat) as hub:
        receipt = await hub.session("chat", "alice").send("go")
        await gates.reached("think")
        async with anyio.create_task_group() as group:
            group.start_soon(hub.abort, receipt.submission_id)
            for _ in range(passes):
                await anyio.lowlevel.checkpoint()
            gates.open("slow")
        await hub.wait(receipt.submission_id)
        gates.open("think")
        retry = await hub.retry(receipt.submission_id)
        assert (await hub.wait(retry.submission_id)).outcome == "completed"
    assert booked == ["fast"]
