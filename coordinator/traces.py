"""Which spans there are and what they say, in terms of no library. `otel.py` makes them real.

A *context* is one string: a W3C `traceparent`, and after a space its `tracestate` if it has one. It is
what a message, an outbox item or a dispatch stores, so that a span in a later process can be a child.

No span is given a message, a result or an exception's text, which may quote either.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Literal, Protocol, TypeAlias

from coordinator_storage.errors import unwrapped
from coordinator_storage.loops import is_cancellation

from .records import Outgoing

Kind: TypeAlias = Literal["producer", "consumer", "client", "internal"]
Attributes: TypeAlias = Mapping[str, str | int | bool]

MESSAGE_ID = "messaging.message.id"

_MOST_STATE_CHARACTERS = 512
_HEADER = re.compile(r"([0-9a-f]{2})-(?!0{32})([0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2})(-.*)?")
_MEMBER = re.compile(r"[a-z0-9][a-z0-9_*/@-]{0,255}=[ -+\--<>-~]{1,256}")


class Span(Protocol):
    @property
    def context(self) -> str | None: ...

    def set(self, attributes: Attributes) -> None: ...

    def link(self, context: str, attributes: Attributes) -> None: ...

    def enter(self) -> Callable[[], None]:
        """Make it the current span of this task, and return what undoes that."""

    def end(self, error_type: str | None = None) -> None: ...

    def restart(self) -> None:
        """Once a consumer's has ended: start its like, which is current wherever that one was."""


class Tracer(Protocol):
    def current(self) -> str | None:
        """The context of the caller's span."""

    def start(self, name: str, kind: Kind, attributes: Attributes, parent: str | None) -> Span:
        """With no `parent` it begins a trace, whatever span is current."""

    def start_inside(self, name: str, kind: Kind, attributes: Attributes) -> Span:
        """A child of the caller's span."""

    def continuing(self, context: str | None) -> AbstractContextManager[object]:
        """In the block, that is the caller's span."""


# Contexts


def from_headers(traceparent: str, tracestate: str) -> str | None:
    """As W3C Trace Context asks, a malformed header is ignored, and a later version is read as the first."""
    found = _HEADER.fullmatch(traceparent)
    if found is None or found[1] == "ff" or (found[1] == "00" and found[3]):
        return None
    if len(tracestate) <= _MOST_STATE_CHARACTERS:
        members = [member for it in tracestate.split(",") if (member := it.strip(" \t"))]
        if members and all(map(_MEMBER.fullmatch, members)):
            return f"00-{found[2]} {','.join(members)}"
    return f"00-{found[2]}"


def to_headers(context: str) -> dict[str, str]:
    parent, _, state = context.partition(" ")
    return {"traceparent": parent, "tracestate": state} if state else {"traceparent": parent}


def trace_id_of(context: str | None) -> str | None:
    return context and context.split("-")[1]


# Spans


def _messaging(operation: str, type: str, destination: str, session_key: str) -> dict[str, str | int]:
    return {
        "messaging.system": "session-coordinator",
        "messaging.operation.name": operation,
        "messaging.operation.type": type,
        "messaging.destination.name": destination,
        "messaging.message.conversation_id": session_key,
    }


@contextmanager
def ending(span: Span, *, is_current: bool = True) -> Iterator[Span]:
    """End it with the block. A cancellation is no error of the work that it cut short."""
    leave, error_type = span.enter() if is_current else None, None
    try:
        yield span
    except BaseException as error:
        if isinstance(error, GeneratorExit):  # The task is being collected, in some other task's context.
            leave = None
        if isinstance(error, GeneratorExit) or is_cancellation(error):
            span.set({"coordinator.cancelled": True})
        else:
            error_type = type(unwrapped(error)).__name__
        raise
    finally:
        span.end(error_type)
        if leave is not None:
            leave()


def start_send(tracer: Tracer, agent: str, session_key: str) -> Span:
    return tracer.start_inside(f"send {agent}", "producer", _messaging("send", "send", agent, session_key))


def note_send(
    tracer: Tracer, agent: str, session_key: str, submission_id: str, causes: Sequence[str | None]
) -> str | None:
    """For a message that we send ourselves. The first of its causes is the parent, and the rest are links."""
    parent, *others = [cause for cause in causes if cause] or [""]
    attributes = _messaging("send", "send", agent, session_key) | {MESSAGE_ID: submission_id}
    span = tracer.start(f"send {agent}", "producer", attributes, parent or None)
    for other in others:
        span.link(other, {})
    span.end()
    return span.context


def start_delivery(tracer: Tracer, item: Outgoing, parent: str | None) -> Span:
    attributes = _messaging("deliver", "send", item.route.sink, item.session_key)
    attributes |= {MESSAGE_ID: item.id, "coordinator.kind": item.kind, "coordinator.try": item.attempt}
    return tracer.start(f"deliver {item.route.sink}", "client", attributes, parent)


class TurnSpans:
    """An attempt's `process` spans: one for each stretch in which it is not parked.

    A span is exported only when it ends, and a turn may be parked for longer than its process lives.
    """

    def __init__(
        self, tracer: Tracer, agent: str, session_key: str, submission_id: str, number: int, sent: str | None
    ) -> None:
        attributes = _messaging("process", "process", agent, session_key)
        attributes |= {MESSAGE_ID: submission_id, "coordinator.attempt": number}
        self._tracer = tracer
        self._span = tracer.start(f"process {agent}", "consumer", attributes, sent)
        self._state: Literal["open", "parked", "over"] = "open"
        self._own = (submission_id, sent)
        self.link(*self._own)

    @property
    def context(self) -> str | None:
        return self._span.context

    def enter(self) -> None:
        """In the handler's task, whose context ends with it."""
        self._span.enter()

    def link(self, submission_id: str, sent: str | None) -> None:
        if sent is not None and self._state == "open":
            self._span.link(sent, {MESSAGE_ID: submission_id})

    def start_step(self, name: str, number: int) -> Span:
        attributes: Attributes = {
            "coordinator.step": name,
            "coordinator.try": number,
            MESSAGE_ID: self._own[0],
        }
        return self._tracer.start_inside(f"step {name}", "internal", attributes)

    def park(self) -> None:
        if self._state == "open":
            self._state = "parked"
            self._span.set({"coordinator.outcome": "parked"})
            self._span.end()

    def wake(self) -> None:
        if self._state == "parked":
            self._state = "open"
            self._span.restart()
            self.link(*self._own)

    def end(self, outcome: str | None, error_type: str | None) -> None:
        """With no outcome the turn is unsettled, and another attempt will have it."""
        if outcome is not None:
            self.wake()
        if self._state == "open":
            self._span.set({"coordinator.outcome": outcome or "interrupted"})
            self._span.end(error_type)
        self._state = "over"
