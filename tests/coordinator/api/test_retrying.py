"""`hub.retry`: a new submission that begins with what the old one finished."""

from collections import Counter
from functools import partial

import anyio
import httpx
import pytest

from coordinator import Busy, Conflict, InvalidInput, NotFound, Route, StepFailed, Subtask, UnknownAgent

from .rigs import (
    CHAT,
    DAY,
    HOUR,
    MOMENT,
    Gates,
    Outside,
    echo,
    findings_in,
    inputs_of,
    retried,
    settled,
    until,
    value_of,
)


class Shop:
    """The outside world. Each act fails while its name is in `broken`, and hangs while it is in `stuck`."""

    def __init__(self, *broken, stuck=()):
        self.broken, self.stuck = set(broken), set(stuck)
        self.tried, self.done, self.keys = [], [], {}

    def step(self, turn, name, *args, **options):
        return turn.step(name, partial(self.act, turn, name), *args, **options)

    async def act(self, turn, name, *args):
        self.tried.append(name)
        self.keys.setdefault(name, set()).add(turn.idempotency_key)
        if name in self.stuck:
            await anyio.sleep_forever()
        if name in self.broken:
            raise OSError(f"{name} is down")
        self.done.append(name)
        return [name, *args]

    def mend(self):
        self.broken, self.stuck = set(), set()


async def aborted_at(hub, session, shop, name):
    receipt = await session.send("go")
    await until(lambda: name in shop.tried)
    await session.abort()
    return await hub.wait(receipt.submission_id)


async def test_a_retry_runs_only_what_failed_and_the_old_outcome_stands(open_hub, crash_image):
    shop, outside = Shop("email"), Outside()

    async def order(turn):
        await turn.post("ack", "on it")
        approved = await turn.ask("approve", "refund?")
        began = await turn.now()
        await shop.step(turn, "refund", turn.submission_id, once=True)
        await shop.step(turn, "email")
        return [approved, turn.retry_of, turn.message.actor, turn.tenant, began <= await turn.now()]

    async with open_hub(order, sinks=[outside.sink]) as hub:
        session = hub.session("order", "alice")
        first = await session.send("go", key="1", reply_to=CHAT, actor={"name": "Al"}, tenant="acme")
        await until(lambda: outside.delivered[1:])
        await session.answer("yes")
        failed = await hub.wait(first.submission_id)
        again = await retried(hub, failed)
        shop.mend()
        receipt = await hub.retry(again.submission_id)
        mended = await hub.wait(receipt.submission_id)
        await hub.wait_idle()
        assert mended.result == ["yes", again.submission_id, {"name": "Al"}, "acme", True]
        assert await hub.wait(first.submission_id) == failed
        assert (receipt.uid, receipt.duplicate) == (first.uid, False)
        repeat = await hub.retry(again.submission_id)
        assert (repeat.submission_id, repeat.accepted_at) == (receipt.submission_id, receipt.accepted_at)
        assert (repeat.uid, repeat.duplicate) == (first.uid, True)
        links = [(it.retry_of, it.retried_as) for it in await hub.submissions()]
        ids = [it.submission_id for it in (failed, again, mended)]
        assert links == [(ids[1], None), (ids[0], ids[2]), (None, ids[1])]
        image = await crash_image(hub)
    assert shop.tried == ["refund", "email", "email", "email"]
    assert len(shop.keys["email"]) == 1
    assert [item.kind for item in outside.delivered] == ["post", "question", *["settlement"] * 3]
    assert len({item.id for item in outside.delivered}) == 5
    assert findings_in(image) == []


@pytest.mark.reopens
@pytest.mark.any_backend
async def test_a_retry_waits_at_the_back_is_never_taken_and_survives_a_restart(restarting):
    shop, gates = Shop("email"), Gates()

    async def chat(turn):
        if turn.message.body == "hold":
            await gates.stop_at()
            return [message.body for message in await turn.take()]
        return [await shop.step(turn, "refund"), await shop.step(turn, "email")]

    async with restarting(chat) as hub:
        session = hub.session("chat", "alice")
        (failed,) = await settled(hub, [await session.send("go")])
        holder, _ = await session.send_many(["hold", "before"])
        receipt = await hub.retry(failed.submission_id)
    shop.mend()
    gates.open()
    async with restarting(chat) as hub:
        assert [it.result for it in await settled(hub, [holder, receipt])] == [
            ["before"],
            [["refund"], ["email"]],
        ]
    assert shop.done == ["refund", "email"]


