"""The root supervisor: one engine after another, until it is told to stop.

After a failed commit nobody knows what the disk holds. So the root drops the engine, with all its memory,
reopens with backoff, and recovers, exactly as a new process would. It keeps only what the host can still
hold on to: the subscribers, the counts, and the host's tasks.

Trio shields a system task from Ctrl-C, but not its children. So each task that we start in a nursery
has `enable_ki_protection`, and the interrupt goes to the host.
"""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any, get_args

import trio

from coordinator_storage.environment import Environment
from coordinator_storage.errors import Closed, CoordinatorError, Locked, Unavailable, first_leaf
from coordinator_storage.journal import Backend, Batch, Journal, Lookup
from coordinator_storage.journal.backend import Lost
from coordinator_storage.loops import Future, Signal, checkpoint
from coordinator_storage.sessions.tables import HISTORY
from coordinator_storage.submissions.inputs import split_session_key
from coordinator_storage.submissions.sequence import Sequence
from coordinator_storage.values import digest

from ..actors.engine import Engine, Feature
from ..actors.tasks import Tasks, wrong_thread
from ..core.attempt import Attempt
from ..core.subscribers import Subscribers
from ..core.timers import backoff
from ..core.work import Interruptions
from ..measures import Measures
from ..records import Count
from ..settings import Settings
from .reconciler import recover

logger = logging.getLogger("coordinator")

_HEALTHY_AFTER_SECONDS = 10.0
_OWNER_ID_DIGITS = 12
"""Every turn stores it twice, so it has only as many digits as tell a few owners apart."""
_STOP_MARGIN_SECONDS = 60.0
_STANDBY_POLL_SECONDS = 0.1


def _closed() -> Closed:
    return Closed("the coordinator has stopped; use it inside its `async with` block")


