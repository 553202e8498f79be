"""Each integration as a real process, killed in a model's request, in a tool and at an approval.

A framework takes seconds to import, so one process has a session at each of those places when it dies.
"""

import asyncio
import os
import signal
import sys
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from coordinator.aio import open_coordinator
from coordinator_storage import open_store

from ..coordinator.aio.conftest import on_asyncio
from ..coordinator.api.rigs import until
from . import bots
from .provider import client_of, text_of

ROOT = Path(__file__).parents[2]

IN_A_REQUEST = "call look_up 1, call look_up 2"
IN_A_TOOL = "call look_up 3, call look_up 4"
IN_A_ONCE_TOOL = "call charge 5"
AT_AN_APPROVAL = "call look_up 6, call refund 7"
MESSAGES = [IN_A_REQUEST, IN_A_TOOL, IN_A_ONCE_TOOL, AT_AN_APPROVAL]


@asynccontextmanager
async def killed_afterwards(*arguments):
    """Yields the id of each message's submission."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", f"{__package__}.daemon", *arguments, *MESSAGES),
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])},
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        yield {message: (await process.stdout.readline()).decode().strip() for message in MESSAGES}
    finally:
        process.kill()
        await process.communicate()
    assert process.returncode == -signal.SIGKILL


async def until_recorded(database, submission_id, text):
    async def read_calls():
        async with open_store(database, read_only=True) as store:
            return (await store.inspector.describe(submission_id))["calls"]

    while text not in str(await asyncio.to_thread(trio.run, read_calls)):
        await asyncio.sleep(0.02)


@on_asyncio
async def test_a_kill_repeats_only_what_it_cut_short_and_never_a_once_tool(framework, provider, tmp_path):
    database = str(tmp_path / "bot.db")
    places = "mid-answer", "look_up 4", "charge 5"
    provider.hold(*places)
    async with provider.serving() as url, client_of(url) as client:
        async with killed_afterwards(framework, database, url) as ids:
            for place in places:
                await provider.reached(place)
            await until_recorded(database, ids[IN_A_TOOL], "look_up 3 is done")
            await until_recorded(database, ids[AT_AN_APPROVAL], "look_up 6 is done")
            await until_recorded(database, ids[AT_AN_APPROVAL], "'waiting'")
        provider.release()

        agent = bots.make(framework, client, provider.act, instructions="Be brief.")
        async with open_coordinator(database, agents=[agent], lease=1, lock_timeout=20) as hub:
            await until(lambda: hub.session("support", AT_AN_APPROVAL).answer(True))
            results = {message: (await hub.wait(id)).result for message, id in ids.items()}

    assert results[IN_A_REQUEST].endswith("results: look_up 1 is done / look_up 2 is done")
    assert results[IN_A_TOOL].endswith("results: look_up 3 is done / look_up 4 is done")
    assert "results: The call was interrupted" in results[IN_A_ONCE_TOOL]
    assert results[AT_AN_APPROVAL].endswith("results: look_up 6 is done / refund 7 is done")

    requests = Counter(text_of(messages[1]["content"]) for messages in provider.requests)
    assert requests == {IN_A_REQUEST: 3, IN_A_TOOL: 2, IN_A_ONCE_TOOL: 2, AT_AN_APPROVAL: 2}
    calls = Counter(place for place in provider.log if place not in ("request", "mid-answer"))
    assert calls == Counter([*(f"look_up {n}" for n in (1, 2, 3, 4, 4, 6)), "charge 5", "refund 7"])
