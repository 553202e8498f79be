"""Why a session is silent, as far as its rows can tell. Nothing here does I/O.

The backend says whether an owner is alive. But an owner stores neither its agents nor its sinks, so
where the rows allow several causes, the reason names them all.
"""

from typing import Literal, TypeAlias

import attrs

from ..journal import Presence
from ..outbox.items import ItemRow
from ..submissions.inputs import split_session_key
from ..submissions.recovery import interruptions, is_asleep, is_suspect
from ..submissions.tables import MarkerRow, SubmissionRow
from ..submissions.waiting import RATE, explain
from ..turns.calls import CallRow
from .paging import Report

TurnState: TypeAlias = Literal["queued", "running", "waiting", "stopped", "interrupted"]

_OVERDUE_MS = 5_000
_STALLED_DELIVERY_MS = 65_000  # A sink is given a minute.


def span(milliseconds: int) -> str:
    seconds = abs(milliseconds) // 1000
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size} {unit}"
    return f"{seconds} s"


def reason(code: str, text: str) -> Report:
    return {"code": code, "text": text}


def due(due_at: int, now: int) -> str:
    if now - due_at > _OVERDUE_MS:
        return f"{span(now - due_at)} ago, which a running owner would have acted on"
    return f"in {span(max(0, due_at - now))}"


def turn_state(head: SubmissionRow, owner: "Owner", now: int, *, has_waits: bool = False) -> TurnState:
    # A turn that waits under a timeout of its own is stored as woken, so that it is replayed at open.
    if is_asleep(head) or (head.pause_reason == "woken" and has_waits and head.abort_requested_at is None):
        return "waiting"
    if head.pause_reason == "woken" and (head.waits_for or "").startswith(RATE):
        return "waiting"
    if head.status == "queued" or head.pause_reason in ("woken", "parked"):
        return "queued"
    if head.pause_reason == "stopped":
        return "stopped"
    if owner.has_abandoned(head):
        return "interrupted"
    return "running" if head.recovery_requested_at is None and head.lease_expires_at > now else "interrupted"


@attrs.define
class Owner:
    """What the backend found at `looked_at`, and the heads of all sessions show, of the database's owner."""

    presence: Presence
    looked_at: int
    last_settled_at: int | None
    lease_expires_at: int | None = None
    running_agents: set[str] = attrs.field(factory=set)

    def has_abandoned(self, head: SubmissionRow) -> bool:
        """A lease outlasts its owner. An attempt that began after we looked is that of a new one."""
        return self.presence.is_alive is False and (head.started_at or 0) <= self.looked_at

    def observe(self, head: SubmissionRow, now: int) -> None:
        state = turn_state(head, self, now)
        if state == "running":
            self.running_agents.add(split_session_key(head.session_key)[0])
        if state in ("running", "interrupted"):
            self.lease_expires_at = max(self.lease_expires_at or 0, head.lease_expires_at)

    def report(self) -> Report:
        return {
            "state": {True: "alive", False: "absent", None: "unknown"}[self.presence.is_alive],
            "text": self.presence.evidence,
            "holder": self.presence.holder,
            "lease_expires_at": self.lease_expires_at,
            "last_settled_at": self.last_settled_at,
        }


def _left_at(head: SubmissionRow) -> int:
    """The last time at which the row is known to have been attended to."""
    clock_stopped_at = 0 if head.time_left_ms is None else head.timeout_at - head.time_left_ms
    return max(head.accepted_at, head.started_at or 0, head.lease_expires_at, clock_stopped_at)


def explain_head(
    head: SubmissionRow, waits: list[CallRow], marker: MarkerRow | None, owner: Owner, now: int
) -> list[Report]:
    """The reasons why a session's oldest unsettled submission has not settled, the chief one first."""
    state = turn_state(head, owner, now, has_waits=bool(waits))
    reasons = [_explain_wait(wait, now) for wait in waits]
    if state == "running":
        ran, left = span(now - (head.started_at or now)), span(max(0, head.timeout_at - now))
        text = f"attempt {head.attempt_count} has run for {ran}, and times out in {left}"
        reasons.insert(0, reason("running", text))
    elif state == "stopped":
        reasons.insert(0, reason("stopped", "its owner stopped in mid-turn; the next one resumes it"))
    elif state == "interrupted":
        reasons.insert(0, _explain_interruption(head, marker, now))
        if is_suspect(head):
            text = f"it was interrupted {interruptions(head)} times, so it may be what kills the process"
            reasons.append(reason("suspect", text))
    if head.waits_for is not None and state in ("queued", "waiting"):
        reasons.append(reason(head.waits_for.partition(" ")[0], explain(head.waits_for)))
        if state == "queued" and owner.presence.is_alive is False:
            reasons.append(reason("no_owner", "no owner is running"))
        elif state == "queued" and not (owner.presence.is_alive or owner.running_agents):
            reasons.append(reason("no_owner", "if that does not change, no owner is running"))
    elif state not in ("running", "waiting") or not reasons:
        reasons.append(_explain_neglect(head, owner))
    if head.abort_requested_at is not None:
        reasons.append(
            reason("aborting", f"an abort was requested {span(now - head.abort_requested_at)} ago")
        )
    return reasons


