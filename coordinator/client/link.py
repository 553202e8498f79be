"""Reaching whoever owns the database now, through failovers.

A try that fails may have taken effect. It is safe to make another because every write has a key, or does
nothing the second time. The keys are in the database, so the next owner knows them, and so does this process
if it has become the owner itself.
"""

import errno
import json
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar, get_args
from urllib.parse import urlencode

import attrs
import httpx

from coordinator_storage.errors import Closed, CoordinatorError, InvalidInput, Unavailable
from coordinator_storage.values import Json, Limits, check_seconds

from ..hub import Coordinator
from ..protocol.operations import Overview
from ..protocol.records import error_from_json, from_json, to_bytes
from ..protocol.sockets import nobody_listens
from ..records import Count, Statistics
from .channels import Channel, Exchange, closed
from .finding import Endpoint, Finder

T = TypeVar("T")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.005, 0.1
_FIRST_PATIENCE_SECONDS, _LEAST_PATIENCE_SECONDS = 10.0, 0.1
"""How long a try waits for an owner that is silent. It may be frozen, with its successor at work."""
_HELD_SECONDS = 1.0
"""A wait that an owner had for so long before it lost it was being served."""
_OVERVIEW_PATIENCE_SECONDS = 2.0
_LONGEST_TARGET_BYTES = 32 * 2**10
_OF_A_GATEWAY = (502, 503, 504)
_NO_LISTENER = (f"[Errno {errno.ECONNREFUSED}]", f"[Errno {errno.ENOENT}]")
"""httpx gives the system's error only as text. Any other is our own trouble, such as too many open files."""

_WIDEST = Limits(message_bytes=128 * 2**20, depth=300, name_bytes=2**20, backlog=2**20)
_NOTHING_KNOWN = Statistics(
    **dict.fromkeys(get_args(Count), 0),
    available=False,
    running=0,
    waiting_for_slot=0,
    busy_sessions=0,
    actors=0,
    pending_deliveries=0,
)


@attrs.frozen
class Request:
    verb: str
    path: str
    query: Mapping[str, str] = attrs.field(factory=dict)
    body: object = None
    headers: Mapping[str, str] = attrs.field(factory=dict)
    quiet_seconds: float = 0.0
    """How long a healthy owner may say nothing."""

    def to(self, endpoint: Endpoint, patience: float) -> httpx.Request:
        query = f"?{urlencode(self.query, errors='surrogatepass')}" if self.query else ""
        if len(target := endpoint.url.raw_path + f"{self.path}{query}".encode()) > _LONGEST_TARGET_BYTES:
            raise InvalidInput(
                f"an id or a name is longer than a URL can hold, {_LONGEST_TARGET_BYTES} bytes"
            )
        headers = dict(self.headers)
        if endpoint.token is not None:
            headers["Authorization"] = f"Bearer {endpoint.token}"
        if self.body is not None:
            headers["Content-Type"] = "application/json"
        timeouts = {"connect": patience, "write": patience, "read": patience + self.quiet_seconds}
        return httpx.Request(
            self.verb,
            endpoint.url,
            headers=headers,
            content=None if self.body is None else to_bytes(self.body),
            extensions={"timeout": timeouts, "target": target},
        )


