"""Finding an owner, and who can reach it."""

import errno
import os
import socket
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import anyio
import pytest
from sse_starlette.sse import AppStatus

import coordinator
from coordinator import CoordinatorError, InvalidInput, Message, Unavailable
from coordinator.client import finding
from coordinator.http import listening
from coordinator.protocol.sockets import Listener, link_to
from coordinator.sync import connect
from coordinator_storage import copy_database

from ...postgres_server import execute
from ..api.rigs import until
from ..http.servers import TOKEN, run_server
from .test_failover import sharing

on_trio = pytest.mark.parametrize("loop", ["trio"])


async def says(entry, target, **options):
    async with entry.connect(target, **{"timeout": 10} | options) as hub:
        return (await hub.session("echo", "alice").prompt("hi")).result


def test_with_no_owner_a_client_says_so_and_creates_nothing(durable_database, tmp_path):
    with connect(durable_database, timeout=0.05) as hub:
        with pytest.raises(Unavailable, match="no owner"):
            hub.session("echo", "alice").send("hi")
        assert not hub.statistics().available
    assert list(tmp_path.iterdir()) == []
    if "://" in durable_database:
        assert (
            execute(durable_database, "select 1 from pg_namespace where nspname like 'coordinator%%'") == []
        )


@pytest.mark.parametrize(
    ("target", "options", "cause"),
    [
        (":memory:", {}, "private"),
        ("", {}, "must be a path"),
        ("bot.db", {"timeout": 0}, "more than zero"),
        ("bot.db", {"namespace": "a"}, "for Postgres"),
        ("http://127.0.0.1", {}, "token="),
        ("http://", {"token": "t"}, "looks like"),
        ("http://user:hunter2@127.0.0.1", {"token": "t"}, "looks like"),
        ("mysql://user:hunter2@127.0.0.1", {}, "postgresql://"),
    ],
)
def test_a_bad_target_is_named_without_its_password(target, options, cause):
    with pytest.raises(InvalidInput, match=cause) as raised:
        connect(target, **options)
    assert "hunter2" not in str(raised.value)


async def test_the_socket_is_private_however_long_its_path_and_nothing_else_listens(
    entry, tmp_path, monkeypatch
):
    monkeypatch.delattr(socket, "create_server")
    (folder := tmp_path / ("f" * 200)).mkdir()
    database = folder / f"{'n' * 200}.db"
    (tmp_path / "alias.db").symlink_to(database)
    async with sharing(entry, database):
        assert stat.S_IMODE(os.stat(f"{database}.sock").st_mode) == 0o600
        assert await says(entry, database) == await says(entry, tmp_path / "alias.db") == "hi"
    assert [path for path in folder.iterdir() if path.is_socket()] == []


@on_trio
async def test_a_socket_that_is_removed_comes_back_and_no_file_is_overwritten(entry, file, monkeypatch):
    monkeypatch.setattr(listening, "_CHECK_SECONDS", 0.01)
    async with sharing(entry, file):
        os.unlink(f"{file}.sock")
        assert await says(entry, file) == "hi"
    Path(f"{file}.sock").write_text("mine")
    with pytest.raises(InvalidInput, match="in the way"):
        async with sharing(entry, file):
            pass


def test_a_socket_that_goes_while_it_is_looked_at_is_no_matter_of_permission(file, monkeypatch):
    Path(file).touch()
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(f"{file}.sock")
    real = os.stat

    def then_removed(path, **options):
        found = real(path, **options)
        if str(path).endswith(".sock"):
            os.unlink(path)
        return found

    monkeypatch.setattr(os, "stat", then_removed)
    with connect(file, timeout=0.05) as hub, pytest.raises(Unavailable, match="no owner"):
        hub.session("echo", "alice").send("hi")


def test_a_user_who_may_not_open_the_socket_is_told_whose_it_is(file, monkeypatch):
    Path(file).touch()
    Path(f"{file}.sock").touch()
    uid = os.geteuid()
    monkeypatch.setattr(os, "geteuid", lambda: uid + 1)
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(InvalidInput, match=f"whose id is {uid}, may connect"), connect(file) as hub:
        hub.session("echo", "alice").send("hi")


