"""`store.inspector`: what the operator's commands print, as JSON."""

from collections.abc import AsyncGenerator, Callable, Collection
from typing import Any

import attrs

from ..errors import NotFound
from ..journal import Condition, Journal, JournalSource, Query, beginning_with
from ..sessions.history import check_kinds, read_history
from ..sessions.tables import HISTORY, SESSIONS
from ..submissions.inputs import escape, split_session_key
from ..turns import calls
from ..values import check_integer, check_text
from .checking import Checker
from .details import describe_item, describe_session, describe_submission
from .paging import LARGE_ROWS_IN_A_PAGE, Report, pages, rows
from .survey import find_owner, heads, list_outbox, read_status, summarize_session


class Inspector:
    """Read-only reports on a database, whoever owns it.

    It reads a page at a time, so a report on a live database is not one snapshot. Reports are
    JSON: later releases may add fields, and reword any text.
    """

    def __init__(self, source: JournalSource) -> None:
        self._source = source

    async def status(self) -> Report:
        """The signs of an owner, counts of all unfinished work, and the sessions with the oldest of it."""
        return await read_status(await self._source())

    async def sessions(self, *, agent: str | None = None, busy: bool = False) -> AsyncGenerator[Report, None]:
        """What each session is doing, by key. With `busy`, only those that have unsettled work."""
        journal = await self._source()
        owner = await find_owner(journal)
        prefix = "agent:" if agent is None else f"agent:{escape(check_text(agent, 'agent'))}:"
        where = beginning_with("session_key", prefix)
        source = heads(journal) if busy else rows(journal, Query(SESSIONS, where, SESSIONS.key))
        async for row in source:
            if row.session_key.startswith(prefix) and (
                summary := await summarize_session(journal, row.session_key, owner)
            ):
                yield summary

    async def describe(self, id: str) -> Report:
        """All about a session, a submission or an item of the outbox. A question stands for its turn."""
        journal = await self._source()
        owner = await find_owner(journal)
        question = await journal.get(calls.CALLS, *calls.key_of(check_text(id, "id")))
        report = (
            await describe_submission(journal, question.submission_id if question else id, owner)
            or await describe_session(journal, id, owner)
            or await describe_item(journal, id)
        )
        if report is None:
            raise NotFound(
                f"there is no submission, question, outbox item or session {id!r:.100}; "
                "a session is named by its key, like agent:chat:alice:default"
            )
        return report

    async def history(
        self,
        session_key: str,
        *,
        after: int | None = None,
        kinds: Collection[str] | None = None,
        limit: int | None = None,
    ) -> AsyncGenerator[Report, None]:
        """A session's entries, oldest first. With `limit` and no `after`, the newest."""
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

    async def outbox(self, *, dead: bool = False) -> AsyncGenerator[Report, None]:
        """The items still owed, in order, and then the dead ones. With `dead`, only those."""
        async for item in list_outbox(await self._source(), dead_only=dead):
            yield item

    async def check(
        self, *, full: bool = False, on_progress: Callable[[int], object] | None = None
    ) -> Report:
        """Test every row against the invariants. `on_progress` gets the number of rows done.

        The database's own check of its storage is one long read, so a large database gets it only
        with `full`.
        """
        return await Checker(self._source, on_progress).run(full=full)


async def _offset_before_newest(journal: Journal, offsets: Query[Any], count: int) -> int:
    async for page in pages(journal, attrs.evolve(offsets, descending=True)):
        if count < len(page):
            return int(page[count][0])
        count -= len(page)
    return 0
