"""What is particular to the OpenAI Agents SDK. A restart at an approval replays all that came before it."""

import asyncio
import copy
import dataclasses
import itertools
import json
from contextlib import asynccontextmanager, closing
from datetime import date
from types import SimpleNamespace
from typing import Any

import agents
import apsw
import attrs
import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    InputGuardrail,
    ModelRetrySettings,
    ModelSettings,
    OpenAIProvider,
    OpenAIResponsesModel,
    OutputGuardrail,
    RunConfig,
    RunContextWrapper,
    Runner,
    ToolGuardrailFunctionOutput,
    function_tool,
    handoff,
    retry_policies,
)
from agents.extensions.handoff_filters import remove_all_tools
from agents.mcp import MCPServer
from mcp.types import CallToolResult, TextContent, Tool
from openai import APIError, APIStatusError, InternalServerError
from pydantic import BaseModel

import coordinator
from coordinator import InvalidInput, Limits, Message, StepFailed
from coordinator.aio import open_coordinator
from coordinator.integrations.openai_agents import as_agent, run
from coordinator.integrations.openai_agents.models import ResponseCutShort
from coordinator.testing import run_turn
from coordinator_sim import Faults, sweep

from ..coordinator.aio.conftest import on_asyncio
from ..coordinator.api.rigs import result_of, until
from .bots.openai_agents import tools_of
from .deltas import deltas_of
from .responses_provider import Failure, ResponsesProvider, call

REFUND = call("refund", order=7)
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


class Shop(ResponsesProvider):
    def __init__(self, database):
        super().__init__()
        self.database = database
        self.client = self.client_without_sockets()
        self.model = OpenAIResponsesModel("mock", self.client)
        self.tools = tools_of(self.act)

    def agent(self, *tools, name="shop", **options):
        return Agent(name, **{"model": self.model, **options}, tools=[*self.tools, *tools])

    @asynccontextmanager
    async def open(self, agent, limits=None, **options):
        durable = agent if isinstance(agent, coordinator.Agent) else as_agent("support", agent, **options)
        async with open_coordinator(
            self.database, agents=[durable], drain=0, limits=limits or Limits()
        ) as hub:
            yield hub, hub.session("support", "alice")

    async def restarted(self, agent, *script, answer=True, message="go", **options):
        """Restart at the script's one question, and return the settlement."""
        self.script += script
        async with self.open(agent, **options) as (hub, alice):
            receipt = await alice.send(message)

            async def is_asking():
                assert (stored := await hub.get(receipt.submission_id)).outcome is None, stored.error
                return await hub.questions()

            (self.question,) = await until(is_asking)
        async with self.open(agent, **options) as (hub, alice):
            await alice.answer(answer)
            return await hub.wait(receipt.submission_id)

    async def with_follow_up(self, hub, alice, follow_up, *script):
        """It comes while `look_up 1` runs. Return the two settlements."""
        self.script += script
        self.hold("look_up 1")
        first = await alice.send("go")
        await self.reached("look_up 1")
        second = await alice.send(follow_up)
        self.release()
        return await hub.wait(first.submission_id), await hub.wait(second.submission_id)

    def rows(self):
        with closing(apsw.Connection(str(self.database))) as file:
            tables = file.execute("select name from sqlite_master where type = 'table'").fetchall()
            return str([file.execute(f"select * from {table}").fetchall() for (table,) in tables])

    @property
    def results(self):
        """Those that the last request showed the model."""
        return [it["output"] for it in self.bodies[-1]["input"] if it.get("type") == "function_call_output"]

    @property
    def acts(self):
        return [place for place in self.log if place not in ("request", "mid-answer")]


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path / "bot.db")


class Parcel(BaseModel):
    weight: int
    due: date


PARCEL = Parcel(weight=3, due=date(2030, 1, 2))


# Agents and models


@on_asyncio
async def test_handoffs_may_go_in_a_circle_and_the_first_agent_has_the_next_turn(shop):
    billing = shop.agent(name="billing", instructions="billing")
    triage = Agent("triage", instructions="triage", model=shop.model, handoffs=[billing])
    billing.handoffs = [handoff(triage)]
    before = [copy.copy(vars(it)) for it in (triage, billing, shop.model, *shop.tools)]
    there, back = [call("transfer_to_billing")], [call("transfer_to_triage")]
    settlement = await shop.restarted(
        triage, there, [call("look_up", order=1)], back, there, [REFUND], "done"
    )
    assert (settlement.result, shop.acts) == ("done", ["look_up 1", "refund 7"])
    async with shop.open(triage) as (_, alice):
        await result_of(alice, "thanks")
    speakers = [body["instructions"] for body in shop.bodies]
    assert speakers == ["triage", "billing", "billing", "triage", "billing", "billing", "triage"]
    assert [json.loads(it)["assistant"] for it in shop.results if "{" in it] == [
        "billing",
        "triage",
        "billing",
    ]
    assert [vars(it) for it in (triage, billing, shop.model, *shop.tools)] == before


