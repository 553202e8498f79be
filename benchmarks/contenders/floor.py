"""Bare apsw."""

from pathlib import Path

from coordinator.cli.bench.floor import measure_floor
from coordinator.cli.bench.tally import Tally

from ..trial import Figures
from ..workloads import WORKLOADS


def measure(folder: Path, workload: str, seconds: float) -> Figures:
    load, tally = WORKLOADS[workload], Tally(seconds=seconds)
    durability = measure_floor(
        str(folder / "floor.db"), tally, sessions=load.sessions, payload_bytes=load.payload_bytes
    )
    return {**tally.summary(), "durability": durability}
