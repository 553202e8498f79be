"""One opening of the journal: its actors, its timers and its features. A failed commit throws it all away.

The engine is all that a feature may touch. To change a session, a feature has the engine `call` a command
there, or takes part in the session's own transactions through `Hooks`. Rows that belong to no session it
changes through the journal.
"""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Generator, Hashable, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias, TypeVar, overload

import trio
from trio.lowlevel import enable_ki_protection

from coordinator_storage.errors import CoordinatorError
from coordinator_storage.journal import Journal, Transaction
from coordinator_storage.loops import Future, checkpoint_if_cancelled, for_each
from coordinator_storage.submissions.sequence import Sequence
from coordinator_storage.submissions.tables import waiting_since
from coordinator_storage.values import Json

from ..core.attempt import Attempt
from ..core.commands import Command, Reading
from ..core.scheduler import Scheduler
from ..core.session import Hooks, SessionState, Shared
from ..core.subscribers import Subscribers
from ..core.timers import Timers, backoff
from ..core.work import Interruptions, Work
from ..measures import Measures
from ..records import Count, Reset
from ..settings import Settings
from .actor import Actors
from .tasks import Callback, Caller, Tasks, current_caller

T = TypeVar("T")
F = TypeVar("F", bound="Feature")

logger = logging.getLogger("coordinator")

Job: TypeAlias = Callable[[], Awaitable[object]]
Deliverer: TypeAlias = Callable[[Json], Awaitable[object]]

_REMIND_AGAIN_SECONDS = 5.0
_HEALTHY_AFTER_SECONDS = 60.0


class Feature(Hooks):
    """A part of the coordinator that the core knows nothing of. It overrides what it needs."""

    def deliverers(self) -> Mapping[str, Deliverer]:
        """For each kind of its outbox items, what delivers one, given its body. That may run twice."""
        return {}

    async def recover(self) -> None:
        """Called at each opening, in the order of the features, before any session runs."""

    def workers(self) -> Mapping[str, Job]:
        """Its background tasks, by name. Each is restarted if it fails."""
        return {}

    def is_idle(self) -> bool:
        """For `wait_idle`. When this or `is_working` may have changed, notify `engine.work.lessened`."""
        return True

    def is_working(self) -> bool:
        """Say whether a drain should wait for it."""
        return False


