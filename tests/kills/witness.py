"""All that the daemons have said, kept outside them, and the checks that hold for every story.

A daemon reports a thing only once the coordinator has shown it, so none of it may be taken back. The
reverse does not hold: a kill can fall between a commit and its report.
"""

import json
import re
from collections import Counter, defaultdict
from itertools import groupby
from typing import Any, NamedTuple

AT_LEAST_ONCE, AT_MOST_ONCE = "at least once", "at most once"
ACROSS_A_KILL = " across a kill"
INTERRUPTED = "interrupted"

CIRCUMSTANCES = (
    "kill on trio",
    "kill on asyncio",
    "kill while opening",
    "turn resumed",
    "step ran again",
    "once step interrupted",
    "receipt given again",
    "reply delivered again",
)

_SECRET = re.compile(rb"secret-of-(\w+-\d+)!")


def secret_of(story):
    """Twice, since a value that overflows its page is cut in two."""
    return f"secret-of-{story}! " * 2


class Violation(Exception):
    def __init__(self, check, message):
        super().__init__(f"[{check}] {message}")
        self.check = check


def require(condition, check, message):
    if not condition:
        raise Violation(check, message)


class Event(NamedTuple):
    at: float
    boot: int
    name: Any
    value: Any


class Record:
    """What was heard of one story."""

    def __init__(self, id):
        self.id = id
        self.events = defaultdict(list)
        self.facts = {}
        """What must be the same whenever it is seen."""
        self.learned = {}
        """What the next daemon's client is told."""
        self.was_cut = False

    def require(self, condition, check, message):
        require(condition, check, f"{self.id}: {message}")

    def stands(self, name, value, check):
        first = self.facts.setdefault(name, value)
        self.require(first == value, check, f"{name} was {first}, and later {value}")

    def ending(self, key):
        """The outcome and the result of the message that was sent with this key."""
        settlement = self.facts[f"settlement {self.facts[f'receipt {key}']}"]
        return settlement["outcome"], settlement["result"]

    def runs(self, step):
        return [event for event in self.events["step runs"] if event.name == step]

    def delivered(self, sink):
        """The kind and the data of each item, in order, with an item's repeats in a row counted as one."""
        items = [event.value for event in self.events["delivery"] if event.name == sink]
        return [(kind, data) for (_, kind, data), _ in groupby(items)]


