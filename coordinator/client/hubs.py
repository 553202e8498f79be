"""A client's hub and its sessions: the hub's own classes, with each method sent to the owner."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial, wraps
from typing import Any, TypeVar, cast

import trio

from coordinator_storage.directory.store import CursorStore
from coordinator_storage.errors import Conflict, Unavailable
from coordinator_storage.journal import Journal
from coordinator_storage.journal.opening import is_postgres
from coordinator_storage.sessions.history import Entry, check_kinds
from coordinator_storage.store import Store, open_store
from coordinator_storage.submissions.inputs import session_key
from coordinator_storage.submissions.records import Message, Settlement
from coordinator_storage.values import Json, Limits, check_integer, check_name

from ..features.messaging.directory import Directory
from ..features.outbox.outbox import DeadItems
from ..features.subagents.providers import Providers
from ..hub import Coordinator
from ..measures import Measurements
from ..protocol.operations import LONGEST_HISTORY_PAGE, OPERATIONS, SESSION
from ..records import Statistics
from ..session import Session
from ..traces import Tracer
from ..watching import Watch
from .calls import Call, back_up, loaded_tracer, locate
from .link import Link
from .streams import RemoteWatch, Stream

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Awaitable[Any]])


def _forwarded(method: F) -> F:
    operation = OPERATIONS[method]

    @wraps(method)
    async def forward(self: Any, /, *args: Any, **keywords: Any) -> Any:
        given = operation.signature.bind(self, *args, **keywords).arguments
        del given["self"]
        session = (self.agent, self.id, self.name) if operation.is_of_session else None
        return await Call(self._link, operation, session, given).run()

    return cast("F", forward)


@asynccontextmanager
async def _open_watch(connect: Callable[[], Awaitable[Stream]]) -> AsyncIterator[Watch]:
    watch = RemoteWatch(await connect())
    try:
        yield watch
    finally:
        await watch._close()


class RemoteSession(Session):
    __slots__ = ("_hub", "_link")

    def __init__(self, hub: "RemoteCoordinator", agent: str, id: str, name: str) -> None:
        self._hub = hub
        self._link = hub._link
        self._root_key = None
        self.agent = agent
        self.id = id
        self.name = name
        self.key = session_key(agent, id, name)

    send = _forwarded(Session.send)
    send_many = _forwarded(Session.send_many)
    _send_prompt = _forwarded(Session._send_prompt)
    answer = _forwarded(Session.answer)
    schedule = _forwarded(Session.schedule)
    unschedule = _forwarded(Session.unschedule)
    schedules = _forwarded(Session.schedules)
    set_name = _forwarded(Session.set_name)
    set_inbound = _forwarded(Session.set_inbound)
    abort = _forwarded(Session.abort)
    delete = _forwarded(Session.delete)
    status = _forwarded(Session.status)
    children = _forwarded(Session.children)
    _read_page = _forwarded(Session.history)

    @wraps(Session.prompt)
    async def prompt(self, message: str | Message, **options: Any) -> Settlement:
        # In two calls, so that this session's next write waits only for the first.
        id = (await self._send_prompt(message, **options)).submission_id
        try:
            return await self._hub.wait(id)
        except Unavailable as error:
            raise Unavailable(
                f"the message is stored as submission {id!r}, and will run, but {error}"
            ) from None

    @wraps(Session.history)
    async def history(
        self,
        *,
        after: int | None = None,
        before: int | None = None,
        kinds: Collection[str] | None = None,
        limit: int | None = None,
    ) -> list[Entry]:
        is_backwards, kinds = after is None and limit is not None, check_kinds(kinds)
        left, after = (
            None if limit is None else check_integer(limit, "limit"),
            after if is_backwards else after or 0,
        )
        if kinds == ():  # A query has no way to say so.
            kinds, left = None, 0
        pages: list[list[Entry]] = []
        while True:
            size = LONGEST_HISTORY_PAGE if left is None else min(left, LONGEST_HISTORY_PAGE)
            pages.append(page := await self._read_page(after=after, before=before, kinds=kinds, limit=size))
            left = left and left - len(page)
            if len(page) < size or left == 0:
                return [entry for page in (reversed(pages) if is_backwards else pages) for entry in page]
            after, before = (None, page[0].offset) if is_backwards else (page[-1].offset, before)

    async def _open_stream(self, after: int | None, draft: bool) -> Stream:
        if after is not None:
            check_integer(after, "after")
        else:
            after = max((entry.offset for entry in await self.history(limit=1)), default=0)
        path, query = locate(f"{SESSION}/events", {"agent": self.agent, "id": self.id})
        query |= {"name": self.name, "draft": "true" if draft else "false"}
        stream = Stream(self._link, path, query, after, is_of_many=False)
        await stream.connect()
        return stream

    @wraps(Session.watch)
    def watch(self, *, after: int | None = None, draft: bool = False) -> AbstractAsyncContextManager[Watch]:
        return _open_watch(partial(self._open_stream, after, draft))


class RemoteDeadItems(DeadItems):
    def __init__(self, link: Link) -> None:
        self._link = link

    dead = _forwarded(DeadItems.dead)
    retry = _forwarded(DeadItems.retry)
    dismiss = _forwarded(DeadItems.dismiss)


class RemoteCursors(CursorStore):
    def __init__(self, link: Link) -> None:
        self._link = link

    get = _forwarded(CursorStore.get)
    set = _forwarded(CursorStore.set)
    remove = _forwarded(CursorStore.remove)
    all = _forwarded(CursorStore.all)


class RemoteDirectory(Directory):
    def __init__(self, link: Link) -> None:
        self._link = link
        self.cursors = RemoteCursors(link)

    list = _forwarded(Directory.list)
    resolve = _forwarded(Directory.resolve)
    receipt = _forwarded(Directory.receipt)
    recovery = _forwarded(Directory.recovery)
    send = _forwarded(Directory.send)
    held = _forwarded(Directory.held)
    release = _forwarded(Directory.release)
    discard = _forwarded(Directory.discard)
    register = _forwarded(Directory.register)
    forget = _forwarded(Directory.forget)
    report_idle = _forwarded(Directory.report_idle)


class RemoteCoordinator(Coordinator):
    """Made by `connect`."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.outbox = RemoteDeadItems(link)
        self.directory = RemoteDirectory(link)
        self._store: Store | None = None
        self._opening_store = trio.Lock()

    @property
    def limits(self) -> Limits:
        return self._link.overview.limits

    @property
    def providers(self) -> Providers:
        raise AttributeError("providers are objects in the owner's process; reach them there, by turn.hub")

    def session(self, agent: str, id: str, name: str = "default") -> RemoteSession:
        limits = self._link.checked_limits
        return RemoteSession(
            self,
            check_name(agent, "the agent's name", limits),
            check_name(id, "the instance's id", limits),
            check_name(name, "the session's name", limits),
        )

    sessions = _forwarded(Coordinator.sessions)
    schedules = _forwarded(Coordinator.schedules)
    submissions = _forwarded(Coordinator.submissions)
    wait = _forwarded(Coordinator.wait)
    get = _forwarded(Coordinator.get)
    abort = _forwarded(Coordinator.abort)
    retry = _forwarded(Coordinator.retry)
    erase = _forwarded(Coordinator.erase)
    read = _forwarded(Coordinator.read)
    wait_idle = _forwarded(Coordinator.wait_idle)
    questions = _forwarded(Coordinator.questions)
    _answer = _forwarded(Coordinator.answer)

    @wraps(Coordinator.answer)
    async def answer(self, question_id: str, value: Json, *, actor: dict[str, Json] | None = None) -> bool:
        try:
            return await self._answer(question_id, value, actor=actor)
        except Conflict:
            return False

    async def _open_stream(self, agent: str | None, since: int | None = None) -> Stream:
        query = {} if agent is None else {"agent": check_name(agent, "agent", self._link.checked_limits)}
        stream = Stream(self._link, "events", query, since, is_of_many=True)
        await stream.connect()
        return stream

    def _watch_since(self, agent: str | None, since: int | None) -> AbstractAsyncContextManager[Watch]:
        return _open_watch(partial(self._open_stream, agent, since))

    def statistics(self) -> Statistics:
        """As of a second ago, unless this process is the owner. `available` says whether one answered."""
        local = self._link.local
        return self._link.overview.statistics if local is None else local.statistics()

    async def _inspect(self, read: Callable[[Journal], Awaitable[T]]) -> T:
        """Any worker may be asked for a page, so one that is not the owner opens the database as a reader."""
        if self._link.local is not None:
            return await self._link.local._inspect(read)
        if self._link.database is None:
            raise Unavailable("this hub has only a server's URL; open the console of that server")
        database, namespace = self._link.database
        opening = partial(open_store, database, read_only=True, namespace=namespace)
        if not is_postgres(database):
            async with opening() as store:
                return await read(await store._source())
        async with self._opening_store:  # Connecting would take longer than the page.
            self._link.check()
            self._store = self._store or await self._link.exits.enter_async_context(opening())
        return await read(await self._store._source())

    async def _measure(self) -> tuple[Statistics, Measurements | None]:
        """Afresh: scrapes reach workers in turn, and a counter that fell back would pass for a restart."""
        if (local := self._link.local) is not None:
            return await local._measure()
        overview = await self._link.refresh_overview(measure=True)
        return overview.statistics, overview.measurements

    def _tracer(self) -> Tracer | None:
        return loaded_tracer()

    async def backup(self, path: str | os.PathLike[str]) -> None:
        """Write a consistent copy to a new SQLite file on this machine, while work goes on."""
        await back_up(self._link, path)

    async def stop(self) -> None:
        """End this client's calls and watches. The owner goes on."""
        await self._link.close()

    def _stop_for_sweep(self) -> None:
        """No handler runs here."""
