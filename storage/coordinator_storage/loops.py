"""Ways to wait that work in a trio task and in an asyncio task alike.

The coordinator's own tasks are trio's. Under asyncio, trio runs as a guest on the same thread, so
either side may call the other's plain functions, and only *waiting* differs. All that a host can call
waits through this module. So a call runs in its caller's task, on either loop, with no proxy between.

Trio's rule for cancellation holds on both: an operation is either cancelled or done, and its caller
learns which. On asyncio that takes `postponing.py`.
"""

import asyncio
import contextvars
import functools
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, Generic, ParamSpec, TypeVar

import sniffio
import trio
from trio.lowlevel import Abort, Task, enable_ki_protection

from . import postponing
from .errors import Closed

T = TypeVar("T")
P = ParamSpec("P")

SLICE = 32
"""How many sessions are set in motion in one pass of the loop. Each costs a few hundred microseconds."""


def on_trio() -> bool:
    """Say whether the caller is trio's, and not an asyncio task or callback."""
    return sniffio.thread_local.name == "trio"


def current_task() -> Any:
    return trio.lowlevel.current_task() if on_trio() else asyncio.current_task()


def _asyncio_task() -> asyncio.Task[Any]:
    if (task := asyncio.current_task()) is None:
        raise RuntimeError("the coordinator must be awaited in a trio task or an asyncio task")
    return task


def drop_error_of_task() -> None:
    """If the caller's task fails and nobody awaits it, keep asyncio from logging that."""
    if not on_trio() and (task := asyncio.current_task()) is not None:
        task.remove_done_callback(_retrieve_error)
        task.add_done_callback(_retrieve_error)


def _retrieve_error(task: asyncio.Task[Any]) -> None:
    if not task.cancelled():
        task.exception()


# Cancellation


def is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(is_cancellation_itself) is not None
    return is_cancellation_itself(error)


def is_cancellation_itself(error: BaseException) -> bool:
    return isinstance(error, trio.Cancelled if on_trio() else asyncio.CancelledError)


def has_deadline() -> bool:
    """Say whether a timeout is around the caller. Asyncio's own cannot be seen."""
    return on_trio() and trio.current_effective_deadline() < math.inf


# Waiting


def _keep_waiting(_: object) -> Abort:
    return Abort.FAILED


class Future(Generic[T]):
    """A result for one task. The first `set` or `fail` counts. Every turn makes several, so it is light."""

    __slots__ = ("_error", "_value", "_waiter", "done")

    def __init__(self) -> None:
        self.done = False
        self._waiter: Any = None
        self._value: T | None = None
        self._error: BaseException | None = None

    @enable_ki_protection
    def set(self, value: T | None = None) -> None:
        if not self.done:
            self.done = True
            self._value = value
            if (waiter := self._waiter) is not None:
                self._waiter = None
                if type(waiter) is Task:
                    trio.lowlevel.reschedule(waiter)
                elif not waiter.done():
                    waiter.set_result(None)

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self._error = error
            self.set()

    @enable_ki_protection
    async def wait(self, *, shield: bool = False) -> T:
        """Return the result. This is no checkpoint if the result is there already."""
        if self.done:
            pass
        elif sniffio.thread_local.name == "trio":
            self._waiter = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(_keep_waiting if shield else self._give_up)
        else:
            task, caught = _asyncio_task(), None
            requests = postponing.delivered_requests(task)
            while not self.done:
                self._waiter = task.get_loop().create_future()
                try:
                    await self._waiter
                except asyncio.CancelledError as error:
                    if not (shield or self.done):
                        raise
                    caught = postponing.prevailing(caught, error)
            if caught is not None:
                postponing.postpone(task, caught, requests)
        if self._error is not None:
            raise self._error
        return self._value  # type: ignore[return-value]

    def _give_up(self, _: object) -> Abort:
        self._waiter = None
        return Abort.SUCCEEDED


class Signal:
    """Any number of tasks wait for the next `notify`. It remembers nothing, so they wait in a loop."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: dict[Future[None], None] = {}

    def __bool__(self) -> bool:
        return bool(self._waiters)

    def notify(self) -> None:
        if self._waiters:
            waiters, self._waiters = self._waiters, {}
            for waiter in waiters:
                waiter.set()

    async def wait(self, *, shield: bool = False) -> None:
        waiter: Future[None] = Future()
        self._waiters[waiter] = None
        try:
            await waiter.wait(shield=shield)
        finally:
            self._waiters.pop(waiter, None)


def checkpoint() -> Awaitable[None]:
    """Let other tasks run, and be cancelled."""
    return trio.lowlevel.checkpoint() if on_trio() else asyncio.sleep(0)


def checkpoint_if_cancelled() -> Awaitable[None]:
    return trio.lowlevel.checkpoint_if_cancelled() if on_trio() else postponing.raise_if_due()


def shielded_checkpoint() -> Awaitable[None]:
    if on_trio():
        return trio.lowlevel.cancel_shielded_checkpoint()
    passed: Future[None] = Future()
    asyncio.get_running_loop().call_soon(passed.set)
    return passed.wait(shield=True)


def sleep(seconds: float) -> Awaitable[None]:
    return trio.sleep(seconds) if on_trio() else asyncio.sleep(seconds)


async def for_each(items: Iterable[T], act: Callable[[T], object]) -> None:
    """Work on many items, in slices, so that the host's loop keeps turning."""
    for number, item in enumerate(items, 1):
        act(item)
        if number % SLICE == 0:
            await checkpoint()


