"""`store.inspector`: what the operator's commands print, as JSON."""

from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing
from typing import Any, get_args

import attrs
import trio

from ..codec import to_json
from ..errors import InvalidInput, NotFound
from ..journal import Condition, Journal, JournalSource, Query, beginning_with
from ..schedules.tables import SCHEDULES
from ..sessions.history import check_kinds, read_history
from ..sessions.settled import Search, list_settled
from ..sessions.tables import HISTORY, SESSIONS
from ..submissions.inputs import escape, split_session_key
from ..turns import calls
from ..values import ABSENT, check_integer, check_text
from .checking import Checker
from .details import describe_item, describe_session, describe_submission
from .following import Follower
from .naming import Sort, resolve
from .paging import LARGE_ROWS_IN_A_PAGE, Report, pages, rows
from .survey import find_owner, heads, list_outbox, read_status, summarize_session

_SORTS: tuple[Sort, ...] = get_args(Sort)


class Inspector:
    """`store.inspector`: read-only reports on a database, as the commands print them with `--json`.

    It reads a page at a time, so a report on a live database is not one snapshot. Reports are dicts of JSON,
    with times in epoch milliseconds. Later releases may add fields and reword any text, so match on `state`,
    `code` and `invariant`.
    """

    def __init__(self, source: JournalSource) -> None:
        self._source = source

    async def status(self) -> Report:
        """Whether an owner is alive, and how much work is unfinished.

        `owner` has a `state` of "alive", "absent" or "unknown", and its pid and host as `holder`.
        `busy_sessions` and `outbox` are counts by state. `unsettled`, `questions`, `delayed`, `held` and
        `failed_last_hour` are counts. `longest_waiting` has the ten sessions with the oldest work, as
        `sessions` gives them. Each of `warnings` has a `code` and a `text`.
        """
        return await read_status(await self._source())

    async def sessions(self, *, agent: str | None = None, busy: bool = False) -> AsyncGenerator[Report, None]:
        """What each session is doing, by key. With `busy`, only those that have unsettled work.

        Besides its `key` and its names, each has a `state`: "idle", "queued", "running", "waiting", "stopped"
        by a shutdown, or "interrupted". `submission_id` is its oldest unsettled work, `backlog` and `delayed`
        count messages, and `reasons` say why it has not finished, each with a `code` and a `text`.
        """
        journal = await self._source()
        owner = await find_owner(journal)
        prefix = _key_prefix(agent)
        where = beginning_with("session_key", prefix)
        source = heads(journal) if busy else rows(journal, Query(SESSIONS, where, SESSIONS.key))
        async for row in source:
            if row.session_key.startswith(prefix) and (
                summary := await summarize_session(journal, row.session_key, owner)
            ):
                yield summary

    async def resolve(self, name: str, *, among: Collection[str] = _SORTS, must_exist: bool = True) -> Report:
        """The one thing that `name` stands for: its `type`, whole `id`, `session_key` and `session`.

        `name` is a session's key, `agent/id`, `agent/id/name`, an id, or at least 4 characters that begin
        one. It is sought `among` these types: `session`, `submission`, `question` and `item`. Without
        `must_exist`, a session may be one that is yet to be made. A name that fits nothing raises
        `NotFound`, and one that fits several things raises `InvalidInput`, which lists them.
        """
        if isinstance(among, str) or not among or not all(sort in _SORTS for sort in among):
            raise InvalidInput(f"among must list some of {', '.join(_SORTS)}, not {among!r:.60}")
        sorts = [sort for sort in _SORTS if sort in among]
        return await resolve(await self._source(), check_text(name, "the name"), sorts, must_exist)

    async def describe(self, id: str) -> Report:
        """All about whatever `resolve` finds. A question, or any recorded call, stands for its turn.

        The `type` "session" has the fields of `sessions`, with more `reasons`, and lists `recent`
        submissions, `waits`, `subagents`, `delayed_messages`, `schedules`, `held` mail and `outbox` items. A
        "submission" has its `status`, `reasons`, `message`, `settlement`, `calls`, `joins`, `subagents` and
        `outbox`. An "item" has the fields of `outbox`, and its `body`. Lists stop at 100, and subagents at 10
        dispatches.
        """
        journal = await self._source()
        is_call = await journal.get(calls.CALLS, *calls.key_of(check_text(id, "id")))
        found = {"type": "question", "id": id} if is_call else await self.resolve(id)
        id, owner = found["id"], await find_owner(journal)
        match found["type"]:
            case "question":
                report = await describe_submission(journal, calls.key_of(id)[0], owner, id)
            case "submission":
                report = await describe_submission(journal, id, owner)
            case "session":
                report = await describe_session(journal, id, owner)
            case _:
                report = await describe_item(journal, id)
        if report is None:
            raise NotFound(f"there is no {found['type']} {id!r:.100} any more")
        return report

    async def history(
        self,
        session_key: str,
        *,
        after: int | None = None,
        kinds: Collection[str] | None = None,
        limit: int | None = None,
    ) -> AsyncGenerator[Report, None]:
        """A session's entries, each as a dict, oldest first. With `limit` and no `after`, the newest."""
        split_session_key(check_text(session_key, "session_key"))
        for name, value in (("after", after), ("limit", limit)):
            if value is not None:
                check_integer(value, name)
        journal = await self._source()
        session = await journal.get(SESSIONS, session_key)
        if session is None or session.deleted_at is not None:
            raise NotFound(f"there is no session {session_key!r:.100}")
        where: list[Condition] = [("session_key", "=", session_key)]
        if (wanted := check_kinds(kinds)) is not None:
            where.append(("kind", "in", wanted))
        offsets: Query[Any] = Query(HISTORY, where, ("offset",), columns=("offset",))
        if after is None:
            after = 0 if limit is None else await _offset_before_newest(journal, offsets, limit)
        count = 0
        while page := await read_history(
            journal, session_key, after=after, kinds=wanted, limit=LARGE_ROWS_IN_A_PAGE
        ):
            for entry in page:
                if count == limit:
                    return
                count += 1
                yield attrs.asdict(entry, recurse=False)
            after = page[-1].offset

    async def tail(
        self,
        session_key: str | None = None,
        *,
        after: int | None = None,
        kinds: Collection[str] | None = None,
        on_notice: Callable[[str], object] | None = None,
    ) -> AsyncGenerator[Report, None]:
        """The entries of one session or of all, from now or from `after` an offset, for as long as you read.

        It waits out a database that becomes unavailable. `on_notice` is told of that, and of the start.
        """
        if session_key is not None:
            split_session_key(check_text(session_key, "session_key"))
        if after is not None:
            check_integer(after, "after")
            if session_key is None:
                raise InvalidInput("after is an offset in one session's history, so name that session")
        follower = Follower(session_key, after, check_kinds(kinds))
        async with aclosing(follower.follow(self._source, on_notice or (lambda _: None))) as entries:
            async for entry in entries:
                yield attrs.asdict(entry, recurse=False)

    async def failures(
        self, *, since: int = 0, agent: str | None = None, aborted: bool = False
    ) -> AsyncGenerator[Report, None]:
        """The submissions that failed, or with `aborted` those that were aborted, newest first.

        `since` is the earliest time of settlement, in epoch milliseconds. Each is a dict like
        `SubmissionInfo`.
        """
        check_integer(since, "since")
        agent = None if agent is None else check_text(agent, "agent")
        search = Search("aborted" if aborted else "failed", agent, ABSENT, since)
        journal = await self._source()
        after, size = None, journal.environment.tuning.page_rows
        while page := await list_settled(journal, search, after, size):
            for info in page:
                yield to_json(info)
            if len(page) < size:
                return
            after = page[-1].cursor
            await trio.lowlevel.checkpoint()

    async def schedules(self, *, agent: str | None = None) -> AsyncGenerator[Report, None]:
        """Every schedule, as a dict like `Schedule`, by its session's key and its name."""
        prefix = _key_prefix(agent)
        query = Query(SCHEDULES, beginning_with("session_key", prefix), SCHEDULES.key)
        async for row in rows(await self._source(), query):
            yield to_json(row.record())

    async def outbox(self, *, dead: bool = False) -> AsyncGenerator[Report, None]:
        """The items still owed, in order, and then the dead ones. With `dead`, only those.

        Each has its `id`, `sink`, `session_key`, `attempt` and `last_error`. Its `state` is "due",
        "retrying", "blocked" by an earlier item, "stalled" or "dead", and `reason` explains that.
        """
        async for item in list_outbox(await self._source(), dead_only=dead):
            yield item

    async def check(
        self, *, full: bool = False, on_progress: Callable[[int], object] | None = None
    ) -> Report:
        """Test that the stored rows agree with each other. `on_progress` gets the number of rows done.

        The report has `ok`, and up to 100 `findings`, each with its `invariant`, `table`, `key` and
        `problem`. The database's own check of its storage is one long read, so over 128 MiB it is made only
        with `full`, and `storage_checked` says whether it was.
        """
        return await Checker(self._source, on_progress).run(full=full)


def _key_prefix(agent: str | None) -> str:
    return "agent:" if agent is None else f"agent:{escape(check_text(agent, 'agent'))}:"


async def _offset_before_newest(journal: Journal, offsets: Query[Any], count: int) -> int:
    async for page in pages(journal, attrs.evolve(offsets, descending=True)):
        if count < len(page):
            return int(page[count][0])
        count -= len(page)
    return 0
