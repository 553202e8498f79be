"""The async client over I/O that blocks. It has no thread and no loop, so it is safe in threads and forks."""

from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from coordinator_storage.journal import Database
from coordinator_storage.turns.calls import Question
from coordinator_storage.values import Limits

from .. import hub, session
from ..client.channels import BlockingChannel
from ..client.finding import finder_for
from ..client.hubs import RemoteCoordinator, RemoteCursors, RemoteDeadItems, RemoteDirectory, RemoteSession
from ..client.link import Link
from ..client.streams import Event, Stream
from ..features.messaging.directory import Directory
from ..records import Statistics

T = TypeVar("T")
P = ParamSpec("P")


def _finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise RuntimeError("a blocking client's call tried to wait on an event loop")


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """The method of that name on `self._inner`, with the signature and the docstring of `method`."""

    @wraps(method)
    def call(self: Any, /, *args: P.args, **keywords: P.kwargs) -> T:
        result: T = _finish(getattr(self._inner, method.__name__)(*args, **keywords))
        return result

    return call


@contextmanager
def _watching(connecting: Callable[[], Coroutine[Any, Any, Stream]]) -> Iterator[Iterator[Event]]:
    stream = _finish(connecting())
    is_open = True
    try:
        yield iter(lambda: _finish(stream.next()) if is_open else None, None)
    finally:
        is_open = False
        _finish(stream.close())


class Session:
    """`coordinator.Session`, with nothing to await."""

    def __init__(self, inner: RemoteSession) -> None:
        self._inner = inner
        self.agent = inner.agent
        self.id = inner.id
        self.name = inner.name
        self.key = inner.key
        self.address = inner.address

    def __repr__(self) -> str:
        return repr(self._inner)

    send = _blocking(session.Session.send)
    send_many = _blocking(session.Session.send_many)
    prompt = _blocking(session.Session.prompt)
    answer = _blocking(session.Session.answer)
    schedule = _blocking(session.Session.schedule)
    unschedule = _blocking(session.Session.unschedule)
    schedules = _blocking(session.Session.schedules)
    set_name = _blocking(session.Session.set_name)
    set_inbound = _blocking(session.Session.set_inbound)
    abort = _blocking(session.Session.abort)
    delete = _blocking(session.Session.delete)
    history = _blocking(session.Session.history)
    status = _blocking(session.Session.status)
    children = _blocking(session.Session.children)

    def watch(
        self, *, after: int | None = None, draft: bool = False
    ) -> AbstractContextManager[Iterator[Event]]:
        """Follow the entries after an offset (`None`: from now), with live deltas. No entry is lost."""
        return _watching(lambda: self._inner._open_stream(after, draft))


class BlockingDeadItems:
    """`hub.outbox`: the items that were given up on."""

    def __init__(self, inner: object) -> None:
        self._inner = inner

    dead = _blocking(RemoteDeadItems.dead)
    retry = _blocking(RemoteDeadItems.retry)
    dismiss = _blocking(RemoteDeadItems.dismiss)


class BlockingCursors:
    """`hub.directory.cursors`: each adapter's place in a stream, by address."""

    def __init__(self, inner: object) -> None:
        self._inner = inner

    get = _blocking(RemoteCursors.get)
    set = _blocking(RemoteCursors.set)
    remove = _blocking(RemoteCursors.remove)
    all = _blocking(RemoteCursors.all)


class BlockingDirectory:
    """`hub.directory`: names, addresses and mail."""

    def __init__(self, inner: Directory) -> None:
        self._inner = inner
        self.cursors = BlockingCursors(inner.cursors)

    list = _blocking(RemoteDirectory.list)
    resolve = _blocking(RemoteDirectory.resolve)
    receipt = _blocking(RemoteDirectory.receipt)
    recovery = _blocking(RemoteDirectory.recovery)
    send = _blocking(RemoteDirectory.send)
    held = _blocking(RemoteDirectory.held)
    release = _blocking(RemoteDirectory.release)
    discard = _blocking(RemoteDirectory.discard)
    register = _blocking(RemoteDirectory.register)
    forget = _blocking(RemoteDirectory.forget)
    report_idle = _blocking(RemoteDirectory.report_idle)


class Coordinator:
    """`coordinator.Coordinator`, with nothing to await. Made by `connect`."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._inner = RemoteCoordinator(link)
        self.outbox = BlockingDeadItems(self._inner.outbox)
        self.directory = BlockingDirectory(self._inner.directory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def limits(self) -> Limits:
        """The owner's."""
        _finish(self._link.load_overview())
        return self._inner.limits

    def statistics(self) -> Statistics:
        """The owner's. If it does not answer, those that it gave last, with `available` false."""
        _finish(self._link.refresh_overview())
        return self._inner.statistics()

    def session(self, agent: str, id: str, name: str = "default") -> Session:
        """A handle on one named session of one instance of an agent."""
        return Session(self._inner.session(agent, id, name))

    def watch(self, *, agent: str | None = None) -> AbstractContextManager[Iterator[Event]]:
        """Follow every session, or one agent's, from now on."""
        return _watching(lambda: self._inner._open_stream(agent))

    def questions(self, *, session: Session | str | None = None) -> list[Question]:
        """The open questions, oldest first: all of them, or those of one session and its subagents."""
        return _finish(
            self._inner.questions(session=session.key if isinstance(session, Session) else session)
        )

    sessions = _blocking(hub.Coordinator.sessions)
    schedules = _blocking(hub.Coordinator.schedules)
    submissions = _blocking(hub.Coordinator.submissions)
    wait = _blocking(hub.Coordinator.wait)
    get = _blocking(hub.Coordinator.get)
    abort = _blocking(hub.Coordinator.abort)
    retry = _blocking(hub.Coordinator.retry)
    erase = _blocking(hub.Coordinator.erase)
    read = _blocking(hub.Coordinator.read)
    wait_idle = _blocking(hub.Coordinator.wait_idle)
    answer = _blocking(hub.Coordinator.answer)
    backup = _blocking(RemoteCoordinator.backup)
    stop = _blocking(RemoteCoordinator.stop)


def connect(
    target: Database, *, timeout: float = 30.0, token: str | None = None, namespace: str | None = None
) -> Coordinator:
    """A hub that blocks, for the process that owns `target`: a SQLite file, or a URL of Postgres or HTTP.

    Use it in a `with` block, or keep it for the life of the process. Nothing is contacted until the first
    call. A call tries for `timeout` seconds to reach an owner, and then raises `Unavailable`.
    """
    return Coordinator(Link(finder_for(target, namespace, token), BlockingChannel(), timeout))
