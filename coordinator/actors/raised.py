"""Making sense of what the host's code raises, which a nursery may have wrapped in a group."""

import signal
from typing import TypeAlias

from coordinator_storage.values import clip

ErrorTypes: TypeAlias = type[BaseException] | tuple[type[BaseException], ...]

_TEXT_BYTES = 4096
_NOT_ASYNC = "can't be used in 'await' expression"

# Python's own words for the commonest mistakes do not say what to do.
_HINTS = {
    _NOT_ASYNC: "handlers, steps and sinks must be async functions; emit, append and compact take no await",
    "no running event loop": "for asyncio code, open with coordinator.aio.open_coordinator",
    "must be called from async context": "for trio code, open with coordinator.open_coordinator",
}


def unwrapped(error: BaseException) -> BaseException:
    """See through any groups that hold one exception alone."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def holds(error: BaseException, types: ErrorTypes) -> bool:
    """Like `isinstance`, but it looks inside groups."""
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(types) is not None
    return isinstance(error, types)


def pass_on_interrupt(error: BaseException) -> bool:
    """If Ctrl-C struck a task that the host's code had started, send it on to the host, and say so."""
    was_interrupted = isinstance(error, BaseExceptionGroup) and holds(error, KeyboardInterrupt)
    if was_interrupted:
        signal.raise_signal(signal.SIGINT)
    return was_interrupted


def is_from_plain_function(error: BaseException) -> bool:
    """Say whether what we awaited turned out not to be async. It has run all the same."""
    return type(error) is TypeError and _NOT_ASYNC in describe(error)[1]


def describe(error: BaseException) -> tuple[str, str]:
    """The exception's type, and its text in a form that can be stored."""
    error = unwrapped(error)
    try:
        text = str(error)
    except Exception:
        text = "its text could not be read"
    text += "".join(f" ({hint})" for words, hint in _HINTS.items() if text.endswith(words))
    return type(error).__name__, clip(text, _TEXT_BYTES)
