"""The peers' settings: those that are tried, and the choice among them."""

from typing import Any

from .machine import setup_of
from .results import Results
from .workloads import WORKLOADS

SETTINGS = ("client_threads", "workers", "poll_seconds")


def _settings(*choices: tuple[int, int | None, float]) -> list[dict[str, Any]]:
    return [dict(zip(SETTINGS, choice, strict=True)) for choice in choices]


CANDIDATES = {
    ("dbos", "sessions-100"): _settings(
        (1, None, 0.1), (1, None, 0.03), (1, None, 0.3), (4, None, 0.1), (1, 32, 0.03)
    ),
    ("dbos", "one-in-flight"): _settings((1, None, 0.001), (1, None, 0.0001), (1, None, 0.005)),
    ("dbos", "postgres-sessions-100"): _settings(
        (16, None, 0.01), (16, None, 0.1), (32, None, 0.1), (4, None, 0.1), (4, None, 0.01)
    ),
    ("dbos", "postgres-one-in-flight"): _settings((1, None, 0.001), (1, None, 0.005)),
    ("huey", "sessions-100"): _settings((1, 1, 0.001), (1, 4, 0.001), (4, 1, 0.001), (4, 4, 0.01)),
    ("huey", "one-in-flight"): _settings((1, 1, 0.0001), (1, 1, 0.001), (1, 1, 0.00001)),
    ("huey", "postgres-sessions-100"): _settings((1, 1, 0.001), (1, 4, 0.001), (4, 1, 0.001), (4, 4, 0.001)),
    ("huey", "postgres-one-in-flight"): _settings((1, 1, 0.001)),
}
"""By peer, and by the case that they are tried on. Until they have been, the first is used."""


def name_of(case: str, settings: dict[str, Any]) -> str:
    return " ".join([case, *(f"{name}={value}" for name, value in settings.items())])


def best_settings(tuning: Results | None, peer: str, case: str) -> dict[str, Any]:
    """The fastest on the tuning case that is most like `case`: with one session, or with many."""
    if (peer, case) not in CANDIDATES:
        is_serial = WORKLOADS[case.removeprefix("postgres-")].sessions == 1
        case = "one-in-flight" if is_serial else "sessions-100"
    candidates = CANDIDATES[peer, case]
    if tuning is None:
        return candidates[0]
    return max(candidates, key=lambda settings: tuning.median(name_of(case, settings), peer) or 0)


def is_tuned(tuning: Results | None, machine: dict[str, Any]) -> bool:
    """Whether every candidate was tried on this hardware, with these versions."""
    return (
        tuning is not None
        and setup_of(tuning.machine) == setup_of(machine)
        and all(
            tuning.values(name_of(case, settings), peer)
            for (peer, case), candidates in CANDIDATES.items()
            for settings in candidates
        )
    )
