"""Runtimes outside the process: claims, uncertainty, registration and recovery at open."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import trio
from attrs import evolve

from coordinator import Capabilities, Conflict, DeliveryOutcome, InvalidInput, NotFound
from coordinator_storage import open_store
from coordinator_storage.testing.base import race
from coordinator_storage.testing.directory import held

from .post_office import OUTSIDE, PostOffice, Shell, outsider, verdict


@pytest.fixture
def office():
    return PostOffice()


async def test_the_claim_is_durable_before_the_adapter_is_called(office, durable_database):
    async def look_at_the_disk():
        async with open_store(durable_database, read_only=True) as store:
            claims.extend(await store.directory.deliveries.claimed_without_receipt())
        return DeliveryOutcome(status="queued")

    claims, office.shell.answer = [], look_at_the_disk
    async with office.open(durable_database) as hub:
        await hub.directory.register(outsider(display_name="shell", generation=4))
        outcome = await office.tell("shell", "first line\nsecond")
    [envelope] = office.shell.got
    assert [(claim.claimed_by, claim.message) for claim in claims] == [("shell", envelope)]
    assert (envelope.to, envelope.to_generation, envelope.summary) == (OUTSIDE, 4, "first line")
    assert outcome == DeliveryOutcome(status="queued", message_id=envelope.message_id)


async def explode():
    raise OSError("broken pipe")


@pytest.mark.parametrize("answer", [explode, trio.sleep_forever, None, DeliveryOutcome(status="sent")])
async def test_an_adapter_that_fails_is_uncertain_and_is_not_called_again(office, autojump_clock, answer):
    office.shell.answer = answer
    async with office.open() as hub:
        await hub.directory.register(outsider())
        outcomes = [await hub.directory.send(OUTSIDE, "hi", key="k") for _ in "12"]
    assert [outcome.status for outcome in outcomes] == ["delivery_uncertain"] * 2
    assert len(office.shell.got) == 1


async def test_a_delivery_that_a_stop_cuts_short_is_uncertain_and_never_sent_again(office, durable_database):
    office.shell = Shell(trio.sleep_forever, {OUTSIDE})
    async with office.open(durable_database) as hub, trio.open_nursery() as nursery:
        await hub.directory.register(outsider())
        nursery.start_soon(office.tell, OUTSIDE)
        await office.shell.called.wait()
        nursery.cancel_scope.cancel()
    async with office.open(durable_database) as hub:
        await hub.wait_idle()
        [envelope] = office.shell.got
        assert (await hub.directory.recovery()).uncertain == (envelope.message_id,)
        [settlement] = await hub.session("bot", "ann").history(kinds=["settlement"])
        assert settlement.data["result"]["status"] == "delivery_uncertain"


async def test_a_repeat_of_held_mail_waits_for_its_release(office, tmp_path, autojump_clock):
    async def slowly():
        await trio.sleep(5)
        return DeliveryOutcome(status="delivered")

    office.shell = Shell(DeliveryOutcome(status="held"), {OUTSIDE})
    async with office.open(tmp_path / "db") as hub:
        await hub.directory.register(outsider())
        id = (await hub.directory.send(OUTSIDE, "hi", key="k")).message_id
    async with open_store(tmp_path / "db") as store:
        await store.directory.mailboxes.hold(evolve(held(id, OUTSIDE), message=office.shell.got[0]))
    office.shell = Shell(slowly, {OUTSIDE})
    async with office.open(tmp_path / "db") as hub, trio.open_nursery() as nursery:
        nursery.start_soon(hub.directory.release, OUTSIDE, id)
        await office.shell.called.wait()
        assert (await hub.directory.send(OUTSIDE, "hi", key="k")).status == "delivered"
    assert len(office.shell.got) == 1


async def test_a_caller_that_gives_up_does_not_stop_the_delivery(office, autojump_clock):
    async def slowly():
        await trio.sleep(5)
        return DeliveryOutcome(status="delivered")

    office.shell.answer = slowly
    async with office.open(drain=10) as hub:
        await hub.directory.register(outsider())
        with trio.move_on_after(1):
            await hub.directory.send(OUTSIDE, "hi", key="k")
        assert (await hub.directory.send(OUTSIDE, "hi", key="k")).status == "delivered"
        assert len(office.shell.got) == 1
        outcomes = await race(*[partial(hub.directory.send, OUTSIDE, "hi")] * 51)
        assert ["mailbox is full" in it.reason for it in outcomes if it.status != "delivered"] == [True]


@pytest.mark.parametrize(
    ("fields", "expected", "retryable"),
    [
        ({"status": "exited"}, "unavailable: the receiver is exited", False),
        ({"status": "unavailable"}, "unavailable: the receiver is unavailable", True),
        ({"status": "archived", "capabilities": Capabilities(resume=True)}, "unavailable: the", False),
        ({"capabilities": Capabilities(message=False)}, "refused: the receiver takes no messages", False),
        ({"capabilities": Capabilities()}, "refused: the receiver does not report when it is idle", False),
        ({"tenant": "acme"}, "not_found", False),
    ],
)
async def test_the_adapter_is_not_called_for_mail_that_cannot_go(office, fields, expected, retryable):
    async with office.open() as hub:
        await hub.directory.register(outsider(**fields))
        outcome = await office.tell(OUTSIDE, notify_when_idle="status" not in fields)
    assert verdict(outcome).startswith(expected)
    assert (outcome.retryable, office.shell.got) == (retryable, [])


async def test_a_stopped_runtime_that_can_resume_is_revived_by_mail(office):
    office.shell.answer = DeliveryOutcome(status="resumed_and_delivered")
    async with office.open() as hub:
        await hub.directory.register(
            outsider(status="exited", display_name="shell", capabilities=Capabilities(resume=True))
        )
        assert (await office.tell("shell")).status == "resumed_and_delivered"
        assert (await hub.directory.resolve("shell")).is_live


async def test_report_idle_gives_one_notice_across_a_restart(office, durable_database):
    office.shell.alive = {OUTSIDE}
    async with office.open(durable_database) as hub:
        await hub.directory.register(outsider(display_name="shell"))
        await office.tell("shell", notify_when_idle=True)
    async with office.open(durable_database) as hub:
        await hub.wait_idle()
        assert office.signals == []
        for _ in "12":
            await hub.directory.report_idle(OUTSIDE)
        await hub.wait_idle()
        assert office.got("ann", "idle") == ["shell is idle"]


async def test_a_report_that_overtakes_the_adapters_answer_is_not_lost(office):
    async def quickly():
        await hub.directory.report_idle(OUTSIDE)
        return DeliveryOutcome(status="delivered")

    office.shell.answer = quickly
    async with office.open() as hub:
        await hub.directory.register(outsider())
        await office.tell(OUTSIDE, notify_when_idle=True)
        await hub.wait_idle()
        assert len(office.got("ann", "idle")) == 1
        assert (await hub.directory.resolve(OUTSIDE)).status == "idle"


@pytest.mark.parametrize("what", ["refused", "new generation", "forgotten"])
async def test_a_subscription_ends_with_its_message_or_its_target(office, what):
    office.shell.answer = DeliveryOutcome(status="refused" if what == "refused" else "delivered")
    async with office.open() as hub:
        await hub.directory.register(outsider())
        await office.tell(OUTSIDE, notify_when_idle=True)
        if what == "forgotten":
            await hub.directory.forget(OUTSIDE)
        await hub.directory.register(outsider(generation=2 if what == "new generation" else 1))
        await hub.directory.report_idle(OUTSIDE)
        await hub.wait_idle()
        assert office.signals == []


async def test_open_keeps_only_what_the_adapter_confirms(office, durable_database):
    child, alive = "agent:shell-1:c", "session:alive"
    office.shell.alive = {child, alive}
    async with office.open(durable_database) as hub:
        await hub.directory.register(outsider(display_name="dead", status="running"))
        await hub.directory.register(outsider(child, parent_address=OUTSIDE))
        await hub.directory.register(outsider(alive, display_name="alive"))
        await hub.directory.cursors.set(alive, "17")
        watch = await office.tell("dead", "", notify_when_idle=True)
    async with office.open(durable_database) as hub:
        report = await hub.directory.recovery()
        assert (report.unavailable, report.released_names) == ((child, OUTSIDE), ("dead",))
        assert report.dropped_subscriptions == (watch.message_id,)
        outcomes = [await office.tell(to) for to in ("alive", "dead", OUTSIDE)]
        assert [outcome.status for outcome in outcomes] == ["delivered", "refused", "unavailable"]
        assert await hub.directory.cursors.get(alive) == "17"
    async with office.open(durable_database, adapters=[]) as hub:
        assert (await hub.directory.recovery()).unavailable == (alive,)


async def test_forgetting_a_runtime_frees_its_name_and_ends_its_children(office, database):
    async with office.open(database) as hub:
        await hub.directory.register(outsider(display_name="shell"))
        await hub.directory.register(outsider("session:c", parent_address=OUTSIDE, display_name="c"))
        await hub.directory.cursors.set(OUTSIDE, "17")
        with pytest.raises(Conflict, match="held by session:shell-1"):
            await office.named("shell")
        for _ in "12":
            await hub.directory.forget(OUTSIDE)
        assert [entry.status for entry in await hub.directory.list()] == ["archived"]
        assert await hub.directory.cursors.all() == {}
        for name in ("shell", "c"):
            assert "stale" in (await office.tell(name)).reason
            await office.named(name)
            assert (await office.tell(name)).status == "delivered"


async def test_a_ring_through_an_outside_runtime_stops(office):
    async with office.open() as hub:
        await hub.directory.register(outsider())
        await hub.directory.register(outsider("session:other"))
        outcomes = [await office.tell(OUTSIDE)]
        while outcomes[-1].status == "delivered" and len(outcomes) < 20:
            cause = outcomes[-1].message_id
            outcomes.append(
                await hub.directory.send(OUTSIDE, "on", sender="session:other", in_reply_to=cause)
            )
        assert (len(outcomes), office.shell.got[-1].sender) == (10, "session:other")


async def test_a_bad_registration_is_refused_and_changes_nothing(office):
    async with office.open() as hub:
        bob = await office.named("bob")
        await hub.directory.register(outsider(generation=2, display_name="shell"))
        before = await hub.directory.list()
        for error, complaint, call in [
            (Conflict, "generation 2", partial(hub.directory.register, outsider())),
            (Conflict, "another tenant", partial(hub.directory.register, outsider(generation=2, tenant="t"))),
            (
                Conflict,
                "is held",
                partial(hub.directory.register, outsider(generation=2, display_name="bob")),
            ),
            (InvalidInput, "coordinator's sessions", partial(hub.directory.register, outsider(bob.address))),
            (InvalidInput, "coordinator's sessions", partial(hub.directory.forget, bob.address)),
            (InvalidInput, "malformed", partial(hub.directory.resolve, "session:")),
            (NotFound, "register it first", partial(hub.directory.report_idle, "session:who")),
            (NotFound, "register it first", partial(hub.directory.send, "bob", "hi", sender="session:who")),
        ]:
            with pytest.raises(error, match=complaint):
                await call()
        assert await hub.directory.list() == before
        assert (await hub.directory.resolve("shell")).address == OUTSIDE
    async with office.open(adapters=[]) as hub:
        with pytest.raises(InvalidInput, match="no adapter"):
            await hub.directory.register(outsider())


@pytest.mark.parametrize(
    ("adapters", "complaint"),
    [([Shell(), Shell()], "two adapters"), ([object()], "runtime_kind"), (7, "list")],
)
async def test_bad_adapters_are_refused_at_open(office, adapters, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        async with office.open(adapters=adapters):
            pass


def test_the_team_example_runs_twice_on_one_database(tmp_path):
    command = [sys.executable, Path(__file__).parents[2] / "examples" / "team.py"]
    for _ in "12":
        output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=True)
        assert sorted(output.stdout.splitlines()) == [
            "editor: counter is idle",
            "editor: told counter: delivered",
            "editor: told writer: delivered",
            "writer: the counter found 6 words",
        ]
