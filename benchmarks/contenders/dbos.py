"""DBOS: a workflow for each message, on a queue with one partition for each session."""

import sqlite3
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import sqlalchemy
from dbos import DBOS, SetEnqueueOptions, SetWorkflowID

from ..trial import Figures
from ..workloads import WORKLOADS, Workload
from .durability import postgres_durability, sqlite_durability
from .peers import announce, drive

_RESULT_POLL_SECONDS = 0.001


@DBOS.step()
def same(text: str) -> str:
    return text


@DBOS.workflow()
def echo(number: int, text: str, steps: int) -> str:
    for _ in range(steps):
        text = same(text)
    announce(number)
    return text


@sqlalchemy.event.listens_for(sqlalchemy.Engine, "connect")
def _use_wal(connection: Any, _: object) -> None:
    if isinstance(connection, sqlite3.Connection):
        connection.execute("pragma journal_mode=wal")
        connection.execute("pragma synchronous=full")


class _Dbos:
    def __init__(self, url: str, load: Workload, workers: int | None, poll_seconds: float) -> None:
        self.dbos = DBOS(
            config={"name": "bench", "system_database_url": url, "enable_otlp": False, "log_level": "ERROR"}
        )
        DBOS.launch()
        self._load = load
        self._queue = DBOS.register_queue(
            "sessions", partition_concurrency=1, worker_concurrency=workers, polling_interval_sec=poll_seconds
        )

    def send(self, number: int, session: str, body: str) -> Callable[[], Any]:
        key = SetWorkflowID(f"key-{number}") if self._load.keys else nullcontext()
        with key, SetEnqueueOptions(queue_partition_key=session):
            handle = self._queue.enqueue(echo, number, body, self._load.steps)
        return partial(handle.get_result, polling_interval_sec=_RESULT_POLL_SECONDS)


def measure(
    folder: Path,
    workload: str,
    seconds: float,
    client_threads: int,
    workers: int | None,
    poll_seconds: float,
    database: str | None = None,
) -> Figures:
    load = WORKLOADS[workload]
    peer = _Dbos(database or f"sqlite:///{folder}/dbos.db", load, workers, poll_seconds)
    figures = drive(peer, load, seconds, client_threads)
    read_durability = postgres_durability if database else sqlite_durability
    return {**figures, "durability": read_durability(peer.dbos._sys_db.engine.raw_connection())}
