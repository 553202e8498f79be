"""What every integration promises, with its framework's real OpenAI client."""

import asyncio
import importlib
import sys
from types import SimpleNamespace
from unittest.mock import AsyncMock

import httpx
import pytest
import trio

from coordinator import Agent, Delta, InvalidInput, Message, Rate, Route, Sink, StepFailed
from coordinator.aio import open_coordinator
from coordinator.integrations._inner import pause_for
from coordinator.testing import run_turn
from coordinator_sim import Faults, effect, simulate, sweep
from coordinator_storage.turns.calls import read_outline

from ..coordinator.aio.conftest import on_asyncio
from ..coordinator.api.rigs import result_of, until, until_state
from . import bots
from .provider import Provider, client_of, text_of


@on_asyncio
async def test_it_calls_tools_in_parallel_and_with_the_turns_context(open_bot, provider):
    provider.hold("look_up 1")
    async with open_bot() as (hub, alice):
        receipt = await alice.send("call look_up 1, call look_up 2, call whoami 0")
        await provider.reached("whoami alice")
        await provider.reached("look_up 2")
        provider.release()
        result = (await hub.wait(receipt.submission_id)).result
    assert result.endswith("results: look_up 1 is done / look_up 2 is done / whoami alice is done")


@on_asyncio
async def test_it_remembers_as_many_turns_as_it_is_told_to_across_restarts(open_bot):
    async with open_bot(remember=2) as (_, alice):
        for message in "one", "call look_up 1", "three":
            await result_of(alice, message)
    async with open_bot(remember=2) as (hub, alice):
        assert await result_of(alice, "four") == "heard: call look_up 1 / three / four; results: "
        assert await result_of(hub.session("support", "bob"), "hi") == "heard: hi; results: "
    async with open_bot(remember=0) as (_, alice):
        assert await result_of(alice, "five") == "heard: five; results: "


@on_asyncio
async def test_events_stream_as_they_happen_in_one_shape(open_bot, provider):
    provider.hold("mid-answer")
    async with open_bot() as (_, alice), alice.watch() as events:
        await alice.send("call look_up 1")
        seen = []
        async for event in events:
            if isinstance(event, Delta):
                seen.append(event.data)
                if event.data["type"] == "text":
                    provider.release()
            elif getattr(event, "kind", None) == "settlement":
                break
    assert seen == [
        {"type": "tool_call", "id": "call_1_0", "name": "look_up", "arguments": {"order": 1}},
        {"type": "tool_result", "id": "call_1_0", "name": "look_up", "result": "look_up 1 is done"},
        {"type": "text", "text": "heard: call look_up 1; "},
        {"type": "text", "text": "results: look_up 1 is done"},
    ]


@pytest.mark.parametrize(
    ("answer", "durable_database"),
    [(True, "postgres"), ("yes", "sqlite")],
    indirect=["durable_database"],
)
@on_asyncio
async def test_an_approval_outlasts_a_deploy_that_edits_the_prompt(
    open_bot, provider, answer, durable_database
):
    async with open_bot(database=durable_database, instructions="Be kind.") as (hub, alice):
        receipt = await alice.send("call look_up 1, call refund 7 \0")
        (question,) = await until(hub.questions)
        await until(lambda: "look_up 1" in provider.log)
        await until_state(alice, "waiting")
    assert question.data == {"tool": "refund", "arguments": {"order": 7}}
    async with open_bot(database=durable_database, instructions="Be brief.") as (hub, alice):
        assert await alice.answer(answer) == question
        settlement = await hub.wait(receipt.submission_id)
    assert ("refund 7 is done" in settlement.result) == ("refund 7" in provider.log) == (answer is True)
    assert (provider.log.count("request"), provider.log.count("look_up 1")) == (2, 1)
    assert text_of(provider.requests[-1][0]["content"]) == "Be brief."


@on_asyncio
async def test_an_approval_can_go_to_staff(open_bot):
    items = []

    async def deliver(item):
        items.append(item)

    async with open_bot(sinks=[Sink("staff", deliver)], ask_to=Route("staff", "desk")) as (hub, alice):
        receipt = await alice.send("call refund 7")
        await until(lambda: items)
        assert await alice.answer(True) is None
        assert await hub.answer(items[0].data["id"], True)
        assert "refund 7 is done" in (await hub.wait(receipt.submission_id)).result


