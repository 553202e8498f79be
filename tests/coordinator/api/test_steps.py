"""Steps, and the rules of replay that all recorded calls share."""

import gc
import weakref
from functools import partial

import anyio
import pytest

from coordinator import Agent, InvalidInput, ReplayMismatch, StepFailed, StepInterrupted

from .rigs import MOMENT, Gates, gather, result_of, until, value_of


@pytest.fixture
def run_twice(open_hub, crash_image):
    """Run `body(turn, crash)`, lose the process at its first `await crash()`, and give the settlement."""

    async def run_twice(body):
        gates = Gates()

        async def chat(turn):
            return await body(turn, gates.stop_at if turn.attempt == 1 else anyio.lowlevel.checkpoint)

        async with open_hub(chat) as hub:
            receipt = await hub.session("chat", "alice").send("go")
            await gates.reached()
            await hub.session("chat", "alice").status()
            image = await crash_image(hub)
        async with open_hub(chat, database=image) as hub:
            return await hub.wait(receipt.submission_id)

    return run_twice


class Effects(list):
    async def do(self, label):
        self.append(label)
        return f"{label} {len(self)}"


async def test_a_recorded_step_is_not_run_again_and_an_unfinished_one_is(run_twice):
    effects = Effects()

    async def body(turn, crash):
        async def unfinished():
            result = await effects.do("unfinished")
            await crash()
            return result

        results = [await turn.step("loop", effects.do, "loop") for _ in range(2)]
        return [*results, await turn.step("last", unfinished), turn.attempt]

    assert (await run_twice(body)).result == ["loop 1", "loop 2", "unfinished 4", 2]


@pytest.mark.reopens
async def test_steps_are_replayed_after_a_clean_stop(open_hub):
    effects, gates = Effects(), Gates()

    async def chat(turn):
        return [await turn.step("a", effects.do, "a"), await turn.step("gate", gates.stop_at)]

    async with open_hub(chat) as hub:
        receipt = await hub.session("chat", "alice").send("go")
        await gates.reached()
    gates.open()
    async with open_hub(chat) as hub:
        assert (await hub.wait(receipt.submission_id)).result == ["a 1", "gate"]
        assert (hub.statistics().replayed_calls, hub.statistics().recoveries) == (1, 1)


async def test_the_first_run_too_gets_the_value_as_json_gives_it_back(run_twice):
    values = []

    async def body(turn, crash):
        original = {"pair": (1, 2.5)}
        values.append(await turn.step("pair", lambda: value_of(original)))
        original["pair"] = "changed"
        await crash()

    await run_twice(body)
    assert values == [{"pair": [1, 2.5]}] * 2


async def test_a_failure_a_timeout_and_a_bad_result_are_recorded_and_raised_on_replay_too(run_twice):
    runs, failures = [], []

    async def fail(how):
        runs.append(how)
        if how == "slow":
            await anyio.sleep_forever()
        return {"a set"} if how == "unstorable" else {}[how]

    async def body(turn, crash):
        for how, timeout in [("missing", None), ("slow", MOMENT), ("unstorable", None)]:
            with pytest.raises(StepFailed) as caught:
                await turn.step(how, fail, how, timeout=timeout)
            failures.append((caught.value.name, caught.value.type, caught.value.message))
        await crash()

    assert (await run_twice(body)).outcome == "completed"
    assert len(runs) == len(set(runs))
    assert failures[:3] == failures[3:]
    assert failures[0] == ("missing", "KeyError", "'missing'")
    assert [type for _, type, _ in failures[1:3]] == ["TimeoutError", "InvalidInput"]


async def test_a_step_that_runs_once_is_not_run_again_after_an_interruption(run_twice):
    effects = Effects()

    async def body(turn, crash):
        async def charge():
            await effects.do("charge")
            await crash()

        quote = await turn.step("quote", effects.do, "quote", once=True)
        with pytest.raises(StepInterrupted, match="charge"):
            await turn.step("charge", charge, once=True)
        return quote

    assert (await run_twice(body)).result == "quote 1"
    assert effects == ["quote", "charge"]


