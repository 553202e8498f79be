"""Where a turn's time went: its attempts, and its calls and subagents in the order that they began."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import attrs
import trio

from ...completions.plans import plan_of
from ...completions.tables import DISPATCHES
from ...journal import Journal, Lookup, Query
from ...submissions.tables import SUBMISSIONS, SubmissionRow, restarted_as, retried_by
from ...turns.calls import CALLS, WAITS, CallRow, call_id, key_of, retry_id
from ...turns.inheriting import is_interrupted
from ...turns.spans import Span, read_spans
from ...values import loads, loads_optional
from .taking import look_up_some, take
from .work import ready_at

MOST_READ = 1500
PAGE = 100

_MOST_DISPATCHES = 10
_MOST_TASKS = 25
_OUTLINE = ("call_id", "path", "kind", "status", "created_at", "due_at", "elapsed_ms", "spans")


@attrs.frozen
class Subagent:
    name: str
    agent: str
    submission_id: str
    status: str
    """Its outcome or its status, or `unstarted`."""
    ready_at: int | None = None
    began_at: int | None = None
    ended_at: int | None = None


@attrs.define
class Line:
    call: CallRow
    """Unless `is_read`, it has only what places it in time."""
    spans: list[Span]
    is_inherited: bool
    """It ended in the turn that this one retries, and its times are that one's."""
    is_read: bool = False
    is_running: bool = False
    subagents: list[Subagent] = attrs.field(factory=list)
    more_subagents: int = 0
    has_unread_subagents: bool = False

    @property
    def began_at(self) -> int:
        return self.spans[0].began_at if self.spans else self.call.created_at

    @property
    def last_at(self) -> int:
        return max([self.began_at, *(span.began_at + (span.took_ms or 0) for span in self.spans)])


@attrs.frozen
class AttemptSpan:
    number: int
    began_at: int
    last_seen_at: int
    """The last time that it is known to have recorded anything. Nothing records its end, if it is killed."""


@attrs.frozen(kw_only=True)
class Waterfall:
    ready_at: int
    ends_at: int
    attempts: list[AttemptSpan]
    """Without those, between the first and the last, that recorded nothing."""
    last_recorded_at: int | None
    """When the last of its calls began or ended, if all were read."""
    lines: list[Line]
    """One page of them."""
    count: int
    """Of those that are recorded."""
    has_later: bool
    running: list[Line]
    is_whole: bool
    retry_of: str | None
    retried_as: str | None
    parent: str | None


async def read_waterfall(
    journal: Journal, submission_id: str, skip: int, first: str | None, running: Mapping[str, int]
) -> Waterfall | None:
    """`first` is the id of a call whose values and subagents are read before any other's.

    `running` is what the owner said of the steps in progress, which no row shows. It was asked before this.
    """
    exists: Query[Any] = Query(
        SUBMISSIONS, [("submission_id", "=", retry_id(submission_id))], columns=("submission_id",)
    )
    rows, retries = await journal.read(Lookup(SUBMISSIONS, (submission_id,)), exists)
    if not rows:
        return None
    row: SubmissionRow = rows[0]
    query: Query[Any] = Query(CALLS, [("submission_id", "=", submission_id)], ("call_id",), columns=_OUTLINE)
    outlines, is_whole = await take(journal, query, MOST_READ)
    outline = partial(CallRow, submission_id, session_key=row.session_key, digest="")
    lines = [_line(outline(**dict(zip(_OUTLINE, values, strict=True))), row) for values in outlines]
    count, last_recorded_at = len(lines), max((it.last_at for it in lines if not it.is_inherited), default=0)
    if row.outcome is None:
        _add_running(lines, running, row)
    await trio.lowlevel.checkpoint()
    page = list(_in_order(lines))[skip : skip + PAGE]
    # What went wrong, and what leads to subagents, are read before the results that may use up the bound.
    ranked = sorted(
        page, key=lambda it: (it.call.call_id != first, (it.call.kind, it.call.status) == ("step", "done"))
    )
    await _read_values(journal, ranked)
    dispatching = [it for it in ranked if it.call.kind in ("call", "spawn")]
    for number, line in enumerate(dispatching):
        if number >= _MOST_DISPATCHES or not line.is_read:
            line.has_unread_subagents = True
        elif line.call.data:
            await _read_subagents(journal, line)
    own = [line for line in lines if not line.is_inherited]
    ends_at = row.settled_at or journal.environment.now_ms()
    return Waterfall(
        ready_at=ready_at(row),
        ends_at=max([ends_at, *(line.last_at for line in own)]),
        attempts=_attempts(row, own),
        last_recorded_at=last_recorded_at if is_whole else None,
        lines=page,
        count=count,
        has_later=skip + PAGE < len(lines),
        running=[line for line in lines if line.is_running],
        is_whole=is_whole,
        retry_of=next((id for id in retried_by(row.origin) if retry_id(id) == submission_id), None),
        retried_as=retries[0][0] if retries else restarted_as(row.origin),
        parent=(loads_optional(row.origin) or {}).get("parent_submission"),
    )