@on_asyncio
async def test_a_follow_up_joins_before_the_next_request(open_bot, provider):
    provider.hold("look_up 1")
    async with open_bot() as (hub, alice):
        first = await alice.send("call look_up 1")
        await provider.reached("look_up 1")
        second = await alice.send("and quickly")
        provider.release()
        settlement = await hub.wait(second.submission_id)
        assert settlement.answered_by == first.submission_id
        assert settlement.result.startswith("heard: call look_up 1 / and quickly;")
        assert await result_of(alice, "thanks") == "heard: call look_up 1 / and quickly / thanks; results: "


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("place", ["mid-answer", "look_up 2", "approval"])
@on_asyncio
async def test_an_abort_leaves_a_history_that_the_provider_accepts(open_bot, provider, place, restarts):
    message = "call look_up 1, call refund 2" if place == "approval" else "call look_up 1, call look_up 2"
    provider.hold(place)

    async def abort(hub, alice):
        interruption = await alice.send("well?", interrupt=True)
        assert (await hub.wait(receipt.submission_id)).outcome == "aborted"
        if place != "approval":
            await until(lambda: place in provider.hung_up)
        provider.release()
        assert (await hub.wait(interruption.submission_id)).result.startswith(f"heard: {message} / well?")

    async with open_bot() as (hub, alice):
        receipt = await alice.send(message)
        await (until(hub.questions) if place == "approval" else provider.reached(place))
        if not restarts:
            await abort(hub, alice)
            return
    provider.hold(place)
    async with open_bot() as (hub, alice):
        await abort(hub, alice)


@on_asyncio
async def test_a_burst_reaches_the_model_in_one_request(open_bot, provider):
    async with open_bot(debounce=0.01) as (hub, alice):
        first, *_ = await alice.send_many(["one", "two", "three"])
        assert (await hub.wait(first.submission_id)).result == "heard: one / two / three; results: "
    assert len(provider.requests) == 1


@pytest.mark.parametrize("place", ["context", "instructions"])
@on_asyncio
async def test_a_message_that_is_interrupted_before_its_request_is_remembered(open_bot, provider, place):
    async def slowly(_: object, agent=None):
        await provider.arrive(place)
        return "alice"

    provider.hold(place)
    async with open_bot(**{place: slowly}) as (_, alice):
        await alice.send("a table")
        await provider.reached(place)
        provider.let_others_pass(place)
        assert (await alice.prompt("for two", interrupt=True)).result == "heard: a table / for two; results: "


@on_asyncio
async def test_a_signal_does_not_pass_for_the_users_own_words(open_bot):
    async with open_bot() as (_, alice):
        mail = Message("it shipped", kind="signal", type="message", data={"sender": "depot"})
        assert await result_of(alice, mail) == "heard: [message from depot] it shipped; results: "


@on_asyncio
async def test_a_providers_error_fails_the_turn_and_only_a_refused_message_is_forgotten(
    open_bot, durable_database
):
    outages = [402, 408, 409, 503, "with code server_error", "with code 502", "with type overloaded_error"]
    refusals = [400, 413, 415, 422, "with code context_length_exceeded", "with code invalid_image"]
    refusals += ["with code 400", "with type invalid_request_error"]
    async with open_bot(database=durable_database) as (hub, _):
        for failure in outages + refusals:
            session = hub.session("support", str(failure))
            settlement = await session.prompt(f"fail {failure}")
            assert settlement.outcome == "failed" and "the model is unwell" in settlement.error.message
            kept = f"fail {failure} / " if failure in outages else ""
            assert await result_of(session, "well?") == f"heard: {kept}well?; results: ", failure


