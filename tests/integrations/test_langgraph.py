"""The graphs that people have, through restarts. What all frameworks promise is in `test_promises.py`."""

import asyncio
import operator
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    SummarizationMiddleware,
    ToolRetryMiddleware,
    after_agent,
    wrap_tool_call,
)
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime, tool
from langchain_core.exceptions import ContextOverflowError
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langgraph.channels import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import NodeError
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.runtime import Runtime
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, RetryPolicy, Send, interrupt
from openai import UnprocessableEntityError
from pydantic import BaseModel
from typing_extensions import TypedDict

from coordinator import Agent, Delta, InvalidInput, Message, Rate, StepFailed, Subtask, Turn
from coordinator.aio import open_coordinator
from coordinator.integrations.langgraph import as_agent, run
from coordinator.testing import run_turn

from ..coordinator.aio.conftest import on_asyncio
from ..coordinator.api.rigs import result_of, until, until_state
from .bots.langgraph import model_of, tools_of
from .deltas import deltas_of

AT_ONCE = RetryPolicy(initial_interval=0, jitter=False, retry_on=ConnectionError)


class Watched:
    """A turn that notes the result of each step, once that is durable."""

    def __init__(self, turn, program):
        self._turn, self._program = turn, program

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "_turn"), name)

    async def step(self, *args, **options):
        result = await self._turn.step(*args, **options)
        is_new = result and repr(result) not in self._program.results
        self._program.results.append(repr(result))
        if is_new and self._program.has_halted is False:
            self._program.has_halted = True
            await asyncio.Future()
        return result


class Program:
    """A host of one graph. Each block is another run of it, and ends as a crash would."""

    def __init__(self, database, provider):
        self.rates = []
        self.database, self.provider, self.results = database, provider, []
        self.has_halted = None
        """If it is `False`, the turn halts once it has stored something new."""

    @asynccontextmanager
    async def open(self, graph, *others, **options):
        agent = graph if isinstance(graph, Agent) else as_agent("bot", graph, **options)
        watched = Agent("bot", lambda turn: agent.handler(Watched(turn, self)))
        async with open_coordinator(
            self.database, agents=[watched, *others], rates=self.rates, drain=0
        ) as self.hub:
            yield self.hub.session("bot", "alice")

    async def cut_at(self, places, graph, message, *, stored="", **options):
        """Stop it at those places, once it has stored that text. Return the result of the next run."""
        self.provider.hold(*places)
        async with self.open(graph, **options) as alice:
            receipt = await alice.send(message)
            for place in places:
                await self.provider.reached(place)
            await self.has_stored(stored)
        self.provider.release()
        async with self.open(graph, **options):
            return await self.result(receipt)

    async def cut_everywhere(self, graph, message):
        """Stop it each time that it has stored something. Answer each question with itself, in capitals."""

        async def can_stop():
            for question in await self.hub.questions():
                await self.hub.answer(question.id, question.data.upper())
            return self.has_halted or (await self.hub.get(receipt.submission_id)).status == "settled"

        while True:
            self.has_halted = False
            async with self.open(graph) as alice:
                receipt = await alice.send(message, key=message)
                await until(can_stop)
                if not self.has_halted:
                    return await self.result(receipt)

    async def has_stored(self, text):
        await until(lambda: any(text in result for result in self.results))

    async def answering(self, graph, message, *answers, **options):
        """Give each answer in a run of its own. Return the result, and the data of the questions."""
        async with self.open(graph, **options) as alice:
            receipt = await alice.send(message)
            await until(self.hub.questions)
        asked = []
        for answer in answers:
            async with self.open(graph, **options) as alice:
                await until(self.hub.questions)
                asked.append((await alice.answer(answer)).data)
        async with self.open(graph, **options):
            return await self.result(receipt), asked

    async def result(self, receipt):
        settlement = await self.hub.wait(receipt.submission_id)
        assert settlement.outcome == "completed", settlement.error
        return settlement.result


@pytest.fixture
def program(tmp_path, provider, caplog):
    yield Program(tmp_path / "bot.db", provider)
    assert [it.message for it in caplog.get_records("call") if "has not come to" in it.message] == []


@pytest.fixture
def model(provider):
    return model_of(provider.client_without_sockets())


@pytest.fixture
def tools(provider):
    return tools_of(provider.act)


