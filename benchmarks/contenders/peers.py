"""Clients for the peers, whose calls block.

Both peers wait for a result by polling the database, and a hundred polling threads would slow
them down. So a few threads play all of the clients, and a client asks for its result only once
the peer has announced, in memory, that it is stored. Results are read in the order that they are
announced, so that a slow turn holds back no other client.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from time import perf_counter
from typing import Any, Protocol

import attrs

from coordinator.cli.bench.tally import Tally, body_of

from ..probes.checks import require
from ..trial import Figures
from ..workloads import Workload, warm_up_and_measurement

_inboxes: dict[int, SimpleQueue[int]] = {}
"""For each turn in flight, where its client's thread hears that it has ended."""


def announce(number: int) -> None:
    _inboxes.pop(number).put(number)


class Peer(Protocol):
    def send(self, number: int, session: str, body: str) -> Callable[[], Any]:
        """Enqueue durably, and return the function that reads the stored result."""

    def count_results(self) -> int:
        """How many results the database holds: one for each step, or for each turn that has none."""


@attrs.frozen
class _Ticket:
    client: int
    body: str
    sent_at: float
    read_result: Callable[[], Any]


@attrs.frozen
class _Clients:
    peer: Peer
    load: Workload
    tally: Tally
    _lock: threading.Lock = attrs.field(factory=threading.Lock)

    def _play(self, clients: range) -> None:
        inbox: SimpleQueue[int] = SimpleQueue()
        tickets: dict[int, _Ticket] = {}

        def send(client: int) -> bool:
            with self._lock:
                number = self.tally.take()
            if number is None:
                return False
            body, sent_at = body_of(number, self.load.payload_bytes), perf_counter()
            session = (number if self.load.producer else client) % self.load.sessions
            _inboxes[number] = inbox
            tickets[number] = _Ticket(client, body, sent_at, self.peer.send(number, str(session), body))
            return True

        for client in clients:
            while send(client) and self.load.producer:
                pass
        while tickets:
            ticket = tickets.pop(inbox.get())
            self.tally.record(ticket.sent_at, ticket.body, ticket.read_result())
            send(ticket.client)

    def run(self, threads: int) -> None:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(self._play, (range(first, self.load.clients, threads) for first in range(threads))))


def drive(peer: Peer, load: Workload, seconds: float, turns_each: int, client_threads: int) -> Figures:
    # A lone turn goes first, since a peer's workers may take a moment to start.
    tallies = (Tally(count=1, first=-1), *warm_up_and_measurement(load, seconds, turns_each))
    for tally in tallies:
        _Clients(peer, load, tally).run(client_threads)
    turns = sum(tally.taken for tally in tallies)
    require(peer.count_results(), turns * max(1, load.steps), "the results that the peer stored")
    return tallies[-1].summary()
