"""Instances that are made, refused to strangers, deleted and made again, while their keys still dedupe."""

import random
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from typing import Any

import trio

from coordinator import Agent, Busy, Conflict, NotFound, Overloaded, Receipt, Session, Turn
from coordinator_storage import loops

from ..world import effect
from .feature import Feature, Settings

_AGENT = "deletable"


async def _remember(turn: Turn) -> Any:
    await loops.sleep(0.05)
    effect(turn.message.body)
    turn.state.setdefault("bodies", []).append(turn.message.body)
    return {"bodies": turn.state["bodies"], "tenant": turn.tenant, "initial": turn.initial_data}


class Deletion(Feature):
    branches = ("session deleted", "delete refused as busy")
    ticks = 40

    def __init__(self, settings: Settings, source: random.Random) -> None:
        super().__init__(settings, source)
        self._tenant = source.choice((None, "acme"))
        self._raced: list[str] = []

    def agents(self) -> Iterable[Agent]:
        return [Agent(_AGENT, _remember, max_attempts=100, timeout=1e7)]

    async def drive(self) -> None:
        await (self._race() if self.chance(0.4) else self._live_generations())

    async def _race(self) -> None:
        """Deletes beside sends, in two sessions of one instance. None may take a message that has not run."""
        sessions = [self.world.hub.session(_AGENT, "raced", name) for name in ("left", "right")]

        async def act(session: Session, body: str) -> None:
            await trio.sleep(self.random.uniform(0, 0.3))
            with suppress(Busy, NotFound, Overloaded):
                if self.chance(0.5):
                    await session.delete()
                    return
                receipt = await session.send(body)
                self._raced.append(body)
                await self.world.hub.wait(receipt.submission_id)
                await session.delete()

        await self.idle(0.3)
        async with trio.open_nursery() as nursery:
            for number in range(self.some(6, 10)):
                nursery.start_soon(act, self.random.choice(sessions), f"raced {number}")

    async def check(self) -> None:
        for body in self._raced:
            self.world.require(self.world.effects[body], "no receipt lost", f"{body!r} was deleted unread")

    async def _live_generations(self) -> None:
        sessions = [self.world.hub.session(_AGENT, "one", name) for name in ("left", "right")]
        sessions = sessions[: self.some(1, 2)]
        old: dict[str, Receipt] = {}
        for generation in range(self.some(1, 2)):
            await self.idle(0.3)
            receipts: dict[str, Receipt] = {}
            async with trio.open_nursery() as nursery:
                for session in sessions:
                    nursery.start_soon(self._use, session, generation, receipts)
            uids = {receipt.uid for receipt in receipts.values()}
            is_new = uids.isdisjoint(receipt.uid for receipt in old.values())
            self.world.require(len(uids) == 1 and is_new, "instances", f"generation {generation}: {receipts}")
            await self._try_refusals(sessions[0], generation)
            for session in sessions:
                await self._delete(session, generation)
            old = receipts
        stale_uid = old[sessions[0].key].uid
        await self._refused(
            sessions[0].send("late", uid=stale_uid, tenant=self._tenant), NotFound, "an old uid"
        )

    async def _send(self, session: Session, generation: int, body: str = "hello") -> Receipt:
        return await session.send(
            body, key=f"first {generation}", tenant=self._tenant, initial_data=generation
        )

    async def _use(self, session: Session, generation: int, receipts: dict[str, Receipt]) -> None:
        receipt = receipts[session.key] = await self._send(session, generation)
        if settlement := await self.settlement(receipt.submission_id):
            expected = {"bodies": ["hello"], "tenant": self._tenant, "initial": generation}
            self.world.require(settlement.result == expected, "instances", f"{settlement} is not {expected}")

    async def _try_refusals(self, session: Session, generation: int) -> None:
        await self._refused(session.send("hello", tenant="stranger"), NotFound, "another tenant")
        await self._refused(self._send(session, generation, "other"), Conflict, "a key with other content")
        await self._refused(session.send("new", uid=None, tenant=self._tenant), Conflict, "a second creation")

    async def _refused(self, request: Awaitable[object], refusal: type[Exception], what: str) -> None:
        try:
            answer = await request
        except refusal:
            return
        self.world.require(False, "refusals", f"{what} got {answer}, and no {refusal.__name__}")

    async def _delete(self, session: Session, generation: int) -> None:
        if self.chance(0.4):
            await session.send("last", tenant=self._tenant)
        await self.delete_when_idle(session)
        self.world.reached("session deleted")
        again = await self._send(session, generation)
        self.world.require(again.duplicate, "one receipt for a key", f"{again} is new, after a delete")
        left = await session.history()
        self.world.require(not left, "deletion", f"{session.key} was deleted, and still has {left}")