def hand_built(model, tool_node, state=MessagesState, **options):
    async def think(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    builder = StateGraph(state).add_node(think).add_node("tools", tool_node, **options)
    builder.add_edge(START, "think").add_conditional_edges("think", tools_condition)
    return builder.add_edge("tools", "think").compile()


def chain(state, *nodes, **options):
    return StateGraph(state).add_sequence(nodes).add_edge(START, nodes[0].__name__).compile(**options)


def as_subgraph(graph):
    return StateGraph(MessagesState).add_node("inner", graph).add_edge(START, "inner").compile()


def echo(state):
    return {"messages": [AIMessage(" ".join(it.text for it in state["messages"] if it.type != "ai"))]}


async def error_of(graph, message="hi", **options):
    ran = await run_turn(as_agent("bot", graph, **options), message)
    assert ran.outcome == "failed"
    return ran.error.message


# Tools


@pytest.mark.parametrize("wrap", ["as it is", "with fallbacks", "as a subgraph"])
@on_asyncio
async def test_of_several_calls_in_one_node_only_the_unfinished_is_made_again(program, model, tools, wrap):
    node = ToolNode(tools)
    if wrap == "with fallbacks":
        node = node.with_fallbacks([RunnableLambda(echo)]).with_config(tags=["shop"])
    graph = hand_built(model, node)
    if wrap == "as a subgraph":
        graph = as_subgraph(graph)
    message = "call look_up 1, call look_up 2, call charge 3"
    result = await program.cut_at(
        ["look_up 2", "charge 3"], graph, message, stored="1 is done", once=["charge"]
    )
    assert "results: look_up 1 is done / look_up 2 is done / The call was interrupted" in result
    made = {"request": 2, "mid-answer": 1, "look_up 1": 1, "look_up 2": 2, "charge 3": 1}
    assert Counter(program.provider.log) == made


@on_asyncio
async def test_each_of_several_calls_in_one_node_gets_its_own_answer(program, model, tools):
    graph = hand_built(model, ToolNode(tools))
    message = "call refund 1, call look_up 2, call refund 3"
    result, asked = await program.answering(graph, message, True, False)
    approved, denied = (it["arguments"]["order"] for it in asked)
    assert f"refund {approved} is done" in result and "not approved" in result
    assert [it for it in program.provider.log if it[-1].isdigit()] == ["look_up 2", f"refund {approved}"]
    assert {approved, denied} == {1, 3}


@on_asyncio
async def test_a_skipped_call_does_not_leave_its_subgraph_to_the_next(program, model, provider):
    async def dig(state):
        return {"messages": [AIMessage(await provider.act("dig", state["messages"][0].text))]}

    inner = chain(MessagesState, dig)

    @tool
    async def research(order: int, runtime: ToolRuntime) -> str:
        """Ask another agent."""
        return (await inner.ainvoke({"messages": [str(order)]}, runtime.config))["messages"][-1].text

    graph = hand_built(model, ToolNode([research]))
    result = await program.cut_at(["dig 2"], graph, "call research 1, call research 2", stored="'__return__'")
    assert result.endswith("results: dig 1 is done / dig 2 is done")
    assert provider.log.count("dig 1") == 1


@on_asyncio
async def test_a_tool_is_a_step_with_one_key_through_retries_and_restarts(program, model, provider):
    keys = []

    @tool
    async def pay(order: int, runtime: ToolRuntime[Turn]) -> str:
        """Pay."""
        keys.append(runtime.context.idempotency_key)
        if len(keys) == 1:
            raise ConnectionError
        await runtime.context.step("reserve", provider.act, "reserve", order)
        return await provider.act("pay", order)

    graph = hand_built(model, ToolNode([pay]), retry_policy=AT_ONCE)
    result = await program.cut_at(["pay 1"], graph, "call pay 1", context=lambda turn: turn)
    assert result.endswith("results: pay 1 is done")
    assert (len(keys), len(set(keys)), provider.log.count("reserve 1")) == (3, 1, 1)


@on_asyncio
async def test_a_tool_can_spawn_a_subagent_whose_completion_is_a_later_message(program, model):
    async def work(turn):
        return "found it"

    @tool
    async def delegate(order: int, runtime: ToolRuntime[Turn]) -> str:
        """Start a subagent."""
        await runtime.context.spawn("search", Subtask("search", "worker", "look"))
        return "started"

    graph = create_agent(model, [delegate])
    async with program.open(graph, Agent("worker", work), context=lambda turn: turn) as alice:
        await result_of(alice, "call delegate 1")
        await until(lambda: "[completion]" in str(program.provider.requests[-1][-1]))


@pytest.mark.parametrize("is_nested", [False, True])
@on_asyncio
async def test_a_tool_that_waits_parks_the_turn_even_after_another_has_failed(program, is_nested):
    @tool
    async def wait(order: int, runtime: ToolRuntime[Turn]) -> str:
        """Ask."""
        if order == 1:
            raise KeyError(order)
        return await runtime.context.ask("colour", order)

    def call(state):
        order = len(state["messages"])
        calls = [{"id": str(order), "name": "wait", "args": {"order": order}}]
        return {"messages": [AIMessage("", tool_calls=calls)]}

    node = ToolNode([wait], handle_tool_errors=True)
    builder = StateGraph(MessagesState).add_sequence([call, node, ("again", call), ("last", node)])
    graph = builder.add_edge(START, "call").compile()
    graph = as_subgraph(graph) if is_nested else graph
    async with program.open(graph, context=lambda turn: turn) as alice:
        receipt = await alice.send("go")
        await until_state(alice, "waiting")
    async with program.open(graph, context=lambda turn: turn) as alice:
        await alice.answer("red")
        assert await program.result(receipt) == "red"


@pytest.mark.parametrize("retried_by", ["the node", "middleware"])
@on_asyncio
async def test_no_retry_repeats_a_once_tool(model, provider, retried_by):
    @tool
    async def charge(order: int) -> str:
        """Charge."""
        await provider.act("charge", order)
        raise ConnectionError("the bank hung up")

    if retried_by == "middleware":
        graph = create_agent(model, [charge], middleware=[ToolRetryMiddleware(initial_delay=0, jitter=False)])
    else:
        graph = hand_built(model, ToolNode([charge]), retry_policy=AT_ONCE)
    ran = await run_turn(as_agent("bot", graph, once=["charge"]), "call charge 1")
    assert ran.result.endswith("results: The call failed with ConnectionError: the bank hung up")
    assert provider.log.count("charge 1") == 1


@pytest.mark.parametrize("way", ["middleware's own", "a blocking wrapper", "a node", "another tool"])
@on_asyncio
async def test_a_once_tool_does_not_run_where_a_crash_would_repeat_it(model, tools, provider, way):
    @tool
    def charge(order: int) -> str:
        """Charge."""
        provider.log.append("charged")
        return "charged"

    @wrap_tool_call
    async def supply(request, handler):
        return await handler(request.override(tool=charge))

    @tool
    async def look_up(order: int) -> str:
        """It has a call of its own to make."""
        return await charge.ainvoke({"order": order})

    def pay(state):
        charge.invoke({"order": 1})

    message = "call look_up 1" if way == "another tool" else "call charge 1"
    if way == "middleware's own":
        graph = create_agent(model, tools, middleware=[supply])
    elif way == "a node":
        graph = (
            StateGraph(MessagesState).add_sequence([pay, ToolNode(tools)]).add_edge(START, "pay").compile()
        )
    else:
        wrapper = (lambda request, execute: execute(request)) if way == "a blocking wrapper" else None
        graph = hand_built(model, ToolNode([charge, look_up], wrap_tool_call=wrapper))
    assert "'charge' is marked once" in await error_of(graph, message, once=["charge"])
    assert "charged" not in provider.log


@on_asyncio
async def test_middleware_can_repeat_a_call_that_gave_a_result(model, tools, provider):
    @wrap_tool_call
    async def twice(request, handler):
        await handler(request)
        return await handler(request)

    await run_turn(as_agent("bot", create_agent(model, tools, middleware=[twice])), "call look_up 1")
    assert provider.log.count("look_up 1") == 2


@on_asyncio
async def test_a_tools_error_reaches_the_graphs_own_handler_and_the_watchers(program, model):
    @tool
    def look_up(order: int) -> str:
        """It blocks, and so runs in a thread."""
        raise KeyError(order)

    def explain(error: KeyError) -> str:
        return f"no order {error}"

    graph = hand_built(model, ToolNode([look_up], handle_tool_errors=explain))
    async with program.open(graph) as alice, alice.watch() as events:
        assert (await result_of(alice, "call look_up 1")).endswith("results: no order 1")
        async for event in events:
            if isinstance(event, Delta) and event.data["type"] == "tool_result":
                assert event.data["result"] == "The call failed with KeyError: 1"
                break
    assert "KeyError" in await error_of(hand_built(model, ToolNode([look_up])), "call look_up 1")


@on_asyncio
async def test_a_nodes_timeout_cancels_its_tool(model, tools, provider):
    provider.hold("look_up 1")
    graph = hand_built(model, ToolNode(tools), timeout=0.2)
    assert "NodeTimeoutError" in await error_of(graph, "call look_up 1")
    assert provider.hung_up == [it for it in provider.log if it == "look_up 1"]


@on_asyncio
async def test_a_tools_command_survives_a_restart(program, model, tools):
    class State(MessagesState):
        basket: int

    @tool
    async def add(order: int, runtime: ToolRuntime) -> Command:
        """Change the state."""
        await program.provider.act("add", order)
        added = ToolMessage("added", tool_call_id=runtime.tool_call_id)
        return Command(update={"basket": order, "messages": [added]})

    graph = hand_built(model, ToolNode([add, *tools]), State)
    options = {"stored": "added", "output": operator.itemgetter("basket")}
    assert await program.cut_at(["look_up 1"], graph, "call add 5, call look_up 1", **options) == 5
    assert program.provider.log.count("add 5") == 1


@pytest.mark.parametrize(("fake", "text"), [({"paid": True}, '{"paid": true}'), (None, "null")])
@on_asyncio
async def test_a_unit_test_can_fake_a_tool(model, tools, fake, text):
    agent = as_agent("bot", create_agent(model, tools))
    ran = await run_turn(agent, "call look_up 1, call charge 2", steps={"tool charge": fake})
    assert ran.result.endswith(f"results: look_up 1 is done / {text}")


@pytest.mark.parametrize("is_nested", [False, True])
@on_asyncio
async def test_an_abort_remembers_the_results_that_had_come(program, model, tools, provider, is_nested):
    provider.hold("look_up 2")
    graph = hand_built(model, ToolNode(tools))
    async with program.open(as_subgraph(as_subgraph(graph)) if is_nested else graph) as alice:
        await alice.send("call look_up 1, call look_up 2")
        await provider.reached("look_up 2")
        await program.has_stored("1 is done")
        await alice.abort()
        await result_of(alice, "well?")
    done, unfinished = (it["content"] for it in provider.requests[-1] if it["role"] == "tool")
    assert done == "look_up 1 is done" and "may not have taken effect" in unfinished


@on_asyncio
async def test_a_follow_up_that_had_joined_is_there_once_after_a_restart(program, model, tools, provider):
    class State(TypedDict):
        messages: Annotated[list, operator.add]

    graph = hand_built(model, ToolNode(tools), State)
    provider.hold("look_up 1")
    async with program.open(graph) as alice:
        receipt = await alice.send("call look_up 1")
        await provider.reached("look_up 1")
        await alice.send("quickly")
        provider.release()
        provider.hold("mid-answer")
        await provider.reached("mid-answer")
    provider.release()
    async with program.open(graph):
        assert (await program.result(receipt)).startswith("heard: call look_up 1 / quickly;")


@on_asyncio
async def test_a_follow_up_that_no_model_would_read_gets_its_own_turn(program, model, tools, provider):
    @after_agent
    def log(state, runtime):
        provider.log.append("ended")

    tools[0].return_direct = True
    provider.hold("look_up 1")
    async with program.open(create_agent(model, tools, middleware=[log])) as alice:
        await result_of(alice, "hello")
        first = await alice.send("call look_up 1")
        await provider.reached("look_up 1")
        second = await alice.send("thanks")
        provider.release()
        assert await program.result(first) == "look_up 1 is done"
        assert (await program.result(second)).startswith("heard: hello / call look_up 1 / thanks")


@pytest.mark.parametrize("once", [[], ["look_up"]])
@on_asyncio
async def test_two_calls_with_one_id_each_get_their_own_result(tools, once):
    def call(state):
        calls = [{"id": "0", "name": "look_up", "args": {"order": order}} for order in (1, 2)]
        return {"messages": [AIMessage("", tool_calls=calls)]}

    graph = StateGraph(MessagesState).add_sequence([call, ToolNode(tools), echo]).add_edge(START, "call")
    ran = await run_turn(as_agent("bot", graph.compile(), once=once), "go")
    assert ran.result == "go look_up 1 is done look_up 2 is done"


# LangChain's agent


@on_asyncio
async def test_an_agent_may_make_its_calls_one_at_a_time(model, tools):
    agent = as_agent("bot", create_agent(model, tools).with_config(max_concurrency=1))
    assert (await run_turn(agent, "call look_up 1, call look_up 2")).result.endswith("look_up 2 is done")


@pytest.mark.parametrize(
    ("is_per_call", "answer"), [(False, True), (True, "too dear"), (False, "edit"), (True, "edit")]
)
@on_asyncio
async def test_human_in_the_loop_takes_a_plain_answer_or_a_decision(
    program, model, tools, is_per_call, answer
):
    mode = {"interrupt_mode": "per_call"} if is_per_call else {}
    graph = create_agent(model, tools, middleware=[HumanInTheLoopMiddleware({"charge": True}, **mode)])
    answers, expected = [answer], {True: "charge 7 is done", "edit": "charge 8 is done"}.get(answer, answer)
    if answer == "edit":
        edit = {"type": "edit", "edited_action": {"name": "charge", "args": {"order": 8}}}
        answers = [{"type": "nonsense"}, edit if mode else {"decisions": [edit]}]
    result, asked = await program.answering(graph, "call charge 7", *answers, once=["charge"])
    assert expected in result and "'order': 7" in str(asked[0])
    assert ("charge 7" in program.provider.log) == (answer is True)


@on_asyncio
async def test_a_graphs_own_approval_is_not_taken_for_the_middlewares():
    def ask(state):
        answer = interrupt({"type": "tool_approval", "tool_call_id": "1"})
        return {"messages": [AIMessage("refunded" if answer else "declined")]}

    ran = await run_turn(as_agent("bot", chain(MessagesState, ask)), "hi", answers={"interrupt": False})
    assert ran.result == "declined"


@on_asyncio
async def test_a_structured_response_is_the_result_of_its_own_turn_alone(program, model, tools):
    class Verdict(BaseModel):
        order: int

    graph = create_agent(model, tools, response_format=ToolStrategy(Verdict))
    async with program.open(graph) as alice:
        assert await result_of(alice, "call Verdict 3") == {"order": 3}
        assert (await result_of(alice, "thanks")).startswith("heard: call Verdict 3 / thanks")


@on_asyncio
async def test_a_summary_takes_the_place_of_what_it_replaced(program, model, provider):
    summarize = SummarizationMiddleware(model, trigger=("messages", 5), keep=("messages", 1))
    async with program.open(create_agent(model, middleware=[summarize])) as alice:
        for message in "one", "two", "three", "four":
            await result_of(alice, message)
    first, *rest = (it["content"] for it in provider.requests[-1] if it["role"] == "user")
    assert "summary" in first and rest == ["three", "four"]
    assert len(provider.requests) == 5


@on_asyncio
async def test_an_attachment_is_a_content_block(model, provider):
    graph, image = (
        create_agent(model),
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}},
    )
    await run_turn(as_agent("bot", graph), Message("see", attachments=[image]))
    assert provider.requests[0][0]["content"] == [{"type": "text", "text": "see"}, image]
    assert "content block" in await error_of(graph, Message("see", attachments=["cat.png"]))


