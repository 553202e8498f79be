"""Steps: the host's own side effects, each recorded so that a replay skips it.

A step has one row. Between two tries that row is a durable wait, and says how the last try failed and
which uses of each name the tries have taken. So a replay starts at the next try, whose inner calls are
new ones. A `once` step alone is the same call in every try that gives it the same arguments.
"""

import inspect
import logging
from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import partial
from types import coroutine
from typing import Any, TypeVar

import attrs

from coordinator_storage import loops
from coordinator_storage.codec import from_text, to_text
from coordinator_storage.errors import (
    InvalidInput,
    ReplayMismatch,
    StaleAttempt,
    StepInterrupted,
    check_error_types,
    classes_of,
    step_failed,
    unwrapped,
)
from coordinator_storage.turns.calls import CallStatus, LastTry
from coordinator_storage.turns.spans import end_span
from coordinator_storage.values import (
    Json,
    Limits,
    check_integer,
    check_name,
    check_seconds,
    clean_json,
    dumps,
    encode_result,
    json_deep_equal,
    loads_optional,
)

from .. import traces
from ..actors.tasks import Caller, current_caller
from ..core.attempt import Attempt
from ..core.frames import Activity, Call, Frame
from ..core.raised import ErrorTypes, describe, holds
from ..core.state import TurnState
from ..core.timers import backoff
from ..features.rates import Permit, Rates
from ..records import Reset, RetryAfter
from ..settings import check_callable
from ..typed import Typed
from .recorder import Recorder
from .threads import Threads

T = TypeVar("T")

logger = logging.getLogger("coordinator")

_NEVER_RECORDED = (StaleAttempt, ReplayMismatch)
_ARGUMENT_LIMITS = Limits(message_bytes=128 * 2**20)


def _comparable(argument: object) -> Json:
    """What is not JSON, such as a client, cannot be compared between attempts."""
    if type(argument) is str and argument.isascii() and len(argument) <= _ARGUMENT_LIMITS.message_bytes:
        return [argument]
    try:
        return [clean_json(argument, "", _ARGUMENT_LIMITS)]
    except InvalidInput:
        return None


def _without_mended(given: tuple[object, ...], seen: list[Json]) -> Json:
    """Format 1 took an argument with a lone surrogate for one that is not JSON."""
    return [each if json_deep_equal(each, [raw]) else None for raw, each in zip(given, seen, strict=True)]


def check_duration(seconds: float, what: str, attempt: Attempt) -> float:
    """A duration that is computed from a due time is negative on a replay after that time."""
    if (attempt.number > 1 or attempt.retried) and isinstance(seconds, int | float) and seconds < 0:
        return -check_seconds(-seconds, what)
    return check_seconds(seconds, what)


def _identity(fn: object) -> object:
    """Two partials are never equal, however alike."""
    if type(fn) is not partial:
        return fn
    return fn.func, [id(it) for it in fn.args], {name: id(it) for name, it in fn.keywords.items()}


def _thread_key(attempt: Attempt, call: Call) -> str:
    """The same in every try of the steps around it, so their retries wait for the thread too."""
    return attempt.first_submission_id + call.once_key


async def _awaiting(fn: Callable[..., Any], args: tuple[object, ...]) -> object:
    return await fn(*args)


