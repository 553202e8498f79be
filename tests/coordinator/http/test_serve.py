"""`coordinator serve` as a process: kills, signals, stalled clients, the token file and bad arguments."""

import signal
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from click.testing import CliRunner

from coordinator import InvalidInput
from coordinator.cli.serve.command import serve
from coordinator.http.tokens import load_token

from .servers import AUTHORIZATION, BOT, eventually, read_events, run_server

SESSION = "/sessions/hold/a"


def hold(client, path, session=SESSION):
    id = client.post(f"{session}/messages", json={"message": str(path)}).json()["submission_id"]
    eventually(lambda: client.get(f"{session}/status").json()["state"] == "running")
    return id


def test_a_client_that_reconnects_across_kills_gets_each_entry_once(loop, tmp_path):
    seen = []
    for life in range(3):
        with run_server(tmp_path, "--handlers", loop) as server:
            client = server.connect()
            # Each life leaves a turn half done, and entries that the client has not taken.
            for number in range(10):
                message = {"message": str(tmp_path / f"go{life + (number == 9)}")}
                last = client.post(f"{SESSION}/messages", json=message).json()["submission_id"]
            headers = {"Last-Event-ID": seen[-1][0]} if seen else {}
            with client.stream("GET", f"{SESSION}/events", headers=headers) as response:
                entries = ((id, data) for kind, id, data in read_events(response) if kind == "entry")
                (tmp_path / f"go{life}").touch()
                seen += [next(entries) for _ in range(13)]
                if life < 2:
                    eventually(lambda c=client, id=last: c.get(f"/submissions/{id}").json()["started_at"])
                    server.process.kill()
                    assert server.wait() == -signal.SIGKILL
                    continue
                (tmp_path / "go3").touch()
                client.get(f"/submissions/{last}/settlement")
                server.process.terminate()
                seen += entries
    assert [id for id, _ in seen] == [str(offset) for offset in range(1, 61)]
    assert [entry["kind"] for _, entry in seen] == ["input", "settlement"] * 30
    assert len({entry["submission_id"] for _, entry in seen}) == 30
    assert [entry["data"]["result"] for _, entry in seen[1::2]].count(2) == 2


def test_a_client_that_never_reads_stalls_nobody_and_no_shutdown(loop, tmp_path):
    turns, entries_each = 8, 66  # 16 MiB of notes, which is more than the sockets' buffers hold.
    with run_server(tmp_path, "--handlers", loop, database=":memory:") as server:
        client = server.connect()
        with server.request_by_hand("GET /sessions/flood/a/events") as stalled:
            assert stalled.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
            with client.stream("GET", "/sessions/flood/a/events") as response:
                for _ in range(turns):
                    settlement = client.post("/sessions/flood/a/prompt", json={"message": "x"}).json()
                    assert settlement["outcome"] == "completed"
                last = f"id: {turns * entries_each}"
                assert last in response.iter_lines()
            server.process.terminate()
            assert server.wait() == 0
            assert last.encode() not in b"".join(iter(lambda: stalled.recv(2**20), b""))
        assert "Traceback" not in server.log


def test_sigterm_drains_with_streams_and_waits_open(loop, tmp_path):
    with run_server(tmp_path, "--handlers", loop, "--drain", "60") as server, ThreadPoolExecutor() as threads:
        client = server.connect()
        running = hold(client, tmp_path / "go")
        queued = threads.submit(client.post, f"{SESSION}/prompt", json={"message": "never"})
        eventually(lambda: client.get(f"{SESSION}/status").json()["backlog"])
        with client.stream("GET", f"{SESSION}/events") as response:
            server.process.terminate()
            eventually(lambda: "draining" in server.log)
            (tmp_path / "go").touch()
            *_, (_, _, last) = read_events(response)
        assert (last["submission_id"], last["data"]["outcome"]) == (running, "completed")
        assert (queued.result().status_code, queued.result().json()["error"]["code"]) == (503, "closed")
        assert server.wait() == 0
        assert "Traceback" not in server.log


def test_a_second_signal_skips_the_drain_and_a_successor_takes_over(loop, tmp_path):
    with run_server(tmp_path, "--handlers", loop, "--drain", "3600") as first:
        id = hold(first.connect(), tmp_path / "go")
        with run_server(
            tmp_path, "--handlers", loop, "--port", str(first.port), "--lock-timeout", "60"
        ) as second:
            with first.request_by_hand(f"GET {SESSION}/events") as stream:
                stream.recv(1)
                first.process.send_signal(signal.SIGINT)
                eventually(lambda: "draining" in first.log)
                first.process.send_signal(signal.SIGINT)
                assert first.wait() == 0
            assert "Traceback" not in first.log
            (tmp_path / "go").touch()
            assert second.connect().get(f"/submissions/{id}/settlement").json()["result"] == 2


TRACED_BOT = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from coordinator import Agent

trace.set_tracer_provider(TracerProvider())

async def whose(turn):
    return f"{trace.get_current_span().get_span_context().trace_id:032x}"

