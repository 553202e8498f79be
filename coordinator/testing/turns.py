"""One turn of a handler, with faked steps and no real waiting.

The handler runs in a real coordinator, in memory, so what it may do is what it may do in production.
Whenever it only waits, its questions are answered, or else the wall clock is set to the next due time.
"""

import inspect
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from copy import deepcopy
from datetime import datetime
from typing import Any, Literal

import attrs

import coordinator
import coordinator.aio
from coordinator_storage import loops
from coordinator_storage.environment import Environment
from coordinator_storage.errors import StepFailed, StepInterrupted
from coordinator_storage.values import Json, clean_json

from .. import Agent, Coordinator, Entry, Failure, InvalidInput, Limits, Message, Route, Session, Sink, Turn

_USER = Route("test", "user")
_LEAST_LEAP_MS = 600
"""Timers take a smaller leap for the drift between two clocks."""


@attrs.frozen
class Call:
    """A call that the handler made. `args` are those after its name, and for a step after its function."""

    kind: Literal["step", "ask", "sleep", "post", "call", "spawn", "tell"]
    name: str
    args: tuple[Any, ...] = ()
    to: Route | None = None


@attrs.frozen(kw_only=True)
class TurnResult:
    """`posts` and `notes` are their data. `state` is what the session's next turn would find."""

    outcome: str
    result: Json
    error: Failure | None
    calls: list[Call]
    posts: list[Json]
    notes: list[Json]
    state: dict[str, Json]


class _Clock(Environment):
    def __init__(self) -> None:
        super().__init__()
        self._ahead_ms = 0
        self._leapt: loops.Future[None] = loops.Future()

    def now_ms(self) -> int:
        return super().now_ms() + self._ahead_ms

    async def wait_to_check_clock(self) -> None:
        await self._leapt.wait()
        self._leapt = loops.Future()

    def leap_to(self, due_at: int) -> None:
        self._ahead_ms += max(due_at - self.now_ms(), _LEAST_LEAP_MS)
        self._leapt.set()


async def _given(fakes: Mapping[str, object], name: str, *args: object) -> Any:
    fake = fakes[name]
    if isinstance(fake, Iterator) and (fake := next(fake, fakes)) is fakes:
        raise InvalidInput(f"the values that were given for {name!r} are used up")
    if isinstance(fake, BaseException) or (isinstance(fake, type) and issubclass(fake, BaseException)):
        raise fake
    value = fake(*args) if callable(fake) else fake
    return await value if inspect.isawaitable(value) else value


def _snapshot(argument: object) -> object:
    """JSON is copied, since the handler may go on to change it. A client, say, cannot be."""
    try:
        clean_json(argument, "an argument", Limits())
    except InvalidInput:
        return argument
    return deepcopy(argument)


def _checked(route: Route | None) -> Route | None:
    """Any sink will do."""
    if not isinstance(route, Route | None):
        raise InvalidInput(f"to must be a Route, not {type(route).__name__}")
    return route


class _TestTurn(Turn):
    def __init__(self, turn: Turn, steps: Mapping[str, object], past: list[Entry], calls: list[Call]) -> None:
        vars(self).update(vars(turn))
        self._steps, self._past, self._calls = steps, past, calls

    async def history(self, *, kinds: Collection[str] | None = None, limit: int | None = None) -> list[Entry]:
        await super().history(kinds=kinds, limit=limit)  # It checks the arguments.
        entries = [entry for entry in self._past if kinds is None or entry.kind in kinds]
        return deepcopy(entries if limit is None else entries[max(len(entries) - limit, 0) :])

    async def step(self, name: str, fn: Any, *args: object, **options: Any) -> Any:
        async def fake(*args: object) -> Any:
            return await _given(self._steps, name, *args)

        options = {key: value for key, value in options.items() if key not in ("rate", "cost")}
        self._calls.append(Call("step", name, tuple(map(_snapshot, args))))
        if name not in self._steps or not callable(fn):
            return await super().step(name, fn, *args, **options)
        try:
            return await super().step(name, fake, *args, **{**options, "thread": False})
        except StepFailed as failure:
            if isinstance(failure.__cause__, StepInterrupted):  # It stands for a crash, not a failure.
                raise failure.__cause__ from None
            raise

    async def ask(self, name: str, data: Json, *, to: Route | None = None, **options: Any) -> Any:
        self._calls.append(Call("ask", name, (deepcopy(data),), _checked(to)))
        return await super().ask(name, data, **options)

    async def sleep(self, name: str, seconds: float | None = None, *, until: datetime | None = None) -> None:
        self._calls.append(Call("sleep", name, (until or seconds,)))
        await super().sleep(name, seconds, until=until)

    async def post(self, name: str, data: Json, *, to: Route | None = None) -> None:
        _checked(to)
        await super().post(name, data)
        self._calls.append(Call("post", name, (clean_json(data, "the post", Limits()),), to))

    async def _reach_others(self, kind: Any, name: str, *args: object) -> Any:
        self._calls.append(Call(kind, name, args))
        if name not in self._steps:
            raise InvalidInput(
                f"a unit test has no other agents; give the result of {kind} {name!r} in steps="
            )
        return await _given(self._steps, name, *args)

    async def call(self, name: str, *subtasks: Any) -> Any:
        return await self._reach_others("call", name, *subtasks)

    async def spawn(self, name: str, *subtasks: Any, **_: Any) -> Any:
        return await self._reach_others("spawn", name, *subtasks)

    async def tell(self, name: str, to: str, body: str, **_: Any) -> Any:
        return await self._reach_others("tell", name, to, body)


