"""A database of each format opens, and its work is finished, in every release."""

import hashlib
import json
import shutil
import typing
from contextlib import closing
from pathlib import Path

import apsw
import pytest
import trio

from coordinator import Conflict, Message
from coordinator_storage import DispatchInput, copy_database, open_store
from coordinator_storage.environment import Environment
from coordinator_storage.schema import SCHEMA
from coordinator_storage.submissions.inputs import split_session_key

from ..coordinator.api.rigs import until
from .daemon import AWKWARD, LATER_SECONDS, MADE_AT_MS, OUTSIDE, Daemon, send_with_every_option

FIXTURE = Path(__file__).with_name("format-1.sqlite")
VERSIONS = range(1, SCHEMA.version + 1)

VALUES = {
    "submissions.status": {"queued", "running", "joining", "joined", "terminalizing", "settled"},
    "submissions.kind": {"dispatch", "direct"},
    "submissions.outcome": {None, "completed", "failed", "aborted"},
    "submissions.excuse": {None, "stopped", "parked", "woken"},
    "calls.kind": {"step", "take", "post", "spawn", "tell", "ask", "sleep", "call"},
    "calls.status": {"started", "waiting", "done", "expired", "failed", "cancelled"},
    "history.kind": {"input", "note", "summary", "settlement"},
    "dispatches.status": {"open", "finalized", "applied", "abandoned"},
    "debts.kind": {"reply", "start", "progress", "notice", "abort", "delete", "collect", "idle"},
    "holds.kind": {"default", "explicit"},
}
ADDED_IN_FORMAT_2 = {
    "calls.kind": {"now", "cancel", "follow_up"},
    "calls.status": {"running", "interrupted", "replaced"},
}
STATES = [
    "submissions where canonical_ready_at is null",
    "submissions where status = 'queued' and abort_requested_at",
    "submissions where status = 'running' and abort_requested_at",
    "submissions where status = 'running' and input_applied_at is null",
    "submissions where recovery_requested_at",
    "sessions where deleted_at",
    "sessions where summary_offset",
    "sessions where parent_key is not null",
    "sessions where tenant is not null",
    "dispatches where plan is null",
    "publications where committed_at is null",
    "debts where dead_at",
    "debts where claimed_at",
    "debts where put_off_at",
    "name_leases where released_us",
    "name_leases where released_us is null",
    "deliveries where claimed_by is not null and outcome is null",
]


class Later(Environment):
    """Every lease and timer in the fixture has run out, and no turn's deadline has."""

    def __init__(self):
        super().__init__()
        self._started_at = trio.current_time()

    def now_ms(self):
        return MADE_AT_MS + round((2 * LATER_SECONDS + trio.current_time() - self._started_at) * 1000)


@pytest.fixture(params=VERSIONS, ids="format {}".format)
def version(request):
    return request.param


@pytest.fixture
def copy(tmp_path, version):
    return shutil.copy(FIXTURE.with_name(f"format-{version}.sqlite"), tmp_path / "copy.db")


@pytest.fixture
def stored(copy):
    with closing(apsw.Connection(str(copy))) as connection:
        yield lambda sql: connection.execute(sql).fetchall()


async def moved(copy, target):
    if target:
        await copy_database(copy, target)
    return target or copy


async def check(database):
    async with open_store(database, environment=Later()) as store:
        report = await store.inspector.check(full=True)
    assert report["ok"], report


async def settlement(hub, agent, id):
    """Of the session's first turn."""
    first, *_ = await hub.session(agent, id).history(kinds=["input"])
    return await hub.wait(first.submission_id)


@pytest.mark.parametrize("version", [1])
def test_the_fixture_has_a_row_in_every_table_and_state(stored, version):
    assert stored("pragma application_id") == [(0x53434F52,)]
    assert stored("pragma user_version") == [(1,)]
    tables = [name for (name,) in stored("select name from sqlite_schema where type = 'table'")]
    assert [rows for rows in [*tables, *STATES] if not stored(f"select 1 from {rows}")] == []
    for place, expected in VALUES.items():
        table, column = place.split(".")
        assert {value for (value,) in stored(f"select {column} from {table}")} == expected, place


def test_no_state_is_declared_that_the_fixture_lacks():
    """An older release cannot read a new state, so one needs a new version too."""
    rows = {
        table.name: dict(zip(table.names, typing.get_type_hints(table.row_type).values(), strict=True))
        for table in SCHEMA.tables
    }
    for place in VALUES.keys() - {"debts.kind"}:
        table, column = place.split(".")
        hint = rows[table][column]
        literal = typing.get_args(hint)[0] if None in VALUES[place] else hint
        assert set(typing.get_args(literal)) == VALUES[place] - {None} | ADDED_IN_FORMAT_2.get(
            place, set()
        ), place