def _explain_wait(wait: CallRow, now: int) -> Report:
    waited = span(now - (wait.waiting_since or now))
    if wait.kind == "sleep":
        return reason("sleep", f"it sleeps in {wait.name!r}, due to end {due(wait.due_at or now, now)}")
    if wait.kind == "step":
        failure = f"step {wait.name!r} failed on try {wait.tries} with {wait.last_error}"
        return reason("backoff", f"{failure}, and is due to be tried again {due(wait.due_at or now, now)}")
    if wait.kind == "follow_up":
        return reason("follow_up", f"it has waited {waited} for a follow-up, in {wait.name!r}")
    if wait.kind == "call":
        return reason("subagents", f"it has waited {waited} for the subagents of {wait.name!r}")
    expiry = "" if wait.due_at is None else f", due to expire {due(wait.due_at, now)}"
    return reason("question", f"it has waited {waited} for an answer to {wait.name!r}{expiry}")


def _explain_interruption(head: SubmissionRow, marker: MarkerRow | None, now: int) -> Report:
    began = "began" if marker is None else f"began {span(now - marker.created_at)} ago"
    if head.recovery_requested_at is not None:
        return reason("interrupted", f"attempt {head.attempt_count} {began}, and was reported interrupted")
    if head.lease_expires_at > now:
        return reason("interrupted", f"attempt {head.attempt_count} {began}, and its owner has gone")
    lapse = f"its lease lapsed {span(now - head.lease_expires_at)} ago: its owner is dead or frozen"
    return reason("interrupted", f"attempt {head.attempt_count} {began}, and {lapse}")


def _explain_neglect(head: SubmissionRow, owner: Owner) -> Report:
    """Why nobody has taken up a row that could run."""
    agent = split_session_key(head.session_key)[0]
    if head.canonical_ready_at is None:
        return reason("not_ready", "the program that admitted it has not marked it ready")
    if agent in owner.running_agents:
        return reason("no_slot", f"other turns of agent {agent!r} are running, so it waits for a run slot")
    if owner.running_agents:
        text = f"the owner runs other agents: {agent!r} is not registered, or every run slot is taken"
        return reason("no_agent", text)
    if owner.presence.is_alive:
        return reason("no_agent", f"the owner has not taken it up: it has no agent {agent!r}, or is frozen")
    if owner.presence.is_alive is False:
        return reason("no_owner", "no owner is running")
    if (owner.last_settled_at or 0) > _left_at(head):
        text = f"other work has settled since: agent {agent!r} is not registered, or the owner has stopped"
        return reason("no_agent", text)
    return reason("no_owner", f"no owner is running, or it has no agent {agent!r}")


def explain_item(item: ItemRow, behind: str | None, now: int) -> tuple[str, str]:
    """The state of an item in the outbox, and its cause. `behind` is the item that blocks its lane."""
    if item.dead_at is not None:
        return "dead", f"it was given up {span(now - item.dead_at)} ago: {item.last_error}"
    if behind is not None:
        return "blocked", f"it waits behind item {behind}"
    if item.due_at > now:
        return "retrying", f"try {item.attempt + 1} is {due(item.due_at, now)}: {item.last_error}"
    waited = now - max(item.created_at, item.due_at, item.claimed_at or 0)
    if waited < _STALLED_DELIVERY_MS:
        return "due", f"it has been due for {span(waited)}"
    cause = "" if item.sink is None else f", or sink {item.sink!r} is not registered, paused or busy"
    return "stalled", f"it has been due for {span(waited)}: no owner is running{cause}"