@on_asyncio
async def test_a_handoff_objects_target_is_durable_and_its_filter_sees_follow_ups(shop):
    filtered = []

    def strip(data):
        filtered.append(str([item.raw_item for item in data.pre_handoff_items]))
        return remove_all_tools(data)

    triage = shop.agent(handoffs=[handoff(shop.agent(name="billing"), input_filter=strip)])
    script = [call("look_up", order=1)], [call("transfer_to_billing")], "done"
    async with shop.open(triage) as (hub, alice):
        await shop.with_follow_up(hub, alice, "quickly", *script)
    assert "quickly" in filtered[0] and shop.results == []
    script = [call("transfer_to_billing")], [call("charge", order=2)], [REFUND], "done"
    assert (await shop.restarted(triage, *script, once=["charge"])).result == "done"
    assert shop.acts == ["look_up 1", "charge 2", "refund 7"]


@pytest.mark.parametrize("name", [None, "gpt-5", "mock"])
@on_asyncio
async def test_the_provider_gets_the_request_that_the_sdk_alone_would_send(shop, name):
    config = RunConfig(model_provider=OpenAIProvider(openai_client=shop.client))
    agent = shop.agent(model=name, instructions=lambda context, _: f"Serve {context.context}.")
    await Runner.run(agent, "hi", context="alice", run_config=config)

    async def context(turn):
        return turn.session.id

    async with shop.open(agent, context=context, run_config=config) as (_, alice):
        await result_of(alice, "hi")
    assert shop.bodies[1] == shop.bodies[0] | {"stream": True}


@on_asyncio
async def test_a_model_that_cannot_stream_is_asked_plainly(shop):
    class Plain(agents.Model):
        async def get_response(self, *args, **kwargs):
            return await shop.model.get_response(*args, **kwargs)

        def stream_response(self, *args, **kwargs):
            raise NotImplementedError

    config = RunConfig(model=Plain())
    assert (await shop.restarted(shop.agent(), [REFUND], "done", run_config=config)).result == "done"
    async with shop.open(shop.agent(), run_config=config) as (_, alice):
        shop.script.append("again")
        assert await deltas_of(alice, "well?") == [{"type": "text", "text": "again"}]
    assert [body.get("stream", False) for body in shop.bodies] == [False] * 3


@on_asyncio
async def test_structured_output_is_the_result_as_json(shop):
    settlement = await shop.restarted(shop.agent(output_type=Parcel), [REFUND], PARCEL.model_dump_json())
    assert settlement.result == {"weight": 3, "due": "2030-01-02"}


@on_asyncio
async def test_hosted_calls_reasoning_and_usage_come_back_on_replay(shop):
    reasoning = {"type": "reasoning", "summary": [], "encrypted_content": "opaque"}
    search = {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "q"}}
    agent = shop.agent(agents.WebSearchTool(), instructions=lambda it, _: f"{it.usage.total_tokens} used")
    await shop.restarted(agent, [reasoning, search, REFUND], "done")
    assert shop.bodies[1]["input"][1:3] == [{"id": "item_1_0", **reasoning}, {"id": "item_1_1", **search}]
    assert [body["instructions"] for body in shop.bodies] == ["0 used", "3 used"]
    async with shop.open(agent, run_config=RunConfig(reasoning_item_id_policy="omit")) as (_, alice):
        await result_of(alice, "well?")
    assert shop.bodies[2]["input"][1] == reasoning


@on_asyncio
async def test_max_turns_counts_requests_and_not_follow_ups(shop):
    look_up = [call("look_up", order=1)]
    async with shop.open(shop.agent(), max_turns=2) as (hub, alice):
        first, _ = await shop.with_follow_up(hub, alice, "quickly", look_up, "done")
        assert first.result == "done"
        shop.script += [look_up, look_up]
        assert (await alice.prompt("again")).error.type == "MaxTurnsExceeded"
        await result_of(alice, "well?")
    assert shop.results == ["look_up 1 is done"] * 3


# Provider errors


def retrying():
    policy = retry_policies.http_status([503])
    return ModelSettings(retry=ModelRetrySettings(max_retries=2, backoff={"initial_delay": 0}, policy=policy))


@on_asyncio
async def test_the_sdks_retries_see_the_providers_error_and_are_not_made_again(shop):
    settlement = await shop.restarted(shop.agent(model_settings=retrying()), 503, 503, [REFUND], "done")
    assert (settlement.result, len(shop.bodies)) == ("done", 4)


@pytest.mark.parametrize("statuses, settings", [([500], ModelSettings), ([503, 500], retrying)])
@on_asyncio
async def test_a_handler_catches_the_same_failure_on_replay(shop, statuses, settings):
    async def handler(turn):
        try:
            return await run(turn, shop.agent(model_settings=settings()))
        except StepFailed as failure:
            return [failure.matches(InternalServerError), await turn.ask("what now", None)]

    settlement = await shop.restarted(coordinator.Agent("support", handler), *statuses, answer="stop")
    assert (settlement.result, len(shop.bodies)) == ([True, "stop"], len(statuses))