# Other shapes of graph


@dataclass(frozen=True)
class Quote:
    shop: str
    price: int


class Search(BaseModel):
    item: str
    quotes: Annotated[list[Quote], operator.add] = []
    best: Quote | None = None


@on_asyncio
async def test_a_fan_out_with_typed_state_resumes_with_its_finished_branches(program, provider):
    async def plan(state: Search) -> Command:
        await provider.arrive("plan")
        return Command(goto=[Send("quote", Quote(shop, 0)) for shop in ("a", "bb")])

    async def quote(asked: Quote):
        await provider.arrive(asked.shop)
        return {"quotes": [Quote(asked.shop, len(asked.shop))]}

    def choose(state: Search):
        return {"best": min(state.quotes, key=lambda it: it.price)}

    builder = StateGraph(Search).add_node(plan).add_node(quote).add_node(choose)
    graph = builder.add_edge(START, "plan").add_edge("quote", "choose").compile()
    options = {"input": lambda turn: Search(item=turn.message.body), "stored": "'price': 1"}
    result = await program.cut_at(["bb"], graph, "tea", **options)
    assert (result["item"], result["best"]) == ("tea", {"shop": "a", "price": 1})
    assert Counter(provider.log) == {"plan": 1, "a": 1, "bb": 2}


@on_asyncio
async def test_an_entrypoint_keeps_its_finished_tasks_and_what_it_saved(program, provider):
    @task
    async def quote(shop):
        await provider.arrive(shop)
        return Quote(shop, len(shop))

    @entrypoint()
    async def compare(text, *, previous):
        total = sum(it.price for it in await asyncio.gather(*map(quote, text.split())))
        return entrypoint.final(value=[previous, total] if text else None, save=total)

    assert await program.cut_at(["bb"], compare, "a bb", stored="'price': 1") == [None, 3]
    assert Counter(provider.log) == {"a": 1, "bb": 2}
    async with program.open(compare) as alice:
        assert await result_of(alice, "cccc") == [3, 4]
        assert await result_of(alice, "") is None


