"""Bare apsw."""

from pathlib import Path

from coordinator.cli.bench.floor import measure_floor
from coordinator.cli.bench.tally import Tally

from ..trial import Figures
from ..workloads import WORKLOADS


def measure(folder: Path, workload: str, seconds: float, turns_each: int) -> Figures:
    load = WORKLOADS[workload]
    tally = Tally(seconds=seconds, least=turns_each * load.clients)
    durability = measure_floor(
        str(folder / "floor.db"), tally, sessions=load.sessions, payload_bytes=load.payload_bytes
    )
    return {**tally.summary(), "durability": durability}