@on_asyncio
async def test_a_response_that_cannot_be_stored_is_not_asked_for_without_end(shop):
    shop.script += [[call("look_up", order="1" * 20_000)]] * 9
    async with shop.open(shop.agent(model_settings=retrying()), Limits(message_bytes=10_000)) as (_, alice):
        assert "step 'model' failed with TooLarge" in (await alice.prompt("go")).error.message
    assert len(shop.bodies) == 3


@on_asyncio
async def test_an_incomplete_response_fails_the_turn(shop):
    shop.script.append("incomplete")
    async with shop.open(shop.agent()) as (_, alice):
        assert "response.incomplete" in (await alice.prompt("go")).error.message


@pytest.mark.parametrize(
    "refusal",
    [400, 413, Failure("nested", "context_length_exceeded"), Failure("response", "invalid_image")],
    ids=str,
)
@on_asyncio
async def test_what_the_provider_refuses_does_not_fail_later_turns(shop, refusal):
    shop.script += [refusal, [call("look_up", order=1)], refusal]
    async with shop.open(shop.agent()) as (_, alice):
        assert (await alice.prompt("a whole book")).outcome == "failed"
        assert (await alice.prompt("go")).outcome == "failed"
        assert (await result_of(alice, "well?")).startswith("heard: go / well?;")
    assert shop.results == ["The call ended, but the provider did not accept its result."]


@pytest.mark.parametrize(
    ("failures", "kind"),
    [
        ([408], APIStatusError),
        ([503, 408], APIStatusError),
        (["cut"], ResponseCutShort),
        ([Failure("nested", "server_error")], APIError),
        ([Failure("flat", "server_error")], agents.ModelBehaviorError),
        ([Failure("response", "server_error")], agents.ModelBehaviorError),
    ],
    ids=str,
)
@on_asyncio
async def test_an_outage_keeps_its_class_and_leaves_a_tools_result_in_the_memory(shop, failures, kind):
    async def handler(turn):
        settings = retrying() if len(failures) > 1 else ModelSettings()
        try:
            return await run(turn, shop.agent(model_settings=settings))
        except StepFailed as failure:
            await turn.ask("what now", None)
            return [
                failure.type,
                failure.matches(kind),
                failure.matches((APIError, agents.ModelBehaviorError)),
            ]

    agent = coordinator.Agent("support", handler)
    settlement = await shop.restarted(agent, [call("look_up", order=1)], *failures)
    assert settlement.result == [kind.__name__, True, True]
    async with shop.open(agent) as (_, alice):
        await result_of(alice, "well?")
    assert (shop.results, len(shop.bodies)) == (["look_up 1 is done"], 2 + len(failures))


# Tools


class Opaque:
    def __str__(self):
        return "opaque"


@pytest.mark.parametrize(
    "value, annotation",
    [
        ({"z": [1.0, float("nan"), 2**70], "a": None}, Any),
        (None, None),
        ((1, 2), Any),
        (PARCEL, Parcel),
        (PARCEL, Any),
        (b"\xff\x00", bytes),
        (Opaque(), Any),
        ([agents.ToolOutputImage(image_url=IMAGE["image_url"]), agents.ToolOutputText(text="a box")], Any),
    ],
    ids=["json", "none", "tuple", "model", "untyped model", "bytes", "object", "image"],
)
@on_asyncio
async def test_a_replay_shows_the_model_a_result_as_the_sdk_alone_would(shop, value, annotation):
    def fetch():
        shop.log.append("fetch")
        return value

    fetch.__annotations__["return"] = annotation
    agent = shop.agent(function_tool(fetch))
    shop.script += [[call("fetch")], "done"]
    await Runner.run(agent, "go")
    expected = shop.results
    await shop.restarted(agent, [call("fetch")], [REFUND], "done")
    assert (shop.results[:1], shop.log.count("fetch")) == (expected, 2)


@on_asyncio
async def test_a_result_comes_back_as_its_annotated_type(shop):
    @function_tool
    def weigh() -> Parcel:
        return PARCEL

    seen = []

    def behavior(_, results):
        seen.append(results[0].output)
        return agents.ToolsToFinalOutputResult(False)

    await shop.restarted(shop.agent(weigh, tool_use_behavior=behavior), [call("weigh")], [REFUND], "done")
    assert seen == [PARCEL, PARCEL, "refund 7 is done"]


@on_asyncio
async def test_errors_and_timeouts_that_the_model_was_told_of_are_not_tried_again(shop):
    @function_tool
    async def broken() -> str:
        shop.log.append("broken")
        raise ValueError("out of order")

    @function_tool(timeout=0.01)
    async def slow() -> str:
        shop.log.append("slow")
        await asyncio.Event().wait()

    @function_tool(output_type=Parcel)
    async def typed() -> Parcel:
        raise ValueError("no parcel")

    config = RunConfig(tool_error_formatter=lambda failure: str(failure.error))
    calls = [call("broken"), call("slow"), call("typed")]
    await shop.restarted(shop.agent(broken, slow, typed), calls, [REFUND], "done", run_config=config)
    assert shop.results[:3] == ["out of order", "Tool 'slow' timed out after 0.01 seconds.", "no parcel"]
    assert shop.acts == ["broken", "slow", "refund 7"]


