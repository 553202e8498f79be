"""Who gets a run slot: tenants in turn, and within one by waiting time and priority."""

import anyio
import pytest

from coordinator import Agent, InvalidInput, Subtask

from .rigs import MOMENT, Gates, echo, result_of, until


class Started(Gates):
    """`order` has each message as its turn began."""

    def __init__(self):
        super().__init__()
        self.order = []

    async def chat(self, turn):
        self.order.append(turn.message.body)
        await super().chat(turn)


async def send(hub, body, agent="chat", **options):
    """To a session of its own, which is in line when this returns."""
    await (session := hub.session(agent, body)).send(body, **options)
    return (await session.status()).reason


async def test_tenants_take_turns_and_each_is_served_in_order(open_hub):
    started = Started()
    async with open_hub(started.chat, Agent("other", started.chat), max_running=1) as hub:
        await send(hub, "hold", tenant="a")
        for body in "a1", "a2", "a3", "a4", "b1", "b2":
            await send(hub, body, "other" if body in ("a2", "b1") else "chat", tenant=body[0], priority=0)
        assert "tenants take turns" in await send(hub, "none", priority=100)
        started.open("hold")
        await hub.wait_idle()
    assert started.order == ["hold", "a1", "b1", "none", "a2", "b2", "a3", "a4"]


async def test_a_tenant_at_its_cap_holds_up_nobody_else(open_hub):
    started = Started()
    async with open_hub(started.chat, max_running_per_tenant=1) as hub:
        await send(hub, "hold a", tenant="a")
        assert "max_running_per_tenant" in await send(hub, "a2", tenant="a")
        for body, tenant in ("hold b", "b"), ("hold 1", None), ("hold 2", None):
            await send(hub, body, tenant=tenant)
            await started.reached(body)
        assert "a2" not in started.order
        started.open("hold a")
        await until(lambda: "a2" in started.order)


async def test_one_freed_slot_lets_in_those_behind_both_of_its_caps(open_hub):
    started = Started()
    async with open_hub(
        started.chat, Agent("one", started.chat, max_running=1), max_running_per_tenant=1
    ) as hub:
        await send(hub, "hold", "one", tenant="a")
        await send(hub, "hold a", tenant="a")
        assert "its agent is at" in await send(hub, "hold b", "one", tenant="b")
        started.open("hold")
        await started.reached("hold a")
        await started.reached("hold b")


async def test_priority_orders_sessions_and_never_one_sessions_messages(open_hub):
    started = Started()
    async with open_hub(started.chat, Agent("urgent", started.chat, priority=5), max_running=1) as hub:
        await send(hub, "hold")
        for body, agent, priority in (
            ("low", "urgent", -1),
            ("plain", "chat", None),
            ("agent", "urgent", None),
        ):
            await send(hub, body, agent, priority=priority)
        assert "higher priority" in await send(hub, "first")
        await hub.session("chat", "first").send("second", priority=9, join=False)
        await anyio.sleep(MOMENT)
        started.open("hold")
        await hub.wait_idle()
    assert [it for it in started.order if it != "second"] == ["hold", "first", "agent", "plain", "low"]
    assert started.order.index("first") < started.order.index("second") < started.order.index("plain")


@pytest.mark.virtual_time
async def test_a_priority_is_a_head_start_of_that_many_minutes(open_hub):
    started = Started()
    async with open_hub(started.chat, max_running=1) as hub:
        await send(hub, "hold")
        await send(hub, "old")
        await anyio.sleep(119)
        await send(hub, "in time", priority=2)
        await anyio.sleep(2)
        await send(hub, "too late", priority=2)
        started.open("hold")
        await hub.wait_idle()
    assert started.order == ["hold", "in time", "old", "too late"]


@pytest.mark.reopens
async def test_a_subagent_and_a_delayed_message_keep_their_priority_through_a_restart(restarting):
    async def parent(turn):
        await turn.spawn("help", Subtask("a", "chat", "child")) if turn.message.kind == "user" else None

    async def chat(turn):
        await gates.stop_at("all")
        order.append(turn.message.body)

    gates, order, agents = Gates(), [], (parent, Agent("chat", chat, max_running=1))
    async with restarting(*agents) as hub:
        await send(hub, "first", priority=9)
        await send(hub, "plain")
        await send(hub, "delayed", delay=MOMENT, priority=2)
        await result_of(hub.session("parent", "alice"), priority=4)
        await until(lambda: hub.statistics().waiting_for_slot == 3)
    async with restarting(*agents) as hub:
        await until(lambda: hub.statistics().waiting_for_slot == 3)
        gates.open("all")
        await hub.wait_idle()
    # At an open, a free slot goes to whichever session has loaded first.
    assert order[1:] == [it for it in ("first", "child", "delayed", "plain") if it != order[0]]


async def test_bad_options_are_refused(open_hub):
    for options in {"priority": 101}, {"priority": 1.5}, {"debounce": -1}, {"max_debounce": "5"}:
        with pytest.raises(InvalidInput, match=next(iter(options))):
            Agent("echo", echo, **options)
    with pytest.raises(InvalidInput, match="max_running_per_tenant"):
        async with open_hub(echo, max_running_per_tenant=0):
            pass
    async with open_hub(echo) as hub:
        with pytest.raises(InvalidInput, match="priority"):
            await hub.session("echo", "alice").send("hi", priority="high")


async def test_a_plain_message_lends_its_agents_priority(open_hub):
    started = Started()
    async with open_hub(started.chat, max_running=1) as hub:
        await send(hub, "hold")
        await send(hub, "low", priority=-100)
        await send(hub, "later")
        await hub.session("chat", "low").send("plain")
        await hub.session("chat", "low").status()
        started.open("hold")
        await hub.wait_idle()
    assert started.order[:3] == ["hold", "low", "later"]


@pytest.mark.virtual_time
async def test_typing_on_does_not_cost_a_debounced_session_its_place(open_hub):
    started = Started()
    async with open_hub(Agent("chat", started.chat, debounce=1), max_running=1) as hub:
        for body in "hold", "first", "later":
            await send(hub, body)
            await anyio.sleep(2)
        await hub.session("chat", "first").send("hello?")
        started.open("hold")
        await hub.wait_idle()
    assert started.order[:3] == ["hold", "first", "later"]
