"""The workload: short stories, each with its agents, its client and its judge.

One story of each kind is always under way. `handle` and `play` run in the daemon, and only report. After a
kill, the next daemon plays the story again from the top, with the same keys, as a client would that had no
answer. `judge` runs in the witness once all work has ended, and yields each feature that it saw at work.
"""

import random
import time
from datetime import UTC, datetime
from itertools import combinations

import anyio

from coordinator import Agent, Rate, Route, StepInterrupted, Subtask

from .witness import AT_LEAST_ONCE, AT_MOST_ONCE, INTERRUPTED, secret_of

FEATURES = (
    *("steps", "once steps", "joins", "replies", "at-most-once replies", "sleeps", "questions"),
    *("delayed messages", "subagents", "mail", "schedules", "debounce", "interrupts", "rates", "priorities"),
    *("retry", "delete", "erase"),
)

_WAIT_SECONDS = 0.1
_CLOCK_ERROR_SECONDS = 0.005

RATES = [Rate("provider", 1, per=_WAIT_SECONDS)]


class Story:
    agent_options = {}  # noqa: RUF012

    def __init__(self, report, id, hub, learned=None):
        self._report = report
        self._learned = learned
        self.id = id
        self.hub = hub
        self.route = Route(AT_LEAST_ONCE, id)

    @classmethod
    def agents(cls, report):
        """A subagent's session has an id of its own, so its message begins with the story's."""

        def story_of(turn, id):
            return cls(report, id, turn.hub)

        return [
            Agent(
                cls.__name__, lambda turn: story_of(turn, turn.session.id).handle(turn), **cls.agent_options
            ),
            Agent(
                f"{cls.__name__} helper", lambda turn: story_of(turn, turn.message.body.split()[0]).help(turn)
            ),
        ]

    def report(self, what, name=None, value=None):
        self._report(self.id, what, name, value)

    # For handlers

    async def step(self, turn, name, *, once=False, **options):
        """Each run has a result of its own. The `name` is used once in the story."""

        async def act():
            result = random.getrandbits(48)
            self.report("step runs", name, {"result": result, "once": once, "key": turn.idempotency_key})
            await anyio.sleep(random.uniform(0, 0.03))
            return result

        try:
            result = await turn.step(name, act, once=once, **options)
        except StepInterrupted:
            if not once:
                raise
            result = INTERRUPTED
        self.report("step gave", name, result)
        return result

    def subtask(self, name, text="", **options):
        return Subtask(name, f"{type(self).__name__} helper", f"{self.id} {name} {text}", **options)

    async def help(self, turn):
        name = turn.message.body.split()[1]
        self.report("fact", f"submission of {name}", turn.submission_id)
        return await self.step(turn, name)

    # For clients

    def session(self, name="default"):
        return self.hub.session(type(self).__name__, self.id, name)

    async def learn(self, name, find, *args):
        """For what must not be done again, once the client has gone on to something else."""
        if name not in self._learned:
            self._learned[name] = await find(*args)
            self.report("learned", name, self._learned[name])
        return self._learned[name]

    def saw_receipt(self, key, receipt, session="default"):
        self.report("receipt", key, [self.session(session).key, receipt.submission_id, receipt.duplicate])
        return receipt.submission_id

    async def send(self, key, *, body=None, session="default", **options):
        return self.saw_receipt(
            key, await self.session(session).send(body or key, key=key, **options), session
        )

    async def wait(self, *ids):
        for id in ids:
            it = await self.hub.wait(id)
            self.report(
                "settlement", id, {"outcome": it.outcome, "result": it.result, "answered_by": it.answered_by}
            )

    async def question(self):
        while not (questions := await self.hub.questions(session=self.session())):
            await anyio.sleep(0.02)
        return questions[0].id


def _require_in_order(record, keys):
    """Each turn returns what it read, and how many messages its session's state had counted before."""
    read, turns = [], []
    for key in keys:
        outcome, result = record.ending(key)
        record.require(
            outcome == "completed" and key in result["read"], "joins", f"{key} is {outcome}: {result}"
        )
        if result["read"][0] == key:
            record.require(result["before"] == len(read), "state", f"{result} came after {read}")
            read += result["read"]
            turns.append(result)
    record.require(read == keys, "order", f"the turns read {read}")
    return turns


def _count_in_state(turn, read):
    before = turn.state.get("count", 0)
    turn.state["count"] = before + len(read)
    return {"before": before, "read": read}


def _require_not_early(record, what, at, due):
    record.require(
        at >= due - _CLOCK_ERROR_SECONDS, "nothing is early", f"{what} came {due - at:.3f} s early"
    )


