"""One HTTP/2 connection in the clear, for a client or a proxy that begins with it. h2 does the framing.

Flow control bounds memory both ways: a body is acknowledged only as the app reads it, and a response waits
for its client's window. Each wait for the client has a limit. Past it we give up the stream, or the whole
connection if it is the socket that takes nothing.

h2 sends nothing after a GOAWAY, whoever sent it. So ours goes last, when no request is under way, and tells
the client that whatever it has begun since was not run.
"""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from email.utils import formatdate
from functools import partial
from typing import TypeAlias

import trio
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from starlette.types import Message, Receive, Send

from coordinator_storage.loops import Signal

PREFACE = b"PRI * HTTP/2.0\r\n\r\n"
_FRAME_BYTES = 2**14
"""Every client takes a frame of this size."""

Headers: TypeAlias = list[tuple[bytes, bytes]]
Respond: TypeAlias = Callable[[bytes, bytes, Headers, Receive, Send], Awaitable[None]]
"""It is given a request's method, target and headers. It raises no error."""


class _Stream:
    def __init__(self, id: int, is_head_request: bool) -> None:
        self.id = id
        self.is_head_request = is_head_request
        self.unread = bytearray()
        self.unacknowledged = 0
        """What `unread` took of the windows, with its padding."""
        self.has_all_arrived = self.is_all_read = self.is_answered = self.is_gone = False
        self.changed = Signal()
        self.sending = trio.StrictFIFOLock()
        """An event stream's ping must not land inside an event that waits for the window."""


