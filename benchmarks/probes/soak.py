"""A long run over many sessions with retention on, sampled as it goes."""

from pathlib import Path
from time import perf_counter

import trio

from coordinator import Agent, open_coordinator
from coordinator.cli.bench.echo import echo
from coordinator.cli.bench.tally import body_of

from ..machine import resident_mib
from ..trial import Figures
from .checks import require

_CLIENTS = 100
_SAMPLES = 100


async def _soak(path: Path, turns: int, sessions: int, retain: float) -> Figures:
    numbers, samples, started_at = iter(range(1, turns + 1)), [], perf_counter()

    def sample(number: int) -> dict[str, float]:
        return {
            "turns": number,
            "seconds": round(perf_counter() - started_at, 2),
            "resident_mib": round(resident_mib(), 2),
            "file_mib": round(path.stat().st_size / 2**20, 2),
            "wal_mib": round(Path(f"{path}-wal").stat().st_size / 2**20, 2),
        }

    async def client() -> None:
        for number in numbers:
            body = body_of(number, 200)
            require((await hub.session("echo", str(number % sessions)).prompt(body)).result, body, "an echo")
            if number % max(1, turns // _SAMPLES) == 0:
                samples.append(sample(number))

    async with open_coordinator(path, agents=[Agent("echo", echo)], retain=retain) as hub:
        async with trio.open_nursery() as nursery:
            for _ in range(_CLIENTS):
                nursery.start_soon(client)
        seconds = perf_counter() - started_at
    return {
        "turns": turns,
        "sessions": sessions,
        "retain": retain,
        "turns_per_second": turns / seconds,
        "samples": samples,
    }


def measure(folder: Path, turns: int, sessions: int, retain: float) -> Figures:
    return trio.run(_soak, folder / "soak.db", turns, sessions, retain)
