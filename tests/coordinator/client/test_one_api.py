"""One suite for every kind of hub: each has the same methods, records and exceptions."""

import inspect
import json
import math
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime, timedelta
from functools import partial

import anyio
import jsonschema
import pytest

import coordinator
import coordinator.sync
from coordinator import (
    Busy,
    Closed,
    Conflict,
    Delta,
    DirectoryEntry,
    InvalidInput,
    Limits,
    Message,
    NotFound,
    Overloaded,
    Route,
    TooLarge,
    UnknownAgent,
)
from coordinator.client import hubs
from coordinator.features.messaging.directory import Directory
from coordinator.features.outbox.outbox import DeadItems
from coordinator.http.calls import Call
from coordinator.http.listening import TcpAddress
from coordinator.http.openapi import describe
from coordinator.http.routes import ROUTES
from coordinator.sync import hubs as blocking
from coordinator_storage.directory.store import CursorStore

from ...test_exports import parameters_of
from ..api.rigs import until
from .bot import OPTIONS

LIMITS = Limits(message_bytes=2**20, backlog=5)
TOKEN = "correct-horse"
DOCUMENT = describe(ROUTES)
IDS = ["a/b", ".", "..", "-", "100%", "line\nbreak", "zoë 🙂", "a:b?c#d&e+f", "\0", "{id}"]


class InThread:
    """Lets the suite await a blocking hub."""

    def __init__(self, inner):
        self._inner = inner

    def __getattr__(self, name):
        found = getattr(self._inner, name)
        if name in ("outbox", "directory", "cursors"):
            return InThread(found)
        if name == "session":
            return lambda *args: InThread(found(*args))
        if name == "watch":
            return partial(self._watch, found)
        return partial(self._call, found) if callable(found) else found

    @staticmethod
    async def _call(method, *args, **keywords):
        return await anyio.to_thread.run_sync(partial(method, *args, **keywords))

    @asynccontextmanager
    async def _watch(self, watch, **keywords):
        block = watch(**keywords)
        events = await self._call(block.__enter__)

        async def follow():
            while (event := await self._call(next, events, None)) is not None:
                yield event

        yield (following := follow())
        await following.aclose()
        block.__exit__(None, None, None)


def pytest_generate_tests(metafunc):
    if "kind" in metafunc.fixturenames:
        kinds = ["local", "client", "blocking", "owner", "follower", "url"]
        matrix = [(kind, "trio", "sqlite") for kind in kinds if kind not in ("owner", "follower")]
        matrix += [(kind, "asyncio", "sqlite") for kind in ("client", "owner", "follower")]
        metafunc.parametrize(("kind", "loop", "backend"), [*matrix, ("client", "trio", "postgres")])


@pytest.fixture
def open_hub(kind, backend, entry, file, request, monkeypatch):
    """It checks every JSON request and response against the OpenAPI document, too."""
    database = file if backend == "sqlite" else request.getfixturevalue("postgres_server").emptied_database()
    ports, bind, answer = [], TcpAddress.bind, Call.answer

    def check(content, schema):
        jsonschema.Draft202012Validator(DOCUMENT | schema["schema"]).validate(json.loads(content))

    async def answer_as_described(call, handler):
        response = await answer(call, handler)
        described = DOCUMENT["paths"][f"/{call.operation.path}"][call.operation.verb.lower()]
        content = described["responses"][str(response.status_code)].get("content", {})
        if response.media_type == "application/json":
            check(response.body, content[response.media_type])
        if call.body:
            check(call.body, described["requestBody"]["content"]["application/json"])
        return response

    def bind_and_tell(address):
        ports.append((listener := bind(address)).getsockname()[1])
        return listener

    monkeypatch.setattr(Call, "answer", answer_as_described)
    monkeypatch.setattr(TcpAddress, "bind", bind_and_tell)

    @asynccontextmanager
    async def open_hub():
        share = partial(entry.open_coordinator, database, shared=kind != "local", limits=LIMITS, **OPTIONS)
        async with AsyncExitStack() as stack:
            listen = {"listen": "127.0.0.1:0", "token": TOKEN} if kind == "url" else {}
            hub = await stack.enter_async_context(share(**listen))
            if kind == "blocking":
                hub = InThread(stack.enter_context(coordinator.sync.connect(database)))
            elif kind == "follower":
                hub = await stack.enter_async_context(share())
            elif kind in ("client", "url"):
                target = f"http://127.0.0.1:{ports[0]}" if ports else database
                hub = await stack.enter_async_context(entry.connect(target, token=TOKEN))
            yield hub

    return open_hub


