"""Looking at sessions, deleting them, and what retention removes."""

from functools import partial

import anyio
import pytest

from coordinator import Busy, InvalidInput, NotFound, Subtask

from .rigs import CHAT, DAY, HOUR, MOMENT, Gates, Outside, echo, gather, inputs_of, result_of, settled, until


async def counter(turn):
    turn.state["count"] = turn.state.get("count", 0) + 1
    if turn.message.body == "compact":
        turn.compact(f"summary {turn.state['count']}")
    return turn.state["count"]


async def test_status_says_what_a_session_does_since_when_and_its_backlog(open_hub):
    gates = Gates()
    async with open_hub(gates.chat, max_running=1) as hub:
        alice, bob = hub.session("chat", "alice"), hub.session("chat", "bob")
        idle = await alice.status()
        assert (idle.state, idle.submission_id, idle.since, idle.backlog) == ("idle", None, None, 0)
        assert await hub.sessions() == []
        first, *_ = await alice.send_many(["hold", "b", "c"])
        waiting = await bob.send("d")
        await gates.reached("hold")
        running, queued = await alice.status(), await bob.status()
        assert (running.state, running.submission_id, running.backlog) == ("running", first.submission_id, 2)
        assert running.since >= first.accepted_at
        assert (queued.state, queued.since) == ("queued", waiting.accepted_at)
        assert "slot" in queued.reason
        statistics = hub.statistics()
        assert (statistics.running, statistics.waiting_for_slot, statistics.busy_sessions) == (1, 1, 2)
        gates.open("hold")
        await hub.wait_idle()
        assert await alice.status() == idle


async def test_sessions_are_listed_in_pages_and_by_agent_or_tenant(open_hub):
    async with open_hub(echo, counter) as hub:
        for id in ("c", "B", "é", "a"):
            await hub.session("echo", id).prompt("go", tenant="acme" if id in "ac" else None)
        receipt = await hub.session("counter", "a", "work").send("go")
        pages = [await hub.sessions(limit=2)]
        while pages[-1]:
            pages.append(await hub.sessions(limit=2, after=pages[-1][-1].key))
        assert [[info.id for info in page] for page in pages] == [["a", "B"], ["a", "c"], ["é"], []]
        (info,) = await hub.sessions(agent="counter")
        assert (info.agent, info.id, info.name, info.uid) == ("counter", "a", "work", receipt.uid)
        assert await hub.sessions(agent="count") == []
        assert [info.id for info in await hub.sessions(tenant="acme")] == ["a", "c"]
        assert [info.id for info in await hub.sessions(tenant=None, agent="echo")] == ["B", "é"]


async def test_statistics_count_what_happened(open_hub):
    async def chat(turn):
        await turn.take()
        return await turn.step("step", echo, turn) if turn.message.body else 1 / 0

    async with open_hub(chat, sinks=[Outside().sink]) as hub:
        before = hub.statistics()
        await hub.session("chat", "alice").send_many(list("abb"), keys=list("122"), reply_to=CHAT)
        await hub.session("chat", "bob").send("")
        await hub.wait_idle()
        after = hub.statistics()
    counts = {"submissions": 3, "duplicates": 1, "turns": 2, "joins": 1, "completed": 2, "failed": 1}
    counts |= {"steps": 1, "deliveries": 1, "recoveries": 0, "restarts": 0, "running": 0}
    assert {name: getattr(after, name) for name in counts} == counts
    assert after.commits > before.commits
    assert before.turns == 0


async def test_wait_idle_waits_for_turns_and_deliveries(open_hub):
    gates, idle = Gates(), []

    async def wait_idle():
        await hub.wait_idle()
        idle.append(True)

    async with open_hub(gates.chat, sinks=[Outside(lambda _: gates.stop_at("sink")).sink]) as hub:
        await hub.wait_idle()
        await hub.session("chat", "alice").send("hold", reply_to=CHAT)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(wait_idle)
            for gate in ("hold", "sink"):
                await gates.reached(gate)
                await anyio.sleep(MOMENT)
                assert not idle
                gates.open(gate)


async def test_a_backup_under_load_holds_all_that_was_acknowledged_and_overwrites_nothing(open_hub, tmp_path):
    path = tmp_path / "backup.db"
    async with open_hub(counter) as hub:
        session = hub.session("counter", "alice")
        receipts = await session.send_many(["go"] * 20)
        await gather(partial(hub.backup, path), partial(hub.session("counter", "bob").send, "go"))
        for target, cause in [(path, "exists"), (tmp_path / "missing" / "backup.db", "folder")]:
            with pytest.raises(InvalidInput, match=cause):
                await hub.backup(target)
        assert await result_of(session) == 21
    async with open_hub(counter, database=path) as hub:
        assert [s.result for s in await settled(hub, receipts)] == list(range(1, 21))


async def test_delete_removes_a_sessions_data_but_not_its_keys_or_its_offsets(open_hub):
    async with open_hub(counter) as hub:
        session, neighbour = hub.session("counter", "alice"), hub.session("counter", "alice", "other")
        await session.delete()
        id = (await session.prompt("compact", key="k")).submission_id
        await neighbour.prompt("go")
        await session.delete()
        await session.delete()
        assert (await session.history(), await hub.get(id)) == ([], None)
        assert [info.name for info in await hub.sessions()] == ["other"]
        with pytest.raises(NotFound):
            await hub.wait(id)
        again = await session.send("compact", key="k", join=False)
        assert (again.submission_id, again.duplicate) == (id, True)
        assert (await result_of(session), await result_of(neighbour)) == (1, 2)
        assert [entry.offset for entry in await session.history()] == [4, 5]


