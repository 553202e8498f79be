"""How recorded calls are identified and stored."""

import hashlib
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias
from urllib.parse import unquote

import attrs

from ..journal import Condition, Index, Journal, Query, Row, Table
from ..journal.encodings import HEX
from ..values import Json, loads_optional

CallKind: TypeAlias = Literal[
    "step", "take", "post", "spawn", "tell", "ask", "sleep", "call", "now", "cancel", "follow_up"
]
"""A `cancel` is no call of the handler's: it marks where an abort or a timeout reached it."""

CallStatus: TypeAlias = Literal[
    "running", "started", "waiting", "done", "expired", "failed", "cancelled", "interrupted", "replaced"
]
"""A wait is `waiting`, then `done`, `expired` or `cancelled`; a question that a deploy changed is `replaced`.

A `once` step is `started` before it runs, and `interrupted` if a replay finds it so. Between two tries, a
step is `waiting` and then `expired`. A `running` row only keeps a path for its call.
"""

WAITS = ("ask", "sleep", "call", "follow_up")


class CallRow(Row):
    submission_id: str
    call_id: str
    session_key: str
    path: str
    """The steps around the call, its name, and how often that name had been used there."""
    kind: CallKind
    digest: str
    created_at: int = 0
    status: CallStatus = "done"
    waiting_since: int | None = None
    due_at: int | None = None
    actor: str | None = None
    """Who answered a question."""
    data: str | None = None
    """A question, a `LastTry`, or the id of an awaited dispatch or of the message in a follow-up's way.

    For a `take` that a retry has inherited, the messages.
    """
    result: str | None = None
    position: int | None = None
    """It orders the ends of waits, and of the calls of a place where several tasks make them.

    A `cancel` has the position of the last end that the handler had seen, and comes straight after that.
    """
    calls_begun: int | None = None
    """In such a place, how many calls had begun there. It is negated if the row `is_late`."""
    elapsed_ms: int | None = None
    """How long the handler, or the try of the step around the call, had been running."""
    is_shared: int | None = None
    """1 once several tasks have used this name in its place. Otherwise 0 if a branch made the call."""
    tries: int | None = None
    """For a step, how many tries have ended, or for a `once` step begun."""
    once_key: str | None = None
    """The same for a `once` step in every try of the steps around it."""
    state: str | None = None
    """What a step changed in `turn.state`."""
    ordinal: int | None = None
    """It tells apart the calls of one try of a place that have one name and the same arguments."""
    sequence: int | None = None
    """It orders questions as they were asked."""
    route: str | None = None
    """Where a question went, if not to the session's own user."""
    answer_schema: str | None = None
    """The JSON Schema that a question's answer must fit."""
    spans: str | None = None
    """When each try of a step ran, or a wait lasted, as in `spans.py`."""

    @property
    def has_ended(self) -> bool:
        if self.status == "expired":
            return self.kind != "step"
        return self.status not in ("running", "started", "waiting")

    @property
    def is_late(self) -> bool:
        """Whether a retry has inherited its position, but may never get there."""
        return (self.calls_begun or 0) < 0

    def make_late(self) -> None:
        self.calls_begun = -abs(self.calls_begun or 1)

    @property
    def last_error(self) -> str | None:
        """How a step's last try to fail did so."""
        if self.status == "failed":
            return ": ".join(loads_optional(self.result)[:2])
        last = loads_optional(self.data) if self.kind == "step" else None
        return last and f"{last['type']}: {last['message']}"

    @property
    def place(self) -> str:
        """The path of the step around the call, or nothing for the handler's own."""
        return self.path.rpartition("/")[0]

    @property
    def places_around(self) -> Iterator[str]:
        place = self.place
        while place:
            yield place
            place = place.rpartition("/")[0]

    @property
    def name(self) -> str:
        return unquote(self.path.rpartition("/")[2].rpartition("#")[0])

    @property
    def use(self) -> int:
        return int(self.path.rpartition("#")[2])

    @property
    def in_words(self) -> str:
        """The path for an error or a log, such as `'model' (use 2 of that name) inside step 'plan'`."""
        parts = [part.rpartition("#") for part in reversed(self.path.split("/"))]
        return " inside step ".join(
            repr(unquote(name)) + ("" if use == "1" else f" (use {use} of that name)")
            for name, _, use in parts
        )


