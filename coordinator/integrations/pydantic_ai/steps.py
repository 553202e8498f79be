"""Each of the framework's durable operations as a step.

A step's identity is its name and JSON arguments, and then its order. Both must be the same in every attempt,
even after a deploy, so they hold no prompt and no model's name. A run makes its requests one at a time, so
order tells those apart. Tool calls overlap, and are told apart by their ids, which come from a recorded
response.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import attrs
from pydantic_ai import durable_exec
from pydantic_ai.durable_exec import DurableOperation, DurableOperationBackend
from pydantic_ai.exceptions import ModelRateLimitError
from pydantic_ai.messages import UserContent

from coordinator_storage.turns.inheriting import FAILURE_AS_RESULT
from coordinator_storage.values import Json

from ... import InvalidInput, ReplayMismatch, StepFailed, Turn
from .._inner import within_rate
from .._refusals import mark_if_outage, unmarking
from .._shared import Options, is_in_step, no_stand_in
from . import failures

current_run: ContextVar["Run"] = ContextVar("current_run")

_NAMER = durable_exec.JournalOperationNamer("agent")
_VALUE, _ERROR = "pydantic_ai", FAILURE_AS_RESULT


class StandIn(InvalidInput):
    """A step has returned what `run_turn` was given for it, and no record of ours."""

    def __init__(self, name: str, value: Json) -> None:
        super().__init__(no_stand_in(name))
        self.value = value


@attrs.define
class Run:
    """One attempt at a run of an agent."""

    turn: Turn
    options: Options
    id: str
    """The same in every attempt."""
    is_chat: bool
    """Otherwise a tool or a step has delegated to the agent, and what it says is not for the user."""
    unsent: list[str | Sequence[UserContent]] = attrs.Factory(list)
    """The prompt and follow-ups that no request has had. The user's hooks may not have passed them yet."""
    mismatch: ReplayMismatch | None = None
    """A hook may handle a tool's errors, but the run must not go on from this one."""

    @classmethod
    def begin(cls, turn: Turn, options: Options) -> "Run":
        if is_in_step(turn):
            return cls(turn, options, turn.idempotency_key, is_chat=False)
        return cls(turn, options, turn.submission_id, is_chat=current_run.get(None) is None)

    async def step(self, name: str, body: Callable[[], Awaitable[object]], *identity: Json) -> Json:
        if self.mismatch is not None:
            raise self.mismatch
        has_run, cause = False, None

        async def perform(*_: Json) -> Json:
            nonlocal has_run, cause
            has_run = True
            try:
                return {_VALUE: await body()}
            except Exception as error:
                # An error that a cancellation provoked must not be recorded.
                if self.turn.cancel_reason is not None:
                    raise
                if (record := failures.dump(error)) is None:
                    if name == "model":
                        mark_if_outage(error)
                    raise
                cause = error
                return {_ERROR: record}

        try:
            with unmarking():
                outcome = await self.turn.step(name, perform, *identity)
        except ReplayMismatch as mismatch:
            self.mismatch = mismatch
            raise
        except StepFailed as failure:
            if (error := failures.unmasked(failure)) is None:
                raise
            raise error from failure
        durable_exec.record_durable_unit(executed=has_run)
        if not isinstance(outcome, dict) or outcome.keys().isdisjoint((_VALUE, _ERROR)):
            raise StandIn(name, outcome)
        if _ERROR in outcome:
            raise failures.load(outcome[_ERROR]) from cause
        return outcome[_VALUE]


@contextmanager
def running(run: Run) -> Iterator[None]:
    token = current_run.set(run)
    try:
        with durable_exec.replay_scope():  # So a replayed request's cost is not reported again.
            yield
    finally:
        current_run.reset(token)


@attrs.frozen
class _Bound:
    operation: DurableOperation[Any, Any, Any]

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        run, operation, codec = current_run.get(), self.operation, self.operation.result_codec

        async def body() -> object:
            with durable_exec.durable_unit_scope():
                return codec.dump(await operation.handler(params))

        match operation.operation_id:
            case durable_exec.ModelRequestId():
                run.unsent.clear()
                request = partial(within_rate, run.turn, run.options.rate, body, ModelRateLimitError)
                payload = await run.step("model", request)
            case durable_exec.ToolsetCallToolId():
                payload = await run.step(f"tool {params.name}", body, params.ctx.tool_call_id)
            case durable_exec.ToolsetValidateToolArgumentsId():
                payload = await run.step(f"validate {params.name}", body, params.ctx.tool_call_id)
            case durable_exec.EventStreamHandlerId():
                return None  # Our handler wants only text, which it gets inside the model's step.
            case durable_exec.CapabilityOperationId(capability_id=capability, operation=name):
                # The hooks of parallel tool calls use the same operation at once.
                payload = await run.step(f"{capability}.{name}", body, params.run_context.tool_call_id)
            case other:
                payload = await run.step(_NAMER.operation_name(other), body)
        return codec.load(payload)


class Backend(DurableOperationBackend[None]):
    def bind(self, operation: DurableOperation[Any, Any, Any]) -> Any:
        return _Bound(operation)

    def config_for_tool(self, operation: Any, *, tool: object | None, tool_name: str) -> None:
        return None

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()
