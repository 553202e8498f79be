"""What a handler is given."""

from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from copy import deepcopy
from datetime import datetime, timedelta
from functools import cached_property, partial
from typing import Any, Literal, TypeVar, overload

from typing_extensions import TypeForm

from coordinator_storage.codec import from_text, to_text
from coordinator_storage.directory.records import DeliveryOutcome
from coordinator_storage.errors import Closed, InvalidInput
from coordinator_storage.journal import Transaction
from coordinator_storage.sessions.history import Entry, read_turn_history
from coordinator_storage.submissions.records import Message, Route
from coordinator_storage.turns.calls import CallRow, call_id, derive_id
from coordinator_storage.values import (
    ABSENT,
    EPOCH,
    Cleaner,
    Json,
    check_moment,
    clean_json,
    dumps,
    encode_json,
    loads_optional,
    to_ms,
)

from ..actors.tasks import Caller
from ..core.attempt import Attempt, CancelReason
from ..core.commands import Reading, query
from ..core.frames import Call
from ..core.raised import ErrorTypes
from ..core.session import SessionState
from ..features.messaging.directory import Messaging
from ..features.messaging.envelopes import Draft
from ..features.outbox.outbox import Outbox
from ..features.schedules import run_of
from ..features.subagents.dispatching import Subagents, dispatch_id_of
from ..features.subagents.plans import Completion, Subtask, check_subtasks
from ..features.subagents.results import read_completion
from ..hub import Coordinator
from ..records import Delta, ScheduledRun
from ..session import Session
from ..settings import check_callable
from ..typed import Typed
from . import joins
from .asking import Asking
from .recorder import Recorder
from .steps import Step, check_duration
from .threads import Threads

T = TypeVar("T")
D = TypeVar("D")


