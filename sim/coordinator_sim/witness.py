"""Remembers what clients and handlers were shown, and judges each new sight against the rest.

Like the audit, it shares no code with the ledger: it knows the public records and nothing else.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any, NamedTuple

import attrs
import trio

from coordinator import Entry, Receipt, ReplayMismatch, Settlement, Turn
from coordinator_storage.loops import Future, is_cancellation, on_trio

from .arguments import WatchedTurn
from .machine import Boot, Machine, current_boot, current_lane, is_alive
from .program import CHANGED_ARGUMENT, REPLAY_MISMATCH
from .recording import Recording
from .trace import ATTEMPT_ENDS, ATTEMPT_STARTS, PROCESS

Handler = Callable[[Turn], Awaitable[Any]]


class Request(NamedTuple):
    lane: str
    keywords: Mapping[str, Any]
    began: int


@attrs.frozen
class Admission:
    """`began` and `ended` place the call that got the receipt among all of the clients' calls."""

    session_key: str
    receipt: Receipt
    began: int
    ended: int
    is_delayed: bool


@attrs.define(eq=False)
class Attempt:
    submission_id: str
    number: int
    boot: Boot
    turn: Turn
    ending: str | None = None
    is_superseded: bool = False


class Ending(NamedTuple):
    outcome: str
    result: Any
    error_code: str | None
    answered_by: str | None


def _mismatch_behind(error: BaseException | None) -> ReplayMismatch | None:
    """A nursery may have put it in a group, and a framework may have raised its own error from it."""
    pending, seen = [error], set()
    while pending:
        if isinstance(error := pending.pop(), ReplayMismatch):
            return error
        if error is not None and id(error) not in seen:
            seen.add(id(error))
            pending += [error.__cause__, *(error.exceptions if isinstance(error, BaseExceptionGroup) else ())]
    return None


def _is_cancelled(attempt: Attempt) -> bool:
    """Say whether the caller was cancelled. On asyncio, code that caught that may have withdrawn it."""
    if on_trio():
        return trio.current_effective_deadline() <= trio.current_time()
    return bool(attempt.turn.cancel_reason)