async def test_taken_messages_carry_over_and_retrying_one_retries_their_turn(open_hub):
    shop = Shop("model")

    async def chat(turn):
        taken = [[it.body, it.submission_id, it.actor] for it in await turn.take(wait=True)]
        await shop.step(turn, "model")
        return taken + [it.body for it in await turn.take()]

    async with open_hub(chat) as hub:
        session = hub.session("chat", "alice")
        first, second = await session.send_many(["one", "two"], actor={"n": 1})
        await hub.wait_idle()
        receipt = await hub.retry(second.submission_id)
        assert (await hub.retry(first.submission_id)).submission_id == receipt.submission_id
        await hub.wait_idle()
        shop.mend()
        assert (await retried(hub, receipt)).result == [["two", second.submission_id, {"n": 1}]]
        assert (await hub.wait(second.submission_id)).outcome == "failed"
        assert await inputs_of(session) == ["one", "two", "one", "one"]


@pytest.mark.any_backend
@pytest.mark.parametrize("timeout", [None, MOMENT])
async def test_a_once_step_of_unknown_effect_runs_again_only_if_it_is_named(open_hub, timeout):
    shop = Shop(stuck=["pay"])

    async def order(turn):
        return await shop.step(turn, "pay", once=True, timeout=timeout)

    async with open_hub(order) as hub:
        session = hub.session("order", "alice")
        ended = await (session.prompt("go") if timeout else aborted_at(hub, session, shop, "pay"))
        shop.mend()
        interrupted = await retried(hub, ended)
        assert (interrupted.error.type, shop.tried) == ("StepInterrupted", ["pay"])
        with pytest.raises(InvalidInput, match=r"\['pey'\].*\['pay#1'\]"):
            await hub.retry(interrupted.submission_id, rerun=["pey"])
        assert (await retried(hub, interrupted, rerun=["pay"])).result == ["pay"]
    assert len(shop.keys["pay"]) == 1


@pytest.mark.parametrize(
    ("error", "payments"),
    [(httpx.ReadTimeout, 1), (httpx.ReadError, 1), (ConnectionResetError, 1), (httpx.ConnectError, 2)],
)
async def test_a_once_step_whose_answer_was_lost_is_not_run_again(open_hub, error, payments):
    calls = []

    async def pay():
        calls.append("pay")
        raise error("no answer")

    async def order(turn):
        await turn.step("pay", pay, once=True)

    async with open_hub(order) as hub:
        await retried(hub, await hub.session("order", "alice").prompt("go"))
    assert len(calls) == payments


@pytest.mark.any_backend
async def test_a_failed_step_has_its_tries_again_and_keeps_the_steps_inside_it(open_hub):
    shop = Shop("email")

    async def order(turn):
        async def both():
            await shop.step(turn, "refund", once=True)
            return await shop.step(turn, "email", once=True)

        return await turn.step("both", both, retries=1)

    async with open_hub(order) as hub:
        failed = await hub.session("order", "alice").prompt("go")
        shop.mend()
        assert (await retried(hub, failed)).result == ["email"]
    assert shop.tried == ["refund", "email", "email"]


@pytest.mark.any_backend
async def test_a_failure_that_the_handler_made_good_itself_is_not_run_again(open_hub):
    shop = Shop("charge", "email")

    async def order(turn):
        try:
            await shop.step(turn, "charge")
        except StepFailed:
            shop.broken.discard("charge")
            await shop.step(turn, "charge")
        return await shop.step(turn, "email")

    async with open_hub(order) as hub:
        failed = await hub.session("order", "alice").prompt("go")
        shop.mend()
        assert (await retried(hub, failed)).outcome == "completed"
    assert shop.done == ["charge", "email"]


