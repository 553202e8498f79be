"""Reports on one session, one submission or one item of the outbox. Every list in them is bounded."""

import heapq
import math
from contextlib import aclosing
from typing import Any

import attrs

from ..codec import to_json
from ..completions.tables import owed
from ..directory.tables import holds_of
from ..journal import Journal, Lookup, Query
from ..outbox.items import ITEM_BODIES
from ..schedules.tables import schedules_of
from ..sessions.tables import DELAYED
from ..submissions.inputs import message_to_json, route_to_json
from ..submissions.reading import read_settlement
from ..submissions.tables import PAYLOADS, SUBMISSIONS, SubmissionRow, read_input, unsettled
from ..turns import calls
from ..values import clip, dumps, loads, loads_optional
from .diagnosis import Owner, due, reason, span
from .paging import LARGE_ROWS_IN_A_PAGE, Report, pages, pick
from .survey import list_outbox, summarize_session, summarize_sessions

MOST_LISTED = 100

_MOST_DISPATCHES = 10
_PREVIEW_BYTES = 500
_RECENT_SUBMISSIONS = 10
_OUTLINE = ("submission_id", "status", "outcome", "accepted_at", "settled_at", "joined_into")


async def describe_session(
    journal: Journal, key: str, owner: Owner, most_items: float = math.inf, most_listed: int | None = None
) -> Report | None:
    """The outbox has no index by session. `most_items` is how much of it is searched.

    `most_listed` bounds the waits and the subagents, which cost reads of their own.
    """
    report = await summarize_session(journal, key, owner)
    if report is None:
        return None
    now = journal.environment.now_ms()
    schedules, delayed, held, recent = await journal.read(
        attrs.evolve(schedules_of(key), limit=MOST_LISTED),
        Query(
            DELAYED, [("session_key", "=", key)], ("due_at",), limit=MOST_LISTED, index="delayed_by_session"
        ),
        attrs.evolve(holds_of(report["address"]), limit=MOST_LISTED),
        attrs.evolve(_outlines(key), descending=True, limit=_RECENT_SUBMISSIONS),
    )
    report |= {
        "recent": [dict(zip(_OUTLINE, row, strict=True)) for row in reversed(recent)],
        "waits": await _waits(journal, key, most_listed or MOST_LISTED),
        "subagents": await _subagents(journal, key, None, owner, most_listed),
        "delayed_messages": [pick(row, "submission_id", "due_at") for row in delayed],
        "schedules": [to_json(row.record()) for row in schedules],
        "held": [pick(row, "message_id", "held_at", "expires_at", "reason") for row in held],
        "outbox": await _items(journal, "session_key", key, most_items),
    }
    reasons = report["reasons"]
    reasons += _explain_items(report["outbox"])
    if held:
        reasons.append(
            reason("held", f"mail has been held for {span(now - held[0].held_at)}: {held[0].reason}")
        )
    if delayed:
        reasons.append(reason("delayed", f"a delayed message is due {due(delayed[0].due_at, now)}"))
    if report["state"] == "idle":
        tasks = report["subagents"]
        if len(tasks) == most_listed or any(task["state"] != "settled" for task in tasks):
            reasons.append(reason("subagents", "subagents that it spawned have not finished"))
        if recent and (last := await journal.get(SUBMISSIONS, recent[0][0])):
            reasons += await _explain_ending(journal, last)
    return {"type": "session", **report}


async def describe_submission(
    journal: Journal, submission_id: str, owner: Owner, asked_for: str | None = None
) -> Report | None:
    """The call `asked_for` is listed, however old it is."""
    if (report := await outline_submission(journal, submission_id, owner)) is None:
        return None
    call_count, newest_calls = await _calls(journal, submission_id, asked_for)
    subagents = await _subagents(journal, report["session_key"], submission_id, owner)
    return report | {"call_count": call_count, "calls": newest_calls, "subagents": subagents}


