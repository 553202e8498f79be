"""Decides whether a retry has kept what the turns before it did."""

from collections import Counter
from typing import Any, cast

from ..feature import Settings
from .interpreter import has_failed
from .log import NO_ANSWER, Attempt, Call, Execution, Log, Outcome
from .oracle import ITEMS, RUNS_AGAIN, Findings, Oracle
from .programs import Simple, Sleep, Step

STANDS = "what finished stands in a retry"
WINNERS = "a race keeps its winner in a retry"
REPAIRED = "a repaired retry completes"
PROMPT = "a retry waits for no end that will not come"


def _is_failure(outcome: Outcome) -> bool:
    return outcome.kind in ("failed", "interrupted") or outcome.value == NO_ANSWER


def _is_finished(call: Call) -> bool:
    fact = call.run.facts.get((call.node.id, "ended as"))
    return bool(fact and fact.is_durable and call.outcome and not _is_failure(call.outcome))


class RetryOracle(Oracle):
    def __init__(self, log: Log, settings: Settings, faults: Counter[str]) -> None:
        super().__init__(log, settings, faults)
        self._own = set(log.executions)

    def findings(self) -> Findings:
        log = self._log
        if log.settlement is not None:
            yield from self._settlement(log.settlement)
            if log.is_repaired and log.settlement.outcome != "completed":
                yield REPAIRED, f"it ended as {log.settlement}"
        yield from self._repeats()
        for earlier in reversed(log.retried):
            yield from self._finished_calls(earlier)
            for execution in reversed(earlier.executions):
                self._executions[self._identity(execution.call)].insert(0, execution)
        if log.retried:
            yield from self._winners(log.retried[-1])
        for call in log.calls:
            if call.outcome is not None and call.outcome.kind != "cancelled":
                yield from self._result(call)
        yield from self._effects()
        yield from self._facts()

    def _is_comparable(self, call: Call, execution: Execution) -> bool:
        """An inherited step's changes are merged into the present state."""
        return execution in self._own and super()._is_comparable(call, execution)

    def _shared_key(self, last: Attempt | None, labels: list[str]) -> Findings:
        """A retry keeps every addition only to a list that was there, in a turn with no branches."""
        calls = (call for log in (*self._log.retried, self._log) for call in log.calls)
        if self._settings.retain is None and not any(call.is_in_branch for call in calls):
            yield from super()._shared_key(last, labels)

    def _shares(self, call: Call) -> bool:
        """Unlike those of `Replays`, these steps may be cancelled."""
        return super()._shares(call) and call.outcome != Outcome("cancelled")

    def _result(self, call: Call) -> Findings:
        node = call.node
        if isinstance(node, Step):
            if call.outcome != Outcome("interrupted") or not node.once:
                yield from self._steps(call, node)
        elif not isinstance(node, Sleep):
            yield from self._waits(call)

    def _finished_calls(self, earlier: Log) -> Findings:
        finished = {call.key: call.outcome for call in earlier.calls if call.outcome and _is_finished(call)}
        for execution in self._log.executions:
            if outcome := finished.get(execution.call.key):
                yield (
                    STANDS,
                    f"{execution.call.key} had returned {outcome.value}, and ran as {execution.label}",
                )
        for call in self._log.calls:
            if call.outcome != Outcome("cancelled") and finished.get(call.key, call.outcome) != call.outcome:
                yield STANDS, f"{call.key} had returned {finished[call.key].value}, and is now {call.outcome}"

    def _winners(self, earlier: Log) -> Findings:
        """After a call that failed, or that the handler's own timer cancelled, the retry may take any way."""
        if not earlier.attempts or self._log.has_swapped:
            return
        was = earlier.attempts[-1]
        for (subject, aspect), fact in was.facts.items():
            is_failure = aspect == "ended as" and _is_failure(Outcome(*cast("tuple[Any, Any]", fact.value)))
            if is_failure or fact.moment > was.first_deadline:
                return
            for attempt in self._log.attempts if aspect == "was won by branch" else ():
                if (now := attempt.facts.get((subject, aspect), fact)).value != fact.value:
                    yield WINNERS, f"{subject} was won by branch {fact.value}, and now by {now.value}"

    def _effects(self) -> Findings:
        for executions in self._executions.values():
            node = executions[0].call.node if executions else None
            if isinstance(node, Step) and node.once and not all(map(has_failed, executions[:-1])):
                yield RUNS_AGAIN, f"{node.id} has once=True, and ran as {[it.label for it in executions]}"
        for call in self._log.calls:
            if isinstance(call.node, Simple) and len(ids := self._log.items.get(call.key, ())) > 1:
                yield ITEMS, f"{call.key} was sent as {len(ids)} items"
