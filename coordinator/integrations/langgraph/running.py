"""One run of a graph in a turn.

There are two sides. The *reader* is the handler's task. It goes through the log, and does for each record
what a replay must do again: it fills the saver, makes a tool's step, takes follow-ups, or asks. The *graph*
is a task that writes to the log. It starts where the log ends, and starts afresh after each pause.

| Record    | The graph has                                    | The reader                          |
|-----------|--------------------------------------------------|-------------------------------------|
| remember  | begun, with so many turns in mind                | recalls them, and takes follow-ups  |
| changes   | made a checkpoint, or finished a task            | gives that to the saver             |
| tool      | come to a call                                   | makes its step                      |
| request   | come to a model's request, under a rate          | makes the step that has its permit  |
| join      | the results of its calls, and more to do         | takes follow-ups                    |
| ask       | stopped at interrupts                            | asks them all                       |
| result    | ended                                            | returns                             |
"""

import asyncio
import contextvars
from collections.abc import Callable, Collection, Sequence
from contextlib import aclosing
from typing import Any

import attrs
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langgraph.types import Command

from coordinator_storage.values import Json

from ... import Agent, InvalidInput, Message, Route, StepFailed, Turn
from .._refusals import unmarking
from .._shared import (
    REMEMBERED_TURNS,
    Maker,
    Options,
    Upload,
    check_maker,
    converted,
    emit_text,
    is_in_step,
    make,
    remembering_if_cancelled,
    require_asyncio,
    text_of,
    will_remember,
)
from .classes import find_classes
from .codec import Codec, plain_json
from .events import ToolEvents
from .graphs import Graph, adapt, check_can_resume, check_takes_a_message, subgraph_with_messages
from .guard import OnceGuard, guarded, is_in_node
from .log import Log, Record
from .memory import KEY, Memory
from .permits import Permits
from .questions import ask_all
from .refusals import REFUSALS, Refusals
from .saver import Saver, is_lasting
from .tools import ToolCalls, running_calls


def as_agent(
    name: str,
    graph: Graph,
    *,
    context: Maker | None = None,
    input: Maker | None = None,
    output: Callable[[Any], object] | None = None,
    types: Collection[type] = (),
    once: Collection[str] = (),
    remember: int = REMEMBERED_TURNS,
    ask_to: Route | None = None,
    rate: str | None = None,
    **options: Any,
) -> Agent:
    """An `Agent` for `coordinator.aio.open_coordinator`, which runs a compiled graph or an `@entrypoint`.

    Each message goes into `messages`, and the turn's result is the last message's text. No finished node,
    task or call of a `ToolNode` runs again after a crash, and an `interrupt` waits for `session.answer`
    or `hub.answer`.

    context: A function of the turn, plain or async, that makes the graph's context. It runs in each attempt.
    input: Such a function for the graph's input, in place of the message.
    output: A function from the graph's output to the turn's result.
    types: The classes in the state that the graph's code does not mention.
    once: The names of the tools that a crash must not repeat. The model is told of a call that was cut short.
    remember: How many earlier turns the model sees.
    ask_to: Where interrupts go, in place of the turn's `reply_to`. Then only `hub.answer` answers them.
    rate: The name of a `Rate`. Each chat model request waits for room in it, and a 429 pauses it.

    Other options, such as `timeout` and `debounce`, are those of `Agent`.
    """
    check_maker(context, "context")
    check_maker(input, "input")
    plan = _plan(graph, output, types, Options(once, remember, ask_to, rate))
    if input is None:
        check_takes_a_message(graph)

    async def handler(turn: Turn) -> Json:
        require_asyncio("LangGraph")
        said = [_as_human(turn.message)] if plan.has_messages and input is None else []
        with remembering_if_cancelled(turn, plan.options, KEY, lambda: plan.codec.encode(said)):
            made = await make(input, turn), await make(context, guarded(turn))
        return await Run(turn, plan, *made).run()

    return Agent(name, handler, **options)


