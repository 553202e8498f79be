"""Making envelopes, the guards that they must pass, and their receipts."""

import attrs

from coordinator_storage.directory.records import DeliveryOutcome, DirectoryEntry, Envelope
from coordinator_storage.errors import InvalidInput
from coordinator_storage.values import Limits, clip, mend_texts, utf8_size

BODY_BYTES = 1_000_000
HOP_BUDGET = 10
LIFETIME_MS = 24 * 3_600_000

_SUMMARY_BYTES = 200
_ADDRESS_BYTES_PER_NAME_BYTE = 40  # A child's address is six names, each escaped twice.


def refused(reason: str) -> DeliveryOutcome:
    return DeliveryOutcome(status="refused", reason=reason)


def uncertain(reason: str) -> DeliveryOutcome:
    return DeliveryOutcome(status="delivery_uncertain", reason=reason)


@attrs.frozen
class Draft:
    """What a caller passed, cut down to what can be stored. With a `flaw` it will be refused."""

    to: str
    body: str
    notify_when_idle: bool
    flaw: str | None

    @classmethod
    def of(cls, to: str, body: str, notify_when_idle: bool, limits: Limits) -> "Draft":
        """A wrong type is the program's mistake, and raises. Bad text may be a model's, and is a flaw."""
        for what, value in (("to", to), ("body", body)):
            if not isinstance(value, str):
                raise InvalidInput(f"{what} must be a str, not {type(value).__name__}")
        most_bytes = min(BODY_BYTES, limits.message_bytes)
        if not body.isascii() and len(body) <= most_bytes:
            (body,) = mend_texts([body])
        flaw = recipient_flaw(to, limits) or _flaw(body, "the body", most_bytes)
        if flaw is None and not (body or notify_when_idle):
            flaw = "the body is empty; say something, or pass notify_when_idle"
        if flaw is not None:
            to, body = clip(to, _SUMMARY_BYTES), clip(body, _SUMMARY_BYTES)
        return cls(str.__str__(to), str.__str__(body), bool(notify_when_idle), flaw)

    def seal(self, message_id: str, sender: DirectoryEntry | None, hop_count: int, now: int) -> Envelope:
        return Envelope(
            message_id=message_id,
            sender=sender.address if sender else None,
            sender_generation=sender.generation if sender else 0,
            to=self.to,
            body=self.body,
            summary=clip(self.body, _SUMMARY_BYTES).partition("\n")[0],
            notify_when_idle=self.notify_when_idle,
            created_at=now,
            expires_at=now + LIFETIME_MS,
            hop_count=hop_count,
        )


def _flaw(text: str, what: str, most_bytes: int) -> str | None:
    try:
        if len(text) > most_bytes or utf8_size(text, what) > most_bytes:
            return f"{what} is too large: over {most_bytes} bytes"
    except InvalidInput as error:
        return str(error)
    return None


def recipient_flaw(to: str, limits: Limits) -> str | None:
    if not to:
        return "the recipient is empty; give an address or a name"
    return _flaw(to, "the recipient", max(2000, _ADDRESS_BYTES_PER_NAME_BYTE * limits.name_bytes))


def is_for(generation: int, entry: DirectoryEntry | None) -> bool:
    """Say whether something that names `generation` is meant for this entry. Zero names none."""
    return entry is not None and generation in (0, entry.generation)


def lasting_refusal(entry: DirectoryEntry | None, envelope: Envelope, now: int) -> DeliveryOutcome | None:
    """The guards that no wait can lift. They run when mail is sent, and again when it is released."""
    if entry is None or not is_for(envelope.to_generation, entry):
        return refused(f"it is for generation {envelope.to_generation} of the receiver, which is gone")
    if now >= envelope.expires_at:
        return refused("it has expired")
    if envelope.body and not entry.capabilities.message:
        return refused("the receiver takes no messages")
    if envelope.notify_when_idle and not entry.capabilities.notify_when_idle:
        return refused("the receiver does not report when it is idle; send without notify_when_idle")
    return None
