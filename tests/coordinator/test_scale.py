"""What work costs, counted in commits, tasks and turns of the loop rather than in time."""

import gc
import time
import weakref
from functools import partial

import apsw
import pytest
import trio

from coordinator import Agent, Subtask, open_coordinator
from coordinator_storage import SubmissionInput
from coordinator_storage.environment import Environment

from .api.rigs import DAY, Gates, echo, gather, inputs_of, result_of, settled, value_of


def count_tasks():
    return trio.lowlevel.current_statistics().tasks_living


async def syncs_of(machine, hub, work):
    """The syncs that the disk saw, each of which the statistics must count as one commit."""
    await trio.sleep(0.1)
    syncs, commits = machine.syncs, hub.statistics().commits
    await work()
    await trio.sleep(0.1)
    assert machine.syncs - syncs == hub.statistics().commits - commits
    return machine.syncs - syncs


async def taker(turn):
    await turn.take(lambda message: False)


async def stepper(turn):
    await turn.step("step", value_of, 1)


@pytest.mark.parametrize(("handler", "commits"), [(echo, 2), (taker, 2), (stepper, 3)])
async def test_a_lone_message_costs_two_commits_and_one_more_for_a_step(
    machine, autojump_clock, handler, commits
):
    async with machine.open(Agent("chat", handler)) as hub:
        await hub.session("chat", "first").prompt("the log's header is synced once")
        for key in ("in a new session", "in an old one"):
            send = partial(hub.session("chat", "alice").send, "go", key=key)
            assert await syncs_of(machine, hub, send) == commits
        assert await syncs_of(machine, hub, send) == 0


async def test_a_backlog_costs_one_commit_for_each_message(machine, autojump_clock):
    async with machine.open(echo) as hub:
        session = hub.session("echo", "alice")
        await session.prompt("go")
        assert await syncs_of(machine, hub, partial(session.send_many, ["go"] * 50)) == 1 + 50


async def test_sessions_share_their_commits(machine, autojump_clock):
    async with machine.open(echo) as hub:
        await hub.session("echo", "first").prompt("go")
        prompts = [partial(hub.session("echo", str(number)).prompt, "go") for number in range(100)]
        assert await syncs_of(machine, hub, partial(gather, *prompts)) <= 10


@pytest.mark.parametrize("retain", [None, 10 * DAY])
async def test_an_idle_coordinator_makes_no_commits_and_nor_do_reads(machine, autojump_clock, retain):
    async def look_and_idle():
        await gather(session.status, session.history, session.children, hub.sessions, hub.questions)
        await trio.sleep(DAY)

    async with machine.open(echo, retain=retain) as hub:
        session = hub.session("echo", "alice")
        await session.prompt("go")
        assert await syncs_of(machine, hub, look_and_idle) == 0


async def test_running_turns_renew_their_leases_in_one_commit(machine, autojump_clock):
    async with machine.open(Gates().chat, lease=30) as hub:
        await gather(*(partial(hub.session("chat", str(number)).send, "hold") for number in range(50)))
        assert 3 <= await syncs_of(machine, hub, partial(trio.sleep, 31)) <= 6


async def test_parked_turns_make_no_commits_and_after_a_restart_hold_no_task_until_they_wake(
    machine, autojump_clock
):
    async def chat(turn):
        if turn.message.body == "call":
            return (await turn.call("call", Subtask("task", "chat", "ask"))).summary
        return await (turn.ask("ask", None) if turn.message.body == "ask" else turn.sleep("sleep", 3 * DAY))

    async with machine.open_until_killed(chat, max_running=8) as hub:
        await trio.sleep(1)
        tasks_when_empty = count_tasks()
        sends = [
            partial(hub.session("chat", str(number)).send, body)
            for number, body in enumerate(["ask", "sleep", "call"] * 50)
        ]
        receipts = await gather(*sends)
        assert await syncs_of(machine, hub, partial(trio.sleep, DAY)) == 0
    async with machine.open(chat) as hub:
        assert await syncs_of(machine, hub, partial(trio.sleep, DAY)) == 0
        statistics = hub.statistics()
        assert (statistics.busy_sessions, statistics.actors, statistics.turns) == (200, 0, 0)
        assert count_tasks() == tasks_when_empty
        first, *rest = await hub.questions(session=hub.session("chat", "0"))
        await hub.answer(first.id, "yes")
        assert (await hub.wait(receipts[0].submission_id)).result == "yes"
        assert (rest, hub.statistics().actors) == ([], 1)
        await gather(*(partial(hub.answer, question.id, "yes") for question in await hub.questions()))
        assert [s.result for s in await settled(hub, receipts)] == ["yes", None, "yes"] * 50


@pytest.mark.parametrize("idle_actors", [0, 5])
async def test_idle_actors_are_bounded_and_one_that_retired_lost_nothing(
    machine, autojump_clock, idle_actors
):
    async def counter(turn):
        turn.state["count"] = turn.state.get("count", 0) + 1
        return turn.state["count"]

    machine.tune(idle_actors=idle_actors)
    async with machine.open(counter) as hub:
        sessions = [hub.session("counter", str(number)) for number in range(20)]
        for count in (1, 2):
            assert await gather(*(partial(result_of, session) for session in sessions)) == [count] * 20
            await trio.sleep(1)
            assert hub.statistics().actors == idle_actors


