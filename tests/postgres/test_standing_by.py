"""An owner that has been replaced waits as any standby does."""

from itertools import pairwise

import pytest
import trio

from coordinator import Agent, Unavailable, open_coordinator
from coordinator_storage import open_store
from coordinator_storage.journal.postgres.ownership import Ownership

from .test_ownership import let_the_heartbeat_expire
from .test_servers import echo


async def test_an_ex_owner_polls_ten_times_a_second_and_says_so_once(
    postgres_database, autojump_clock, caplog, monkeypatch
):
    claim, claimed_at = Ownership.claim, []

    async def timed_claim(ownership):
        claimed_at.append(trio.current_time())
        await claim(ownership)

    async with open_coordinator(
        f"{postgres_database}&takeover_after=600", agents=[Agent("echo", echo)]
    ) as hub:
        let_the_heartbeat_expire(postgres_database)
        async with open_store(f"{postgres_database}&takeover_after=600"):
            monkeypatch.setattr(Ownership, "claim", timed_claim)
            with pytest.raises(Unavailable):
                await hub.session("echo", "alice").send("fenced")
            await trio.sleep(8)
            with pytest.raises(Unavailable, match="in use by pid"):
                await hub.session("echo", "alice").send("refused")
        await trio.sleep(0.15)
        assert (await hub.session("echo", "alice").prompt("back")).result == "back"
    assert max(later - earlier for earlier, later in pairwise(claimed_at)) < 0.11
    said = [(record.levelname, record.message.partition(":")[0]) for record in caplog.records]
    assert said == [
        ("ERROR", "the database failed, and reopens"),
        ("WARNING", "another owner has taken over, so this one stands by"),
    ]
