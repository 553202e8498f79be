"""Session actors: each has a mailbox, and runs its session's commands one at a time.

An actor has no task. Commands do not await, so they never overlap, and one task serves all actors. It
takes half of the queue as a round, and gives each one command in turn until all are at rest. Then it
yields, so that the round's commit can begin while the next round is at work. Running the same code for
many actors in a row is also a fifth faster than finishing each, since it stays in the processor's caches.

A command that reads is suspended, and its actor with it. One task makes the looks of all suspended
commands as one read, and resumes each with its rows, before anything else can change them. A `query` gets
a task of its own. Whichever task resumes an actor goes on with its next commands.

An actor is a cache of what the journal holds. So it may be dropped at any time, provided that its
successor reads the disk only once all that it wrote is durable. That is how an idle actor retires, and
how one recovers from a bug that may have left its memory half changed.
"""

import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from functools import partial
from types import GeneratorType
from typing import Any, TypeAlias, TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from coordinator_storage.errors import CoordinatorError, Unavailable
from coordinator_storage.journal import Journal, Transaction
from coordinator_storage.journal.tables import Read
from coordinator_storage.loops import Future, Signal
from coordinator_storage.sessions.loading import read_session
from coordinator_storage.submissions.transitions import BrokenInvariant

from ..core.attempt import Attempt
from ..core.commands import AtOnce, Command, Job, Reading, query
from ..core.lifecycle import advance
from ..core.session import SessionState, Shared
from ..core.timers import backoff

T = TypeVar("T")

logger = logging.getLogger("coordinator")

Message: TypeAlias = tuple[Command, tuple[object, ...], Future[Any] | None]

_FEWEST_IN_A_ROUND = 50
"""The work of fewer actors is too short to hide a commit behind."""
_MOST_IN_A_ROUND = 256
_COMMANDS_IN_A_ROUND = 512
_READS_AT_ONCE = 256

_ADVANCING: Future[Any] = Future()
"""It stands for the answer while the command in hand is `advance`."""


async def read(journal: Journal, reading: Reading[T], tx: Transaction | None = None) -> T:
    """Run a rule that belongs to no session in the caller's task. It sees the rows as a command would."""
    found = None
    while True:
        try:
            need = reading.send(found)
        except StopIteration as end:
            result: T = end.value
            return result
        found = await (need.fn(journal, *need.args) if isinstance(need, Job) else journal.look(*need))
        if tx is not None:
            tx.restart(journal.environment.now_ms(), journal.open_batch.number)