class Chat(Story):
    keys = ("0", "1", "2", "3", "4", "5")

    async def handle(self, turn):
        first = turn.message.body
        await turn.post("typing", first)
        await self.step(turn, f"think {first}")
        read = [first, *(message.body for message in await turn.take())]
        await self.step(turn, f"pay {first}", once=True)
        self.report("fact", f"read by {first}", read)  # An empty take is durable only with the next commit.
        await turn.post("paid", first, to=Route(AT_MOST_ONCE, self.id))
        return _count_in_state(turn, read)

    async def play(self):
        together = await self.session().send_many(self.keys[:2], keys=self.keys[:2], reply_to=self.route)
        ids = [self.saw_receipt(key, receipt) for key, receipt in zip(self.keys, together, strict=False)]
        for key in self.keys[2:]:
            await anyio.sleep(random.uniform(0, 0.06))
            ids.append(await self.send(key, reply_to=self.route))
        await self.wait(*ids)

    @classmethod
    def judge(cls, record):
        turns = _require_in_order(record, list(cls.keys))
        firsts = [turn["read"][0] for turn in turns]
        items = record.delivered(AT_LEAST_ONCE)
        got = [data if kind == "post" else data["result"] for kind, data in items]
        owed = [item for pair in zip(firsts, turns, strict=True) for item in pair]
        record.require(got == owed, "replies in order", f"the sink got {got}, for {owed}")
        paid = [data for _, data in record.delivered(AT_MOST_ONCE)]
        uncertain = {it.value[2] for it in record.events["dead"] if it.value[3].startswith("uncertain")}
        is_whole = paid == sorted(set(paid)) and {*paid, *uncertain} == set(firsts)
        record.require(
            is_whole, "delivered or dead", f"of {firsts}, {paid} came and {uncertain} are uncertain"
        )
        for turn in turns:
            yield from ("steps", "once steps", "replies", "at-most-once replies")
            yield from ["joins"] * (len(turn["read"]) - 1)


class Approval(Story):
    async def handle(self, turn):
        self.report("runs", turn.message.body)
        if turn.message.body == "reminder":
            return None
        await turn.sleep("nap", _WAIT_SECONDS)
        self.report("woke")
        answer = await turn.ask("approve", "refund")
        self.report("fact", "answer", answer)
        await self.step(turn, "refund")
        return answer

    async def play(self):
        self.report("sending")
        reminder = await self.send("reminder", session="later", delay=_WAIT_SECONDS)
        request = await self.send("request", reply_to=self.route)
        question = await self.learn("question", self.question)
        for answer in "yes", "no":
            self.report("fact", f"{answer} won", await self.hub.answer(question, answer))
        await self.wait(request, reminder)

    @staticmethod
    def judge(record):
        began = {event.name: event.at for event in reversed(record.events["runs"])}
        _require_not_early(
            record, "the sleep's end", record.events["woke"][0].at, began["request"] + _WAIT_SECONDS
        )
        _require_not_early(
            record, "the reminder", began["reminder"], record.events["sending"][0].at + _WAIT_SECONDS
        )
        found = record.facts["yes won"], record.facts["no won"], record.ending("request")
        record.require(found == (True, False, ("completed", "yes")), "the first answer wins", str(found))
        asked = [data["id"] for kind, data in record.delivered(AT_LEAST_ONCE) if kind == "question"]
        record.require(asked in ([], [record.learned["question"]]), "a question goes once", str(asked))
        yield from ("sleeps", "questions", "delayed messages")


class Delegation(Story):
    async def handle(self, turn):
        if turn.message.type == "completion":
            self.report(
                "fact", "notice", [turn.submission_id, turn.message.data["outcome"], turn.message.body]
            )
            return None
        await turn.spawn("aside", self.subtask("d"))
        done = await turn.call(
            "work", self.subtask("a"), self.subtask("b"), self.subtask("c", after=["a", "b"])
        )
        return {name: settlement.result for name, settlement in done.results.items()}

    async def play(self):
        await self.wait(await self.send("go"))

    @staticmethod
    def judge(record):
        results = {name: record.facts.get(f"step {name}") for name in "abc"}
        record.require(
            record.ending("go") == ("completed", results), "a parent hears the truth", str(results)
        )
        notice = record.facts.get("notice", [])
        record.require(
            notice[1:] == ["completed", str(record.facts.get("step d"))], "a parent hears once", str(notice)
        )
        last_needed = max(event.at for event in record.events["step gave"] if event.name in "ab")
        record.require(record.runs("c")[0].at >= last_needed, "dependencies come first", "c did not wait")
        yield from ["subagents"] * 4


