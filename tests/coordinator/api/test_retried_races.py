"""A retry sees the ends of concurrent calls in their first order, so a race keeps its winner."""

from contextlib import suppress
from functools import partial

import anyio
import pytest

from coordinator import StepFailed, StepInterrupted
from coordinator.handlers.recorder import Recorder
from coordinator_storage.loops import shielded_checkpoint

from .retry_rigs import complete_by_a_retry, down_at_first, race, restart_in_a_retry
from .rigs import CHAT, DAY, Gates, Outside, gather, retried, until, value_of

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
        await retried(hub, retry)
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
        assert (await retried(hub, receipt)).outcome == "completed"
    assert booked == ["fast"]


@pytest.mark.virtual_time
@pytest.mark.parametrize("cause", ["abort", "timeout", "step's timeout", "error", "error in the step"])
async def test_neither_a_retry_nor_its_replay_waits_for_the_cleanup_after_cancelled_steps(
    restarting, cause, caplog
):
    gates, states = Gates(), []

    async def chat(turn):
        async def fetch(seconds_to_stop):
            try:
                await anyio.sleep(0 if turn.retry_of else 40)
            finally:
                with anyio.CancelScope(shield=True):
                    await anyio.sleep(seconds_to_stop)

        async def undo():
            turn.state["undone"] = True

        async def branch(seconds_to_stop):
            try:
                await turn.step("fetch", fetch, seconds_to_stop)
            except anyio.get_cancelled_exc_class():
                with anyio.CancelScope(shield=True):
                    await turn.step(f"undo {seconds_to_stop}", undo)
                raise

        async def fail():
            if cause.startswith("error") and not turn.retry_of:
                await anyio.sleep(30)
                raise ConnectionError("down")

        async def work():
            await gather(partial(branch, 0), partial(branch, 0.5), fail)
            states.append(dict(turn.state))
            await turn.step("done", value_of, None)
            await gates.stop_at("restart")

        with anyio.fail_after(30 if cause == "timeout" else None):
            if cause in ("timeout", "error"):
                await work()
            else:
                await turn.step("tools", work, timeout=30 if cause == "step's timeout" else None)

    abort_after = partial(anyio.sleep, 30) if cause == "abort" else None
    assert (await restart_in_a_retry(restarting, chat, gates, abort_after)).outcome == "completed"
    assert states == [{}, {}]
    assert "has not come to" not in caplog.text


async def test_a_loser_that_was_slow_to_stop_holds_its_branch_back_in_the_retry_too(restarting):
    gates, orders = Gates(), []

    async def lose():
        try:
            await gates.stop_at("loser")
        finally:
            await gates.stop_stubbornly("stopping")

    async def chat(turn):
        orders.append(order := [])

        async def hedged():
            await race(a=partial(turn.step, "a", gates.reached, "loser"), b=partial(turn.step, "b", lose))
            order.append("hedged")

        async def plain():
            await turn.step("plain", gates.reached, "stopping")
            order.append("plain")
            gates.open("stopping")

        await gather(hedged, plain)
        await turn.step("send", down_at_first, turn)
        await gates.stop_at("restart")

    await restart_in_a_retry(restarting, chat, gates)
    assert (orders, gates.arrivals.count("loser")) == ([["plain", "hedged"]] * 3, 1)


async def test_the_losers_of_a_race_after_a_handled_failure_do_not_start_again(open_hub):
    gates, out, winners = Gates(), Outside(), []

    async def chat(turn):
        async def policy():
            await gates.reached("cache")
            await until(lambda: out.delivered)

        with suppress(StepFailed):
            await turn.step("log", down_at_first, turn)
        approval = partial(
            race, person=partial(turn.ask, "approve", "OK?"), policy=partial(turn.step, "policy", policy)
        )
        winners.append(
            await race(approval=approval, cache=partial(turn.step, "cache", gates.stop_at, "cache"))
        )
        await turn.step("send", down_at_first, turn)
        return "sent"

    async with open_hub(chat, sinks=[out.sink]) as hub:
        await complete_by_a_retry(hub, await hub.session("chat", "alice").send("go", reply_to=CHAT))
        await until(lambda: "sent" in out.said)
    assert (winners, gates.arrivals) == (["approval"] * 2, ["cache"])
    assert [item.kind for item in out.delivered].count("question") == 1


