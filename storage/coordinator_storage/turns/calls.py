"""How recorded calls are identified and stored."""

import hashlib
from typing import Literal, TypeAlias
from urllib.parse import unquote

import attrs

from ..journal import Condition, Index, Query, Table
from ..values import Json, loads_optional

CallKind: TypeAlias = Literal["step", "take", "post", "spawn", "tell", "ask", "sleep", "call"]

CallStatus: TypeAlias = Literal["started", "waiting", "done", "expired", "failed", "cancelled"]
"""Only a `once` step is ever `started`. A wait is `waiting`, then `done`, `expired` or `cancelled`."""


@attrs.define
class CallRow:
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
    """A question, or the id of the dispatch that is awaited."""
    result: str | None = None

    @property
    def name(self) -> str:
        return unquote(self.path.rpartition("/")[2].rpartition("#")[0])


@attrs.frozen(kw_only=True)
class Question:
    """What a turn has asked, and is waiting for `hub.answer` to answer."""

    id: str
    submission_id: str
    session_key: str
    data: Json
    expires_at: int | None


CALLS = Table(
    "calls",
    CallRow,
    key=2,
    fixed=4,
    large=True,
    indexes=[Index("calls_waiting", ("session_key", "call_id"), where=("waiting_since", "is not", None))],
)

TABLES = (CALLS,)


def derive_id(*parts: str) -> str:
    """An id that every attempt computes alike."""
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:32]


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


def question_of(row: CallRow) -> Question:
    return Question(
        id=row.call_id,
        submission_id=row.submission_id,
        session_key=row.session_key,
        data=loads_optional(row.data),
        expires_at=row.due_at,
    )
