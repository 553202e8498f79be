"""Our messages as pydantic-ai's prompts, and its messages as our notes.

A note holds the messages of one turn and nothing older, so storage grows in line with the chat. Any run of
notes must make a history that a provider accepts, however their turns ended. So each call in a note has its
result, and nothing stays that a provider or a hook may have refused, since every later turn would send it.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    SystemPromptPart,
    ToolCallPart,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
)
from pydantic_core import to_jsonable_python

from coordinator_storage.values import Json

from ... import InvalidInput, Message
from .._shared import UNFINISHED, converted, text_of


def to_json(value: object, **options: Any) -> Json:
    return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="null", **options)


# Prompts


def content_of(message: Message) -> list[UserContent]:
    """Its text, and then its attachments, each of which is the JSON of a `UserContent`."""
    content: list[UserContent] = [text_of(message)] if message.body or not message.attachments else []
    for number, attachment in enumerate(message.attachments):
        if (read := _read(attachment)) is None:
            raise InvalidInput(
                f"attachments[{number}] is not the JSON of a pydantic-ai UserContent, "
                'such as {"kind": "binary", "media_type": "image/png", "data": "<base64>"}'
            )
        content.append(read)
    return content


def _read(attachment: Json) -> UserContent | None:
    attachment = converted(
        attachment, lambda it: {"kind": "binary", "media_type": it.media_type, "data": it.base64}
    )
    if isinstance(attachment, dict) and "kind" not in attachment:  # It would pass for a cache point.
        return None
    # Only as part of a message is binary content read as base64.
    request = {"kind": "request", "parts": [{"part_kind": "user-prompt", "content": [attachment]}]}
    try:
        part = load([request])[0].parts[0]
    except ValueError:
        return None
    return part.content[0] if isinstance(part, UserPromptPart) else None


def prompt_of(message: Message) -> str | list[UserContent]:
    return content_of(message) if message.attachments else text_of(message)


def is_readable(message: Message) -> bool:
    """A follow-up that is not must fail in a turn of its own, and spare the one that is running."""
    return all(_read(attachment) is not None for attachment in message.attachments)


# Notes


def load(stored: list[Json]) -> list[ModelMessage]:
    return ModelMessagesTypeAdapter.validate_json(json.dumps(stored))


def dump(
    said: list[ModelMessage], unsent: Sequence[str | Sequence[UserContent]], keeps_unanswered: bool
) -> list[Json]:
    """A run that was cut short may or may not have put the `unsent` prompts in `said`."""
    # A request that failed leaves an empty response, and a suspended one would have to be resumed.
    kept = [it for it in said if it.parts and it.state != "suspended"]
    unanswered: list[ModelRequestPart] = []
    while (unsent or not keeps_unanswered) and kept and isinstance(last := kept[-1], ModelRequest):
        unanswered[:0] = (part for part in last.parts if not isinstance(part, UserPromptPart))
        kept.pop()
    if keeps_unanswered:
        kept.append(ModelRequest([*unanswered, *map(UserPromptPart, unsent)]))
    kept = _with_every_result(
        [
            _with_unique_calls(it) if isinstance(it, ModelResponse) else _without_instructions(it)
            for it in kept
        ]
    )
    stored: list[Json] = ModelMessagesTypeAdapter.dump_python([it for it in kept if it.parts], mode="json")
    return stored


def _with_unique_calls(response: ModelResponse) -> ModelResponse:
    """Calls that share an id fail the run, and a provider would refuse them in every later one."""
    first = {call.tool_call_id: call for call in reversed(response.tool_calls)}
    parts = [
        it for it in response.parts if not isinstance(it, ToolCallPart) or first.get(it.tool_call_id) is it
    ]
    return replace(response, parts=parts)


def _without_instructions(message: ModelRequest) -> ModelRequest:
    """Each turn gets those of the code that is deployed."""
    parts = [part for part in message.parts if not isinstance(part, SystemPromptPart)]
    return replace(message, parts=parts, instructions=None)


def _with_every_result(said: list[ModelMessage]) -> list[ModelMessage]:
    """Only the last response can lack any, since each earlier one was followed by a request."""
    for index, response in reversed(list(enumerate(said, 1))):
        if isinstance(response, ModelResponse):
            answered = {getattr(part, "tool_call_id", None) for it in said[index:] for part in it.parts}
            missing = [
                ToolReturnPart(call.tool_name, UNFINISHED, call.tool_call_id, outcome="interrupted")
                for call in response.tool_calls
                if call.tool_call_id not in answered
            ]
            return [*said[:index], ModelRequest(missing), *said[index:]]
    return said
