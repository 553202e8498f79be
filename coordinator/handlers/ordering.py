"""Handing back the ends of a concurrent frame one at a time, and in their order.

It is not enough to wake the callers in order. Between a call's return and the code that picks the winner
of a race lie tasks, futures and queues, each of which takes a pass of the loop, and trio shuffles each
pass. So after each end the loop is given `_PASSES` to settle, in the first attempt as on replay. No
loop tells when one handler has come to rest, which is why that is a count.

While ends of earlier attempts are left, no unfinished call starts: it may belong to a branch that one
of those ends is about to cancel. If the handler has changed, an end may never be asked for. So after a
while in which nothing happens, the old order is given up.

A retry holds a call that was cancelled in the same way. If it lost a race, the ends before its own cancel
it again. If they do not, the cause was an error or a timeout, and the ends after it may be of cleanup that
will never come. To wait for those would use up that timeout in every retry, so they are made late.
They are also made late once the retry shows that it has taken another way, as mended code does.
"""

import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from coordinator_storage.environment import Environment
from coordinator_storage.loops import Future, Signal, checkpoint_if_cancelled, shielded_checkpoint
from coordinator_storage.turns.calls import CallRow

from ..core.attempt import Attempt
from ..core.frames import Frame

T = TypeVar("T")

logger = logging.getLogger("coordinator")

_PASSES = 16
LEAST_PATIENCE_SECONDS = 5.0
_MOST_PATIENCE_SECONDS = 60.0
_QUIET_SECONDS = 1.0
_POLL_SECONDS = 0.01


async def let_the_loop_settle() -> None:
    for _ in range(_PASSES):
        await shielded_checkpoint()


async def _wait_for_rest(attempt: Attempt) -> None:
    """Return once the handler has stopped making calls, and is waiting for none of our reads or writes."""
    replay = attempt.replay
    while not attempt.is_fenced and attempt.cancel_reason is None:
        progress = replay.progress
        await let_the_loop_settle()
        if attempt.replay.journal_uses:
            await trio.sleep(_POLL_SECONDS)
        elif progress == replay.progress:
            return


