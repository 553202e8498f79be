"""How `SubmissionStore` reaches the ledgers. With no actor to own them, operations take turns."""

from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeAlias

import trio

from ..journal import Journal, JournalSource, Transaction
from ..values import check_text
from .ledger import UNREADABLE, SubmissionLedger, Verdict
from .reading import read_heads, read_inputs
from .records import AttemptRef, Submission
from .sequence import Sequence
from .tables import SUBMISSIONS, SubmissionRow, submission_of, unsettled

OnSettle: TypeAlias = Callable[[Journal, Transaction, Sequence, SubmissionRow], Awaitable[None]]
"""Adds to the transaction that settles a row."""


class Visit:
    """One operation's sole use of the ledgers. Its changes form one transaction."""

    def __init__(self, journal: Journal, sequence: Sequence, on_settle: OnSettle) -> None:
        self.journal = journal
        self._on_settle = on_settle
        self._sequence = sequence
        self._ledgers: OrderedDict[str, SubmissionLedger] = OrderedDict()
        self._transaction: Transaction | None = None

    @property
    def tx(self) -> Transaction:
        self._transaction = self._transaction or self.journal.begin()
        return self._transaction

    def submit(self) -> None:
        if self._transaction is not None:
            self.journal.submit(self._transaction)
            self._transaction = None

    def leave(self) -> None:
        """Keep the recently used ledgers for the next operation, if they can be trusted.

        None goes sooner, because a ledger that was loaded again would lack this visit's changes.
        """
        if self._transaction is not None or self.journal.backend.read_only:
            self._transaction = None
            self._ledgers.clear()
        while len(self._ledgers) > self.journal.environment.tuning.idle_actors:
            self._ledgers.popitem(last=False)

    # Ledgers

    async def ledger(self, session_key: str) -> SubmissionLedger:
        if session_key not in self._ledgers:
            (rows,) = await self.journal.look(unsettled(session_key))
            self._ledgers[session_key] = SubmissionLedger(session_key, self._sequence, rows)
        self._ledgers.move_to_end(session_key)
        return self._ledgers[session_key]

    async def row(self, submission_id: str) -> SubmissionRow | None:
        return await self.journal.get(SUBMISSIONS, check_text(submission_id, "submission_id"))

    async def ledger_of(self, submission_id: str) -> SubmissionLedger:
        """The ledger that holds the submission. An unknown or settled one gets an empty ledger."""
        row = await self.row(submission_id)
        if row is None or row.status == "settled":
            return SubmissionLedger("", self._sequence)
        return await self.ledger(row.session_key)

    async def owned(
        self, attempt: AttemptRef, *, or_reserved: bool = False
    ) -> tuple[SubmissionLedger, SubmissionRow | None]:
        ledger = await self.ledger_of(attempt.submission_id)
        return ledger, ledger.owned(attempt.submission_id, attempt.attempt_id, or_reserved=or_reserved)

    async def attached(
        self, attempt: AttemptRef, submission_id: str, status: str
    ) -> tuple[SubmissionLedger, SubmissionRow | None]:
        """The row, if it has that status and the attempt owns the row that it joins."""
        ledger, running = await self.owned(attempt, or_reserved=status == "joined")
        row = ledger.attached.get(submission_id)
        return ledger, row if running and row and row.status == status else None

    async def settle(self, ledger: SubmissionLedger, row: SubmissionRow, verdict: Verdict) -> None:
        for settled in ledger.settle(self.tx, row, verdict):
            await self._on_settle(self.journal, self.tx, self._sequence, settled)

    # Lists

    async def heads(self) -> list[SubmissionRow]:
        await self.journal.flush()
        return await read_heads(self.journal)

    async def records(self, rows: list[SubmissionRow]) -> list[Submission]:
        """The records of unsettled rows, less those found unreadable, which are settled as failed."""
        records = []
        size = self.journal.environment.tuning.page_rows
        for start in range(0, len(rows), size):
            if start:
                await trio.lowlevel.checkpoint()
            page = rows[start : start + size]
            for row, input in zip(page, await read_inputs(self.journal, page), strict=True):
                if input is None:
                    await self.fail_unreadable(row.submission_id)
                else:
                    records.append(submission_of(row, input))
        return records

    async def fail_unreadable(self, submission_id: str) -> SubmissionRow | None:
        """Settle the row as failed and return it, unless its outcome is fixed or we may not write."""
        if self.journal.backend.read_only:
            return None
        ledger = await self.ledger_of(submission_id)
        if (row := ledger.find(submission_id)) is None or row.status == "terminalizing":
            return None
        if row.status == "joining":
            ledger.revert(self.tx, [row])
        if row is ledger.running:
            ledger.revert(self.tx, ledger.list_attached())
        await self.settle(ledger, row, UNREADABLE)
        return row


class Visits:
    """Lets in one operation at a time. The next need not wait for the last one's commit."""

    def __init__(self, source: JournalSource, on_settle: OnSettle) -> None:
        self._on_settle = on_settle
        self._source = source
        self._lock = trio.StrictFIFOLock()
        self._visit: Visit | None = None

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Visit]:
        """The block ends once all that it saw or changed is durable. Raise a refusal after it, not in it."""
        async with self._lock:
            journal = await self._source()
            if self._visit is None or self._visit.journal is not journal:
                self._visit = Visit(journal, await Sequence.load(journal), self._on_settle)
            try:
                yield self._visit
                self._visit.submit()
            finally:
                self._visit.leave()
        await journal.flush()
