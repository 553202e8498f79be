"""The calls of one frame: which record is whose, and the order in which they end.

A handler runs again from the top, and must not be able to tell. Two rules make that so.

*Identity.* A call is made in a *frame*: the handler, or one try of a step. Its path is the frame's, its
name, and a use of that name which no other call there has. But the order in which concurrent calls
begin means nothing, since trio shuffles tasks. So a replayed call takes the first record that has its
name and its arguments, whichever use that is. If there is none, and the next use has a record with
other arguments, that *rival* shows that the handler has changed, unless it may belong to another branch
that has yet to come: one that waits for a lock which this one holds, say.

*Order.* Where one task makes all of a frame's calls, their order is the code's. Once another task has
made one, the frame is *concurrent*, and which call ends first may decide what the handler does. Then
each end gets a position, and results are handed back by position, in the first attempt as in the rest.
Each also notes how many calls had begun, because the winner of a race must not return before the loser
has entered the `try` block that its cancellation is about to leave.

Rows of format 1 have no position, so each goes first as soon as it is asked for. A retry may never ask
for an end that came after the failure, so such a *late* end takes its position only once it does.
"""

from bisect import bisect_right
from collections import OrderedDict, deque
from collections.abc import Container, Iterable, Iterator
from heapq import heappop, heappush

import attrs

from coordinator_storage.errors import ReplayMismatch
from coordinator_storage.turns.calls import CallKind, CallRow, call_id, derive_id


class Uses:
    """The uses of one name in one place, over all tries."""

    __slots__ = (
        *("_by_digest", "_claimed", "_free", "branch"),
        *("highest", "in_flight", "is_shared", "lowest", "records"),
    )

    def __init__(self) -> None:
        self.records: dict[int, CallRow] = {}
        """What earlier attempts left, and no call of this one has taken."""
        self.lowest = self._free = 1
        """The lowest use that is not taken, and the lowest that may have no record either."""
        self.highest = 0
        self.in_flight = 0
        self.is_shared = False
        """Whether several tasks use the name. `branch` is the last to do so, if not the frame's own."""
        self.branch: object = None
        self._claimed: dict[int, None] = {}
        self._by_digest: dict[tuple[str, str], deque[int]] = {}

    def add(self, use: int, record: CallRow) -> None:
        """Add them in the order of their uses."""
        self.records[use] = record
        self._by_digest.setdefault((record.kind, record.digest), deque()).append(use)
        self.is_shared |= record.is_shared == 1

    def begin(self, branch: object) -> None:
        self.is_shared |= self.in_flight > 0 or (branch is not None and self.branch not in (None, branch))
        self.in_flight += 1
        self.branch = self.branch if branch is None else branch

    def end(self) -> None:
        self.in_flight -= 1

    def matching(self, kind: str, digest: str) -> int | None:
        uses = self._by_digest.get((kind, digest))
        while uses and uses[0] not in self.records:
            uses.popleft()
        return uses[0] if uses else None

    def first_free(self) -> int:
        self._free = max(self._free, self.lowest)
        while self._free in self.records or self._free in self._claimed:
            self._free += 1
        return self._free

    def claim(self, use: int) -> CallRow | None:
        if use == self.lowest:
            self.lowest += 1
        else:
            self._claimed[use] = None
        self.highest = max(self.highest, use)
        self._advance()
        return self.records.pop(use, None)

    def skip_to(self, use: int) -> None:
        """Leave this use and all before it to the tries that are over."""
        for old in range(self.lowest, use + 1):
            self.records.pop(old, None)
            self._claimed.pop(old, None)
        self.lowest, self.highest = max(self.lowest, use + 1), max(self.highest, use)
        self._advance()

    def _advance(self) -> None:
        while self.lowest in self._claimed:
            del self._claimed[self.lowest]
            self.lowest += 1


@attrs.define(eq=False)
class Activity:
    """Something that the handler is waiting for, inside the step `outer` if there is one."""

    outer: "Call | None"
    inner: int = attrs.field(default=0, init=False)
    is_over: bool = attrs.field(default=False, init=False)

    def enter(self) -> bool:
        """Say whether it adds to the activities with no other inside them, or takes its step's place."""
        if (outer := self.outer) is None:
            return True
        outer.inner += 1
        return outer.is_over or outer.inner > 1

    def leave(self) -> int:
        """Return the change in the number of activities with no other inside them."""
        self.is_over = True
        if (outer := self.outer) is None:
            return -(not self.inner)
        outer.inner -= 1
        return (not (outer.inner or outer.is_over)) - (not self.inner)


