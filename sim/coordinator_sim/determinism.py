"""Everything process-wide that a seed must fix, set for one run and put back after it.

This is the only module that touches trio's private names.
"""

import gc
import math
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import apsw
import trio
from trio._core import _run

from .clock import Clock, Stalled

_THROWS_TO_UNWIND = 100


def stream(seed: int, concern: str) -> random.Random:
    """Each concern draws from a stream of its own, so that one more draw in it shifts no other."""
    return random.Random(f"{seed}:{concern}")


def log_uniform(source: random.Random, low: float, high: float) -> float:
    """A number that is as likely to be of one order of magnitude as of another."""
    return low * math.pow(high / low, source.random())


class _Entropy(apsw.VFS):
    def __init__(self, source: random.Random) -> None:
        super().__init__("coordinator-sim-entropy", "", makedefault=True)
        self._source = source

    def xRandomness(self, numbytes: int) -> bytes:
        return self._source.randbytes(numbytes)


def _seed_sqlite(source: random.Random) -> None:
    """SQLite salts its WAL from a generator that it seeds, after a reset, from the default VFS."""
    default = apsw.vfs_names()[0]
    entropy = _Entropy(source)
    try:
        apsw.randomness(0)
        apsw.randomness(1)
    finally:
        entropy.unregister()
        apsw.set_default_vfs(default)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    scheduling = {"_ALLOW_DETERMINISTIC_SCHEDULING": True, "_r": stream(seed, "scheduler")}
    usual_scheduling = {name: getattr(_run, name) for name in scheduling}
    usual_random, was_collecting = random.getstate(), gc.isenabled()
    vars(_run).update(scheduling)
    random.seed(f"{seed}:handlers")
    _seed_sqlite(stream(seed, "sqlite"))
    gc.disable()  # When the collector runs depends on all that the process did before.
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()
        apsw.randomness(0)
        random.setstate(usual_random)
        vars(_run).update(usual_scheduling)


def run_repeatably(
    main: Callable[[], Awaitable[None]],
    seed: int,
    clock: Clock,
    on_breakdown: Callable[[BaseException], None],
) -> None:
    """Run `main` under trio, the same way each time.

    If it stalls or a system task raises, say so, and then abandon the tasks that are left.
    """
    tasks: list[set[trio.lowlevel.Task]] = []

    async def keep_tasks_and_run() -> None:
        tasks.append(_run.GLOBAL_RUN_CONTEXT.runner.tasks)
        await main()

    with _seeded(seed):
        try:
            trio.run(keep_tasks_and_run, clock=clock)
        except trio.TrioInternalError as error:
            on_breakdown(error.__cause__ or error)
            for task in list(tasks[0]):
                _unwind(task)


def _unwind(task: trio.lowlevel.Task) -> None:
    """Left to the collector, an abandoned task would unwind in the middle of some later run."""
    for nursery in task.child_nurseries:
        nursery._children.clear()
    with suppress(Exception, Stalled, BaseExceptionGroup):
        for _ in range(_THROWS_TO_UNWIND):
            task.context.run(task.coro.throw, Stalled())
