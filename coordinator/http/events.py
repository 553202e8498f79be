"""A session's watch as server-sent events."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress

from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.types import Receive, Scope, Send

from .. import Delta, Entry, Reset
from .responses import to_text

_SEND_TIMEOUT_SECONDS = 60.0


class EventStream(EventSourceResponse):
    def __init__(self, events: AsyncIterable[Entry | Delta | Reset]) -> None:
        super().__init__(_encode(events), sep="\n", send_timeout=_SEND_TIMEOUT_SECONDS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(TimeoutError):  # A client that is dropped for not reading resumes like any other.
            await super().__call__(scope, receive, send)


async def _encode(events: AsyncIterable[Entry | Delta | Reset]) -> AsyncIterator[ServerSentEvent]:
    """Only entries have ids, so that `Last-Event-ID` is always an offset."""
    async for event in events:
        # In ASCII JSON, users' text holds nothing that any client could take for the end of a line.
        data = to_text(event, ascii_only=True)
        if isinstance(event, Entry):
            yield ServerSentEvent(data, event="entry", id=str(event.offset), sep="\n")
        else:
            yield ServerSentEvent(data, event="delta" if isinstance(event, Delta) else "reset", sep="\n")