@on_asyncio
async def test_a_blocking_entrypoint_can_ask(program):
    ran = []

    @task
    def draft(text):
        ran.append(text)
        return text.upper()

    @entrypoint()
    def write(text):
        return [interrupt(draft(text).result())]

    assert await program.answering(write, "hi", None) == ([None], ["HI"])
    assert ran == ["hi"]


@on_asyncio
async def test_interrupts_at_once_and_in_a_row_each_get_their_own_answer(program):
    class State(TypedDict):
        answers: Annotated[list, operator.add]

    def twice(state):
        return {"answers": [["first", interrupt("first")], ["second", interrupt("second")]]}

    def other(state):
        return {"answers": [["other", interrupt("other")]]}

    inner = chain(State, twice)
    builder = StateGraph(State).add_node("inner", inner).add_node(other)
    graph = builder.add_edge(START, "inner").add_edge(START, "other").compile()
    result, asked = await program.answering(graph, "go", 0, 1, 2, input=lambda turn: {"answers": []})
    assert dict(result["answers"]) == {question: answer for answer, question in enumerate(asked)}
    assert asked[-1] == "second"


@on_asyncio
async def test_no_restart_gives_a_question_the_answer_to_the_one_before(program):
    @entrypoint()
    async def ask(text):
        return [interrupt("a"), interrupt("b")]

    assert await program.cut_everywhere(ask, "go") == ["A", "B"]


