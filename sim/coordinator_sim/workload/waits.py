"""Questions with racing answers and timeouts, sleeps, waits side by side or cut short, and delayed mail."""

import math
import random
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import apsw
import attrs
import trio

from coordinator import Agent, NotFound, Outgoing, Route, Session, Sink, Turn

from ..clock import sleep
from ..determinism import log_uniform
from ..machine import is_alive
from .branching import beside, move_on_after
from .feature import Feature, Settings

_AGENT = "waiter"
_SINK = "questions"
_KINDS = ("ask", "ask", "timed_ask", "timed_ask", "nap", "ask_and_nap", "impatient_ask", "delayed")
_DEFAULT, _GAVE_UP = "the default", "gave up"


@attrs.define
class _Case:
    """One turn. Its `kind` names the method of `Waits` that it runs."""

    kind: str
    seconds: float
    session: Session = attrs.field(repr=False)
    sent_at: float
    submission_id: str | None = None
    began_at: float | None = None
    attempt: int = 0
    question_id: str | None = None
    verdicts: dict[str, bool | None] = attrs.field(factory=dict)
    """By answer, what `hub.answer` said. It is `None` if retention took the question first."""
    got: Any = None
    crashed_while_parked: bool = False


class Waits(Feature):
    branches = (
        "answer won",
        "answer lost",
        "question timed out",
        "handler gave up a wait",
        "parked turn was interrupted",
        "delayed message ran",
        "turn.parked",
    )
    ticks = 80

    def __init__(self, settings: Settings, source: random.Random) -> None:
        super().__init__(settings, source)
        self._cases: dict[str, _Case] = {}
        self._report_question, self._questions = trio.open_memory_channel[_Case](math.inf)

    def agents(self) -> Iterable[Agent]:
        return [Agent(_AGENT, self._handle, max_attempts=100, timeout=1e7)]

    def sinks(self) -> Iterable[Sink]:
        return [Sink(_SINK, self._deliver)]

    # Clients

    async def drive(self) -> None:
        async with trio.open_nursery() as approvers, trio.open_nursery() as nursery:
            nursery.start_soon(self._send_all)
            async for case in self._questions:
                approvers.start_soon(self._approve, case)

    async def _send_all(self) -> None:
        with self._report_question:
            async with trio.open_nursery() as nursery:
                for number in range(self.some(2, 4)):
                    await self.idle(0.15)
                    nursery.start_soon(self._send, f"case {number}")

    async def _send(self, name: str) -> None:
        kind, seconds = self.random.choice(_KINDS), round(log_uniform(self.random, 0.05, 10), 3)
        session = self.world.hub.session(_AGENT, name)
        case = self._cases[name] = _Case(kind, seconds, session, trio.current_time())
        delay = seconds if kind == "delayed" else None
        receipt = await session.send(name, reply_to=Route(_SINK, name), delay=delay)
        case.submission_id = receipt.submission_id
        if settlement := await self.settlement(receipt.submission_id):
            self.world.require(settlement.outcome == "completed", "waits end", f"{case} is {settlement}")

    async def _approve(self, case: _Case) -> None:
        if case.kind == "ask":
            await self._watch_parking(case)
        async with trio.open_nursery() as nursery:
            moment = case.seconds * self.random.choice((0.1, 0.9, 0.98, 1, 1.1))
            for answer in ("yes", "no")[: self.random.choice((1, 2, 2))]:
                nursery.start_soon(self._answer, case, answer, moment + self.random.choice((0, 0, 0.02)))

    async def _watch_parking(self, case: _Case) -> None:
        """No answer has been given yet, so a turn that is parked now must stay as it is."""
        await sleep(0.1)
        status = await case.session.status()
        if "waits for ask" not in (status.reason or ""):
            return
        crashes = self.world.crashes
        if self.chance(0.1):
            await self.world.kill()
        await sleep(case.seconds)
        case.crashed_while_parked = self.world.crashes > crashes
        if case.crashed_while_parked:
            self.world.reached("parked turn was interrupted")
        is_asleep = case.attempt <= status.attempt
        self.world.require(is_asleep, "parking is free", f"{case} ran again, with nothing to wake it")

    async def _answer(self, case: _Case, answer: str, seconds: float) -> None:
        await sleep(seconds)
        case.verdicts[answer] = None
        with suppress(NotFound):
            case.verdicts[answer] = await self.world.hub.answer(case.question_id or "", answer)
            self.world.reached("answer won" if case.verdicts[answer] else "answer lost")

    async def _deliver(self, outgoing: Outgoing) -> None:
        if outgoing.kind != "question" or not is_alive():
            return
        case, id = self._cases[outgoing.data["data"]], outgoing.data["id"]
        if case.question_id is None:
            case.question_id = id
            with suppress(trio.ClosedResourceError):  # Every turn has ended without it.
                self._report_question.send_nowait(case)
        self.world.require(case.question_id == id, "the first answer wins", f"{case} asked again, as {id}")

    # The agent

    async def _handle(self, turn: Turn) -> None:
        case = self._cases[turn.message.body]
        case.attempt = turn.attempt
        if case.began_at is None:
            case.began_at = trio.current_time()
        got = await getattr(self, f"_{case.kind}")(turn, case)
        if is_alive():
            case.got = case.got or got
            self.world.require(got == case.got, "the first answer wins", f"a replay of {case} got {got!r}")
        await sleep(0.02)

    async def _ask(self, turn: Turn, case: _Case) -> Any:
        return await turn.ask("approve", turn.message.body)

    async def _timed_ask(self, turn: Turn, case: _Case) -> Any:
        got = await turn.ask("approve", turn.message.body, timeout=case.seconds, default=_DEFAULT)
        if got == _DEFAULT:
            self.world.reached("question timed out")
            self._check_not_early(case, case.began_at)
        return got

    async def _nap(self, turn: Turn, case: _Case) -> None:
        await turn.sleep("nap", case.seconds)
        self._check_not_early(case, case.began_at)

    async def _ask_and_nap(self, turn: Turn, case: _Case) -> Any:
        """The question comes after a short nap, and beside a long one: it must be asked across a crash."""
        async with beside(lambda: self._nap(turn, case)):
            await turn.sleep("short nap", case.seconds / 2)
            return await self._ask(turn, case)

    async def _impatient_ask(self, turn: Turn, case: _Case) -> Any:
        """A cancellation is durable only with the turn's next commit, which a step makes."""

        async def recall() -> Any:
            return got

        got = _GAVE_UP
        async with move_on_after(case.seconds):
            got = await self._ask(turn, case)
        recorded = await turn.step("recall", recall)
        self.world.require(recorded == got, "the first answer wins", f"{case} got {recorded!r}, then {got!r}")
        if got == _GAVE_UP:
            self.world.reached("handler gave up a wait")
        return got

    async def _delayed(self, turn: Turn, case: _Case) -> None:
        self.world.reached("delayed message ran")
        self._check_not_early(case, case.sent_at)

    # Checks

    def _check_not_early(self, case: _Case, since: float | None) -> None:
        waited = trio.current_time() - (since or 0)
        is_due = waited >= case.seconds - 0.002 or self.world.faults["clock_forward"]
        self.world.require(is_due, "timers are never early", f"{case} waited only {waited:.3f} s")

    async def check(self) -> None:
        require = self.world.require
        for case in self._cases.values():
            require(case.attempt, "waits end", f"{case} never ran")
            winners = [answer for answer, verdict in case.verdicts.items() if verdict]
            if case.got == _GAVE_UP:  # An answer may have come just as the handler stopped listening.
                is_fair = len(winners) <= 1
            elif case.got in (None, _DEFAULT):
                is_fair = not winners and (case.got == _DEFAULT or "ask" not in case.kind)
            else:
                is_fair = case.verdicts.get(case.got, False) is not False and winners in ([], [case.got])
            require(is_fair, "the first answer wins", f"the turn and its approvers disagree: {case}")

    def inspect(self, file: apsw.Connection) -> None:
        sql = "select excused_attempts from submissions where submission_id = ?"
        for case in self._cases.values():
            for (excused,) in file.execute(sql, (case.submission_id,)).fetchall():
                if case.crashed_while_parked:
                    self.world.require(excused, "parking is free", f"{case} lost an attempt while parked")
