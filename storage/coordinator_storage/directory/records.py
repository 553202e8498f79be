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
    """What an outside runtime can do.

    With `message` it takes mail. With `resume` it keeps its name when it stops, and its adapter still gets
    its mail, to revive it. With `notify_when_idle` it counts as running from each delivery until you call
    `report_idle`. `reply` says that it can answer, and is only listed.
    """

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
    """A session or an outside runtime that mail can reach. A new one needs `address` and `runtime_kind`.

    `address` is `session:<id>`, with an id that is no local session's key, and `runtime_kind` picks its
    adapter. `display_name` is a name that mail can use instead, within its `tenant`. A child has a
    `parent_address`.

    An entry that is "exited", "unavailable" or "archived" loses its name and its subscriptions, unless
    `Capabilities.resume` lets it be revived. Raise `generation` whenever a new runtime takes the address, so
    that it gets no mail meant for the last. `process_identity` is for the adapter's `is_alive`.

    The fields from `transport` on are yours: they are stored and returned, and never read.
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
        """Whether its status is "starting", "running" or "idle"."""
        return self.status in ("starting", "running", "idle")


@attrs.frozen(kw_only=True)
class Envelope:
    """A piece of mail, as an inbound policy or an adapter sees it. Times are epoch milliseconds.

    `sender` and `to` are addresses, and `sender` is `None` if your program sent it in nobody's name.
    `hop_count` rises each time that mail causes more mail, and hop 10 is refused.
    """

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
    """What became of a piece of mail. If it did not go, `reason` says why.

    The receiver has it if `status` is "delivered", "queued" or "resumed_and_delivered", and a local session
    has it as `submission_id`. "held" may yet change. "subscribed" only asked for an idle notice. "refused",
    "not_found", "unavailable" and "ambiguous", with its `candidates`, were not delivered.
    "delivery_uncertain" may have been, and is never sent again.
    """

    status: DeliveryStatus
    message_id: str | None = None
    reason: str | None = None
    candidates: tuple[str, ...] = ()
    retryable: bool = False
    submission_id: str | None = None


@attrs.frozen(kw_only=True)
class HeldMessageRecord:
    """Mail that its receiver's policy holds, until `hub.directory.release` or `discard`.

    A hold by the agent's `inbound` function has the kind "default", and is refused at `expires_at`. One by
    `session.set_inbound` is "explicit", and has no such time.
    """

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
