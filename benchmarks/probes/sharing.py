"""What a send costs from another process, and how long a follower takes to replace a killed owner."""

import asyncio
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import perf_counter

import anyio

import coordinator
import coordinator.aio
import coordinator.sync
from coordinator import Agent
from coordinator.cli.bench.echo import echo

from ..trial import Figures
from .checks import require


def _open(database: str, loop: str, *, shared: bool):
    entry = coordinator if loop == "trio" else coordinator.aio
    return entry.open_coordinator(database, agents=[Agent("echo", echo)], shared=shared)


async def _own(database: str, loop: str) -> None:
    async with _open(database, loop, shared=True):
        print(flush=True)
        await anyio.sleep_forever()


@contextmanager
def _owner(database: str, loop: str) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(
        [sys.executable, "-m", __name__, database, loop], stdout=subprocess.PIPE
    ) as process:
        try:
            require(process.stdout.readline(), b"\n", "what the owner printed")
            yield process
        finally:
            process.kill()


async def _time_sends(database: str, loop: str, shared: bool, seconds: float) -> list[float]:
    async with _open(database, loop, shared=shared) as hub:
        session, times, end = hub.session("echo", "alice"), [], perf_counter() + seconds
        while (began := perf_counter()) < end or not times:
            receipt = await session.send("hello")
            times.append(perf_counter() - began)
            require((await hub.wait(receipt.submission_id)).result, "hello", "a result")
        return times


def _time_blocking_sends(database: str, seconds: float) -> list[float]:
    with coordinator.sync.connect(database) as hub:
        session, times, end = hub.session("echo", "alice"), [], perf_counter() + seconds
        while (began := perf_counter()) < end or not times:
            receipt = session.send("hello")
            times.append(perf_counter() - began)
            require(hub.wait(receipt.submission_id).result, "hello", "a result")
        return times


def send(folder: Path, caller: str, loop: str, seconds: float) -> Figures:
    """One keyless send at a time. Each turn is waited for, untimed, so that no send queues behind one."""
    database = str(folder / "bot.db")
    with ExitStack() as stack:
        if caller != "local":
            stack.enter_context(_owner(database, loop))
        if caller == "blocking":
            times = _time_blocking_sends(database, seconds)
        else:
            times = anyio.run(_time_sends, database, loop, caller == "follower", seconds, backend=loop)
    return {"p50_ms": 1000 * statistics.median(times)}


async def _time_takeover(database: str, owner: subprocess.Popen[bytes]) -> float:
    async with _open(database, "asyncio", shared=True) as hub:
        backlog = await hub.session("echo", "alice").send_many(["hello"] * 100)
        owner.kill()
        began = perf_counter()
        await hub.session("echo", "bob").send("hello")
        seconds = perf_counter() - began
        require((await hub.get(backlog[-1].submission_id)).outcome, None, "the outcome of the backlog's end")
        require({(await hub.wait(it.submission_id)).result for it in backlog}, {"hello"}, "the results")
        return seconds


def takeover(folder: Path) -> Figures:
    """From the kill of an owner with a backlog, until a follower's next send is durable."""
    with _owner(database := str(folder / "bot.db"), "asyncio") as owner:
        return {"seconds": asyncio.run(_time_takeover(database, owner))}


if __name__ == "__main__":
    anyio.run(_own, *sys.argv[1:], backend=sys.argv[2])