class Engine:
    """`make_features` may keep the engine, and read its public fields, but not yet call it."""

    def __init__(
        self,
        journal: Journal,
        sequence: Sequence,
        nursery: trio.Nursery,
        *,
        settings: Settings,
        owner_id: str,
        new_attempt_id: Callable[[], str],
        tasks: Tasks,
        subscribers: Subscribers,
        interruptions: Interruptions,
        counts: Counter[Count],
        measures: Measures,
        make_features: Callable[["Engine"], Iterable[Feature]],
        start_turn: Callable[["Engine", Attempt], None],
    ) -> None:
        self.journal = journal
        self.environment = journal.environment
        self.settings = settings
        self.sequence = sequence
        self.timers = Timers(self.environment, trio.lowlevel.current_clock().current_time)
        self.work = Work()
        self.tasks = tasks
        self.subscribers = subscribers
        self.measures = measures
        self._nursery = nursery
        self._start_turn = start_turn
        self.scheduler = Scheduler(settings, self.wake, self.timers.now)
        self._workers: list[trio.CancelScope] = []
        self._stoppers: set[Attempt | Callback] = set()
        self._features = {type(feature): feature for feature in make_features(self)}
        self._shared = Shared(
            settings=settings,
            environment=self.environment,
            owner_id=owner_id,
            new_attempt_id=new_attempt_id,
            is_sole_owner=journal.backend.predecessor_is_gone,
            sequence=sequence,
            scheduler=self.scheduler,
            timers=self.timers,
            work=self.work,
            interruptions=interruptions,
            subscribers=subscribers,
            counts=counts,
            measures=measures,
            hooks=tuple(self.features),
            effects=self,
        )
        self._actors = Actors(self._shared, journal, nursery)

    @property
    def features(self) -> Iterable[Feature]:
        return self._features.values()

    def feature(self, kind: type[F]) -> F:
        feature: Any = self._features[kind]
        found: F = feature
        return found

    def count(self, what: Count) -> None:
        self._shared.counts[what] += 1

    @property
    def actor_count(self) -> int:
        return len(self._actors)

    # Commands

    def post(self, key: str, command: Command, /, *args: object) -> None:
        """Have that session run `command(session, tx, *args)`, and wait for nothing."""
        self._actors.deliver(key, (command, args, None))

    def request(self, key: str, command: Command, /, *args: object) -> Future[Any]:
        """Like `post`. The answer or the refusal comes once all that it could reveal is durable."""
        self.journal.check()
        answer: Future[Any] = Future()
        self._actors.deliver(key, (command, args, answer))
        return answer

    @overload
    async def call(self, key: str, command: Callable[..., Reading[T]], /, *args: object) -> T: ...
    @overload
    async def call(self, key: str, command: Callable[..., T], /, *args: object) -> T: ...
    async def call(self, key: str, command: Command, /, *args: object) -> Any:
        """`request`, and wait."""
        await checkpoint_if_cancelled()
        return await self.request(key, command, *args).wait()

    def wake(self, key: str, /) -> None:
        self._actors.deliver(key)

    def remind(
        self,
        timer: Hashable,
        seconds: float,
        key: str,
        command: Command,
        /,
        *args: object,
        due_at: int | None = None,
    ) -> None:
        """`post` later, and again until the command has run: a fault in the actor must not lose it."""
        self.timers.set(timer, seconds, partial(self._fire, timer, key, command, args), due_at)

    def _fire(self, timer: Hashable, key: str, command: Command, args: tuple[object, ...]) -> None:
        self.remind(timer, _REMIND_AGAIN_SECONDS, key, command, *args)
        again = self.timers.callback_of(timer)

        def run(session: SessionState, tx: Transaction) -> Reading[None]:
            if isinstance(reading := command(session, tx, *args), Generator):
                yield from reading
            if self.timers.callback_of(timer) is again:
                self.timers.cancel(timer)

        self.post(key, run)

    # Tasks

    def launch(self, attempt: Attempt, /) -> None:
        row = attempt.row
        if attempt.number > 1:
            reset = Reset(submission_id=row.submission_id, step=None, session_key=row.session_key)
            self.subscribers.publish_live(attempt.input.agent, reset)
        else:
            self.measures.agents[attempt.input.agent].queue.observe(
                ((row.started_at or 0) - waiting_since(row)) / 1000
            )
        self._shared.counts["turns"] += 1
        logger.debug(
            "attempt %s at submission %r starts in session %r",
            attempt.number,
            row.submission_id,
            row.session_key,
        )
        self._start_turn(self, attempt)

    async def call_host(
        self,
        seconds: float,
        fn: Callable[..., Any],
        *args: object,
        may_be_plain: bool = False,
        on_start: Callable[[], object] | None = None,
    ) -> Any:
        """Await a function of the host's, for at most `seconds`, unless ownership may have lapsed."""

        def check() -> None:
            self.journal.check_ownership()
            if on_start is not None:
                on_start()

        try:
            return await self.tasks.call(check, seconds, fn, *args, may_be_plain=may_be_plain)
        finally:
            if self._stoppers:
                self.work.lessened.notify()

    def current_caller(self) -> Caller | None:
        """The caller, if it is part of a live turn of this engine."""
        caller = current_caller.get()
        if caller is None or caller.attempt.is_fenced or caller.attempt not in self.work.attempts:
            return None
        return caller

    def start_soon(self, job: Job) -> None:
        """Run it in a trio task. An error that is not a failed journal's doing ends this opening."""
        self._nursery.start_soon(self._run, job)

    @enable_ki_protection
    async def _run(self, job: Job) -> None:
        try:
            await job()
        except CoordinatorError:
            if self.journal.failure is None:
                raise

    def start_at(self, timer: Hashable, at_ms: int, since_ms: int, job: Job) -> None:
        """`start_soon` at the end of a term that began at `since_ms`, unless the timer is cancelled."""
        self.timers.set(
            timer, self.timers.seconds_until(at_ms, since_ms), partial(self.start_soon, job), at_ms
        )

    def supervise(self, name: str, job: Job, scope: trio.CancelScope | None = None) -> None:
        self._nursery.start_soon(self._supervise, name, job, scope or trio.CancelScope(), name=name)

    @enable_ki_protection
    async def _supervise(self, name: str, job: Job, scope: trio.CancelScope) -> None:
        failures = 0
        with scope:
            while True:
                started_at = trio.current_time()
                try:
                    await job()
                except* Exception:
                    if self.journal.failure is None:
                        logger.exception("the background task %r failed, and restarts", name)
                if self.journal.failure is not None:
                    return
                self.count("restarts")
                failures = 1 if trio.current_time() - started_at > _HEALTHY_AFTER_SECONDS else failures + 1
                await trio.sleep(backoff(self.environment, failures, 0.01, 5.0))

    # From its start to its end

    def start(self, session_keys: Iterable[str]) -> None:
        """Once all has been recovered: wake those sessions, and start the features' workers."""
        self.start_soon(partial(for_each, session_keys, self._wake_if_open))
        for feature in self.features:
            for name, job in feature.workers().items():
                self._workers.append(trio.CancelScope())
                self.supervise(name, job, self._workers[-1])

    def _wake_if_open(self, key: str) -> None:
        if self.scheduler.is_open:
            self.wake(key)

    def is_idle(self) -> bool:
        return not self.work.busy and all(feature.is_idle() for feature in self.features)

    def _is_working(self) -> bool:
        return bool(self.work.leased or self.scheduler.used or any(it.is_working() for it in self.features))

    def start_no_more_turns(self) -> None:
        self.scheduler.close()

    async def drain(self) -> None:
        """Return once the turns that run, and the deliveries that can, are done."""
        while True:
            while self._is_working():
                await self.work.lessened.wait()
            await self.journal.flush()
            if not self._is_working():
                return

    def spare(self, stopper: Attempt | Callback) -> None:
        """It has asked for the stop. Were it cut off, it would run again, and stop the next open too."""
        self._stoppers.add(stopper)

    def _is_at_work(self, stopper: Attempt | Callback) -> bool:
        if isinstance(stopper, Callback):
            return not stopper.outcome.done
        return not stopper.is_fenced and stopper.row.session_key in self.work.leased

    async def stop(self) -> None:
        """Cut off the turns that are left, and store that each was stopped."""
        await for_each([it for it in self.work.attempts if it not in self._stoppers], Attempt.stop)
        with trio.move_on_after(self.settings.cancel_grace):
            while any(map(self._is_at_work, self._stoppers)):
                await self.work.lessened.wait()
        for scope in self._workers:
            scope.cancel()
        await for_each(list(self.work.attempts), Attempt.stop)
        while self.work.attempts:
            await self.work.lessened.wait()
        await self.journal.flush()

    async def abandon(self) -> None:
        """The journal has failed. An attempt with no write in the failed batch did not cause that."""
        failed = self.journal.committing.number if self.journal.committing else None
        attempts = list(self.work.attempts)
        for attempt in attempts:
            if not attempt.wrote_to(failed):
                self._shared.interruptions.note_blameless(attempt)
            attempt.fence()
        await for_each(attempts, Attempt.abandon)

    async def close(self, error: CoordinatorError) -> None:
        """Refuse all that waits. No two attempts in one session may overlap, across a reopening too."""
        self._actors.refuse_all(error)
        attempts = list(self.work.attempts)
        for attempt in attempts:
            attempt.abandon()
        self.work.lessened.notify()
        with trio.move_on_after(self.settings.cancel_grace):
            for attempt in attempts:
                while attempt.is_alive:
                    await self.work.lessened.wait()
        for attempt in attempts:
            attempt.release_waiters()
