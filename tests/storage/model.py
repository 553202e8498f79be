"""The submission contract as plainly as it can be said: one dict of rows, scanned for every answer.

It shares no code with the store. Lists are given as ids, and a record as its id or `None`.
"""

from dataclasses import dataclass

HOUR_MS = 3_600_000


@dataclass
class Row:
    submission_id: str
    kind: str
    session: str
    joins: bool
    status: str = "queued"
    canonical_ready_at: int | None = None
    attempt_id: str | None = None
    attempt_count: int = 0
    owner_id: str | None = None
    lease_expires_at: int = 0
    started_at: int | None = None
    input_applied_at: int | None = None
    recovery_requested_at: int | None = None
    abort_requested_at: int | None = None
    max_retry: int = 10
    timeout_at: int = 0
    joined_into: str | None = None
    outcome: str | None = None
    settled_at: int | None = None
    reserved: tuple[str, str] | None = None
    aborted_while_attached_at: int | None = None


class Model:
    def __init__(self):
        self.now = 1000
        self.rows = {}
        self.receipts = set()
        self.markers = {}

    def having(self, *statuses, session=None):
        return [r for r in self.rows.values() if r.status in statuses and session in (None, r.session)]

    def unsettled(self, session=None):
        return self.having("queued", "running", "joining", "joined", "terminalizing", session=session)

    def runnable(self):
        return [
            r for r in self.having("queued") if r.canonical_ready_at and self.unsettled(r.session)[0] is r
        ]

    def attached(self, host):
        return [row for row in self.having("joining", "joined") if row.joined_into == host]

    def _owned(self, id, attempt, statuses=("running",)):
        row = self.rows.get(id)
        return row if row and row.attempt_id == attempt and row.status in statuses else None

    def admit(self, id, kind, session, joins):
        if kind == "dispatch" and id in self.receipts:
            return "retained_receipt"
        row = self.rows.setdefault(id, Row(id, kind, session, joins))
        return "submission" if (row.kind, row.session, row.joins) == (kind, session, joins) else "conflict"

    def mark_ready(self, id):
        if (row := self.rows.get(id)) and row.status == "queued":
            row.canonical_ready_at = row.canonical_ready_at or self.now
            return id
        return None

    def claim(self, id, attempt, owner, expires_at):
        if (row := self.rows.get(id)) not in self.runnable():
            return None
        row.status, row.attempt_id, row.started_at = "running", attempt, self.now
        row.owner_id, row.lease_expires_at = owner, expires_at
        row.attempt_count += 1
        row.timeout_at = row.timeout_at or self.now + HOUR_MS
        return id

    def replace(self, id, attempt, next_attempt, lease):
        if row := self._owned(id, attempt):
            row.attempt_id, row.started_at, row.recovery_requested_at = next_attempt, self.now, None
            row.attempt_count += 1
            row.owner_id, row.lease_expires_at = lease or (row.owner_id, row.lease_expires_at)
        return row and id

    def apply_input(self, id, attempt, budget):
        if (row := self._owned(id, attempt)) and not row.input_applied_at:
            row.input_applied_at = self.now
            row.max_retry, row.timeout_at = budget or (10, self.now + HOUR_MS)
        return bool(row)

    def request_recovery(self, id, attempt):
        if row := self._owned(id, attempt):
            row.recovery_requested_at = row.recovery_requested_at or self.now
        return bool(row)

    def requeue(self, id, attempt):
        row = self._owned(id, attempt)
        if not row or row.input_applied_at or any(r.status == "joined" for r in self.attached(id)):
            return False
        row.attempt_id = row.owner_id = row.started_at = row.recovery_requested_at = None
        row.status, row.lease_expires_at = "queued", 0
        for joining in self.attached(id):
            self._return_to_queue(joining)
        return True

    def abort(self, session):
        for row in self.having("joining", "joined", session=session):
            row.aborted_while_attached_at = row.aborted_while_attached_at or self.now
        stamped = self.having("queued", "running", session=session)
        for row in stamped:
            row.abort_requested_at = row.abort_requested_at or self.now
        return [row.submission_id for row in stamped]

    def renew(self, owner, ids):
        for row in self.having("running"):
            if row.owner_id == owner and row.submission_id in ids:
                row.lease_expires_at = self.now + 30_000

    def _return_to_queue(self, row):
        row.status, row.joined_into, row.abort_requested_at = "queued", None, row.aborted_while_attached_at

    def _settle(self, row, outcome):
        row.status, row.outcome, row.settled_at = "settled", outcome, self.now
        for other in self.attached(row.submission_id):
            self._settle(other, outcome) if other.status == "joined" else self._return_to_queue(other)
        return True

    def end(self, id, attempt, outcome):
        return bool(row := self._owned(id, attempt)) and self._settle(row, outcome)

    def reserve(self, id, attempt, record_id, outcome):
        row = self._owned(id, attempt, ("running", "terminalizing"))
        if not row or row.kind != "direct" or row.reserved not in (None, (record_id, outcome)):
            return None
        row.status, row.reserved = "terminalizing", (record_id, outcome)
        return id

    def finalize(self, id, attempt, record_id):
        row = self._owned(id, attempt, ("terminalizing",))
        return bool(row) and row.reserved[0] == record_id and self._settle(row, row.reserved[1])

    def claim_joinable(self, id, attempt):
        claimed = []
        if (host := self._owned(id, attempt)) and host.joins and not host.abort_requested_at:
            for row in self.having("queued", session=host.session):
                if not row.canonical_ready_at or row.abort_requested_at or not row.joins:
                    break
                row.status, row.joined_into = "joining", id
                claimed.append(row.submission_id)
        return claimed

    def _join(self, host, attempt, id, status, host_statuses=("running",)):
        row = self.rows.get(id)
        owned = self._owned(host, attempt, host_statuses)
        return row if owned and row in self.attached(host) and row.status == status else None

    def finalize_join(self, host, attempt, id):
        if row := self._join(host, attempt, id, "joining"):
            row.status, row.input_applied_at = "joined", self.now
        return bool(row)

    def revert_join(self, host, attempt, id):
        if row := self._join(host, attempt, id, "joining"):
            self._return_to_queue(row)
        return bool(row)

    def settle_join(self, host, attempt, id, outcome):
        row = self._join(host, attempt, id, "joined", ("running", "terminalizing"))
        return bool(row) and self._settle(row, outcome)

    def delete(self, session):
        if self.unsettled(session):
            return "busy"
        dropped = self.having("settled", session=session)
        for row in dropped:
            del self.rows[row.submission_id]
            self.markers = {key: at for key, at in self.markers.items() if key[0] != row.submission_id}
            if row.kind == "dispatch":
                self.receipts.add(row.submission_id)
        return len(dropped)
