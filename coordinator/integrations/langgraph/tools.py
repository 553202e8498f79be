"""Each call of a `ToolNode`'s tool as a step of the turn.

A replay must make every step again, and a resumed graph skips its finished nodes. So the graph does not make
these steps. It writes in the log that a call is coming, and whoever reads that makes the step: the step's
function then waits for the graph to hand it the work. A step that the resumed graph never comes to ends at
the graph's next checkpoint or pause.

An exception goes to the graph as it was raised, since error handlers and retry policies go by its class. The
step stays open for the next try, which so has the same idempotency key.

LangGraph numbers a node's interrupts and subgraphs in the order in which they come. If one of several calls
in a node were skipped, or overtaken, another would get its approval. So there each call runs as a task, which
has numbers of its own.
"""

import asyncio
import contextvars
import copy
import dataclasses
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import attrs
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.func import task
from langgraph.prebuilt import ToolNode, ToolRuntime

from coordinator_storage.values import Json, digest

from ... import InvalidInput, ReplayMismatch, StaleAttempt, StepFailed, StepInterrupted, Turn
from .._shared import INTERRUPTED, emit_tool_result
from .codec import Codec
from .guard import is_in_node, is_in_once_step
from .log import Log

running_calls: contextvars.ContextVar["ToolCalls"] = contextvars.ContextVar("running_calls")
"""It is set inside the graph."""

TASK_PREFIX = "tool call "

_UNSET = object()
_NO_RESULT = {"no result": True}
"""What a step stores if its tool gave none. A unit test may give `None` for a result."""


@attrs.frozen
class _NodeRun:
    has_one_call: bool
    taken: set[str] = attrs.Factory(set)
    """The keys that a further call may not have. A model may give two calls one id, and middleware may
    repeat a call whose result it does not like."""


_node_run: contextvars.ContextVar[_NodeRun] = contextvars.ContextVar("node_run")


@attrs.frozen
class _Request:
    work: Callable[[], Awaitable[object]]
    context: contextvars.Context
    failure: asyncio.Future[Exception]
    """It is cancelled when the graph stops waiting."""


@attrs.define
class _Call:
    id: str
    namespace: str
    """Of the graph whose node made it."""
    requests: asyncio.Queue[_Request | None] = attrs.Factory(asyncio.Queue)
    step: asyncio.Task[Json] = attrs.field(init=False)
    """Its result is `None` if the tool has given none, and the call may be made again."""


