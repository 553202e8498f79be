"""The coordinator as its host sees it."""

import os
from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager, suppress
from datetime import datetime
from typing import TypeVar

import attrs

from coordinator_storage.completions.results import read_uri
from coordinator_storage.completions.tables import DISPATCHES
from coordinator_storage.errors import Deadlock, InvalidInput, Unavailable
from coordinator_storage.journal import Journal, Query
from coordinator_storage.loops import checkpoint
from coordinator_storage.schedules.tables import SCHEDULES, Schedule
from coordinator_storage.sessions.listing import list_sessions
from coordinator_storage.sessions.settled import Search, SubmissionInfo, list_settled
from coordinator_storage.sessions.tables import SessionRow
from coordinator_storage.submissions.reading import read_submission
from coordinator_storage.submissions.records import OUTCOMES, Outcome, Receipt, Settlement, Submission
from coordinator_storage.submissions.tables import SUBMISSIONS
from coordinator_storage.turns import calls
from coordinator_storage.values import (
    ABSENT,
    Absent,
    Json,
    Limits,
    check_integer,
    check_moment,
    check_name,
    check_text,
)

from .actors.engine import Engine
from .actors.tasks import Callback
from .core.attempt import Attempt
from .core.removal import abort_submission
from .features.erasing import Eraser
from .features.messaging.directory import Directory, Messaging
from .features.outbox.outbox import DeadItems, Outbox
from .features.questions import Questions, encode_answer
from .features.retries import check_retryable, retry
from .features.subagents.dispatching import Subagents
from .features.subagents.providers import KnownProviders, Providers
from .limiter import ByteLimiter
from .measures import Measurements
from .records import SessionInfo, Statistics
from .session import Session, key_of
from .supervisors.root import Root
from .traces import Tracer
from .waiting import find_submission, unknown_submission, wait_for_settlement
from .watching import Watch, open_watch

T = TypeVar("T")

_MOST_IN_A_PAGE = 10_000


