"""Erasing a person: first from the rows, and then from the database's files.

The request is stored before anything else, and the rest is the work of two tasks, which begin again at each
opening. So a crash, a stop or a caller that gives up only delays it.

*Rows.* In this stage the person's sessions accept no message and add no reply, so no message that got a
receipt meanwhile is lost, and the stage ends. Their work is aborted like any other, which lets cleanup run
and fences a handler that will not stop. Then each session is deleted, and then what outlives that.

*Files.* The person may be back by now, and nothing more is deleted. All erasures that have come this far
share one wiping of the files. A reader or a full disk can hold that up for any length of time, so callers
are told, while the task goes on trying.
"""

import logging
from collections.abc import Mapping
from typing import Any

import attrs
import trio

from coordinator_storage.completions.ledger import drop_by_id
from coordinator_storage.completions.tables import DISPATCHES, owed
from coordinator_storage.directory.ledger import moment_of, put_delivery
from coordinator_storage.directory.records import DeliveryRecord
from coordinator_storage.directory.tables import DELIVERIES, HOLDS
from coordinator_storage.erasing.person import Person
from coordinator_storage.erasing.remains import drop_dispatches_below, each, label_old_mail
from coordinator_storage.erasing.tables import ERASURES, ErasureRow, unfinished
from coordinator_storage.errors import Busy, InvalidInput, Unavailable
from coordinator_storage.journal import Condition, Lookup, Query, beginning_with
from coordinator_storage.loops import Future, Signal, checkpoint_if_cancelled, for_each
from coordinator_storage.outbox.items import ITEMS, pending
from coordinator_storage.sessions.tables import SESSIONS
from coordinator_storage.submissions.inputs import escape, instance_prefix, session_key

from ..actors.engine import Engine, Feature, Job
from ..core.commands import Command
from ..core.removal import abort_session, delete_session
from ..core.timers import backoff
from .messaging.envelopes import refused
from .messaging.router import Router
from .outbox.relay import Relay
from .subagents.stopping import Stopper

logger = logging.getLogger("coordinator")

_AGAIN_SECONDS = 0.05
_ABORT_AGAIN_SECONDS = 1.0
_PATIENCE_SECONDS = 10.0
"""How long a caller waits for an obstacle to go."""
_LONGEST_BACKOFF_SECONDS = 600.0
_ERASED = "its sender or its receiver was erased"


