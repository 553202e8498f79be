"""Putting off an asyncio task's cancellation until its next await.

Asyncio may throw `CancelledError` into a task whose operation has finished, or must finish, and it throws
only once. Such a cancellation is caught and *postponed*: the operation returns, and the task is cancelled
again, unless whoever asked for that has withdrawn the request meanwhile.
"""

import asyncio
from typing import Any, NamedTuple
from weakref import WeakSet


class _Postponed(NamedTuple):
    error: asyncio.CancelledError
    earlier_requests: int
    """An `asyncio.timeout` whose block has ended withdraws its request, and the count falls to this."""


_postponed: dict[object, _Postponed] = {}
"""By task. An entry lasts until its task next awaits."""

_awaited_by: dict[object, tuple[asyncio.Task[Any], int]] = {}
"""By task: the one whose cancellation it was given, and that one's `earlier_requests`."""

_told_to_end: WeakSet[asyncio.Task[Any]] = WeakSet()


def delivered_requests(task: asyncio.Task[Any]) -> int:
    return _postponed[task].earlier_requests if task in _postponed else task.cancelling()


def _is_due(task: asyncio.Task[Any]) -> bool:
    return task in _postponed and task.cancelling() > _postponed[task].earlier_requests


async def raise_if_due() -> None:
    if _postponed and (task := asyncio.current_task()) is not None and _is_due(task):
        raise _postponed.pop(task).error


def has_yet_to_hear(task: asyncio.Task[Any], earlier_requests: int) -> bool:
    """Say whether it was told to end, and does not know. No scope may absorb that, so it gets no message."""
    return not earlier_requests and task in _told_to_end


def prevailing(kept: asyncio.CancelledError | None, new: asyncio.CancelledError) -> asyncio.CancelledError:
    """Of two cancellations, choose the one to raise again.

    An anyio scope knows its own by the message, so one that has a message prevails. A timeout needs none,
    since it goes by the task's count.
    """
    return kept if kept is not None and kept.args and not new.args else new


def postpone(task: asyncio.Task[Any], error: asyncio.CancelledError, earlier_requests: int) -> None:
    # One that was asked for before the wait began is counted already, but was no earlier one.
    earlier_requests = max(0, min(earlier_requests, task.cancelling() - 1))
    if has_yet_to_hear(task, earlier_requests):
        error = asyncio.CancelledError()
    elif task in _postponed:
        error = prevailing(_postponed[task].error, error)
    _postponed[task] = _Postponed(error, earlier_requests)
    task.get_loop().call_soon(_deliver, task)


def _deliver(task: asyncio.Task[Any]) -> None:
    postponed = _postponed.pop(task, None)
    if postponed is None or task.cancelling() <= postponed.earlier_requests:
        return
    if not task.done():
        task.uncancel()
        cancel(task, *postponed.error.args[:1], earlier_requests=postponed.earlier_requests)
    elif task in _awaited_by and not task.cancelled():
        awaiter, earlier_requests = _awaited_by[task]
        postpone(awaiter, postponed.error, earlier_requests)


def tell_to_end(task: asyncio.Task[Any]) -> None:
    """Cancel all of the task, and not one block in it."""
    _told_to_end.add(task)
    cancel(task)


def cancel(task: asyncio.Task[Any], message: object = None, *, earlier_requests: int = 0) -> bool:
    """Like `task.cancel`, which leaves the cancellation with the task that `task` is awaiting, if any.

    That one may postpone it and then return, with no further await. The cancellation then goes back up.
    Asyncio has no public way to tell what a task awaits. Anyio reads the same attribute.
    """
    awaiter = task
    while isinstance(awaited := getattr(awaiter, "_fut_waiter", None), asyncio.Task) and not awaited.done():
        if awaited not in _awaited_by:
            _awaited_by[awaited] = awaiter, earlier_requests
            awaited.add_done_callback(_awaited_by.pop)
        awaiter, earlier_requests = awaited, 0  # Nobody withdraws a request that was handed down.
    return task.cancel(message)