@on_trio
async def test_a_socket_of_another_user_is_not_trusted(entry, file, monkeypatch):
    async with sharing(entry, file):
        real = os.stat

        def as_strangers(path, **options):
            found = real(path, **options)
            return os.stat_result([*found[:4], 4321, *found[5:]]) if str(path).endswith(".sock") else found

        monkeypatch.setattr(os, "stat", as_strangers)
        with pytest.raises(InvalidInput, match="does not belong"):
            await says(entry, file)


@on_trio
async def test_another_machine_needs_an_address_and_the_token(entry, postgres_database, monkeypatch):
    url = postgres_database
    for listen, refusals in [
        ({}, [(None, Unavailable, "open it with listen="), (TOKEN, Unavailable, "open it with listen=")]),
        (
            {"listen": "127.0.0.1:0", "token": TOKEN},
            [(None, Unavailable, "pass token="), ("wrong", InvalidInput, "token is wrong")],
        ),
    ]:
        async with sharing(entry, url, namespace="web", **listen):
            assert await says(entry, url, namespace="web") == "hi"
            with monkeypatch.context() as elsewhere:
                elsewhere.setattr(socket, "gethostname", lambda: "elsewhere")
                for token, kind, cause in refusals:
                    with pytest.raises(kind, match=cause):
                        await says(entry, url, namespace="web", token=token, timeout=0.3)
                if listen:
                    assert await says(entry, url, namespace="web", token=TOKEN) == "hi"


@on_trio
async def test_a_client_of_a_copy_does_not_reach_the_owner_of_the_original(
    entry, postgres_database, tmp_path
):
    async with sharing(entry, postgres_database) as hub:
        await hub.backup(tmp_path / "backup.db")
        await copy_database(tmp_path / "backup.db", postgres_database, target_namespace="copy")
        with pytest.raises(Unavailable, match="no owner"):
            await says(entry, postgres_database, namespace="copy", timeout=0.2)


async def test_streams_go_on_while_the_owners_uvicorn_shuts_down(entry, file, monkeypatch):
    monkeypatch.setattr(AppStatus, "should_exit", True)
    async with sharing(entry, file) as hub, hub.session("echo", "alice").watch() as watch:
        await anyio.sleep(0.05)
        await hub.session("echo", "alice").prompt("x")
        assert len([await anext(watch) for _ in range(3)]) == 3


def test_while_one_call_asks_postgres_for_the_owner_no_other_goes_back_to_the_last(monkeypatch):
    """That one may be frozen, and would take the rest of the call's time."""

    def look():
        port = ports.pop()
        if port == 2:
            with pytest.raises(Unavailable):
                finder.find()
            with monkeypatch.context() as forked:
                forked.setattr(os, "getpid", lambda: -1)
                assert finder.find().url.port == 3
        return Listener(host="elsewhere", uid=0, socket="", url=f"http://127.0.0.1:{port}/")

    finder, ports = finding.finder_for("postgresql://127.0.0.1/bot", None, TOKEN), [3, 2, 1]
    monkeypatch.setattr(finder, "_look", look)
    monkeypatch.setattr(finding, "_BETWEEN_LOOKS_SECONDS", 0)
    assert [finder.find().url.port for _ in range(2)] == [1, 2]


def test_an_owner_that_is_silent_is_given_up_on(tmp_path):
    (tmp_path / "bot.db").touch()
    with socket.socket(socket.AF_UNIX) as frozen, connect(tmp_path / "bot.db", timeout=0.1) as hub:
        frozen.bind(str(link_to(str(tmp_path)) / "bot.db.sock"))
        frozen.listen()
        for call in (hub.sessions, partial(hub.wait, "x"), partial(hub.erase, "a", "b")):
            with pytest.raises(Unavailable, match="does not answer"):
                call()


