"""`hub.submissions`: pages of what has settled."""

from datetime import UTC, datetime

import anyio
import pytest

from coordinator import Failure, InvalidInput

from .rigs import MOMENT, Gates, echo, settled


async def moody(turn):
    taken = await turn.take()
    if turn.message.body.startswith("bad"):
        raise ValueError(f"{turn.message.body} and {len(taken)} more")


def ids(records):
    return [record.submission_id for record in records]


async def test_a_failure_is_listed_with_its_session_its_times_and_its_cause(open_hub):
    async with open_hub(moody) as hub:
        session = hub.session("moody", "a:b", "work")
        await session.prompt("good", tenant="acme")
        first, second = await session.send_many(["bad", "next"], tenant="acme")
        await settled(hub, [first, second])
        joined, turn = await hub.submissions(outcome="failed")
        assert (turn.submission_id, turn.session_key) == (first.submission_id, session.key)
        assert (turn.agent, turn.id, turn.session, turn.tenant) == ("moody", "a:b", "work", "acme")
        assert (turn.outcome, turn.error) == ("failed", Failure("raised", "ValueError", "bad and 1 more"))
        assert (turn.attempts, turn.answered_by, turn.retry_of, turn.retried_as) == (1, None, None, None)
        assert turn.settled_at >= turn.accepted_at == first.accepted_at
        assert (joined.submission_id, joined.answered_by) == (second.submission_id, first.submission_id)


async def test_submissions_are_found_by_outcome_agent_tenant_and_time(open_hub):
    gates = Gates()
    async with open_hub(moody, echo, gates.chat) as hub:
        old = await hub.session("moody", "a").prompt("bad")
        await anyio.sleep(MOMENT)
        new = await hub.session("moody", "b").prompt("bad", tenant="acme")
        good = await hub.session("echo", "a").prompt("good")
        stopped, _ = await hub.session("chat", "a").send_many(["hold", "hold too"])
        await hub.abort(stopped.submission_id)
        await hub.wait(stopped.submission_id)
        assert ids(await hub.submissions()) == ids([stopped, good, new, old])
        assert ids(await hub.submissions(outcome="failed")) == ids([new, old])
        assert ids(await hub.submissions(outcome="aborted")) == ids([stopped])
        assert ids(await hub.submissions(outcome="completed")) == ids([good])
        assert ids(await hub.submissions(agent="moody", tenant=None)) == ids([old])
        assert await hub.submissions(agent="mood") == []
        (found,) = await hub.submissions(tenant="acme")
        for since in (found.settled_at, datetime.fromtimestamp(found.settled_at / 1000 - 0.001, UTC)):
            assert ids(await hub.submissions(outcome="failed", since=since)) == ids([new])


async def test_a_page_of_those_that_need_a_retry_has_each_such_turn_once(open_hub):
    async with open_hub(moody, Gates().chat) as hub:
        waiting, joined = await hub.session("moody", "a").send_many(["bad", "next"])
        await settled(hub, [waiting, joined])
        first = await hub.session("moody", "b").prompt("bad")
        again = await hub.wait((await hub.retry(first.submission_id)).submission_id)
        await hub.session("moody", "b").prompt("good")
        stopped = await hub.session("chat", "a").send("hold")
        await hub.abort(stopped.submission_id)
        await hub.wait(stopped.submission_id)
        assert ids(await hub.submissions(needs_retry=True, limit=2)) == ids([again, waiting])
        assert ids(await hub.submissions(needs_retry=True, outcome="aborted")) == ids([stopped])
        with pytest.raises(InvalidInput, match="needs_retry"):
            await hub.submissions(needs_retry=True, outcome="completed")


async def test_a_cursor_holds_while_submissions_come_and_go(open_hub):
    async with open_hub(moody) as hub:
        failures = [await hub.session("moody", str(number)).prompt("bad") for number in range(5)]
        page = await hub.submissions(outcome="failed", limit=2)
        await hub.session("moody", page[-1].id).delete()
        await hub.session("moody", "late").prompt("bad")
        rest = await hub.submissions(outcome="failed", after=page[-1].cursor)
        assert ids(page + rest) == ids(failures[::-1])
        assert await hub.submissions(after=rest[-1].cursor) == []


@pytest.mark.any_backend
async def test_a_bad_search_is_refused_by_name(open_hub):
    bad = {"outcome": "lost", "agent": "", "tenant": 1, "after": "abc", "limit": -1}
    async with open_hub(echo) as hub:
        for name, value in [*bad.items(), ("since", "1h"), ("since", datetime(2030, 1, 1)), ("after", 3)]:
            with pytest.raises(InvalidInput, match=name):
                await hub.submissions(**{name: value})