class Witness:
    def __init__(self, machine: Machine, tolerated: Collection[str], recording: Recording | None) -> None:
        self.recording = recording
        """It is there when the run is to be compared with others."""
        self.admissions: dict[str, Admission] = {}
        self.endings: dict[str, Ending] = {}
        self.entries: dict[tuple[str, int], tuple[str, str]] = {}
        self.attempts: dict[str, list[Attempt]] = {}
        self.turns: defaultdict[str, list[str]] = defaultdict(list)
        """For each session, its submissions in the order in which their turns began."""
        self.last_raised: BaseException | None = None
        """What last came out of a handler."""
        self._machine = machine
        self._tolerated = tolerated
        self._by_key: dict[tuple[str, str], str] = {}
        self._offsets: dict[tuple[str, str], int] = {}
        self._latest: dict[str, Attempt] = {}
        self._moments = 0

    # Clients

    def requested(self, lane: str, keywords: Mapping[str, Any]) -> Request:
        self._moments += 1
        return Request(lane, keywords, self._moments)

    def answered(self, request: Request, answer: object) -> None:
        for position, item in enumerate(answer if isinstance(answer, list) else [answer]):
            if isinstance(item, Receipt) and request.lane != PROCESS:  # That of a retry has no key.
                keys = request.keywords.get("keys") or [request.keywords["key"]]
                self._saw_receipt(request, keys[position], item)
            elif isinstance(item, Settlement):
                code = item.error.code if item.error else None
                self._saw_ending(
                    item.submission_id, Ending(item.outcome, item.result, code, item.answered_by)
                )
            elif isinstance(item, Entry):
                self.saw_entry(item)

    def _saw_receipt(self, request: Request, key: str, receipt: Receipt) -> None:
        machine, id = self._machine, receipt.submission_id
        machine.clock.allow()
        machine.trace.add(request.lane, "receipt", id, "duplicate" if receipt.duplicate else "")
        self._moments += 1
        is_delayed = any(request.keywords.get(name) is not None for name in ("delay", "at"))
        admission = Admission(request.lane, receipt, request.began, self._moments, is_delayed)
        first = self.admissions.get(self._by_key.setdefault((request.lane, key), id), admission).receipt
        # A key may be forgotten after 30 days, and the wall clock may have been set back since.
        if abs(machine.now_ms() - first.accepted_at) > 29 * 86_400_000:
            self._by_key[request.lane, key] = id
        elif attrs.evolve(first, duplicate=receipt.duplicate) != receipt:
            machine.fail("one receipt for a key", f"key {key!r} got {first}, and later {receipt}")
        if (earlier := self.admissions.get(id)) is not None:
            # Of two calls with one key, either may have been the one that was admitted.
            admission = attrs.evolve(earlier, began=min(earlier.began, request.began))
        self.admissions[id] = admission

    def _saw_ending(self, id: str, ending: Ending) -> None:
        if id not in self.endings:
            lane = self.admissions[id].session_key if id in self.admissions else PROCESS
            self._machine.trace.add(lane, "settled", id, f"{ending.error_code or ending.outcome}")
        if self.endings.setdefault(id, ending) != ending:
            self._machine.fail("one outcome", f"{id} was {self.endings[id]}, and later {ending}")

    def saw_entry(self, entry: Entry) -> None:
        place, content = (entry.session_key, entry.offset), (entry.kind, entry.submission_id)
        if self.entries.setdefault(place, content) != content:
            self._machine.fail("history stands", f"{place} was {self.entries[place]}, and later {content}")
        if (
            entry.kind in ("input", "settlement")
            and self._offsets.setdefault(content, entry.offset) != place[1]
        ):
            self._machine.fail("once in the history", f"{content} is at {self._offsets[content]} and {place}")
        if entry.kind == "settlement":
            data = entry.data
            code = data["error"] and data["error"]["code"]
            self._saw_ending(
                entry.submission_id, Ending(data["outcome"], data["result"], code, data["answered_by"])
            )

    # Handlers

    def watching_steps(self, handler: Handler) -> Handler:
        """For the handler as its author wrote it, on either loop."""
        if self.recording is not None:
            handler = self.recording.watching(handler)
        if CHANGED_ARGUMENT in self._tolerated:
            return handler
        return lambda turn: handler(WatchedTurn(turn, self._saw_changed_argument))

    def watching(self, handler: Handler) -> Handler:
        async def watched(turn: Turn) -> Any:
            boot = current_boot.get()
            if boot is None or not boot.is_alive:
                await Future[None]().wait()
                return None
            lane = turn.session.key
            current_lane.set(lane)
            attempt = self._began(lane, Attempt(turn.submission_id, turn.attempt, boot, turn))
            try:
                result = await handler(turn)
            except BaseException as error:
                self._ended(lane, attempt, "cancelled" if is_cancellation(error) else "raised", error)
                raise
            self._ended(lane, attempt, "returned", None)
            return result

        return watched

    def _began(self, lane: str, attempt: Attempt) -> Attempt:
        machine, id = self._machine, attempt.submission_id
        machine.clock.allow()
        machine.trace.add(lane, ATTEMPT_STARTS, id, f"#{attempt.number}")
        earlier = self.attempts.setdefault(id, [])
        if id in self.endings:
            machine.fail("one outcome", f"{id} was {self.endings[id].outcome}, and then ran again")
        if earlier and earlier[-1].number >= attempt.number:
            machine.fail("nothing taken back", f"{id} began attempt {attempt.number} a second time")
        if not earlier:
            self.turns[lane].append(id)
        elif self.turns[lane][-1] != id:
            machine.fail(
                "order", f"{id} ran again after {self.turns[lane][-1]}, which is behind it, had begun"
            )
        earlier.append(attempt)
        if before := self._latest.get(lane):
            before.is_superseded = True
            if before.boot.is_alive and before.ending is None and before.turn.cancel_reason is None:
                machine.fail("no overlap", f"{id} began while {before.submission_id} was still live")
        self._latest[lane] = attempt
        return attempt

    def _ended(self, lane: str, attempt: Attempt, ending: str, error: BaseException | None) -> None:
        if not is_alive() or isinstance(error, GeneratorExit):
            return
        attempt.ending, self.last_raised = ending, error
        cause = f" {type(error).__name__}" if ending == "raised" else ""
        what = "stale attempt ends" if attempt.is_superseded else ATTEMPT_ENDS
        self._machine.trace.add(lane, what, attempt.submission_id, f"#{attempt.number} {ending}{cause}")
        if attempt.is_superseded and not _is_cancelled(attempt):
            self._machine.fail(
                "no overlap",
                f"in {lane} an attempt began while that at {attempt.submission_id} ran on, never cancelled",
            )
        if error is not None and on_trio() and "no running event loop" in repr(error):
            self._machine.fail(
                "wrong loop", f'a handler in {lane} uses asyncio; set handlers="asyncio"', error
            )
        # The error of a cancelled attempt does not decide its turn's outcome.
        if attempt.turn.cancel_reason is None and (mismatch := _mismatch_behind(error)):
            self.saw_mismatch(f"the turn of {attempt.submission_id} in {lane}", mismatch, error)

    def saw_mismatch(self, turn: str, mismatch: ReplayMismatch, error: BaseException | None) -> None:
        self._blame_handler(
            REPLAY_MISMATCH,
            f"{turn} died of ReplayMismatch: {mismatch}. "
            "Every attempt must make the same calls: read the clock, randomness and anything else "
            "that can change inside a step, and pass on that step's result",
            error,
        )

    def _saw_changed_argument(self, step: str, argument: str) -> None:
        if is_alive():
            self._blame_handler(
                CHANGED_ARGUMENT,
                f"argument {argument} of step {step!r} was changed in place while the step ran. "
                "A replay skips the step, and so loses the change: have the step return the new value, "
                "or pass it a copy",
            )

    def _blame_handler(self, check: str, message: str, cause: BaseException | None = None) -> None:
        if check not in self._tolerated:
            self._machine.fail(check, f'{message}. To allow this, set tolerate=["{check}"].', cause)
