"""huey: a task for each message, or a pipeline of one for each step, with a consumer in this process."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from huey import Huey, PostgresHuey, SqliteHuey, signals

from ..trial import Figures
from ..workloads import WORKLOADS
from .durability import postgres_durability, sqlite_durability
from .peers import announce, drive


def echo(text: str, *, number: int | None = None) -> str:
    return text


def _announce_last_task(_: str, task: Any) -> None:
    if "number" in task.kwargs:
        announce(task.kwargs["number"])


class _Huey:
    def __init__(self, huey: Huey, steps: int, workers: int, poll_seconds: float) -> None:
        self.huey = huey
        self._steps = steps
        self._echo = self.huey.task()(echo)
        self.huey.signal(signals.SIGNAL_COMPLETE)(_announce_last_task)
        self.huey.create_consumer(
            workers=workers, periodic=False, initial_delay=poll_seconds, max_delay=poll_seconds, backoff=1
        ).start()

    def send(self, number: int, session: str, body: str) -> Callable[[], Any]:
        if self._steps:
            pipeline = self._echo.s(body)
            for _ in range(self._steps - 2):
                pipeline.then(self._echo)
            *_, result = self.huey.enqueue(pipeline.then(self._echo, number=number))
        else:
            result = self._echo(body, number=number)
        # Without `preserve`, reading a result deletes it, in one more commit.
        return partial(result.get, preserve=True)

    def count_results(self) -> int:
        return self.huey.result_count()


def measure(
    folder: Path,
    workload: str,
    seconds: float,
    turns_each: int,
    client_threads: int,
    workers: int,
    poll_seconds: float,
    database: str | None = None,
) -> Figures:
    """On Postgres its workers listen for a notification, and `poll_seconds` has no effect."""
    load = WORKLOADS[workload]
    huey = (
        PostgresHuey(dsn=database) if database else SqliteHuey(filename=str(folder / "huey.db"), fsync=True)
    )
    figures = drive(_Huey(huey, load.steps, workers, poll_seconds), load, seconds, turns_each, client_threads)
    read_durability = postgres_durability if database else sqlite_durability
    with huey.storage.db() as cursor:
        return {**figures, "durability": read_durability(cursor)}
