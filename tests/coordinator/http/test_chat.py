"""The chat routes, with the AI SDK's own client in Node."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import trio

from coordinator import Agent, Delta, Reset, Session, Settlement, open_coordinator
from coordinator.http import create_app
from coordinator.http.chunks import Answer

from ...conftest import lacking_npm_packages
from .servers import AUTHORIZATION, BOT, TOKEN, eventually, run_server

SDK = Path(__file__).with_name("ai_sdk")
OPTIONS = ("--sinks", f"{BOT}:sinks", "--drain", "0")


@contextmanager
def serving(folder, *options):
    with run_server(folder, *OPTIONS, *options, agents="tests.coordinator.http.chat_bot:agents") as server:
        server.connect()
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("chat"), "--handlers", "asyncio") as server:
        yield server


@contextmanager
def running_node(package):
    if not (shutil.which("node") and (SDK / "node_modules").is_dir()):
        lacking_npm_packages(SDK)
    command, pipe = ["node", SDK / "chats.js", package], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        yield process
        process.kill()


@pytest.fixture(scope="module", params=["ai6", "ai7"])
def node(request):
    with running_node(request.param) as process:
        yield process


class Page:
    """A page that has just been loaded."""

    def __init__(self, node, server, agent, id=""):
        self._node = node
        self.path = f"/sessions/{agent}/{id}{node.args[-1]}"
        messages = server.client.get(f"{self.path}/chat").json()["messages"]
        self.call("open", f"http://127.0.0.1:{server.port}{self.path}/chat", AUTHORIZATION, messages)

    def call(self, *call):
        print(json.dumps([id(self), *call]), file=self._node.stdin, flush=True)
        return json.loads(self._node.stdout.readline())

    def until(self, condition):
        return eventually(lambda: condition(state := self.call("look")) and state)

    def finish(self, *call):
        self.call(*call)
        return self.until(lambda state: not state["calls"])


def parts_of(state):
    """Those of the last message: a text, or a tool's name and state."""
    parts = [part for part in state["messages"][-1]["parts"] if part["type"] != "step-start"]
    return [part.get("text") or part.get("data") or (part["type"], part["state"]) for part in parts]


def approval_of(state):
    return state["messages"][-1]["parts"][-1]["approval"]["id"]


def test_text_streams_and_a_reload_goes_on_from_its_beginning(node, server, tmp_path):
    page = Page(node, server, "words")
    assert page.finish("resumeStream")["messages"] == []
    page.call("sendMessage", {"text": str(tmp_path / "go")})
    page.until(lambda state: state["messages"] and parts_of(state) == ["One, two, "])
    page.finish("stop")
    reloaded = Page(node, server, "words")
    reloaded.call("resumeStream")
    reloaded.until(lambda state: parts_of(state) == ["One, two, "])
    (tmp_path / "go").touch()
    state = reloaded.until(lambda state: not state["calls"])
    assert (state["status"], len(state["messages"]), parts_of(state)) == ("ready", 2, ["One, two, three."])

    repeat = page.finish("regenerate")
    assert (repeat["messages"][-1]["id"], parts_of(repeat)) == (
        state["messages"][-1]["id"],
        ["One, two, three."],
    )
    assert len(Page(node, server, "words").call("look")["messages"]) == 2


def test_a_turn_that_emits_nothing_gives_its_result(node, server):
    text, file = "\n\ndata: [DONE]\n\n", {"type": "file", "mediaType": "text/plain", "url": "data:,x"}
    state = Page(node, server, "quiet").finish("sendMessage", {"text": text, "files": [file]})
    assert parts_of(state) == [json.dumps({"said": text, "files": 1})]


def test_tools_and_approvals(node, server):
    page = Page(node, server, "shop")
    for response, refund, answer in [
        ({"approved": True}, "output-available", True),
        ({"approved": False, "reason": "too much"}, "output-denied", False),  # A string would be true.
    ]:
        asking = page.finish("sendMessage", {"text": "refund"})
        before = ["Looking. ", ("tool-find", "output-available")]
        assert parts_of(asking) == [*before, ("tool-refund", "approval-requested")]
        page.call("addToolApprovalResponse", {"id": approval_of(asking), **response})
        state = page.until(lambda state: state["status"] == "ready" and len(parts_of(state)) > 3)
        assert parts_of(state) == [*before, ("tool-refund", refund), {"progress": 1}, f"Answer: {answer}"]
    assert len(state["messages"]) == 4


