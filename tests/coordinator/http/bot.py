"""What the servers under test run. It is written with anyio, so that it suits both loops."""

import anyio

from coordinator import Agent, Sink


async def echo(turn):
    turn.emit(turn.message.body)
    return turn.message.body


async def describe(turn):
    message = turn.message
    fields = {name: getattr(message, name) for name in ("kind", "type", "data", "attachments", "actor")}
    session = [turn.session.id, turn.session.name]
    return {**fields, "session": session, "initial_data": turn.initial_data, "tenant": turn.tenant}


async def ask(turn):
    return await turn.ask("approve", turn.message.body)


async def hold(turn):
    """Run until the file that the message names exists."""
    turn.emit("holding")
    while not await anyio.Path(turn.message.body).exists():
        await anyio.sleep(0.01)
    return turn.attempt


async def flood(turn):
    turn.emit("d" * 2**16)
    for _ in range(64):
        turn.append("n" * 2**15)


async def fail(turn):
    raise KeyError("no such order")


async def write_file(item):
    await anyio.Path(item.route.target).write_text(item.data["result"])


agents = [Agent(handler.__name__, handler) for handler in (echo, describe, ask, hold, flood, fail)]
sinks = Sink("file", write_file)
