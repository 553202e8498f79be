"""`failures` and `schedules`."""

import pytest
import trio

from coordinator import Agent, open_coordinator
from coordinator_storage import open_store
from coordinator_storage.environment import Environment, Tuning

from .scene import HOSTILE, Later, chat, key, run, run_json

AGENTS = [Agent("chat", chat), Agent("chat2", chat)]


def test_failures_and_schedules_are_listed(durable_database):
    class SmallPages(Environment):
        tuning = Tuning(page_rows=1)

    async def fill():
        for seconds, agent, id in (-7200, "chat", "early"), (0, "chat2", "late"):
            async with open_coordinator(durable_database, agents=AGENTS, environment=Later(seconds)) as hub:
                session = hub.session(agent, id)
                await session.send_many(["fail", "hi"])
                await hub.wait_idle()
                await session.schedule(HOSTILE, "go", every=2_592_000)
                await session.send("hang")
                await session.abort()
                await hub.wait_idle()
        async with open_store(durable_database, read_only=True, environment=SmallPages()) as store:
            return [failure async for failure in store.inspector.failures()]

    def listed(command, *options):
        return [row["session_key"].split(":")[2] for row in run_json(command, durable_database, *options)]

    assert trio.run(fill) == run_json("failures", durable_database)
    assert listed("failures") == listed("failures", "--since", "2.5h") == ["late", "early"]
    assert listed("failures", "--since", "1h") == listed("failures", "--limit", 1) == ["late"]
    assert listed("failures", "--since", "2999-01-31T09:00") == []
    assert listed("failures", "--agent", "chat") == listed("schedules", "--agent", "chat") == ["early"]
    assert {row["outcome"] for row in run_json("failures", durable_database, "--aborted")} == {"aborted"}
    assert run_json("status", durable_database)["failed_last_hour"] == 1
    assert sorted(listed("schedules")) == ["early", "late"]
    printed = run("failures", durable_database).stdout + run("schedules", durable_database).stdout
    assert all(
        words in printed for words in ("JOINED", "raised: RuntimeError", "every 2592000 s", key("early"))
    )
    assert printed.replace("\n", "").isprintable()


@pytest.mark.parametrize("since", ["1", "-1h", "1y", "yesterday", ""])
def test_a_bad_since_is_wrong_usage(scene, since):
    result = run("failures", scene, f"--since={since}")
    assert (result.exit_code, "like 30m, 1h or 7d" in result.stderr) == (2, True)