class Eraser(Feature):
    def __init__(self, engine: Engine, stopper: Stopper, router: Router, relay: Relay) -> None:
        self._engine = engine
        self._journal = engine.journal
        self._stopper = stopper
        self._router = router
        self._relay = relay
        self._unfinished: dict[tuple[str, str, str], ErasureRow] = {}
        self._requested = Signal()
        self._needs_wiping: Future[None] = Future()
        self._obstacle: Busy | None = None
        """A new one each time that callers should give up."""

    async def recover(self) -> None:
        for row in await self._journal.select_all(unfinished()):
            self._engine.environment.reached("erasure.resumed")
            self._track(row)

    def workers(self) -> Mapping[str, Job]:
        return {"eraser": self._erase_rows, "wiper": self._wipe_files}

    def is_idle(self) -> bool:
        return not self._unfinished

    def is_working(self) -> bool:
        return bool(self._unfinished) and self._obstacle is None

    # For callers

    async def erase(self, agent: str, id: str, key: str) -> None:
        """`key` is empty if there is none."""
        journal, name = self._journal, (agent, id, key)
        await self._check(agent, id)
        await checkpoint_if_cancelled()
        stored = await journal.get(ERASURES, *name)
        row = self._unfinished.get(name)
        if stored is None or not (key or stored.stage == "rows"):
            self._save(row := ErasureRow(*name))
            self._track(row)
        self._needs_wiping.set()
        obstacle = self._obstacle
        while row is not None and name in self._unfinished:
            journal.check()
            if self._obstacle not in (None, obstacle) and self._unfinished[name].stage == "files":
                raise Busy(
                    f"the rows of {id!r} are erased, but their text is still in the files, because "
                    f"{self._obstacle}; the coordinator goes on trying, and erasing again waits for that"
                )
            await self._engine.work.lessened.wait()
        await journal.flush()

    async def _check(self, agent: str, id: str) -> None:
        """A misspelled agent must not pass for a person of whom nothing is known."""
        of_agent = beginning_with("session_key", f"agent:{escape(agent)}:")
        any_session, own = await self._journal.read(
            Query(SESSIONS, of_agent, limit=1), Lookup(SESSIONS, (session_key(agent, id, "default"),))
        )
        if not any_session:
            self._engine.settings.agent(agent)
        if own and own[0].root_key is not None:
            raise InvalidInput(
                f"{id!r} is a subagent of session {own[0].root_key!r}, which has its results; erase that one"
            )

    # The stages

    def _save(self, row: ErasureRow) -> None:
        tx = self._journal.begin()
        if row.stage is None and not row.key:
            tx.delete(ERASURES, row.agent, row.id, row.key)
        else:
            tx.put(ERASURES, row)
        self._journal.submit(tx)

    def _track(self, row: ErasureRow) -> None:
        self._unfinished[row.agent, row.id, row.key] = row
        if row.stage == "rows":
            self._engine.work.count_erasures(instance_prefix(row.agent, row.id), +1)
            self._requested.notify()

    def _at(self, stage: str) -> list[ErasureRow]:
        return [row for row in self._unfinished.values() if row.stage == stage]

    async def _erase_rows(self) -> None:
        started: set[ErasureRow] = set()

        @trio.lowlevel.enable_ki_protection
        async def erase(row: ErasureRow) -> None:
            await self._remove(await Person.find(self._journal, row.agent, row.id))
            row.stage = "files"
            self._save(row)
            started.remove(row)
            self._engine.work.count_erasures(instance_prefix(row.agent, row.id), -1)
            self._needs_wiping.set()

        async with trio.open_nursery() as nursery:
            while True:
                for row in self._at("rows"):
                    if row not in started:
                        started.add(row)
                        nursery.start_soon(erase, row)
                await self._requested.wait()

    async def _wipe_files(self) -> None:
        backend = self._journal.backend
        while True:
            if not (rows := self._at("files")):
                self._needs_wiping = Future()
                await self._needs_wiping.wait()
                continue
            await self._insist(backend.wipe_free_space, 0, 60.0)
            await self._insist(backend.empty_log, _PATIENCE_SECONDS, 0.05)
            for row in rows:
                if self._unfinished[name := (row.agent, row.id, row.key)] is row:  # Or it has begun anew.
                    row.stage, row.finished_at = None, self._engine.environment.now_ms()
                    self._save(row)
                    del self._unfinished[name]
            self._engine.work.lessened.notify()

    async def _insist(self, job: Job, patience: float, first_pause: float) -> None:
        """Try until it is done, and at once for a new caller."""
        failures, asked_at = 0, trio.current_time()
        while True:
            self._needs_wiping = Future()
            try:
                await self._journal.between_commits(job)
            except Busy as obstacle:
                if is_overdue := trio.current_time() >= asked_at + patience:
                    logger.warning("an erasure cannot be finished, because %s", obstacle)
                    self._obstacle = obstacle
                    self._engine.work.lessened.notify()
            else:
                self._obstacle = None
                return
            failures += 1
            longest = _LONGEST_BACKOFF_SECONDS if is_overdue else 1.0
            with trio.move_on_after(backoff(self._engine.environment, failures, first_pause, longest)):
                await self._needs_wiping.wait()
                failures, asked_at = 0, trio.current_time() if is_overdue else asked_at

    # Rows

    async def _remove(self, person: Person) -> None:
        journal = self._journal
        await self._withdraw_replies(person)
        while keys := await person.list_sessions(journal):
            await self._ask_all(keys, abort_session, None, True, True)
            if await self._come_to_rest(keys):
                await self._ask_all(keys, delete_session)
        await self._drop_dispatches(person)
        await label_old_mail(journal)
        # A send writes its envelope again as it ends, and held mail may be released at any time.
        await self._router.flights.wait_for_present()
        while not await self._blank_mail(person):
            await self._router.flights.wait_for_present()
        await person.drop_names(journal)

    async def _ask_all(self, keys: list[str], command: Command, *args: object) -> None:
        """A session that refuses, or is restarting, is asked again in the next round."""
        answers: list[Future[object]] = []
        await for_each(keys, lambda key: answers.append(self._engine.request(key, command, *args)))
        was_refused = False
        for answer in answers:
            try:
                await answer.wait()
            except (Busy, Unavailable):
                self._journal.check()
                was_refused = True
        if was_refused:
            await trio.sleep(_AGAIN_SECONDS)

    async def _come_to_rest(self, keys: list[str]) -> bool:
        """If they do not, a notice may have given one new work, which needs another abort."""
        work = self._engine.work
        with trio.move_on_after(_ABORT_AGAIN_SECONDS):
            for key in keys:
                while key in work.busy:
                    await work.lessened.wait()
            return True
        return False

    async def _withdraw_replies(self, person: Person) -> None:
        async for item in each(self._journal, Query(ITEMS, order=ITEMS.key)):
            if item.sink is not None and person.owns(item.session_key):
                tx = self._journal.begin()
                self._relay.withdraw(tx, item)
                self._journal.submit(tx)

    async def _drop_dispatches(self, person: Person) -> None:
        journal, columns = self._journal, ("session_id", "dispatch_id")
        for place in sorted(person.places):
            await drop_dispatches_below(journal, place)
        # A task that ended after its dispatch had gone left a publication, which only this item finds.
        async for item in each(journal, pending()):
            while item.kind == "progress" and person.owns(item.session_key):
                if await journal.get(ITEMS, item.item_id) is None:
                    break
                await trio.sleep(_AGAIN_SECONDS)
        # The host's own have no place, and may be for a session that never was.
        where: list[Condition] = [("closed_at", "is not", None), ("owner", "is", None)]
        closed: Query[Any] = Query(DISPATCHES, where, DISPATCHES.key, index="dispatches_closed_by_owner")
        for query in (owed(), closed):
            async for key, dispatch_id in each(journal, attrs.evolve(query, columns=columns)):
                if person.owns(key):
                    [rows] = await journal.look(Lookup(DISPATCHES, (dispatch_id,)))
                    tx = journal.begin()
                    self._stopper.close(tx, rows, "its session was erased")
                    drop_by_id(tx, [dispatch_id])
                    journal.submit(tx)

    async def _blank_mail(self, person: Person) -> bool:
        """Refuse what has not arrived, and keep only receipts. Says whether none was with an adapter."""
        journal, is_done = self._journal, True
        async for id in person.each_mail(journal):
            rows, holds = await journal.look(
                Lookup(DELIVERIES, (id,)), Query(HOLDS, [("message_id", "=", id)], index="holds_by_id")
            )
            for record in (row.record() for row in rows):
                if record.outcome is None and record.claimed_by is not None and self._router.flights:
                    is_done = False
                    continue
                tx = journal.begin()
                self._router.holds.end(tx, holds)
                if holds or record.outcome is None:
                    outcome = attrs.evolve(refused(_ERASED), message_id=id)
                    record = attrs.evolve(record, outcome=outcome, updated_at=moment_of(tx))
                put_delivery(tx, _without_text(record))
                journal.submit(tx)
        return is_done


def _without_text(record: DeliveryRecord) -> DeliveryRecord:
    """A recipient that was not found is text that the sender wrote, and a reason may quote it."""
    outcome = record.outcome and attrs.evolve(record.outcome, reason=record.outcome.reason and _ERASED)
    to = record.message.to if record.to_generation else ""
    message = attrs.evolve(record.message, to=to, body="", summary=None)
    return attrs.evolve(record, message=message, outcome=outcome)