@pytest.mark.parametrize(("rate", "seeds"), [(None, range(6)), ("model", range(6, 12))])
def test_no_simulated_crash_turns_an_outage_into_a_refusal_or_the_reverse(framework, rate, seeds):
    def agents():
        bot = bots.make(framework, Provider().client_without_sockets(), None, rate=rate)

        async def handler(turn):
            try:
                return await bot.handler(turn)
            except Exception:
                for _ in range(10):  # A crash here replays the failure from its record.
                    await turn.sleep("linger", 1)
                raise

        return [Agent("support", handler, max_attempts=100)]

    async def scenario(world):
        for status in 408, 413, 402, 422:
            assert (await world.hub.session("support", "alice").prompt(f"fail {status}")).outcome == "failed"
        result = await result_of(world.hub.session("support", "alice"), "well?")
        assert result == "heard: fail 408 / fail 402 / well?; results: "

    rates = [Rate("model", 1, per=2)]
    assert sweep(scenario, agents=agents, handlers="asyncio", rates=rates, seeds=seeds).crashes > 0


@pytest.mark.parametrize("error", [TimeoutError(), httpx.ConnectError("no route")], ids=repr)
@on_asyncio
async def test_a_model_that_cannot_be_reached_is_an_outage(framework, provider, monkeypatch, error):
    client = provider.client_without_sockets()
    agents = [bots.make(framework, client, provider.act)]
    async with open_coordinator(":memory:", agents=agents) as hub:
        alice = hub.session("support", "alice")
        with monkeypatch.context() as patch:
            patch.setattr(client, "request", AsyncMock(side_effect=error))
            assert (await alice.prompt("hi")).outcome == "failed"
        assert await result_of(alice, "well?") == "heard: hi / well?; results: "


@pytest.mark.parametrize("status", [413, 503])
@on_asyncio
async def test_the_cause_of_a_failed_request_is_the_models_own_error(framework, provider, status):
    error = RuntimeError()
    error.status_code = status
    client = provider.client_without_sockets()
    client.request = AsyncMock(side_effect=error)
    agent = bots.make(framework, client, provider.act)

    async def handler(turn):
        with pytest.raises(StepFailed) as raised:
            await agent.handler(turn)
        return [raised.value.type, raised.value.__cause__ is error]

    assert (await run_turn(handler, "hi")).result == ["RuntimeError", True]


@on_asyncio
async def test_a_chat_that_outgrows_the_model_recovers_as_refused_turns_push_out_old_ones(open_bot, provider):
    async with open_bot(remember=2) as (_, alice):
        await result_of(alice, "long " * 100)
        provider.context_characters = 400
        outcomes = [(await alice.prompt(text)).outcome for text in ("one", "two")]
        assert (outcomes, await result_of(alice, "three")) == (["failed"] * 2, "heard: three; results: ")


@on_asyncio
async def test_a_turn_can_be_unit_tested(framework, provider):
    agent = bots.make(framework, provider.client_without_sockets(), provider.act, rate="model")
    ran = await run_turn(agent, "call refund 7", answers={"approve refund": True, "interrupt": True})
    assert ran.result.endswith("results: refund 7 is done")
    ran = await run_turn(agent, "hi", steps={"model request": "hello"})
    assert "only for a tool's step" in ran.error.message


@pytest.mark.parametrize("framework", ["pydantic_ai", "openai_agents"])
@on_asyncio
async def test_none_cannot_stand_in_for_a_rated_request(framework, provider):
    agent = bots.make(framework, provider.client_without_sockets(), None, rate="model")
    ran = await run_turn(agent, "hi", steps={"model request": None})
    assert "only for a tool's step" in ran.error.message


@pytest.mark.parametrize("framework", ["pydantic_ai", "openai_agents"])
@on_asyncio
async def test_a_unit_test_can_stand_in_for_a_tool(framework, provider):
    agent = bots.make(framework, provider.client_without_sockets(), None)
    steps = {"tool charge": "paid", "tool look_up": {"error": "lost"}}
    ran = await run_turn(agent, "call charge 1, call look_up 2", steps=steps)
    assert "results: paid / {" in ran.result and "lost" in ran.result


@pytest.mark.parametrize(
    "options",
    [{"remember": -1}, {"ask_to": "staff"}, {"rate": Rate("model", 1, per=1)}, {"timeout": 0}],
    ids=str,
)
def test_a_bad_option_is_refused_at_once(framework, options):
    with pytest.raises(InvalidInput, match=next(iter(options))):
        bots.make(framework, client_of("http://provider.invalid"), None, **options)