agents = [Agent("whose", whose)]
"""


def test_with_tracing_a_turn_runs_in_the_trace_of_its_request(tmp_path):
    (tmp_path / "traced.py").write_text(TRACED_BOT)
    with run_server(tmp_path, "--tracing", database=":memory:", agents="traced:agents") as server:
        headers = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
        response = server.connect().post("/sessions/whose/a/prompt", json={"message": "hi"}, headers=headers)
    assert response.json()["result"] == "ab" * 16


def test_tracing_without_its_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "coordinator.otel", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    result = CliRunner().invoke(serve, [f"{BOT}:agents", "--db", ":memory:", "--tracing"])
    assert (result.exit_code, "session-coordinator[tracing]" in result.output) == (1, True)


def test_postgres_is_served_under_a_new_private_token_and_its_url_never_printed(postgres_database, tmp_path):
    url = f"{postgres_database}{'&' if '?' in postgres_database else '?'}password=hunter2"
    with run_server(tmp_path, "--namespace", "web", database=url, token=None) as server:
        client = server.connect()
        assert client.get("/metrics").status_code == 401
        path = tmp_path / "coordinator.token"
        token = path.read_text().strip()
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        client.headers["Authorization"] = f"Bearer {token}"
        assert client.post("/sessions/echo/a/prompt", json={"message": "hi"}).json()["result"] == "hi"
        with run_server(tmp_path, "--namespace", "web", database=url) as rival:
            assert rival.wait() == 1
        server.process.terminate()
        assert server.wait() == 0
        with pytest.raises(httpx.TransportError):
            client.get("/health")
    for secret in ("hunter2", "postgresql://", token, "Traceback"):
        assert secret not in server.log + rival.log


def test_a_port_in_use_is_an_error_without_a_traceback(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        with run_server(tmp_path, "--port", str(taken.getsockname()[1]), token=None) as server:
            assert server.wait() == 1
        assert "choose another --host or --port" in server.log
        assert "Traceback" not in server.log
    assert "bot.db.token" in server.log


def test_a_token_file_is_kept_and_must_be_private_and_not_empty(tmp_path):
    path = tmp_path / "token"
    assert load_token(path) == load_token(path) != load_token(tmp_path / "other")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["other", "token"]
    path.write_bytes(b"\xef\xbb\xbfmine\r\n")
    assert load_token(path) == "mine"
    path.write_text("\n")
    with pytest.raises(InvalidInput, match="non-empty"):
        load_token(path)
    path.chmod(0o640)
    with pytest.raises(InvalidInput, match="chmod 600"):
        load_token(path)


def test_on_windows_a_token_files_mode_means_nothing(tmp_path, monkeypatch):
    path = tmp_path / "token"
    path.write_text("mine")
    path.chmod(0o666)
    monkeypatch.setattr("coordinator.http.tokens.sys", SimpleNamespace(platform="win32"))
    assert load_token(path) == "mine"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["bot.py"], "MODULE:NAME"),
        (["./bot.py:agents"], "MODULE:NAME"),
        (["no_such_bot:agents"], "there is no module 'no_such_bot'"),
        ([f"{BOT}:nothing"], "has no attribute 'nothing'"),
        ([f"{BOT}:echo"], "made with Agent(...)"),
        ([f"{BOT}:agents", "--sinks", f"{BOT}:agents"], "made with Sink(...)"),
        ([f"{BOT}:agents", "--host", ""], "every address"),
        ([f"{BOT}:agents", "--backlog", "0"], "Limits.backlog"),
        ([f"{BOT}:agents", "--token-file", "missing/token"], "cannot read or make the token file"),
        ([f"{BOT}:agents"], "$COORDINATOR_TOKEN must be a non-empty"),
    ],
)
def test_bad_arguments_are_named_and_make_no_database(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys.modules[serve.callback.__module__], "_show_logs", lambda: None)
    result = CliRunner().invoke(serve, [*arguments, "--db", "bot.db"], env={"COORDINATOR_TOKEN": ""})
    assert result.exit_code != 0
    assert cause in result.output
    assert not list(tmp_path.iterdir())


def test_without_the_extra_serve_says_what_to_install(tmp_path):
    program = "import sys; sys.modules['starlette'] = None; from coordinator.cli import main; main()"
    command = [sys.executable, "-c", program, "serve", "bot:agents", "--db", "bot.db"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: HTTP needs the http extra")
    assert "pip install 'session-coordinator[http]'" in result.stderr


def test_it_serves_where_it_can_make_no_socket(tmp_path):
    (tmp_path / "bot.db.sock").mkdir()
    with run_server(tmp_path) as server:
        assert server.connect().get("/health").status_code == 200
        assert "has no socket" in server.log


def test_a_client_that_begins_with_http2_is_served_and_holds_up_no_shutdown(tmp_path):
    with run_server(tmp_path, "--message-bytes", str(2**20)) as server:
        options = {"base_url": server.connect().base_url, "headers": AUTHORIZATION, "trust_env": False}
        with httpx.Client(http1=False, http2=True, timeout=60, **options) as client:
            text = "é" * 300_000  # Several windows, each way.
            with client.stream("GET", "/sessions/echo/a/events") as events:
                response = client.post("/sessions/echo/a/prompt", json={"message": text})
                assert (response.http_version, response.json()["result"]) == ("HTTP/2", text)
                assert next(read_events(events))[2]["session_key"] == "agent:echo:a:default"
            assert client.head("/health").content == b""
            assert client.post("/sessions/echo/a/prompt", json={"message": 7}).status_code == 400
            assert client.get("/metrics", headers={"Authorization": ""}).status_code == 401
            assert client.get("/health").json() == {"status": "ok"}
            server.process.terminate()
            assert server.wait() == 0
        assert "Traceback" not in server.log