def layout_of(path):
    with closing(apsw.Connection(str(path))) as connection:
        columns = connection.execute(
            'select t.name, t.wr, t.strict, c.cid, c.name, c.type, c."notnull", c.pk '
            "from pragma_table_list t, pragma_table_info(t.name) c where t.name not like 'sqlite%'"
        )
        indexes = connection.execute("select sql from sqlite_schema where type = 'index' and sql is not null")
        return {*columns, *(sql.replace('"', "").lower() for (sql,) in indexes)}


async def test_the_schema_changes_only_with_a_new_version_and_a_migration(copy, tmp_path):
    assert sorted(SCHEMA.migrations) == list(range(1, SCHEMA.version))
    for path in copy, tmp_path / "new.db":
        async with open_store(path):
            pass
    assert layout_of(copy) == layout_of(tmp_path / "new.db"), "see Migrations in docs/internals/format.md"


def test_ids_and_digests_are_derived_as_documented(stored):
    def derive(*parts):
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:32]

    for submission_id, call_id, path in stored("select submission_id, call_id, path from calls"):
        assert call_id == f"{submission_id}.{derive(path)[:20]}"
    assert {("a%2Fb 100%25 é#1",), ("loop#2",), ("outer#1/inner#1",)} <= set(stored("select path from calls"))
    for call_id, dispatch_id in stored("select call_id, data from calls where kind in ('spawn', 'call')"):
        assert json.loads(dispatch_id) == derive(call_id, "dispatch")
    for dispatch_id, plan in stored("select dispatch_id, plan from dispatches where plan is not null"):
        for task in json.loads(plan)["tasks"]:
            assert task["submission_id"] == derive(dispatch_id, task["name"])
    for call_id, result in stored("select call_id, result from calls where kind = 'tell'"):
        assert json.loads(result)["message_id"] == derive(call_id, "tell")
    for debt_id, submission_id in stored("select debt_id, submission_id from debts where kind = 'reply'"):
        assert debt_id == derive(submission_id, "settlement")
    assert stored("select digest from keys where key = 'hello'") == [
        (derive('["hello","user",null,null,null,null,null,null,null,null,null]'),)
    ]


async def finish(hub):
    """Answer the three open questions, release the held mail, and wait for the rest."""
    questions = [question for question in await hub.questions() if question.data != "for abort"]
    assert sorted(question.data for question in questions) == ["first link", "go", "go"]
    for question in questions:
        assert await hub.answer(question.id, "approved")
    address = hub.session("chat", "holding").address
    (held,) = await hub.directory.held(address)
    assert (await hub.directory.release(address, held.message_id)).status == "delivered"
    await until(lambda: hub.session("chat", "delayed").history())
    await hub.wait_idle()


async def check_turns(hub):
    assert (await settlement(hub, "worker", "crashed")).result == {
        "step": AWKWARD,
        "loop": [0, 1],
        "nested": 7,
        "failure": ["ValueError", "it broke"],
        "taken": ["and this"],
        "told": "delivered",
        "expired": "nobody",
        "called": "CALLED",
        "answer": "yes",
    }
    joined = await hub.session("worker", "crashed").send("and this", key="joined")
    host = await settlement(hub, "worker", "crashed")
    assert (await hub.wait(joined.submission_id)).answered_by == host.submission_id
    for agent, id, result in [
        ("stopped", "stopped", [1, 2]),
        ("asker", "parked", "approved"),
        ("timed", "woken", "approved"),
        ("napper", "asleep", "rested"),
        ("caller", "calling", {"one": "approved", "two": "SECOND LINK"}),
        ("chat", "delayed", "GO"),
    ]:
        assert (await settlement(hub, agent, id)).result == result
    for id in "unready", "unapplied", "host", "joining":
        assert (await hub.wait(id)).result == id.upper()
    assert (await hub.wait("reserved")).result == "as reserved"
    for id in "stamped", "stamped in the queue":
        assert (await hub.wait(id)).outcome == "aborted"
    recalled = await hub.session("chat", "alice").prompt("recall")
    assert recalled.result == [{"turns": 4}, [["summary", {"saw": "summarize"}]]]


