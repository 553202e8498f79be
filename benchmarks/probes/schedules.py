"""What schedules cost while they are not due, and when many are due at one moment."""

import asyncio
from datetime import UTC, datetime, timedelta
from pathlib import Path
from time import perf_counter

from coordinator import Agent, Coordinator, aio
from coordinator.cli.bench.echo import echo
from coordinator_storage.environment import Environment

from ..trial import Figures
from .checks import require

_CLIENTS = 100


class _Settable(Environment):
    ahead_ms = 0

    def now_ms(self) -> int:
        return super().now_ms() + self.ahead_ms


async def _set(hub: Coordinator, prefix: str, count: int, at: datetime) -> None:
    async def run(first: int) -> None:
        for number in range(first, count, _CLIENTS):
            await hub.session("echo", f"{prefix}-{number}").schedule("digest", "hello", at=at)

    await asyncio.gather(*map(run, range(_CLIENTS)))


async def _measure(database: str, idle: int, due: int) -> Figures:
    agents, environment = [Agent("echo", echo)], _Settable()
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    async with aio.open_coordinator(database, agents=agents) as hub:
        await _set(hub, "idle", idle, tomorrow + timedelta(days=1))
        await _set(hub, "due", due, tomorrow)

    environment.ahead_ms = round((tomorrow - datetime.now(UTC)).total_seconds() * 1000) - 1000
    opening_at = perf_counter()
    async with aio.open_coordinator(database, agents=agents, environment=environment) as hub:
        open_ms, stall = 1000 * (perf_counter() - opening_at), 0.0
        require((hub.statistics().actors, hub.statistics().commits), (0, 0), "the actors and the commits")
        while hub.statistics().completed < due:
            slept_at = perf_counter()
            await asyncio.sleep(0.001)
            stall = max(stall, perf_counter() - slept_at)
        seconds = environment.now_ms() / 1000 - tomorrow.timestamp()
        require(hub.statistics().submissions, due, "the runs")
    return {"idle": idle, "due": due, "open_ms": open_ms, "seconds": seconds, "stall_ms": 1000 * stall}


def measure(folder: Path, idle: int, due: int) -> Figures:
    """It opens a second before the time at which `due` of them fire."""
    return asyncio.run(_measure(str(folder / "bot.db"), idle, due))
