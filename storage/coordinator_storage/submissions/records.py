"""The records of the submission contract, and those that a coordinator hands to its callers.

The records that every message makes have no slots, as a frozen class is quicker to fill without them.
"""

from typing import Final, Literal, TypeAlias

import attrs

from ..errors import InvalidInput
from ..values import ABSENT, Absent, Json, json_deep_equal
from .transitions import Status

DURABILITY_DEFAULT_MAX_ATTEMPTS: Final = 10
DURABILITY_DEFAULT_TIMEOUT_MS: Final = 3_600_000
LEASE_DURATION_MS: Final = 30_000

Kind: TypeAlias = Literal["dispatch", "direct"]
Outcome: TypeAlias = Literal["completed", "failed", "aborted"]
FailureCode: TypeAlias = Literal["raised", "timed_out", "exhausted", "aborted", "unknown_agent", "invalid"]

OUTCOMES: Final = ("completed", "failed", "aborted")


def _as_tuple(attachments: tuple[Json, ...] | list[Json]) -> tuple[Json, ...]:
    if not isinstance(attachments, (tuple, list)):
        raise InvalidInput(f"attachments must be a list, not {type(attachments).__name__}")
    return tuple(attachments)


@attrs.frozen(slots=False)
class Message:
    """What is sent to a session: text in `body`, and any JSON in `data` and `attachments`.

    `type` is a label of your choice. The coordinator's own messages have `kind="signal"`, with the `type`
    "completion" from subagents, "message" for mail, and "idle". `submission_id` and `actor` are filled in for
    the handler.
    """

    body: str
    kind: Literal["user", "signal"] = attrs.field(default="user", kw_only=True)
    type: str | None = attrs.field(default=None, kw_only=True)
    data: Json = attrs.field(default=None, kw_only=True)
    attachments: tuple[Json, ...] = attrs.field(default=(), kw_only=True, converter=_as_tuple)
    submission_id: str | None = attrs.field(default=None, kw_only=True)
    actor: dict[str, Json] | None = attrs.field(default=None, kw_only=True)


@attrs.frozen(eq=False)
class Route:
    """Where replies go: a sink's name, and a JSON `target` that only the sink understands.

    `meta` is JSON that changes with each message, such as the id to quote. Routes that differ only in it are
    equal.
    """

    sink: str
    target: Json
    meta: Json = attrs.field(default=None, kw_only=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Route) and json_deep_equal(
            [self.sink, self.target], [other.sink, other.target]
        )

    def __hash__(self) -> int:
        return hash(self.sink)


@attrs.frozen(kw_only=True, slots=False)
class Durability:
    """How many attempts a submission may have in all, and its deadline in epoch milliseconds."""

    max_retry: int
    timeout_at: int


@attrs.frozen(kw_only=True, slots=False)
class _Input:
    agent: str
    id: str
    session: str = "default"
    message: Message
    accepted_at: int
    initial_data: Json = ABSENT
    uid: str | Absent | None = ABSENT
    instance_uid: str | None = None
    join_while_busy: bool = True
    tenant_id: str | None = None
    actor: dict[str, Json] | None = None
    durability: Durability | None = None
    reply_to: Route | None = None


@attrs.frozen(kw_only=True, slots=False)
class SubmissionInput(_Input):
    """All that was admitted. It is stored once, and never changes."""

    kind: Kind
    submission_id: str


@attrs.frozen(kw_only=True, slots=False)
class DispatchInput(_Input):
    """What `admit_dispatch` takes. `dispatch_id` becomes the submission's id, so a repeat is harmless."""

    dispatch_id: str


@attrs.frozen(kw_only=True)
class AttemptRef:
    """One attempt at a submission. Only the present attempt may change a running submission."""

    submission_id: str
    attempt_id: str


@attrs.frozen(kw_only=True)
class ClaimRef(AttemptRef):
    """A new attempt, with the worker that makes it and the end of its lease in epoch milliseconds."""

    owner_id: str
    lease_expires_at: int