def public_methods(cls):
    return {name for name, _ in inspect.getmembers(cls, inspect.isfunction) if not name.startswith("_")}


@pytest.mark.parametrize(
    ("local", "remote", "sync"),
    [
        (coordinator.Coordinator, hubs.RemoteCoordinator, blocking.Coordinator),
        (coordinator.Session, hubs.RemoteSession, blocking.Session),
        (Directory, hubs.RemoteDirectory, blocking.BlockingDirectory),
        (CursorStore, hubs.RemoteCursors, blocking.BlockingCursors),
        (DeadItems, hubs.RemoteDeadItems, blocking.BlockingDeadItems),
    ],
)
def test_a_client_has_every_method_of_a_hub_with_its_parameters(local, remote, sync):
    names = public_methods(local)
    assert names - vars(remote).keys() <= {"watch"}  # A hub's is in terms of a method that is overridden.
    assert public_methods(remote) == public_methods(sync) == names
    for name in names:
        first, *others = (parameters_of(getattr(cls, name)) for cls in (local, remote, sync))
        assert others == [first, first]


async def test_sending_and_waiting(open_hub):
    message = Message("b\ud83d", kind="signal", type="tick", data={"n": [1.0, None, 2**70]}, attachments=[1])
    async with open_hub() as hub:
        session = hub.session("describe", "alice", "work")
        options = {"actor": {"name": "al"}, "initial_data": None, "tenant": "acme", "join": 0, "priority": -3}
        receipt = await session.send(message, uid=None, **options)
        result = (await hub.wait(receipt.submission_id)).result
        assert (result["data"], result["session"]) == (message.data, ["alice", "work"])
        submission = await hub.get(receipt.submission_id)
        assert (submission.session_key, submission.outcome) == (session.key, "completed")
        input = submission.input
        assert (input.message.body, input.message.attachments) == ("b\ufffd", (1,))
        assert (input.uid, input.initial_data, input.join_while_busy) == (None, None, False)
        assert (receipt.duplicate, await hub.get("nothing")) == (False, None)

        session = hub.session("echo", "bob")
        receipts = await session.send_many(iter("abb"), keys=iter([None, "k", "k"]))
        assert [it.duplicate for it in receipts] == [False, False, True]
        with pytest.raises(Conflict) as conflict:
            await session.send("other", key="k")
        assert conflict.value.receipt == receipts[2]
        settlement = await session.prompt("c", at=datetime(2001, 1, 1, tzinfo=UTC))
        assert settlement == coordinator.Settlement(
            submission_id=settlement.submission_id, outcome="completed", result="c"
        )
        assert (await hub.get(settlement.submission_id)).kind == "direct"
        never = await session.send("d", delay=math.inf)
        assert (await hub.get(never.submission_id)).status == "delayed"
        assert await session.abort(delayed=True) == [never.submission_id]
        await hub.wait_idle()

        for id in IDS:
            assert (await hub.session("describe", id, id).prompt("x")).result["session"] == [id, id]


