"""`turn.take`: absorbing the messages that arrived while the turn ran."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from itertools import chain

import attrs

from coordinator_storage.journal import Transaction
from coordinator_storage.submissions.inputs import message_from_json
from coordinator_storage.submissions.ledger import may_join
from coordinator_storage.submissions.records import Message, SubmissionInput
from coordinator_storage.submissions.tables import SubmissionRow, waiting_since
from coordinator_storage.turns.calls import CallRow
from coordinator_storage.values import dumps, loads_optional

from ..core.attempt import Attempt
from ..core.commands import AtOnce, Reading
from ..core.frames import Call
from ..core.payloads import read_inputs
from ..core.session import SessionState
from ..core.settling import is_misaddressed
from .recorder import Recorder

MAX_TAKEN = 64


def delivered(input: SubmissionInput) -> Message:
    """The message as a handler sees it."""
    message = input.message
    return Message(
        message.body,
        kind=message.kind,
        type=message.type,
        data=message.data,
        attachments=message.attachments,
        submission_id=input.submission_id,
        actor=input.actor and deepcopy(input.actor),  # The messages of one `send_many` share it.
    )


@attrs.define
class _Batch:
    messages: list[Message] | None = None
    error: BaseException | None = None
    in_the_way: str | None = None


async def take(recorder: Recorder, name: str, where: Callable[[Message], object] | None) -> list[Message]:
    return (await _take(recorder, name, where)).messages or []


async def wait_and_take(
    recorder: Recorder, name: str, where: Callable[[Message], object] | None
) -> list[Message]:
    """A durable wait that any message ends, and then a take.

    Whether the message can join is for the take to say, since `where` is not there while the turn is
    asleep. One that cannot stays first in the queue, so the next wait is told to pay it no heed. If
    nothing can come of the wait, it expires (`core/parking.py`), and there is no take.
    """
    batch = _Batch()

    def opening(_: Transaction, wait: CallRow) -> None:
        wait.data = batch.in_the_way and dumps(batch.in_the_way)

    while not batch.messages:
        perform = partial(recorder.wait, seconds=None, opening=opening)
        if (await recorder.run("follow_up", name, "follow-up", perform, unseen=where)).status == "expired":
            return []
        batch = await _take(recorder, name, where)
    return batch.messages


async def _take(recorder: Recorder, name: str, where: Callable[[Message], object] | None) -> _Batch:
    batch = _Batch()

    async def perform(call: Call) -> None:
        await recorder.call(_join, call.row, where, batch)
        if batch.error is not None:
            raise batch.error
        if not batch.messages:
            recorder.note_lazy_write()

    async def read_result(record: CallRow) -> None:
        if record.data is not None:
            batch.messages = []
            for id, message, actor, meta, hop_count in loads_optional(record.data):
                batch.messages.append(attrs.evolve(message_from_json(message), submission_id=id, actor=actor))
                recorder.attempt.take_inherited(meta, hop_count)
        elif batch.messages is None and (ids := loads_optional(record.result)):
            batch.messages = await recorder.call(_hand_again, ids)

    await recorder.run("take", name, None, perform, unseen=where, read_result=read_result)
    return batch


def _hand(
    session: SessionState, attempt: Attempt, taken: Iterable[tuple[SubmissionRow, SubmissionInput | None]]
) -> list[Message]:
    messages = []
    for row, input in taken:
        attempt.take(row, input)
        session.payloads.drop(row)
        messages += [] if input is None else [delivered(input)]
    return messages


def _hand_again(
    session: SessionState, tx: Transaction, attempt: Attempt, ids: list[str]
) -> Reading[list[Message]]:
    attached = session.submissions.attached
    rows = [attached[id] for id in ids if id in attached]
    return _hand(session, attempt, zip(rows, (yield from read_inputs(rows)), strict=True))


def _most_taken(session: SessionState) -> int:
    """A debounced turn is there to answer the whole burst, and the backlog bounds that."""
    settings = session.shared.settings
    return max(MAX_TAKEN, settings.limits.backlog) if settings.agents[session.agent].debounce else MAX_TAKEN


def _choose(
    session: SessionState, attempt: Attempt, where: Callable[[Message], object] | None, batch: _Batch
) -> Reading[list[tuple[SubmissionRow, SubmissionInput]]]:
    """Walk the waiting rows in order, and stop, never skip, at the first that cannot join."""
    submissions = session.submissions
    # Rows that joined an earlier attempt, under a call that this one has not made, come first.
    joined = submissions.list_attached() if attempt.taken_count < len(submissions.attached) else []
    unread = [row for row in joined if not attempt.has_taken(row)]
    chosen: list[tuple[SubmissionRow, SubmissionInput]] = []
    most, room = _most_taken(session), session.shared.settings.limits.message_bytes
    for row in chain(unread, submissions.queue.values()):
        room -= row.payload_size
        if len(chosen) == most or (chosen and room < 0):
            break
        input = yield from session.payloads.get(submissions, row)
        if input is None or is_misaddressed(session, row, input):
            break
        if row.status != "joined" and not may_join(attempt.row, attempt.input, row, input, session.agent):
            break
        try:
            if where is not None and not where(deepcopy(delivered(input))):
                break
        except BaseException as error:  # Even SystemExit belongs to the handler, not to the actor.
            batch.error = error
            return []
        chosen.append((row, input))
    return chosen


def _join(
    session: SessionState,
    tx: Transaction,
    attempt: Attempt,
    record: CallRow,
    where: Callable[[Message], object] | None,
    batch: _Batch,
) -> Reading[AtOnce[None] | None]:
    chosen = yield from _choose(session, attempt, where, batch)
    if batch.error is not None:
        return None
    rows = [row for row, _ in chosen]
    for row in rows:
        if row.status == "queued":
            session.submissions.claim_for_join(tx, attempt.row, row)
            session.submissions.finalize_join(tx, row)
            session.ledger.enter_input(tx, row)
            session.shared.counts["joins"] += 1
            session.shared.measures.agents[session.agent].queue.observe((tx.now - waiting_since(row)) / 1000)
    record.status, record.result = "done", dumps([row.submission_id for row in rows])
    session.record(tx, attempt, record)
    batch.messages, batch.in_the_way = (
        _hand(session, attempt, chosen),
        next(iter(session.submissions.queue), None),
    )
    session.payloads.trim()
    if rows:
        session.offer_follow_up(tx)  # What it took may have been in another branch's way.
        return None
    tx.defer()  # The next commit comes before anything that depends on an empty batch.
    return AtOnce(None)