@attrs.define(eq=False)
class Call(Activity):
    frame: "Frame"
    kind: CallKind
    name: str
    digest: str
    uses: Uses
    serial: int | None
    """It counts the calls of its frame that have its name. In a branch their order means nothing."""
    ordinal: int = attrs.field(default=0, init=False)
    """It tells apart those that have its name and its arguments. It goes with the call's record."""
    row: CallRow = attrs.field(init=False, repr=False)
    earlier: CallRow | None = None
    """The outline of the record that an earlier attempt left."""
    is_stored: bool = False
    has_started: bool = False

    def claim(self, use: int, submission_id: str, session_key: str) -> None:
        """Take that use of its name, with its record if it has one."""
        path = f"{self.outer.row.path}/" if self.outer else ""
        path += f"{self.name.replace('%', '%25').replace('/', '%2F')}#{use}"
        id = call_id(submission_id, path)
        self.row = CallRow(submission_id, id, session_key, path, self.kind, self.digest, 0, "running")
        self.earlier = self.uses.claim(use)
        self.is_stored = self.earlier is not None
        self.ordinal = self.frame.ordinal_for(self)
        self.frame.place(self.earlier)

    def adopt(self, stored: CallRow) -> None:
        """Go on from its row as the session has it. What is yet to run takes its present arguments."""
        self.row = stored
        if stored.status == "running" or (self.kind == "step" and not stored.has_ended):
            stored.digest = self.digest

    def start_over(self) -> None:
        """Run as if no earlier attempt had left a record."""
        self.row.status, self.row.state, self.row.position, self.earlier = "running", None, None, None

    def stamp(self, row: CallRow) -> None:
        """`row` is its own, about to be stored."""
        row.is_shared = 1 if self.uses.is_shared else 0 if self.serial is None else None
        row.ordinal, self.is_stored = self.ordinal, True

    def start(self) -> None:
        self.has_started = True
        if self.row.is_late:
            self.row.position = self.row.calls_begun = None

    def note_cancellation(self) -> None:
        """A late call goes back to its old place, unless it has lost to an end that the retry made."""
        if (earlier := self.earlier) is None or not earlier.is_late or self.has_started:
            return
        if self.frame.follows_own_end and not earlier.has_ended:
            self.start()
        else:
            self.frame.place_late(earlier)

    def has_lost_again(self, end: CallRow) -> bool:
        """Say whether a retry reopened it, and it was cancelled before it could start.

        Then its end keeps the position that it had, if any. A new one would come after the other inherited
        ends, which the handler cannot ask for until it has left this race. Reopening clears `elapsed_ms`.
        """
        if (earlier := self.earlier) is None or end.status != "cancelled":
            return False
        return not earlier.has_ended and earlier.elapsed_ms is None and not self.has_started

    @property
    def once_key(self) -> str:
        """The same in every try of the steps around it, even one that gives those other arguments."""
        parts = [self.name, self.digest, str(self.ordinal)]
        for step in self.outer.lineage() if self.outer else ():
            parts += step.name, str(step.serial or f"{step.digest} {step.ordinal}")
        return derive_id(*parts)

    @property
    def key(self) -> str:
        """Like `once_key`. But the handler's own call keeps it even if a deploy changes its arguments."""
        return self.once_key if self.outer or not self.serial else derive_id(self.name, str(self.serial))

    def lineage(self) -> Iterator["Call"]:
        call: Call | None = self
        while call is not None:
            yield call
            call = call.outer


def _last_lone_call(records: list[CallRow]) -> int:
    """How many calls of a place had begun when its own task last stored one with no other in flight."""
    calls = [it for it in records if it.kind != "cancel"]
    begun = sorted(it.calls_begun or 0 for it in calls)
    own = (it.calls_begun or 0 for it in calls if it.is_shared is None)
    return max((count for count in own if bisect_right(begun, count) >= count), default=0)