class AnswerKeyRow(Row):
    """A key given to `session.answer`, and the question that it answered, if there was one."""

    session_key: str
    key: str
    accepted_at: int
    question_id: str | None = None
    asked_in: str | None = None
    """The key of that question's session."""


@attrs.frozen
class LastTry:
    """A step's last try that failed, and how many uses of each name the tries so far have taken."""

    type: str
    message: str
    uses: dict[str, int]


@attrs.frozen(kw_only=True)
class Question:
    """What a turn has asked with `turn.ask`. Pass its `id` to `hub.answer`.

    `data` is what the turn gave. `expires_at` is when it times out, in epoch milliseconds, if it does.
    """

    id: str
    submission_id: str
    session_key: str
    data: Json
    expires_at: int | None
    is_for_user: bool = attrs.field(default=True, eq=False)
    """It is `False` if `to=` put it to someone else than the session's user."""


CALLS = Table(
    "calls",
    CallRow,
    key=2,
    fixed=2,
    large=True,
    indexes=[Index("calls_waiting", ("session_key", "call_id"), where=("waiting_since", "is not", None))],
    encodings={"submission_id": HEX, "digest": HEX, "once_key": HEX},
)

ANSWER_KEYS = Table(
    "answer_keys",
    AnswerKeyRow,
    key=2,
    large=True,
    indexes=[Index("answer_keys_by_age", ("accepted_at", "session_key", "key"))],
)

TABLES = (CALLS, ANSWER_KEYS)

TO_FORMAT_2: list[str | Table[Any]] = [
    *(
        f'alter table calls add column "{name}" integer'
        for name in ("position", "calls_begun", "elapsed_ms", "is_shared", "tries")
    ),
    *(f'alter table calls add column "{name}" text' for name in ("once_key", "state")),
    *(f'alter table calls add column "{name}" integer' for name in ("ordinal", "sequence")),
    *(f'alter table calls add column "{name}" text' for name in ("route", "answer_schema", "spans")),
    ANSWER_KEYS,
]


def derive_id(*parts: str) -> str:
    """An id that every attempt computes alike."""
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:32]


def retry_id(submission_id: str) -> str:
    """A turn has at most one retry, so a repeated request finds it by this."""
    return derive_id(submission_id, "retry")


def call_id(submission_id: str, path: str) -> str:
    """It holds the submission's id, so that it alone finds the row."""
    return f"{submission_id}.{derive_id(path)[:20]}"


def key_of(call_id: str) -> tuple[str, str]:
    return call_id.rpartition(".")[0], call_id


def waiting(session_key: str | None = None) -> Query[CallRow]:
    """The open waits of one session, or of all."""
    where: list[Condition] = [("waiting_since", "is not", None)]
    if session_key is not None:
        where.append(("session_key", "=", session_key))
    return Query(CALLS, where, ("session_key", "call_id"), index="calls_waiting")


async def read_outline(journal: Journal, submission_id: str) -> list[CallRow]:
    """A turn's calls, without the values that make a row large. Only its session's actor may ask."""
    large = ("actor", "data", "result", "answer_schema", "spans")
    columns = tuple(name for name in CALLS.names if name not in large)
    query: Query[Any] = Query(CALLS, [("submission_id", "=", submission_id)], ("call_id",), columns=columns)
    if any(CALLS in batch.rows for batch in (journal.committing, journal.open_batch) if batch):
        await journal.flush()
    return [CallRow(**dict(zip(columns, row, strict=True))) for row in await journal.select_all(query)]


def question_of(row: CallRow) -> Question:
    return Question(
        id=row.call_id,
        submission_id=row.submission_id,
        session_key=row.session_key,
        data=loads_optional(row.data),
        expires_at=row.due_at,
        is_for_user=row.route is None,
    )
