"""What the agents that people have written do under the coordinator."""

import asyncio
import base64
import itertools
import json
from collections import Counter
from dataclasses import dataclass
from datetime import date

import pydantic_ai
import pytest
from pydantic import BaseModel
from pydantic_ai import (
    ApprovalRequired,
    BinaryContent,
    CallDeferred,
    DeferredToolRequests,
    FunctionToolset,
    ModelRetry,
    RunContext,
    Tool,
    ToolReturn,
    UsageLimits,
    exceptions,
)
from pydantic_ai.capabilities import Capability, Hooks, ModelFallback, ProcessHistory
from pydantic_ai.external_events import wait_for_external_event
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import AbstractToolset

from coordinator import Agent, Delta, InvalidInput, Limits, Message, Rate, StepFailed
from coordinator.aio import open_coordinator
from coordinator.integrations._shared import INTERRUPTED, UNFINISHED
from coordinator.integrations.pydantic_ai import as_agent, failures, run
from coordinator.integrations.pydantic_ai.engine import Durability
from coordinator.testing import run_turn

from ..coordinator.aio.conftest import on_asyncio
from ..coordinator.api.rigs import Gates, result_of, until, until_state
from .deltas import deltas_of
from .provider import text_of

PNG = b"\x89PNG\r\n\x1a\n\xfb\xff\xfe"


@pytest.fixture
def framework():
    return "pydantic_ai"


class Script(FunctionModel):
    """It gives its replies in turn, and then repeats the last that it was told. It cannot stream."""

    def __init__(self, *replies):
        super().__init__(self._reply)
        self.replies = list(replies)
        self.requests = []

    async def _reply(self, messages, _):
        self.requests.append(messages)
        reply = self.replies.pop(0) if self.replies else str(messages[-1].parts[-1].content)
        if isinstance(reply, Exception):
            raise reply
        parts = reply if isinstance(reply, list) else [reply]
        return ModelResponse([TextPart(part) if isinstance(part, str) else part for part in parts])

    def heard(self, kind):
        return [part.content for it in self.requests[-1] for part in it.parts if part.part_kind == kind]


def call(name, /, **arguments):
    return ToolCallPart(name, arguments)


@pytest.fixture
def replayed(tmp_path):
    """Run an agent, approving all, then restart and replay the whole run. Both must give the same."""

    async def replayed(agent, message="go", **options):
        outputs = []

        async def handler(turn):
            try:
                outputs.append(await run(turn, agent, deps=turn, **options))
            except Exception as error:
                outputs.append(error)
            await turn.ask("restart", None)

        async def has_run():
            questions = [it for it in await hub.questions() if it.data is not None]
            for question in questions:
                await hub.answer(question.id, True)
            return outputs

        agents = [Agent("bot", handler)]
        async with open_coordinator(tmp_path / "bot.db", agents=agents, drain=0) as hub:
            receipt = await hub.session("bot", "alice").send(message)
            await until(has_run)
            await until(hub.questions)
        async with open_coordinator(tmp_path / "bot.db", agents=agents) as hub:
            await hub.session("bot", "alice").answer(True)
            assert (await hub.wait(receipt.submission_id)).error is None
            assert hub.statistics().steps == 0
        first, again = outputs
        assert (type(first), str(first)) == (type(again), str(again))
        return again

    return replayed


def open_chat(agent, database=":memory:", limits=None, **options):
    agents = [as_agent("bot", agent, **options)]
    return open_coordinator(database, agents=agents, drain=0, limits=limits or Limits())


# Output


class Parcel(BaseModel):
    order: int
    due: date


@on_asyncio
async def test_structured_output_is_json_and_a_validator_judges_each_output_once(replayed):
    model = Script(*(call("final_result", order=order, due="2031-02-03") for order in ("x", 1, 2)))
    agent, judged = pydantic_ai.Agent(model, output_type=Parcel, retries=2), []

    @agent.output_validator
    def check(parcel: Parcel) -> Parcel:
        judged.append(parcel.order)
        if len(judged) == 1:
            raise ModelRetry("that one is lost")
        return parcel

    assert await replayed(agent) == {"order": 2, "due": "2031-02-03"}
    assert judged == [1, 2] and "that one is lost" in str(model.requests[-1][-1])