def test_on_trio_the_turn_fails_with_advice(framework):
    agent = bots.make(framework, client_of("http://provider.invalid"), None)
    assert "open with coordinator.aio.open_coordinator" in trio.run(run_turn, agent, "hi").error.message


@pytest.mark.parametrize(("package", "needed"), [("pydantic_ai", "pydantic_ai"), ("openai_agents", "agents")])
def test_a_missing_extra_names_the_command_that_installs_it(monkeypatch, package, needed):
    module = f"coordinator.integrations.{package}"
    for name in [name for name in sys.modules if name.startswith(module)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, needed, None)
    with pytest.raises(ModuleNotFoundError) as raised:
        importlib.import_module(module)
    assert f"pip install 'session-coordinator[{package.replace('_', '-')}]'" in str(raised.value)


@pytest.mark.parametrize(("rate", "seeds"), [(None, range(6)), ("model", range(6, 12))])
def test_no_simulated_crash_repeats_a_once_tool_or_loses_the_answer(framework, rate, seeds):
    async def act(tool, order):
        effect(f"{tool} {order}")
        await asyncio.sleep(order)
        return "done"

    def agents():
        return [bots.make(framework, Provider().client_without_sockets(), act, max_attempts=100, rate=rate)]

    async def scenario(world):
        alice = world.hub.session("support", "alice")
        receipt = await alice.send("call look_up 1, call charge 2, call refund 3")
        while not await alice.answer(True):
            await trio.sleep(1)
        assert (await world.hub.wait(receipt.submission_id)).outcome == "completed"
        assert "call refund 3 / thanks" in (await alice.prompt("thanks")).result
        assert world.effects["charge 2"] <= 1 <= world.effects["refund 3"]

    rates = [Rate("model", 1, per=2)]
    assert sweep(scenario, agents=agents, handlers="asyncio", rates=rates, seeds=seeds).crashes > 0


@on_asyncio
async def test_a_turn_that_an_outage_failed_is_retried_without_its_tools(open_bot, provider):
    async with open_bot() as (hub, alice):
        await result_of(alice, "one")
        provider.hold("charge 1")
        receipt = await alice.send("call charge 1")
        await provider.reached("charge 1")
        provider.is_down = True
        provider.release()
        assert (await hub.wait(receipt.submission_id)).outcome == "failed"
        provider.is_down = False
        await result_of(alice, "two")
        result = (await hub.wait((await hub.retry(receipt.submission_id)).submission_id)).result
        assert result.endswith("call charge 1; results: charge 1 is done")
        assert result.count("call charge 1") == provider.log.count("charge 1") == 1
        assert await result_of(alice, "last") == "heard: one / two / call charge 1 / last; results: "


@on_asyncio
async def test_the_retry_of_an_aborted_turn_makes_only_the_call_that_was_cut_short(open_bot, provider):
    provider.hold("look_up 2")
    async with open_bot() as (hub, alice):
        receipt = await alice.send("call charge 1, call look_up 2")
        await provider.reached("look_up 2")
        await until(lambda: has_ended(hub, receipt, "tool charge"))
        await alice.abort()
        await hub.wait(receipt.submission_id)
        provider.release()
        result = (await hub.wait((await hub.retry(receipt.submission_id)).submission_id)).result
        assert result.endswith("results: charge 1 is done / look_up 2 is done")
        assert [provider.log.count(it) for it in ("charge 1", "look_up 2", "request")] == [1, 2, 2]
        assert await result_of(alice, "last") == "heard: call charge 1, call look_up 2 / last; results: "


@pytest.mark.parametrize("rerun", [False, True])
@on_asyncio
async def test_a_retry_repeats_a_once_call_that_was_cut_short_only_if_it_is_named(
    framework, open_bot, provider, rerun
):
    provider.hold("charge 1")
    async with open_bot() as (hub, alice):
        receipt = await alice.send("call charge 1")
        await provider.reached("charge 1")
        await alice.abort()
        await hub.wait(receipt.submission_id)
        provider.release()
        step = "tool charge" if framework == "langgraph" else "once charge"
        retry = await hub.retry(receipt.submission_id, rerun=[step] * rerun)
        result = (await hub.wait(retry.submission_id)).result
    assert ("charge 1 is done" if rerun else "The call was interrupted") in result
    assert provider.log.count("charge 1") == 1 + rerun