@pytest.mark.any_backend
@pytest.mark.parametrize("ending", ["failed", "aborted"])
async def test_concurrent_steps_go_on_without_waiting_for_the_old_cleanup(open_hub, ending, caplog):
    shop = Shop("b", stuck=["c"] if ending == "failed" else ["b", "c"])

    async def order(turn):
        async def after_a(name):
            await until(lambda: "c" in shop.tried)
            await shop.step(turn, name)

        try:
            async with anyio.create_task_group() as tasks:
                await shop.step(turn, "a")
                tasks.start_soon(shop.step, turn, "c")
                tasks.start_soon(after_a, "b")
        finally:
            with anyio.CancelScope(shield=True):
                await shop.step(turn, "tidy")

    async with open_hub(order) as hub:
        session = hub.session("order", "alice")
        ended = await (session.prompt("go") if ending == "failed" else aborted_at(hub, session, shop, "b"))
        shop.mend()
        assert (ended.outcome, (await retried(hub, ended)).outcome) == (ending, "completed")
    assert sorted(shop.done) == ["a", "b", "c", "tidy"]
    assert "another order" not in caplog.text


@pytest.mark.any_backend
async def test_what_inherited_steps_added_to_the_state_goes_behind_what_came_since(open_hub):
    shop = Shop("email")

    async def order(turn):
        async def note(body):
            turn.state["seen"].append(f"step {body}")
            turn.state.setdefault("orders", {})[body] = 1
            turn.state.setdefault("new", []).append(body)
            turn.state["last"] = [body]

        turn.state.setdefault("seen", []).append(turn.message.body)
        if turn.message.body != "first":
            await turn.step("note", note, turn.message.body)
        turn.state.setdefault("last", [])
        if turn.message.body == "bad":
            await shop.step(turn, "email")
        return turn.state

    async with open_hub(order) as hub:
        session = hub.session("order", "alice")
        _, failed, _ = [await session.prompt(body) for body in ("first", "bad", "later")]
        shop.mend()
        assert (await retried(hub, failed)).result == {
            "seen": ["first", "later", "step later", "bad", "step bad"],
            "orders": {"later": 1, "bad": 1},
            "new": ["later", "bad"],
            "last": ["bad"],
        }


@pytest.mark.any_backend
async def test_an_inherited_step_keeps_what_the_retry_has_added_to_the_state(open_hub):
    async def order(turn):
        async def note(what):
            if what == "work" and not turn.retry_of:
                raise ConnectionError("down")
            turn.state["job"] = {"steps": [what]}
            for _ in range(2):
                turn.state["log"].append(what)
                turn.state["by name"].setdefault(what, []).append(1)
                await turn.step("inner", value_of, None)

        turn.state.update({"log": [], "by name": {}})
        try:
            await turn.step("work", note, "work")
        finally:
            await turn.step("tidy", note, "tidy")
        return turn.state

    async with open_hub(order) as hub:
        failed = await hub.session("order", "alice").prompt("go")
        assert (await retried(hub, failed)).result == {
            "log": ["work", "work", "tidy", "tidy"],
            "by name": {"work": [1, 1], "tidy": [1, 1]},
            "job": {"steps": ["tidy"]},
        }


@pytest.mark.any_backend
@pytest.mark.parametrize("timeout", [None, MOMENT])
async def test_a_question_that_had_no_answer_is_asked_again(open_hub, timeout):
    async def order(turn):
        return await turn.ask("approve", "ok?", timeout=None if turn.retry_of else timeout) or 1 / 0

    async with open_hub(order) as hub:
        session = hub.session("order", "alice")
        first = await session.send("go")
        if timeout is None:
            await until(hub.questions)
            await session.abort()
        await hub.wait_idle()
        receipt = await hub.retry(first.submission_id)
        (question,) = await until(hub.questions)
        await hub.answer(question.id, "yes")
        assert (await hub.wait(receipt.submission_id)).result == "yes"


def worker_for(shop):
    async def worker(turn):
        await shop.step(turn, f"pay {turn.message.body}")
        return await shop.step(turn, f"mail {turn.message.body}")

    return worker


async def boss(turn):
    done = await turn.call("work", Subtask("a", "worker", "a"), Subtask("b", "worker", "b"))
    if done.outcome != "completed":
        raise RuntimeError(done.summary)
    return {name: settlement.result for name, settlement in done.results.items()}


