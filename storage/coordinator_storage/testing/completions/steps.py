"""One dispatch on a provider, with the ids and times that most cases do not care about filled in."""

from typing import Any, Final

from ...completions.records import (
    CompletionAbandonInput,
    CompletionAppliedReceipt,
    CompletionDispatchHandle,
    CompletionDispatchSeed,
    CompletionFinalizeInput,
    CompletionIntent,
    CompletionKind,
    CompletionNotificationRequirement,
    CompletionProvider,
    CompletionPublicationCommit,
    CompletionPublicationInput,
    CompletionResource,
    CompletionTarget,
)

TARGET: Final = CompletionTarget(workspace_id="workspace", session_id="session")
CREATED_AT: Final = 1_700_000_000_000


def resource(task: str = "task", **fields: Any) -> CompletionResource:
    defaults: dict[str, Any] = {
        "correlation_id": task,
        "publication_id": f"of {task}",
        "uri": f"agent://{task}",
        "origin_cwd": "/project",
        "summary": f"{task} is done",
        "outcome": "completed",
    }
    return CompletionResource(**defaults | fields)


class Dispatch:
    def __init__(self, provider: CompletionProvider, dispatch_id: str = "dispatch", **seed: Any) -> None:
        self._provider = provider
        defaults: dict[str, Any] = {
            "reservation_id": "reservation",
            "delivery_group_id": "group",
            "mode": "single",
            "target": TARGET,
            "reply_target": "caller",
            "origin_cwd": "/project",
            "expected_tasks": ("task",),
            "created_at": CREATED_AT,
        }
        self.seed = CompletionDispatchSeed(dispatch_id=dispatch_id, **defaults | seed)
        self._ids: dict[str, Any] = {"dispatch_id": dispatch_id, "reservation_id": self.seed.reservation_id}

    async def begin(self) -> CompletionDispatchHandle:
        return await self._provider.begin_dispatch(self.seed)

    async def require(self, kind: CompletionKind = "single", at: int = CREATED_AT + 1) -> None:
        await self._provider.require_notification(
            CompletionNotificationRequirement(**self._ids, kind=kind, required_at=at)
        )

    async def stage(self, staged: CompletionResource, at: int = CREATED_AT + 2) -> None:
        await self._provider.stage_publication(
            CompletionPublicationInput(**self._ids, resource=staged, staged_at=at)
        )

    async def commit(self, staged: CompletionResource, at: int = CREATED_AT + 3) -> None:
        await self._provider.commit_publication(
            CompletionPublicationCommit(**self._ids, publication_id=staged.publication_id, committed_at=at)
        )

    async def finalize(self, *resources: CompletionResource, **fields: Any) -> CompletionIntent:
        defaults: dict[str, Any] = {
            "kind": "single",
            "outcome": "completed",
            "summary": "all done",
            "finalized_at": CREATED_AT + 4,
        }
        return await self._provider.finalize_delivery(
            CompletionFinalizeInput(**self._ids, resources=resources, **defaults | fields)
        )

    async def acknowledge(self, intent: CompletionIntent, **fields: Any) -> None:
        defaults: dict[str, Any] = {
            "dispatch_id": self.seed.dispatch_id,
            "delivery_id": intent.delivery_id,
            "target": intent.target,
            "content_revision": intent.content_revision,
            "applied_at": CREATED_AT + 5,
        }
        await self._provider.acknowledge_applied(CompletionAppliedReceipt(**defaults | fields))

    async def abandon(self, at: int = CREATED_AT + 5) -> None:
        await self._provider.abandon_dispatch(
            CompletionAbandonInput(**self._ids, reason="not needed", abandoned_at=at)
        )

    async def prepare(self, *published: CompletionResource) -> "Dispatch":
        """Begin, require a notification, and stage and commit each resource."""
        await self.begin()
        await self.require()
        for each in published:
            await self.stage(each)
            await self.commit(each)
        return self

    async def owed(self) -> list[CompletionIntent]:
        """What this dispatch's target is owed, by any dispatch."""
        return list(await self._provider.list_recoverable(self.seed.target))
