"""Opening a coordinator from asyncio, and closing it however its block ends."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar, cast

import trio

import coordinator

from .bridge import Bridge
from .guest import guest_run
from .proxies import Translator

F = TypeVar("F", bound=Callable[..., Any])


def _with_signature_of(model: F) -> Callable[[Callable[..., Any]], F]:
    def decorate(fn: Any) -> F:
        fn.__signature__ = inspect.signature(model)
        return cast("F", fn)

    return decorate


class _Block:
    """The trio coordinator's block, held open by a task of its own."""

    def __init__(self, database: Any, options: dict[str, Any]) -> None:
        loop = asyncio.get_running_loop()
        self.hub: coordinator.Coordinator | None = None
        self._answered = asyncio.Event()
        self._left = trio.Event()
        # Nobody else knows of this task, so whoever cancels it is cancelling every task.
        self._canary = loop.create_task(asyncio.Event().wait(), name="coordinator")
        self._bridge = Bridge(loop, guest_run, lambda: self._canary.cancelling())
        self._call = self._bridge.start(lambda: self._hold(database, options))
        self._canary.add_done_callback(lambda _: self._call.cancel())

    async def _hold(self, database: Any, options: dict[str, Any]) -> None:
        translator = Translator(self._bridge)
        try:
            for name in {"agents", "sinks", "adapters"} & options.keys():
                options[name] = getattr(translator, name)(options[name])
            async with coordinator.open_coordinator(database, **options) as hub:
                self.hub = translator.for_asyncio(hub)
                self._answered.set()
                await self._left.wait()
        finally:
            await self._bridge.aclose()
            self._answered.set()

    async def enter(self) -> coordinator.Coordinator:
        await self._answered.wait()
        if self.hub is None:
            await self.close()
            raise asyncio.CancelledError("every task was cancelled while the coordinator opened")
        return self.hub

    async def drain(self) -> None:
        self._left.set()
        if held := await self._call.ended.wait(self._call.cancel):
            raise held.error

    async def close(self) -> None:
        self._call.cancel()
        await self._call.ended.wait_shielded()
        self._canary.cancel()
        self._call.result()


@_with_signature_of(coordinator.open_coordinator)
@asynccontextmanager
async def open_coordinator(database: Any, **options: Any) -> AsyncIterator[coordinator.Coordinator]:
    """`coordinator.open_coordinator`, for a task of a running asyncio loop.

    Handlers, steps, sinks, adapters and providers run on that loop, and are cancelled with
    `CancelledError`.
    """
    if trio.lowlevel.in_trio_task():
        raise RuntimeError(
            "coordinator.aio.open_coordinator runs under asyncio; in trio, use coordinator.open_coordinator"
        )
    async with guest_run():
        block = _Block(database, options)
        try:
            hub = await block.enter()
            try:
                yield hub
            except Exception:
                await block.drain()
                raise
            await block.drain()
        finally:
            await block.close()