async def test_a_parents_retry_has_its_subagents_results_and_those_of_their_retries(open_hub):
    shop = Shop("mail b")
    async with open_hub(boss, worker_for(shop)) as hub:
        failed = await hub.session("boss", "alice").prompt("go")
        shop.mend()
        (child,) = await hub.submissions(outcome="failed", agent="worker")
        assert (await retried(hub, child)).result == ["mail b"]
        assert (await retried(hub, failed)).result == {"a": ["mail a"], "b": ["mail b"]}
    assert set(Counter(shop.done).values()) == {1}


@pytest.mark.any_backend
async def test_a_parent_that_was_retried_too_soon_takes_up_each_later_repair(open_hub):
    shop = Shop("mail a", "mail b")
    async with open_hub(boss, worker_for(shop)) as hub:
        failed = await hub.session("boss", "alice").prompt("go")
        shop.mend()
        too_soon = await retried(hub, failed)
        assert too_soon.error == failed.error
        one, other = await hub.submissions(outcome="failed", agent="worker")
        repaired = await retried(hub, one)
        halfway = await retried(hub, too_soon)
        assert set(halfway.error.message.split("\n")) == {f'["{repaired.result[0]}"]', other.error.message}
        await hub.session(one.agent, one.id, one.session).delete()
        await retried(hub, other)
        assert (await retried(hub, halfway)).result == {"a": ["mail a"], "b": ["mail b"]}
        assert await hub.submissions(needs_retry=True) == []
    assert set(Counter(shop.done).values()) == {1}


@pytest.mark.any_backend
@pytest.mark.parametrize("spawns", [False, True])
async def test_subagents_that_an_abort_cut_short_go_on_from_their_own_steps(open_hub, spawns):
    shop = Shop(stuck=["mail b"])

    async def lead(turn):
        if not spawns:
            return await boss(turn)
        if turn.message.kind == "user":
            await turn.spawn("work", Subtask("a", "worker", "a"), Subtask("b", "worker", "b"))
            await turn.sleep("rest", 0 if turn.retry_of else HOUR)
        return turn.message.type

    async with open_hub(lead, worker_for(shop)) as hub:
        session = hub.session("lead", "alice")
        aborted = await aborted_at(hub, session, shop, "mail b")
        await hub.wait_idle()
        shop.mend()
        assert (await retried(hub, aborted)).outcome == "completed"
        await hub.wait_idle()
        last = (await hub.submissions(agent="lead"))[0]
        expected = "completion" if spawns else {"a": ["mail a"], "b": ["mail b"]}
        assert (await hub.wait(last.submission_id)).result == expected
    assert sorted(shop.done) == ["mail a", "mail b", "pay a", "pay b"]
    assert len(shop.keys["mail b"]) == 1


@pytest.mark.any_backend
async def test_a_spawn_and_mail_that_went_out_do_not_go_again(open_hub):
    shop, seen = Shop("email"), []

    async def lead(turn):
        if turn.message.kind == "user":
            seen.append(await turn.spawn("work", Subtask("a", "echo", "a")))
            seen.append(await turn.tell("news", turn.hub.session("echo", "bob").address, "hello"))
            await shop.step(turn, "email")

    async with open_hub(lead, echo) as hub:
        await hub.session("echo", "bob").set_inbound("accept")
        failed = await hub.session("lead", "alice").prompt("go")
        shop.mend()
        await retried(hub, failed)
        await hub.wait_idle()
        assert len(await hub.submissions(agent="echo")) == 2
    assert seen[:2] == seen[2:]


@pytest.mark.any_backend
@pytest.mark.virtual_time
async def test_the_retry_of_a_scheduled_run_knows_its_due_time(open_hub):
    shop = Shop("report")

    async def daily(turn):
        return await shop.step(turn, "report", turn.schedule.due_at)

    async with open_hub(daily) as hub:
        session = hub.session("daily", "alice")
        due_at = (await session.schedule("report", "go", every=DAY)).next_at
        (failed,) = await until(hub.submissions)
        shop.mend()
        assert (await retried(hub, failed)).result == ["report", due_at]
        assert (await session.schedules())[0].last_outcome == "completed"


