"""`turn.take`: a message is consumed by the running turn or gets its own, exactly one of the two."""

import anyio
import pytest

from coordinator import Agent, Limits, Message, Route

from .rigs import CHAT, MOMENT, Gates, Outside, inputs_of, settled


def bodies(messages):
    return [message.body for message in messages]


def taker(gates, where=None):
    async def chat(turn):
        await gates.stop_at()
        return bodies([turn.message, *await turn.take(where)])

    return chat


async def test_taken_messages_settle_with_the_turn_that_took_them(open_hub):
    gates, taken = Gates(), []

    async def chat(turn):
        assert await turn.take() == []
        await gates.stop_at()
        taken.extend(await turn.take())
        return "answer"

    async with open_hub(chat) as hub:
        session = hub.session("chat", "alice")
        host = await session.send("a")
        await gates.reached()
        joined = await session.send_many(["b", Message("c", data=1)], actor={"user": 3})
        gates.open()
        for receipt, settlement in zip(joined, await settled(hub, joined), strict=True):
            assert settlement.submission_id == receipt.submission_id
            assert (settlement.result, settlement.answered_by) == ("answer", host.submission_id)
        assert (await hub.wait(host.submission_id)).answered_by is None
        assert taken[1] == Message("c", data=1, submission_id=joined[1].submission_id, actor={"user": 3})
        entries = await session.history(kinds=["input"])
        assert [e.data["joined_into"] for e in entries] == [None, host.submission_id, host.submission_id]
        assert (hub.statistics().turns, hub.statistics().joins) == (1, 2)


@pytest.mark.any_backend
@pytest.mark.parametrize("barrier", ["join", "route", "where", "aborted"])
async def test_take_stops_at_the_first_message_that_cannot_join_and_never_skips(open_hub, barrier):
    gates = Gates()
    options = {"join": {"join": False}, "route": {"reply_to": CHAT}}.get(barrier, {})
    chat = taker(gates, lambda message: barrier != "where" or message.body != "c")
    async with open_hub(chat, sinks=[Outside().sink]) as hub:
        session = hub.session("chat", "alice")
        host, _ = await session.send_many(["a", "b"])
        third = await session.send("c", **options)
        last = await session.send("d")
        if barrier == "aborted":
            await hub.abort(third.submission_id)
        gates.open()
        assert (await hub.wait(host.submission_id)).result == ["a", "b"]
        assert (await hub.wait(last.submission_id)).result == (["c", "d"] if barrier == "where" else ["d"])
        assert await inputs_of(session) == list("abcd")


async def test_routes_that_differ_only_in_meta_join_and_get_one_reply(open_hub):
    gates, outside = Gates(), Outside()
    async with open_hub(taker(gates), sinks=[outside.sink]) as hub:
        for body in "ab":
            await hub.session("chat", "alice").send(body, reply_to=Route("out", 7, meta=body))
        gates.open()
        await hub.wait_idle()
    assert outside.said == [["a", "b"]]
    assert outside.delivered[0].route.meta == "a"


async def test_a_turn_that_may_not_join_takes_nothing(open_hub):
    gates = Gates()
    async with open_hub(taker(gates)) as hub:
        session = hub.session("chat", "alice")
        receipts = [await session.send("a", join=False), await session.send("b")]
        gates.open()
        assert [s.result for s in await settled(hub, receipts)] == [["a"], ["b"]]


@pytest.mark.parametrize(("size", "count", "batches"), [(1, 70, [64, 5, 0]), (4000, 5, [2, 2, 0])])
async def test_one_take_is_bounded_in_messages_and_in_bytes(open_hub, size, count, batches):
    async def chat(turn):
        return [len(await turn.take()) for _ in range(3)]

    async with open_hub(chat, limits=Limits(message_bytes=10_000 if size > 1 else 2**20)) as hub:
        receipts = await hub.session("chat", "alice").send_many(["x" * size] * count)
        assert (await hub.wait(receipts[-1].submission_id)).result == batches


