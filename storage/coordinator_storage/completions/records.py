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
    """What `begin_dispatch` takes: work whose end `target` must hear of.

    You choose both ids, and every later call must repeat them. `expected_tasks` lists the `correlation_id` of
    each result to come. With `reply_target="main"`, a notice for a subagent goes to the session at the top of
    its tree. Times in all of these records are epoch milliseconds.
    """

    delivery_group_id: str
    mode: Mode
    target: CompletionTarget
    reply_target: ReplyTarget
    origin_cwd: str
    expected_tasks: tuple[str, ...]
    created_at: int


@attrs.frozen(kw_only=True)
class CompletionDispatchHandle(DispatchRef):
    """The ids of a dispatch that has begun."""

    delivery_group_id: str


@attrs.frozen(kw_only=True)
class CompletionNotificationRequirement(DispatchRef):
    """What `require_notification` takes: the dispatch must end in a notice of this `kind`."""

    kind: CompletionKind
    required_at: int


@attrs.frozen(kw_only=True)
class CompletionPublicationInput(DispatchRef):
    """What `stage_publication` takes: one task's result, whose `uri` must start with `agent://`."""

    resource: CompletionResource
    staged_at: int


@attrs.frozen(kw_only=True)
class CompletionPublicationCommit(DispatchRef):
    """What `commit_publication` takes: which staged result is now final."""

    publication_id: str
    committed_at: int


@attrs.frozen(kw_only=True)
class CompletionFinalizeInput(DispatchRef):
    """What `finalize_delivery` takes: the verdict, and the staged results to list, in order."""

    kind: CompletionKind
    outcome: CompletionOutcome
    summary: str
    resources: tuple[CompletionResource, ...]
    finalized_at: int


@attrs.frozen(kw_only=True)
class CompletionAbandonInput(DispatchRef):
    """What `abandon_dispatch` takes: why the dispatch ends with no notice."""

    reason: str
    abandoned_at: int


@attrs.frozen(kw_only=True)
class CompletionIntent(DispatchRef):
    """The notice that a finalized dispatch owes its target. It never changes."""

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
    """What `acknowledge_applied` takes. All but `applied_at` is copied from the intent."""

    delivery_id: str
    dispatch_id: str
    target: CompletionTarget
    content_revision: str
    applied_at: int


class CompletionProvider(Protocol):
    """Anything that keeps dispatches durably. `store.completions` keeps them in our database."""

    async def begin_dispatch(self, seed: CompletionDispatchSeed, /) -> CompletionDispatchHandle:
        """Store a new dispatch. A repeat must give the same handle."""

    async def require_notification(self, input: CompletionNotificationRequirement, /) -> None:
        """Store that the dispatch must end in a notice."""

    async def stage_publication(self, input: CompletionPublicationInput, /) -> None:
        """Store a task's result, which may still be replaced."""

    async def commit_publication(self, input: CompletionPublicationCommit, /) -> None:
        """Make a staged result final."""

    async def finalize_delivery(self, input: CompletionFinalizeInput, /) -> CompletionIntent:
        """Store the dispatch's one intent, and return it."""

    async def list_recoverable(self, target: CompletionTarget, /) -> list[CompletionIntent]:
        """Return the intents for this target that have not been acknowledged."""

    async def acknowledge_applied(self, receipt: CompletionAppliedReceipt, /) -> None:
        """Stop listing an intent, since its target has it. The call may be repeated."""

    async def abandon_dispatch(self, input: CompletionAbandonInput, /) -> None:
        """Close an open dispatch with no notice."""

    async def prune(self, now: int, /) -> None:
        """Drop dispatches that closed long before `now`, in epoch milliseconds, but none that is owed."""