@pytest.mark.any_backend
@pytest.mark.virtual_time
async def test_a_retry_needs_nothing_that_retention_takes(open_hub):
    shop, gates = Shop("email"), Gates()

    async def lead(turn):
        if turn.message.body == "hold":
            turn.compact("so far")
            return None
        await turn.sleep("pause", 0)
        if turn.retry_of:
            await gates.stop_at()
        taken = await turn.take()
        done = await turn.call("work", Subtask("a", "echo", "a" * 5000))
        await shop.step(turn, "email")
        return [taken[0].body, len(done.results["a"].result)]

    async def is_gone(receipt):
        return await hub.get(receipt.submission_id) is None

    async with open_hub(lead, echo, retain=600) as hub:
        session = hub.session("lead", "alice")
        first, _ = await session.send_many(["one", "two"])
        await hub.wait_idle()
        await session.prompt("hold")
        receipt = await hub.retry(first.submission_id)
        await until(partial(is_gone, first))
        assert (await hub.retry(first.submission_id)).submission_id == receipt.submission_id
        shop.mend()
        gates.open()
        assert await hub.submissions(agent="echo") == []
        assert (await hub.wait(receipt.submission_id)).result == ["two", 5000]


@pytest.mark.any_backend
async def test_what_cannot_be_retried_is_refused_with_the_reason(open_hub):
    gates = Gates()

    async def lead(turn):
        await turn.call("work", Subtask("a", "chat", "a"))
        await turn.step("divide", value_of, 1 / 0)

    async with open_hub(gates.chat, lead) as hub:
        session = hub.session("chat", "alice")
        completed, running = await session.send_many(["done", "hold"])
        await gates.reached("hold")
        failed = await hub.session("lead", "alice").prompt("go")
        child = next(it for it in await hub.sessions() if it.parent_key)
        await hub.session(child.agent, child.id).delete()
        for id, error, words in [
            (completed.submission_id, Conflict, "completed"),
            (running.submission_id, Busy, "unsettled"),
            (failed.submission_id, NotFound, "result of subtask 'a' has been deleted"),
            ("nobody", NotFound, "no submission"),
            (7, InvalidInput, "must be a string"),
        ]:
            with pytest.raises(error, match=words):
                await hub.retry(id)
        with pytest.raises(InvalidInput, match="list of names"):
            await hub.retry(failed.submission_id, rerun="pay")
    async with open_hub(echo) as hub:
        with pytest.raises(UnknownAgent):
            await hub.retry(failed.submission_id)


@pytest.mark.parametrize("order", ["parent first", "child first", "together"])
async def test_retrying_both_a_parent_and_its_aborted_subagent_pays_once(open_hub, order):
    shop = Shop(stuck=["pay b"])
    async with open_hub(boss, worker_for(shop)) as hub:
        parent = await aborted_at(hub, hub.session("boss", "alice"), shop, "pay b")
        await hub.wait_idle()
        shop.mend()
        children = await hub.submissions(outcome="aborted", agent="worker")
        turns = [*children, parent] if order == "child first" else [parent, *children]
        receipts = {}
        for turn in turns:
            receipts[turn.submission_id] = (await hub.retry(turn.submission_id)).submission_id
            if order != "together":
                await hub.wait_idle()
        await hub.wait_idle()
        assert sorted(shop.done) == ["mail a", "mail b", "pay a", "pay b"]
        assert {
            it.submission_id: it.retried_as for it in await hub.submissions(outcome="aborted")
        } == receipts


async def test_a_subtask_that_started_again_needs_no_retry_once_that_is_deleted(open_hub):
    shop = Shop(stuck=["pay b"])
    async with open_hub(boss, worker_for(shop)) as hub:
        parent = await aborted_at(hub, hub.session("boss", "alice"), shop, "pay b")
        await hub.wait_idle()
        shop.mend()
        await retried(hub, parent)
        await hub.wait_idle()
        for restart in await hub.submissions(outcome="completed", agent="worker"):
            await hub.session(restart.agent, restart.id, restart.session).delete()
        assert await hub.submissions(outcome="aborted", agent="worker")
        assert await hub.submissions(outcome="aborted", needs_retry=True) == []


