"""A handler ends as it would have ended without the stop or the kill."""

import math
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial

import anyio
import pytest

from coordinator import Agent, Conflict, InvalidInput, StepFailed

from .rigs import (
    DAY,
    HOUR,
    MOMENT,
    Gates,
    VirtualWallClock,
    echo,
    gather,
    inputs_of,
    until,
    until_state,
    value_of,
)

pytestmark = pytest.mark.reopens


class Effects(list):
    async def do(self, label):
        self.append(label)
        return label


async def start(hub):
    return (await hub.session("chat", "alice").send("go")).submission_id


async def answer(hub, value=True):
    (question,) = await until(hub.questions)
    assert await hub.answer(question.id, value)


# Stops, aborts and cleanup


async def test_cleanup_does_not_overtake_the_work_that_a_restart_cut_short(restarting):
    effects, gates = Effects(), Gates()

    async def chat(turn):
        await turn.step("hold", effects.do, "hold")
        try:
            await turn.step("think", gates.stop_at)
            await turn.step("buy", effects.do, "buy")
        finally:
            with anyio.CancelScope(shield=True):
                await turn.step("release", effects.do, "release")

    async with restarting(chat) as hub:
        id = await start(hub)
        await gates.reached()
    gates.open()
    async with restarting(chat) as hub:
        assert (await hub.wait(id)).outcome == "completed"
    assert effects == ["hold", "buy", "release"]


async def test_a_step_that_swallows_the_stops_cancellation_runs_again(restarting):
    gates = Gates()

    async def stream():
        words = ["half"]
        with suppress(anyio.get_cancelled_exc_class()):
            await gates.stop_at()
            words.append("and the rest")
        return " ".join(words)

    async def chat(turn):
        return await turn.step("model", stream)

    async with restarting(chat) as hub:
        id = await start(hub)
        await gates.reached()
    gates.open()
    async with restarting(chat) as hub:
        assert (await hub.wait(id)).result == "half and the rest"


async def test_an_abort_after_a_restart_runs_a_parked_turns_cleanup_and_keeps_its_notes(restarting):
    effects = Effects()

    async def chat(turn):
        turn.append(await turn.step("hold", effects.do, "hold"))
        try:
            await turn.ask("approve", None)
            await turn.step("buy", effects.do, "buy")
        finally:
            with anyio.CancelScope(shield=True):
                turn.append([await turn.step("release", effects.do, "release"), turn.cancel_reason])

    async with restarting(chat) as hub:
        id = await start(hub)
        await until_state(hub.session("chat", "alice"), "waiting")
    async with restarting(chat) as hub:
        await hub.abort(id)
        assert (await hub.wait(id)).outcome == "aborted"
        notes = await hub.session("chat", "alice").history(kinds=["note"])
        assert await hub.questions() == []
    assert [note.data for note in notes] == ["hold", ["release", "aborted"]]
    assert effects == ["hold", "release"]


@pytest.mark.virtual_time
async def test_a_restart_during_cleanup_finishes_the_cleanup_and_not_the_aborted_work(restarting):
    effects, gates = Effects(), Gates()

    async def chat(turn):
        try:
            await turn.step("think", gates.stop_at, "think")
        finally:
            with anyio.CancelScope(shield=True):
                await turn.step("refund", effects.do, "refund")
                await turn.step("slow", gates.stop_at, "slow")
                await turn.step("release", effects.do, "release")

    async with restarting(chat) as hub:
        id = await start(hub)
        await gates.reached("think")
        await hub.abort(id)
        await gates.reached("slow")
    gates.open("think", "slow")
    async with restarting(chat) as hub:
        assert (await hub.wait(id)).outcome == "aborted"
    assert (effects, gates.arrivals) == (["refund", "release"], ["think", "slow", "slow"])


@pytest.mark.virtual_time
async def test_downtime_does_not_time_out_a_turn_during_which_the_clock_was_set_back(restarting, monkeypatch):
    gates, now_ms = Gates(), VirtualWallClock.now_ms

    async def chat(turn):
        await turn.ask("approve", None)
        await turn.step("think", gates.stop_at)

    agent = Agent("chat", chat, timeout=600)
    async with restarting(agent) as hub:
        id = await start(hub)
        await until_state(hub.session("chat", "alice"), "waiting")
        monkeypatch.setattr(VirtualWallClock, "now_ms", lambda clock: now_ms(clock) - DAY * 1000)
        await answer(hub)
        await gates.reached()
    await anyio.sleep(HOUR)
    gates.open()
    async with restarting(agent) as hub:
        assert (await hub.wait(id)).outcome == "completed"


