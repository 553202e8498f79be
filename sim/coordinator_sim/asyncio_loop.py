"""An asyncio loop on the simulator's clock, turned by a trio task.

It has callbacks, timers and tasks. It has no sockets, subprocesses or signals, and what would go to a
worker thread runs on the spot, in no time. It needs private names of asyncio and anyio.
"""

# mypy: disable-error-code="override"

import asyncio
import contextvars
import heapq
import itertools
import logging
import math
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from traceback import walk_tb
from typing import Any, NoReturn

import sniffio
import trio

from coordinator_storage.loops import Future

logger = logging.getLogger("asyncio")

_FREE_ROUNDS = 50
_LAST_ROUNDS = 100


class _Task(asyncio.Task[Any]):
    """Asyncio keeps tasks in sets, whose order would otherwise follow their addresses."""

    def __init__(self, coro: Any, loop: "_Loop", context: contextvars.Context, **options: Any) -> None:
        self.number = next(loop.numbers)
        self.context = context
        super().__init__(coro, loop=loop, context=context, **options)

    def __hash__(self) -> int:
        return self.number


def _left_the_runtime(error: BaseException) -> bool:
    """Say whether it came out of a task or a callback of the coordinator's own."""
    packages = (
        frame.f_globals.get("__name__", "").split(".")[0] for frame, _ in walk_tb(error.__traceback__)
    )
    return next((it for it in packages if it != "asyncio"), None) in ("coordinator", "coordinator_storage")


