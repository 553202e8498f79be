"""Moving a stopped coordinator's data from one database to another."""

import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

import trio

from .environment import Environment
from .errors import InvalidInput, Unavailable
from .journal import Backend, Batch, Database, Query, open_backend
from .journal.opening import is_postgres
from .journal.transfer import load_file, read_pages
from .schema import SCHEMA

if TYPE_CHECKING:
    from .journal.postgres import PostgresBackend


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
    """Copy every row of `source` into the empty `target`, and return how many there were.

    Both are owned meanwhile, so a running coordinator on either means `Locked`. The rows arrive in
    one commit: an interrupted copy leaves the target empty. `on_progress` gets the rows done and in all.
    """
    environment = environment or Environment()
    if ":memory:" in (source, target):
        raise InvalidInput('":memory:" keeps nothing; name a file or a postgresql:// URL')
    # An owner would create a source that is missing.
    async with open_backend(source, SCHEMA, environment, read_only=True, namespace=source_namespace):
        pass
    async with (
        _own(source, source_namespace, lock_timeout, environment) as origin,
        _own(target, target_namespace, lock_timeout, environment) as destination,
    ):
        if any(await destination.read([Query(table, limit=1, columns=table.key) for table in SCHEMA.tables])):
            raise InvalidInput("the target is not empty, and a copy overwrites nothing; name a new one")
        total = 0
        for table in SCHEMA.tables:
            total += (await origin.read([Query(table, count=True)]))[0][0][0]
        async with aclosing(_pages(origin, total, on_progress, environment)) as pages:
            if is_postgres(target):
                await cast("PostgresBackend", destination).load(pages)
            else:
                await load_file(Path(os.path.realpath(target)), pages, environment)
        return total


async def _pages(
    origin: Backend, total: int, on_progress: Callable[[int, int], object] | None, environment: Environment
) -> AsyncGenerator[Batch, None]:
    done = 0
    async with aclosing(read_pages(origin.read, SCHEMA, environment)) as pages:
        async for batch in pages:
            yield batch
            done += sum(map(len, batch.rows.values()))
            if on_progress is not None:
                on_progress(done, total)
    # Only an owner can commit, so this shows that nobody else wrote between the pages.
    await origin.commit(Batch())


@asynccontextmanager
async def _own(
    database: Database, namespace: str | None, lock_timeout: float, environment: Environment
) -> AsyncIterator[Backend]:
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
