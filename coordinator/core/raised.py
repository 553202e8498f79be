"""Making sense of what the host's code raises, which a nursery may have wrapped in a group."""

import dis
import signal
import sys
from types import TracebackType
from typing import TypeAlias

from coordinator_storage.errors import ReplayMismatch, unwrapped
from coordinator_storage.values import clip

ErrorTypes: TypeAlias = type[BaseException] | tuple[type[BaseException], ...]

_TEXT_BYTES = 4096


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


def _origin(error: BaseException) -> TracebackType | None:
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_next is not None:
        traceback = traceback.tb_next
    return traceback


def is_from_plain_function(error: BaseException) -> bool:
    """Say whether an `await` was given what cannot be awaited. The function has run all the same.

    The error's text changes from one Python to the next, so this asks which instruction raised it.
    """
    if type(error) is not TypeError or (origin := _origin(error)) is None:
        return False
    return dis.opname[origin.tb_frame.f_code.co_code[origin.tb_lasti]] == "GET_AWAITABLE"


def _hint(error: BaseException) -> str | None:
    """What to do about the commonest mistakes, which Python's own errors do not say."""
    if is_from_plain_function(error):
        return "handlers, steps and sinks must be async functions; emit, append and compact take no await"
    if type(error) is not RuntimeError:
        return None
    if (asyncio := sys.modules.get("asyncio")) is None:
        return None
    try:
        asyncio.get_running_loop()
    except RuntimeError as no_loop:
        if error.args == no_loop.args:
            return "for asyncio code, open with coordinator.aio.open_coordinator"
    else:
        if (origin := _origin(error)) and origin.tb_frame.f_globals.get("__name__", "").startswith("trio."):
            return "for trio code, open with coordinator.open_coordinator"
    return None


def describe(error: BaseException) -> tuple[str, str]:
    """The exception's type, and its text in a form that can be stored."""
    if isinstance(error, BaseExceptionGroup) and holds(error, ReplayMismatch):  # It says what to do.
        return describe(next(inner for inner in error.exceptions if holds(inner, ReplayMismatch)))
    error = unwrapped(error)
    try:
        text = str(error)
    except Exception:
        text = "its text could not be read"
    if hint := _hint(error):
        text += f" ({hint})"
    return type(error).__name__, clip(text, _TEXT_BYTES)
