"""The one door to the host's code: handlers, sinks, adapters, policies and providers.

Each call gets a task of its own, on the host's loop, in a copy of the context in which the coordinator was
opened. Whatever it does there, it cannot keep us from stopping. On trio that rules out any nursery of
ours, which would wait for code that ignores cancellation. So each task is alone in a nursery that a system
task holds open. A nursery costs more than a task, so one that was never cancelled is used again.
"""

import asyncio
import concurrent.futures
import contextvars
import inspect
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from threading import get_ident  # noqa: TID251
from typing import Any, TypeAlias, TypeVar

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from coordinator_storage.errors import Closed, unwrapped
from coordinator_storage.loops import Future, current_task, drop_error_of_task, is_cancellation, on_trio
from coordinator_storage.postponing import tell_to_end

from ..core.attempt import Attempt
from ..core.frames import Frame
from ..core.raised import pass_on_interrupt

T = TypeVar("T")

logger = logging.getLogger("coordinator")

LoopFor: TypeAlias = Callable[[object], asyncio.AbstractEventLoop | None]
"""Gives the asyncio loop on which a function of the host's runs, or `None` for trio."""

Body: TypeAlias = Callable[[Callable[[], object]], Awaitable[None]]
"""What a task runs. It is given the function that cancels it."""

UNPROVOKED = "it raised CancelledError, though the coordinator had not cancelled it"


@attrs.define(eq=False)
class Caller:
    """The handler or a try of a step, as the code that runs in it and in its branches knows it."""

    attempt: Attempt
    frame: Frame
    task: object
    outer: "Caller | None" = None
    has_timeout: bool = False
    """Whether it is in a step that has one."""
    drafts: tuple[str, ...] = ()
    """The steps that have emitted deltas in it."""

    def enter(self) -> None:
        self.task = current_task()

    def leave(self) -> None:
        """The task's context holds this. As a cycle, it would keep the turn until a garbage collection."""
        self.task = None

    def note_delta(self, step: str) -> None:
        if step not in self.drafts:
            self.drafts += (step,)
            if self.outer is not None:
                self.outer.note_delta(step)


current_caller: contextvars.ContextVar[Caller | None] = contextvars.ContextVar(
    "coordinator turn", default=None
)


class Callback:
    """One call of a sink, an adapter, a policy or a provider."""

    def __init__(self, tasks: "Tasks", check: Callable[[], None], may_be_plain: bool) -> None:
        self.outcome: Future[Any] = Future()
        self._tasks = tasks
        self._check = check
        self._may_be_plain = may_be_plain
        self._cancel: Callable[[], object] | None = None
        self._is_wanted = True

    async def _run(
        self, fn: Callable[..., Any], args: tuple[object, ...], cancel: Callable[[], object]
    ) -> None:
        if not self._is_wanted:
            return
        self._cancel = cancel
        _callback.set(self)
        try:
            self._check()
            result = fn(*args)
            self.outcome.set(
                result if self._may_be_plain and not inspect.isawaitable(result) else await result
            )
        except BaseException as raised:
            if is_program_ending(raised):
                raise
            if not (is_cancellation(raised) and self._tasks.is_swept and self._is_wanted):
                pass_on_interrupt(raised)
                self.outcome.fail(_as_exception(unwrapped(raised)))
        finally:
            self._cancel = None

    async def _give_up(self, fn: object, grace: float) -> None:
        self._is_wanted = False
        if self._cancel is not None:
            self._cancel()
            with trio.move_on_after(grace, shield=True):
                try:
                    await self.outcome.wait()
                except Exception:
                    logger.debug("%r ended after it was cancelled", fn, exc_info=True)
            if not self.outcome.done:
                logger.warning("%r ignores cancellation, and is left behind", fn)


_callback: contextvars.ContextVar[Callback | None] = contextvars.ContextVar(
    "coordinator callback", default=None
)


def is_program_ending(error: BaseException) -> bool:
    """Asyncio lets Ctrl-C leave the loop through whichever task it strikes. A closed task is no failure."""
    return isinstance(error, GeneratorExit) or (isinstance(error, KeyboardInterrupt) and not on_trio())


def wrong_thread() -> RuntimeError:
    return RuntimeError(
        "this coordinator belongs to the loop that opened it; from another thread, "
        "use asyncio.run_coroutine_threadsafe or trio.from_thread.run"
    )


def _as_exception(error: BaseException) -> Exception:
    if isinstance(error, Exception):
        return error
    return RuntimeError(
        UNPROVOKED if isinstance(error, asyncio.CancelledError) else f"ended by {type(error).__name__}"
    )