class Http2Connection:
    def __init__(self, socket: trio.SocketStream, respond: Respond, silence_seconds: float) -> None:
        self._socket = socket
        self._respond = respond
        self._silence_seconds = self._idle_seconds = silence_seconds
        self._h2 = H2Connection(H2Configuration(client_side=False))
        self._streams: dict[int, _Stream] = {}
        """Those that the app is serving."""
        self._reading = trio.CancelScope()
        self._may_send = Signal()
        """Notified when a window may have grown, or a stream has gone."""
        self._has_data, self._written = trio.Event(), trio.Event()
        """Both are for the writer's next round."""

    async def run(self, data: bytes) -> None:
        """`data` is all that has been read so far."""
        self._h2.initiate_connection()
        self._limit_idleness()
        async with trio.open_nursery() as writer:
            writer.start_soon(self._write)
            async with trio.open_nursery() as requests:
                with suppress(ProtocolError, trio.BrokenResourceError):  # h2 frames the GOAWAY of an error.
                    with self._reading:
                        await self._read(data, requests)
                    self._h2.close_connection()
                for stream in self._streams.values():
                    self._lose(stream)
            await self._flush()
            writer.cancel_scope.cancel()

    def stop(self) -> None:
        """End as soon as no request is under way."""
        self._idle_seconds = 0
        self._limit_idleness()

    def _limit_idleness(self) -> None:
        self._reading.deadline = math.inf if self._streams else trio.current_time() + self._idle_seconds

    async def _read(self, data: bytes, requests: trio.Nursery) -> None:
        while data:
            for event in self._h2.receive_data(data):
                if isinstance(event, events.ConnectionTerminated):
                    return
                self._take(event, requests)
            self._may_send.notify()
            await self._flush()  # Or a client that reads nothing could have us frame answers without end.
            data = await self._socket.receive_some()

    def _take(self, event: events.Event, requests: trio.Nursery) -> None:
        stream = self._streams.get(getattr(event, "stream_id", 0))
        if isinstance(event, events.RequestReceived):
            fields = dict(headers := [(bytes(name), bytes(value)) for name, value in event.headers])
            stream = self._streams[event.stream_id] = _Stream(event.stream_id, fields[b":method"] == b"HEAD")
            self._limit_idleness()
            requests.start_soon(self._serve, stream, fields, headers)
        elif stream is None:
            # The rest of a refused body. If we reset its stream, curl and httpx would not show the refusal.
            if isinstance(event, events.DataReceived):
                self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
        elif isinstance(event, events.StreamReset):
            self._lose(stream)
        elif isinstance(event, events.DataReceived):
            stream.unread += event.data
            stream.unacknowledged += event.flow_controlled_length
            stream.changed.notify()
        elif isinstance(event, events.StreamEnded):
            stream.has_all_arrived = True
            stream.changed.notify()

    @trio.lowlevel.enable_ki_protection
    async def _write(self) -> None:
        """One task writes, so that no stream's cancellation leaves half a frame."""
        with suppress(trio.BrokenResourceError, trio.TooSlowError):
            while True:
                await self._has_data.wait()
                written, self._has_data, self._written = self._written, trio.Event(), trio.Event()
                try:
                    with trio.fail_after(self._silence_seconds):
                        await self._socket.send_all(self._h2.data_to_send())
                finally:
                    written.set()
        self._written.set()  # For good.
        self._reading.cancel()

    async def _flush(self) -> None:
        """Return once what has been framed so far is written. So the streams take turns, a frame each."""
        self._has_data.set()
        await self._written.wait()

    # One request

    @trio.lowlevel.enable_ki_protection
    async def _serve(self, stream: _Stream, fields: dict[bytes, bytes], headers: Headers) -> None:
        plain = [header for header in headers if not header[0].startswith(b":")]
        if b":authority" in fields and b"host" not in fields:
            plain.append((b"host", fields[b":authority"]))
        receive, send = partial(self._receive, stream), partial(self._send, stream)
        await self._respond(fields[b":method"], fields.get(b":path", b""), plain, receive, send)
        if not stream.is_answered:
            self._reset(stream, ErrorCodes.INTERNAL_ERROR)
        self._take_body(stream)
        del self._streams[stream.id]
        self._limit_idleness()

    def _lose(self, stream: _Stream) -> None:
        stream.is_gone = True
        stream.changed.notify()
        self._may_send.notify()

    def _reset(self, stream: _Stream, code: ErrorCodes) -> None:
        if not stream.is_gone:
            self._h2.reset_stream(stream.id, code)
            self._has_data.set()
            self._lose(stream)

    async def _wait_for_client(self, stream: _Stream, signal: Signal, is_ready: Callable[[], object]) -> None:
        with trio.move_on_after(self._silence_seconds):
            while not (stream.is_gone or is_ready()):
                await signal.wait()
            return
        self._reset(stream, ErrorCodes.CANCEL)

    def _take_body(self, stream: _Stream) -> bytes:
        self._h2.acknowledge_received_data(stream.unacknowledged, stream.id)
        self._has_data.set()
        body, stream.unread, stream.unacknowledged = bytes(stream.unread), bytearray(), 0
        return body

    async def _receive(self, stream: _Stream) -> Message:
        await trio.lowlevel.checkpoint()
        if not stream.is_all_read:
            await self._wait_for_client(
                stream, stream.changed, lambda: stream.unacknowledged or stream.has_all_arrived
            )
            if not stream.is_gone:
                stream.is_all_read = stream.has_all_arrived
                body = self._take_body(stream)
                return {"type": "http.request", "body": body, "more_body": not stream.is_all_read}
        while not stream.is_gone:
            await stream.changed.wait()
        return {"type": "http.disconnect"}

    async def _send(self, stream: _Stream, message: Message) -> None:
        """What is sent to a client that has gone is dropped."""
        async with stream.sending:
            if not stream.is_head_request:
                await self._send_body(stream, memoryview(message.get("body", b"")))
            if stream.is_gone:
                return
            if message["type"] == "http.response.start":
                status, date = b"%d" % message["status"], formatdate(usegmt=True).encode()
                self._h2.send_headers(stream.id, [(b":status", status), *message["headers"], (b"date", date)])
            elif not message.get("more_body"):
                self._h2.end_stream(stream.id)
                stream.is_answered = True
            self._has_data.set()

    async def _send_body(self, stream: _Stream, body: memoryview) -> None:
        def room() -> int:
            return min(self._h2.local_flow_control_window(stream.id), _FRAME_BYTES)

        while body:
            await self._wait_for_client(stream, self._may_send, lambda: room() > 0)
            if stream.is_gone:
                return
            self._h2.send_data(stream.id, bytes(body[: (size := room())]))
            body = body[size:]
            await self._flush()
