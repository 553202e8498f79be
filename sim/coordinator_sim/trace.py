"""What happened in a run, in order: for its digest, for people, and for Perfetto."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from .clock import Clock

PROCESS = "process"
"""The lane of the events that belong to no session."""

ATTEMPT_STARTS, ATTEMPT_ENDS, PROCESS_ENDS = "attempt starts", "attempt ends", "process ends"
OPENS = "coordinator opens"


class Event(NamedTuple):
    seconds: float
    life: int
    """Which boot of the process it happened in, from 1."""
    lane: str
    what: str
    subject: str
    detail: str


class Trace:
    def __init__(self, clock: Clock) -> None:
        self.boot = 0
        self.events: list[Event] = []
        self.faults: Counter[str] = Counter()
        self.branches: Counter[str] = Counter()
        self.is_open = True
        self._clock = clock

    def add(self, lane: str, what: str, subject: str = "", detail: str = "") -> None:
        if self.is_open:
            self.events.append(Event(self._clock.now, self.boot, lane, what, subject, detail))

    def fault(self, kind: str, detail: str = "", lane: str = PROCESS) -> None:
        self.faults[kind] += 1
        self.add(lane, f"FAULT {kind}", "", detail)

    def digest(self) -> str:
        text = "\n".join(
            f"{seconds:.6f} {lane} {what} {subject} {detail}"
            for seconds, _, lane, what, subject, detail in self.events
        )
        return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def printable(text: str) -> str:
    """Labels and session ids are the user's, and must not steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def timeline(events: Sequence[Event], *, last: int | None = None, lanes: int | None = None) -> str:
    """The `last` events of each of the `lanes` most recent sessions, with the faults that fell among them."""
    by_lane: dict[str, list[int]] = {}
    for position, event in enumerate(events):
        by_lane[event.lane] = by_lane.pop(event.lane, [])
        by_lane[event.lane].append(position)
    process = by_lane.pop(PROCESS, [])
    faults = [position for position in process if events[position].what.startswith("FAULT")]
    blocks = [_block(PROCESS, events, process[-(last or 0) :])]
    for lane, positions in list(by_lane.items())[-(lanes or 0) :]:
        shown = positions[-(last or 0) :]
        blocks.append(_block(lane, events, sorted(shown + [p for p in faults if shown[0] < p < shown[-1]])))
    return "\n\n".join(blocks)


def _block(lane: str, events: Sequence[Event], positions: list[int]) -> str:
    lines = [lane]
    for seconds, boot, _, what, subject, detail in (events[position] for position in positions):
        words = " ".join(filter(None, (what, subject[-8:], detail)))
        lines.append(f"  {seconds:10.4f} s  boot {boot:<2} {words:.200}")
    return "\n".join(map(printable, lines))


def chrome_trace(events: Sequence[Event]) -> dict[str, Any]:
    """The events in the Chrome trace format: a track for each session, and a span for each attempt."""
    tracks = {lane: number for number, lane in enumerate(dict.fromkeys(e.lane for e in events), 1)}
    records: list[dict[str, Any]] = [
        {"ph": "M", "pid": 1, "tid": number, "name": "thread_name", "args": {"name": lane}}
        for lane, number in tracks.items()
    ]
    running: dict[str, dict[str, Any]] = {}
    for event in events:
        now = round(event.seconds * 1e6)
        details = {"boot": event.life, "subject": event.subject, "detail": event.detail}
        record = {"pid": 1, "tid": tracks[event.lane], "ts": now, "name": event.what, "args": details}
        records.append({**record, "ph": "i", "s": "g" if event.what.startswith("FAULT") else "t"})
        if event.what == PROCESS_ENDS:
            ending = list(running)
        else:
            ending = [event.lane] if event.what in (ATTEMPT_STARTS, ATTEMPT_ENDS) else []
        for lane in ending:
            if span := running.pop(lane, None):
                span["dur"] = now - span["ts"]
        if event.what == ATTEMPT_STARTS:
            running[event.lane] = {**record, "ph": "X", "dur": 0, "name": f"attempt {event.detail}"}
            records.append(running[event.lane])
    return {"traceEvents": records, "displayTimeUnit": "ms"}
