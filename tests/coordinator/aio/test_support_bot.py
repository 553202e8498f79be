"""examples/support_bot.py under `uvicorn --workers 2`, with a bank on loopback."""

import ast
import json
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
from click.testing import CliRunner

from coordinator.cli import main

ROOT = Path(__file__).parents[3]
PATIENCE = 60


@contextmanager
def open_bank():
    """It lists the key of each request, and leaves the first one unanswered."""
    keys, was_called = [], threading.Event()

    class Bank(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            keys.append(self.headers["Idempotency-Key"])
            if was_called.is_set():
                self.send_response(204)
                self.end_headers()
            else:
                was_called.set()
                self.rfile.read()  # Until the caller dies.

    with ThreadingHTTPServer(("127.0.0.1", 0), Bank) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", keys, was_called
        finally:
            server.shutdown()


@contextmanager
def serve(folder, bank_url):
    """Gives a client, and a queue of the lines that the bot prints."""
    settings = {"WEBHOOK_SECRET": "webhook", "STAFF_TOKEN": "staff", "BANK_URL": bank_url}
    settings |= {"MODEL": "", "CHAT_URL": "", "no_proxy": "*", "PYTHONUNBUFFERED": ""}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--workers=2", f"--fd={listener.fileno()}", "--no-access-log"]
        process = subprocess.Popen(
            # A worker that is slow to start on a busy machine is not dead.
            [
                sys.executable,
                "-m",
                "uvicorn",
                "examples.support_bot:app",
                *options,
                "--timeout-worker-healthcheck=60",
            ],
            cwd=folder,
            env=os.environ | settings | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])},
            pass_fds=[listener.fileno()],
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    lines = queue.Queue()
    reader = threading.Thread(target=lambda: [lines.put(line) for line in process.stdout])
    reader.start()
    # A connection that was kept open could lead to the worker that the test kills.
    headers = {"Authorization": "Bearer staff", "Connection": "close"}
    with process, httpx.Client(base_url=url, headers=headers, timeout=PATIENCE, trust_env=False) as client:
        try:
            yield client, lines
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            reader.join()


def kill_owner(database):
    """It first lets the owner record its deliveries, since the next one would rightly repeat them."""
    deadline = time.monotonic() + PATIENCE
    while True:
        status = json.loads(CliRunner().invoke(main, ["status", str(database), "--json"]).stdout)
        if not status["outbox"] or time.monotonic() > deadline:
            break
        time.sleep(0.05)
    os.kill(int(re.search(r"pid (\d+)", status["owner"]["text"])[1]), signal.SIGKILL)


def test_the_bot_answers_once_and_pays_once_through_a_repeat_a_kill_and_a_failure(tmp_path):
    def say(id, text, chat="alice", secret="webhook"):
        update = {"id": id, "chat": chat, "text": text}
        return client.post("/webhook", json=update, headers={"Authorization": f"Bearer {secret}"}).status_code

    def staff(method, path, **body):
        return client.request(method, f"/staff{path}", json=body or None).raise_for_status().json()

    def hear(count=1):
        """The next replies. Those to different chats come in any order, so they are sorted by chat."""
        replies = [ast.literal_eval(lines.get(timeout=PATIENCE).removeprefix("chat ")) for _ in range(count)]
        return sorted(((reply["to"], reply["text"]) for reply in replies), key=lambda reply: reply[0])

    def hear_question(order):
        (to, question), (customer, notice) = hear(2)
        assert to == "#staff" and question.startswith(f"Refund order {order} to alice?")
        assert customer == "alice" and notice.startswith("I have asked our staff")
        return f"/questions/{question.split()[-1]}/answer"

    def hear_digest():
        """Eight o'clock is too far off, so a second schedule stands in for the daily one."""
        (daily,) = staff("GET", "/schedules")["schedules"]
        assert (daily["session_key"], daily["cron"]) == ("agent:digest:staff:default", "0 8 * * *")
        due = {"at": "2000-01-01T00:00:00Z", "reply_to": {"sink": "chat", "target": "#staff"}}
        staff("PUT", "/sessions/digest/staff/schedules/early", message="digest", **due)
        return hear()

    def is_on_disk(text):
        return any(text in file.read_bytes() for file in tmp_path.glob("support.db*") if file.is_file())

    with open_bank() as (bank_url, payments, bank_was_called), serve(tmp_path, bank_url) as (client, lines):
        # Each secret works only on its own routes, and a customer cannot pose as the staff's chat.
        assert say("1", "Hello", secret="staff") == 401
        assert client.get("/staff/questions", headers={"Authorization": "Bearer webhook"}).status_code == 401
        assert say("1", "Hello", chat="#staff") == 422

        # A burst with a repeat in it. It waits behind a turn that takes nothing, so its pace does not matter.
        route = {"sink": "chat", "target": "alice"}
        staff(
            "POST", "/sessions/support/alice/messages", message="Refund order 9", join=False, reply_to=route
        )
        answer = hear_question(9)
        burst = [say("1", "I live at"), say("1", "I live at"), say("2", "12 Elm Street"), say("2", "Other")]
        assert burst == [204, 204, 204, 409]
        staff("POST", answer, value=False)
        assert hear() == [("alice", "The refund of order 9 was not approved.")]
        assert hear() == [("alice", "You said: I live at / 12 Elm Street")]

        # The owner dies while the bank has its request. The next one pays under the same key, and then fails.
        assert say("3", "Refund order 17") == 204
        answer = hear_question(17)
        (tmp_path / "outage").touch()
        assert client.post(f"/staff{answer}", json={"value": "yes"}).status_code == 400
        staff("POST", answer, value=True)
        assert bank_was_called.wait(PATIENCE)
        kill_owner(tmp_path / "support.db")
        assert hear() == [("alice", "Sorry, I could not finish that. Our staff will look into it.")]
        assert payments == ["refund-17", "refund-17"]
        assert hear_digest() == [("#staff", "Refunds to approve: 0. Failed turns to retry: 1.")]

        # The retry troubles neither the staff nor the bank again.
        (tmp_path / "outage").unlink()
        (failure,) = staff("GET", "/submissions?outcome=failed")["submissions"]
        staff("POST", f"/submissions/{failure['submission_id']}/retry")
        assert hear() == [("alice", "Order 17 is refunded.")]
        assert len(payments) == 2

        # After an erasure, a late repeat brings nothing back.
        assert is_on_disk(b"Elm Street")
        assert say("4", "Forget me!") == say("2", "12 Elm Street") == 204
        assert hear() == [("alice", "I have forgotten you.")]
        assert client.get("/staff/idle").status_code == 200
        assert not is_on_disk(b"Elm Street")
    assert lines.empty()
