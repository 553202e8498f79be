"""Record or replay: the primitive under every call that has a name. `core/frames.py` has the rules."""

from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias, TypeVar

import trio
from msgspec.structs import replace

from coordinator_storage.errors import Closed, InvalidInput, StaleAttempt, Unavailable
from coordinator_storage.journal import Transaction
from coordinator_storage.loops import (
    Future,
    Signal,
    checkpoint,
    checkpoint_if_cancelled,
    current_task,
    has_deadline,
    is_cancellation,
    on_trio,
    sleep,
)
from coordinator_storage.submissions.transitions import BrokenInvariant
from coordinator_storage.turns.calls import CALLS, WAITS, CallKind, CallRow, CallStatus
from coordinator_storage.values import Json, check_name, digest, dumps, loads

from ..actors.engine import Engine
from ..actors.tasks import Caller, current_caller, wrong_thread
from ..core.attempt import Attempt
from ..core.commands import AtOnce, Command, Reading, get
from ..core.frames import Call, Frame
from ..core.session import SessionState
from ..core.state import TurnState
from ..features.questions import replace_question
from ..features.waits import Opening, Waits, open_wait
from .ordering import LEAST_PATIENCE_SECONDS, Sequencer, let_the_loop_settle, tell_when_caught_up

T = TypeVar("T")


Perform: TypeAlias = Callable[[Call], Awaitable[object]]
"""Does what a call is for, and stores its end in `call.row`. That may be an earlier, unfinished record."""


