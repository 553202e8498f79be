"""`create_app` inside other programs."""

import json
import re
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import pytest
import trio
from fastapi import FastAPI
from fastapi.openapi.models import OpenAPI
from starlette.applications import Starlette
from starlette.testclient import TestClient

import coordinator.aio
import coordinator.http
from coordinator import Closed, InvalidInput, open_coordinator
from coordinator.http import create_app
from coordinator.http.openapi import describe
from coordinator.http.routes import ROUTES, find_route

from .bot import agents
from .servers import AUTHORIZATION, TOKEN

DOCS = Path(__file__).parents[3] / "docs"


def client_of(app):
    return httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://test", headers=AUTHORIZATION
    )


@pytest.mark.parametrize("framework", [Starlette, FastAPI])
def test_it_mounts_under_a_prefix(framework, loop):
    opener = open_coordinator if loop == "trio" else coordinator.aio.open_coordinator

    @asynccontextmanager
    async def lifespan(app):
        async with opener(":memory:", agents=agents) as hub:
            app.mount("/my api/v1", create_app(hub, token=TOKEN))
            yield

    with TestClient(framework(lifespan=lifespan), backend=loop) as client:
        assert client.get("/my api/v1/health").json() == {"status": "ok"}
        assert client.get("/my api/v1/metrics").json()["error"]["code"] == "unauthorized"
        client.headers.update(AUTHORIZATION)
        for session, id in [("a%2Fb%20%C3%A9/messages", "a/b é"), ("-/messages?id=a%0Ab", "a\nb")]:
            sent = client.post(f"/my api/v1/sessions/describe/{session}", json={"message": "x"})
            assert sent.headers["Location"].startswith("/my%20api/v1/submissions/")
            assert client.get(f"{sent.headers['Location']}/settlement").json()["result"]["session"][0] == id


@pytest.mark.parametrize("token", [None, "", " ", "a b", "a\n", "é", b"bytes"])
async def test_no_token_leaves_it_open(token):
    async with open_coordinator(":memory:", agents=agents) as hub:
        with pytest.raises(InvalidInput, match="non-empty string"):
            create_app(hub, token=token)


async def test_an_endless_body_is_read_only_up_to_the_limit():
    chunks = 0

    async def endless():
        nonlocal chunks
        while True:
            chunks += 1
            yield b" " * 100

    async with (
        open_coordinator(":memory:", agents=agents) as hub,
        client_of(create_app(hub, token=TOKEN, max_body_bytes=1000)) as client,
    ):
        assert (await client.post("/sessions/echo/a/messages", content=endless())).status_code == 413
    assert 11 <= chunks <= 13


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
async def test_a_body_with_too_many_arrays_is_refused_before_it_is_parsed(encoding):
    # It ends too early, which only a parser would notice.
    body = '{"key": "\\\\", "uid": "\\"∀", "message": {"body": "", "data": [' + '[],"[",{},' * 270_000
    async with (
        open_coordinator(":memory:", agents=agents) as hub,
        client_of(create_app(hub, token=TOKEN)) as client,
    ):
        response = await client.post("/sessions/echo/a/messages", content=body.encode(encoding))
    assert response.status_code == 413
    assert "arrays and objects" in response.json()["error"]["message"]


async def test_brackets_in_text_are_not_arrays_and_a_large_history_comes_back_whole():
    text = '\\"[{' * 300_000
    async with (
        open_coordinator(":memory:", agents=agents) as hub,
        client_of(create_app(hub, token=TOKEN)) as client,
    ):
        await client.post("/sessions/echo/a/prompt", json={"key": "\\", "message": text})
        input, settlement = (await client.get("/sessions/echo/a/history")).json()["entries"]
    assert input["data"]["body"] == settlement["data"]["result"] == text


async def test_a_stopped_coordinator_is_unavailable_on_every_kind_of_route():
    async with open_coordinator(":memory:", agents=agents) as hub:
        app = create_app(hub, token=TOKEN)
    async with client_of(app) as client:
        responses = [
            await client.get(path) for path in ("/health", "/sessions/echo/a/events", "/submissions/x")
        ]
        responses.append(await client.post("/sessions/echo/a/prompt", json={"message": "x"}))
    assert {(response.status_code, response.headers["Retry-After"]) for response in responses} == {(503, "1")}


async def test_an_unexpected_error_is_logged_and_not_shown(monkeypatch, caplog):
    async with (
        open_coordinator(":memory:", agents=agents) as hub,
        client_of(create_app(hub, token=TOKEN)) as client,
    ):
        monkeypatch.setattr(hub, "statistics", lambda: {}["secret"])
        response = await client.get("/metrics")
    assert (response.status_code, response.json()["error"]["code"]) == (500, "internal")
    assert "secret" in caplog.text
    assert "secret" not in response.text