async def _end_waits(
    hub: Coordinator, session: Session, answers: Mapping[str, object], clock: _Clock
) -> None:
    """Return once the turn has settled."""
    last, pause = None, 0.0
    while (status := await session.status()).state != "idle":
        if status.state == "waiting" and status == last:  # Seen twice, it is not between two calls.
            asked = {question.id: question for question in await hub.questions()}
            names = {wait.id: wait.name for wait in status.waiting_for}
            if id := next((id for id in asked if names.get(id) in answers), None):
                await hub.answer(id, await _given(answers, names[id], asked[id].data))
            elif due := [wait.due_at for wait in status.waiting_for if wait.due_at is not None]:
                clock.leap_to(min(due))
            elif asked:
                raise InvalidInput(f"the handler asks {next(iter(names.values()))!r}; answer it in answers=")
            elif names and all(wait.kind == "follow_up" for wait in status.waiting_for):
                raise InvalidInput("the handler only waits for a follow-up, and a unit test sends none")
            last, pause = None, 0.0
        else:
            last, pause = status, min(2 * pause + 0.001, 0.05) if status == last else 0.002
        await loops.sleep(pause)


async def run_turn(
    handler: Callable[[Turn], Awaitable[Json]] | Agent,
    message: str | Message,
    *,
    steps: Mapping[str, object] | None = None,
    answers: Mapping[str, object] | None = None,
    state: dict[str, Json] | None = None,
    history: Iterable[Entry | Json] = (),
) -> TurnResult:
    """Run one turn, on trio or asyncio, and say what it did. Durable waits and backoffs take no time.

    `steps` and `answers` go by name. Each is a value, an exception to raise, a function of the call's
    arguments, or an iterator that gives one of those for each use. A step that is not named runs.
    `history` holds entries, or the data of notes.
    """
    agent = handler if isinstance(handler, Agent) else Agent("test", handler)
    before = clean_json(state or {}, "state", Limits())
    calls: list[Call] = []
    turns: list[Turn] = []
    past = [
        it
        if isinstance(it, Entry)
        else Entry(offset=n, kind="note", submission_id="", data=it, session_key="")
        for n, it in enumerate(history, 1)
    ]

    async def handle(turn: Turn) -> Json:
        turns.append(turn)
        turn.state = deepcopy(before)
        return await agent.handler(_TestTurn(turn, steps or {}, past, calls))

    async def discard(_: object) -> None:
        pass

    open_coordinator = coordinator.open_coordinator if loops.on_trio() else coordinator.aio.open_coordinator
    agents, clock = [attrs.evolve(agent, handler=handle, debounce=0)], _Clock()
    async with open_coordinator(
        ":memory:", agents=agents, sinks=[Sink(_USER.sink, discard)], drain=0, environment=clock
    ) as hub:
        session = hub.session(agent.name, "test")
        receipt = await session.send(message, reply_to=_USER)
        await _end_waits(hub, session, answers or {}, clock)
        settlement = await hub.wait(receipt.submission_id)
        notes = await session.history(kinds=["note", "summary"])
    is_saved = settlement.outcome == "completed"
    return TurnResult(
        outcome=settlement.outcome,
        result=settlement.result,
        error=settlement.error,
        calls=calls,
        posts=[call.args[0] for call in calls if call.kind == "post"],
        notes=[entry.data for entry in notes],
        state=clean_json(turns[-1].state or {}, "state", Limits()) if is_saved else before,
    )
