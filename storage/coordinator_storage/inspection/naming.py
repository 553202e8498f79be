"""From what an operator types to the one thing that it names.

A whole id or key always wins over a short form, so whatever a report prints can be passed back. A short
form that fits several things is refused, since the caller may be about to change the one that it gets.
"""

import re
from collections.abc import Collection
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs

from ..errors import InvalidInput, NotFound
from ..journal import Condition, Journal, Lookup, Query, Table
from ..outbox.items import ITEMS
from ..sessions.tables import DELAYED, SESSIONS
from ..submissions.inputs import instance_prefix, session_key, split_session_key
from ..submissions.tables import SUBMISSIONS, unsettled
from ..turns.calls import CALLS, key_of
from .paging import Report, rows

Sort: TypeAlias = Literal["session", "submission", "question", "item"]

_SHORTEST_PREFIX = 4
_MOST_CANDIDATES = 10
_TABLES: dict[Sort, tuple[Table[Any], ...]] = {"submission": (SUBMISSIONS, DELAYED), "item": (ITEMS,)}


class _Named(NamedTuple):
    sort: Sort
    id: str
    session_key: str

    def __str__(self) -> str:
        return self.id if self.sort == "session" else f"{self.sort} {self.id} of {self.session_key}"


async def resolve(journal: Journal, name: str, among: Collection[Sort], must_exist: bool) -> Report:
    keys = _session_keys(name) if "session" in among else []
    found = await _find_whole(journal, name, among) or await _find_sessions(journal, keys)
    if not found and len(name) >= _SHORTEST_PREFIX:
        found = await _find_by_prefix(journal, name, among)
    if not found and not must_exist:
        found = _new_sessions(name, keys)
    if not found:
        raise _not_found(name, among, is_session=bool(keys))
    return _the_one(name, found)


def guess(name: str, among: Collection[Sort]) -> Report:
    """With no database to look in. An id must be whole, and its `type` is not known."""
    if "session" in among and (found := _new_sessions(name, _session_keys(name))):
        return _the_one(name, found)
    if list(among) == ["session"]:
        raise _not_found(name, among, is_session=False)
    return {"type": None, "id": name}


def name_instance(name: str, id: str | None) -> tuple[str, str, str]:
    """From `agent/id`, or from the two apart: the agent, the id, and what its sessions' keys begin with."""
    agent, id = name.partition("/")[::2] if id is None else (name, id)
    return agent, id, instance_prefix(agent, id)


def _new_sessions(name: str, keys: list[str]) -> list[_Named]:
    """`a/b/c` is the session `c`. With more slashes, nothing tells where the id ends."""
    return [_Named("session", key, key) for key in (keys if name.count("/") > 2 else keys[-1:])]


def _the_one(name: str, found: list[_Named]) -> Report:
    if len(found) > 1:
        listed = "; ".join(map(str, found[:_MOST_CANDIDATES]))
        more = "; and more" if len(found) > _MOST_CANDIDATES else ""
        raise InvalidInput(f"{name!r:.100} is ambiguous, and could be: {listed}{more}")
    sort, id, key = found[0]
    return {"type": sort, "id": id, "session_key": key, "session": _parts_of(key)}


def _parts_of(key: str) -> Report | None:
    """`None` if it is no session's key. Some of the outbox's inner work belongs to none."""
    try:
        return dict(zip(("agent", "id", "name"), split_session_key(key), strict=True))
    except InvalidInput:
        return None


def _not_found(name: str, among: Collection[Sort], *, is_session: bool) -> NotFound:
    *others, last = (sort.replace("item", "outbox item") for sort in among)
    text = f"there is no {', '.join(others)}{' or ' if others else ''}{last} {name!r:.100}"
    if "session" in among and not is_session:
        text += "; it is not a session key, like agent:chat:alice:default, or its short form, like chat/alice"
    if len(name) < _SHORTEST_PREFIX and set(among) != {"session"}:
        text += f"; the prefix of an id needs {_SHORTEST_PREFIX} characters"
    return NotFound(text)


def _session_keys(name: str) -> list[str]:
    """Those that it could stand for. An id may have slashes of its own, as `owner/repository` does."""
    if _parts_of(name):
        return [name]
    agent, _, rest = name.partition("/")
    id, _, session = rest.rpartition("/")
    return [session_key(*parts) for parts in ((agent, rest, "default"), (agent, id, session)) if all(parts)]


async def _find_sessions(journal: Journal, keys: list[str]) -> list[_Named]:
    found = []
    for key in keys:
        # A program that drives the store admits submissions, and makes no session for them.
        stored, work = await journal.read(Lookup(SESSIONS, (key,)), attrs.evolve(unsettled(key), limit=1))
        if work or (stored and stored[0].deleted_at is None):
            found.append(_Named("session", key, key))
    return found


async def _select(journal: Journal, sort: Sort, table: Table[Any], where: Condition) -> list[_Named]:
    query: Query[Any] = Query(
        table, [where], table.key, limit=_MOST_CANDIDATES + 1, columns=(*table.key, "session_key")
    )
    return [_Named(sort, *row) for row in await journal.select(query)]


async def _find_whole(journal: Journal, id: str, among: Collection[Sort]) -> list[_Named]:
    if "question" in among and (call := await journal.get(CALLS, *key_of(id))) and call.kind == "ask":
        return [_Named("question", id, call.session_key)]
    for sort, tables in _TABLES.items():
        for table in tables if sort in among else ():
            if found := await _select(journal, sort, table, (table.key[0], "=", id)):
                return found
    return []


async def _find_by_prefix(journal: Journal, prefix: str, among: Collection[Sort]) -> list[_Named]:
    found: list[_Named] = []
    for sort, tables in _TABLES.items():
        for table in tables if sort in among else ():
            found += await _beginning_with(journal, sort, table, prefix)
    if "question" in among:
        # A question's id begins with its turn's. Where either would do, that much of it means the turn.
        turn_ids = {key_of(prefix)[0]} if "." in prefix else set()
        if "submission" not in among:
            turns = await _beginning_with(journal, "submission", SUBMISSIONS, prefix)
            if len(turns) > _MOST_CANDIDATES:  # One that is not listed may have a question too.
                return turns
            turn_ids |= {prefix, *(turn.id for turn in turns)}
        for turn_id in sorted(turn_ids):
            found += await _questions_of(journal, turn_id, prefix)
    return list(dict.fromkeys(found))


async def _beginning_with(journal: Journal, sort: Sort, table: Table[Any], prefix: str) -> list[_Named]:
    """The first few ids that go on from `prefix`.

    SQLite holds an id that is whole bytes of hex as those bytes, and any other as text, so its index has
    two runs. In each, the ids with one prefix are together. A bound seeks in the run that it would be in.
    """
    bounds = [prefix + "\0"]
    if re.fullmatch("[0-9a-f]+", prefix):
        bounds.append(prefix + "0" * (len(prefix) % 2))
    found = {one for at in bounds for one in await _select(journal, sort, table, (table.key[0], ">=", at))}
    return sorted(one for one in found if one.id.startswith(prefix))


async def _questions_of(journal: Journal, submission_id: str, prefix: str) -> list[_Named]:
    where: list[Condition] = [("submission_id", "=", submission_id), ("kind", "=", "ask")]
    query: Query[Any] = Query(CALLS, where, ("call_id",), columns=("call_id", "session_key"))
    return [_Named("question", id, key) async for id, key in rows(journal, query) if id.startswith(prefix)]