@on_asyncio
async def test_an_output_function_does_not_run_again(replayed):
    shipped = []

    def ship(order: int) -> Parcel:
        shipped.append(order)
        if order == 1:
            raise ModelRetry("try another")
        return Parcel(order=order, due=date(2031, 2, 3))

    model = Script(call("final_result", order=1), call("final_result", order=2))
    assert await replayed(pydantic_ai.Agent(model, output_type=ship)) == {"order": 2, "due": "2031-02-03"}
    assert shipped == [1, 2]


@on_asyncio
async def test_a_model_that_cannot_stream_gives_its_text_in_one_event():
    async with open_chat(pydantic_ai.Agent(Script("all at once"))) as hub:
        assert await deltas_of(hub.session("bot", "alice")) == [{"type": "text", "text": "all at once"}]


# Tools


@dataclass
class OwnToolset(AbstractToolset):
    """Of a kind that the framework's engines do not know."""

    hidden: FunctionToolset
    id = None

    async def get_tools(self, ctx):
        return await self.hidden.get_tools(ctx)

    async def call_tool(self, *args):
        return await self.hidden.call_tool(*args)


@on_asyncio
async def test_no_toolset_needs_an_id_or_runs_unrecorded(replayed):
    calls = Counter()

    def tools(name):
        def count() -> str:
            calls[name] += 1
            return name

        return FunctionToolset([Tool(count, name=name)])

    names = ["plain", "shop_prefixed", "own", "dynamic", "gated"]
    model = Script([call(name) for name in names])
    toolsets = [tools("plain"), tools("prefixed").prefixed("shop"), OwnToolset(tools("own"))]
    agent = pydantic_ai.Agent(model, toolsets=[*toolsets, tools("gated").approval_required()])
    agent.toolset(lambda _: tools("dynamic"))
    await replayed(agent, once=["shop_prefixed"])
    assert model.heard("tool-return") == ["plain", "prefixed", "own", "dynamic", "gated"]
    assert list(calls.values()) == [1] * 5


@on_asyncio
async def test_an_mcp_servers_tool_is_called_once(replayed):
    server, calls = pytest.importorskip("fastmcp").FastMCP("shop"), []
    from pydantic_ai.mcp import MCPToolset

    @server.tool
    def track(order: int) -> str:
        calls.append(order)
        return "in Oslo"

    agent = pydantic_ai.Agent(Script(call("track", order=7)), toolsets=[MCPToolset(server)])
    assert (await replayed(agent, once=["track"]), calls) == ("in Oslo", [7])


@on_asyncio
async def test_a_replay_repeats_a_tools_retry_and_its_validators_verdict_without_asking_them(replayed):
    log = []

    def is_unpaid(_, order):
        log.append(f"check {order}")
        if f"pay {order}" in log:
            raise ModelRetry("it is paid")

    def pay(order: int) -> str:
        log.append(f"pay {order}")
        if order == 1:
            raise ModelRetry("no such order")
        return "paid"

    model = Script(call("pay", order=1), call("pay", order=2))
    assert await replayed(pydantic_ai.Agent(model, tools=[Tool(pay, args_validator=is_unpaid)])) == "paid"
    assert log == ["check 1", "pay 1", "check 2", "pay 2"]


@on_asyncio
async def test_calls_that_a_provider_gives_one_id_in_each_response_keep_their_own_results(replayed):
    model = Script(*(ToolCallPart("double", {"n": n}, "call_0") for n in (1, 2)))
    agent = pydantic_ai.Agent(model, tools=[Tool(lambda n: 2 * n, name="double")])
    assert await replayed(agent, once=["double"]) == "4"
    assert model.heard("tool-return") == [2, 4]


@on_asyncio
async def test_a_tool_gets_an_idempotency_key_of_its_own_even_in_a_thread():
    def key(context: RunContext) -> str:
        return context.deps.idempotency_key

    async def deps(turn):
        return turn

    model = Script([call("key"), call("key")])
    await run_turn(as_agent("bot", pydantic_ai.Agent(model, tools=[key]), deps=deps), "go")
    assert len(set(model.heard("tool-return"))) == 2