class Recorder:
    """It runs in the tasks of the handler, on either loop, and has the session store what they do."""

    def __init__(self, engine: Engine, attempt: Attempt) -> None:
        self.engine = engine
        self.attempt = attempt
        self.replay = attempt.replay
        self.state = TurnState(attempt.session.state, engine.settings.limits)
        self.root = Caller(attempt, self.replay.root, current_task())
        self._sequencers: dict[Frame, Sequencer] = {}
        self._call_ended: Signal | None = None
        self._branches: dict[Call, tuple[Any, int]] = {}
        """On asyncio, the task of each call that was made in a branch, and its cancellations until then."""
        self._stale_drafts: tuple[str, ...] = ()
        self._lazy_writes = self._flushed = 0
        self._is_catching_up_to_tell = self._is_closed = False

    @property
    def caller(self) -> Caller:
        caller = current_caller.get()
        return caller if caller is not None and caller.attempt is self.attempt else self.root

    def check(self) -> None:
        """Begin a call of the handler's with this."""
        self.engine.tasks.allow_for_stop(self.attempt)
        self.attempt.check()

    def forbid_inside_step(self, what: str) -> None:
        self.check()
        if (step := self.caller.frame.step) is not None:
            raise InvalidInput(
                f"turn.{what} is inside step {step.name!r}, which a replay would skip; move it outside"
            )

    def note_stale_drafts(self, steps: tuple[str, ...]) -> None:
        """Those steps' deltas came from a run that did not stand."""
        self._stale_drafts = tuple({*self._stale_drafts, *steps})

    def take_stale_draft(self, step: str) -> bool:
        if is_stale := step in self._stale_drafts:
            self._stale_drafts = tuple(name for name in self._stale_drafts if name != step)
        return is_stale

    def leave(self, frame: Frame) -> None:
        """A try of a step has ended."""
        if self._sequencers and frame.step is not None and not frame.step.inner:
            self._sequencers.pop(frame, None)

    def close(self) -> bool:
        """The handler has ended. On asyncio its calls can outlive it: cancel those, and say if any did."""
        self._is_closed = True
        self.root.leave()
        for task, earlier in self._branches.values():
            # A second cancellation would cut short the cleanup that the first began.
            if task.cancelling() <= (0 if self.attempt.cancel_reason else earlier):
                task.cancel()
        return bool(self._branches)

    async def wait_for_calls(self) -> None:
        while self._branches:
            await self._wait_for_an_end(shield=True)

    # Using the journal

    async def call(self, command: Command, *args: object) -> Any:
        """Have the session run `command(session, tx, attempt, *args)`, if the attempt still owns its row.

        Cancellation waits for the answer too: the handler sees all that is recorded.
        """
        attempt = self.attempt
        self.replay.count_journal_uses(+1)
        try:
            answer = self.engine.request(attempt.row.session_key, _if_owner, attempt, command, args)
            return await answer.wait(shield=True)
        except (Unavailable, Closed):
            pass
        finally:
            self.replay.count_journal_uses(-1)
        raise await self._interrupt()

    async def guarded(self, use_journal: Callable[[], Awaitable[T]]) -> T:
        self.replay.count_journal_uses(+1)
        try:
            return await use_journal()
        except (Unavailable, Closed):
            pass
        finally:
            self.replay.count_journal_uses(-1)
        raise await self._interrupt()

    async def _interrupt(self) -> StaleAttempt:
        """A failing journal interrupts the turn. It must not look like an error of the handler's."""
        self.attempt.abandon()
        self.engine.tasks.allow_for_stop(self.attempt)
        await checkpoint()
        return self.attempt.stale()

    def check_ownership(self) -> None:
        """Call this just before the host's code starts, with no await in between."""
        try:
            self.engine.journal.check_ownership()
        except (Unavailable, Closed):
            self.attempt.abandon()
        self.attempt.check()

    # One call

    async def run(
        self,
        kind: CallKind,
        name: str,
        arguments: Json,
        perform: Perform,
        *,
        unseen: object = None,
        once: bool = False,
        due_at: int | None = None,
        in_format_1: Callable[[], Json] | None = None,
        read_result: Callable[[CallRow], Awaitable[object]] | None = None,
    ) -> CallRow:
        """Return the call's finished record. Unless there is one already, `perform` makes and stores it.

        `in_format_1` gives the arguments as that format saw them, if it could see them otherwise.
        `read_result` reads what the record only refers to. Done after the return, that would lose its place.
        It must wait for nothing but commands, which no cancellation interrupts.
        """
        attempt, caller = self.attempt, self.caller
        self.check()
        if not self.engine.tasks.is_own_thread:
            raise wrong_thread()
        task, frame = current_task(), caller.frame
        name = check_name(name, f"the name of a {kind}", self.engine.settings.limits)
        branch, digested = None if task is caller.task else task, digest(arguments)
        if frame.is_concurrent and frame.is_catching_up:
            await self._sequencer(frame).wait_if_past_cancellation(name, digested, branch)
        if self._is_closed and not on_trio():
            raise StaleAttempt(
                f"the handler of submission {attempt.row.submission_id!r} has ended, "
                "and its turn may do nothing more"
            )
        call = self.replay.begin(frame, kind, name, digested, branch=branch, unseen=unseen)
        if branch is not None and not on_trio():
            self._branches[call] = task, task.cancelling()
        try:
            if frame.is_concurrent:
                self._sequencer(frame).note_begin()
            if not self.replay.claim_own(call):
                await self._claim_despite_rival(call, once, due_at, in_format_1)
            if (earlier := call.earlier) is not None:
                # A read postpones cancellation, and on asyncio two that struck in turn would become one.
                call.adopt(earlier if earlier.status == "cancelled" else await self._read_own(call, earlier))
            try:
                if await self._is_yet_to_run(call):
                    call.start()
                    await perform(call)
            except BaseException as error:
                if is_cancellation(error):
                    call.note_cancellation()
                    with suppress(StaleAttempt):
                        await self._record_cancellation(call)
                        await self._hand_back(call)
                raise
            if read_result is not None:
                await read_result(call.row)
            await self._hand_back(call)
            return call.row
        finally:
            self._end(call)

    async def _is_yet_to_run(self, call: Call) -> bool:
        """If so, return once it may."""
        row = call.row
        if row.status == "cancelled":
            await self._wait_to_be_cancelled(call)
        elif row.has_ended:
            self.engine.count("replayed_calls")
            self.engine.environment.reached("call.replayed")
            return False
        await checkpoint_if_cancelled()
        if row.is_late:
            self.replay.note_unfinished()
            await self._sequencer(call.frame).wait_to_lose_again(row)
            self.replay.note_caught_up()
        elif not self.replay.is_live or call.frame.is_catching_up:
            self.replay.note_unfinished()
            # An open wait goes on by itself, and its end takes its place in the order.
            if not (row.status == "waiting" and row.kind in WAITS):
                await self._sequencer(call.frame).wait_until_caught_up()
                self.replay.note_caught_up()
        return True

    async def _wait_to_be_cancelled(self, call: Call) -> None:
        """What cancelled it then, such as a timeout or the winner of a race, should do so again.

        If that does not come, the cause was no part of the record, and the call runs after all.
        """
        row = call.row
        never: Future[CallRow] = Future()
        if row.kind in WAITS:  # It stands in for the wait, so that the turn can be parked.
            self._note_timeout()
            self.attempt.add_wait(row.call_id, never)
            self.attempt.notice_activity()
            try:
                await never.wait()
            finally:
                self.attempt.remove_wait(row.call_id)
        if row.elapsed_ms is None:
            await never.wait()
        await self._sequencer(call.frame).wait_until_caught_up()
        await sleep(LEAST_PATIENCE_SECONDS + 2 * (row.elapsed_ms or 0) / 1000)
        call.adopt(await self.read(row.call_id))
        await let_the_loop_settle()
        await checkpoint_if_cancelled()
        call.start_over()

    async def _record_cancellation(self, call: Call) -> None:
        self.attempt.check()
        if not call.row.has_ended or (call.row.kind in WAITS and call.row.status != "cancelled"):
            await self.note_state(call)
            if call.kind == "step" or call.kind in WAITS:
                self.note_lazy_write()
                call.adopt(await self.call(self.engine.feature(Waits).cancel, call))
            else:
                await self.store_lazily(call, "cancelled")

    async def wait(self, call: Call, seconds: float | None, opening: Opening | None = None) -> None:
        """Open the call's durable wait, unless an earlier attempt has, and return once it has ended."""
        ended: Future[CallRow] = Future()
        self._note_timeout()
        try:
            await self.call(open_wait, call.row, seconds, opening, ended)
            call.adopt(await ended.wait())
        finally:
            self.attempt.remove_wait(call.row.call_id)
        self.attempt.check()

    def _note_timeout(self) -> None:
        if self.caller.has_timeout or has_deadline():
            self.attempt.note_own_timeout()

    async def _hand_back(self, call: Call) -> None:
        row, earlier = call.row, call.earlier
        if call.frame.is_concurrent:
            sequencer = self._sequencer(call.frame)
            await sequencer.wait_for_turn(row.call_id)
            is_new = (earlier is None or not earlier.has_ended) and not row.is_late
            if is_new and row.position and sequencer.begun_unprompted > (row.calls_begun or 0):
                # A call began while this end was on its way. A replay must wait for that one too.
                self.note_lazy_write()
                again = replace(row, calls_begun=sequencer.begun_unprompted)
                self.engine.post(row.session_key, _if_owner, self.attempt, _store_again, (again,))
        call.frame.note_position(row)  # Once the frame is concurrent, a replay finds any wait among its ends.
        if earlier is not None:
            self.restore_state(earlier, call.outer)

    def _end(self, call: Call) -> None:
        self.state.end(call)
        self.replay.end(call)
        if sequencer := self._sequencers.get(call.frame):
            sequencer.stir_if_running()
        if self._branches.pop(call, None):
            self.engine.tasks.allow_for_stop(self.attempt)
        if self._call_ended is not None:
            self._call_ended.notify()
        self.attempt.notice_activity()

    async def _wait_for_an_end(self, *, shield: bool = False) -> None:
        if self._call_ended is None:
            self._call_ended = Signal()
        await self._call_ended.wait(shield=shield)

    async def wait_for_end_of(self, call_id: str) -> None:
        while self.replay.is_in_flight(call_id):
            await self._wait_for_an_end()

    # Finding the record

    async def _claim_despite_rival(
        self, call: Call, once: bool, due_at: int | None, in_format_1: Callable[[], Json] | None
    ) -> None:
        replay = self.replay
        if call.frame.is_concurrent:  # The rival may be that of a call which is just beginning.
            await self._sequencer(call.frame).hold_ends(let_the_loop_settle())
            if once and call.uses.lowest in call.uses.records and replay.may_be_anothers(call):
                await self._sequencer(call.frame).wait_until_caught_up()
            if replay.claim_own(call):
                return
        if (question := replay.claim_changed(call, once, due_at, in_format_1)) is not None:
            await self.call(replace_question, question.call_id)

    def _read_own(self, call: Call, outline: CallRow) -> Awaitable[CallRow]:
        reading = self.read(outline.call_id)
        return self._sequencer(call.frame).hold_ends(reading) if outline.is_late else reading

    async def read(self, call_id: str) -> CallRow:
        record: CallRow = await self.call(_read, call_id)
        self.attempt.check()
        return record

    # Storing

    def store(
        self, call: Call, status: CallStatus = "done", also: Callable[[Transaction], object] | None = None
    ) -> Awaitable[None]:
        """Commit the record, with whatever rows `also` adds."""
        call.row.status = status
        return self._commit(_store, call.row, also)

    async def store_lazily(self, call: Call, status: CallStatus = "done") -> None:
        """Let the record ride the next commit. Whatever else is stored comes after it."""
        call.row.status = status
        self.note_lazy_write()
        await self.call(_store_lazily, call.row)

    def note_lazy_write(self) -> None:
        self._lazy_writes += 1

    async def flush(self) -> None:
        """A step acts on the outside, where nothing is taken back. So all that led to it must be durable."""
        if self._flushed < self._lazy_writes:
            await self._commit(_nothing)

    async def _commit(self, command: Command, *args: object) -> None:
        lazy_writes = self._lazy_writes
        await self.call(command, *args)
        self._flushed = max(self._flushed, lazy_writes)

    # State

    async def note_state(self, call: Call, *, is_final: bool = True) -> None:
        """Put what a step has changed in its row, with the last end that those values reflect."""
        if self.state.is_used and self.state.is_following(call):
            sequencer = self._sequencers.get(call.frame)
            while sequencer is not None and sequencer.is_settling and self.state.changes_of(call):
                await let_the_loop_settle()
            if changes := self.state.changes_of(call):
                sizes = self.state.sizes_before(call, changes)
                call.row.state = dumps([call.frame.last_position, changes, sizes])
            if is_final:
                self.state.end(call)

    def restore_state(self, outline: CallRow, within: Call | None) -> None:
        if outline.state is not None:
            (_, changes, *sizes), outline.state = loads(outline.state), None
            self.state.apply(changes, within, sizes[0] if sizes and self.attempt.retried else None)

    def _restore_state_before(self, frame: Frame, steps: deque[tuple[int, CallRow]], position: int) -> None:
        """A step's changes were in place before its end, and the ends ahead of it, were handed back."""
        while steps and steps[0][0] < position:
            if not (step := steps.popleft()[1]).is_late:
                self.restore_state(step, frame.step)

    # Order

    def _sequencer(self, frame: Frame) -> Sequencer:
        if frame not in self._sequencers:
            recorded = frame.order.values() if frame.is_catching_up else ()
            # An interrupted step has changes only if a retry inherited them, with another turn's position.
            steps = deque(
                (loads(it.state)[0], it) for it in recorded if it.state and it.status != "interrupted"
            )
            before_end = partial(self._restore_state_before, frame, steps)
            self._sequencers[frame] = Sequencer(
                self.attempt, frame, self.engine.environment, before_end, self._store_late
            )
        return self._sequencers[frame]

    def _store_late(self, call_id: str) -> None:
        """A replay of this attempt must not wait for that end either."""
        self.note_lazy_write()
        self.engine.post(self.attempt.row.session_key, _if_owner, self.attempt, _mark_late, (call_id,))

    def notice_interruption(self) -> None:
        """The attempt has been asked to end, told so, or fenced."""
        attempt, root = self.attempt, self.replay.root
        if attempt.is_yet_to_be_told:
            self._sequencer(root).stir()
            if not self._is_catching_up_to_tell:
                self._is_catching_up_to_tell = True
                trio.lowlevel.spawn_system_task(tell_when_caught_up, attempt, name="coordinator replay")
        elif not attempt.is_fenced:
            self.note_lazy_write()
            if root.is_catching_up and attempt.was_told_early:
                self._sequencer(root).give_up()
        for sequencer in self._sequencers.values():
            sequencer.stir_if_running()


