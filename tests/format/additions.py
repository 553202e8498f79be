"""The program that left `format-2-additions.sqlite`, with all that format 2 added, and that finishes it.

`python -m tests.format.additions` wrote the file. Format 2 is released, so never write it again, and keep the
names and the arguments of these calls.
"""

from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import trio
from opentelemetry.trace import get_tracer, set_tracer_provider

import coordinator_storage as storage
from coordinator import (
    Agent,
    Rate,
    RetryAfter,
    Route,
    Sink,
    StepInterrupted,
    Subtask,
    open_coordinator,
)

from ..coordinator.api.rigs import DAY, HOUR, gather
from ..coordinator.spans import Spans
from .daemon import LATER_SECONDS, MADE_AT_MS
from .make_fixture import Fixed, stall, start, write

FIXTURE = Path(__file__).with_name("format-2-additions.sqlite")
SOON = datetime.fromtimestamp(MADE_AT_MS / 1000 + LATER_SECONDS, UTC)
"""It is 09:05 in Berlin."""
USER, STAFF = Route("im", "user", meta="first"), Route("im", "staff")
SECRETS = {"erased": "first secret", "in rows": "second secret", "in files": "third secret"}


class Additions:
    """With `hangs`, whatever is to be caught half done never returns, or fails."""

    def __init__(self, *, hangs):
        self.hangs = hangs
        self.released = trio.Event()
        self.wording = "new"
        self.effects, self.items = [], []

    def open(self, database, environment, **options):
        handlers = [self.echo, self.digest, self.worker, self.listener, self.asker, self.holder]
        handlers += [self.limited, self.flooded, self.parent, self.child, self.lingerer, self.adder]
        return open_coordinator(
            database,
            agents=[
                *(Agent(handler.__name__, handler, on_change="reuse") for handler in handlers),
                Agent("typist", self.typist, debounce=LATER_SECONDS, max_debounce=LATER_SECONDS),
            ],
            sinks=[Sink("im", self.show), Sink("slow", self.show_slowly)],
            rates=[Rate("model", 3, per=HOUR), Rate("search", 100, per=1)],
            drain=0,
            cancel_grace=LATER_SECONDS,
            environment=environment,
            **options,
        )

    async def do(self, label):
        self.effects.append(label)
        if self.hangs and label.endswith("hangs"):
            await self.released.wait()
        if self.hangs and label.endswith("fails"):
            raise ConnectionError("it is down")
        if self.hangs and label.endswith("floods"):
            raise RetryAfter(LATER_SECONDS)
        return label

    def step(self, turn, label, **options):
        return turn.step(label, self.do, label, **options)

    # Agents

    async def echo(self, turn):
        return turn.message.body

    async def digest(self, turn):
        await self.step(turn, turn.message.body)
        return [turn.schedule.name, turn.schedule.due_at - MADE_AT_MS]

    async def typist(self, turn):
        return [turn.message.body, *(message.body for message in await turn.take())]

    async def worker(self, turn):
        async def remember():
            self.effects.append("remember")
            turn.state["seen"] = ["é"]

        async def order():
            with suppress(StepInterrupted):
                return await self.step(turn, "pay, hangs", once=True)
            return await self.step(turn, "apologize, hangs")

        began = await turn.now()
        await turn.step("remember", remember)
        twins = await gather(*(partial(turn.step, "twin", self.do, label) for label in "ab"))
        ends = await gather(
            partial(turn.step, "order", order), partial(self.step, turn, "fetch, fails", retries=99)
        )
        return [began.date().isoformat(), turn.state, twins, ends]

    async def listener(self, turn):
        taken = await turn.take(wait=True)
        await self.step(turn, "listen")
        await self.step(turn, turn.message.body)
        return [message.body for message in taken]

    async def asker(self, turn):
        to = STAFF if turn.message.body == "staff" else None
        return await turn.ask("approve", self.wording if to else turn.message.body, to=to, returns=list[int])

    async def holder(self, turn):
        try:
            await turn.ask("approve", "buy?")
        finally:
            with trio.CancelScope(shield=True):
                if turn.cancel_reason == "aborted":
                    await self.step(turn, "release")
                    await self.step(turn, "tidy, hangs")

    async def limited(self, turn):
        return [await self.step(turn, label, rate="model", cost=2) for label in ("first", "second")]

    async def flooded(self, turn):
        return await self.step(turn, "search, floods", rate="search", retries=1)

    async def parent(self, turn):
        completion = await turn.call("call", Subtask("task", "child", turn.message.body))
        await self.step(turn, f"report on {turn.message.body}, fails")
        return completion.results["task"].result

    async def child(self, turn):
        await self.step(turn, "begin")
        return await self.step(turn, turn.message.body)

    async def adder(self, turn):
        async def add():
            self.effects.append("add")
            turn.state["items"].append(turn.message.body)

        turn.state.setdefault("items", [])
        if turn.retry_of:
            turn.state["items"].append("the retry's")
        await turn.step("add", add)
        await self.step(turn, turn.message.body)
        return turn.state["items"]

    async def lingerer(self, turn):
        with trio.CancelScope(shield=True):
            if self.hangs:
                await self.released.wait()

    # Sinks

    async def show(self, item):
        if self.hangs and item.route.target == "down":
            raise ConnectionError("it is down")
        self.items.append(item)

    async def show_slowly(self, item):
        if self.hangs:
            raise RetryAfter(LATER_SECONDS, whole_sink=True)
        self.items.append(item)


