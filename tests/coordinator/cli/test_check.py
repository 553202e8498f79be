"""`coordinator check` finds each kind of damage, and nothing in a healthy database."""

import json
from contextlib import aclosing, closing

import apsw
import pytest
import trio

from coordinator import Limits, Route, open_coordinator
from coordinator_storage import open_store
from coordinator_storage.inspection import checking

from .scene import AGENTS, SINKS, damage, key, run, run_json, until


def of(id):
    return f"session_key = '{key(id)}'"


def first(id, table="submissions"):
    return f"sequence = (select min(sequence) from {table} where {of(id)})"


DAMAGE = [
    (f"update submissions set status = 'lost' where {of('ask')}", "status", "does not fit"),
    (f"update submissions set outcome = null where {of('fail')}", "status", "does not fit"),
    (f"update submissions set settled_at = null where {of('fail')}", "status", "does not fit"),
    (f"update submissions set attempt_id = null where {of('ask')}", "status", "does not fit"),
    ("update submissions set joined_into = null where status = 'joined'", "status", "does not fit"),
    ("delete from payloads where submission_id in (select submission_id from markers)", "payload", "missing"),
    ("delete from payloads where submission_id in (select submission_id from delayed)", "payload", "missing"),
    (f"delete from submissions where {of('nothing')}", "lost", "has no submission"),
    ("update counters set value = 3", "sequence", "past the counter"),
    ("update debts set sequence = sequence + 1000", "sequence", "past the counter"),
    (f"delete from history where {of('fail')} and kind = 'input'", "history", "its input"),
    (f"delete from history where {of('fail')} and kind = 'settlement'", "history", "its settlement"),
    (
        f"insert into history select session_key, 99, kind, submission_id, data from history "
        f"where {of('fail')} and kind = 'settlement'",
        "once",
        "second settlement",
    ),
    (
        f"update delayed set submission_id = (select submission_id from submissions where {of('ask')})",
        "once",
        "both delayed and queued",
    ),
    (
        "update submissions set status = 'running', attempt_id = 'a' where status = 'queued'",
        "order",
        "overtaken",
    ),
    (
        f"update submissions set sequence = 0 where {of('plain')} and result = '\"three\"'",
        "order",
        "settled before",
    ),
    (f"update submissions set outcome = 'failed' where {first('gather')}", "join", "its outcome"),
    ("update submissions set joined_into = 'gone' where status = 'joined'", "join", "its outcome"),
    (f"update calls set submission_id = 'gone' where {of('fail')}", "call", "submission is missing"),
    ("update calls set waiting_since = null", "wait", "half marked"),
    (f"update calls set status = 'waiting', waiting_since = 1 where {of('fail')}", "wait", "turn is over"),
    ("delete from instances where id = 'ask'", "session", "instance is missing"),
    ("update instances set session_count = 2", "session", "count of sessions"),
    ("update sessions set delayed_count = 0", "session", "count of delayed"),
    (f"update states set session_key = 'gone' where {of('plain')}", "session", "session is gone"),
    ("delete from debt_bodies", "outbox", "body is missing"),
    ("delete from debts", "outbox", "never be sent"),
    ("delete from dispatches", "dispatch", "dispatch is missing"),
    ("delete from held_envelopes", "mail", "envelope is missing"),
    ("delete from holds", "mail", "no mailbox"),
    *(
        (f"update {table} set {column} = '{{'", "json", f"its {column} is not JSON")
        for table, column in [
            ("submissions", "result"),
            ("payloads", "payload"),
            ("history", "data"),
            ("calls", "result"),
            ("instances", "initial_data"),
            ("states", "state"),
            ("debt_bodies", "body"),
            ("dispatches", "plan"),
            ("task_messages", "message"),
            ("held_envelopes", "envelope"),
        ]
    ),
    ("update states set state = cast(x'ff' as text)", "storage", "not UTF-8"),
]


def findings(path, *options):
    result = run("check", path, "--json", *options)
    assert result.exit_code == 1
    return json.loads(result.stdout)["findings"]


def test_a_healthy_database_has_no_findings(scene):
    result = run("check", scene)
    assert (result.exit_code, result.stdout[:11]) == (0, "No findings")


@pytest.mark.parametrize(("sql", "invariant", "words"), DAMAGE, ids=[case[1] for case in DAMAGE])
def test_each_invariant_can_fail(scene, sql, invariant, words):
    damage(scene, sql)
    assert any(found["invariant"] == invariant and words in found["problem"] for found in findings(scene))
    assert words in run("check", scene).stdout