class Witness:
    def __init__(self, log):
        self.boot = 0
        self.counts = Counter()
        self.is_open = False
        """Whether the last daemon got as far as that."""
        self._log = log
        self._loop = None
        self._records = {}
        self._next = {}
        """For each kind of story, the number of the first that has not ended."""
        self._receipts = defaultdict(dict)
        """For each session, the story of each submission, in the order of their receipts."""
        self._turns = defaultdict(list)
        self._attempts = {}
        self._settled = set()

    def begin_boot(self):
        """Return where the next daemon's clients are to go on."""
        self.boot, self.is_open = self.boot + 1, False
        return {
            kind: (number, self._record(f"{kind}-{number}").learned) for kind, number in self._next.items()
        }

    def unfinished(self):
        return [
            id
            for id, record in self._records.items()
            if record.events["begins"] and not record.events["ends"]
        ]

    def saw_kill(self):
        self.counts.update(["kills", f"kill on {self._loop}" if self.is_open else "kill while opening"])
        for id in self.unfinished():
            self._records[id].was_cut = True

    def _record(self, id):
        return self._records.setdefault(id, Record(id))

    # As it happens

    def hear(self, at, story, what, name, value):
        print(json.dumps([self.boot, at, story, what, name, value]), file=self._log)
        require(what != "error", "internal error", value)
        if what == "open":
            self.is_open, self._loop = True, name
        elif what == "attempt":
            self._saw_attempt(name, *value)
        elif story is not None:
            record = self._record(story)
            self._judge_event(record, what, name, value)
            record.events[what].append(Event(at, self.boot, name, value))

    def _saw_attempt(self, session_key, id, number):
        require(id not in self._settled, "one outcome", f"{id} ran after it had settled")
        last, turns = self._attempts.get(id, 0), self._turns[session_key]
        require(number > last, "nothing taken back", f"{id} began attempt {number} after attempt {last}")
        require(not last or turns[-1] == id, "order", f"{id} ran again after a later turn had begun")
        self._attempts[id] = number
        self.counts["turn resumed" if last else "turns"] += 1
        turns.append(id)

    def _judge_event(self, record, what, name, value):
        match what:
            case "begins" | "ends":
                kind, number = record.id.split("-")
                self._next[kind] = int(number) + (what == "ends")
            case "learned":
                record.learned[name] = value
            case "fact":
                record.stands(name, value, "a replay is the same")
            case "receipt":
                session_key, id, is_duplicate = value
                is_repeat = f"receipt {name}" in record.facts
                record.require(is_duplicate or not is_repeat, "no receipt lost", f"{name} was admitted again")
                record.stands(f"receipt {name}", id, "one receipt for a key")
                self._receipts[session_key][id] = record
                self.counts["receipt given again"] += is_repeat
            case "settlement":
                record.stands(f"settlement {name}", value, "one outcome")
                self._settled.add(name)
            case "step runs":
                is_again = bool(record.runs(name))
                record.require(f"step {name}" not in record.facts, "a recorded step runs once", name)
                record.require(not (is_again and value["once"]), "a once step runs once", name)
                record.stands(f"key of {name}", value["key"], "one key for a step")
                self.counts["step ran again"] += is_again
            case "step gave":
                self.counts["once step interrupted"] += (
                    value == INTERRUPTED and f"step {name}" not in record.facts
                )
                record.stands(f"step {name}", value, "a replay is the same")
                results = [INTERRUPTED, *(run.value["result"] for run in record.runs(name)[-1:])]
                record.require(
                    value in results, "results have causes", f"{name} gave {value}, not its last run's"
                )
            case "delivery":
                is_again = f"item {value[0]}" in record.facts
                record.require(not (is_again and name == AT_MOST_ONCE), "at most once", f"{value} came again")
                record.stands(f"item {value[0]}", value, "no reply taken back")
                self.counts["reply delivered again"] += is_again

    # While no daemon is alive

    def check_erasures(self, contents):
        """A secret that is kept shows that the search can find one."""
        found = {story.decode() for story in _SECRET.findall(contents)}
        for id, record in self._records.items():
            record.require(
                not (record.events["erased"] and id in found), "erased text is gone", "it is stored"
            )
            record.require(
                not record.events["kept"] or id in found, "no receipt lost", "its text is not stored"
            )

    def kept_sessions(self):
        return [
            key
            for key, records in self._receipts.items()
            if not any(record.events["erased"] or record.events["deleted"] for record in records.values())
        ]

    def check_histories(self, histories):
        """Each message that had a receipt is there once and in order, with the outcome that was shown."""
        for key, entries in histories.items():
            receipts = self._receipts[key]
            ours = [entry for entry in entries if entry["submission_id"] in receipts]
            inputs = [entry["submission_id"] for entry in ours if entry["kind"] == "input"]
            require(
                inputs == list(receipts),
                "order",
                f"{key} gave receipts for {list(receipts)}, and has {inputs}",
            )
            for id, record in receipts.items():
                stored = [
                    it["data"] for it in ours if (it["submission_id"], it["kind"]) == (id, "settlement")
                ]
                record.require(len(stored) == 1, "one outcome", f"{id} has the settlements {stored}")
                ending = {name: stored[0][name] for name in ("outcome", "result", "answered_by")}
                record.stands(f"settlement {id}", ending, "one outcome")

    def judge(self, kinds):
        by_name = {kind.__name__: kind for kind in kinds}
        for id, record in self._records.items():
            if record.events["begins"]:
                for feature in by_name[id.split("-")[0]].judge(record):
                    self.counts.update([feature, feature + ACROSS_A_KILL] if record.was_cut else [feature])
