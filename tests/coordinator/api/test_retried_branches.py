"""In a retry, each branch gets its own results and its own changes to the state."""

from contextlib import suppress
from functools import partial

import anyio
import pytest

from coordinator import StepFailed, StepInterrupted

from .retry_rigs import complete_by_a_retry, down_at_first, interrupt_a_retry, restart_in_a_retry
from .rigs import DAY, Gates, gather, retried, value_of

pytestmark = pytest.mark.reopens


@pytest.mark.parametrize("went_on_alone", [False, True])
async def test_a_once_step_does_not_take_the_results_inside_one_that_it_has_overtaken(
    open_hub, went_on_alone, caplog
):
    gates, receipts = Gates(), {}

    async def chat(turn):
        async def pay(who):
            receipt = await turn.step("charge", value_of, f"receipt of {who}")
            await down_at_first(turn)
            return receipt

        async def order(who):
            if (who == "alice") == bool(turn.retry_of):
                await gates.stop_at("later")
            receipts[who] = await turn.step("pay", pay, who, once=True)
            gates.open("later")

        if went_on_alone:
            await gather(partial(turn.step, "in a branch", value_of, None))
            await turn.step("alone", value_of, None)
        await gather(partial(order, "alice"), partial(order, "bob"))

    async with open_hub(chat) as hub:
        failed = await hub.session("chat", "alice").prompt("go")
        await retried(hub, failed)
    assert receipts == {}
    assert "a name of its own" in caplog.text


async def test_a_changed_once_step_with_no_result_inside_runs_again(open_hub):
    async def chat(turn):
        async def pay(reference):
            await turn.step("charge", down_at_first, turn)

        await gather(partial(turn.step, "pay", pay, turn.submission_id, once=True))

    async with open_hub(chat) as hub:
        await complete_by_a_retry(hub, await hub.session("chat", "alice").send("go"))


@pytest.mark.virtual_time
@pytest.mark.parametrize("fails", [False, True], ids=["timed out", "failed"])
async def test_a_result_from_after_the_failure_does_not_go_to_another_branch(open_hub, fails):
    letters = {}

    async def chat(turn):
        async def look_up(who):
            if fails and who == "alice":
                await down_at_first(turn)
            await anyio.sleep({"alice": 2, "bob": 1}[who] if turn.retry_of else DAY)

        async def serve(who, seconds):
            with anyio.move_on_after(seconds), suppress(StepFailed):
                await turn.step("look up", look_up, who)
            letters[who] = await turn.step("draft", value_of, who)

        await gather(partial(turn.step, "in a branch", value_of, None))
        await turn.step("alone", value_of, None)
        await gather(partial(serve, "alice", 10), partial(serve, "bob", 60))

    async with open_hub(chat) as hub:
        receipt = await hub.session("chat", "alice").send("go")
        await anyio.sleep(20)
        await hub.abort(receipt.submission_id)
        await complete_by_a_retry(hub, receipt)
    assert letters == {"alice": "alice", "bob": "bob"}


@pytest.mark.virtual_time
@pytest.mark.parametrize("fails", [False, True], ids=["timed out", "failed"])
async def test_a_branch_that_goes_further_in_the_retry_takes_no_others_result(open_hub, fails):
    mails = []

    async def mail(who):
        mails.append(who)

    async def chat(turn):
        async def look_up():
            await anyio.sleep(0 if turn.retry_of or fails else DAY)
            await down_at_first(turn)

        async def serve_alice():
            await anyio.sleep(5)
            await turn.step("mail", mail, "alice")

        async def serve_bob():
            with anyio.move_on_after(3), suppress(StepFailed):
                await turn.step("look up", look_up)
                await turn.step("mail", mail, "bob")

        await gather(serve_alice, serve_bob)
        await turn.step("alone", value_of, None)
        await down_at_first(turn)

    async with open_hub(chat) as hub:
        await complete_by_a_retry(hub, await hub.session("chat", "alice").send("go"))
    assert mails == ["alice", "bob"]


@pytest.mark.virtual_time
async def test_a_branch_that_goes_further_takes_no_others_interrupted_step(open_hub):
    paid = []

    async def pay(who):
        paid.append(who)
        raise TimeoutError

    async def chat(turn):
        async def serve(who, delay, look_up_takes):
            await anyio.sleep(delay)
            with anyio.move_on_after(10), suppress(StepFailed, StepInterrupted):
                if look_up_takes is not None:
                    await turn.step("look up", lambda: anyio.sleep(0 if turn.retry_of else look_up_takes))
                await turn.step("pay", pay, who, once=True)

        await gather(partial(serve, "alice", 20, None), partial(serve, "bob", 0, DAY))
        await turn.step("alone", value_of, None)
        await down_at_first(turn)

    async with open_hub(chat) as hub:
        await retried(hub, await hub.session("chat", "alice").prompt("go"))
    assert paid.count("alice") == 1


@pytest.mark.virtual_time
@pytest.mark.parametrize("cause", ["a raise", "a timeout", "its own step", "an abort"])
async def test_branches_that_share_a_name_may_swap_places_in_a_retry(open_hub, cause):
    mails = []

    async def mail(who):
        mails.append(who)

    async def chat(turn):
        lock, fails_by = anyio.Lock(), None if turn.retry_of else cause

        async def check():
            await anyio.sleep(2)
            await down_at_first(turn)

        async def serve(who):
            await anyio.sleep(3 if who == ("bob" if fails_by else "alice") else 0)
            async with lock:
                await turn.step("mail", mail, who)
                if fails_by == "a raise":
                    raise ValueError("bad address")
                await turn.step(f"log {who}", anyio.sleep, DAY if fails_by else 0)

        try:
            with anyio.fail_after(2.5 if fails_by == "a timeout" else None):
                async with anyio.create_task_group() as group:
                    group.start_soon(serve, "alice")
                    group.start_soon(serve, "bob")
                    if cause == "its own step":
                        await turn.step("check", check)
        finally:
            with anyio.CancelScope(shield=True):
                await turn.step("alert", value_of, None)

    async with open_hub(chat) as hub:
        receipt = await hub.session("chat", "alice").send("go")
        await anyio.sleep(10)
        await hub.abort(receipt.submission_id)
        await complete_by_a_retry(hub, receipt)
    assert mails == ["alice", "bob"]


