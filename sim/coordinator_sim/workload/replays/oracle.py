"""Decides whether a turn could have gone as it did without a restart.

The interpreter is deterministic, apart from what it learns from the runtime: how each call ended, in which
order, and what the state then held. The attempt that settles a turn runs the program from the top, so it
*is* a run without a restart, provided that:

1. Each call ended in a way that its function, its timer or its answer accounts for (`_steps`, `_waits`).
2. Whatever earlier attempts did belongs to this run too. A fact *binds* all later attempts once it could have
   reached the outside world: at once if it is a stored result, and otherwise when a step that was called
   after it starts. The last attempt must learn each such fact again (`_facts`), and no step whose end binds
   may start again (`_repeats`). Then the only effects left over are those of steps that were cut short.
3. The settlement, notes, state and posts are that attempt's (`_settlement`, `_items`).

The same holds inside a step, for the run of its function whose result was handed back. Nothing is sampled,
and no second run is needed: the choices that this run made are checked, whichever they were.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import TypeAlias, cast

from coordinator import Settlement, StepFailed

from ..feature import Settings
from .interpreter import Bug, has_failed, is_only
from .log import NO_ANSWER, RETRY_AFTER, SHARED_KEY, Attempt, Call, Execution, Fact, Log, Run, answer_to
from .programs import Ask, Simple, Sleep, Step

Findings: TypeAlias = Iterator[tuple[str, str]]
"""The name of a check, and how it failed."""

SAME_RUN = "a replay is the same run"
RUNS_AGAIN = "only a step that was cut short runs again"
RESULTS = "results have causes"
TRIES = "tries"
DUE_TIMES = "the first due time stands"
STATE = "state"
CLEANUP = "an abort reaches the handler"
TIMEOUT = "timeouts count running time"
SETTLEMENT = "the last attempt settles"
ITEMS = "posts and questions go once"

_SLOW_FAULTS = ("slow_commit", "pause", "disk_full", "read_error", "write_error", "sync_error")
_LONGEST_FAULT_SECONDS = 20.0
_COMMITTED_AFTER_SECONDS = 1.0
_PLENTY_OF_SLOTS = 256
_ERROR_TYPES = {"raise": "Outage", "retry after": "RetryAfter", "stall": "TimeoutError"}


def _attempt_of(run: Run) -> Attempt:
    return run.call.attempt if isinstance(run, Execution) else cast("Attempt", run)


def _binds(run: Run, fact: Fact) -> bool:
    return fact.is_durable or fact.moment <= _attempt_of(run).acted_at


class Oracle:
    def __init__(self, log: Log, settings: Settings, faults: Counter[str]) -> None:
        self._log = log
        self._settings = settings
        self._faults = faults
        self._has_steady_clock = not (faults["clock_forward"] or faults["clock_back"])
        self._has_prompt_commits = not any(faults[kind] for kind in _SLOW_FAULTS)
        self._executions: defaultdict[str, list[Execution]] = defaultdict(list)
        for execution in log.executions:
            self._executions[self._identity(execution.call)].append(execution)
        self._standing: set[Run] = set()
        """The runs whose end is the outcome of their turn or step."""

    @staticmethod
    def _identity(call: Call) -> str:
        """A `once` step is one step in all tries of the steps around it."""
        return call.node.id if isinstance(call.node, Step) and call.node.once else call.key

    def findings(self) -> Findings:
        if (settlement := self._log.settlement) is not None:
            yield from self._settlement(settlement)
        yield from self._repeats()
        for call in self._log.calls:
            if call.outcome is not None and call.outcome.kind != "cancelled":
                node = call.node
                yield from self._steps(call, node) if isinstance(node, Step) else self._waits(call)
        for executions in self._executions.values():
            yield from self._tries(executions)
        yield from self._facts()
        yield from self._items()

    # Replays

    def _facts(self) -> Findings:
        bound: defaultdict[str | None, dict[tuple[str, str], tuple[object, int]]] = defaultdict(dict)
        for run in (*self._log.attempts, *self._log.executions):
            known, number = bound[run.place], _attempt_of(run).number
            for (subject, aspect), (value, since) in known.items():
                fact = run.facts.get((subject, aspect))
                if fact is None:
                    differs = run in self._standing and aspect != "left the state"
                else:
                    # Order is kept within a place, so a step that is being cancelled may get less far.
                    matters = fact.is_durable if isinstance(run, Execution) else _binds(run, fact)
                    differs = fact.value != value and (matters or run in self._standing)
                if differs:
                    now = "never got there" if fact is None else f"had {fact.value}"
                    was = f"in attempt {since}, {run.place}{subject} {aspect} {value}"
                    yield SAME_RUN, f"{was}, but attempt {number} {now}"
            for what, fact in run.facts.items():
                if _binds(run, fact):
                    known.setdefault(what, (fact.value, number))

    def _repeats(self) -> Findings:
        for call in self._log.calls:
            if (fact := call.run.facts.get((call.node.id, "ended as"))) and _binds(call.run, fact):
                for later in self._executions.get(call.key, ()):
                    if later.call.attempt.number > call.attempt.number:
                        yield RUNS_AGAIN, f"{call.key} ended as {fact.value}, and then ran as {later.label}"
        for execution in self._log.executions:
            if execution.call.attempt.follows_abort and not execution.is_told:
                yield CLEANUP, f"{execution.label} started after the abort, before the handler was told"

    # Calls

    def _steps(self, call: Call, node: Step) -> Findings:
        assert call.outcome is not None
        (kind, value), executions = call.outcome, self._executions.get(self._identity(call), [])
        if kind == "interrupted":
            was_cancelled = any(c.node is node and c.moment < call.moment for c in self._log.calls)
            if not (node.once and (call.attempt.number > 1 or was_cancelled)):
                yield RESULTS, f"{call.key} raised StepInterrupted, though nothing had cut it short"
            return
        if node.failure == "stall" and self._faults["pause"]:
            return  # A pause can time out any try.
        last = executions[-1] if executions else None
        if last is None or last.ending is None:
            yield RESULTS, f"{call.key} {kind} {value}, though it was cut short or never ran"
            return
        if kind == "returned":
            is_right = value == last.label and last.ending == "returned" and not has_failed(last)
        else:
            is_right = has_failed(last) and value[0] == _ERROR_TYPES[node.failure]
            is_right &= node.failure != "raise" or value[1] == last.label
            if (failures := sum(map(has_failed, executions))) <= node.retries:
                yield TRIES, f"{call.key} has retries={node.retries}, and gave up after {failures} failures"
        if not is_right:
            yield RESULTS, f"{call.key} {kind} {value}, but its last run, {last.label}, {last.ending}"
        if not last.was_cancelled:
            self._standing.add(last)
        # In a later try of the step around it, a `once` step has made its changes already.
        changes = zip(call.state_before, last.call.state_before, last.state_after, strict=True)
        is_own = last.call.key == call.key
        expected = tuple(new if is_own and new != old else present for present, old, new in changes)
        if call.state_after != expected and self._is_comparable(call, last):
            yield STATE, f"{last.label} left {node.keys} as {expected}, but the caller got {call.state_after}"

    def _is_comparable(self, call: Call, execution: Execution) -> bool:
        """After an abort, attempts may start a step from different states: see `Interpreter._ended`."""
        return not execution.is_told or call.state_before == execution.call.state_before

    def _is_recorded(self, failed: Execution, following: Execution) -> bool:
        """Whether the failure must have been stored. One just before a crash may have been, or not."""
        if following.call is failed.call:
            return True
        node = cast("Step", failed.call.node)
        is_prompt = not node.thread and self._has_prompt_commits
        return is_prompt and failed.call.ended - failed.ended >= _COMMITTED_AFTER_SECONDS

    def _tries(self, executions: list[Execution]) -> Findings:
        node = cast("Step", executions[0].call.node)
        if node.once and len(executions) > 1:
            yield RUNS_AGAIN, f"{node.id} has once=True, and ran {len(executions)} times"
        if node.failure == "stall" and self._faults["pause"]:
            return
        spent: list[Execution] = []
        states = [executions[0].call.state_before]
        for past, execution in pairwise(executions):
            if not has_failed(past):
                if execution.call is past.call:
                    yield RUNS_AGAIN, f"{past.label} did not fail, and was followed by {execution.label}"
            elif self._is_recorded(past, execution):
                spent.append(past)
                states = [past.state_after]
                waited = execution.began - past.ended
                if node.failure == "retry after" and waited < RETRY_AFTER - 0.01 and self._has_steady_clock:
                    yield TRIES, f"{past.label} raised RetryAfter({RETRY_AFTER}), and waited {waited:.3f} s"
            else:
                states.append(past.state_after)
            if len(spent) > node.retries:
                yield TRIES, f"{execution.label} is try {len(spent) + 1}, with retries={node.retries}"
            if execution.place is not None and any(execution.place == each.place for each in spent):
                yield TRIES, f"{execution.label} was given the inner calls of a try that had failed"
            if execution.state_before not in states and not execution.is_told:
                yield STATE, f"{execution.label} found {node.keys} as {execution.state_before}, not {states}"

    def _waits(self, call: Call) -> Findings:
        assert call.outcome is not None
        node, value, log = call.node, call.outcome.value, self._log
        if isinstance(node, Ask):
            if value != answer_to(call.key) and not (value == NO_ANSWER and node.timeout is not None):
                yield RESULTS, f"{call.key} got the answer {value!r}"
        elif isinstance(node, Sleep):
            yield from self._due_time(call, node) if self._has_steady_clock else ()
        elif isinstance(node, Simple) and node.kind == "call":
            may_be_stopped = log.abort_asked_at is not None and value[0] != "completed"
            if value != ("completed", [answer_to(call.key)]) and not may_be_stopped:
                yield RESULTS, f"{call.key} got {value} from its subagent"
        elif isinstance(node, Simple) and node.kind == "now":
            is_possible = log.sent_ms <= value <= call.ended_ms
            if not is_possible and self._has_steady_clock:
                yield RESULTS, f"{call.key} read {value}, between {log.sent_ms} and {call.ended_ms}"

    def _due_time(self, call: Call, node: Sleep) -> Findings:
        if (early := self._log.due_ms[call.key] - call.ended_ms) > 2:
            yield DUE_TIMES, f"{call.key} woke {early} ms early"
        # It may also have had to wait for a run slot, for the disk, or for the ends ahead of it.
        if call.is_in_branch or self._settings.max_running < _PLENTY_OF_SLOTS or not self._has_prompt_commits:
            return
        sleeps = (each for each in self._log.sleeps if each.key == call.key)
        stored = next((each for each in sleeps if each.ended - each.began >= _COMMITTED_AFTER_SECONDS), call)
        late = call.ended_ms - max(stored.began_ms + round(node.seconds * 1000), call.began_ms)
        if late > _COMMITTED_AFTER_SECONDS * 1000:
            yield DUE_TIMES, f"{call.key} woke {late} ms late"

    def _items(self) -> Findings:
        items = self._log.items
        for key, ids in items.items():
            if len(ids) > 1:
                yield ITEMS, f"{key} was sent as {len(ids)} items"
        arrivals = {key: position for position, key in enumerate(items)}
        posts = [c for c in self._log.calls if isinstance(c.node, Simple) and c.node.kind == "post"]
        for call in posts:
            is_sent = call.outcome is not None and call.outcome.kind == "returned"
            if is_sent != (call.key in items) and (is_sent or call.run in self._standing):
                yield ITEMS, f"{call.key} ended as {call.outcome}, and the sink got {list(items)}"
            fact = call.run.facts.get((call.node.id, "ended as"))
            for later in posts if is_sent and fact else ():
                is_after = later.attempt is call.attempt and fact is not None and later.moment > fact.moment
                # A step that was cut short keeps its posts, however late its function runs again.
                is_after &= later.run is call.run or self._log.first_posts[later.key] is later
                if is_after and arrivals.get(later.key, len(items)) < arrivals.get(call.key, -1):
                    yield ITEMS, f"{later.key} was posted after {call.key}, and arrived before it"

    # The end of the turn

    def _settlement(self, settlement: Settlement) -> Findings:
        log, code = self._log, settlement.error.code if settlement.error else "completed"
        last = log.attempts[-1] if log.attempts else None
        if code == "timed_out":
            yield from self._timeout()
        if code == "aborted" and log.abort_asked_at is None:
            yield SETTLEMENT, "it is aborted, though nobody asked for that"
        if code in ("aborted", "timed_out"):
            if last is not None:
                yield from self._cleanup(last)
        elif code != "exhausted":
            if last is None or not self._explains(last, code, settlement):
                yield SETTLEMENT, f"its last attempt does not explain {settlement}"
                return
            self._standing.add(last)
            if log.notes not in (None, last.notes):
                yield SETTLEMENT, f"its notes are {log.notes}, and not {last.notes}"
            yield from self._joins(last, settlement)
        saved = last.state if last is not None and code == "completed" else {}
        if log.state not in (None, saved):
            yield STATE, f"it is {code}, and the next turn found {log.state}, not {saved}"
        if code == "completed":
            yield from self._shared_key(last, saved.get(SHARED_KEY, []))

    @staticmethod
    def _explains(last: Attempt, code: str, settlement: Settlement) -> bool:
        if code == "completed":
            return bool(settlement.result == last.result)
        return code == "raised" and last.error is not None and is_only(last.error, (StepFailed, Bug))

    def _joins(self, last: Attempt, settlement: Settlement) -> Findings:
        takes = [c for c in self._log.calls if c.run is last and c.node.id.startswith("take")]
        taken = [id for call in takes if call.outcome for id in call.outcome.value or ()]
        for id, guest in self._log.guests.items():
            if guest is not None and taken.count(id) != (guest.answered_by == settlement.submission_id):
                yield SETTLEMENT, f"it took {taken}, and there is {guest}"

    def _shared_key(self, last: Attempt | None, labels: list[str]) -> Findings:
        """It may also hold additions of steps that were cut short."""
        for call in self._log.calls:
            if (
                call.run is last
                and self._shares(call)
                and call.outcome
                and labels.count(call.outcome.value) != 1
            ):
                yield STATE, f"{call.outcome.value} added itself to a shared key, which holds {labels}"

    def _shares(self, call: Call) -> bool:
        return isinstance(call.node, Step) and call.node.shares

    def _cleanup(self, last: Attempt) -> Findings:
        log = self._log
        if log.costly_faults >= log.agent.max_attempts:
            return
        # Only an attempt that began after the abort or the timeout can have been the one for the cleanup.
        may_be_cleanup = last.number > 1 and last.began >= (log.abort_asked_at or 0)
        may_be_unseen = log.attempt_count is None or log.attempt_count > last.number
        if (may_be_cleanup or may_be_unseen) and log.costly_faults > last.costly_faults and not log.notes:
            return
        # A pause can fall between the cancellation and the handler's hearing of it, and use up the grace.
        told_at = max(last.untold_at, log.abort_asked_at or 0, 0 if self._faults["pause"] else last.heard_at)
        if last.ended - told_at >= self._settings.cancel_grace - 0.001:
            if log.notes is not None and log.notes != last.notes[: len(log.notes)]:
                yield CLEANUP, f"its notes are {log.notes}, which is not how {last.notes} begins"
        elif last.ending is None:
            yield CLEANUP, f"attempt {last.number} was cut short, and none followed to clean up"
        else:
            self._standing.add(last)
            if log.notes not in (None, last.notes):
                yield CLEANUP, f"its notes are {log.notes}, and not {last.notes}"

    def _timeout(self) -> Findings:
        log, faults, lease = self._log, self._faults, self._settings.lease
        if faults["clock_forward"]:
            return
        ran = sum(attempt.ended - attempt.began - attempt.parked_seconds for attempt in log.attempts)
        # A turn also runs, unseen by its handler, while it is being claimed, parked or found to be lost.
        unseen = _COMMITTED_AFTER_SECONDS + _LONGEST_FAULT_SECONDS * faults["slow_commit"]
        unseen += lease * (3 * faults["pause"] + faults["lost_attempt"])
        if ran + unseen + (lease if log.costly_faults else 0) < log.agent.timeout:
            yield TIMEOUT, f"it timed out after running for {ran:.3f} s of {log.agent.timeout:g}"
