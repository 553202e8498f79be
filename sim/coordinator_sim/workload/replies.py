"""Posts and settlements on their way to sinks that raise, hang, stall and refuse."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import attrs
import trio

from coordinator import Agent, NotFound, Outgoing, RetryAfter, Route, Settlement, Sink, Turn, Undeliverable
from coordinator_storage.loops import checkpoint

from ..clock import sleep
from ..determinism import log_uniform
from ..machine import Boot, current_boot, is_alive
from .branching import shielded, sleep_forever
from .feature import Feature, Settings
from .scripts import ScriptedFailure

_AGENT = "replier"
_STEADY, _ONCE = "at least once", "at most once"
_MANNERS = {"accept": 10, "raise": 2, "retry after": 2, "undeliverable": 1, "hang": 0.5, "stall": 0.5}
_MOST_BAD_CALLS = 3
_STALL_SECONDS = 80.0
"""Longer than a sink's timeout and any grace after it."""


class _Place(NamedTuple):
    """An item's place among those of one session. A settlement comes after its turn's posts."""

    turn: int
    position: int


@attrs.define
class _Request:
    number: int
    route: Route
    posts: int
    ending: str
    settlement: Settlement | None = None


@attrs.define
class _Item:
    """What the sinks have seen of one item."""

    first: Outgoing
    manners: list[str] = attrs.field(factory=list)
    is_accepted: bool = False
    is_revived: bool = False
    not_before: tuple[float, int] = (0.0, 0)
    """When a `RetryAfter` ends, and the count of upsets then: one more may make the relay forget it."""


