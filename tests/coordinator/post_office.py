"""Agents and an adapter for the directory's tests."""

from contextlib import asynccontextmanager

import attrs
import trio

from coordinator import Agent, Capabilities, DeliveryOutcome, DirectoryEntry, Message, open_coordinator
from coordinator_storage.environment import Environment

OUTSIDE = "session:shell-1"


def outsider(address=OUTSIDE, **fields):
    fields.setdefault("capabilities", Capabilities(notify_when_idle=True))
    return DirectoryEntry(address=address, runtime_kind="shell", **fields)


class ShiftedClock(Environment):
    ahead_ms = 0

    def now_ms(self):
        return super().now_ms() + self.ahead_ms


@attrs.define
class Shell:
    """An adapter that answers as it is told to."""

    answer: object = DeliveryOutcome(status="delivered")
    alive: set = attrs.field(factory=set)
    got: list = attrs.field(factory=list)
    called: trio.Event = attrs.field(factory=trio.Event)
    runtime_kind = "shell"

    async def deliver(self, entry, envelope):
        self.got.append(envelope)
        self.called.set()
        return await self.answer() if callable(self.answer) else self.answer

    async def is_alive(self, entry):
        return entry.address in self.alive


class PostOffice:
    """Its agent sends mail when asked to, stalls on "block" until `unblock`, and keeps what it gets."""

    def __init__(self):
        self.shell = Shell()
        self.clock = ShiftedClock()
        self.unblock = trio.Event()
        self.blocked = trio.Event()
        self.signals = []

    async def handle(self, turn):
        message = turn.message
        if message.kind == "signal":
            self.signals.append((turn.session.id, message))
        elif message.data is not None:
            return attrs.asdict(await turn.tell("tell", **message.data))
        if message.body == "block":
            self.blocked.set()
            await self.unblock.wait()
        return None

    def got(self, id, type="message"):
        return [message.body for who, message in self.signals if (who, message.type) == (id, type)]

    @asynccontextmanager
    async def open(self, database=":memory:", *, inbound=None, agents=(), **options):
        agents = [Agent("bot", self.handle, inbound=inbound), *agents]
        options = {"adapters": [self.shell], "drain": 0, "environment": self.clock, **options}
        async with open_coordinator(database, agents=agents, **options) as self.hub:
            yield self.hub

    async def named(self, name, **options):
        session = self.hub.session("bot", name)
        await session.set_name(name, **options)
        return session

    async def busy(self, name):
        session = await self.named(name)
        await session.send("block")
        await self.blocked.wait()
        return session

    async def tell(self, to, body="hi", *, sender="ann", tenant=None, **options):
        order = Message("", data={"to": to, "body": body, **options})
        settlement = await self.hub.session("bot", sender).prompt(order, tenant=tenant)
        assert settlement.outcome == "completed", settlement.error
        return DeliveryOutcome(**settlement.result | {"candidates": tuple(settlement.result["candidates"])})


def verdict(outcome):
    return f"{outcome.status}: {outcome.reason}"
