"""A namespace as a backend. An owner has three connections: for commits, for reads and for its heartbeat."""

import logging
import math
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from itertools import chain
from pathlib import Path

import attrs
import trio

from ...environment import Environment
from ...errors import IncompatibleDatabase, Locked, NotFound, Unavailable
from ...loops import runs_on_trio
from ..backend import OURSELVES, Presence, logged_migration
from ..changes import Batch
from ..tables import Read, Schema, Values, as_query
from ..transfer import read_pages, write_new_file
from . import layout
from .address import parse_address
from .connection import Connection, statement
from .listener import record_listener
from .ownership import Ownership
from .presence import find_owner
from .reading import Reader, open_reading
from .statements import batch_statements, select

logger = logging.getLogger("coordinator")

_STEPS_BETWEEN_LOGS = 20

# The default method is so slow that one large message would hold up its commit for seconds.
_COMPRESS_QUICKLY = """select set_config(name, 'lz4', false) from pg_settings
    where name = 'default_toast_compression' and 'lz4' = any(enumvals)"""

_SIZE = """select sum(pg_total_relation_size(to_regclass(name)))::bigint
    from unnest(string_to_array($1::text, ' ')) name"""


class PostgresBackend:
    def __init__(
        self, url: str, namespace: str | None, schema: Schema, environment: Environment, *, read_only: bool
    ) -> None:
        address = parse_address(url, namespace)
        if not read_only:
            # Of several hosts, an owner must not read from one that lags.
            parameters = address.parameters | {"target_session_attrs": "primary"}
            address = attrs.evolve(address, parameters=parameters)
        self.read_only = read_only
        self.is_older_format = False
        self._address = address
        self._schema = schema
        self._environment = environment
        self._ownership = Ownership(address, schema, environment)
        self._is_standing_by = False
        self._listener: str | None = None
        self._writer: Connection | None = None
        self._reader: Reader | None = None
        self._spare: Connection | None = None

    @property
    def predecessor_is_gone(self) -> bool:
        return self._ownership.predecessor_is_gone

    @asynccontextmanager
    async def _own_reader(self) -> AsyncIterator[Connection]:
        connection = await open_reading(self._address, self._environment)
        try:
            yield connection
        finally:
            connection.close()

    async def _stored_format(self) -> int:
        async with self._own_reader() as connection:
            return await layout.stored_format(connection, self._address, self._schema)

    async def acquire(self) -> None:
        if self.read_only:
            if not await self._stored_format():
                raise NotFound(f"there is no {self._address}; check the URL and the namespace")
            return
        try:
            await self._ownership.claim()
        except Locked:
            self._is_standing_by = True
            raise
        except Unavailable as error:
            # A restart of the server must not end a standby's wait.
            if self._is_standing_by:
                raise Locked(f"{self._address} was in use when last seen, and now {error}") from None
            raise

    async def connect(self) -> None:
        await self.disconnect()
        stored = self._schema.version
        if not self.read_only:
            await self._open_writer()
        elif not (stored := await self._stored_format()):
            raise IncompatibleDatabase(f"{self._address} is empty; open it for writing once, to set it up")
        self.is_older_format = stored < self._schema.version
        self._reader = Reader(self._address, self._schema, stored, self._environment)

    async def _open_writer(self) -> None:
        # The claim waits out any commit whose answer was lost, and its own sync covers that one too.
        await self._ownership.claim()
        self._writer = await Connection.open(self._address, self._environment, {})
        await self._writer.run([statement(_COMPRESS_QUICKLY)])
        if (stored := self._ownership.stored_format) != self._schema.version:
            # Locked outright, the table keeps standbys waiting through an upgrade of any length.
            start = [statement("begin"), statement("lock table coordinator_owner"), self._ownership.fence]
            with logged_migration(str(self._address), stored, self._schema):
                steps = layout.upgrade(self._schema, stored)
                await self._writer.run(start, deadline=math.inf)
                for number, step in enumerate(steps, 1):
                    await self._writer.run([step], deadline=math.inf)
                    if number % _STEPS_BETWEEN_LOGS == 0:
                        logger.info("%d of the migration's %d steps are done", number, len(steps))
                await self._writer.run([statement("commit")], deadline=math.inf)
            await self._ownership.claim()
        await self._writer.run([self._ownership.fence, record_listener(self._listener)])

    def announce(self, listener: str) -> None:
        self._listener = listener

    def _writing(self) -> Connection:
        # It is never reopened in passing: the server may have been replaced by one that has lost commits.
        if self._writer is None or self._writer.is_broken:
            raise Unavailable(f"the connection to {self._address} was lost")
        return self._writer

    async def commit(self, batch: Batch) -> None:
        with trio.CancelScope(shield=True):
            await self._writing().run(chain([self._ownership.fence], batch_statements(batch)))

    async def load(self, batches: AsyncIterable[Batch]) -> None:
        """Apply any number of batches as one commit."""
        writer = self._writing()
        try:
            await writer.run([statement("begin"), self._ownership.fence])
            async for batch in batches:
                await writer.run(batch_statements(batch))
            await writer.run([statement("commit")])
        except BaseException:
            writer.close()
            raise

    @runs_on_trio
    async def read(self, reads: Sequence[Read]) -> list[list[Values]]:
        if self._reader is None:
            raise Unavailable(f"{self._address} is not open")
        return await self._reader.read(reads)

    async def guard_ownership(self) -> None:
        if self.read_only:
            await trio.sleep_forever()
        try:
            while True:
                await self._ownership.beat()
                self._writing()
        except Unavailable:
            # Whoever waits on a hung connection must stop now, too.
            await self.disconnect()
            raise

    def check_ownership(self) -> None:
        if not self.read_only:
            self._ownership.check()

    async def find_owner(self, *, may_wait: bool) -> Presence:
        if not self.read_only:
            return OURSELVES
        # The console looks for every page, so a connection is kept. Whoever finds it in use opens another.
        connection, self._spare = self._spare, None
        if connection is None or connection.is_broken:
            connection = await open_reading(self._address, self._environment)
        try:
            return await find_owner(connection, may_wait=may_wait)
        finally:
            if self._spare is None and self._reader is not None:
                self._spare = connection
            else:
                connection.close()

    async def check_integrity(self) -> list[str]:
        async with self._own_reader() as connection:
            return await layout.complaints(connection, self._address, self._schema)

    async def backup(self, path: Path) -> None:
        async with self._own_reader() as connection:
            _, prefix = await layout.begin_snapshot(connection, self._address, self._schema)

            async def read(reads: Sequence[Read]) -> list[list[Values]]:
                selects = (select(as_query(one)) for one in reads)
                return await connection.run((prefix + sql, values) for sql, values in selects)

            async with aclosing(read_pages(read, self._schema, self._environment)) as pages:
                await write_new_file(path, pages, self._schema, self._environment)

    async def wipe_free_space(self) -> None:
        """The server's files are its operator's."""

    async def empty_log(self) -> None:
        pass

    async def vacuum(self) -> None:
        """The server says nothing while it rewrites a table, however long that takes."""
        for table in self._schema.tables:
            await self._writing().run([statement(f'vacuum full "{table.name}"')], deadline=math.inf)

    async def size(self) -> int:
        names = " ".join(table.name for table in self._schema.tables)
        (((size,),),) = await self._writing().run([statement(_SIZE, names)])
        return int(size)

    async def disconnect(self) -> None:
        for connection in (self._reader, self._writer, self._spare):
            if connection is not None:
                connection.close()
        self._reader = self._writer = self._spare = None

    async def release(self) -> None:
        await self._ownership.release()
