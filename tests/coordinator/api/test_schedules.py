"""Schedules, and messages and sleeps that are for a given time."""

from datetime import UTC, datetime, timedelta

import anyio
import pytest

from coordinator import Agent, InvalidInput, Limits, Message, NotFound, Route, Subtask
from coordinator_storage.schedules.tables import SCHEDULED_MESSAGES

from .rigs import CHAT, DAY, HOUR, MOMENT, Gates, Outside, echo, inputs_of, result_of, until, until_state

LONG_AGO = datetime(2001, 1, 1, tzinfo=UTC)


def moment(ms):
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=ms)


def now_of(hub):
    return hub._root.environment.now_ms()


class Runs(list):
    """The due time of each turn of `chat`."""

    async def chat(self, turn):
        self.append(turn.schedule and turn.schedule.due_at)
        return turn.message.body


async def test_a_run_knows_its_schedule_and_replies_to_its_route(open_hub):
    async def chat(turn):
        return turn.schedule and [turn.schedule.name, turn.schedule.due_at, turn.message.data, turn.tenant]

    outside = Outside()
    async with open_hub(chat, sinks=[outside.sink]) as hub:
        session = hub.session("chat", "alice")
        made = await session.schedule(
            "digest", Message("go", data=7), every=0.02, reply_to=CHAT, tenant="acme"
        )
        await until(lambda: outside.delivered)
        name, due_at, *rest = outside.delivered[0].data["result"]
        assert (name, (due_at - made.next_at) % 20, rest) == ("digest", 0, [7, "acme"])
        assert [await session.unschedule("digest") for _ in range(2)] == [True, False]
        assert await session.schedules() == await hub.schedules() == []
        assert await result_of(session, tenant="acme") is None


@pytest.mark.virtual_time
async def test_a_period_first_fires_after_one_and_does_not_drift(open_hub):
    async def chat(turn):
        await runs.chat(turn)
        await anyio.sleep(13)

    runs = Runs()
    async with open_hub(chat) as hub:
        began, session = now_of(hub), hub.session("chat", "alice")
        await session.schedule("tick", "go", every=60)
        await anyio.sleep(330)
        assert runs == [began + n * 60_000 for n in range(1, 6)]
        (schedule,) = await session.schedules()
        assert (schedule.next_at, schedule.last_due_at, schedule.last_outcome) == (
            began + 360_000,
            runs[-1],
            "completed",
        )
        assert (schedule.every, schedule.skipped, schedule.last_error) == (60, 0, None)


@pytest.mark.virtual_time
@pytest.mark.reopens
async def test_the_same_schedule_changes_nothing_and_another_replaces_it(restarting):
    runs = Runs()
    async with restarting(runs.chat) as hub:
        first = await hub.session("chat", "alice").schedule("tick", "one", every=HOUR)
    await anyio.sleep(HOUR / 2)
    async with restarting(runs.chat) as hub:
        session, commits = hub.session("chat", "alice"), hub.statistics().commits
        assert await session.schedule("tick", "one", every=HOUR) == first
        assert hub.statistics().commits == commits
        assert (await session.schedule("tick", "two", every=HOUR)).next_at == now_of(hub) + HOUR * 1000
        assert hub.statistics().commits == commits + 1
        await anyio.sleep(HOUR + 1)
        assert await inputs_of(session) == ["two"]


@pytest.mark.virtual_time
@pytest.mark.reopens
@pytest.mark.parametrize(("catch_up", "is_run"), [(None, True), (2 * HOUR, True), (HOUR / 2, False)])
async def test_missed_times_fold_into_one_run_unless_it_is_too_late(restarting, catch_up, is_run):
    runs = Runs()
    async with restarting(runs.chat) as hub:
        made = await hub.session("chat", "alice").schedule("digest", "go", cron="@daily", catch_up=catch_up)
        wait = (made.next_at - now_of(hub)) / 1000
    await anyio.sleep(wait + 3 * DAY + HOUR)
    async with restarting(runs.chat) as hub:
        await anyio.sleep(1)
        (schedule,) = await hub.schedules()
    assert runs == [made.next_at + 3 * DAY * 1000] * is_run
    assert (schedule.skipped, schedule.next_at) == (not is_run, made.next_at + 4 * DAY * 1000)


