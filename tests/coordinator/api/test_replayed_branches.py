"""Concurrent calls come back from a restart in their order, and with the state that they had."""

import asyncio
from functools import partial

import anyio
import pytest

from coordinator import Agent, ReplayMismatch, Subtask
from coordinator_storage.environment import Environment

from .rigs import DAY, MOMENT, Gates, VirtualWallClock, echo, gather, result_of, retried, until, value_of

pytestmark = pytest.mark.reopens


@pytest.fixture
def twice(restarting):
    """Run a turn until it stops at the gate, restart, and return its result."""

    async def twice(chat, gates, *others):
        async with restarting(chat, *others) as hub:
            receipt, _ = await hub.session("chat", "alice").send_many(["go", "and more" * 10_000])
            await gates.reached()
        gates.open()
        async with restarting(chat, *others) as hub:
            return (await hub.wait(receipt.submission_id)).result

    return twice


@pytest.mark.parametrize("kind", ["take", "call"])
async def test_a_call_that_reads_its_result_from_other_rows_keeps_its_place(twice, kind, monkeypatch):
    gates, orders = Gates(), []

    async def read_slowly(environment, fn):
        await anyio.sleep(0.001)
        return fn()

    monkeypatch.setattr(Environment, "peek", read_slowly)

    async def chat(turn):
        orders.append(order := [])

        async def first():
            await (turn.take() if kind == "take" else turn.call("help", Subtask("only", "echo", "hi")))
            order.append(kind)

        async def second():
            await turn.step("second", until, lambda: len(order))
            order.append("step")

        await gather(first, second)
        await turn.step("think", gates.stop_at)

    await twice(chat, gates, echo)
    assert orders[:2] == [[kind, "step"]] * 2


async def test_a_concurrent_steps_change_to_the_state_does_not_come_before_an_earlier_wait(twice):
    gates = Gates()

    async def chat(turn):
        async def finish():
            turn.state["stage"] = "finished"

        await turn.sleep("nap", 0.001)
        turn.state["stage"] = "begun"
        await gather(partial(turn.step, "finish", finish), partial(turn.step, "other", value_of, 1))
        await turn.step("think", gates.stop_at)
        return turn.state["stage"]

    assert await twice(chat, gates) == "finished"


async def test_a_wait_keeps_its_place_if_the_first_branch_comes_only_in_a_later_attempt(restarting):
    gates = Gates()

    async def chat(turn):
        async def finish():
            turn.state["stage"] = "finished"

        async with anyio.create_task_group() as group:
            if turn.attempt > 1:
                group.start_soon(turn.step, "slow", gates.stop_at, "slow")
            await turn.sleep("nap", 0.001)
            turn.state["stage"] = "begun"
            await gates.stop_at("first")
            await turn.step("finish", finish)
            await gates.stop_at("second")
        return turn.state["stage"]

    async with restarting(chat) as hub:
        receipt = await hub.session("chat", "alice").send("go")
        await gates.reached("first")
    gates.open("first")
    async with restarting(chat):
        await gates.reached("second")
    gates.open("second")
    gates.open("slow")
    async with restarting(chat) as hub:
        assert (await hub.wait(receipt.submission_id)).result == "finished"


async def test_the_change_of_a_step_that_is_cut_short_is_not_recorded_with_the_step_beside_it(twice):
    gates = Gates()

    async def chat(turn):
        counted = anyio.Event()

        async def count():
            await anyio.sleep(MOMENT)
            turn.state["count"] = turn.state.get("count", 0) + 1
            await turn.now()
            counted.set()
            await anyio.sleep(0 if gates.arrivals else DAY)

        async def beside():
            await turn.step("beside", counted.wait)
            await gates.stop_at()

        await gather(partial(turn.step, "count", count), beside)
        return turn.state["count"]

    assert await twice(chat, gates) == 1


