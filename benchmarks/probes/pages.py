"""How long the console's pages take, and the longest that one holds the owner's loop."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import median
from time import perf_counter

import httpx
import trio

from coordinator import (
    Agent,
    Coordinator,
    Outgoing,
    Route,
    Sink,
    Turn,
    Undeliverable,
    open_coordinator,
)
from coordinator.cli.bench.echo import echo
from coordinator.http import create_app
from coordinator_storage import open_store
from coordinator_storage.copying import copy_database
from coordinator_storage.environment import Environment

from ..trial import Figures
from .aged import session_id
from .checks import require

_TOKEN = "benchmark"
_CLIENTS = 100
_LOADS = 7


async def _nothing() -> str:
    return "x" * 200


async def _troubled(turn: Turn) -> object:
    match turn.message.body.split():
        case ["ask"]:
            return await turn.ask("approval", "may I?")
        case ["fail"]:
            raise ValueError("it was asked to fail")
        case ["steps", count]:
            for number in range(int(count)):
                await turn.step(f"step {number}", _nothing)
    return "done"


async def _refuse(_: Outgoing) -> None:
    raise Undeliverable("nobody is there")


def _open(database: str, **options):
    agents = [Agent("echo", echo), Agent("troubled", _troubled)]
    return open_coordinator(database, agents=agents, sinks=[Sink("void", _refuse)], **options)


async def _for_each(count: int, act: Callable[[int], Awaitable[object]]) -> None:
    async def run(first: int) -> None:
        for number in range(first, count, _CLIENTS):
            await act(number)

    async with trio.open_nursery() as nursery:
        for first in range(_CLIENTS):
            nursery.start_soon(run, first)


async def _add_trouble(database: str, count: int) -> None:
    async with _open(database) as hub:

        def session(id: str):
            return hub.session("troubled", id)

        await session("steps").prompt(f"steps {count // 5}")
        await _for_each(count, lambda n: session(f"ask-{n}").send("ask"))
        await _for_each(count, lambda n: session(f"fail-{n}").prompt("fail"))
        await _for_each(count, lambda n: session(f"dead-{n}").prompt("hi", reply_to=Route("void", n)))
        await _for_each(count, lambda n: session(f"fail-{n}").schedule("daily", "hi", every=86_400))
        await _for_each(count - 1, lambda _: session("ask-0").send("hi"))
        while (now := hub.statistics()).running or now.waiting_for_slot or now.pending_deliveries:
            await trio.sleep(0.05)


def add_trouble(folder: Path, database: str, count: int) -> Figures:
    """So many each of questions, failures, dead replies, schedules and queued messages, and a long turn."""
    trio.run(_add_trouble, database, count)
    return {"count": count}


class _Stalls(trio.abc.Instrument):
    def __init__(self) -> None:
        self.longest = self._began_at = 0.0

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self._began_at = perf_counter()

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        self.longest = max(self.longest, perf_counter() - self._began_at)


async def _addresses(hub: Coordinator, copies: int) -> dict[str, str]:
    long_turn = await hub.session("troubled", "steps").history(limit=1)
    return {
        "Overview, 1 hour": "?window=1h",
        "Overview, 7 days": "?window=7d",
        "Sessions, recent": "sessions",
        "Sessions, an id": f"sessions?q={session_id(copies // 2, 7)}",
        "Sessions, no match": "sessions?q=nobody",
        "Sessions, waiting": "sessions?state=waiting",
        "A session": f"session?key=echo/{session_id(copies // 2, 7)}",
        "A session with a backlog": "session?key=troubled/ask-0",
        "A turn of many steps": f"turn?id={long_turn[0].submission_id}",
        "Inbox": "inbox",
        "Schedules": "schedules",
    }


class _Rewound(Environment):
    """Its clock starts from `at_ms`. A database that was filled a while ago would have an empty last hour."""

    def __init__(self, at_ms: int) -> None:
        super().__init__()
        self._behind_ms = super().now_ms() - at_ms

    def now_ms(self) -> int:
        return super().now_ms() - self._behind_ms


async def _time_pages(hub: Coordinator, copies: int, stalls: _Stalls) -> Figures:
    figures = {}
    transport = httpx.ASGITransport(create_app(hub, token=_TOKEN))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost/console/") as client:
        await client.post("sign-in", data={"token": _TOKEN}, headers={"Origin": "http://localhost"})
        await client.get("")  # The templates are compiled once.
        for title, address in (await _addresses(hub, copies)).items():
            times, longest = [], []
            for _ in range(_LOADS):
                stalls.longest, began_at = 0.0, perf_counter()
                require((await client.get(address)).status_code, 200, f"the status of {address}")
                await trio.lowlevel.checkpoint()
                times.append(1000 * (perf_counter() - began_at))
                longest.append(1000 * stalls.longest)
            figures[title] = {"median_ms": median(times), "most_ms": max(times), "stall_ms": median(longest)}
    return figures


async def _measure(database: str, copies: int, stalls: _Stalls) -> Figures:
    async with open_store(database, read_only=True) as store:
        filled_at = (await anext(store.inspector.failures()))["settled_at"]
    async with _open(database, environment=_Rewound(filled_at + 60_000)) as hub:
        commits = hub.statistics().commits
        figures = await _time_pages(hub, copies, stalls)
        require(hub.statistics().commits, commits, "the commits after all pages")
    return {"pages": figures}


def measure(folder: Path, database: str, copies: int) -> Figures:
    """`database` is a file, or the URL of a Postgres database that `copy` has filled."""
    stalls = _Stalls()
    return trio.run(_measure, database, copies, stalls, instruments=[stalls])


def copy(folder: Path, database: str, url: str) -> Figures:
    from tests.postgres_server import execute

    rows = trio.run(copy_database, database, url)
    execute(url, "vacuum analyze")  # Or the server would do these while it is measured.
    execute(url, "checkpoint")
    return {"rows": rows}
