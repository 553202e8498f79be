"""What a host declares for each kind of session."""

from collections.abc import Awaitable, Callable
from typing import Literal

import attrs

from coordinator_storage.directory.records import Envelope
from coordinator_storage.errors import InvalidInput
from coordinator_storage.submissions.records import DURABILITY_DEFAULT_MAX_ATTEMPTS
from coordinator_storage.values import Json, check_integer, check_priority, check_seconds, show

from ..settings import check_callable
from .turn import Turn

DEFAULT_TIMEOUT = 3600.0


@attrs.frozen
class Agent:
    """A named handler, `async def handler(turn)`, and the terms on which its turns run.

    The handler returns JSON to complete its message, or raises to fail it. `max_attempts` counts
    interruptions, such as crashes: a handler that raises is not run again. `timeout` is in seconds, and
    counts neither downtime nor the time in which a turn only waits in `ask`, `sleep` and the like.

    `max_running` caps this agent's turns at work. `priority`, from -100 to 100, is a head start of that many
    minutes in the line for a run slot. With `debounce`, a turn starts once its session has had no message for
    that many seconds, or its own message has waited `max_debounce`, which by default is ten times as long.
    The handler gets the rest of the burst from `turn.take()`.

    `inbound` is given each `Envelope` from another agent, and returns "accept", "hold" or "refuse".
    `on_change` says what a replay does with a finished call whose arguments have changed: "fail" raises
    `ReplayMismatch`, and "reuse" lets its result stand, except that a changed question is asked again.
    """

    name: str
    handler: Callable[[Turn], Awaitable[Json]]
    max_attempts: int = attrs.field(default=DURABILITY_DEFAULT_MAX_ATTEMPTS, kw_only=True)
    timeout: float = attrs.field(default=DEFAULT_TIMEOUT, kw_only=True)
    max_running: int | None = attrs.field(default=None, kw_only=True)
    inbound: Callable[[Envelope], str | Awaitable[str]] | None = attrs.field(default=None, kw_only=True)
    on_change: Literal["fail", "reuse"] = attrs.field(default="fail", kw_only=True)
    priority: int = attrs.field(default=0, kw_only=True)
    debounce: float = attrs.field(default=0.0, kw_only=True)
    max_debounce: float | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.on_change not in ("fail", "reuse"):
            raise InvalidInput(f'on_change must be "fail" or "reuse", not {show(self.on_change)}')
        check_callable(self.handler, "an agent's handler")
        check_integer(self.max_attempts, "max_attempts", least=1)
        check_seconds(self.timeout, "timeout", positive=True)
        check_priority(self.priority)
        check_seconds(self.debounce, "debounce")
        if self.max_debounce is not None:
            check_seconds(self.max_debounce, "max_debounce")
        if self.max_running is not None:
            check_integer(self.max_running, "max_running", least=1)
        if self.inbound is not None:
            check_callable(self.inbound, "inbound")