async def run(
    turn: Turn,
    graph: Graph,
    input: object = None,
    *,
    context: object = None,
    output: Callable[[Any], object] | None = None,
    types: Collection[type] = (),
    once: Collection[str] = (),
    remember: int = REMEMBERED_TURNS,
    ask_to: Route | None = None,
    rate: str | None = None,
) -> Json:
    """In a handler, run a compiled graph or an `@entrypoint` to its end, and return its result as JSON.

    `input`, or a string for its `messages`, replaces the turn's message, and then no follow-up joins.
    `context` is the context itself. The other options are those of `as_agent`.
    In a step or a tool, the run is no part of the chat: it has no memory, follow-ups or events of its own.
    """
    require_asyncio("LangGraph")
    plan = _plan(graph, output, types, Options(once, remember, ask_to, rate).where_called(turn))
    return await Run(turn, plan, input, guarded(turn) if context is turn else context).run()


def _plan(
    graph: Graph, output: Callable[[Any], object] | None, types: Collection[type], options: Options
) -> "Plan":
    if output is not None and not callable(output):
        raise InvalidInput(
            'output must be a function of the final state, such as lambda state: state["answer"]'
        )
    if not isinstance(types, Collection) or not all(isinstance(it, type) for it in types):
        raise InvalidInput("types must be a list of classes, such as types=[Order]")
    return Plan(adapt(graph, options.once), Codec(find_classes(graph, *types)), options, output)


@attrs.frozen
class Plan:
    """All that is the same for each turn."""

    graph: Graph
    codec: Codec
    options: Options
    output: Callable[[Any], object] | None

    @property
    def has_messages(self) -> bool:
        return "messages" in self.graph.channels