@pytest.mark.virtual_time
async def test_a_mended_branch_takes_no_result_of_one_that_is_replayed_after_it(open_hub):
    mails = []

    async def mail(who):
        mails.append(who)

    async def chat(turn):
        async def serve(who, seconds):
            await turn.step("draft", anyio.sleep, seconds)
            if who == "alice" or turn.retry_of:
                await turn.step("mail", mail, who)

        await gather(partial(serve, "alice", 2), partial(serve, "bob", 1))
        await turn.step("report", down_at_first, turn)

    async with open_hub(chat) as hub:
        await complete_by_a_retry(hub, await hub.session("chat", "alice").send("go"))
    assert mails == ["alice", "bob"]


@pytest.mark.virtual_time
@pytest.mark.parametrize("then", ["restart", "second retry"])
async def test_a_branchs_changed_step_runs_once_more_without_waiting_for_its_old_end(
    restarting, then, caplog
):
    gates, runs, drafts = Gates(), [], []

    async def draft(is_retry):
        drafts.append(is_retry)
        await anyio.sleep(20)

    async def send():
        if len(runs) > 1:
            await gates.stop_at("restart")
        if len(runs) < 3:
            raise ConnectionError("down")

    async def chat(turn):
        runs.append(None)
        with anyio.fail_after(22):
            await gather(partial(turn.step, "draft", draft, bool(turn.retry_of)))
        await turn.step("send", send)

    await interrupt_a_retry(restarting, chat, gates, then)
    assert (len(runs), drafts) == (3, [False, True])
    assert "has not come to" not in caplog.text


@pytest.mark.virtual_time
async def test_a_branchs_changed_once_step_is_refused_in_a_retry(open_hub):
    paid = []

    async def pay(reference):
        paid.append(reference)

    async def chat(turn):
        await gather(partial(turn.step, "pay", pay, turn.submission_id, once=True))
        await turn.step("send", down_at_first, turn)

    async with open_hub(chat) as hub:
        failed = await hub.session("chat", "alice").prompt("go")
        assert "ReplayMismatch" in repr((await retried(hub, failed)).error)
    assert paid == [failed.submission_id]


@pytest.mark.parametrize("error", [None, TimeoutError])
async def test_a_once_step_inside_a_branchs_changed_step_does_not_run_again(open_hub, error):
    charges = []

    async def charge():
        charges.append(None)
        if error:
            raise error

    async def chat(turn):
        async def order(_):
            await turn.step("charge", charge, once=True)

        await gather(partial(turn.step, "order", order, turn.submission_id))
        await down_at_first(turn)

    async with open_hub(chat) as hub:
        failed = await hub.session("chat", "alice").prompt("go")
        assert "once=True inside" in (await retried(hub, failed)).error.message
    assert len(charges) == 1


async def test_an_interrupted_steps_state_comes_with_its_end_in_a_retry_and_in_its_replay(restarting):
    gates, seen = Gates(), []

    async def chat(turn):
        async def pay():
            turn.state["reference"] = 1
            await gates.stop_at("pay")

        with suppress(StepFailed):
            await turn.step("log", down_at_first, turn)
        before = dict(turn.state)
        with suppress(StepInterrupted):
            await turn.step("pay", pay, once=True)
        seen.append((before, dict(turn.state)))
        await turn.step("send", gates.stop_at, "restart")

    await restart_in_a_retry(restarting, chat, gates, abort_after=partial(gates.reached, "pay"))
    assert seen == [({}, {"reference": 1})] * 2


@pytest.mark.parametrize("holds_the_list", [False, True])
async def test_what_a_branch_adds_beside_a_steps_task_is_added_once_in_a_retry(open_hub, holds_the_list):
    gates = Gates()

    async def chat(turn):
        async def work():
            turn.state["working"] = True
            await gates.stop_at("work")

        async def remind():
            await gates.reached("work")
            (log if holds_the_list else turn.state["log"]).append("reminded")
            gates.open("work")

        log = turn.state["log"] = []
        async with anyio.create_task_group() as group:
            group.start_soon(remind)
            await turn.step("work", gather, work)
        await down_at_first(turn)
        return turn.state["log"]

    async with open_hub(chat) as hub:
        failed = await hub.session("chat", "alice").prompt("go")
        assert (await retried(hub, failed)).result == ["reminded"]


@pytest.mark.virtual_time
async def test_a_branch_that_gets_first_to_a_shared_step_around_a_once_step_is_not_refused(open_hub):
    charged = []

    async def charge(who):
        charged.append(who)

    async def chat(turn):
        async def order(who):
            await turn.step("charge", charge, who, once=True)

        async def serve(who, delay):
            with suppress(StepFailed):
                await (anyio.sleep(delay) if delay else turn.step("look up", down_at_first, turn))
                await turn.step("order", order, who)

        await gather(partial(serve, "alice", 0), partial(serve, "bob", 1), partial(serve, "carol", 2))
        await down_at_first(turn)

    async with open_hub(chat) as hub:
        await complete_by_a_retry(hub, await hub.session("chat", "alice").send("go"))
    assert charged == ["bob", "carol", "alice"]
