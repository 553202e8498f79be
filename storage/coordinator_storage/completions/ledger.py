"""One dispatch in memory, and every rule for changing it.

    open -> finalized -> applied
    open -> abandoned

Sessions share dispatches, so a ledger is not kept: it is loaded as of now, and changed and
submitted with no await in between.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import attrs

from ..codec import from_text, to_text
from ..errors import Conflict
from ..journal import Condition, Journal, Lookup, Query, Transaction
from ..values import clip
from .hashes import compute_completion_delivery_id, compute_completion_intent_revision
from .records import (
    CompletionAppliedReceipt,
    CompletionDispatchSeed,
    CompletionIntent,
    CompletionKind,
    CompletionOutcome,
    CompletionResource,
)
from .tables import DISPATCHES, PUBLICATIONS, TASK_MESSAGES, DispatchRow, PublicationRow, Salvager

SUMMARY_BYTES = 4096
KEPT_AFTER_CLOSING_MS = 8 * 24 * 3_600_000


def publication_row(
    dispatch_id: str, resource: CompletionResource, staged_at: int, committed_at: int | None = None
) -> PublicationRow:
    resource = attrs.evolve(resource, summary=clip(resource.summary, SUMMARY_BYTES))
    return PublicationRow(dispatch_id, resource.publication_id, to_text(resource), staged_at, committed_at)


def combined_outcome(each: Iterable[CompletionOutcome]) -> CompletionOutcome:
    outcomes = set(each)
    return "failed" if "failed" in outcomes else "terminated" if "terminated" in outcomes else "completed"


class DispatchLedger:
    def __init__(self, row: DispatchRow, publications: Sequence[PublicationRow] = ()) -> None:
        self.row = row
        self._publications = {publication.publication_id: publication for publication in publications}

    @classmethod
    async def load(cls, journal: Journal, dispatch_id: str) -> "DispatchLedger | None":
        rows, publications = await journal.look(
            Lookup(DISPATCHES, (dispatch_id,)), Query(PUBLICATIONS, [("dispatch_id", "=", dispatch_id)])
        )
        return cls(rows[0], publications) if rows else None

    @classmethod
    def begin(
        cls, tx: Transaction, seed: CompletionDispatchSeed, owner: str | None = None, plan: str | None = None
    ) -> "DispatchLedger":
        row = DispatchRow(seed.dispatch_id, seed.target.session_id, to_text(seed), owner, plan)
        tx.put(DISPATCHES, row)
        return cls(row)

    @cached_property
    def seed(self) -> CompletionDispatchSeed:
        return from_text(self.row.seed, CompletionDispatchSeed)

    @property
    def intent(self) -> CompletionIntent | None:
        return None if self.row.intent is None else from_text(self.row.intent, CompletionIntent)

    def committed(self) -> list[CompletionResource]:
        rows = [row for row in self._publications.values() if row.committed_at is not None]
        return [from_text(row.resource, CompletionResource) for row in rows]

    def resource(self, publication_id: str) -> CompletionResource | None:
        row = self._publications.get(publication_id)
        return None if row is None else from_text(row.resource, CompletionResource)

    @property
    def publication_count(self) -> int:
        return len(self._publications)

    def _conflict(self, problem: str) -> Conflict:
        return Conflict(f"dispatch {self.row.dispatch_id!r} {problem}")

    def check_seed(self, seed: CompletionDispatchSeed) -> None:
        if attrs.evolve(seed, created_at=self.seed.created_at) != self.seed:
            raise self._conflict("was begun with another seed; use a new id")

    def check_reservation(self, reservation_id: str) -> None:
        if reservation_id != self.seed.reservation_id:
            raise self._conflict("has another reservation id")

    def require_notification(self, tx: Transaction, kind: CompletionKind, at: int) -> None:
        if self.row.status == "open":
            self.row.notification, self.row.required_at = kind, at
            tx.put(DISPATCHES, self.row)

    def stage(self, tx: Transaction, resource: CompletionResource, at: int) -> None:
        known = self._publications.get(resource.publication_id)
        if known is None or known.committed_at is None:
            row = self._publications[resource.publication_id] = publication_row(
                self.row.dispatch_id, resource, at
            )
            tx.put(PUBLICATIONS, row)

    def _staged(self, publication_id: str) -> PublicationRow:
        if publication_id not in self._publications:
            raise self._conflict(f"has no publication {publication_id!r}; stage it first")
        return self._publications[publication_id]

    def commit(self, tx: Transaction, publication_id: str, at: int) -> None:
        row = self._staged(publication_id)
        if row.committed_at is None:
            row.committed_at = at
            tx.put(PUBLICATIONS, row)

    def finalize(
        self,
        tx: Transaction,
        kind: CompletionKind,
        outcome: CompletionOutcome,
        summary: str,
        publication_ids: Sequence[str],
        at: int,
    ) -> CompletionIntent:
        if (stored := self.intent) is not None:
            self._check_not_overruled(stored, kind, outcome, summary, publication_ids)
            return stored
        if self.row.status == "abandoned":
            raise self._conflict(f"was abandoned: {self.row.reason}")
        if self.row.notification is None:
            raise self._conflict("requires no notification; call require_notification first")
        seed = self.seed
        intent = CompletionIntent(
            dispatch_id=seed.dispatch_id,
            reservation_id=seed.reservation_id,
            mode=seed.mode,
            kind=kind,
            target=seed.target,
            reply_target=seed.reply_target,
            outcome=outcome,
            summary=clip(summary, SUMMARY_BYTES),
            resources=tuple(
                from_text(self._staged(id).resource, CompletionResource) for id in publication_ids
            ),
            created_at=seed.created_at,
            finalized_at=at,
        )
        intent = attrs.evolve(intent, delivery_id=compute_completion_delivery_id(intent))
        intent = attrs.evolve(intent, content_revision=compute_completion_intent_revision(intent))
        self.row.status, self.row.intent = "finalized", to_text(intent)
        tx.put(DISPATCHES, self.row)
        return intent

    def _check_not_overruled(
        self,
        stored: CompletionIntent,
        kind: CompletionKind,
        outcome: CompletionOutcome,
        summary: str,
        publication_ids: Sequence[str],
    ) -> None:
        """A host's first `finalize` wins over its later ones. Salvage must not win over it unnoticed.

        A host that asked for the salvage has seen its wording, so then only the outcome is compared.
        """
        differs = {"outcome": outcome != stored.outcome}
        if self.row.salvaged_by == "coordinator":
            differs["kind"] = kind != stored.kind
            differs["summary"] = clip(summary, SUMMARY_BYTES) != stored.summary
            differs["resources"] = list(publication_ids) != [it.publication_id for it in stored.resources]
        if self.row.salvaged_by and (names := [name for name in differs if differs[name]]):
            raise self._conflict(
                f"was already finalized as {stored.outcome} from its committed publications, and this call "
                f"differs in {', '.join(names)}; finalize right after the last commit, or before it"
            )

    def salvageable(self) -> list[CompletionResource]:
        """Each expected task's resource, if it is open and each has exactly one committed publication."""
        if self.row.status != "open" or self.row.notification is None:
            return []
        by_task: dict[str, list[CompletionResource]] = {}
        for resource in self.committed():
            by_task.setdefault(resource.correlation_id, []).append(resource)
        tasks = self.seed.expected_tasks
        if any(len(by_task.get(task, ())) != 1 for task in tasks):
            return []
        return [by_task[task][0] for task in tasks]

    def salvage(
        self, tx: Transaction, kind: CompletionKind | None = None, by: Salvager = "coordinator"
    ) -> CompletionIntent | None:
        """Finalize the dispatch from its publications, if it is salvageable."""
        row, resources = self.row, self.salvageable()
        if not resources or row.notification is None:
            return None
        row.salvaged_by = by
        times = [self.seed.created_at, row.required_at or 0]
        times += [max(p.staged_at, p.committed_at or 0) for p in self._publications.values()]
        return self.finalize(
            tx,
            kind or row.notification,
            combined_outcome(resource.outcome for resource in resources),
            "\n".join(resource.summary for resource in resources),
            [resource.publication_id for resource in resources],
            max(times),
        )

    def acknowledge(self, tx: Transaction, receipt: CompletionAppliedReceipt) -> None:
        if (intent := self.intent) is None:
            raise self._conflict(f"is {self.row.status}, so it has no delivery to acknowledge")
        for name in ("delivery_id", "content_revision", "target"):
            if getattr(receipt, name) != getattr(intent, name):
                raise self._conflict(f"was finalized with another {name}")
        self.close(tx, receipt.applied_at)

    def abandon(self, tx: Transaction, reason: str, at: int) -> None:
        if self.row.status == "open":
            self.close(tx, at, reason)

    def close(self, tx: Transaction, at: int, reason: str | None = None) -> None:
        """Owe nothing more: an open dispatch is abandoned, and a finalized one applied."""
        row = self.row
        if row.closed_at is None:
            row.status = "abandoned" if row.status == "open" else "applied"
            row.closed_at, row.reason = at, reason and clip(reason, SUMMARY_BYTES)
            tx.put(DISPATCHES, row)


def drop_by_id(tx: Transaction, dispatch_ids: Sequence[str]) -> None:
    for table in (DISPATCHES, PUBLICATIONS, TASK_MESSAGES):
        tx.delete_where(table, ("dispatch_id", "in", dispatch_ids))


async def drop_dispatches(journal: Journal, query: Query[Any]) -> None:
    """Drop all that the query finds, a page to a commit."""
    query = attrs.evolve(query, limit=journal.environment.tuning.page_rows, columns=("dispatch_id",))
    await journal.flush()
    while rows := await journal.select(query):
        tx = journal.begin()
        drop_by_id(tx, [dispatch_id for (dispatch_id,) in rows])
        await journal.commit(tx)


async def prune_dispatches(journal: Journal, now: int) -> None:
    """Drop the dispatches that were closed long ago."""
    old: list[Condition] = [("closed_at", "is not", None), ("closed_at", "<", now - KEPT_AFTER_CLOSING_MS)]
    await drop_dispatches(journal, Query(DISPATCHES, old, index="dispatches_closed"))
