"""What each page reads. Its template says how that looks."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import trio

from coordinator_storage.errors import CoordinatorError, NotFound
from coordinator_storage.inspection.bounded import attention, searching, timetables, traffic, waterfall
from coordinator_storage.inspection.bounded.previews import read_queue
from coordinator_storage.inspection.bounded.taking import MOST_ITEMS, Count
from coordinator_storage.inspection.bounded.work import Work, count_subagents, read_work, ready_at
from coordinator_storage.inspection.details import MOST_LISTED, describe_session, outline_submission
from coordinator_storage.inspection.naming import resolve
from coordinator_storage.inspection.survey import summarize_session, warnings_of
from coordinator_storage.journal import Journal
from coordinator_storage.sessions.history import read_newest_history
from coordinator_storage.submissions.inputs import split_session_key

from ..hub import Coordinator
from .drawing import TimeAxis, ceiling
from .fields import Fields

Values: TypeAlias = dict[str, Any]

_WINDOWS = {"5m": 300_000, "1h": 3_600_000, "24h": 86_400_000, "7d": 604_800_000}
_STATES = ("busy", "running", "waiting", "queued", "stopped", "interrupted", "idle")
_ASKING_SECONDS = 0.1
_BARS = 60
_LISTED = 20
_SHORT_LIST = 6
_ENTRIES = 60
_ENTRIES_BYTES = 2**20


class Look(NamedTuple):
    """What every page has read, for its header."""

    journal: Journal
    query: Fields
    now: int
    work: Work
    attention: attention.Attention
    hub: Coordinator | None
    """If an owner is listening."""


async def _overview(look: Look) -> Values:
    journal, work, now = look.journal, look.work, look.now
    first = await traffic.first_settled_at(journal)
    is_young = first is None or now - first < _WINDOWS["5m"]
    window = look.query.choice("window", tuple(_WINDOWS)) or ("5m" if is_young else "1h")
    # Edges that are multiples of the width keep the bars from changing between refreshes.
    width = _WINDOWS[window] // _BARS
    edges = [(now // width + 1 - back) * width for back in range(_BARS, -1, -1)]
    newest, has_all = await traffic.read_newest(journal, edges[0])
    bars = await traffic.read_bars(journal, edges, newest)
    undelivered, has_all_undelivered = await attention.read_undelivered(journal)
    stuck = [item for item in undelivered if item["state"] in ("retrying", "stalled")]
    states = work.count_states()
    oldest = min(work.queued, key=ready_at, default=None)
    oldest_session = oldest and await summarize_session(journal, oldest.session_key, work.owner)
    busy = sorted(work.states, key=lambda key: work.states[key] in ("running", "waiting"))[:_SHORT_LIST]
    return {
        "window": window,
        "windows": _WINDOWS,
        "bars": bars,
        "bar_ms": width,
        "top": ceiling(max(bar.settled for bar in bars)),
        "summary": traffic.Summary.of(newest) if newest else None,
        "agents": traffic.by_agent(newest),
        "is_sample": not has_all,
        "has_few_failures": journal.backend.is_older_format and not has_all,
        "states": states,
        "cut_short": Count(states["interrupted"] + states["stopped"], work.goes_on_after is None),
        "queued": Count(len(work.queued), work.is_whole),
        "oldest": oldest
        and {"id": oldest.submission_id, "since": ready_at(oldest), "session": oldest_session},
        "stuck": stuck,
        "late": Count(len(stuck), has_all_undelivered),
        "busy": await searching.summarize(journal, busy, work),
        "latest": newest[:_SHORT_LIST],
        "warnings": warnings_of(journal),
    }


async def _sessions(look: Look) -> Values:
    journal, query, work = look.journal, look.query, look.work
    filter = searching.Filter(
        text=(query.get("q") or "").strip(),
        agent=query.get("agent"),
        tenant=query.get("tenant"),
        state=query.choice("state", _STATES),
    )
    agents, after = await searching.list_agents(journal), query.get("after")
    is_recent = filter == searching.Filter() and after is None and query.get("all") is None
    keys, goes_on_after = (await searching.find_recent(journal, work) if is_recent else []), None
    if not keys:
        is_recent = False
        keys, goes_on_after = await searching.search(journal, filter, after, work, agents)
    rows = [it for it in await searching.summarize(journal, keys, work) if filter.has_state(it["state"])]
    if is_recent:
        rows.sort(key=lambda row: -row["last"]["at"] if row["last"] else 0)
    return {
        "filter": filter,
        "is_filtered": filter != searching.Filter(),
        "is_recent": is_recent,
        "is_first": after is None,
        "agents": list(dict.fromkeys([*agents, *([filter.agent] if filter.agent else [])])),
        "states": _STATES,
        "rows": rows,
        "is_full": len(keys) == searching.PAGE,
        "goes_on_after": goes_on_after,
    }


async def _session(look: Look) -> Values:
    journal, before = look.journal, look.query.number("before")
    key = (await resolve(journal, look.query.need("key"), ["session"], True))["id"]
    if (session := await describe_session(journal, key, look.work.owner, MOST_ITEMS, _LISTED)) is None:
        raise NotFound(f"there is no session {key!r:.100} any more")
    queue = await read_queue(journal, key) if before is None else []
    entries = await read_newest_history(
        journal, key, before=before, limit=_ENTRIES, enough_bytes=_ENTRIES_BYTES
    )
    first = entries[0].offset if entries else 0
    earlier = (
        await read_newest_history(journal, key, before=first, limit=1, enough_bytes=0) if first > 1 else []
    )
    begun = {entry.submission_id for entry in entries}
    asked = await attention.find_questions_of(journal, key) if session["waits"] else []
    questions = await attention.read_questions(journal, asked[:_LISTED])
    return {
        "session": session,
        "subagents": await count_subagents(journal, key, session["subagents"], _LISTED),
        "schedules": Count(len(session["schedules"]), len(session["schedules"]) < MOST_LISTED),
        "entries": entries,
        "earlier": first if earlier else None,
        "is_newest": before is None,
        "queue": [message for message in queue if message["submission_id"] not in begun],
        "questions": questions,
        "has_more_questions": len(questions) < len(asked),
    }


async def _ask_for_running_steps(hub: Coordinator | None, key: str, id: str) -> dict[str, int]:
    """An owner that is stuck is when the page is needed most, so it is not waited for."""
    if hub is not None:
        with trio.move_on_after(_ASKING_SECONDS), suppress(CoordinatorError):
            status = await hub.session(*split_session_key(key)).status()
            return status.running_steps if status.submission_id == id else {}
    return {}


async def _turn(look: Look) -> Values:
    journal, skip, opened = look.journal, look.query.number("skip") or 0, look.query.get("call")
    id = (await resolve(journal, look.query.need("id"), ["submission"], True))["id"]
    if (turn := await outline_submission(journal, id, look.work.owner, MOST_ITEMS)) is None:
        raise NotFound(f"there is no submission {id!r:.100} any more")
    state, asked = turn["outcome"] or turn["status"], []
    if state == "running":  # What the header read of all sessions may end before this one.
        session = await summarize_session(journal, turn["session_key"], look.work.owner)
        if session and session["submission_id"] == id:
            state, asked = session["state"], await attention.find_questions_of(journal, turn["session_key"])
    running = await _ask_for_running_steps(look.hub, turn["session_key"], id) if state == "running" else {}
    fall = await waterfall.read_waterfall(journal, id, skip, opened, running)
    questions = await attention.read_questions(journal, asked[:_LISTED])
    return {
        "turn": turn,
        "joins": Count(len(turn["joins"]), len(turn["joins"]) < MOST_LISTED),
        "state": state,
        "fall": fall,
        "axis": fall and TimeAxis(fall.ready_at, fall.ends_at),
        "skip": skip,
        "page_size": waterfall.PAGE,
        "opened": opened,
        "doubtful": [line.call for line in fall.lines if waterfall.needs_rerun(line)] if fall else [],
        "questions": questions,
        "has_more_questions": len(questions) < len(asked),
    }


async def _inbox(look: Look) -> Values:
    journal, query, found = look.journal, look.query, look.attention
    ids, waits_go_on_after = found.question_ids, found.waits_go_on_after
    if (waits_after := query.get("waits_after")) is not None:
        ids, waits_go_on_after = await attention.find_questions(journal, waits_after)
    failures, is_older = found.failures, query.get("failed") is not None
    if is_older:
        cursor = query.need("failed")
        failures = await attention.read_failures(journal, 0, None if cursor == "all" else cursor)
    skip, dead_skip = query.number("skip") or 0, query.number("dead_skip") or 0
    questions = await attention.read_questions(journal, ids[skip : skip + _LISTED])
    dead = await attention.read_dead(journal, found.dead_items[dead_skip : dead_skip + _LISTED])
    turns = failures.turns[:_LISTED]
    return {
        "questions": questions,
        "waits_after": waits_after,
        "next_skip": skip + len(questions) if skip + len(questions) < len(ids) else None,
        "waits_go_on_after": waits_go_on_after,
        "failed": turns,
        "is_older": is_older,
        "failures_go_on_after": turns[-1].cursor if len(failures.turns) > _LISTED else failures.goes_on_after,
        "dead": dead,
        "next_dead_skip": dead_skip + len(dead) if dead_skip + len(dead) < len(found.dead_items) else None,
    }


async def _schedules(look: Look) -> Values:
    at = look.query.number("at")
    after = None if at is None else (at, look.query.need("key"), look.query.need("name"))
    upcoming, is_last = await timetables.read_upcoming(look.journal, after)
    finished, has_all_finished = await timetables.read_finished(look.journal) if is_last else ([], True)
    return {
        "upcoming": upcoming,
        "unsettled": await timetables.find_unsettled_runs(look.journal, [*upcoming, *finished]),
        "is_last": is_last,
        "finished": finished,
        "has_all_finished": has_all_finished,
    }


PAGES: dict[str, Callable[[Look], Awaitable[Values]]] = {
    "": _overview,
    "sessions": _sessions,
    "session": _session,
    "turn": _turn,
    "inbox": _inbox,
    "schedules": _schedules,
}


async def read_page(
    name: str, query: Fields, hub: Coordinator | None, journal: Journal
) -> tuple[str, Values]:
    """Return its template, and the values for that."""
    work, found = await read_work(journal), await attention.read_attention(journal)
    values = await PAGES[name](Look(journal, query, journal.environment.now_ms(), work, found, hub))
    await journal.flush()  # An owner's journal may have shown what is not yet durable.
    common = {
        "now": journal.environment.now_ms(),
        "owner": work.owner.report(),
        "work": work,
        "attention": found,
    }
    return f"{name or 'overview'}.html", common | values