def test_a_call_that_is_announced_before_its_question_is_one_part_and_ends_even_at_an_abort(
    node, server, tmp_path
):
    page = Page(node, server, "announcing")
    for path, approved, end in [
        (tmp_path, True, "output-available"),
        (tmp_path, False, "output-denied"),
        (tmp_path / "never", True, "output-error"),
    ]:
        asking = page.finish("sendMessage", {"text": str(path)})
        page.call("addToolApprovalResponse", {"id": approval_of(asking), "approved": approved})
        if not path.exists():
            eventually(lambda: server.client.get(f"{page.path}/status").json()["state"] == "running")
            server.client.post(f"{page.path}/abort")
        page.until(lambda it, end=end: (it["status"], parts_of(it)) == ("ready", [("tool-refund", end)]))


def test_an_answer_that_comes_too_late_is_not_shown_as_taken_and_a_new_message_moves_on(node, server):
    page = Page(node, server, "shop", "late")
    first = page.finish("sendMessage", {"text": "refund"})
    second = page.finish("sendMessage", {"text": "no, another"})
    assert approval_of(first) != approval_of(second)
    assert (
        server.client.get(f"/submissions/{first['messages'][-1]['id']}").json()["settlement"]["outcome"]
        == "aborted"
    )
    server.client.post(f"/questions/{approval_of(second)}/answer", json={"value": False})
    page.call("addToolApprovalResponse", {"id": approval_of(second), "approved": True})
    state = page.until(lambda state: state["status"] == "ready" and parts_of(state)[-1] == "Answer: False")
    assert ("tool-refund", "output-error") in parts_of(state)


def test_any_question_can_be_approved_or_answered_and_comes_back_after_a_reload(node, server):
    Page(node, server, "curious").finish("sendMessage", {"text": "go"})
    page = Page(node, server, "curious")
    asking = page.finish("resumeStream")
    assert asking["messages"][-1]["parts"][-1]["input"] == "Sure?"
    page.call("addToolApprovalResponse", {"id": approval_of(asking), "approved": True})
    asking = page.until(lambda state: state["status"] == "ready" and len(parts_of(state)) == 2)
    page.finish("addToolOutput", {"tool": "question", "toolCallId": approval_of(asking), "output": "blue"})
    assert parts_of(page.finish("sendMessage"))[-1] == '[true, "blue"]'


def test_a_question_to_staff_is_waited_for_and_stop_reaches_the_abort_route(node, server, tmp_path):
    page = Page(node, server, "staff")
    for end, parts in [("/questions/{id}/answer", ["true"]), (f"{page.path}/abort", [])]:
        page.call("sendMessage", {"text": str(tmp_path / "staff")})
        (question,) = eventually(lambda: server.client.get(f"{page.path}/questions").json()["questions"])
        server.client.post(end.format(**question), json={"value": True} if parts else {})
        state = page.until(lambda state: not state["calls"])
        assert (state["status"], parts_of(state)) == ("ready", parts)


def test_a_failure_is_an_error_and_regenerating_retries_it(node, server, tmp_path):
    page = Page(node, server, "mended")
    assert page.finish("sendMessage", {"text": str(tmp_path / "answer")})["error"].startswith(
        "FileNotFoundError"
    )
    assert page.finish("regenerate")["status"] == "error"
    page = Page(node, server, "mended")
    assert [it.get("metadata") for it in page.call("look")["messages"]] == [None, {"outcome": "failed"}]
    (tmp_path / "answer").write_text("42")
    for state in (page.finish("regenerate"), Page(node, server, "mended").finish("regenerate")):
        assert (state["status"], len(state["messages"]), parts_of(state)) == ("ready", 2, ["42"])
    assert len(server.client.get(f"{page.path}/history").json()["entries"]) == 6


