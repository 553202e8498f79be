"""The submission contract, for programs that drive the lifecycle themselves.

Each operation is a ledger call and a wait for its commit.
"""

from collections.abc import Callable, Iterable

import attrs

from .completions.results import has_needed_result
from .errors import Busy, Conflict, InvalidInput
from .journal import Journal, JournalSource, Lookup, Query, Transaction
from .schedules.runs import tell_schedule
from .sessions.deletion import drop_delayed, drop_leaving_receipts, list_for_deletion
from .sessions.handover import hand_over, wake_for_follow_up
from .sessions.tables import DELAYED, SESSIONS
from .submissions.admission import DispatchAdmission
from .submissions.inputs import (
    check_durability,
    clean_input,
    create_dispatch_agent_submission_input,
    input_to_json,
    submission_store_session_id,
)
from .submissions.ledger import Admission, SubmissionLedger, Verdict, may_join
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
    read_input,
    submission_of,
    unsettled,
)
from .submissions.visits import Visits
from .values import Limits, check_integer, check_name, check_text, clean_json, clip, dumps, encode_json

_ERROR_BYTES = 4096


def _error_text(error: object) -> str | None:
    return None if error is None else clip(str(error) or type(error).__name__, _ERROR_BYTES)


def _check_outcome(outcome: object) -> None:
    if outcome not in OUTCOMES:
        raise InvalidInput(f"an outcome is one of {', '.join(OUTCOMES)}, not {outcome!r:.60}")


def _check_type(value: object, expected: type, operation: str) -> None:
    if not isinstance(value, expected):
        raise InvalidInput(f"{operation} takes a {expected.__name__}, not {type(value).__name__}")


def _is_runnable(head: SubmissionRow) -> bool:
    return head.status == "queued" and head.canonical_ready_at is not None


async def _read_delayed(journal: Journal, row: SubmissionRow) -> Submission:
    return attrs.evolve(await read_submission(journal, row), status="delayed")


async def _on_settle(journal: Journal, tx: Transaction, sequence: Sequence, row: SubmissionRow) -> None:
    await hand_over(journal, tx, sequence, row)
    await tell_schedule(journal, tx, row)