@pytest.mark.virtual_time
async def test_a_turn_that_had_made_its_last_step_completes_after_hours_of_downtime(restarting):
    effects, gates = Effects(), Gates()

    async def chat(turn):
        return [await turn.step("last", effects.do, "last"), await gates.stop_at()]

    async with restarting(chat) as hub:
        id = await start(hub)
        await gates.reached()
    await anyio.sleep(2 * HOUR)
    gates.open()
    async with restarting(chat) as hub:
        assert (await hub.wait(id)).result == ["last", "gate"]
    assert effects == ["last"]


# Concurrent calls


async def test_concurrent_steps_of_one_name_each_keep_their_own_result(restarting):
    effects = Effects()

    async def chat(turn):
        words = "abcde" if turn.attempt == 1 else "edcba"
        found = await gather(*(partial(turn.step, "search", effects.do, word) for word in words))
        await turn.ask("approve", None)
        return dict(zip(words, found, strict=True))

    async with restarting(chat) as hub:
        id = await start(hub)
        await until(hub.questions)
    async with restarting(chat) as hub:
        await answer(hub)
        assert (await hub.wait(id)).result == {word: word for word in "abcde"}
    assert sorted(effects) == list("abcde")


async def test_concurrent_steps_end_in_their_first_order_in_every_replay(restarting):
    gates, orders = Gates(), []

    async def chat(turn):
        orders.append(ended := [])

        async def run(name):
            ended.append(await turn.step(name, gates.stop_at, name))

        await gather(*(partial(run, name) for name in "abcde"))
        await turn.ask("approve", None)

    async with restarting(chat) as hub:
        id = await start(hub)
        await until(lambda: len(gates.arrivals) == 5)
        for name in "dbeac":
            gates.open(name)
            await until(lambda name=name: name in orders[0])
        await until(hub.questions)
    async with restarting(chat) as hub:
        await answer(hub)
        await hub.wait(id)
    assert orders == [list("dbeac")] * 2


# Durations


@pytest.mark.virtual_time
@pytest.mark.parametrize("hours_down", [1, 10])
async def test_a_sleep_that_is_computed_from_the_clock_wakes_at_its_first_due_time(restarting, hours_down):
    nine = anyio.current_time() + 9 * HOUR

    async def chat(turn):
        await turn.sleep("nine", nine - anyio.current_time())
        return anyio.current_time()

    async with restarting(chat) as hub:
        id = await start(hub)
        await until_state(hub.session("chat", "alice"), "waiting")
    await anyio.sleep(hours_down * HOUR)
    expected = max(nine, anyio.current_time())
    async with restarting(chat) as hub:
        assert (await hub.wait(id)).result == pytest.approx(expected, abs=1)


@pytest.mark.virtual_time
async def test_a_keyed_message_that_each_boot_sends_with_a_shorter_delay_runs_once_and_on_time(restarting):
    monday, seen = anyio.current_time() + 2.5 * DAY, []
    for _ in range(4):
        async with restarting(echo) as hub:
            session = hub.session("echo", "alice")
            receipt = await session.send("report", key="monday", delay=monday - anyio.current_time())
            with pytest.raises(Conflict):
                await session.send("other", key="monday", delay=DAY)
            with pytest.raises(InvalidInput, match="delay"):
                await session.send("report", key="last monday", delay=-1)
            await anyio.sleep(DAY)
            seen.append((receipt.duplicate, await inputs_of(session)))
    assert seen == [(False, []), (True, []), (True, ["report"]), (True, ["report"])]


@pytest.mark.virtual_time
async def test_now_is_the_wall_clock_in_utc_and_the_same_on_replay(restarting):
    readings = []

    async def chat(turn):
        readings.append(await turn.now())
        await turn.sleep("nap", HOUR)
        readings.append(await turn.now())

    sent_at = anyio.current_time()
    async with restarting(chat) as hub:
        receipt = await hub.session("chat", "alice").send("go")
        await until_state(hub.session("chat", "alice"), "waiting")
    await anyio.sleep(sent_at + DAY - anyio.current_time())
    async with restarting(chat) as hub:
        await hub.wait(receipt.submission_id)
    first, replayed, later = readings
    assert replayed == first == datetime.fromtimestamp(receipt.accepted_at / 1000, UTC)
    assert (later - first, first.utcoffset()) == (timedelta(days=1), timedelta(0))