@on_asyncio
async def test_what_tools_return_reaches_the_model_and_the_next_turn():
    image = BinaryContent(PNG, media_type="image/png")
    results = {
        "image": image,
        "rich": ToolReturn("see it", content=[image], metadata="private"),
        "model": Parcel(order=1, due=date(2031, 2, 3)),
        "lazy": (n for n in (1, 2)),
        "large": "x" * 2**20,
    }

    async def fetch(name: str):
        return results[name]

    model = Script([call("fetch", name=name) for name in results], "done")
    async with open_chat(pydantic_ai.Agent(model, tools=[fetch])) as hub:
        events = await deltas_of(hub.session("bot", "alice"))
        first = model.heard("tool-return")
        await result_of(hub.session("bot", "alice"), "again")
    assert first == model.heard("tool-return")
    assert first[0].data == PNG and first[2:] == [{"order": 1, "due": "2031-02-03"}, [1, 2], results["large"]]
    assert "see it" in str(events) and "private" not in str(events)


@pytest.mark.parametrize(
    ("result", "cause"),
    [(object(), "serialize"), ("x" * 50_000, "bytes"), (KeyError("sku"), "KeyError")],
    ids=["not JSON", "too large", "raises"],
)
@on_asyncio
async def test_a_tool_that_fails_is_named_and_the_chat_goes_on(result, cause):
    async def fetch():
        if isinstance(result, Exception):
            raise result
        return result

    model = Script(call("fetch"))
    async with open_chat(pydantic_ai.Agent(model, tools=[fetch]), limits=Limits(message_bytes=40_000)) as hub:
        error = (await hub.session("bot", "alice").prompt("go")).error
        assert "'tool fetch' failed" in error.message and cause in error.message
        assert await result_of(hub.session("bot", "alice"), "well?") == "well?"
    assert model.heard("tool-return") == [UNFINISHED]


@on_asyncio
async def test_a_hook_can_handle_a_tools_error(replayed):
    def fetch():
        raise KeyError("sku")

    async def handle(_, *, error, **__):
        return f"handled: {isinstance(error, StepFailed) and error.matches(LookupError)}"

    hooks = Hooks(tool_execute_error=handle)
    agent = pydantic_ai.Agent(Script(call("fetch")), tools=[fetch], capabilities=[hooks])
    assert await replayed(agent) == "handled: True"


@on_asyncio
async def test_a_hook_that_handles_every_error_cannot_hide_a_replay_mismatch(tmp_path):
    numbers = itertools.count()

    async def confirm(context: RunContext) -> str:
        return await context.deps.ask("sure?", next(numbers))

    async def handle(_, **__):
        return "handled"

    model = Script(call("confirm"))
    agent = pydantic_ai.Agent(model, tools=[confirm], capabilities=[Hooks(tool_execute_error=handle)])
    async with open_chat(agent, tmp_path / "bot.db", deps=lambda turn: turn) as hub:
        receipt = await hub.session("bot", "alice").send("go")
        await until(hub.questions)
    async with open_chat(agent, tmp_path / "bot.db", deps=lambda turn: turn) as hub:
        await hub.session("bot", "alice").answer(True)
        settlement = await hub.wait(receipt.submission_id)
    assert (settlement.error.type, len(model.requests)) == ("ReplayMismatch", 1)


@on_asyncio
async def test_parallel_calls_of_a_once_tool_resume_in_any_order(tmp_path, provider):
    async def charge(order: int) -> str:
        return await provider.act("charge", order)

    async def reorder(_, *, args, **__):
        if args["order"] == (1 if "restart" in provider.log else 2):
            await provider.reached("charge 2")
        return args

    model = Script([call("charge", order=1), call("charge", order=2)])
    agent = pydantic_ai.Agent(model, tools=[charge], capabilities=[Hooks(before_tool_execute=reorder)])
    provider.hold("charge 1")
    async with open_chat(agent, tmp_path / "bot.db", once=["charge"]) as hub:
        receipt = await hub.session("bot", "alice").send("go")
        await provider.reached("charge 1")
    provider.log.append("restart")
    async with open_chat(agent, tmp_path / "bot.db", once=["charge"]) as hub:
        assert (await hub.wait(receipt.submission_id)).error is None
    assert model.heard("tool-return") == [INTERRUPTED, "charge 2 is done"]
    assert provider.log == ["charge 1", "restart", "charge 2"]


