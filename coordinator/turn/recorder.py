"""Record or replay: the primitive under every call that has a name.

A call's identity is its path: the steps around it, its name, and how often that name has been used
there. The first attempt records what happened at each path, and later attempts read it back.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial

import attrs
import trio

from coordinator_storage.errors import InvalidInput, ReplayMismatch
from coordinator_storage.journal import Transaction
from coordinator_storage.turns.calls import CALLS, CallKind, CallRow, call_id
from coordinator_storage.values import Json, check_name, digest

from ..actors.actor import SessionActor
from ..actors.attempt import Attempt
from ..actors.raised import holds

WAITS = ("ask", "sleep", "call")


@attrs.define(eq=False)
class Frame:
    """The handler itself, or a step: a place where names are counted."""

    attempt: Attempt
    path: str = ""
    step: str | None = None
    uses: dict[str, int] = attrs.field(factory=dict)
    in_flight: set[object] = attrs.field(factory=set)

    def enter(self, token: object) -> None:
        if self.step is None or self.in_flight:  # Otherwise it takes its step's place as a leaf.
            self.attempt.leaves += 1
        self.in_flight.add(token)

    def leave(self, token: object) -> None:
        attempt = self.attempt
        self.in_flight.remove(token)
        if attempt.leaves > 1:
            attempt.is_concurrent = True
        if self.step is None or self.in_flight:
            attempt.leaves -= 1
        if attempt.sleepers or attempt.loose_waits or not attempt.may_run:
            attempt.actor.wake()


current_frame: ContextVar[Frame | None] = ContextVar("coordinator turn", default=None)


class Recorder:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.root = Frame(attempt)

    @property
    def frame(self) -> Frame:
        frame = current_frame.get()
        return frame if frame is not None and frame.attempt is self.attempt else self.root

    def forbid_inside_step(self, what: str) -> None:
        self.attempt.check()
        if (step := self.frame.step) is not None:
            raise InvalidInput(
                f"turn.{what} is inside step {step!r}, which a replay would skip; move it outside"
            )

    async def run(
        self,
        kind: CallKind,
        name: str,
        arguments: Json,
        perform: Callable[[CallRow], Awaitable[CallRow]],
        on_cancel: Callable[..., Awaitable[None]] | None = None,
    ) -> CallRow:
        """Return the call's finished record. Unless there is one already, `perform` makes and stores it.

        `perform` is given a blank record, whose status is `done`, or else the unfinished one of an
        earlier attempt.
        """
        attempt, frame = self.attempt, self.frame
        attempt.check()
        check_name(name, f"the name of a {kind}", attempt.runtime.settings.limits)
        if name in frame.in_flight:
            raise ReplayMismatch(
                f"{name!r} is in flight twice, so a replay could mix them up; name each apart"
            )
        use = frame.uses[name] = frame.uses.get(name, 0) + 1
        path = f"{frame.path}{name.replace('%', '%25').replace('/', '%2F')}#{use}"
        submission_id = attempt.row.submission_id
        call = CallRow(
            submission_id, call_id(submission_id, path), attempt.actor.key, path, kind, digest(arguments)
        )
        frame.enter(name)
        try:
            if attempt.number > 1 and (record := await self._find_record(call)):
                if record.status not in ("started", "waiting", "cancelled"):
                    attempt.runtime.counters.replayed_calls += 1
                    attempt.runtime.environment.reached("call.replayed")
                    return record
                if record.status == "cancelled" and kind not in WAITS:
                    await trio.sleep_forever()
                call = record
            try:
                await trio.lowlevel.checkpoint_if_cancelled()
                return await perform(call)
            except BaseException as error:
                if attempt.cancel_reason is None and holds(error, trio.Cancelled):
                    attempt.post(on_cancel or record_cancelled, call)
                raise
        finally:
            frame.leave(name)

    async def _find_record(self, call: CallRow) -> CallRow | None:
        with trio.CancelScope(shield=True):
            await trio.lowlevel.checkpoint()
            record = await self.attempt.guarded(partial(self._read, call))
        self.attempt.check()
        if record is not None and record.kind != call.kind:
            raise ReplayMismatch(
                f"{call.path!r} was a {record.kind} in an earlier attempt, and is now a {call.kind}"
            )
        if record is not None and record.digest != call.digest:
            raise ReplayMismatch(
                f"{call.path!r} had other arguments in an earlier attempt; "
                "compute them from the message or inside a step, so that every attempt agrees"
            )
        return record

    async def _read(self, call: CallRow) -> CallRow | None:
        journal = self.attempt.runtime.journal
        record = await journal.get(CALLS, call.submission_id, call.call_id)
        if record is not None and call.kind in WAITS:  # It may have ended only just now.
            await journal.flush()
        return record

    async def store(self, call: CallRow, also: Callable[[Transaction], object] | None = None) -> CallRow:
        """Commit the record, with whatever rows `also` adds."""
        await self.attempt.call(_store, call, also)
        return call


async def _store(
    actor: SessionActor, attempt: Attempt, call: CallRow, also: Callable[[Transaction], object] | None
) -> None:
    tx = attempt.begin()
    if also is not None:
        also(tx)
    put_call(tx, call)
    actor.submit(tx)


def put_call(tx: Transaction, call: CallRow) -> None:
    call.created_at = call.created_at or tx.now
    tx.put(CALLS, call)


async def record_cancelled(actor: SessionActor, attempt: Attempt, call: CallRow) -> None:
    await _store(actor, attempt, attrs.evolve(call, status="cancelled"), None)
