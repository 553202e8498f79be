"""The life of a dispatch of subagents.

Each arrow is an item in the outbox, so a crash anywhere only delays the next stage:

    the parent begins it  ->  start: a task is admitted to its child session
    the task settles, with its publication  ->  progress: dependents start, or the dispatch finalizes
    it finalizes  ->  notice: the target is told (a `call` takes the result in that very commit)
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import attrs

from coordinator_storage.codec import from_text, to_json, to_text
from coordinator_storage.completions.ledger import SUMMARY_BYTES, DispatchLedger, publication_row
from coordinator_storage.completions.plans import (
    Plan,
    Task,
    mode_of,
    place_of,
    plan_of,
    text_of,
    workspace_of,
)
from coordinator_storage.completions.records import (
    CompletionDispatchSeed,
    CompletionIntent,
    CompletionKind,
    CompletionOutcome,
    CompletionResource,
    CompletionTarget,
    ReplyTarget,
)
from coordinator_storage.completions.results import COMPLETION_OUTCOMES, summary_of
from coordinator_storage.completions.tables import (
    DISPATCHES,
    PUBLICATIONS,
    TASK_MESSAGES,
    DispatchRow,
    TaskMessageRow,
)
from coordinator_storage.errors import Busy, InvalidInput, NotFound
from coordinator_storage.journal import Journal, Lookup, Query, Transaction
from coordinator_storage.sessions.ledger import Lineage
from coordinator_storage.submissions.inputs import (
    clean_message,
    message_from_json,
    route_from_json,
    route_to_json,
    session_key,
    split_session_key,
)
from coordinator_storage.submissions.ledger import Verdict
from coordinator_storage.submissions.records import Message
from coordinator_storage.submissions.tables import SUBMISSIONS, SubmissionRow, failure_of, retried_by
from coordinator_storage.turns.calls import CALLS, CallRow, call_id, derive_id, retry_id
from coordinator_storage.values import Json, clip, dumps, loads, loads_optional

from ...actors.engine import Deliverer, Engine, Feature
from ...core.admission import Incoming, Request, prepare_admission
from ...core.attempt import Attempt
from ...core.commands import Addition, Ending, Reading, get, look, query
from ...core.session import SessionState
from ..outbox.outbox import Outbox
from ..retries import note_restart, read_inheritance, with_retries
from .providers import KnownProviders
from .stopping import Stopper


def dispatch_id_of(call_id: str) -> str:
    return derive_id(call_id, "dispatch")


def root_route_of(attempt: Attempt) -> Json:
    """Where this turn's questions go: its own route, or else that of the turn at the root of its tree."""
    if attempt.input.reply_to is not None:
        return route_to_json(attempt.input.reply_to)
    return (loads_optional(attempt.row.origin) or {}).get("root_route")


def callers_of(attempt: Attempt) -> list[str]:
    return list((loads_optional(attempt.row.origin) or {}).get("callers", ()))


def notice_request(intent: CompletionIntent, tenant: str | None, **options: Any) -> Request:
    message = Message(intent.summary, kind="signal", type="completion", data=to_json(intent))
    item = Incoming(message, intent.delivery_id, intent.delivery_id)
    return Request(items=[item], tenant=tenant, ignores_backlog=True, **options)


def _resource(task: Task, cwd: str, outcome: CompletionOutcome, summary: str) -> CompletionResource:
    return CompletionResource(
        correlation_id=task.name,
        publication_id=task.submission_id,
        uri=f"agent://{task.submission_id}",
        origin_cwd=cwd,
        name=task.name,
        agent=task.agent,
        summary=summary,
        outcome=outcome,
    )


def _summary(verdict: Verdict) -> str:
    return summary_of(verdict.result) if verdict.failure is None else verdict.failure.message


async def _read_earlier_run(journal: Journal, plan: Plan, task: Task) -> tuple[list[str], list[CallRow]]:
    """A task that a retry starts again is itself a retry. Returns what it retries, and its calls."""
    ids = [derive_id(dispatch_id, task.name) for dispatch_id in plan.earlier]
    for id in ids:
        if rows := await with_retries(journal, id):
            last = rows[0]
            if last.outcome is None:  # The relay comes back later.
                raise Busy(f"subtask {task.name!r} has yet to end its earlier run")
            if split_session_key(last.session_key)[0] != task.agent:
                return [], []
            calls = await read_inheritance(journal, last, task.submission_id, task.session_key)
            return [last.submission_id, *retried_by(last.origin)], calls
    return ids, []


