"""One attempt's calls: those that earlier attempts recorded, and those in flight.

It gives each call its record by the rules of `frames.py`, and notes in each row what a replay will need.
The actor parks a turn whose innermost calls are all waits, so those are counted too.
"""

import logging
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from coordinator_storage.errors import ReplayMismatch
from coordinator_storage.turns.calls import WAITS, CallKind, CallRow, call_id
from coordinator_storage.values import Json, digest

from .frames import Activity, Call, Frame, Uses

logger = logging.getLogger("coordinator")


class Replay:
    """`clock` is monotonic. `records` are the outlines of what is stored, or `None` in a first attempt.

    With `reuses`, and in a retry, a changed call keeps its record unless that may be another task's.
    """

    def __init__(
        self,
        submission_id: str,
        session_key: str,
        records: Iterable[CallRow] | None,
        clock: Callable[[], float],
        *,
        reuses: bool = False,
        is_retry: bool = False,
    ) -> None:
        self.is_live = records is None
        """Whether the handler has got past what it did before, and so can be cancelled where it stands."""
        self.has_met_unfinished = False
        self.active_calls = 0
        """The activities that have no other inside them."""
        self.has_overlapped = False
        self.journal_uses = 0
        """How many of the handler's tasks are waiting for a read or a write of ours."""
        self.progress = 0
        """It rises whenever the handler is seen to move. `last_active_at` is when a call began or ended."""
        self.last_active_at = clock()
        self.cancellation: CallRow | None = None
        """Where an abort or a timeout reached the handler."""
        self.once_steps: dict[str, str] = {}
        """By key, the id of the call under which each nested `once` step began."""
        self.own_timer_seconds = 0.0
        """How long the handler may need to cancel again the calls that it cancelled."""
        self._submission_id = submission_id
        self._session_key = session_key
        self._clock = clock
        self._reuses = reuses or is_retry
        self._is_retry = is_retry
        self._places: dict[str, dict[str, Uses]] = {}
        self._frames: dict[str, Frame] = {}
        self._calls: dict[str, Call] = {}
        self._outlines: dict[str, CallRow] = {}
        self._around_once: dict[Uses, list[int]] = {}
        """In a retry, the uses whose records have a `once` step's inside."""
        if records is not None:
            self._index(records)
        if is_retry:
            self._find_steps_around_once()
        self.root = self.open_frame(None)

    def _index(self, records: Iterable[CallRow]) -> None:
        for use, record in sorted(((record.use, record) for record in records), key=lambda pair: pair[0]):
            if record.kind == "cancel":
                self.cancellation = record
                continue
            uses = self._places.setdefault(record.place, {}).setdefault(record.name, Uses())
            if record.status == "replaced":
                uses.claim(use)
                continue
            uses.add(use, record)
            self._outlines[record.call_id] = record
            if record.status == "cancelled":
                self.own_timer_seconds = max(self.own_timer_seconds, (record.elapsed_ms or 0) / 1000)
            if record.once_key is not None:
                self.once_steps[record.once_key] = record.call_id

    def _find_steps_around_once(self) -> None:
        around = {place for id in self.once_steps.values() for place in self._outlines[id].places_around}
        for step in self._outlines.values():
            if step.path in around:
                self._around_once.setdefault(self._places[step.place][step.name], []).append(step.use)

    # Frames

    def open_frame(self, step: Call | None, spent: dict[str, int] | None = None) -> Frame:
        """Begin the handler, or a try of `step`. `spent` are the uses of the tries before it."""
        if step is None:
            frame = Frame(None, self._places.pop("", {}), self._clock())
        else:
            uses = self._places.setdefault(step.row.path, {})
            frame = self._frames[step.row.path] = Frame(step, uses, self._clock())
        for name, use in spent.items() if spent else ():
            frame.uses.setdefault(name, Uses()).skip_to(use)
        if self._outlines or self.cancellation:
            marks = [self.cancellation] if self.cancellation and not step else []
            frame.recall([*frame.unclaimed(), *marks])
        return frame

    @staticmethod
    def spent_in(frame: Frame) -> dict[str, int]:
        return {name: uses.highest for name, uses in frame.uses.items()}

    # Activity

    def count_journal_uses(self, change: int) -> None:
        self.journal_uses += change
        self.progress += 1

    def note_unfinished(self) -> None:
        self.has_met_unfinished = True

    def note_caught_up(self) -> None:
        self.is_live = True

    def enter(self, activity: Activity) -> None:
        self.active_calls += activity.enter()

    def leave(self, activity: Activity) -> None:
        self.has_overlapped |= self.active_calls > 1
        self.active_calls += activity.leave()

    # Calls

    def begin(
        self, frame: Frame, kind: CallKind, name: str, digest: str, *, branch: object, unseen: object
    ) -> Call:
        call = frame.begin(kind, name, digest, branch, unseen)
        self.enter(call)
        self.progress, self.last_active_at = self.progress + 1, self._clock()
        return call

    def end(self, call: Call) -> None:
        frame = call.frame
        frame.end(call)
        if (row := getattr(call, "row", None)) is not None:
            frame.remove(row.call_id)
            del self._calls[row.call_id]
            self._frames.pop(row.path, None)
            if not call.inner:
                self._places.pop(row.path, None)
        self.leave(call)
        self.progress, self.last_active_at = self.progress + 1, self._clock()

    def note_once(self, call: Call) -> None:
        """A `once` step inside another is about to begin."""
        call.row.once_key = call.once_key
        self.once_steps[call.row.once_key] = call.row.call_id

    def is_in_flight(self, call_id: str) -> bool:
        return call_id in self._calls

    def steps_in_flight(self) -> Iterator[CallRow]:
        return (call.row for call in self._calls.values() if call.kind == "step")

    # Identity

    def claim_own(self, call: Call) -> bool:
        """Give the call its own record, or else the next use if that has none. Say whether it has either."""
        uses = call.uses
        use = uses.matching(call.kind, call.digest) if uses.records else None
        if call.kind == "sleep" and not uses.is_shared and use != uses.lowest:
            use = None  # Its seconds may be computed, and equal those of a later one by chance.
        if use is None and uses.lowest in uses.records:
            return False
        self._claim(call, use or uses.lowest)
        return True

    def may_be_anothers(self, call: Call) -> bool:
        """Say whether the call's rival may belong to another task.

        In a retry it always may if the call is a branch's. The failure may have stopped that branch before
        it got here, and no record tells: cleanup after a plain `raise` looks like a handler that went on.
        """
        return (self._is_retry and call.serial is None) or call.frame.may_be_anothers(call)

    def claim_changed(
        self, call: Call, once: bool, due_at: int | None, in_format_1: Callable[[], Json] | None
    ) -> CallRow | None:
        """For a call that has a rival. Returns the rival if that is a question which must be set aside."""
        may_be_anothers = self.may_be_anothers(call)
        if may_be_anothers and not once and call.kind != "sleep":
            self._check_no_once_inside(call)
            # Behind a semaphore, the rival's own call may not begin until this one has ended.
            call.frame.pass_over(call.name)
            self._claim(call, call.uses.first_free())
            return None
        uses, use = call.uses, call.uses.lowest
        if due_at is not None and uses.is_shared:  # A sleep takes the record that is due nearest to it.
            use = min(uses.records, key=lambda use: abs((uses.records[use].due_at or 0) - due_at))
        rival = uses.records[use]
        self._claim(call, use)
        if rival.status == "running" and not (once and may_be_anothers and self._has_results_inside(rival)):
            if rival.kind != call.kind:
                call.start_over()
        elif rival.kind != call.kind:
            raise ReplayMismatch(
                f"{rival.in_words} was a {rival.kind} in an earlier attempt, and is now a {call.kind}"
            )
        elif call.kind == "ask" and self._reuses:
            logger.warning("question %s of submission %r has changed, and is asked again", *_names(rival))
            call.frame.remove(rival.call_id)
            del self._calls[rival.call_id]
            self._claim(call, uses.first_free())
            return rival
        elif in_format_1 is not None and rival.digest == digest(in_format_1()):
            pass
        elif once and may_be_anothers:
            raise ReplayMismatch(
                f"{rival.in_words} had other arguments in an earlier attempt, and may be another task's "
                "call; give each concurrent step with once=True a name of its own, and keep its arguments"
            )
        elif call.kind != "sleep" and (call.kind != "step" or rival.status not in ("waiting", "expired")):
            self._accept_change(
                rival, "%s of submission %r has other arguments now; its first result is used"
            )
        return None

    def _check_no_once_inside(self, call: Call) -> None:
        """A step that runs under a new path finds none of its old records, and would repeat them all.

        But where several tasks use the name, a rival is most likely that of one which has yet to come.
        """
        uses = [] if call.uses.is_shared else self._around_once.get(call.uses, [])
        while uses:
            if rival := call.uses.records.get(uses[-1]):
                raise ReplayMismatch(
                    f"{rival.in_words} has a step with once=True inside, and may be this call with other "
                    "arguments; give each such concurrent step a name of its own, and keep its arguments"
                )
            uses.pop()

    def _has_results_inside(self, step: CallRow) -> bool:
        inner = (it for uses in self._places.get(step.path, {}).values() for it in uses.records.values())
        return any(it.status != "running" or self._has_results_inside(it) for it in inner)

    def check_finished(self, frame: Frame) -> None:
        """The frame's code has returned."""
        if (record := frame.left_behind()) is not None:
            self._accept_change(record, "%s of submission %r was made again with other arguments")

    def _accept_change(self, record: CallRow, warning: str) -> None:
        if not self._reuses:
            raise ReplayMismatch(
                f"{record.in_words} had other arguments in an earlier attempt; compute them from the "
                "message or inside a step, or if a deploy changed them, let its result stand with "
                'Agent(..., on_change="reuse")'
            )
        logger.warning(warning, *_names(record))

    def _claim(self, call: Call, use: int) -> None:
        call.claim(use, self._submission_id, self._session_key)
        self._calls[call.row.call_id] = call

    # Recording

    def stamp(self, row: CallRow, next_position: Callable[[], int]) -> list[CallRow]:
        """Note where a row of a call in flight falls, and return all that must be stored with it.

        The path of a call inside a step holds the step's use. So the step gets a row by then, or a replay
        could give that use to another step, along with this call's result.
        """
        call = self._calls[row.call_id]
        rows = []
        for each in call.lineage():
            if each is call or not (each.is_stored or each.is_over):
                rows.append(row if each is call else replace(each.row, status="running"))
                self._measure(each.frame, rows[-1])
                each.stamp(rows[-1])
        frame = call.frame
        if call.has_lost_again(row):
            if row.position is not None:
                row.make_late()
        elif row.has_ended:
            if frame.is_concurrent or row.kind in WAITS:
                row.position = next_position()
            frame.put_last(row)  # The frame may become concurrent before this is handed back.
        return rows

    def _measure(self, frame: Frame, row: CallRow) -> None:
        row.elapsed_ms = round((self._clock() - frame.began_at) * 1000)
        if frame.is_concurrent:
            row.calls_begun = max(frame.begun, row.calls_begun or 0)

    def note_end(self, wait: CallRow) -> None:
        """A wait has ended before the handler has come back to it."""
        if (outline := self._outlines.get(wait.call_id)) is not None:
            outline.status, outline.position, outline.calls_begun = (
                wait.status,
                wait.position,
                wait.calls_begun,
            )
            frame = self._frames.get(wait.place) if wait.place else self.root
            if frame is not None and frame.is_concurrent and outline.has_ended:
                frame.follow([outline])

    def mark_cancellation(self, reason: str) -> CallRow | None:
        """The handler is being cancelled. Returns the row that says where, if one is needed."""
        self.is_live = True
        if self.cancellation is not None:
            return None
        self.root.become_concurrent()  # What ends from now on must be replayed after the cancellation.
        path = f"{reason}#0"
        id = call_id(self._submission_id, path)
        self.cancellation = CallRow(self._submission_id, id, self._session_key, path, "cancel", "")
        self._measure(self.root, self.cancellation)
        # It comes straight after the last end that the handler has seen, and so ahead of any on their way.
        self.cancellation.position = self.root.last_position
        return self.cancellation


def _names(record: CallRow) -> tuple[str, str]:
    return record.in_words, record.submission_id
