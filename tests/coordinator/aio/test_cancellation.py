"""Cancellation crosses the bridge both ways, and loses nothing on the way."""

import asyncio
import itertools
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version

import anyio
import pytest
from packaging.version import Version

from coordinator import Agent, Closed, Route, Sink, StaleAttempt, StepFailed
from coordinator.aio import open_coordinator
from coordinator_storage import loops

from .conftest import on_asyncio

scopes_count_cancellations = pytest.mark.skipif(
    Version(version("anyio")) < Version("4.16"), reason="an older anyio scope absorbs more than its own"
)


async def forever():
    await asyncio.Event().wait()


async def echo(turn):
    return turn.message.body


async def run_turn(handler):
    async with open_coordinator(":memory:", agents=[Agent("a", handler)]) as hub:
        return await hub.wait((await hub.session("a", "1").send("go")).submission_id)


@on_asyncio
async def test_an_abort_reaches_the_step_and_then_the_handler_as_cancelled_error():
    started, seen = asyncio.Event(), []

    async def work():
        try:
            started.set()
            await forever()
        except asyncio.CancelledError:
            await asyncio.sleep(0.01)
            seen.append("step")
            raise

    async def handler(turn):
        try:
            await turn.step("work", work)
        except asyncio.CancelledError:
            seen.append(turn.cancel_reason)
            raise

    async with open_coordinator(":memory:", agents=[Agent("a", handler)]) as hub:
        receipt = await hub.session("a", "1").send("go")
        await started.wait()
        await hub.abort(receipt.submission_id)
        assert (await hub.wait(receipt.submission_id)).outcome == "aborted"
        assert seen == ["step", "aborted"]


@on_asyncio
async def test_a_steps_own_timeout_cancels_its_function():
    async def handler(turn):
        with pytest.raises(StepFailed) as failure:
            await turn.step("slow", forever, timeout=0.01)
        return failure.value.type

    assert (await run_turn(handler)).result == "TimeoutError"


@pytest.mark.parametrize("kind", ["ask", "step"])
@on_asyncio
async def test_a_timeout_around_a_call_is_recorded_as_the_handlers_own_cancellation(path, kind):
    runs, started, timed_out = [], asyncio.Event(), asyncio.Event()

    async def work():
        runs.append("work")
        started.set()
        await forever()

    async def expire(timeout, turn):
        while turn.attempt == 1 and not (started.is_set() or await turn.hub.questions()):
            await asyncio.sleep(0)
        timeout.reschedule(asyncio.get_running_loop().time() + 0.02)

    async def handler(turn):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                expiry = asyncio.create_task(expire(timeout, turn))
                await (turn.ask("may", "?") if kind == "ask" else turn.step("work", work))
        await expiry
        await turn.step("after", asyncio.sleep, 0)
        assert await turn.hub.questions() == []
        if turn.attempt == 1:
            timed_out.set()
            await forever()
        return "timed out twice"

    async with open_coordinator(path, agents=[Agent("a", handler)], drain=0) as hub:
        receipt = await hub.session("a", "1").send("go")
        await timed_out.wait()
    async with open_coordinator(path, agents=[Agent("a", handler)]) as hub:
        assert (await hub.wait(receipt.submission_id)).result == "timed out twice"
    assert runs == (["work"] if kind == "step" else [])


@on_asyncio
async def test_a_batch_is_either_returned_or_left_waiting_whenever_the_cancellation_comes():
    async def handler(turn):
        outcomes = []
        for rounds in range(12):
            await turn.session.send(f"m{rounds}")
            batches = []

            async def take_and_go_on(batches=batches):
                batches.append(await turn.take())
                await forever()

            task = asyncio.create_task(take_and_go_on())
            for _ in range(rounds):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
            outcomes.append(bool(batches))
            assert [m.body for m in (batches[0] if batches else await turn.take())] == [f"m{rounds}"]
        return outcomes

    settlement = await run_turn(handler)
    assert settlement.error is None
    assert set(settlement.result) == {True, False}


async def finish_anyway(cancel):
    cancel()
    with suppress(asyncio.CancelledError):
        await forever()
    return "done"


@on_asyncio
async def test_a_timeout_that_came_too_late_cancels_nothing_after_its_block():
    async def handler(turn):
        async with asyncio.timeout(None) as timeout:
            first = await turn.step("s", finish_anyway, lambda: timeout.reschedule(0))
        with anyio.CancelScope() as scope:
            second = await turn.step("s", finish_anyway, scope.cancel)
        await asyncio.sleep(0.01)
        return [first, second, asyncio.current_task().cancelling()]

    assert (await run_turn(handler)).result == ["done", "done", 0]


