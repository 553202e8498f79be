"""Crash-test a coordinator and its handlers, on a simulated disk and clock, from a seed."""

from .faults import Fault, Faults
from .reports import Report, SimulationFailed, Summary
from .search import crash_everywhere, simulate, sweep
from .world import World, effect

__all__ = [
    "Fault",
    "Faults",
    "Report",
    "SimulationFailed",
    "Summary",
    "World",
    "crash_everywhere",
    "effect",
    "simulate",
    "sweep",
]
