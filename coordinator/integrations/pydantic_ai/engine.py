"""The coordinator as one of pydantic-ai's durable engines.

It is a capability that is given to each run, so the user's agent is not changed. The run starts from the
top in every attempt, and takes the same path because all that steers it is recorded: the model's responses,
the tools' results, approvals, and the verdicts of validators.
"""

from collections.abc import AsyncIterable, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from pydantic import ValidationError
from pydantic_ai import (
    DeferredToolRequests,
    DeferredToolResults,
    ModelRetry,
    RunContext,
    ToolDenied,
    durable_exec,
)
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.capabilities import (
    AbstractCapability,
    OutputContext,
    WrapModelRequestHandler,
    WrapOutputProcessHandler,
)
from pydantic_ai.messages import (
    AgentStreamEvent,
    ModelMessage,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ToolCallPart,
)
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.toolsets import AbstractToolset

from coordinator_storage.values import Json

from ... import ReplayMismatch, StaleAttempt
from .._shared import arguments_of, ask_approval, emit_text
from .messages import to_json
from .steps import Backend, current_run
from .toolsets import Recorded, Relay


class Durability(durable_exec.BaseDurabilityCapability[Any]):
    engine_spec = durable_exec.DurabilityEngineSpec(
        engine_name="session-coordinator",
        durable_unit_noun="step",
        durable_container_noun="turn",
        codec=durable_exec.JSON_CODEC,
        nondeterminism_error_types=(ReplayMismatch, StaleAttempt),
    )

    def __init__(self) -> None:
        super().__init__(name="agent", event_stream_handler=_emit_text)
        self._relay = Relay()
        self._models_met: list[Model] = []

    @property
    def in_durable_context(self) -> bool:
        return current_run.get(None) is not None

    def get_durable_operation_backend(self) -> Backend:
        return Backend()

    def get_default_conversation_id(self, run_id: str) -> str:
        return durable_exec.conversation_id_from_run_id(run_id)

    async def durable_sleep(self, seconds: float) -> None:
        await current_run.get().turn.sleep("model's delay", max(seconds, 0))

    # Tools

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        return super().for_agent(_WithOneToolset(agent, self._relay))

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        if (relay := super().get_wrapper_toolset(self._relay)) is None:
            raise RuntimeError("the engine was not bound to its agent")
        return Recorded(toolset, relay)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        run = current_run.get()
        approvals: dict[str, bool | ToolDenied] = {}
        for call in requests.approvals:
            arguments = arguments_of(call.args) if isinstance(call.args, str) else call.args_as_dict()
            denial = await ask_approval(run.turn, run.options, call.tool_name, arguments)
            approvals[call.tool_call_id] = True if denial is None else ToolDenied(denial)
        return requests.build_results(approvals=approvals) if approvals else None

    # Output

    async def wrap_output_process(
        self,
        ctx: RunContext[Any],
        *,
        output_context: OutputContext,
        output: Any,
        handler: WrapOutputProcessHandler,
    ) -> Any:
        """Output functions and validators act on the world and judge by it, as tools do."""
        if ctx.partial_output:
            return await handler(output)

        async def process() -> Json:
            nonlocal output
            try:
                output = await handler(output)
            except ModelRetry as retry:
                return {"retry": retry.message}
            except ValidationError as error:
                return {"retry": str(error)}
            return {"output": to_json(output)}

        given = output
        verdict = await current_run.get().step("output", process, ctx.tool_call_id)
        if "retry" in verdict:
            raise ModelRetry(verdict["retry"])
        # Our result is the JSON, but the user's hooks expect the object, so they get it if there is one.
        return output if output is not given or to_json(output) == verdict["output"] else verdict["output"]

    # Models. The engine refuses one that it was not told of, since another process could not build it.

    def _meet(self, model: object) -> None:
        if isinstance(model, Model) and not any(model is met for met in self._models_met):
            self._models_met.append(model)
            self.register_model(f"model {len(self._models_met)}", model)

    async def before_run(self, ctx: RunContext[Any]) -> None:
        self._meet(ctx.model)
        await super().before_run(ctx)

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: WrapModelRequestHandler
    ) -> ModelResponse:
        self._meet(request_context.model)
        return await super().wrap_model_request(ctx, request_context=request_context, handler=handler)

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._meet(request_context.model)
        return await super().before_model_request(ctx, request_context)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._meet(request_context.model)
        return await super().prepare_model_request(ctx, request_context)

    def get_wrapper_model(self, model: Model) -> Model | None:
        return None if _can_stream(model) else _AllAtOnce(model)


class _WithOneToolset(WrapperAgent[Any, Any]):
    def __init__(self, agent: AbstractAgent[Any, Any], toolset: AbstractToolset[Any]) -> None:
        super().__init__(agent)
        self._toolset = toolset

    @property
    def toolsets(self) -> Sequence[AbstractToolset[Any]]:
        return [self._toolset]


# Text


async def _emit_text(_: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
    run = current_run.get()
    async for event in events:
        match event:
            case (
                PartStartEvent(part=TextPart(content=text))
                | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
            ) if run.is_chat:
                emit_text(run.turn, text)


def _can_stream(model: Model) -> bool:
    if isinstance(model, WrapperModel):
        return _can_stream(model.wrapped)
    if isinstance(model, FallbackModel):
        return all(_can_stream(candidate) for candidate in model.models)
    if isinstance(model, FunctionModel):
        return model.stream_function is not None
    return type(model).request_stream is not Model.request_stream


class _AllAtOnce(WrapperModel):
    """Every request is streamed, so a model that cannot stream gives its response as one piece."""

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        response = await self.wrapped.request(messages, model_settings, model_request_parameters)
        _, parameters = self.wrapped.prepare_request(model_settings, model_request_parameters)
        # A real stream marks the calls of the framework's own tools, and the run relies on that.
        kinds = {tool.name: tool.tool_kind for tool in parameters.function_tools}
        kinds |= {tool.name: tool.tool_kind or "output" for tool in parameters.output_tools}
        response.parts = [
            ToolCallPart.narrow_type(part, tool_kind=kinds.get(part.tool_name))
            if isinstance(part, ToolCallPart)
            else part
            for part in response.parts
        ]
        yield CompletedStreamedResponse(response, model_request_parameters=parameters, replay_events=True)