@pytest.mark.virtual_time
@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("options", "tries", "outcome"),
    [
        ({}, 1, "failed"),
        ({"retries": 1}, 2, "failed"),
        ({"retries": 5}, 3, "completed"),
        ({"retries": 5, "retry_on": (OSError,)}, 3, "completed"),
        ({"retries": 5, "retry_on": (KeyError,)}, 1, "failed"),
    ],
)
async def test_a_step_is_retried_only_as_asked(open_hub, options, tries, outcome):
    times = []

    async def flaky():
        times.append(anyio.current_time())
        if len(times) < 3:
            raise ConnectionError("reset")

    async def chat(turn):
        await turn.step("flaky", flaky, **options)

    async with open_hub(chat) as hub:
        assert (await hub.session("chat", "alice").prompt("go")).outcome == outcome
    assert len(set(times)) == len(times) == tries


async def test_a_call_is_known_by_the_steps_around_it(run_twice):
    effects = Effects()

    async def body(turn, crash):
        async def tool(last):
            inner = await turn.step("inner", effects.do, "inner")
            if last:
                await crash()
            return inner

        return [
            await turn.step("tool", tool, False),
            await turn.step("inner", effects.do, "outer"),
            await turn.step("tool#2/inner", effects.do, "lookalike"),
            await turn.step("tool", tool, True),
        ]

    assert (await run_twice(body)).result == ["inner 1", "outer 2", "lookalike 3", "inner 4"]
    assert len(effects) == 4


async def test_concurrent_steps_replay_whatever_order_they_come_in(run_twice):
    effects = Effects()

    async def body(turn, crash):
        async def branch(name):
            return name, await turn.step(name, partial(turn.step, "inner", effects.do, name))

        names = "abc" if turn.attempt == 1 else "cba"
        results = dict(await gather(*(partial(branch, name) for name in names)))
        await crash()
        return {name: result[0] for name, result in results.items()}

    assert (await run_twice(body)).result == {"a": "a", "b": "b", "c": "c"}
    assert sorted(effects) == list("abc")


@pytest.mark.any_backend
@pytest.mark.parametrize(
    "replay",
    [
        lambda turn: turn.step("call", value_of, {"amount": 11}),
        lambda turn: turn.step("call", value_of, {"amount": True}),
        lambda turn: turn.ask("call", {"amount": 1}),
        lambda turn: turn.take(name="call"),
    ],
)
async def test_a_replay_with_other_arguments_or_of_another_kind_is_a_mismatch(run_twice, replay):
    async def body(turn, crash):
        await (turn.step("call", value_of, {"amount": 1}) if turn.attempt == 1 else replay(turn))
        await crash()

    error = (await run_twice(body)).error
    assert error.type == "ReplayMismatch"
    assert "call" in error.message


@pytest.mark.any_backend
async def test_a_mismatch_in_a_steps_task_group_is_not_taken_for_the_steps_own_failure(run_twice):
    async def body(turn, crash):
        async def tools():
            await gather(partial(turn.step, "tool", value_of, turn.attempt))
            await crash()

        await turn.step("tools", tools)

    assert (await run_twice(body)).error.type == "ReplayMismatch"


@pytest.mark.any_backend
@pytest.mark.virtual_time
async def test_retry_on_sees_an_error_that_comes_out_of_a_task_group(open_hub):
    errors = [ExceptionGroup("tasks", [ConnectionError()])]

    async def flaky():
        if errors:
            raise errors.pop()

    async def chat(turn):
        await turn.step("flaky", flaky, retries=1, retry_on=OSError)

    async with open_hub(chat) as hub:
        assert (await hub.session("chat", "alice").prompt("go")).outcome == "completed"


@pytest.mark.any_backend
async def test_arguments_that_are_not_json_are_not_compared(run_twice):
    effects = Effects()

    async def body(turn, crash):
        result = await turn.step("call", lambda client, text: effects.do(text), object(), "text")
        await crash()
        return result

    assert (await run_twice(body)).result == "text 1"