@on_asyncio
async def test_a_tool_that_raises_past_its_handler_or_returns_too_much_fails_the_turn_by_name(shop):
    @function_tool(failure_error_function=None)
    def broken() -> str:
        raise ValueError("out of order")

    @function_tool
    def huge() -> str:
        return "x" * 20_000

    shop.script += [[call("broken")], [call("huge")]]
    async with shop.open(shop.agent(broken, huge), Limits(message_bytes=10_000), once=["broken"]) as (
        _,
        alice,
    ):
        error = (await alice.prompt("go")).error
        assert error.message == "step 'tool broken' failed with ValueError: out of order"
        assert "step 'tool huge' failed with TooLarge" in (await alice.prompt("go")).error.message
        await result_of(alice, "well?")


def raise_again(context, error):
    raise error


@pytest.mark.parametrize("options", [{}, {"failure_error_function": raise_again}], ids=["default", "own"])
@on_asyncio
async def test_an_error_handler_need_not_swallow_a_replay_mismatch(shop, options):
    numbers = itertools.count()

    @function_tool(**options)
    async def confirm(context: RunContextWrapper[Any]) -> str:
        return await context.context.ask("sure?", next(numbers))

    settlement = await shop.restarted(shop.agent(confirm), [call("confirm")], context=lambda turn: turn)
    assert (settlement.error.type, len(shop.bodies)) == ("ReplayMismatch", 1)


@on_asyncio
async def test_parallel_calls_of_a_once_tool_resume_in_any_order(shop):
    class Reorder(agents.AgentHooks):
        async def on_tool_start(self, context, agent, tool):
            is_restarted = "restart" in shop.log
            if context.tool_call_id.endswith("0" if is_restarted else "1"):
                await shop.reached("charge 2")

    shop.hold("charge 1")
    agent = shop.agent(hooks=Reorder())
    async with shop.open(agent, once=["charge"]) as (_, alice):
        receipt = await alice.send("call charge 1, call charge 2")
        await shop.reached("charge 1")
    shop.log.append("restart")
    async with shop.open(agent, once=["charge"]) as (hub, _):
        await hub.wait(receipt.submission_id)
    assert shop.results[0].startswith("The call was interrupted") and shop.results[1] == "charge 2 is done"
    assert shop.acts == ["charge 1", "restart", "charge 2"]


@on_asyncio
async def test_a_retry_does_not_repeat_a_once_tool_that_timed_out(shop):
    @function_tool(timeout=0.01, timeout_behavior="raise_exception")
    async def pay() -> str:
        await asyncio.Event().wait()

    shop.script.append([call("pay")])
    async with shop.open(shop.agent(pay), once=["pay"]) as (hub, alice):
        failed = await alice.prompt("go")
        assert "ToolTimeoutError" in failed.error.message
        await hub.wait((await hub.retry(failed.submission_id)).submission_id)
    assert shop.results[0].startswith("The call was interrupted")


@on_asyncio
async def test_an_abort_keeps_the_result_of_a_call_that_had_ended(shop):
    ended = asyncio.Event()

    class Notice(agents.AgentHooks):
        async def on_tool_end(self, *_):
            ended.set()

    shop.hold("look_up 2")
    async with shop.open(shop.agent(hooks=Notice())) as (_, alice):
        await alice.send("call look_up 1, call look_up 2")
        await ended.wait()
        await alice.abort()
        await result_of(alice, "well?")
    assert shop.results[0] == "look_up 1 is done" and shop.results[1].startswith("The turn ended before")


class Depot(MCPServer):
    name = "depot"
    connect = cleanup = list_prompts = get_prompt = None

    def __init__(self, act):
        super().__init__(require_approval={"ship": "always"})
        self.act = act

    async def list_tools(self, run_context=None, agent=None):
        schema = {"type": "object", "properties": {"order": {"type": "integer"}}}
        return [Tool(name=name, input_schema=schema) for name in ("track", "ship")]

    async def call_tool(self, tool_name, arguments, meta=None):
        return CallToolResult(content=[TextContent(type="text", text=await self.act(tool_name, **arguments))])


@pytest.mark.parametrize("policy", [False, lambda *_: False], ids=["server's", "agent's too"])
@on_asyncio
async def test_an_mcp_servers_tools_are_durable_and_may_need_approval(shop, policy):
    agent = shop.agent(mcp_servers=[Depot(shop.act)], mcp_config={"tool_needs_approval": policy})
    await shop.restarted(agent, [call("track", order=1)], [call("ship", order=2)], "done", once=["ship"])
    assert shop.question.data == {"tool": "ship", "arguments": {"order": 2}}
    assert [parts[0]["text"] for parts in shop.results] == ["track 1 is done", "ship 2 is done"]
    assert shop.acts == ["track 1", "ship 2"]


