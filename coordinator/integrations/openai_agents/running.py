"""Running the SDK's loop in a turn.

Each attempt starts that loop from the top, on copies whose requests, calls and guardrails are steps. The loop
pauses for an approval or a follow-up, and is resumed from the state that it left in memory. That state is
never stored: a replay comes to it again, with whatever prompt the agent has by then.
"""

import dataclasses
from collections.abc import Collection
from contextlib import AsyncExitStack
from typing import Any

import agents
import attrs
from agents import (
    FunctionTool,
    InputGuardrailTripwireTriggered,
    ItemHelpers,
    OutputGuardrailTripwireTriggered,
    RunConfig,
    RunHooks,
    Runner,
    RunResult,
    RunState,
    ToolApprovalItem,
    TResponseInputItem,
    UserError,
)

from coordinator_storage.values import Json, check_integer

from ... import Agent, CoordinatorError, InvalidInput, Route, StepFailed, Turn
from .. import _shared
from .._refusals import Outage
from .._shared import REMEMBERED_TURNS, Maker, Options
from .copies import Copies, check_agent
from .models import FOLLOW_UP, Requests
from .recording import Recording
from .transcript import Transcript, item_of
from .values import as_json

_FRAMEWORK = "openai_agents"
_MAX_TURNS = 10


def as_agent(
    name: str,
    agent: agents.Agent[Any],
    *,
    context: Maker | None = None,
    once: Collection[str] = (),
    remember: int = REMEMBERED_TURNS,
    ask_to: Route | None = None,
    rate: str | None = None,
    max_turns: int | None = _MAX_TURNS,
    run_config: RunConfig | None = None,
    **options: Any,
) -> Agent:
    """An `Agent` for `coordinator.aio.open_coordinator`, which answers each message with the SDK's agent.

    A turn's result is the final output, as JSON. No finished model request or tool call is made again after
    a crash, and a call that needs approval waits for `session.answer(True)` or `hub.answer(id, True)`.

    context: A function of the turn, plain or async, that makes a new context. It runs in each attempt.
    once: The names of the tools that a crash must not repeat. The model is told of a call that was cut short.
    remember: How many earlier turns the model sees.
    ask_to: Where approvals go, in place of the turn's `reply_to`. Then only `hub.answer` answers them.
    rate: The name of a `Rate`. Each model request waits for room in it, and a provider's 429 pauses it.
    max_turns: The most model requests in a turn, or `None`.
    run_config: As for the SDK's `Runner.run`.

    Other options, such as `timeout` and `debounce`, are those of `Agent`.
    """
    _shared.check_maker(context, "context")
    plan = _Plan(agent, Options(once, remember, ask_to, rate), max_turns, run_config)

    async def handler(turn: Turn) -> Json:
        _shared.require_asyncio("the OpenAI Agents SDK")
        messages = [item_of(turn.message)]
        note = [] if plan.is_guarded else messages
        with _shared.remembering_if_cancelled(turn, plan.options, _FRAMEWORK, lambda: note):
            made = await _shared.make(context, turn)
        return await plan.run(turn, messages, made)

    return Agent(name, handler, **options)


async def run(
    turn: Turn,
    agent: agents.Agent[Any],
    prompt: str | list[TResponseInputItem] | None = None,
    *,
    context: Any = None,
    once: Collection[str] = (),
    remember: int = REMEMBERED_TURNS,
    ask_to: Route | None = None,
    rate: str | None = None,
    max_turns: int | None = _MAX_TURNS,
    run_config: RunConfig | None = None,
) -> Json:
    """In a handler, answer `prompt`, or else the turn's message, and return the agent's final output as JSON.

    `context` is the context itself. The other options are those of `as_agent`.
    In a step or a tool, the run is no part of the chat: it has no memory, follow-ups or events.
    """
    _shared.require_asyncio("the OpenAI Agents SDK")
    plan = _Plan(agent, Options(once, remember, ask_to, rate).where_called(turn), max_turns, run_config)
    return await plan.run(turn, _items_of(turn, prompt), context)


@attrs.frozen
class _Plan:
    agent: agents.Agent[Any]
    options: Options
    max_turns: int | None
    config: RunConfig | None

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.agent, agents.Agent):
            raise InvalidInput(f"agent must be an agents.Agent, not {type(self.agent).__name__}")
        check_agent(self.agent, self.options.once)
        if self.max_turns is not None:
            check_integer(self.max_turns, "max_turns", least=1)
        if self.config is None:
            return
        if not isinstance(self.config, RunConfig):
            raise InvalidInput(f"run_config must be a RunConfig, not {type(self.config).__name__}")
        if self.config.sandbox is not None:
            raise InvalidInput(
                "run_config.sandbox cannot be made durable: a replay would repeat its commands"
            )
        if self.config.input_queue is not None:
            raise InvalidInput(
                "run_config.input_queue would be lost in a crash; send follow-ups to the session"
            )

    @property
    def is_guarded(self) -> bool:
        return bool(self.agent.input_guardrails or (self.config and self.config.input_guardrails))

    async def run(self, turn: Turn, messages: list[Json], context: Any) -> Json:
        async with AsyncExitStack() as stack:
            config = self.config or RunConfig()
            if self.config is None:
                stack.push_async_callback(config.model_provider.aclose)
            return await _Run(self, turn, context, config).finish(messages)


