"""Each framework's agent behind the chat routes, with the AI SDK's own client in Node."""

import socket
from contextlib import ExitStack, contextmanager

import anyio.from_thread
import httpx
import pytest

from coordinator.aio import open_coordinator

from ..coordinator.http.servers import AUTHORIZATION, TOKEN, eventually
from ..coordinator.http.test_chat import Page, parts_of, running_node
from . import bots
from .provider import client_of


@pytest.fixture(scope="module")
def node():
    with running_node("ai7") as process:
        yield process


class Shop:
    """An owner in another thread, which keeps its port when it restarts."""

    def __init__(self, portal, database, agent):
        self.portal, self._database, self._agent = portal, database, agent
        self.owner = ExitStack()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.client = httpx.Client(
            base_url=f"http://127.0.0.1:{self.port}", headers=AUTHORIZATION, trust_env=False
        )

    def restart(self):
        self.owner.close()
        options = {"shared": True, "listen": f"127.0.0.1:{self.port}", "token": TOKEN, "drain": 0}
        opening = open_coordinator(self._database, agents=[self._agent], **options)
        self.owner.enter_context(self.portal.wrap_async_context_manager(opening))


@contextmanager
def open_shop(provider, folder, make):
    with (
        anyio.from_thread.start_blocking_portal("asyncio") as portal,
        portal.wrap_async_context_manager(provider.serving()) as url,
        portal.wrap_async_context_manager(client_of(url)) as client,
    ):
        shop = Shop(portal, folder / "bot.db", make(client, provider.act))
        with shop.owner, shop.client:
            shop.restart()
            yield shop


@pytest.fixture
def shop(node, framework, provider, tmp_path):
    with open_shop(provider, tmp_path, lambda *args: bots.make(framework, *args)) as shop:
        yield shop


def parts_with(state, field):
    return [part for part in state["messages"][-1]["parts"] if field in part]


def respond_to_all(page, state, **response):
    """Until the turn has answered. Returns each call's tool, order and end, and the text."""
    while asked := [it for it in parts_with(state, "approval") if it["state"] == "approval-requested"]:
        steps = len(state["messages"][-1]["parts"])
        for part in asked:
            page.call("addToolApprovalResponse", {"id": part["approval"]["id"], **response})
        state = page.until(
            lambda it, steps=steps: it["status"] == "ready" and len(it["messages"][-1]["parts"]) > steps
        )
    calls = [
        (it["type"], it["input"]["order"], it.get("output", it["state"])) for it in parts_with(state, "input")
    ]
    return sorted(calls), parts_of(state)[-1]


def test_each_of_several_approved_calls_shows_its_own_result(node, shop):
    page = Page(node, shop, "support")
    asking = page.finish("sendMessage", {"text": "call look_up 1, call refund 2, call refund 3"})
    calls, text = respond_to_all(page, asking, approved=True)
    assert calls == [
        ("tool-look_up", 1, "look_up 1 is done"),
        ("tool-refund", 2, "refund 2 is done"),
        ("tool-refund", 3, "refund 3 is done"),
    ]
    assert text.endswith("results: look_up 1 is done / refund 2 is done / refund 3 is done")


def test_a_denial_outlasts_a_restart_and_an_error_ends_only_its_turn(node, shop, framework, provider):
    page = Page(node, shop, "support")
    assert "the model is unwell" in page.finish("sendMessage", {"text": "fail 400"})["error"]
    asking = page.finish("sendMessage", {"text": "call refund 1"})
    shop.restart()
    calls, text = respond_to_all(page, asking, approved=False, reason="too much")
    assert calls == [("tool-refund", 1, "output-denied")]
    assert "not approved" in text
    assert ("too much" in text) == (framework != "langgraph")  # A graph's own interrupt is given False.
    assert "refund 1" not in provider.log


def test_an_answer_is_shown_once_through_a_reload_a_restart_and_a_repeat(node, shop, provider):
    first_half, whole = "heard: hello; ", "heard: hello; results: "
    shop.portal.call(provider.hold, "mid-answer")
    page = Page(node, shop, "support")
    page.call("sendMessage", {"text": "hello"})
    page.until(lambda state: state["messages"] and parts_of(state) == [first_half])
    reloaded = Page(node, shop, "support")
    reloaded.call("resumeStream")
    reloaded.until(lambda state: parts_of(state) == [first_half])
    shop.restart()
    page.until(lambda state: state["status"] == "error")
    page.call("resumeStream")
    page.until(lambda state: state["status"] == "streaming")
    eventually(lambda: provider.log.count("mid-answer") == 2)
    shop.portal.call(provider.release)
    for state in page.until(lambda state: not state["calls"]), page.finish("regenerate"):
        assert (state["status"], len(state["messages"]), parts_of(state)) == ("ready", 2, [whole])
    assert len(provider.requests) == 2


@pytest.mark.parametrize("mode", [{}, {"interrupt_mode": "per_call"}])
def test_langchains_middleware_asks_for_its_tool_and_is_given_the_reason(node, provider, tmp_path, mode):
    from langchain.agents.middleware import HumanInTheLoopMiddleware

    from .bots.langgraph import as_agent, create_agent, model_of, tools_of

    def make(client, act):
        middleware = [HumanInTheLoopMiddleware({"charge": True}, **mode)]
        return as_agent("support", create_agent(model_of(client), tools_of(act)[:2], middleware=middleware))

    with open_shop(provider, tmp_path, make) as shop:
        page = Page(node, shop, "support")
        calls, _ = respond_to_all(page, page.finish("sendMessage", {"text": "call charge 1"}), approved=True)
        assert calls == [("tool-charge", 1, "charge 1 is done")]
        asking = page.finish("sendMessage", {"text": "call charge 2"})
        calls, text = respond_to_all(page, asking, approved=False, reason="too much")
        assert (calls, "too much" in text) == ([("tool-charge", 2, "output-denied")], True)
