"""A handler that does what its message says, well or badly, and checks what its turn gives back."""

import random
from collections import Counter, defaultdict
from functools import partial
from typing import Any

import attrs
import trio

from coordinator import StaleAttempt, StepFailed, StepInterrupted, Turn
from coordinator_storage.loops import runs_on_trio

from ..clock import sleep
from ..determinism import log_uniform
from ..machine import Boot, current_boot, is_alive
from .branching import CANCELLATIONS, beside, move_on_after, shielded, sleep_forever
from .feature import Feature

Script = list[tuple[str, float]]
"""Each action names a method of `_Performance`, and gives it a duration."""

_ACTIONS = {
    "step": 10,
    "take": 8,
    "work": 5,
    "once": 4,
    "note": 3,
    "history": 2,
    "failing_step": 1,
    "nested_steps": 1,
    "parallel_steps": 1,
    "compact": 1,
    "fail": 1,
    "impatient_step": 1,
    "impatient_take": 1,
    "ignore_cancellation": 1,
    "hang": 0.2,
    "hang_stubbornly": 0.3,
}
FATAL_ACTIONS = ("fail", "hang", "hang_stubbornly")


class ScriptedFailure(Exception):
    pass


def draw_script(source: random.Random, longest_seconds: float) -> Script:
    actions = source.choices(list(_ACTIONS), list(_ACTIONS.values()), k=source.choice((0, 1, 1, 2, 2, 3, 4)))
    return [(action, round(log_uniform(source, 0.001, longest_seconds), 4)) for action in actions]


@attrs.define
class Record:
    """What the attempts at one turn have seen."""

    session_key: str
    attempt: int = 0
    last_step_at: float = 0.0
    """When a step last began in a handler that had not been cancelled."""
    state: Any = None
    shown: dict[str, Any] = attrs.field(factory=dict)
    """By call, what a living attempt got from it. It must never give anything else."""
    runs: Counter[str] = attrs.field(factory=Counter)
    kills: int = 0
    is_settled: bool = False


class ScriptedHandler:
    def __init__(self, feature: Feature) -> None:
        self.feature = feature
        self.records: dict[str, Record] = {}
        self.latest: defaultdict[str, object] = defaultdict(object)
        self.hanging: dict[Turn, Boot | None] = {}
        """The attempts that only a cancellation can end."""
        self.returns = trio.lowlevel.ParkingLot()
        """Wakes one client as a handler returns, so that its request races with the settlement."""
        self.last_to_return = ""

    async def handle(self, turn: Turn) -> Any:
        record = self.records.setdefault(turn.submission_id, Record(turn.session.key))
        performance = self.latest[record.session_key] = _Performance(self, turn, record)
        record.attempt = turn.attempt
        record.state = turn.state.get("last")
        performance.expect_again("state", record.state, "state")
        turn.state["last"] = turn.submission_id
        for position, (action, seconds) in enumerate(turn.message.data):
            await getattr(performance, action)(f"{action} {position}", seconds)
        self.last_to_return = turn.session.id
        self.returns.unpark()
        return {"attempt": turn.attempt, "took": performance.took}


