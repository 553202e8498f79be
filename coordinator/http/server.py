"""An HTTP server for our own app: h11 parses, and this joins it to trio and to ASGI.

An owner serves from inside a program that may have a server of its own, on either loop, and it must let go of
the database at once when it stops. No general server offers that through its public API: one takes the
process's signals, and another never returns while a client has stopped reading. Here every wait can be
cancelled, and a fault in one connection ends no other.
"""

import logging
import os
import signal
import socket
import weakref
from collections.abc import Sequence
from contextlib import suppress
from email.utils import formatdate
from http import HTTPStatus
from urllib.parse import unquote

import h11
import trio
from starlette.types import ASGIApp, Message, Receive, Send

from .http2 import PREFACE, Headers, Http2Connection

logger = logging.getLogger("coordinator.http")

_SILENCE_SECONDS = 60.0
"""For the head of the next request, for each part of its body, and for the client to take a write."""
_LAST_RESPONSES_SECONDS = 2.0
_LINGER_SECONDS = 2.0
_HEAD_BYTES = 64 * 2**10
_WRITE_BYTES = 2**20
_DISCONNECT: Message = {"type": "http.disconnect"}
_BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError, trio.TooSlowError)


_sockets: weakref.WeakSet[trio.socket.SocketType] = weakref.WeakSet()


def _let_go_in_child() -> None:
    """After its parent's death, a forked child would hold the port, and keep clients waiting for an answer.

    Each descriptor is replaced and not closed, since its socket will close that number again.
    """
    if descriptors := [it.fileno() for it in _sockets if it.fileno() >= 0]:
        with open(os.devnull) as nothing:
            for descriptor in descriptors:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)


class Server:
    """It takes over a listening socket, and closes it."""

    def __init__(self, app: ASGIApp, listener: socket.socket) -> None:
        self._app = app
        self._listener = trio.SocketListener(trio.socket.from_stdlib_socket(listener))
        _sockets.add(self._listener.socket)
        self._accepting = trio.CancelScope()
        self._serving = trio.CancelScope()
        self._idle: set[trio.CancelScope] = set()
        self._on_http2: set[Http2Connection] = set()

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        with self._serving:
            async with trio.open_nursery() as connections, self._listener:
                with self._accepting:
                    await trio.serve_listeners(self._serve, [self._listener], handler_nursery=connections)

    def stop(self) -> None:
        """Take no more requests. Responses that are under way have a moment to finish."""
        self._serving.relative_deadline = _LAST_RESPONSES_SECONDS
        for scope in (self._accepting, *self._idle):
            scope.cancel()
        for connection in self._on_http2:
            connection.stop()

    @trio.lowlevel.enable_ki_protection
    async def _serve(self, stream: trio.SocketStream) -> None:
        connection = _Connection(stream)
        _sockets.add(stream.socket)
        try:
            while not self._accepting.cancel_called:
                with trio.CancelScope() as idle:
                    self._idle.add(idle)
                    try:
                        request = await connection.read_head()
                    finally:
                        self._idle.remove(idle)
                if idle.cancelled_caught or request is None:
                    return
                if request.method == b"PRI" and request.http_version == b"2.0":
                    await self._serve_http2(stream, PREFACE + connection.unread)
                    return
                headers = list(request.headers)
                await self._respond(
                    request.method, request.target, headers, connection.receive, connection.send
                )
                if not await connection.finish():
                    return
        except* Exception:
            logger.warning("a connection failed", exc_info=True)

    async def _serve_http2(self, stream: trio.SocketStream, data: bytes) -> None:
        self._on_http2.add(connection := Http2Connection(stream, self._respond, _SILENCE_SECONDS))
        try:
            if self._accepting.cancel_called:
                connection.stop()
            await connection.run(data)
        finally:
            self._on_http2.remove(connection)

    async def _respond(
        self, method: bytes, target: bytes, headers: Headers, receive: Receive, send: Send
    ) -> None:
        try:
            await self._app(_scope_of(method, target, headers), receive, send)
        except* KeyboardInterrupt:  # It struck a task that the app had started, and is the host's to hear of.
            signal.raise_signal(signal.SIGINT)
        except* Exception:
            logger.warning("a request failed", exc_info=True)


