"""Inbound policies, held mail and idle notices."""

from functools import partial

import pytest
import trio
from attrs import evolve

from coordinator import NotFound
from coordinator_storage import open_store
from coordinator_storage.testing.base import race

from .post_office import OUTSIDE, PostOffice, outsider, verdict

HOUR_MS = 3_600_000


@pytest.fixture
def office():
    return PostOffice()


async def answer_later(envelope):
    await trio.lowlevel.checkpoint()
    return envelope.body


@pytest.mark.parametrize("inbound", [lambda envelope: envelope.body, answer_later])
async def test_the_agents_policy_decides_unless_the_session_has_its_own(office, inbound):
    async with office.open(inbound=inbound) as hub:
        bob = await office.named("bob")
        bodies = ("accept", "hold", "refuse", "nonsense")
        assert [(await office.tell("bob", body)).status for body in bodies] == [
            "delivered",
            "held",
            "refused",
            "refused",
        ]
        await bob.set_inbound("hold")
        await office.tell("bob", "accept")
        assert [(it.kind, it.message.body) for it in await hub.directory.held(bob.address)] == [
            ("default", "hold"),
            ("explicit", "accept"),
        ]
        for policy, body, status in (("accept", "refuse", "delivered"), ("refuse", "accept", "refused")):
            await bob.set_inbound(policy)
            assert (await office.tell("bob", body)).status == status
        await bob.set_inbound(None)
        assert (await office.tell("bob", "hold")).status == "held"


@pytest.mark.parametrize("inbound", [lambda envelope: 1 / 0, lambda envelope: trio.sleep_forever()])
async def test_a_policy_that_fails_or_hangs_lets_nothing_in(office, inbound, autojump_clock):
    async with office.open(inbound=inbound):
        await office.named("bob")
        assert (await office.tell("bob")).status == "refused"


async def test_mail_does_not_reach_a_generation_that_began_while_it_was_on_its_way(office):
    async def replace_receiver(envelope):
        await bob.delete()
        await office.named("bob")
        return "accept"

    async with office.open(inbound=replace_receiver):
        bob = await office.named("bob")
        assert "generation 1" in (await office.tell("bob")).reason


async def test_held_mail_survives_a_restart_and_is_released_once(office, durable_database):
    async with office.open(durable_database) as hub:
        bob = await office.named("bob")
        await bob.set_inbound("hold")
        kept, unwanted = [await hub.directory.send("bob", body, key=body) for body in ("kept", "unwanted")]
    async with office.open(durable_database) as hub:
        directory = hub.directory
        assert [it.message.body for it in await directory.held(bob.address)] == ["kept", "unwanted"]
        released = await race(*[partial(directory.release, bob.address, kept.message_id)] * 3)
        assert released[0].status == "delivered"
        assert [await directory.release(bob.address, kept.message_id)] * 3 == released
        assert await directory.send("bob", "kept", key="kept") == released[0]
        assert [await directory.discard(bob.address, unwanted.message_id) for _ in "12"] == [True, False]
        assert "discarded" in (await directory.release(bob.address, unwanted.message_id)).reason
        with pytest.raises(NotFound, match="holds no message"):
            await directory.release("session:other", kept.message_id)
        await hub.wait_idle()
        assert (office.got("bob"), await directory.held(bob.address)) == (["kept"], [])


async def test_a_session_with_the_longest_address_can_hold_and_release(office, database):
    async with office.open(database) as hub:
        session = hub.session("bot", ":" * 256, "%" * 256)
        await session.set_inbound("hold")
        outcome = await office.tell(session.address)
        assert len(await hub.directory.held(session.address)) == 1
        assert (await hub.directory.release(session.address, outcome.message_id)).status == "delivered"


async def test_the_hundred_and_first_hold_is_refused(office, database):
    async with office.open(database) as hub:
        bob = await office.named("bob")
        await bob.set_inbound("hold")
        outcomes = await race(*[partial(hub.directory.send, "bob", "hi")] * 101)
        assert [verdict(outcome) for outcome in outcomes if outcome.status != "held"] == [
            "refused: the receiver's mailbox is full: it holds 100 messages"
        ]
        assert len(await hub.directory.held(bob.address)) == 100


async def test_a_release_that_finds_no_room_leaves_the_mail_held(office):
    async with office.open() as hub:
        bob = await office.busy("bob")
        await bob.set_inbound("hold")
        ids = [(await hub.directory.send("bob", "hi")).message_id for _ in range(51)]
        statuses = [(await hub.directory.release(bob.address, id)).status for id in ids]
        assert statuses == ["queued"] * 50 + ["held"]
        office.unblock.set()
        await hub.wait_idle()
        assert (await hub.directory.release(bob.address, ids[-1])).status == "delivered"