@pytest.mark.virtual_time
@pytest.mark.parametrize("is_in_a_step", [False, True])
@pytest.mark.parametrize("fails_in_a_step", [False, True])
async def test_a_lost_race_does_not_cost_the_next_its_order(open_hub, is_in_a_step, fails_in_a_step):
    winners = []

    async def chat(turn):
        async def primary():
            await turn.step("primary", lambda: anyio.sleep(0 if turn.retry_of else 5))

        async def backup():
            await anyio.sleep(1)
            await turn.step("backup", value_of, None)

        async def work():
            for _ in range(2):
                winners.append(await race(primary=primary, backup=backup))
            await (turn.step("send", down_at_first, turn) if fails_in_a_step else down_at_first(turn))

        await (turn.step("work", work) if is_in_a_step else work())

    async with open_hub(chat) as hub:
        await complete_by_a_retry(hub, await hub.session("chat", "alice").send("go"))
    assert winners == ["backup"] * 4


@pytest.mark.virtual_time
async def test_a_lone_step_that_timed_out_does_not_wait_for_the_branches_of_its_cleanup(open_hub):
    async def chat(turn):
        try:
            with anyio.fail_after(30):
                await turn.step("fetch", lambda: anyio.sleep(0 if turn.retry_of else 40))
        except TimeoutError:
            await gather(*(partial(turn.step, name, value_of, None) for name in ("undo", "alert")))
            raise

    async with open_hub(chat) as hub:
        await complete_by_a_retry(hub, await hub.session("chat", "alice").send("go"))


@pytest.mark.virtual_time
async def test_an_interrupted_once_step_does_not_make_a_retry_wait_for_an_order(open_hub, caplog):
    gates = Gates()

    async def chat(turn):
        if turn.retry_of:
            await turn.step("check", value_of, None)
        await turn.sleep("pause", 1)
        with suppress(StepInterrupted):
            await turn.step("pay", gates.stop_at, "pay", once=True)

    async with open_hub(chat) as hub:
        receipt = await hub.session("chat", "alice").send("go")
        await gates.reached("pay")
        await hub.abort(receipt.submission_id)
        await complete_by_a_retry(hub, receipt)
    assert "has not come to" not in caplog.text


@pytest.mark.virtual_time
async def test_a_changed_loser_loses_in_a_second_retry_too(open_hub, caplog):
    gates, runs = Gates(), []

    async def chat(turn):
        runs.append(None)

        async def think(_):
            await gates.stop_at("slow")

        await race(
            slow=partial(turn.step, "slow", think, turn.submission_id),
            fast=partial(turn.step, "fast", gates.reached, "slow"),
        )
        await turn.step("alone", value_of, None)
        if len(runs) < 3:
            raise ConnectionError("down")

    async with open_hub(chat) as hub:
        failed = await hub.session("chat", "alice").prompt("go")
        await complete_by_a_retry(hub, await hub.retry(failed.submission_id))
    assert gates.arrivals == ["slow"]
    assert "has not come to" not in caplog.text


@pytest.mark.virtual_time
async def test_mended_code_does_not_use_up_its_timeout_waiting_for_the_old_cleanup(open_hub):
    async def chat(turn):
        await gather(partial(turn.step, "look up", value_of, None))
        try:
            await down_at_first(turn)
            with anyio.fail_after(3):
                await turn.step("send", value_of, None)
        finally:
            await turn.step("tidy", value_of, None)

    async with open_hub(chat) as hub:
        await complete_by_a_retry(hub, await hub.session("chat", "alice").send("go"))