class Run:
    def __init__(self, turn: Turn, plan: Plan, input: object, context: object) -> None:
        if input is None:
            check_takes_a_message(plan.graph)
        self._turn = turn
        self._plan = plan
        self._input = (
            {"messages": [HumanMessage(input)]} if plan.has_messages and type(input) is str else input
        )
        self._context = context
        self._is_chat = not is_in_step(turn)
        self._takes_follow_ups = self._is_chat and plan.has_messages and input is None
        self._root = turn.session.key, ""
        self._variables = contextvars.copy_context()
        self._log = Log(turn)
        self._saver = Saver(plan.codec, self._log.add)
        self._calls = ToolCalls(turn, self._log, plan.codec, plan.options.once, self._variables)
        self._permits = Permits(turn, self._log, plan.options.rate, self._variables)
        self._refusals = Refusals()
        self._graph: asyncio.Task[None] | None = None
        self._memory: Memory | None = None
        self._seed: Json = None
        self._arrived = [_as_human(turn.message)] if plan.has_messages and input is None else []
        self._answers: dict[str, Json] = {}
        self._has_joined = False

    # The reader

    async def run(self) -> Json:
        try:
            with unmarking():
                result = await self._read()
        except BaseException as error:
            await self._stop(is_refused=isinstance(error, StepFailed) and error.matches(REFUSALS))
            raise
        await self._stop(is_refused=False)
        if self._memory is not None:
            places = [(self._root[0], it) for it in self._saver.namespaces() if is_lasting(it)]
            checkpoints = {place[1]: self._saver.newest(place) for place in places}
            if self._turn.retry_of:
                for place in places:
                    self._memory.rebase(place[1], self._saver.first(place), checkpoints[place[1]])
            self._memory.keep_checkpoints(checkpoints, self._plan.has_messages)
        return result

    async def _read(self) -> Json:
        async with aclosing(self._log.read(self._start)) as records:
            async for record in records:
                if "result" in record:
                    await self._end_steps()
                    return record["result"]
                await self._apply(record)
        raise AssertionError("a log has no end but a result or a failure")

    async def _apply(self, record: Record) -> None:
        if "changes" in record:
            self._saver.apply(record)
            for change in record["changes"]:
                if "checkpoint" in change:
                    self._calls.expect_no_more(change["at"][1])
        if "remember" in record:
            await self._recall(record["remember"])
            self._arrived += await self._take()
        elif "tool" in record:
            self._calls.open(*record["tool"])
        elif "request" in record:
            self._permits.open(record["request"])
        elif "join" in record and (messages := await self._take()):
            self._saver.join(self._root, self._plan.codec.encode(messages))
            self._has_joined = True
        elif "ask" in record:
            await self._end_steps()
            self._log.has_writer = False
            self._answers = await ask_all(self._turn, self._plan.options, record["ask"])

    async def _recall(self, turns: int) -> None:
        """Checkpoints refer to what was recalled, so the first attempt's `remember` stands."""
        options = attrs.evolve(self._plan.options, remember=turns)
        self._memory = await Memory.recall(self._turn, options, self._plan.codec)
        self._saver.assume([self._memory.messages, self._memory.checkpoints])
        for namespace, seed in self._memory.seeds(self._plan.has_messages).items():
            self._saver.seed((self._root[0], namespace), seed)
        self._seed = self._saver.newest(self._root)

    async def _take(self) -> list[HumanMessage]:
        return [*map(_as_human, await self._turn.take(_is_readable))] if self._takes_follow_ups else []

    async def _end_steps(self, *, cancel: bool = False) -> None:
        """The graph has stopped. Return once no step is left."""
        if steps := [*self._permits.cancel(), *self._calls.close(cancel=cancel)]:
            await asyncio.wait(steps)

    async def _stop(self, *, is_refused: bool) -> None:
        self._log.close()
        if self._graph is not None:
            self._graph.cancel()
        try:
            await self._end_steps(cancel=True)
            if self._graph is not None:
                await asyncio.wait([self._graph])
        finally:
            if self._plan.has_messages and will_remember(self._turn, self._plan.options):
                await self._keep_messages(is_refused)

    async def _keep_messages(self, is_refused: bool) -> None:
        memory = self._memory or await Memory.recall(self._turn, self._plan.options, self._plan.codec)
        newest = None if self._memory is None else self._saver.newest(self._root)
        if newest is None or newest["id"] == self._seed["id"] or newest["metadata"]["source"] == "input":
            messages = memory.messages + self._plan.codec.encode(self._arrived)
        else:
            messages = self._messages_so_far(self._plan.graph, "")
        if isinstance(messages, list) and is_refused:
            memory.keep_messages(memory.without_unanswered(messages), {})
        elif isinstance(messages, list):
            memory.keep_messages(messages, self._calls.results())

    def _messages_so_far(self, graph: Graph, namespace: str) -> Json:
        """With what unfinished subgraph nodes would have added, or the model would repeat their calls."""
        newest = self._saver.newest((self._root[0], namespace))
        own = messages = newest["channel_values"].get("messages", [])
        for child in self._saver.begun_from((self._root[0], namespace), newest["id"]):
            if (subgraph := subgraph_with_messages(graph, child)) is not None:
                inner = self._messages_so_far(subgraph, child)
                if isinstance(inner, list) and inner[: len(own)] == own:
                    messages = messages + inner[len(own) :]
        return messages

    # The graph

    def _start(self) -> None:
        self._graph = asyncio.create_task(self._go(), context=self._variables.copy())

    async def _go(self) -> None:
        running_calls.set(self._calls)
        is_in_node.set(True)
        try:
            if self._memory is None:
                await self._log.add({"remember": self._plan.options.remember})
            graph = self._plan.graph.copy({"checkpointer": self._saver})
            while not await self._advance(graph):
                pass
        except asyncio.CancelledError:
            self._log.fail(RuntimeError("the graph was cancelled from within"))
            raise
        except BaseException as error:
            self._log.fail(self._refusals.marked(error))

    def _next_input(self) -> Any:
        if (newest := self._saver.newest(self._root))["id"] != self._seed["id"]:
            check_can_resume(self._plan.graph, self._plan.codec.decode(newest["channel_values"]))
            return Command(resume=self._answers) if self._answers else None
        if self._input is not None:
            return self._input
        return {"messages": self._arrived} if self._plan.has_messages else text_of(self._turn.message)

    async def _advance(self, graph: Graph) -> bool:
        """Return `False` if it stopped for follow-ups, which it reads from its checkpoint when it goes on."""
        self._has_joined, output, is_first, is_done = False, None, True, False
        callbacks = [OnceGuard(self._plan.options.once), self._refusals, *self._permits.callbacks()]
        callbacks += [ToolEvents(self._turn)] if self._is_chat else []
        events: Any = graph.astream(
            self._next_input(),
            {"configurable": {"thread_id": self._root[0]}, "callbacks": callbacks},
            context=self._context,
            stream_mode=["checkpoints", "messages", "values"],
            output_keys=graph.output_channels,
            subgraphs=True,
            durability="sync",
        )
        async with aclosing(events):
            async for namespace, mode, data in events:
                if mode == "messages" and self._is_chat and isinstance(data[0], AIMessage):
                    emit_text(self._turn, str(data[0].text))
                elif mode == "values" and not namespace:
                    output = data
                elif mode == "checkpoints" and not namespace:
                    # The first one's tasks may have begun in an earlier attempt. Later ones wait for us.
                    if not is_first and self._is_before_a_request(data):
                        await self._log.add({"join": True})
                        if self._has_joined:
                            return False
                    is_first, is_done = False, not data["next"]
        if interrupts := self._saver.interrupts(self._root) if not is_done else []:
            await self._saver.write_held(ask=[[it.id, it.value, it.response_schema] for it in interrupts])
        elif is_done:
            await self._log.add({"result": plain_json(self._result_of(output), "the graph's result")})
        else:
            raise InvalidInput("a subgraph stopped at interrupt_before or interrupt_after; use interrupt()")
        return True

    def _is_before_a_request(self, event: dict[str, Any]) -> bool:
        """Whether the tools' results go back to nodes that have run in this turn, as in an agent's loop.

        If they lead on to the graph's end, nothing would read a follow-up.
        """
        if not (self._takes_follow_ups and event["next"] and event["metadata"]["source"] == "loop"):
            return False
        if not _has_all_results(event["values"].get("messages", ())):
            return False
        now, then = self._saver.newest(self._root)["versions_seen"], self._seed["versions_seen"]
        return all(now.get(node) != then.get(node) for node in event["next"])

    def _result_of(self, output: Any) -> object:
        if self._plan.output is not None:
            return self._plan.output(output)
        if not (self._plan.has_messages and isinstance(output, dict) and output.get("messages")):
            return output
        if output.get("structured_response") is not None:
            return output["structured_response"]
        last = output["messages"][-1]
        return str(last.text) if isinstance(last, BaseMessage) else last


