"""Every tool's call through the engine, whatever its toolset.

Left to itself, the engine records only the three kinds of toolset that it knows, refuses one that has no
`id`, and lets any other run unrecorded. That is for engines whose steps run in another process, and must
find the toolset there. Ours run in this one. So the engine is shown a single toolset, the relay, and the
agent's own are reached through it:

    run -> Recorded -> the engine's wrapper -> step -> Relay -> the agent's toolsets

The engine still does the encoding, of results, retries, approvals, and what a tool emits or enqueues.
Tools are listed, and servers connected to, anew in each attempt.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic_ai import FunctionToolset, ModelRetry, RunContext, ToolReturn, WrapperToolset
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool

from ... import InvalidInput
from .._inner import at_most_once
from .._shared import emit_tool_call, emit_tool_result
from .messages import to_json
from .steps import StandIn, current_run

Tools = dict[str, ToolsetTool[Any]]

_caller: ContextVar["Recorded"] = ContextVar("caller")


def _is_recorded(tool: ToolsetTool[Any]) -> bool:
    if tool.tool_def.durable is not False:
        return True
    if tool.tool_def.name in current_run.get().options.once:
        raise InvalidInput(f"tool {tool.tool_def.name!r} is in once, so it cannot have durable=False")
    return False


@dataclass
class Recorded(WrapperToolset[Any]):
    relay: AbstractToolset[Any]
    """The engine's wrapper around the relay."""
    listed: Tools = field(default_factory=dict)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        token = _caller.set(self)
        try:
            yield
        finally:
            _caller.reset(token)

    async def get_tools(self, ctx: RunContext[Any]) -> Tools:
        tools = await self.wrapped.get_tools(ctx)
        self.listed = {name: tool for name, tool in tools.items() if _is_recorded(tool)}
        with self._calling():  # They come back with their `args_validator`s recorded.
            return tools | await self.relay.get_tools(ctx)

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if not _is_recorded(tool):
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        try:
            with self._calling():
                return await self.relay.call_tool(name, tool_args, ctx, tool)
        except StandIn as stand_in:
            return stand_in.value


class Relay(FunctionToolset[Any]):
    def __init__(self) -> None:
        super().__init__(id="coordinator relay")

    async def get_tools(self, ctx: RunContext[Any]) -> Tools:
        return _caller.get().listed

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        run, toolset, id = current_run.get(), _caller.get().wrapped, ctx.tool_call_id or ""
        plain = partial(toolset.call_tool, name, tool_args, ctx, tool)
        call = partial(at_most_once, run.turn, name, plain) if name in run.options.once else plain
        if not run.is_chat:
            return await call()
        emit_tool_call(run.turn, id, name, to_json(tool_args, fallback=str))
        try:
            result = await call()
        except (ModelRetry, ToolFailed) as error:
            emit_tool_result(run.turn, id, name, error.message)
            raise
        if isinstance(result, Iterator):  # It is encoded twice.
            result = list(result)
        shown = result.return_value if isinstance(result, ToolReturn) else result
        emit_tool_result(run.turn, id, name, to_json(shown, fallback=str))
        return result
