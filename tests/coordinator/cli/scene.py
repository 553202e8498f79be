"""A coordinator in which every chat is silent for a reason of its own."""

import json
from contextlib import asynccontextmanager, closing

import apsw
import trio
from click.testing import CliRunner

from coordinator import Agent, RetryAfter, Route, Sink, Subtask, Undeliverable, open_coordinator
from coordinator.cli import main
from coordinator_storage import Address, Envelope, HeldMessageRecord, open_store
from coordinator_storage.environment import Environment
from coordinator_storage.journal.sqlite.layout import layout_of
from coordinator_storage.schema import SCHEMA

HOSTILE = "\x1b]0;owned\x07\x1b[2J\x9b31m\r\x7f\u202e[bold red]x[/nope]\nFORGED"


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def run_json(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def key(id, agent="chat"):
    return f"agent:{agent}:{id}:default"


def codes(report):
    return [reason["code"] for reason in report["reasons"]]


class Later(Environment):
    def __init__(self, seconds):
        super().__init__()
        self._seconds = seconds

    def now_ms(self):
        return super().now_ms() + self._seconds * 1000


async def same(value):
    return value


async def chat(turn):
    await turn.step("think", same, turn.message.body)
    turn.state["last"] = turn.message.body
    turn.append({"saw": turn.message.body})
    match turn.message.body:
        case "ask":
            return await turn.ask("approve", turn.message.data or HOSTILE)
        case "sleep":
            await turn.sleep("nap", 7200)
        case "delegate":
            await turn.call("team", Subtask("a", "chat", "ask"), Subtask("b", "chat", "hi", after=["a"]))
        case "hang":
            await turn.take()
            await trio.sleep_forever()
        case "gather":
            await turn.take()
        case "fail":
            raise RuntimeError(HOSTILE)
        case "nothing":
            return None
    return turn.message.body


async def deliver(item):
    if item.route.target == "dead":
        raise Undeliverable(HOSTILE)
    if item.route.target == "flaky":
        raise RetryAfter(1800)


AGENTS = [Agent("chat", chat)]
SINKS = [Sink("phone", deliver)]


async def until(condition):
    with trio.fail_after(30):
        while not await condition():
            await trio.sleep(0.01)


async def hold_mail(database):
    envelope = Envelope(
        message_id="m1", created_at=1, expires_at=2**50, to=str(Address(session_id=key("held"))), body=HOSTILE
    )
    record = HeldMessageRecord(
        receiver=envelope.to, message_id="m1", message=envelope, held_at=1, kind="explicit", reason=HOSTILE
    )
    async with open_store(database) as store:
        await store.directory.mailboxes.hold(record)


@asynccontextmanager
async def open_scene(database):
    """Yields the hub, and each chat's submission ids, once all have come to rest."""
    await hold_mail(database)
    async with open_coordinator(database, agents=AGENTS, sinks=SINKS, lease=600, drain=0) as hub:
        ids = {}

        async def send(id, *bodies, **options):
            receipts = await hub.session("chat", id).send_many(bodies, **options)
            ids.setdefault(id, []).extend(receipt.submission_id for receipt in receipts)

        for body in ("ask", "sleep", "delegate", "fail", "nothing"):
            await send(body, body)
        await send("hang", "hang", "joins")
        await send("hang", "waits", "waits too", join=False)
        await send("gather", "gather", "joins")
        await send("plain", "one", "two", "three")
        await send("held", "hello")
        await send("delayed", "later", delay=7200)
        await send("dead", "hello", reply_to=Route("phone", "dead"))
        await send("flaky", "hello", "again", reply_to=Route("phone", "flaky"))
        await send(HOSTILE, HOSTILE)
        for id in ("fail", "nothing", "gather", "plain", "held", "dead", "flaky", HOSTILE):
            await hub.wait(ids[id][-1])

        async with open_store(database, read_only=True) as store:

            async def is_at_rest():
                status = await store.inspector.status()
                return (
                    status["busy_sessions"] == {"running": 1, "waiting": 4}
                    and status["outbox"] == {"dead": 1, "retrying": 1, "blocked": 1}
                    and (await hub.get(ids["hang"][1])).status == "joined"
                )

            await until(is_at_rest)
        yield hub, ids


def damage(path, sql):
    """Run SQL as if every table held plain values: on copies that hide the views, and then replace them."""
    encoded = [table for table in SCHEMA.tables if table.encodings]
    with closing(apsw.Connection(str(path))) as file, file:
        for table in encoded:
            file.execute(f"create temp table {table.name} as select * from main.{table.name}")
        file.execute(sql)
        for table in encoded:
            layout = layout_of(table)
            file.execute(f"delete from {layout.name}; {layout.insert_from(f'temp.{table.name}')}")
