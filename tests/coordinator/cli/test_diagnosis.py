"""Each cause of a silent chat is named."""

import re

import pytest
import trio

from coordinator import Agent, Rate, open_coordinator
from coordinator_storage import Message, create_direct_agent_submission_input, open_store

from .scene import AGENTS, Later, chat, codes, damage, key, open_scene, run, run_json, until


async def describe(database, id, *, later=0):
    async with open_store(database, read_only=True, environment=Later(later)) as store:
        return await store.inspector.describe(id), await store.inspector.status()


async def test_each_silent_chat_is_explained_beside_a_live_owner(durable_database):
    expected = {
        "ask": ("waiting", ["question"]),
        "sleep": ("waiting", ["sleep"]),
        "delegate": ("waiting", ["subagents"]),
        "hang": ("running", ["running", "backlog"]),
        "fail": ("idle", ["failed"]),
        "nothing": ("idle", ["no_result"]),
        "held": ("idle", ["held"]),
        "delayed": ("idle", ["delayed"]),
        "dead": ("idle", ["outbox_dead"]),
        "flaky": ("idle", ["outbox_blocked", "outbox_retrying"]),
        "plain": ("idle", []),
    }

    def look():
        reports = {id: run_json("show", durable_database, key(id)) for id in expected}
        assert {id: (report["state"], codes(report)) for id, report in reports.items()} == expected
        status = run_json("status", durable_database)
        assert status["owner"]["state"] == "alive"
        assert [status[name] for name in ("unsettled", "questions", "delayed", "held")] == [8, 2, 1, 1]
        assert len(run_json("sessions", durable_database, "--busy")) == 5
        assert len(run_json("history", durable_database, key("plain"), "--limit", 4)) == 4
        assert len(run_json("outbox", durable_database)) == 3
        assert status["failed_last_hour"] == len(run_json("failures", durable_database, "--since", "1h")) == 1
        assert run_json("check", durable_database)["ok"]
        return reports["ask"]["waits"][0]["id"]

    async with open_scene(durable_database) as (hub, ids):
        assert await hub.answer(await trio.to_thread.run_sync(look), "yes")
        assert (await hub.wait(ids["ask"][0])).result == "yes"


def test_a_turn_shows_its_attempts_steps_and_joins(scene, ids):
    host, joined, _, last = ids["hang"]
    turn = run_json("show", scene, host)
    assert (turn["attempt_count"], turn["max_attempts"], turn["joins"]) == (1, 10, [joined])
    calls = {call["name"]: call["preview"] for call in turn["calls"]}
    assert calls == {"think": '"hang"', "take": f'["{joined}"]'}
    assert codes(run_json("show", scene, joined)) == ["joined", "interrupted", "no_owner"]
    assert f"number 4 in its session, behind turn {host}" in run("show", scene, last).output
    assert run_json("show", scene, ids["gather"][1])["settlement"]["result"] == "gather"
    assert run_json("show", scene, ids["delayed"][0])["status"] == "delayed"


def test_a_wait_for_subagents_leads_to_the_one_that_is_stuck(scene, ids):
    first, second = run_json("show", scene, ids["delegate"][0])["subagents"]
    assert (second["state"], second["reason"]) == ("unstarted", "it comes after 'a'")
    assert "an answer to 'approve'" in first["reason"]
    child = run_json("show", scene, first["session_key"])
    assert child["parent_key"] == key("delegate")
    assert run_json("show", scene, child["waits"][0]["id"])["submission_id"] == first["submission_id"]


def test_a_reply_can_be_followed_into_the_outbox(scene, ids):
    (item,) = run_json("show", scene, ids["dead"][0])["outbox"]
    assert [dead["id"] for dead in run_json("outbox", scene, "--dead")] == [item["id"]]
    assert run_json("show", scene, item["id"])["body"]["data"]["result"] == "hello"


@pytest.mark.parametrize("later", [0, 700])
async def test_a_killed_owner_shows_before_its_lease_has_lapsed_and_after(scene, later):
    session, status = await describe(scene, key("hang"), later=later)
    assert (session["state"], status["owner"]["state"]) == ("interrupted", "absent")
    assert status["busy_sessions"] == {"interrupted": 1, "waiting": 4}
    assert codes(session) == ["interrupted", "no_owner", "backlog"]
    assert re.match(r"attempt 1 began \d+ \w+ ago, and its ", session["reasons"][0]["text"])

    damage(scene, "update submissions set attempt_count = 3; delete from markers")
    session, _ = await describe(scene, key("hang"), later=700)
    assert "suspect" in codes(session)
    assert session["reasons"][0]["text"].startswith("attempt 3 began, and its lease lapsed")


