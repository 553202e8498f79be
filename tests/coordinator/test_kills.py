"""Real processes, killed under load. Run as a script, this file is the daemon that gets killed."""

import json
import os
import random
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import asynccontextmanager
from itertools import groupby

import trio

from coordinator import Agent, Route, Sink, open_coordinator
from coordinator_storage import open_store

KILLS = 20
CLIENTS = 6
LEASE_SECONDS = 3600


def report(*event):
    os.write(1, json.dumps(event).encode() + b"\n")


async def work():
    await trio.sleep(0.002)


async def count(turn):
    """Odd sessions take what waits. The state shows what each completed turn saw, in order."""
    report("attempt", turn.submission_id, turn.attempt)
    await turn.step("work", work)
    taken = await turn.take() if int(turn.session.id) % 2 else []
    await turn.step("work", work)
    numbers = [int(message.body) for message in (turn.message, *taken)]
    seen_before = turn.state.get("seen", 0)
    turn.state["seen"] = seen_before + len(numbers)
    return {"seen_before": seen_before, "numbers": numbers}


async def deliver(item):
    report("delivered", item.route.target, item.submission_id)


async def send_forever(hub, session, number):
    """It keeps a few messages queued, and starts with the first whose receipt the test has not seen."""
    unsettled = []
    while True:
        receipt = await session.send(str(number), key=str(number), reply_to=Route("out", session.id))
        report("acknowledged", session.id, number, receipt.submission_id)
        number += 1
        unsettled.append(receipt.submission_id)
        if len(unsettled) > 3:
            await hub.wait(unsettled.pop(0))


async def be_the_daemon(database, next_numbers):
    agents, sinks = [Agent("count", count, max_attempts=KILLS + 1)], [Sink("out", deliver)]
    async with open_coordinator(database, agents=agents, sinks=sinks, lease=LEASE_SECONDS) as hub:
        async with trio.open_nursery() as nursery:
            for id, number in next_numbers.items():
                nursery.start_soon(send_forever, hub, hub.session("count", id), number)
        await hub.wait_idle()


class Witness:
    """All that the daemons have said, over all their lives."""

    def __init__(self):
        self.acknowledged = {str(id): [] for id in range(CLIENTS)}
        self.delivered = defaultdict(list)
        self.attempts = Counter()

    def hear(self, line):
        match json.loads(line):
            case ["acknowledged", id, number, submission_id]:
                assert number == len(self.acknowledged[id])
                self.acknowledged[id].append(submission_id)
            case ["delivered", id, submission_id]:
                self.delivered[id].append(submission_id)
            case ["attempt", submission_id, attempt]:
                self.attempts[submission_id, attempt] += 1

    def acknowledgements(self):
        return sum(map(len, self.acknowledged.values()))


@asynccontextmanager
async def open_daemon(database, next_numbers):
    command = [sys.executable, "-P", __file__, str(database), json.dumps(next_numbers)]
    process = await trio.lowlevel.open_process(command, stdout=subprocess.PIPE)
    try:
        with trio.fail_after(120):  # Far less than a lease.
            yield process
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stdout.aclose()


async def listen(process, witness, is_time_to_kill):
    unfinished = b""
    async for data in process.stdout:
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in lines:
            witness.hear(line)
        if is_time_to_kill():
            process.kill()
    return await process.wait()


async def interrupted_attempts(database):
    async with open_store(database, read_only=True) as store:
        assert (await store.inspector.check())["findings"] == []
        running = await store.submissions.list_running_submissions()
    return {(row.submission_id, row.attempt_count) for row in running}


async def live_and_die(database, witness, load, interrupted):
    """The kill waits until every turn that the last one interrupted has resumed, with its lease in force."""
    target = witness.acknowledgements() + load

    def is_time_to_kill():
        has_resumed = all((id, attempt + 1) in witness.attempts for id, attempt in interrupted)
        return has_resumed and witness.acknowledgements() >= target

    next_numbers = {id: len(ids) for id, ids in witness.acknowledged.items()}
    async with open_daemon(database, next_numbers) as process:
        assert await listen(process, witness, is_time_to_kill) == -signal.SIGKILL


async def test_no_acknowledged_message_is_lost_reordered_or_settled_twice(tmp_path):
    database, witness, rng = tmp_path / "kills.db", Witness(), random.Random(1)
    interrupted, kills_in_mid_turn = set(), 0
    for _ in range(KILLS):
        await live_and_die(database, witness, rng.randint(30, 90), interrupted)
        interrupted = await interrupted_attempts(database)
        kills_in_mid_turn += bool(interrupted)
    async with open_daemon(database, {}) as process:
        assert await listen(process, witness, lambda: False) == 0

    assert kills_in_mid_turn >= KILLS // 2
    assert set(witness.attempts.values()) == {1}
    assert await interrupted_attempts(database) == set()
    async with open_store(database, read_only=True) as store:
        for id, acknowledged in witness.acknowledged.items():
            entries = [entry async for entry in store.inspector.history(f"agent:count:{id}:default")]
            check_session(entries, acknowledged, witness.delivered[id])


def check_session(entries, acknowledged, delivered):
    inputs = [entry for entry in entries if entry["kind"] == "input"]
    settlements = [entry["data"] for entry in entries if entry["kind"] == "settlement"]
    ids = [entry["submission_id"] for entry in inputs]
    # The last kill may have fallen between a commit and its receipt.
    assert acknowledged in (ids, ids[:-1])
    assert [int(entry["data"]["body"]) for entry in inputs] == list(range(len(ids)))
    assert [(one["submission_id"], one["outcome"]) for one in settlements] == [
        (id, "completed") for id in ids
    ]

    turns = [settlement for settlement in settlements if settlement["answered_by"] is None]
    seen = []
    for turn in turns:
        assert turn["result"]["seen_before"] == len(seen)
        seen += turn["result"]["numbers"]
    assert seen == list(range(len(ids)))
    # A reply may be repeated across a kill, but never after a later one.
    assert [id for id, _ in groupby(delivered)] == [turn["submission_id"] for turn in turns]


if __name__ == "__main__":
    trio.run(be_the_daemon, sys.argv[1], json.loads(sys.argv[2]))