class Letters(Story):
    letters = ("first", "second", "third")

    async def handle(self, turn):
        if turn.message.type == "message":
            self.report("fact", f"arrival of {turn.message.body}", turn.submission_id)
            await self.step(turn, turn.message.body)
            return
        for letter in self.letters:
            outcome = await turn.tell(letter, self.session("reader").address, letter)
            self.report("fact", f"receipt of {letter}", outcome.submission_id)

    async def play(self):
        await self.session("reader").set_inbound("accept")
        await self.wait(await self.send("write"))

    @classmethod
    def judge(cls, record):
        for letter in cls.letters:
            sent, came = (record.facts.get(f"{what} of {letter}") for what in ("receipt", "arrival"))
            record.require(
                sent and sent == came, "mail is admitted once", f"{letter} is {sent}, and came as {came}"
            )
            yield "mail"
        order = [event.name for event in record.events["step runs"]]
        record.require(
            order == sorted(order, key=cls.letters.index), "order", f"the mail was read as {order}"
        )


class Timetable(Story):
    period_ms = 100

    async def handle(self, turn):
        self.report("fact", f"run of {turn.schedule.name} at {turn.schedule.due_at}", turn.submission_id)
        self.report("runs", turn.schedule.name, turn.schedule.due_at)

    async def play(self):
        await self.learn("both ran", self._set_and_wait, await self.learn("at", self._soon))
        await self.session().unschedule("periodic")

    async def _soon(self):
        return time.time() + 2.5 * self.period_ms / 1000

    async def _set_and_wait(self, at):
        session = self.session()
        await session.schedule("periodic", "go", every=self.period_ms / 1000, overlap="queue")
        await session.schedule("single", "go", at=datetime.fromtimestamp(at, UTC))
        while not all(schedule.last_outcome for schedule in await session.schedules()):
            await anyio.sleep(0.05)

    @classmethod
    def judge(cls, record):
        times = {"periodic": set(), "single": set()}
        for run in record.events["runs"]:
            _require_not_early(record, f"a {run.name} run", run.at, run.value / 1000)
            times[run.name].add(run.value)
        record.require(len(times["single"]) == 1, "one run for a due time", str(times))
        record.require(len({due % cls.period_ms for due in times["periodic"]}) == 1, "no drift", str(times))
        yield from ["schedules"] * (1 + len(times["periodic"]))


class Burst(Story):
    agent_options = {"debounce": _WAIT_SECONDS, "max_debounce": 3600}  # noqa: RUF012
    keys = ("0", "1", "2")

    async def handle(self, turn):
        self.report("runs", turn.message.body)
        return _count_in_state(turn, [message.body for message in (turn.message, *await turn.take())])

    async def play(self):
        ids = []
        for key in self.keys:
            self.report("sending", key)
            ids.append(await self.send(key))
            await anyio.sleep(random.uniform(0, _WAIT_SECONDS / 2))
        await self.wait(*ids)

    @classmethod
    def judge(cls, record):
        sent = {event.name: event.at for event in reversed(record.events["sending"])}
        for run in record.events["runs"]:
            _require_not_early(record, f"the turn of {run.name}", run.at, sent[run.name] + _WAIT_SECONDS)
        yield from ["debounce"] * len(_require_in_order(record, list(cls.keys)))


class Interruption(Story):
    async def handle(self, turn):
        if turn.message.body == "first":
            await turn.ask("go on", None)
        await self.step(turn, turn.message.body)

    async def play(self):
        ids = [await self.send("first"), await self.send("queued")]
        await self.learn("question", self.question)
        ids.append(await self.send("stop", interrupt=True))
        await self.wait(ids[0])
        await self.send("stop", interrupt=True)  # It is redelivered while the next turn runs.
        await self.wait(*ids)

    @staticmethod
    def judge(record):
        outcomes = [record.ending(key)[0] for key in ("first", "queued", "stop")]
        record.require(
            outcomes == ["aborted", "completed", "completed"], "an interruption aborts one turn", outcomes
        )
        yield "interrupts"


class Quota(Story):
    async def handle(self, turn):
        for name in "abc":
            self.report("asks", name)
            await self.step(turn, name, rate=RATES[0].name)

    async def play(self):
        await anyio.sleep(_WAIT_SECONDS)
        await self.wait(await self.send("go"))

    @staticmethod
    def judge(record):
        """A call reports its start late if the machine is busy, so it counts from when it was asked for."""
        record.require(record.ending("go")[0] == "completed", "rate", "the turn did not complete")
        for (before, first), (after, last) in combinations(enumerate(record.events["step runs"]), 2):
            asked_at = max(
                it.at for it in record.events["asks"] if it.name == first.name and it.at <= first.at
            )
            _require_not_early(
                record, "a call under the rate", last.at, asked_at + (after - before) * _WAIT_SECONDS
            )
        yield from ["rates"] * len(record.events["step runs"])