class Frame:
    """The handler, or one try of `step`."""

    __slots__ = (
        *("step", "uses", "began_at", "begun", "is_concurrent", "order", "last_position", "_late"),
        *("_recorded", "_counts", "_in_flight", "_passed_over", "_own_until", "_reading", "_ordinals"),
        *("_has_new_calls", "has_branches", "follows_own_end"),
    )

    def __init__(self, step: Call | None, uses: dict[str, Uses], began_at: float) -> None:
        self.step = step
        self.uses = uses
        self.began_at = began_at
        self.begun = 0
        self.is_concurrent = self.has_branches = False
        self.order: OrderedDict[str, CallRow] = OrderedDict()
        """The ends that are not yet handed back. Those of earlier attempts come first, unless late."""
        self.last_position = 0
        """The highest that was handed back."""
        self.follows_own_end = False
        """Whether the last that was handed back is this turn's, and not inherited."""
        self._late: list[tuple[int, str]] = []
        """A heap of the late ends in `order`, by position. It may also hold some that have left."""
        self._recorded: dict[str, None] = {}
        self._counts: dict[tuple[str, str | None], int] = {}
        self._in_flight: dict[tuple[str, str], tuple[object, int]] = {}
        self._passed_over: dict[str, None] = {}
        self._own_until = 0
        self._has_new_calls = False
        self._ordinals: Container[tuple[str, str, int | None]] = ()
        self._reading = (-1, 0)

    def unclaimed(self) -> Iterator[CallRow]:
        return (record for uses in self.uses.values() for record in uses.records.values())

    def recall(self, records: list[CallRow]) -> None:
        """Take in what earlier attempts recorded here."""
        self._ordinals = {(record.name, record.digest, record.ordinal) for record in records}
        self.is_concurrent = any(record.calls_begun is not None for record in records)
        if self.is_concurrent:
            self.follow(it for it in records if it.position is not None and it.has_ended and not it.is_late)
            self._own_until = _last_lone_call(records)

    def begin(self, kind: CallKind, name: str, digest: str, branch: object, unseen: object) -> Call:
        """`branch` is the caller's task, unless that is the frame's own.

        `unseen` is all that the call depends on and its digest leaves out, such as a step's function.
        """
        first, count = self._in_flight.get((name, digest), (unseen, 0))
        if first != unseen:
            raise ReplayMismatch(
                f"{name!r} is in flight twice with the same JSON arguments, so a replay could mix them up; "
                "name each apart, or pass what differs as an argument"
            )
        self._in_flight[name, digest] = first, count + 1
        self.begun += 1
        uses = self.uses.get(name) or self.uses.setdefault(name, Uses())
        uses.begin(branch)
        serial = None
        if branch is None:
            serial = self._counts[name, None] = self._counts.get((name, None), 0) + 1
        else:
            self.is_concurrent = self.has_branches = True
        return Call(self.step, self, kind, name, digest, uses, serial)

    def end(self, call: Call) -> None:
        first, count = self._in_flight.pop((call.name, call.digest))
        if count > 1:
            self._in_flight[call.name, call.digest] = first, count - 1
        call.uses.end()

    def pass_over(self, name: str) -> None:
        """A call was taken for a new one, although that name has records left."""
        self._passed_over[name] = None

    def ordinal_for(self, call: Call) -> int:
        """Any of several identical calls may have been cut short. It gets the ordinal that is left."""
        earlier, kind = call.earlier, (call.name, call.digest)
        if earlier is not None and earlier.ordinal and earlier.digest == call.digest:
            return earlier.ordinal
        ordinal = self._counts.get(kind, 0) + 1
        while (*kind, ordinal) in self._ordinals:
            ordinal += 1
        self._counts[kind] = ordinal
        return ordinal

    def may_be_anothers(self, call: Call) -> bool:
        """Say whether the call's rival may belong to another task.

        It may if one of the two is a branch's and the other is not, since the frame's own task can work
        beside its branches. Rows of format 1 do not tell, and have no ordinal.

        Even if one branch alone had used the name, others may have been about to. That is ruled out once
        the frame's own task has gone on to a later call with none in flight beside it, as it does when its
        branches are done. Otherwise `on_change="reuse"` could keep no step of a branch.
        """
        rival = call.uses.records[call.uses.lowest]
        was_in_branch, is_in_branch = rival.is_shared == 0, call.serial is None
        if call.uses.is_shared or (rival.ordinal is not None and was_in_branch != is_in_branch):
            return True
        return was_in_branch and not 0 < (rival.calls_begun or 0) < self._own_until

    def read_clock(self, call: Call, now: int) -> int:
        """Branches that ask together get one reading, so it does not matter which of them gets which."""
        if call.uses.in_flight == 1 or self._reading[0] != self.last_position:
            self._reading = self.last_position, now
        return self._reading[1]

    # Order

    def follow(self, records: Iterable[CallRow]) -> None:
        """Hand back these ends of earlier attempts, before any other."""
        for record in sorted(records, key=lambda record: (record.position or 0, record.kind == "cancel")):
            self.order[record.call_id] = record
            self._recorded[record.call_id] = None

    def put_last(self, end: CallRow) -> None:
        self.remove(end.call_id)
        self.order[end.call_id] = end

    def place(self, record: CallRow | None) -> None:
        """Give an end that was just asked for its place in the order, if it has none."""
        if record is None:
            self._has_new_calls = True
        elif not record.has_ended or record.call_id in self.order or record.status == "cancelled":
            return
        elif record.is_late:
            self.place_late(record)
        else:  # It came before the frame was concurrent, and so before all the others.
            self.order[record.call_id] = record
            self.order.move_to_end(record.call_id, last=False)

    def place_late(self, record: CallRow) -> None:
        self.order[record.call_id] = record
        heappush(self._late, (record.position or 0, record.call_id))

    def next_late_end(self) -> CallRow | None:
        while self._late and self._late[0][1] not in self.order:
            heappop(self._late)
        return self.order[self._late[0][1]] if self._late else None

    @property
    def is_catching_up(self) -> bool:
        return bool(self._recorded)

    def next_end(self) -> CallRow | None:
        first, late = next(iter(self.order.values()), None), self.next_late_end()
        return late if first and late and (late.position or 0) <= (first.position or 0) else first

    def is_due(self, end: CallRow) -> bool:
        return end.call_id not in self._recorded or self.begun >= (end.calls_begun or 0)

    def may_have_gone_past(self, end: CallRow) -> bool:
        """Say whether a call that has no record may have been made in place of this one.

        Most new calls say nothing of a branch's end, since another branch may only have run ahead.
        """
        return bool(self._passed_over) or (self._has_new_calls and end.is_shared is None)

    def is_past_cancellation(self, name: str, digest: str, branch: object) -> bool:
        """Say whether a call that is about to begin is one that the recorded cancellation forestalled.

        A replay can run past the await where that struck. If the call began, it would take the place of a
        call of the cleanup, and with it that one's record or its idempotency key.

        The count of calls is no proof, since a branch may have run ahead. So a record can show otherwise: one
        from before the cancellation, one that was cancelled, or a branch's own, as on asyncio it hears later.
        """
        end = self.next_end() if self._recorded else None
        if end is None or end.kind != "cancel" or not self.is_due(end):
            return False
        return not any(
            (record.calls_begun or 0) <= (end.calls_begun or 0)  # Or late, and so of an earlier turn.
            or record.status == "cancelled"
            or (branch is not None and record.digest == digest)
            for record in (self.uses[name].records.values() if name in self.uses else ())
        )

    def hand_back(self, end: CallRow, is_inherited: bool) -> None:
        self.follows_own_end = not is_inherited
        self.remove(end.call_id)
        self.note_position(end)

    def note_position(self, end: CallRow) -> None:
        self.last_position = max(self.last_position, end.position or 0)

    def become_concurrent(self) -> None:
        self.is_concurrent = True

    def remove(self, call_id: str) -> None:
        self.order.pop(call_id, None)
        self._recorded.pop(call_id, None)

    def stop_following(self) -> None:
        """The handler no longer makes the calls that it made, so their order cannot be kept."""
        for recorded in list(self._recorded):
            self.remove(recorded)

    def make_late(self, below: int) -> list[CallRow]:
        """Stop waiting for the recorded ends below that position, and return them."""
        recorded = (self.order[call_id] for call_id in self._recorded)
        ends = [end for end in recorded if (end.position or 0) < below and end.kind != "cancel"]
        for end in ends:
            self.remove(end.call_id)
            end.make_late()
            if end.use not in self.uses[end.name].records:  # It has been asked for.
                self.place(end)
        return ends

    def left_behind(self) -> CallRow | None:
        """Once the frame's code has returned: a finished call that turns out to have had other arguments."""
        if not self._passed_over:
            return None
        records = (record for name in self._passed_over for record in self.uses[name].records.values())
        return next((record for record in records if record.status not in ("running", "cancelled")), None)
