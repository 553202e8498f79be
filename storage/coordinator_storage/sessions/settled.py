"""Pages of the submissions that have settled, newest first.

Only a submission that did not complete has a `failure`, and `submissions_failed` holds those alone. So
finding them reads nothing else, and a turn that completes never touches that index.

An agent or a tenant is tested here, a page of index entries at a time, and not in SQL, where one statement
could walk the whole history without a pause. No message and no result is read.
"""

import re
from typing import Any, NamedTuple

import attrs

from ..errors import InvalidInput
from ..journal import Condition, Journal, Query
from ..submissions.inputs import split_session_key
from ..submissions.records import Failure, Outcome
from ..submissions.tables import SUBMISSIONS, restarted_as, retried_by
from ..turns.calls import retry_id
from ..values import ABSENT, Absent, loads
from .tables import SESSIONS

_ORDER = ("settled_at", "sequence")
_CURSOR = re.compile(r"([0-9]{1,18})-([0-9]{1,18})")


@attrs.frozen(kw_only=True)
class SubmissionInfo:
    """How a submission ended, as `hub.submissions` lists it. `hub.get` has its message and its result.

    `agent`, `id` and `session` are the arguments of its `hub.session`. `outcome` and `error` are as in its
    `Settlement`. Times are epoch milliseconds, and `attempts` is how often its handler began. `retry_of` is
    the submission that it retries, and `retried_as` its own retry, if it has one.
    """

    submission_id: str
    session_key: str
    agent: str
    id: str
    session: str
    tenant: str | None
    outcome: Outcome
    error: Failure | None
    accepted_at: int
    settled_at: int
    attempts: int
    answered_by: str | None
    """The turn that took this message."""
    retry_of: str | None
    retried_as: str | None
    cursor: str
    """Pass it as `after` for the next page. It outlives the submission."""


class Search(NamedTuple):
    outcome: Outcome | None
    agent: str | None
    tenant: str | Absent | None
    since: int
    needs_retry: bool = False


def needs_retry(info: SubmissionInfo) -> bool:
    """A message that only joined a turn is retried with that turn."""
    return info.outcome != "completed" and not (info.answered_by or info.retried_as)


class _Found(NamedTuple):
    settled_at: int
    sequence: int
    submission_id: str
    session_key: str
    outcome: Outcome
    failure: str | None
    accepted_at: int
    attempt_count: int
    joined_into: str | None
    origin: str | None

    @property
    def retry_id(self) -> str:
        return retry_id(self.joined_into or self.submission_id)


def _query(search: Search, after: object) -> Query[Any]:
    where: list[Condition] = [("settled_at", "is not", None), ("settled_at", ">=", search.since)]
    index = "submissions_by_age"
    if search.outcome in ("failed", "aborted"):
        where = [("failure", "is not", None), ("outcome", "=", search.outcome), where[1]]
        index = "submissions_failed"
    if after is not None:
        if not isinstance(after, str) or (cursor := _CURSOR.fullmatch(after)) is None:
            raise InvalidInput(f"after must be the cursor of a listed submission, not {after!r:.60}")
        where.append((_ORDER, "<", tuple(map(int, cursor.groups()))))
    return Query(SUBMISSIONS, where, _ORDER, descending=True, index=index, columns=_Found._fields)


async def count_failed(journal: Journal, since: int) -> int:
    query = _query(Search("failed", None, ABSENT, since), None)
    (((count,),),) = await journal.read(attrs.evolve(query, order=(), count=True))
    return int(count)


async def list_settled(journal: Journal, search: Search, after: object, limit: int) -> list[SubmissionInfo]:
    query = _query(search, after)
    infos: list[SubmissionInfo] = []
    page: list[Any] = []
    while len(infos) < limit and (page := await journal.next_page(query, page)):
        rows = [
            row
            for row in map(_Found._make, page)
            if search.outcome in (None, row.outcome)
            and search.agent in (None, split_session_key(row.session_key)[0])
        ]
        described = await _describe(journal, rows) if rows else []
        infos += (
            it
            for it in described
            if search.tenant in (ABSENT, it.tenant) and (not search.needs_retry or needs_retry(it))
        )
    return infos[:limit]


async def _describe(journal: Journal, rows: list[_Found]) -> list[SubmissionInfo]:
    keys = tuple({row.session_key: None for row in rows})
    possible_retries = tuple(row.retry_id for row in rows if row.failure is not None)
    sessions, retries = await journal.read(
        Query(SESSIONS, [("session_key", "in", keys)], columns=("session_key", "tenant")),
        Query(SUBMISSIONS, [("submission_id", "in", possible_retries)], columns=("submission_id",)),
    )
    tenants, retried = dict(sessions), {id for (id,) in retries}
    return [_info(row, tenants.get(row.session_key), retried) for row in rows]


def _info(row: _Found, tenant: str | None, retried: set[str]) -> SubmissionInfo:
    agent, id, session = split_session_key(row.session_key)
    retry = restarted_as(row.origin) or (row.retry_id if row.retry_id in retried else None)
    return SubmissionInfo(
        submission_id=row.submission_id,
        session_key=row.session_key,
        agent=agent,
        id=id,
        session=session,
        tenant=tenant,
        outcome=row.outcome,
        error=None if row.failure is None else Failure(**loads(row.failure)),
        accepted_at=row.accepted_at,
        settled_at=row.settled_at,
        attempts=row.attempt_count,
        answered_by=row.joined_into,
        retry_of=next((id for id in retried_by(row.origin) if retry_id(id) == row.submission_id), None),
        retried_as=None if row.failure is None else retry,
        cursor=f"{row.settled_at}-{row.sequence}",
    )