async def first_id(session):
    return (await session.history(kinds=["input"]))[0].submission_id


async def leave_schedules(hub):
    schedule = hub.session("digest", "alice").schedule
    await schedule("daily", "daily", cron="5 9 * * *", tz="Europe/Berlin", catch_up=DAY, reply_to=USER)
    await schedule("single", "single", at=SOON, overlap="queue")
    await hub.session("digest", "failing").schedule("often", "digest, fails", every=4)
    await hub.session("digest", "running").schedule("often", "digest, hangs", every=4)
    await trio.sleep(9)


async def leave_waiting_work(hub):
    await hub.session("typist", "1").send_many(["a", "b"], priority=3)
    await start(hub, "echo", "timed", at=SOON, priority=-2)
    await start(hub, "listener", "waiting", "heard", reply_to=USER)
    await start(hub, "limited", "1", tenant="acme")
    await start(hub, "flooded", "1")
    await hub.session("echo", "paused").send("late", reply_to=Route("slow", 1), tenant="acme")
    await start(hub, "echo", "failing", "tried", reply_to=Route("im", "down"))
    await start(hub, "asker", "answered")
    await hub.session("asker", "answered").answer([1], key="answer", actor={"user": "zoë"})
    await hub.session("holder", "1").abort()
    for name in "Zoë", "Zed", "Zoë":
        await hub.session("echo", "renamed").set_name(name)
    await hub.session("echo", "renamed").set_inbound("hold")
    with get_tracer("host").start_as_current_span("mail"):
        await hub.directory.send("Zoë", "held")


async def leave_retries(hub):
    """One is yet to be made, one is under way, and two are queued behind a turn that hangs."""
    for message in "kept", "count, fails":
        await hub.session("adder", "1").prompt(message)
    await start(hub, "listener", "retried", "reply, fails", reply_to=USER)
    await hub.session("listener", "retried").send("taken", reply_to=Route("im", "user", meta="last"))
    await start(hub, "parent", "failed", "quick")
    await start(hub, "parent", "aborted", "slow, hangs")
    await hub.session("parent", "aborted").abort()
    await trio.sleep(1)
    await hub.retry(await first_id(hub.session("parent", "aborted")))
    await trio.sleep(1)
    for agent, id in ("listener", "retried"), ("parent", "failed"):
        await hub.session(agent, id).send(f"ahead of {id}, hangs", join=False)
        await hub.retry(await first_id(hub.session(agent, id)))


async def leave_erasures(hub, nursery):
    for id, secret in SECRETS.items():
        await start(hub, "lingerer" if id == "in rows" else "echo", id, secret)
    await hub.erase("echo", "erased", key="request")
    hub._root.current().journal.backend.wipe_free_space = _refuse
    nursery.start_soon(_erase, hub, "echo", "in files")
    nursery.start_soon(_erase, hub, "lingerer", "in rows")
    await trio.sleep(1)


async def _refuse():
    raise storage.Busy("the disk is full")


async def _erase(hub, agent, id):
    with suppress(storage.Busy):
        await hub.erase(agent, id)


async def settle_a_subtask(submissions):
    """Its parent is yet to hear of that."""
    running = await submissions.list_running_submissions()
    (it,) = (it for it in running if it.input.agent == "child" and it.input.message.body.startswith("ahead"))
    attempt = storage.AttemptRef(submission_id=it.submission_id, attempt_id=it.attempt_id)
    await submissions.complete_submission(attempt, result="by hand")


async def make(folder):
    """One life stops cleanly, the next is caught by a backup as if killed, and a store has the last."""
    environment, additions = Fixed(), Additions(hangs=True)
    additions.wording = "old"
    async with additions.open(folder / "live", environment, tracing=True) as hub:
        await start(hub, "worker", "1")
        await start(hub, "asker", "staff", "staff")
        await start(hub, "holder", "1")
    additions.wording = "new"
    async with (
        additions.open(folder / "live", environment, tracing=True) as hub,
        trio.open_nursery() as tasks,
    ):
        await hub.answer((await hub.questions(session=hub.session("asker", "staff")))[0].id, [0])
        await leave_schedules(hub)
        await leave_waiting_work(hub)
        await leave_retries(hub)
        stall(hub, "sweep")
        await start(hub, "echo", "deleted")
        await hub.directory.send(hub.session("echo", "deleted").address, "mail to sweep")
        await trio.sleep(1)
        await hub.session("echo", "deleted").delete()
        await leave_erasures(hub, tasks)
        await hub.backup(folder / "killed")
        additions.released.set()  # No stop can cancel what hangs behind a shield.
        tasks.cancel_scope.cancel()
    async with storage.open_store(folder / "killed", environment=environment) as store:
        await settle_a_subtask(store.submissions)
        await store.backup(folder / "vacuumed")
    return folder / "vacuumed"


if __name__ == "__main__":
    set_tracer_provider(Spans().provider)
    write(make, FIXTURE)
