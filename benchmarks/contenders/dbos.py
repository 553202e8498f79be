"""DBOS: a workflow for each message, on a queue with one partition for each session."""

import sqlite3
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import sqlalchemy
from dbos import DBOS, SetEnqueueOptions, SetWorkflowID

from ..trial import Figures
from ..workloads import WORKLOADS, Workload
from .durability import postgres_durability, sqlite_durability
from .peers import announce, drive

_numbers: dict[str, int] = {}
"""The number of each running workflow's turn, by the workflow's id."""


@DBOS.step()
def same(text: str) -> str:
    return text


@DBOS.workflow()
def echo(number: int, text: str, steps: int) -> str:
    for _ in range(steps):
        text = same(text)
    _numbers[DBOS.workflow_id] = number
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
        self._store_outcome = self.dbos._sys_db.update_workflow_outcome
        self.dbos._sys_db.update_workflow_outcome = self._store_and_announce
        self._queue = DBOS.register_queue(
            "sessions", partition_concurrency=1, worker_concurrency=workers, polling_interval_sec=poll_seconds
        )

    def _store_and_announce(self, workflow_id: str, *arguments: Any, **options: Any) -> bool:
        """DBOS has no signal for this. One from within the workflow would leave its client to poll."""
        is_stored = self._store_outcome(workflow_id, *arguments, **options)
        announce(_numbers.pop(workflow_id))
        return is_stored

    def send(self, number: int, session: str, body: str) -> Callable[[], Any]:
        key = SetWorkflowID(f"key-{number}") if self._load.keys else nullcontext()
        with key, SetEnqueueOptions(queue_partition_key=session):
            return self._queue.enqueue(echo, number, body, self._load.steps).get_result

    def count_results(self) -> int:
        workflows = DBOS.list_workflows(status="SUCCESS", load_input=False, load_output=False)
        if not self._load.steps:
            return len(workflows)
        return sum(len(DBOS.list_workflow_steps(workflow.workflow_id)) for workflow in workflows)


def measure(
    folder: Path,
    workload: str,
    seconds: float,
    turns_each: int,
    client_threads: int,
    workers: int | None,
    poll_seconds: float,
    database: str | None = None,
) -> Figures:
    load = WORKLOADS[workload]
    peer = _Dbos(database or f"sqlite:///{folder}/dbos.db", load, workers, poll_seconds)
    figures = drive(peer, load, seconds, turns_each, client_threads)
    read_durability = postgres_durability if database else sqlite_durability
    return {**figures, "durability": read_durability(peer.dbos._sys_db.engine.raw_connection())}