@on_asyncio
async def test_a_hosted_mcp_approval_is_a_question_and_an_abort_denies_it(shop):
    hosted = agents.HostedMCPTool({"type": "mcp", "server_label": "depot", "require_approval": "always"})
    asks = [{"type": "mcp_approval_request", "server_label": "depot", "name": "ship", "arguments": "{}"}]
    assert (await shop.restarted(shop.agent(hosted), asks, "done")).result == "done"
    assert shop.question.data == {"tool": "ship", "arguments": {}}
    shop.script.append(asks)
    async with shop.open(shop.agent(hosted)) as (hub, alice):
        await alice.send("again")
        await until(hub.questions)
        await alice.abort()
        await result_of(alice, "well?")
    assert [it["approve"] for it in shop.bodies[-1]["input"] if "approve" in it] == [True, False]


@on_asyncio
async def test_an_agent_as_a_tool_is_one_step_and_takes_no_follow_up(shop):
    config = RunConfig(model_provider=OpenAIProvider(openai_client=shop.client))
    clerk = shop.agent(name="clerk", model="mock").as_tool("clerk", "Finds orders")
    script = [call("clerk", input="find it")], [call("look_up", order=1)], "found"
    async with shop.open(shop.agent(clerk), run_config=config) as (hub, alice):
        await shop.with_follow_up(hub, alice, "quickly", *script)
    assert ["quickly" in str(body["input"]) for body in shop.bodies] == [False, False, False, True]
    await shop.restarted(shop.agent(clerk), *script, [REFUND], "done", run_config=config)
    assert (shop.results, len(shop.bodies)) == (["found", "found", "refund 7 is done"], 9)


@on_asyncio
async def test_an_agent_as_a_tool_can_be_approved_and_give_the_structured_result(shop):
    clerk = Agent("clerk", model=shop.model, output_type=Parcel).as_tool("clerk", "", needs_approval=True)
    agent = shop.agent(clerk, output_type=Parcel, tool_use_behavior="stop_on_first_tool")
    settlement = await shop.restarted(agent, [call("clerk", input="weigh it")], PARCEL.model_dump_json())
    assert settlement.result == {"weight": 3, "due": "2030-01-02"}


@on_asyncio
async def test_an_approval_inside_an_agent_as_a_tool_fails_with_advice(shop):
    shop.script += [[call("clerk", input="refund it")], [REFUND]]
    async with shop.open(shop.agent(shop.agent(name="clerk").as_tool("clerk", ""))) as (_, alice):
        assert "agent 'clerk' runs as a tool, and cannot wait" in (await alice.prompt("go")).error.message
    assert shop.acts == []


@on_asyncio
async def test_a_run_inside_a_tool_is_durable_call_by_call_and_no_part_of_the_chat(shop):
    @function_tool
    async def clerk(context: RunContextWrapper[Any], task: str) -> str:
        return await run(context.context, shop.agent(name="clerk"), task)

    agent, options = shop.agent(clerk), {"context": lambda turn: turn}
    script = [call("clerk", task="refund it")], [call("look_up", order=1)], [REFUND], "refunded", "done"
    assert (await shop.restarted(agent, *script, **options)).result == "done"
    assert (shop.acts, shop.results, len(shop.bodies)) == (["look_up 1", "refund 7"], ["refunded"], 5)
    shop.script += [[call("clerk", task="find it")], [call("look_up", order=1)], "found", "here"]
    async with shop.open(agent, **options) as (_, alice):
        deltas = await deltas_of(alice, "where is it?")
    assert [it.get("name") or it["text"] for it in deltas] == ["clerk", "clerk", "here"]
    assert shop.bodies[6]["input"] == [{"role": "user", "content": "find it"}]


# Approval policies


def paying(shop, policy):
    @function_tool(needs_approval=policy)
    async def pay(amount: int) -> str:
        return await shop.act("pay", amount)

    return shop.agent(pay)


@on_asyncio
async def test_a_denial_stands_though_the_policy_would_no_longer_ask(shop):
    verdicts = iter([False, True])

    async def policy(context, arguments, id):
        assert context.context == "alice"
        return next(verdicts, False)

    script = [call("pay", amount=1)], [call("pay", amount=2)], "done"
    await shop.restarted(paying(shop, policy), *script, answer="too much", context=lambda turn: "alice")
    assert shop.acts == ["pay 1"] and shop.results[1].endswith("The answer was: too much")


@on_asyncio
async def test_arguments_that_validation_would_change_do_not_slip_past_a_policy(shop):
    async def policy(context, arguments, id):
        return arguments["amount"] == 5000

    await shop.restarted(paying(shop, policy), [call("pay", amount="5000")], "done", answer=False)
    assert (shop.question.data["arguments"], shop.acts) == ({"amount": "5000"}, [])


