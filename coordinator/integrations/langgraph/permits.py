"""A graph's model requests, held to a rate.

A request is part of its node, and no step. But a chat model tells LangChain's callbacks before it begins.
Ours writes that in the log, and waits until the reader's step has got its permit. The step stores nothing.
It stays open while the request runs, so that the turn keeps its slot, and a 429 can pause the rate.

A record that is read on replay has no request waiting, so its step names no rate. If the node runs again, it
writes a new record.
"""

import asyncio
import contextvars
from contextlib import suppress
from typing import Any
from uuid import UUID

import attrs
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import ModelRateLimitError

from ... import InvalidInput, RetryAfter, StepFailed, Turn
from .._inner import REQUEST, pause_for
from .._shared import no_stand_in
from .guard import is_in_node
from .log import Log

_innermost: contextvars.ContextVar["Permits"] = contextvars.ContextVar("innermost")
"""A graph that a tool runs has the callbacks of the outer graph too."""


@attrs.define
class _Request:
    granted: asyncio.Future[None]
    ended: asyncio.Event = attrs.Factory(asyncio.Event)
    pause: RetryAfter | None = None


class Permits:
    """`context` is the handler's."""

    def __init__(self, turn: Turn, log: Log, rate: str | None, context: contextvars.Context) -> None:
        self.loop = asyncio.get_running_loop()
        self._turn = turn
        self._log = log
        self._rate = rate
        self._context = context
        self._requests: dict[str, _Request] = {}
        self._steps: list[asyncio.Task[None]] = []

    # For the reader of the log

    def open(self, key: str) -> None:
        step = self._step(key, self._requests.get(key))
        self._steps.append(asyncio.create_task(step, context=self._context.copy()))

    def cancel(self) -> list[asyncio.Task[None]]:
        """The graph has stopped. Return the steps to wait for."""
        for request in self._requests.values():
            request.granted.cancel()  # A node's thread may be waiting.
        steps, self._steps = self._steps, []
        return [step for step in steps if step.cancel()]

    async def _step(self, key: str, request: _Request | None) -> None:
        async def hold(_: str) -> None:
            if request is not None and not request.granted.done():
                request.granted.set_result(None)
                await request.ended.wait()
                if request.pause is not None:
                    raise request.pause

        try:
            with suppress(StepFailed):
                await self._turn.step(REQUEST, hold, key, rate=self._rate if request else None)
            if request is not None and not request.granted.done():
                raise InvalidInput(no_stand_in(REQUEST))
        except Exception as error:
            self._log.fail(error)

    # For the graph

    def callbacks(self) -> list[BaseCallbackHandler]:
        """Call it in the graph's task."""
        _innermost.set(self)
        if self._rate is None:
            return []
        observer = _Observer(self)
        return [observer, _Waiter(self, observer)]

    async def wait(self, key: str) -> None:
        request = self._requests[key] = _Request(self.loop.create_future())
        try:
            await self._log.add({"request": key})
            await request.granted
        except asyncio.CancelledError:
            request.granted.cancel()
            request.ended.set()
            raise

    def end(self, key: str, pause: RetryAfter | None) -> None:
        if request := self._requests.pop(key, None):
            request.pause = pause
            request.ended.set()

    def refuse_blocking(self) -> None:
        self._log.fail(
            InvalidInput(
                "an async node calls a model's invoke or stream, which would stop the event loop while it "
                "waits for the rate; await ainvoke or astream, or make the node a plain def"
            )
        )


class _Observer(BaseCallbackHandler):
    run_inline = True

    def __init__(self, permits: Permits) -> None:
        self.on_the_loop: set[UUID] = set()
        """The requests that began there. If one blocks, `_Waiter` is run in a thread, and cannot tell."""
        self._permits = permits

    def on_chat_model_start(self, *_: Any, run_id: UUID, **__: Any) -> None:
        with suppress(RuntimeError):
            if asyncio.get_running_loop() is self._permits.loop:
                self.on_the_loop.add(run_id)

    def on_llm_end(self, *_: Any, run_id: UUID, **__: Any) -> None:
        self._permits.loop.call_soon_threadsafe(self._permits.end, run_id.hex, None)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        pause = pause_for(error, ModelRateLimitError)
        self._permits.loop.call_soon_threadsafe(self._permits.end, run_id.hex, pause)


class _Waiter(BaseCallbackHandler):
    """Run inline and cancelled, it would leave the coroutines of later callbacks unawaited."""

    ignore_agent = ignore_chain = ignore_custom_event = ignore_llm = ignore_retriever = ignore_retry = True

    def __init__(self, permits: Permits, observer: _Observer) -> None:
        self._permits = permits
        self._observer = observer

    async def on_chat_model_start(self, *_: Any, run_id: UUID, **__: Any) -> None:
        permits, loop = self._permits, self._permits.loop
        if not is_in_node.get() or _innermost.get() is not permits:
            return
        if asyncio.get_running_loop() is loop:
            await permits.wait(run_id.hex)
        elif run_id in self._observer.on_the_loop:
            loop.call_soon_threadsafe(permits.refuse_blocking)
            raise asyncio.CancelledError  # LangChain would swallow an error, and make the request.
        else:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(permits.wait(run_id.hex), loop))
