"""How schedules are stored, and the record that a row stands for."""

from typing import Literal, TypeAlias

import attrs

from ..journal import Condition, Index, Query, Row, Table
from ..submissions.records import Failure, Outcome
from ..values import loads
from .timetable import Timetable

Overlap: TypeAlias = Literal["skip", "queue"]


@attrs.frozen(kw_only=True)
class Schedule:
    """A schedule as it stands, with the terms that `session.schedule` was given, but not its message.

    `at`, `next_at` and `last_due_at` are epoch milliseconds. `next_at` is `None` once no time is left, and
    the schedule then stays listed. `last_submission_id` and `last_due_at` are those of the latest run to be
    queued, and `last_outcome` and `last_error` those of the latest to end. `skipped` counts the runs that
    were left out, such as for `catch_up`, `overlap` or a full backlog.
    """

    session_key: str
    name: str
    cron: str | None
    tz: str | None
    every: float | None
    at: int | None
    catch_up: float | None
    overlap: Overlap
    next_at: int | None
    skipped: int
    last_submission_id: str | None
    last_due_at: int | None
    last_outcome: Outcome | None
    last_error: Failure | None


class ScheduleRow(Row):
    session_key: str
    name: str
    digest: str
    """Of all that the caller passed."""
    cron: str | None
    tz: str | None
    every_ms: int | None
    at: int | None
    catch_up_ms: int | None
    overlap: Overlap
    next_at: int | None = None
    skipped: int = 0
    last_submission_id: str | None = None
    last_due_at: int | None = None
    last_outcome: Outcome | None = None
    last_failure: str | None = None

    @property
    def timetable(self) -> Timetable:
        return Timetable(self.cron, self.tz, self.every_ms, self.at)

    def record(self) -> Schedule:
        return Schedule(
            **{name: getattr(self, name) for name in attrs.fields_dict(Schedule) if hasattr(self, name)},
            every=self.every_ms and self.every_ms / 1000,
            catch_up=self.catch_up_ms and self.catch_up_ms / 1000,
            last_error=None if self.last_failure is None else Failure(**loads(self.last_failure)),
        )


class ScheduledMessageRow(Row):
    """Kept apart, so that a run does not rewrite it."""

    session_key: str
    name: str
    message: str
    reply_to: str | None


SCHEDULES = Table(
    "schedules",
    ScheduleRow,
    key=2,
    large=True,
    indexes=[
        Index("schedules_by_time", ("next_at", "session_key", "name"), where=("next_at", "is not", None))
    ],
)
SCHEDULED_MESSAGES = Table("scheduled_messages", ScheduledMessageRow, key=2, large=True)

TABLES = (SCHEDULES, SCHEDULED_MESSAGES)


def schedules_of(session_key: str) -> Query[ScheduleRow]:
    return Query(SCHEDULES, [("session_key", "=", session_key)], ("name",))


def by_time(*where: Condition, limit: int | None = None) -> Query[ScheduleRow]:
    """Those that have a time left, the soonest first."""
    order = ("next_at", *SCHEDULES.key)
    return Query(
        SCHEDULES, [("next_at", "is not", None), *where], order, limit=limit, index="schedules_by_time"
    )