@on_asyncio
async def test_a_once_tool_that_cancels_itself_may_have_taken_effect():
    async def pay() -> str:
        raise asyncio.CancelledError

    async with open_chat(pydantic_ai.Agent(Script(call("pay")), tools=[pay]), once=["pay"]) as hub:
        assert await result_of(hub.session("bot", "alice"), "go") == INTERRUPTED


@pytest.mark.parametrize(("error", "result"), [(ConnectionError, "paid"), (TimeoutError, INTERRUPTED)])
@on_asyncio
async def test_a_retry_repeats_a_once_tool_that_raised_unless_it_timed_out(error, result):
    errors = [error]

    async def pay() -> str:
        if errors:
            raise errors.pop()
        return "paid"

    async with open_chat(pydantic_ai.Agent(Script(call("pay")), tools=[pay]), once=["pay"]) as hub:
        failed = await hub.session("bot", "alice").prompt("go")
        assert (await hub.wait((await hub.retry(failed.submission_id)).submission_id)).result == result


@on_asyncio
async def test_arguments_that_json_cannot_hold_are_shown_as_text():
    def pay(amount: float) -> str:
        return "paid"

    model = Script(ToolCallPart("pay", '{"amount": 1e999}'))
    agent = as_agent("bot", pydantic_ai.Agent(model, tools=[Tool(pay, requires_approval=True)]))
    ran = await run_turn(agent, "go", answers={"approve pay": lambda question: question["arguments"]})
    assert ran.result.endswith('The answer was: {"amount": 1e999}')


@on_asyncio
async def test_a_unit_test_that_stands_in_for_a_request_is_told_why_it_cannot():
    ran = await run_turn(as_agent("bot", pydantic_ai.Agent(Script())), "go", steps={"model": "hello"})
    assert "only for a tool's step" in ran.error.message


@on_asyncio
async def test_a_once_tool_may_ask_for_approval_itself(replayed):
    log = []

    def pay(context: RunContext) -> str:
        log.append(context.tool_call_approved)
        if not context.tool_call_approved:
            raise ApprovalRequired
        return "paid"

    assert await replayed(pydantic_ai.Agent(Script(call("pay")), tools=[pay]), once=["pay"]) == "paid"
    assert log == [False, True]


@on_asyncio
async def test_a_call_that_is_deferred_to_the_outside_fails_the_turn_unless_it_is_an_output():
    def fetch():
        raise CallDeferred

    ran = await run_turn(as_agent("bot", pydantic_ai.Agent(Script(call("fetch")), tools=[fetch])), "go")
    assert ran.error.type == "UserError" and "DeferredToolRequests" in ran.error.message
    agent = pydantic_ai.Agent(Script(call("fetch")), tools=[fetch], output_type=[str, DeferredToolRequests])
    assert (await run_turn(as_agent("bot", agent), "go")).result["calls"][0]["tool_name"] == "fetch"


@on_asyncio
async def test_a_capability_that_the_model_loads_is_loaded_on_replay(replayed):
    calls = []
    billing = Capability(
        id="billing",
        description="Bills",
        tools=[Tool(lambda: calls.append(1), name="bill")],
        defer_loading=True,
    )
    model = Script(call("load_capability", id="billing"), call("bill"), "billed")
    assert (await replayed(pydantic_ai.Agent(model, capabilities=[billing])), calls) == ("billed", [1])


@on_asyncio
async def test_a_tool_can_opt_out_unless_it_is_once(replayed):
    calls = []

    async def ping() -> str:
        calls.append(1)
        return "pong"

    agent = pydantic_ai.Agent(Script(call("ping")), tools=[Tool(ping, durable=False)])
    assert (await replayed(agent), calls) == ("pong", [1, 1])
    assert "durable=False" in (await run_turn(as_agent("bot", agent, once=["ping"]), "go")).error.message