class Root:
    def __init__(self, settings: Settings, backend: Backend, environment: Environment, tasks: Tasks) -> None:
        self.settings = settings
        self.environment = environment
        self.tasks = tasks
        self.subscribers = Subscribers()
        self.measures = Measures(settings.agents)
        self.engine: Engine | None = None
        """Set from the end of a recovery until the engine is dropped."""
        self.is_lost = self.is_deposed = False
        self._backend = backend
        self._counts: Counter[Count] = Counter()
        self._interruptions = Interruptions()
        self._opened: Future[None] = Future()
        self._stopping = trio.Event()
        self._is_closed = False
        self._changed = Signal()
        self._drain = trio.CancelScope()
        self._reopening = trio.CancelScope()
        self._last_reads: dict[Callable[[Journal], Awaitable[None]], None] = {}
        self._trouble = ""
        self._doubtful: Batch | None = None
        """The batch whose commit failed. It may be on the disk all the same."""

    # For the hub

    def check_thread(self) -> None:
        if not (self.tasks.is_own_thread or self._is_closed):
            raise wrong_thread()

    def check_not_lost(self) -> None:
        if self.is_lost:
            raise Unavailable(self._trouble)

    def current(self) -> Engine:
        self.check_thread()
        if (engine := self.engine) is not None and engine.journal.failure is None:
            return engine
        self.check_not_lost()
        if self._stopping.is_set():
            raise _closed()
        trouble = engine.journal.failure if engine else self._trouble
        raise Unavailable(f"the database is reopening after a failure ({trouble})")

    async def journal(self) -> Journal:
        await checkpoint()
        return self.current().journal

    async def available(self) -> Engine:
        """Like `current`, but it waits through a reopening."""
        while True:
            try:
                return self.current()
            except Unavailable:
                self.check_not_lost()
                await self._changed.wait()

    def counts(self) -> dict[str, int]:
        counts = {name: self._counts[name] for name in get_args(Count)}
        counts["commits"] += self.engine.journal.commits if self.engine else 0
        return counts

    @contextmanager
    def before_closing(self, read: Callable[[Journal], Awaitable[None]]) -> Iterator[None]:
        """If the coordinator stops during the block, `read` is awaited after its last commit."""
        self._last_reads[read] = None
        try:
            yield
        finally:
            del self._last_reads[read]

    def request_stop(self, *, drain: bool = True) -> None:
        if not self._stopping.is_set():
            self._stopping.set()
            self._drain.deadline = trio.current_time() + self.settings.drain
            if self.engine is None:
                self._reopening.cancel()
            else:
                self.engine.start_no_more_turns()
        if not drain:
            self._drain.cancel()

    def stop_for_sweep(self) -> None:
        """Every asyncio task is being cancelled. No handler may take that for a cancellation of its own."""
        self.tasks.note_sweep()
        self.request_stop(drain=False)
        for attempt in list(self.engine.work.attempts) if self.engine else ():
            attempt.stop()

    async def wait_opened(self) -> None:
        await self._opened.wait()

    async def wait_closed(self, *, shield: bool = False) -> None:
        while not self._is_closed:
            await self._changed.wait(shield=shield)

    # The task

    async def run(
        self,
        make_features: Callable[[Engine], Iterable[Feature]],
        start_turn: Callable[[Engine, Attempt], None],
        may_stand_by: bool,
    ) -> None:
        """If another owner takes over, it stands by to take the database back, or else ends."""
        owner_id, attempts = digest(self.environment.new_id())[:_OWNER_ID_DIGITS], count(1)
        make_engine = partial(
            Engine,
            settings=self.settings,
            owner_id=owner_id,
            new_attempt_id=lambda: f"{owner_id}{next(attempts):08x}",
            tasks=self.tasks,
            subscribers=self.subscribers,
            interruptions=self._interruptions,
            counts=self._counts,
            measures=self.measures,
            make_features=make_features,
            start_turn=start_turn,
        )
        failures, is_standing_by = 0, False
        try:
            while not self._stopping.is_set():
                started_at = trio.current_time()
                with trio.CancelScope() as self._reopening:
                    if is_standing_by:
                        await trio.sleep(_STANDBY_POLL_SECONDS)
                    elif failures:
                        await trio.sleep(backoff(self.environment, failures, 0.05, 5.0))
                    error = await self._open_once(make_engine)
                    if not self._opened.done:
                        self._opened.fail(error)
                        return
                    self._trouble = str(error)
                    if isinstance(error, Lost):
                        logger.error("the coordinator has stopped for good: %s", error)
                        self.is_lost = True
                        return
                    if isinstance(error, Locked) and not may_stand_by:
                        self.is_lost = self.is_deposed = True
                        return
                    was_standing_by, is_standing_by = is_standing_by, isinstance(error, Locked)
                    if is_standing_by:
                        if not was_standing_by:
                            logger.warning("another owner has taken over, so this one stands by: %s", error)
                        continue
                    if not self._stopping.is_set():
                        logger.error("the database failed, and reopens: %s", error)
                        self._counts["restarts"] += 1
                failures = 1 if trio.current_time() - started_at > _HEALTHY_AFTER_SECONDS else failures + 1
        finally:
            self._stopping.set()
            self._is_closed = True
            self._opened.fail(_closed())
            self.subscribers.close()
            self.tasks.close()
            self._changed.notify()

    async def _open_once(
        self, make_engine: Callable[[Journal, Sequence, trio.Nursery], Engine]
    ) -> BaseException:
        """Run one engine, and return what ended it."""
        journal = Journal(self._backend, self.environment, self.measures.commit.observe)
        engine = cause = None
        try:
            await self._backend.connect()
            await self._publish_survivors(journal)
            sequence = await Sequence.load(journal)
            async with trio.open_nursery() as nursery:
                engine = make_engine(journal, sequence, nursery)
                nursery.start_soon(self._serve, engine)
                await journal.run()
                await engine.abandon()
                nursery.cancel_scope.cancel()
        except* Exception as errors:  # They may share a group with a cancellation.
            if not isinstance(journal.failure, Unavailable):
                cause = self._cause(errors)
        finally:
            await self._drop(journal, engine)
        return cause or journal.failure or _closed()

    @staticmethod
    def _cause(error: BaseException) -> BaseException:
        error = first_leaf(error)
        if not isinstance(error, CoordinatorError):
            logger.error("the coordinator failed", exc_info=error)
        return error

    @trio.lowlevel.enable_ki_protection
    async def _serve(self, engine: Engine) -> None:
        await recover(engine, self._interruptions)
        if self._opened.done:
            self.environment.reached("journal.reopened")
        self.engine = engine
        self._opened.set()
        self._changed.notify()
        await self._stopping.wait()
        engine.start_no_more_turns()
        with trio.CancelScope(deadline=self._drain.deadline) as drain:
            if self._drain.cancel_called:
                drain.cancel()
            self._drain = drain
            await engine.drain()
        with trio.move_on_after(self.settings.cancel_grace + _STOP_MARGIN_SECONDS):
            await engine.stop()
            for read in list(self._last_reads):
                await read(engine.journal)
        engine.journal.fail(_closed())

    async def _drop(self, journal: Journal, engine: Engine | None) -> None:
        self.engine = None
        self._trouble = str(journal.failure)
        journal.fail(_closed())
        self._doubtful = journal.committing or self._doubtful
        self._counts["commits"] += journal.commits
        self.subscribers.wake_waiters()
        with trio.CancelScope(shield=True):
            if engine is not None:
                await engine.close(journal.failure or _closed())
            await self._backend.disconnect()

    async def _publish_survivors(self, journal: Journal) -> None:
        """Tell watchers of the entries in a commit that was reported as failed, but was not."""
        rows = self._doubtful.rows.get(HISTORY, {}) if self._doubtful else {}
        keys: list[Any] = [key for key, row in rows.items() if row is not None]
        if keys and (await journal.read(Lookup(HISTORY, keys[0])))[0]:
            for session_key, offset in keys:
                agent, _, _ = split_session_key(session_key)
                self.subscribers.publish_entries(agent, session_key, offset - 1, offset)
        self._doubtful = None