async def test_what_is_overdue_points_at_the_owner_or_the_sink(scene):
    for id, words in [
        ("sleep", "a running owner"),
        ("delayed", "a running owner"),
        ("flaky", "not registered"),
    ]:
        session, _ = await describe(scene, key(id), later=86_400)
        assert words in session["reasons"][-1]["text"]


async def test_a_clean_stop_shows_at_once(tmp_path):
    async with open_scene(tmp_path / "bot.db"):
        await trio.sleep(0.1)
    session, status = await describe(tmp_path / "bot.db", key("hang"))
    assert (session["state"], status["owner"]["state"]) == ("stopped", "absent")


async def test_a_queued_turn_is_told_apart_by_what_else_runs(tmp_path):
    database = tmp_path / "bot.db"
    async with open_store(database) as store:
        input = create_direct_agent_submission_input(agent="gone", id="x", message=Message("hi"))
        await store.submissions.admit_direct(input)
        assert codes(await store.inspector.describe(key("x", "gone"))) == ["not_ready"]
        await store.submissions.mark_submission_canonical_ready(input.submission_id)
    assert codes((await describe(database, input.submission_id))[0]) == ["no_owner"]

    async with open_coordinator(database, agents=AGENTS, max_running=1, drain=0) as hub:
        await trio.sleep(0.002)
        await hub.session("chat", "quick").prompt("hi")
        session, status = await describe(database, key("x", "gone"))
        assert (codes(session), status["owner"]["state"]) == (["no_agent"], "alive")
        await hub.session("chat", "first").send("hang")
        await hub.session("chat", "second").send("hi")
        assert codes((await describe(database, key("second")))[0]) == ["no_slot"]
        assert codes((await describe(database, key("x", "gone")))[0]) == ["no_agent"]


@pytest.mark.parametrize("body", ["hang", "ask"])
async def test_an_owner_that_lacks_one_agent_is_not_called_absent(tmp_path, body):
    database = tmp_path / "bot.db"
    async with open_coordinator(database, agents=[Agent("gone", chat)], drain=0) as hub:
        session = hub.session("gone", "x")
        await session.send(body)

        async def has_begun():
            return bool((await describe(database, session.key))[0]["state"] != "queued") and (
                body == "hang" or await hub.questions()
            )

        await until(has_begun)
    async with open_coordinator(database, agents=AGENTS) as hub:
        for question in await hub.questions():
            await hub.answer(question.id, "yes")
        await trio.sleep(0.002)
        await hub.session("chat", "quick").prompt("hi")
        report, status = await describe(database, session.key)
    assert (codes(report)[-1], status["owner"]["state"]) == ("no_agent", "alive")


async def test_a_wait_under_the_handlers_own_timeout_is_a_wait(tmp_path):
    async def impatient(turn):
        with trio.move_on_after(3600):
            await turn.ask("approve", "may I?")

    async with open_coordinator(tmp_path / "bot.db", agents=[Agent("chat", impatient)], drain=0) as hub:
        await hub.session("chat", "alice").send("hi")

        async def is_waiting():
            return (await describe(tmp_path / "bot.db", key("alice")))[1]["busy_sessions"] == {"waiting": 1}

        await until(is_waiting)
        session, _ = await describe(tmp_path / "bot.db", key("alice"))
    assert (session["state"], codes(session)) == ("waiting", ["question"])


async def test_show_names_a_cap_a_debounce_a_rate_a_follow_up_and_a_schedule(tmp_path):
    async def busy(turn):
        if turn.message.body == "listen":
            await turn.take(wait=True)
        while turn.message.body == "rate":
            await turn.step("call", trio.sleep, 0, rate="api")
        await trio.sleep_forever()

    agents = [Agent("chat", busy), Agent("patient", busy, debounce=3600)]
    options = {"rates": [Rate("api", 1, per=3600)], "max_running_per_tenant": 1, "drain": 0}
    async with open_coordinator(path := tmp_path / "bot.db", agents=agents, **options) as hub:
        for agent, body, tenant, code in (
            ("chat", "work", "acme", "running"),
            ("chat", "more", "acme", "tenant_cap"),
            ("chat", "rate", None, "rate"),
            ("chat", "listen", None, "follow_up"),
            ("patient", "type", None, "debounce"),
        ):
            await (session := hub.session(agent, body)).send(body, tenant=tenant)
            with trio.fail_after(10):
                while await session.status() and codes((await describe(path, session.key))[0])[:1] != [code]:
                    await trio.sleep(0.01)
        await session.schedule("digest", "go", cron="@daily")
    shown = (await trio.to_thread.run_sync(run, "show", path, session.key)).stdout
    assert "@daily UTC" in shown
    assert "has no agent" not in shown
    assert (await trio.to_thread.run_sync(run_json, "check", path))["ok"]
    damage(path, "delete from scheduled_messages")
    assert "its message is missing" in (await trio.to_thread.run_sync(run, "check", path)).stdout