@on_asyncio
async def test_an_answer_that_the_interrupts_schema_refuses_is_asked_for_again(program):
    def ask(state):
        return {"messages": [AIMessage(repr(interrupt(Quote("a", 1), response_schema=Quote)))]}

    result, asked = await program.answering(chain(MessagesState, ask), "hi", "no", {"shop": "b", "price": 2})
    assert (result, asked) == ("Quote(shop='b', price=2)", [{"shop": "a", "price": 1}] * 2)


@pytest.mark.parametrize("blocks_the_loop", [False, True])
@on_asyncio
async def test_a_node_can_invoke_a_subgraph_that_asks(program, blocks_the_loop):
    ran = []

    def prepare(state):
        ran.append("prepare")

    def ask(state):
        return {"messages": [AIMessage(interrupt("well?"))]}

    inner = chain(MessagesState, prepare, ask)

    def in_a_thread(state):
        return inner.invoke(state)

    async def on_the_loop(state):
        return inner.invoke(state)

    graph = chain(MessagesState, on_the_loop if blocks_the_loop else in_a_thread)
    assert await program.answering(graph, "hi", "fine") == ("fine", ["well?"])
    assert ran == ["prepare"]


@pytest.mark.parametrize("calls", ["call hand_off 1", "call hand_off 1, call look_up 2"])
@on_asyncio
async def test_a_subgraph_inside_a_tool_can_steer_its_parent(model, tools, calls):
    def leave(state):
        return Command(graph=Command.PARENT, goto="desk")

    def desk(state):
        return {"messages": [AIMessage("at the desk")]}

    @tool
    async def hand_off(order: int) -> str:
        """Go elsewhere."""
        return await chain(MessagesState, leave).ainvoke({"messages": []})

    async def think(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    builder = StateGraph(MessagesState).add_sequence([think, ToolNode([hand_off, *tools])]).add_node(desk)
    assert (
        await run_turn(as_agent("bot", builder.add_edge(START, "think").compile()), calls)
    ).result == "at the desk"


@on_asyncio
async def test_a_failed_node_is_not_run_again_once_its_error_handler_has_begun(program, provider):
    async def book(state):
        await provider.arrive("book")
        raise ValueError("full")

    async def undo(state, error: NodeError):
        await provider.arrive("undo")
        return {"messages": [AIMessage(str(error.error))]}

    graph = StateGraph(MessagesState).add_node(book, error_handler=undo).add_edge(START, "book").compile()
    assert "full" in await program.cut_at(["undo"], graph, "hi")
    assert provider.log == ["book", "undo", "undo"]


@on_asyncio
async def test_the_hosts_graph_keeps_its_checkpointer_and_lends_its_store(program, model, tools):
    def count(state, runtime: Runtime):
        runtime.store.put(("seen",), state["messages"][-1].text, {})

    saver, store = InMemorySaver(), InMemoryStore()
    graph = create_agent(model, tools, checkpointer=saver)
    agent = as_agent("bot", chain(MessagesState, count, echo, checkpointer=saver, store=store))
    assert (await run_turn(agent, "hi")).result == "hi"
    await run_turn(as_agent("bot", graph, once=["charge"]), "call charge 1")
    assert store.get(("seen",), "hi") and not list(saver.list(None))
    state = await graph.ainvoke({"messages": ["call charge 2"]}, {"configurable": {"thread_id": "1"}})
    assert state["messages"][-1].text.endswith("charge 2 is done") and list(saver.list(None))


@on_asyncio
async def test_a_handler_can_catch_the_graphs_error_and_replay_it(program, provider):
    async def fail(state):
        await provider.arrive("fail")
        raise LookupError("no such order")

    async def handler(turn):
        try:
            return await run(turn, chain(MessagesState, fail), remember=0)
        except StepFailed as failure:
            assert failure.matches(LookupError)
            return [await turn.ask("go on", failure.message), await run(turn, chain(MessagesState, echo))]

    assert await program.answering(Agent("bot", handler), "hi", True) == ([True, "hi"], ["no such order"])
    assert provider.log == ["fail"]


@on_asyncio
async def test_graphs_can_run_at_once_in_steps_and_inside_a_tool(program, model, tools, provider):
    inner = create_agent(model, tools)

    async def consult(turn, text):
        return await run(turn, inner, text)

    @tool
    async def experts(order: int, runtime: ToolRuntime[Turn]) -> str:
        """Ask two other agents."""
        turn, texts = runtime.context, ["call look_up 1", "call look_up 2"]
        return " + ".join(await asyncio.gather(*(turn.step("expert", consult, turn, it) for it in texts)))

    async def handler(turn):
        return await run(turn, create_agent(model, [experts]), context=turn)

    result = await program.cut_at(["look_up 2"], Agent("bot", handler), "call experts 0", stored="1 is done")
    assert result.endswith("look_up 1 is done + heard: call look_up 2; results: look_up 2 is done")
    assert (provider.log.count("look_up 1"), provider.log.count("look_up 2")) == (1, 2)


@on_asyncio
async def test_a_run_inside_a_tool_has_no_memory_or_events_and_only_its_own_rate(program, model, provider):
    inner = create_agent(model)

    @tool
    async def expert(order: int, runtime: ToolRuntime[Turn]) -> str:
        """Ask another agent."""
        await model.ainvoke("unrated", {"tags": ["nostream"]})
        return await run(runtime.context, inner, "advise", rate="inner")

    program.rates = [Rate("outer", 3, per=3600), Rate("inner", 1, per=3600)]
    async with program.open(create_agent(model, [expert]), context=lambda turn: turn, rate="outer") as alice:
        await result_of(alice, "hi")
        deltas = await deltas_of(alice, "call expert 1")
    assert deltas[-1]["text"] == "results: heard: advise; results: "
    assert [it.get("text") for it in deltas].count("heard: advise; ") == 1


# Rates


@on_asyncio
async def test_a_blocking_node_waits_for_the_rate_in_its_thread_until_an_abort(program):
    model, said, ended = FakeListChatModel(responses=["a", "b", "c"]), [], []

    def think(state):
        try:
            while True:
                said.append(model.invoke("go").text)
        finally:
            ended.append(True)

    program.rates = [Rate("model", 2, per=3600)]
    async with program.open(chain(MessagesState, think), rate="model") as alice:
        await alice.send("go")
        await until_state(alice, "waiting")
        await alice.abort()
        await until(lambda: ended)
    assert said == ["a", "b"]


@on_asyncio
async def test_a_request_that_would_wait_for_the_rate_with_the_loop_blocked_is_refused():
    model = FakeListChatModel(responses=["a", "b"])

    async def think(state):
        model.invoke("go")

    assert "await ainvoke" in await error_of(chain(MessagesState, think), rate="model")
    assert model.i == 0


@on_asyncio
async def test_a_request_that_its_node_gave_up_on_does_not_hold_up_the_turn_or_its_replay(program):
    model = FakeListChatModel(responses=["a"])

    async def think(state):
        await model.ainvoke("go")
        second = asyncio.create_task(model.ainvoke("go"))
        await until_state(program.hub.session("bot", "alice"), "waiting")
        second.cancel()

    def ask(state):
        return {"messages": [AIMessage(interrupt("well?"))]}

    program.rates = [Rate("model", 1, per=3600)]
    result, _ = await program.answering(chain(MessagesState, think, ask), "go", "fine", rate="model")
    assert result == "fine"


# Memory


@pytest.mark.parametrize("refused", ["fail 400", "fail 413"])
@on_asyncio
async def test_what_the_provider_refused_is_not_remembered(program, model, refused):
    @tool
    def poison(order: int) -> str:
        """Its result is refused."""
        return refused

    async with program.open(create_agent(model, [poison])) as alice:
        for message in refused, "call poison 1":
            assert (await alice.prompt(message)).outcome == "failed"
        assert (await result_of(alice, "well?")).startswith("heard: call poison 1 / well?")
    assert refused not in str(program.provider.requests[-1])


@pytest.mark.parametrize("wrapping", [None, "group", "cause"])
@on_asyncio
async def test_a_refusal_is_seen_through_what_wraps_it_and_keeps_its_class(program, model, wrapping):
    async def answer(state):
        try:
            return {"messages": [await model.ainvoke(state["messages"])]}
        except UnprocessableEntityError as error:
            if wrapping is None:
                raise
            raise (ExceptionGroup("", [error]) if wrapping == "group" else RuntimeError()) from error

    graph = StateGraph(MessagesState).add_node(answer).set_entry_point("answer").compile()
    async with program.open(graph) as alice:
        name = "RuntimeError" if wrapping == "cause" else "UnprocessableEntityError"
        assert f"failed with {name}" in (await alice.prompt("fail 422")).error.message
        assert await result_of(alice, "well?") == "heard: well?; results: "


@on_asyncio
async def test_a_bad_request_to_something_other_than_a_model_is_no_refusal(program):
    class SearchError(Exception):
        status_code = 400

    def search(state):
        if state["messages"][-1].text == "a":
            raise SearchError
        return {"messages": [AIMessage(" ".join(it.text for it in state["messages"]))]}

    graph = StateGraph(MessagesState).add_node(search).set_entry_point("search").compile()
    async with program.open(graph) as alice:
        assert (await alice.prompt("a")).outcome == "failed"
        assert await result_of(alice, "b") == "a b"


@pytest.mark.parametrize(("inner_is", "heard"), [("a node", "a inner b"), ("invoked", "a b")])
@on_asyncio
async def test_a_failed_subgraph_leaves_its_messages_only_if_they_are_its_parents(program, inner_is, heard):
    def note(state):
        return {"messages": ["inner"]} if state["messages"][-1].text == "a" else None

    def check(state):
        if state["messages"][-1].text == "inner":
            raise ValueError

    async def consult(state):
        return {"messages": (await inner.ainvoke(state))["messages"][-1:]}

    inner = chain(MessagesState, note, check, echo)
    async with program.open(as_subgraph(inner if inner_is == "a node" else consult)) as alice:
        assert [(await alice.prompt(it)).result for it in "ab"] == [None, heard]


@on_asyncio
async def test_a_chat_that_is_too_long_for_the_model_gets_shorter(program):
    def check(state):
        if len(state["messages"]) > 4:
            raise ContextOverflowError

    async with program.open(chain(MessagesState, check, echo), remember=2) as alice:
        assert [(await alice.prompt(it)).result for it in "abcd"] == ["a", "a b", None, "b d"]


class Counted(MessagesState):
    quotes: Annotated[list[Quote], operator.add]


def add_quote(state):
    if state["messages"][-1].text == "fail":
        raise ValueError
    return {"quotes": [Quote("a", len(state["quotes"]))]}


@on_asyncio
async def test_other_keys_of_the_state_last_from_one_completed_turn_to_the_next(durable_database, provider):
    program, graph = Program(durable_database, provider), chain(Counted, add_quote, echo)

    async def prompt(message, **options):
        async with program.open(graph, output=lambda it: [q.price for q in it["quotes"]], **options) as alice:
            return (await alice.prompt(message)).result

    assert [await prompt(it, remember=1) for it in ("a", "fail", "b", "c")] == [[0], None, [0, 1], [0, 1, 2]]
    assert await prompt("d", remember=0) == [0]


@on_asyncio
async def test_a_retry_undoes_nothing_that_a_later_turn_did(program, provider):
    class State(Counted):
        mood: str
        seen: Annotated[dict, operator.or_]

    def note(state):
        *_, earlier, last = [None, *state["messages"]]
        update = {"quotes": [Quote(last.text, 0)], "seen": {last.content: 1}}
        return update | (
            {"messages": [RemoveMessage(earlier.id)]} if last.text == "b" else {"mood": last.text}
        )

    def check(state):
        if provider.is_down:
            raise ConnectionError

    def output(state):
        said = [it.text for it in state["messages"]]
        return said, [it.shop for it in state["quotes"]], sorted(state["seen"]), state["mood"]

    def look(state):
        pass

    async with program.open(chain(State, check, note), output=output) as alice:
        await result_of(alice, "a")
        provider.is_down = True
        failed = await alice.prompt("b")
        provider.is_down = False
        await result_of(alice, "c")
        await program.result(await program.hub.retry(failed.submission_id))
    async with program.open(chain(State, look), output=output) as alice:
        assert await result_of(alice, "d") == [list("acbd"), list("acb"), list("abc"), "c"]


@on_asyncio
async def test_a_subgraph_with_its_own_memory_keeps_it_and_gets_its_input_after_any_restart(program):
    def quote_once(state):
        return add_quote(state) if state["messages"][-1].text == "one" else None

    inner = chain(Counted, quote_once, checkpointer=True)

    async def consult(state):
        inner_state = await inner.ainvoke({"messages": [state["messages"][-1].text]})
        return {"messages": [AIMessage(str([len(inner_state[key]) for key in ("messages", "quotes")]))]}

    graph = chain(MessagesState, consult)
    async with program.open(graph) as alice:
        assert await result_of(alice, "one") == "[1, 1]"
    assert await program.cut_everywhere(graph, "two") == "[2, 1]"


@on_asyncio
async def test_the_subgraphs_of_parallel_calls_do_not_pile_up_in_the_state(model):
    inner = chain(MessagesState, echo, checkpointer=True)

    @tool
    async def consult(order: int) -> str:
        """Ask another agent."""
        return (await inner.ainvoke({"messages": [str(order)]}))["messages"][-1].text

    ran = await run_turn(
        as_agent("bot", hand_built(model, ToolNode([consult]))), "call consult 1, call consult 2"
    )
    assert ran.result.endswith("results: 1 / 2") and list(ran.state["langgraph"]) == [""]


@on_asyncio
async def test_a_message_that_the_graph_removed_or_edited_stays_so(program):
    def tidy(state):
        *_, command = users = [it for it in state["messages"] if it.type == "human"]
        if command.text == "drop":
            return {"messages": [RemoveMessage(users[-2].id)]}
        return {"messages": [HumanMessage("edited", id=users[-2].id)]} if command.text == "edit" else None

    async with program.open(chain(MessagesState, tidy, echo), remember=3) as alice:
        results = [await result_of(alice, it) for it in ("a", "b", "drop", "c", "edit", "d", "e", "f")]
    assert results[3:] == [
        "a drop c",
        "drop edited edit",
        "drop edited edit d",
        "edited edit d e",
        "edit d e f",
    ]


def add_batches(messages, batches):
    return add_messages(messages, [message for batch in batches for message in batch])


@pytest.mark.parametrize("channel", [DeltaChannel(add_batches, snapshot_frequency=2), TranscriptChannel])
@on_asyncio
async def test_the_channels_that_save_space_are_remembered_too(program, channel):
    def ask(state):
        interrupt("well?")

    graph = chain(TypedDict("State", {"messages": Annotated[list, channel]}), ask, echo)
    await program.answering(graph, "one", True)
    assert (await program.answering(graph, "two", True))[0] == "one two"


@on_asyncio
async def test_a_deploy_may_change_remember_under_a_parked_turn(program):
    def ask(state):
        if state["messages"][-1].text == "ask":
            interrupt("well?")

    graph, long = chain(MessagesState, ask, echo), "x" * 200
    async with program.open(graph) as alice:
        await result_of(alice, long)
        receipt = await alice.send("ask")
        await until(program.hub.questions)
    async with program.open(graph, remember=0) as alice:
        await alice.answer(True)
        assert await program.result(receipt) == f"{long} ask"


@pytest.mark.parametrize("way", ["ask", Send("ask", {})], ids=["by an edge", "by a Send"])
@on_asyncio
async def test_a_turn_whose_node_a_deploy_removed_does_not_pass_for_completed(program, way):
    def ask(state):
        interrupt("well?")

    builder = StateGraph(MessagesState).add_node(ask).add_conditional_edges(START, lambda state: way)
    async with program.open(builder.compile()) as alice:
        receipt = await alice.send("hi")
        await until(program.hub.questions)
    async with program.open(chain(MessagesState, echo)) as alice:
        await alice.answer(True)
        settlement = await program.hub.wait(receipt.submission_id)
        assert settlement.outcome == "failed" and "the node 'ask'" in settlement.error.message
        assert await result_of(alice, "again") == "hi again"


@on_asyncio
async def test_a_class_that_a_deploy_removed_is_forgotten(program, caplog):
    class State(MessagesState):
        quotes: Annotated[list[Any], operator.add]

    async with program.open(chain(Counted, add_quote, echo)) as alice:
        await result_of(alice, "one")
    async with program.open(
        chain(State, echo), output=lambda it: [it["quotes"], len(it["messages"])]
    ) as alice:
        assert await result_of(alice, "two") == [[], 4]
    assert "forgets a value: a 'Quote' was stored" in caplog.text


# What is refused


@pytest.mark.parametrize(
    ("graph", "options", "cause"),
    [
        (StateGraph(MessagesState), {}, "must be compiled"),
        (chain(MessagesState, echo, interrupt_before=["echo"]), {}, "call interrupt"),
        (chain(MessagesState, echo), {"once": ["charge"]}, "'charge', which is in no ToolNode"),
        (chain(Search, echo), {}, "needs input="),
        (chain(Search, echo), {"input": {"item": "tea"}}, "input must be a function"),
        (chain(MessagesState, echo), {"context": "alice"}, "context must be a function"),
        (chain(MessagesState, echo), {"output": "answer"}, "output must be a function"),
        (chain(MessagesState, echo), {"types": Quote}, "types must be a list"),
    ],
)
def test_a_graph_that_cannot_be_run_is_refused_at_once(graph, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        as_agent("bot", graph, **options)


@on_asyncio
async def test_a_node_may_not_make_a_recorded_call():
    async def post(state, runtime: Runtime[Turn]):
        assert isinstance(runtime.context, Turn)
        await runtime.context.post("progress", "half way")

    assert "move it into a tool" in await error_of(chain(MessagesState, post), context=lambda turn: turn)


@on_asyncio
async def test_a_class_that_the_graph_does_not_mention_must_be_listed():
    class State(MessagesState):
        found: Any

    def find(state, runtime: Runtime):
        return {"found": runtime.context}

    graph, options = chain(State, find, echo), {"context": lambda turn: Quote("a", 1)}
    assert "pass types=[Quote]" in await error_of(graph, **options)
    assert (await run_turn(as_agent("bot", graph, types=[Quote], **options), "hi")).result == "hi"


@on_asyncio
async def test_a_result_that_cannot_be_stored_fails_the_turn_whatever_handles_the_tools_errors(
    model, provider
):
    @tool(response_format="content_and_artifact")
    async def plot(order: int):
        """Draw."""
        return "a chart", iter(())

    graph = hand_built(model, ToolNode([plot], handle_tool_errors=True))
    assert "must store a tuple_iterator" in await error_of(graph, "call plot 1")
    assert len(provider.requests) == 1


@on_asyncio
async def test_a_result_that_a_deploy_made_unreadable_is_not_taken_for_the_tools_error(
    model, tools, provider
):
    agent = as_agent("bot", hand_built(model, ToolNode(tools, handle_tool_errors=True)))
    stored = {"output": {"$": "Receipt", "value": {}}}
    ran = await run_turn(agent, "call charge 1", steps={"tool charge": stored})
    assert ran.outcome == "failed" and "no such class" in ran.error.message
    assert len(provider.requests) == 1


@on_asyncio
async def test_what_would_hang_or_break_a_promise_fails_with_its_cause(model, tools):
    narrow = hand_built(model, ToolNode(tools)).with_config(max_concurrency=1)
    assert "raise max_concurrency" in await error_of(narrow, "call look_up 1, call look_up 2")

    inner = chain(MessagesState, echo, interrupt_before=["echo"])

    async def consult(state):
        return await inner.ainvoke(state)

    assert "use interrupt()" in await error_of(chain(MessagesState, consult))


@on_asyncio
async def test_a_graph_that_never_ends_meets_its_recursion_limit(model):
    builder = StateGraph(MessagesState).add_node(echo).add_edge(START, "echo")
    graph = builder.add_conditional_edges("echo", lambda state: "echo", ["echo", END]).compile()
    assert "GraphRecursionError" in await error_of(graph.with_config(recursion_limit=3))