class SubmissionStore:
    """`store.submissions`: each session's queue, for a program that runs its own workers.

    Admit a submission, mark it ready, claim it, and settle it. Every operation is atomic, and durable before
    it returns. One whose conditions do not hold, as when its attempt is no longer the submission's present
    one, writes nothing and returns `None` or `False`. Lists of submissions are in the order of admission.
    Times are epoch milliseconds. In a join, the `host` is the running attempt that the others join.
    """

    def __init__(self, source: JournalSource, limits: Limits) -> None:
        self._source = source
        self._limits = limits
        self._visit = Visits(source, _on_settle).open

    def _name(self, value: object, what: str) -> str:
        return check_name(value, what, self._limits)

    # Reading

    async def get_submission(self, submission_id: str) -> Submission | None:
        """The submission as it stands, or `None`. One whose input is unreadable is settled as failed."""
        async with self._visit() as visit:
            key = (check_text(submission_id, "submission_id"),)
            rows, delayed = await visit.journal.look(Lookup(SUBMISSIONS, key), Lookup(DELAYED, key))
            if not rows:
                return await _read_delayed(visit.journal, delayed[0].as_submission()) if delayed else None
            (row,) = rows
            record = await read_submission(visit.journal, row)
            if record.input is not None:
                return record
            # A reader also finds no payload if the owner has just deleted the session.
            row = await visit.fail_unreadable(submission_id) or await visit.row(submission_id)
            return submission_of(row, None) if row else None

    async def has_unsettled_submissions(self) -> bool:
        """Whether any session has work that has not settled. Delayed messages do not count."""
        journal = await self._source()
        await journal.flush()
        return bool(await journal.select(attrs.evolve(unsettled(), limit=1)))

    async def list_runnable_submissions(self) -> list[Submission]:
        """Each session's oldest unsettled submission, if that is queued and ready."""
        async with self._visit() as visit:
            records: list[Submission] = []
            heads = await visit.heads()
            while heads := list(filter(_is_runnable, heads)):
                readable = await visit.records(heads)
                records += readable
                if visit.journal.backend.read_only:
                    break
                # Failing an unreadable head uncovers the row behind it.
                listed = {record.store_session_id for record in readable}
                uncovered = [await visit.ledger(r.session_key) for r in heads if r.session_key not in listed]
                heads = [ledger.head for ledger in uncovered if ledger.head]
            return sorted(records, key=lambda record: record.sequence)

    async def list_unready_submissions(self) -> list[Submission]:
        """The queued submissions that nobody has marked ready. It reads all unsettled ones."""
        query = unsettled()
        query.where = [*query.where, ("status", "=", "queued"), ("canonical_ready_at", "is", None)]
        async with self._visit() as visit:
            await visit.journal.flush()
            rows = await visit.journal.select_all(query)
            return await visit.records(sorted(rows, key=lambda row: row.sequence))

    async def list_running_submissions(self) -> list[Submission]:
        """The running submissions, whatever their leases say: one for a session at most."""
        async with self._visit() as visit:
            return await visit.records([row for row in await visit.heads() if row.status == "running"])

    async def list_expired_submissions(self) -> list[Submission]:
        """The running submissions whose lease has run out, so that their worker may be dead."""
        async with self._visit() as visit:
            running = [row for row in await visit.heads() if row.status == "running"]
            now = visit.journal.environment.now_ms()
            return await visit.records([row for row in running if 0 < row.lease_expires_at < now])

    async def list_pending_submission_settlements(self) -> list[SettlementObligation]:
        """The outcomes that were reserved, and still need `finalize_submission_settlement`."""
        async with self._visit() as visit:
            return [obligation_of(row) for row in await visit.heads() if row.status == "terminalizing"]

    async def list_joined_submissions(self, host_submission_id: str) -> list[Submission]:
        """The unsettled submissions that are joining this one, or have joined it."""
        async with self._visit() as visit:
            attached = (await visit.ledger_of(host_submission_id)).list_attached()
            return await visit.records([row for row in attached if row.joined_into == host_submission_id])

    # Admission

    async def _admit(self, input: SubmissionInput) -> DispatchAdmission[Submission]:
        input = clean_input(input, self._limits)
        async with self._visit() as visit:
            ledger = await visit.ledger(submission_store_session_id(input))
            key = (input.submission_id,)
            receipts, rows, delayed, payloads = await visit.journal.look(
                *(Lookup(table, key) for table in (RECEIPTS, SUBMISSIONS, DELAYED, PAYLOADS))
            )
            found = rows[0] if rows else delayed[0].as_submission() if delayed else None
            stored = found and read_input(found, payloads)
            known = Admission(
                receipts[0].record() if receipts and input.kind == "dispatch" else None,
                found,
                dumps(input_to_json(stored)) if stored else None,
            )
            row = ledger.admit_once(visit.tx, input, known)
            if known.receipt is not None:
                return DispatchAdmission(kind="retained_receipt", receipt=known.receipt)
            if row is None:
                return DispatchAdmission(kind="conflict")
            if known.inserted:
                await wake_for_follow_up(visit.journal, visit.tx, ledger)
            read = _read_delayed if delayed else read_submission
            record = submission_of(row, input) if known.inserted else await read(visit.journal, row)
            return DispatchAdmission(kind="submission", submission=record)

    async def admit_dispatch(self, input: DispatchInput) -> DispatchAdmission[Submission]:
        """Queue an input under the caller's own id, once. It cannot run until it is marked ready.

        A repeat gives the submission as it is now, or its receipt if its session was deleted. Other content
        under that id gives the kind `"conflict"`, and raises nothing.
        """
        _check_type(input, DispatchInput, "admit_dispatch")
        return await self._admit(create_dispatch_agent_submission_input(input))

    async def admit_direct(self, input: SubmissionInput) -> Submission:
        """Queue an input from `create_direct_agent_submission_input`. It cannot run until marked ready.

        A repeat gives the submission as it is now. Other content under that id raises `Conflict`.
        """
        _check_type(input, SubmissionInput, "admit_direct")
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
            if input is None:
                await visit.fail_unreadable(submission_id)
                return None
            row = change(visit.tx, ledger)
            return submission_of(row, input) if row else None

    async def mark_submission_canonical_ready(self, submission_id: str) -> Submission | None:
        """Let a queued submission be claimed. Until then it blocks its session. A repeat is harmless."""
        return await self._change(submission_id, lambda tx, ledger: ledger.mark_ready(tx, submission_id))

    # Attempts

    def _lease(self, lease: Lease | ClaimRef) -> tuple[str, int]:
        owner_id = self._name(lease.owner_id, "owner_id")
        return owner_id, check_integer(lease.lease_expires_at, "lease_expires_at")

    async def claim_submission(self, claim: ClaimRef) -> Submission | None:
        """Start a submission under this attempt, if it is ready and the oldest unsettled of its session."""
        id, lease = claim.submission_id, self._lease(claim)
        attempt_id = self._name(claim.attempt_id, "attempt_id")
        return await self._change(id, lambda tx, ledger: ledger.claim(tx, id, attempt_id, *lease))

    async def replace_submission_attempt(
        self, attempt: AttemptRef, next_attempt_id: str, lease: Lease | None = None
    ) -> Submission | None:
        """Hand a running submission to a new attempt, after which the old one can change nothing.

        It counts one more attempt, and keeps the deadline, the joins and any request to abort. Without
        `lease`, the old one stands.
        """
        self._name(next_attempt_id, "next_attempt_id")
        new_lease = None if lease is None else self._lease(lease)

        def replace(tx: Transaction, ledger: SubmissionLedger) -> SubmissionRow | None:
            if running := ledger.owned(attempt.submission_id, attempt.attempt_id):
                ledger.replace_attempt(tx, running, next_attempt_id, new_lease)
            return running

        return await self._change(attempt.submission_id, replace)

    async def mark_submission_input_applied(
        self, attempt: AttemptRef, durability: Durability | None = None
    ) -> bool:
        """Note that the worker has acted on the message, so that it can be resumed but never requeued.

        The first call sets the limits in `durability`, by default 10 attempts and an hour from now.
        """
        if durability is not None:
            check_durability(durability)
        async with self._visit() as visit:
            ledger, running = await visit.owned(attempt)
            if running:
                ledger.apply_input(
                    visit.tx, running, *((durability.max_retry, durability.timeout_at) if durability else ())
                )
            return running is not None

    async def request_submission_recovery(self, attempt: AttemptRef) -> bool:
        """Report a running attempt as interrupted, so that a coordinator need not wait out its lease."""
        async with self._visit() as visit:
            ledger, running = await visit.owned(attempt)
            if running:
                ledger.request_recovery(visit.tx, running)
            return running is not None

    async def requeue_submission_before_input_applied(self, attempt: AttemptRef) -> bool:
        """Put a running submission back in its place, unless its input was applied or one has joined it."""
        async with self._visit() as visit:
            ledger, running = await visit.owned(attempt)
            return running is not None and ledger.requeue(visit.tx, running)

    async def request_session_abort(self, store_session_id: str) -> list[str]:
        """Set `abort_requested_at` on a session's work, and return the ids that are queued or running.

        It settles nothing: that is for the worker that sees the request.
        """
        async with self._visit() as visit:
            ledger = await visit.ledger(check_text(store_session_id, "store_session_id"))
            return ledger.request_abort(visit.tx, ledger.rows())

    async def renew_leases(self, owner_id: str, submission_ids: Iterable[str]) -> None:
        """Make these leases end 30 s from now. Ids that are not running under `owner_id` are passed over."""
        if isinstance(submission_ids, str):
            raise InvalidInput("submission_ids must be a list of ids, not one string")
        async with self._visit() as visit:
            for submission_id in dict.fromkeys(submission_ids):
                ledger = await visit.ledger_of(submission_id)
                row = ledger.find(submission_id)
                if row and row.status == "running" and row.owner_id == owner_id:
                    ledger.renew_lease(visit.tx, row, visit.tx.now + LEASE_DURATION_MS)

    # Endings

    async def _settle(self, attempt: AttemptRef, verdict: Verdict) -> bool:
        async with self._visit() as visit:
            ledger, running = await visit.owned(attempt)
            if running:
                await visit.settle(ledger, running, verdict)
            return running is not None

    async def complete_submission(self, attempt: AttemptRef, *, result: object = None) -> bool:
        """Settle a running submission as completed, with a JSON `result`, and those that joined it too."""
        text = None if result is None else encode_json(result, "the result", self._limits)
        return await self._settle(attempt, Verdict("completed", text))

    async def fail_submission(self, attempt: AttemptRef, error: object) -> bool:
        """Settle a running submission as failed, and those that joined it. `error` is cut to 4,096 bytes."""
        return await self._settle(attempt, Verdict.reported("failed", _error_text(error)))

    async def reserve_submission_settlement(
        self, attempt: AttemptRef, record_id: str, record: SettledRecord
    ) -> SettlementObligation | None:
        """Fix a direct submission's outcome, before you write its `record` somewhere else.

        The session stays blocked until `finalize_submission_settlement`. An exact repeat gives the same.
        """
        _check_type(record, SettledRecord, "reserve_submission_settlement")
        _check_outcome(record.outcome)
        if record.type != "submission_settled":
            raise InvalidInput(f'a settled record\'s type is "submission_settled", not {record.type!r:.60}')
        for text in attrs.astuple(record):
            if text is not None:
                clean_json(
                    check_text(text, "a field of the settled record"), "the settled record", self._limits
                )
        reservation = Reservation(self._name(record_id, "record_id"), record)
        async with self._visit() as visit:
            ledger, running = await visit.owned(attempt, or_reserved=True)
            if running is None or record.submission_id != running.submission_id:
                return None
            return obligation_of(running) if ledger.reserve(visit.tx, running, reservation) else None

    async def finalize_submission_settlement(self, attempt: AttemptRef, record_id: str) -> bool:
        """Settle a submission with the outcome that this attempt reserved under `record_id`."""
        async with self._visit() as visit:
            ledger, running = await visit.owned(attempt, or_reserved=True)
            if (
                running is None
                or running.status != "terminalizing"
                or obligation_of(running).record_id != record_id
            ):
                return False
            await visit.settle(ledger, running, Verdict.reserved_by(running))
            return True

    # Joins

    async def claim_joinable_submissions(self, host: AttemptRef, agent_name: str) -> list[Submission]:
        """Set aside the queued submissions behind `host`, up to the first that may not join it.

        They become `joining`. Finalize or revert each, or it goes back to the queue when `host` settles.
        """
        async with self._visit() as visit:
            ledger, host_row = await visit.owned(host)
            if host_row is None:
                return []
            (host_input,) = await read_inputs(visit.journal, [host_row])
            joining = []
            for row in ledger.queue.values():
                (input,) = await read_inputs(visit.journal, [row])
                if input is None:
                    await visit.fail_unreadable(row.submission_id)
                if not may_join(host_row, host_input, row, input, agent_name):
                    break
                joining.append((row, input))
            for row, _ in joining:
                ledger.claim_for_join(visit.tx, host_row, row)
            return [submission_of(row, input) for row, input in joining]

    async def finalize_joined_submission(self, host: AttemptRef, submission_id: str) -> bool:
        """Make a `joining` submission `joined`, so that it will share the outcome of `host`."""
        async with self._visit() as visit:
            ledger, row = await visit.attached(host, submission_id, "joining")
            if row:
                ledger.finalize_join(visit.tx, row)
            return row is not None

    async def revert_joining_submission(self, host: AttemptRef, submission_id: str) -> bool:
        """Give a `joining` submission its place in the queue back."""
        async with self._visit() as visit:
            ledger, row = await visit.attached(host, submission_id, "joining")
            if row:
                ledger.revert(visit.tx, [row])
            return row is not None

    async def settle_joined_submission(
        self, host: AttemptRef, submission_id: str, outcome: Outcome, error: object = None
    ) -> bool:
        """Settle one `joined` submission with an outcome of its own, ahead of `host`."""
        _check_outcome(outcome)
        verdict = Verdict.reported(outcome, _error_text(error))
        async with self._visit() as visit:
            ledger, row = await visit.attached(host, submission_id, "joined")
            if row:
                await visit.settle(ledger, row, verdict)
            return row is not None

    # Markers

    def _marker_key(self, attempt: AttemptRef) -> tuple[str, str]:
        submission_id = self._name(attempt.submission_id, "submission_id")
        return submission_id, self._name(attempt.attempt_id, "attempt_id")

    async def insert_attempt_marker(self, attempt: AttemptRef) -> None:
        """Store evidence that an attempt has begun. A repeat keeps the first time."""
        key = self._marker_key(attempt)
        async with self._visit() as visit:
            if await visit.journal.get(MARKERS, *key) is None:
                visit.tx.put(MARKERS, MarkerRow(*key, visit.tx.now))

    async def delete_attempt_marker(self, attempt: AttemptRef) -> None:
        """Remove what `insert_attempt_marker` stored, if it is there."""
        key = self._marker_key(attempt)
        async with self._visit() as visit:
            if await visit.journal.get(MARKERS, *key) is not None:
                visit.tx.delete(MARKERS, *key)

    async def list_attempt_markers(self) -> list[AttemptMarker]:
        """The attempts that are marked as begun, by submission id and attempt id."""
        async with self._visit() as visit:
            await visit.journal.flush()
            rows = await visit.journal.select_all(Query(MARKERS, order=MARKERS.key))
            return [row.record() for row in rows]

    # Deletion

    async def delete_session_submissions(self, store_session_id: str) -> int:
        """Delete a session's submissions, delayed ones too, and return how many.

        Each that came from `admit_dispatch` leaves a receipt. It raises `Busy` while any is unsettled, or
        while a parent needs the session's result.
        """
        key = check_text(store_session_id, "store_session_id")
        async with self._visit() as visit:
            journal = visit.journal
            session = await journal.get(SESSIONS, key)
            if (await visit.ledger(key)).head is not None:
                problem = "has unsettled submissions; settle them first"
            elif session and session.parent_key and await has_needed_result(journal, key):
                problem = "holds a result that its parent needs; delete it later"
            else:
                rows = await list_for_deletion(journal, key)
                drop_leaving_receipts(visit.tx, rows)
                return len(rows) + (await drop_delayed(journal, visit.tx, session) if session else 0)
        raise Busy(f"session {key!r} {problem}")