class SessionActor:
    __slots__ = (
        *("_actors", "_shared", "_journal", "_key", "_state", "_mailbox", "_answer", "_suspended"),
        *("_is_active", "_activations", "_must_advance", "_faults"),
    )

    def __init__(self, actors: "Actors", shared: Shared, journal: Journal, key: str) -> None:
        self._actors, self._shared, self._journal = actors, shared, journal
        self._key = key
        self._state: SessionState | Attempt | None = None
        """Until it has loaded: the attempt that a fault made it abandon, if any."""
        self._mailbox: deque[Message] | None = None
        self._answer: Future[Any] | None = None
        self._suspended: tuple[Reading[Any], Transaction] | None = None
        self._is_active = False
        """Whether it is in the queue, running, suspended or restarting."""
        self._activations = 0
        self._must_advance = True
        self._faults = 0

    def deliver(self, message: Message | None) -> None:
        """With no message, just have the session look at how it stands."""
        if message is None:
            self._must_advance = True
        elif self._mailbox is None:
            self._mailbox = deque((message,))
        else:
            self._mailbox.append(message)
        if not self._is_active:
            self._is_active = True
            self._activations += 1
            self._actors.enqueue(self)

    # Running commands

    def run_next(self) -> bool:
        """Run one command, and say whether there is another that can run."""
        journal, state = self._journal, self._state
        try:
            command: Any
            args: tuple[object, ...]
            if type(state) is not SessionState:
                command, args, self._answer = self._load, (), None
            elif self._must_advance and not (self._faults and self._mailbox):  # The fault may be there.
                command, args, self._answer, self._must_advance = advance, (), _ADVANCING, False
            elif self._mailbox:
                command, args, self._answer = self._mailbox.popleft()
                journal.environment.reached("actor.message")
            else:
                return self._goes_on(state)
            tx = journal.begin()
            try:
                result = command(state, tx, *args)
            except CoordinatorError as refusal:
                return self._refuse(tx, refusal)
            if type(result) is GeneratorType:
                return self._continue(result, tx, result.send, None)
            return self._complete(tx, result)
        except BaseException as error:
            self._handle_fault(error)
            return False

    def _continue(
        self, command: Reading[Any], tx: Transaction, step: Callable[[Any], Any], given: Any
    ) -> bool:
        try:
            need = step(given)
        except StopIteration as end:
            result = end.value
        except CoordinatorError as refusal:
            return self._refuse(tx, refusal)
        else:
            if tx.changes or tx.callbacks:
                raise BrokenInvariant(f"{command} reads after it has made changes")
            self._suspended = command, tx
            self._actors.read(self, need)
            return False
        return self._complete(tx, result)

    def resume(self, found: object, error: Exception | None = None) -> bool:
        """Give the suspended command what it has read, and say whether there is another that can run."""
        journal = self._journal
        if self._suspended is None or journal.failure is not None:
            return False
        (command, tx), self._suspended = self._suspended, None
        tx.restart(journal.environment.now_ms(), journal.open_batch.number)
        try:
            return self._continue(command, tx, command.throw if error else command.send, error or found)
        except BaseException as fault:
            self._handle_fault(fault)
            return False

    def _complete(self, tx: Transaction, result: Any) -> bool:
        journal, answer, state = self._journal, self._answer, self._state
        if type(state) is not SessionState:
            raise BrokenInvariant(f"session {self._key!r} ran a command before it had loaded")
        if answer is _ADVANCING and not (result or self._must_advance):
            state.check()
            state.report_waiting()
            self._faults = 0
        else:
            self._must_advance = True
        if tx.changes or tx.callbacks:
            state.publish_entries(tx)
            journal.submit(tx)
        self._answer = None
        if answer is not None and answer is not _ADVANCING:
            if type(result) is AtOnce:
                answer.set(result.value)
            else:
                journal.when_durable(partial(answer.set, result), answer.fail)
        return self._must_advance or self._goes_on(state)

    def _refuse(self, tx: Transaction, refusal: CoordinatorError) -> bool:
        """A refusal too may reveal what is not yet durable."""
        journal, answer = self._journal, self._answer
        if tx.changes or answer is _ADVANCING or type(self._state) is not SessionState:
            raise refusal
        self._answer = None
        if answer is not None:
            journal.when_durable(partial(answer.fail, refusal), answer.fail)
        return True

    # Loading and retiring

    def _load(self, abandoned: Attempt | None, tx: Transaction) -> Reading[None]:
        state = SessionState(self._shared, *(yield from query(read_session, self._key)), abandoned)
        self._state = state
        for submission_id in list(state.submissions.queue):  # A program that drove the store may not have.
            state.submissions.mark_ready(tx, submission_id)
        state.offer_follow_up(tx)

    def _goes_on(self, state: SessionState) -> bool:
        """It has nothing to advance, so it comes to rest unless it has mail."""
        if self._mailbox:
            return True
        if state.phase == "idle" or state.phase == "asleep":
            most_bytes = self._shared.environment.tuning.window_bytes // 8
            self._actors.note_idle(
                self, is_worth_keeping=state.ledger.exists and state.ledger.size <= most_bytes
            )
        self._is_active, self._mailbox = False, None
        return False

    def retire(self) -> None:
        self._journal.when_durable(partial(self._leave, self._activations))

    def _leave(self, activations: int) -> None:
        if activations == self._activations:
            self._actors.remove(self._key)

    # Faults

    def _handle_fault(self, error: BaseException) -> None:
        """Memory may be half changed, so drop it, and start again from the journal."""
        shared, state = self._shared, self._state
        if self._journal.failure is None:
            logger.error("session %r had an internal error, and is loaded again", self._key, exc_info=error)
            shared.counts["restarts"] += 1
            shared.environment.reached("actor.restarted")
            self._faults += 1
            self._is_active = self._must_advance = True
            self._suspended, self._state = None, state.attempt if isinstance(state, SessionState) else state
            if self._state is None:
                shared.scheduler.release(self._key)
            else:
                self._state.abandon()
            trouble = Unavailable(
                f"session {self._key!r} is restarting after a fault; retry with the same key"
            )
            self.refuse(trouble, only_in_hand=self._faults == 1)
            self._actors.enqueue_later(self, backoff(shared.environment, self._faults, 0.01, 30.0))
        if not isinstance(error, Exception):
            raise error

    def refuse(self, error: CoordinatorError, *, only_in_hand: bool = False) -> None:
        """Fail the commands that somebody waits for."""
        answers, self._answer = [self._answer], None
        if self._mailbox and not only_in_hand:
            answers += (answer for _, _, answer in self._mailbox)
            self._mailbox = deque(message for message in self._mailbox if message[2] is None)
        for answer in answers:
            if answer is not None and answer is not _ADVANCING:
                answer.fail(type(error)(*error.args))