@attrs.frozen(kw_only=True)
class Lease:
    """Which worker runs a submission, and until when it counts as alive, in epoch milliseconds."""

    owner_id: str
    lease_expires_at: int


@attrs.frozen(kw_only=True)
class AttemptMarker:
    """Evidence that an attempt began at `created_at`. Recovery leaves it alone for a lease from then."""

    submission_id: str
    attempt_id: str
    created_at: int


@attrs.frozen(kw_only=True)
class DispatchReceipt:
    """What is left of a dispatch once its session is deleted, so that a replay starts nothing."""

    submission_id: str
    accepted_at: int


@attrs.frozen(kw_only=True)
class SettledRecord:
    """An outcome to reserve. `result_text` becomes the submission's result."""

    type: Literal["submission_settled"] = "submission_settled"
    submission_id: str
    outcome: Outcome
    result_text: str | None = None
    error: str | None = None
    answered_by_submission_id: str | None = None


@attrs.frozen(kw_only=True)
class SettlementObligation:
    """A reserved outcome, whose `record` you must write elsewhere before you finalize it."""

    submission_id: str
    store_session_id: str
    attempt_id: str
    record_id: str
    record: SettledRecord


@attrs.frozen
class Failure:
    """Why a submission did not complete. `type` is the exception's class, where there was one.

    `code` is "raised" by the handler, "timed_out", "exhausted" after `max_attempts` interruptions, "aborted",
    "unknown_agent" if a deploy removed that, or "invalid" if its message, result or state is unusable.
    """

    code: FailureCode
    type: str
    message: str


@attrs.frozen(kw_only=True, slots=False)
class Settlement:
    """The one outcome of a submission: "completed" with a `result`, or "failed" or "aborted" with an `error`.

    If a turn took this message, `answered_by` is that turn's submission id.
    """

    submission_id: str
    outcome: Outcome
    result: Json = None
    error: Failure | None = None
    answered_by: str | None = None


@attrs.frozen(kw_only=True, slots=False)
class Receipt:
    """Proof that a message is durable. Pass `submission_id` to `hub.wait` for its outcome.

    `duplicate` says that its key had been used, and this is the first receipt. `accepted_at` is in epoch
    milliseconds. `uid` identifies the instance, and differs if that is deleted and made again.
    """

    submission_id: str
    accepted_at: int
    uid: str
    duplicate: bool


@attrs.frozen(kw_only=True)
class Submission:
    """A submission as it stands. `input.message` is what was sent. Times are epoch milliseconds.

    `status` is "delayed" until it is due, with `sequence` 0, then "queued", "running" or "joined" to the turn
    `joined_into`, and at last "settled", with its `outcome`. "joining" and "terminalizing" are halfway to
    those last two. `input` is `None` only if what was stored is unreadable.

    `attempt_count` is how often its handler began. `excused_attempts` of those, which a clean stop or a
    durable wait ended, do not count against the limit, `max_retry`. `canonical_ready_at` is when it was
    marked ready to run.
    """

    sequence: int
    submission_id: str
    store_session_id: str
    kind: Kind
    input: SubmissionInput | None
    status: Status | Literal["delayed"]
    accepted_at: int
    canonical_ready_at: int | None = None
    attempt_id: str | None = None
    input_applied_at: int | None = None
    recovery_requested_at: int | None = None
    abort_requested_at: int | None = None
    started_at: int | None = None
    joined_into: str | None = None
    error: str | None = None
    attempt_count: int = 0
    excused_attempts: int = 0
    max_retry: int = DURABILITY_DEFAULT_MAX_ATTEMPTS
    timeout_at: int = 0
    owner_id: str | None = None
    lease_expires_at: int = 0
    outcome: Outcome | None = None
    settled_at: int | None = None
    result: Json = None

    @property
    def session_key(self) -> str:
        """Its session's key, which is the same as `store_session_id`."""
        return self.store_session_id
