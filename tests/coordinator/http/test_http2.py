"""HTTP/2 on our own server, as a client sees it on the wire."""

import socket
from collections import defaultdict
from contextlib import asynccontextmanager

import pytest
import trio
from h2 import events
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.settings import SettingCodes

from coordinator.http import server

WINDOW = 2**16 - 1
START = {"type": "http.response.start", "status": 200, "headers": []}


def part(body, more=True):
    return {"type": "http.response.body", "body": body, "more_body": more}


class App:
    """Each path is a method. `left` has the paths of the requests that were told that their client left."""

    def __init__(self):
        self.ended, self.left = [], []

    async def __call__(self, scope, receive, send):
        async def receive_and_note():
            if (message := await receive())["type"] == "http.disconnect":
                self.left.append(scope["path"])
            return message

        await getattr(self, scope["path"][1:])(receive_and_note, send)
        self.ended.append(scope["path"])

    async def echo(self, receive, send):
        body = b""
        while (message := await receive()).get("more_body"):
            body += message["body"]
        await send(START)
        await send(part(body + message.get("body", b""), more=False))

    async def refuse(self, receive, send):
        await send(START | {"status": 401, "headers": [(b"connection", b"close")]})
        await send(part(b"no", more=False))

    async def follow(self, receive, send):
        await send(START)
        while (await receive())["type"] != "http.disconnect":
            pass

    async def large(self, receive, send):
        await send(START)
        await send(part(b"x" * 2**24, more=False))

    async def ping(self, receive, send):
        await send(START)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send, part(b"e" * 3 * WINDOW))
            nursery.start_soon(send, part(b"p" * 3 * WINDOW))
        await send(part(b"", more=False))

    async def fail(self, receive, send):
        await send(START)
        raise KeyError


class Client:
    def __init__(self, stream, its_server, app):
        self.stream, self.server, self.app = stream, its_server, app
        self.h2 = H2Connection()
        self.h2.initiate_connection()
        self.events, self.bodies = [], defaultdict(bytearray)

    def open_windows(self):
        self.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 2**30})
        self.h2.increment_flow_control_window(2**30)

    async def flush(self):
        await self.stream.send_all(self.h2.data_to_send())

    async def request(self, path, *, has_body=False):
        headers = {":method": "POST", ":scheme": "http", ":authority": "test", ":path": path}
        self.h2.send_headers(id := self.h2.get_next_available_stream_id(), headers.items(), not has_body)
        await self.flush()
        return id

    async def upload(self, id, body):
        while body:
            while not (size := min(self.h2.local_flow_control_window(id), 2**14)):
                await self.read()
            self.h2.send_data(id, body[:size], end_stream=len(body) <= size)
            body = body[size:]
            await self.flush()

    async def read(self, *, acknowledge=True):
        data = await self.stream.receive_some()
        assert data, "the server has closed the connection"
        for event in self.h2.receive_data(data):
            self.events.append(event)
            if isinstance(event, events.DataReceived):
                self.bodies[event.stream_id] += event.data
                if acknowledge:
                    self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
        if answer := self.h2.data_to_send():
            await self.stream.send_all(answer)

    async def until(self, kind, id=None, **options):
        while True:
            for event in self.events:
                if isinstance(event, kind) and (id is None or event.stream_id == id):
                    return event
            await self.read(**options)

    async def body(self, id):
        await self.until(events.StreamEnded, id)
        return self.bodies[id]


@asynccontextmanager
async def connected():
    listener, app = socket.create_server(("127.0.0.1", 0)), App()
    address = listener.getsockname()
    async with trio.open_nursery() as nursery:
        nursery.start_soon((its_server := server.Server(app, listener)).run)
        with trio.fail_after(10):
            async with await trio.open_tcp_stream(*address) as stream:
                yield Client(stream, its_server, app)
        nursery.cancel_scope.cancel()


async def until(look):
    while not look():
        await trio.sleep(0.005)