@pytest.mark.parametrize("arguments", ['{"order": NaN}', '{"order": '])
@on_asyncio
async def test_arguments_that_are_not_json_are_shown_as_text(shop, arguments):
    assert (await shop.restarted(shop.agent(), [REFUND | {"arguments": arguments}], "done")).result == "done"
    assert (shop.question.data["arguments"], shop.acts) == (arguments, [])


# The context


@dataclasses.dataclass(slots=True)
class Cart:
    client: Any
    items: list[int] = dataclasses.field(default_factory=list)
    parcel: Parcel | None = None
    _token: str = ""


class Booking(BaseModel):
    items: list[int] = []
    parcel: Parcel | None = None
    _token: str = ""


@pytest.mark.parametrize("make", [lambda: Cart(itertools.count()), Booking], ids=["dataclass", "pydantic"])
@on_asyncio
async def test_what_tools_changed_in_the_context_comes_back(shop, make):
    @function_tool
    async def add(context: RunContextWrapper[Any], order: int) -> str:
        context.context.items.append(order)
        context.context.parcel, context.context._token = PARCEL, "hush"
        return await shop.act("add", order)

    agent = shop.agent(add, instructions=lambda it, _: f"{sorted(it.context.items)} {it.context.parcel!r}")
    calls = [call("add", order=1), call("add", order=2)]
    await shop.restarted(agent, calls, [REFUND], "done", context=lambda turn: make(), once=["add"])
    assert shop.bodies[-1]["instructions"] == f"[1, 2] {PARCEL!r}"
    assert sorted(shop.acts) == ["add 1", "add 2", "refund 7"] and "hush" not in shop.rows()


@on_asyncio
async def test_a_dict_as_context_keeps_json_and_warns_of_what_it_cannot_keep(shop, caplog):
    @function_tool
    def edit(context: RunContextWrapper[Any]) -> str:
        context.context.update(seat=context.context.pop("wish"), parcel=PARCEL)
        return "edited"

    agent = shop.agent(edit, instructions=lambda it, _: str(it.context))
    await shop.restarted(agent, [call("edit")], [REFUND], "done", context=lambda turn: {"wish": "4A"})
    assert shop.bodies[-1]["instructions"] == "{'seat': '4A'}"
    assert "a restart would lose the change to 'parcel'" in caplog.text


@pytest.mark.parametrize("is_whole", [True, False])
@on_asyncio
async def test_a_context_in_the_turns_state_lasts_from_turn_to_turn(shop, is_whole):
    @function_tool
    def add(context: RunContextWrapper[Any]) -> str:
        context.context["items"].append(len(context.context["items"]))
        return str(context.context["items"])

    def context(turn):
        items = turn.state.setdefault("items", [])
        return turn.state if is_whole else {"items": items}

    for _ in range(2):
        await shop.restarted(shop.agent(add), [call("add")], [REFUND], [call("add")], "done", context=context)
    assert shop.results[-1] == "[0, 1, 2, 3]"


# Guardrails


def forbidding(word, shop):
    def check(context, agent, value):
        shop.log.append(f"check {word}")
        return GuardrailFunctionOutput({"word": word}, word in str(value))

    return check


@on_asyncio
async def test_a_guardrail_that_has_given_its_verdict_does_not_run_again(shop):
    def allow(data):
        shop.log.append("allow")
        return ToolGuardrailFunctionOutput.allow()

    shop.tools[0].tool_input_guardrails = [agents.ToolInputGuardrail(allow)]
    shop.tools[0].tool_output_guardrails = [agents.ToolOutputGuardrail(allow)]
    agent = shop.agent(
        input_guardrails=[InputGuardrail(forbidding("x", shop))],
        output_guardrails=[OutputGuardrail(forbidding("y", shop))],
    )
    config = RunConfig(input_guardrails=[InputGuardrail(forbidding("z", shop))])

    async def handler(turn):
        return [await run(turn, agent, run_config=config), await turn.ask("send it?", None)]

    settlement = await shop.restarted(
        coordinator.Agent("support", handler), [call("look_up", order=1)], "done"
    )
    assert settlement.result == ["done", True]
    assert sorted(shop.acts) == ["allow", "allow", "check x", "check y", "check z", "look_up 1"]


@pytest.mark.parametrize("in_parallel", [True, False])
@on_asyncio
async def test_what_trips_a_guardrail_fails_the_turn_and_is_forgotten(shop, in_parallel):
    agent = shop.agent(
        input_guardrails=[InputGuardrail(forbidding("rude", shop), run_in_parallel=in_parallel)],
        output_guardrails=[OutputGuardrail(forbidding("secret", shop))],
    )
    async with shop.open(agent) as (_, alice):
        assert (await alice.prompt("rude")).error.type == "InputGuardrailTripwireTriggered"
        shop.script += [[call("look_up", order=1)], "a secret"]
        assert (await alice.prompt("tell me")).error.type == "OutputGuardrailTripwireTriggered"
        assert (await result_of(alice, "well?")).startswith("heard: tell me / well?;")
    assert "secret" not in str(shop.bodies[-1]["input"]) and shop.results == ["look_up 1 is done"]