class _Performance:
    """One attempt."""

    def __init__(self, handler: ScriptedHandler, turn: Turn, record: Record) -> None:
        self.took: list[str] = []
        self._handler = handler
        self._world = handler.feature.world
        self._turn = turn
        self._record = record
        self._empty_takes: list[str] = []

    @property
    def _is_stale(self) -> bool:
        return self._record.is_settled or self._handler.latest[self._record.session_key] is not self

    def _require(self, condition: object, check: str, message: str) -> None:
        self._world.require(condition, check, f"{self._turn.submission_id} #{self._turn.attempt}: {message}")

    def expect_again(self, name: str, value: Any, check: str) -> None:
        if is_alive():
            first = self._record.shown.setdefault(name, value)
            self._require(first == value, check, f"{name!r} gave {first}, and later {value}")

    async def _recorded(self, name: str, body: Any, *, once: bool = False) -> None:
        """Run `body` as a step whose every run has a result of its own."""
        ran_stale: list[bool] = []

        async def run() -> int:
            if is_alive():
                self._record.runs[name] += 1
                if self._turn.cancel_reason is None:
                    self._record.last_step_at = trio.current_time()
            count = self._record.runs[name]
            if not self._is_stale:
                self._require(
                    name not in self._record.shown, "a recorded step runs once", f"{name!r} ran again"
                )
            self._require(count <= 1 or not once, "a once step runs once", f"{name!r} ran {count} times")
            await body()
            ran_stale.append(self._is_stale)
            return count

        value: Any
        try:
            value = await self._turn.step(name, run, once=once)
        except StepFailed as failure:
            self._require(failure.type == ScriptedFailure.__name__, "steps", f"{name!r} recorded {failure}")
            value = "failed"
        except StepInterrupted:
            value = "interrupted"
        self._require(not any(ran_stale), "stale attempt", f"{name!r} was recorded for a replaced attempt")
        if not self._is_stale:
            self.expect_again(name, value, "a recorded step runs once")
        # An empty take is durable only with the next commit.
        while ran_stale and self._empty_takes:
            self.expect_again(self._empty_takes.pop(), [], "joins")

    async def work(self, name: str, seconds: float) -> None:
        self._turn.emit(name)
        await sleep(seconds)

    async def step(self, name: str, seconds: float) -> None:
        await self._recorded(name, lambda: sleep(seconds))

    async def once(self, name: str, seconds: float) -> None:
        await self._recorded(name, lambda: sleep(seconds), once=True)

    async def failing_step(self, name: str, seconds: float) -> None:
        await self._recorded(name, lambda: self.fail(name, seconds))

    async def nested_steps(self, name: str, seconds: float) -> None:
        async def both() -> None:
            await self.step(f"{name} first", seconds)
            await self.once(f"{name} second", seconds)

        await self._recorded(name, both)

    async def parallel_steps(self, name: str, seconds: float) -> None:
        left, right = (
            partial(self.step, f"{name} left", seconds),
            partial(self.once, f"{name} right", seconds),
        )
        async with beside(left, right):
            pass

    async def impatient_step(self, name: str, seconds: float) -> None:
        async with move_on_after(seconds):
            await self.step(name, self._handler.feature.random.uniform(0.5, 1.5) * seconds)

    async def impatient_take(self, name: str, seconds: float) -> None:
        async with move_on_after(self._handler.feature.random.uniform(1, 1.1) * seconds):
            await self.take(name, seconds)

    async def take(self, name: str, seconds: float) -> None:
        await sleep(seconds)
        ids = [message.submission_id or "" for message in await self._turn.take()]
        self.took += ids
        if ids or name in self._record.shown:
            self.expect_again(name, ids, "joins")
        else:
            self._empty_takes.append(name)

    async def history(self, name: str, seconds: float) -> None:
        offsets = [entry.offset for entry in await self._turn.history()]
        if not self._is_stale and self._turn.cancel_reason is None:
            self.expect_again("history", offsets, "history stands")

    async def note(self, name: str, seconds: float) -> None:
        self._turn.append(name)

    async def compact(self, name: str, seconds: float) -> None:
        self._turn.compact(name)

    async def fail(self, name: str, seconds: float) -> None:
        await sleep(seconds)
        raise ScriptedFailure(name)

    async def hang(self, name: str, seconds: float) -> None:
        self._handler.hanging[self._turn] = current_boot.get()
        try:
            await sleep_forever()
        finally:
            del self._handler.hanging[self._turn]

    async def ignore_cancellation(self, name: str, seconds: float) -> None:
        async def go_on() -> None:
            await sleep(self._handler.feature.random.choice((1, 10, 100)) * min(seconds, 0.5))
            try:
                await self.step(name, seconds)
            except StaleAttempt:
                self._world.reached("stale attempt refused")
                raise

        await shielded(go_on)

    async def hang_stubbornly(self, name: str, seconds: float) -> None:
        async def outlast_the_grace() -> None:
            await sleep(self._handler.feature.settings.cancel_grace)
            await self.ignore_cancellation(name, seconds)

        try:
            await self.hang(name, seconds)
        except CANCELLATIONS:
            await shielded(outlast_the_grace)
            raise

    async def kill_process(self, name: str, seconds: float) -> None:
        await sleep(seconds)
        if is_alive():
            self._record.kills += 1
            await runs_on_trio(self._world.kill)()
