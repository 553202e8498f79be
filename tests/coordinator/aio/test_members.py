"""Every kind of member works through a stand-in, and context travels with each call."""

import asyncio
import contextvars
import itertools
from types import SimpleNamespace

import pytest
import sniffio

import coordinator_storage as storage
from coordinator import (
    Agent,
    Coordinator,
    Deadlock,
    DeliveryOutcome,
    Delta,
    DirectoryEntry,
    InvalidInput,
    Route,
    Session,
    Sink,
    StepFailed,
    Turn,
    Undeliverable,
)
from coordinator.aio import open_coordinator

from .conftest import on_asyncio
from .test_cancellation import echo, forever, run_turn

request_id = contextvars.ContextVar("request_id", default=None)


@on_asyncio
async def test_stand_ins_pass_for_the_real_objects():
    async def handler(turn):
        turn.state["seen"] = turn.state.get("seen", 0) + 1
        turn.append("noted")
        assert isinstance(turn, Turn) and isinstance(turn.session, Session) and turn.hub is hub
        return turn.state["seen"]

    async with open_coordinator(":memory:", agents=[Agent("a", handler)]) as hub:
        session = hub.session("a", "1")
        assert isinstance(hub, Coordinator) and "send" in dir(session) and session.key in repr(session)
        assert [(await session.prompt("go")).result for _ in range(2)] == [1, 2]
        assert [entry.data for entry in await session.history(kinds=["note"])] == ["noted"] * 2
        assert await hub.questions(session=session) == []
        assert hub.statistics().turns == 2


@on_asyncio
async def test_a_handler_may_replace_its_state():
    async def handler(turn):
        before, turn.state = turn.state, {"new": True}
        return before

    async with open_coordinator(":memory:", agents=[Agent("a", handler)]) as hub:
        assert [(await hub.session("a", "1").prompt("go")).result for _ in range(2)] == [{}, {"new": True}]


@on_asyncio
async def test_sends_are_queued_in_the_order_in_which_their_tasks_began():
    async with open_coordinator(":memory:", agents=[Agent("a", echo)]) as hub:
        for id in "abcdefgh":
            session, bodies = hub.session("a", id), [str(n) for n in range(10)]
            await asyncio.gather(*map(session.send, bodies))
            await hub.wait_idle()
            assert [entry.data["body"] for entry in await session.history(kinds=["input"])] == bodies


@on_asyncio
async def test_a_watch_shows_deltas_from_steps_and_threads_and_may_outlive_the_block():
    async def speak(turn):
        turn.emit("loop")
        await asyncio.to_thread(turn.emit, "thread")

    async def handler(turn):
        await turn.step("speak", speak, turn)

    async def follow(session):
        async with session.watch() as events:
            watching.set()
            return [(e.step, e.data) if isinstance(e, Delta) else e.kind async for e in events]

    watching = asyncio.Event()
    async with open_coordinator(":memory:", agents=[Agent("a", handler)]) as hub:
        follower = asyncio.create_task(follow(hub.session("a", "1")))
        await watching.wait()
        await hub.session("a", "1").prompt("go")
    assert await follower == ["input", ("speak", "loop"), ("speak", "thread"), "settlement"]


@on_asyncio
async def test_a_watch_loses_no_entry_to_cancellation():
    async with open_coordinator(":memory:", agents=[Agent("a", echo)]) as hub:
        session, offsets = hub.session("a", "1"), []
        async with session.watch() as events:
            await session.send_many(["go"] * 20)
            patience = itertools.cycle(range(9))
            while len(offsets) < 40:
                reading = asyncio.ensure_future(anext(events))
                for _ in range(next(patience)):
                    await asyncio.sleep(0)
                reading.cancel()
                await asyncio.wait([reading])
                if not reading.cancelled():
                    offsets.append(reading.result().offset)
        assert offsets == [entry.offset for entry in await session.history()]


@on_asyncio
async def test_callbacks_run_on_the_callers_loop_in_the_openers_context():
    seen = []

    async def look(*_):
        seen.append((request_id.get(), sniffio.current_async_library(), asyncio.get_running_loop()))

    async def handler(turn):
        await look()
        request_id.set("handler")
        await turn.step("look", look)
        return "reply"

    request_id.set("opener")
    async with open_coordinator(":memory:", agents=[Agent("a", handler)], sinks=[Sink("out", look)]) as hub:
        request_id.set("sender")
        await hub.session("a", "1").send("go", reply_to=Route("out", 1))
        await hub.wait_idle()
    loop = asyncio.get_running_loop()
    assert seen == [(name, "asyncio", loop) for name in ("opener", "handler", "opener")]


@on_asyncio
async def test_gathered_and_nested_steps_replay_each_under_its_own_name(path):
    runs, recorded = [], asyncio.Event()

    async def inner(label):
        runs.append(label)
        return label

    async def outer(turn, label):
        results = await asyncio.gather(*(turn.step(name, inner, label + name) for name in "xy"))
        if turn.attempt == 1:
            await both.wait()
            recorded.set()
            await forever()
        return results

    async def handler(turn):
        return await asyncio.gather(*(turn.step(label, outer, turn, label) for label in "ab"))

    both = asyncio.Barrier(2)
    async with open_coordinator(path, agents=[Agent("a", handler)], drain=0) as hub:
        receipt = await hub.session("a", "1").send("go")
        await recorded.wait()
    async with open_coordinator(path, agents=[Agent("a", handler)]) as hub:
        assert (await hub.wait(receipt.submission_id)).result == [["ax", "ay"], ["bx", "by"]]
    assert sorted(runs) == ["ax", "ay", "bx", "by"]


