"""Work that changes hands: a coordinator begins it and the bare store ends it, or the other way round."""

import random
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, ClassVar

import attrs

from coordinator import Agent, Busy, Envelope, Subtask, Turn
from coordinator_storage import AttemptRef, DeliveryRecord, Store, loops

from ..clock import sleep
from ..machine import is_alive
from .feature import Feature, Settings

_AGENT, _CHILD = "handing-over", "handed-over"
_MAIL = "left by the store"
_LATER_SECONDS = 5.0


class Handovers(Feature):
    """A part of `BareStore`, since only one client at a time may give a boot to the store."""

    branches: ClassVar[tuple[str, ...]] = (
        "store deleted a delayed message",
        "store left an envelope",
        "store settled a subtask",
    )

    def __init__(self, settings: Settings, source: random.Random) -> None:
        super().__init__(settings, source)
        self._is_deleted = self._is_mailed = False
        self._mail_heard: set[str] = set()

    def agents(self) -> Iterable[Agent]:
        return [Agent(name, self._play, max_attempts=100, timeout=1e7) for name in (_AGENT, _CHILD)]

    async def _play(self, turn: Turn) -> Any:
        body = turn.message.body
        if body == "delayed":
            self.world.require(not self._is_deleted, "deletion", "a delayed message ran after its deletion")
        elif body == _MAIL and is_alive():
            self._mail_heard.add(turn.submission_id)
        elif body == "parent":
            return (await turn.call("call", Subtask("task", _CHILD, "child"))).results["task"].result
        elif body == "child":
            await loops.sleep(_LATER_SECONDS)
            return "by a coordinator"
        return None

    async def drive(self) -> None:
        if self.settings.scale >= 1 and self.chance(0.25):
            await self.idle(0.4)
            await self.random.choice((self._delete_delayed, self._leave_envelope, self._settle_subtask))()

    async def _delete_delayed(self) -> None:
        session = self.world.hub.session(_AGENT, "delayed")
        await session.send("delayed", delay=_LATER_SECONDS)
        key = session.key

        async def delete(store: Store) -> None:
            with suppress(Busy):
                await store.submissions.delete_session_submissions(key)
                if is_alive():
                    self.world.reached("store deleted a delayed message")
                    self._is_deleted = True

        await self.world.run_store(delete, kill=self.chance(0.5))
        await sleep(2 * _LATER_SECONDS)
        await self.delete_when_idle(session)  # The audit takes only this as leave for a message to be gone.

    async def _leave_envelope(self) -> None:
        session = self.world.hub.session(_AGENT, "mailbox")
        await session.set_inbound("accept")
        envelope = Envelope(message_id=_MAIL, to=session.address, body=_MAIL, created_at=1, expires_at=2**50)
        updated_at = datetime.fromtimestamp(self.world.now_ms() / 1000, UTC)
        record = DeliveryRecord(message_id=_MAIL, message=envelope, to_generation=1, updated_at=updated_at)

        async def put(store: Store) -> None:
            await store.directory.deliveries.put(record)
            if is_alive():
                self.world.reached("store left an envelope")
                self._is_mailed = True

        await self.world.run_store(put, kill=self.chance(0.5))

    async def _settle_subtask(self) -> None:
        receipt = await self.world.hub.session(_AGENT, "parent").send("parent")
        results = {"by a coordinator", "by the store"}

        async def settle(store: Store) -> None:
            for row in await store.submissions.list_running_submissions():
                if row.input and row.input.agent == _CHILD:
                    attempt = AttemptRef(submission_id=row.submission_id, attempt_id=row.attempt_id or "")
                    await store.submissions.replace_submission_attempt(attempt, "the store's")
                    attempt = attrs.evolve(attempt, attempt_id="the store's")
                    await store.submissions.complete_submission(attempt, result="by the store")
                    if is_alive():
                        self.world.reached("store settled a subtask")
                        results.discard("by a coordinator")

        await sleep(_LATER_SECONDS / 2)
        await self.world.run_store(settle, kill=self.chance(0.5))
        if settlement := await self.settlement(receipt.submission_id):
            self.world.require(settlement.result in results, "a parent hears the truth", f"{settlement}")

    async def check(self) -> None:
        is_right = int(self._is_mailed) <= len(self._mail_heard) <= 1
        self.world.require(is_right, "mail is admitted once", f"the store's mail became {self._mail_heard}")