@pytest.mark.virtual_time
@pytest.mark.parametrize(("overlap", "runs", "skipped"), [("skip", 1, 4), ("queue", 3, 2)])
async def test_a_run_whose_last_is_unsettled_is_skipped_or_queued_up_to_the_backlog(
    open_hub, overlap, runs, skipped
):
    gates = Gates()
    async with open_hub(gates.chat, limits=Limits(backlog=2)) as hub:
        session = hub.session("chat", "alice")
        await session.schedule("tick", "hold", every=10, overlap=overlap)
        await anyio.sleep(55)
        gates.open("hold")
        await hub.wait_idle()
        assert (len(gates.arrivals), (await session.schedules())[0].skipped) == (runs, skipped)


async def test_an_abort_ends_a_run_and_a_deletion_the_schedule(open_hub):
    gates = Gates()
    async with open_hub(gates.chat) as hub:
        session = hub.session("chat", "alice")
        await session.schedule("now", "hold", at=LONG_AGO)
        await session.schedule("later", "go", every=DAY)
        await gates.reached("hold")
        await session.abort(delayed=True)
        await hub.wait_idle()
        later, now = await session.schedules()
        assert (now.next_at, now.last_outcome, now.last_error.code) == (None, "aborted", "aborted")
        assert later.next_at is not None
        assert await session.schedule("now", "hold", at=LONG_AGO) == now
        await session.delete()
        assert await hub.schedules() == []
    assert gates.arrivals == ["hold"]


@pytest.mark.virtual_time
async def test_a_sooner_schedule_wakes_the_timer_and_the_rest_cost_nothing(open_hub):
    runs = Runs()
    async with open_hub(runs.chat) as hub:
        await hub.session("chat", "a").schedule("x", "go", every=DAY)
        await anyio.sleep(1)
        soon = await hub.session("chat", "b").schedule("x", "go", at=moment(now_of(hub) + 5000))
        await anyio.sleep(6)
        commits = hub.statistics().commits
        await anyio.sleep(DAY / 2)
        assert (runs, hub.statistics().commits) == ([soon.next_at], commits)


async def test_the_hub_lists_them_in_pages(open_hub):
    async with open_hub(echo) as hub:
        made = [
            await hub.session("echo", id).schedule(name, "go", every=DAY) for id in "ab" for name in "xyz"
        ]
        first = await hub.schedules(limit=4)
        assert first + await hub.schedules(after=(first[-1].session_key, first[-1].name)) == made


@pytest.mark.virtual_time
async def test_retention_spares_a_subagent_that_has_a_schedule(open_hub):
    async def parent(turn):
        await turn.call("help", Subtask("only", "child", "begin"))

    async def child(turn):
        await turn.session.schedule("tick", "go", every=HOUR)

    async with open_hub(parent, child, retain=10) as hub:
        await result_of(hub.session("parent", "alice"))
        await anyio.sleep(HOUR + 1)
        assert (await hub.schedules())[0].last_outcome == "completed"


async def test_a_refused_schedule_leaves_the_old_one_and_makes_no_session(open_hub):
    async with open_hub(echo) as hub:
        alice, bob = hub.session("echo", "alice"), hub.session("echo", "bob")
        old = await alice.schedule("x", "go", every=DAY, tenant="acme")
        for options in (
            {"cron": "0 0 31 2 *"},
            {"cron": "@daily", "tz": "Mars/Olympus"},
            {"every": 1, "overlap": "both"},
            {"every": 1, "catch_up": 0},
            {"every": 1, "reply_to": Route("nowhere", 1)},
        ):
            for session in alice, bob:
                with pytest.raises(InvalidInput):
                    await session.schedule("x", "go", **options)
        with pytest.raises(NotFound):
            await alice.schedule("x", "go", every=1, tenant="other")
        assert await hub.schedules() == [old]
        assert [it.id for it in await hub.sessions()] == ["alice"]