class Actors:
    """The actors of one opening of the journal, and the queue in which they wait to run."""

    def __init__(self, shared: Shared, journal: Journal, nursery: trio.Nursery) -> None:
        self._shared = shared
        self._journal = journal
        self._nursery = nursery
        self._by_key: dict[str, SessionActor] = {}
        self._idle: OrderedDict[SessionActor, None] = OrderedDict()
        self._queue: deque[SessionActor] = deque()
        self._got_work: Future[None] = Future()
        self._looks: deque[tuple[SessionActor, Sequence[Read]]] = deque()
        self._got_look = Signal()
        nursery.start_soon(self._serve_queue)
        nursery.start_soon(self._serve_looks)

    def __len__(self) -> int:
        return len(self._by_key)

    @enable_ki_protection
    def deliver(self, key: str, message: Message | None = None) -> None:
        if (actor := self._by_key.get(key)) is None:
            actor = self._by_key[key] = SessionActor(self, self._shared, self._journal, key)
        actor.deliver(message)

    def _run_round(self, actors: list[SessionActor]) -> None:
        journal, commands = self._journal, 0
        while actors and commands < _COMMANDS_IN_A_ROUND:
            commands += len(actors)
            actors = [actor for actor in actors if journal.failure is None and actor.run_next()]
        for actor in actors:
            self.enqueue(actor)

    def refuse_all(self, error: CoordinatorError) -> None:
        for actor in self._by_key.values():
            actor.refuse(error)

    # For the actors

    def enqueue(self, actor: SessionActor) -> None:
        self._idle.pop(actor, None)
        self._queue.append(actor)
        if not self._got_work.done:
            self._got_work.set()

    def enqueue_later(self, actor: SessionActor, seconds: float) -> None:
        """After that time, and once all that it wrote is durable."""
        durably = partial(self._journal.when_durable, partial(self.enqueue, actor))
        self._shared.timers.set(actor, seconds, durably)

    def note_idle(self, actor: SessionActor, *, is_worth_keeping: bool) -> None:
        environment = self._shared.environment
        if is_worth_keeping and len(self._idle) < environment.tuning.idle_actors:
            self._idle[actor] = None
            return
        environment.reached("actor.retired")
        if is_worth_keeping:
            self._idle[actor] = None
            actor, _ = self._idle.popitem(last=False)
        actor.retire()

    def remove(self, key: str) -> None:
        del self._by_key[key]

    def read(self, actor: SessionActor, need: Sequence[Read] | Job) -> None:
        if isinstance(need, Job):
            self._nursery.start_soon(self._serve_job, actor, need)
        else:
            self._looks.append((actor, need))
            self._got_look.notify()

    # Their tasks

    @enable_ki_protection
    async def _serve_queue(self) -> None:
        queue = self._queue
        while self._journal.failure is None:
            if queue:
                await trio.lowlevel.checkpoint()
            else:
                self._got_work = Future()
                await self._got_work.wait()
            size = min(max(len(queue) // 2, _FEWEST_IN_A_ROUND), _MOST_IN_A_ROUND, len(queue))
            self._run_round([queue.popleft() for _ in range(size)])

    @enable_ki_protection
    async def _serve_job(self, actor: SessionActor, job: Job) -> None:
        found = error = None
        try:
            found = await job.fn(self._journal, *job.args)
        except Exception as raised:
            error = raised
        if actor.resume(found, error):
            self._run_round([actor])

    @enable_ki_protection
    async def _serve_looks(self) -> None:
        reads_in_a_row = 0
        while self._journal.failure is None:
            if not self._looks or reads_in_a_row >= _READS_AT_ONCE:
                reads_in_a_row = 0
                await (trio.lowlevel.checkpoint() if self._looks else self._got_look.wait())
            waiting = []
            while self._looks and reads_in_a_row < _READS_AT_ONCE:
                waiting.append(self._looks.popleft())
                reads_in_a_row += len(waiting[-1][1])
            try:
                answers = await self._journal.look_each([reads for _, reads in waiting])
            except Exception:  # Let it fail only the command that asked for it.
                for actor, reads in waiting:
                    self.read(actor, Job(Journal.look, tuple(reads)))
            else:
                pairs = zip(waiting, answers, strict=True)
                self._run_round([actor for (actor, _), found in pairs if actor.resume(found)])