async def test_joined_messages_share_a_failure(open_hub):
    async def chat(turn):
        raise ValueError(bodies(await turn.take()))

    async with open_hub(chat) as hub:
        host, joined = await settled(hub, await hub.session("chat", "alice").send_many(["a", "b"]))
    assert (joined.outcome, joined.error, joined.answered_by) == ("failed", host.error, host.submission_id)
    assert host.error.message == "['b']"


@pytest.mark.any_backend
async def test_a_where_that_raises_takes_nothing(open_hub):
    async def chat(turn):
        return bodies(await turn.take(lambda message: 1 / len(message.body)))

    async with open_hub(chat) as hub:
        first, _, last = await settled(hub, await hub.session("chat", "alice").send_many(["a", "b", ""]))
    assert first.error.type == "ZeroDivisionError"
    assert (last.result, last.answered_by) == ([], None)


@pytest.mark.any_backend
async def test_a_where_cannot_change_a_message_that_it_rejects(open_hub):
    async def chat(turn):
        await turn.take(lambda message: message.data.pop("urgent"))
        return turn.message.data

    async with open_hub(chat) as hub:
        receipts = await hub.session("chat", "alice").send_many([Message("", data={"urgent": False})] * 2)
        assert [s.result for s in await settled(hub, receipts)] == [{"urgent": False}] * 2


@pytest.mark.reopens
@pytest.mark.parametrize(
    ("takes", "results"),
    [(3, [[["b"], [], ["c"]]] * 3), (1, [[["b"]], [["b"]], [[]]]), (0, [[], [], []])],
)
async def test_a_retry_gets_the_same_batches_and_what_it_never_read_goes_back(open_hub, takes, results):
    gates = Gates()

    async def first_attempt(turn):
        await turn.take()
        await turn.take()
        await gates.stop_at()

    async def second_attempt(turn):
        return [bodies(await turn.take()) for _ in range(takes)]

    async with open_hub(Agent("chat", first_attempt)) as hub:
        receipts = await hub.session("chat", "alice").send_many(["a", "b"])
        await gates.reached()
        receipts.append(await hub.session("chat", "alice").send("c"))
    async with open_hub(Agent("chat", second_attempt)) as hub:
        assert [s.result for s in await settled(hub, receipts)] == results
        assert await inputs_of(hub.session("chat", "alice")) == list("abc")


async def test_the_batch_of_a_cancelled_take_goes_to_the_next(open_hub):
    async def chat(turn):
        taken = []
        for patience in range(6):
            async with anyio.create_task_group() as tasks:

                async def take():
                    taken.extend(await turn.take())

                await turn.session.send(str(patience))
                tasks.start_soon(take)
                for _ in range(patience):
                    await anyio.lowlevel.checkpoint()
                tasks.cancel_scope.cancel()
        return bodies([*taken, *await turn.take()])

    async with open_hub(chat) as hub:
        receipt = await hub.session("chat", "alice").send("go")
        assert (await hub.wait(receipt.submission_id)).result == list("012345")


async def test_messages_that_race_the_end_of_a_turn_are_each_consumed_once_in_order(open_hub):
    consumed = []

    async def chat(turn):
        consumed.extend(bodies([turn.message, *await turn.take()]))

    async with open_hub(chat) as hub:
        session = hub.session("chat", "alice")
        for number in range(24):
            await session.send_many([f"{number}.{part}" for part in range(1 + number % 3)])
        await hub.wait_idle()
        assert len(consumed) == 48
        assert consumed == await inputs_of(session) == sorted(set(consumed), key=float)


@pytest.mark.virtual_time
async def test_joins_do_not_move_the_deadline(open_hub):
    async def chat(turn):
        while True:
            await anyio.sleep(3)
            await turn.session.send("more")
            await turn.take()

    async with open_hub(Agent("chat", chat, timeout=10)) as hub:
        receipt = await hub.session("chat", "alice").send("go")
        assert (await hub.wait(receipt.submission_id)).error.code == "timed_out"
        assert anyio.current_time() == pytest.approx(10, abs=MOMENT)
        assert hub.statistics().failed == 4