@pytest.mark.virtual_time
async def test_a_retry_that_has_stopped_waiting_for_an_old_end_does_not_wait_again(restarting, caplog):
    gates = Gates()

    async def chat(turn):
        await gather(partial(turn.step, "look up", value_of, None))
        if not turn.retry_of:
            await turn.step("alert", value_of, None)
        await turn.step("log", value_of, None)
        await down_at_first(turn)
        await turn.step("send", gates.stop_at, "restart")

    await restart_in_a_retry(restarting, chat, gates)
    assert caplog.text.count("has not come to") == 1


@pytest.mark.parametrize("rerun", [[], ["pay"]])
async def test_a_once_step_that_lost_a_race_loses_it_in_each_retry(open_hub, rerun):
    gates, winners = Gates(), []

    async def chat(turn):
        pay = partial(turn.step, "pay", gates.stop_at, "pay", once=True)
        winners.append(await race(pay=pay, cancel=partial(turn.step, "cancel", gates.reached, "pay")))
        if len(winners) < 3:
            raise ConnectionError("down")

    async with open_hub(chat) as hub:
        failed = await hub.session("chat", "alice").prompt("go")
        await hub.wait((retry := await hub.retry(failed.submission_id)).submission_id)
        await hub.wait((await hub.retry(retry.submission_id, rerun=rerun)).submission_id)
    assert (winners, gates.arrivals) == (["cancel"] * 3, ["pay"])


async def test_a_late_end_is_not_overtaken_while_its_call_finds_its_record(open_hub):
    gates, winners = Gates(), []

    async def chat(turn):
        await gather(partial(turn.step, "look up", value_of, None))
        with suppress(StepFailed):
            await turn.step("log", down_at_first, turn)

        async def step():
            await turn.step("step", gates.stop_at, "slept")
            winners.append("step")

        async def sleep():
            await turn.sleep("until noon", 0.001 if turn.retry_of else 0.002)
            winners.append("sleep")
            gates.open("slept")

        await gather(step, sleep)
        await down_at_first(turn)

    async with open_hub(chat) as hub:
        await complete_by_a_retry(hub, await hub.session("chat", "alice").send("go"))
    assert winners == ["sleep", "step"] * 2


@pytest.mark.virtual_time
async def test_a_branch_that_runs_ahead_in_a_retry_does_not_win_for_that(open_hub):
    winners = []

    async def chat(turn):
        async def late():
            await anyio.sleep(2.5)
            await turn.step("late", value_of, None)

        async def slow():
            await turn.step("first", anyio.sleep, 2.3)
            await anyio.sleep(0.6)
            await turn.step("second", value_of, None)

        winners.append(await race(late=late, slow=slow))
        await down_at_first(turn)

    async with open_hub(chat) as hub:
        await complete_by_a_retry(hub, await hub.session("chat", "alice").send("go"))
    assert winners == ["late"] * 2


async def test_a_loser_whose_record_is_slow_to_read_keeps_its_place_in_a_retry(open_hub, monkeypatch):
    gates, orders, read = Gates(), [], Recorder.read

    async def read_slowly(recorder, call_id):
        row = await read(recorder, call_id)
        for _ in range(200 if row.name == "loser" else 0):
            await shielded_checkpoint()
        return row

    async def chat(turn):
        orders.append(order := [])

        async def hedged():
            loser = partial(turn.step, "loser", gates.stop_at, "loser")
            await race(loser=loser, winner=partial(turn.step, "winner", gates.reached, "loser"))
            order.append("hedged")

        async def plain():
            await turn.step("plain", until, lambda: order)
            order.append("plain")

        await gather(hedged, plain)
        await down_at_first(turn)

    monkeypatch.setattr(Recorder, "read", read_slowly)
    async with open_hub(chat) as hub:
        await complete_by_a_retry(hub, await hub.session("chat", "alice").send("go"))
    assert orders == [["hedged", "plain"]] * 2