@on_asyncio
async def test_a_misspelled_once_is_refused_before_any_request():
    model = Script()
    agent = pydantic_ai.Agent(model, tools=[Tool(lambda: 1, name="refund")])
    ran = await run_turn(as_agent("bot", agent, once=["refnud"]), "go")
    assert ran.error.message == "once names ['refnud'], but the agent's tools are ['refund']"
    assert model.requests == []


# Agents that call agents


@on_asyncio
async def test_an_agent_that_a_tool_runs_plainly_is_part_of_that_tools_step(replayed):
    async def consult(context: RunContext) -> str:
        return (await pydantic_ai.Agent(Script("advice")).run("help", usage=context.usage)).output

    assert await replayed(pydantic_ai.Agent(Script(call("consult")), tools=[consult])) == "advice"


@on_asyncio
async def test_agents_that_tools_give_to_run_resume_where_they_were_and_stay_out_of_the_chat(tmp_path):
    def sign(topic: str) -> str:
        return f"signed {topic}"

    models = {topic: Script(call("sign", topic=topic)) for topic in "ab"}

    async def consult(context: RunContext, topic: str) -> str:
        expert = pydantic_ai.Agent(models[topic], tools=[Tool(sign, requires_approval=True)])
        return await run(context.deps, expert, f"about {topic}")

    async def both_ask():
        return len(await hub.questions()) == 2

    chief = Script([call("consult", topic=topic) for topic in "ab"])
    agent = pydantic_ai.Agent(chief, tools=[consult])
    async with open_chat(agent, tmp_path / "bot.db", deps=lambda turn: turn) as hub:
        receipt = await hub.session("bot", "alice").send("go")
        await until(both_ask)
    async with open_chat(agent, tmp_path / "bot.db", deps=lambda turn: turn) as hub:
        alice = hub.session("bot", "alice")
        async with alice.watch() as events:
            assert await alice.answer(True) and await alice.answer(True)
            text = await anext(it async for it in events if isinstance(it, Delta) and "text" in it.data)
        assert text.data["text"] == (await hub.wait(receipt.submission_id)).result == "signed b"
        assert "about a" not in str(await alice.history(kinds=["note"]))
    assert chief.heard("tool-return") == ["signed a", "signed b"]
    assert [len(model.requests) for model in models.values()] == [2, 2]


@on_asyncio
async def test_a_handler_runs_agents_at_once_by_giving_each_a_step():
    agent = pydantic_ai.Agent(Script())

    async def handler(turn):
        return await asyncio.gather(*(turn.step("expert", run, turn, agent, topic) for topic in "ab"))

    ran = await run_turn(handler, "go")
    assert (ran.result, ran.notes) == (["a", "b"], [])


# Models and their errors

OUTAGE = exceptions.ModelHTTPError.for_category(
    exceptions.ModelOverloadedError, status_code=529, model_name="big", body={"why": "busy"}, retry_after=3
)


@pytest.mark.parametrize("error", [OUTAGE, exceptions.ContentFilterError("no")], ids=["outage", "filter"])
@pytest.mark.parametrize("kind", ["model", "capability"])
@on_asyncio
async def test_a_fallback_is_taken_and_replayed(replayed, kind, error):
    first, second = Script(error), Script("from the second")
    if kind == "model":
        agent = pydantic_ai.Agent(FallbackModel(first, second, fallback_on=type(error)))
    else:
        agent = pydantic_ai.Agent(first, capabilities=[ModelFallback(second)])
    assert await replayed(agent) == "from the second"
    assert len(first.requests) == len(second.requests) == 1


@on_asyncio
async def test_a_stream_that_breaks_falls_back_on_replay_too(replayed):
    async def stream(*_):
        yield "half an"
        raise OUTAGE

    agent = pydantic_ai.Agent(
        FunctionModel(stream_function=stream), capabilities=[ModelFallback(Script("whole"))]
    )
    assert await replayed(agent) == "whole"


@on_asyncio
async def test_a_handler_can_catch_the_providers_own_error(replayed):
    error = await replayed(pydantic_ai.Agent(Script(OUTAGE)))
    assert isinstance(error, exceptions.ModelOverloadedError)
    assert (error.status_code, error.body, error.retry_after) == (529, {"why": "busy"}, 3)