@on_asyncio
async def test_a_timeout_that_came_too_late_cancels_the_next_await_in_its_block():
    async def handler(turn):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                result = await turn.step("s", finish_anyway, lambda: timeout.reschedule(0))
                await turn.sleep("nap", 3600)
        return result

    assert (await run_turn(handler)).result == "done"


@on_asyncio
async def test_steps_that_gather_leaves_behind_end_before_the_turn_settles():
    started, ended = asyncio.Event(), []

    async def slow():
        try:
            started.set()
            await forever()
        finally:
            await asyncio.sleep(0.02)
            ended.append("slow")

    async def fail():
        await started.wait()
        raise ValueError("no")

    async def handler(turn):
        await asyncio.gather(turn.step("slow", slow), turn.step("fail", fail))

    async with open_coordinator(":memory:", agents=[Agent("a", handler)]) as hub:
        assert (await hub.session("a", "1").prompt("go")).error.type == "StepFailed"
        assert ended == ["slow"]


@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit, StopAsyncIteration])
@on_asyncio
async def test_whatever_a_handler_raises_fails_its_turn_alone(error):
    async def handler(turn):
        raise error

    failure = (await run_turn(handler)).error
    assert failure.code == "raised"
    assert error.__name__ in failure.type + failure.message


@pytest.mark.parametrize("place", ["handler", "step", "sink"])
@on_asyncio
async def test_code_that_ignores_cancellation_does_not_keep_the_block_from_exiting(place):
    started, released, late = asyncio.Event(), asyncio.Event(), asyncio.Future()

    async def stubborn(turn):
        started.set()
        while not released.is_set():
            with suppress(asyncio.CancelledError):
                await released.wait()
        late.set_result(None)

    async def handler(turn):
        turns.append(turn)
        if place != "sink":
            await (stubborn(turn) if place == "handler" else turn.step("s", stubborn, turn))
        return "reply"

    turns, agents, sinks = [], [Agent("a", handler)], [Sink("out", stubborn)]
    async with open_coordinator(":memory:", agents=agents, sinks=sinks, drain=0, cancel_grace=0.01) as hub:
        await hub.session("a", "1").send("go", reply_to=Route("out", 1))
        await started.wait()
    assert not late.done()
    released.set()
    await late
    with pytest.raises(StaleAttempt):
        await turns[0].post("late", "text")


@on_asyncio
async def test_cancelling_a_prompt_aborts_nothing():
    started, released = asyncio.Future(), asyncio.Event()

    async def handler(turn):
        started.set_result(turn.submission_id)
        await released.wait()

    async with open_coordinator(":memory:", agents=[Agent("a", handler)]) as hub:
        prompt = asyncio.create_task(hub.session("a", "1").prompt("go"))
        submission_id = await started
        prompt.cancel()
        await asyncio.wait([prompt])
        released.set()
        assert prompt.cancelled()
        assert (await hub.wait(submission_id)).outcome == "completed"


@pytest.mark.parametrize("how", ["block", "all tasks", "all other tasks", "end of the program"])
def test_a_cancelled_program_stops_cleanly_and_its_turn_resumes(path, how):
    started, ids = asyncio.Event(), []

    async def work(attempt):
        if attempt() == 1:
            started.set()
            await forever()
        return "resumed"

    async def handler(turn):
        return await turn.step("work", work, lambda: turn.attempt)

    async def cancel_others():
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.wait(others)

    async def serve():
        async with open_coordinator(path, agents=[Agent("a", handler, max_attempts=1)], drain=3600) as hub:
            ids.append((await hub.session("a", "1").send("go")).submission_id)
            await started.wait()
            if how == "all other tasks":
                await cancel_others()
            else:
                ready.set()
                await forever()

    async def first_life():
        server = asyncio.create_task(serve())
        await ready.wait()
        if how == "block":
            server.cancel()
            await asyncio.wait([server])
        elif how == "all tasks":
            await cancel_others()

    async def second_life():
        async with open_coordinator(path, agents=[Agent("a", handler, max_attempts=1)]) as hub:
            assert (await hub.wait(ids[0])).result == "resumed"

    ready = asyncio.Event()
    asyncio.run(serve() if how == "all other tasks" else first_life())
    on_asyncio(second_life)()


@on_asyncio
async def test_the_database_is_let_go_whenever_the_block_is_cancelled(path):
    async def serve():
        async with open_coordinator(path, agents=[Agent("a", echo)]) as hub:
            await hub.session("a", "1").prompt("go")

    for doublings in itertools.count():
        task = asyncio.create_task(serve())
        for _ in range(int(1.3**doublings)):
            await asyncio.sleep(0)
        if task.done():
            break
        while task.cancel():
            await asyncio.sleep(0)
        assert task.cancelled() or task.result() is None
    task.result()
    assert doublings > 5