async def test_a_step_may_take_now_as_an_argument(restarting):
    effects, gates = Effects(), Gates()

    async def chat(turn):
        stamp = await turn.step("stamp", effects.do, (await turn.now()).isoformat())
        await gates.stop_at()
        return stamp

    async with restarting(chat) as hub:
        id = await start(hub)
        await gates.reached()
    await anyio.sleep(MOMENT)
    gates.open()
    async with restarting(chat) as hub:
        assert [(await hub.wait(id)).result] == effects


# What a step leaves behind


async def test_a_steps_changes_to_the_state_are_made_once_whether_or_not_it_is_replayed(restarting):
    gates = Gates()

    async def chat(turn):
        async def spend(label):
            turn.state["tokens"] += 10
            turn.state["log"].append(label)
            turn.state.pop("draft", None)
            if label == "fails":
                raise ValueError(label)
            if label == "is cut short":
                await gates.stop_at()

        if turn.state:
            return turn.state
        turn.state.update(tokens=1, log=[], draft="x")
        await turn.step("spend", spend, "finishes")
        turn.state["tokens"] *= 2
        with suppress(StepFailed):
            await turn.step("spend", spend, "fails")
        await turn.step("outer", turn.step, "spend", spend, "is nested")
        return await turn.step("spend", spend, "is cut short")

    async with restarting(chat) as hub:
        await start(hub)
        await gates.reached()
    gates.open()
    async with restarting(chat) as hub:
        saved = (await hub.session("chat", "alice").prompt("show")).result
    assert saved == {"tokens": 52, "log": ["finishes", "fails", "is nested", "is cut short"]}


async def test_a_result_that_json_cannot_spell_is_mended_alike_at_first_and_on_replay(restarting):
    awkward, seen = {"cut \ud83d": ["\udc00", math.nan, math.inf, -math.inf, 1.5]}, []
    mended = {"cut \ufffd": ["\ufffd", None, None, None, 1.5]}

    async def fail():
        raise ValueError("cut \ud83d")

    async def chat(turn):
        value = await turn.step("model", value_of, awkward)
        with pytest.raises(StepFailed) as failure:
            await turn.step("fails", fail)
        seen.append((value, failure.value.message, await turn.step("echo", value_of, "cut \ud83d")))
        await turn.ask("approve", None)
        return awkward

    async with restarting(chat) as hub:
        id = await start(hub)
        await until(hub.questions)
    async with restarting(chat) as hub:
        await answer(hub)
        assert (await hub.wait(id)).result == mended
    assert seen == [(mended, r"cut \ud83d", "cut \ufffd")] * 2


class Refused(ConnectionError):
    pass


@pytest.mark.parametrize(
    ("error", "matching"),
    [
        (Refused(), [Refused, ConnectionError, Exception, (KeyError, OSError)]),
        (
            ExceptionGroup("", [ConnectionError(), KeyError()]),
            [ConnectionError, Exception, (KeyError, OSError)],
        ),
        (None, [TimeoutError, Exception, (KeyError, OSError)]),
    ],
    ids=["subclass", "group", "timeout"],
)
@pytest.mark.any_backend
async def test_a_failure_matches_the_same_classes_on_replay(restarting, error, matching):
    namesake, seen = type("Refused", (ConnectionError,), {"__module__": "elsewhere"}), []
    kinds = [Refused, namesake, ConnectionError, TimeoutError, ValueError, Exception, (KeyError, OSError)]

    async def fail():
        raise error or await anyio.sleep_forever()

    async def chat(turn):
        with pytest.raises(StepFailed) as failure:
            await turn.step("fails", fail, timeout=None if error else MOMENT)
        seen.append([kind for kind in kinds if failure.value.matches(kind)])
        with pytest.raises(InvalidInput, match="exception class"):
            failure.value.matches("Refused")
        await turn.ask("approve", None)

    async with restarting(chat) as hub:
        id = await start(hub)
        await until(hub.questions)
    async with restarting(chat) as hub:
        await answer(hub)
        assert (await hub.wait(id)).outcome == "completed"
    assert seen == [matching] * 2


# Deploys


