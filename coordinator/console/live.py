"""A session's deltas as server-sent events. An entry only tells the page to read itself again."""

import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress

from starlette.responses import Response

from coordinator_storage.errors import CoordinatorError
from coordinator_storage.submissions.inputs import split_session_key
from coordinator_storage.values import Json

from ..hub import Coordinator
from ..protocol.streaming import Events
from ..records import Delta, Reset
from ..watching import Watch
from .wording import brief, legible


async def stream_session(hub: Coordinator, key: str, exits: AsyncExitStack) -> Response:
    watch = await exits.enter_async_context(hub.session(*split_session_key(key)).watch(draft=True))
    return Events(_events(watch))


async def _events(watch: Watch) -> AsyncIterator[str]:
    with suppress(CoordinatorError):
        async for event in watch:
            fields: dict[str, Json] = {"turn": event.submission_id}
            if isinstance(event, Delta):
                fields |= {"type": "delta", "step": event.step, **_shown(event.data)}
            elif isinstance(event, Reset):
                fields |= {"type": "reset", "step": event.step}
            else:
                fields["type"] = event.kind
            yield json.dumps(fields)  # In ASCII, users' text holds no line's end.


def _shown(data: Json) -> dict[str, str]:
    """Text runs on, as a string or as the frameworks' event. Anything else is a line of its own."""
    match data:
        case str(text) | {"type": "text", "text": str(text)}:
            return {"text": legible(text)}
        case {"type": "tool_call", "name": str(name), "arguments": arguments}:
            return {"aside": legible(f"{name} {brief(arguments)}")}
        case {"type": "tool_result", "name": str(name), "result": result}:
            return {"aside": legible(f"{name} → {brief(result)}")}
    return {"aside": legible(brief(data))}
