"""Inputs and short sequences of operations that the submission cases are written in."""

from typing import Any, Final

import trio

from ...submission_store import SubmissionStore
from ...submissions.records import (
    AttemptRef,
    ClaimRef,
    DispatchInput,
    Message,
    SettledRecord,
    Submission,
    SubmissionInput,
)
from ..base import expect, expect_equal, present

ACCEPTED_AT: Final = 1_700_000_000_000
FAR_FUTURE: Final = 2**50
SESSION: Final = "agent:chat:alice:default"

_DEFAULTS: Final[dict[str, Any]] = {
    "agent": "chat",
    "id": "alice",
    "message": Message("hello"),
    "accepted_at": ACCEPTED_AT,
}


def dispatch(submission_id: str, /, **fields: Any) -> DispatchInput:
    return DispatchInput(dispatch_id=submission_id, **_DEFAULTS | fields)


def direct(submission_id: str, /, **fields: Any) -> SubmissionInput:
    return SubmissionInput(kind="direct", submission_id=submission_id, **_DEFAULTS | fields)


def attempt(submission_id: str, attempt_id: str = "first") -> AttemptRef:
    return AttemptRef(submission_id=submission_id, attempt_id=attempt_id)


def claim(
    submission_id: str, attempt_id: str = "first", *, owner_id: str = "owner", expires_at: int = FAR_FUTURE
) -> ClaimRef:
    return ClaimRef(
        submission_id=submission_id, attempt_id=attempt_id, owner_id=owner_id, lease_expires_at=expires_at
    )


def completed(submission_id: str, result_text: str = "done") -> SettledRecord:
    return SettledRecord(submission_id=submission_id, outcome="completed", result_text=result_text)


def ids(submissions: list[Submission]) -> list[str]:
    return [submission.submission_id for submission in submissions]


async def get(store: SubmissionStore, submission_id: str) -> Submission:
    return present(await store.get_submission(submission_id))


async def statuses(store: SubmissionStore, *submission_ids: str) -> list[str]:
    return [(await get(store, submission_id)).status for submission_id in submission_ids]


async def enqueue(store: SubmissionStore, input: DispatchInput | SubmissionInput) -> Submission:
    """Admit, and mark ready."""
    if isinstance(input, DispatchInput):
        admitted = present((await store.admit_dispatch(input)).submission)
    else:
        admitted = await store.admit_direct(input)
    return present(await store.mark_submission_canonical_ready(admitted.submission_id))


async def start(store: SubmissionStore, input: DispatchInput | SubmissionInput, **lease: Any) -> AttemptRef:
    """Admit, mark ready and claim."""
    submission_id = (await enqueue(store, input)).submission_id
    present(await store.claim_submission(claim(submission_id, **lease)))
    return attempt(submission_id)


async def reserve(store: SubmissionStore, owned: AttemptRef) -> None:
    present(await store.reserve_submission_settlement(owned, "record", completed(owned.submission_id)))


async def start_with_joins(store: SubmissionStore) -> AttemptRef:
    """Leave "host" running with "joined" and "joining" attached, and "queued" behind them."""
    host = await start(store, direct("host"))
    await enqueue(store, dispatch("joined"))
    await enqueue(store, direct("joining"))
    expect_equal(ids(await store.claim_joinable_submissions(host, "chat")), ["joined", "joining"])
    expect(await store.finalize_joined_submission(host, "joined"), "the host can finalize its join")
    await enqueue(store, dispatch("queued"))
    return host


async def store_time(store: SubmissionStore) -> int:
    """The store's own clock, read from the stamp of a marker."""
    probe = attempt("clock", "clock")
    await store.insert_attempt_marker(probe)
    (marker,) = [marker for marker in await store.list_attempt_markers() if marker.submission_id == "clock"]
    await store.delete_attempt_marker(probe)
    return marker.created_at


async def let_time_pass() -> None:
    """Give a running clock the time to move, so that a stamp which is written twice would differ."""
    await trio.sleep(0.003)
