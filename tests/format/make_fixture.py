"""Writes the fixture of the present format: `python -m tests.format.make_fixture`.

A released format's fixture stands for the databases that people have, so never write that one again.
"""

import itertools
import logging
import tempfile
from pathlib import Path

import trio
import trio.testing

import coordinator_storage as storage
from coordinator import Capabilities, DirectoryEntry, Message, ProcessIdentity, Route
from coordinator.features.outbox.relay import Relay
from coordinator_storage.environment import Environment
from coordinator_storage.schema import SCHEMA

from .daemon import LATER_SECONDS, MADE_AT_MS, OUTSIDE, ROUTE, Daemon, send_with_every_option


class Fixed(Environment):
    """Nothing in it depends on the machine or the day."""

    def __init__(self):
        self._ids = itertools.count(1)

    def now_ms(self):
        return MADE_AT_MS + round(trio.current_time() * 1000)

    def new_id(self):
        return f"{next(self._ids):032x}"

    def random(self):
        return 0.5

    def cwd(self):
        return "/"

    async def offload(self, fn):
        return fn()


async def start(hub, agent, id, body="go", **options):
    """Send under the key "k", and let all happen that can."""
    await hub.session(agent, id).send(body, key="k", **options)
    await trio.sleep(0.5)


async def answer(hub, agent, id):
    (question,) = await hub.questions(session=hub.session(agent, id))
    await hub.answer(question.id, "yes", actor={"user": "zoë"})
    await trio.sleep(0.5)


def stall(hub, *kinds):
    """The coordinator delivers its own outbox items at once, so only this can leave one in the file."""
    deliverers = hub._root.current().feature(Relay)._run._deliverers
    deliverers.update(dict.fromkeys(kinds, lambda _: trio.sleep_forever()))


async def leave_settled_work(hub):
    await send_with_every_option(hub)
    alice = hub.session("chat", "alice")
    await alice.set_name("Formerly")
    await alice.set_name("Zoë")
    for body in ("hello", "summarize", "fail"):
        await alice.prompt(body, key=body)
    await start(hub, "asker", "aborted")
    await hub.session("asker", "aborted").abort(key="stop")
    await start(hub, "chat", "deleted")
    await hub.session("chat", "deleted").delete()


async def leave_turns(hub):
    await hub.session("worker", "crashed").send_many(["go", "and this"], keys=["k", "joined"])
    await trio.sleep(1)
    await answer(hub, "worker", "crashed")
    await start(hub, "asker", "parked", reply_to=ROUTE)
    await hub.session("asker", "parked").send(Message("behind", kind="signal", type="queued"))
    await start(hub, "timed", "woken")
    await start(hub, "napper", "asleep")
    await start(hub, "caller", "calling")
    await start(hub, "chat", "delayed", delay=LATER_SECONDS)


async def leave_mail(hub, nursery):
    await hub.session("chat", "holding").set_inbound("hold")
    await hub.session("wary", "wary").set_name("wary")
    await hub.directory.send(hub.session("chat", "holding").address, "held", key="clé")
    await hub.directory.send("wary", "held for a while", key="clé")
    await start(hub, "watcher", "subscribed", hub.session("asker", "parked").address)
    entry = DirectoryEntry(
        address=OUTSIDE,
        runtime_kind="editor",
        display_name="editor",
        capabilities=Capabilities(reply=True),
        process_identity=ProcessIdentity(pid=7, started_at="noon"),
    )
    await hub.directory.register(entry)
    await hub.directory.cursors.set(OUTSIDE, "line 12")
    nursery.start_soon(lambda: hub.directory.send("editor", "claimed", key="clé"))


async def begin_host_dispatch(provider, name):
    ids = {"dispatch_id": name, "reservation_id": "runner"}
    seed = storage.CompletionDispatchSeed(
        **ids,
        delivery_group_id="builds",
        mode="single",
        target=storage.CompletionTarget(workspace_id="default", session_id=f"agent:chat:{name}:default"),
        reply_target="caller",
        origin_cwd="/",
        expected_tasks=("build",),
        created_at=MADE_AT_MS,
    )
    await provider.begin_dispatch(seed)
    await provider.require_notification(
        storage.CompletionNotificationRequirement(**ids, kind="single", required_at=MADE_AT_MS)
    )
    resource = storage.CompletionResource(
        correlation_id="build",
        publication_id=name,
        uri=f"agent://{name}",
        origin_cwd="/",
        summary="built ✓",
        outcome="completed",
    )
    await provider.stage_publication(
        storage.CompletionPublicationInput(**ids, resource=resource, staged_at=MADE_AT_MS)
    )
    return storage.CompletionPublicationCommit(**ids, publication_id=name, committed_at=MADE_AT_MS)


