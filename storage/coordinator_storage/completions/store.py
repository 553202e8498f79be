"""The completion contract on the journal. Each operation is a ledger call and a wait for its commit."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from ..codec import copy_record, to_json
from ..errors import Conflict, InvalidInput, NotFound
from ..journal import Journal, JournalSource, Lookup, Transaction
from ..loops import checkpoint
from ..values import Limits, check_integer, check_name
from .ledger import DispatchLedger, prune_dispatches
from .records import (
    CompletionAbandonInput,
    CompletionAppliedReceipt,
    CompletionDispatchHandle,
    CompletionDispatchSeed,
    CompletionFinalizeInput,
    CompletionIntent,
    CompletionNotificationRequirement,
    CompletionPublicationCommit,
    CompletionPublicationInput,
    CompletionTarget,
    DispatchRef,
)
from .tables import DISPATCHES, PUBLICATIONS, DispatchRow, Salvager, owed

T = TypeVar("T")

_SESSION_ID_BYTES = 2400  # A session key is three escaped names, and must fit an index entry.


async def _load(
    journal: Journal, dispatch_id: str, publication_ids: Iterable[str] = ()
) -> DispatchLedger | None:
    """A ledger that knows only these publications, so that publishing one does not read them all."""
    rows, *publications = await journal.look(
        Lookup(DISPATCHES, (dispatch_id,)),
        *(Lookup(PUBLICATIONS, (dispatch_id, id)) for id in publication_ids),
    )
    return DispatchLedger(rows[0], [found[0] for found in publications if found]) if rows else None


class CompletionStore:
    """`store.completions`: dispatches of outside work, each of which ends in one notice at most.

    Begin a dispatch, require a notification, stage and commit its results, and finalize it. Every operation
    is durable before it returns. An unknown dispatch raises `NotFound`, and another reservation id
    `Conflict`.
    """

    def __init__(
        self,
        source: JournalSource,
        limits: Limits,
        on_progress: Callable[[Transaction, CompletionTarget], None] | None = None,
    ) -> None:
        """`on_progress` may add rows to a change that could make a notice due."""
        self._source = source
        self._limits = limits
        self._on_progress = on_progress

    def _clean(self, record: object, record_type: type[T]) -> T:
        """Return a copy of a record whose every field has its declared type, and can be stored."""
        if isinstance(getattr(record, "expected_tasks", None), str):
            raise InvalidInput("expected_tasks must be a tuple of ids, not one string")
        copy = copy_record(record, record_type, self._limits)
        for name, item in to_json(copy).items():
            if name.endswith("_at"):
                check_integer(item, name)
            elif name in ("dispatch_id", "reservation_id", "publication_id"):
                check_name(item, name, self._limits)
        return copy

    def _note_write(self, journal: Journal, row: DispatchRow, *, is_beginning: bool) -> None:
        """For a subclass: a write, or a repeat of one, has just been submitted and left this row."""

    async def _change(
        self,
        ref: DispatchRef | CompletionAppliedReceipt,
        change: Callable[[Transaction, DispatchLedger], T],
        publication_ids: Iterable[str] = (),
    ) -> T:
        journal = await self._source()
        ledger = await _load(journal, ref.dispatch_id, publication_ids)
        try:
            if ledger is None:
                raise NotFound(f"there is no dispatch {ref.dispatch_id!r}; begin it first")
            if isinstance(ref, DispatchRef):
                ledger.check_reservation(ref.reservation_id)
            tx = journal.begin()
            result = change(tx, ledger)
            row = ledger.row
            if self._on_progress and tx.changes and row.notification and row.closed_at is None:
                self._on_progress(tx, ledger.seed.target)
            journal.submit(tx)
            self._note_write(journal, row, is_beginning=False)
        except (Conflict, NotFound):
            await journal.flush()
            raise
        await journal.flush()
        return result

    async def begin_dispatch(self, seed: CompletionDispatchSeed) -> CompletionDispatchHandle:
        """Open a dispatch. The same seed always gives the same handle, and another raises `Conflict`."""
        seed = self._clean(seed, CompletionDispatchSeed)
        check_name(seed.target.session_id, "the target's session_id", Limits(name_bytes=_SESSION_ID_BYTES))
        journal = await self._source()
        if (ledger := await _load(journal, seed.dispatch_id)) is None:
            tx = journal.begin()
            ledger = DispatchLedger.begin(tx, seed)
            journal.submit(tx)
        try:
            ledger.check_seed(seed)
            self._note_write(journal, ledger.row, is_beginning=True)
        finally:
            await journal.flush()
        return CompletionDispatchHandle(
            dispatch_id=seed.dispatch_id,
            reservation_id=seed.reservation_id,
            delivery_group_id=seed.delivery_group_id,
        )

    async def require_notification(self, input: CompletionNotificationRequirement) -> None:
        """Say that the dispatch must end in a notice. While it is open, the latest `kind` stands."""
        input = self._clean(input, CompletionNotificationRequirement)
        await self._change(input, lambda tx, it: it.require_notification(tx, input.kind, input.required_at))

    async def stage_publication(self, input: CompletionPublicationInput) -> None:
        """Store a task's result. It replaces one with the same id, unless that was committed."""
        input = self._clean(input, CompletionPublicationInput)
        id = check_name(input.resource.publication_id, "publication_id", self._limits)
        if not input.resource.uri.startswith("agent://"):
            raise InvalidInput(
                f"a resource's uri must start with agent://, unlike {input.resource.uri!r:.60}"
            )
        await self._change(input, lambda tx, it: it.stage(tx, input.resource, input.staged_at), [id])

    async def commit_publication(self, input: CompletionPublicationCommit) -> None:
        """Make a staged result final. A repeat is harmless, and one that was not staged raises `Conflict`."""
        input = self._clean(input, CompletionPublicationCommit)
        id = input.publication_id
        await self._change(input, lambda tx, it: it.commit(tx, id, input.committed_at), [id])

    async def finalize_delivery(self, input: CompletionFinalizeInput) -> CompletionIntent:
        """Fix the notice, with the resources in the order given and their contents as they were staged.

        A repeat returns the same intent. It raises `Conflict` if no notification was required, a resource was
        not staged, the dispatch was abandoned, or it was finalized otherwise from its committed results.
        """
        input = self._clean(input, CompletionFinalizeInput)
        ids = [resource.publication_id for resource in input.resources]
        return await self._change(
            input,
            lambda tx, it: it.finalize(tx, input.kind, input.outcome, input.summary, ids, input.finalized_at),
            ids,
        )

    async def list_recoverable(self, target: CompletionTarget) -> list[CompletionIntent]:
        """The intents that the target is still owed, after finalizing any dispatch whose tasks are all in."""
        return await self._list_owed(self._clean(target, CompletionTarget), "host", lambda _: True)

    async def _list_owed(
        self, target: CompletionTarget, salvager: Salvager, may_salvage: Callable[[str], bool]
    ) -> list[CompletionIntent]:
        """`may_salvage` is given the id of each dispatch that could be salvaged now."""
        journal = await self._source()
        intents = []
        for row in (await journal.look(owed(target.session_id)))[0]:
            ledger = DispatchLedger(row)
            if ledger.seed.target != target:
                continue
            # Subagents finalize their own dispatches, in the commit that tells the parent.
            if (
                row.status == "open"
                and row.notification
                and row.plan is None
                and not journal.backend.read_only
            ):
                ledger = await DispatchLedger.load(journal, row.dispatch_id) or ledger
                if ledger.salvageable() and may_salvage(row.dispatch_id):
                    tx = journal.begin()
                    ledger.salvage(tx, by=salvager)
                    journal.submit(tx)
            if ledger.row.status == "finalized" and (intent := ledger.intent):
                intents.append(intent)
            await checkpoint()
        await journal.flush()
        return sorted(intents, key=lambda intent: (intent.created_at, intent.delivery_id))

    async def acknowledge_applied(self, receipt: CompletionAppliedReceipt) -> None:
        """Say that the target has the notice. A receipt that differs from the intent raises `Conflict`."""
        receipt = self._clean(receipt, CompletionAppliedReceipt)
        await self._change(receipt, lambda tx, it: it.acknowledge(tx, receipt))

    async def abandon_dispatch(self, input: CompletionAbandonInput) -> None:
        """Close an open dispatch with no notice. It does nothing to one that is finalized."""
        input = self._clean(input, CompletionAbandonInput)
        await self._change(input, lambda tx, it: it.abandon(tx, input.reason, input.abandoned_at))

    async def prune(self, now: int) -> None:
        """Drop the dispatches that were applied or abandoned over eight days before `now`."""
        await prune_dispatches(await self._source(), check_integer(now, "now"))
