"""The records of the directory contract."""

from datetime import datetime
from typing import Literal, TypeAlias

import attrs

from ..values import Json
from .addresses import Address, ObjectKind

EntryStatus: TypeAlias = Literal["starting", "running", "idle", "exited", "unavailable", "archived"]
HoldKind: TypeAlias = Literal["default", "explicit"]
DeliveryStatus: TypeAlias = Literal[
    "delivered",
    "queued",
    "resumed_and_delivered",
    "held",
    "subscribed",
    "refused",
    "ambiguous",
    "not_found",
    "unavailable",
    "delivery_uncertain",
]


@attrs.frozen(kw_only=True)
class Capabilities:
    """What a runtime can do: take mail, be revived by it, report that it is idle, and answer."""

    message: bool = True
    resume: bool = False
    notify_when_idle: bool = False
    reply: bool = False


@attrs.frozen(kw_only=True)
class ProcessIdentity:
    """A pid is used again, so only with its start time does it name one process."""

    pid: int
    started_at: str


@attrs.frozen(kw_only=True)
class DirectoryEntry:
    """Something that can be addressed. `runtime_kind` picks its adapter.

    The fields from `transport` on belong to the host: they are stored and returned, and never read.
    """

    address: str
    parsed: Address = attrs.field()
    object_kind: ObjectKind = attrs.field()
    runtime_kind: str
    status: EntryStatus = "idle"
    generation: int = 1
    tenant: str | None = None
    display_name: str | None = None
    parent_address: str | None = None
    capabilities: Capabilities = Capabilities()
    process_identity: ProcessIdentity | None = None
    updated_at: datetime | None = None
    transport: str | None = None
    title: str | None = None
    mode: str | None = None
    cwd: str | None = None
    selection: Json = None
    backend_session_id: str | None = None
    config_dir: str | None = None
    remote_config: Literal["deny", "allow"] | None = None

    @parsed.default
    def _parse_address(self) -> Address:
        return Address.parse(self.address)

    @object_kind.default
    def _kind_of_address(self) -> ObjectKind:
        return self.parsed.object_kind

    @property
    def is_live(self) -> bool:
        return self.status in ("starting", "running", "idle")


@attrs.frozen(kw_only=True)
class Envelope:
    """A message between agents. `sender` is `None` for one that the host program sent."""

    message_id: str
    sender: str | None = None
    sender_generation: int = 0
    to: str
    to_generation: int = 0
    body: str
    summary: str | None = None
    notify_when_idle: bool = False
    created_at: int
    expires_at: int
    hop_count: int = 0


@attrs.frozen(kw_only=True)
class DeliveryOutcome:
    """What became of a message. `submission_id` is set if one of this coordinator's sessions took it."""

    status: DeliveryStatus
    message_id: str | None = None
    reason: str | None = None
    candidates: tuple[str, ...] = ()
    retryable: bool = False
    submission_id: str | None = None


@attrs.frozen(kw_only=True)
class HeldMessageRecord:
    """Mail that its receiver's policy has parked. Only a `default` hold has an `expires_at`."""

    message_id: str
    receiver: str
    reason: str
    kind: HoldKind
    held_at: int
    expires_at: int | None = None
    message: Envelope


@attrs.frozen(kw_only=True)
class DeliveryRecord:
    """`outcome` is the receipt. A claim without one means that an adapter may have delivered it."""

    message_id: str
    message: Envelope
    to_generation: int
    claimed_by: str | None = None
    outcome: DeliveryOutcome | None = None
    updated_at: datetime


@attrs.frozen(kw_only=True)
class IdleSubscriptionRecord:
    """`subscriber` is owed one notice when this generation of `target` is idle."""

    message_id: str
    subscriber: str
    subscriber_generation: int = 0
    target: str
    target_generation: int
    created_at: int
    expires_at: int
    hop_count: int = 0


@attrs.frozen(kw_only=True)
class NameLeaseRecord:
    """A released lease is kept for a while, which is how a stale name differs from an unknown one."""

    name: str
    address: str
    generation: int
    tenant: str | None = None
    claimed_at: datetime
    released_at: datetime | None = None