@on_asyncio
async def test_a_chat_recovers_from_a_remembered_answer_that_trips_the_input_guardrail(shop):
    shop.script.append("how rude")
    agent = shop.agent(input_guardrails=[InputGuardrail(forbidding("rude", shop), run_in_parallel=False)])
    async with shop.open(agent, remember=1) as (_, alice):
        outcomes = [(await alice.prompt("hi")).outcome for _ in range(3)]
    assert outcomes == ["completed", "failed", "completed"]


@pytest.mark.parametrize("ending", ["abort", "abort in the context", "error", "follow-up"])
@on_asyncio
async def test_a_message_that_a_guardrail_has_not_passed_does_not_reach_the_model_with_the_next(shop, ending):
    async def check(context, agent, items):
        if "rude" in str(items[-1]):
            await shop.arrive("judge")
            raise ConnectionError("the judge is away")
        return GuardrailFunctionOutput(None, False)

    lenient = InputGuardrail(forbidding("nothing", shop), run_in_parallel=False)
    agent = shop.agent(input_guardrails=[lenient, InputGuardrail(check, run_in_parallel=False)])

    async def context(turn):
        if ending == "abort in the context":
            await check(None, None, [turn.message.body])

    async with shop.open(agent, context=context) as (hub, alice):
        if ending.startswith("abort"):
            shop.hold("judge")
            await alice.send("rude")
            await shop.reached("judge")
            await alice.abort()
        elif ending == "error":
            await alice.prompt("rude")
        else:
            await shop.with_follow_up(hub, alice, "rude", [call("look_up", order=1)])
        await result_of(alice, "well?")
    assert "rude" not in str(shop.bodies)


@on_asyncio
async def test_a_message_that_its_guardrails_passed_is_remembered_after_an_outage(shop):
    agent = shop.agent(input_guardrails=[InputGuardrail(forbidding("rude", shop), run_in_parallel=False)])
    async with shop.open(agent) as (_, alice):
        await alice.prompt("fail 503")
        assert (await result_of(alice, "well?")).startswith("heard: fail 503 / well?;")


@on_asyncio
async def test_a_tools_result_that_trips_the_output_guardrail_is_forgotten(shop):
    guardrails = [OutputGuardrail(forbidding("look_up 1", shop))]
    agent = shop.agent(output_guardrails=guardrails, tool_use_behavior="stop_on_first_tool")
    async with shop.open(agent) as (_, alice):
        assert (await alice.prompt("call look_up 1")).error.type == "OutputGuardrailTripwireTriggered"
        await alice.prompt("well?")
    assert shop.results == ["The call ended. Its result is withheld."]


@pytest.mark.parametrize("hands_off", [False, True])
@on_asyncio
async def test_a_follow_up_meets_the_first_agents_input_guardrails(shop, hands_off):
    guardrails = [InputGuardrail(forbidding("rude", shop))]
    agent = shop.agent(input_guardrails=guardrails, handoffs=[shop.agent(name="billing")])
    script = [[call("transfer_to_billing")]] * hands_off + [[call("look_up", order=1)]]
    async with shop.open(agent) as (hub, alice):
        _, second = await shop.with_follow_up(hub, alice, "rude", *script)
        assert second.error.type == "InputGuardrailTripwireTriggered"
        assert (await result_of(alice, "well?")).startswith("heard: go / well?;")
    assert "rude" not in str(shop.bodies) and shop.results[-1] == "look_up 1 is done"


@on_asyncio
async def test_a_follow_up_can_join_between_a_guarded_handoff_and_its_request(shop):
    billing = shop.agent(name="billing", input_guardrails=[InputGuardrail(forbidding("rude", shop))])
    config = RunConfig(run_handoff_input_guardrails=True)
    calls = [call("look_up", order=1), call("transfer_to_billing")]
    async with shop.open(shop.agent(handoffs=[billing]), run_config=config) as (hub, alice):
        first, _ = await shop.with_follow_up(hub, alice, "quickly", calls)
    assert first.result.startswith("heard: go / quickly;") and "check rude" in shop.acts


@on_asyncio
async def test_watchers_and_later_turns_see_a_result_only_as_its_guardrail_left_it(shop):
    def redact(data):
        is_private = "look_up 1" in data.output
        return ToolGuardrailFunctionOutput.reject_content("private") if is_private else allow()

    allow = ToolGuardrailFunctionOutput.allow
    shop.tools[0].tool_output_guardrails = [agents.ToolOutputGuardrail(redact)]
    async with shop.open(shop.agent()) as (_, alice):
        deltas = await deltas_of(alice, "call look_up 1, call look_up 2")
        await result_of(alice, "well?")
    assert sorted(it["result"] for it in deltas if "result" in it) == ["look_up 2 is done", "private"]
    assert shop.results == ["private", "look_up 2 is done"]


# Messages and memory