class Line(Story):
    """A line is kept in memory, so its order is judged only within one opening."""

    agent_options = {"max_running": 1}  # noqa: RUF012
    holding, released = set(), set()

    async def handle(self, turn):
        self.report("runs", turn.message.body, self.hub.statistics().restarts)
        while turn.message.body == "holder" and self.id not in self.released:
            self.holding.add(self.id)
            await anyio.sleep(0.01)

    async def play(self):
        restarts, holder = self.hub.statistics().restarts, await self.send("holder")
        await self.learn("held", self._until_held)
        ids = [
            await self.send(key, session=key, priority=priority)
            for key, priority in (("low", 0), ("high", 50))
        ]
        states = [(await self.session(key).status()).state for key in ("low", "high")]
        if self.id in self.holding and states == ["queued", "queued"]:
            self.report("lined up", None, restarts)
        self.released.add(self.id)
        await self.wait(holder, *ids)

    async def _until_held(self):
        while self.id not in self.holding:
            await anyio.sleep(0.01)

    @staticmethod
    def judge(record):
        for line in record.events["lined up"]:
            runs = [it for it in record.events["runs"] if (it.boot, it.value) == (line.boot, line.value)]
            if order := [run.name for run in runs if run.at > line.at]:
                record.require(order[0] == "high", "priority", f"the order was {order}")
                yield "priorities"


class Repair(Story):
    async def handle(self, turn):
        async def email():
            if turn.retry_of is None:
                raise ConnectionError("the mail server is down")

        await turn.post("ack", "on it")
        results = [await self.step(turn, "look up"), await self.step(turn, "refund", once=True)]
        await turn.step("email", email)
        return results

    async def play(self):
        await self.wait(first := await self.send("order", reply_to=self.route))
        await self.wait(self.saw_receipt("retry", await self.hub.retry(first)))

    @staticmethod
    def judge(record):
        endings = [record.ending("order"), record.ending("retry")]
        results = [record.facts["step look up"], record.facts["step refund"]]
        record.require(endings == [("failed", None), ("completed", results)], "a retry completes", endings)
        got = [data if kind == "post" else data["outcome"] for kind, data in record.delivered(AT_LEAST_ONCE)]
        record.require(
            got == ["on it", "failed", "completed"], "a retry repeats nothing", f"the sink got {got}"
        )
        yield "retry"


class Removal(Story):
    async def handle(self, turn):
        await self.step(turn, turn.message.body)
        return _count_in_state(turn, [turn.message.body])

    async def play(self):
        await self.learn("settled", self.wait, await self.send("old"))
        await self.learn("deleted", self._delete)
        await self.send("old")  # Its key outlives the session.
        await self.wait(await self.send("new"))
        entries = await self.session().history(kinds=["input"])
        self.report("fact", "history", [entry.data["body"] for entry in entries])

    async def _delete(self):
        await self.session().delete()
        self.report("deleted")

    @staticmethod
    def judge(record):
        found = record.facts["history"], record.ending("new")
        record.require(found == (["new"], ("completed", {"before": 0, "read": ["new"]})), "deletion", found)
        yield "delete"


class Erasure(Story):
    """Every other person is spared, to show that the witness can find a secret."""

    async def handle(self, turn):
        if turn.message.body != "back":
            turn.state["diary"] = secret = secret_of(self.id)
            await turn.call("help", self.subtask("only", secret))
            await turn.ask("go on", secret)
        return dict(turn.state)

    async def play(self):
        first = await self.send("first", body=secret_of(self.id), reply_to=self.route)
        question = await self.learn("question", self.question)
        if int(self.id.split("-")[1]) % 2:
            self.report("kept")
            await self.hub.answer(question, True)
            await self.wait(first)
            return
        await self.hub.erase("Erasure", self.id, key="request")
        self.report("erased")
        self.report("fact", "is left", await self.hub.get(first) is not None)
        await self.wait(await self.send("back"))

    @staticmethod
    def judge(record):
        if record.events["erased"]:
            found = record.facts["is left"], record.ending("back")
            record.require(found == (False, ("completed", {})), "an erased person starts afresh", found)
            yield "erase"


STORIES = (
    Chat,
    Approval,
    Delegation,
    Letters,
    Timetable,
    Burst,
    Interruption,
    Quota,
    Line,
    Repair,
    Removal,
    Erasure,
)