def _scope_of(method: bytes, target: bytes, headers: Headers) -> Message:
    path, _, query = target.partition(b"?")
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "method": method.decode(),
        "scheme": "http",
        "path": unquote(path.decode("latin-1")),
        "raw_path": path,
        "query_string": query,
        "headers": headers,
    }


class _Connection:
    """Once it is broken, the app is told that its client has left, and what it sends is dropped."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream = stream
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=_HEAD_BYTES)
        self._is_broken = self._is_head_request = False
        self._unsent = b""
        """A response's head waits for its body, so that most responses are one write."""
        self._writing = trio.StrictFIFOLock()

    async def _next_event(self) -> object:
        try:
            if (event := self._http.next_event()) is h11.NEED_DATA:
                if self._http.they_are_waiting_for_100_continue:
                    await self._write(h11.InformationalResponse(status_code=100, headers=[]))
                with trio.fail_after(_SILENCE_SECONDS):
                    while (event := self._http.next_event()) is h11.NEED_DATA:
                        self._http.receive_data(await self._stream.receive_some())
            return event
        except h11.RemoteProtocolError as error:
            if self._http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
                self._start_response(
                    error.error_status_hint, [(b"content-length", b"0"), (b"connection", b"close")]
                )
                await self._write(h11.EndOfMessage())
        except _BROKEN:
            pass
        self._is_broken = True
        return None

    async def _write(self, *events: h11.Event) -> None:
        data = b"".join([self._unsent, *(self._http.send(event) or b"" for event in events)])
        self._unsent = b""
        try:
            for start in range(0, len(data), _WRITE_BYTES):
                with trio.fail_after(_SILENCE_SECONDS):
                    await self._stream.send_all(data[start : start + _WRITE_BYTES])
        except BaseException as error:  # After a cancellation too, nobody knows how much was sent.
            self._is_broken = True
            if not isinstance(error, _BROKEN):
                raise

    def _start_response(self, status: int, headers: Sequence[tuple[bytes, bytes]]) -> None:
        headers = [*headers, (b"date", formatdate(usegmt=True).encode())]
        response = h11.Response(status_code=status, headers=headers, reason=HTTPStatus(status).phrase)
        self._unsent = self._http.send(response) or b""

    @property
    def unread(self) -> bytes:
        return self._http.trailing_data[0]

    async def read_head(self) -> h11.Request | None:
        if not isinstance(event := await self._next_event(), h11.Request):
            return None
        self._is_head_request = event.method == b"HEAD"
        return event

    async def finish(self) -> bool:
        """After a response, say whether another request may follow."""
        if self._is_broken or self._http.our_state is h11.SEND_BODY:
            return False
        if self._http.their_state is h11.SEND_BODY:
            # Closing with its data unread would reset the connection, and the client might lose our answer.
            with trio.move_on_after(_LINGER_SECONDS), suppress(*_BROKEN):
                await self._stream.send_eof()
                while await self._stream.receive_some():
                    pass
        if self._http.our_state is not h11.DONE or self._http.their_state is not h11.DONE:
            return False
        self._http.start_next_cycle()
        return True

    # For the app

    async def receive(self) -> Message:
        if self._http.their_state is h11.SEND_BODY:
            if isinstance(event := await self._next_event(), h11.Data):
                return {"type": "http.request", "body": bytes(event.data), "more_body": True}
            return _DISCONNECT if event is None else {"type": "http.request"}
        with suppress(*_BROKEN):
            while data := await self._stream.receive_some():
                self._http.receive_data(data)  # The client's next request has come early.
                if len(self.unread) > _HEAD_BYTES:
                    await trio.sleep_forever()
        return _DISCONNECT

    async def send(self, message: Message) -> None:
        try:
            self._writing.acquire_nowait()
        except trio.WouldBlock:  # An event stream's ping has met an event.
            await self._writing.acquire()
        try:
            await self._send(message)
        finally:
            self._writing.release()

    async def _send(self, message: Message) -> None:
        if self._is_broken:
            await trio.lowlevel.checkpoint()
        elif message["type"] == "http.response.start":
            self._start_response(message["status"], message["headers"])
            if not any(name == b"content-length" for name, _ in message["headers"]):
                await self._write()
        else:
            body = b"" if self._is_head_request else message.get("body", b"")
            await self._write(h11.Data(body), *([] if message.get("more_body") else [h11.EndOfMessage()]))