class Tasks:
    """Make it in a trio task, in the host's context. It outlives a reopening of the journal."""

    def __init__(self, loop_for: LoopFor, grace: float, spare_nurseries: int) -> None:
        self.is_swept = False
        """Whether the program has cancelled every asyncio task, as `asyncio.run` does at its end."""
        self.context = contextvars.copy_context()
        self._loop_for = loop_for
        self._grace = grace
        self._thread_id = get_ident()
        self._token = trio.lowlevel.current_trio_token()
        self._most_spare = spare_nurseries
        self._spare: list[trio.Nursery] = []
        self._on_asyncio: set[object] = set()
        """The loop itself holds a task only weakly."""

    def note_sweep(self) -> None:
        self.is_swept = True

    def allow_for_stop(self, attempt: Attempt) -> None:
        """A stop cancels the handler, which then awaits none of its tasks. So their errors are expected."""
        if attempt.cancel_reason == "stopping" and self.is_own_thread:
            drop_error_of_task()

    def close(self) -> None:
        self._most_spare = 0
        while self._spare:
            self._spare.pop().cancel_scope.cancel()

    # Starting

    def start(self, fn: object, body: Body) -> None:
        """Run `body`, which will call the host's `fn`, in a new task on the loop of that."""
        if (loop := self._loop_for(fn)) is not None:
            task = loop.create_task(
                self._run_on_asyncio(body), name="coordinator", context=self.context.copy()
            )
            self._on_asyncio.add(task)
            return
        while self._spare:
            if not (nursery := self._spare.pop()).cancel_scope.cancel_called:
                self.context.run(self._start_in, nursery, body)
                return
        trio.lowlevel.spawn_system_task(self._hold_nursery, body, context=self.context.copy())

    async def _run_on_asyncio(self, body: Body) -> None:
        if on_trio():  # An eager task factory has started it in our task, where libraries would see trio.
            await asyncio.sleep(0)
        task: Any = asyncio.current_task()
        try:
            await body(partial(tell_to_end, task))
        finally:
            self._on_asyncio.discard(task)

    def _start_in(self, nursery: trio.Nursery, body: Body) -> None:
        nursery.start_soon(self._run_on_trio, nursery, body, name="coordinator")

    @enable_ki_protection
    async def _run_on_trio(self, nursery: trio.Nursery, body: Body) -> None:
        scope = nursery.cancel_scope
        try:
            await body(scope.cancel)
        except BaseException:
            scope.cancel()
            raise
        if len(self._spare) < self._most_spare:
            self._spare.append(nursery)
        else:
            scope.cancel()

    async def _hold_nursery(self, body: Body) -> None:
        try:
            async with trio.open_nursery() as nursery:
                self._start_in(nursery, body)
                del body
                await trio.lowlevel.wait_task_rescheduled(_let_go)
        except* Exception:
            logger.warning("a handler or a callback left a cancel scope or a nursery open", exc_info=True)

    # Calling

    async def call(
        self,
        check: Callable[[], None],
        seconds: float,
        fn: Callable[..., Any],
        *args: object,
        may_be_plain: bool,
    ) -> Any:
        """In a trio task, await `fn(*args)`, straight after `check()`. Raises `TooSlowError` after `seconds`.

        If that or a cancellation cuts it short, `fn` is cancelled, and left behind once its grace is over.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        callback = Callback(self, check, may_be_plain)
        self.start(fn, lambda cancel: callback._run(fn, args, cancel))
        try:
            with trio.fail_after(seconds):
                return await callback.outcome.wait()
        finally:
            await callback._give_up(fn, self._grace)

    def current_callback(self) -> Callback | None:
        """The callback that the caller is part of, if we are waiting for one."""
        callback = _callback.get()
        return callback if callback and callback._tasks is self and not callback.outcome.done else None

    # Other threads

    @property
    def is_own_thread(self) -> bool:
        return get_ident() == self._thread_id

    def call_soon(self, fn: Callable[[], object]) -> None:
        """From another thread: have the host's loop call `fn`. Raises `Closed` if that has ended."""
        loop = self._loop_for(None)
        try:
            (loop.call_soon_threadsafe if loop else self._token.run_sync_soon)(fn)
        except RuntimeError:
            raise Closed("the coordinator's loop has ended") from None

    def call_from_any_thread(self, fn: Callable[[], T]) -> T:
        answer: concurrent.futures.Future[T] = concurrent.futures.Future()

        def run() -> None:
            try:
                answer.set_result(fn())
            except Exception as error:
                answer.set_exception(error)

        if not self.is_own_thread and self._loop_for(None) is not None:
            with suppress(Closed):
                self.call_soon(run)
                return answer.result()
        return fn()


def _let_go(_: object) -> trio.lowlevel.Abort:
    return trio.lowlevel.Abort.SUCCEEDED
