"""A turn that fails or is aborted, and an operator who retries it until it completes."""

import random
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import attrs

from coordinator import Agent, NotFound, Outgoing, Receipt, Route, Sink, StepInterrupted, Subtask, Turn

from ..clock import sleep
from ..machine import is_alive
from ..world import effect
from .branching import beside
from .feature import Feature, Settings

_AGENT, _HELPER, _SINK = "retried", "retried helper", "retried"
_CHECK = "a retry repeats nothing"


class Retries(Feature):
    branches = (
        "failure was retried",
        "abort was retried",
        "retry inherited a message",
        "parent was retried before its subtask",
    )
    ticks = 25
    errors = ("OSError",)

    def __init__(self, settings: Settings, source: random.Random) -> None:
        super().__init__(settings, source)
        self._is_down = True
        self._recorded: set[str] = set()
        self._keys: defaultdict[str, set[str]] = defaultdict(set)
        self._posts: set[str] = set()
        self._taken: list[str] | None = None

    def agents(self) -> Iterable[Agent]:
        options: dict[str, Any] = {"max_attempts": 100, "timeout": 1e7}
        return [Agent(_AGENT, self._handle, **options), Agent(_HELPER, self._help, **options)]

    def sinks(self) -> Iterable[Sink]:
        return [Sink(_SINK, self._deliver)]

    # The agents

    async def _step(self, turn: Turn, name: str, *, once: bool = False) -> None:
        async def act() -> None:
            # Retention may take a subtask's records before its parent is retried.
            may_be_forgotten = name == "help" and self.settings.retain is not None
            self.world.require(name not in self._recorded or may_be_forgotten, _CHECK, f"{name} ran again")
            self._keys[name].add(turn.idempotency_key)
            effect(f"retried {name}")
            await sleep(0.05)
            if name == "mail" and self._is_down:
                raise OSError("the mail is down")

        await turn.step(name, act, once=once)
        if is_alive():
            self._recorded.add(name)

    async def _handle(self, turn: Turn) -> Any:
        if turn.message.body == "delegate":
            done = await turn.call("mail", Subtask("only", _HELPER, "mail"))
            if done.outcome != "completed":
                raise OSError(done.summary)
            return done.results["only"].result
        if turn.message.body != "order":
            return None
        taken = [message.body for message in await turn.take()]
        await turn.post("ack", "on it")
        if is_alive():
            self.world.require(self._taken in (None, taken), "a retry has its messages", f"it took {taken}")
            self._taken = taken
            if taken and turn.retry_of:
                self.world.reached("retry inherited a message")
        with suppress(StepInterrupted):
            await self._step(turn, "pay", once=True)
        async with beside(lambda: self._step(turn, "note")):
            done = await turn.call("help", Subtask("only", _HELPER, "help"))
        await self._step(turn, "mail")
        return done.results["only"].result

    async def _help(self, turn: Turn) -> str:
        await self._step(turn, "help")
        await sleep(0.1)
        if turn.message.body == "mail":
            await self._step(turn, "mail")
        return "helped"

    async def _deliver(self, item: Outgoing) -> None:
        if item.kind == "post" and is_alive():
            self._posts.add(item.id)

    # The operator

    async def drive(self) -> None:
        if self.chance(0.5):
            await self._repair_a_turn()
        elif self.chance(0.5):
            await self._repair_a_subtask()

    async def _repair_a_turn(self) -> None:
        hub, require = self.world.hub, self.world.require
        await self.idle(0.3)
        receipt, _ = await hub.session(_AGENT, "alice").send_many(["order", "more"], reply_to=Route(_SINK, 1))
        for _ in range(self.some(1, 2)):
            if self.chance(0.5):
                await sleep(self.random.uniform(0, 0.5))
                with suppress(NotFound):
                    await hub.abort(receipt.submission_id)
            if (retry := await self._retry(receipt)) is None:
                return
            receipt = retry
        await self.settlement(receipt.submission_id)
        self._is_down = False
        if (retry := await self._retry(receipt)) and (last := await self.settlement(retry.submission_id)):
            require(last.result == "helped", "a retry completes", f"it ended as {last}")

    async def _repair_a_subtask(self) -> None:
        """A parent that is retried too soon copies the failure, and must still take up the repair."""
        hub, require = self.world.hub, self.world.require
        await self.idle(0.3)
        receipt = await hub.session(_AGENT, "alice").send("delegate")
        if self.chance(0.5):
            if (retry := await self._retry(receipt)) is None:
                return
            receipt = retry
            self.world.reached("parent was retried before its subtask")
        await self.settlement(receipt.submission_id)
        self._is_down = False
        for subtask in await hub.submissions(agent=_HELPER, needs_retry=True):
            with suppress(NotFound):
                await self.settlement((await hub.retry(subtask.submission_id)).submission_id)
        retry = await self._retry(receipt)
        # Retention may take the subtask, or its retry, before the parent has the result.
        if retry and (last := await self.settlement(retry.submission_id)) and self.settings.retain is None:
            require(last.result == "helped", "a parent takes up a repair", f"it ended as {last}")
            left = [
                it for name in (_AGENT, _HELPER) for it in await hub.submissions(agent=name, needs_retry=True)
            ]
            require(not left, "a retried turn needs no retry", f"{left} still do")

    async def _retry(self, receipt: Receipt) -> Receipt | None:
        """Returns `None` if retention has taken what that needs."""
        hub, require, id = self.world.hub, self.world.require, receipt.submission_id
        if (ended := await self.settlement(id)) is None:
            return None
        listed = await hub.submissions(outcome=ended.outcome, agent=_AGENT)
        is_listed = id in [it.submission_id for it in listed]
        require(is_listed or self.settings.retain is not None, "failures are listed", f"{id} is not")
        try:
            first, again = await hub.retry(id), await hub.retry(id)
        except NotFound:
            require(self.settings.retain is not None, "no receipt lost", f"{id} cannot be retried")
            return None
        self.world.reached("abort was retried" if ended.outcome == "aborted" else "failure was retried")
        is_same = again == attrs.evolve(first, duplicate=True)
        require(is_same, "one retry for a turn", f"{id} got {first}, and then {again}")
        return first

    async def check(self) -> None:
        require = self.world.require
        require(self.world.effects["retried pay"] <= 1, _CHECK, "a step with once=True ran again")
        require(len(self._posts) <= 1, _CHECK, f"one post went as {self._posts}")
        for name, keys in self._keys.items():
            require(len(keys) == 1, "one key for a step", f"{name} had the keys {keys}")
