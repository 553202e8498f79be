"""Handlers, sinks and ways to wait that work on either loop."""

import inspect
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import trio

from coordinator import Agent, Route, Sink
from coordinator_storage import open_store
from coordinator_storage.environment import Environment

HOUR = 3600
DAY = 24 * HOUR
MOMENT = 0.03
"""Time for something to happen that should not. On a virtual clock, all that can happen does."""

CHAT = Route("out", {"chat": 7})


class VirtualWallClock(Environment):
    """Its wall clock follows trio's."""

    def now_ms(self):
        return 1_800_000_000_000 + round(trio.current_time() * 1000)

    async def wait_to_check_clock(self):
        await trio.sleep_forever()  # It never leaps, and polling through virtual months is slow.


def as_agents(agents):
    return [agent if isinstance(agent, Agent) else Agent(agent.__name__, agent) for agent in agents]


async def echo(turn):
    return turn.message.body


async def value_of(value):
    return value


async def until(condition):
    """Return the first true value of a function, which may be async."""
    pause = 0.001
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        await anyio.sleep(pause)
        pause *= 1.2


async def until_state(session, state):
    async def has_state():
        return (await session.status()).state == state

    await until(has_state)


async def gather(*functions):
    results = [None] * len(functions)

    async def run(index):
        results[index] = await functions[index]()

    async with anyio.create_task_group() as tasks:
        for index in range(len(functions)):
            tasks.start_soon(run, index)
    return results


async def settled(hub, receipts):
    return [await hub.wait(receipt.submission_id) for receipt in receipts]


async def retried(hub, failed, **options):
    return await hub.wait((await hub.retry(failed.submission_id, **options)).submission_id)


async def result_of(session, message="go", **options):
    settlement = await session.prompt(message, **options)
    assert (settlement.outcome, settlement.error) == ("completed", None)
    return settlement.result


async def inputs_of(session):
    return [entry.data["body"] for entry in await session.history(kinds=["input"])]


def findings_in(path):
    """What `coordinator check --full` finds. A store needs trio, whatever the test's loop is."""

    async def check():
        async with open_store(path, read_only=True) as store:
            return (await store.inspector.check(full=True))["findings"]

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(trio.run, check).result()


class Gates:
    """Named places where a handler stops until the test lets it go on."""

    def __init__(self):
        self.arrivals = []
        self._opened = defaultdict(anyio.Event)

    async def stop_at(self, name="gate"):
        self.arrivals.append(name)
        await self._opened[name].wait()
        return name

    async def stop_stubbornly(self, name="gate"):
        """Ignore cancellation: trio's by a shield, and asyncio's by catching it."""
        self.arrivals.append(name)
        while not self._opened[name].is_set():
            with anyio.CancelScope(shield=True), suppress(anyio.get_cancelled_exc_class()):
                await self._opened[name].wait()
        return name

    async def reached(self, name="gate", times=1):
        await until(lambda: self.arrivals.count(name) >= times)

    def open(self, *names):
        for name in names or ["gate"]:
            self._opened[name].set()

    async def chat(self, turn):
        """A handler that echoes, and first stops at the gate of each body that begins with "hold"."""
        if turn.message.body.startswith("hold"):
            await self.stop_at(turn.message.body)
        return turn.message.body


class Outside:
    """A sink that keeps what it is given. `behave(item)` runs first, and may wait or raise."""

    def __init__(self, behave=None, name="out", **options):
        self.tried = []
        self.times = []
        self.delivered = []
        self.sink = Sink(name, self._deliver, **options)
        self._behave = behave

    async def _deliver(self, item):
        self.tried.append(item)
        self.times.append(anyio.current_time())
        if self._behave is not None:
            await self._behave(item)
        self.delivered.append(item)

    @property
    def said(self):
        return [item.data["result"] if item.kind == "settlement" else item.data for item in self.delivered]