class ToolCalls:
    """`context` is the handler's."""

    def __init__(
        self, turn: Turn, log: Log, codec: Codec, once: frozenset[str], context: contextvars.Context
    ) -> None:
        self._turn = turn
        self._log = log
        self._codec = codec
        self._context = context
        self._calls: dict[str, _Call] = {}
        self.once = once
        self.nodes_with_tasks = 0

    # For the reader of the log

    def open(self, key: str, id: str, name: str, namespace: str) -> None:
        call = self._calls[key] = _Call(id, namespace)
        step = self._step(name, key, partial(self._serve, call, name in self.once))
        call.step = asyncio.create_task(step, context=self._context.copy())

    def expect_no_more(self, namespace: str = "") -> None:
        """That graph's nodes have ended, so none of their calls will be tried again. The root's hold all."""
        for call in self._calls.values():
            if namespace in ("", call.namespace) and not call.step.done():
                call.requests.put_nowait(None)

    def close(self, *, cancel: bool) -> list[asyncio.Task[Json]]:
        """The graph has stopped. Return the steps to wait for."""
        self.expect_no_more()
        steps = [call.step for call in self._calls.values() if not call.step.done()]
        for step in steps if cancel else ():
            step.cancel()
        return steps

    def results(self) -> dict[str, ToolMessage]:
        """By the id of the call, for a turn that ends before its graph has taken them in."""
        steps = {call.id: call.step for call in self._calls.values()}
        ended = {id: step.result() for id, step in steps.items() if step.done() and not step.cancelled()}
        outputs: dict[str, object] = {}
        for id, result in ended.items():
            with suppress(ReplayMismatch):  # The rest of the turn is still to be remembered.
                outputs[id] = result and self._output_of(id, None, result)
        return {id: output for id, output in outputs.items() if isinstance(output, ToolMessage)}

    # The step

    async def _step(self, name: str, key: str, serve: Callable[[str], Awaitable[Json]]) -> Json:
        try:
            result = await self._turn.step(f"tool {name}", serve, key, once=name in self.once)
        except StepInterrupted:
            return {"error": INTERRUPTED}
        except StepFailed as failure:
            return {"error": f"The call failed with {failure.type}: {failure.message}"}
        except Exception as error:  # It is not the tool's, so the graph must not handle it.
            self._log.fail(error)
            raise asyncio.CancelledError from error
        if result == _NO_RESULT:
            return None
        if isinstance(result, dict) and list(result) == ["output"]:
            return result
        return {"text": result if isinstance(result, str) else json.dumps(result)}

    async def _serve(self, call: _Call, is_once: bool, key: str) -> Json:
        while (request := await call.requests.get()) is not None:
            if request.failure.done():
                continue
            try:
                output = await self._work_on(request, is_once)
            except (StaleAttempt, ReplayMismatch):
                raise
            except Exception as error:
                if not request.failure.done():
                    request.failure.set_result(error)
                if isinstance(error, GraphBubbleUp):
                    break
                if is_once:
                    raise
            else:
                return self._stored(output)
        return _NO_RESULT

    async def _work_on(self, request: _Request, is_once: bool) -> object:
        """Run it inside this step, with whatever context variables the graph has set around the call."""
        context = contextvars.copy_context()
        for variable, value in request.context.items():
            if self._context.get(variable, _UNSET) is not value and variable is not is_in_node:
                context.run(variable.set, value)
        if is_once:
            context.run(is_in_once_step.set, True)
        work: asyncio.Task[object] = asyncio.create_task(_awaiting(request.work), context=context)
        request.failure.add_done_callback(lambda _: work.cancel())
        try:
            return await work
        except asyncio.CancelledError:
            if (step := asyncio.current_task()) is None or step.cancelling():
                raise
            raise RuntimeError("the call was cancelled, and may have taken effect") from None

    def _stored(self, output: object) -> Json:
        """A plain result is stored as its text, which is also what a unit test gives in its place."""
        if type(output) is ToolMessage and isinstance(output.content, str):
            plain = ToolMessage(output.content, tool_call_id=output.tool_call_id, name=output.name)
            if output == plain:
                return output.content
        try:
            return {"output": self._codec.encode(output)}
        except InvalidInput as error:
            self._log.fail(error)
            raise

    def _output_of(self, id: str, name: str | None, result: dict[str, Json]) -> object:
        if "output" in result:
            return self._codec.decode(result["output"])
        if "error" in result:
            return ToolMessage(result["error"], tool_call_id=id, name=name, status="error")
        return ToolMessage(result["text"], tool_call_id=id, name=name)

    # For the graph

    async def make(
        self, key: str, id: str, name: str, namespace: str, work: Callable[[], Awaitable[object]]
    ) -> object:
        request = _Request(work, contextvars.copy_context(), asyncio.get_running_loop().create_future())
        try:
            while True:
                call = self._calls.get(key)
                if call is None or (call.step.done() and call.step.result() is None):
                    await self._log.add({"tool": [key, id, name, namespace]})
                    call = self._calls[key]
                call.requests.put_nowait(request)
                ends: list[asyncio.Future[Any]] = [call.step, request.failure]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
                if request.failure.done():
                    raise request.failure.result()
                if (result := call.step.result()) is not None:
                    break
        finally:
            request.failure.cancel()
        if "error" in result:
            emit_tool_result(self._turn, id, name, result["error"])
        try:
            return self._output_of(id, name, result)
        except ReplayMismatch as error:  # If the graph handled it, the model would hear that the call failed.
            self._log.fail(error)
            raise


