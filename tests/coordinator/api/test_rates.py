"""Rates, which steps and sinks share across sessions and restarts."""

import anyio
import pytest
import trio

from coordinator import Agent, InvalidInput, Rate, RetryAfter, Route, Sink, StepFailed
from coordinator_storage.environment import Tuning
from coordinator_storage.journal import Transaction
from coordinator_storage.rates import RATE_USES, RateUseRow

from .rigs import HOUR, MOMENT, Gates, Outside, echo, result_of, settled, until, until_state

TWO_A_MINUTE = [Rate("api", 2, per=60)]


class Calls(list):
    """When each call started, and for which message. A message's last digit, if it has one, is its cost."""

    def __init__(self):
        self.began = anyio.current_time()

    async def call(self, body):
        self.append((round(anyio.current_time() - self.began), body))

    async def chat(self, turn):
        body = turn.message.body
        await turn.step("call", self.call, body, rate="api", cost=int(body[-1]) if body[-1].isdigit() else 1)


async def send_each(hub, *bodies, **options):
    """Each to a session of its own, and one after the other."""
    receipts = []
    for body in bodies:
        receipts.append(await hub.session("chat", body).send(body, **options))
        await anyio.sleep(MOMENT)
    return receipts


@pytest.mark.virtual_time
async def test_no_window_holds_more_than_the_limit_and_a_large_cost_is_not_overtaken(open_hub):
    calls = Calls()
    async with open_hub(Agent("chat", calls.chat, timeout=5), rates=TWO_A_MINUTE) as hub:
        receipts = await send_each(hub, "a", "b2", "c", "d", "e")
        assert {it.outcome for it in await settled(hub, receipts)} == {"completed"}
    assert sorted(calls) == [(0, "a"), (60, "b2"), (120, "c"), (120, "d"), (180, "e")]


async def test_a_turn_that_waits_holds_no_slot_says_why_and_can_be_aborted(open_hub):
    calls = Calls()
    async with open_hub(calls.chat, echo, rates=[Rate("api", 2, per=HOUR)], max_running=1) as hub:
        await result_of(hub.session("chat", "a"))
        for body in "b2", "c":
            await hub.session("chat", body).send(body)
            await until_state(hub.session("chat", body), "waiting")
        assert (await hub.session("chat", "c").status()).reason == "it waits for rate 'api'"
        assert await result_of(hub.session("echo", "x")) == "go"
        await hub.session("chat", "b2").abort()
        await hub.wait_idle()
    assert [body for _, body in calls] == ["go", "c"]


@pytest.mark.virtual_time
async def test_a_use_counts_from_its_start_however_long_it_waited_for_a_slot(open_hub):
    calls, gates = Calls(), Gates()
    async with open_hub(
        calls.chat, Agent("busy", gates.chat), rates=[Rate("api", 1, per=60)], max_running=1
    ) as hub:
        await send_each(hub, "a", "b", "c")
        await hub.session("busy", "x").send("hold")
        await anyio.sleep(100)
        gates.open("hold")
        await hub.wait_idle()
    assert calls == [(0, "a"), (100, "b"), (160, "c")]


@pytest.mark.virtual_time
@pytest.mark.reopens
async def test_the_window_outlasts_a_restart_and_a_replay_costs_nothing(restarting):
    calls = Calls()

    async def chat(turn):
        for body in "abcd":
            await turn.step("call", calls.call, body, rate="api")

    agent = Agent("chat", chat, max_attempts=1)
    async with restarting(agent, rates=TWO_A_MINUTE) as hub:
        receipt = await hub.session("chat", "alice").send("go")
        await anyio.sleep(20)
    async with restarting(agent, rates=TWO_A_MINUTE) as hub:
        assert (await hub.wait(receipt.submission_id)).outcome == "completed"
    assert calls == [(0, "a"), (0, "b"), (60, "c"), (60, "d")]


@pytest.mark.virtual_time
async def test_tenants_take_turns(open_hub):
    calls = Calls()
    async with open_hub(calls.chat, rates=[Rate("api", 1, per=60)]) as hub:
        await send_each(hub, "a", "b", "c", "d", tenant="large")
        await send_each(hub, "x", "y", tenant="small")
        await hub.wait_idle()
    assert "".join(body for _, body in calls) == "abxcyd"


@pytest.mark.virtual_time
@pytest.mark.reopens
async def test_a_retry_after_pauses_the_whole_rate_even_with_no_retry_left(restarting):
    calls, rates = Calls(), [Rate("api", 100, per=60)]

    async def refused():
        raise RetryAfter(30)

    async def unlucky(turn):
        with pytest.raises(StepFailed):
            await turn.step("call", refused, rate="api")

    async with restarting(calls.chat, unlucky, rates=rates) as hub:
        await result_of(hub.session("unlucky", "alice"))
        await send_each(hub, "a")
        await anyio.sleep(10)
    async with restarting(calls.chat, rates=rates) as hub:
        await send_each(hub, "b")
        await hub.wait_idle()
    assert sorted(calls) == [(30, "a"), (30, "b")]