class Turn:
    """What a handler is given: `message`, and the calls through which it acts.

    After a crash or a stop the handler runs again from the top, and each call that has a `name` returns what
    it returned before. So put every side effect in a `step`, and give each call the same arguments every
    time. A name may be used again, as in a loop. Durations are seconds.
    """

    def __init__(self, hub: Coordinator, threads: Threads, recorder: Recorder) -> None:
        self._hub = hub
        self._engine = recorder.engine
        self._threads = threads
        self._recorder = recorder
        self._attempt = recorder.attempt
        self._settings = self._engine.settings
        self._limits = self._settings.limits
        self.message: Message = joins.delivered(self._attempt.input)

    # Facts

    @property
    def submission_id(self) -> str:
        """The id of its message, as in the sender's receipt."""
        return self._attempt.row.submission_id

    @property
    def hub(self) -> Coordinator:
        """The coordinator. Its calls are not recorded, so give a `send` a `key`, or a replay repeats it."""
        return self._hub

    @cached_property
    def session(self) -> Session:
        """The session that it runs in."""
        return self._hub._session_of(self._attempt.session.row)

    @property
    def reply_to(self) -> Route | None:
        """Where its result, its posts and its questions go, if the sender gave a route."""
        route = self._attempt.input.reply_to
        return deepcopy(route)  # A handler that changes it must not redirect its own reply.

    @property
    def attempt(self) -> int:
        """Counts from 1, and includes the attempts that a stop or a wait ended, which cost nothing."""
        return self._attempt.number

    @cached_property
    def initial_data(self) -> Json:
        """What came with the message that created its instance, or `None`."""
        instance = self._attempt.session.instance
        return loads_optional(instance.initial_data if instance else None)

    @property
    def tenant(self) -> str | None:
        """The tenant that its instance belongs to, if any."""
        return self._attempt.session.row.tenant

    @property
    def schedule(self) -> ScheduledRun | None:
        """The schedule and the due time that this turn is for, if one sent its message."""
        return run_of(self._attempt.row)

    @property
    def retry_of(self) -> str | None:
        """The submission whose finished calls this one began with, if it is a retry."""
        return next(iter(self._attempt.retried), None)

    @property
    def cancel_reason(self) -> CancelReason | None:
        """Why the coordinator has cancelled the handler, if it has. After "stopping", the turn resumes."""
        return self._attempt.cancel_reason

    @property
    def idempotency_key(self) -> str:
        """For the outside world: 32 hex digits that are this step's alone, in each attempt and each try."""
        if (step := self._recorder.caller.frame.step) is None:
            raise InvalidInput("turn.idempotency_key belongs to a step; read it inside the step's function")
        return derive_id(self._attempt.first_submission_id, step.key)

    @property
    def state(self) -> dict[str, Json]:
        """The session's JSON dict. It is saved if the turn completes, and not otherwise."""
        state, step = self._recorder.state, self._recorder.caller.frame.step
        value: dict[str, Json] = state.use(step) if self._engine.tasks.is_own_thread else state.load(step)
        return value

    @state.setter
    def state(self, state: dict[str, Json]) -> None:
        self._recorder.state.replace(state, self._recorder.caller.frame.step)

    # History and live output

    async def history(self, *, kinds: Collection[str] | None = None, limit: int | None = None) -> list[Entry]:
        """The entries before this turn, oldest first, from the newest summary on: the same in every attempt.

        `kinds` picks among "input", "settlement", "note" and "summary". `limit` keeps the newest.
        """
        attempt = self._attempt
        self._recorder.check()
        read = partial(
            read_turn_history, self._engine.journal, attempt.session.row, attempt.row, kinds, limit
        )
        return await self._recorder.guarded(read)

    def append(self, data: Json) -> None:
        """Add a note to the history, when the turn settles."""
        self._recorder.forbid_inside_step("append")
        self._attempt.add_note("note", encode_json(data, "the note", self._limits))

    def compact(self, data: Json) -> None:
        """Add a summary that stands for everything before it, when the turn settles."""
        self._recorder.forbid_inside_step("compact")
        self._attempt.add_note("summary", encode_json(data, "the summary", self._limits))

    def emit(self, data: Json) -> None:
        """Show watchers a live delta. It is never stored. A step's thread may call this too."""
        cleaner = Cleaner("the delta", self._limits)
        self._recorder.check()
        show = partial(self._show, self._recorder.caller, cleaner.copy(data), cleaner.size)
        if self._engine.tasks.is_own_thread:
            show()
        else:
            with suppress(Closed):
                self._engine.tasks.call_soon(show)

    def _show(self, caller: Caller, data: Json, size: int) -> None:
        if self._attempt.is_fenced:  # It came from a thread, and the turn has ended on the way.
            return
        row, step = self._attempt.row, caller.frame.step.name if caller.frame.step else None
        if step is not None:
            caller.note_delta(step)
        delta = Delta(submission_id=row.submission_id, step=step, data=data, session_key=row.session_key)
        self._engine.subscribers.publish_live(self._attempt.input.agent, delta, size)

    # Recorded calls

    async def take(
        self, where: Callable[[Message], object] | None = None, *, name: str = "take", wait: bool = False
    ) -> list[Message]:
        """Join the waiting messages to this turn, and return them. They settle with it, with its result.

        It stops at the first that `where` rejects, that has another `reply_to`, that has been aborted, or
        that needs a turn of its own, such as a `prompt`. Such a turn can take none. One call gets up to 64
        messages, or with `Agent(debounce=)` the whole burst. It cannot be used inside a step.

        With `wait`, it waits until there is one to take, through restarts and without a run slot. If none can
        join, it returns `[]` once the turn has no other call in flight: then end the turn, which holds up its
        session. Race it only against steps and other calls of the turn, since no other work is seen.
        """
        self._recorder.forbid_inside_step("take")
        if where is not None:
            check_callable(where, "where")
        return await (joins.wait_and_take if wait else joins.take)(self._recorder, name, where)

    @overload
    async def step(
        self,
        name: str,
        fn: Callable[..., Any],
        *args: object,
        once: bool = False,
        timeout: float | None = None,
        retries: int = 0,
        retry_on: ErrorTypes = (),
        thread: bool = False,
        rate: str | None = None,
        cost: float = 1,
        returns: TypeForm[T],
    ) -> T: ...
    @overload
    async def step(
        self,
        name: str,
        fn: Callable[..., Any],
        *args: object,
        once: bool = False,
        timeout: float | None = None,
        retries: int = 0,
        retry_on: ErrorTypes = (),
        thread: bool = False,
        rate: str | None = None,
        cost: float = 1,
        returns: None = None,
    ) -> Json: ...
    async def step(
        self,
        name: str,
        fn: Callable[..., Any],
        *args: object,
        once: bool = False,
        timeout: float | None = None,
        retries: int = 0,
        retry_on: ErrorTypes = (),
        thread: bool = False,
        rate: str | None = None,
        cost: float = 1,
        returns: object = None,
    ) -> Any:
        """Await `fn(*args)` and record its JSON result, or its failure as `StepFailed`.

        A replay skips a finished step. One that a crash cuts short runs again, so give the outside world
        `turn.idempotency_key`. With `once` it raises `StepInterrupted` instead.

        `timeout` is for each try, and `retries` are for the exceptions in `retry_on`, or for any if that is
        empty. With `thread`, `fn` is a blocking function, and runs in a thread. With `returns`, the result
        comes back as that type, such as a dataclass, a pydantic model or `list[datetime]`. With `rate`, each
        try first waits until the `Rate` of that name has room for its `cost`.
        """
        threads = self._threads if thread else None
        typed = None if returns is None else Typed(returns)
        step = Step(
            self._recorder, threads, name, fn, args, once, timeout, retries, retry_on, typed, rate, cost
        )
        return await step.run()

    async def now(self) -> datetime:
        """The present time in UTC, recorded, so that a replay gets the same."""

        def perform(call: Call) -> Awaitable[None]:
            call.row.result = dumps(call.frame.read_clock(call, self._engine.environment.now_ms()))
            return self._recorder.store_lazily(call)

        record = await self._recorder.run("now", "turn.now", None, perform)
        return EPOCH + timedelta(milliseconds=loads_optional(record.result))

    async def post(self, name: str, data: Json, *, to: Route | None = None) -> None:
        """Queue JSON for a sink in mid-turn. A replay does not repeat it. `to` defaults to `reply_to`."""
        route = self._attempt.input.reply_to if to is None else self._settings.route(to)
        if route is None:
            raise InvalidInput("this turn has no reply_to, so turn.post needs to=Route(...)")
        data = clean_json(data, "the post", self._limits)

        def perform(call: Call) -> Awaitable[None]:
            send = self._engine.feature(Outbox).send_for
            return self._recorder.store(
                call, also=lambda tx: send(tx, self._attempt, call.row, route, "post", data)
            )

        await self._recorder.run("post", name, [data, route.sink, route.target], perform)

    async def spawn(
        self, name: str, *subtasks: Subtask, reply_target: Literal["caller", "main"] = "caller"
    ) -> str:
        """Start subagents and go on. Returns an id, with which `hub.abort` stops them.

        When all have ended, one `Message` with `kind="signal"` and `type="completion"` comes to this session,
        or with `reply_target="main"` to the session at the root of its tree of subagents.
        """
        if reply_target not in ("caller", "main"):
            raise InvalidInput(f'reply_target must be "caller" or "main", not {reply_target!r:.60}')
        attempt, begin = self._attempt, self._engine.feature(Subagents).begin
        tasks = check_subtasks(subtasks, attempt.session.row.depth, self._settings)

        def perform(call: Call) -> Awaitable[None]:
            row, trace = call.row, self._settings.current_trace()
            row.data = dumps(dispatch_id_of(row.call_id))
            return self._recorder.store(
                call, also=lambda tx: begin(tx, attempt, row, tasks, reply_target, trace)
            )

        record = await self._recorder.run("spawn", name, [tasks, reply_target], perform)
        return str(loads_optional(record.data))

    async def tell(self, name: str, to: str, body: str, *, notify_when_idle: bool = False) -> DeliveryOutcome:
        """Send mail to an address or a name, once. A message that cannot go is an outcome, not an error.

        `to` is a `session.address` or a name from `set_name`, and never an agent's name. With
        `notify_when_idle`, this session gets one `"idle"` signal when the receiver next has no work.
        """
        attempt, router = self._attempt, self._engine.feature(Messaging).router
        draft = Draft.of(to, body, notify_when_idle, self._limits)

        async def perform(call: Call) -> None:
            if call.frame.is_concurrent:  # The mail's id comes from the path, which a replay must find again.
                await self._recorder.store_lazily(call, "running")
            sender, message_id = (
                router.roster.entry_of(attempt.session.row),
                derive_id(call_id(attempt.first_submission_id, call.row.path), "tell"),
            )
            send = partial(
                router.send,
                message_id,
                draft,
                sender,
                sender.tenant,
                attempt.hop_count + 1,
                self._settings.current_trace(),
            )
            call.row.result = to_text(await self._recorder.guarded(send))
            await self._recorder.store(call)

        record = await self._recorder.run(
            "tell", name, [draft.to, draft.body, draft.notify_when_idle], perform
        )
        return from_text(record.result or "", DeliveryOutcome)

    # Durable waits

    @overload
    async def ask(self, name: str, data: Json, *, to: Route | None = None, returns: TypeForm[T]) -> T: ...
    @overload
    async def ask(
        self, name: str, data: Json, *, timeout: float | None, to: Route | None = None, returns: TypeForm[T]
    ) -> T | None: ...
    @overload
    async def ask(
        self,
        name: str,
        data: Json,
        *,
        timeout: float | None = None,
        default: D,
        to: Route | None = None,
        returns: TypeForm[T],
    ) -> T | D: ...
    @overload
    async def ask(
        self,
        name: str,
        data: Json,
        *,
        timeout: float | None = None,
        default: Json = None,
        to: Route | None = None,
        returns: None = None,
    ) -> Json: ...
    async def ask(
        self,
        name: str,
        data: Json,
        *,
        timeout: float | None = None,
        default: Json = None,
        to: Route | None = None,
        returns: object = None,
    ) -> Any:
        """Put the JSON `data` as a question, and return its answer, or `default` after `timeout` seconds.

        It waits through restarts, without a run slot. The question goes `to` a route, by default `reply_to`,
        and `hub.questions()` lists it. Answer it with `hub.answer` or `session.answer`. With `returns`, the
        answer comes back as that type, and one that does not fit it is refused.
        """
        asking = Asking(self._recorder, data, timeout, to, returns)
        while (record := await asking.ask(name)).status != "expired":
            if (answer := asking.answer_in(record)) is not ABSENT:
                return answer
        return default

    async def sleep(self, name: str, seconds: float | None = None, *, until: datetime | None = None) -> None:
        """Wait for `seconds`, or `until` an aware `datetime`, through restarts and without a run slot.

        The due time that was first stored stands. The session's later messages wait meanwhile.
        """
        now, opening = self._engine.environment.now_ms(), None
        if seconds is not None and until is None:
            check_duration(seconds, "seconds", self._attempt)
            # `max(0, due - now)` says only that the time has passed.
            due_at = now + to_ms(abs(seconds)) * (1 if seconds > 0 else -1) if seconds else 0
            arguments: Json = to_ms(max(seconds, 0))
        elif until is not None and seconds is None:
            due_at = check_moment(until, "until")
            seconds, arguments, opening = (due_at - now) / 1000, [due_at], partial(_set_due_time, due_at)
        else:
            raise InvalidInput("turn.sleep takes either seconds or until=")
        perform = partial(self._recorder.wait, seconds=max(seconds, 0), opening=opening)
        await self._recorder.run("sleep", name, arguments, perform, due_at=due_at)

    async def call(self, name: str, *subtasks: Subtask) -> Completion:
        """Run subagents, and return how they ended, with each one's `Settlement` by name in `results`.

        It waits through restarts, without a run slot. It does not raise if one fails, so check `outcome`.
        """
        attempt, trace = self._attempt, self._settings.current_trace()
        tasks = check_subtasks(subtasks, attempt.session.row.depth, self._settings)

        def opening(tx: Transaction, wait: CallRow) -> None:
            wait.data = dumps(self._engine.feature(Subagents).begin(tx, attempt, wait, tasks, None, trace))

        async def read_result(record: CallRow) -> None:
            completions.append(await self._recorder.call(_read_completion, record.result or ""))

        completions: list[Completion] = []
        perform = partial(self._recorder.wait, seconds=None, opening=opening)
        await self._recorder.run("call", name, tasks, perform, read_result=read_result)
        return completions[0]


def _read_completion(_: SessionState, tx: Transaction, attempt: Attempt, result: str) -> Reading[Completion]:
    return query(read_completion, result)


def _set_due_time(due_at: int, _: Transaction, wait: CallRow) -> None:
    wait.due_at = due_at