async def has_ended(hub, receipt, step):
    calls = await read_outline(await hub._root.journal(), receipt.submission_id)
    return any(call.name == step and call.has_ended for call in calls)


@on_asyncio
async def test_a_browsers_file_reaches_the_model_and_one_that_cannot_fails_alone(open_bot, provider):
    def upload(media_type, url):
        return Message("see", attachments=[{"type": "file", "mediaType": media_type, "url": url}])

    async with open_bot() as (_, alice):
        refused = await alice.prompt(upload("image/png", "data:,not-base64"))
        assert refused.error.type == "InvalidInput"
        for media_type in ("image/png", "application/pdf"):
            await result_of(alice, upload(media_type, url := f"data:{media_type};base64,AAAA"))
            assert url in str(provider.requests[-1])


# Rates


@on_asyncio
async def test_a_request_waits_for_its_rate_without_a_slot_and_a_replayed_one_costs_nothing(
    open_bot, provider
):
    async def until_in_line(session):
        async def is_in_line():
            status = await session.status()
            return status.state == "waiting" and "'model'" in status.reason

        await until(is_in_line)

    async with open_bot(rate="model", rates=[Rate("model", 1, per=3600)], max_running=1) as (hub, alice):
        receipt = await alice.send("call look_up 1")
        await provider.reached("look_up 1")
        await until_in_line(alice)
        bob = hub.session("support", "bob")
        dropped = await bob.send("hi")
        await until_in_line(bob)
        await bob.abort()
        await hub.wait(dropped.submission_id)
    assert provider.log == ["request", "look_up 1"]
    async with open_bot(rate="model", rates=[Rate("model", 3, per=3600)]) as (hub, alice):
        assert (await hub.wait(receipt.submission_id)).result.endswith("results: look_up 1 is done")
        assert await result_of(hub.session("support", "bob"), "well?") == "heard: hi / well?; results: "


def test_a_429_fails_its_turn_with_its_cause_and_pauses_the_rate_for_as_long_as_it_asks(framework):
    def agents():
        return [bots.make(framework, Provider().client_without_sockets(), None, rate="model")]

    async def scenario(world):
        for status, pause in (503, 0), (429, 90):
            failure = (await world.hub.session("support", "alice").prompt(f"fail {status}")).error
            assert "the model is unwell" in failure.message and "RetryAfter" not in str(failure)
            began = trio.current_time()
            assert (await world.hub.session("support", "bob").prompt("hi")).outcome == "completed"
            assert pause - 5 < trio.current_time() - began < pause + 5

    simulate(
        scenario, agents=agents, handlers="asyncio", rates=[Rate("model", 9, per=1)], faults=Faults.only()
    )


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after-ms": "1500", "retry-after": "2"}, 1.5),
        ({"retry-after-ms": "-1", "retry-after": "2"}, 2),
        ({"retry-after": "nan"}, 1),
        ({"retry-after": "soon"}, 1),
        ({}, 1),
    ],
)
def test_a_pause_is_the_finest_that_the_provider_gives_or_else_a_second(headers, seconds):
    error = SimpleNamespace(status_code=429, response=SimpleNamespace(headers=headers))
    assert pause_for(error, ()).seconds == seconds


def test_when_every_fallback_fails_the_first_models_error_decides_the_pause():
    busy = ConnectionError()
    busy.status_code, busy.retry_after = 429, 7
    assert pause_for(ExceptionGroup("", [busy, ValueError()]), ()).seconds == 7
    assert pause_for(ExceptionGroup("", [ValueError(), busy]), ()) is None


@on_asyncio
async def test_an_unknown_rate_fails_the_turn_before_any_request(open_bot, provider):
    async with open_bot(rate="modle", rates=[Rate("model", 1, per=1)]) as (_, alice):
        assert "there is no rate 'modle'; the rates are ['model']" in (await alice.prompt("hi")).error.message
    assert provider.requests == []
