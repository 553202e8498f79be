"""Opening the stores, for programs that drive the lifecycle themselves."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from .completions.store import CompletionStore
from .directory.store import DirectoryStore
from .environment import Environment
from .errors import Closed
from .inspection import Inspector
from .journal import Backend, Database, Journal, open_backend
from .schema import SCHEMA
from .submission_store import SubmissionStore
from .values import Limits

_DEFAULT_LIMITS = Limits()


class _Connection:
    """Keeps a journal running. After a failed commit, the next operation starts a new one."""

    def __init__(self, backend: Backend, environment: Environment) -> None:
        self._backend = backend
        self._environment = environment
        self._lock = trio.StrictFIFOLock()
        self._journal: Journal | None = None
        self._scope = trio.CancelScope()
        self._stopped = trio.Event()
        self._closed = False

    async def journal(self) -> Journal:
        await trio.lowlevel.checkpoint()
        if self._journal is not None and self._journal.failure is None:
            return self._journal
        async with self._lock:
            if self._closed:
                raise Closed("the store has been closed; use it inside its `async with` block")
            if self._journal is None or self._journal.failure is not None:
                await self._stop()
                await self._backend.connect()
                self._journal = Journal(self._backend, self._environment)
                self._scope, self._stopped = trio.CancelScope(), trio.Event()
                # A nursery here would wrap the exceptions of the caller's block in a group.
                trio.lowlevel.spawn_system_task(self._run, self._journal)
            return self._journal

    async def _run(self, journal: Journal) -> None:
        with self._scope:
            await journal.run()
        self._stopped.set()

    async def _stop(self) -> None:
        if self._journal is not None:
            self._scope.cancel()
            await self._stopped.wait()
        await self._backend.disconnect()

    async def close(self) -> None:
        with trio.CancelScope(shield=True):
            async with self._lock:
                self._closed = True
                await self._stop()


class Store:
    """What `open_store` yields: `submissions`, `completions`, `directory`, and the read-only `inspector`."""

    def __init__(self, connection: _Connection, limits: Limits) -> None:
        self._source = connection.journal
        self.submissions = SubmissionStore(self._source, limits)
        self.completions = CompletionStore(self._source, limits)
        self.directory = DirectoryStore(self._source, limits)
        self.inspector = Inspector(self._source)

    async def backup(self, path: Database) -> None:
        """Write a consistent copy to a new SQLite file."""
        await (await self._source()).backup(path)


@asynccontextmanager
async def open_store(
    database: Database,
    *,
    read_only: bool = False,
    lock_timeout: float = 0.0,
    limits: Limits = _DEFAULT_LIMITS,
    namespace: str | None = None,
    environment: Environment | None = None,
) -> AsyncIterator[Store]:
    """Open a database's stores without running any turns, for the length of an `async with` block on trio.

    `database` is a path, `":memory:"` or a `postgresql://` URL with its `namespace`. The store owns it as a
    coordinator would, and raises `Locked` if another owner stays for over `lock_timeout` seconds. With
    `read_only` it reads beside any owner, creates and migrates nothing, and a write raises `InvalidInput`.

    After `Unavailable` or a cancellation, a write may or may not have happened. Repeat it with the same ids:
    the store reconnects by itself.
    """
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError(
            "open_store runs under trio; in asyncio, use it in an async function of its own, "
            "and run that with asyncio.to_thread(trio.run, function)"
        )
    environment = environment or Environment()
    async with open_backend(
        database, SCHEMA, environment, read_only=read_only, lock_timeout=lock_timeout, namespace=namespace
    ) as backend:
        connection = _Connection(backend, environment)
        try:
            await connection.journal()
            yield Store(connection, limits)
        finally:
            await connection.close()
