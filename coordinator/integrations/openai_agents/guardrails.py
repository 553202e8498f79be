"""Guardrails as steps. Many ask a model, so a replay would pay again, and might get another verdict."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable
from copy import copy
from functools import partial
from typing import Any, TypeVar

from agents import (
    FunctionTool,
    GuardrailFunctionOutput,
    InputGuardrail,
    OutputGuardrail,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolOutputGuardrail,
)

from coordinator_storage.values import Json

from .._shared import emit_tool_result
from .recording import Recording
from .values import as_json, is_data

G = TypeVar("G", InputGuardrail[Any], OutputGuardrail[Any], ToolInputGuardrail[Any], ToolOutputGuardrail[Any])


def _replaced(guardrail: G, function: Callable[..., Any]) -> G:
    twin = copy(guardrail)
    twin.name, twin.guardrail_function = guardrail.get_name(), function
    return twin


def _info_of(verdict: GuardrailFunctionOutput | ToolGuardrailFunctionOutput) -> Json:
    return as_json(verdict.output_info) if is_data(verdict.output_info) else str(verdict.output_info)


class Guardrails:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._uses: Counter[str] = Counter()
        self.undecided = 0
        """How many input guardrails have begun and given no verdict, as one that is cancelled never does."""

    def of_input(self, guardrails: Iterable[InputGuardrail[Any]] | None) -> list[InputGuardrail[Any]]:
        return [_replaced(it, partial(self._check, "input", it)) for it in guardrails or ()]

    def of_output(self, guardrails: Iterable[OutputGuardrail[Any]] | None) -> list[OutputGuardrail[Any]]:
        return [_replaced(it, partial(self._check, "output", it)) for it in guardrails or ()]

    def of_tool(
        self, tool: FunctionTool
    ) -> tuple[list[ToolInputGuardrail[Any]], list[ToolOutputGuardrail[Any]]]:
        before, after = tool.tool_input_guardrails or [], tool.tool_output_guardrails or []
        return (
            [_replaced(it, partial(self._check_call, it, False)) for it in before],
            [_replaced(it, partial(self._check_call, it, n == len(after))) for n, it in enumerate(after, 1)],
        )

    async def _check(
        self,
        side: str,
        guardrail: InputGuardrail[Any] | OutputGuardrail[Any],
        context: Any,
        agent: Any,
        value: Any,
    ) -> Any:
        async def work() -> Json:
            given = guardrail.guardrail_function(context, agent, value)
            verdict = await given if inspect.isawaitable(given) else given
            return [_info_of(verdict), bool(verdict.tripwire_triggered)]

        name = f"{side} guardrail {guardrail.get_name()}"
        self._uses[name] += 1  # Two of one name may run at once. The SDK starts them in order.
        self.undecided += side == "input"
        verdict = await self._recording.step(
            name, work, self._uses[name], read=lambda it: GuardrailFunctionOutput(*it)
        )
        self.undecided -= side == "input"
        return verdict

    async def _check_call(
        self, guardrail: ToolInputGuardrail[Any] | ToolOutputGuardrail[Any], is_last: bool, data: Any
    ) -> Any:
        id, tool = data.context.tool_call_id, data.context.qualified_tool_name

        async def work() -> Json:
            verdict = await guardrail.run(data)
            behavior = verdict.behavior
            if isinstance(guardrail, ToolOutputGuardrail) and behavior["type"] == "reject_content":
                self._recording.show(emit_tool_result, id, tool, behavior["message"])
            elif is_last and behavior["type"] == "allow":
                self._recording.show(emit_tool_result, id, tool, as_json(data.output))
            return [_info_of(verdict), behavior]

        name = f"tool guardrail {guardrail.get_name()}"
        return await self._recording.step(name, work, id, read=lambda it: ToolGuardrailFunctionOutput(*it))