@pytest.mark.any_backend
async def test_one_name_in_flight_twice_is_a_mismatch_if_only_what_is_not_compared_differs(open_hub):
    gates = Gates()

    async def chat(turn):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(turn.step, "same", gates.stop_at)
            await gates.reached()
            with pytest.raises(ReplayMismatch, match="same"):
                await turn.step("same", lambda: value_of(1))
            gates.open()
        return await turn.step("same", value_of, 2)

    async with open_hub(chat) as hub:
        assert await result_of(hub.session("chat", "alice")) == 2


async def test_a_step_that_the_handler_cancelled_waits_to_be_cancelled_again(run_twice):
    effects = Effects()

    async def slow():
        await effects.do("slow")
        await anyio.sleep_forever()

    async def body(turn, crash):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(turn.step, "slow", slow)
            await until(lambda: effects)
            await anyio.sleep(MOMENT)
            tasks.cancel_scope.cancel()
        fallback = await turn.step("fallback", effects.do, "fallback")
        await crash()
        return fallback

    assert (await run_twice(body)).result == "fallback 2"
    assert effects == ["slow", "fallback"]


async def fail_if_cancelled(gates):
    try:
        return await gates.stop_at()
    except anyio.get_cancelled_exc_class():
        raise ConnectionError("closed") from None


@pytest.mark.any_backend
@pytest.mark.reopens
async def test_an_error_that_a_stop_provokes_in_a_step_is_not_recorded(open_hub):
    gates = Gates()

    async def chat(turn):
        return await turn.step("model", partial(fail_if_cancelled, gates))

    async with open_hub(chat) as hub:
        receipt = await hub.session("chat", "alice").send("go")
        await gates.reached()
    gates.open()
    async with open_hub(chat) as hub:
        assert (await hub.wait(receipt.submission_id)).result == "gate"


@pytest.mark.any_backend
async def test_an_error_that_an_abort_provokes_in_a_step_reaches_the_handler_as_the_cancellation(open_hub):
    gates, seen = Gates(), []

    async def chat(turn):
        try:
            return await turn.step("model", partial(fail_if_cancelled, gates))
        except anyio.get_cancelled_exc_class() as cancellation:
            seen.append(type(cancellation.__context__))
            raise
        except Exception:
            return "sorry, the model is down"

    async with open_hub(chat) as hub:
        receipt = await hub.session("chat", "alice").send("go")
        await gates.reached()
        await hub.session("chat", "alice").abort()
        assert (await hub.wait(receipt.submission_id)).outcome == "aborted"
    assert seen == [ConnectionError]


@pytest.mark.any_backend
async def test_take_append_and_compact_are_refused_inside_a_step(open_hub):
    async def chat(turn):
        async def inside():
            with pytest.raises(InvalidInput, match="take"):
                await turn.take()
            for method in ("append", "compact"):
                with pytest.raises(InvalidInput, match=method):
                    getattr(turn, method)("note")
            return "refused"

        return await turn.step("step", inside)

    async with open_hub(chat) as hub:
        assert await result_of(hub.session("chat", "alice")) == "refused"


@pytest.mark.any_backend
async def test_crashes_use_up_the_attempts(open_hub, crash_image, database):
    gates = Gates()
    agent = Agent("chat", gates.chat, max_attempts=2)
    for attempt in (1, 2):
        async with open_hub(agent, database=database) as hub:
            receipts = await hub.session("chat", "alice").send_many(["hold", "next"], keys=["a", "b"])
            await gates.reached("hold", attempt)
            database = await crash_image(hub)
    async with open_hub(agent, database=database) as hub:
        assert (await hub.wait(receipts[0].submission_id)).error.code == "exhausted"
        assert (await hub.wait(receipts[1].submission_id)).result == "next"
    assert gates.arrivals == ["hold", "hold"]


@pytest.mark.any_backend
async def test_a_finished_turn_is_freed_without_the_garbage_collector(open_hub):
    messages = []

    async def chat(turn):
        messages.append(weakref.ref(turn._attempt.input.message))
        await turn.step("one", value_of, 1)

    gc.disable()
    try:
        async with open_hub(chat) as hub:
            for _ in range(10):
                await hub.session("chat", "alice").prompt("hello")
            assert [message() for message in messages[:8]] == [None] * 8
    finally:
        gc.enable()
