"""Group commit: one writer, no timer. Whatever arrives during a commit forms the next one.

A `Journal` lives until its first failed commit. After that nobody knows what the disk holds, so
its owner throws away all that it had in memory and starts a new one.
"""

import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeAlias, TypeVar

import attrs
import trio

from ..environment import Environment
from ..errors import Busy, Closed, CoordinatorError, InvalidInput, Unavailable
from ..loops import Future, checkpoint, runs_on_trio
from .backend import Backend
from .backups import backup_path
from .changes import Batch, Transaction
from .tables import Lookup, Query, Read, Table, Values

R = TypeVar("R")

_IN_DOUBT = "a write may or may not have happened: retry with the same key"


class Journal:
    def __init__(
        self, backend: Backend, environment: Environment, on_commit: Callable[[float], object] | None = None
    ) -> None:
        """`on_commit` is told how many seconds each commit took."""
        self._on_commit = on_commit
        self.backend = backend
        self.environment = environment
        self.commits = 0
        self.failure: CoordinatorError | None = None
        self.open_batch = Batch()
        self.committing: Batch | None = None
        """The batch on its way to the disk. After a failed commit, the one that failed."""
        self._wanted: Future[None] = Future()
        self._chores: list[tuple[Callable[[], Awaitable[object]], Future[None]]] = []

    def check(self) -> None:
        if self.failure is not None:
            raise type(self.failure)(*self.failure.args)

    def check_ownership(self) -> None:
        """Call this just before anything reaches the outside, with no await in between.

        A commit is fenced by the database, but nothing fences a call to the outside. A process that
        was frozen may wake long after another has finished its work, and would do that work again.
        """
        self.check()
        try:
            self.backend.check_ownership()
        except Unavailable as error:
            self.fail(error)
            raise

    # Writing

    def begin(self) -> Transaction:
        if self.backend.read_only:
            raise InvalidInput("this store was opened with read_only=True, so it cannot be changed")
        return Transaction(self.environment.now_ms(), self.open_batch.number)

    @trio.lowlevel.enable_ki_protection
    def submit(self, transaction: Transaction) -> None:
        """Add a transaction to the next commit. It causes one, unless it is deferred and nobody waits."""
        if self.failure is not None:
            self.check()
        if transaction.changes:
            self.open_batch.add(transaction)
            if transaction.is_urgent or transaction.callbacks:
                self._wanted.set()
        else:
            for callback in transaction.callbacks:
                self.when_durable(callback)

    async def commit(self, transaction: Transaction) -> None:
        self.submit(transaction)
        await self.flush()

    def when_durable(
        self, callback: Callable[[], object], on_failure: Callable[[BaseException], object] | None = None
    ) -> None:
        """Call back once all that was submitted so far is durable, which may be now."""
        if self.failure is not None:
            if on_failure is not None:
                on_failure(type(self.failure)(*self.failure.args))
            return
        batch = self.committing
        if self.open_batch.rows:
            batch = self.open_batch
            self._wanted.set()
        if batch is None:
            callback()
            return
        batch.callbacks.append(callback)
        if on_failure is not None:
            batch.failures.append(on_failure)

    async def flush(self) -> None:
        """Wait until all that was submitted so far is durable."""
        durable: Future[None] = Future()
        self.when_durable(durable.set, durable.fail)
        await (checkpoint() if durable.done else durable.wait())
        await durable.wait()

    async def between_commits(self, job: Callable[[], Awaitable[object]]) -> None:
        """Run the job after all that was submitted so far. An error other than `Busy` fails the journal."""
        self.check()
        self._chores.append((job, done := Future[None]()))
        self._wanted.set()
        await done.wait()

    async def run(self) -> None:
        """Commit batches until cancelled. Returns early, with `failure` set, if the backend fails."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._until_failure, self.backend.guard_ownership, nursery)
                await self._until_failure(self._write, nursery)
        finally:
            self.fail(Closed("the database has been closed"))

    @trio.lowlevel.enable_ki_protection
    async def _until_failure(self, job: Callable[[], Awaitable[None]], nursery: trio.Nursery) -> None:
        try:
            await job()
        except Exception as error:
            self.fail(Unavailable(f"{error}; {_IN_DOUBT}"))
            nursery.cancel_scope.cancel()

    async def _write(self) -> None:
        while True:
            await self._wanted.wait()  # If a batch is ready, it is committed while those just woken run.
            self.check()
            self._wanted = Future()
            if self._chores and not self.open_batch.rows:
                await self._do_chores(len(self._chores))
                continue
            batch = self.committing = self.open_batch
            chores = len(self._chores)
            self.open_batch = batch.next = Batch(batch.number + 1)
            began_at = trio.current_time()
            await self.backend.commit(batch)
            self.check()
            self.commits += 1
            if self._on_commit is not None:
                self._on_commit(trio.current_time() - began_at)
            # Callbacks may add more, which must keep their place behind the rest.
            for callback in batch.callbacks:
                callback()
            self.committing = None
            if chores:
                await self._do_chores(chores)

    async def _do_chores(self, count: int) -> None:
        for _ in range(count):
            job, done = self._chores[0]
            try:
                await job()
            except Busy as obstacle:
                done.fail(obstacle)
            self.check()
            done.set()
            del self._chores[0]

    def fail(self, failure: CoordinatorError) -> None:
        """Refuse everything from now on, and tell all who wait for a commit."""
        if self.failure is None:
            self.failure = failure
            self._wanted.set()
            # A commit that has left may yet land, so its callers must not hear that nothing happened.
            doubt = Unavailable(f"{failure}; {_IN_DOUBT}") if isinstance(failure, Closed) else failure
            for batch, error in ((self.committing, doubt), (self.open_batch, failure)):
                for on_failure in batch.failures if batch else ():
                    on_failure(type(error)(*error.args))
            for _, done in self._chores:
                done.fail(type(failure)(*failure.args))

    # Reading what is durable

    async def read(self, *reads: Read) -> list[list[Any]]:
        """Answer each read from one snapshot of the disk. Pending changes are not seen."""
        return _build(reads, await self._fetch(reads))

    async def _fetch(self, reads: Sequence[Read]) -> list[list[Values]]:
        self.check()
        try:
            found = await self.backend.read(reads)
        except Unavailable as error:
            self.fail(error)  # The connection may be broken, and only a restart makes a new one.
            raise
        self.check()
        return found

    async def select(self, query: Query[R]) -> list[R]:
        return (await self.read(query))[0]

    async def next_page(self, query: Query[R], page: Sequence[R] = ()) -> list[R]:
        """The query's first page, or the one after `page`. Its order must be unique among its rows."""
        size, where = self.environment.tuning.page_rows, query.where
        if page:
            if len(page) < size:
                return []
            where = (*where, (query.order, "<" if query.descending else ">", query.position_of(page[-1])))
            await checkpoint()
        return await self.select(attrs.evolve(query, where=where, limit=size))

    async def select_all(self, query: Query[R]) -> list[R]:
        rows: list[R] = []
        page: list[R] = []
        while page := await self.next_page(query, page):
            rows += page
        return rows

    @runs_on_trio
    async def backup(self, path: str | os.PathLike[str]) -> None:
        target = backup_path(path)
        await self.flush()
        await self.backend.backup(target)

    # Reading what is current

    async def look(self, *reads: Read) -> list[list[Any]]:
        """Answer each read as of the moment of return, pending changes included.

        So a caller may decide and submit with no lock, provided that it does not await in
        between, and that it flushes before it reveals what it saw. A `Query` here takes no
        `limit`, `columns` or `count`, and costs a pass over its table's pending rows.
        """
        return next(await self.look_each([reads]))

    async def look_each(self, groups: Sequence[Sequence[Read]]) -> Iterator[list[list[Any]]]:
        """`look` for several callers in one read. Each group's answers are current when they are taken."""
        first = self.committing or self.open_batch
        found = iter(await self._fetch([read for reads in groups for read in reads]))
        return (_bring_up_to_date(reads, list(islice(found, len(reads))), first) for reads in groups)

    async def get(self, table: Table[R], *key: object) -> R | None:
        """`look` for one row by its key."""
        rows: list[R] = (await self.look(Lookup(table, key)))[0]
        return rows[0] if rows else None


def _bring_up_to_date(
    reads: Sequence[Read], found: list[list[Values]], batch: Batch | None
) -> list[list[Any]]:
    while batch is not None:
        if batch.rows:
            found = list(map(batch.overlay, reads, found))
        batch = batch.next
    return _build(reads, found)


def _build(reads: Sequence[Read], found: list[list[Values]]) -> list[list[Any]]:
    return [
        rows
        if not rows or (type(read) is Query and (read.columns or read.count))
        else [read.table.row_type(*row) for row in rows]
        for read, rows in zip(reads, found, strict=True)
    ]


JournalSource: TypeAlias = Callable[[], Awaitable[Journal]]
"""Gives the present journal, or raises `Unavailable` or `Closed`. It is a checkpoint."""
