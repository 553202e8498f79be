"""The core of the workload: scripted turns in hot and cold sessions, with joins, retries and aborts."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress

import apsw
import attrs
import trio

from coordinator import Agent, Message, NotFound, Overloaded, Receipt, Session, Settlement, Submission

from ..determinism import log_uniform
from .feature import Feature, Settings
from .scripts import FATAL_ACTIONS, Script, ScriptedFailure, ScriptedHandler, draw_script

_COSTLY_FAULTS = ("kill", "power_loss", "actor_crash", "lost_attempt")
_DISK_FAULTS = ("disk_full", "read_error", "write_error", "sync_error")


@attrs.define
class _Sent:
    session: Session
    script: Script
    may_join: bool
    sent_at: float
    settlement: Settlement | None = None
    waited: float = 0.0


class Turns(Feature):
    branches = (
        "outcome completed",
        "outcome raised",
        "outcome aborted",
        "outcome timed_out",
        "outcome exhausted",
        "message joined",
        "stale attempt refused",
        "backlog full",
        "actor.restarted",
        "actor.retired",
        "attempt.outlasted_grace",
        "call.replayed",
        "head.aborted",
        "janitor.expired",
        "journal.reopened",
        "recovery.abort",
        "recovery.free_restart",
        "recovery.exhausted",
        "recovery.lease_lapsed",
        "recovery.resume",
        "recovery.suspect",
        "recovery.timed_out",
        "step.interrupted",
    )
    ticks = 300
    errors = ("ScriptedFailure",)

    def __init__(self, settings: Settings, source: random.Random) -> None:
        super().__init__(settings, source)
        self._handler = ScriptedHandler(self)
        self._agent = Agent(
            "scripted",
            self._handler.handle,
            max_attempts=source.choice((1, 2, 4, 5, 10)),
            timeout=source.choice((3.0, 20.0, 60.0)),
            max_running=source.choice((1, 3, None, None)),
        )
        self._longest_seconds = log_uniform(source, 0.02, 4)
        self._cold_sessions = source.choice((1, 3, 12))
        self._has_poison = self.chance(0.06)
        self._sent: dict[str, _Sent] = {}
        self._aborting: set[str] = set()
        """The sessions and the submissions whose abort has been asked for."""
        self._aborted_at: dict[str, float] = {}
        self._glimpses: list[Submission] = []

    def agents(self) -> Iterable[Agent]:
        return [self._agent]

    # Clients

    async def drive(self) -> None:
        async with trio.open_nursery() as self._nursery:
            for client in range(3):
                self._nursery.start_soon(self._client, client, self.some(7, 13))
            self._nursery.start_soon(self._observe)

    async def _client(self, client: int, requests: int) -> None:
        for request in range(requests):
            id = await self._choose_moment_and_session(1.5 / requests)
            session, key = self.world.hub.session(self._agent.name, id), f"{client}.{request}"
            (act,) = self.random.choices(
                (self._send, self._send_many, self._prompt, self._abort), (14, 2, 1, 1)
            )
            try:
                await act(session, key)
            except Overloaded:
                self.world.reached("backlog full")

    async def _choose_moment_and_session(self, share: float) -> str:
        if self.chance(0.25):
            with trio.move_on_after(2 * share * self.settings.busy_seconds):
                await self._handler.returns.park()
                return self._handler.last_to_return
        elif self.chance(0.6):
            await self.idle(share)
        return "hot" if self.chance(0.45) else f"cold {self.random.randrange(self._cold_sessions)}"

    async def _observe(self) -> None:
        """What a read has shown must not be taken back, however soon the power fails."""
        for _ in range(self.some(1, 4)):
            await self.idle(0.2)
            for id in list(self._sent)[-1:]:
                if glimpse := await self.world.hub.get(id):
                    self._glimpses.append(glimpse)

    def _message(self, key: str) -> Message:
        script = draw_script(self.random, self._longest_seconds)
        if self._has_poison and self.chance(0.1):
            self._has_poison = False
            script.append(("kill_process", 0.01))
        return Message(key * self.random.choice((1, 1, 1, 1, 1, 50, 700)), data=script)

    async def _send(self, session: Session, key: str) -> None:
        message, may_join, now = self._message(key), self.chance(0.85), trio.current_time()
        receipt = await session.send(message, key=key, join=may_join)
        self._follow(receipt, _Sent(session, message.data, may_join, now))
        if self.chance(0.15):
            await self.idle(0.1)
            again = await session.send(message, key=key, join=may_join)
            self.world.require(
                again.duplicate, "one receipt for a key", f"{again} is a repeat, and not marked so"
            )

    async def _send_many(self, session: Session, key: str) -> None:
        keys = [f"{key}.{number}" for number in range(self.random.randint(2, 4))]
        messages, now = [self._message(key) for key in keys], trio.current_time()
        for receipt, message in zip(await session.send_many(messages, keys=keys), messages, strict=True):
            self._follow(receipt, _Sent(session, message.data, True, now))

    async def _prompt(self, session: Session, key: str) -> None:
        message, now = self._message(key), trio.current_time()
        try:
            settlement = await session.prompt(message, key=key)
        except NotFound:
            self.world.require(self.settings.retain is not None, "no receipt lost", f"prompt {key} is gone")
            return
        sent = _Sent(session, message.data, False, now, settlement, trio.current_time() - now)
        self._sent[settlement.submission_id] = sent

    async def _abort(self, session: Session, key: str) -> None:
        ids: list[str] = []
        if self._sent and self.chance(0.5):
            id = self.random.choice(list(self._sent)[-5:])
            self._aborting.add(id)
            with suppress(NotFound):
                ids = [id] if await self.world.hub.abort(id) else []
        else:
            self._aborting.add(session.key)
            ids = await session.abort(key=key)
        for id in ids:
            self._aborted_at.setdefault(id, trio.current_time())

    def _follow(self, receipt: Receipt, sent: _Sent) -> None:
        async def wait() -> None:
            sent.settlement = await self.settlement(receipt.submission_id)
            sent.waited = trio.current_time() - sent.sent_at
            if record := self._handler.records.get(receipt.submission_id):
                record.is_settled = True

        self._sent[receipt.submission_id] = sent
        self._nursery.start_soon(wait)

    # Checks

    async def check(self) -> None:
        for id, sent in self._sent.items():
            if sent.settlement is not None:
                self._check_join(id, sent, sent.settlement)
                if sent.settlement.answered_by is None:
                    self._check_turn(id, sent, sent.settlement)
        self._check_states()
        for turn, boot in self._handler.hanging.items():
            is_left = boot is not None and boot.is_alive
            self.world.require(
                not is_left, "no overlap", f"{turn.submission_id} has ended, and was never cancelled"
            )
        for glimpse in self._glimpses:
            if last := await self.world.hub.get(glimpse.submission_id):
                stands = last.attempt_count >= glimpse.attempt_count and glimpse.outcome in (
                    None,
                    last.outcome,
                )
                self.world.require(stands, "nothing taken back", f"{glimpse} was shown, and became {last}")
        # The witness compares this with what was shown before, and with the file.
        await self.world.hub.session(self._agent.name, "hot").history(limit=10)

    def _check_join(self, id: str, sent: _Sent, settlement: Settlement) -> None:
        require, host_id = self.world.require, settlement.answered_by
        if host_id is None:
            for taken in settlement.result["took"] if settlement.outcome == "completed" else ():
                guest = self._sent[taken].settlement
                require(guest is None or guest.answered_by == id, "joins", f"{id} took {guest}")
            return
        self.world.reached("message joined")
        require(sent.may_join, "joins", f"{id} was sent with join=False, yet is {settlement}")
        if host_id in self._sent and (host := self._sent[host_id].settlement):
            same = attrs.evolve(settlement, submission_id=host_id, answered_by=None) == host
            require(same, "joins", f"{settlement} differs from its host's {host}")
            require(
                host.outcome != "completed" or id in host.result["took"], "joins", f"{host} never read {id}"
            )

    def _check_turn(self, id: str, sent: _Sent, settlement: Settlement) -> None:
        require, faults, record = self.world.require, self.world.faults, self._handler.records.get(id)
        code = settlement.error.code if settlement.error else "completed"
        self.world.reached(f"outcome {code}")
        disk_faults = sum(faults[kind] for kind in _DISK_FAULTS)
        has_cause = {
            "completed": record is not None and not any(action in FATAL_ACTIONS for action, _ in sent.script),
            "raised": settlement.error is not None and settlement.error.type == ScriptedFailure.__name__,
            "aborted": id in self._aborting or sent.session.key in self._aborting,
            "timed_out": sent.waited >= self._agent.timeout - 0.002 or faults["clock_forward"] > 0,
            "exhausted": disk_faults
            or sum(faults[kind] for kind in _COSTLY_FAULTS) >= self._agent.max_attempts,
        }
        require(has_cause.get(code), "outcomes have causes", f"nothing explains {settlement}")
        if record is None:
            return
        if code == "completed":
            is_last = settlement.result["attempt"] == record.attempt
            require(is_last, "stale attempt", f"{settlement} is not from the last attempt, #{record.attempt}")
        is_late = record.last_step_at > self._aborted_at.get(id, math.inf) + 1 and not faults["pause"]
        require(not is_late, "aborts", f"{id} began a step after its abort, and before it was told of it")
        in_budget = record.kills <= self._agent.max_attempts + faults["restart"] or disk_faults
        require(in_budget, "budget", f"{id} killed the process {record.kills} times")

    def _check_states(self) -> None:
        """Each turn finds the state of the last one before it that completed."""
        possible: defaultdict[str, list[str | None]] = defaultdict(lambda: [None])
        for id, record in self._handler.records.items():
            expected = possible[record.session_key]
            self.world.require(
                record.state in expected, "state", f"{id} found {record.state}, not {expected}"
            )
            settlement = self._sent[id].settlement if id in self._sent else None
            if settlement is None:
                expected.append(id)
            elif settlement.outcome == "completed":
                expected[:] = [id]

    def inspect(self, file: apsw.Connection) -> None:
        counts = Counter(file.execute("select submission_id, kind from history"))
        for id, sent in self._sent.items():
            if sent.settlement is None or self.settings.retain is not None:
                continue
            notes = 0 if sent.settlement.answered_by else sum(action == "note" for action, _ in sent.script)
            least_notes = notes if sent.settlement.outcome == "completed" else 0
            found = [counts[id, kind] for kind in ("input", "settlement", "note")]
            self.world.require(
                found[:2] == [1, 1] and least_notes <= found[2] <= notes,
                "once in the history",
                f"{id} has {found} inputs, settlements and notes",
            )
