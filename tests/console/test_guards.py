"""Who is let in, what is refused, and how the console is reached under each kind of hub."""

import re
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.routing import Mount

import coordinator
from coordinator import Limits, open_coordinator
from coordinator.console.actions import ACTIONS
from coordinator.console.app import Console
from coordinator.console.pages import PAGES
from coordinator.console.standalone import Standalone
from coordinator.console.wording import address
from coordinator.http import create_app
from coordinator.http.access import Gate
from coordinator.http.app import App
from coordinator_storage.environment import Environment

from .scene import AGENT, TOKEN, Scene, client_of, signed_in, words_of


@asynccontextmanager
async def open_hub(**options):
    async with open_coordinator(":memory:", **Scene().options, **options) as hub:
        await hub.session(AGENT, "alice").prompt("a secret")
        yield hub


async def test_nothing_is_read_or_done_without_signing_in():
    async with open_hub() as hub, client_of(create_app(hub, token=TOKEN)) as client:
        query = {"key": hub.session(AGENT, "alice").key, "id": "x"}
        for name in *PAGES, "events":
            assert "alice" not in words_of(await client.get(name, params=query), 401)
        for name in ACTIONS:
            response = await client.post(name, params=query, data={"confirmed": "yes", "message": "hi"})
            assert response.status_code == 401
        assert len(await hub.session(AGENT, "alice").history()) == 2


async def test_a_cookie_ends_with_its_time_or_its_token_and_opens_no_route_of_the_api(monkeypatch):
    async with open_hub() as hub, signed_in(hub) as client:
        ((name, value),) = client.cookies.items()
        assert (await client.get("http://127.0.0.1/questions")).status_code == 401

        async def status(token, value):
            async with client_of(create_app(hub, token=token)) as other:
                return (await other.get("", headers={"Cookie": f"{name}={value}".encode()})).status_code

        assert await status(TOKEN, value) == 200
        assert [await status(TOKEN, it) for it in ("9" + value, TOKEN, "", "é.é")] == [401] * 4
        assert await status("changed", value) == 401
        monkeypatch.setattr(Environment, "now_ms", lambda _: int(value.partition(".")[0]))
        assert await status(TOKEN, value) == 401


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Origin": "null"},
        {"Origin": "http://["},
        {"Origin": "http://127.0.0.1:81"},
        {"Origin": "http://127.0.0.1", "Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
    ids=str,
)
async def test_an_action_from_another_origin_is_refused(headers):
    async with open_hub() as hub, signed_in(hub) as client:
        del client.headers["Origin"]
        for name in *ACTIONS, "sign-in", "sign-out":
            path = address(name, key=hub.session(AGENT, "alice").key)
            assert (await client.post(path, data={"confirmed": "yes"}, headers=headers)).status_code == 403
        assert len(await hub.sessions()) == 1


async def test_without_its_script_an_erasure_still_asks_first_and_never_follows_a_link():
    async with open_hub() as hub, signed_in(hub) as client:
        path = address("erase", key=hub.session(AGENT, "alice").key)
        assert (await client.get(f"{path}&confirmed=yes")).status_code == 405
        assert "cannot be undone" in words_of(await client.post(path), 428)
        assert len(await hub.sessions()) == 1
        assert "Erased" in words_of(await client.post(path, data={"confirmed": "yes"}))
        assert await hub.sessions() == []


async def test_without_its_script_a_form_that_is_sent_again_acts_once():
    def key_in(page):
        return re.search(r'name="once" value="([^"]+)"', page.text)[1]

    async with open_hub() as hub, signed_in(hub) as client:
        session = hub.session(AGENT, "alice")
        keys = [key_in(await client.get(address("session", key=session.key))) for _ in range(2)]
        for text, key in ("yes", keys[0]), ("yes", keys[0]), ("no", keys[0]), ("yes", keys[1]):
            words_of(await client.post(address("send", key=session.key), data={"message": text, "once": key}))
        await hub.wait_idle()
        inputs = await session.history(kinds=["input"])
        assert [entry.data["body"] for entry in inputs] == ["a secret", "yes", "no", "yes"]

        erase = address("erase", key=session.key)
        confirmation = {"confirmed": "yes", "once": key_in(await client.post(erase))}
        words_of(await client.post(erase, data=confirmation))
        await session.prompt("back again")
        words_of(await client.post(erase, data=confirmation))
        assert len(await session.history(kinds=["input"])) == 1