async def test_a_changed_step_fails_by_default_and_the_error_names_the_way_out(restarting):
    async def chat(turn):
        await turn.step("model", value_of, f"prompt {turn.attempt}")
        await turn.ask("approve", None)

    async with restarting(chat) as hub:
        id = await start(hub)
        await until(hub.questions)
    async with restarting(chat) as hub:
        await answer(hub)
        error = (await hub.wait(id)).error
    assert error.type == "ReplayMismatch"
    assert 'on_change="reuse"' in error.message


async def test_with_reuse_a_changed_step_stands_with_a_warning(restarting, caplog):
    effects = Effects()

    async def chat(turn):
        said = await turn.step("model", effects.do, f"prompt {turn.attempt}")
        return [said, await turn.ask("approve", None)]

    agent = Agent("chat", chat, on_change="reuse")
    async with restarting(agent) as hub:
        id = await start(hub)
        await until(hub.questions)
    async with restarting(agent) as hub:
        await answer(hub)
        assert (await hub.wait(id)).result == ["prompt 1", True]
    assert effects == ["prompt 1"]
    (warning,) = [record for record in caplog.records if "other arguments" in record.getMessage()]
    assert warning.levelname == "WARNING"
    assert warning.getMessage().startswith(f"'model' of submission {id!r} has other arguments")


async def test_with_reuse_a_changed_question_is_asked_again_and_only_once(restarting):
    def charging(price):
        async def chat(turn):
            return [price, await turn.ask("approve", price)]

        return Agent("chat", chat, on_change="reuse")

    async with restarting(charging(5)) as hub:
        id = await start(hub)
        (old,) = await until(hub.questions)
    async with restarting(charging(500)) as hub:
        await hub.answer(old.id, "yes")
        (new,) = await until(hub.questions)
        assert new.data == 500 and new.id != old.id
    async with restarting(charging(500)) as hub:
        assert await hub.questions() == [new]
        await answer(hub, "no")
        assert (await hub.wait(id)).result == [500, "no"]


@pytest.mark.any_backend
async def test_on_change_takes_only_its_two_values():
    with pytest.raises(InvalidInput, match='"fail" or "reuse"'):
        Agent("chat", echo, on_change="ignore")


def replace_a_list(state):
    state["log"] = [*state["log"], "b"]


def extend_a_list(state):
    state["log"].append("b")


def replace_a_dict(state):
    state["seen"] = {**state["seen"], "z": 3}


def move_a_key(state):
    state["seen"]["x"] = state["seen"].pop("x")


@pytest.mark.parametrize("change", [replace_a_list, extend_a_list, replace_a_dict, move_a_key])
async def test_what_the_handler_kept_of_the_state_looks_the_same_after_a_replayed_step(restarting, change):
    gates, sights = Gates(), []

    async def chat(turn):
        async def step():
            change(turn.state)

        turn.state.update(log=["a"], seen={"x": 1, "y": 2})
        kept = dict(turn.state)
        await turn.step("change", step)
        sights.append(repr([kept, turn.state]))
        await turn.step("think", gates.stop_at)

    async with restarting(chat) as hub:
        id = await start(hub)
        await gates.reached()
    gates.open()
    async with restarting(chat) as hub:
        await hub.wait(id)
    first, replayed = sights
    assert first == replayed


async def test_a_finished_steps_timeout_may_have_become_negative(restarting):
    gates, timeouts = Gates(), [HOUR, -HOUR]

    async def chat(turn):
        answer = await turn.step("model", value_of, "hello", timeout=timeouts.pop(0))
        await turn.step("think", gates.stop_at)
        return answer

    async with restarting(chat) as hub:
        id = await start(hub)
        await gates.reached()
    gates.open()
    async with restarting(chat) as hub:
        assert (await hub.wait(id)).result == "hello"


async def test_a_cleanup_replay_waits_for_the_handlers_own_timer(restarting):
    effects = Effects()

    async def chat(turn):
        with anyio.move_on_after(1.5):
            await turn.step("slow", anyio.sleep, HOUR)
        try:
            await turn.ask("approve", None)
        finally:
            with anyio.CancelScope(shield=True):
                await turn.step("release", effects.do, "release")

    async with restarting(chat, cancel_grace=0.5) as hub:
        id = await start(hub)
        await until_state(hub.session("chat", "alice"), "waiting")
    async with restarting(chat, cancel_grace=0.5) as hub:
        await hub.session("chat", "alice").abort()
        assert (await hub.wait(id)).outcome == "aborted"
    assert effects == ["release"]
