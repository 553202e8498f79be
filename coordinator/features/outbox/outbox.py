"""Adding outbox items, each in the transaction that causes it. The relay delivers them.

An item is either for a sink, or for one of our own features. The host sees only the first kind.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable
from functools import partial

from coordinator_storage.codec import to_json
from coordinator_storage.errors import NotFound
from coordinator_storage.journal import JournalSource, Lookup, Transaction
from coordinator_storage.loops import Signal
from coordinator_storage.outbox.items import ITEM_BODIES, ITEMS, ItemBodyRow, ItemRow, dead
from coordinator_storage.sessions.tables import SessionRow
from coordinator_storage.submissions.inputs import route_from_json, route_to_json
from coordinator_storage.submissions.records import Route, SubmissionInput
from coordinator_storage.submissions.tables import PAYLOADS, PayloadRow, read_input, settlement_of, trace_of
from coordinator_storage.turns.calls import CallRow, derive_id
from coordinator_storage.values import Json, Limits, check_integer, check_name, digest, dumps, loads

from ...actors.engine import Engine, Feature
from ...core.attempt import Attempt
from ...core.commands import Addition, Ending
from ...core.session import SessionState
from ...records import DeadItem


class Outbox(Feature):
    def __init__(self, engine: Engine) -> None:
        self.changed = Signal()
        """Notified when the relay may have something to start."""
        self._engine = engine
        self._pending: set[str] = set()
        self._arrivals: deque[ItemRow] = deque()

    @property
    def pending(self) -> Collection[str]:
        """The ids of the durable items that are neither delivered nor dead."""
        return self._pending

    def is_idle(self) -> bool:
        return not self._pending

    def is_working(self) -> bool:
        return bool(self._arrivals)

    # Adding

    def add(
        self, tx: Transaction, kind: str, session_key: str, body: Json, *, lane: str | None = None
    ) -> None:
        """Add an item for a feature's deliverer. By default, those of one session are delivered in order."""
        item_id = self._engine.environment.new_id()
        self._add(tx, ItemRow(item_id, 0, kind, lane or session_key, None, session_key, None, tx.now), body)

    def _send(
        self,
        tx: Transaction,
        item_id: str,
        input: SubmissionInput,
        session: SessionRow,
        route: Route,
        body: dict[str, Json],
    ) -> None:
        """Add an item for a sink. The items for one route are delivered in order."""
        if self._engine.work.is_erasing(session):
            return
        lane, key = digest([route.sink, route.target]), session.session_key
        item = ItemRow(
            item_id, 0, "reply", lane, route.sink, key, input.submission_id, tx.now, tenant=session.tenant
        )
        self._add(tx, item, {"route": route_to_json(route), **body})

    def send_for(
        self, tx: Transaction, attempt: Attempt, call: CallRow, route: Route, kind: str, data: Json
    ) -> None:
        """Add the one item of a recorded call."""
        body = {"kind": kind, "data": data}
        if (attempt.taken_count or attempt.retried) and route == attempt.input.reply_to:
            body["last_meta"] = attempt.last_meta
        if attempt.tracing is not None and (trace := attempt.tracing.context):
            body["trace"] = trace
        self._send(tx, derive_id(call.call_id, kind), attempt.input, attempt.session.row, route, body)

    def _add(self, tx: Transaction, item: ItemRow, body: Json) -> None:
        tx.put(ITEM_BODIES, ItemBodyRow(item.item_id, dumps(body)))
        self.enqueue(tx, item)

    def enqueue(self, tx: Transaction, item: ItemRow) -> None:
        item.sequence = self._engine.sequence.next(tx)
        tx.put(ITEMS, item)
        tx.after(partial(self._arrive, item))

    def _arrive(self, item: ItemRow) -> None:
        self._pending.add(item.item_id)
        if item.sink is not None:
            self._engine.measures.replies.put(item.item_id, item.created_at)
        self._arrivals.append(item)
        self.changed.notify()

    def on_settle(self, session: SessionState, ending: Ending) -> Addition | None:
        row, verdict = ending.row, ending.verdict
        if (input := ending.input) is None or (route := input.reply_to) is None:
            return None
        is_silent = verdict.outcome == "completed" and verdict.result is None
        if is_silent or (verdict.outcome == "aborted" and row.status == "queued"):
            return None

        def reply(tx: Transaction, *payloads: list[PayloadRow]) -> None:
            body = {"kind": "settlement", "data": to_json(settlement_of(row))}
            if payloads and (last := read_input(ending.rows[-1], payloads[0])) and last.reply_to:
                body["last_meta"] = last.reply_to.meta
            elif session.attempt is not None and session.attempt.retried:
                body["last_meta"] = session.attempt.last_meta
            spans = session.attempt and session.attempt.tracing
            if trace := spans.context if spans else trace_of(row.origin):
                body["trace"] = trace
            self._send(tx, derive_id(row.submission_id, "settlement"), input, session.ledger.row, route, body)

        return Addition(reply, [Lookup(PAYLOADS, (it.submission_id,)) for it in ending.rows[1:][-1:]])

    # For the relay

    def take_arrivals(self) -> deque[ItemRow]:
        """The items that have become durable since the last call."""
        arrivals, self._arrivals = self._arrivals, deque()
        return arrivals

    def reset_pending(self, stored: Iterable[ItemRow]) -> None:
        items = [*stored, *self._arrivals]
        self._pending = {item.item_id for item in items}
        self._engine.measures.replies.reset(
            {it.item_id: it.created_at for it in items if it.sink is not None}
        )
        self._engine.work.lessened.notify()

    def done(self, tx: Transaction, item_id: str) -> None:
        tx.delete(ITEMS, item_id)
        tx.delete(ITEM_BODIES, item_id)
        tx.after(partial(self._forget, item_id))

    def _forget(self, item_id: str) -> None:
        self._pending.discard(item_id)
        self._engine.measures.replies.discard(item_id)

    def withdraw(self, tx: Transaction, item_id: str) -> None:
        """Like `done`, for an item that the relay may have in hand."""
        self.done(tx, item_id)
        self._forget(item_id)

    def save(self, tx: Transaction, item: ItemRow) -> None:
        if item.item_id in self._pending:  # Or it was withdrawn, and must not come back.
            tx.put(ITEMS, item)

    def mark_dead(self, tx: Transaction, item: ItemRow, reason: str) -> None:
        item.dead_at, item.last_error = tx.now, reason
        self.save(tx, item)
        tx.after(partial(self._forget, item.item_id))