class Coordinator:
    """The hub, which `open_coordinator` or `connect` yields. Send messages through its `session`.

    `outbox` has the replies that could not be delivered, and `directory` the mail between agents. While the
    database reopens after a failure, most calls raise `Unavailable`: try again with the same key.
    """

    def __init__(self, root: Root, providers: KnownProviders) -> None:
        self._root = root
        self._limiter = ByteLimiter(root.environment.tuning.uncommitted_bytes)
        self.outbox = DeadItems(root.journal, lambda: root.current().feature(Outbox))
        self._providers = Providers(root.journal, self.limits, providers, root.tasks)
        self.directory = Directory(
            root.journal, self.limits, self._limiter, lambda: root.current().feature(Messaging)
        )

    @property
    def limits(self) -> Limits:
        """The bounds on messages, names and backlogs."""
        return self._root.settings.limits

    @property
    def providers(self) -> Providers:
        """For work outside the coordinator whose completion a session should hear of."""
        return self._providers

    # Sessions

    def session(self, agent: str, id: str, name: str = "default") -> Session:
        """A handle on a session. `id` names the agent's instance, such as a user, and `name` its session."""
        return Session(
            self._root,
            self._limiter,
            check_name(agent, "the agent's name", self.limits),
            check_name(id, "the instance's id", self.limits),
            check_name(name, "the session's name", self.limits),
            root_key=None,
        )

    def _session_of(self, row: SessionRow) -> Session:
        return Session(self._root, self._limiter, row.agent, row.id, row.name, row.root_key)

    async def sessions(
        self,
        *,
        agent: str | None = None,
        tenant: str | Absent | None = ABSENT,
        after: str | None = None,
        limit: int = 100,
    ) -> list[SessionInfo]:
        """A page of sessions, by key. For the next page, pass the last one's `key` as `after`."""
        after = None if after is None else check_text(after, "after")
        agent = None if agent is None else check_name(agent, "agent", self.limits)
        tenant = tenant if tenant is ABSENT or tenant is None else check_text(tenant, "tenant")
        check_integer(limit, "limit", most=_MOST_IN_A_PAGE)
        rows = await list_sessions(await self._root.journal(), limit, after, agent, tenant)
        return [SessionInfo.of(row) for row in rows]

    async def erase(self, agent: str, id: str, *, key: str | None = None) -> None:
        """Forget an instance: abort its work, and remove its sessions, subagents, mail and replies.

        When it returns, their text is in none of SQLite's files. Once begun it is finished, after a crash
        too. With a `key`, a repeat only waits for that, and spares what has been sent since. `Busy` means
        that a reader or a full disk keeps it from clearing the files, for now. A subagent's id raises
        `InvalidInput`: erase the instance at the top of its tree.
        """
        agent = check_name(agent, "the agent's name", self.limits)
        id = check_name(id, "the instance's id", self.limits)
        key = "" if key is None else check_name(key, "key", self.limits)
        await checkpoint()
        await self._root.current().feature(Eraser).erase(agent, id, key)

    async def schedules(self, *, after: tuple[str, str] | None = None, limit: int = 100) -> list[Schedule]:
        """A page of all schedules. For the next, pass the last one's `(session_key, name)` as `after`."""
        query = Query(
            SCHEDULES, order=SCHEDULES.key, limit=check_integer(limit, "limit", most=_MOST_IN_A_PAGE)
        )
        if after is not None:
            if not isinstance(after, tuple | list) or len(after) != 2:
                raise InvalidInput("after must be a schedule's (session_key, name)")
            query.where = [(SCHEDULES.key, ">", tuple(check_text(it, "after") for it in after))]
        return [row.record() for row in await (await self._root.journal()).select(query)]

    def watch(self, *, agent: str | None = None) -> AbstractAsyncContextManager[Watch]:
        """Like `Session.watch`, for every session or for one agent's, from now on."""
        return self._watch_since(agent, None)

    def _watch_since(self, agent: str | None, since: int | None) -> AbstractAsyncContextManager[Watch]:
        """`since` is the `_resume_at` of an earlier watch."""
        agent = None if agent is None else check_name(agent, "agent", self.limits)
        return open_watch(self._root, agent, None, None, since=since)

    # Submissions

    async def wait(self, submission_id: str) -> Settlement:
        """Return the submission's settlement, once it has one. It waits on while the database reopens.

        It does not raise if the turn fails, so check the `outcome`. An unknown id raises `NotFound`.
        """
        return await wait_for_settlement(self._root, check_text(submission_id, "submission_id"))

    async def get(self, submission_id: str) -> Submission | None:
        """The submission as it stands now, or `None` if it never existed or has been deleted."""
        journal = await self._root.journal()
        row = await find_submission(journal, check_text(submission_id, "submission_id"))
        submission = None if row is None else await read_submission(journal, row)
        await journal.flush()
        if submission is not None and not submission.sequence:
            return attrs.evolve(submission, status="delayed")
        return submission

    async def submissions(
        self,
        *,
        outcome: Outcome | None = None,
        agent: str | None = None,
        tenant: str | Absent | None = ABSENT,
        since: datetime | int | None = None,
        needs_retry: bool = False,
        after: str | None = None,
        limit: int = 100,
    ) -> list[SubmissionInfo]:
        """A page of settled submissions, newest first. For the next, pass the last one's `cursor` as `after`.

        `since` is the earliest time of settlement: an aware `datetime`, or epoch milliseconds. `needs_retry`
        keeps one submission for each turn that failed and has not been retried, or with `outcome="aborted"`,
        for each that was aborted.
        """
        if outcome is not None and outcome not in OUTCOMES:
            raise InvalidInput(f"outcome must be one of {', '.join(OUTCOMES)}, not {outcome!r:.60}")
        if needs_retry:
            if outcome == "completed":
                raise InvalidInput('needs_retry is for outcome="failed" or "aborted"')
            outcome = outcome or "failed"
        if since is not None:
            since = check_integer(since, "since") if isinstance(since, int) else check_moment(since, "since")
        search = Search(
            outcome,
            None if agent is None else check_name(agent, "agent", self.limits),
            tenant if tenant is ABSENT or tenant is None else check_text(tenant, "tenant"),
            since or 0,
            bool(needs_retry),
        )
        check_integer(limit, "limit", most=_MOST_IN_A_PAGE)
        return await list_settled(await self._root.journal(), search, after, limit)

    async def abort(self, id: str) -> bool:
        """Ask a submission, or the subagents of one `spawn` or `call`, to stop.

        Returns `False` if it has ended, or has joined a turn. An unknown id raises `NotFound`.
        """
        journal = await self._root.journal()
        engine = self._root.current()
        if row := await find_submission(journal, check_text(id, "id")):
            return await engine.call(row.session_key, abort_submission, id)
        if await journal.get(DISPATCHES, id):
            return await engine.feature(Subagents).abort(id)
        await journal.flush()
        raise unknown_submission(id)

    async def retry(self, id: str, *, rerun: Collection[str] = ()) -> Receipt:
        """Queue a failed or aborted submission again, as a new one that begins with its finished calls.

        A repeat gives the same receipt. An interrupted `once` step runs again only if `rerun` has its name,
        or its path as `coordinator show` prints it, such as "refund#2" for the second step of that name.
        A step in a branch, as of a `gather`, runs again if its arguments have changed.

        It raises `Busy` if the submission is unsettled, `Conflict` if it completed, and `NotFound` if it, or
        a message or a result that it needs, has been deleted.
        """
        if isinstance(rerun, str) or not isinstance(rerun, Collection):
            raise InvalidInput('rerun must be a list of names, such as rerun=["refund"]')
        names = [check_text(name, "a name in rerun") for name in rerun]
        journal = await self._root.journal()
        engine = self._root.current()
        row = await find_submission(journal, check_text(id, "id"))
        if row is not None and row.outcome in (None, "completed"):
            await journal.flush()
            check_retryable(row)
        # A retry outlives what it retries.
        if found := row or await journal.get(SUBMISSIONS, calls.retry_id(id)):
            trace = engine.settings.current_trace()
            return await engine.call(found.session_key, retry, found.joined_into or id, names, trace)
        await journal.flush()
        raise unknown_submission(id)

    async def read(self, uri: str) -> Json:
        """The whole result behind a completion's `agent://` uri."""
        return await read_uri(await self._root.journal(), uri)

    async def wait_idle(self) -> None:
        """Return once no message is unsettled, and no delivery or erasure is pending.

        A turn that waits for an answer is unsettled. Delayed messages, schedules, held mail and replies that
        were given up do not count. Inside a turn or a sink it raises `Deadlock`.
        """
        while True:
            engine = await self._root.available()
            if _inner_caller(engine) is not None:
                raise Deadlock(
                    "the coordinator is not idle until this turn or callback ends; call wait_idle outside it"
                )
            with suppress(Unavailable):
                while not engine.is_idle():
                    engine.journal.check()
                    await engine.work.lessened.wait()
                await engine.journal.flush()
                if engine.is_idle():  # That commit may have added to the outbox.
                    return

    # Questions

    async def questions(self, *, session: Session | str | None = None) -> list[calls.Question]:
        """The open questions, oldest first: all of them, or those of one session and its subagents."""
        await checkpoint()
        questions = self._root.current().feature(Questions)
        rows = await questions.list_open(None if session is None else key_of(session, "session"))
        return [calls.question_of(row) for row in rows]

    async def answer(self, question_id: str, value: Json, *, actor: dict[str, Json] | None = None) -> bool:
        """The first answer wins. Returns `True` for it and for a repeat of it, and `False` for any other.

        It is also `False` once the question has timed out or been withdrawn, and an id that is unknown,
        deleted or erased raises `NotFound`. An answer that is not of the type that the turn asked for raises
        `InvalidInput`, and changes nothing. `actor` is stored, to say who answered.
        """
        answer = encode_answer(value, actor, self.limits)
        await checkpoint()
        questions = self._root.current().feature(Questions)
        return await questions.answer(check_text(question_id, "question_id"), answer)

    # The coordinator itself

    def statistics(self) -> Statistics:
        """Counts since it opened, such as turns and commits, and how much is running or waiting now."""
        engine = self._root.engine
        return Statistics(
            **self._root.counts(),
            available=engine is not None and engine.journal.failure is None,
            running=engine.scheduler.used if engine else 0,
            waiting_for_slot=engine.scheduler.waiting if engine else 0,
            busy_sessions=len(engine.work.busy) if engine else 0,
            actors=engine.actor_count if engine else 0,
            pending_deliveries=len(engine.feature(Outbox).pending) if engine else 0,
        )

    async def _inspect(self, read: Callable[[Journal], Awaitable[T]]) -> T:
        """For the console, which calls it in a trio task."""
        return await read(await self._root.journal())

    async def _measure(self) -> tuple[Statistics, Measurements | None]:
        """Both as of one moment. There are no measurements if the owner is another, and does not answer."""
        return self.statistics(), self._root.measures.read(self._root.environment.now_ms())

    def _tracer(self) -> Tracer | None:
        return self._root.settings.tracer

    async def backup(self, path: str | os.PathLike[str]) -> None:
        """Write a consistent copy to a new SQLite file, while work goes on."""
        await (await self._root.journal()).backup(path)

    async def stop(self) -> None:
        """Start no more turns, let those that run drain, cancel the rest, and end the watches.

        Inside a turn, a sink or another callback it only asks, as the caller would wait for itself.
        The caller is given `cancel_grace` to finish, or it would run again and stop the next open too.
        """
        self._root.check_thread()
        self._root.request_stop()
        engine = self._root.engine
        if engine is not None and (caller := _inner_caller(engine)) is not None:
            engine.spare(caller)
        else:
            await checkpoint()
            await self._root.wait_closed()

    def _stop_for_sweep(self) -> None:
        self._root.stop_for_sweep()


def _inner_caller(engine: Engine) -> Attempt | Callback | None:
    """The attempt or the callback that is calling, if the coordinator itself is running the caller."""
    caller = engine.current_caller()
    return caller.attempt if caller else engine.tasks.current_callback()
