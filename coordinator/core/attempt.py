"""One run of a handler: its clock, its cancellation, and the fence around its writes.

An attempt is told of events from three sides: by the handler's task, by timers, and by its session. It
stores nothing itself. It notes the event and wakes its session, which then looks at it as a whole
(`lifecycle.py`). So no event is a message that a fault in the actor could lose.

An attempt ends in steps, each of which happens once and is never undone:

1. It gets an `ending`: an abort, its timeout or a stop. The first counts, and its clock stops.
2. It is *told*: its task is cancelled. A handler that is replaying is told only once it is back where it
   was, so that it leaves the blocks that it was in and their cleanup runs.
3. It `has_ended`: its task is over, or has outlasted the grace.

It is *fenced* when its session lets go of it, and from then on nothing that it does is recorded. A stop
fences it first and tells it second, which makes the stop a crash that costs nothing. Otherwise what the
handler does as it unwinds would be recorded, ahead of what it was doing.
"""

import logging
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, Literal, Protocol, TypeAlias

from msgspec import Struct

from coordinator_storage.errors import StaleAttempt
from coordinator_storage.journal import Transaction
from coordinator_storage.loops import Future
from coordinator_storage.sessions.ledger import SessionLedger
from coordinator_storage.sessions.tables import EntryKind
from coordinator_storage.submissions import recovery
from coordinator_storage.submissions.ledger import Verdict
from coordinator_storage.submissions.records import SubmissionInput
from coordinator_storage.submissions.tables import SubmissionRow, failure_of, retried_by, trace_of
from coordinator_storage.submissions.waiting import RATE
from coordinator_storage.turns.calls import CallRow
from coordinator_storage.turns.spans import begin_span, read_spans
from coordinator_storage.values import Json, to_ms

from ..settings import Settings
from ..traces import TurnSpans
from .replay import Replay
from .timers import Timers

CancelReason: TypeAlias = Literal["aborted", "timed_out", "stopping"]

logger = logging.getLogger("coordinator")

_LEAST_REPLAY_SECONDS = 1.0
_MOST_OWN_TIMER_SECONDS = 60.0
_REPLAY_SLICES = 4
_MOST_STEPS_SHOWN = 100


class Conclusion(Struct, frozen=True):
    """How a handler ended by itself. `state` is the session's new state, if the handler touched it."""

    verdict: Verdict
    state: str | None = None


class Waker(Protocol):
    def wake(self, key: str, /) -> None:
        """Have the session look at what has changed, once the caller has had its chance to change more."""