def test_a_stream_is_resumed_after_a_kill(node, tmp_path):
    with serving(tmp_path) as first:
        page = Page(node, first, "words")
        page.call("sendMessage", {"text": str(tmp_path / "go")})
        page.until(lambda state: state["messages"] and parts_of(state) == ["One, two, "])
    page.until(lambda state: state["status"] == "error")
    with serving(tmp_path, "--port", str(first.port)):
        page.call("resumeStream")
        page.until(lambda state: state["status"] == "streaming")
        (tmp_path / "go").touch()
        state = page.until(lambda state: not state["calls"])
    assert (len(state["messages"]), parts_of(state)) == (2, ["One, two, three."])


async def test_what_a_turn_says_while_it_is_looked_at_comes_before_its_question(monkeypatch, autojump_clock):
    is_looked_at, look = trio.Event(), Session.status

    async def asks(turn):
        await is_looked_at.wait()
        turn.emit("One thing first.")
        await turn.ask("sure", "Sure?")

    async def slow_look(session):
        if (await look(session)).state == "running":
            is_looked_at.set()
            await trio.sleep(1)
        return await look(session)

    monkeypatch.setattr(Session, "status", slow_look)
    async with open_coordinator(":memory:", agents=[Agent("asks", asks)]) as hub:
        transport = httpx.ASGITransport(create_app(hub, token=TOKEN))
        async with httpx.AsyncClient(transport=transport, headers=AUTHORIZATION) as client:
            message = {"id": "1", "role": "user", "parts": [{"type": "text", "text": "go"}]}
            response = await client.post("http://localhost/sessions/asks/a/chat", json={"message": message})
    assert "One thing first." in response.text.partition("tool-approval-request")[0]
    assert "tool-approval-request" in response.text


@pytest.mark.parametrize(
    "last",
    [
        None,
        {"id": 1, "role": "user", "parts": []},
        {"id": "1", "role": "system", "parts": []},
        {"id": "1", "role": "user", "parts": []},
        {"id": "1", "role": "user", "parts": ["hello"]},
        {"id": "1", "role": "user", "parts": [{"type": "text", "text": 7}]},
    ],
)
def test_a_malformed_message_is_refused(server, last):
    response = server.client.post("/sessions/quiet/bad/chat", json={"messages": [last]})
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_input")


@pytest.mark.parametrize(
    ("events", "shown"),
    [
        (["ab", "c", Reset, "a", "bcd", "e"], ["abcde"]),
        (["ab", "c", Reset, "a", "x"], ["(abc)", "ax"]),
        (["abc", Reset, "ab"], ["(abc)", "ab"]),
        (["abc", Reset], ["abc"]),
        (["a", Reset, "b", Reset, "b", "c"], ["(a)", "bc"]),
        ([""], ["result"]),
        (["re", "s"], ["result"]),
        (["es", "lt"], ["(eslt)", "result"]),
    ],
)
@pytest.mark.parametrize("step", ["model", None])
def test_text_that_comes_again_is_shown_once_and_text_that_does_not_is_marked(events, shown, step):
    assert texts_of((event, step) for event in events) == shown


@pytest.mark.parametrize("reset", [(Reset, "second"), (Reset, None)])
def test_a_finished_steps_text_stands_when_a_later_step_runs_again(reset):
    before = [("Hm. ", None), ("One. ", "first"), ("Tw", "second"), reset, *[("Hm. ", None)] * (not reset[1])]
    assert texts_of([*before, ("Two.", "second")]) == ["Hm. ", "One. ", "Two."]
    assert texts_of([*before, ("2.", "second")]) == ["Hm. ", "One. ", "(Tw)", "2."]


def texts_of(events):
    """A discarded one is in brackets."""
    answer, where, chunks, parts = Answer("1"), {"submission_id": "1", "session_key": "s"}, [], {}
    for data, step in events:
        chunks += answer.take(
            Reset(step=step, **where) if data is Reset else Delta(data=data, step=step, **where)
        )
    for chunk in [
        *chunks,
        *answer.finish(Settlement(submission_id="1", outcome="completed", result="result")),
    ]:
        if chunk["type"] == "text-delta":
            parts[chunk["id"]] = parts.get(chunk["id"], "") + chunk["delta"]
        elif "providerMetadata" in chunk:
            parts[chunk["id"]] = f"({parts[chunk['id']]})"
    return list(parts.values())