@pytest.mark.parametrize("passes", [3, 9])
async def test_a_call_that_was_recorded_before_any_branch_had_made_one_keeps_its_place(
    twice, passes, monkeypatch
):
    gates, orders, delays = Gates(), [], []

    async def read_the_first_slowly(environment, fn):
        await anyio.sleep(delays.pop() if delays else 0)
        return fn()

    monkeypatch.setattr(Environment, "peek", read_the_first_slowly)

    async def chat(turn):
        orders.append(order := [])
        delays.append(MOMENT if turn.attempt > 1 else 0)

        async def branch():
            for _ in range(passes):
                await anyio.sleep(0)
            await turn.now()
            order.append("branch")

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(branch)
            await turn.step("own", value_of, 1)
            order.append("own")
        await turn.step("think", gates.stop_at)

    await twice(chat, gates)
    assert orders[0] == orders[1]


@pytest.mark.parametrize("inside", [lambda work: work(), gather], ids=["step", "its task"])
async def test_a_change_through_a_reference_is_the_steps_although_others_asked_meanwhile(twice, inside):
    gates = Gates()

    async def chat(turn):
        turn.state.update(a=[], b=[])
        a_has_asked, b_has_asked = anyio.Event(), anyio.Event()

        async def a():
            mine = turn.state["a"]
            a_has_asked.set()
            await b_has_asked.wait()
            mine.append("a")

        async def b():
            if turn.attempt == 1:
                await a_has_asked.wait()
            mine = turn.state["b"]
            b_has_asked.set()
            await anyio.sleep(0 if gates.arrivals else DAY)
            mine.append("b")

        async def first():
            await turn.step("a", inside, a)
            await gates.stop_at()

        await gather(first, partial(turn.step, "b", b))
        return turn.state

    assert await twice(chat, gates) == {"a": ["a"], "b": ["b"]}


async def restart_in_cleanup(restarting, chat, gates, *also_open):
    async with restarting(chat) as hub:
        receipt = await hub.session("chat", "alice").send("go")
        await gates.reached("think")
        await hub.abort(receipt.submission_id)
        await gates.reached("cleanup")
        await hub.session("chat", "bob").send("A commit makes the cancellation durable.", delay=DAY)
    for name in "cleanup", *also_open:
        gates.open(name)
    async with restarting(chat) as hub:
        assert (await hub.wait(receipt.submission_id)).outcome == "aborted"


@pytest.mark.virtual_time
async def test_a_cleanup_steps_change_to_the_state_does_not_come_before_the_cancellation(restarting):
    gates, seen = Gates(), []

    async def chat(turn):
        async def release():
            turn.state["seat"] = "released"

        try:
            await gates.stop_at("think")
        finally:
            with anyio.CancelScope(shield=True):
                turn.state["seat"] = "releasing"
                await turn.step("release", release)
                seen.append(turn.state["seat"])
                await gates.stop_at("cleanup")

    await restart_in_cleanup(restarting, chat, gates)
    assert seen == ["released", "released"]


@pytest.mark.virtual_time
@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize("first_word", ["starting", "stopping"])
async def test_a_replay_that_runs_past_the_cancellation_leaves_the_cleanups_step_alone(
    restarting, first_word, is_recorded
):
    gates, keys = Gates(), []

    async def chat(turn):
        async def notify(word):
            keys.append((word, turn.idempotency_key))
            if not is_recorded:
                await gates.stop_at("cleanup")

        try:
            await gates.stop_at("think")
            await turn.step("notify", notify, first_word)
        finally:
            with anyio.CancelScope(shield=True):
                await turn.step("notify", notify, "stopping")
                await gates.stop_at("cleanup")

    await restart_in_cleanup(restarting, chat, gates, "think")
    assert keys == [("stopping", keys[0][1])] * (1 if is_recorded else 2)


@pytest.mark.virtual_time
async def test_a_branch_that_runs_ahead_in_a_cleanup_replay_does_not_cut_the_handler_short(restarting):
    gates, released = Gates(), {}

    async def chat(turn):
        async def prefetch():
            await gates.stop_at("semaphore")
            await turn.step("prefetch", value_of, None)

        async with anyio.create_task_group() as group:
            group.start_soon(prefetch)
            await turn.step("quote", value_of, 1)
            seat = await turn.step("reserve", value_of, "12A")
            try:
                await gates.stop_at("think")
            finally:
                with anyio.CancelScope(shield=True):
                    await turn.step("log", value_of, None)
                    await gates.stop_at("cleanup")
                    released[turn.attempt] = seat

    await restart_in_cleanup(restarting, chat, gates, "semaphore")
    assert released.get(2) == "12A"


