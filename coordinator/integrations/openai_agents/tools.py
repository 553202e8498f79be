"""A tool's calls as steps.

The step is around the tool's own error handler and timeout. So what they tell the model is recorded like any
result, and the handler cannot take one of the step's own errors for the tool's.
"""

import dataclasses
import json
from collections.abc import AsyncIterator
from copy import copy
from functools import partial
from typing import Any

from agents import (
    Agent,
    FunctionTool,
    ItemHelpers,
    Model,
    ModelResponse,
    RunConfig,
    RunContextWrapper,
    Runner,
    ToolErrorFormatterArgs,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolOriginType,
    ToolOutputGuardrail,
    ToolOutputGuardrailData,
    ToolTimeoutError,
    Usage,
)
from agents.tool import get_function_tool_origin, invoke_function_tool
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall

from coordinator_storage.values import Json

from ... import InvalidInput, ReplayMismatch, StaleAttempt
from .._inner import at_most_once
from .._shared import arguments_of, emit_tool_call, emit_tool_result
from .guardrails import Guardrails
from .recording import Recording, Work, value_of
from .values import Described, as_json, is_data, pack, unpack

_MARK = "_is_durable"


class Tools:
    def __init__(
        self, recording: Recording, guardrails: Guardrails, once: frozenset[str], config: RunConfig
    ) -> None:
        self._recording = recording
        self._guardrails = guardrails
        self._once = once
        self._config = config

    def durable(self, tool: FunctionTool) -> FunctionTool:
        if hasattr(tool, _MARK):
            return tool

        async def invoke(context: ToolContext[Any], arguments: str) -> Any:
            return await self._call(tool, context, arguments)

        twin = copy(tool)
        setattr(twin, _MARK, True)
        twin.on_invoke_tool, twin.timeout_seconds = invoke, None
        if callable(tool.needs_approval):
            twin.needs_approval = partial(self._needs_approval, tool)
        twin.tool_input_guardrails, twin.tool_output_guardrails = self._guardrails.of_tool(tool)
        if tool.output_json_schema is not None:
            twin.tool_output_guardrails.append(ToolOutputGuardrail(_let_errors_past_the_schema))
        return twin

    async def _call(self, tool: FunctionTool, context: ToolContext[Any], arguments: str) -> Any:
        recording, id, name = self._recording, context.tool_call_id, tool.qualified_name
        read = partial(_read_result, tool)

        async def surround(work: Work) -> Json:
            recording.show(emit_tool_call, id, name, arguments_of(arguments))
            is_once = self._once & {name, tool.name}
            record = await (at_most_once(recording.turn, name, work, ToolTimeoutError) if is_once else work())
            if not tool.tool_output_guardrails:  # Otherwise they say what watchers may see.
                recording.show(emit_tool_result, id, name, as_json(value_of(record, read)))
            return record

        work = partial(self._invoke, tool, context, arguments)
        return await recording.around(f"tool {name}", work, (id,), read, surround)

    async def _invoke(self, tool: FunctionTool, context: ToolContext[Any], arguments: str) -> Json:
        ours: list[BaseException] = []

        def notice(failure: ToolErrorFormatterArgs[Any]) -> Any:
            """A tool may make recorded calls, and these two errors of theirs must end the attempt."""
            if isinstance(failure.error, ReplayMismatch | StaleAttempt):
                ours.append(failure.error)
            return self._config.tool_error_formatter and self._config.tool_error_formatter(failure)

        # An agent that runs as a tool inherits this. With the durable one, it would take the follow-ups.
        context.run_config = dataclasses.replace(self._config, tool_error_formatter=notice)
        output = await invoke_function_tool(function_tool=tool, context=context, arguments=arguments)
        if ours:
            raise ours[0]
        origin = get_function_tool_origin(tool)
        if output is None and origin is not None and origin.type == ToolOriginType.AGENT_AS_TOOL:
            raise InvalidInput(
                f"agent {origin.agent_name!r} runs as a tool, and cannot wait for an approval there; "
                "hand off to it, or call it with run(turn, agent, prompt) in a function_tool"
            )
        return _record_of(tool, context, output)

    async def _needs_approval(
        self, tool: FunctionTool, context: RunContextWrapper[Any], arguments: dict[str, Any], id: str
    ) -> bool:
        """Recorded, or a policy that has changed its mind would run a call that was denied."""
        work = partial(_consult_policy, tool, context, arguments, id)
        return bool(await self._recording.step(f"{tool.qualified_name} needs approval", work, id, read=bool))


# Results


def _record_of(tool: FunctionTool, context: ToolContext[Any], output: object) -> Json:
    if type(output) is str:
        return output
    if packed := pack(output, getattr(tool, "__wrapped__", None), "return"):
        return packed
    if context.tool_call is None:
        return str(output)
    item = ItemHelpers.tool_call_output_item(
        context.tool_call, output, output_json_schema=tool.output_json_schema
    )
    if isinstance(shown := item["output"], str):
        return ["text", shown, as_json(output)] if is_data(output) else shown
    return ["parts", [{**part, "type": part["type"].removeprefix("input_")} for part in shown]]


def _read_result(tool: FunctionTool, record: Json) -> Any:
    match record:
        case ["parts", parts]:
            return parts
        case ["text", text, content]:
            described = Described(text)
            described.json = content
            return described
        case list():
            return unpack(record, getattr(tool, "__wrapped__", None), "return")
    return record


def _let_errors_past_the_schema(data: ToolOutputGuardrailData) -> ToolGuardrailFunctionOutput:
    """Only the SDK's own error texts are exempt from a tool's output schema, and a guardrail's rejections."""
    if isinstance(data.output, str) and not isinstance(arguments_of(data.output), dict):
        return ToolGuardrailFunctionOutput.reject_content(data.output)
    return ToolGuardrailFunctionOutput.allow()


# Approval


async def _consult_policy(
    tool: FunctionTool, context: RunContextWrapper[Any], arguments: dict[str, Any], id: str
) -> bool:
    """Have the SDK judge the call, in a run of its own in which a guardrail keeps the tool from running.

    It asks a person, whatever the policy says, if validation would change the arguments: "5000" for 5000,
    say. It can tell that only of an `on_invoke_tool` that it made, and the durable tool has ours.
    """
    policy: Any = tool.needs_approval
    trial = FunctionTool(
        "trial",
        "",
        {},
        tool.on_invoke_tool,
        strict_json_schema=False,
        needs_approval=lambda _, checked, __: policy(context, checked, id),
        tool_input_guardrails=[
            ToolInputGuardrail(lambda _: ToolGuardrailFunctionOutput.reject_content("no"))
        ],
    )
    call = ResponseFunctionToolCall(
        type="function_call", call_id=id, name="trial", arguments=json.dumps(arguments)
    )
    agent: Agent[Any] = Agent(
        "trial", model=_Calling(call), tools=[trial], tool_use_behavior="stop_on_first_tool"
    )
    return bool((await Runner.run(agent, "", run_config={"tracing_disabled": True})).interruptions)


class _Calling(Model):
    def __init__(self, call: ResponseFunctionToolCall) -> None:
        self._call = call

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        return ModelResponse([self._call], Usage(), None)

    def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        raise NotImplementedError