async def _awaiting(work: Callable[[], Awaitable[object]]) -> object:
    return await work()


# The copy of a node that makes such calls


def with_steps(node: ToolNode) -> ToolNode:
    """A node keeps its own bound methods. `deepcopy` binds them anew, and the memo keeps it from all else."""
    memo = {id(part): part for part in vars(node).values() if getattr(part, "__self__", None) is not node}
    memo[id(node.tools_by_name)] = {name: _as_step(tool) for name, tool in node.tools_by_name.items()}
    copied = copy.deepcopy(node, memo)
    vars(copied)["ainvoke"] = partial(_run_node, copied.ainvoke)
    return copied


def _as_step(tool: BaseTool) -> BaseTool:
    copied = tool.model_copy()
    vars(copied)["ainvoke"] = partial(_call, tool)
    return copied


def _has_one_call(input: Any) -> bool:
    if isinstance(input, dict) and "tool_call" in input:
        return True
    if isinstance(input, list) and input and isinstance(input[-1], dict):
        return len(input) == 1
    messages = input.get("messages") if isinstance(input, dict) else getattr(input, "messages", input)
    return isinstance(messages, list) and any(len(getattr(it, "tool_calls", ())) == 1 for it in messages[-1:])


async def _run_node(
    run: Callable[..., Awaitable[object]], input: Any, config: Any = None, **more: Any
) -> Any:
    calls = running_calls.get()
    _node_run.set(node := _NodeRun(_has_one_call(input)))
    calls.nodes_with_tasks += not node.has_one_call
    try:
        if 0 < ((config or {}).get("max_concurrency") or 0) <= calls.nodes_with_tasks:
            raise InvalidInput("a ToolNode with several calls needs room for them; raise max_concurrency")
        return await run(input, config, **more)
    finally:
        calls.nodes_with_tasks -= not node.has_one_call


async def _call(tool: BaseTool, input: Any, config: Any = None, **more: Any) -> object:
    if not (isinstance(input, dict) and input.get("type") == "tool_call" and config):
        return await tool.ainvoke(input, config, **more)
    calls, node = running_calls.get(), _node_run.get()
    node_namespace = config["configurable"]["checkpoint_ns"]
    identity = digest([node_namespace, input["id"], input["name"]])[:20]
    key = next(key for n in count() if (key := f"{identity} {n}") not in node.taken)

    async def call(config: RunnableConfig) -> object:
        arguments = {
            name: dataclasses.replace(value, config=config) if isinstance(value, ToolRuntime) else value
            for name, value in input["args"].items()
        }
        work = partial(tool.ainvoke, {**input, "args": arguments}, config, **more)
        return await calls.make(key, input["id"], tool.name, node_namespace.rpartition("|")[0], work)

    node.taken.add(key)
    try:
        output = await (call(config) if node.has_one_call else _in_a_task(key, call, config))
    finally:
        node.taken.remove(key)
    if tool.name not in calls.once:
        node.taken.add(key)
    return output


async def _in_a_task(name: str, call: Callable[[RunnableConfig], Awaitable[object]], outer: Any) -> object:
    """A task's id comes from its name as well as its number, so it can never be another call's."""

    async def run() -> object:
        config = get_config()
        try:
            return await call({**config, "metadata": {**outer["metadata"], **config["metadata"]}})
        except ParentCommand as raised:  # A task would swallow what a subgraph meant for the node.
            return {"parent": raised.args[0]}

    as_task: Any = task(name=TASK_PREFIX + name)
    output = await as_task(run)()
    if isinstance(output, dict):
        raise ParentCommand(dataclasses.replace(output["parent"], graph=outer["metadata"]["langgraph_node"]))
    return output