class Replies(Feature):
    branches = (
        *(f"sink will {manner}" for manner in _MANNERS),
        "item delivered again",
        "dead item retried",
        "relay.uncertain",
    )
    ticks = 80
    errors = ("ScriptedFailure", "RetryAfter", "Undeliverable")

    def __init__(self, settings: Settings, source: random.Random) -> None:
        super().__init__(settings, source)
        self._sink_width = source.choice((1, 16))
        self._working: Counter[tuple[Boot | None, str]] = Counter()
        self._requests: dict[str, _Request] = {}
        self._items: dict[tuple[str, int], _Item] = {}
        self._bodies: dict[str, str] = {}
        """By submission id."""
        self._last_of_route: dict[tuple[str, Any], _Item] = {}
        self._last_of_session: defaultdict[tuple[str, str, Any], _Place] = defaultdict(lambda: _Place(-1, 0))

    def agents(self) -> Iterable[Agent]:
        return [Agent(_AGENT, self._handle, max_attempts=100, timeout=1e7)]

    def sinks(self) -> Iterable[Sink]:
        return [
            Sink(name, self._deliver, at_most_once=name == _ONCE, max_running=self._sink_width)
            for name in (_STEADY, _ONCE)
        ]

    # Clients

    async def drive(self) -> None:
        routes = [Route(self.random.choice((_STEADY, _ONCE)), target) for target in ("left", "right")]
        async with trio.open_nursery() as nursery:
            for number in range(self.some(2, 4)):
                await self.idle(0.1)
                ending = self.random.choice(("answer", "answer", "answer", "fail", "silence"))
                request = _Request(number, self.random.choice(routes), self.random.choice((0, 1, 2)), ending)
                body = f"request {number}"
                self._requests[body] = request
                session = self.world.hub.session(_AGENT, self.random.choice(("hot", "hot", "cold")))
                receipt = await session.send(body, reply_to=request.route)
                self._bodies[receipt.submission_id] = body
                nursery.start_soon(self._follow, request, receipt.submission_id)
        if self.chance(0.5):
            await self.idle(0.2)
            await self._revive()

    async def _follow(self, request: _Request, submission_id: str) -> None:
        request.settlement = await self.settlement(submission_id)

    async def _revive(self) -> None:
        dead = {item.id for item in await self.world.hub.outbox.dead()}
        for item in list(self._items.values()):
            if item.first.id in dead and item.first.route.sink == _STEADY:
                item.is_revived = True
                self.world.reached("dead item retried")
                with suppress(NotFound):  # The answer to an earlier try was lost.
                    await self.world.hub.outbox.retry(item.first.id)

    # The agent and the sinks

    async def _handle(self, turn: Turn) -> Any:
        body = self._bodies[turn.submission_id] = turn.message.body
        request = self._requests[body]
        is_unsettled = (body, request.posts) not in self._items
        self.world.require(is_unsettled, "no reply taken back", f"{body} ran again after its reply went out")
        for position in range(request.posts):
            await turn.post("progress", position)
        await sleep(0.02)
        if request.ending == "fail":
            raise ScriptedFailure(body)
        return turn.attempt if request.ending == "answer" else None

    async def _deliver(self, outgoing: Outgoing) -> None:
        if not is_alive():
            return
        item = self._receive(outgoing)
        (manner,) = self.random.choices(list(_MANNERS), list(_MANNERS.values()))
        if len(item.manners) >= _MOST_BAD_CALLS or item.is_revived:
            manner = "accept"
        item.manners.append(manner)
        self.world.reached(f"sink will {manner}")
        await self._work(outgoing.route.sink)
        match manner:
            case "raise":
                raise ScriptedFailure(outgoing.id)
            case "undeliverable":
                raise Undeliverable("no such address")
            case "retry after":
                seconds = log_uniform(self.random, 0.01, 5)
                item.not_before = trio.current_time() + seconds, self.count_upsets()
                raise RetryAfter(seconds, whole_sink=self.chance(0.3))
            case "hang":
                await sleep_forever()
            case "stall":
                await shielded(lambda: sleep(_STALL_SECONDS))
                await checkpoint()
        item.is_accepted |= is_alive()

    async def _work(self, sink: str) -> None:
        """Only this part of a call counts against `max_running`, since a cancellation ends it at once."""
        self._working[key := (current_boot.get(), sink)] += 1
        try:
            count = self._working[key]
            self.world.require(count <= self._sink_width, "max_running", f"{sink} has {count} calls at once")
            await sleep(log_uniform(self.random, 0.001, 0.3))
        finally:
            self._working[key] -= 1

    # Checks

    def _key(self, outgoing: Outgoing) -> tuple[str, int]:
        body = self._bodies[outgoing.submission_id]
        return body, outgoing.data if outgoing.kind == "post" else self._requests[body].posts

    def _receive(self, outgoing: Outgoing) -> _Item:
        require, (body, position) = self.world.require, self._key(outgoing)
        item = self._items.setdefault((body, position), _Item(outgoing))
        self.world.note(f"{outgoing.route.sink} gets item {position} of {body}")
        require(outgoing.route == self._requests[body].route, "replies in order", f"{outgoing} went astray")
        is_same = attrs.evolve(item.first, attempt=outgoing.attempt) == outgoing
        require(is_same, "no reply taken back", f"{item.first} came again as {outgoing}")
        if item.manners:
            self.world.reached("item delivered again")
            may_repeat = outgoing.route.sink == _STEADY or item.manners[-1] == "retry after"
            require(may_repeat, "at most once", f"{outgoing} came again, after {item.manners}")
        (due_at, upsets), faults = item.not_before, self.world.faults
        # A full disk and a drain last a while, so they can lose a wait that began after they did.
        may_forget = self.count_upsets() > upsets or faults["disk_full"] or faults["restart"]
        is_early = trio.current_time() < due_at - 0.002 and not may_forget
        require(not is_early, "retry after", f"{outgoing} came again before {due_at:.3f}")
        if not item.is_revived:
            self._check_order(item, _Place(self._requests[body].number, position))
        return item

    def _check_order(self, item: _Item, place: _Place) -> None:
        """Items of one session come as they were made, and none comes back once its route has moved on."""
        outgoing = item.first
        route = outgoing.route.sink, outgoing.route.target
        is_overtaken = item.manners and self._last_of_route[route] is not item
        is_late = place < self._last_of_session[outgoing.session_key, *route]
        self.world.require(not (is_overtaken or is_late), "replies in order", f"{outgoing} was overtaken")
        self._last_of_route[route] = item
        self._last_of_session[outgoing.session_key, *route] = place

    async def check(self) -> None:
        require = self.world.require
        dead = {
            self._key(item): item.reason
            for item in await self.world.hub.outbox.dead()
            if item.submission_id in self._bodies
        }
        for body, request in self._requests.items():
            for position in range(request.posts + (request.ending != "silence")):
                item, reason = self._items.get((body, position)), dead.get((body, position))
                is_ended = (item and item.is_accepted) or (reason and self._explains(request, item, reason))
                require(is_ended, "delivered or dead", f"item {position} of {body} is {item}; dead: {reason}")
            if reply := self._items.get((body, request.posts)):
                require(request.ending != "silence", "delivered or dead", f"{body} had nothing to say")
                if settlement := request.settlement:
                    sent = reply.first.data["outcome"], reply.first.data.get("result")
                    is_true = sent == (settlement.outcome, settlement.result)
                    require(is_true, "no reply taken back", f"the sink got {sent} for {settlement}")

    def _explains(self, request: _Request, item: _Item | None, reason: str) -> bool:
        last_manner, faults = item.manners[-1] if item else None, self.world.faults
        if reason.startswith("uncertain"):
            has_cause = last_manner in ("raise", "hang", "stall") or faults.total() > 0
            return request.route.sink == _ONCE and has_cause
        if reason.startswith("failing for a day"):
            return faults["clock_forward"] > 0
        return last_manner == "undeliverable"
