"""Boots that drive the bare store and stop half-way, leaving rows that a coordinator must finish."""

import random
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from coordinator import Agent, Message, Overloaded, Turn
from coordinator_storage import (
    AttemptRef,
    ClaimRef,
    SettledRecord,
    Store,
    SubmissionInput,
    SubmissionStore,
    loops,
)

from ..machine import is_alive
from .feature import Settings
from .handovers import Handovers

_AGENT = "bare"


class BareStore(Handovers):
    branches = (
        *Handovers.branches,
        *(
            f"store left a row {state}"
            for state in ("unready", "running", "joining", "joined", "terminalizing")
        ),
        "recovery.finalize",
        "recovery.requeue",
        "recovery.stray_marker",
        "settle.unread_joins",
    )
    ticks = 20

    def __init__(self, settings: Settings, source: random.Random) -> None:
        super().__init__(settings, source)
        self._ids_made = 0
        self._admitted: list[str] = []
        self._taken: set[str | None] = set()
        self._fixed: dict[str, tuple[str, Any]] = {}
        """The outcomes and results that the store has acknowledged, reserved ones included."""

    def agents(self) -> Iterable[Agent]:
        return [*super().agents(), Agent(_AGENT, self._handle, max_attempts=100, timeout=1e7)]

    async def _handle(self, turn: Turn) -> str:
        id = turn.submission_id
        self.world.require(id not in self._fixed, "one outcome", f"{id} ran, though its outcome was fixed")
        await loops.sleep(0.2)
        if turn.session.id == "0":  # The other leaves unread what the store has joined to its turn.
            self._taken.update(message.submission_id for message in await turn.take())
        return "by a coordinator"

    async def drive(self) -> None:
        for _ in range(self.random.choice((0, 0, 0, 1, 1, 2)) if self.settings.scale >= 1 else 1):
            await self.idle(0.4)
            if self.chance(0.5):
                with suppress(Overloaded):  # The store knows no limit, and may have filled the backlog.
                    await self.world.hub.session(_AGENT, "0").send("through the hub")
            await self.world.run_store(self._run_boot, kill=self.chance(0.7))
        await super().drive()
        for id in self._admitted:
            if settlement := await self.settlement(id):
                found = (settlement.outcome, settlement.result)
                self.world.require(self._fixed.get(id, found) == found, "one outcome", f"{id} became {found}")
                if settlement.answered_by and settlement.result == "by a coordinator":
                    self.world.require(id in self._taken, "joins", f"no turn ever read {settlement}")

    def _new_id(self) -> str:
        self._ids_made += 1
        return f"bare-{self._ids_made}"

    async def _run_boot(self, store: Store) -> None:
        submissions = store.submissions
        for _ in range(self.some(2, 6)):
            await self._admit(submissions)
        for head in await submissions.list_runnable_submissions():
            if head.input and head.input.agent == _AGENT and self.chance(0.9):
                await self._run(submissions, head.submission_id)
        for id in self._admitted:
            if row := await submissions.get_submission(id):
                self.world.reached(f"store left a row {row.status if row.canonical_ready_at else 'unready'}")

    async def _admit(self, submissions: SubmissionStore) -> None:
        input = SubmissionInput(
            kind="direct",
            submission_id=self._new_id(),
            agent=_AGENT,
            id=str(self.random.choice((0, 0, 1))),
            message=Message("through the store"),
            accepted_at=self.world.now_ms(),
        )
        await submissions.admit_direct(input)
        if is_alive():
            self._admitted.append(input.submission_id)
        if self.chance(0.85):
            await submissions.mark_submission_canonical_ready(input.submission_id)

    async def _run(self, submissions: SubmissionStore, id: str) -> None:
        """Take a submission some of the way through its lifecycle."""
        attempt = AttemptRef(submission_id=id, attempt_id=self._new_id())
        lease_expires_at = self.world.now_ms() + 30_000
        await submissions.claim_submission(
            ClaimRef(
                submission_id=id,
                attempt_id=attempt.attempt_id,
                owner_id="bare",
                lease_expires_at=lease_expires_at,
            )
        )
        if self.chance(0.5):
            await submissions.insert_attempt_marker(attempt)
        if self.chance(0.8):
            await submissions.mark_submission_input_applied(attempt)
        for joining in (
            await submissions.claim_joinable_submissions(attempt, _AGENT) if self.chance(0.7) else ()
        ):
            if self.chance(0.4):
                break
            await submissions.finalize_joined_submission(attempt, joining.submission_id)
        ending = self.random.choice(("none", "none", "reserve", "complete"))
        record = SettledRecord(submission_id=id, outcome="completed", result_text="by the store")
        if ending == "reserve":
            is_fixed = bool(await submissions.reserve_submission_settlement(attempt, self._new_id(), record))
        else:
            is_fixed = ending == "complete" and await submissions.complete_submission(
                attempt, result="by the store"
            )
        if is_fixed and is_alive():
            self._fixed[id] = ("completed", "by the store")
