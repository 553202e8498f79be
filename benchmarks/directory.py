"""What one directory send costs, with few sessions and with many.

    python benchmarks/directory.py [SESSIONS ...]

Every session has a name. Each send goes to a name drawn at random, and is timed until its receipt
is durable. The receiver's turn ends before the next send starts, and is not timed.
"""

import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import trio

from coordinator import Agent, Coordinator, Turn, open_coordinator

SENDS = 1000
NAMED_AT_ONCE = 50


async def ignore(turn: Turn) -> None:
    pass


async def populate(database: Path, sessions: int) -> None:
    async with open_coordinator(database, agents=[Agent("bot", ignore)]) as hub:
        for start in range(0, sessions, NAMED_AT_ONCE):
            async with trio.open_nursery() as nursery:
                for number in range(start, min(start + NAMED_AT_ONCE, sessions)):
                    nursery.start_soon(hub.session("bot", str(number)).set_name, f"name-{number}")


async def time_send(hub: Coordinator, name: str) -> float:
    started = time.perf_counter()
    outcome = await hub.directory.send(name, "hello")
    seconds = time.perf_counter() - started
    if outcome.status != "delivered":
        raise RuntimeError(f"a send ended as {outcome}")
    await hub.wait_idle()
    return seconds


async def measure(database: Path, sessions: int) -> str:
    draw = random.Random(0)
    started = time.perf_counter()
    async with open_coordinator(database, agents=[Agent("bot", ignore)]) as hub:
        opening = time.perf_counter() - started
        seconds = [await time_send(hub, f"name-{draw.randrange(sessions)}") for _ in range(SENDS)]
    cuts = statistics.quantiles(seconds, n=10)
    return f"send p50 {cuts[4] * 1e3:.2f} ms, p90 {cuts[8] * 1e3:.2f} ms; open {opening * 1e3:.0f} ms"


async def main(sizes: list[int]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for sessions in sizes:
            await populate(Path(folder, f"{sessions}.db"), sessions)
        for _ in range(3):
            for sessions in sizes:
                print(f"{sessions:>7} sessions: {await measure(Path(folder, f'{sessions}.db'), sessions)}")


if __name__ == "__main__":
    trio.run(main, [int(size) for size in sys.argv[1:]] or [100, 100_000])