@on_asyncio
async def test_calls_that_wait_when_the_block_ends_are_told_so():
    async with open_coordinator(":memory:", agents=[Agent("a", lambda _: forever())], drain=0) as hub:
        waiting = asyncio.create_task(hub.session("a", "1").prompt("go"))
        while not hub.statistics().running:
            await asyncio.sleep(0)
    with pytest.raises(Closed):
        await waiting


async def survive_a_failed_task_group():
    """Before Python 3.13, this leaves the task's count of cancellations raised."""

    async def fail():
        await asyncio.sleep(0)
        raise ConnectionError

    with suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())
    return "survived"


@on_asyncio
async def test_a_task_group_that_fails_in_a_step_does_not_cancel_the_handler():
    async def handler(turn):
        return [await turn.step("tools", survive_a_failed_task_group) for _ in range(2)]

    assert (await run_turn(handler)).result == ["survived"] * 2


@on_asyncio
async def test_a_cancellation_that_was_asked_for_before_a_step_began_is_no_failure_of_the_step():
    """From Python 3.13, a task group that fails in a cancelled task asks again in this way."""

    async def handler(turn):
        asyncio.current_task().cancel()
        with pytest.raises(asyncio.CancelledError):
            await turn.step("tidy", forever)
        return "cancelled"

    assert (await run_turn(handler)).result == "cancelled"


@on_asyncio
async def test_a_cleanup_step_does_not_see_the_handlers_cancellation_as_its_own():
    started, counts = asyncio.Event(), []

    async def tidy():
        counts.append(asyncio.current_task().cancelling())

    async def handler(turn):
        try:
            started.set()
            await forever()
        finally:
            await turn.step("tidy", tidy)

    async with open_coordinator(":memory:", agents=[Agent("a", handler)]) as hub:
        await hub.session("a", "1").send("go")
        await started.wait()
        await hub.session("a", "1").abort()
        await hub.wait_idle()
    assert counts == [0]


async def wrap_the_cancellation():
    try:
        await forever()
    except asyncio.CancelledError:
        raise ConnectionError("closed") from None


async def wrap_it_in_another_task():
    await asyncio.create_task(wrap_the_cancellation())


async def swallow_the_cancellation():
    with suppress(asyncio.CancelledError):
        await forever()


@on_asyncio
@pytest.mark.parametrize("fn", [wrap_the_cancellation, wrap_it_in_another_task, swallow_the_cancellation])
@pytest.mark.parametrize("is_cleanup", [False, True])
async def test_an_anyio_scope_absorbs_its_own_cancellation_though_a_step_caught_it(fn, is_cleanup):
    async def handler(turn):
        if is_cleanup:
            with suppress(asyncio.CancelledError):
                await turn.hub.session("a", "1").abort()
                await forever()

        async def cancel_and_wait():
            scope.cancel()
            await fn()

        with anyio.CancelScope() as scope:
            await turn.step("notify", cancel_and_wait, retries=2)
            await forever()
        return await turn.step("release", asyncio.sleep, 0, "released")

    assert (await run_turn(handler)).result == "released"


@asynccontextmanager
async def limit(kind):
    """Yields the function that makes it strike."""
    if kind == "anyio":
        with anyio.CancelScope() as scope:
            yield scope.cancel
    else:
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                yield lambda: timeout.reschedule(0)


@on_asyncio
@pytest.mark.parametrize("kind", [pytest.param("anyio", marks=scopes_count_cancellations), "asyncio"])
async def test_the_handlers_own_limit_does_not_absorb_an_abort_that_a_step_caught(kind):
    async def handler(turn):
        async def catch_both():
            with suppress(asyncio.CancelledError):
                await turn.session.abort()
                await forever()
            return await finish_anyway(strike)

        async with limit(kind) as strike:
            await turn.step("both", catch_both)
        async with anyio.create_task_group() as group:  # It absorbs whatever has a scope's message.
            group.start_soon(turn.now)
        return await turn.step("charge", asyncio.sleep, 0, "charged")

    assert (await run_turn(handler)).outcome == "aborted"