async def leave_outbox_items(hub):
    for id, route in ("dead", Route("im", "gone")), ("put off", Route("im", "busy")):
        await start(hub, "chat", id, reply_to=route)
    await start(hub, "chat", "claimed", reply_to=Route("sms", 7))
    await start(hub, "spawner", "progress", "asker")
    await start(hub, "spawner", "abort", "asker")
    await start(hub, "spawner", "delete", "chat")
    stall(hub, "notice")
    await start(hub, "spawner", "notice", "chat")
    stall(hub, "start", "progress", "abort", "delete", "idle", "collect")
    await start(hub, "spawner", "start", "chat")
    await answer(hub, "spawner", "progress")
    await hub.session("spawner", "abort").abort()
    await hub.session("spawner", "delete").delete()
    await start(hub, "watcher", "idle", "Zoë")
    provider = hub.providers.current()
    await provider.commit_publication(await begin_host_dispatch(provider, "collect"))
    await begin_host_dispatch(provider, "staged")


async def leave_half_steps(submissions):
    """The states that only a program which drives the store can leave. Each id says which."""

    async def admit(id, session=None, *, is_ready=True):
        input = {"agent": "chat", "id": session or id, "message": Message(id), "accepted_at": MADE_AT_MS}
        if id == "reserved":  # Only a direct submission can reserve its settlement.
            await submissions.admit_direct(storage.SubmissionInput(kind="direct", submission_id=id, **input))
        else:
            await submissions.admit_dispatch(storage.DispatchInput(dispatch_id=id, **input))
        if is_ready:
            await submissions.mark_submission_canonical_ready(id)

    async def claim(id):
        await admit(id)
        attempt = storage.ClaimRef(
            submission_id=id, attempt_id="first", owner_id="host", lease_expires_at=MADE_AT_MS + 60_000
        )
        await submissions.claim_submission(attempt)
        return attempt

    await admit("unready", is_ready=False)
    await submissions.request_submission_recovery(await claim("unapplied"))
    host = await claim("host")
    await submissions.mark_submission_input_applied(host)
    await admit("joining", "host")
    await submissions.claim_joinable_submissions(host, "chat")
    record = storage.SettledRecord(submission_id="reserved", outcome="completed", result_text="as reserved")
    await submissions.reserve_submission_settlement(await claim("reserved"), "record", record)
    await claim("stamped")
    await admit("stamped in the queue", "stamped")
    await submissions.request_session_abort("agent:chat:stamped:default")
    await submissions.complete_submission(await claim("receipted"))
    await submissions.delete_session_submissions("agent:chat:receipted:default")


async def make(folder):
    """One life stops cleanly, the next is caught by a backup as if killed, and a store has the last."""
    environment, daemon = Fixed(), Daemon(hangs=True)
    async with daemon.open(folder / "live", environment) as hub:
        await leave_settled_work(hub)
        await start(hub, "stopped", "stopped")
    async with (
        daemon.open(folder / "live", environment, without="stopped") as hub,
        trio.open_nursery() as nursery,
    ):
        await leave_turns(hub)
        await leave_mail(hub, nursery)
        await leave_outbox_items(hub)
        await hub.backup(folder / "killed")
        nursery.cancel_scope.cancel()
    async with storage.open_store(folder / "killed", environment=environment) as store:
        await leave_half_steps(store.submissions)
        await store.backup(folder / "vacuumed")
    return folder / "vacuumed"


def write(make, fixture):
    logging.disable()  # The failures are on purpose.
    # trio shuffles its tasks, and has no public way to seed that.
    trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING = True
    trio._core._run._r.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        made = trio.run(make, Path(scratch), clock=trio.testing.MockClock(autojump_threshold=0))
        fixture.write_bytes(made.read_bytes())


if __name__ == "__main__":
    write(make, Path(__file__).with_name(f"format-{SCHEMA.version}.sqlite"))
