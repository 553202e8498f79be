"""Three escaped names make a session key, and two such keys are more than an index entry holds."""

import random

from coordinator import Agent, Subtask, open_coordinator


async def test_the_longest_names_work_for_sessions_keys_and_subagents(database):
    rng = random.Random(1)
    agent, id, name, key = ("".join(chr(rng.randrange(0x100, 0x800)) for _ in range(128)) for _ in range(4))

    async def handler(turn):
        if turn.message.body == "child":
            return "done\0"
        completion = await turn.call(name, Subtask(name, agent, "child"))
        return completion.results[name].result

    async with open_coordinator(database, agents=[Agent(agent, handler)]) as hub:
        session = hub.session(agent, id, name)
        assert (await session.prompt("parent", key=key, tenant=id)).result == "done\0"
        assert (await session.prompt("parent", key=key, tenant=id)).result == "done\0"
        assert len(await session.history(kinds=["input"])) == 1
        assert session.key in [info.key for info in await hub.sessions(agent=agent, tenant=id)]
        await session.delete()
        assert await session.history() == []