class Sequencer:
    """`before_end(position)` is called just before each end is handed back. `store_late` marks a record."""

    def __init__(
        self,
        attempt: Attempt,
        frame: Frame,
        environment: Environment,
        before_end: Callable[[int], object],
        store_late: Callable[[str], object],
    ) -> None:
        self.is_settling = False
        self.begun_unprompted = 0
        """The frame's count of calls when one last began that no end had led to."""
        self._attempt = attempt
        self._frame = frame
        self._environment = environment
        self._before_end = before_end
        self._store_late = store_late
        self._losers: dict[str, int] = {}
        """The old positions of a retry's cancelled calls that are being held."""
        self._delayed = 0
        self._waiting: dict[str, Future[None]] = {}
        self._held = Signal()
        self._moved_on = Signal()
        self._stirred: Future[None] | None = None

    # For calls

    def note_begin(self) -> None:
        if not self.is_settling:
            self.begun_unprompted = self._frame.begun
        if self._frame.is_catching_up:
            self.stir()

    async def hold_ends(self, delay: Awaitable[T]) -> T:
        """Await what keeps a call from its place in the order. Nothing else would wait for a late one."""
        self._delayed += 1
        try:
            return await delay
        finally:
            self._delayed -= 1
            self.stir_if_running()

    async def wait_for_turn(self, call_id: str) -> None:
        """Cancellation does not end this wait: what is recorded must reach the handler."""
        if call_id in self._frame.order:
            turn = self._waiting[call_id] = Future()
            self.stir()
            await turn.wait(shield=True)
            self._attempt.check()

    async def wait_if_past_cancellation(self, name: str, digest: str, branch: object) -> None:
        """The cancellation ends the wait, unless the caller is shielded from it."""
        while self._frame.is_past_cancellation(name, digest, branch):
            self.stir()
            await self._moved_on.wait()
            self._attempt.check()

    @property
    def _holds_calls(self) -> bool:
        frame = self._frame
        return frame.is_catching_up or frame.next_late_end() is not None or self._attempt.is_yet_to_be_told

    async def wait_until_caught_up(self) -> None:
        while self._holds_calls:
            self._attempt.check()
            self.stir()
            await self._held.wait()

    async def wait_to_lose_again(self, row: CallRow) -> None:
        """Hold a call that a retry has reopened, for as long as an end may yet cancel it as before."""
        self._losers[row.call_id] = row.position or 0
        try:
            await self.hold_ends(let_the_loop_settle())  # The winner may be about to be asked for.
            while self._holds_calls or self.is_settling:
                self._attempt.check()
                self.stir()
                await self._held.wait()
        finally:
            del self._losers[row.call_id]
        await checkpoint_if_cancelled()

    def stir(self) -> None:
        """Something has changed that may let a call go on."""
        if self._stirred is None:
            self._stirred = Future()
            trio.lowlevel.spawn_system_task(self._run, name="coordinator replay")
        else:
            self._stirred.set()

    def stir_if_running(self) -> None:
        if self._stirred is not None:
            self._stirred.set()

    # The task, which lives for as long as anything waits for it

    async def _run(self) -> None:
        frame, attempt = self._frame, self._attempt
        while not attempt.is_fenced:
            stirred = self._stirred = Future()
            end = frame.next_end()
            if end is not None and end.kind == "cancel" and frame.is_due(end):
                await _wait_for_rest(attempt)
            if end is not None and end is frame.next_end() and self._hand_back(end):
                self.is_settling = True
                await let_the_loop_settle()
                self.is_settling = False
                self._moved_on.notify()
            elif end is not frame.next_end():
                continue
            elif self._held and not self._holds_calls:
                await let_the_loop_settle()  # A cancellation may be on its way to those calls.
                self._held.notify()
            elif self._waiting or self._held or (frame.is_catching_up and attempt.is_yet_to_be_told):
                await self._wait(stirred, end if frame.is_catching_up else None)
            else:
                break
        self._stirred = None
        self._release()
        self._held.notify()

    def _hand_back(self, end: CallRow) -> bool:
        frame = self._frame
        if not frame.is_due(end) or not (end.kind == "cancel" or end.call_id in self._waiting):
            return False
        if self._delayed and self._attempt.retried:
            return False
        self._before_end(end.position or 0)
        frame.hand_back(end, self._is_inherited(end))
        if end.kind == "cancel":
            self._attempt.tell("timed_out" if end.name == "timed_out" else "aborted")
        else:
            self._waiting.pop(end.call_id).set()
        return True

    async def _wait(self, stirred: Future[None], recorded: CallRow | None) -> None:
        if recorded is None:
            await stirred.wait()
            return
        is_inherited = self._is_inherited(recorded)
        is_in_doubt = is_inherited and self._may_never_come(recorded)
        # The handler's own sleeps start again, so it may need as long to get to an end as it first did.
        patience = min(LEAST_PATIENCE_SECONDS + (recorded.elapsed_ms or 0) / 1000, _MOST_PATIENCE_SECONDS)
        with trio.move_on_after(_QUIET_SECONDS if is_in_doubt else patience):
            await stirred.wait()
            return
        await let_the_loop_settle()  # If the process was frozen, the handler's timers are due as well.
        if stirred.done or self._attempt.replay.journal_uses:
            return
        if not is_in_doubt:
            logger.warning(
                "the replay of submission %r has not come to %s, so its calls may end in another order",
                recorded.submission_id,
                recorded.in_words,
            )
        if is_inherited:
            self._environment.reached("retry.diverged" if is_in_doubt else "retry.lost_patience")
            self._make_inheritance_late()
        else:
            self.give_up()

    def _is_inherited(self, end: CallRow) -> bool:
        """Positions and submissions are numbered by one sequence, so the inherited ends are those below."""
        return (end.position or 0) < self._attempt.row.sequence and end.kind != "cancel"

    def _may_never_come(self, inherited: CallRow) -> bool:
        frame, position = self._frame, inherited.position or 0
        if any(it < position for it in self._losers.values()) or frame.may_have_gone_past(inherited):
            return True
        # In a replay of the retry, a new call that was cancelled while it was held has a record.
        waiting = (frame.order[it] for it in self._waiting if it in frame.order)
        cancelled = (it for it in waiting if it.status == "cancelled")
        return inherited.is_shared is None and not all(map(self._is_inherited, cancelled))

    def _make_inheritance_late(self) -> None:
        """Unlike giving up, this is stored, and keeps the order of the retry's own ends."""
        for end in self._frame.make_late(self._attempt.row.sequence):
            self._store_late(end.call_id)
        self._release()

    def give_up(self) -> None:
        self._environment.reached("replay.diverged")
        self._frame.stop_following()
        self._release()
        self.stir_if_running()

    def _release(self) -> None:
        self._moved_on.notify()
        for call_id in list(self._waiting):
            if self._attempt.is_fenced or call_id not in self._frame.order:
                self._waiting.pop(call_id).set()


async def tell_when_caught_up(attempt: Attempt) -> None:
    """Cancel a replaying handler once it is back where it was, so that it leaves the blocks that it was in.

    That is at its first unfinished call. A handler that was waiting for something of its own makes none,
    and is known by its silence.
    """
    replay = attempt.replay
    while attempt.is_yet_to_be_told and not attempt.has_ended:
        await _wait_for_rest(attempt)
        signs = [replay.has_met_unfinished, next(replay.root.unclaimed(), None) is None]
        is_quiet = trio.current_time() - replay.last_active_at >= _QUIET_SECONDS
        if not replay.root.order and (all(signs) or (any(signs) and is_quiet)):
            attempt.tell()
        else:
            await trio.sleep(_POLL_SECONDS)
