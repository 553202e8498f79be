"""The commands that change something, through a real owner."""

import json

import pytest
from click.testing import CliRunner

from coordinator import Route
from coordinator.cli import main
from coordinator.sync import connect

from ..http.servers import TOKEN, eventually, run_server


def invoke(*arguments, status=0, **options):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, bot = tmp_path_factory.mktemp("acting"), "tests.coordinator.client.bot"
    with run_server(folder, "--sinks", f"{bot}:SINK", agents=f"{bot}:AGENTS") as server:
        server.connect()
        server.database = folder / "bot.db"
        yield server


@pytest.fixture
def hub(server):
    with connect(server.database) as hub:
        yield hub


@pytest.fixture(params=["file", "url"])
def by(request):
    return request.param


@pytest.fixture
def run(server, by):
    target = server.database if by == "file" else f"http://127.0.0.1:{server.port}"
    return lambda command, *arguments, **options: invoke(
        command, target, *arguments, env={"COORDINATOR_TOKEN": TOKEN}, **options
    )


def test_send(run, by):
    assert run("send", f"echo/{by}", "two\nlines \x1b[2J", "--wait") == "two\nlines \\x1b[2J\n"
    assert run("send", f"echo/{by}", "-", "--wait", input="\ufeffzoë".encode()) == "zoë\n"
    assert "not UTF-8" in run("send", f"echo/{by}", "-", input=b"\xe9", status=1)
    receipt = json.loads(run("send", f"echo/{by}", "x", "--key", "k", "--json"))
    assert run("send", f"echo/{by}", "x", "--key", "k") == f"Already queued as {receipt['submission_id']}.\n"
    assert "failed: KeyError" in run("send", f"fail/{by}", "x", "--wait", status=1)
    assert "no agent 'caht'" in run("send", "caht/alice", "x", status=1)
    assert "like chat/alice" in run("send", "alice", "x", status=1)


def test_answer_and_abort(run, hub, by):
    session = hub.session("ask", by)
    first, second, third = session.send_many(["1?", "2?", "3?"])
    (question,) = eventually(lambda: hub.questions(session=session))
    assert "write true or false" in run("answer", question.id, "yes", status=2)
    short = question.id[:-3] if by == "file" else question.id
    assert run("answer", short, '"yes"', "--actor", '{"name": "al"}') == "Answered.\n"
    assert "closed" in run("answer", question.id, "-1", status=1)
    assert hub.wait(first.submission_id).result == "yes"
    assert run("abort", second.submission_id) == f"Aborting {second.submission_id}.\n"
    assert hub.wait(second.submission_id).outcome == "aborted"
    assert json.loads(run("abort", f"ask/{by}", "--json")) == {"submission_ids": [third.submission_id]}
    assert "it has settled" in run("abort", first.submission_id)
    hub.wait(third.submission_id)
    assert "no unsettled work" in run("abort", f"ask/{by}")


def test_retry_and_dismiss(run, hub, by, tmp_path):
    failed = hub.session("mended", by).prompt(str(tmp_path / "answer"), reply_to=Route("nowhere", by))
    (dead,) = eventually(hub.outbox.dead)
    assert "delivered again" in run("retry", dead.id)
    assert eventually(hub.outbox.dead)[0].attempt > dead.attempt
    assert "dismissed" in run("dismiss", dead.id)
    assert hub.outbox.dead() == []
    (tmp_path / "answer").write_text("42")
    assert run("retry", failed.submission_id, "--wait") == "42\n"
    hub.outbox.dismiss(eventually(hub.outbox.dead)[0].id)
    assert "there is no" in run("retry", "nothing", status=1)


def test_erase_asks_first(run, hub, by):
    for id, name in [(f"a/{by}", "default"), (f"a/{by}", "work"), (f"a/{by}2", "default")]:
        hub.session("describe", id, name).prompt("x")

    def left():
        return [info.id for info in hub.sessions(agent="describe") if by in info.id]

    for input in ("n\n", ""):
        assert "with 2 sessions? This cannot be undone" in run(
            "erase", f"describe/a/{by}", input=input, status=1
        )
    assert "one session" in run("erase", f"describe/a/{by}/work", "--yes", status=2)
    assert "Found 'nobody'" in run("erase", "describe/nobody", "--yes")
    assert len(left()) == 3
    assert "Erased" in run("erase", f"describe/a/{by}", input="y\n")
    assert left() == [f"a/{by}2"]
    assert "1 session." in run("erase", "describe", f"a/{by}2", "--yes")
    assert left() == []


def test_without_a_listening_owner_they_say_how_to_get_one(hub, tmp_path):
    hub.backup(tmp_path / "copy.db")
    assert "shared=True" in invoke("send", tmp_path / "copy.db", "echo/a", "x", "--timeout", 0.05, status=1)
    assert "no database" in invoke("send", tmp_path / "typo.db", "echo/a", "x", status=1)
    assert "$COORDINATOR_TOKEN" in invoke("send", "http://127.0.0.1", "echo/a", "x", status=1)
    assert not (tmp_path / "typo.db").exists()
