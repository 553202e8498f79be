"""Moving a stopped coordinator's data from one database to another."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import TYPE_CHECKING, TypeAlias, cast

import trio

from .environment import Environment
from .errors import InvalidInput, Unavailable
from .journal import Backend, Batch, Database, Query, open_backend
from .journal.opening import is_postgres
from .journal.sqlite import SqliteBackend
from .journal.transfer import read_pages
from .schema import SCHEMA

if TYPE_CHECKING:
    from .journal.postgres import PostgresBackend

_Confirm: TypeAlias = Callable[[], Awaitable[None]]
"""Raises `Unavailable` if anybody has written to the source since it was opened."""


async def copy_database(
    source: Database,
    target: Database,
    *,
    source_namespace: str | None = None,
    target_namespace: str | None = None,
    lock_timeout: float = 0.0,
    on_progress: Callable[[int, int], object] | None = None,
    environment: Environment | None = None,
) -> int:
    """Copy every row of `source` into the empty `target`, and return how many there were. It runs on trio.

    Each is a path or a `postgresql://` URL. Both are owned meanwhile, so a coordinator that runs on either
    for over `lock_timeout` seconds means `Locked`. The rows arrive in one commit: an interrupted copy leaves
    the target empty. `on_progress` gets the rows done and in all. A SQLite source is left in its format, and
    a Postgres one is migrated. Afterwards use only one of the two, or unfinished work is done twice.
    """
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError(
            "copy_database runs under trio; in asyncio, "
            "use asyncio.to_thread(trio.run, copy_database, source, target)"
        )
    environment = environment or Environment()
    if ":memory:" in (source, target):
        raise InvalidInput('":memory:" keeps nothing; name a file or a postgresql:// URL')
    # An owner would create a source that is missing.
    async with open_backend(source, SCHEMA, environment, read_only=True, namespace=source_namespace):
        pass
    async with (
        _hold_still(source, source_namespace, lock_timeout, environment) as (origin, confirm),
        own(target, target_namespace, lock_timeout, environment) as destination,
    ):
        if any(await destination.read([Query(table, limit=1, columns=table.key) for table in SCHEMA.tables])):
            raise InvalidInput("the target is not empty, and a copy overwrites nothing; name a new one")
        total = 0
        for table in SCHEMA.tables:
            total += (await origin.read([Query(table, count=True)]))[0][0][0]
        async with aclosing(_pages(origin, confirm, total, on_progress, environment)) as pages:
            await cast("PostgresBackend | SqliteBackend", destination).load(pages)
        return total


async def _pages(
    origin: Backend,
    confirm: _Confirm,
    total: int,
    on_progress: Callable[[int, int], object] | None,
    environment: Environment,
) -> AsyncGenerator[Batch, None]:
    done = 0
    async with aclosing(read_pages(origin.read, SCHEMA, environment)) as pages:
        async for batch in pages:
            yield batch
            done += sum(map(len, batch.rows.values()))
            if on_progress is not None:
                on_progress(done, total)
    await confirm()


@asynccontextmanager
async def _hold_still(
    source: Database, namespace: str | None, lock_timeout: float, environment: Environment
) -> AsyncIterator[tuple[Backend, _Confirm]]:
    if is_postgres(source):
        async with own(source, namespace, lock_timeout, environment) as backend:
            yield backend, lambda: backend.commit(Batch())  # Only an owner can commit.
        return
    # The owner never connects, since that would migrate the file.
    async with (
        open_backend(source, SCHEMA, environment, lock_timeout=lock_timeout),
        open_backend(source, SCHEMA, environment, read_only=True) as backend,
    ):
        await backend.connect()
        data_version = cast("SqliteBackend", backend).data_version
        at_start = data_version()

        async def confirm() -> None:
            if data_version() != at_start:
                raise Unavailable(
                    f"another program wrote to {source} during the copy; stop it, and copy again"
                )

        yield backend, confirm


@asynccontextmanager
async def own(
    database: Database, namespace: str | None, lock_timeout: float, environment: Environment
) -> AsyncIterator[Backend]:
    """Own the database and connect to it, with no journal."""

    async def guard() -> None:
        with suppress(Unavailable):  # The next use of the backend raises it too.
            await backend.guard_ownership()

    async with open_backend(
        database, SCHEMA, environment, lock_timeout=lock_timeout, namespace=namespace
    ) as backend:
        await backend.connect()
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(guard)
                yield backend
                nursery.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            raise group.exceptions[0] from None