def _refuse(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError(
        "the simulator has no network, subprocesses or signals; give the handler a fake client"
    )


async def _run_inline(fn: Callable[..., Any], args: tuple[Any, ...], *_: object, **__: object) -> Any:
    await asyncio.sleep(0)
    return contextvars.copy_context().run(fn, *args)


@contextmanager
def _without_anyios_threads() -> Iterator[None]:
    """Anyio asks no loop for its worker threads, and pydantic-ai runs plain tools in them."""
    if "anyio" not in sys.modules:
        yield
        return
    backend = import_module("anyio._backends._asyncio").AsyncIOBackend
    usual = vars(backend)["run_sync_in_worker_thread"]
    backend.run_sync_in_worker_thread = _run_inline
    try:
        yield
    finally:
        backend.run_sync_in_worker_thread = usual


class _Loop(asyncio.AbstractEventLoop):
    getaddrinfo = create_connection = create_unix_connection = create_server = sock_connect = _refuse
    subprocess_exec = subprocess_shell = add_signal_handler = add_reader = add_writer = _refuse

    def __init__(self, on_escape: Callable[[BaseException], object]) -> None:
        self._on_escape = on_escape
        self.numbers = itertools.count()
        self._thread_id = threading.get_ident()
        self._ready: deque[asyncio.Handle] = deque()
        self._timers: list[tuple[float, int, asyncio.TimerHandle]] = []
        self._tasks: dict[_Task, None] = {}
        self._sleep: trio.CancelScope | None = None
        self._is_closed = False

    # What asyncio asks of a loop

    def time(self) -> float:
        return trio.current_time()

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return not self._is_closed

    def is_closed(self) -> bool:
        return self._is_closed

    def get_task_factory(self) -> None:
        return None

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:
        handle = asyncio.Handle(callback, args, self, context)
        self._ready.append(handle)
        self._wake()
        return handle

    def call_soon_threadsafe(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:
        if threading.get_ident() != self._thread_id:
            raise RuntimeError(
                "the simulator cannot wait for a thread; use asyncio.to_thread, which it fakes"
            )
        return self.call_soon(callback, *args, context=context)

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> asyncio.TimerHandle:
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> asyncio.TimerHandle:
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        heapq.heappush(self._timers, (when, next(self.numbers), handle))
        self._wake()
        return handle

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        pass

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, coro: Any, *, context: Any = None, **options: Any) -> _Task:
        task = _Task(coro, self, contextvars.copy_context() if context is None else context, **options)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:
        return self.create_task(_run_inline(func, args))

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if self._is_closed:
            return
        if (error := context.get("exception")) is not None and _left_the_runtime(error):
            self._on_escape(error)
        else:
            logger.error("%s", context["message"], exc_info=error)

    # Turning it

    def _wake(self) -> None:
        if self._sleep is not None:
            self._sleep.cancel()

    @contextmanager
    def _as_running_loop(self) -> Iterator[None]:
        library, outer_loop = sniffio.thread_local.name, asyncio._get_running_loop()
        hooks = sys.get_asyncgen_hooks()
        sniffio.thread_local.name = "asyncio"
        asyncio._set_running_loop(self)
        sys.set_asyncgen_hooks(None, self._close_generator)
        try:
            with _without_anyios_threads():
                yield
        finally:
            sys.set_asyncgen_hooks(*hooks)
            asyncio._set_running_loop(outer_loop)
            sniffio.thread_local.name = library

    def _close_generator(self, generator: Any) -> None:
        if not self._is_closed:
            self.create_task(generator.aclose())

    def _run_round(self) -> None:
        now = self.time()
        while self._timers and (self._timers[0][0] <= now or self._timers[0][2].cancelled()):
            self._ready.append(heapq.heappop(self._timers)[2])
        with self._as_running_loop():
            for _ in range(len(self._ready)):
                if not (handle := self._ready.popleft()).cancelled():
                    handle._run()

    async def turn(self) -> None:
        """Run until closed. It is shielded, since cancelled tasks need a loop to unwind on."""
        while not self._is_closed:
            await self._run_until_idle()
            if not self._is_closed:
                await self._sleep_until(math.inf)

    async def _run_until_idle(self) -> None:
        """Polling must take time, or what it polls for would never come. Anyio polls as it cancels."""
        started_at = self.time()
        for rounds in itertools.count(1):
            self._run_round()
            if not self._ready:
                return
            if rounds % _FREE_ROUNDS:
                await trio.lowlevel.cancel_shielded_checkpoint()
            else:
                await self._sleep_until(self.time() + min(0.001 + (self.time() - started_at) / 10, 0.1))
            if self._is_closed:
                return

    async def _sleep_until(self, deadline: float) -> None:
        if self._timers:
            deadline = min(deadline, self._timers[0][0])
        with trio.CancelScope(deadline=deadline, shield=True) as self._sleep:
            await trio.sleep_forever()
        self._sleep = None

    def close(self) -> None:
        """End every task, as the exit of the process would."""
        for _ in range(_LAST_ROUNDS):
            if not self._tasks:
                break
            for task in self._tasks:
                task.cancel()
            self._run_round()
        self._is_closed = True
        with self._as_running_loop():
            for task in self._tasks:  # Left to the collector, it would unwind in some later run.
                with suppress(Exception, BaseExceptionGroup, asyncio.CancelledError):
                    task.context.run(task.get_coro().close)
        self._wake()


@contextmanager
def open_asyncio_loop(on_escape: Callable[[BaseException], object]) -> Iterator[asyncio.AbstractEventLoop]:
    """A loop for one boot of the process. `on_escape` gets the coordinator's errors that nothing caught."""
    loop = _Loop(on_escape)  # type: ignore[abstract]
    trio.lowlevel.spawn_system_task(loop.turn, name="asyncio loop", context=contextvars.copy_context())
    try:
        yield loop
    finally:
        loop.close()


async def run_on(
    loop: asyncio.AbstractEventLoop, fn: Callable[..., Awaitable[object]], *args: object
) -> None:
    """From trio: await `fn(*args)` in a task of that loop, which is cancelled if the caller is."""

    async def run() -> None:
        await fn(*args)

    ended: Future[None] = Future()
    task = loop.create_task(run())
    task.add_done_callback(lambda _: ended.set())
    try:
        await ended.wait()
    finally:
        task.cancel()
        await ended.wait(shield=True)
        if not task.cancelled():
            task.result()
