"""How the server sends any stream of events."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.types import Receive, Scope, Send

from .records import PING_SECONDS

_SEND_TIMEOUT_SECONDS = 60.0


class Events(EventSourceResponse):
    media_type = "text/event-stream"

    def __init__(self, events: AsyncIterator[ServerSentEvent | str], **options: Any) -> None:
        super().__init__(events, sep="\n", ping=PING_SECONDS, send_timeout=_SEND_TIMEOUT_SECONDS, **options)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(TimeoutError):  # A client that is dropped for not reading resumes like any other.
            await super().__call__(scope, receive, send)