async def test_a_subagent_that_completed_before_an_abort_does_not_try_its_failed_steps_again(open_hub):
    shop = Shop("card a", stuck=["card b"])

    async def worker(turn):
        try:
            return await shop.step(turn, f"card {turn.message.body}", once=turn.message.body == "a")
        except StepFailed:
            return await shop.step(turn, f"voucher {turn.message.body}")

    async with open_hub(boss, worker) as hub:
        session = hub.session("boss", "alice")
        receipt = await session.send("go")
        while not await hub.submissions(outcome="completed"):
            await anyio.sleep(MOMENT)
        await session.abort()
        await hub.wait_idle()
        shop.mend()
        assert (await retried(hub, receipt)).result == {"a": ["voucher a"], "b": ["card b"]}
    assert shop.done == ["voucher a", "card b"]


async def test_a_retrys_replies_quote_the_last_message_that_it_inherited(open_hub):
    shop, outside = Shop("model"), Outside()

    async def chat(turn):
        await turn.take(wait=True)
        await shop.step(turn, "model")
        await turn.post("progress", "nearly")
        return "done"

    async with open_hub(chat, sinks=[outside.sink]) as hub:
        session = hub.session("chat", "alice")
        first = await session.send("one", reply_to=Route("out", 7, meta="first"))
        await session.send("two", reply_to=Route("out", 7, meta="last"))
        await hub.wait_idle()
        shop.mend()
        await retried(hub, first)
        await hub.wait_idle()
    assert [it.last_meta for it in outside.delivered] == ["last"] * 3


async def test_a_retry_counts_the_hops_of_the_mail_that_it_inherited(open_hub):
    shop = Shop("model")

    async def forward(turn):
        await turn.tell("on", "bob", "forwarded")

    async def chat(turn):
        await turn.take(wait=True)
        await shop.step(turn, "model")
        await turn.tell("on", "carol", "forwarded again")

    async def hops(turn):
        heard.append(turn.message.data["hop_count"])

    heard = []
    async with open_hub(forward, chat, hops) as hub:
        await hub.session("chat", "bob").set_name("bob")
        await hub.session("hops", "carol").set_name("carol")
        first = await hub.session("chat", "bob").send("wait for mail")
        await hub.session("forward", "alice").send("go")
        assert (await hub.wait(first.submission_id)).outcome == "failed"
        shop.mend()
        await retried(hub, first)
        await hub.wait_idle()
    assert heard == [2]


@pytest.mark.any_backend
@pytest.mark.parametrize("was_taken", [True, False])
async def test_a_spawns_notice_is_heard_once_through_an_abort_and_a_retry(open_hub, was_taken):
    shop, heard = Shop(stuck=["after" if was_taken else "before"]), set()

    async def lead(turn):
        if turn.message.kind != "user":
            return heard.add(turn.submission_id)
        await turn.spawn("work", Subtask("a", "echo", "a"))
        await shop.step(turn, "before")
        heard.update(notice.submission_id for notice in await turn.take(wait=True))
        return await shop.step(turn, "after")

    async with open_hub(lead, echo) as hub:
        session = hub.session("lead", "alice")
        receipt = await session.send("go")
        while not ("after" in shop.tried if was_taken else (await session.status()).backlog):
            await anyio.sleep(MOMENT)
        await session.abort()
        await hub.wait_idle()
        shop.mend()
        assert (await retried(hub, receipt)).outcome == "completed"
        await hub.wait_idle()
    assert len(heard) == 1


@pytest.mark.reopens
async def test_a_retry_keeps_the_winners_of_its_races_and_does_not_wait_for_the_losers(restarting, caplog):
    shop, gates = Shop("email", stuck=["think"]), Gates()

    async def chat(turn):
        async def win(call):
            winners.append(await call)
            race.cancel_scope.cancel()

        winners = []
        for _ in range(2):
            async with anyio.create_task_group() as race:
                race.start_soon(win, shop.step(turn, "think"))
                race.start_soon(win, turn.take(wait=True))
                race.start_soon(win, turn.sleep("patience", MOMENT))
        await shop.step(turn, "refund")
        if turn.retry_of:
            await turn.step("gate", gates.stop_at)
        await shop.step(turn, "email")
        return winners

    async with restarting(chat) as hub:
        failed = await hub.session("chat", "alice").prompt("go")
        shop.mend()
        receipt = await hub.retry(failed.submission_id)
        await gates.reached()
    gates.open()
    async with restarting(chat) as hub:
        assert (await hub.wait(receipt.submission_id)).result == [None, None]
    assert (shop.done, "another order" in caplog.text) == (["refund", "email"], False)
