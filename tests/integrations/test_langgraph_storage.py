"""What a graph's turn stores: that it is enough, how much it is, and that it can do no harm."""

import asyncio
import enum
import json
import sys
from collections import deque
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from hashlib import shake_128
from typing import Annotated, Generic, NamedTuple, TypeVar
from uuid import UUID

import pytest
import trio
from langchain.tools import tool
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, RemoveMessage, ToolMessage
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Overwrite, Send, interrupt
from pydantic import AfterValidator, BaseModel, Field, HttpUrl, RootModel, SecretStr

from coordinator import InvalidInput, Limits, ReplayMismatch
from coordinator.aio import open_coordinator
from coordinator.integrations.langgraph import as_agent
from coordinator.integrations.langgraph.classes import find_classes
from coordinator.integrations.langgraph.codec import Codec
from coordinator.integrations.langgraph.log import Log
from coordinator.integrations.langgraph.saver import Saver
from coordinator.testing import run_turn
from coordinator_sim import effect, sweep

from ..coordinator.aio.conftest import on_asyncio
from ..coordinator.api.rigs import result_of

T = TypeVar("T")


@on_asyncio
async def test_the_saver_passes_the_conformance_suite_on_the_log_of_a_turn():
    async def handler(turn):
        log, savers = Log(turn), []

        @checkpointer_test(name="turn")
        async def make_saver():
            savers.append(Saver(Codec(find_classes()), log.add))
            yield savers[-1]

        async def check():
            report = await validate(make_saver)
            await log.add({"result": {name: [it.passed, it.failures] for name, it in report.results.items()}})

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(check())
            records = log.read(lambda: None)
            while "result" not in (record := await anext(records)):
                savers[-1].apply(record)
            log.close()
        return record["result"]

    results = (await run_turn(handler, "check")).result
    required = "put", "put_writes", "get_tuple", "list", "delete_thread"
    assert {name: results[name] for name in required} == {name: [True, []] for name in required}


def test_no_simulated_crash_gives_a_question_the_answer_to_another():
    @task
    async def work(name):
        effect(name)
        await asyncio.sleep(1)
        return interrupt(name)

    @entrypoint()
    async def graph(text):
        return [interrupt("a"), interrupt("b"), *await asyncio.gather(work("c"), work("d")), interrupt("e")]

    async def scenario(world):
        alice = world.hub.session("bot", "alice")
        receipt = await alice.send("go")
        while (await world.hub.get(receipt.submission_id)).status != "settled":
            for question in await world.hub.questions():
                await world.hub.answer(question.id, question.data.upper())
            await trio.sleep(1)
        assert (await world.hub.wait(receipt.submission_id)).result == list("ABCDE")

    agents = [as_agent("bot", graph, max_attempts=100)]
    assert sweep(scenario, agents=agents, handlers="asyncio", seeds=range(8)).crashes > 0


# How much

MESSAGE_BYTES = 4000


def noise(seed):
    return shake_128(str(seed).encode()).hexdigest(MESSAGE_BYTES // 2)


async def bytes_stored(path, graph, messages):
    async with open_coordinator(path, agents=[as_agent("bot", graph, remember=1000)]) as hub:
        for message in messages:
            await result_of(hub.session("bot", "alice"), message)
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))


def answer(state):
    return {"messages": [AIMessage(noise(len(state["messages"])))]}


@tool
async def fetch(page: int) -> str:
    """Read a page."""
    return noise(page)


async def read_on(state):
    """Each `Send` carries the whole chat."""
    pages = len(state["messages"]) // 2
    if pages == int(state["messages"][0].text):
        return Command(goto=END)
    call = AIMessage("", tool_calls=[{"id": str(pages), "name": "fetch", "args": {"page": pages}}])
    return Command(update={"messages": [call]}, goto=Send("tools", {"messages": [*state["messages"], call]}))


