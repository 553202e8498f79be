"""Work that passes between the bare store and a coordinator.

In a coordinator, features add rows to the settlement's own commit: they withdraw the turn's waits,
publish a subtask's result and acknowledge a notice. The store has no features. So it withdraws the
waits itself, and leaves the rest as an outbox item, which the next coordinator delivers.
"""

from ..journal import Journal, Query, Transaction
from ..outbox.items import ITEM_BODIES, ITEMS, ItemBodyRow, ItemRow
from ..submissions.ledger import SubmissionLedger
from ..submissions.sequence import Sequence
from ..submissions.tables import MARKERS, SubmissionRow
from ..turns.calls import CALLS, waiting
from ..values import dumps, loads, loads_optional


async def hand_over(journal: Journal, tx: Transaction, sequence: Sequence, row: SubmissionRow) -> None:
    """Add those rows to `tx`, which settles `row`. One that no coordinator has touched costs nothing."""
    origin = loads_optional(row.origin) or {}
    dispatch_ids = [origin["completion"]] if "completion" in origin else []
    if row.history_until is not None:  # A coordinator has begun its turn.
        (waits,) = await journal.look(waiting(row.session_key))
        for wait in waits:
            if wait.submission_id == row.submission_id:
                wait.status, wait.waiting_since = "cancelled", None
                tx.put(CALLS, wait)
                if wait.kind == "call":
                    dispatch_ids.append(loads(wait.data))
    if dispatch_ids or "task" in origin:
        key, item_id = row.session_key, journal.environment.new_id()
        body = {"session": key, "args": [row.submission_id, *dispatch_ids]}
        tx.put(ITEM_BODIES, ItemBodyRow(item_id, dumps(body)))
        tx.put(ITEMS, ItemRow(item_id, sequence.next(tx), "settled", key, None, key, None, tx.now))


async def drop_stray_markers(journal: Journal, running: list[SubmissionRow]) -> None:
    """A coordinator removes a marker with its attempt, but a program that drives the store may not."""
    in_use = {(row.submission_id, row.attempt_id) for row in running}
    markers = await journal.select_all(Query(MARKERS, order=MARKERS.key))
    tx = journal.begin()
    for marker in markers:
        if (marker.submission_id, marker.attempt_id) not in in_use:
            journal.environment.reached("recovery.stray_marker")
            tx.delete(MARKERS, marker.submission_id, marker.attempt_id)
    journal.submit(tx)


async def wake_for_follow_up(journal: Journal, tx: Transaction, ledger: SubmissionLedger) -> None:
    """After an admission. A coordinator would leave a parked turn asleep, though it waits for just this."""
    if (running := ledger.running) is not None and running.pause_reason == "parked":
        (waits,) = await journal.look(waiting(running.session_key))
        if any(wait.kind == "follow_up" for wait in waits):
            ledger.pause(tx, running, "woken", running.time_left_ms)
