"""A watch as server-sent events."""

import math
from collections.abc import AsyncIterator
from contextlib import suppress

from sse_starlette import ServerSentEvent

from coordinator_storage.errors import Unavailable
from coordinator_storage.sessions.history import Entry

from ..protocol.records import EVENTS, to_ascii
from ..protocol.streaming import Events
from ..watching import Watch

_NAMES = {kind: name for name, kind in EVENTS.items()}


class EventStream(Events):
    """Only entries have ids, so that `Last-Event-ID` says where to go on: an offset, or else a time.

    A stream ends when the process's uvicorn is told to stop, which would wait for it. That must not end
    those of our own server, whose clients have nowhere else to go until we let go of the database.
    """

    def __init__(self, watch: Watch, *, by_offset: bool, is_on_own_server: bool) -> None:
        super().__init__(
            _encode(watch, by_offset),
            headers=None if by_offset else {"Last-Event-ID": str(watch._resume_at())},
            shutdown_grace_period=math.inf if is_on_own_server else 0,
        )


async def _encode(watch: Watch, by_offset: bool) -> AsyncIterator[ServerSentEvent]:
    with suppress(Unavailable):  # It is too late for a status. The client learns of it when it comes back.
        async for event in watch:
            id = None
            if isinstance(event, Entry):
                id = str(event.offset if by_offset else watch._resume_at())
            # In ASCII JSON, users' text holds nothing that any client could take for the end of a line.
            yield ServerSentEvent(to_ascii(event), event=_NAMES[type(event)], id=id, sep="\n")
