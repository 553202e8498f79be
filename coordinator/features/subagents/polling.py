"""Asking the host's own providers what they owe, when nobody has called `notify`.

A provider answers only for one target at a time, and any session could be the target of a dispatch
that we were never told of. So there are three rounds, each over no more than it could find:

    a dispatch begun through the registry: its target
    a provider that is current, or has a pin with no known target: each session that could take a notice
    a provider that has a pin with no known target: each deleted session too, slowly

A deleted session hears nothing, so that last round serves only to let go of the pin. The rounds run
side by side, a page at a time, so that a long one delays no other and the cost of each has a bound.
"""

import math
from collections.abc import Awaitable, Callable
from typing import TypeAlias

import trio

from coordinator_storage.completions.plans import workspace_of
from coordinator_storage.completions.records import CompletionProvider, CompletionTarget
from coordinator_storage.journal import Query
from coordinator_storage.sessions.listing import list_by_tenant
from coordinator_storage.sessions.tables import SESSIONS, SessionRow

from ...actors.engine import Engine
from .providers import KnownProviders

_Ask: TypeAlias = tuple[CompletionProvider, CompletionTarget]

_PAGES_APART_SECONDS = 1.0
_DELETED_PAGES_APART_SECONDS = 10.0
_PRUNES_APART_SECONDS = 3600.0


class Poller:
    def __init__(
        self,
        engine: Engine,
        providers: KnownProviders,
        collect: Callable[[CompletionProvider, CompletionTarget], Awaitable[object]],
        prune: Callable[[CompletionProvider], Awaitable[object]],
    ) -> None:
        self._engine = engine
        self._providers = providers
        self._collect = collect
        self._prune = prune
        self._page_rows = engine.environment.tuning.page_rows

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            for job in (self._poll_pinned, self._poll_existing, self._poll_deleted, self._prune_each):
                nursery.start_soon(job)

    async def _until_any(self, providers: Callable[[], list[CompletionProvider]]) -> list[CompletionProvider]:
        while not (found := providers()):
            await self._providers.changed.wait()
        return found

    async def _ask_about(self, sessions: list[SessionRow], providers: list[CompletionProvider]) -> None:
        for session in sessions:
            if session.agent in self._engine.settings.agents:
                workspace_id = workspace_of(session.tenant)
                target = CompletionTarget(workspace_id=workspace_id, session_id=session.session_key)
                for provider in providers:
                    await self._collect(provider, target)

    @trio.lowlevel.enable_ki_protection
    async def _poll_pinned(self) -> None:
        while True:
            asks: list[_Ask] = [
                (provider, target)
                for provider in await self._until_any(self._providers.foreign)
                for target in self._providers.pins.targets_of(provider)
                if target is not None
            ]
            for start in range(0, len(asks) or 1, self._page_rows):
                for ask in asks[start : start + self._page_rows]:
                    await self._collect(*ask)
                await trio.sleep(_PAGES_APART_SECONDS)

    @trio.lowlevel.enable_ki_protection
    async def _poll_existing(self) -> None:
        last: SessionRow | None = None
        while True:
            providers = await self._until_any(self._providers.with_unknown_targets)
            page = await list_by_tenant(self._engine.journal, last)
            last = page[-1] if len(page) == self._page_rows else None
            await self._ask_about(page, providers)
            await trio.sleep(_PAGES_APART_SECONDS)

    @trio.lowlevel.enable_ki_protection
    async def _poll_deleted(self) -> None:
        after = ""
        while True:
            await self._until_any(self._providers.pinned_by_hand)
            await trio.sleep(_DELETED_PAGES_APART_SECONDS)
            query = Query(SESSIONS, [("session_key", ">", after)], SESSIONS.key, limit=self._page_rows)
            page = await self._engine.journal.select(query)
            after = page[-1].session_key if len(page) == self._page_rows else ""
            deleted = [session for session in page if session.deleted_at is not None]
            await self._ask_about(deleted, self._providers.pinned_by_hand())

    @trio.lowlevel.enable_ki_protection
    async def _prune_each(self) -> None:
        """Prune a provider when it comes into use, and from then on at intervals."""
        due: dict[int, tuple[float, CompletionProvider]] = {}  # It keeps each alive, so that no id is reused.
        while True:
            now = trio.current_time()
            due = {id(each): due.get(id(each), (now, each)) for each in self._providers.foreign()}
            at, provider = min(due.values(), key=lambda pair: pair[0], default=(math.inf, None))
            if provider is not None and at <= now:
                due[id(provider)] = (now + _PRUNES_APART_SECONDS, provider)
                await self._prune(provider)
            else:
                with trio.move_on_at(at):
                    await self._providers.changed.wait()