@pytest.mark.virtual_time
async def test_the_replay_of_a_new_call_that_timed_out_does_not_wait_for_the_old_cleanup(restarting, caplog):
    gates = Gates()

    async def chat(turn):
        await gather(partial(turn.step, "look up", value_of, None))
        try:
            await down_at_first(turn)
            await gates.stop_at("mended")
            with anyio.move_on_after(0.1):
                await turn.step("hint", value_of, None)
        finally:
            await turn.step("tidy", value_of, None)

    gates.open("mended")
    async with restarting(chat, drain=0) as hub:
        failed = await hub.session("chat", "alice").prompt("go")
        retry = await hub.retry(failed.submission_id)
        await gates.reached("mended")
        await anyio.sleep(0.2)
        await hub.session("chat", "bob").send("A commit makes the cancellation durable.", delay=DAY)
    async with restarting(chat) as hub:
        assert (await hub.wait(retry.submission_id)).outcome == "completed"
    assert "has not come to" not in caplog.text


@pytest.mark.virtual_time
async def test_a_call_that_loses_to_the_retrys_own_end_does_not_go_back_to_its_old_place(restarting):
    gates, orders = Gates(), []

    async def lose():
        try:
            await gates.stop_at(f"loser {len(orders)}")
        finally:
            if len(orders) == 2:
                await gates.stop_stubbornly("stopping")

    async def chat(turn):
        orders.append(order := [])

        async def hedged():
            await race(a=partial(turn.step, "a", gates.reached, "loser 2"), b=partial(turn.step, "b", lose))
            order.append("hedged")

        async def plain():
            await turn.step("plain", gates.reached, "stopping")
            order.append("plain")
            await turn.step("act", gates.stop_at, "restart")

        await gather(hedged, plain)

    async with restarting(chat, drain=0) as hub:
        receipt = await hub.session("chat", "alice").send("go")
        await anyio.sleep(1)
        await hub.abort(receipt.submission_id)
        await hub.wait(receipt.submission_id)
        retry = await hub.retry(receipt.submission_id)
        await gates.reached("restart")
        gates.open("stopping")
    gates.open("restart")
    async with restarting(chat) as hub:
        await hub.wait(retry.submission_id)
    assert orders[2] == ["plain", "hedged"]


async def test_a_step_that_was_found_interrupted_keeps_its_place_in_a_retry(restarting):
    gates, orders = Gates(), []

    async def chat(turn):
        orders.append(order := [])

        async def pay():
            with suppress(StepInterrupted):
                await turn.step("pay", gates.stop_at, "pay", once=True)
            order.append("pay")

        async def look_up():
            await turn.step("look up", gates.reached, "pay")
            order.append("look up")

        await gather(pay, look_up)
        await down_at_first(turn)

    async with restarting(chat, drain=0) as hub:
        receipt = await hub.session("chat", "alice").send("go")
        await until(lambda: orders and orders[0])
    async with restarting(chat) as hub:
        await complete_by_a_retry(hub, receipt)
    assert orders[1:] == [["look up", "pay"]] * 2


@pytest.mark.virtual_time
async def test_a_reopened_steps_end_does_not_shorten_the_patience_of_a_retrys_replay(restarting):
    gates, orders = Gates(), []

    async def chat(turn):
        orders.append(order := [])

        async def fetch():
            await turn.step("fetch", fail_slowly_at_first)
            order.append("fetch")

        async def fail_slowly_at_first():
            await anyio.sleep(0 if turn.retry_of else 0.6)
            await down_at_first(turn)

        async def note():
            await anyio.sleep(0.8)
            await turn.step("note", value_of, None)

        async with anyio.create_task_group() as group:
            group.start_soon(gather, fetch, note)
            await anyio.sleep(3 if len(orders) == 3 else 0.1)
            await turn.step("cache", value_of, None)
            order.append("cache")
        await turn.step("send", gates.stop_at, "restart")

    await restart_in_a_retry(restarting, chat, gates)
    assert orders[1:] == [["cache", "fetch"]] * 2