@on_asyncio
async def test_when_every_fallback_fails_each_cause_is_named(replayed):
    cut_off = exceptions.ModelConnectionError("small", "no route")
    error = await replayed(pydantic_ai.Agent(FallbackModel(Script(OUTAGE), Script(cut_off))))
    assert [type(it) for it in error.exceptions] == [type(OUTAGE), type(cut_off)]
    assert "busy" in str(error) and "no route" in str(error)


def test_a_providers_error_keeps_its_classes_through_its_record():
    kinds = {name: it for name, it in vars(exceptions).items() if type(it) is type}
    kinds.pop("_ModelResponseError", None)  # Only its subclasses are raised.
    public = [it for name, it in kinds.items() if not name.startswith("_")]
    changed = set()
    for kind in (it for it in kinds.values() if issubclass(it, exceptions.ModelAPIError)):
        error = kind.__new__(kind)  # Their constructors differ.
        exceptions.ModelAPIError.__init__(error, "big", "it broke")
        error.status_code = 500
        rebuilt = failures.load(json.loads(json.dumps(failures.dump(error))))
        changed |= {it for it in public if isinstance(error, it) != isinstance(rebuilt, it)}
    assert changed == {exceptions.ModelFeatureUnsupportedError, exceptions.UserError}


@on_asyncio
async def test_the_wait_between_passes_of_a_fallback_is_durable():
    fallback = ModelFallback(Script(OUTAGE), passes=2, initial_delay=20)
    ran = await run_turn(as_agent("bot", pydantic_ai.Agent(Script(OUTAGE), capabilities=[fallback])), "go")
    assert ran.result == "go" and [it.kind for it in ran.calls].count("sleep") == 1


@on_asyncio
async def test_usage_limits_count_the_requests_of_earlier_attempts(replayed):
    model = Script(*(call("ping") for _ in range(5)))
    agent = pydantic_ai.Agent(model, tools=[Tool(lambda: "pong", name="ping")])
    error = await replayed(agent, usage_limits=UsageLimits(request_limit=2))
    assert isinstance(error, exceptions.UsageLimitExceeded) and len(model.requests) == 2


@on_asyncio
async def test_the_users_agent_is_unchanged_and_can_be_overridden():
    agent = pydantic_ai.Agent(Script("own", "plain"))
    before = dict(vars(agent))
    assert (await run_turn(as_agent("bot", agent), "go")).result == "own"
    with agent.override(model=Script("stand-in")):
        assert (await run_turn(as_agent("bot", agent), "go")).result == "stand-in"
    assert vars(agent) == before
    assert (await agent.run("go")).output == "plain"


# Prompts and memory


@on_asyncio
async def test_each_turn_gets_the_deployed_prompts_even_once_the_first_is_forgotten(tmp_path):
    for version in "1", "2", "3":
        model = Script()
        agent = pydantic_ai.Agent(model, system_prompt=f"static {version}")
        agent.system_prompt(lambda context: f"for {context.deps}")
        agent.instructions(lambda context: f"serve {context.deps}")
        async with open_chat(
            agent, tmp_path / "bot.db", remember=1, deps=lambda turn: turn.message.body
        ) as hub:
            await result_of(hub.session("bot", "alice"), version)
        assert model.heard("system-prompt") == [f"static {version}", f"for {version}"]
        assert model.requests[-1][-1].instructions == f"serve {version}"
    assert model.heard("user-prompt") == ["2", "3"]


@pytest.mark.parametrize("processor", [list, lambda messages: messages[-3:]], ids=["whole", "trimmed"])
@on_asyncio
async def test_a_turn_stores_no_more_late_in_a_chat_than_early(processor):
    trimming = ProcessHistory(lambda messages: processor(messages))
    agent = pydantic_ai.Agent(
        Script(), instructions="Help. " * 1000, system_prompt="S", capabilities=[trimming]
    )
    async with open_chat(agent) as hub:
        alice = hub.session("bot", "alice")
        for number in range(4):
            await result_of(alice, f"message {number}")
        notes = [json.dumps(entry.data) for entry in await alice.history(kinds=["note"])]
    assert [[n for n in range(4) if f"message {n}" in note] for note in notes] == [[n] for n in range(4)]
    assert max(map(len, notes)) < 3000


