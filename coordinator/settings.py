"""What a host declares when it opens a coordinator."""

import inspect
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Protocol, TypeVar

import attrs

from coordinator_storage.directory.records import Envelope
from coordinator_storage.errors import InvalidInput, UnknownAgent
from coordinator_storage.submissions.inputs import clean_route
from coordinator_storage.submissions.records import Route
from coordinator_storage.values import Limits, check_integer, check_name, check_seconds, show, to_ms

from .records import Outgoing
from .traces import Tracer

T = TypeVar("T")


def check_callable(value: object, what: str) -> None:
    if inspect.isfunction(value) and not value.__code__.co_flags & inspect.CO_ASYNC_GENERATOR:
        return  # Each step passes here.
    if inspect.iscoroutine(value):
        value.close()
        raise InvalidInput(f"{what} must be a function, not a coroutine; pass fn, *args and not fn(*args)")
    if inspect.isasyncgenfunction(value):
        raise InvalidInput(f"{what} must return its result, not yield; to stream, use turn.emit")
    if not callable(value):
        raise InvalidInput(f"{what} must be a function, not {type(value).__name__}")


class AgentOptions(Protocol):
    """What the coordinator needs to know of an `Agent`, short of running it."""

    @property
    def name(self) -> str: ...
    @property
    def max_attempts(self) -> int: ...
    @property
    def timeout(self) -> float: ...
    @property
    def max_running(self) -> int | None: ...
    @property
    def priority(self) -> int: ...
    @property
    def debounce(self) -> float: ...
    @property
    def max_debounce(self) -> float | None: ...
    @property
    def on_change(self) -> str: ...
    @property
    def inbound(self) -> Callable[[Envelope], object] | None: ...


@attrs.frozen
class Rate:
    """A limit that steps and sinks share: in any `per` seconds, their costs add up to `limit` at most.

    Pass it in `open_coordinator(rates=...)`, and give its `name` as the `rate` of a step or a sink.
    """

    name: str
    limit: int
    per: float = attrs.field(kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_integer(self.limit, "a rate's limit", least=1)
        check_seconds(self.per, "a rate's per", positive=True)


@attrs.frozen
class Sink:
    """A way out for replies: `async def deliver(item: Outgoing)`, under a `name` that a `Route` gives.

    Each route's items come in order, one at a time, and up to `max_running` routes at once. If `deliver`
    raises or takes over 60 s, it is tried again with backoff for a day; see also `RetryAfter` and
    `Undeliverable`. So an item may come twice, unless `at_most_once` trades repeats for losses. With `rate`,
    each try at a delivery costs 1 of that `Rate`.
    """

    name: str
    deliver: Callable[[Outgoing], Awaitable[object]]
    at_most_once: bool = attrs.field(default=False, kw_only=True)
    max_running: int = attrs.field(default=16, kw_only=True)
    rate: str | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_callable(self.deliver, "a sink's deliver")
        check_integer(self.max_running, "max_running", least=1)


def by_name(items: Iterable[T], kind: type[T], limits: Limits) -> dict[str, T]:
    named: dict[str, T] = {}
    label = kind.__name__
    if not isinstance(items, Iterable):
        raise InvalidInput(f"{label.lower()}s must be a list, not {type(items).__name__}")
    for item in items:
        if not isinstance(item, kind):
            raise InvalidInput(
                f"each of {label.lower()}s must be made with {label}(...), unlike {item!r:.60}"
            )
        name = check_name(getattr(item, "name", None), f"the name of each {label}", limits)
        if name in named:
            raise InvalidInput(f"two {label.lower()}s are named {name!r}; give each its own name")
        named[name] = item
    return named


@attrs.frozen(kw_only=True)
class Settings:
    agents: Mapping[str, AgentOptions]
    sinks: dict[str, Sink]
    adapters: tuple[Any, ...]
    max_running: int
    lease: float
    cancel_grace: float
    drain: float
    retain: float | None
    limits: Limits
    rates: Mapping[str, Rate] = attrs.field(factory=dict)
    max_running_per_tenant: int | None = None
    tracer: Tracer | None = None
    lease_ms: int = attrs.field(init=False)

    @lease_ms.default
    def _lease_in_ms(self) -> int:
        return to_ms(check_seconds(self.lease, "lease", positive=True))

    def __attrs_post_init__(self) -> None:
        check_integer(self.max_running, "max_running", least=1)
        check_seconds(self.cancel_grace, "cancel_grace")
        check_seconds(self.drain, "drain")
        if self.retain is not None:
            check_seconds(self.retain, "retain")
        if self.max_running_per_tenant is not None:
            check_integer(self.max_running_per_tenant, "max_running_per_tenant", least=1)
        for sink in self.sinks.values():
            self.cost(sink.rate, 1)

    def cost(self, rate: object, cost: object) -> int:
        """Return the cost as a whole number, if the rate is one of ours and could ever afford it."""
        if rate is None:
            if cost != 1:
                raise InvalidInput("cost= counts against a rate; name one with rate=")
            return 1
        if not isinstance(rate, str) or rate not in self.rates:
            raise InvalidInput(f"there is no rate {rate!r:.60}; the rates are {sorted(self.rates)}")
        limit = self.rates[rate].limit
        if not isinstance(cost, int | float) or isinstance(cost, bool) or not 0 <= cost <= limit:
            raise InvalidInput(
                f"cost must be a number from 0 to {limit}, the limit of rate {rate!r}, not {show(cost)}"
            )
        return math.ceil(cost)

    def current_trace(self) -> str | None:
        return None if self.tracer is None else self.tracer.current()

    def agent(self, name: str) -> AgentOptions:
        if name not in self.agents:
            raise UnknownAgent(f"there is no agent {name!r}; the agents are {sorted(self.agents)}")
        return self.agents[name]

    def route(self, route: object) -> Route:
        """Return a storable copy of a route to one of our sinks."""
        cleaned = clean_route(route, self.limits)
        if cleaned.sink not in self.sinks:
            raise InvalidInput(f"there is no sink {cleaned.sink!r}; the sinks are {sorted(self.sinks)}")
        return cleaned