# Calling the host's functions


async def call_with_timeout(seconds: float, fn: Callable[..., Awaitable[T]], *args: object) -> T:
    if on_trio():
        with trio.move_on_after(seconds):
            return await fn(*args)
    else:
        try:
            async with asyncio.timeout(seconds) as limit:
                return await fn(*args)
        except TimeoutError:
            if not limit.expired():
                raise
    raise TimeoutError(f"it took more than {seconds} s")


def call(fn: Callable[..., Awaitable[T]], *args: object) -> Awaitable[T]:
    """Await `fn(*args)`, which cannot use up its caller's cancellation, or make one up.

    Trio sees to both. Asyncio keeps one count of cancellations for each task, which `TaskGroup` and
    `timeout` read and change. So there `fn` gets a task of its own, and a cancellation of its caller can
    only have come from outside.
    """
    return fn(*args) if on_trio() else _call_on_asyncio(fn, args)


class _Relay(asyncio.Future[None]):
    """Awaited in place of a task. It passes each cancellation on, as awaiting the task would, and keeps it.

    The task may catch it, and then it has to be raised again with the same message. An anyio scope repeats
    its cancellation on each pass of the loop, and cannot see a shield in the task. So a repeat stops here.
    """

    task: asyncio.Task[None]
    cancellation: asyncio.CancelledError | None = None

    def cancel(self, msg: object = None) -> bool:
        if self.cancellation is not None and self.cancellation.args == (msg,):
            return not self.done()
        error = asyncio.CancelledError() if msg is None else asyncio.CancelledError(msg)
        self.cancellation = postponing.prevailing(self.cancellation, error)
        return postponing.cancel(self.task, msg)

    def finish(self, _: object = None) -> None:
        if not self.done():
            self.set_result(None)


async def _call_on_asyncio(fn: Callable[..., Awaitable[T]], args: tuple[object, ...]) -> T:
    outcome: Future[T] = Future()
    relay = _Relay()

    async def run() -> None:
        try:
            outcome.set(await fn(*args))
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:  # From a task, `SystemExit` would leave the loop.
            outcome.fail(error)
        relay.finish()  # The callback would wake the caller one pass of the loop later.

    task = _asyncio_task()
    requests = postponing.delivered_requests(task)
    relay.task = task.get_loop().create_task(run(), name="coordinator step")
    relay.task.add_done_callback(relay.finish)
    try:
        await relay
    except asyncio.CancelledError as error:  # It came too late to be passed on.
        relay.cancellation = postponing.prevailing(relay.cancellation, error)
    try:
        if not outcome.done:
            relay.task.result()
    except asyncio.CancelledError as error:
        if relay.cancellation is None:
            raise RuntimeError("it raised CancelledError, though nothing had cancelled it") from error
        chosen = postponing.prevailing(relay.cancellation, error)
        if chosen is error or postponing.has_yet_to_hear(task, requests):
            raise
        raise chosen from error
    if relay.cancellation is not None:
        postponing.postpone(task, relay.cancellation, requests)
    return await outcome.wait()


# Calling trio's own I/O


def runs_on_trio(fn: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """For a function that uses trio's sockets, threads or scopes. From asyncio, it gets a trio task."""

    @functools.wraps(fn)
    async def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if on_trio():
            return await fn(*args, **kwargs)
        outcome: Future[T] = Future()
        ended: Future[None] = Future()
        scope = trio.CancelScope()

        async def run_in_trio() -> None:
            try:
                with scope:
                    outcome.set(await fn(*args, **kwargs))
            except Exception as error:  # Nothing may escape a system task.
                outcome.fail(error)
            finally:
                ended.set()

        task = _asyncio_task()
        requests = postponing.delivered_requests(task)
        trio.lowlevel.spawn_system_task(run_in_trio, name=fn, context=contextvars.copy_context())
        try:
            await ended.wait()
        except asyncio.CancelledError as error:
            scope.cancel()
            await ended.wait(shield=True)
            if not outcome.done:
                raise
            postponing.postpone(task, error, requests)
        outcome.fail(Closed("the coordinator has stopped; use it inside its `async with` block"))
        return await outcome.wait()

    return run