@pytest.mark.virtual_time
async def test_a_retry_after_pauses_the_rate_though_its_turn_times_out_at_that_moment(open_hub):
    calls = Calls()

    async def refused():
        with anyio.CancelScope(shield=True):
            await anyio.sleep(2)
        raise RetryAfter(30)

    async def unlucky(turn):
        await turn.step("call", refused, rate="api")

    agents = calls.chat, Agent("unlucky", unlucky, timeout=1)
    async with open_hub(*agents, rates=[Rate("api", 100, per=60)]) as hub:
        assert (await hub.session("unlucky", "alice").prompt("go")).error.code == "timed_out"
        await result_of(hub.session("chat", "alice"), "a")
    assert calls == [(32, "a")]


@pytest.mark.virtual_time
async def test_each_try_costs_and_a_step_that_was_cancelled_in_line_does_not(open_hub):
    calls = Calls()

    async def failing():
        await calls.call("try")
        raise ConnectionError

    async def chat(turn):
        with pytest.raises(StepFailed):
            await turn.step("call", failing, rate="api", retries=1)
        with anyio.move_on_after(5):
            await turn.step("late", calls.call, "late", rate="api", once=True)
        await turn.step("last", calls.call, "last", rate="api", cost=1.5)

    async with open_hub(chat, rates=TWO_A_MINUTE) as hub:
        await result_of(hub.session("chat", "alice"))
    assert calls == [(0, "try"), (0, "try"), (60, "last")]


@pytest.mark.virtual_time
async def test_a_sink_shares_its_rate_with_steps_and_its_tenants_take_turns(open_hub):
    calls = Calls()
    sink = Sink("out", lambda item: calls.call(item.route.target), rate="api", max_running=1)
    async with open_hub(calls.chat, echo, sinks=[sink], rates=[Rate("api", 1, per=60)]) as hub:
        await result_of(hub.session("chat", "alice"), "step")
        for id, tenant in ("a", "large"), ("b", "large"), ("c", "large"), ("x", "small"):
            await result_of(hub.session("echo", id), tenant=tenant, reply_to=Route("out", id))
        await hub.wait_idle()
    assert calls == [(0, "step"), (60, "a"), (120, "x"), (180, "b"), (240, "c")]


@pytest.mark.virtual_time
async def test_a_paused_sink_keeps_nothing_of_its_rate(open_hub):
    async def refuse_once(item):
        if len(outside.tried) == 1:
            raise RetryAfter(HOUR, whole_sink=True)

    calls, outside = Calls(), Outside(refuse_once, rate="api", max_running=1)
    async with open_hub(calls.chat, echo, sinks=[outside.sink], rates=[Rate("api", 1, per=60)]) as hub:
        await result_of(hub.session("chat", "alice"), "first")
        for id in "ab":
            await result_of(hub.session("echo", id), reply_to=Route("out", id))
        await anyio.sleep(1)
        await result_of(hub.session("chat", "alice"), "second")
        await until(lambda: len(outside.delivered) == 2)
    assert calls == [(0, "first"), (120, "second")]


async def test_what_could_never_be_afforded_is_refused(open_hub):
    async def chat(turn):
        for options, words in (
            ({"rate": "api", "cost": 3}, "from 0 to 2"),
            ({"rate": "api", "cost": float("nan")}, "from 0 to 2"),
            ({"rate": "apy"}, "the rates are"),
            ({"cost": 2}, "name one"),
        ):
            with pytest.raises(InvalidInput, match=words):
                await turn.step("call", anyio.sleep, 0, **options)

    async with open_hub(chat, rates=TWO_A_MINUTE) as hub:
        await result_of(hub.session("chat", "alice"))
    with pytest.raises(InvalidInput, match="no rate 'api'"):
        async with open_hub(chat, sinks=[Outside(rate="api").sink]):
            pass
    with pytest.raises(InvalidInput, match="per"):
        Rate("api", 1, per=0)


@pytest.mark.virtual_time
async def test_a_tenant_with_no_slot_does_not_keep_the_rate_from_others(open_hub):
    calls, gates = Calls(), Gates()
    agents = calls.chat, Agent("busy", gates.chat)
    async with open_hub(*agents, rates=[Rate("api", 1, per=60)], max_running_per_tenant=1) as hub:
        receipts = await send_each(hub, "a", "b", tenant="capped")
        await hub.session("busy", "x").send("hold", tenant="capped")
        await anyio.sleep(70)
        await settled(hub, await send_each(hub, "c", tenant="other"))
        await anyio.sleep(10)
        gates.open("hold")
        await settled(hub, receipts)
    assert calls == [(0, "a"), (120, "c"), (180, "b")]