class Subagents(Feature):
    def __init__(self, engine: Engine, outbox: Outbox, stopper: Stopper, providers: KnownProviders) -> None:
        self._engine = engine
        self._journal = engine.journal
        self._outbox = outbox
        self._stopper = stopper
        self._providers = providers
        self._cwd = clip(engine.environment.cwd(), SUMMARY_BYTES)

    def deliverers(self) -> Mapping[str, Deliverer]:
        return {
            "start": partial(self._deliver, self._start),
            "progress": partial(self._deliver, self._progress),
            "notice": partial(self._deliver, self._notify),
            "settled": partial(self._deliver, self._catch_up),
        }

    async def _deliver(self, command: Callable[..., Reading[None]], body: Json) -> None:
        await self._engine.call(body["session"], command, *body["args"])

    def _add_item(self, tx: Transaction, kind: str, key: str, *args: str) -> None:
        # Progress on one task need not wait behind progress on another.
        lane = ":".join(args) if kind == "progress" else None
        self._outbox.add(tx, kind, key, {"session": key, "args": args}, lane=lane)

    # Beginning

    def begin(
        self,
        tx: Transaction,
        attempt: Attempt,
        call: CallRow,
        subtasks: list[Json],
        reply_target: ReplyTarget | None,
        trace: str | None,
    ) -> str:
        """Open a dispatch in the parent's transaction. With no `reply_target`, the call awaits the result."""
        session, dispatch_id = attempt.session.row, dispatch_id_of(call.call_id)
        if attempt.row.abort_requested_at is not None:  # The abort has been down the tree already.
            return dispatch_id
        place, root_key = place_of(session), session.root_key or session.session_key
        tasks = []
        for subtask in subtasks:
            submission_id = derive_id(dispatch_id, subtask["name"])
            key = session_key(subtask["agent"], f"{place}.{submission_id[:20]}", "default")
            tasks.append(Task(subtask["name"], subtask["agent"], tuple(subtask["after"]), submission_id, key))
            tx.put(TASK_MESSAGES, TaskMessageRow(dispatch_id, subtask["name"], dumps(subtask["message"])))
            if not subtask["after"]:
                self._add_item(tx, "start", key, dispatch_id, subtask["name"])
        agent = self._engine.settings.agents[session.agent]
        to_root, reply_to = reply_target == "main", attempt.input.reply_to
        plan = Plan(
            tasks=tuple(tasks),
            parent_key=session.session_key,
            submission_id=attempt.row.submission_id,
            call_id=None if reply_target else call.call_id,
            target_place=place.partition(".")[0] if to_root else place,
            root_key=root_key,
            depth=session.depth + 1,
            tenant=session.tenant,
            hop_count=attempt.hop_count,
            reply_to=root_route_of(attempt) if to_root else reply_to and route_to_json(reply_to),
            root_route=root_route_of(attempt),
            callers=() if reply_target else (*callers_of(attempt), session.session_key),
            priority=(agent.priority or None) if attempt.row.priority is None else attempt.row.priority,
            earlier=tuple(dispatch_id_of(call_id(id, call.path)) for id in attempt.retried),
            trace=trace,
        )
        target = CompletionTarget(
            workspace_id=workspace_of(session.tenant), session_id=root_key if to_root else session.session_key
        )
        seed = CompletionDispatchSeed(
            dispatch_id=dispatch_id,
            delivery_group_id=attempt.row.submission_id,
            reservation_id=derive_id(call.call_id, "reservation"),
            mode=mode_of(tasks),
            target=target,
            reply_target=reply_target or "caller",
            origin_cwd=self._cwd,
            expected_tasks=tuple(task.name for task in tasks),
            created_at=tx.now,
        )
        ledger = DispatchLedger.begin(tx, seed, place, text_of(plan))
        ledger.require_notification(tx, "single" if len(tasks) == 1 else "graph", tx.now)
        tx.after(partial(self._providers.note_begun, dispatch_id))
        return dispatch_id

    def _start(self, session: SessionState, tx: Transaction, dispatch_id: str, name: str) -> Reading[None]:
        """Admit a task. Its message is stored apart until then, so it is admitted once at most."""
        reads = (Lookup(DISPATCHES, (dispatch_id,)), Lookup(TASK_MESSAGES, (dispatch_id, name)))
        dispatches, messages = yield from look(*reads)
        if not messages:
            return
        plan = plan_of(dispatches[0])
        task, problem = plan.task(name), None
        message = message_from_json(loads(messages[0].message))
        retried: list[str] = []
        calls: list[CallRow] = []
        try:
            message = yield from self._with_results(message, plan, task)
            if plan.earlier:
                retried, calls = yield from query(_read_earlier_run, plan, task)
        except (InvalidInput, NotFound) as error:
            problem = str(error)
        request = Request(
            items=[Incoming(message, submission_id=task.submission_id)],
            join=False,
            tenant=plan.tenant,
            origin={
                **({"retry": retried} if retried else {}),
                "task": [dispatch_id, name, plan.parent_key],
                "root_route": plan.root_route,
                "callers": plan.callers,
                "parent_submission": plan.submission_id,
            },
            hop_count=plan.hop_count,
            priority=plan.priority,
            lineage=Lineage(plan.parent_key, plan.root_key, plan.depth),
            ignores_backlog=True,
            causes=[plan.trace],
        )
        earlier = [Lookup(SUBMISSIONS, (id,)) for last in retried[:1] for id in (last, retry_id(last))]
        admission = yield from prepare_admission(session, request, reads[1], *earlier)
        if not admission.also[0]:  # The dispatch was closed meanwhile.
            return
        earlier_run, its_retry = admission.also[1:] or ([], [])
        if its_retry:  # The relay comes back later.
            raise Busy(f"the earlier run of subtask {name!r} has just been retried")
        tx.delete(TASK_MESSAGES, dispatch_id, name)
        if problem is None:
            for call in calls:
                tx.put(CALLS, call)
            for row in earlier_run:
                note_restart(tx, row, task.submission_id)
            admission.apply(tx)
        else:
            self._publish(tx, dispatch_id, plan.parent_key, _resource(task, self._cwd, "failed", problem))

    def _with_results(self, message: Message, plan: Plan, task: Task) -> Reading[Message]:
        if not task.after:
            return message
        rows = yield from look(*(Lookup(SUBMISSIONS, (plan.task(n).submission_id,)) for n in task.after))
        results = {
            n: loads_optional(row[0].result) if row else None for n, row in zip(task.after, rows, strict=True)
        }
        message = attrs.evolve(message, data={**(message.data or {}), "results": results})
        return clean_message(message, self._engine.settings.limits)[0]

    # Finishing

    def _publish(
        self, tx: Transaction, dispatch_id: str, parent_key: str, resource: CompletionResource
    ) -> None:
        tx.put(PUBLICATIONS, publication_row(dispatch_id, resource, tx.now, tx.now))
        self._add_item(tx, "progress", parent_key, dispatch_id, resource.correlation_id)

    def _publish_result(
        self, session: SessionState, tx: Transaction, row: SubmissionRow, verdict: Verdict
    ) -> None:
        """It does nothing unless the row is a task's."""
        if "task" in (origin := loads_optional(row.origin) or {}):
            dispatch_id, name, parent_key = origin["task"]
            task = Task(name, session.agent, (), row.submission_id, session.key)
            resource = _resource(task, self._cwd, COMPLETION_OUTCOMES[verdict.outcome], _summary(verdict))
            self._publish(tx, dispatch_id, parent_key, resource)

    def on_settle(self, session: SessionState, ending: Ending) -> Addition | None:
        origins = [loads(row.origin) for row in ending.rows if row.origin is not None]
        if not origins:
            return None
        notices = [origin["completion"] for origin in origins if "completion" in origin]

        def apply(tx: Transaction, *dispatches: list[DispatchRow]) -> None:
            self._publish_result(session, tx, ending.row, ending.verdict)
            for rows in dispatches:
                self._stopper.close(tx, rows, None)

        return Addition(apply, [Lookup(DISPATCHES, (dispatch_id,)) for dispatch_id in notices])

    def _catch_up(
        self, session: SessionState, tx: Transaction, submission_id: str, *dispatch_ids: str
    ) -> Reading[None]:
        """The bare store has settled this submission. It was these dispatches' notice, or awaited them."""
        rows, *dispatches = yield from look(
            Lookup(SUBMISSIONS, (submission_id,)), *(Lookup(DISPATCHES, (id,)) for id in dispatch_ids)
        )
        for row in rows:
            self._publish_result(session, tx, row, Verdict(row.outcome, row.result, failure_of(row)))
        for found in dispatches:
            self._stopper.close(tx, found, "its turn was settled through the store")

    def _progress(self, session: SessionState, tx: Transaction, dispatch_id: str, name: str) -> Reading[None]:
        ledger = yield from query(DispatchLedger.load, dispatch_id)
        if ledger is None:
            tx.delete_where(PUBLICATIONS, ("dispatch_id", "=", dispatch_id))
        elif ledger.row.status == "open":
            plan = plan_of(ledger.row)
            if ledger.publication_count == len(plan.tasks):
                self._finalize(session, tx, ledger, plan)
            for task in plan.tasks:
                if name in task.after and ledger.resource(task.submission_id) is None:
                    self._consider(tx, ledger, plan, task)

    def _consider(self, tx: Transaction, ledger: DispatchLedger, plan: Plan, task: Task) -> None:
        """Start a task whose dependencies have all completed, or end one that can now never start."""
        dependencies = [
            ledger.resource(other.submission_id) for other in plan.tasks if other.name in task.after
        ]
        for dependency in dependencies:
            if dependency is not None and dependency.outcome != "completed":
                self._terminate(
                    tx, ledger.row, plan, task, f"not run, as {dependency.name!r} did not complete"
                )
                return
        if all(dependencies):
            self._add_item(tx, "start", task.session_key, ledger.row.dispatch_id, task.name)

    def _terminate(self, tx: Transaction, dispatch: DispatchRow, plan: Plan, task: Task, reason: str) -> None:
        tx.delete(TASK_MESSAGES, dispatch.dispatch_id, task.name)
        self._publish(
            tx, dispatch.dispatch_id, plan.parent_key, _resource(task, self._cwd, "terminated", reason)
        )

    def _finalize(self, session: SessionState, tx: Transaction, ledger: DispatchLedger, plan: Plan) -> None:
        none_completed = all(resource.outcome != "completed" for resource in ledger.committed())
        kind: CompletionKind | None = "failure" if none_completed else None
        intent = ledger.salvage(tx, kind)
        if plan.call_id is None:
            self._add_item(tx, "notice", ledger.seed.target.session_id, ledger.row.dispatch_id)
            return
        if wait := session.waits.get(plan.call_id):
            session.end_wait(tx, wait, "done", to_text(intent))
        self._stopper.close(tx, [ledger.row], None)

    def _notify(self, session: SessionState, tx: Transaction, dispatch_id: str) -> Reading[None]:
        dispatch = yield from get(DISPATCHES, dispatch_id)
        if dispatch is None or dispatch.intent is None:
            return
        plan = plan_of(dispatch)
        request = notice_request(
            from_text(dispatch.intent, CompletionIntent),
            plan.tenant,
            reply_to=plan.reply_to and route_from_json(plan.reply_to),
            origin={"completion": dispatch_id, "root_route": plan.root_route},
            causes=[plan.trace],
            hop_count=plan.hop_count,
        )
        admission = yield from prepare_admission(session, request, Lookup(DISPATCHES, (dispatch_id,)))
        (current,) = admission.also
        if not session.ledger.exists or place_of(session.ledger.row) != plan.target_place:
            self._stopper.close(tx, current, "its session was deleted")
        elif current and current[0].closed_at is None:
            admission.apply(tx)

    # On request

    async def abort(self, dispatch_id: str) -> bool:
        """End every task of an open dispatch. It still finalizes, so the parent hears."""
        dispatches, unstarted = await self._journal.look(
            Lookup(DISPATCHES, (dispatch_id,)), Query(TASK_MESSAGES, [("dispatch_id", "=", dispatch_id)])
        )
        is_open = bool(dispatches) and dispatches[0].status == "open"
        tx = self._journal.begin()
        if is_open and dispatches[0].plan is None:
            self._stopper.close(tx, dispatches, "it was aborted")
        elif is_open:
            plan, names = plan_of(dispatches[0]), {row.name for row in unstarted}
            for task in plan.tasks:
                if task.name in names:
                    self._terminate(tx, dispatches[0], plan, task, "not run, as the dispatch was aborted")
                else:
                    self._stopper.abort_later(tx, task.session_key)
        await self._journal.commit(tx)
        return is_open
