"""Clients for the peers, whose calls block.

Both peers wait for a result by polling the database, and a hundred polling threads would slow
them down. So a few threads play all of the clients, and a client asks for its result only once
the peer has announced, in memory, that the handler ran.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import attrs

from coordinator.cli.bench.tally import Tally, body_of

from ..trial import Figures
from ..workloads import Workload, burn_a_millisecond, warm_up_and_measurement

_announcements: dict[int, Future[None]] = {}


def announce(number: int) -> None:
    _announcements.pop(number).set_result(None)


class Peer(Protocol):
    def send(self, number: int, session: str, body: str) -> Callable[[], Any]:
        """Enqueue durably, and return the function that reads the stored result."""


@attrs.frozen
class _Ticket:
    client: int
    body: str
    sent_at: float
    announced: Future[None]
    read_result: Callable[[], Any]


@attrs.frozen
class _Clients:
    peer: Peer
    load: Workload
    tally: Tally
    threads: int
    _lock: threading.Lock = attrs.field(factory=threading.Lock)

    def _send(self, client: int) -> _Ticket | None:
        with self._lock:
            number = self.tally.take()
        if number is None:
            return None
        body, sent_at = body_of(number, self.load.payload_bytes), time.perf_counter()
        announced = _announcements[number] = Future()
        session = (number if self.load.producer else client) % self.load.sessions
        return _Ticket(client, body, sent_at, announced, self.peer.send(number, str(session), body))

    def _receive(self, ticket: _Ticket) -> None:
        ticket.announced.result()
        self.tally.record(ticket.sent_at, ticket.body, ticket.read_result())

    def _play(self, clients: range) -> None:
        tickets = deque(filter(None, map(self._send, clients)))
        while tickets:
            ticket = tickets.popleft()
            self._receive(ticket)
            if following := self._send(ticket.client):
                tickets.append(following)

    async def _play_in_asyncio(self, pool: ThreadPoolExecutor) -> None:
        async def play(client: int) -> None:
            while ticket := await asyncio.wrap_future(pool.submit(self._send, client)):
                await asyncio.wrap_future(ticket.announced)
                await asyncio.wrap_future(pool.submit(self._receive, ticket))

        await asyncio.gather(*map(play, range(self.load.clients)))

    def run(self) -> None:
        if self.load.producer:
            for ticket in list(iter(lambda: self._send(0), None)):
                self._receive(ticket)
            return
        with ThreadPoolExecutor(self.threads) as pool:
            if self.load.asyncio:
                asyncio.run(self._play_in_asyncio(pool))
            else:
                shares = [range(first, self.load.clients, self.threads) for first in range(self.threads)]
                list(pool.map(self._play, shares))


def _keep_busy() -> None:
    while True:
        burn_a_millisecond()
        time.sleep(0)


def drive(peer: Peer, load: Workload, seconds: float, client_threads: int) -> Figures:
    _Clients(peer, load, Tally(count=1, first=-1), 1).run()  # Its workers may take a moment to start.
    if load.busy_host:
        threading.Thread(target=_keep_busy, daemon=True).start()
    for tally in warm_up_and_measurement(seconds):
        _Clients(peer, load, tally, client_threads).run()
    return tally.summary()
