"""The program that left the fixture half done, and that finishes it.

The fixture's records were made by these very calls, so their names and arguments must stay as they are.
"""

from contextlib import suppress

import trio

from coordinator import (
    Agent,
    DeliveryOutcome,
    Message,
    RetryAfter,
    Route,
    Sink,
    StepFailed,
    StepInterrupted,
    Subtask,
    Undeliverable,
    open_coordinator,
)

MADE_AT_MS = 1_800_000_000_000
LATER_SECONDS = 300
"""Every timer in the fixture is this long."""

AWKWARD = {
    "text": 'é e\u0301 雪 🙂 \u2028 \x00 \x1f \x7f " \\ / \n',
    "numbers": [0.1, -0.0, 2.0, 1e-7, 1.5e-5, 1e22, 5e-324, 123456789.125, 2**53 + 1, True],
    "keys": {"🙂": 1, "\uffff": 2, "é": 3, "Z": 4, "a": None},
}
"""JSON that encoders write or sort in different ways."""

ROUTE = Route("im", {"chat": "é", "weight": 0.5}, meta={"quote": 1})
OUTSIDE = "session:editor"


async def send_with_every_option(hub, data=AWKWARD):
    message = Message("héllo", kind="signal", type="greeting", data=data, attachments=[{"size": 1.5}])
    return await hub.session("chat", "zoë:100%", "side").send(
        message,
        key="clé",
        join=False,
        reply_to=ROUTE,
        delay=0.25,
        initial_data={"π": 3.14},
        uid=None,
        tenant="acme",
        actor={"user": "zoë"},
    )


class Daemon:
    """With `hangs`, whatever is to be caught half done never returns. It is its own adapter."""

    runtime_kind = "editor"

    def __init__(self, *, hangs):
        self.hangs = hangs
        self.steps, self.signals, self.items, self.envelopes = [], [], [], []

    def open(self, database, environment, *, without=None):
        handlers = [self.chat, self.worker, self.stopped, self.asker, self.timed, self.napper]
        handlers += [self.caller, self.spawner, self.watcher]
        agents = [Agent(handler.__name__, handler) for handler in handlers if handler.__name__ != without]
        return open_coordinator(
            database,
            agents=[*agents, Agent("wary", self.chat, inbound=lambda _: "hold")],
            sinks=[Sink("im", self.show), Sink("sms", self.text, at_most_once=True)],
            adapters=[self],
            drain=0,
            environment=environment,
        )

    async def hang(self):
        if self.hangs:
            await trio.sleep_forever()

    def heard_signal(self, turn):
        if turn.message.kind == "signal":
            self.signals.append((turn.session.id, turn.message.type, turn.message.body))
        return turn.message.kind == "signal"

    # Steps

    async def act(self, label, value=None):
        self.steps.append(label)
        if label == "fails":
            raise ValueError("it broke")
        if label.endswith("hangs"):
            await self.hang()
        return value

    # Agents

    async def chat(self, turn):
        self.heard_signal(turn)
        if turn.message.body == "fail":
            raise ValueError("no")
        turn.state["turns"] = turn.state.get("turns", 0) + 1
        if turn.message.body == "recall":
            return [turn.state, [[entry.kind, entry.data] for entry in await turn.history(kinds=["summary"])]]
        (turn.compact if turn.message.body == "summarize" else turn.append)({"saw": turn.message.body})
        return turn.message.body.upper()

    async def worker(self, turn):
        """It makes a call of each kind, and ends one in each way."""
        if self.heard_signal(turn):
            return None
        seen = {"step": await turn.step("a/b 100% é", self.act, "done", AWKWARD)}
        seen["loop"] = [await turn.step("loop", self.act, "loop", n) for n in range(2)]
        seen["nested"] = await turn.step("outer", turn.step, "inner", self.act, "inner", 7)
        try:
            await turn.step("fails", self.act, "fails")
        except StepFailed as failure:
            seen["failure"] = [failure.type, failure.message]
        with trio.move_on_after(0.1):
            seen["cancelled"] = await turn.step("cancelled", self.act, "cancelled, hangs")
        seen["taken"] = [message.body for message in await turn.take()]
        await turn.post("post", AWKWARD, to=ROUTE)
        seen["told"] = (await turn.tell("tell", "Zoë", "psst")).status
        await turn.spawn("spawn", Subtask("child", "chat", "spawned"))
        await turn.sleep("sleep", 0.1)
        seen["expired"] = await turn.ask("expired", "anyone?", timeout=0.1, default="nobody")
        with trio.move_on_after(0.1):
            seen["withdrawn"] = await turn.ask("withdrawn", "still there?")
        seen["called"] = (await turn.call("call", Subtask("child", "chat", "called"))).results["child"].result
        seen["answer"] = await turn.ask("answered", AWKWARD)
        with suppress(StepInterrupted):
            seen["once"] = await turn.step("once", self.act, "once, hangs", once=True)
        return seen

    async def stopped(self, turn):
        return await turn.step("outer", self._two_steps, turn)

    async def _two_steps(self, turn):
        first = await turn.step("first", self.act, "first", 1)
        return [first, await turn.step("second", self.act, "second, hangs", 2)]

    async def asker(self, turn):
        return None if self.heard_signal(turn) else await turn.ask("approve", turn.message.body)

    async def timed(self, turn):
        with trio.fail_after(LATER_SECONDS):
            return await self.asker(turn)

    async def napper(self, turn):
        await turn.sleep("nap", LATER_SECONDS)
        return "rested"

    async def caller(self, turn):
        tasks = Subtask("one", "asker", "first link"), Subtask("two", "chat", "second link", after=["one"])
        return {name: each.result for name, each in (await turn.call("chain", *tasks)).results.items()}

    async def spawner(self, turn):
        """The body names the child's agent."""
        if not self.heard_signal(turn):
            await turn.spawn("spawn", Subtask("child", turn.message.body, f"for {turn.session.id}"))

    async def watcher(self, turn):
        """The body names the session to watch."""
        if not self.heard_signal(turn):
            await turn.tell("watch", turn.message.body, "", notify_when_idle=True)

    # Sinks

    async def show(self, item):
        if self.hangs and item.route.target == "gone":
            raise Undeliverable("no such chat")
        if self.hangs and item.route.target == "busy":
            raise RetryAfter(LATER_SECONDS)
        self.items.append(item)

    async def text(self, item):
        self.items.append(item)
        await self.hang()

    # The adapter

    async def deliver(self, entry, envelope):
        self.envelopes.append(envelope)
        await self.hang()
        return DeliveryOutcome(status="delivered")

    async def is_alive(self, entry):
        return True