# Commands


def _if_owner(
    session: SessionState, tx: Transaction, attempt: Attempt, command: Command, args: tuple[object, ...]
) -> Any:
    if attempt.is_fenced or session.submissions.owned(attempt.row.submission_id, attempt.id) is None:
        raise attempt.stale()
    return command(session, tx, attempt, *args)


def _read(
    session: SessionState, tx: Transaction, attempt: Attempt, call_id: str
) -> Reading[CallRow | AtOnce[CallRow]]:
    record = yield from get(CALLS, attempt.row.submission_id, call_id)
    if record is None:
        raise BrokenInvariant(f"the record {call_id} is gone")
    return record if record.kind in WAITS else AtOnce(record)  # A wait may have ended only just now.


def _store(
    session: SessionState,
    tx: Transaction,
    attempt: Attempt,
    row: CallRow,
    also: Callable[[Transaction], object] | None,
) -> None:
    if also is not None:
        also(tx)
    session.record(tx, attempt, row)


def _store_lazily(session: SessionState, tx: Transaction, attempt: Attempt, row: CallRow) -> AtOnce[None]:
    session.record(tx, attempt, row)
    tx.defer()
    return AtOnce(None)


def _store_again(session: SessionState, tx: Transaction, attempt: Attempt, row: CallRow) -> None:
    attempt.note_write(tx)
    tx.put(CALLS, row)
    tx.defer()


def _mark_late(session: SessionState, tx: Transaction, attempt: Attempt, call_id: str) -> Reading[None]:
    if (record := (yield from get(CALLS, attempt.row.submission_id, call_id))) is not None:
        late = replace(record)
        late.make_late()
        _store_again(session, tx, attempt, late)


def _nothing(session: SessionState, tx: Transaction, attempt: Attempt) -> None:
    """Like any command, it is answered once all that came before it is durable."""