def _items_of(turn: Turn, prompt: object) -> list[Json]:
    if prompt is None:
        return [item_of(turn.message)]
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list) or not all(isinstance(item, dict) for item in prompt):
        raise InvalidInput("prompt must be a string, or a list of the Responses API's input items")
    return list(as_json(prompt))


def _without_id(item: dict[str, Json]) -> Json:
    return {name: value for name, value in item.items() if name != "id"}


class _Run(RunHooks[Any]):
    def __init__(self, plan: _Plan, turn: Turn, context: Any, config: RunConfig) -> None:
        self._options = plan.options
        self._is_guarded = plan.is_guarded
        self._turn = turn
        self._context = context
        self._transcript = Transcript()
        recording = Recording(turn, context)
        self._requests = Requests(recording, self._transcript, plan.max_turns, plan.options.rate)
        copies = Copies(recording, self._requests, plan.options.once, config)
        self._agent, self._config = copies.agent(plan.agent), copies.config
        self._guardrails = copies.guardrails

    async def finish(self, messages: list[Json]) -> Json:
        self._transcript.add_messages(messages)
        try:
            return await self._answer(messages)
        except BaseException as error:
            self._forget_what_has_not_passed(error)
            raise
        finally:
            _shared.remember(self._turn, self._options, _FRAMEWORK, self._transcript.items())

    def _forget_what_has_not_passed(self, error: BaseException) -> None:
        is_unjudged = self._guardrails.undecided or (
            self._is_guarded and self._transcript.has_unsent_messages
        )
        if isinstance(error, InputGuardrailTripwireTriggered) or is_unjudged:
            self._transcript.forget_newest_messages()
        elif isinstance(error, OutputGuardrailTripwireTriggered):
            self._transcript.forget_last_results()
        elif isinstance(error, StepFailed) and error.name == "model" and not error.matches(Outage):
            self._transcript.forget_what_is_unanswered()
        self._transcript.forget_answer()

    async def _answer(self, messages: list[Json]) -> Json:
        past = await _shared.recall(self._turn, self._options, _FRAMEWORK)
        if self._config.reasoning_item_id_policy == "omit":  # The SDK applies it only to a run's own items.
            past = [_without_id(it) if it.get("type") == "reasoning" else it for it in past]
        result = await self._go_on([*past, *messages, *await self._requests.take()], self._config)
        while result.interruptions or result.checkpoint_reason == FOLLOW_UP:
            state, config = result.to_state(), self._config
            for call in result.interruptions:
                await self._decide(state, call)
            if not result.interruptions:
                state.add_input(self._requests.follow_ups)
                if result.last_agent is not self._agent:  # As a turn of its own, it would have met these.
                    guardrails = [*self._agent.input_guardrails, *(config.input_guardrails or ())]
                    config = dataclasses.replace(config, input_guardrails=guardrails)
            result = await self._go_on(state, config)
        return as_json(result.final_output)

    async def _go_on(self, input: list[Json] | RunState[Any], config: RunConfig) -> RunResult:
        try:  # `Requests` counts the turns, because the SDK would count a pause for a follow-up too.
            result = await Runner.run(
                self._agent, input, context=self._context, max_turns=None, hooks=self, run_config=config
            )
        except Exception as error:
            if isinstance(error, UserError) and isinstance(error.__cause__, CoordinatorError):
                raise error.__cause__ from error.__cause__.__cause__  # The SDK wraps what a tool raises.
            if (failure := await self._requests.give_up(error)) is not None:
                raise failure from error
            raise
        self._transcript.find_results([item.raw_item for item in result.new_items])
        return result

    async def _decide(self, state: RunState[Any], call: ToolApprovalItem) -> None:
        name, arguments = call.qualified_name or "", _shared.arguments_of(call.arguments)
        if (denial := await _shared.ask_approval(self._turn, self._options, name, arguments)) is None:
            state.approve(call)
        else:
            state.reject(call, rejection_message=denial)

    async def on_tool_end(self, context: Any, agent: Any, tool: Any, result: Any) -> None:
        """If the turn is aborted during another call, nothing else tells of this one's result."""
        if isinstance(tool, FunctionTool):
            schema = None if isinstance(result, str) else tool.output_json_schema
            item = ItemHelpers.tool_call_output_item(context.tool_call, result, output_json_schema=schema)
            self._transcript.find_results([item])
