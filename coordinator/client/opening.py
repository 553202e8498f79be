"""The life of an async client."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from coordinator_storage.journal import Database
from coordinator_storage.loops import Future
from coordinator_storage.values import Limits

from .channels import TrioChannel
from .finding import finder_for
from .link import Link

_OVERVIEW_SECONDS = 1.0


@asynccontextmanager
async def open_link(
    target: Database,
    namespace: str | None,
    token: str | None,
    timeout: float,
    own_limits: Limits | None = None,
) -> AsyncIterator[Link]:
    """`statistics()` cannot await, so a task keeps its answer fresh until the link closes."""
    link = Link(finder_for(target, namespace, token), TrioChannel(), timeout, own_limits)
    scope = trio.CancelScope()
    ended: Future[None] = Future()

    async def refresh() -> None:
        try:
            with scope:
                while not link.is_closed:
                    await trio.sleep(_OVERVIEW_SECONDS)
                    if link.local is None:
                        await link.refresh_overview()
        finally:
            ended.set()

    # A nursery here would wrap the exceptions of the caller's block in a group.
    trio.lowlevel.spawn_system_task(refresh, name="coordinator client")
    try:
        yield link
    finally:
        scope.cancel()
        await ended.wait(shield=True)
        try:
            await link.close()
        finally:
            await link.exits.aclose()
