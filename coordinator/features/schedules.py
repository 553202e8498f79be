"""Schedules: messages that a session is sent at set times.

A due time is served by one command, which admits the message and stores the next due time in the same
transaction. So no crash can lose a run or repeat one, and asking twice does no harm.

Nothing is kept in memory for a schedule. One task reads the index of due times from its start, has the
sessions serve what is due a page at a time, and sets one timer for the first that is not.
"""

import logging
import math
from collections.abc import Mapping
from functools import partial

import attrs

from coordinator_storage.errors import InvalidInput
from coordinator_storage.journal import Lookup, Transaction
from coordinator_storage.loops import Future, for_each
from coordinator_storage.schedules.runs import note_ending, scheduled_as
from coordinator_storage.schedules.tables import (
    SCHEDULED_MESSAGES,
    SCHEDULES,
    Schedule,
    ScheduledMessageRow,
    ScheduleRow,
    by_time,
)
from coordinator_storage.schedules.timetable import Timetable
from coordinator_storage.submissions.inputs import (
    clean_message,
    message_from_json,
    message_to_json,
    route_from_json,
    route_to_json,
)
from coordinator_storage.submissions.records import Route
from coordinator_storage.submissions.tables import SubmissionRow
from coordinator_storage.values import (
    Absent,
    check_seconds,
    digest,
    dumps,
    loads,
    loads_optional,
    show,
    to_ms,
)

from ..actors.engine import Engine, Feature, Job
from ..core.admission import Admission, Incoming, Request, prepare_creation
from ..core.commands import Addition, Ending, Reading, get, look
from ..core.session import SessionState
from ..records import ScheduledRun
from ..settings import Settings

logger = logging.getLogger("coordinator")

_UNREADABLE_AGAIN_MS = 3_600_000
_BACKLOG_AGAIN_MS = 10_000


def check_schedule(
    settings: Settings,
    key: tuple[str, str],
    message: object,
    timetable: Timetable,
    catch_up: float | None,
    overlap: object,
    reply_to: Route | None,
) -> tuple[ScheduleRow, ScheduledMessageRow]:
    """The rows for a caller's arguments, with no next time yet."""
    if overlap != "skip" and overlap != "queue":
        raise InvalidInput(f'overlap must be "skip" or "queue", not {show(overlap)}')
    catch_up_ms = None if catch_up is None else to_ms(check_seconds(catch_up, "catch_up", positive=True))
    content = message_to_json(clean_message(message, settings.limits)[0])
    route = None if reply_to is None else dumps(route_to_json(settings.route(reply_to)))
    fields = {**attrs.asdict(timetable), "catch_up_ms": catch_up_ms, "overlap": overlap}
    row = ScheduleRow(*key, digest([fields, content, loads_optional(route)]), **fields)
    return row, ScheduledMessageRow(*key, dumps(content), route)


def run_of(row: SubmissionRow) -> ScheduledRun | None:
    found = scheduled_as(row)
    return found and ScheduledRun(name=found[0], due_at=found[1])


