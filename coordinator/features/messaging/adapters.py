"""Calling the host's code: adapters, and inbound policies. Whatever it does, the router gets an answer."""

import logging
from collections.abc import Callable, Iterable
from typing import Any, Literal, Protocol, TypeAlias

from coordinator_storage.directory.checks import clean_record
from coordinator_storage.directory.records import DeliveryOutcome, DirectoryEntry, Envelope
from coordinator_storage.errors import InvalidInput
from coordinator_storage.values import Limits, check_name, show

from ...actors.engine import Engine
from ...settings import Settings, check_callable
from .envelopes import uncertain

logger = logging.getLogger("coordinator")

Inbound: TypeAlias = Literal["accept", "hold", "refuse"]

INBOUND: tuple[Inbound, ...] = ("accept", "hold", "refuse")
DELIVERY_TIMEOUT_SECONDS = 60.0
QUESTION_TIMEOUT_SECONDS = 10.0


class Adapter(Protocol):
    """The way to every registered entry of one `runtime_kind`."""

    @property
    def runtime_kind(self) -> str:
        """The `runtime_kind` of the entries that it serves. A plain attribute will do."""

    async def deliver(self, entry: DirectoryEntry, envelope: Envelope, /) -> DeliveryOutcome:
        """Hand the mail over, and say how that went, as with `DeliveryOutcome(status="delivered")`.

        It is called once at most for each message, and calls for different ones may overlap. If it raises or
        takes over 60 s, the outcome is "delivery_uncertain".
        """

    async def is_alive(self, entry: DirectoryEntry, /) -> bool:
        """At open: say whether a process has both the pid and the start time in `entry.process_identity`."""


def check_adapters(adapters: Iterable[Adapter], limits: Limits) -> tuple[Adapter, ...]:
    if not isinstance(adapters, Iterable):
        raise InvalidInput(f"adapters must be a list, not {type(adapters).__name__}")
    by_kind: dict[str, Adapter] = {}
    for adapter in adapters:
        kind = check_name(getattr(adapter, "runtime_kind", None), "an adapter's runtime_kind", limits)
        for method in ("deliver", "is_alive"):
            check_callable(getattr(adapter, method, None), f"an adapter's {method}")
        if kind in by_kind:
            raise InvalidInput(f"two adapters have the runtime_kind {kind!r}; give each its own")
        by_kind[kind] = adapter
    return tuple(by_kind.values())


def adapter_for(settings: Settings, entry: DirectoryEntry) -> Adapter | None:
    return next((it for it in settings.adapters if it.runtime_kind == entry.runtime_kind), None)


async def hand_over(engine: Engine, entry: DirectoryEntry, envelope: Envelope) -> DeliveryOutcome:
    if (adapter := adapter_for(engine.settings, entry)) is None:
        return DeliveryOutcome(status="unavailable", reason="its runtime has no adapter", retryable=True)
    try:
        outcome = await engine.call_host(DELIVERY_TIMEOUT_SECONDS, adapter.deliver, entry, envelope)
        return clean_record(outcome, DeliveryOutcome, engine.settings.limits)
    except Exception as error:
        logger.warning(
            "adapter %r failed on message %r", entry.runtime_kind, envelope.message_id, exc_info=True
        )
        return uncertain(f"the adapter ended with {type(error).__name__}, and may have delivered it")


async def confirm_alive(engine: Engine, entry: DirectoryEntry) -> bool:
    if (adapter := adapter_for(engine.settings, entry)) is None:
        return False
    try:
        return bool(await engine.call_host(QUESTION_TIMEOUT_SECONDS, adapter.is_alive, entry))
    except Exception:
        logger.warning("adapter %r could not check %r", entry.runtime_kind, entry.address, exc_info=True)
        return False


async def consult(engine: Engine, policy: Callable[[Envelope], Any], envelope: Envelope) -> Inbound:
    """Ask an agent's `inbound` function, plain or async. One that fails lets nothing in."""
    try:
        answer = await engine.call_host(QUESTION_TIMEOUT_SECONDS, policy, envelope, may_be_plain=True)
        if answer not in INBOUND:
            raise InvalidInput(f"inbound must return one of {INBOUND}, not {show(answer)}")
        return INBOUND[INBOUND.index(answer)]
    except Exception:
        logger.warning("an inbound policy failed, so %r is refused", envelope.message_id, exc_info=True)
        return "refuse"
