"""What one directory send costs, with few sessions and with many.

    python benchmarks/directory.py [SESSIONS ...]

Every session has a name. Each send goes to a name drawn at random, and is timed until its receipt
is durable. The receiver's turn ends before the next send starts, and is not timed. The
databases take turns send by send, so that other load on the machine falls on them alike.
"""

import random
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import trio

from coordinator import Agent, Coordinator, Turn, open_coordinator

SENDS = 1000
NAMED_AT_ONCE = 500


async def ignore(turn: Turn) -> None:
    pass


async def populate(database: Path, sessions: int) -> None:
    async with open_coordinator(database, agents=[Agent("bot", ignore)]) as hub:
        for start in range(0, sessions, NAMED_AT_ONCE):
            async with trio.open_nursery() as nursery:
                for number in range(start, min(start + NAMED_AT_ONCE, sessions)):
                    nursery.start_soon(hub.session("bot", str(number)).set_name, f"name-{number}")


async def time_send(hub: Coordinator, name: str) -> tuple[float, float]:
    """Return the milliseconds that passed, and those of the process's CPU."""
    started, cpu_started = time.perf_counter(), time.process_time()
    outcome = await hub.directory.send(name, "hello")
    timing = (time.perf_counter() - started) * 1e3, (time.process_time() - cpu_started) * 1e3
    if outcome.status != "delivered":
        raise RuntimeError(f"a send ended as {outcome}")
    await hub.wait_idle()
    return timing


async def main(sizes: list[int]) -> None:
    draw = random.Random(0)
    timings: dict[int, list[tuple[float, float]]] = {sessions: [] for sessions in sizes}
    async with AsyncExitStack() as stack:
        folder, hubs = stack.enter_context(tempfile.TemporaryDirectory()), {}
        for sessions in sizes:
            database = Path(folder, f"{sessions}.db")
            await populate(database, sessions)
            opening = open_coordinator(database, agents=[Agent("bot", ignore)])
            hubs[sessions] = await stack.enter_async_context(opening)
        for _ in range(SENDS):
            for sessions, hub in hubs.items():
                timings[sessions].append(await time_send(hub, f"name-{draw.randrange(sessions)}"))
    for sessions, pairs in timings.items():
        wall, cpu = map(statistics.median, zip(*pairs, strict=True))
        print(f"{sessions:>7} sessions: the median send takes {wall:.2f} ms, and {cpu:.2f} ms of CPU")


if __name__ == "__main__":
    trio.run(main, [int(size) for size in sys.argv[1:]] or [100, 100_000])
