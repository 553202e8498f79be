"""Runs a program as a handler, and logs what it sees. It judges nothing."""

import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from itertools import takewhile
from typing import Any

import trio

from coordinator import RetryAfter, StaleAttempt, StepFailed, StepInterrupted, Subtask, Turn
from coordinator_storage import loops

from ...machine import is_alive
from ...world import World, effect
from ..branching import move_on_after
from .idioms import Idioms
from .log import (
    NO_ANSWER,
    RETRY_AFTER,
    SHARED_KEY,
    STEP_TIMEOUT,
    Attempt,
    Call,
    Execution,
    Fact,
    Log,
    Outcome,
    Run,
    Values,
)
from .programs import (
    DURATIONS,
    LONG_SLEEP,
    Ask,
    Block,
    Branches,
    Change,
    Deadline,
    Edit,
    Finally,
    Node,
    Simple,
    Sleep,
    Step,
    Swallow,
)

_DISK_FAULTS = ("disk_full", "read_error", "write_error", "sync_error")
_COSTLY_FAULTS = ("kill", "power_loss", "actor_crash", "supervisor_crash", "lost_attempt", *_DISK_FAULTS)


class Outage(Exception):
    """The outside world failed a step's request."""


class Bug(Exception):
    """The program's own code failed, outside any step."""


def costly_faults(world: World) -> int:
    """How many faults have struck that can cost a turn an attempt."""
    return sum(world.faults[kind] for kind in _COSTLY_FAULTS)


def _is_disk_failing(world: World) -> bool:
    """A commit meets its error as it begins, and the journal hears of that only when it would have ended."""
    machine = world._machine
    just_now = takewhile(lambda event: event.seconds == machine.clock.now, reversed(machine.trace.events))
    return machine.disk.is_full or any(e.what.removeprefix("FAULT ") in _DISK_FAULTS for e in just_now)


def is_only(error: BaseException, kinds: Any) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(is_only(part, kinds) for part in error.exceptions)
    return isinstance(error, kinds)