@on_asyncio
async def test_attachments_are_content_parts_and_a_bad_one_fails_alone(shop):
    look_up = [call("look_up", order=1)]
    async with shop.open(shop.agent()) as (hub, alice):
        await shop.with_follow_up(hub, alice, Message("see", attachments=[IMAGE]), look_up)
        assert shop.bodies[-1]["input"][-1]["content"] == [{"type": "input_text", "text": "see"}, IMAGE]
        shop.log.clear()
        first, second = await shop.with_follow_up(hub, alice, Message("see", attachments=["a.png"]), look_up)
    assert first.outcome == "completed" and "content part of the Responses API" in second.error.message


@on_asyncio
async def test_a_follow_up_keeps_its_place_through_a_restart(shop):
    shop.script += [[call("look_up", order=1)], [REFUND]]
    shop.hold("look_up 1")
    async with shop.open(shop.agent()) as (hub, alice):
        await alice.send("go")
        await shop.reached("look_up 1")
        receipt = await alice.send("and refund it")
        shop.release()
        await until(hub.questions)
    async with shop.open(shop.agent()) as (hub, alice):
        await alice.answer(True)
        await hub.wait(receipt.submission_id)
        await result_of(alice, "thanks")
    inputs = [body["input"] for body in shop.bodies]
    assert [len(it) for it in inputs] == [1, 4, 6, 8]
    assert all(later[: len(earlier)] == earlier for earlier, later in itertools.pairwise(inputs))


@on_asyncio
async def test_each_message_is_stored_as_often_however_long_the_chat_grows(shop):
    async with shop.open(shop.agent()) as (_, alice):
        for number in range(4):
            shop.script += [[call("look_up", order=1)], "done"]
            await result_of(alice, f"message {number}.")
    rows = shop.rows()
    assert "message 0." in str(shop.bodies[-1]) and rows.count("message 0.") == rows.count("message 3.") > 0


@on_asyncio
async def test_a_handler_may_give_a_prompt_in_place_of_the_message(shop):
    def asking(prompt):
        return run_turn(lambda turn: run(turn, shop.agent(), prompt), "unread")

    ran = await asking([{"role": "user", "content": "one"}, {"role": "user", "content": "two"}])
    assert ran.result == "heard: one / two; results: " and "two" in str(ran.notes)
    assert (await asking(["one"])).error.message.startswith("prompt must be a string")


# Testing, and refusals


def test_no_crash_shows_in_a_turn_with_a_handoff_a_guardrail_and_a_changing_context():
    @function_tool
    async def add(context: RunContextWrapper[Any], order: int) -> str:
        context.context.order = order
        return "added"

    @function_tool
    def tell(context: RunContextWrapper[Any], order: int) -> str:
        return str(context.context.order)

    def make():
        clerk = Agent(
            "clerk", model=model, tools=[add, tell], tool_use_behavior={"stop_at_tool_names": ["tell"]}
        )
        guardrail = InputGuardrail(lambda *_: GuardrailFunctionOutput(None, False))
        triage = Agent("triage", model=model, handoffs=[clerk], input_guardrails=[guardrail])
        return [as_agent("support", triage, context=lambda turn: SimpleNamespace(), max_attempts=100)]

    class Steady(ResponsesProvider):
        """It goes by the request alone, so a request that is made again gets the same answer."""

        def reply_to(self, messages):
            name = ["transfer_to_clerk", "add", "tell"][sum(it["role"] == "tool" for it in messages)]
            return [(None, name, '{"order": 5}')], None

    model = OpenAIResponsesModel("mock", Steady().client_without_sockets())

    async def scenario(world):
        assert (await world.hub.session("support", "alice").prompt("go")).result == "5"

    kills = attrs.evolve(Faults.only("kill", "restart"), span=30)
    assert sweep(scenario, agents=make, handlers="asyncio", seeds=range(8), faults=kills).crashes > 8


@pytest.mark.parametrize(
    "tools, options, cause",
    [
        ([], {"once": ["chrage"]}, "chrage"),
        ([], {"context": {}}, "context must be a function"),
        ([], {"max_turns": 0}, "max_turns"),
        ([], {"run_config": {}}, "must be a RunConfig"),
        ([], {"run_config": RunConfig(input_queue=agents.RunInputQueue())}, "input_queue"),
        ([], {"run_config": RunConfig(sandbox={})}, "sandbox"),
        ([agents.ShellTool(executor=str)], {}, "ShellTool cannot be made durable"),
        ([agents.CustomTool("raw", "", str)], {}, "CustomTool cannot be made durable"),
    ],
)
def test_what_cannot_be_durable_is_refused_at_once(shop, tools, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        as_agent("support", shop.agent(handoffs=[shop.agent(*tools, name="billing")]), **options)


@on_asyncio
async def test_a_tool_that_only_a_handoff_reveals_is_refused_before_it_is_offered(shop):
    admin = shop.agent(agents.LocalShellTool(str), name="admin")
    async with shop.open(shop.agent(handoffs=[handoff(admin)])) as (_, alice):
        assert "LocalShellTool" in (await alice.prompt("call transfer_to_admin 0")).error.message
    assert len(shop.bodies) == 1
