"""examples/chat_daemon.py as a process, against a scripted model on loopback."""

import json
import queue
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from .servers import PATIENCE_SECONDS, eventually

EXAMPLE = Path(__file__).parents[3] / "examples" / "chat_daemon.py"


class Model(BaseHTTPRequestHandler):
    """Calls a tool for "note ..." and "read", hangs after a word for "ramble", and otherwise repeats."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request["messages"])
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if request.get("stream") else "application/json")
        self.end_headers()
        last = request["messages"][-1]["content"]
        if not request.get("stream"):
            message = {"role": "assistant", "content": f"{len(request['messages']) - 1} messages"}
            self.wfile.write(json.dumps({"choices": [{"index": 0, "message": message}]}).encode())
        elif last == "ramble":
            self.stream({"content": "Well,"})
            with suppress(ConnectionError):
                self.rfile.read()
            self.server.hung_up.set()
        else:
            self.stream(*self.script(last))
            self.wfile.write(b"data: [DONE]\n\n")

    def script(self, last):
        word, _, text = last.partition(" ")
        if word not in ("note", "read"):
            return [{"content": "heard "}, {"content": last}]
        name = "add_note" if word == "note" else "read_notes"
        parts = [{"id": "call-1", "type": "function", "function": {"name": name}}]
        parts += [{"function": {"arguments": character}} for character in json.dumps({"text": text})]
        return [{"tool_calls": [{"index": 0, **part}]} for part in parts]

    def stream(self, *deltas):
        for delta in deltas:
            self.wfile.write(f"data: {json.dumps({'choices': [{'index': 0, 'delta': delta}]})}\n\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def model():
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        server.requests, server.hung_up = [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


class Chat:
    def __init__(self, process):
        self.process = process
        self._lines = queue.Queue()
        threading.Thread(target=lambda: [*map(self._lines.put, process.stdout)], daemon=True).start()

    def type(self, line):
        print(line, file=self.process.stdin, flush=True)

    def read(self):
        return self._lines.get(timeout=PATIENCE_SECONDS).removeprefix("bot> ").strip()

    def ask(self, line):
        self.type(line)
        return self.read()

    def leave(self):
        self.process.stdin.close()
        assert self.process.wait(PATIENCE_SECONDS) == 0


@contextmanager
def run_chat(folder, model, *options):
    url = f"http://127.0.0.1:{model.server_port}/v1"
    command = [sys.executable, EXAMPLE, "--base-url", url, "--model", "scripted", *options]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    # An empty environment keeps keys and proxies out of it.
    with (
        (folder / "drafts").open("a") as drafts,
        subprocess.Popen(command, cwd=folder, env={}, encoding="utf-8", stderr=drafts, **pipes) as process,
    ):
        try:
            yield Chat(process)
        finally:
            process.kill()
    assert "Traceback" not in (folder / "drafts").read_text()


def test_it_streams_stops_and_compacts(tmp_path, model):
    with run_chat(tmp_path, model, "--compact-after", "5") as chat:
        assert chat.ask("hello \x1b[2J") == "heard hello \N{REPLACEMENT CHARACTER}[2J"
        chat.type("ramble")
        eventually(lambda: "Well," in (tmp_path / "drafts").read_text())
        assert chat.ask("/stop") == "Stopped."
        assert model.hung_up.wait(PATIENCE_SECONDS)
        assert chat.ask("two") == "heard two"
        assert chat.ask("three") == "heard three"
        chat.type("four")
        chat.leave()
        assert chat.read() == "heard four"
    contents = [message["content"] for message in model.requests[-1]]
    assert contents == ["The conversation so far: 5 messages", "three", "heard three", "four"]


def test_an_approval_survives_a_kill_and_nothing_is_done_twice(tmp_path, model):
    with run_chat(tmp_path, model) as chat:
        assert chat.ask("note buy eggs") == "Add the note 'buy eggs'? (/yes or /no)"
        assert chat.ask("/no") == "heard The user did not approve."
        assert chat.ask("note buy milk") == "Add the note 'buy milk'? (/yes or /no)"
    assert not (tmp_path / "notes.txt").exists()
    with run_chat(tmp_path, model) as chat:
        chat.type("/yes")
        # Delivery is at least once, so the question may be shown by the sink again as well.
        before = list(iter(chat.read, "heard Added."))
        assert "Still open: Add the note 'buy milk'? (/yes or /no)" in before
        assert chat.ask("read") == "heard buy milk"
        chat.leave()
    assert (tmp_path / "notes.txt").read_text() == "buy milk\n"
    assert [messages[-1]["content"] for messages in model.requests].count("note buy milk") == 1
    assert [message["role"] for message in model.requests[-1][:4]] == [
        "user",
        "assistant",
        "tool",
        "assistant",
    ]


def test_ctrl_c_in_mid_reply_loses_nothing(tmp_path, model):
    for runs in (1, 2):
        with run_chat(tmp_path, model) as chat:
            if runs == 1:
                chat.type("ramble")
            eventually(lambda runs=runs: len(model.requests) == runs)
            chat.process.send_signal(signal.SIGINT)
            assert chat.process.wait(PATIENCE_SECONDS) == 0
    assert model.requests == [[{"role": "user", "content": "ramble"}]] * 2


def test_it_has_no_default_endpoint(tmp_path):
    command = [sys.executable, EXAMPLE, "--model", "scripted"]
    result = subprocess.run(
        command, cwd=tmp_path, env={}, input="", capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 2
    assert "required: --base-url" in result.stderr