@pytest.mark.virtual_time
@pytest.mark.reopens
async def test_a_message_and_a_sleep_keep_their_times_through_a_restart(restarting):
    async def chat(turn):
        if turn.message.body == "sleep":
            await turn.sleep("rest", until=moment(due))
        return round((await turn.now()).timestamp() * 1000)

    async with restarting(chat) as hub:
        due = now_of(hub) + HOUR * 1000
        sent = await hub.session("chat", "a").send("go", at=moment(due), key="k")
        slept = await hub.session("chat", "b").send("sleep")
        await until_state(hub.session("chat", "b"), "waiting")
        assert (await hub.session("chat", "b").status()).waiting_for[0].due_at == due
    await anyio.sleep(60)
    async with restarting(chat) as hub:
        assert [(await hub.wait(it.submission_id)).result for it in (sent, slept)] == [due, due]
        assert (await hub.session("chat", "a").send("go", at=moment(due), key="k")).duplicate


async def test_a_time_that_is_past_is_now_and_one_that_is_unclear_is_refused(open_hub):
    async def chat(turn):
        await turn.sleep("rest", until=LONG_AGO)
        for arguments in {}, {"seconds": 1, "until": LONG_AGO}, {"until": datetime(2031, 1, 1)}:
            with pytest.raises(InvalidInput):
                await turn.sleep("rest", **arguments)

    async with open_hub(Agent("chat", chat)) as hub:
        session = hub.session("chat", "alice")
        await result_of(session, at=LONG_AGO)
        for options in (
            {"at": datetime(2031, 1, 1)},
            {"at": LONG_AGO, "delay": 1},
            {"delay": 1, "interrupt": True},
        ):
            with pytest.raises(InvalidInput):
                await session.send("go", **options)
        await anyio.sleep(MOMENT)
        assert await inputs_of(session) == ["go"]


@pytest.mark.virtual_time
async def test_a_single_time_waits_behind_its_last_run_and_for_room_and_fires_once(open_hub):
    runs, gates = Runs(), Gates()

    async def chat(turn):
        await runs.chat(turn)
        await gates.chat(turn)

    async with open_hub(chat, limits=Limits(backlog=1)) as hub:
        session = hub.session("chat", "alice")
        for ms in 1, 2, 3:
            await session.schedule("snooze", "hold", at=moment(ms))
            await anyio.sleep(1)
        gates.open("hold")
        await anyio.sleep(60)
        assert (await session.schedule("snooze", "reworded", at=moment(3))).next_at is None
        await anyio.sleep(60)
        assert (await session.schedules())[0].skipped == 0
    assert runs == [1, 2, 3]


@pytest.mark.virtual_time
async def test_a_schedule_that_has_lost_its_message_holds_up_no_other(open_hub):
    runs = Runs()
    async with open_hub(runs.chat) as hub:
        for name in "damaged", "sound":
            await (session := hub.session("chat", name)).schedule("tick", "go", every=1)
        journal = hub._root.engine.journal
        (tx := journal.begin()).delete(SCHEDULED_MESSAGES, hub.session("chat", "damaged").key, "tick")
        journal.submit(tx)
        await anyio.sleep(20.5)
        await session.unschedule("tick")
    assert len(runs) == 20


async def test_an_empty_zone_is_not_utc(open_hub):
    async with open_hub(echo) as hub:
        with pytest.raises(InvalidInput, match="not a known zone"):
            await hub.session("echo", "alice").schedule("digest", "go", cron="@daily", tz="")


@pytest.mark.virtual_time
@pytest.mark.reopens
async def test_a_missed_time_is_not_lost_to_a_boot_that_rewords_the_message(restarting):
    runs = Runs()
    async with restarting(runs.chat) as hub:
        made = await hub.session("chat", "alice").schedule("digest", "old", cron="@hourly")
    await anyio.sleep(HOUR + 60)
    async with restarting(runs.chat) as hub:
        await hub.session("chat", "alice").schedule("digest", "new", cron="@hourly")
        await anyio.sleep(1)
    assert runs == [made.next_at]


@pytest.mark.virtual_time
@pytest.mark.any_backend
async def test_a_schedule_starts_no_run_during_an_erasure_and_so_cannot_hold_it_up(open_hub):
    gates = Gates()

    async def chat(turn):
        try:
            await gates.stop_at()
        finally:
            with anyio.CancelScope(shield=True):
                await turn.step("clean up", anyio.sleep, 2.7)

    async with open_hub(chat) as hub:
        await hub.session("chat", "alice").schedule("poll", "go", every=0.4, overlap="queue")
        await gates.reached()
        with anyio.fail_after(10):
            await hub.erase("chat", "alice")
        assert (gates.arrivals, await hub.schedules()) == (["gate"], [])
