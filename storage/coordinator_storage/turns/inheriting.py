"""Which of a failed turn's calls its retry starts with.

A retry is a replay of records that were copied to a new submission, so nothing of the old one changes,
and nothing of it is needed afterwards. A call that finished keeps its record. Any other is *reopened*: its
row keeps only its path, so the calls that finished inside it are found again.

Two things must not happen twice by this. A `once` step that may have taken effect stays interrupted. And a
call that the handler itself made again, with success, stays as it ended: reopened, it would be done both by
its own run and by the record of that later one.

A subtask that had completed when its parent was aborted has dealt with its failures, so they all stand.

Ends are handed back in their first order, and no unfinished call starts until all have been. But what came
after the failure, such as cleanup, may not be asked for before the failed step has run. So those ends are
marked as late: they keep their positions, but nothing waits for one until it is asked for. A cancelled call
keeps its position in the same way, in case it lost a race and is about to lose again. So does a `once` step,
which is found to be interrupted only if it does not.
"""

import math
import re
from collections.abc import Collection

from msgspec.structs import replace

from ..errors import InvalidInput
from ..values import dumps, loads_optional
from .calls import CallRow, call_id

FAILURE_AS_RESULT = "pydantic_ai error"
"""That integration must raise a provider's error as its own class, so its step returns it under this key."""

_FAILURE_AS_RESULT = f"{{{dumps(FAILURE_AS_RESULT)}:"
_UNSURE = re.compile(r"Timeout[^.]*$|\.(ConnectionResetError|ReadError|RemoteProtocolError)$")
"""Errors that come after a request may have arrived. Few clients derive theirs from `TimeoutError`."""


def _has_failed(row: CallRow) -> bool:
    return row.status == "failed" or (
        row.kind == "step" and (row.result or "").startswith(_FAILURE_AS_RESULT)
    )


def _is_finished(row: CallRow) -> bool:
    return row.has_ended and row.status not in ("cancelled", "interrupted") and not _has_failed(row)


def is_interrupted(row: CallRow) -> bool:
    """Say whether it is a `once` step that began, and whose effect is not known."""
    if row.status == "failed":
        _, _, *classes = loads_optional(row.result)
        return row.once_key is not None and any(_UNSURE.search(it) for names in classes for it in names)
    has_begun_once = row.status == "cancelled" and bool(row.tries) and row.data is None
    return row.status in ("started", "interrupted") or has_begun_once


def _named(rows: list[CallRow], rerun: Collection[str]) -> set[str]:
    """The paths of the interrupted steps that have one of those names or paths."""
    interrupted = [row for row in rows if is_interrupted(row)]
    if unknown := set(rerun).difference(*((row.name, row.path) for row in interrupted)):
        raise InvalidInput(
            f"rerun names {sorted(unknown)}, but the turn's interrupted steps with once=True are "
            f"{sorted(row.path for row in interrupted)}"
        )
    return {row.path for row in interrupted if row.name in rerun or row.path in rerun}


def _order_ends_at(rows: list[CallRow], reopened: Collection[str]) -> dict[str, float]:
    """For each place, the position from which the retry takes another way."""
    ends: dict[str, float] = {}
    for row in rows:
        may_have_lost_a_race = row.status == "cancelled" and row.calls_begun is not None
        if row.kind == "cancel" or (row.path in reopened and row.has_ended and not may_have_lost_a_race):
            position = (row.position or 0) + (row.kind == "cancel")
            ends[row.place] = min(ends.get(row.place, math.inf), position)
    return ends


def _make_late(row: CallRow) -> None:
    if row.position is not None and row.calls_begun is not None:
        row.make_late()
    else:
        row.position = row.calls_begun = None


def _reopen(row: CallRow) -> CallRow:
    new = CallRow(row.submission_id, row.call_id, row.session_key, row.path, row.kind, row.digest)
    new.status, new.created_at = "running", row.created_at
    new.is_shared, new.ordinal = row.is_shared, row.ordinal
    if row.kind == "step":  # It says which inner calls belong to tries that are over.
        new.data = row.data
    if row.status in ("cancelled", "running", "started"):
        new.position, new.calls_begun = row.position, row.calls_begun
        _make_late(new)
    return new


def _as_interrupted(row: CallRow) -> CallRow:
    if row.status == "interrupted":
        return replace(row)
    if row.status in ("cancelled", "started") and row.position is not None and row.calls_begun is not None:
        new = replace(row, status="started", elapsed_ms=None)
        new.make_late()
        return new
    return replace(row, status="interrupted", result=None, position=None, calls_begun=None)


def inherit(
    rows: list[CallRow],
    submission_id: str,
    session_key: str,
    rerun: Collection[str],
    unheard: Collection[str],
    has_completed: bool,
) -> list[CallRow]:
    """The first records of the retry `submission_id`. `unheard` are the paths of spawns that were aborted."""
    finished = {row.path for row in rows if _is_finished(row) and row.path not in unheard}
    ended = {row.path for row in rows if row.has_ended and row.path not in unheard}
    dealt_with = ended if has_completed and all(row.kind != "cancel" for row in rows) else set()
    skipped = {row.path for row in rows if not finished.isdisjoint(row.places_around)}
    made_good: dict[tuple[str, str, str], int] = {}
    for row in rows:
        if row.path in finished and row.status == "done":
            same = row.place, row.name, row.digest
            made_good[same] = max(made_good.get(same, 0), row.use)
    last_at = max((row.created_at for row in rows if row.kind != "cancel"), default=0)

    def runs_again(row: CallRow) -> bool:
        if row.path in dealt_with:
            return False
        if row.kind == "ask" and row.status == "expired":  # Unless the turn went on without an answer.
            return last_at < (row.due_at or 0)
        if row.path in finished or row.path in skipped or is_interrupted(row):
            return False
        return not row.has_ended or row.use > made_good.get((row.place, row.name, row.digest), 0)

    reopened = {row.path for row in rows if runs_again(row)} | _named(rows, rerun)
    order_ends_at = _order_ends_at(rows, reopened)
    inherited = []
    for row in rows:
        if row.kind == "cancel" or (row.path in skipped and row.once_key is None):
            continue
        if row.path in reopened:
            new = _reopen(row)
        else:
            new = _as_interrupted(row) if is_interrupted(row) and row.path not in dealt_with else replace(row)
        if row.place in order_ends_at and (new.position or math.inf) >= order_ends_at[row.place]:
            _make_late(new)
        new.submission_id, new.session_key = submission_id, session_key
        new.call_id = call_id(submission_id, row.path)
        inherited.append(new)
    return inherited
