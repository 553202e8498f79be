"""What one directory send costs, with few named sessions and with many.

Each send goes to a name drawn at random, and is timed until its receipt is durable. The
receiver's turn ends before the next send starts, and is not timed. The databases take turns send
by send, so that other load on the machine falls on them alike.
"""

import random
import statistics
from contextlib import AsyncExitStack
from pathlib import Path
from time import perf_counter

import trio

from coordinator import Agent, Coordinator, Turn, open_coordinator

from ..trial import Figures
from .checks import require

_NAMED_AT_ONCE = 500


async def _ignore(turn: Turn) -> None:
    pass


async def _name_sessions(database: Path, sessions: int) -> None:
    async with open_coordinator(database, agents=[Agent("bot", _ignore)]) as hub:
        for start in range(0, sessions, _NAMED_AT_ONCE):
            async with trio.open_nursery() as nursery:
                for number in range(start, min(start + _NAMED_AT_ONCE, sessions)):
                    nursery.start_soon(hub.session("bot", str(number)).set_name, f"name-{number}")


async def _time_send(hub: Coordinator, name: str) -> float:
    started_at = perf_counter()
    outcome = await hub.directory.send(name, "hello")
    milliseconds = 1000 * (perf_counter() - started_at)
    require(outcome.status, "delivered", "the outcome of a send")
    await hub.wait_idle()
    return milliseconds


async def _compare(folder: Path, sizes: list[int], sends: int) -> Figures:
    draw, files = random.Random(0), []
    async with AsyncExitStack() as stack:
        for number, sessions in enumerate(sizes):
            await _name_sessions(database := folder / f"{number}.db", sessions)
            hub = await stack.enter_async_context(open_coordinator(database, agents=[Agent("bot", _ignore)]))
            files.append((hub, sessions, []))
        for _ in range(sends):
            for hub, sessions, times in files:
                times.append(await _time_send(hub, f"name-{draw.randrange(sessions)}"))
    return {"files": [{"sessions": size, "send_ms": statistics.median(times)} for _, size, times in files]}


def measure(folder: Path, sizes: list[int], sends: int) -> Figures:
    return trio.run(_compare, folder, sizes, sends)