@pytest.mark.parametrize("is_blocking", [True, False])
def test_a_client_with_too_many_open_files_does_not_blame_the_owner(is_blocking, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    async def call():
        async with coordinator.connect(file, timeout=0.01) as hub:
            await hub.sessions()

    (file := tmp_path / "bot.db").touch()
    (tmp_path / "bot.db.sock").touch()
    monkeypatch.setattr(socket.socket, "connect", refuse)
    with pytest.raises(Unavailable, match=r"cannot connect to the owner of .*Too many open files"):
        connect(file, timeout=0.01).sessions() if is_blocking else anyio.run(call, backend="trio")


def test_a_gateways_errors_are_tried_again_and_another_programs_answers_are_named():
    statuses, paths = [502, 504, 404, 200], []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_response_only(statuses.pop(0))
            self.end_headers()
            self.wfile.write(b"<html>")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with connect(f"http://127.0.0.1:{server.server_port}/my agents/", token=TOKEN) as hub:
            for status in (404, 200):
                with pytest.raises(CoordinatorError, match=f"status {status}, and not as a coordinator"):
                    hub.sessions()
        server.shutdown()
    assert paths == ["/my%20agents/sessions"] * 4


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_one_blocking_hub_serves_threads_and_forked_children_through_a_kill(tmp_path):
    def talk(id):
        session = hub.session("echo", id)
        return [session.prompt(f"{id} {n}").result for n in range(15)] == [f"{id} {n}" for n in range(15)]

    with connect(tmp_path / "bot.db") as hub, ThreadPoolExecutor() as threads:
        with run_server(tmp_path), hub.watch() as events:
            assert talk("warm")
            talks = [threads.submit(talk, f"thread {n}") for n in range(4)]
            if not (child := os.fork()):
                try:
                    os._exit(0 if talk("child") else 1)
                finally:
                    os._exit(2)
            while "thread" not in next(events).session_key:
                pass
        with run_server(tmp_path):
            assert [it.result() for it in talks] == [True] * 4
            assert os.waitpid(child, 0)[1] == 0
            assert len(hub.submissions(limit=1000)) == 6 * 15


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@on_trio
async def test_a_forked_child_does_not_hold_the_owners_port(entry, file):
    with socket.create_server(("127.0.0.1", 0)) as free:
        options = {"listen": f"127.0.0.1:{free.getsockname()[1]}", "token": TOKEN}
    (ready, tell_ready), (may_end, tell_to_end) = os.pipe(), os.pipe()
    async with sharing(entry, file, **options):
        await says(entry, file)
        if not (child := os.fork()):
            os._exit(os.write(tell_ready, b".") and len(os.read(may_end, 1)))
        os.read(ready, 1)
    try:
        async with sharing(entry, file, **options):
            assert await says(entry, file) == "hi"
    finally:
        os.write(tell_to_end, b".")
        os.waitpid(child, 0)
        for descriptor in (ready, tell_ready, may_end, tell_to_end):
            os.close(descriptor)


@on_trio
async def test_stopping_a_blocking_hub_ends_a_watch_in_another_thread(entry, file):
    async with sharing(entry, file) as owner, anyio.create_task_group() as tasks:
        hub, seen = connect(file), []

        def follow():
            with hub.session("echo", "alice").watch(after=0) as events:
                seen.extend(events)

        tasks.start_soon(anyio.to_thread.run_sync, follow)
        await owner.session("echo", "alice").prompt("x")
        await until(lambda: seen)
        hub.stop()


@on_trio
async def test_a_long_path_with_no_folder_for_its_link_is_an_error_of_the_call(entry, tmp_path, monkeypatch):
    async with sharing(entry, database := tmp_path / f"{'n' * 120}.db"):
        monkeypatch.setattr("coordinator.protocol.sockets._SHORT_ROOT", str(tmp_path / "missing"))
        with pytest.raises(InvalidInput, match="too long for a socket"):
            await says(entry, database)


@on_trio
async def test_the_socket_takes_a_batch_with_more_lists_than_one_message_may_have(entry, file, monkeypatch):
    monkeypatch.setattr("coordinator.http.requests.most_containers", lambda limits: 0)
    async with sharing(entry, file), entry.connect(file) as hub:
        assert await hub.session("echo", "alice").send_many([Message("x", data=[[]] * 1000)] * 3)