@coroutine
def _reporting(state: TurnState, step: Call, inner: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await `inner`, and tell the state whenever its code runs."""
    resume: Callable[[Any], Any] = inner.send
    value: Any = None
    while True:
        state.resume(step)
        try:
            request = resume(value)
        except StopIteration as end:
            result: T = end.value
            return result
        finally:
            value = None  # An error's traceback holds this frame.
            state.suspend(step)
        try:
            resume, value = inner.send, (yield request)
        except BaseException as error:
            resume, value = inner.throw, error


@attrs.define
class Step:
    recorder: Recorder
    threads: Threads | None
    """Set if `fn` blocks."""
    name: str
    fn: Callable[..., Any]
    args: tuple[object, ...]
    once: bool
    timeout: float | None
    retries: int
    retry_on: ErrorTypes
    returns: Typed | None
    rate: str | None
    cost: float
    _cause: Exception | None = None
    _permit: Permit | None = None

    def __attrs_post_init__(self) -> None:
        check_name(self.name, "the name of a step", self.recorder.engine.settings.limits)
        check_callable(self.fn, "a step's fn")
        if self.threads is not None and inspect.iscoroutinefunction(self.fn):
            raise InvalidInput("thread=True is for a blocking function, and this one is async; leave it out")
        if self.timeout is not None:
            self.timeout = max(check_duration(self.timeout, "timeout", self.recorder.attempt), 0)
        if check_integer(self.retries, "retries") and self.once:
            raise InvalidInput("a step with once=True never runs twice, so it takes no retries")
        if self.retry_on != ():
            check_error_types(self.retry_on, "retry_on")
        self.cost = self.recorder.engine.settings.cost(self.rate, self.cost)

    async def run(self) -> Json:
        arguments = [_comparable(argument) for argument in self.args]
        unseen = [id(given) for given, seen in zip(self.args, arguments, strict=True) if seen is None]
        record = await self.recorder.run(
            "step",
            self.name,
            arguments,
            self._perform,
            unseen=(_identity(self.fn), unseen),
            once=self.once,
            in_format_1=partial(_without_mended, self.args, arguments),
        )
        if record.status == "interrupted":
            raise StepInterrupted(
                f"step {self.name!r} was interrupted, and once=True forbids running it again; "
                "find out whether it took effect"
            )
        if record.status == "failed":
            raise step_failed(self.name, *loads_optional(record.result)) from self._cause
        if self.returns is None:
            return loads_optional(record.result)
        try:
            return self.returns.decode(record.result or "null", f"the recorded result of step {self.name!r}")
        except InvalidInput as error:
            raise ReplayMismatch(f"{error}; let the type accept what earlier attempts stored") from error

    async def _perform(self, call: Call) -> None:
        recorder, environment = self.recorder, self.recorder.engine.environment
        status = (
            await self._outcome_of_earlier_run(call) if self.once or call.row.status == "started" else None
        )
        if status is None:
            try:
                status = await self._try_until_done(call)
            finally:
                if self._permit is not None:
                    self._permit.close()
            environment.reached("step.ran")
            if recorder.state.is_used:
                await recorder.note_state(call)
        elif status == "interrupted":
            environment.reached("step.interrupted")
        await recorder.store(call, status)
        environment.reached("step.recorded")

    async def _outcome_of_earlier_run(self, call: Call) -> CallStatus | None:
        """How a `once` step ended if it has begun before, in an earlier attempt or try."""
        recorder, row = self.recorder, call.row
        if row.status == "started" or row.tries:
            return "interrupted"
        if call.outer is None or (first := recorder.replay.once_steps.get(call.once_key)) is None:
            return None
        await recorder.wait_for_end_of(first)
        earlier = await recorder.read(first)
        row.result, row.tries = earlier.result, 0
        return earlier.status if earlier.status in ("done", "failed") else "interrupted"

    async def _try_until_done(self, call: Call) -> CallStatus:
        recorder, attempt = self.recorder, self.recorder.attempt
        recorder.state.begin(call)
        if call.earlier is not None:
            recorder.restore_state(call.earlier, call)
        if call.row.status == "waiting":
            await self._back_off(call, None)
        while True:
            await self._prepare(call)
            spent = from_text(call.row.data, LastTry).uses if call.row.data else None
            frame = recorder.replay.open_frame(call, spent)
            try:
                spans = attempt.tracing
                value = await (self._try_in(spans, call, frame) if spans else self._try(call, frame))
            except Exception as error:
                if holds(error, _NEVER_RECORDED):
                    raise
                if self.rate is not None and isinstance(asked := unwrapped(error), RetryAfter):
                    recorder.engine.feature(Rates)[self.rate].pause(asked.seconds)
                if attempt.cancel_reason:
                    # Our own cancellation may have provoked the error, which then says nothing about the
                    # step. The handler gets the cancellation, as it would in a cleanup replay.
                    await loops.checkpoint_if_cancelled()
                seconds = self._seconds_until_retry(call, error)
                if seconds is None:
                    return self._fail(call, error)
                call.row.data = to_text(LastTry(*describe(error), recorder.replay.spent_in(frame)))
            else:
                try:
                    what = f"the result of step {self.name!r}"
                    encode = encode_result if self.returns is None else self.returns.encode
                    call.row.result = encode(value, what, recorder.engine.settings.limits)
                except InvalidInput as error:
                    return self._fail(call, error)
                return "done"
            await recorder.note_state(call, is_final=False)
            await self._back_off(call, seconds)

    async def _wait_for_slot(self) -> None:
        attempt = self.recorder.attempt
        if (permission := attempt.permission()) is not None:
            await permission.wait()
        attempt.check()

    async def _wait_for_rate(self, call: Call, rate: str) -> None:
        """Return with a durable permit and a slot. Meanwhile the one may lapse, or the rate be paused."""
        recorder, attempt = self.recorder, self.recorder.attempt
        window = recorder.engine.feature(Rates)[rate]
        attempt.check()
        if self._permit is not None:
            self._permit.close()
        granted: loops.Future[None] = loops.Future()
        permit = window.request(attempt.session.row.tenant, int(self.cost), lambda: granted.set())
        self._permit = permit
        while True:
            if not granted.done:
                recorder.engine.environment.reached("rate.waited")
                with attempt.waiting_for_rate(call.row.call_id, rate, granted):
                    await granted.wait()
            recorder.note_lazy_write()
            await self._wait_for_slot()
            await recorder.flush()
            if self.threads is not None:
                await self.threads.wait_for_room(_thread_key(attempt, call))
            if permit.claim():
                return
            attempt.check()
            granted = loops.Future()
            permit.renew()

    async def _prepare(self, call: Call) -> None:
        recorder, row = self.recorder, call.row
        await (self._wait_for_slot() if self.rate is None else self._wait_for_rate(call, self.rate))
        if self.once:
            await loops.checkpoint_if_cancelled()
            row.tries = 1
            if call.outer is not None:
                recorder.replay.note_once(call)
            await recorder.store(call, "started")
        await recorder.flush()
        if self.threads is not None:
            await self.threads.wait_for_room(_thread_key(self.recorder.attempt, call))
        if not self.once:
            await loops.checkpoint_if_cancelled()

    async def _try_in(self, spans: traces.TurnSpans, call: Call, frame: Frame) -> object:
        """The step's task or thread starts in a copy of this context, so its own spans are children."""
        with traces.ending(spans.start_step(self.name, 1 if self.once else (call.row.tries or 0) + 1)):
            return await self._try(call, frame)

    async def _try(self, call: Call, frame: Frame) -> object:
        recorder, engine, row, outer = self.recorder, self.recorder.engine, call.row, self.recorder.caller
        engine.environment.reached("step.starting")
        if not row.data:
            engine.count("steps")
        if recorder.take_stale_draft(self.name) or row.data:
            reset = Reset(submission_id=row.submission_id, step=self.name, session_key=row.session_key)
            engine.subscribers.publish_live(recorder.attempt.input.agent, reset)
        has_timeout = outer.has_timeout or self.timeout is not None
        caller = Caller(recorder.attempt, frame, None, outer, has_timeout)
        token, failure = current_caller.set(caller), None
        recorder.attempt.begin_span(row, engine.environment.now_ms())
        try:
            if self.threads is None:
                start = partial(loops.call, self._start, call, caller)
            else:
                start = partial(self._start_thread, call, self.threads)
            value = await (start() if self.timeout is None else loops.call_with_timeout(self.timeout, start))
            recorder.replay.check_finished(frame)
        except BaseException as error:
            recorder.note_stale_drafts(caller.drafts)
            failure = ": ".join(describe(error)) if isinstance(error, Exception) else None
            raise
        finally:
            row.spans = end_span(row.spans, engine.environment.now_ms(), failure)
            current_caller.reset(token)
            caller.leave()
            recorder.leave(frame)
        row.tries = row.tries if self.once else (row.tries or 0) + 1
        return value

    def _note_start(self) -> None:
        self.recorder.check_ownership()
        if self._permit is not None:
            self._permit.use()

    def _start(self, call: Call, caller: Caller) -> Awaitable[object]:
        """In the task that runs the step."""
        caller.enter()
        self._note_start()
        return _reporting(self.recorder.state, call, _awaiting(self.fn, self.args))

    def _start_thread(self, call: Call, threads: Threads) -> Awaitable[object]:
        self._note_start()
        return _reporting(
            self.recorder.state,
            call,
            threads.run(_thread_key(self.recorder.attempt, call), self.fn, *self.args),
        )

    def _seconds_until_retry(self, call: Call, error: Exception) -> float | None:
        if self.once:
            return None
        tries = call.row.tries = (call.row.tries or 0) + 1
        asked = unwrapped(error)
        if tries > self.retries or not (
            isinstance(asked, RetryAfter) or holds(error, self.retry_on or Exception)
        ):
            return None
        environment = self.recorder.engine.environment
        seconds = asked.seconds if isinstance(asked, RetryAfter) else backoff(environment, tries, 0.25, 30.0)
        logger.warning(
            "step %r of submission %r failed on try %d of %d with %s: %.200r; the next is in %.3g s",
            *(self.name, call.row.submission_id, tries, self.retries + 1, *describe(error), seconds),
        )
        return seconds

    def _fail(self, call: Call, error: Exception) -> CallStatus:
        self._cause = error
        if self.once:  # A retry of the turn must know: if it timed out, it may have taken effect.
            call.row.once_key = call.once_key
        call.row.result = dumps([*describe(error), classes_of(error)])
        return "failed"

    async def _back_off(self, call: Call, seconds: float | None) -> None:
        """With no `seconds`, go on with the backoff that an earlier attempt began."""
        replay = self.recorder.replay
        replay.enter(backing_off := Activity(call))
        try:
            await loops.checkpoint_if_cancelled()
            await self.recorder.wait(call, seconds)
        finally:
            replay.leave(backing_off)