async def test_tiny_buffers_change_no_behaviour(machine, autojump_clock):
    async def chat(turn):
        return [message.body for message in await turn.take(lambda message: int(message.body) % 4)]

    machine.tune(uncommitted_bytes=1, idle_actors=0, window_bytes=1, page_rows=1, watch_buffer=1)
    bodies = [str(number) for number in range(12)]
    async with machine.open(chat) as hub, hub.session("chat", "alice").watch() as events:
        session = hub.session("chat", "alice")
        results = [s.result for s in await settled(hub, await session.send_many(bodies))]
        assert results[::4] == [bodies[1:4], bodies[5:8], bodies[9:]]
        assert await inputs_of(session) == bodies
        assert [(await anext(events)).offset for _ in range(24)] == list(range(1, 25))


def burn_a_millisecond():
    burn_until = time.thread_time() + 0.001
    while time.thread_time() < burn_until:
        pass


async def test_a_host_task_that_burns_a_millisecond_between_checkpoints_does_not_starve_the_journal(tmp_path):
    """The host never lets the loop go idle, and a round of two commits must still take few of its steps."""
    rounds, burns_for_each_round, finished = 5, 200, []

    async def client(number):
        for _ in range(rounds):
            await hub.session("echo", str(number)).prompt("x" * 200)
        finished.append(number)

    opening = open_coordinator(tmp_path / "test.db", agents=[Agent("echo", echo)])
    async with opening as hub, trio.open_nursery() as nursery:
        for number in range(100):
            nursery.start_soon(client, number)
        for _ in range(rounds * burns_for_each_round):
            if len(finished) == 100:
                break
            burn_a_millisecond()
            await trio.lowlevel.checkpoint()
        nursery.cancel_scope.cancel()
    assert len(finished) == 100


async def test_a_commit_that_has_stalled_is_not_starved_by_such_a_task_either():
    """After a slow sync the loop no longer spins, yet each later statement needs the GIL once more."""
    finished = []

    def commit():
        time.sleep(0.1)
        connection = apsw.Connection(":memory:")
        for _ in range(1000):
            connection.execute("select 1").fetchall()

    async def offload():
        finished.append(await Environment().offload(commit))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(offload)
        for _ in range(1000):
            if not finished:
                burn_a_millisecond()
                await trio.lowlevel.checkpoint()
        assert finished


async def test_a_finished_turn_is_not_kept_in_memory_by_its_timers(machine, autojump_clock):
    messages = []

    async def chat(turn):
        messages.append(weakref.ref(turn._attempt.input.message))

    async with machine.open(chat) as hub:
        session = hub.session("chat", "alice")
        await session.send_many(["later"] * 200, delay=60)
        for _ in range(100):
            await session.prompt("large")
        gc.collect()
        assert sum(message() is not None for message in messages) <= 2  # The last commit's.


class BusiestPass(trio.abc.Instrument):
    """The most task steps in one pass of the loop, during which nothing else of the host's can run."""

    steps = most = 0

    def after_io_wait(self, timeout):
        self.steps = 0

    def before_task_step(self, task):
        self.steps += 1
        self.most = max(self.most, self.steps)


@pytest.mark.parametrize("work", ["queued", "parked", "overdue"])
async def test_opening_and_closing_set_few_sessions_in_motion_at_once(machine, autojump_clock, work):
    async def chat(turn):
        await (trio.sleep_forever() if work == "queued" else turn.sleep("nap", 100))

    async with machine.open(chat, max_running=16) as hub:
        await gather(*(partial(hub.session("chat", str(n)).send, "go") for n in range(600)))
        await trio.sleep(1)
        trio.lowlevel.add_instrument(passes := BusiestPass())
    await trio.sleep(200 if work == "overdue" else 0)
    async with machine.open(chat, max_running=16) as hub:
        await trio.sleep(1)
        assert hub.statistics().busy_sessions == (0 if work == "overdue" else 600)
    assert passes.most < 300


async def test_a_backlog_of_short_messages_is_not_all_kept_in_memory(machine, autojump_clock):
    async def chat(turn):
        await turn.ask("hold", None)

    async with machine.open(chat) as hub:
        await hub.session("chat", "alice").send_many(["ok"] * 3000)
        await trio.sleep(1)
        assert sum(type(it) is SubmissionInput and it.message.body == "ok" for it in gc.get_objects()) < 1000


async def test_schedules_cost_no_actor_until_they_are_due_and_then_few_at_once(machine, autojump_clock):
    async def chat(turn):
        pass

    async with machine.open(chat) as hub:
        await gather(
            *(partial(hub.session("chat", str(n)).schedule, "x", "go", every=100) for n in range(600))
        )
    async with machine.open(chat, max_running=16) as hub:
        await trio.sleep(50)
        assert (hub.statistics().actors, hub.statistics().commits) == (0, 0)
        trio.lowlevel.add_instrument(passes := BusiestPass())
        await trio.sleep(60)
        assert hub.statistics().completed == 600
    assert passes.most < 300


async def test_a_schedule_follows_a_suspend_and_repeats_nothing_when_the_clock_is_set_back(
    machine, autojump_clock
):
    runs = []

    async def chat(turn):
        runs.append(turn.schedule.due_at)

    async with machine.open(chat) as hub:
        first = (await hub.session("chat", "alice").schedule("x", "go", every=1000)).next_at
        machine.wall_clock_offset_ms = 5_500_000
        await trio.sleep(60)
        machine.wall_clock_offset_ms = 4_000_000
        await trio.sleep(2000)
    assert runs == [first + 4_000_000, first + 5_000_000]