async def check_outbox_and_mail(hub, daemon):
    assert sorted(daemon.signals) == [
        ("collect", "completion", "built ✓"),
        ("crashed", "completion", "SPAWNED"),
        ("holding", "message", "held"),
        ("idle", "idle", "Zoë is idle"),
        ("notice", "completion", "FOR NOTICE"),
        ("parked", "queued", "behind"),
        ("progress", "completion", "yes"),
        ("start", "completion", "FOR START"),
        ("subscribed", "idle", f"{hub.session('asker', 'parked').address} is idle"),
    ]
    assert sorted((item.session_key, item.data["result"], item.attempt) for item in daemon.items) == [
        ("agent:asker:parked:default", "approved", 1),
        ("agent:chat:put off:default", "GO", 2),
    ]
    assert [item.reason.partition(":")[0] for item in await hub.outbox.dead()] == [
        "no such chat",
        "uncertain",
    ]
    assert await hub.questions() == []
    assert daemon.envelopes == []
    assert (await hub.directory.send("editor", "claimed", key="clé")).status == "delivery_uncertain"
    assert (await hub.directory.send("wary", "held for a while", key="clé")).status == "refused"
    assert (await hub.directory.send("Formerly", "stale")).status == "refused"
    assert (await hub.directory.resolve("editor")).process_identity.pid == 7
    assert await hub.directory.cursors.get(OUTSIDE) == "line 12"


async def test_a_coordinator_finishes_all_its_work_and_repeats_no_step(copy, stored, target):
    ((orphan,),) = stored("select session_key from debts where kind = 'delete'")
    database, daemon = await moved(copy, target), Daemon(hangs=False)
    await check(database)
    with trio.fail_after(60):
        async with daemon.open(database, Later()) as hub:
            await finish(hub)
            await check_turns(hub)
            await check_outbox_and_mail(hub, daemon)
            assert orphan not in [session.key for session in await hub.sessions()]
    assert daemon.steps == ["second, hangs"]  # The one that was cut short, and may run again.
    await check(database)


async def test_old_keys_still_dedupe(copy, target):
    database = await moved(copy, target)
    async with Daemon(hangs=False).open(database, Later()) as hub:
        assert (await send_with_every_option(hub)).duplicate
        assert (await send_with_every_option(hub, dict(reversed(AWKWARD.items())))).duplicate
        with pytest.raises(Conflict):
            await send_with_every_option(hub, {**AWKWARD, "text": "other"})
        assert (await hub.session("chat", "deleted").send("go", key="k")).duplicate
        assert (await hub.session("chat", "alice").prompt("fail", key="fail")).error.message == "no"

        aborted = hub.session("asker", "aborted")
        old, new = await aborted.send("go", key="k"), await aborted.send("newer")
        assert await aborted.abort(key="stop") == [old.submission_id]
        assert (await hub.get(new.submission_id)).abort_requested_at is None

        address = hub.session("chat", "holding").address
        repeat = await hub.directory.send(address, "held", key="clé")
        assert [held.message_id for held in await hub.directory.held(address)] == [repeat.message_id]
    async with open_store(database) as store:
        replay = DispatchInput(
            dispatch_id="receipted", agent="chat", id="receipted", message=Message(""), accepted_at=0
        )
        assert (await store.submissions.admit_dispatch(replay)).receipt.accepted_at == MADE_AT_MS


async def test_erasing_everyone_in_it_leaves_none_of_their_text(copy, target, stored, autojump_clock):
    roots = stored(
        "select session_key from sessions union select session_key from submissions "
        "union select session_id from dispatches "
        "except select session_key from sessions where parent_key is not null"
    )
    people = [split_session_key(key)[:2] for (key,) in roots if key.startswith("agent:")]
    words = [b"psst", "héllo".encode(), b"first link", b"spawned", b"anyone?", b"no such chat"]
    assert all(word in Path(copy).read_bytes() for word in words)
    database, backup = await moved(copy, target), Path(copy).with_name("backup.db")
    async with Daemon(hangs=False).open(database, Later()) as hub:
        for agent, id in people:
            await hub.erase(agent, id)
        await hub.backup(backup)
        files = [backup] if target else list(backup.parent.iterdir())
        assert [(it.name, word) for it in files for word in words if word in it.read_bytes()] == []
    await check(database)
    with closing(apsw.Connection(str(backup))) as left:
        tables = {it.name for it in SCHEMA.tables if left.execute(f"select count(*) from {it.name}").get}
    kept = {"sessions", "keys", "abort_keys", "receipts", "counters", "deliveries"}
    assert tables == kept | {"directory_entries", "cursors", "name_leases"}  # Those of an outside runtime.
