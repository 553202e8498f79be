"""One call of a client: its arguments become a request, and the response its result."""

import re
import secrets
import sys
import tempfile
import time
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import attrs

from coordinator_storage.errors import NotFound
from coordinator_storage.journal.backups import backup_path, check_backup_target, sync_file, sync_folder
from coordinator_storage.submissions.records import Receipt
from coordinator_storage.values import ABSENT

from ..hub import Coordinator
from ..protocol.arguments import SECONDS
from ..protocol.operations import Operation
from ..traces import Tracer, to_headers
from .link import Link, Request, Tries

_CALLS_AT_ONCE = 64
_WAIT_SECONDS = 5.0
"""A wait is asked for again this often, which shows that its owner is not frozen."""

_is_plain = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,200}").fullmatch


def locate(operation_path: str, ids: dict[str, str]) -> tuple[str, dict[str, str]]:
    """The path, and the query for those ids that a proxy might not leave alone in a path."""
    query = {name: id for name, id in ids.items() if not _is_plain(id)}
    return operation_path.format_map(ids | dict.fromkeys(query, "-")), query


def _new_key() -> str:
    return secrets.token_urlsafe(12)


def loaded_tracer() -> Tracer | None:
    """A process that has not loaded OpenTelemetry has no span to pass on. The owner makes all of ours."""
    return _open_telemetry() if "opentelemetry.trace" in sys.modules else None


@cache
def _open_telemetry() -> Tracer:
    from ..otel import OpenTelemetry

    return OpenTelemetry()


class Call:
    """`session` is the agent, the id and the name, for an operation of one."""

    def __init__(
        self, link: Link, operation: Operation, session: tuple[str, str, str] | None, given: dict[str, Any]
    ) -> None:
        self._link = link
        self._operation = operation
        self._session = session
        self._arguments = {
            name: operation.parameters[name].kind.copy(value, name, link.checked_limits)
            for name, value in given.items()
            if value is not operation.parameters[name].default
        }
        self._has_own_key = self._add_keys()
        self._trace = tracer.current() if (tracer := loaded_tracer()) else None

    def _add_keys(self) -> list[bool]:
        """For each message, say whether its key is ours."""
        arguments = self._arguments
        if "keys" in self._operation.options:
            keys = arguments.get("keys", [None] * len(arguments["messages"]))
            arguments["keys"] = [_new_key() if key is None else key for key in keys]
            return [key is None for key in keys]
        if is_ours := "key" in self._operation.options and "key" not in arguments:
            arguments["key"] = _new_key()
        return [is_ours]

    def _request(self) -> Request:
        operation, arguments = self._operation, self._arguments
        ids = {placeholder: arguments[name] for name, placeholder in operation.in_path.items()}
        if self._session is not None:
            ids["agent"], ids["id"], name = self._session
        path, query = locate(operation.path, ids)
        if self._session is not None and name != "default":
            query["name"] = name
        options = [(name, each.kind) for name, each in operation.options.items() if name in arguments]
        body = None
        if operation.has_body:
            body = {name: kind.encode(arguments[name]) for name, kind in options}
        else:
            for name, kind in options:
                if arguments[name] is None:
                    query[f"no_{name}"] = "true"
                else:
                    query[name] = kind.encode_text(arguments[name])
        quiet_seconds = 0.0
        if operation.waits:
            quiet_seconds = min(_WAIT_SECONDS, self._link.timeout)
            query["wait"] = SECONDS.encode_text(quiet_seconds)
        headers = {} if self._trace is None else to_headers(self._trace)
        return Request(operation.verb, path, query, body, headers, quiet_seconds)

    async def _there(self, tries: Tries) -> Any:
        operation = self._operation
        if (answer := await self._link.fetch(self._request(), tries)) is None:
            return ABSENT
        if operation.result is type(None):
            return None
        return self._link.decode(answer.get(operation.field) if operation.field else answer, operation.result)

    def _here(self, hub: Coordinator) -> Awaitable[Any]:
        owner = hub if self._session is None else hub.session(*self._session)
        started: Awaitable[Any] = self._operation.bind(owner)(**self._arguments)
        return started

    async def run(self) -> Any:
        link, operation, began_at = self._link, self._operation, time.monotonic()
        link.check()
        if operation.waits:
            while (
                result := await link.persist(Tries(link.timeout, None), self._there, self._here)
            ) is ABSENT:
                pass
            return result
        is_write = operation.verb != "GET"
        line = repr(self._session) if self._session is not None and is_write else None
        async with AsyncExitStack() as lines:
            # A write that overtook one which is being tried again would reorder the session.
            if line is not None:
                await lines.enter_async_context(link.channel.in_line(line, 1))
            if link.local is None:
                await lines.enter_async_context(link.channel.in_line("", _CALLS_AT_ONCE))
            # Time in line behind calls that were answered is no sign of trouble.
            began_at = max(began_at, link.answered_at)
            tries = Tries(link.timeout, began_at, is_write=is_write, is_slow=operation.is_slow)
            try:
                return self._as_first(await link.persist(tries, self._there, self._here, line))
            except NotFound:
                if not (operation.uses_up and tries.may_have_worked):
                    raise

    def _as_first(self, result: Any) -> Any:
        """Nobody else can have used a key of ours, so its duplicate is the receipt of our own first try."""
        if self._operation.result == list[Receipt]:
            return list(map(_first_receipt, result, self._has_own_key))
        return _first_receipt(result, *self._has_own_key) if isinstance(result, Receipt) else result


def _first_receipt(receipt: Receipt, has_own_key: bool) -> Receipt:
    return attrs.evolve(receipt, duplicate=False) if has_own_key and receipt.duplicate else receipt


# A backup is a file, not JSON


async def back_up(link: Link, path: Any) -> None:
    check_backup_target(path := backup_path(path))
    await link.persist(
        Tries(link.timeout, time.monotonic(), is_slow=True),
        partial(_download, link, path),
        lambda hub: hub.backup(path),
    )


async def _download(link: Link, path: Path, tries: Tries) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        (partial_copy := Path(folder, path.name)).touch(0o600)
        with partial_copy.open("wb") as file:
            await _receive(link, file, tries)
        await link.channel.offload(partial(sync_file, partial_copy))
        check_backup_target(path)
        partial_copy.rename(path)
    await link.channel.offload(partial(sync_folder, path.parent))


async def _receive(link: Link, file: BinaryIO, tries: Tries) -> None:
    exchange = await link.open(Request("GET", "backup"), tries)
    try:
        with link.translating(tries):
            while part := await exchange.read():
                file.write(part)
    finally:
        await exchange.close()