@pytest.mark.parametrize(("restart", "set_back_ms"), [(False, 0), (True, 0), (True, HOUR_MS)])
async def test_a_default_hold_lapses_and_an_explicit_one_does_not(
    office, tmp_path, autojump_clock, restart, set_back_ms
):
    async def wait_out():
        await trio.sleep(290)
        assert len(await office.hub.directory.held(bob.address)) == 2
        await trio.sleep(20)
        assert [it.kind for it in await office.hub.directory.held(bob.address)] == ["explicit"]
        assert "lapsed" in (await office.hub.directory.receipt(outcome.message_id)).reason

    async with office.open(tmp_path / "db", inbound=lambda envelope: "hold"):
        bob = await office.named("bob")
        outcome = await office.tell("bob")
        await bob.set_inbound("hold")
        await office.tell("bob")
        if not restart:
            await wait_out()
    if restart:
        office.clock.ahead_ms = -set_back_ms
        async with office.open(tmp_path / "db"):
            await wait_out()


async def test_mail_that_expired_while_it_was_held_is_refused_on_release(office):
    async with office.open() as hub:
        bob = await office.named("bob")
        await bob.set_inbound("hold")
        outcome = await office.tell("bob")
        office.clock.ahead_ms = 25 * HOUR_MS
        assert (
            verdict(await hub.directory.release(bob.address, outcome.message_id)) == "refused: it has expired"
        )
        assert await hub.directory.held(bob.address) == []


async def test_deleting_a_session_refuses_its_held_mail_and_forgets_its_policy(office):
    async with office.open() as hub:
        bob = await office.named("bob")
        await bob.set_inbound("hold")
        outcome = await office.tell("bob", "old")
        await bob.delete()
        await office.named("bob")
        assert "deleted" in (await hub.directory.release(bob.address, outcome.message_id)).reason
        await office.tell("bob", "new")
        await hub.wait_idle()
        assert office.got("bob") == ["new"]


async def test_mail_held_for_another_generation_is_refused_on_release(office, durable_database):
    async with office.open(durable_database):
        bob = await office.named("bob")
        await bob.set_inbound("hold")
        outcome = await office.tell("bob")
    async with open_store(durable_database) as store:
        held = await store.directory.mailboxes.take_held(bob.address, outcome.message_id)
        await store.directory.mailboxes.hold(evolve(held, message=evolve(held.message, to_generation=7)))
    async with office.open(durable_database) as hub:
        assert "generation 7" in (await hub.directory.release(bob.address, outcome.message_id)).reason


# Idle notices


async def test_a_session_that_is_idle_already_fires_at_once(office):
    async with office.open() as hub:
        bob = await office.named("bob")
        assert (await office.tell("bob", "", notify_when_idle=True)).status == "subscribed"
        await hub.wait_idle()
        [(who, notice)] = office.signals
        assert (who, notice.type, notice.data["sender"]) == ("ann", "idle", bob.address)


async def test_one_notice_comes_when_all_the_work_is_done_across_a_restart(office, durable_database):
    async with office.open(durable_database):
        await office.busy("bob")
        assert (await office.tell("bob", "more", notify_when_idle=True)).status == "queued"
    async with office.open(durable_database) as hub:
        assert office.signals == []
        office.unblock.set()
        await hub.wait_idle()
        await hub.session("bot", "bob").prompt("again")
        await hub.wait_idle()
    assert [message.body for _, message in office.signals] == ["more", "bob is idle"]
    async with open_store(durable_database) as store:
        assert await store.directory.subscriptions.list() == []


async def test_held_mail_subscribes_only_when_it_is_released(office):
    async with office.open() as hub:
        bob = await office.named("bob")
        await bob.set_inbound("hold")
        outcome = await office.tell("bob", "work", notify_when_idle=True)
        await hub.wait_idle()
        assert office.signals == []
        await hub.directory.release(bob.address, outcome.message_id)
        await hub.wait_idle()
        assert [message.type for _, message in office.signals] == ["message", "idle"]


@pytest.mark.parametrize("what", ["the wall clock", "the timer", "the subscriber is replaced"])
async def test_a_subscription_that_is_void_yields_nothing(office, autojump_clock, what):
    async with office.open(lease=3600) as hub:
        await office.busy("bob")
        await office.tell("bob", "", notify_when_idle=True)
        if what == "the wall clock":
            office.clock.ahead_ms = 13 * HOUR_MS
        elif what == "the timer":
            await hub.session("bot", "bob").send_many(["block"] * 13, join=False)
            await trio.sleep(12.5 * 3600)
        else:
            await hub.session("bot", "ann").delete()
            await office.named("ann")
        office.unblock.set()
        await hub.wait_idle()
        assert office.signals == []


@pytest.mark.parametrize(("hours", "notices"), [(11, 1), (13, 0)])
async def test_a_clock_set_back_does_not_lengthen_a_subscription(
    office, tmp_path, autojump_clock, hours, notices
):
    office.shell.alive.add(OUTSIDE)
    async with office.open(tmp_path / "db") as hub:
        await hub.directory.register(outsider(status="running"))
        assert (await office.tell(OUTSIDE, "", notify_when_idle=True)).status == "subscribed"
    office.clock.ahead_ms = -24 * HOUR_MS
    async with office.open(tmp_path / "db") as hub:
        await trio.sleep(hours * 3600)
        await hub.directory.report_idle(OUTSIDE)
        await hub.wait_idle()
        assert len(office.got("ann", "idle")) == notices