async def test_refusals(open_hub):
    async with open_hub() as hub:
        session, held = hub.session("echo", "alice"), hub.session("hold", "alice")
        await held.send("never")
        for kind, cause, call in [
            (UnknownAgent, "no agent", partial(hub.session("nobody", "alice").send, "x")),
            (InvalidInput, "str or a Message", partial(session.send, {"text": "x"})),
            (InvalidInput, "set", partial(session.send, Message("x", data={1}))),
            (InvalidInput, "NaN", partial(session.send, "x", initial_data=math.nan)),
            (InvalidInput, "surrogate", partial(session.send, "x", key="\ud800")),
            (InvalidInput, "key must be", partial(session.send, "x", key=7)),
            (InvalidInput, "naive", partial(session.send, "x", at=datetime(2030, 1, 1))),
            (InvalidInput, "seconds", partial(session.send, "x", delay="5")),
            (InvalidInput, "total_seconds", partial(session.send, "x", delay=timedelta(1))),
            (InvalidInput, "no sink", partial(session.send, "x", reply_to=Route("other", 1))),
            (InvalidInput, "must be a list", partial(session.send_many, "abc")),
            (InvalidInput, "one for each", partial(session.send_many, ["a"], keys=[])),
            (InvalidInput, "kind of entry", partial(session.history, kinds=["input,note"])),
            (InvalidInput, "limit", partial(hub.sessions, limit=-1)),
            (InvalidInput, "limit", partial(hub.sessions, limit=None)),
            (InvalidInput, "string", partial(hub.wait, 7)),
            (TooLarge, "bytes", partial(session.send, "x" * 2**21)),
            (Overloaded, "backlog", partial(session.send_many, ["x"] * 6)),
            (NotFound, "no submission", partial(hub.wait, "nothing")),
            (NotFound, "no submission", partial(hub.abort, "")),
            (NotFound, "no question", partial(hub.answer, "a/b", 1)),
            (NotFound, "no dead item", partial(hub.outbox.dismiss, "nothing")),
            (Busy, "unsettled", held.delete),
            (TypeError, "kye", partial(session.send, "x", kye="k")),
        ]:
            with pytest.raises(kind, match=cause):
                await call()
        assert await session.history() == []
        await hub.stop()
        with pytest.raises(Closed):
            await session.send("x")


async def test_looking(open_hub, tmp_path, entry):
    async with open_hub() as hub:
        session = hub.session("notes", "alice")
        await session.prompt("2100")
        await hub.session("echo", "bob").prompt("x", tenant="acme")
        for query, offsets in [
            ({}, range(1, 2103)),
            ({"limit": 1500}, range(603, 2103)),
            ({"after": 100, "before": 1102}, range(101, 1102)),
            ({"after": 0, "limit": 2}, [1, 2]),
            ({"kinds": {"input", "settlement"}}, [1, 2102]),
            ({"kinds": []}, []),
            ({"limit": 0}, []),
        ]:
            assert [it.offset for it in await session.history(**query)] == list(offsets)
        for tenant, ids in [("acme", ["bob"]), (None, ["alice"]), ("", [])]:
            assert [it.id for it in await hub.sessions(tenant=tenant)] == ids
        assert [it.id for it in await hub.sessions(limit=1)] == ["bob"]
        assert (await session.status()).state == "idle"
        await hub.backup(tmp_path / "copy.db")
        with pytest.raises(InvalidInput, match="exists"):
            await hub.backup(tmp_path / "copy.db")
        await session.delete()
        assert await session.history() == []
        statistics = await hub.statistics() if isinstance(hub, InThread) else hub.statistics()
        assert statistics.available
        assert (await InThread._call(lambda: hub.limits)) == LIMITS
    async with entry.open_coordinator(tmp_path / "copy.db", **OPTIONS) as copy:
        assert len(await copy.sessions()) == 2


async def test_watching(open_hub):
    async with open_hub() as hub:
        session = hub.session("echo", "a/b")
        await session.prompt("before")
        async with session.watch() as own, hub.watch(agent="echo") as all, session.watch(after=1) as old:
            await hub.session("describe", "other").prompt("unseen")
            id = (await session.prompt("now\n\ndata: x")).submission_id
            delta = Delta(submission_id=id, step=None, data="now\n\ndata: x", session_key=session.key)
            for watch in (own, all):
                events = [await anext(watch) for _ in range(3)]
                events.remove(delta)
                assert events == await session.history(after=2)
            assert (await anext(old)).data["result"] == "before"


async def test_questions_and_subagents(open_hub):
    async with open_hub() as hub:
        session = hub.session("parent", "alice")
        await session.prompt("go")
        (question,) = await until(partial(hub.questions, session=session))
        (dispatch,) = await session.children()
        assert dispatch.tasks[0].session_key == question.session_key
        assert await hub.questions(session="agent:parent:bob:default") == []
        assert await session.answer(None, actor={"name": "al"}) == question
        assert [await hub.answer(question.id, value) for value in (None, "other")] == [True, False]

        receipt = await hub.session("ask", "bob").send("may I?")
        assert (await until(hub.session("ask", "bob").status)).submission_id == receipt.submission_id
        assert await hub.abort(receipt.submission_id)
        assert (await hub.wait(receipt.submission_id)).error.code == "aborted"

        await hub.session("reader", "carol").prompt("found")
        await until(partial(hub.session("reader", "carol").history, after=3))
        (task,) = (await hub.session("reader", "carol").history())[-1].data["result"]["resources"]
        assert await hub.read(task["uri"]) == "found"