@pytest.fixture
def check_cleanup_replay(open_hub, crash_image, caplog):
    """Abort `work(turn, gates)`, and kill it in its cleanup. The replay must finish that without a stall."""

    async def check(work):
        gates, finished = Gates(), []

        async def chat(turn):
            try:
                await work(turn, gates)
            finally:
                with anyio.CancelScope(shield=True):
                    await turn.step("log", value_of, None)
                    await gates.stop_at("cleanup")
                    await turn.step("release", value_of, None)
                    finished.append(turn.attempt)

        async with open_hub(chat) as hub:
            receipt = await hub.session("chat", "alice").send("go")
            await gates.reached("think")
            await hub.abort(receipt.submission_id)
            gates.open("think")
            await gates.reached("cleanup")
            await hub.session("chat", "bob").send("A commit makes the cancellation durable.", delay=DAY)
            image = await crash_image(hub)
            gates.open("cleanup")
            await hub.wait(receipt.submission_id)
        async with open_hub(chat, database=image) as hub:
            await hub.wait(receipt.submission_id)
        assert finished == [1, 2]
        assert "has not come to" not in caplog.text

    return check


async def test_a_cleanup_replay_makes_a_call_that_began_after_the_abort(check_cleanup_replay):
    async def work(turn, gates):
        with anyio.CancelScope(shield=True):
            await gates.stop_at("think")
        await turn.step("next", value_of, 1)

    await check_cleanup_replay(work)


@pytest.mark.parametrize("loop", ["asyncio"])
async def test_a_cleanup_replay_makes_the_call_of_a_branch_that_heard_of_the_abort_late(check_cleanup_replay):
    async def work(turn, gates, depth=3):
        if depth:  # Each group takes a pass of the loop to hand a cancellation on.
            async with asyncio.TaskGroup() as group:
                group.create_task(work(turn, gates, depth - 1))
        gates.arrivals.append("think")
        while turn.attempt == 1 and not turn.cancel_reason:
            await asyncio.sleep(0)
        await turn.now()
        await asyncio.sleep(DAY)

    await check_cleanup_replay(work)


async def test_the_last_end_before_an_abort_keeps_its_place_in_a_retry(open_hub):
    gates, orders = Gates(), []

    async def chat(turn):
        orders.append(order := [])

        async def first():
            await anyio.sleep(MOMENT if gates.arrivals else 0)
            order.append(await turn.step("first", value_of, "first"))

        async def second():
            await turn.step("second", until, lambda: len(order))
            order.append("second")

        await gather(first, second)
        try:
            await gates.stop_at()
        finally:
            with anyio.CancelScope(shield=True):
                await turn.step("cleanup", value_of, None)

    async with open_hub(chat) as hub:
        receipt = await hub.session("chat", "alice").send("go")
        await gates.reached()
        await hub.abort(receipt.submission_id)
        await hub.wait(receipt.submission_id)
        gates.open()
        await retried(hub, receipt)
    assert orders == [["first", "second"]] * 2


def one_after_the_other(gates, own=None, **options):
    """Two branches take turns, as behind a lock, and the restart changes which goes first.

    The one whose word is `own` runs in the handler's own task.
    """

    async def chat(turn):
        first_is_done, found = anyio.Event(), {}

        async def search(word):
            if word != "xy"[turn.attempt > 1]:
                await first_is_done.wait()
                await gates.stop_at()
            found[word] = await turn.step("search", value_of, word, **options)
            first_is_done.set()

        async with anyio.create_task_group() as group:
            for word in "xy".replace(own or "", ""):
                group.start_soon(search, word)
            if own:
                await search(own)
        return [found["x"], found["y"]]

    return chat


@pytest.mark.virtual_time
@pytest.mark.parametrize("options", [{}, {"on_change": "reuse"}], ids=str)
@pytest.mark.parametrize("own", [None, "x", "y"])
async def test_a_branch_does_not_take_the_record_of_one_that_it_has_overtaken(twice, own, options):
    gates = Gates()
    assert await twice(Agent("chat", one_after_the_other(gates, own), **options), gates) == ["x", "y"]