@on_asyncio
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("is_late", [False, True])
async def test_an_abort_comes_back_from_an_awaited_task_whose_last_call_finished(depth, is_late):
    seen = []

    async def handler(turn):
        async def finish_after_abort():
            if is_late:
                await finish_anyway(strike)
            with suppress(asyncio.CancelledError):
                await turn.session.abort()
                await forever()
            return "done"

        async def in_tasks(depth):
            if not depth:
                return await turn.step("last", finish_after_abort)
            return await asyncio.create_task(in_tasks(depth - 1))

        async with limit("asyncio") as strike:
            seen.append(await in_tasks(depth))
        seen.append(await turn.step("charge", asyncio.sleep, 0, "charged"))

    assert (await run_turn(handler)).outcome == "aborted"
    assert seen == ["done"]


@on_asyncio
async def test_an_anyio_scope_absorbs_its_cancellation_after_a_steps_own_timeout():
    async def handler(turn):
        async def close_slowly():
            await swallow_the_cancellation()
            scope.cancel()
            await wrap_the_cancellation()

        with anyio.CancelScope() as scope:
            await turn.step("model", close_slowly, timeout=0.001, retries=2)
        return "went on"

    assert (await run_turn(handler)).result == "went on"


@on_asyncio
async def test_an_anyio_scope_absorbs_its_cancellation_though_a_timeout_ended_the_steps_cleanup():
    async def handler(turn):
        async def close_slowly():
            await finish_anyway(scope.cancel)
            strike()
            await forever()

        with anyio.CancelScope() as scope:
            async with limit("asyncio") as strike:
                await turn.step("model", close_slowly)
        return "went on"

    assert (await run_turn(handler)).result == "went on"


@on_asyncio
async def test_a_shield_inside_a_step_holds_against_the_handlers_anyio_scope():
    """That is how httpx gives back a connection."""
    closed = []

    async def handler(turn):
        async def request():
            try:
                scope.cancel()
                await forever()
            finally:
                with anyio.CancelScope(shield=True):
                    await asyncio.sleep(0.001)
                    closed.append(True)

        with anyio.CancelScope() as scope:
            await turn.step("request", request)
        return closed

    assert (await run_turn(handler)).result == [True]


async def wait_shielded(released):
    await released.wait(shield=True)


async def call_what_swallows(released):
    async def swallow():
        while not released.done:
            with suppress(asyncio.CancelledError):
                await released.wait()

    await loops.call(swallow)


async def call_trio(released):
    await loops.runs_on_trio(released.wait)(shield=True)


@on_asyncio
@pytest.mark.parametrize("wait", [wait_shielded, call_what_swallows, call_trio])
@pytest.mark.parametrize("messages", [(None, "a scope's"), ("a scope's", None)])
@pytest.mark.parametrize("passes_until_second", [-1, 0, 1, 2])
async def test_of_two_postponed_cancellations_the_message_is_kept(wait, messages, passes_until_second):
    """Anyio knows its own by the message. The second comes before the wait ends, or as it does."""
    released, has_returned = loops.Future(), asyncio.Event()

    async def wait_and_go_on():
        await wait(released)
        has_returned.set()
        with pytest.raises(asyncio.CancelledError) as raised:
            await forever()
        return raised.value.args

    async def let_pass(passes):
        for _ in range(passes):
            await asyncio.sleep(0)

    async with open_coordinator(":memory:", agents=[]):
        task = asyncio.create_task(wait_and_go_on())
        await let_pass(10)
        task.cancel(messages[0])
        await let_pass(10)
        if passes_until_second >= 0:
            released.set()
            await let_pass(passes_until_second)
        is_in_time = not has_returned.is_set() and task.cancel(messages[1])
        await let_pass(-passes_until_second)
        released.set()
        assert await task == (("a scope's",) if is_in_time or messages[0] else ())


@on_asyncio
async def test_a_branch_with_an_old_cancellation_does_not_outlive_its_handler():
    started, branches = asyncio.Event(), []

    async def hang():
        started.set()
        await forever()

    async def branch(turn):
        await survive_a_failed_task_group()
        await turn.step("hang", hang)

    async def handler(turn):
        branches.append(asyncio.create_task(branch(turn)))
        await started.wait()

    assert (await run_turn(handler)).outcome == "completed"
    assert branches[0].cancelled()


@on_asyncio
async def test_a_backup_that_is_cancelled_is_either_made_or_not_by_the_time_that_it_returns(path):
    async with open_coordinator(path, agents=[Agent("a", echo)]) as hub:
        await hub.session("a", "1").prompt("x" * 500_000)
        returned = set()
        for rounds in range(40):
            backup = asyncio.create_task(hub.backup(path.with_name(f"copy-{rounds}")))
            for _ in range(rounds):
                await asyncio.sleep(0)
            backup.cancel()
            with suppress(asyncio.CancelledError):
                await backup
                returned.add(f"copy-{rounds}")
    assert {copy.name for copy in path.parent.glob("copy-*")} == returned
