"""A traced message, and all that comes of it. Through any fault, each of those must be in its trace."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import Any

import apsw

from coordinator import Agent, Busy, NotFound, Outgoing, Route, Sink, Subtask, Turn
from coordinator.traces import Attributes, Kind, trace_id_of

from ..clock import sleep
from .feature import Feature, Settings

_AGENT, _HELPER, _FRIEND, _SINK = "traced", "traced helper", "traced friend", "traced"
_TRACE_ID = "7ace" * 8

_current: ContextVar[str | None] = ContextVar("simulated span", default=None)


class _Span:
    """It keeps only what is stored: its context."""

    def __init__(self, context: str) -> None:
        self.context = context

    def enter(self) -> Callable[[], None]:
        return partial(_current.reset, _current.set(self.context))

    def set(self, attributes: Attributes) -> None: ...
    def link(self, context: str, attributes: Attributes) -> None: ...
    def end(self, error_type: str | None = None) -> None: ...
    def restart(self) -> None: ...


class _Tracer:
    """Its ids are counted, so that a run repeats."""

    def __init__(self) -> None:
        self._ids = count(1)

    def current(self) -> str | None:
        return _current.get()

    def start(self, name: str, kind: Kind, attributes: Attributes, parent: str | None) -> _Span:
        id = next(self._ids)
        return _Span(f"00-{trace_id_of(parent) or format(id, '032x')}-{id:016x}-01")

    def start_inside(self, name: str, kind: Kind, attributes: Attributes) -> _Span:
        return self.start(name, kind, attributes, self.current())

    @contextmanager
    def continuing(self, context: str | None) -> Iterator[None]:
        token = _current.set(context)
        try:
            yield
        finally:
            _current.reset(token)


class Traces(Feature):
    branches = ("traced turn was resumed", "traced mail was held", "traced turn was retried", "trace erased")
    ticks = 10
    errors = ("OSError",)

    def __init__(self, settings: Settings, source: random.Random) -> None:
        super().__init__(settings, source)
        self.tracer = _Tracer() if self.chance(0.3) else None
        self._is_erased = False

    def agents(self) -> Iterable[Agent]:
        options: dict[str, Any] = {"max_attempts": 100, "timeout": 1e7}
        handlers = {_AGENT: self._handle, _HELPER: self._listen, _FRIEND: self._listen}
        return [Agent(name, handler, **options) for name, handler in handlers.items()]

    def sinks(self) -> Iterable[Sink]:
        return [Sink(_SINK, self._deliver)]

    def _require_trace(self, where: str) -> None:
        context = _current.get()
        self.world.require(trace_id_of(context) == _TRACE_ID, "one trace", f"{where} ran in {context}")

    async def _listen(self, turn: Turn) -> None:
        self._require_trace(f"a turn of {turn.session.agent}")

    async def _work(self) -> None:
        self._require_trace("a step")
        await sleep(0.05)

    async def _handle(self, turn: Turn) -> str | None:
        await self._listen(turn)
        if turn.message.kind == "signal":
            return None
        if turn.attempt > 1:
            self.world.reached("traced turn was resumed")
        await turn.step("work", self._work)
        await turn.post("ack", "on it")
        await turn.spawn("help", Subtask("only", _HELPER, "help"))
        await turn.tell("news", turn.hub.session(_FRIEND, "bob").address, "news")
        if turn.retry_of is None:
            raise OSError("it works the second time")
        return "done"

    async def _deliver(self, item: Outgoing) -> None:
        self._require_trace(f"the delivery of a {item.kind}")
        await sleep(0.05)

    async def drive(self) -> None:
        if self.tracer is None:
            return
        hub, friend = self.world.hub, self.world.hub.session(_FRIEND, "bob")
        await self.idle(0.3)
        await friend.set_inbound("hold" if self.chance(0.5) else "accept")
        with self.tracer.continuing(f"00-{_TRACE_ID}-{'1' * 16}-01"):
            delay = self.random.choice((None, 0.2))
            receipt = await hub.session(_AGENT, "alice").send("go", delay=delay, reply_to=Route(_SINK, 1))
        if await self.settlement(receipt.submission_id):
            with suppress(NotFound):  # Retention has taken it.
                await self.settlement((await hub.retry(receipt.submission_id)).submission_id)
                self.world.reached("traced turn was retried")
        with suppress(NotFound):
            for held in await hub.directory.held(friend.address):
                self.world.reached("traced mail was held")
                await hub.directory.release(friend.address, held.message_id)

    async def check(self) -> None:
        if self.tracer is not None and self.chance(0.5):
            with suppress(Busy):  # The disk is full.
                await self.world.hub.erase(_AGENT, "alice")
                await self.world.hub.erase(_FRIEND, "bob")
                self._is_erased = True
                self.world.reached("trace erased")

    def inspect(self, file: apsw.Connection) -> None:
        if self._is_erased:
            for name, stored in self.world._machine.disk.files.items():
                is_gone = _TRACE_ID.encode() not in bytes(stored.visible)
                self.world.require(is_gone, "an erased trace is in no file", f"the file {name!r} has it")
