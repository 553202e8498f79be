"""The submission contract, for programs that drive the lifecycle themselves.

Each operation is a ledger call and a wait for its commit.
"""

from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from itertools import groupby

import attrs
import trio

from .errors import Busy, Conflict, InvalidInput
from .journal import Journal, JournalSource, Lookup, Query, Transaction
from .sessions.deletion import drop_leaving_receipts, list_for_deletion
from .submissions.admission import DispatchAdmission
from .submissions.inputs import (
    check_durability,
    clean_input,
    create_dispatch_agent_submission_input,
    submission_store_session_id,
)
from .submissions.ledger import UNREADABLE, Admission, SubmissionLedger, Verdict, may_join
from .submissions.reading import read_inputs, read_submission
from .submissions.records import (
    LEASE_DURATION_MS,
    OUTCOMES,
    AttemptMarker,
    AttemptRef,
    ClaimRef,
    DispatchInput,
    Durability,
    Lease,
    Outcome,
    SettledRecord,
    SettlementObligation,
    Submission,
    SubmissionInput,
)
from .submissions.sequence import Sequence
from .submissions.tables import (
    MARKERS,
    PAYLOADS,
    RECEIPTS,
    SUBMISSIONS,
    MarkerRow,
    Reservation,
    SubmissionRow,
    obligation_of,
    submission_of,
    unsettled,
)
from .values import Limits, check_integer, check_name, clean_json, clip, encode_json, utf8_size

_ERROR_BYTES = 4096


class _Visit:
    """One operation's sole use of the ledgers: it reads first, and then changes them."""

    def __init__(self, journal: Journal, sequence: Sequence) -> None:
        self.journal = journal
        self._sequence = sequence
        self._ledgers: OrderedDict[str, SubmissionLedger] = OrderedDict()
        self.transaction: Transaction | None = None

    @property
    def tx(self) -> Transaction:
        self.transaction = self.transaction or self.journal.begin()
        return self.transaction

    def forget(self) -> None:
        self._ledgers.clear()

    async def ledger(self, session_key: str) -> SubmissionLedger:
        if self.journal.backend.read_only or session_key not in self._ledgers:
            (rows,) = await self.journal.look(unsettled(session_key))
            self._ledgers[session_key] = SubmissionLedger(session_key, self._sequence, rows)
            if len(self._ledgers) > self.journal.environment.tuning.idle_actors + 1:
                self._ledgers.popitem(last=False)
        self._ledgers.move_to_end(session_key)
        return self._ledgers[session_key]

    async def ledger_of(self, submission_id: str) -> SubmissionLedger:
        """The ledger of the submission's session. An unknown id gets an empty one, which refuses all."""
        row = await self.journal.get(SUBMISSIONS, _text(submission_id, "submission_id"))
        return await self.ledger(row.session_key) if row else SubmissionLedger("", self._sequence)

    async def owned(
        self, attempt: AttemptRef, *, or_reserved: bool = False
    ) -> tuple[SubmissionLedger, SubmissionRow | None]:
        ledger = await self.ledger_of(attempt.submission_id)
        return ledger, ledger.owned(attempt.submission_id, attempt.attempt_id, or_reserved=or_reserved)


def _text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise InvalidInput(f"{what} must be a string, not a {type(value).__name__}")
    utf8_size(value, what)
    return value


def _error_text(error: object) -> str | None:
    return None if error is None else clip(str(error) or type(error).__name__, _ERROR_BYTES)


def _check_outcome(outcome: object) -> None:
    if outcome not in OUTCOMES:
        raise InvalidInput(f"an outcome is one of {', '.join(OUTCOMES)}, not {outcome!r:.60}")


