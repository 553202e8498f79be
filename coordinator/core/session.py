"""One session in memory: its ledgers, its open waits, its attempt and its phase.

Memory runs ahead of the disk. Each method changes the one and adds the same change to a transaction, and
whatever would reveal the change is put off until that is durable, with `tx.after`.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Literal, Protocol, TypeAlias

import attrs

from coordinator_storage.environment import Environment
from coordinator_storage.journal import Transaction
from coordinator_storage.sessions.ledger import SessionLedger
from coordinator_storage.submissions import recovery, sequence
from coordinator_storage.submissions.ledger import SubmissionLedger
from coordinator_storage.submissions.records import SubmissionInput
from coordinator_storage.submissions.tables import SubmissionRow, waiting_since
from coordinator_storage.submissions.waiting import explain
from coordinator_storage.turns.calls import CALLS, CallRow, CallStatus
from coordinator_storage.turns.spans import end_span
from coordinator_storage.values import dumps

from ..measures import Measures
from ..records import Count, SessionStatus, Waiting
from ..settings import Settings
from . import phases
from .attempt import Attempt, Waker
from .commands import Addition, Command, Ending
from .payloads import PayloadCache
from .phases import Move, Phase
from .scheduler import Scheduler
from .subscribers import Subscribers
from .timers import Timers
from .work import Interruptions, Work

Hold: TypeAlias = Literal["stopping", "unregistered", "lease", "suspect", "debounce"]

_WHY_HELD: dict[Hold, str] = {
    "stopping": "the coordinator is stopping",
    "unregistered": "agent {agent!r} is not registered",
    "lease": "it waits for the lease of its last attempt to lapse",
    "suspect": "it was interrupted several times, and restarts alone",
    "debounce": explain("debounce"),
}
_WAITS = {"step": "the next try of step", "follow_up": "a follow-up in"}


class Hooks:
    """A feature's part in a session's own transactions. The base class adds nothing."""

    def on_settle(self, session: "SessionState", ending: Ending, /) -> Addition | None:
        return None

    def on_abort(
        self, session: "SessionState", submission_id: str | None, subagents: bool, /
    ) -> Addition | None:
        """With `None`, the whole session is aborted. `subagents` says whether they are too."""
        return None

    def on_delete(self, session: "SessionState", by_retention: bool, /) -> Addition | None:
        return None


class Effects(Waker, Protocol):
    """All that a session has done for it outside the core."""

    def launch(self, attempt: Attempt, /) -> None:
        """Start the task of an attempt whose claim is durable."""

    def remind(
        self,
        timer: Hashable,
        seconds: float,
        key: str,
        command: Command,
        /,
        *args: object,
        due_at: int | None = None,
    ) -> None:
        """Run the command in that session later, unless the timer is cancelled."""


@attrs.frozen(kw_only=True)
class Shared:
    """What the sessions of one opening of the journal have in common. Each part owns its own state."""

    settings: Settings
    environment: Environment
    owner_id: str
    new_attempt_id: Callable[[], str]
    is_sole_owner: bool
    """Whether every earlier owner is known to be gone, so that its leases need not be waited out."""
    sequence: sequence.Sequence
    scheduler: Scheduler
    timers: Timers
    work: Work
    interruptions: Interruptions
    subscribers: Subscribers
    counts: Counter[Count]
    measures: Measures
    hooks: Sequence[Hooks]
    effects: Effects


class SessionState:
    """`attempt` is one that an earlier state of this session, lost to a fault, had abandoned."""

    __slots__ = (
        *("shared", "key", "ledger", "submissions", "payloads", "phase", "attempt"),
        *(
            "_waits",
            "_hold",
            "_waited_out",
            "_lost_attempt_id",
            "_published_offset",
            "_priorities",
            "_last_alone",
        ),
    )

    def __init__(
        self,
        shared: Shared,
        ledger: SessionLedger,
        unsettled: Iterable[SubmissionRow] = (),
        waits: Iterable[CallRow] = (),
        attempt: Attempt | None = None,
    ) -> None:
        self.shared = shared
        self.key = ledger.row.session_key
        self.ledger = ledger
        self.submissions = SubmissionLedger(self.key, shared.sequence, unsettled)
        self.payloads = PayloadCache(shared.environment.tuning.window_bytes)
        self.phase: Phase = "ready" if attempt is None else "cancelling"
        self.attempt = attempt
        self._waits = {wait.call_id: wait for wait in waits}
        self._hold: Hold = "stopping"
        self._waited_out: tuple[str, ...] = ()
        self._lost_attempt_id: str | None = None
        self._published_offset = ledger.last_offset
        self._priorities: dict[int | None, int] | None = None
        """Each priority that a message was given, with the sequence of the last that has it."""
        self._last_alone = 0
        """The sequence of the last message that joins no turn."""
        for row in self.submissions.queue.values():
            self._note_queued(row, joins=row.kind == "dispatch")

    @property
    def agent(self) -> str:
        return self.ledger.row.agent

    # Its phase

    def move(self, move: Move) -> None:
        self.phase = phases.after(self.phase, move)
        self.shared.work.note_phase(self.key, self.phase, self.attempt)

    def admit(self, tx: Transaction, input: SubmissionInput, priority: int | None) -> SubmissionRow:
        is_next = self.submissions.head is None
        row = self.submissions.admit(tx, input)
        row.priority = priority
        self.payloads.offer(row, input, always=is_next)
        self.shared.work.add_submission(row.submission_id)
        self._make_ready(tx, row, joins=input.join_while_busy)
        return row

    def enqueue(self, tx: Transaction, row: SubmissionRow) -> None:
        """For a message that was admitted with a delay."""
        self.submissions.enqueue(tx, row)
        self._make_ready(tx, row, joins=row.kind == "dispatch")

    def _make_ready(self, tx: Transaction, row: SubmissionRow, *, joins: bool) -> None:
        """It counts as busy from here: its sender may get the receipt before `advance` has run."""
        self.submissions.mark_ready(tx, row.submission_id)
        self._note_queued(row, joins=joins)
        if self.phase == "idle":
            self.move("look")
        elif self._waits:
            self.offer_follow_up(tx)

    def _note_queued(self, row: SubmissionRow, *, joins: bool) -> None:
        if not joins:
            self._last_alone = row.sequence
        if row.priority is not None or self._priorities:
            self._priorities = (self._priorities or {}) | {row.priority: row.sequence}

    def may_gather(self, head: SubmissionRow) -> bool:
        """Say whether the head may wait for more to join it. That would hold up any that cannot join."""
        return self._last_alone < head.sequence

    def request_slot(self, tx: Transaction, head: SubmissionRow) -> bool:
        """Say whether it has one. An urgent message cannot overtake the head, so it lends it its priority."""
        scheduler, row = self.shared.scheduler, self.ledger.row
        usual = self.shared.settings.agents[row.agent].priority
        priority = usual if head.priority is None else head.priority
        for behind, last in self._priorities.items() if self._priorities else ():
            if last > head.sequence:
                priority = max(priority, usual if behind is None else behind)
        if not (has_slot := scheduler.request(self.key, row.agent, row.tenant, priority)):
            self.submissions.note_wait(tx, head, scheduler.why_waiting(self.key))
        return has_slot

    def hold(self, reason: Hold) -> None:
        self.shared.scheduler.release(self.key)
        self._hold = reason
        self.move("hold")

    def attach(self, attempt: Attempt) -> None:
        self.attempt, self._waited_out = attempt, ()
        self.shared.work.add_attempt(attempt)
        self.move("start")

    def detach(self, tx: Transaction, attempt: Attempt, *, is_lost: bool) -> None:
        """Fence the attempt off, and free what it held. A lost one counts as alive until its lease lapses."""
        self.attempt, self._lost_attempt_id = None, attempt.id if is_lost else None
        attempt.detach()
        self.shared.scheduler.release(self.key)
        self.move("finish")
        tx.after(partial(self.shared.work.remove_attempt, attempt))

    def is_known_interrupted(self, row: SubmissionRow) -> bool:
        """For a running row that has no attempt here: whether it can have none elsewhere."""
        is_ours = self.shared.is_sole_owner or row.owner_id == self.shared.owner_id
        return row.status == "terminalizing" or (is_ours and row.attempt_id != self._lost_attempt_id)

    def has_waited_out(self, what: str) -> bool:
        return what in self._waited_out

    def note_waited_out(self, _: Transaction, what: str) -> None:
        self._waited_out = (*self._waited_out[-1:], what)

    def check(self) -> None:
        """At rest: raise unless the slot, the attempt and the stored row agree with the phase."""
        running = self.submissions.running
        phases.check(
            self.phase,
            running is not None or bool(self.submissions.queue),
            self.attempt is not None,
            self.shared.scheduler.slot_of(self.key),
            running is not None and running.pause_reason is not None,
        )

    def report_waiting(self) -> None:
        """At rest, so that a message which starts at once costs nothing here."""
        if queue := self.submissions.queue:
            self.shared.measures.messages.put(self.key, waiting_since(next(iter(queue.values()))))
        else:
            self.shared.measures.messages.discard(self.key)

    def publish_entries(self, tx: Transaction) -> None:
        """Have watchers hear of the entries that `tx` adds."""
        after, until = self._published_offset, self.ledger.last_offset
        self._published_offset = until
        if after != until and self.shared.subscribers.has_watchers:
            tx.after(partial(self.shared.subscribers.publish_entries, self.agent, self.key, after, until))

    # Recorded calls

    def record(self, tx: Transaction, attempt: Attempt, row: CallRow) -> None:
        """Store the row of a call that is in flight."""
        attempt.note_write(tx)
        for stamped in attempt.replay.stamp(row, partial(self.shared.sequence.next, tx)):
            stamped.created_at = stamped.created_at or tx.now
            tx.put(CALLS, stamped)

    @property
    def waits(self) -> Mapping[str, CallRow]:
        """The open durable waits of its running submission."""
        return self._waits

    @property
    def is_asleep(self) -> bool:
        running = self.submissions.running
        return running is not None and recovery.is_asleep(running) and bool(self._waits)

    def open_wait(self, tx: Transaction, attempt: Attempt, wait: CallRow) -> None:
        if wait.kind != "step":  # A backoff is the gap between two tries' spans.
            attempt.begin_span(wait, tx.now)
        self.record(tx, attempt, wait)
        self._waits[wait.call_id] = wait

    def offer_follow_up(self, tx: Transaction) -> None:
        """End the waits for a follow-up, if the next message is not one that they have found in their way."""
        if self.submissions.queue:
            for wait in [it for it in self._waits.values() if it.kind == "follow_up"]:
                if not self.is_in_the_way_of(wait):
                    self.end_wait(tx, wait, "done")

    def is_in_the_way_of(self, wait: CallRow) -> bool:
        """Say whether the next message is one that this wait for a follow-up has found unable to join."""
        first = next(iter(self.submissions.queue), None)
        return first is not None and wait.kind == "follow_up" and wait.data == dumps(first)

    def end_wait(self, tx: Transaction, wait: CallRow, status: CallStatus, result: str | None = None) -> None:
        """Record how an open wait ended, and wake its turn, whether that has a task or not."""
        del self._waits[wait.call_id]
        wait.status, wait.result, wait.waiting_since = status, result, None
        if wait.kind != "step":
            wait.spans = end_span(wait.spans, tx.now)
        attempt = self.attempt
        if attempt is not None and attempt.replay.is_in_flight(wait.call_id):
            self.record(tx, attempt, wait)
        else:
            if status != "cancelled":
                # With no handler to ask, the other waits tell how many calls had begun.
                beside = [it.calls_begun for it in (wait, *self._waits.values()) if it.place == wait.place]
                wait.position = self.shared.sequence.next(tx)
                wait.calls_begun = max(filter(None, beside), default=None)
            if attempt is not None:
                attempt.replay.note_end(wait)
            tx.put(CALLS, wait)
        self.mark_woken(tx)
        tx.after(partial(self._drop_timer, wait.call_id))
        if attempt is not None and status != "cancelled":
            attempt.end_wait(wait)

    def _drop_timer(self, call_id: str) -> None:
        """A step's backoffs share an id, and a replay can open the next before this end is durable."""
        if call_id not in self._waits:
            self.shared.timers.cancel(call_id)

    def mark_woken(self, tx: Transaction) -> None:
        """Store that a parked turn has work again. Its clock stands still until it has a slot."""
        running = self.submissions.running
        if running is not None and running.pause_reason == "parked":
            self.submissions.pause(tx, running, "woken", running.time_left_ms)

    # Looking

    def status(self, _: Transaction) -> SessionStatus:
        head, reason = self.submissions.head, self._why_not_running()
        waits = tuple(
            Waiting(kind=it.kind, name=it.name, id=it.call_id, since=it.waiting_since or 0, due_at=it.due_at)
            for it in self._waits.values()
        )
        state: Literal["idle", "queued", "running", "waiting"]
        if head is None:
            state, since = "idle", None
        elif reason is None:
            state, since = "running", head.started_at
        elif head.status == "queued":
            state, since = "queued", head.accepted_at
        else:
            state, since = "waiting", min((wait.since for wait in waits), default=head.started_at)
        return SessionStatus(
            state=state,
            submission_id=head.submission_id if head else None,
            since=since,
            attempt=head.attempt_count if head else 0,
            reason=reason,
            waiting_for=waits,
            backlog=len(self.submissions.queue),
            delayed=self.ledger.row.delayed_count,
            running_steps=self.attempt.running_steps() if self.attempt else {},
        )

    def _why_not_running(self) -> str | None:
        match self.phase:
            case "held":
                return _WHY_HELD[self._hold].format(agent=self.agent)
            case "ready" | "unblocked" | "woken":
                if not self.shared.scheduler.is_open:
                    return _WHY_HELD["stopping"]
                if self.shared.scheduler.slot_of(self.key) == "none":  # Mail precedes `advance` only then.
                    return "it is restarting after an internal error"
                cause = self.shared.scheduler.why_waiting(self.key)
                return "it waits for a run slot" if cause is None else explain(cause)
            case "blocked" if self.attempt is not None and self.attempt.is_blocked:
                return "it waits for another submission"
            case "blocked" | "parked" if self.attempt is not None and self.attempt.waits_for:
                return explain(self.attempt.waits_for)
            case "blocked" | "parked" | "asleep":
                names = [f"{_WAITS.get(wait.kind, wait.kind)} {wait.name!r}" for wait in self._waits.values()]
                return f"it waits for {', '.join(names) or 'a timeout of its own'}{self._what_cannot_join()}"
        return None

    def _what_cannot_join(self) -> str:
        if any(map(self.is_in_the_way_of, self._waits.values())):
            return f", but the next message, {next(iter(self.submissions.queue))!r}, cannot join it"
        return ""
