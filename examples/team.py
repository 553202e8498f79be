"""Two agents and a subprocess work together through the directory.

The editor hands a draft to the counter, which is a separate process behind an adapter. The counter
answers the writer, and the editor hears when the counter is idle again.

    python examples/team.py
"""

import json
import subprocess
import sys
from datetime import UTC, datetime
from functools import partial

import trio

from coordinator import (
    Agent,
    Capabilities,
    Coordinator,
    DeliveryOutcome,
    DirectoryEntry,
    Envelope,
    ProcessIdentity,
    Turn,
    open_coordinator,
)

ADDRESS = "session:counter"

COUNTER = """
import json, sys
for line in sys.stdin:
    mail = json.loads(line)
    print(json.dumps({"id": mail["id"], "words": len(mail["body"].split())}), flush=True)
"""


async def editor(turn: Turn) -> None:
    if turn.message.type == "idle":
        print("editor:", turn.message.body)
    elif turn.message.type == "message":
        outcome = await turn.tell("count", "counter", turn.message.body, notify_when_idle=True)
        print("editor: told counter:", outcome.status)
    else:
        outcome = await turn.tell("assign", "writer", turn.message.body)
        print("editor: told writer:", outcome.status)


async def writer(turn: Turn) -> None:
    sender = turn.message.data["sender"]
    if sender == ADDRESS:
        print("writer:", turn.message.body)
    else:
        await turn.tell("draft", sender, f"Some first thoughts about {turn.message.body}")


class Counter:
    """The adapter: one line of JSON in for each message, and one out for each answer."""

    runtime_kind = "counter"

    def __init__(self, process: trio.Process) -> None:
        self.process = process
        # The start time tells this process from a later one with the same pid.
        self.identity = ProcessIdentity(pid=process.pid, started_at=datetime.now(UTC).isoformat())
        self.answered = trio.Event()
        self._writing = trio.Lock()

    async def deliver(self, entry: DirectoryEntry, envelope: Envelope) -> DeliveryOutcome:
        line = json.dumps({"id": envelope.message_id, "body": envelope.body}) + "\n"
        async with self._writing:
            await self.process.stdin.send_all(line.encode())
        return DeliveryOutcome(status="delivered")

    async def is_alive(self, entry: DirectoryEntry) -> bool:
        """Only the process whose pipes we hold is of use, and an earlier run's is not that one."""
        return entry.process_identity == self.identity and self.process.poll() is None

    async def register(self, hub: Coordinator) -> None:
        """Each process is a new generation, so it gets nothing that was meant for the last."""
        earlier = [entry.generation for entry in await hub.directory.list() if entry.address == ADDRESS]
        entry = DirectoryEntry(
            address=ADDRESS,
            runtime_kind=self.runtime_kind,
            display_name="counter",
            generation=max(earlier, default=0) + 1,
            capabilities=Capabilities(notify_when_idle=True, reply=True),
            process_identity=self.identity,
        )
        await hub.directory.register(entry)

    async def relay_answers(self, hub: Coordinator) -> None:
        pending = b""
        async for chunk in self.process.stdout:
            *lines, pending = (pending + chunk).split(b"\n")
            for answer in map(json.loads, lines):
                body = f"the counter found {answer['words']} words"
                await hub.directory.send(
                    "writer", body, sender=ADDRESS, in_reply_to=answer["id"], key=answer["id"]
                )
                await hub.directory.report_idle(ADDRESS)
                self.answered.set()


async def main() -> None:
    agents = [Agent("editor", editor), Agent("writer", writer)]
    run = partial(trio.run_process, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    async with trio.open_nursery() as nursery:
        counter = Counter(await nursery.start(run, [sys.executable, "-c", COUNTER]))
        async with open_coordinator("team.db", agents=agents, adapters=[counter]) as hub:
            await counter.register(hub)
            nursery.start_soon(counter.relay_answers, hub)
            await hub.session("writer", "main").set_name("writer")
            await hub.session("editor", "main").send("tide pools")
            await counter.answered.wait()
            await hub.wait_idle()
        await counter.process.stdin.aclose()


if __name__ == "__main__":
    trio.run(main)