async def outline_submission(
    journal: Journal, submission_id: str, owner: Owner, most_items: float = math.inf
) -> Report | None:
    """All but its calls and its subagents."""
    stored, delayed, payloads = await journal.read(
        *(Lookup(table, (submission_id,)) for table in (SUBMISSIONS, DELAYED, PAYLOADS))
    )
    if not (stored or delayed):
        return None
    row: SubmissionRow = stored[0] if stored else delayed[0].as_submission()
    input = read_input(row, payloads)
    settlement = await read_settlement(journal, row) if row.outcome else None
    items = await _items(journal, "submission_id", row.joined_into or submission_id, most_items)
    if delayed:
        reasons = [reason("delayed", f"it is due {due(delayed[0].due_at, journal.environment.now_ms())}")]
    elif row.outcome:
        reasons = await _explain_ending(journal, row)
    else:
        reasons = await _explain_unsettled(journal, row, owner)
    return {
        "type": "submission",
        **pick(row, "submission_id", "session_key", "kind", "accepted_at", "started_at", "settled_at"),
        **pick(row, "attempt_count", "excused_attempts", "joined_into", "outcome"),
        "status": "delayed" if delayed else row.status,
        "max_attempts": row.max_retry if row.input_applied_at and row.attempt_count else None,
        "lease_expires_at": None if row.outcome else row.lease_expires_at or None,
        "reasons": reasons + _explain_items(items),
        "message": input and message_to_json(input.message),
        "reply_to": input and input.reply_to and route_to_json(input.reply_to),
        "settlement": settlement and to_json(settlement),
        "joins": await _joins(journal, row) if row.attempt_count else [],
        "outbox": items,
    }


async def describe_item(journal: Journal, item_id: str) -> Report | None:
    body = await journal.get(ITEM_BODIES, item_id)
    if body is None or not (items := await _items(journal, "id", item_id)):
        return None
    return {"type": "item", **items[0], "body": loads(body.body)}


def _outlines(key: str) -> Query[Any]:
    where: Any = [("session_key", "=", key)]
    return Query(SUBMISSIONS, where, ("sequence",), index="submissions_by_session", columns=_OUTLINE)


async def _joins(journal: Journal, running: SubmissionRow) -> list[str]:
    query = _outlines(running.session_key)
    query.where, query.limit = [*query.where, ("sequence", ">", running.sequence)], MOST_LISTED
    return [row[0] for row in await journal.select(query) if row[-1] == running.submission_id]


async def _explain_unsettled(journal: Journal, row: SubmissionRow, owner: Owner) -> list[Report]:
    """A submission waits for whatever the head of its session does."""
    session = await summarize_session(journal, row.session_key, owner)
    if session is None or session["submission_id"] is None:
        return []
    head = session["submission_id"]
    reasons = [one for one in session["reasons"] if one["code"] != "backlog"]
    if head == row.submission_id:
        return reasons
    if row.joined_into is not None:
        first = reason("joined", f"it has joined turn {row.joined_into}, and settles with it")
    else:
        query = unsettled(row.session_key)
        earlier = attrs.evolve(
            query, where=[*query.where, ("sequence", "<", row.sequence)], order=(), count=True
        )
        (((ahead,),),) = await journal.read(earlier)
        first = reason("behind", f"it is number {ahead + 1} in its session, behind turn {head}")
    return [first, *(reason(one["code"], f"that turn: {one['text']}") for one in reasons)]


async def _explain_ending(journal: Journal, row: SubmissionRow) -> list[Report]:
    """Why a settled submission gave no answer."""
    settlement = await read_settlement(journal, row) if row.outcome else None
    if settlement is None:
        return []
    turn = row.joined_into or row.submission_id
    if error := settlement.error:
        cause = ": ".join(filter(None, (error.code, error.type, clip(error.message, _PREVIEW_BYTES))))
        return [reason(settlement.outcome, f"turn {turn} did not complete: {cause}")]
    if settlement.result is None:
        return [reason("no_result", f"turn {turn} returned None, which sends no reply")]
    return []


async def _items(journal: Journal, field: str, value: str, most_items: float = math.inf) -> list[Report]:
    items: list[Report] = []
    async with aclosing(list_outbox(journal)) as outbox:
        async for item in outbox:
            if item[field] == value and len(items) < MOST_LISTED:
                items.append(item)
            if (most_items := most_items - 1) <= 0:
                break
    return items