def outgoing_fields(item: ItemRow, body: Json) -> dict[str, Json]:
    return {
        "id": item.item_id,
        "route": route_from_json(body["route"]),
        "kind": body["kind"],
        "data": body["data"],
        "submission_id": item.submission_id,
        "attempt": item.attempt,
        "session_key": item.session_key,
        "created_at": item.created_at,
        "last_meta": body.get("last_meta", body["route"].get("meta")),
    }


class DeadItems:
    """`hub.outbox`: the items that were given up on."""

    def __init__(self, source: JournalSource, outbox: Callable[[], Outbox]) -> None:
        self._source = source
        self._outbox = outbox

    async def dead(self, *, limit: int | None = None) -> list[DeadItem]:
        """The dead items, oldest first. They block nothing, and stay until retried or dismissed."""
        journal, query = await self._source(), dead()
        await journal.flush()
        if limit is None:
            rows = await journal.select_all(query)
        else:
            query.limit = check_integer(limit, "limit")
            rows = await journal.select(query)
        items = []
        for row in rows:
            for body in (await journal.read(Lookup(ITEM_BODIES, (row.item_id,))))[0]:
                fields = outgoing_fields(row, loads(body.body))
                items.append(DeadItem(**fields, reason=row.last_error or "", dead_at=row.dead_at or 0))
        return items

    async def retry(self, id: str) -> None:
        """Queue a dead item again, at the back and under the same id. Any other id raises `NotFound`."""
        await self._change(id, retry=True)

    async def dismiss(self, id: str) -> None:
        """Delete a dead item. Any other id raises `NotFound`."""
        await self._change(id, retry=False)

    async def _change(self, id: str, *, retry: bool) -> None:
        journal = await self._source()
        outbox = self._outbox()
        item = await journal.get(ITEMS, check_name(id, "an item's id", Limits()))
        # The relay lets go of an item only once its death is durable.
        if item is None or item.dead_at is None or id in outbox.pending:
            await journal.flush()
            raise NotFound(f"there is no dead item {id!r}; hub.outbox.dead() lists them")
        tx = journal.begin()
        if retry:
            item.dead_at = item.claimed_at = item.failing_since = None
            item.due_at = 0
            outbox.enqueue(tx, item)
        else:
            outbox.done(tx, id)
        await journal.commit(tx)