async def test_signing_in_leads_only_to_the_consoles_own_pages_under_any_mount():
    async with open_hub() as hub:
        app = Starlette(routes=[Mount("/agents", create_app(hub, token=TOKEN))])
        async with client_of(app, "/agents") as client:
            for then, expected in {
                "inbox?skip=1": "./inbox?skip=1",
                "//example.org": "./",
                "erase": "./",
            }.items():
                response = await client.post(address("sign-in", then=then), data={"token": TOKEN})
                assert response.headers["Location"] == expected
            client.cookies.clear()
            page = await client.get(f"http://127.0.0.1/agents/console?token={TOKEN}", follow_redirects=True)
            assert page.url == "http://127.0.0.1/agents/console/"
            assert "Nothing needs you" in words_of(page)
            assert "default-src 'none'" in page.headers["Content-Security-Policy"]
            assert "unsafe" not in page.headers["Content-Security-Policy"]
            secure = await client.post("https://127.0.0.1/agents/console/sign-in", data={"token": TOKEN})
            assert "Secure" in secure.headers["Set-Cookie"]


async def test_bad_input_is_named():
    async with open_hub(limits=Limits(message_bytes=1024)) as hub, signed_in(hub) as client:
        for path, (status, words) in {
            "?window=year": (400, "Window must be one of"),
            "sessions?state=asleep": (400, "State must be one of"),
            "sessions?q=%ff": (400, "valid UTF-8"),
            "session": (400, "Key is missing"),
            "session?key=chat/nobody": (404, "no session 'chat/nobody'"),
            f"session?key=x&before={'9' * 30}": (400, "whole number"),
            "turn?id=0123456789": (404, "no submission"),
            "inbox?failed=yesterday": (400, "cursor"),
            "schedules?at=1": (400, "Key is missing"),
            "events?key=nonsense": (400, "key"),
            "static/..%2Fapp.py": (404, "no file"),
            "no/such": (404, "no page"),
        }.items():
            assert words in words_of(await client.get(path), status), path
        send = address("send", key=hub.session(AGENT, "alice").key)
        assert "Message is missing" in words_of(await client.post(send), 400)
        for size in 2000, 50_000:
            assert "too large" in words_of(await client.post(send, data={"message": "x" * size}), 413)


async def test_the_standalone_server_answers_only_under_a_name_of_loopback():
    async with open_hub() as hub, client_of(Standalone(Console(hub._inspect, hub, TOKEN))) as client:
        hosts = {"localhost:9": 303, "[::1]:9": 303, "127.0.0.1": 303, "": 421}
        hosts |= dict.fromkeys(("example.org", "localhost.example.org:9", "localhost:9.example.org"), 421)
        for host, status in hosts.items():
            assert (await client.get(f"?token={TOKEN}", headers={"Host": host})).status_code == status, host


@pytest.mark.parametrize("is_authorized", [True, False])
async def test_an_app_may_authorize_a_request_itself_and_other_origins_are_still_refused(is_authorized):
    async def app(scope, receive, send):
        async with AsyncExitStack() as exits:
            console, segments = Console(hub._inspect, hub, None), scope["path"].split("/")[2:]
            response = await console.respond(
                Request(scope, receive), segments, exits, is_authorized=is_authorized
            )
            await response(scope, receive, send)

    async with open_hub() as hub, client_of(app) as client:
        page = await client.get("sessions")
        assert ("alice" in words_of(page, 200 if is_authorized else 403)) == is_authorized
        assert "Sign out" not in page.text
        send = address("send", key=hub.session(AGENT, "alice").key)
        for origin, status in ("http://127.0.0.1", page.status_code), ("http://example.org", 403):
            assert (
                await client.post(send, data={"message": "hi"}, headers={"Origin": origin})
            ).status_code == status


async def test_the_owners_socket_has_no_console():
    async with open_hub() as hub, client_of(App(hub, Gate(None))) as client:
        assert (await client.get("")).json()["error"]["code"] == "not_found"


async def test_a_worker_that_is_not_the_owner_serves_it_too_and_says_when_it_cannot_act(durable_database):
    key = f"agent:{AGENT.replace('%', '%25')}:alice:default"
    async with open_coordinator(durable_database, shared=True, **Scene().options) as owner:
        await owner.session(AGENT, "alice").prompt("first")
        async with coordinator.connect(durable_database) as hub, signed_in(hub) as client:
            assert "Sent" in words_of(await client.post(address("send", key=key), data={"message": "second"}))
            await owner.wait_idle()
            assert "answer to second" in words_of(await client.get(address("session", key=key)))
    async with coordinator.connect(durable_database) as hub, signed_in(hub) as client:
        assert "No owner is running" in words_of(await client.get(""))
        refused = await client.post(address("send", key=key), data={"message": "third"})
        assert "Nothing was done, as no owner" in words_of(refused, 503)


@pytest.mark.parametrize("name", ["redeliver", "dismiss"])
async def test_a_repeated_action_on_a_dead_reply_is_explained_without_python(name):
    async with open_hub() as hub, signed_in(hub) as client:
        response = await client.post(address(name, id="gone"), data={"confirmed": "yes"})
        assert "delivered again or dismissed already" in words_of(response, 404)
