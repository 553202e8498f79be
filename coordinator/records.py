"""The values that a coordinator gives its host, and those that a sink says back."""

from typing import Literal, TypeAlias

import attrs

from coordinator_storage.sessions.tables import SessionRow
from coordinator_storage.submissions.records import Route
from coordinator_storage.values import Json, check_seconds

# Live output


@attrs.frozen(kw_only=True)
class Delta:
    """Live output from `turn.emit`. It is never stored. `step` names the step that it came from."""

    submission_id: str
    step: str | None
    data: Json
    session_key: str


@attrs.frozen(kw_only=True)
class Reset:
    """A step, or with `step=None` the whole turn, runs again: forget its earlier deltas."""

    submission_id: str
    step: str | None
    session_key: str


# Replies


@attrs.frozen(kw_only=True)
class Outgoing:
    """One item for a sink. Its `id` is the same at every delivery, so the receiver can drop repeats."""

    id: str
    route: Route
    kind: Literal["settlement", "question", "post"]
    data: Json
    submission_id: str
    attempt: int
    session_key: str
    created_at: int = attrs.field(default=0, eq=False)
    """When it was first queued, in epoch milliseconds."""
    last_meta: Json = attrs.field(default=None, eq=False)
    """The `meta` of the last message that its turn had taken, or if it had taken none, that of `route`."""


@attrs.frozen(kw_only=True)
class DeadItem(Outgoing):
    """An item that is no longer tried. If its `reason` begins with "uncertain", it may have arrived."""

    reason: str
    dead_at: int


class RetryAfter(Exception):
    """Raised by a sink, to have its item tried again after `seconds`, or by a step, to pause its rate."""

    def __init__(self, seconds: float, *, whole_sink: bool = False) -> None:
        super().__init__(seconds)
        self.seconds = check_seconds(seconds, "RetryAfter's seconds")
        self.whole_sink = whole_sink


class Undeliverable(Exception):
    """Raised by a sink: this item can never be delivered."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


# Status


@attrs.frozen(kw_only=True)
class ScheduledRun:
    """Which schedule a turn is for, and the time at which it was due, in epoch milliseconds."""

    name: str
    due_at: int


@attrs.frozen(kw_only=True)
class Waiting:
    """One durable wait. For an `ask`, `id` is the question's."""

    kind: str
    name: str
    id: str
    since: int
    due_at: int | None


@attrs.frozen(kw_only=True)
class SessionStatus:
    """What a session is doing. `reason` says in words why it is not running, if it has work."""

    state: Literal["idle", "queued", "running", "waiting"]
    submission_id: str | None
    since: int | None
    attempt: int
    reason: str | None
    waiting_for: tuple[Waiting, ...]
    backlog: int
    delayed: int


@attrs.frozen(kw_only=True)
class SessionInfo:
    key: str
    agent: str
    id: str
    name: str
    uid: str
    tenant: str | None
    generation: int
    created_at: int
    parent_key: str | None

    @classmethod
    def of(cls, row: SessionRow) -> "SessionInfo":
        names = [field.name for field in attrs.fields(cls) if field.name != "key"]
        return cls(key=row.session_key, **{name: getattr(row, name) for name in names})


@attrs.frozen(kw_only=True)
class Statistics:
    """Counts since the coordinator opened, and then how things stand now."""

    submissions: int
    duplicates: int
    turns: int
    joins: int
    completed: int
    failed: int
    aborted: int
    steps: int
    replayed_calls: int
    recoveries: int
    deliveries: int
    dead_items: int
    restarts: int
    commits: int

    available: bool
    running: int
    waiting_for_slot: int
    busy_sessions: int
    actors: int
    pending_deliveries: int


Count: TypeAlias = Literal[
    "submissions", "duplicates", "turns", "joins", "completed", "failed", "aborted", "steps",
    "replayed_calls", "recoveries", "deliveries", "dead_items", "restarts", "commits",
]  # fmt: skip
"""The fields of `Statistics` that only rise."""
