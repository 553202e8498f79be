"""The coordinator, with its default settings."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter

import apsw
import trio

from coordinator import Agent, Coordinator, Turn, aio, open_coordinator
from coordinator.cli.bench.echo import echo, run_client
from coordinator.cli.bench.tally import Tally, body_of

from ..machine import resident_mib
from ..trial import Figures
from ..workloads import WORKLOADS, Workload, warm_up_and_measurement
from .durability import postgres_durability, sqlite_durability

Job = Callable[[], Awaitable[None]]


def measure(
    folder: Path,
    workload: str,
    seconds: float,
    turns_each: int = 1,
    database: str | None = None,
    ids: Sequence[str] = (),
) -> Figures:
    """`database` and the sessions' `ids` default to new ones."""
    load = WORKLOADS[workload]
    ids = ids or [str(number) for number in range(load.sessions)]
    tallies = warm_up_and_measurement(load, seconds, turns_each)
    run = partial(_run, load, database or str(folder / "ours.db"), ids, tallies)
    return asyncio.run(run()) if load.asyncio else trio.run(run)


async def _run(load: Workload, database: str, ids: Sequence[str], tallies: Sequence[Tally]) -> Figures:
    opener = aio.open_coordinator if load.asyncio else open_coordinator
    agent = Agent("echo", partial(_echo_in_steps, load.steps) if load.steps else echo)
    opening_at = perf_counter()
    async with opener(database, agents=[agent]) as hub:
        open_ms = 1000 * (perf_counter() - opening_at)
        for tally in tallies:
            commits_before = hub.statistics().commits
            jobs = _clients(hub, load, ids, tally)
            await (
                asyncio.gather(*(job() for job in jobs)) if load.asyncio else _gather(jobs, load.busy_host)
            )
        return {
            **tally.summary(),
            "commits_per_turn": (hub.statistics().commits - commits_before) / tally.taken,
            "open_ms": open_ms,
            "resident_mib": resident_mib(),
            "durability": _durability(database),
        }


async def _same(text: str) -> str:
    return text


async def _echo_in_steps(steps: int, turn: Turn) -> str:
    text = turn.message.body
    for _ in range(steps):
        text = await turn.step("same", _same, text)
    return text


def _clients(hub: Coordinator, load: Workload, ids: Sequence[str], tally: Tally) -> list[Job]:
    if load.producer:
        return [partial(_produce, hub, load, ids, tally)]
    sessions = [hub.session("echo", ids[number % len(ids)]) for number in range(load.clients)]
    return [partial(run_client, hub, session, tally, load.payload_bytes, load.keys) for session in sessions]


async def _produce(hub: Coordinator, load: Workload, ids: Sequence[str], tally: Tally) -> None:
    sent = []
    for number in iter(tally.take, None):
        body, sent_at = body_of(number, load.payload_bytes), perf_counter()
        sent.append((sent_at, body, await hub.session("echo", ids[number % len(ids)]).send(body, join=False)))
    for sent_at, body, receipt in sent:
        tally.record(sent_at, body, (await hub.wait(receipt.submission_id)).result)


async def _gather(jobs: list[Job], busy_host: bool) -> None:
    async with trio.open_nursery() as host:
        if busy_host:
            host.start_soon(_keep_busy)
        async with trio.open_nursery() as clients:
            for job in jobs:
                clients.start_soon(job)
        host.cancel_scope.cancel()


async def _keep_busy() -> None:
    while True:
        until = perf_counter() + 0.001
        while perf_counter() < until:
            pass
        await trio.lowlevel.checkpoint()


def _durability(database: str) -> Figures:
    if database.startswith("postgresql://"):
        import psycopg

        with psycopg.connect(database) as connection:
            return postgres_durability(connection)
    (writer,) = (connection for connection in apsw.connections() if not connection.readonly("main"))
    return sqlite_durability(writer)