def overwrite_root_page(path, name):
    with closing(apsw.Connection(str(path))) as connection:
        page = connection.execute("select rootpage from sqlite_schema where name = ?", (name,)).get
        size = connection.pragma("page_size")
    with open(path, "r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)


@pytest.mark.parametrize("name", ["encoded_submissions", "submissions_unsettled", "keys_by_age"])
def test_a_damaged_page_is_a_finding(scene, name):
    overwrite_root_page(scene, name)
    assert findings(scene)[0]["invariant"] == "storage"


def test_a_large_database_gets_the_one_long_read_only_on_request(scene, monkeypatch):
    monkeypatch.setattr(checking, "SHORT_READ_BYTES", 1000)
    overwrite_root_page(scene, "keys_by_age")
    assert not run_json("check", scene)["storage_checked"]
    assert "--full" in run("check", scene).stdout
    assert findings(scene, "--full")[0]["invariant"] == "storage"


def test_findings_are_bounded(scene):
    damage(
        scene,
        "with recursive n(i) as (select 1 union all select i + 1 from n where i < 5000) "
        "insert into payloads select i || '', '{}', null, null from n",
    )
    assert len(findings(scene)) == 100
    assert "over 100" in run("check", scene).stdout


def test_other_commands_point_to_check_when_a_row_is_unreadable(scene):
    damage(scene, "update dispatches set plan = '{'")
    result = run("show", scene, key("delegate"))
    assert (result.exit_code, "coordinator check" in result.stderr) == (1, True)


async def churn(hub):
    """Each step changes or removes rows that the step before it left."""
    session = hub.session("chat", "busy")
    while True:
        await session.send("later", delay=60)
        receipts = await session.send_many(["ask", "gather", "a", "fail"], reply_to=Route("phone", 1))
        await until(hub.questions)
        yield
        await hub.answer((await hub.questions())[0].id, "yes")
        await hub.wait(receipts[-1].submission_id)
        yield
        await session.delete()
        yield


async def test_the_commits_of_a_live_owner_are_no_findings(durable_database, monkeypatch):
    suspects, find_suspects = [], checking._suspects

    async def after_a_commit(*arguments):
        await anext(steps)
        suspects.extend(found := await find_suspects(*arguments))
        return found

    monkeypatch.setattr(checking, "_suspects", after_a_commit)
    async with (
        open_coordinator(durable_database, agents=AGENTS, sinks=SINKS, drain=0) as hub,
        open_store(durable_database, read_only=True) as store,
        aclosing(churn(hub)) as steps,
    ):
        for _ in range(5):
            await anext(steps)
            assert (await store.inspector.check())["findings"] == []
    assert suspects


async def test_a_check_ends_though_the_owner_writes_faster_than_it_reads(monkeypatch, tmp_path):
    find_suspects = checking._suspects

    async def after_more_work(journal, table, page):
        if table.name == "submissions":
            await hub.session("chat", "alice").send_many(["ask"] * 2 * len(page))
        return await find_suspects(journal, table, page)

    monkeypatch.setattr(checking, "_suspects", after_more_work)
    async with (
        open_coordinator(tmp_path / "bot.db", agents=AGENTS, limits=Limits(backlog=100), drain=0) as hub,
        open_store(tmp_path / "bot.db", read_only=True) as store,
    ):
        await hub.session("chat", "alice").send_many(["ask"] * 20)
        assert (await store.inspector.check())["ok"]


async def test_retention_leaves_no_findings(tmp_path):
    async with open_coordinator(tmp_path / "bot.db", agents=AGENTS) as hub:
        receipts = await hub.session("chat", "alice").send_many(["gather", "a", "fail", "b"])
        await hub.wait_idle()
    await trio.sleep(0.01)
    async with open_coordinator(tmp_path / "bot.db", agents=AGENTS, retain=0.001) as hub:

        async def has_expired():
            return await hub.get(receipts[-1].submission_id) is None

        await until(has_expired)
    async with open_store(tmp_path / "bot.db", read_only=True) as store:
        assert (await store.inspector.check())["findings"] == []


async def test_no_read_stays_open_between_pages(tmp_path):
    """An owner cannot open until it has emptied the log, which any open read prevents."""
    database, blocked = tmp_path / "bot.db", []
    async with open_coordinator(database, agents=AGENTS) as hub:
        await hub.session("chat", "alice").send_many(["hi"] * 20)
    with closing(apsw.Connection(str(database))) as writer:

        def write_and_empty_the_log(_):
            writer.execute("update counters set value = value + 1")
            blocked.append(writer.pragma("wal_checkpoint", "truncate")[0])

        async with open_store(database, read_only=True) as store:
            assert (await store.inspector.check(on_progress=write_and_empty_the_log))["ok"]
    assert len(blocked) > 5
    assert not any(blocked)