class Tries:
    """One call's tries. With no `began_at` it is a wait, whose time runs only while there is no owner.

    A call that `is_slow` may take its owner any time, so its silence counts only if the owner is silent too.
    """

    def __init__(
        self, timeout: float, began_at: float | None, *, is_write: bool = False, is_slow: bool = False
    ):
        self.may_have_worked = False
        self.is_slow = is_slow
        self._is_wait = began_at is None
        self._is_write = is_write
        self._timeout = timeout
        self._give_up_at = math.inf if began_at is None else began_at + timeout
        self._patience = min(timeout, _FIRST_PATIENCE_SECONDS)
        self._pause = 0.0
        self.note_start()

    @property
    def patience(self) -> float:
        left = math.inf if self.is_slow else self._give_up_at - time.monotonic()
        return max(_LEAST_PATIENCE_SECONDS, min(self._patience, left))

    @property
    def may_be_only_slow(self) -> bool:
        return self.is_slow and self._was_silent

    def note_doubt(self) -> None:
        self.may_have_worked = True

    def note_silence(self) -> None:
        """The owner may only be slow, and then no try of this length would ever succeed."""
        self._was_silent = True
        self._patience *= 2

    def note_owner(self) -> None:
        self._give_up_at = math.inf

    def note_start(self) -> None:
        self._tried_at, self._was_silent = time.monotonic(), False

    def note_loss(self) -> None:
        """An owner had taken the try, and has gone."""
        self.note_doubt()
        if self._is_wait and time.monotonic() - self._tried_at > _HELD_SECONDS:
            self.note_owner()

    def pause_after(self, trouble: Unavailable) -> float:
        """Return the pause before the next, or give up. The first failure may be an old connection's."""
        now = time.monotonic()
        self._give_up_at = min(self._give_up_at, now + self._timeout)
        if now >= self._give_up_at:
            doubt = ", and may have taken effect" if self._is_write and self.may_have_worked else ""
            raise Unavailable(f"{trouble} (the call was tried for {self._timeout:g} s{doubt})") from None
        pause, self._pause = self._pause, min(2 * self._pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        return min(pause, self._give_up_at - now)


class Link:
    """`own_limits` are given by a process that may become the owner."""

    def __init__(self, finder: Finder, channel: Channel, timeout: float, own_limits: Limits | None = None):
        self.name = finder.name
        self.database = finder.database
        self.channel = channel
        self.timeout = check_seconds(timeout, "timeout", positive=True)
        self.checked_limits = own_limits or _WIDEST
        """What arguments are held to here. The owner's limits decide, and a deploy may change those."""
        self.overview = Overview(limits=own_limits or Limits(), statistics=_NOTHING_KNOWN)
        self.local: Coordinator | None = None
        self.answered_at = -math.inf
        self.is_closed = False
        self.exits = AsyncExitStack()
        """What its hub keeps open until the link closes."""
        self._finder = finder
        self._endpoint: Endpoint | None = None

    def use(self, local: Coordinator | None) -> None:
        """This process has become the owner, or with `None` is the owner no more."""
        self.local = local

    def check(self) -> None:
        if self.is_closed:
            raise closed()
        self.channel.check_caller()

    async def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.local = None
            self._note_unavailable()
            await self.channel.close()

    async def persist(
        self,
        tries: Tries,
        there: Callable[[Tries], Awaitable[T]],
        here: Callable[[Coordinator], Awaitable[T]] | None = None,
        line: str | None = None,
    ) -> T:
        """Try until an owner answers: `here` while that is this process, and otherwise `there`."""
        while True:
            self.check()
            local = self.local if here else None
            tries.note_start()
            try:
                if here is None or local is None:
                    once = partial(there, tries)
                    return await (
                        self.channel.run(once) if line is None else self.channel.run_in_line(line, once)
                    )
                answer = await here(local)
                self.answered_at = time.monotonic()
                return answer
            except Unavailable as trouble:
                if local is not None:
                    tries.note_loss()
                self._endpoint = None
                if tries.may_be_only_slow:
                    await self.refresh_overview()
                    if self.local is not None or self.overview.statistics.available:
                        tries.note_owner()
                pause = tries.pause_after(trouble)
            await self.channel.sleep(pause)

    # One try, inside `Channel.run`

    @contextmanager
    def translating(self, tries: Tries) -> Iterator[None]:
        try:
            yield
        except httpx.ConnectError as error:
            if self._endpoint is not None and self._endpoint.socket is None:
                raise Unavailable(f"cannot connect to {self._endpoint.url}: {error}") from None
            if str(error).startswith(_NO_LISTENER):
                raise nobody_listens(self.name) from None
            raise Unavailable(f"cannot connect to the owner of {self.name}: {error}") from None
        except httpx.TimeoutException:
            tries.note_doubt()
            tries.note_silence()
            raise Unavailable(f"the owner of {self.name} does not answer") from None
        except httpx.TransportError as error:
            tries.note_loss()
            raise Unavailable(f"the connection to the owner of {self.name} was lost: {error!r}") from None

    async def open(self, request: Request, tries: Tries) -> Exchange:
        """Return a response that is a success, or raise what the owner raised."""
        if (endpoint := self._endpoint) is None:
            find = self._finder.find
            endpoint = self._endpoint = await self.channel.offload(find) if self._finder.blocks else find()
        with self.translating(tries):
            exchange = await self.channel.open(endpoint, request.to(endpoint, tries.patience))
        if (status := exchange.response.status_code) not in _OF_A_GATEWAY:
            self.answered_at = time.monotonic()
        if exchange.response.is_success:
            return exchange
        try:
            error = error_from_json(json.loads(await self._read_all(exchange, tries))["error"])
        except (ValueError, LookupError, TypeError, AttributeError):
            error = self._not_ours(status)
        if isinstance(error, Closed):
            tries.note_loss()
            raise Unavailable(f"the owner of {self.name} has stopped")
        if status in _OF_A_GATEWAY:
            tries.note_doubt()
            raise Unavailable(str(error))
        raise error

    def _not_ours(self, status: int) -> CoordinatorError:
        return CoordinatorError(f"{self.name} answered with status {status}, and not as a coordinator does")

    async def _read_all(self, exchange: Exchange, tries: Tries) -> bytearray:
        body = bytearray()
        try:
            with self.translating(tries):
                while part := await exchange.read():
                    body += part
        finally:
            await exchange.close()
        return body

    async def fetch(self, request: Request, tries: Tries) -> dict[str, Json] | None:
        """Return the response's object, or `None` if a wait has not ended yet."""
        exchange = await self.open(request, tries)
        body, status = await self._read_all(exchange, tries), exchange.response.status_code
        try:
            return None if status == 204 else {**json.loads(body)}
        except (ValueError, TypeError):
            raise self._not_ours(status) from None

    def decode(self, value: Json, kind: Any) -> Any:
        return from_json(value, kind, CoordinatorError, f"the answer of {self.name} is malformed")

    # What a hub gives without being awaited

    async def _fetch_overview(self, tries: Tries, measure: bool = False) -> Overview:
        request = Request("GET", "overview", {"measure": "true"} if measure else {})
        overview: Overview = self.decode(await self.fetch(request, tries), Overview)
        self.overview = overview
        return overview

    async def load_overview(self) -> None:
        await self.persist(Tries(self.timeout, time.monotonic()), self._fetch_overview)

    async def refresh_overview(self, *, measure: bool = False) -> Overview:
        """Try once. If that fails, the last counts stand."""
        tries = Tries(min(self.timeout, _OVERVIEW_PATIENCE_SECONDS), None)
        try:
            self.check()
            return await self.channel.run(partial(self._fetch_overview, tries, measure))
        except CoordinatorError:
            self._endpoint = None
            self._note_unavailable()
            return self.overview

    def _note_unavailable(self) -> None:
        statistics = attrs.evolve(self.overview.statistics, available=False)
        self.overview = attrs.evolve(self.overview, statistics=statistics, measurements=None)
