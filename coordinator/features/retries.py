"""Retrying a turn that did not complete, as a new submission that begins with its finished calls.

`turns/inheriting.py` says which those are. Some records only refer to other rows: the messages that a
`take` joined, and the results of a `call`. The copies hold those themselves, so a retry depends on nothing
that retention or a deletion could take.

The retry's id is derived from the turn's, which is what makes a repeat harmless. Its origin lists the
submissions that it retries. Whatever the outside world uses to tell a repeat is derived from the first.

A subtask can also be retried by its parent's retry, in another session and under another id. Its origin then
names that one. Each of the two ways looks for the other in its last read, so only one of them happens.
"""

from collections.abc import Collection

from msgspec.structs import replace

from coordinator_storage.codec import from_json, from_text, to_json
from coordinator_storage.completions.ledger import SUMMARY_BYTES, combined_outcome
from coordinator_storage.completions.records import CompletionIntent, CompletionResource
from coordinator_storage.completions.results import COMPLETION_OUTCOMES, settlement_of_task, summary_of
from coordinator_storage.completions.tables import DISPATCHES
from coordinator_storage.errors import Busy, Conflict, NotFound
from coordinator_storage.journal import Journal, Lookup, Query, Transaction
from coordinator_storage.loops import checkpoint
from coordinator_storage.sessions.instances import is_meant_for
from coordinator_storage.sessions.tables import KEYS, SESSIONS
from coordinator_storage.submissions.inputs import message_to_json
from coordinator_storage.submissions.reading import read_inputs
from coordinator_storage.submissions.records import Receipt, Settlement
from coordinator_storage.submissions.tables import (
    PAYLOADS,
    SUBMISSIONS,
    SubmissionRow,
    read_input,
    restarted_as,
    retried_by,
    settlement_of,
    trace_of,
)
from coordinator_storage.turns.calls import CALLS, CallRow, retry_id
from coordinator_storage.turns.inheriting import inherit
from coordinator_storage.values import Json, clip, dumps, loads, loads_optional

from ..core.admission import Incoming, Request, prepare_admission
from ..core.commands import Reading, get, look, query
from ..core.session import SessionState

_KEPT_OF_AN_ORIGIN = ("schedule", "root_route")
"""The rest says who must hear of the settlement, and they have heard."""


def retry(
    session: SessionState, tx: Transaction, submission_id: str, rerun: Collection[str], trace: str | None
) -> Reading[Receipt]:
    """`submission_id` had a turn of its own, or would have had. `trace` is that of whoever asks."""
    new_id = retry_id(submission_id)
    if made := (yield from get(SUBMISSIONS, new_id)):
        uid = session.ledger.row.uid
        return Receipt(submission_id=new_id, accepted_at=made.accepted_at, uid=uid, duplicate=True)
    rows, payloads = yield from look(
        Lookup(SUBMISSIONS, (submission_id,)), Lookup(PAYLOADS, (submission_id,))
    )
    if not rows:
        raise _deleted(f"submission {submission_id!r}")
    row: SubmissionRow = rows[0]
    check_retryable(row)
    session.shared.settings.agent(session.agent)
    if (input := read_input(row, payloads)) is None:
        raise Conflict(f"the message of submission {submission_id!r} is unreadable; send it again")
    calls = yield from query(read_inheritance, row, new_id, session.key, rerun)
    origin = loads_optional(row.origin) or {}
    request = Request(
        items=[Incoming(input.message, submission_id=new_id)],
        kind=row.kind,
        join=input.join_while_busy,
        reply_to=input.reply_to,
        priority=row.priority,
        initial_data=input.initial_data,
        tenant=input.tenant_id,
        actor=input.actor,
        origin={
            "retry": [submission_id, *retried_by(row.origin)],
            **{name: origin[name] for name in _KEPT_OF_AN_ORIGIN if name in origin},
        },
        hop_count=row.hop_count,
        causes=[trace_of(row.origin), trace],
    )
    admission = yield from prepare_admission(session, request, Lookup(SUBMISSIONS, (submission_id,)))
    for current in admission.also[0]:
        if restart := restarted_as(current.origin):
            return (yield from _receipt_of_restart(restart))
    if not is_meant_for(input, admission.instance):
        raise Conflict(f"submission {submission_id!r} was meant for another tenant or instance")
    admission.check()
    for call in calls:
        tx.put(CALLS, call)
    return admission.apply(tx)[0]


def _receipt_of_restart(submission_id: str) -> Reading[Receipt]:
    row = yield from get(SUBMISSIONS, submission_id)
    child = None if row is None else (yield from get(SESSIONS, row.session_key))
    if row is None or child is None:
        raise _deleted(f"submission {submission_id!r}, which started this subtask again,")
    return Receipt(submission_id=submission_id, accepted_at=row.accepted_at, uid=child.uid, duplicate=True)


def note_restart(tx: Transaction, row: SubmissionRow, new_id: str) -> None:
    origin = {**(loads_optional(row.origin) or {}), "restarted_as": new_id}
    tx.delete(SUBMISSIONS, row.submission_id)  # An update would leave its origin, a fixed column, as it is.
    tx.put(SUBMISSIONS, replace(row, origin=dumps(origin)))