@pytest.mark.parametrize("long", ["chat", "turn"])
@on_asyncio
async def test_storage_grows_in_step_with_the_length_of_a(tmp_path, long):
    builder = StateGraph(MessagesState)
    if long == "chat":
        builder.add_node(answer).add_edge(START, "answer")
    else:
        builder.add_node(read_on).add_node(ToolNode([fetch])).add_edge(START, "read_on").add_edge(
            "tools", "read_on"
        )
    sizes = [
        await bytes_stored(
            tmp_path / f"{n}.db", builder.compile(), ["go"] * n if long == "chat" else [str(n)]
        )
        for n in (1, 5, 13)
    ]
    early, late = (sizes[1] - sizes[0]) / 4, (sizes[2] - sizes[1]) / 8
    assert late < 1.3 * early and late < 8 * MESSAGE_BYTES


@on_asyncio
async def test_results_that_each_fit_the_limit_fit_when_they_come_together():
    @task
    async def read(page):
        return noise(page)

    @entrypoint()
    async def graph(text):
        return len(await asyncio.gather(*map(read, range(20))))

    limits = Limits(message_bytes=2**15)
    async with open_coordinator(":memory:", agents=[as_agent("bot", graph)], limits=limits) as hub:
        assert await result_of(hub.session("bot", "alice"), "go") == 20


# What


class Colour(enum.StrEnum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: int


@dataclass(frozen=True, slots=True)
class Line:
    ends: tuple[Point, Point]
    colours: set[Colour] = field(default_factory=set)


class Page(BaseModel, Generic[T]):
    items: list[T]
    doubled: Annotated[int, AfterValidator(lambda it: 2 * it)] = 0
    url: HttpUrl | None = Field(None, alias="link")
    secret: SecretStr | None = None


class Draft(AIMessage):
    version: int
    is_shown: bool = True


class Tags(RootModel[list[str]]):
    def __iter__(self):
        return iter(self.root)


CODEC = Codec(find_classes(Page[Line], Draft, Tags))
LINE = Line((Point(0, 1), Point(2, 3)), {Colour.RED})


@pytest.mark.parametrize(
    "value",
    [
        Page[Line](items=[LINE], doubled=1, link="https://example.com/"),
        {1: b"\xff", (2, 3): frozenset([2**70]), "$": deque([float("inf")], 3)},
        {"$": "Line", "value": "the user's own"},
        [datetime(2026, 1, 2), Decimal("1.10"), UUID(int=7), Document("text")],
        Command(update={"all": Overwrite([])}, goto=[Send("node", LINE, timeout=5)]),
        [AIMessage("", tool_calls=[{"id": "1", "name": "f", "args": {}}]), RemoveMessage("7")],
        ToolMessage("", tool_call_id="", artifact=0, status="error"),
        Draft("", version=0, is_shown=False),
        Tags(["new"]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_as_it_was(value):
    back = CODEC.decode(json.loads(json.dumps(CODEC.encode(value), allow_nan=False)))
    assert (back, repr(back)) == (value, repr(value))


def test_a_model_keeps_which_fields_were_set():
    assert CODEC.decode(CODEC.encode(Page(items=[]))).model_fields_set == {"items"}


def test_a_value_that_would_come_back_changed_is_refused():
    with pytest.raises(InvalidInput, match="SecretStr, which would not come back"):
        CODEC.encode(Page(items=[], secret="hush"))


def test_a_deploy_may_add_a_field_that_has_a_default():
    assert CODEC.decode({"$": "Line", "value": {"ends": []}}) == Line([])
    with pytest.raises(ReplayMismatch, match="has no ends"):
        CODEC.decode({"$": "Line", "value": {}})


@pytest.mark.parametrize("label", ["this", "this.s", "subprocess.Popen", "Popen", "BaseSettings"])
def test_a_label_means_nothing_unless_the_graph_has_that_class(label):
    with pytest.raises(ReplayMismatch, match="no such class"):
        CODEC.decode({"$": label, "value": {}})
    assert "this" not in sys.modules


@on_asyncio
async def test_nothing_stored_names_a_module(tmp_path):
    class State(MessagesState):
        page: Page[Line]

    builder = StateGraph(State).add_node("fill", lambda state: {"page": Page[Line](items=[LINE])})
    await bytes_stored(tmp_path / "bot.db", builder.add_edge(START, "fill").compile(), ["hello"])
    stored = (tmp_path / "bot.db").read_bytes()
    assert b"Page[Line]" in stored and b"HumanMessage" in stored
    assert b"langchain" not in stored and __name__.encode() not in stored