class SubmissionStore:
    """Every operation is atomic, and durable before it returns. Lists are in admission order."""

    def __init__(self, source: JournalSource, limits: Limits) -> None:
        self._source = source
        self._limits = limits
        self._lock = trio.StrictFIFOLock()
        self._current: _Visit | None = None

    @asynccontextmanager
    async def _visit(self) -> AsyncIterator[_Visit]:
        async with self._lock:
            journal = await self._source()
            if self._current is None or self._current.journal is not journal:
                self._current = _Visit(journal, await Sequence.load(journal))
            visit = self._current
            visit.transaction = None
            try:
                yield visit
                if visit.transaction is not None:
                    journal.submit(visit.transaction)
            except BaseException:
                visit.forget()
                raise
        await journal.flush()

    def _name(self, value: object, what: str) -> str:
        return check_name(value, what, self._limits)

    # Reading

    async def _records(self, journal: Journal, rows: Iterable[SubmissionRow]) -> list[Submission]:
        """The rows' records, less those found unreadable, which are settled as failed."""
        records = [await read_submission(journal, row) for row in rows]
        for record in records:
            if record.input is None and not journal.backend.read_only:
                await self._fail_unreadable(record.submission_id)
        await journal.flush()
        return [record for record in records if record.input is not None]

    async def _fail_unreadable(self, submission_id: str) -> None:
        async with self._visit() as visit:
            ledger = await visit.ledger_of(submission_id)
            if (row := ledger.find(submission_id)) is None or row.status == "terminalizing":
                return
            if row.status == "joining":
                ledger.revert(visit.tx, [row])
            if row is ledger.host:
                ledger.revert(visit.tx, ledger.list_attached())
            ledger.settle(visit.tx, row, UNREADABLE)

    async def _unsettled(self) -> tuple[Journal, list[SubmissionRow]]:
        """Every unsettled row at one moment, in admission order."""
        async with self._visit() as visit:
            await visit.journal.flush()
            rows = await visit.journal.select_all(unsettled())
        return visit.journal, sorted(rows, key=lambda row: row.sequence)

    async def _list(self, wanted: Callable[[SubmissionRow], bool]) -> list[Submission]:
        journal, rows = await self._unsettled()
        return await self._records(journal, filter(wanted, rows))

    async def get_submission(self, submission_id: str) -> Submission | None:
        journal = await self._source()
        row = await journal.get(SUBMISSIONS, _text(submission_id, "submission_id"))
        if row is not None and (records := await self._records(journal, [row])):
            return records[0]
        row = row and await journal.get(SUBMISSIONS, submission_id)
        await journal.flush()
        return submission_of(row, None) if row else None

    async def has_unsettled_submissions(self) -> bool:
        journal = await self._source()
        await journal.flush()
        return bool(await journal.select(attrs.evolve(unsettled(), limit=1)))

    async def list_runnable_submissions(self) -> list[Submission]:
        """Each session's oldest unsettled submission, if that is queued and ready."""
        while True:
            journal, rows = await self._unsettled()
            by_session = groupby(sorted(rows, key=lambda row: row.session_key), lambda row: row.session_key)
            heads = sorted((next(group) for _, group in by_session), key=lambda row: row.sequence)
            heads = [row for row in heads if row.status == "queued" and row.canonical_ready_at is not None]
            records = await self._records(journal, heads)
            # Failing an unreadable head uncovers the row behind it.
            if len(records) == len(heads) or journal.backend.read_only:
                return records

    async def list_unready_submissions(self) -> list[Submission]:
        return await self._list(lambda row: row.status == "queued" and row.canonical_ready_at is None)

    async def list_running_submissions(self) -> list[Submission]:
        return await self._list(lambda row: row.status == "running")

    async def list_expired_submissions(self) -> list[Submission]:
        now = (await self._source()).environment.now_ms()
        return await self._list(lambda row: row.status == "running" and 0 < row.lease_expires_at < now)

    async def list_pending_submission_settlements(self) -> list[SettlementObligation]:
        _, rows = await self._unsettled()
        return [obligation_of(row) for row in rows if row.status == "terminalizing"]

    async def list_joined_submissions(self, host_submission_id: str) -> list[Submission]:
        async with self._visit() as visit:
            attached = (await visit.ledger_of(host_submission_id)).list_attached()
            rows = [attrs.evolve(row) for row in attached if row.joined_into == host_submission_id]
        return await self._records(visit.journal, rows)

    # Admission

    async def _admit(self, input: SubmissionInput) -> DispatchAdmission[Submission]:
        input = clean_input(input, self._limits)
        async with self._visit() as visit:
            ledger = await visit.ledger(submission_store_session_id(input))
            key = (input.submission_id,)
            receipts, rows, payloads = await visit.journal.look(
                Lookup(RECEIPTS, key), Lookup(SUBMISSIONS, key), Lookup(PAYLOADS, key)
            )
            known = Admission(
                receipts[0].record() if receipts and input.kind == "dispatch" else None,
                rows[0] if rows else None,
                payloads[0].payload if payloads else None,
            )
            row = ledger.admit(visit.tx, input, known)
            if row is None:
                kind = "retained_receipt" if known.receipt else "conflict"
                return DispatchAdmission(kind=kind, receipt=known.receipt)  # type: ignore[arg-type]
            record = (
                submission_of(row, input) if known.inserted else await read_submission(visit.journal, row)
            )
            return DispatchAdmission(kind="submission", submission=record)

    async def admit_dispatch(self, input: DispatchInput) -> DispatchAdmission[Submission]:
        """Admit once by id. A replay gives the row as it is now, and other content a conflict."""
        return await self._admit(create_dispatch_agent_submission_input(input))

    async def admit_direct(self, input: SubmissionInput) -> Submission:
        if input.kind != "direct":
            raise InvalidInput(f'admit_direct takes an input of kind "direct", not {input.kind!r:.60}')
        if (submission := (await self._admit(input)).submission) is None:
            raise Conflict(
                f"submission {input.submission_id!r} was admitted with other content; use a new id"
            )
        return submission

    async def _change(
        self, submission_id: str, change: Callable[[Transaction, SubmissionLedger], SubmissionRow | None]
    ) -> Submission | None:
        """Apply a change that returns a row, and give that row's record."""
        async with self._visit() as visit:
            ledger = await visit.ledger_of(submission_id)
            if (found := ledger.find(submission_id)) is None:
                return None
            (input,) = await read_inputs(visit.journal, [found])
            if input is not None:
                row = change(visit.tx, ledger)
                return submission_of(row, input) if row else None
        await self._fail_unreadable(submission_id)
        return None

    async def mark_submission_canonical_ready(self, submission_id: str) -> Submission | None:
        return await self._change(submission_id, lambda tx, ledger: ledger.mark_ready(tx, submission_id))

    # Attempts

    def _lease(self, lease: Lease | ClaimRef) -> tuple[str, int]:
        return self._name(lease.owner_id, "owner_id"), check_integer(
            lease.lease_expires_at, "lease_expires_at"
        )

    async def claim_submission(self, claim: ClaimRef) -> Submission | None:
        """Start the session's head under this attempt, if it is queued and ready."""
        id, attempt_id, lease = (
            claim.submission_id,
            self._name(claim.attempt_id, "attempt_id"),
            self._lease(claim),
        )
        return await self._change(id, lambda tx, ledger: ledger.claim(tx, id, attempt_id, *lease))

    async def replace_submission_attempt(
        self, attempt: AttemptRef, next_attempt_id: str, lease: Lease | None = None
    ) -> Submission | None:
        self._name(next_attempt_id, "next_attempt_id")
        new_lease = None if lease is None else self._lease(lease)

        def replace(tx: Transaction, ledger: SubmissionLedger) -> SubmissionRow | None:
            if host := ledger.owned(attempt.submission_id, attempt.attempt_id):
                ledger.replace_attempt(tx, host, next_attempt_id, new_lease)
            return host

        return await self._change(attempt.submission_id, replace)

    async def mark_submission_input_applied(
        self, attempt: AttemptRef, durability: Durability | None = None
    ) -> bool:
        async with self._visit() as visit:
            ledger, host = await visit.owned(attempt)
            if host:
                ledger.apply_input(
                    visit.tx, host, None if durability is None else check_durability(durability)
                )
            return host is not None

    async def request_submission_recovery(self, attempt: AttemptRef) -> bool:
        async with self._visit() as visit:
            ledger, host = await visit.owned(attempt)
            if host:
                ledger.request_recovery(visit.tx, host)
            return host is not None

    async def requeue_submission_before_input_applied(self, attempt: AttemptRef) -> bool:
        async with self._visit() as visit:
            ledger, host = await visit.owned(attempt)
            return host is not None and ledger.requeue(visit.tx, host)

    async def request_session_abort(self, store_session_id: str) -> list[str]:
        """Stamp the session's queued and running submissions, and return their ids. It settles nothing."""
        async with self._visit() as visit:
            ledger = await visit.ledger(_text(store_session_id, "store_session_id"))
            return ledger.request_abort(visit.tx, ledger.rows())

    async def renew_leases(self, owner_id: str, submission_ids: Iterable[str]) -> None:
        async with self._visit() as visit:
            for submission_id in dict.fromkeys(submission_ids):
                ledger = await visit.ledger_of(submission_id)
                row = ledger.find(submission_id)
                if row and row.status == "running" and row.owner_id == owner_id:
                    ledger.renew_lease(visit.tx, row, visit.tx.now + LEASE_DURATION_MS)

    # Endings

    async def _settle(self, attempt: AttemptRef, verdict: Verdict) -> bool:
        async with self._visit() as visit:
            ledger, host = await visit.owned(attempt)
            return host is not None and bool(ledger.settle(visit.tx, host, verdict))

    async def complete_submission(self, attempt: AttemptRef, *, result: object = None) -> bool:
        text = None if result is None else encode_json(result, "the result", self._limits)
        return await self._settle(attempt, Verdict("completed", text))

    async def fail_submission(self, attempt: AttemptRef, error: object) -> bool:
        return await self._settle(attempt, Verdict.reported("failed", _error_text(error)))

    async def reserve_submission_settlement(
        self, attempt: AttemptRef, record_id: str, record: SettledRecord
    ) -> SettlementObligation | None:
        """Fix a direct submission's outcome before its record is written elsewhere."""
        _check_outcome(record.outcome)
        for text in attrs.astuple(record):
            if text is not None:
                clean_json(_text(text, "a field of the settled record"), "the settled record", self._limits)
        reservation = Reservation(self._name(record_id, "record_id"), record)
        async with self._visit() as visit:
            ledger, host = await visit.owned(attempt, or_reserved=True)
            if host is None or record.submission_id != host.submission_id:
                return None
            return obligation_of(host) if ledger.reserve(visit.tx, host, reservation) else None

    async def finalize_submission_settlement(self, attempt: AttemptRef, record_id: str) -> bool:
        async with self._visit() as visit:
            ledger, host = await visit.owned(attempt, or_reserved=True)
            if host is None or host.status != "terminalizing" or obligation_of(host).record_id != record_id:
                return False
            return bool(ledger.settle(visit.tx, host, Verdict.reserved_by(host)))

    # Joins

    async def claim_joinable_submissions(self, host: AttemptRef, agent_name: str) -> list[Submission]:
        """Claim the queued rows behind a running host, up to the first that may not join it."""
        async with self._visit() as visit:
            ledger, host_row = await visit.owned(host)
            if host_row is None:
                return []
            (host_input,) = await read_inputs(visit.journal, [host_row])
            joining = []
            for row in ledger.queue.values():
                (input,) = await read_inputs(visit.journal, [row])
                if not may_join(host_row, host_input, row, input, agent_name):
                    break
                joining.append((row, input))
            for row, _ in joining:
                ledger.claim_for_join(visit.tx, host_row, row)
            return [submission_of(row, input) for row, input in joining]

    async def _change_attached(
        self,
        host: AttemptRef,
        submission_id: str,
        status: str,
        change: Callable[[Transaction, SubmissionLedger, SubmissionRow], object],
    ) -> bool:
        async with self._visit() as visit:
            ledger, host_row = await visit.owned(host, or_reserved=status == "joined")
            row = ledger.attached.get(submission_id)
            if host_row is None or row is None or row.status != status:
                return False
            change(visit.tx, ledger, row)
            return True

    async def finalize_joined_submission(self, host: AttemptRef, submission_id: str) -> bool:
        return await self._change_attached(
            host, submission_id, "joining", lambda tx, ledger, row: ledger.finalize_join(tx, row)
        )

    async def revert_joining_submission(self, host: AttemptRef, submission_id: str) -> bool:
        return await self._change_attached(
            host, submission_id, "joining", lambda tx, ledger, row: ledger.revert(tx, [row])
        )

    async def settle_joined_submission(
        self, host: AttemptRef, submission_id: str, outcome: Outcome, error: object = None
    ) -> bool:
        _check_outcome(outcome)
        verdict = Verdict.reported(outcome, _error_text(error))
        return await self._change_attached(
            host, submission_id, "joined", lambda tx, ledger, row: ledger.settle(tx, row, verdict)
        )

    # Markers

    def _marker_key(self, attempt: AttemptRef) -> tuple[str, str]:
        return self._name(attempt.submission_id, "submission_id"), self._name(
            attempt.attempt_id, "attempt_id"
        )

    async def insert_attempt_marker(self, attempt: AttemptRef) -> None:
        key = self._marker_key(attempt)
        async with self._visit() as visit:
            if await visit.journal.get(MARKERS, *key) is None:
                visit.tx.put(MARKERS, MarkerRow(*key, visit.tx.now))

    async def delete_attempt_marker(self, attempt: AttemptRef) -> None:
        key = self._marker_key(attempt)
        async with self._visit() as visit:
            if await visit.journal.get(MARKERS, *key) is not None:
                visit.tx.delete(MARKERS, *key)

    async def list_attempt_markers(self) -> list[AttemptMarker]:
        async with self._visit() as visit:
            await visit.journal.flush()
            rows = await visit.journal.select_all(Query(MARKERS, order=MARKERS.key))
            return [row.record() for row in rows]

    # Deletion

    async def delete_session_submissions(self, store_session_id: str) -> int:
        """Drop the session's submissions, keeping a receipt for each dispatch. Returns how many went."""
        async with self._visit() as visit:
            if (await visit.ledger(_text(store_session_id, "store_session_id"))).head is not None:
                raise Busy(f"session {store_session_id!r} has unsettled submissions; settle them first")
            await visit.journal.flush()
            rows = await list_for_deletion(visit.journal, store_session_id)
            drop_leaving_receipts(visit.tx, rows)
            return len(rows)