def _explain_items(items: list[Report]) -> list[Report]:
    """One reason for each state, from the oldest item that is in it."""
    oldest = {item["state"]: item for item in reversed(items)}
    return [
        reason(f"outbox_{state}", f"outbox item {item['id']} is {state}: {item['reason']}")
        for state, item in sorted(oldest.items())
    ]


async def _call_reports(journal: Journal, call_ids: list[str]) -> list[Report]:
    """One read for each call, since any of them may hold a large value."""
    reports = []
    for call_id in call_ids:
        if call := await journal.get(calls.CALLS, *calls.key_of(call_id)):
            preview = call.data if call.result is None and call.kind != "step" else call.result
            if call.status == "failed":
                preview = dumps(loads(call.result or "")[:2])
            reports.append(
                {
                    "id": call_id,
                    **pick(call, "kind", "name", "path", "status", "created_at", "due_at"),
                    "preview": preview and clip(preview, _PREVIEW_BYTES),
                    "tries": call.tries,
                    "error": call.last_error,
                    "question": clip(call.data, _PREVIEW_BYTES) if call.kind == "ask" and call.data else None,
                    "actor": loads_optional(call.actor),
                }
            )
    return reports


async def _calls(journal: Journal, submission_id: str, asked_for: str | None) -> tuple[int, list[Report]]:
    """How many calls a turn has recorded, and the newest of them."""
    where: Any = [("submission_id", "=", submission_id)]
    query = Query(calls.CALLS, where, ("call_id",), columns=("created_at", "path", "call_id"))
    count, newest = 0, list[Any]()
    async for page in pages(journal, query):
        count += len(page)
        newest = heapq.nlargest(MOST_LISTED, [*newest, *page])
    call_ids = [call_id for *_, call_id in reversed(newest)]
    if asked_for is not None and asked_for not in call_ids:
        call_ids[:1] = [asked_for]
    return count, await _call_reports(journal, call_ids)


async def _waits(journal: Journal, key: str, most: int) -> list[Report]:
    (found,) = await journal.read(attrs.evolve(calls.waiting(key), limit=most, columns=("call_id",)))
    return await _call_reports(journal, [call_id for (call_id,) in found])


async def _subagents(
    journal: Journal, key: str, submission_id: str | None, owner: Owner, most: int | None = None
) -> list[Report]:
    """The tasks of the open dispatches whose results go to this session, or of those that one turn began."""
    query = attrs.evolve(
        owed(key), where=[*owed(key).where, ("plan", "is not", None)], limit=_MOST_DISPATCHES
    )
    tasks: list[Report] = []
    for dispatch in await journal.select(query):
        if submission_id in (None, (plan := loads(dispatch.plan or ""))["submission_id"]):
            tasks += ({"dispatch_id": dispatch.dispatch_id, **task} for task in plan["tasks"])
    tasks, reports = tasks[:most], []
    for start in range(0, len(tasks), LARGE_ROWS_IN_A_PAGE):
        some = tasks[start : start + LARGE_ROWS_IN_A_PAGE]
        found = await journal.look(*(Lookup(SUBMISSIONS, (task["submission_id"],)) for task in some))
        keys = [row.session_key for rows in found for row in rows if not row.outcome]
        sessions = dict(
            zip(keys, await summarize_sessions(journal, keys, owner) if keys else [], strict=True)
        )
        for task, rows in zip(some, found, strict=True):
            names = {name: task[name] for name in ("dispatch_id", "name", "session_key", "submission_id")}
            reports.append(names | _task_state(task, rows[0] if rows else None, sessions))
    return reports


def _task_state(task: Report, row: SubmissionRow | None, sessions: dict[str, Report | None]) -> Report:
    if row is None:
        after = f"it comes after {', '.join(map(repr, task['after']))}" if task["after"] else None
        return {"state": "unstarted", "reason": after}
    session = None if row.outcome else sessions[row.session_key]
    if session is None or not session["reasons"]:
        return {"state": "settled", "reason": row.outcome}
    return {"state": session["state"], "reason": session["reasons"][0]["text"]}