class Interpreter:
    """One attempt. Once its process has crashed or begun to stop it, it learns nothing more."""

    def __init__(self, turn: Turn, log: Log, idioms: Idioms, world: World) -> None:
        self._turn = turn
        self._log = log
        self._idioms = idioms
        self._world = world
        self._forks = 0
        self._attempt = Attempt(
            place="",
            began=trio.current_time(),
            number=turn.attempt,
            costly_faults=costly_faults(world) - _is_disk_failing(world),
            follows_abort=log.is_abort_acknowledged,
            untold_at=trio.current_time(),
        )

    async def handle(self) -> Any:
        attempt = self._attempt
        if is_alive():
            self._log.attempts.append(attempt)
        with self._running(attempt):
            try:
                await self._block(self._log.program, attempt)
            except BaseException as error:
                attempt.error = error
                raise
            attempt.state = deepcopy(dict(self._turn.state))
            attempt.result = [self._turn.attempt, attempt.last_result]
            return attempt.result

    # The log

    def _is_live(self) -> bool:
        return is_alive() and self._turn.cancel_reason != "stopping"

    @contextmanager
    def _running(self, run: Run) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._is_live() and not is_only(error, (StaleAttempt, GeneratorExit)):
                run.ending = "cancelled" if is_only(error, self._idioms.cancelled) else "raised"
            raise
        else:
            run.ending = "returned" if self._is_live() else None
        finally:
            with suppress(RuntimeError):  # A task that the run has abandoned unwinds with no clock.
                run.ended = trio.current_time()

    def _learn(self, run: Run, subject: str, aspect: str, value: object, *, is_durable: bool = False) -> None:
        log = self._log
        if not self._is_live() or run.ended < math.inf:
            return
        log.moment += 1
        run.facts[subject, aspect] = Fact(value, log.moment, is_durable)
        if self._turn.cancel_reason is None:
            self._attempt.untold_at = trio.current_time()
        if log.moment >= log.alarm_moment:
            log.alarm.set()

    def _values(self, node: Node) -> Values:
        held = (self._turn.state.get(key) for key in node.keys) if isinstance(node, Step) else ()
        return tuple(None if value is None else tuple(value) for value in held)

    def _edit(self, key: str, edit: Edit | None, label: str) -> None:
        turn = self._turn
        if edit == "append":
            turn.state.setdefault(key, []).append(label)
        elif edit == "assign":
            turn.state[key] = [*turn.state.get(key, ()), label]
        elif edit == "delete":
            turn.state.pop(key, None)

    # Control flow

    async def _block(self, block: Block, run: Run) -> None:
        for node in block:
            await self._node(node, run)

    async def _node(self, node: Node, run: Run) -> None:
        match node:
            case Step():
                if node.pause:
                    await loops.sleep(node.pause)
                await self._call(node, run, partial(self._step, node))
            case Ask():
                await self._call(node, run, partial(self._ask, node))
            case Sleep():
                await self._call(node, run, partial(self._sleep, node))
            case Simple(kind="note"):
                self._turn.append(note := [node.id, run.last_result])
                self._attempt.notes.append(note)
            case Simple(kind="hang"):
                await self._hang()
            case Simple(kind="raise"):
                if not self._log.is_repaired:
                    self._log.has_gone_on_after_a_bug |= self._forks > 0
                    raise Bug(node.id)
            case Simple():
                await self._call(node, run, partial(self._simple, node))
            case Change():
                self._edit(node.key, node.edit, node.id)
            case Branches():
                await self._branches(node, run)
            case Finally():
                await self._finally(node, run)
            case Swallow():
                await self._swallow(node, run)
            case Deadline():
                self._attempt.first_deadline = min(self._attempt.first_deadline, self._log.moment)
                async with move_on_after(node.seconds):
                    await self._node(node.step, run)

    async def _branches(self, node: Branches, run: Run) -> None:
        async def branch(position: int) -> int:
            await self._block(node.branches[position], run)
            return position

        jobs = [partial(branch, position) for position in range(len(node.branches))]
        self._forks += 1
        try:
            if node.is_race:
                winner = await self._idioms.race(jobs, node.style, node.awaits_losers)
                self._learn(run, node.id, "was won by branch", winner)
            elif node.takes_turns:
                self._log.has_taken_turns = True
                for job in jobs[:: (-1) ** len(self._log.retried)]:
                    await self._idioms.together([job], node.style)
            elif order := await self._idioms.together(jobs, node.style):
                self._learn(run, node.id, "ended in the order", order)
        finally:
            self._forks -= 1

    async def _finally(self, node: Finally, run: Run) -> None:
        try:
            await self._block(node.body, run)
        finally:
            if is_alive():
                with self._idioms.shield(node.is_shielded):
                    await self._block(node.cleanup, run)

    async def _swallow(self, node: Swallow, run: Run) -> None:
        try:
            await self._block(node.body, run)
        except BaseException as error:
            if not (is_alive() and is_only(error, (self._idioms.cancelled, StepFailed, Bug))):
                raise
            self._log.has_gone_on_after_a_bug |= not is_only(error, (self._idioms.cancelled, StepFailed))

    async def _hang(self) -> None:
        self._log.alarm.set()
        was_untold = self._turn.cancel_reason is None
        try:
            await loops.sleep(1e9)
        finally:
            if was_untold and is_alive():
                self._attempt.heard_at = trio.current_time()

    # Recorded calls

    async def _call(
        self, node: Step | Ask | Sleep | Simple, run: Run, make: Callable[[Call], Awaitable[Any]]
    ) -> None:
        self._learn(run, node.id, "was called", True)
        call = Call(
            *(f"{run.place}{node.id}", node, run, self._attempt, self._log.moment, self._values(node)),
            is_in_branch=self._forks > 0,
            began=trio.current_time(),
            began_ms=self._world.now_ms(),
        )
        outcome = None
        try:
            outcome = Outcome("returned", await make(call))
        except StepFailed as error:
            outcome = Outcome("failed", (error.type, error.message))
            if isinstance(node, Step) and node.escapes:
                raise
        except StepInterrupted:
            outcome = Outcome("interrupted")
        except self._idioms.cancelled:
            outcome = Outcome("cancelled")
            raise
        finally:
            with suppress(RuntimeError):  # As in `_running`.
                call.ended = trio.current_time()
                if isinstance(node, Ask | Sleep) and not self._forks:
                    self._attempt.parked_seconds += call.ended - call.began
            if outcome is not None and self._is_live():
                self._ended(call, outcome)

    def _ended(self, call: Call, outcome: Outcome) -> None:
        node, run = call.node, call.run
        call.outcome, call.state_after, call.ended_ms = outcome, self._values(node), self._world.now_ms()
        self._log.calls.append(call)
        self._world.note(f"{call.key} {outcome.kind} {'' if outcome.value is None else outcome.value}")
        is_lazy = isinstance(node, Simple) and (node.kind == "now" or outcome.value == [])
        is_durable = outcome.kind in ("returned", "failed") and not is_lazy
        self._learn(run, node.id, "ended as", tuple(outcome), is_durable=is_durable)
        if outcome.kind != "cancelled":  # Tasks that are cancelled together wake in any order.
            self._learn(run, node.id, "ended next after", run.last_result)
            run.last_result = node.id
        # A step that the coordinator cancels is cut short, so a replay may lack its changes.
        if call.state_after and self._turn.cancel_reason is None:
            self._learn(run, node.id, "left the state", call.state_after)

    async def _ask(self, node: Ask, call: Call) -> Any:
        self._log.answer_delays[call.key] = node.answered_after
        if node.answered_after is None:
            self._log.alarm.set()
        timeout = None if node.timeout is None else self._seconds_left(call, node.timeout)
        return await self._turn.ask(node.id, call.key, timeout=timeout, default=NO_ANSWER)

    def _seconds_left(self, call: Call, seconds: float) -> float:
        due_ms = self._log.due_ms.setdefault(call.key, call.began_ms + round(seconds * 1000))
        # A clock that was set back by hours would make this a wait that outlasts the run.
        return min(seconds, (due_ms - call.began_ms) / 1000)

    async def _sleep(self, node: Sleep, call: Call) -> None:
        if self._is_live():
            self._log.sleeps.append(call)
        if node.seconds == LONG_SLEEP:
            self._log.dozing.set()
        left = self._seconds_left(call, node.seconds)
        await self._turn.sleep(node.id, left if node.is_computed else node.seconds)

    async def _simple(self, node: Simple, call: Call) -> Any:
        if node.kind == "take":
            return [message.submission_id for message in await self._turn.take(name=node.id)]
        if node.kind == "now":
            return round((await self._turn.now()).timestamp() * 1000)
        if node.kind == "call":
            completion = await self._turn.call(node.id, Subtask("only", self._log.child, call.key))
            return completion.outcome, completion.results["only"].result
        self._log.first_posts.setdefault(call.key, call)
        return await self._turn.post(node.id, call.key)

    # Steps

    async def _step(self, node: Step, call: Call) -> Any:
        return await self._turn.step(
            node.name,
            partial(self._work_in_thread if node.thread else self._work, node, call),
            *([node.id] if node.has_argument else []),
            once=node.once,
            retries=node.retries,
            timeout=STEP_TIMEOUT if node.failure == "stall" else None,
            thread=node.thread,
        )

    async def _work(self, node: Step, call: Call, *_: str) -> str:
        with self._executing(node, call) as (execution, seconds):
            try:
                if node.body and node.retries:
                    # Only a recorded call can tell a new try from the replay of one that was cut short.
                    first = await self._turn.step("try", self._echo(execution.label))
                    execution.place = f"{call.key}@{first}/"
                await self._block(node.body, execution)
                await loops.sleep(seconds)
            except self._idioms.cancelled:
                execution.was_cancelled = True
                if not node.swallows:
                    raise
            return self._finish(node, execution)

    def _work_in_thread(self, node: Step, call: Call, *_: str) -> str:
        with self._executing(node, call) as (execution, seconds):
            time.sleep(seconds)
            return self._finish(node, execution)

    @staticmethod
    def _echo(value: str) -> Callable[[], Awaitable[str]]:
        async def echo() -> str:
            return value

        return echo

    @contextmanager
    def _executing(self, node: Step, call: Call) -> Iterator[tuple[Execution, float]]:
        log, attempt = self._log, self._attempt
        failures = sum(past.call.key == call.key and has_failed(past) for past in log.executions)
        execution = Execution(
            place=None if node.retries else f"{call.key}/",
            began=trio.current_time(),
            call=call,
            label=f"{node.id}.{len(log.executions)}" + "'" * len(log.retried),
            fails=failures < node.failures and not log.is_repaired,
            is_told=self._turn.cancel_reason is not None,
            state_before=self._values(node),
        )
        if is_alive():
            log.executions.append(execution)
            attempt.acted_at = max(attempt.acted_at, call.moment)
        effect(execution.label)
        seconds = node.seconds if log.random.random() < 0.7 else log.random.choice(DURATIONS)
        with self._running(execution):
            try:
                # Code that leads to recorded calls must do the same each time, in a step as in a handler.
                self._edit(node.keys[0], node.first_edit, node.id if node.body else execution.label)
                yield execution, 2 * STEP_TIMEOUT if execution.fails and node.failure == "stall" else seconds
            finally:
                execution.state_after = self._values(node)

    def _finish(self, node: Step, execution: Execution) -> str:
        self._edit(node.keys[0], node.last_edit, execution.label)
        if node.shares:
            self._edit(SHARED_KEY, "append", execution.label)
        if execution.fails and node.failure == "retry after":
            raise RetryAfter(RETRY_AFTER)
        if execution.fails and node.failure == "raise":
            raise Outage(execution.label)
        return execution.label


def has_failed(execution: Execution) -> bool:
    node = execution.call.node
    if not (isinstance(node, Step) and node.failure == "stall"):
        return execution.ending == "raised"
    is_overdue = execution.ended - execution.began >= STEP_TIMEOUT - 0.01
    return execution.fails and execution.ending is not None and (node.thread or is_overdue)
