"""Which faults may happen, and the schedule of them that a seed draws.

A schedule is placed by *ticks*, not by the clock, so that it fits a scenario of a millisecond and one
of a week. A tick is a commit, a named point of the runtime (every step boundary is one) or an effect.
"""

import random
from collections.abc import Iterable
from typing import Literal, Self, TypeAlias

import attrs

from coordinator_storage import InvalidInput

from .determinism import log_uniform, stream

Moment: TypeAlias = Literal[
    "tick", "delay", "disk call", "sync", "checkpoint", "recovery", "reopening", "first sync"
]

_MOMENTS: dict[Moment, str] = {
    "tick": "at tick {tick}",
    "delay": "{delay:.4f} s after tick {tick}",
    "disk call": "at disk call {count} after tick {tick}",
    "sync": "at the first sync after tick {tick}",
    "checkpoint": "at disk call {count} of checkpoints after tick {tick}",
    "recovery": "at disk call {count} of the next boot after tick {tick}",
    "reopening": "{delay:.4f} s after the next open after tick {tick}",
    "first sync": "at the first sync once reopened after tick {tick}",
}
_CRASH_MOMENTS: tuple[Moment, ...] = ("tick", "tick", "delay", "disk call", "disk call", "sync", "checkpoint")
_MOMENTS_BETWEEN_CALLS: tuple[Moment, ...] = ("tick", "delay", "reopening")
_AFTERSHOCK_MOMENTS: tuple[Moment, ...] = ("recovery", "recovery", "reopening", "first sync")
_UNKNOWN_SPAN_TICKS = 2000

CRASHES = ("kill", "power_loss")


@attrs.frozen(kw_only=True)
class Fault:
    """One entry of a schedule. `seconds` is how long it lasts, and `seed` decides its details."""

    kind: str
    tick: int
    moment: Moment = "tick"
    count: int = 1
    delay: float = 0.0
    seconds: float = 0.0
    seed: int = 0
    outlasts_calm: bool = False

    def __attrs_post_init__(self) -> None:
        _check_kind(self.kind)
        moments = _MOMENTS if self.kind in (*CRASHES, "write_error", "sync_error") else _MOMENTS_BETWEEN_CALLS
        if self.moment not in moments:
            raise InvalidInput(
                f"the moment of a {self.kind} is one of {list(moments)}, not {self.moment!r:.60}"
            )
        for name in ("tick", "count", "delay", "seconds"):
            if not isinstance(value := getattr(self, name), int | float):
                raise InvalidInput(f"Fault.{name} must be a number, not {value!r:.60}")

    def __str__(self) -> str:
        length = f" ({self.seconds:.3f} s)" if self.seconds else ""
        return f"{self.kind}{length} {_MOMENTS[self.moment].format(**attrs.asdict(self))}"


@attrs.frozen(kw_only=True)
class Faults:
    """How likely each kind of fault is, relative to the others. 0 turns a kind off.

    A run has at most `most` faults. The default is below an agent's default `max_attempts`, and its clock
    jumps and pauses add up to less than the default `timeout`, so a sound handler always completes.
    `span` is the number of ticks to spread the faults over. Without it they thin out as the run goes on.
    """

    kill: float = 5
    power_loss: float = 5
    restart: float = 2
    disk_full: float = 1
    read_error: float = 1
    write_error: float = 1
    sync_error: float = 1
    slow_commit: float = 1
    clock_forward: float = 1
    clock_back: float = 1
    pause: float = 1
    actor_crash: float = 1
    supervisor_crash: float = 1
    lost_attempt: float = 1
    client_retry: float = 1
    client_cancel: float = 1

    most: int = 8
    span: int | None = None
    longest_jump: float = 120.0

    def __attrs_post_init__(self) -> None:
        for name, value in attrs.asdict(self).items():
            if (name, value) != ("span", None) and not (isinstance(value, int | float) and 0 <= value < 1e9):
                raise InvalidInput(f"Faults.{name} must be a number, 0 or more, not {value!r:.60}")

    @classmethod
    def none(cls) -> Self:
        """No random faults, for a scenario that scripts its own."""
        return cls.only()

    @classmethod
    def only(cls, *kinds: str) -> Self:
        for kind in kinds:
            _check_kind(kind)
        return cls(**{kind: int(kind in kinds) for kind in KINDS})


KINDS = tuple(name for name in attrs.fields_dict(Faults) if name not in ("most", "span", "longest_jump"))


def _check_kind(kind: str) -> None:
    if kind not in KINDS:
        raise InvalidInput(f"{kind!r:.60} is not a kind of fault; use {', '.join(KINDS)}")


def check_schedule(schedule: Iterable[Fault]) -> tuple[Fault, ...]:
    if isinstance(schedule, Iterable):
        faults = tuple(schedule)
        if all(isinstance(fault, Fault) for fault in faults):
            return faults
    raise InvalidInput(f"a schedule is a list of Fault, not {schedule!r:.60}")


def draw_schedule(faults: Faults, seed: int, lease: float) -> tuple[Fault, ...]:
    source = stream(seed, "faults")
    allowed = [kind for kind in KINDS if getattr(faults, kind)]
    # Some bugs show only when other faults keep out of the way, so each seed leaves some kinds out.
    kinds = [kind for kind in allowed if source.random() < 0.7] or allowed
    weights = [getattr(faults, kind) for kind in kinds]
    crashes = [kind for kind in kinds if kind in CRASHES]
    most = int(faults.most)
    wanted = source.randint((most + 1) // 2, most) if kinds else 0
    schedule: list[Fault] = []
    while len(schedule) < wanted:
        (kind,) = source.choices(kinds, weights)
        tick = source.uniform(1, faults.span) if faults.span else log_uniform(source, 2, _UNKNOWN_SPAN_TICKS)
        fault = _draw_fault(source, kind, int(tick), _draw_seconds(source, kind, faults, lease))
        schedule.append(fault)
        if (kind, fault.moment) == ("kill", "sync") and "power_loss" in crashes:
            # The next boot can read a commit that is not yet safe.
            schedule.append(attrs.evolve(fault, kind="power_loss", moment="first sync"))
        elif kind in CRASHES and source.random() < 0.3:
            aftershock = _draw_fault(source, source.choice(crashes), fault.tick, 0.0)
            schedule.append(attrs.evolve(aftershock, moment=source.choice(_AFTERSHOCK_MOMENTS)))
    return tuple(sorted(schedule[:wanted], key=lambda fault: fault.tick))


def _draw_fault(source: random.Random, kind: str, tick: int, seconds: float) -> Fault:
    return Fault(
        kind=kind,
        tick=tick,
        moment=source.choice(_CRASH_MOMENTS if kind in CRASHES else ("tick", "delay")),
        count=int(log_uniform(source, 1, 60)),
        delay=log_uniform(source, 0.0005, 1),
        seconds=seconds,
        seed=source.getrandbits(32),
    )


def _draw_seconds(source: random.Random, kind: str, faults: Faults, lease: float) -> float:
    match kind:
        case "clock_forward" | "clock_back":
            return faults.longest_jump * log_uniform(source, 0.001, 1)
        case "pause":
            return lease * source.uniform(1.1, 3)
        case "disk_full" | "slow_commit":
            return log_uniform(source, 0.05, 20)
        case "client_cancel":
            return log_uniform(source, 0.0001, 0.005)
    return 0.0
