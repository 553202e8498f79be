"""A model's requests as steps.

The SDK runs without streaming, and each of its requests is streamed inside a step. So a replay emits nothing.

A follow-up joins through a checkpoint: the model gives an empty response that pauses the run, and the
message is added to the run's state. That way it meets the input guardrails and the handoffs' filters.

With `ModelSettings.retry`, the SDK's policy must see the provider's own error, which only the attempt that
met it has. So what the policy then decided is recorded too, and a replay follows that in its place.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from agents import (
    ItemHelpers,
    MaxTurnsExceeded,
    Model,
    ModelBehaviorError,
    ModelProvider,
    ModelResponse,
    ModelSettings,
    Usage,
)
from openai.types.responses import Response

from coordinator_storage.values import Json

from ... import StepFailed
from .._inner import within_rate
from .._refusals import mark_if_outage, unmarking
from .._shared import emit_text
from .recording import Recording
from .transcript import Transcript, is_readable, item_of

FOLLOW_UP = "follow-up"

_FORWARDED = ("close", "get_default_model_settings", "get_live_input_mode", "get_retry_advice")
_FAILURES = ("error", "response.error", "response.failed", "response.incomplete")


class ResponseCutShort(ModelBehaviorError, ConnectionError):
    """The stream closed with no last event, which is an outage."""


class Requests:
    """Those of one run, by whichever of its agents. They are made one at a time."""

    def __init__(
        self, recording: Recording, transcript: Transcript, max_turns: int | None, rate: str | None
    ) -> None:
        self.follow_ups: list[Json] = []
        """What the run was paused for."""
        self._recording = recording
        self._turn = recording.turn
        self._transcript = transcript
        self._max_turns = max_turns
        self._rate = rate
        self._answered = 0
        self._failures = 0
        self._has_taken = False
        self._failure: StepFailed | None = None
        """Of the last try, while it is open whether the SDK will make another."""
        self._cause: Exception | None = None
        self._has_given_up = False

    def durable(self, model: Model) -> Model:
        """A twin, and no wrapper: the SDK takes default settings and a cache key from a model's class."""
        twin = object.__new__(type(model))
        vars(twin).update(vars(model), get_response=partial(self._get_response, model))
        vars(twin).update({name: getattr(model, name) for name in _FORWARDED})
        return twin

    async def take(self) -> list[Json]:
        """Once for each request. A message that the model could not read fails in a turn of its own."""
        self._has_taken = True
        if not self._recording.is_in_chat:
            return []
        items = [item_of(message) for message in await self._turn.take(is_readable)]
        self._transcript.add_messages(items)
        return items

    async def give_up(self, error: Exception) -> StepFailed | None:
        """The run has raised. If that is the provider's own error, return what a replay will raise."""
        if self._failure is None or error is not self._cause:
            return None
        await self._turn.step("retry model", _decision(False))
        return self._failure

    async def _get_response(
        self,
        model: Model,
        system_instructions: str | None,
        input: Any,
        model_settings: ModelSettings,
        *args: Any,
        **kwargs: Any,
    ) -> ModelResponse:
        self._transcript.find_results(input)
        if self._answered == self._max_turns:
            raise MaxTurnsExceeded(f"the agent has used up its max_turns={self._max_turns} model requests")
        if not self._has_taken and (items := await self.take()):
            self.follow_ups = items
            return ModelResponse([], Usage(), None, checkpoint_reason=FOLLOW_UP)

        async def request() -> Json:
            ask = partial(self._ask, model, system_instructions, input, model_settings, *args, **kwargs)
            try:
                return await within_rate(self._turn, self._rate, ask)
            except Exception as error:
                self._cause = error
                mark_if_outage(error)
                raise

        self._transcript.has_unsent_messages = False
        retries = model_settings.retry.max_retries if model_settings.retry else None
        response = _response_from(await self._step(request, retries or 0))
        self._answered, self._failures, self._has_taken = self._answered + 1, 0, False
        self._transcript.add_response(response.to_input_items())
        return response

    async def _step(self, request: Callable[[], Awaitable[Json]], retries: int) -> Json:
        while True:
            if self._failure is not None:
                decide = _decision(self._failures <= retries)  # The SDK counts anew after a restart.
                if self._has_given_up or not await self._turn.step("retry model", decide):
                    self._has_given_up = True
                    raise self._failure
                self._failure = None
            self._cause = None
            try:
                with unmarking():
                    return await self._turn.step("model", request)
            except StepFailed as failure:
                if not retries:
                    raise
                self._failure, self._failures = failure, self._failures + 1
            if self._cause is not None:
                raise self._cause

    async def _ask(self, model: Model, *args: Any, **kwargs: Any) -> Json:
        try:
            return await self._stream(model, *args, **kwargs)
        except NotImplementedError:  # A host's own model often has no streaming.
            response = await model.get_response(*args, **kwargs)
        for item in response.output:
            self._recording.show(emit_text, ItemHelpers.extract_text(item) or "")
        return _record_of(response.response_id, response.output, response.usage)

    async def _stream(self, model: Model, *args: Any, **kwargs: Any) -> Json:
        response, done, last = None, [], None
        async with AsyncExitStack() as stack:
            events = model.stream_response(*args, **kwargs)
            if isinstance(events, AsyncGenerator):
                stack.push_async_callback(events.aclose)
            async for event in events:
                last = event.type
                if event.type == "response.output_text.delta":
                    self._recording.show(emit_text, event.delta)
                elif event.type == "response.output_item.done":
                    done.append(event.item)
                elif event.type == "response.completed":
                    response = event.response
        if response is None:
            kind = ModelBehaviorError if last in _FAILURES else ResponseCutShort
            raise kind(f"the model's response ended before it was complete, with {last}")
        return _record_of(response.id, response.output or done, response.usage)


class DurableProvider(ModelProvider):
    """For the models that are given by name."""

    def __init__(self, provider: ModelProvider, requests: Requests) -> None:
        self._provider = provider
        self._requests = requests

    def get_model(self, model_name: str | None) -> Model:
        return self._requests.durable(self._provider.get_model(model_name))


def _decision(to_retry: bool) -> Callable[[], Awaitable[bool]]:
    async def decide() -> bool:
        return to_retry

    return decide


_COUNTS = ("input_tokens", "output_tokens", "total_tokens")
_DETAILS = ("input_tokens_details", "output_tokens_details")


def _dump(part: Any) -> Json:
    return part if isinstance(part, dict | None) else part.to_dict(mode="json", warnings=False)


def _record_of(id: str | None, output: list[Any], usage: Any) -> Json:
    """A `Response` also repeats the prompt and the tools, which are not worth storing for each request."""
    counts = {name: getattr(usage, name, None) or 0 for name in _COUNTS}
    details = {name: _dump(getattr(usage, name, None)) for name in _DETAILS}
    return {"id": id, "output": [_dump(item) for item in output], "usage": counts | details}


def _response_from(record: Json) -> ModelResponse:
    """Without validation, as the client reads it, since providers leave out fields and add their own."""
    response = Response.model_construct(**record)
    usage = Usage(requests=1, **{name: getattr(response.usage, name) for name in _COUNTS + _DETAILS})
    return ModelResponse(response.output, usage, response.id)
