"""People who keep typing: one in fragments, one who interrupts, and one whose turn waits for more."""

import random
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import trio

from coordinator import Agent, Closed, NotFound, Outgoing, Receipt, Route, Sink, Turn, Unavailable

from ..clock import sleep
from ..machine import is_alive
from .branching import beside, sleep_forever
from .feature import Feature, Settings

_PATIENT, _ASKING, _LISTENING, _SINK = "debounced", "interrupted", "listening", "quotes"
_PROMPTED, _HOPEFUL = "prompted", "hopeful"
_QUIET_MS, _MOST_MS = 800, 2000


class Bursts(Feature):
    branches = (
        *("fragments were gathered", "debounce reached its maximum", "interruption was redelivered"),
        *("show said debounce", "show said follow_up", "follow_up.in_vain"),
    )
    ticks = 75

    def __init__(self, settings: Settings, source: random.Random) -> None:
        super().__init__(settings, source)
        self._fragments: list[Receipt] = []
        self._started_at: dict[int, int] = {}
        """By its first fragment, when each turn began."""
        self._taken: dict[int, list[int]] = {}
        self._follow_ups = [str(number) for number in range(self.some(1, 3))]
        self._heard: list[str] = []
        self._obstacle = source.choice(("its own", "prompt", "alone", "rejected"))
        self._rival = source.choice(("step", "sleep", None))
        self._only_hopes_since: tuple[int, ...] | None = None

    def agents(self) -> Iterable[Agent]:
        options: dict[str, Any] = {"max_attempts": 100, "timeout": 1e7}
        return [
            Agent(_PATIENT, self._gather, debounce=_QUIET_MS / 1000, max_debounce=_MOST_MS / 1000, **options),
            Agent(_PROMPTED, self._ask, debounce=1e7, **options),
            Agent(_ASKING, self._ask, **options),
            Agent(_LISTENING, self._listen, **options),
            Agent(_HOPEFUL, self._hope, **options),
        ]

    def sinks(self) -> Iterable[Sink]:
        return [Sink(_SINK, self._deliver)]

    async def drive(self) -> None:
        async with trio.open_nursery() as nursery:
            for client in self._type, self._prompt, self._interrupt, self._follow_up, self._obstruct:
                nursery.start_soon(client)

    # Fragments

    async def _gather(self, turn: Turn) -> list[int]:
        numbers = [int(it.body) for it in (turn.message, *await turn.take())]
        if is_alive():
            self._taken[numbers[0]] = numbers
        with suppress(Unavailable, Closed):
            submission = await turn.hub.get(turn.submission_id)
            if submission and submission.attempt_count == 1 and is_alive():
                self._started_at[numbers[0]] = submission.started_at or 0
        return numbers

    async def _deliver(self, item: Outgoing) -> None:
        last = item.data["result"][-1]
        self.world.require(item.last_meta == last, "a reply quotes the last", f"{item} is not for {last}")

    async def _type(self) -> None:
        session = self.world.hub.session(_PATIENT, "alice")
        await self.idle(0.3)
        for number in range(self.some(2, 5)):
            self._fragments.append(await session.send(str(number), reply_to=Route(_SINK, 1, meta=number)))
            await sleep(self.random.choice((0.1, 0.7, 0.7, 0.7, 1.5)))
            asked_at = self.world.now_ms()
            await session.status()  # Whatever its timers have missed, it looks again after a command.
            status = await session.status()
            if "debounce" in (status.reason or "") and not self.count_faults("clock_back"):
                waited = asked_at - (status.since or 0)
                self.world.require(waited <= _MOST_MS, "max_debounce", f"it still waits after {waited} ms")

    async def _prompt(self) -> None:
        """If it or what is ahead of it waited for the debounce, the run would not end."""
        session = self.world.hub.session(_PROMPTED, "dave")
        await self.idle(0.3)
        if self.chance(0.5):
            await session.send("stop")
            await self.require_cause(session, "debounce", "debounce", lambda: True)
        with suppress(NotFound):  # Retention may remove it before a crashed call is repeated.
            await session.prompt("stop")

    async def check(self) -> None:
        require, times = self.world.require, [it.accepted_at for it in self._fragments]
        require(self._heard == self._follow_ups, "a follow-up is heard", f"the turn got {self._heard}")
        for first, started_at in self._started_at.items() if not self.count_faults("clock_back") else ():
            waiting = [number for number, at in enumerate(times) if number >= first and at < started_at]
            last = max(waiting, default=first)
            if self.settings.max_running < 256:  # It may have been in line since the first silence.
                last = next((it for it in waiting[:-1] if times[it + 1] - times[it] >= _QUIET_MS - 1), last)
            due = min(times[last] + _QUIET_MS, times[first] + _MOST_MS)
            require(started_at >= due - 1, "debounce", f"fragment {first} ran {due - started_at} ms early")
            require(set(waiting) <= set(self._taken[first]), "take gets every fragment", f"of {waiting}")
            if len(waiting) > 1:
                self.world.reached("fragments were gathered")
            if due == times[first] + _MOST_MS:
                self.world.reached("debounce reached its maximum")

    # An interruption

    async def _ask(self, turn: Turn) -> Any:
        return turn.message.body == "stop" or await turn.ask("go on", turn.message.body)

    async def _interrupt(self) -> None:
        hub, require = self.world.hub, self.world.require
        session = hub.session(_ASKING, "bob")
        await self.idle(0.3)
        first, queued = await session.send_many(["first", "queued"])
        await self.until_asked(session, "first")
        for receipt, should_be_aborted in (first, True), (queued, False):
            await session.send("stop", interrupt=True, key="stop", priority=100)  # It passes none of its own.
            if submission := await hub.get(receipt.submission_id):
                is_aborted = submission.abort_requested_at is not None
                require(is_aborted == should_be_aborted, "an interruption aborts one turn", f"{submission}")
            if should_be_aborted:
                submission = await hub.get(queued.submission_id)
                is_spared = submission is not None and submission.abort_requested_at is None
                require(is_spared, "an interruption aborts one turn", "it reached a queued message")
                await self.until_asked(session, "queued")
        self.world.reached("interruption was redelivered")
        await session.answer(True)

    # Waiting for a follow-up

    async def _listen(self, turn: Turn) -> None:
        """The first message is in the way of one branch, until the other has taken it."""
        async with beside(lambda: self._hear_follow_ups(turn)):
            await turn.sleep("later", 0.3)
            await turn.take(lambda it: it.body == "aside", name="aside", wait=True)

    async def _hear_follow_ups(self, turn: Turn) -> None:
        heard: list[str] = []

        async def think() -> None:
            await turn.step("think", sleep, 0.2)
            await sleep_forever()

        while len(heard) < len(self._follow_ups):
            async with beside(*[think] * (len(heard) % 2), cancels=True):
                heard += [it.body for it in await turn.take(lambda it: it.body != "aside", wait=True)]
        if is_alive():
            self._heard = heard

    async def _follow_up(self) -> None:
        session = self.world.hub.session(_LISTENING, "carol")
        receipt = await session.send("listen")
        for body in "aside", *self._follow_ups:
            await self.idle(0.2)
            await session.send(body)
        await self.settlement(receipt.submission_id)

    # Waiting in vain

    async def _hope(self, turn: Turn) -> None:
        if turn.message.body != "hope":
            return
        require, is_busy = self.world.require, True

        async def rival() -> None:
            nonlocal is_busy
            if self._rival is not None:
                await (turn.step("think", sleep, 1) if self._rival == "step" else turn.sleep("rest", 1))
            is_busy = False
            if is_alive() and turn.cancel_reason is None:
                self._only_hopes_since = self.disturbances()

        async with beside(rival):
            heard = await turn.take(lambda it: it.body != "rejected", wait=True)
            require(not heard, "a take in vain is empty", f"it got {heard}, though the next could not join")
            require(not is_busy, "a take gives up last", f"its turn's {self._rival} had not ended")
        await turn.step("answer", sleep, 0.5)

    async def _obstruct(self) -> None:
        """If the take waited on, the run would not end."""
        session = self.world.hub.session(_HOPEFUL, "erin")
        await self.idle(0.3)
        receipt = await session.send("hope", join=self._obstacle != "its own")
        if self._obstacle != "its own":
            await sleep(2)
            since = self._only_hopes_since
            if (await session.status()).state == "waiting":
                await self.require_cause(
                    session, "follow-up", "follow_up", lambda: self.disturbances() == since
                )
            with suppress(NotFound):
                if self._obstacle == "prompt":
                    await session.prompt("now")
                else:
                    await session.send(self._obstacle, join=self._obstacle != "alone")
        await self.settlement(receipt.submission_id)
