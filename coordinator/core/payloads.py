"""The few payloads that a session keeps in memory: those at the head of its queue."""

from itertools import dropwhile

from coordinator_storage.journal import Lookup
from coordinator_storage.submissions.ledger import SubmissionLedger
from coordinator_storage.submissions.records import SubmissionInput
from coordinator_storage.submissions.tables import PAYLOADS, SubmissionRow, read_input

from .commands import Reading, look

_READ_AHEAD_ROWS = 64
_INPUT_BYTES = 500


def _cost(row: SubmissionRow) -> int:
    """In memory, where even the shortest message has its records."""
    return row.payload_size + _INPUT_BYTES


def read_inputs(rows: list[SubmissionRow]) -> Reading[list[SubmissionInput | None]]:
    payloads = yield from look(*(Lookup(PAYLOADS, (row.submission_id,)) for row in rows))
    return list(map(read_input, rows, payloads))


class PayloadCache:
    __slots__ = ("_capacity", "_inputs", "_size")

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._inputs: dict[str, SubmissionInput | None] = {}
        self._size = 0

    def offer(self, row: SubmissionRow, input: SubmissionInput | None, *, always: bool = False) -> None:
        if (always or self._size + _cost(row) <= self._capacity) and row.submission_id not in self._inputs:
            self._inputs[row.submission_id] = input
            self._size += _cost(row)

    def drop(self, row: SubmissionRow) -> None:
        if row.submission_id in self._inputs:
            del self._inputs[row.submission_id]
            self._size -= _cost(row)
            if not self._inputs:
                self._inputs.clear()  # That frees its table.

    def trim(self) -> None:
        """Let go of an oversized head, which was kept in the hope that it would start at once."""
        if self._size > self._capacity:
            self._inputs.clear()
            self._size = 0

    def get(self, ledger: SubmissionLedger, row: SubmissionRow) -> Reading[SubmissionInput | None]:
        """The row's input, or `None` if it is unreadable. A miss also reads the rows that follow."""
        if row.submission_id not in self._inputs:
            rows, room = [row], self._capacity - _cost(row)
            for later in dropwhile(lambda queued: queued.sequence <= row.sequence, ledger.queue.values()):
                room -= _cost(later)
                if room < 0 or len(rows) == _READ_AHEAD_ROWS:
                    break
                rows.append(later)
            inputs = yield from read_inputs(rows)
            self._inputs = {read.submission_id: input for read, input in zip(rows, inputs, strict=True)}
            self._size = sum(_cost(read) for read in rows)
        return self._inputs[row.submission_id]
