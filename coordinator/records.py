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
    """One item for a sink. Its `id` is the same at every delivery, so the receiver can drop repeats.

    `route.target` says where it goes. For a "settlement", `data` is a dict with the turn's `outcome`,
    `result` and `error`. For a "question", it has the `id` to answer, the `data` that was asked, and
    `expires_at`. For a "post", it is what `turn.post` was given. `submission_id` and `session_key` are those
    of the turn, and `attempt` counts the tries at this delivery, from 1.
    """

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
    """An item that is no longer tried, since `dead_at` in epoch milliseconds.

    If its `reason` begins with "uncertain", it may have arrived.
    """

    reason: str
    dead_at: int


class RetryAfter(Exception):
    """Raise it in a sink or a step, to say how many `seconds` must pass before the next try.

    A sink's item is tried again then, any number of times, and `whole_sink` pauses all of that sink's routes.
    A step is tried again only if it has `retries` left, but in any case its `rate`, if it has one, is paused.
    """

    def __init__(self, seconds: float, *, whole_sink: bool = False) -> None:
        super().__init__(seconds)
        self.seconds = check_seconds(seconds, "RetryAfter's seconds")
        self.whole_sink = whole_sink


class Undeliverable(Exception):
    """Raise it in a sink to give its item up. `hub.outbox.dead()` then lists it, with this `reason`."""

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
    """One durable wait of a turn. Times are epoch milliseconds, and `due_at` is `None` if it has no limit.

    `kind` is "ask", "sleep", "call", "follow_up" for `take(wait=True)`, or "step" for one between two tries.
    `name` is what the handler called it. For an "ask", `id` is the question's.
    """

    kind: str
    name: str
    id: str
    since: int
    due_at: int | None


@attrs.frozen(kw_only=True)
class SessionStatus:
    """What a session is doing. `reason` says in words why it is not running, if it has work.

    `submission_id` is its oldest unsettled message, and `attempt` how often that one's handler has begun. The
    state is "queued" before that turn starts, and "waiting" if it pauses, as for `waiting_for`. `since` is
    in epoch milliseconds. `backlog` counts the queued messages, and `delayed` those that are not yet due.
    """

    state: Literal["idle", "queued", "running", "waiting"]
    submission_id: str | None
    since: int | None
    attempt: int
    reason: str | None
    waiting_for: tuple[Waiting, ...]
    backlog: int
    delayed: int
    running_steps: dict[str, int] = attrs.field(factory=dict, eq=False)
    """Up to 100 steps that are running now, by paths like `outer#1/inner#2`, and when each try began."""


@attrs.frozen(kw_only=True)
class SessionInfo:
    """A session, as `hub.sessions` lists it. `hub.session(agent, id, name)` gives a handle on it.

    `uid` identifies its instance, as in a `Receipt`. `generation` rises each time that it is deleted and made
    again. `created_at` is in epoch milliseconds. A subagent has its parent's key as `parent_key`.
    """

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
    """Counts since the coordinator opened, and from `available` on, how things stand now.

    `submissions` counts the messages accepted, `duplicates` those that a key turned away, and `joins` those
    that a turn took. `turns` counts the starts of handlers, replays included, and `recoveries` the turns that
    were found interrupted. `steps` counts the tries that ran, and `replayed_calls` the recorded calls that
    did not need to. `deliveries` and `dead_items` count what sinks took and what was given up. `restarts`
    counts the faults, such as a failed commit, after which the coordinator restarted a part of itself.

    `available` is false while the database reopens. `running` turns hold a run slot. `busy_sessions` have
    unsettled work, and `actors` is how many sessions are in memory. `pending_deliveries` counts replies, and
    notices between sessions, that are still owed.
    """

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
