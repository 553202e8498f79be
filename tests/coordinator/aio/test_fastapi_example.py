"""examples/fastapi_agent.py, as a real process and in the simulator."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import trio
import uvicorn

from coordinator_sim import Faults, effect, simulate, sweep
from examples.fastapi_agent import main, support_agent

from .support_server import scripted_model

ANSWER = "You said: Refund order 7 / And quickly"
ROOT = Path(__file__).parents[3]


@contextmanager
def serve(folder):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.support_server", str(listener.fileno())],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])},
            pass_fds=[listener.fileno()],
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
            yield process, client
    finally:
        process.kill()
        process.wait()


@contextmanager
def say(client, text, key):
    with client.stream(
        "POST", "/chats/alice", json={"text": text}, headers={"Idempotency-Key": key}
    ) as reply:
        lines = map(json.loads, reply.iter_lines())
        assert next(lines)["type"] == "accepted"
        yield (line for line in lines if not line["type"].startswith("tool_"))


def test_a_killed_server_finishes_the_turn_with_its_follow_up_and_repeats_no_tool_call(tmp_path):
    with serve(tmp_path) as (process, client), say(client, "Refund order 7", "1") as lines:
        deadline = time.monotonic() + 30
        while not (tmp_path / "refunds").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        with say(client, "And quickly", "2"):
            (tmp_path / "refund may end").touch()
        assert next(lines) == {"type": "text", "text": "You said: "}
        process.send_signal(signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL

    finished = {"type": "completed", "answer": ANSWER}
    with serve(tmp_path) as (process, client):
        with say(client, "Refund order 7", "1") as first, say(client, "And quickly", "2") as second:
            (tmp_path / "answer may end").touch()
            assert list(first)[-2:] == [{"type": "text", "text": "Refund order 7 / And quickly"}, finished]
            assert list(second)[-1] == finished
        with say(client, "Refund order 7", "1") as lines:
            assert list(lines) == [finished]
        with say(client, "Thanks", "3") as lines:
            assert list(lines)[-1]["answer"] == f"{ANSWER} / Thanks"
        conflict = client.post("/chats/alice", json={"text": "Other"}, headers={"Idempotency-Key": "1"})
        assert conflict.status_code == 409
        process.terminate()
        assert process.wait(30) in (0, -signal.SIGTERM)
    assert (tmp_path / "refunds").read_text() == "7\n"


def test_it_takes_a_port_and_a_database(tmp_path, monkeypatch):
    async def start_and_stop(app):
        async with app.router.lifespan_context(app):
            assert (tmp_path / "chosen.db").exists()

    served = []
    monkeypatch.setattr(uvicorn, "run", lambda app, **address: served.append((app, address)))
    main(["test", "--port", "8123", "--database", str(tmp_path / "chosen.db")])
    ((app, address),) = served
    assert address == {"host": "127.0.0.1", "port": 8123}
    asyncio.run(start_and_stop(app))


async def refund(order: int) -> str:
    effect("refund")
    await asyncio.sleep(5)
    return "refunded"


def agents():
    return [support_agent(scripted_model(lambda: asyncio.sleep(5)), [refund])]


def test_the_same_story_holds_in_the_simulator():
    async def scenario(world):
        session = world.hub.session("support", "alice")
        first = await session.send("Refund order 7")
        await trio.sleep(3)
        second = await session.send("And quickly")
        await trio.sleep(5)
        await world.kill()
        settlement = await world.hub.wait(second.submission_id)
        assert (settlement.result, settlement.answered_by) == (ANSWER, first.submission_id)

    reports = [simulate(scenario, agents=agents, handlers="asyncio", faults=Faults.none()) for _ in "12"]
    assert reports[0].effects == {"refund": 1} and reports[0].crashes == 1
    assert reports[0].digest == reports[1].digest


def test_no_crash_repeats_the_tool_call_or_loses_the_follow_up():
    async def scenario(world):
        session = world.hub.session("support", "alice")
        await session.send("Refund order 7")
        await trio.sleep(3)
        receipt = await session.send("And quickly")
        assert (await world.hub.wait(receipt.submission_id)).result == ANSWER
        assert world.effects["refund"] <= 1

    assert sweep(scenario, agents=agents, handlers="asyncio", seeds=range(8)).crashes > 0