class Attempt:
    """Others read its public fields, and change it only through its methods."""

    __slots__ = (
        *("row", "input", "session", "id", "number", "replay", "hop_count", "empty_takes"),
        *("ending", "cancel_reason", "was_told_early", "is_fenced", "has_ended", "conclusion", "tracing"),
        *("_settings", "_timers", "_waker", "_cancel_task", "_on_interruption", "_deadline", "_ms_left"),
        *("_batches", "_notes", "_taken", "_mark", "_stopped", "_durable_waits", "_blocking_waits"),
        *("_has_own_timeout", "_may_run", "_pauses", "_resumers", "_rates", "last_meta", "retried"),
    )

    def __init__(
        self,
        row: SubmissionRow,
        input: SubmissionInput,
        session: SessionLedger,
        records: list[CallRow] | None,
        settings: Settings,
        timers: Timers,
        waker: Waker,
    ) -> None:
        self.row = row
        self.input = input
        self.session = session
        self.id = row.attempt_id or ""
        self.number = row.attempt_count
        self.retried: Sequence[str] = retried_by(row.origin) if row.origin else ()
        """The submissions whose calls it has inherited, the newest first."""
        reuses = settings.agents[input.agent].on_change == "reuse"
        self.replay = Replay(
            row.submission_id,
            row.session_key,
            records,
            timers.now,
            reuses=reuses,
            is_retry=bool(self.retried),
        )
        self.ending: CancelReason | None = None
        self.cancel_reason: CancelReason | None = None
        """What the handler has been told."""
        self.was_told_early = False
        self.is_fenced = False
        self.has_ended = False
        self.conclusion: Conclusion | None = None
        self.tracing: TurnSpans | None = None
        self.hop_count = row.hop_count
        self.last_meta = input.reply_to and input.reply_to.meta
        """That of the last message that it has been given."""
        self.empty_takes = 0
        """How many waits for a follow-up have expired since then."""
        self._settings = settings
        self._timers = timers
        self._waker = waker
        self._cancel_task: Callable[[], object] | None = None
        self._on_interruption: Callable[[], object] | None = None
        self._deadline: float | None = None
        """Set while its clock runs. `_ms_left` holds the time while it does not."""
        self._ms_left = 0
        self._batches = (0, 0)
        self._notes: list[tuple[EntryKind, str]] = []
        self._taken: dict[str, None] = {}
        self._mark: CallRow | None = None
        self._stopped: Literal["at work", "waiting"] | None = None
        self._durable_waits: dict[str, Future[CallRow]] = {}
        self._blocking_waits = 0
        self._has_own_timeout = False
        self._rates: tuple[str, ...] = ()
        self._may_run = True
        self._pauses = 0
        self._resumers: list[Callable[[], object]] = []

    @property
    def first_submission_id(self) -> str:
        """What the outside world knows a step by is derived from this, so that a retry is a repeat to it."""
        return self.retried[-1] if self.retried else self.row.submission_id

    # Its clock

    def start_clock(self, now: int) -> None:
        milliseconds = recovery.deadline(self.row, self.input.durability, now) - now
        if self.number > 1 and self.input.durability is None:  # A clock that was set back grants no more.
            milliseconds = min(milliseconds, to_ms(self._settings.agents[self.input.agent].timeout))
        self._deadline = self._timers.now() + milliseconds / 1000
        if milliseconds <= self._settings.lease * 1000:
            self.set_timeout()

    def set_timeout(self) -> None:
        """Few turns outlast a lease, so a distant deadline gets its timer when the lease is renewed."""
        if self._deadline is not None and self._timers.callback_of(self) is None:
            self._timers.set(self, self._deadline - self._timers.now(), self._time_out)

    @property
    def ms_left(self) -> int:
        if self._deadline is None:
            return self._ms_left
        return to_ms(max(self._deadline - self._timers.now(), 0))

    def stop_clock(self) -> int:
        """Return the milliseconds that are left."""
        if self._deadline is not None:
            self._ms_left, self._deadline = self.ms_left, None
            self._timers.cancel(self)
        return self._ms_left

    def _time_out(self) -> None:
        self._ms_left, self._deadline = 0, None
        self.cancel("timed_out")

    # Its task

    @property
    def is_alive(self) -> bool:
        return self._cancel_task is not None

    def begin(self, cancel_task: Callable[[], object], on_interruption: Callable[[], object]) -> None:
        """Its task is about to call the handler. `on_interruption` hears of each step towards its end."""
        self._cancel_task, self._on_interruption = cancel_task, on_interruption
        if (tracer := self._settings.tracer) is not None and not self.is_fenced:
            row, sent = self.row, trace_of(self.row.origin)
            self.tracing = TurnSpans(
                tracer, self.input.agent, row.session_key, row.submission_id, self.number, sent
            )
            self.tracing.enter()
        if self.is_yet_to_be_told:
            self._limit_replay()

    def end(self, conclusion: Conclusion | None) -> None:
        """Its task is over. With no conclusion, the reason that it was told decides."""
        self._cancel_task = None
        if not self.has_ended:
            self.has_ended, self.conclusion = True, conclusion
            self._waker.wake(self.row.session_key)

    # Ending it

    @property
    def is_yet_to_be_told(self) -> bool:
        return self.ending is not None and self.cancel_reason is None and not self.is_fenced

    def cancel(self, reason: Literal["aborted", "timed_out"]) -> None:
        if self.ending is None and not (self.has_ended or self.is_fenced):
            self.stop_clock()
            self.ending = reason
            if self.replay.is_live:
                self.tell()
                return
            if self.is_alive:
                self._limit_replay()
            self._waker.wake(self.row.session_key)

    def _limit_replay(self) -> None:
        seconds = max(self._settings.cancel_grace, _LEAST_REPLAY_SECONDS)
        seconds += min(self.replay.own_timer_seconds, _MOST_OWN_TIMER_SECONDS)
        self._tell_after(_REPLAY_SLICES, seconds / _REPLAY_SLICES)
        self._notify()

    def _tell_after(self, slices: int, seconds: float) -> None:
        """The time is counted in slices, so that a frozen process loses only one."""
        if slices:
            self._timers.set(self, seconds, partial(self._tell_after, slices - 1, seconds))
        else:
            self.was_told_early = True
            self.tell()

    def tell(self, reason: CancelReason | None = None) -> None:
        """Cancel the handler now. One that outlasts the grace is settled without it."""
        if self.cancel_reason is not None or self.has_ended:
            return
        self.stop_clock()
        self.cancel_reason = self.ending = reason or self.ending or "stopping"
        if self._cancel_task is None:
            self.end(None)
            return
        if not self.is_fenced:
            self._mark = self.replay.mark_cancellation(self.ending)
            if self.tracing is not None:  # Its cleanup is work.
                self.tracing.wake()
        self._cancel_task()
        self._timers.set(self, self._settings.cancel_grace, self._give_up)
        self._notify()
        self._waker.wake(self.row.session_key)

    def _notify(self) -> None:
        if self._on_interruption is not None:
            self._on_interruption()

    def _give_up(self) -> None:
        if not self.has_ended:
            logger.warning("the handler of submission %r ignores cancellation", self.row.submission_id)
            self.has_ended = True
            self._waker.wake(self.row.session_key)

    def fence(self) -> None:
        self.is_fenced = True
        if self.tracing is not None:  # Here and not in its task, which may ignore cancellation.
            failure = failure_of(self.row) if self.row.outcome == "failed" else None
            self.tracing.end(self.row.outcome, (failure.type or failure.code) if failure else None)
        self._notify()
        self._on_interruption = None

    def abandon(self) -> None:
        """End it without a word to the journal, because what it knew of the session is void."""
        self.fence()
        self.tell("stopping")

    def stop(self) -> None:
        """Abandon it, and have the session store that this was no fault of its own."""
        if not (self.is_fenced or self.has_ended):
            self._stopped = "waiting" if self.only_waits else "at work"
            self.abandon()
            self._waker.wake(self.row.session_key)

    def take_stop(self) -> Literal["at work", "waiting"] | None:
        """Say, once, what it was doing when it was stopped."""
        stopped, self._stopped = self._stopped, None
        return stopped

    def take_mark(self) -> CallRow | None:
        """Return, once, the row that says where the handler was cancelled."""
        mark, self._mark = self._mark, None
        return None if self.is_fenced else mark

    def detach(self) -> None:
        """Its session has let go of it."""
        self.stop_clock()  # Its end may yet fail to commit, and then the time that it had left counts.
        self._timers.cancel(self)
        self.fence()

    def release_waiters(self) -> None:
        """Its end is durable, or never will be. Tasks that its handler left behind must not wait on."""
        for resume in self._resumers:
            resume()
        for ended in self._durable_waits.values():
            ended.fail(self.stale())

    # Waits, by which the session parks it and wakes it

    @property
    def only_waits(self) -> bool:
        return 0 < self.replay.active_calls <= len(self._durable_waits) + self._blocking_waits

    @property
    def awaited(self) -> Set[str]:
        """The ids of the calls that wait, or that stand in for a durable wait."""
        return self._durable_waits.keys()

    @property
    def is_blocked(self) -> bool:
        """Whether it waits for another submission, which no restart would remember."""
        return self._blocking_waits > 0

    @property
    def pause_reason(self) -> Literal["parked", "woken"]:
        """A handler's own timeout, and its place in line for a rate, need it to be replayed at open."""
        return "woken" if self._has_own_timeout or self._rates else "parked"

    @property
    def waits_for(self) -> str | None:
        return RATE + self._rates[0] if self._rates else None

    @contextmanager
    def waiting_for_rate(self, call_id: str, rate: str, ended: Future[Any]) -> Iterator[None]:
        """No row says so, but it parks the turn as a durable wait does."""
        self._rates += (rate,)
        self.add_wait(call_id, ended)
        self.notice_activity()
        try:
            yield
        finally:
            index = self._rates.index(rate)
            self._rates = self._rates[:index] + self._rates[index + 1 :]
            self.remove_wait(call_id)

    def note_own_timeout(self) -> None:
        self._has_own_timeout = True

    def add_wait(self, call_id: str, ended: Future[CallRow]) -> None:
        self._durable_waits[call_id] = ended

    def remove_wait(self, call_id: str) -> None:
        self._durable_waits.pop(call_id, None)

    def end_wait(self, wait: CallRow) -> None:
        """The handler hears of it once it may run."""
        if ended := self._durable_waits.pop(wait.call_id, None):
            self._resumers.append(partial(ended.set, wait))

    def count_blocking_waits(self, change: int) -> None:
        self._blocking_waits += change

    def notice_activity(self) -> None:
        """A call has begun to wait or has ended, which may leave the handler with nothing to do but wait."""
        if self._durable_waits or self._blocking_waits or not self._may_run:
            self._waker.wake(self.row.session_key)

    def permission(self) -> Future[None] | None:
        """What to wait for before it works, if anything: a slot, and the commit that says it is awake."""
        if self._may_run or self.is_fenced:
            return None
        resumed: Future[None] = Future()
        self._resumers.append(resumed.set)
        self._waker.wake(self.row.session_key)
        return resumed

    def pause(self) -> None:
        self._may_run = False
        self._pauses += 1

    def permit(self, tx: Transaction) -> None:
        tx.after(partial(self._permit, self._pauses))

    def _permit(self, pauses: int) -> None:
        self._may_run |= self._pauses == pauses

    def resume(self, tx: Transaction) -> None:
        """Let all that waits for permission go on, once `tx` is durable."""
        for resume in self._resumers:
            tx.after(resume)
        self._resumers.clear()

    # What it writes

    def stale(self) -> StaleAttempt:
        return StaleAttempt(
            f"attempt {self.number} at submission {self.row.submission_id!r} is over, and may do nothing more"
        )

    def check(self) -> None:
        if self.is_fenced:
            raise self.stale()

    def begin_span(self, row: CallRow, now: int) -> None:
        row.spans = begin_span(row.spans, now, self.number, self.row.started_at)

    def running_steps(self) -> dict[str, int]:
        """The record of an earlier attempt may have a span that a crash left open."""
        steps = islice(self.replay.steps_in_flight(), _MOST_STEPS_SHOWN)
        tries = ((row.path, span) for row in steps for span in read_spans(row.spans)[-1:])
        return {path: it.began_at for path, it in tries if it.took_ms is None and it.attempt == self.number}

    def note_write(self, tx: Transaction) -> None:
        if tx.batch != self._batches[1]:
            self._batches = (self._batches[1], tx.batch)

    def wrote_to(self, batch: int | None) -> bool:
        """For the batch that is being committed: only it and the one after can be in doubt."""
        return batch in self._batches

    @property
    def notes(self) -> Sequence[tuple[EntryKind, str]]:
        return self._notes

    def add_note(self, kind: EntryKind, data: str) -> None:
        self._notes.append((kind, data))

    def has_taken(self, row: SubmissionRow) -> bool:
        """Say whether this attempt has been given that joined message."""
        return row.submission_id in self._taken

    @property
    def taken_count(self) -> int:
        return len(self._taken)

    def note_empty_take(self) -> None:
        self.empty_takes += 1

    def take_inherited(self, meta: Json, hop_count: int) -> None:
        """The message itself has settled, with the turn that this one retries."""
        self.last_meta = meta
        self.hop_count = max(self.hop_count, hop_count)

    def take(self, row: SubmissionRow, input: SubmissionInput | None) -> None:
        self.last_meta = input and input.reply_to and input.reply_to.meta
        self._taken[row.submission_id] = None
        self.empty_takes = 0
        if self.tracing is not None:
            self.tracing.link(row.submission_id, trace_of(row.origin))
        self.hop_count = max(self.hop_count, row.hop_count)