def needs_rerun(line: Line) -> bool:
    """Say whether it is a `once` step whose effect is unknown, which a retry runs only if told to."""
    return line.is_read and line.call.kind == "step" and is_interrupted(line.call)


def _line(call: CallRow, turn: SubmissionRow) -> Line:
    spans = read_spans(call.spans)
    if not spans and call.kind in WAITS:  # Format 1 kept when a wait began, and when it was due.
        is_due = call.status == "expired" and call.due_at is not None
        if is_due or call.status == "waiting":
            spans = [Span(call.created_at, max(0, (call.due_at or 0) - call.created_at) if is_due else None)]
    began_at = spans[-1].began_at if spans else call.created_at
    return Line(call, spans, is_inherited=bool(retried_by(turn.origin)) and began_at < turn.accepted_at)


def _add_running(lines: list[Line], running: Mapping[str, int], turn: SubmissionRow) -> None:
    """A step has a row by now if it has had other tries or inner calls, is `once`, or has just ended."""
    recorded = {line.call.path: line for line in lines}
    for path, began_at in running.items():
        if (line := recorded.get(path)) is None:
            id = call_id(turn.submission_id, path)
            call = CallRow(turn.submission_id, id, turn.session_key, path, "step", "", began_at, "running")
            lines.append(line := Line(call, [], is_inherited=False, is_read=True))
        if line.is_inherited:
            line.spans, line.is_inherited = [], False
        last = line.spans[-1] if line.spans else None
        if last is None or last.began_at < began_at:
            number = last.number + 1 if last else 1
            line.spans.append(last := Span(began_at, None, None, number, turn.attempt_count, turn.started_at))
        line.is_running = last.took_ms is None


def _in_order(lines: list[Line]) -> Iterator[Line]:
    """Each step is followed by the calls inside it. One whose step was not read stands alone."""
    paths = {line.call.path for line in lines}
    inside: defaultdict[str, list[Line]] = defaultdict(list)
    for line in sorted(lines, key=lambda it: (it.began_at, it.call.elapsed_ms or 0), reverse=True):
        inside[line.call.place if line.call.place in paths else ""].append(line)
    stack = inside[""]
    while stack:
        yield (line := stack.pop())
        stack += inside[line.call.path]


def _attempts(row: SubmissionRow, lines: list[Line]) -> list[AttemptSpan]:
    if not row.attempt_count or row.started_at is None:
        return []
    starts = {span.attempt: span.attempt_began_at for line in lines for span in line.spans}
    starts |= {1: row.input_applied_at} | {row.attempt_count: row.started_at}
    known = sorted((number, at) for number, at in starts.items() if at is not None)
    # A wait may end while no attempt runs, so only its start is a sign of life.
    signs = [
        (span.attempt, span.began_at + ((span.took_ms or 0) if line.call.kind == "step" else 0))
        for line in lines
        for span in line.spans
    ]
    return [
        AttemptSpan(number, at, max([at, *(time for attempt, time in signs if attempt == number)]))
        for number, at in known
    ]


async def _read_values(journal: Journal, lines: list[Line]) -> None:
    rows = await look_up_some(journal, CALLS, [key_of(line.call.call_id) for line in lines])
    for line, row in zip(lines, rows, strict=False):
        if row is not None:
            line.call, line.is_read = row, True


async def _read_subagents(journal: Journal, line: Line) -> None:
    """Retention may have taken the dispatch, or a task."""
    (dispatches,) = await journal.read(Lookup(DISPATCHES, (loads(line.call.data or ""),)))
    if not dispatches or dispatches[0].plan is None:
        return
    tasks = plan_of(dispatches[0]).tasks
    tasks, line.more_subagents = tasks[:_MOST_TASKS], max(0, len(tasks) - _MOST_TASKS)
    query: Query[Any] = Query(
        SUBMISSIONS,
        [("submission_id", "in", tuple(task.submission_id for task in tasks))],
        columns=("submission_id", "outcome", "status", "accepted_at", "input_applied_at", "settled_at"),
    )
    found = {id: (outcome or status, *times) for id, outcome, status, *times in await journal.select(query)}
    line.subagents = [
        Subagent(task.name, task.agent, task.submission_id, *found.get(task.submission_id, ("unstarted",)))
        for task in tasks
    ]
