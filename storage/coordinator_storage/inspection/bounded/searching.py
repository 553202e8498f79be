"""Finding sessions by a piece of a name, an agent, a tenant or a state.

No index serves a piece of a name. So a search first seeks the ids that begin with its text, in each agent's
range of keys, which finds `alice` among any number of sessions. Then it walks a stretch of all the keys,
and says where the next stretch begins.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import attrs

from ...errors import InvalidInput, NotFound
from ...journal import Condition, Journal, Query, beginning_with
from ...sessions.tables import SESSIONS
from ...submissions.inputs import escape, split_session_key
from ..naming import resolve
from ..paging import LARGE_ROWS_IN_A_PAGE, Report
from ..survey import summarize_sessions
from .previews import read_last_messages
from .taking import in_groups, rows_in_a_read, take
from .traffic import read_newest
from .work import Work, read_work

PAGE = 40
MOST_SEARCHED = 5000

_MOST_AGENTS = 50
_PAST_ALL_TEXT = "\U0010ffff"


class _Found(NamedTuple):
    session_key: str
    agent: str
    id: str
    name: str
    tenant: str | None
    display_name: str | None
    parent_key: str | None
    deleted_at: int | None


@attrs.frozen(kw_only=True)
class Filter:
    text: str = ""
    agent: str | None = None
    tenant: str | None = None
    state: str | None = None
    """`idle`, `busy`, or the state of a busy session."""

    def admits(self, row: _Found, work: Work, *, is_named: bool = False) -> bool:
        state = work.states.get(row.session_key, "idle")
        names = f"{row.agent}/{row.id}/{row.name}\n{row.display_name or ''}\n{row.tenant or ''}"
        return (
            row.deleted_at is None
            and self.agent in (None, row.agent)
            and self.tenant in (None, row.tenant)
            and self.has_state(state)
            and (is_named or self.text.casefold() in names.casefold())
        )

    def has_state(self, state: str) -> bool:
        return self.state in (None, state) or (self.state == "busy" and state != "idle")


class Page(NamedTuple):
    keys: list[str]
    goes_on_after: str | None


async def list_agents(journal: Journal) -> list[str]:
    """The first few that have had a session. Each costs one seek."""
    agents: list[str] = []
    start = ""
    while len(agents) < _MOST_AGENTS:
        query: Query[Any] = Query(
            SESSIONS, [("session_key", ">=", start)], SESSIONS.key, limit=1, columns=("agent",)
        )
        if not (found := await journal.select(query)) or found[0][0] in agents:
            break
        agents.append(found[0][0])
        start = f"agent:{escape(agents[-1])};"
    return agents


async def _look_up(journal: Journal, keys: list[str]) -> list[_Found]:
    """In that order. A program that drives the store admits submissions, and makes no session for them."""
    found: dict[str, _Found] = {}
    async for some in in_groups(keys, rows_in_a_read(journal)):
        query: Query[Any] = Query(SESSIONS, [("session_key", "in", tuple(some))], columns=_Found._fields)
        found |= {row[0]: _Found._make(row) for row in await journal.select(query)}
    return [found.get(key) or _Found(key, *split_session_key(key), None, None, None, None) for key in keys]


async def find_recent(journal: Journal, work: Work) -> list[str]:
    """Busy sessions and then those that settled last, without subagents'. Each kind has room on the page."""
    newest, _ = await read_newest(journal, 0, 500)
    keys = list(dict.fromkeys([*list(work.states)[: PAGE // 2], *(row.session_key for row in newest)]))
    rows = await _look_up(journal, keys)
    return [row.session_key for row in rows if row.parent_key is None and row.deleted_at is None][:PAGE]


async def search(journal: Journal, filter: Filter, after: str | None, work: Work, agents: list[str]) -> Page:
    if filter.state not in (None, "idle"):
        work = work if after is None else await read_work(journal, after)
        rows = await _look_up(journal, [key for key, state in work.states.items() if filter.has_state(state)])
        return _cut([], [it.session_key for it in rows if filter.admits(it, work)], work.goes_on_after)
    first = await _seek(journal, filter, work, agents) if filter.text and after is None else []
    keys: list[str] = []
    searched, stretch = 0, rows_in_a_read(journal) - 1
    while True:
        stored, is_whole = await take(journal, _walk(filter, after), stretch)
        found = (row for row in map(_Found._make, stored) if filter.admits(row, work))
        keys += (row.session_key for row in found if row.session_key not in first)
        after, searched = None if is_whole else stored[-1][0], searched + len(stored)
        if is_whole or len(keys) > PAGE or searched >= MOST_SEARCHED:
            return _cut(first, keys, after)


def _cut(first: list[str], keys: list[str], goes_on_after: str | None) -> Page:
    room = PAGE - len(first)
    return Page([*first, *keys[:room]], keys[room - 1] if len(keys) > room else goes_on_after)


def _walk(filter: Filter, after: str | None) -> Query[Any]:
    where: list[Condition] = []
    if filter.agent is not None:
        where += beginning_with("session_key", f"agent:{escape(filter.agent)}:")
    if after is not None:  # It takes the place of the agent's lower bound.
        where[:1] = [("session_key", ">", after)]
    if filter.tenant is not None:
        where += [("deleted_at", "is", None), ("tenant", "=", filter.tenant)]
    index = None if filter.tenant is None else "sessions_by_tenant"
    return Query(SESSIONS, where, SESSIONS.key, index=index, columns=_Found._fields)


async def _seek(journal: Journal, filter: Filter, work: Work, agents: list[str]) -> list[str]:
    """What the text names, as the commands take it, and the ids that begin with it."""
    rows: list[_Found] = []
    with suppress(NotFound, InvalidInput):
        named = await resolve(journal, filter.text, ("session", "submission"), True)
        rows += await _look_up(journal, [named["session_key"]])
    queries: list[Query[Any]] = []
    for agent in agents if filter.agent is None else [filter.agent]:
        for text in dict.fromkeys((filter.text, filter.text.lower())):
            prefix = f"agent:{escape(agent)}:{escape(text)}"
            where: list[Condition] = [
                ("session_key", ">=", prefix),
                ("session_key", "<", prefix + _PAST_ALL_TEXT),
            ]
            queries.append(Query(SESSIONS, where, SESSIONS.key, limit=PAGE // 2, columns=_Found._fields))
    begun = [_Found._make(row) for found in await journal.read(*queries) for row in found] if queries else []
    rows += sorted(begun, key=lambda row: len(row.id))
    keys = (row.session_key for row in rows if filter.admits(row, work, is_named=True))
    return list(dict.fromkeys(keys))[: PAGE // 2]


async def summarize(journal: Journal, keys: list[str], work: Work) -> list[Report]:
    """What each is doing, and under `last` its newest message."""
    reports: list[Report] = []
    async for some in in_groups(keys, LARGE_ROWS_IN_A_PAGE):
        reports += filter(None, await summarize_sessions(journal, some, work.owner))
    last = await read_last_messages(journal, keys)
    return [report | {"last": last.get(report["key"])} for report in reports]


async def read_tenant(journal: Journal, key: str) -> str | None:
    (row,) = await _look_up(journal, [key])
    if row.deleted_at is not None:
        raise NotFound(f"there is no session {key!r:.100} any more")
    return row.tenant