@pytest.mark.parametrize("options", [{}, {"on_change": "reuse"}], ids=str)
async def test_a_branch_that_was_in_flight_when_the_handler_went_on_takes_no_others_record(twice, options):
    gates = Gates()

    async def chat(turn):
        first_has_begun, second_has_begun, lock = anyio.Event(), anyio.Event(), anyio.Lock()

        async def look_up(word):
            if word == "y" and turn.attempt == 1:
                second_has_begun.set()
                await anyio.sleep_forever()
            return word

        async def search(word):
            if word != "xy"[turn.attempt > 1]:
                await first_has_begun.wait()
            async with lock:
                first_has_begun.set()
                found[word] = await turn.step("search", look_up, word)

        found = {}
        async with anyio.create_task_group() as group:
            for word in "xy":
                group.start_soon(search, word)
            await (second_has_begun if turn.attempt == 1 else first_has_begun).wait()
            await turn.step("progress", value_of, "still searching")
            await gates.stop_at()
        return [found["x"], found["y"]]

    assert await twice(Agent("chat", chat, **options), gates) == ["x", "y"]


@pytest.mark.virtual_time
async def test_a_once_step_that_may_be_another_branchs_is_never_reused(twice, caplog):
    gates = Gates()
    assert await twice(Agent("chat", one_after_the_other(gates, once=True), on_change="reuse"), gates) is None
    assert "a name of its own" in caplog.text


async def test_a_branchs_changed_step_is_reused_once_the_handler_has_gone_on(twice):
    gates = Gates()

    async def chat(turn):
        (answer,) = await gather(partial(turn.step, "model", value_of, f"prompt {turn.attempt}"))
        await turn.step("later", value_of, None)
        await gates.stop_at()
        return answer

    assert await twice(Agent("chat", chat, on_change="reuse"), gates) == "prompt 1"


@pytest.mark.virtual_time
async def test_an_overdue_sleep_does_not_take_the_due_time_of_the_one_beside_it(restarting):
    woke = {}

    async def chat(turn):
        async def remind(due):
            await anyio.sleep(0.001 * (due == 500))
            await turn.sleep("wait", max(0, due - anyio.current_time()))
            woke[due] = anyio.current_time()

        await gather(partial(remind, 100), partial(remind, 500))

    async with restarting(chat) as hub:
        await hub.session("chat", "alice").send("go")
        await anyio.sleep(50)
    await anyio.sleep_until(400)
    async with restarting(chat) as hub:
        await hub.wait_idle()
    assert woke == pytest.approx({100: 400, 500: 500}, abs=1)


async def test_branches_that_read_the_clock_together_get_one_reading(open_hub, monkeypatch):
    ticks = iter(range(1_800_000_000_000, 1_900_000_000_000))
    for environment in Environment, VirtualWallClock:
        monkeypatch.setattr(environment, "now_ms", lambda _: next(ticks))

    async def chat(turn):
        together = await gather(turn.now, turn.now, turn.now)
        return [len(set(together)), await turn.now() > together[0]]

    async with open_hub(chat) as hub:
        assert await result_of(hub.session("chat", "alice")) == [1, True]


async def test_equal_partials_may_be_in_flight_together(open_hub):
    async def chat(turn):
        return await gather(*(partial(turn.step, "model", partial(value_of, value=7)) for _ in range(3)))

    async with open_hub(chat) as hub:
        assert await result_of(hub.session("chat", "alice")) == [7] * 3


async def test_several_mismatches_at_once_still_name_the_way_out(restarting):
    gates = Gates()

    async def chat(turn):
        mismatches = []
        for name in "ab":
            try:
                await turn.step(name, value_of, turn.attempt)
            except ReplayMismatch as error:
                mismatches.append(error)
        if mismatches:
            raise ExceptionGroup("tasks", mismatches)
        await gates.stop_at()

    async with restarting(chat) as hub:
        receipt = await hub.session("chat", "alice").send("go")
        await gates.reached()
    async with restarting(chat) as hub:
        assert 'on_change="reuse"' in (await hub.wait(receipt.submission_id)).error.message