@on_asyncio
async def test_a_task_started_in_a_step_is_still_inside_it():
    async def take(turn):
        await asyncio.create_task(turn.take())

    async def handler(turn):
        with pytest.raises(StepFailed, match="inside step 'outer'") as failure:
            await turn.step("outer", take, turn)
        return type(failure.value.__cause__) is InvalidInput

    assert (await run_turn(handler)).result is True


@on_asyncio
async def test_waiting_for_ones_own_session_is_a_deadlock():
    async def handler(turn):
        receipt = await turn.session.send("later", delay=3600)
        with pytest.raises(Deadlock):
            await asyncio.create_task(turn.hub.wait(receipt.submission_id))
        return "refused"

    assert (await run_turn(handler)).result == "refused"


@on_asyncio
async def test_a_call_from_outside_is_not_taken_for_the_turns_last_one():
    called, released = asyncio.Event(), asyncio.Event()

    async def handler(turn):
        await asyncio.gather(*(turn.history() for _ in range(4)))
        called.set()
        await released.wait()

    async with open_coordinator(":memory:", agents=[Agent("a", handler)]) as hub:
        session = hub.session("a", "1")
        await session.send("first")
        await called.wait()
        prompt = asyncio.create_task(session.prompt("second"))
        await session.status()
        released.set()
        assert (await prompt).outcome == "completed"


@on_asyncio
async def test_a_sinks_refusal_reaches_the_outbox():
    async def deliver(item):
        raise Undeliverable("blocked")

    async with open_coordinator(":memory:", agents=[Agent("a", echo)], sinks=[Sink("out", deliver)]) as hub:
        await hub.session("a", "1").send("go", reply_to=Route("out", 1))
        await hub.wait_idle()
        (item,) = await hub.outbox.dead()
        assert "blocked" in item.reason
        await hub.outbox.dismiss(item.id)
        assert await hub.outbox.dead() == []


@on_asyncio
async def test_the_directory_calls_adapters_and_inbound_policies_written_for_asyncio():
    async def deliver(entry, envelope):
        await hub.directory.cursors.set(entry.address, envelope.body)
        return DeliveryOutcome(status="delivered")

    adapter = SimpleNamespace(runtime_kind="far", deliver=deliver, is_alive=lambda _: asyncio.sleep(0, True))
    agents = [
        Agent("plain", echo, inbound=lambda _: "hold"),
        Agent("async", echo, inbound=lambda _: asyncio.sleep(0.001, "hold")),
    ]
    async with open_coordinator(":memory:", agents=agents, adapters=[adapter]) as hub:
        await hub.directory.register(DirectoryEntry(address="session:far", runtime_kind="far"))
        assert (await hub.directory.send("session:far", "hello")).status == "delivered"
        assert await hub.directory.cursors.get("session:far") == "hello"
        for agent in agents:
            await hub.session(agent.name, "1").set_name(agent.name)
            assert (await hub.directory.send(agent.name, "hello")).status == "held"


class Provider:
    def __init__(self):
        self.intents, self.acknowledged = [], asyncio.Event()

    async def list_recoverable(self, target):
        await asyncio.sleep(0)
        return [intent for intent in self.intents if intent.target == target]

    async def acknowledge_applied(self, receipt):
        self.intents.clear()
        self.acknowledged.set()


@on_asyncio
async def test_a_provider_written_for_asyncio_delivers_and_keeps_its_identity():
    provider, told = Provider(), []
    async with open_coordinator(":memory:", agents=[Agent("a", echo)]) as hub:
        session, own = hub.session("a", "1"), hub.providers.current()
        await session.prompt("go")
        target = storage.CompletionTarget(workspace_id="default", session_id=session.key)
        assert await own.list_recoverable(target) == []
        hub.providers.subscribe(lambda snapshot: told.append(snapshot.provider))
        hub.providers.register(provider)
        hub.providers.pin_dispatch("d", provider)
        hub.providers.pin_dispatch("d", provider)
        assert told == [own, provider]
        assert hub.providers.snapshot().provider is hub.providers.provider_for_dispatch("d") is provider
        provider.intents.append(
            storage.CompletionIntent(
                dispatch_id="d",
                reservation_id="r",
                delivery_id="delivery",
                content_revision="1",
                mode="single",
                kind="single",
                reply_target="caller",
                outcome="completed",
                target=target,
                summary="built",
                resources=(),
                created_at=1,
                finalized_at=2,
            )
        )
        await hub.providers.notify(target)
        await hub.providers.wait_for_provider_idle(provider)
        assert provider.acknowledged.is_set()
        await hub.wait_idle()
        assert (await session.history(kinds=["settlement"]))[-1].data["result"] == "built"
