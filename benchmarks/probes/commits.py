"""The commits that each call costs when it has none to share, counted until nothing is left to do."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from coordinator import Agent, Coordinator, Outgoing, Route, Sink, Subtask, Turn, open_coordinator
from coordinator.cli.bench.echo import echo

from ..trial import Figures
from .checks import require

A_TURN_WITH = "A whole turn with "
_ROUTE = Route("sink", {})


async def _nothing(_: Outgoing | None = None) -> None:
    pass


async def _write(turn: Turn) -> None:
    turn.state["seen"] = True
    turn.append("note")
    turn.compact("summary")
    turn.emit("delta")


async def _ask(turn: Turn) -> None:
    async with trio.open_nursery() as nursery:
        nursery.start_soon(turn.ask, "ask", "may I?")
        while not (questions := await turn.hub.questions()):
            await trio.sleep(0.01)
        await turn.hub.answer(questions[0].id, "yes")


_IN_A_TURN = {
    "`state`, `append`, `compact` and `emit`": _write,
    "`history`": lambda turn: turn.history(),
    "`take`, with nothing waiting": lambda turn: turn.take(),
    "`step`": lambda turn: turn.step("step", _nothing),
    "`step` with `once=True`": lambda turn: turn.step("step", _nothing, once=True),
    "`post`, and its delivery": lambda turn: turn.post("post", "hello", to=_ROUTE),
    "`sleep`": lambda turn: turn.sleep("sleep", 0.1),
    "`ask`, and its answer": _ask,
    "`call`, and one subagent's turn": lambda turn: turn.call("call", Subtask("child", "echo", "hello")),
    "`spawn`, one subagent's turn, and the completion's": lambda turn: turn.spawn(
        "spawn", Subtask("child", "echo", "hello")
    ),
    "`tell`, and the receiver's turn": lambda turn: turn.tell(
        "tell", turn.hub.session("echo", "lone").address, "hello"
    ),
}


async def _perform(turn: Turn) -> None:
    if turn.message.kind == "user":
        await _IN_A_TURN[turn.message.body](turn)


class _Counter:
    def __init__(self, hub: Coordinator) -> None:
        self.hub = hub
        self.counts: dict[str, int] = {}

    @asynccontextmanager
    async def count(self, name: str, *, until_idle: bool = True) -> AsyncIterator[None]:
        before = self.hub.statistics().commits
        yield
        if until_idle:
            await self.hub.wait_idle()
        self.counts[name] = self.hub.statistics().commits - before


async def _count_session_calls(hub: Coordinator) -> dict[str, int]:
    counter, lone, stuck = _Counter(hub), hub.session("echo", "lone"), hub.session("stuck", "stuck")
    async with counter.count("`prompt` or `send` to a new session, with its turn"):
        await lone.prompt("hello")
    async with counter.count("The same to an idle session, with a key"):
        settlement = await lone.prompt("hello", key="key")
    async with counter.count("The same key again"):
        await lone.prompt("hello", key="key")
    async with counter.count("The same with `reply_to`, and its delivery"):
        await lone.prompt("hello", reply_to=_ROUTE)
    async with counter.count("`get`, `wait`, `history` and `status`"):
        await hub.get(settlement.submission_id)
        await hub.wait(settlement.submission_id)
        await lone.history()
        await lone.status()
    await stuck.send("hello")
    async with counter.count("`send` to a busy session", until_idle=False):
        receipt = await stuck.send("hello")
    async with counter.count("`send_many` of 100 to a busy session", until_idle=False):
        await stuck.send_many(["hello"] * 100)
    async with counter.count("`abort` of a queued message", until_idle=False):
        await hub.abort(receipt.submission_id)
    await stuck.abort()
    await hub.wait_idle()
    async with counter.count("`delete`"):
        await stuck.delete()
    return counter.counts


async def _count_turn_calls(hub: Coordinator) -> dict[str, int]:
    counter = _Counter(hub)
    for name in _IN_A_TURN:
        async with counter.count(A_TURN_WITH + name):
            require((await hub.session("perform", "one").prompt(name)).error, None, name)
    return counter.counts


async def _count(path: Path) -> Figures:
    agents = [Agent("echo", echo), Agent("perform", _perform), Agent("stuck", lambda _: trio.sleep_forever())]
    async with open_coordinator(path, agents=agents, sinks=[Sink("sink", _nothing)]) as hub:
        return await _count_session_calls(hub) | await _count_turn_calls(hub)


def measure(folder: Path) -> Figures:
    return trio.run(_count, folder / "commits.db")
