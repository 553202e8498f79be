"""Incurring debts, each in the transaction that causes it. The relay pays them.

A debt is owed either to one of our own sessions, or to a sink. To the host, the second kind is an *item*.
"""

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

import trio

from coordinator_storage.codec import to_json
from coordinator_storage.journal import Transaction
from coordinator_storage.outbox.debts import DEBT_BODIES, DEBTS, DebtBodyRow, DebtRow
from coordinator_storage.submissions.inputs import route_to_json
from coordinator_storage.submissions.records import Route
from coordinator_storage.submissions.tables import settlement_of
from coordinator_storage.turns.calls import derive_id
from coordinator_storage.values import Json, digest, dumps

from ..actors.actor import SessionActor
from ..actors.additions import Addition, Ending
from ..actors.runtime import Runtime


class Outbox:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.deliverers: dict[str, Callable[[Json], Awaitable[object]]] = {}
        """For each kind of debt inside the coordinator, what pays it, given its body. It may run twice."""
        self.pending: set[str] = set()
        """The ids of the durable debts that are neither paid nor dead."""
        self.arrivals: deque[DebtRow] = deque()
        """Durable debts that the relay has yet to see."""
        self.stirred = trio.lowlevel.ParkingLot()
        """Woken when the relay may have something to start."""
        runtime.on_settle.append(self._reply_to_settlement)

    def owe(
        self, tx: Transaction, kind: str, session_key: str, body: Json, *, lane: str | None = None
    ) -> None:
        """Owe work inside the coordinator. By default, the debts to one session are paid in order."""
        debt_id = self._runtime.environment.new_id()
        self._add(tx, DebtRow(debt_id, 0, kind, lane or session_key, None, session_key, None, tx.now), body)

    def send(
        self,
        tx: Transaction,
        item_id: str,
        route: Route,
        kind: str,
        data: Json,
        session_key: str,
        submission_id: str,
    ) -> None:
        """Owe an item to a sink. The items for one route are delivered in order."""
        lane = digest([route.sink, route.target])
        debt = DebtRow(item_id, 0, "reply", lane, route.sink, session_key, submission_id, tx.now)
        self._add(tx, debt, {"route": route_to_json(route), "kind": kind, "data": data})

    def _add(self, tx: Transaction, debt: DebtRow, body: Json) -> None:
        tx.put(DEBT_BODIES, DebtBodyRow(debt.debt_id, dumps(body)))
        self.enqueue(tx, debt)

    def enqueue(self, tx: Transaction, debt: DebtRow) -> None:
        debt.sequence = self._runtime.sequence.next(tx)
        tx.put(DEBTS, debt)
        tx.after(partial(self._arrive, debt))

    def _arrive(self, debt: DebtRow) -> None:
        self.pending.add(debt.debt_id)
        self.arrivals.append(debt)
        self.stirred.unpark_all()

    def discharge(self, tx: Transaction, debt_id: str) -> None:
        tx.delete(DEBTS, debt_id)
        tx.delete(DEBT_BODIES, debt_id)

    def _reply_to_settlement(self, actor: SessionActor, ending: Ending) -> Addition | None:
        row, verdict = ending.row, ending.verdict
        if ending.input is None or (route := ending.input.reply_to) is None:
            return None
        is_silent = verdict.outcome == "completed" and verdict.result is None
        if is_silent or (verdict.outcome == "aborted" and row.status == "queued"):
            return None

        def reply(tx: Transaction) -> None:
            item_id = derive_id(row.submission_id, "settlement")
            self.send(
                tx, item_id, route, "settlement", to_json(settlement_of(row)), actor.key, row.submission_id
            )

        return Addition(reply)