async def test_bodies_of_several_windows_go_both_ways_on_streams_at_once():
    async with connected() as client:
        sent = {await client.request("/echo", has_body=True): bytes([n]) * 3 * WINDOW for n in range(4)}
        for id, body in reversed(sent.items()):
            await client.upload(id, body)
        assert {id: await client.body(id) for id in sent} == sent
        assert b"date" in dict((await client.until(events.ResponseReceived)).headers)


async def test_a_refusal_reaches_a_client_that_first_sends_all_of_its_body():
    async with connected() as client:
        await client.upload(id := await client.request("/refuse", has_body=True), b"x" * 5 * WINDOW)
        assert await client.body(id) == b"no"
        await client.upload(id := await client.request("/echo", has_body=True), b"y" * 2 * WINDOW)
        assert len(await client.body(id)) == 2 * WINDOW


async def test_a_ping_does_not_land_inside_an_event_that_waits_for_the_window():
    async with connected() as client:
        body = await client.body(await client.request("/ping"))
        assert (len(body), body.count(b"ep") + body.count(b"pe")) == (6 * WINDOW, 1)


async def test_large_answers_hold_up_no_other():
    async with connected() as client:
        client.open_windows()
        large = [await client.request("/large") for _ in range(8)]
        await client.until(events.DataReceived)
        await client.body(await client.request("/echo"))
        while max(sizes := [len(client.bodies[id]) for id in large]) < 2**21:
            await client.read()
        assert max(sizes) < 2 * min(sizes)


async def test_a_fault_of_the_app_is_an_error_of_its_stream_alone():
    async with connected() as client:
        reset = await client.until(events.StreamReset, await client.request("/fail"))
        assert reset.error_code == ErrorCodes.INTERNAL_ERROR
        assert await client.body(await client.request("/refuse")) == b"no"


@pytest.mark.parametrize("how", ["reset", "goaway", "close"])
async def test_requests_end_when_their_client_leaves(how):
    async with connected() as client:
        ids = [await client.request(path) for path in ("/follow", "/large")]
        await client.until(events.DataReceived, acknowledge=False)
        if how == "reset":
            for id in ids:
                client.h2.reset_stream(id)
        elif how == "goaway":
            client.h2.close_connection()
        await (client.stream.aclose() if how == "close" else client.flush())
        await until(lambda: len(client.app.ended) == 2)
        assert client.app.left == ["/follow"]


@pytest.mark.parametrize("path", ["/echo", "/large"], ids=["sends no body", "opens no window"])
async def test_a_silent_client_loses_its_stream_and_then_its_connection(path, monkeypatch):
    monkeypatch.setattr(server, "_SILENCE_SECONDS", 0.2)
    async with connected() as client:
        id = await client.request(path, has_body=path == "/echo")
        assert (await client.until(events.StreamReset, id, acknowledge=False)).error_code == ErrorCodes.CANCEL
        assert (await client.until(events.ConnectionTerminated)).error_code == ErrorCodes.NO_ERROR
        assert client.app.ended == [path]


async def test_a_client_that_reads_nothing_is_dropped(monkeypatch):
    monkeypatch.setattr(server, "_SILENCE_SECONDS", 0.2)
    async with connected() as client:
        client.open_windows()
        for path in ("/follow", "/large"):
            await client.request(path)
        await until(lambda: len(client.app.ended) == 2)
        assert client.app.left == ["/follow"]


async def test_a_server_that_stops_finishes_its_answers_and_says_which_requests_it_took():
    async with connected() as client:
        id = await client.request("/echo", has_body=True)
        client.h2.ping(b"12345678")
        await client.flush()
        await client.until(events.PingAckReceived)
        client.server.stop()
        await client.upload(id, b"last")
        goaway = await client.until(events.ConnectionTerminated)
        assert (client.bodies[id], goaway.error_code, goaway.last_stream_id) == (b"last", 0, id)


async def test_a_malformed_frame_is_answered_with_its_error():
    async with connected() as client:
        await client.body(await client.request("/echo"))
        await client.stream.send_all(bytes(9))  # Data for no stream.
        assert (await client.until(events.ConnectionTerminated)).error_code == ErrorCodes.PROTOCOL_ERROR