async def test_an_error_at_the_moment_that_a_wait_runs_out_is_no_fault(monkeypatch, autojump_clock):
    async def stop_in_the_last_moment(submission_id):
        with trio.CancelScope(shield=True):
            await trio.sleep(5)
        raise Closed("it has stopped")

    async with (
        open_coordinator(":memory:", agents=agents) as hub,
        client_of(create_app(hub, token=TOKEN)) as client,
    ):
        id = (await hub.session("ask", "a").send("?")).submission_id
        monkeypatch.setattr(hub, "wait", stop_in_the_last_moment)
        for path, status in (f"/submissions/{id}/settlement", 204), (f"/submissions/{id}", 200):
            assert (await client.get(path, params={"wait": 5})).status_code == status
            assert (await client.get(path, params={"wait": 6})).status_code == 503


async def test_a_wait_of_no_time_gives_what_is_there_already(autojump_clock):
    async with (
        open_coordinator(":memory:", agents=agents) as hub,
        client_of(create_app(hub, token=TOKEN)) as client,
    ):

        async def status_of(path):
            return (await client.get(path, params={"wait": 0})).status_code

        settled = (await hub.session("echo", "a").prompt("x")).submission_id
        assert await status_of("/idle") == 200
        asking = (await hub.session("ask", "a").send("?")).submission_id
        for id, status in (settled, 200), (asking, 204), ("unknown", 404):
            assert await status_of(f"/submissions/{id}/settlement") == status


def scope_of(method, path):
    headers = [(b"authorization", f"Bearer {TOKEN}".encode())]
    return {"type": "http", "method": method, "path": path, "query_string": b"", "headers": headers}


@pytest.mark.parametrize(("method", "route"), [("POST", "prompt"), ("GET", "events")])
async def test_a_request_ends_when_its_client_leaves(method, route, autojump_clock):
    messages = [{"type": "http.request", "body": json.dumps({"message": "?"}).encode()}]

    async def receive():
        await trio.sleep(1)
        return messages.pop() if messages else {"type": "http.disconnect"}

    async def send(message):
        assert route == "events"

    async with open_coordinator(":memory:", agents=agents) as hub:
        with trio.fail_after(5):
            await create_app(hub, token=TOKEN)(scope_of(method, f"/sessions/ask/a/{route}"), receive, send)
        assert len(await hub.questions()) == (route == "prompt")


async def test_a_stream_whose_client_stops_reading_is_dropped(autojump_clock):
    messages = [{"type": "http.request"}]

    async def receive():
        return messages.pop() if messages else await trio.sleep_forever()

    async def send(message):
        if message["type"] == "http.response.body":
            await trio.sleep_forever()

    async with open_coordinator(":memory:", agents=agents) as hub:
        await hub.session("echo", "a").prompt("x")
        with trio.fail_after(100):
            await create_app(hub, token=TOKEN)(scope_of("GET", "/sessions/echo/a/events"), receive, send)
        assert trio.current_time() >= 60


async def test_a_refusal_finishes_on_a_server_whose_queue_of_unread_body_is_full(autojump_clock):
    queue, unread = trio.open_memory_channel(1)
    queue.send_nowait({"type": "http.request", "body": b"x", "more_body": True})
    statuses = []

    async def send(message):
        if message["type"] == "http.response.start":
            statuses.append(message["status"])
        else:
            await queue.send({"type": "http.disconnect"})  # As hypercorn does at a response's end.

    async with open_coordinator(":memory:", agents=agents) as hub:
        with trio.fail_after(1):
            await create_app(hub, token="another")(scope_of("POST", "/metrics"), unread.receive, send)
    assert statuses == [401]


def test_the_manuals_mount_survives_a_second_lifespan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = {}
    exec(re.findall(r"```python\n(.*?)```", (DOCS / "reference/http.md").read_text(), re.S)[-1], program)
    for text in "abc":
        with TestClient(program["app"], headers={"Authorization": f"Bearer {program['TOKEN']}"}) as client:
            response = client.post("/agents/sessions/chat/alice/prompt", json={"message": text})
            assert response.json()["result"] == text.upper()


def test_the_openapi_document_is_valid_and_is_that_of_the_routes():
    """After a change, run `python -m tests.coordinator.http.test_app`."""
    document = json.loads((DOCS / "openapi.json").read_text())
    assert document == describe(ROUTES)
    described = [(verb.upper(), path[1:]) for path, verbs in document["paths"].items() for verb in verbs]
    assert sorted(described) == sorted((operation.verb, operation.path) for operation in ROUTES)
    for verb, path in described:
        assert find_route(verb, path.split("/"))[0].path == path
    ids = [each["operationId"] for verbs in document["paths"].values() for each in verbs.values()]
    assert len(set(ids)) == len(ids)
    assert OpenAPI.model_validate(document).openapi == "3.1.0"


if __name__ == "__main__":
    document = describe(ROUTES)
    lines = ",\n".join(f"{json.dumps(path)}: {json.dumps(it)}" for path, it in document.pop("paths").items())
    (DOCS / "openapi.json").write_text(f'{json.dumps(document)[:-1]}, "paths": {{\n{lines}\n}}}}\n')
