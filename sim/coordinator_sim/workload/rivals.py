"""Boots in which the `.lock` file is deleted, and a second owner opens the database beside the first."""

import random
from collections.abc import Iterable
from contextlib import suppress

import trio

from coordinator import Agent, Message, Turn
from coordinator_storage import Store, SubmissionInput, Unavailable, open_store

from ..machine import current_boot, is_alive
from .feature import Feature, Settings

_AGENT = "contested"


async def _echo(turn: Turn) -> str:
    return turn.message.body


class Rivals(Feature):
    branches = ("a rival took over",)
    ticks = 10
    share_of_seeds = 0.3

    def __init__(self, settings: Settings, source: random.Random) -> None:
        super().__init__(settings, source)
        self._ids_made = 0
        self._admitted: list[str] = []
        self._rival_is_open = False

    def agents(self) -> Iterable[Agent]:
        return [Agent(_AGENT, _echo, max_attempts=100, timeout=1e7)]

    async def drive(self) -> None:
        if self.chance(self.share_of_seeds):
            await self.idle(0.4)
            await self.world.run_store(self._run_boot, kill=self.chance(0.5))
        for id in self._admitted:
            await self.settlement(id)

    async def _run_boot(self, first: Store) -> None:
        boot = current_boot.get()
        if boot is None:
            raise RuntimeError("a store is open outside the simulated process")
        environment = (await first._source()).environment
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_admitting, first)
            await trio.sleep(self.random.uniform(0, 0.1))
            boot.mount.delete_lock_file()
            # A commit of the first owner's may come between the rival's read and its own first commit.
            with suppress(Unavailable):
                async with open_store(boot.mount.path, environment=environment) as rival:
                    self._rival_is_open = True
                    self.world.reached("a rival took over")
                    for _ in range(3):
                        await self._admit(rival)
                        await trio.sleep(self.random.uniform(0, 0.1))

    async def _keep_admitting(self, first: Store) -> None:
        for _ in range(6):
            is_replaced = self._rival_is_open
            is_admitted = await self._admit(first)
            self.world.require(
                not (is_replaced and is_admitted),
                "one owner",
                "an owner committed after its successor opened",
            )
            await trio.sleep(self.random.uniform(0, 0.2))

    async def _admit(self, store: Store) -> bool:
        self._ids_made += 1
        input = SubmissionInput(
            kind="direct",
            submission_id=f"contested-{self._ids_made}",
            agent=_AGENT,
            id="0",
            message=Message("hello"),
            accepted_at=self.world.now_ms(),
        )
        try:
            await store.submissions.admit_direct(input)
        except Unavailable:
            return False
        if is_alive():
            self._admitted.append(input.submission_id)
        return True
