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
    """What is sent to a session. `submission_id` and `actor` are filled in for the handler."""

    body: str
    kind: Literal["user", "signal"] = attrs.field(default="user", kw_only=True)
    type: str | None = attrs.field(default=None, kw_only=True)
    data: Json = attrs.field(default=None, kw_only=True)
    attachments: tuple[Json, ...] = attrs.field(default=(), kw_only=True, converter=_as_tuple)
    submission_id: str | None = attrs.field(default=None, kw_only=True)
    actor: dict[str, Json] | None = attrs.field(default=None, kw_only=True)


@attrs.frozen(eq=False)
class Route:
    """Where replies go: a sink, and a target that only the sink understands."""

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
    """A budget: how many attempts in all, and the absolute deadline."""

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
    dispatch_id: str


@attrs.frozen(kw_only=True)
class AttemptRef:
    submission_id: str
    attempt_id: str


@attrs.frozen(kw_only=True)
class ClaimRef(AttemptRef):
    owner_id: str
    lease_expires_at: int


@attrs.frozen(kw_only=True)
class Lease:
    owner_id: str
    lease_expires_at: int


@attrs.frozen(kw_only=True)
class AttemptMarker:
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
    type: Literal["submission_settled"] = "submission_settled"
    submission_id: str
    outcome: Outcome
    result_text: str | None = None
    error: str | None = None
    answered_by_submission_id: str | None = None


@attrs.frozen(kw_only=True)
class SettlementObligation:
    submission_id: str
    store_session_id: str
    attempt_id: str
    record_id: str
    record: SettledRecord


@attrs.frozen
class Failure:
    """Why a submission did not complete. `type` is the exception's class, where there was one."""

    code: FailureCode
    type: str
    message: str


@attrs.frozen(kw_only=True, slots=False)
class Settlement:
    """The one outcome of a submission. `answered_by` names the turn that a joined message was part of."""

    submission_id: str
    outcome: Outcome
    result: Json = None
    error: Failure | None = None
    answered_by: str | None = None


@attrs.frozen(kw_only=True, slots=False)
class Receipt:
    """Proof that a message is durable. `uid` names this incarnation of the instance."""

    submission_id: str
    accepted_at: int
    uid: str
    duplicate: bool


@attrs.frozen(kw_only=True)
class Submission:
    """A submission as it stands. `input` is `None` only if the stored payload is unreadable.

    A coordinator shows a message that is not yet due as `delayed`, with sequence 0.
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
        return self.store_session_id