async def test_delete_is_refused_while_anything_is_unsettled(open_hub):
    gates = Gates()
    async with open_hub(gates.chat) as hub:
        session = hub.session("chat", "alice")
        receipt = await session.send("hold")
        with pytest.raises(Busy, match="unsettled"):
            await session.delete()
        gates.open("hold")
        assert (await hub.wait(receipt.submission_id)).result == "hold"


async def test_a_watch_follows_its_session_through_a_delete(open_hub):
    async with open_hub(echo) as hub:
        session = hub.session("echo", "alice")
        async with session.watch() as events:
            await session.prompt("old")
            await session.delete()
            await session.prompt("new")
            await hub.stop()
            assert [event.offset async for event in events][-2:] == [3, 4]


# Retention


@pytest.mark.virtual_time
@pytest.mark.any_backend
async def test_nothing_is_deleted_without_retain(open_hub):
    async with open_hub(echo) as hub:
        settlement = await hub.session("echo", "alice").prompt("go")
    await anyio.sleep(100 * DAY)
    async with open_hub(echo) as hub:
        await anyio.sleep(2 * HOUR)
        assert await hub.wait(settlement.submission_id) == settlement


@pytest.mark.virtual_time
@pytest.mark.reopens
async def test_retention_removes_old_work_but_not_state_the_newest_summary_or_keys(open_hub):
    async with open_hub(counter, retain=HOUR) as hub:
        session = hub.session("counter", "alice")
        old = await session.send_many(["compact", "compact", "go"], keys=list("abc"))
        await anyio.sleep(0.9 * HOUR)
        assert len(await settled(hub, old)) == 3
        await session.prompt("recent")
        await anyio.sleep(0.4 * HOUR)
        assert [await hub.get(receipt.submission_id) for receipt in old] == [None] * 3
        assert [entry.kind for entry in await session.history()] == ["summary", "input", "settlement"]
    await anyio.sleep(29.9 * DAY)
    async with open_hub(counter, retain=HOUR) as hub:
        session = hub.session("counter", "alice")
        await anyio.sleep(1)
        assert [entry.data for entry in await session.history()] == ["summary 2"]
        assert (await session.send("go", key="c")).duplicate
        assert await result_of(session) == 5
        assert (await session.history(limit=1))[0].offset == 12


@pytest.mark.virtual_time
@pytest.mark.reopens
async def test_retention_keeps_all_that_an_unsettled_turn_can_replay(open_hub):
    views = []

    async def chat(turn):
        if turn.message.body == "long":
            joined = [message.body for message in await turn.take()]
            results = (await turn.call("call", Subtask("task", "echo", "x" * 5000))).results
            views.append((joined, results, await turn.history()))
            await turn.sleep("sleep", 10 * DAY + 3 * HOUR)

    async with open_hub(chat, echo, retain=HOUR) as hub:
        await hub.session("chat", "alice").prompt("earlier")
        receipts = await hub.session("chat", "alice").send_many(["long", "joined"])
        await anyio.sleep(1)
    await anyio.sleep(10 * DAY)
    async with open_hub(chat, echo, retain=HOUR) as hub:
        assert [s.outcome for s in await settled(hub, receipts)] == ["completed"] * 2
        assert views[0] == views[1]
        assert (views[1][0], views[1][1]["task"].result, len(views[1][2])) == (["joined"], "x" * 5000, 2)
        await anyio.sleep(3 * HOUR)
        assert await inputs_of(hub.session("chat", "alice")) == []
        assert [info.agent for info in await hub.sessions()] == ["chat"]


@pytest.mark.virtual_time
async def test_retention_keeps_a_result_that_is_still_owed(open_hub):
    heard = []

    async def parent(turn):
        if turn.message.type == "completion":
            heard.append(await turn.hub.read(turn.message.data["resources"][0]["uri"]))
        else:
            await turn.spawn("spawn", Subtask("task", "echo", "x" * 5000))
            await turn.sleep("sleep", 3 * HOUR)

    async with open_hub(parent, echo, retain=HOUR) as hub:
        await hub.session("parent", "alice").prompt("go")
        await hub.wait_idle()
    assert heard == ["x" * 5000]


@pytest.mark.virtual_time
async def test_retention_goes_on_past_a_page_and_a_session_that_it_must_leave(open_hub):
    async def chat(turn):
        if turn.message.body == "park":
            await turn.ask("approve", None)
        while await turn.take(lambda message: message.body == "go"):
            pass

    async with open_hub(chat, retain=60) as hub:
        await hub.session("chat", "parked").send_many(["kept", "park"])
        receipts = await hub.session("chat", "busy").send_many(["go"] * 300)
        await hub.wait(receipts[-1].submission_id)

        async def is_gone():
            return not await hub.session("chat", "busy").history(limit=1)

        with anyio.fail_after(200):
            await until(is_gone)
        assert await inputs_of(hub.session("chat", "parked")) == ["kept", "park"]
