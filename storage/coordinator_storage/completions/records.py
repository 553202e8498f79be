"""The records of the completion contract."""

from typing import Final, Literal, Protocol, TypeAlias

import attrs

COMPLETION_DURABILITY_VERSION: Final = 1

Mode: TypeAlias = Literal["single", "parallel", "chain", "graph"]
CompletionKind: TypeAlias = Literal["single", "graph", "additional", "failure"]
CompletionOutcome: TypeAlias = Literal["completed", "failed", "terminated"]
ReplyTarget: TypeAlias = Literal["main", "caller"]


@attrs.frozen(kw_only=True)
class CompletionTarget:
    """Who is to be told. For a local session: its tenant or `"default"`, and its key."""

    workspace_id: str
    session_id: str
    correlation_id: str | None = None


@attrs.frozen(kw_only=True)
class CompletionResource:
    """One task's published result. `correlation_id` says which expected task it is for."""

    correlation_id: str
    publication_id: str
    uri: str
    origin_cwd: str
    name: str | None = None
    agent: str | None = None
    summary: str
    outcome: CompletionOutcome


@attrs.frozen(kw_only=True)
class DispatchRef:
    dispatch_id: str
    reservation_id: str


@attrs.frozen(kw_only=True)
class CompletionDispatchSeed(DispatchRef):
    delivery_group_id: str
    mode: Mode
    target: CompletionTarget
    reply_target: ReplyTarget
    origin_cwd: str
    expected_tasks: tuple[str, ...]
    created_at: int


@attrs.frozen(kw_only=True)
class CompletionDispatchHandle(DispatchRef):
    delivery_group_id: str


@attrs.frozen(kw_only=True)
class CompletionNotificationRequirement(DispatchRef):
    kind: CompletionKind
    required_at: int


@attrs.frozen(kw_only=True)
class CompletionPublicationInput(DispatchRef):
    resource: CompletionResource
    staged_at: int


@attrs.frozen(kw_only=True)
class CompletionPublicationCommit(DispatchRef):
    publication_id: str
    committed_at: int


@attrs.frozen(kw_only=True)
class CompletionFinalizeInput(DispatchRef):
    kind: CompletionKind
    outcome: CompletionOutcome
    summary: str
    resources: tuple[CompletionResource, ...]
    finalized_at: int


@attrs.frozen(kw_only=True)
class CompletionAbandonInput(DispatchRef):
    reason: str
    abandoned_at: int


@attrs.frozen(kw_only=True)
class CompletionIntent(DispatchRef):
    """The frozen notice of a finished dispatch."""

    version: int = COMPLETION_DURABILITY_VERSION
    delivery_id: str = ""
    mode: Mode
    kind: CompletionKind
    target: CompletionTarget
    reply_target: ReplyTarget
    outcome: CompletionOutcome
    summary: str
    resources: tuple[CompletionResource, ...]
    created_at: int
    finalized_at: int
    content_revision: str = ""


@attrs.frozen(kw_only=True)
class CompletionAppliedReceipt:
    delivery_id: str
    dispatch_id: str
    target: CompletionTarget
    content_revision: str
    applied_at: int


class CompletionProvider(Protocol):
    """Anything that keeps dispatches durably. `store.completions` is the journal's."""

    async def begin_dispatch(self, seed: CompletionDispatchSeed, /) -> CompletionDispatchHandle: ...
    async def require_notification(self, input: CompletionNotificationRequirement, /) -> None: ...
    async def stage_publication(self, input: CompletionPublicationInput, /) -> None: ...
    async def commit_publication(self, input: CompletionPublicationCommit, /) -> None: ...
    async def finalize_delivery(self, input: CompletionFinalizeInput, /) -> CompletionIntent: ...
    async def list_recoverable(self, target: CompletionTarget, /) -> list[CompletionIntent]: ...
    async def acknowledge_applied(self, receipt: CompletionAppliedReceipt, /) -> None: ...
    async def abandon_dispatch(self, input: CompletionAbandonInput, /) -> None: ...
    async def prune(self, now: int, /) -> None: ...