def check_retryable(row: SubmissionRow) -> None:
    if row.outcome is None:
        raise Busy(f"submission {row.submission_id!r} is unsettled; wait for it, or abort it, and then retry")
    if row.outcome == "completed":
        raise Conflict(f"submission {row.submission_id!r} completed; only a failed or aborted one is retried")


def _deleted(what: str) -> NotFound:
    return NotFound(f"{what} has been deleted, so the turn cannot be retried")


async def with_retries(journal: Journal, submission_id: str) -> list[SubmissionRow]:
    """The submission and its retries, the newest first. Empty if it does not exist."""
    rows: list[SubmissionRow] = []
    while row := await journal.get(SUBMISSIONS, submission_id):
        rows.insert(0, row)
        submission_id = retry_id(submission_id)
    return rows


async def read_inheritance(
    journal: Journal, old: SubmissionRow, new_id: str, session_key: str, rerun: Collection[str] = ()
) -> list[CallRow]:
    """The calls that `new_id` starts with. `old` has settled, so its own can no longer change."""
    old_id = old.submission_id
    await journal.flush()
    rows = await journal.select_all(Query(CALLS, [("submission_id", "=", old_id)], ("call_id",)))
    unheard = {row.path for row in rows if row.kind == "spawn" and await _was_silenced(journal, row)}
    records = inherit(rows, new_id, session_key, rerun, unheard, old.outcome == "completed")
    for row in records:
        if row.status == "done" and row.kind == "take" and row.data is None:
            row.data = await _taken_messages(journal, old_id, loads_optional(row.result) or [])
        elif row.status == "done" and row.kind == "call":
            row.result = dumps(await _completion(journal, row.result or ""))
    return records


async def _was_silenced(journal: Journal, spawn: CallRow) -> bool:
    """Say whether an abort closed its dispatch, so that no turn has had its notice, or will."""
    await checkpoint()
    dispatch = await journal.get(DISPATCHES, loads(spawn.data)) if spawn.data else None
    if dispatch is None or dispatch.reason is None:
        return False
    if dispatch.intent is None:
        return True
    intent = from_text(dispatch.intent, CompletionIntent)
    key = await journal.get(KEYS, intent.target.session_id, intent.delivery_id)
    notices = [] if key is None else await with_retries(journal, key.submission_id)
    return all(row.outcome and not (row.attempt_count or row.joined_into) for row in notices)


async def _taken_messages(journal: Journal, turn_id: str, ids: list[str]) -> str:
    await checkpoint()
    found = await journal.look(*(Lookup(SUBMISSIONS, (id,)) for id in ids))
    if not all(found):
        raise _deleted(f"a message that submission {turn_id!r} took")
    # One that went back to the queue has had a turn of its own.
    rows = [row for (row,) in found if row.joined_into == turn_id]
    messages: list[Json] = []
    for row, it in zip(rows, await read_inputs(journal, rows), strict=True):
        if it is not None:
            meta = it.reply_to and it.reply_to.meta
            messages.append([it.submission_id, message_to_json(it.message), it.actor, meta, row.hop_count])
    return dumps(messages)


def is_inherited(call_result: str) -> bool:
    """Then it is a whole `Completion`, and not an intent that refers to the tasks' rows."""
    return call_result.startswith('{"outcome"')


async def _completion(journal: Journal, call_result: str) -> Json:
    """A copy is repaired too, since a parent may have been retried before its subtasks were."""
    if is_inherited(call_result):
        results = from_json(loads(call_result)["results"], dict[str, Settlement])
    else:
        resources = from_text(call_result, CompletionIntent).resources
        results = {it.correlation_id: await _whole_result(journal, it) for it in resources}
    results = {name: await _as_repaired(journal, it) for name, it in results.items()}
    return {
        "outcome": combined_outcome(COMPLETION_OUTCOMES[it.outcome] for it in results.values()),
        "summary": clip("\n".join(map(_summary, results.values())), SUMMARY_BYTES),
        "results": {name: to_json(it) for name, it in results.items()},
    }


async def _whole_result(journal: Journal, resource: CompletionResource) -> Settlement:
    await checkpoint()
    if resource.outcome != "completed":
        return await settlement_of_task(journal, resource)
    if (row := await journal.get(SUBMISSIONS, resource.publication_id)) is None:
        raise _deleted(f"the result of subtask {resource.correlation_id!r}")
    return settlement_of(row)


async def _as_repaired(journal: Journal, result: Settlement) -> Settlement:
    """A task that failed, and whose own retry has completed, counts as completed."""
    if result.outcome == "completed":
        return result
    await checkpoint()
    rows = await with_retries(journal, retry_id(result.submission_id))
    return settlement_of(rows[0]) if rows and rows[0].outcome == "completed" else result


def _summary(result: Settlement) -> str:
    if result.error is not None:
        return result.error.message
    return summary_of(None if result.result is None else dumps(result.result))