class Schedules(Feature):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._look_again: Future[None] = Future()
        self._sleeps_until = math.inf

    def workers(self) -> Mapping[str, Job]:
        return {"schedules": self._run}

    # Commands

    def put(
        self,
        session: SessionState,
        tx: Transaction,
        row: ScheduleRow,
        content: ScheduledMessageRow,
        tenant: str | Absent | None,
    ) -> Reading[Schedule]:
        old = yield from get(SCHEDULES, session.key, row.name)
        create = yield from prepare_creation(session, tenant)
        if old is not None and old.digest == row.digest:
            return old.record()
        row.next_at = row.timetable.first(tx.now)
        if old is not None:  # Its last run may be unsettled, and must not be overlapped.
            row.skipped, row.last_submission_id, row.last_due_at = (
                old.skipped,
                old.last_submission_id,
                old.last_due_at,
            )
            row.last_outcome, row.last_failure = old.last_outcome, old.last_failure
            if row.at is not None and row.at == old.last_due_at:
                row.next_at = None
            elif row.timetable == old.timetable and old.next_at is not None and old.next_at <= tx.now:
                row.next_at = old.next_at  # A boot that rewords it must not lose a time that was missed.
        create(tx)
        tx.put(SCHEDULES, row)
        tx.put(SCHEDULED_MESSAGES, content)
        if row.next_at is not None:
            tx.after(partial(self._note_due_time, row.next_at))
        return row.record()

    def remove(self, session: SessionState, tx: Transaction, name: str) -> Reading[bool]:
        if exists := (yield from get(SCHEDULES, session.key, name)) is not None:
            tx.delete(SCHEDULES, session.key, name)
            tx.delete(SCHEDULED_MESSAGES, session.key, name)
        return exists

    def _serve(self, session: SessionState, tx: Transaction, name: str) -> Reading[None]:
        key = (session.key, name)
        rows, contents = yield from look(Lookup(SCHEDULES, key), Lookup(SCHEDULED_MESSAGES, key))
        if not rows or (row := rows[0]).next_at is None or row.next_at > tx.now:
            return
        tx.put(SCHEDULES, row)
        try:
            message = message_from_json(loads(contents[0].message))
            route = contents[0].reply_to and route_from_json(loads(contents[0].reply_to))
            due_at = row.timetable.latest(row.next_at, tx.now) if row.at is None else row.at
            row.next_at = row.timetable.after(due_at)
        except (InvalidInput, LookupError, TypeError, ValueError) as error:
            # Its rows are damaged, or came from a machine that knows more zones. The others must go on.
            logger.warning("schedule %r of session %r is put off for an hour: %r", name, session.key, error)
            row.next_at, row.skipped = tx.now + _UNREADABLE_AGAIN_MS, row.skipped + 1
            return
        if why := _why_skipped(session, row, tx.now - due_at):
            logger.info("a run of schedule %r in session %r is skipped: %s", name, session.key, why)
            session.shared.environment.reached("schedule.skipped")
            row.skipped += 1
            return
        if _is_full(session):  # A single time has no next one to stand in for it.
            row.next_at = tx.now + _BACKLOG_AGAIN_MS
            return
        request = Request(
            items=[Incoming(message)],
            join=False,
            reply_to=route or None,
            tenant=session.ledger.row.tenant,
            origin={"schedule": [name, due_at]},
        )
        (receipt,) = Admission(session, request, session.ledger.instance, {}, []).apply(tx)
        row.last_submission_id, row.last_due_at = receipt.submission_id, due_at

    def on_settle(self, session: SessionState, ending: Ending) -> Addition | None:
        if ending.row.origin is None or (run := run_of(ending.row)) is None:
            return None

        def apply(tx: Transaction, rows: list[ScheduleRow]) -> None:
            for row in rows:
                note_ending(tx, row, ending.row)

        return Addition(apply, [Lookup(SCHEDULES, (session.key, run.name))])

    def on_delete(self, session: SessionState, by_retention: bool) -> Addition:
        def apply(tx: Transaction) -> None:
            tx.delete_where(SCHEDULES, ("session_key", "=", session.key))
            tx.delete_where(SCHEDULED_MESSAGES, ("session_key", "=", session.key))

        return Addition(apply)

    # The task

    def _note_due_time(self, due_at: int) -> None:
        if due_at < self._sleeps_until:
            self._look_again.set()

    async def _run(self) -> None:
        engine, journal = self._engine, self._engine.journal
        while engine.scheduler.is_open:
            engine.environment.reached("supervisor.schedules")
            self._look_again, self._sleeps_until = Future(), math.inf
            now = engine.environment.now_ms()
            page = await journal.select(
                by_time(("next_at", "<=", now), limit=engine.environment.tuning.page_rows)
            )
            if page:
                await self._serve_all(page)
                continue
            engine.timers.cancel(self)
            for first in await journal.select(by_time(limit=1)):
                self._sleeps_until = due_at = first.next_at or 0
                engine.timers.set(self, engine.timers.seconds_until(due_at), self._look_again.set, due_at)
            await self._look_again.wait()
        await Future[None]().wait()  # What falls due during a stop folds into a run at the next open.

    async def _serve_all(self, rows: list[ScheduleRow]) -> None:
        answers: list[Future[None]] = []
        await for_each(
            rows, lambda row: answers.append(self._engine.request(row.session_key, self._serve, row.name))
        )
        for answer in answers:
            await answer.wait()


def _why_skipped(session: SessionState, row: ScheduleRow, late_ms: int) -> str | None:
    if session.shared.work.is_erasing(session.ledger.row):  # That waits for a moment with nothing unsettled.
        return "its session is being erased"
    if row.catch_up_ms is not None and late_ms > row.catch_up_ms:
        return "it is later than catch_up allows"
    if row.at is not None:
        return None
    if row.overlap == "skip" and session.submissions.find(row.last_submission_id or ""):
        return "its last run is unsettled"
    return "the backlog is full" if _is_full(session) else None


def _is_full(session: SessionState) -> bool:
    return len(session.submissions.queue) >= session.shared.settings.limits.backlog
