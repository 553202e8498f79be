"""A turn that waits for another submission gives up its slot, and must not wait for itself."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from coordinator_storage.errors import Deadlock

from ..actors.runtime import Runtime
from ..subagents.dispatching import callers_of
from .recorder import Frame, current_frame


def waiting_frame(runtime: Runtime) -> Frame | None:
    """The frame of the caller, if it is a live turn of this coordinator."""
    frame = current_frame.get()
    if frame is None or frame.attempt.runtime is not runtime or frame.attempt.is_fenced:
        return None
    return frame


def check_for_deadlock(frame: Frame, session_key: str) -> None:
    """Refuse to wait on a session whose running turn is this one, or is itself waiting for this one."""
    attempt = frame.attempt
    seen: set[str] = set()
    blocked = [attempt]
    while blocked:
        waiter = blocked.pop()
        keys = {waiter.actor.key, *callers_of(waiter)} - seen
        if session_key in keys:
            raise Deadlock(
                f"work in session {session_key!r} is queued behind a turn that waits for this one; "
                "send it without waiting, or use turn.take()"
            )
        seen |= keys
        blocked += [other for key in keys for other in attempt.runtime.blocked.get(key, ())]


@asynccontextmanager
async def blocked_on(frame: Frame, session_key: str) -> AsyncIterator[None]:
    attempt, blocked, token = frame.attempt, frame.attempt.runtime.blocked, object()
    check_for_deadlock(frame, session_key)
    frame.enter(token)
    try:
        blocked.setdefault(session_key, []).append(attempt)
        attempt.loose_waits += 1
        attempt.actor.wake()
        try:
            yield
        finally:
            attempt.loose_waits -= 1
            blocked[session_key].remove(attempt)
            if not blocked[session_key]:
                del blocked[session_key]
        await attempt.wait_until_running()
    finally:
        frame.leave(token)