@on_asyncio
async def test_a_hosts_own_notes_do_not_crowd_out_the_memory():
    model = Script()

    async def handler(turn):
        for number in range(5):
            turn.append(number)
        return await run(turn, pydantic_ai.Agent(model), turn.message.body.upper(), remember=2)

    async with open_coordinator(":memory:", agents=[Agent("bot", handler)]) as hub:
        for text in "abcd":
            await result_of(hub.session("bot", "alice"), text)
    assert model.heard("user-prompt") == ["B", "C", "D"]


@on_asyncio
async def test_a_turn_too_large_to_remember_still_completes(caplog):
    agent = pydantic_ai.Agent(Script())
    async with open_chat(agent, limits=Limits(message_bytes=40_000)) as hub:
        assert await result_of(hub.session("bot", "alice"), "x" * 30_000) == "x" * 30_000
    assert "will not be remembered" in caplog.text


@on_asyncio
async def test_attachments_reach_the_model_and_the_next_turn():
    model = Script("a logo")
    image = {"kind": "binary", "media_type": "image/png", "data": base64.b64encode(PNG).decode()}
    async with open_chat(pydantic_ai.Agent(model)) as hub:
        await result_of(hub.session("bot", "alice"), Message("what is it?", attachments=[image]))
        await result_of(hub.session("bot", "alice"), "thanks")
    (text, sent), _ = model.heard("user-prompt")
    assert (text, sent.data, sent.is_image) == ("what is it?", PNG, True)


@on_asyncio
async def test_a_follow_up_with_a_bad_attachment_fails_alone():
    gates = Gates()
    agent = pydantic_ai.Agent(Script(call("stop_at")), tools=[gates.stop_at])
    async with open_chat(agent) as hub:
        first = await hub.session("bot", "alice").send("go")
        await gates.reached()
        second = await hub.session("bot", "alice").send(Message("see", attachments=[{"path": "a.png"}]))
        gates.open()
        assert (await hub.wait(first.submission_id)).result == "gate"
        assert "attachments[0] is not" in (await hub.wait(second.submission_id)).error.message


@on_asyncio
async def test_a_message_that_the_provider_refused_is_not_sent_again(open_bot):
    async with open_bot() as (_, alice):
        await result_of(alice, "first")
        assert (await alice.prompt("fail 413")).outcome == "failed"
        assert await result_of(alice, "well?") == "heard: first / well?; results: "


@on_asyncio
async def test_calls_that_share_an_id_are_remembered_as_one():
    model = Script([ToolCallPart("double", {"n": n}, "call_0") for n in (1, 2)])
    async with open_chat(pydantic_ai.Agent(model, tools=[Tool(lambda n: 2 * n, name="double")])) as hub:
        assert "unique" in (await hub.session("bot", "alice").prompt("go")).error.message
        await result_of(hub.session("bot", "alice"), "well?")
    assert (len(model.requests[-1][1].tool_calls), model.heard("tool-return")) == (1, [UNFINISHED])


@on_asyncio
async def test_a_tools_result_that_the_provider_refused_is_not_sent_again():
    model = Script(call("fetch"), exceptions.ModelContextWindowExceededError("big", "too long"))
    async with open_chat(pydantic_ai.Agent(model, tools=[Tool(lambda: "a whole book", name="fetch")])) as hub:
        assert (await hub.session("bot", "alice").prompt("go")).error.message == "too long"
        await result_of(hub.session("bot", "alice"), "well?")
    assert (model.heard("user-prompt"), model.heard("tool-return")) == (["go", "well?"], [UNFINISHED])


@on_asyncio
async def test_a_message_that_a_hook_blocked_does_not_reach_the_model_with_the_next():
    async def guard(context, request):
        if "secret" in context.prompt:
            raise PermissionError("blocked")
        return request

    model = Script()
    async with open_chat(pydantic_ai.Agent(model, capabilities=[Hooks(before_model_request=guard)])) as hub:
        assert (await hub.session("bot", "alice").prompt("the secret")).error.message == "blocked"
        await result_of(hub.session("bot", "alice"), "well?")
    assert "secret" not in str(model.requests)