@pytest.mark.virtual_time
async def test_a_busy_sink_does_not_keep_the_rate_from_others(open_hub):
    calls = Calls()

    async def deliver(item):
        await calls.call("delivery")
        await anyio.sleep(25)

    sink = Sink("slow", deliver, rate="api", max_running=1)
    async with open_hub(calls.chat, echo, sinks=[sink], rates=[Rate("api", 1, per=2)], drain=0) as hub:
        await send_each(hub, "a")
        for name in "xy":
            await hub.session("echo", name).send("go", reply_to=Route("slow", name))
        await anyio.sleep(5)
        await settled(hub, await send_each(hub, "b"))
        await anyio.sleep(25)
    assert calls == [(0, "a"), (2, "delivery"), (6, "b"), (27, "delivery")]


@pytest.mark.virtual_time
async def test_the_deadline_stands_still_for_branches_that_wait_for_a_brisk_rate(open_hub):
    async def chat(turn):
        async with anyio.create_task_group() as group:
            for number in range(20):
                group.start_soon(lambda name: turn.step(name, anyio.sleep, 0, rate="api"), str(number))

    async with open_hub(Agent("chat", chat, timeout=1.5), rates=[Rate("api", 1, per=0.2)]) as hub:
        assert (await hub.session("chat", "alice").prompt("go")).outcome == "completed"


@pytest.mark.virtual_time
async def test_a_time_that_is_mistaken_for_seconds_pauses_a_rate_for_an_hour(open_hub):
    class Refused(Calls):
        async def call(self, body):
            await super().call(body)
            raise RetryAfter(1.7e9)

    calls = Refused()
    async with open_hub(calls.chat, rates=TWO_A_MINUTE) as hub:
        await settled(hub, await send_each(hub, "a", "b"))
    assert calls == [(0, "a"), (HOUR, "b")]


@pytest.mark.virtual_time
async def test_a_pause_holds_back_a_delivery_that_had_room_and_waited_for_its_sink(open_hub):
    async def deliver(item):
        await calls.call(item.route.target)
        await anyio.sleep(10)

    async def refused():
        await anyio.sleep(1)
        raise RetryAfter(30)

    async def unlucky(turn):
        await turn.step("call", refused, rate="api")

    calls, sink = Calls(), Sink("slow", deliver, rate="api", max_running=1)
    async with open_hub(calls.chat, unlucky, echo, sinks=[sink], rates=[Rate("api", 3, per=60)]) as hub:
        await send_each(hub, "a3")
        for name in "xy":
            await result_of(hub.session("echo", name), reply_to=Route("slow", name))
        await anyio.sleep(1)
        await hub.session("unlucky", "alice").send("go")
        await hub.wait_idle()
    assert [at for at, _ in calls] == [0, 60, 91]


class Stretches(trio.abc.Instrument):
    """How many rows of uses are changed in each stretch for which a task keeps the loop."""

    def __init__(self, monkeypatch):
        self.sizes = [0]
        for name in "put", "delete":
            monkeypatch.setattr(Transaction, name, self._counting(getattr(Transaction, name)))
        trio.lowlevel.add_instrument(self)

    def _counting(self, change):
        def counted(tx, table, *args):
            self.sizes[-1] += table is RATE_USES
            change(tx, table, *args)

        return counted

    def before_task_step(self, task):
        self.sizes.append(0)


@pytest.mark.virtual_time
@pytest.mark.reopens
async def test_a_large_window_is_loaded_and_emptied_a_page_at_a_time(open_hub, monkeypatch):
    page = Tuning().page_rows
    rates = [Rate("api", count := 8 * page, per=60)]

    async def chat(turn):
        await turn.step("call", calls.call, "all of it", rate="api", cost=count)

    async with open_hub(echo, rates=rates) as hub:
        engine = hub._root.engine
        tx = engine.journal.begin()
        for _ in range(count):
            tx.put(RATE_USES, RateUseRow(engine.sequence.next(tx), "api", 1))
        await engine.journal.commit(tx)
    calls, stretches = Calls(), Stretches(monkeypatch)
    async with open_hub(chat, rates=rates) as hub:
        await result_of(hub.session("chat", "alice"))
    assert calls == [(60, "all of it")]
    assert sum(stretches.sizes) >= 2 * count
    assert max(stretches.sizes) <= page + 1