async def test_schedules(open_hub):
    async with open_hub() as hub:
        session, when = hub.session("echo", "alice", "work"), datetime(2999, 1, 1, tzinfo=UTC)
        daily = await session.schedule("a/b", "go", cron="0 8 1 1 *", tz="Europe/Berlin", overlap="queue")
        once = await session.schedule("once", Message("go"), at=when)
        often = await session.schedule("period", "go", every=timedelta(days=1).total_seconds())
        assert (daily.name, once.next_at, often.every) == ("a/b", when.timestamp() * 1000, 86_400)
        assert await session.schedules() == [daily, once, often]
        assert await hub.schedules(after=(session.key, "a/b"), limit=1) == [once]
        assert [await session.unschedule("a/b") for _ in range(2)] == [True, False]


async def test_repairing_and_erasing(open_hub, tmp_path):
    async with open_hub() as hub:
        session = hub.session("mended", "alice")
        failed = await session.prompt(str(tmp_path / "answer"), reply_to=Route("nowhere", 7, meta="m"))
        (info,) = await hub.submissions(outcome="failed", since=datetime(2001, 1, 1, tzinfo=UTC))
        assert (info.submission_id, failed.error.type) == (failed.submission_id, "StepFailed")
        assert await hub.submissions(after=info.cursor) == []
        assert await hub.submissions(needs_retry=True) == [info]
        (dead,) = await until(hub.outbox.dead)
        assert (dead.route.meta, dead.reason) == ("m", "blocked")
        await hub.outbox.retry(dead.id)
        await until(hub.outbox.dead)
        await hub.outbox.dismiss(dead.id)
        assert await hub.outbox.dead(limit=1) == []
        (tmp_path / "answer").write_text("42")
        receipt = await hub.retry(failed.submission_id)
        assert (await hub.wait(receipt.submission_id)).result == "42"
        await hub.erase("mended", "alice")
        assert (await hub.sessions(), await hub.outbox.dead()) == ([], [])


async def test_the_directory(open_hub):
    async with open_hub() as hub:
        directory, bob = hub.directory, hub.session("echo", "bob")
        await bob.set_name("Bob")
        await bob.set_inbound("hold")
        first, second = [await directory.send("Bob", body) for body in "ab"]
        assert [held.message.body for held in await directory.held(bob.address)] == ["a", "b"]
        assert await directory.discard(bob.address, first.message_id)
        assert (await directory.release(bob.address, second.message_id)).submission_id
        assert (await directory.receipt(first.message_id)).status == "refused"
        await directory.register(entry := DirectoryEntry(address="session:outside", runtime_kind="cli"))
        await directory.report_idle(entry.address)
        found = await directory.resolve(entry.address)
        assert (found.parsed, found.updated_at.tzinfo) == (entry.parsed, UTC)
        assert [it.address for it in await directory.list()] == [bob.address, entry.address]
        await directory.cursors.set(entry.address, "7")
        assert await directory.cursors.all() == {entry.address: "7"}
        await directory.cursors.remove(entry.address)
        assert await directory.cursors.get(entry.address) is None
        await directory.forget(entry.address)
        with pytest.raises(NotFound):
            await directory.resolve(entry.address)
        assert (await directory.recovery()).unavailable == ()


async def test_a_watch_may_begin_with_the_running_turns_deltas(open_hub, tmp_path):
    async with open_hub() as hub:
        session = hub.session("hold", "alice")
        async with session.watch() as live:
            receipt = await session.send(str(tmp_path / "go"))
            while not isinstance(delta := await anext(live), Delta):
                pass
        async with session.watch(draft=True) as late, session.watch(after=0, draft=True) as whole:
            assert [await anext(whole), await anext(whole)] == [*await session.history(), delta]
            assert await anext(late) == delta
        (tmp_path / "go").touch()
        await hub.wait(receipt.submission_id)
        async with session.watch(draft=True) as idle:
            await session.send("never")
            assert (await anext(idle)).submission_id != receipt.submission_id