def _has_all_results(messages: Sequence[object]) -> bool:
    """Whether every call has just got its result. A message between the two would be refused."""
    answered: set[str] = set()
    for message in reversed(messages):
        if not isinstance(message, ToolMessage):
            return bool(answered) and answered >= {it["id"] for it in getattr(message, "tool_calls", ())}
        answered.add(message.tool_call_id)
    return False


def _block_of(upload: Upload) -> Json:
    block = {"type": "image", "base64": upload.base64, "mime_type": upload.media_type}
    return (
        block
        if upload.media_type.startswith("image/")
        else block | {"type": "file", "filename": upload.filename}
    )


def _attachments_of(message: Message) -> list[Json]:
    return [converted(it, _block_of) for it in message.attachments]


def _is_readable(message: Message) -> bool:
    return all(isinstance(it, dict) and isinstance(it.get("type"), str) for it in _attachments_of(message))


def _as_human(message: Message) -> HumanMessage:
    if not _is_readable(message):
        raise InvalidInput(
            'an attachment must be a LangChain content block, such as {"type": "image", "url": ...}'
        )
    text = text_of(message)
    blocks: list[Any] = [*([{"type": "text", "text": text}] if text else []), *_attachments_of(message)]
    return HumanMessage(blocks if message.attachments else text, id=message.submission_id)
