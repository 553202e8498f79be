"""Running the host's code so that, whatever it does, it cannot keep us from stopping."""

import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from coordinator_storage.future import Future

from ..settings import Settings
from .raised import pass_on_interrupt, unwrapped

T = TypeVar("T")

logger = logging.getLogger("coordinator")


async def run_detached(settings: Settings, fn: Callable[..., Awaitable[T]], *args: object) -> T:
    """Await `fn(*args)`. If cancelled, cancel it too, and leave it behind once its grace is over."""
    outcome: Future[T] = Future()
    scope = trio.CancelScope()

    async def run() -> None:
        with scope:
            try:
                outcome.set(await fn(*args))
            except BaseException as raised:  # Nothing may escape a system task.
                pass_on_interrupt(raised)
                error = unwrapped(raised)
                outcome.fail(
                    error
                    if isinstance(error, Exception)
                    else RuntimeError(f"ended by {type(error).__name__}")
                )

    await trio.lowlevel.checkpoint_if_cancelled()
    trio.lowlevel.spawn_system_task(run, name="coordinator callback", context=settings.context.copy())
    try:
        return await outcome.wait()
    finally:
        if not outcome.done:
            scope.cancel()
            with trio.move_on_after(settings.cancel_grace, shield=True):
                try:
                    await outcome.wait()
                except Exception:
                    logger.debug("%r ended after it was cancelled", fn, exc_info=True)
            if not outcome.done:
                logger.warning("%r ignores cancellation, and is left behind", fn)
