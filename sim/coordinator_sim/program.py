"""What is simulated: the program under test, and the scenario that drives it."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias, TypeVar

import attrs

from coordinator import Agent, Coordinator, Sink
from coordinator.traces import Tracer
from coordinator_storage import InvalidInput

from .faults import Faults

T = TypeVar("T")

Loop: TypeAlias = Literal["trio", "asyncio"]
Daemon: TypeAlias = Callable[[Coordinator], Awaitable[object]]
PerBoot: TypeAlias = Iterable[T] | Callable[[], Iterable[T]]
"""The things themselves, or a function that makes them afresh for each boot of the process."""

LOOPS: tuple[Loop, ...] = ("trio", "asyncio")

_YEAR_SECONDS = 366 * 86400.0

REPLAY_MISMATCH, CHANGED_ARGUMENT = "replay mismatch", "changed argument"
TOLERABLE = (REPLAY_MISMATCH, CHANGED_ARGUMENT)
"""The checks that judge a handler's code. The others judge the coordinator, and cannot be turned off."""


@attrs.frozen(kw_only=True)
class Program:
    """The user's code in one boot of the process."""

    agents: tuple[Agent, ...]
    sinks: tuple[Sink, ...] = ()
    adapters: tuple[Any, ...] = ()
    daemon: Daemon | None = None


def _maker(things: PerBoot[Any]) -> Callable[[], Iterable[Any]]:
    if callable(things):
        return things
    if not isinstance(things, Iterable):
        raise InvalidInput(
            f"agents, sinks and adapters must each be a list, or a function for one, not {things!r:.60}"
        )
    kept = tuple(things)
    return lambda: kept


def _tolerable(checks: Iterable[str]) -> tuple[str, ...]:
    names = tuple(checks) if isinstance(checks, Iterable) and not isinstance(checks, str) else (checks,)
    for name in names:
        if name not in TOLERABLE:
            raise InvalidInput(f"tolerate takes a list out of {list(TOLERABLE)}, and not {name!r:.60}")
    return tuple(map(str, names))


@attrs.frozen(kw_only=True)
class Setup:
    """All that a run needs but its seed. `options` go to `open_coordinator`."""

    scenario: Callable[[Any], Awaitable[object]]
    agents: Callable[[], Iterable[Agent]] = attrs.field(converter=_maker)
    sinks: Callable[[], Iterable[Any]] = attrs.field(default=tuple, converter=_maker)
    adapters: Callable[[], Iterable[Any]] = attrs.field(default=tuple, converter=_maker)
    daemon: Daemon | None = None
    handlers: Loop = "trio"
    starts_at_ms: int = 1_800_000_000_000
    """What the wall clock says at first. Only the built-in workload chooses it."""
    tracer: Tracer | None = None
    """The built-in workload's, which has no need of OpenTelemetry."""
    faults: Faults = attrs.field(factory=Faults)
    time_limit: float = _YEAR_SECONDS
    tolerate: tuple[str, ...] = attrs.field(default=(), converter=_tolerable)
    options: Mapping[str, Any] = attrs.field(factory=dict)

    def __attrs_post_init__(self) -> None:
        if not callable(self.scenario):
            raise InvalidInput("the scenario must be an async function of one argument, the World")
        if self.handlers not in LOOPS:
            raise InvalidInput(f'handlers must be "trio" or "asyncio", not {self.handlers!r:.60}')
        if not isinstance(self.faults, Faults):
            raise InvalidInput(f"faults must be a Faults, such as Faults.none(), not {self.faults!r:.60}")
        if not (isinstance(self.time_limit, int | float) and self.time_limit > 0):
            raise InvalidInput(
                f"time_limit must be a positive number of seconds, not {self.time_limit!r:.60}"
            )
        for name in ("database", "environment"):
            if name in self.options:
                raise InvalidInput(f"the simulator supplies the {name}; leave that option out")
        if self.options.get("shared"):
            raise InvalidInput("the simulator has one process and no network; leave shared= and listen= out")
        if not (self.daemon is None or callable(self.daemon)):
            raise InvalidInput(f"daemon must be an async function of the hub, not {self.daemon!r:.60}")

    @classmethod
    def from_keywords(
        cls, scenario: Callable[[Any], Awaitable[object]], keywords: Mapping[str, Any]
    ) -> "Setup":
        public = attrs.fields_dict(cls).keys() - {"starts_at_ms", "tracer"}
        own = {name: value for name, value in keywords.items() if name in public}
        return cls(scenario=scenario, options={k: v for k, v in keywords.items() if k not in own}, **own)

    def make_program(self) -> Program:
        agents = tuple(self.agents())
        if strays := [agent for agent in agents if not isinstance(agent, Agent)]:
            raise InvalidInput(f"each of agents must be an Agent(name, handler), not {strays[0]!r:.60}")
        return Program(
            agents=agents,
            sinks=tuple(self.sinks()),
            adapters=tuple(self.adapters()),
            daemon=self.daemon,
        )