@pytest.mark.parametrize("place", ["deps", "prompt", "follow-up"])
@on_asyncio
async def test_an_abort_does_not_take_a_message_past_a_hook_that_had_yet_to_pass_it(place):
    gates, judging, is_follow_up = Gates(), asyncio.Event(), place == "follow-up"

    async def stop_at_secret(text):
        if "secret" in text:
            judging.set()
            await asyncio.Event().wait()

    async def guard(_, request):
        await stop_at_secret(str(request.messages[-1].parts[-1]))
        return request

    model = Script(*[call("stop_at")] * is_follow_up)
    agent = pydantic_ai.Agent(model, tools=[gates.stop_at], capabilities=[Hooks(before_model_request=guard)])
    async with open_chat(
        agent, deps=lambda turn: stop_at_secret(turn.message.body * (place == "deps"))
    ) as hub:
        alice = hub.session("bot", "alice")
        if is_follow_up:
            await alice.send("go")
            await gates.reached()
        await alice.send("the secret")
        gates.open()
        await judging.wait()
        await alice.abort()
        await result_of(alice, "well?")
    assert "secret" not in str(model.requests)


@on_asyncio
async def test_an_abort_between_a_follow_up_and_its_request_keeps_it_and_the_results_once(provider):
    gates, model = Gates(), Script(call("stop_at"))

    async def instructions():
        await provider.arrive("instructions")
        return "Help."

    async with open_chat(pydantic_ai.Agent(model, tools=[gates.stop_at], instructions=instructions)) as hub:
        alice = hub.session("bot", "alice")
        await alice.send("go")
        await gates.reached()
        await alice.send("quickly")
        provider.hold("instructions")
        gates.open()
        await provider.reached("instructions", 2)
        provider.let_others_pass("instructions")
        await alice.prompt("well?", interrupt=True)
    assert (model.heard("user-prompt"), model.heard("tool-return")) == (["go", "quickly", "well?"], ["gate"])


@pytest.mark.parametrize("restarts", [False, True])
@on_asyncio
async def test_after_an_abort_the_model_knows_which_calls_finished(open_bot, provider, restarts):
    async def abort(alice):
        await alice.abort()
        await result_of(alice, "well?")

    async with open_bot() as (_, alice):
        await alice.send("call look_up 1, call refund 2")
        await until_state(alice, "waiting")
        if not restarts:
            await abort(alice)
    if restarts:
        async with open_bot() as (_, alice):
            await abort(alice)
    results = {text_of(it["content"]) for it in provider.requests[-1] if it["role"] == "tool"}
    assert results == {"look_up 1 is done", UNFINISHED}


# Mistakes


@on_asyncio
async def test_a_second_engine_and_a_wait_for_an_external_event_are_refused():
    async def wait():
        await wait_for_external_event("reply", ask=asyncio.sleep)

    agents = {
        "durable execution engine": pydantic_ai.Agent(Script(), capabilities=[Durability()]),
        "external event": pydantic_ai.Agent(Script(call("wait")), tools=[Tool(wait, durable=False)]),
    }
    for cause, agent in agents.items():
        error = (await run_turn(as_agent("bot", agent), "go")).error
        assert error.type == "UserError" and cause in error.message


@pytest.mark.parametrize(
    "options", [{"agent": "gpt"}, {"deps": {"user": 1}}, {"once": "refund"}, {"usage_limits": 5}], ids=str
)
def test_a_bad_argument_is_refused_at_once(options):
    with pytest.raises(InvalidInput, match=next(iter(options))):
        as_agent("bot", **{"agent": pydantic_ai.Agent(Script())} | options)


@on_asyncio
async def test_a_rated_request_that_cancels_itself_fails_its_turn_and_is_not_made_again():
    requests = []

    async def reply(messages, _):
        requests.append(messages)
        raise asyncio.CancelledError

    agent = as_agent("bot", pydantic_ai.Agent(FunctionModel(reply)), rate="model")
    async with open_coordinator(":memory:", agents=[agent], rates=[Rate("model", 2, per=3600)]) as hub:
        ended = await hub.session("bot", "alice").prompt("go")
    assert (ended.outcome, len(requests)) == ("failed", 1)
