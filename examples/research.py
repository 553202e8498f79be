"""A research agent that fans out to subagents, asks for approval, and replies through a sink.

python examples/research.py "read one line"     research a phrase, and stop at the question
python examples/research.py yes                 a later process answers it, and the report goes out

The sources are the docstrings of Python's standard library, so it needs no network and no model.
"""

import importlib
import inspect
import sys

import trio

from coordinator import Agent, Coordinator, Message, Outgoing, Route, Sink, Subtask, Turn, open_coordinator

SOURCES = ("codecs", "io", "mailbox", "tokenize")
APPROVAL_SECONDS = 7 * 24 * 3600


def search(source: str, phrase: str) -> list[str]:
    """The public names in a module whose documentation has every word of the phrase."""
    members = inspect.getmembers(importlib.import_module(source), callable)
    return [
        f"{source}.{name}"
        for name, member in members
        if not name.startswith("_")
        and all(word in (inspect.getdoc(member) or "").lower() for word in phrase.lower().split())
    ]


async def reader(turn: Turn) -> list[str]:
    return await turn.step("search", trio.to_thread.run_sync, search, turn.message.data, turn.message.body)


async def writer(turn: Turn) -> str:
    found = [name for names in turn.message.data["results"].values() for name in names]
    return f"Report on {turn.message.body!r}: {', '.join(found) or 'nothing found'}"


async def researcher(turn: Turn) -> str:
    """After a restart this runs again from the top, and repeats neither the post nor the reading."""
    phrase = turn.message.body
    await turn.post("progress", f"Reading {len(SOURCES)} sources.")
    readers = [Subtask(source, "reader", Message(phrase, data=source)) for source in SOURCES]
    completion = await turn.call("research", *readers, Subtask("report", "writer", phrase, after=SOURCES))
    if completion.outcome != "completed":
        return f"The research failed:\n{completion.summary}"
    report = completion.results["report"].result
    question = f"The report is {len(report)} characters long. Publish it? Run again with yes or no."
    if await turn.ask("publish", question, timeout=APPROVAL_SECONDS, default=False):
        return report
    return "The report was not published."


async def show(item: Outgoing) -> None:
    """A real sink would call a chat service here, with `item.id` as its idempotency key."""
    match item.kind:
        case "post":
            print(item.data)
        case "question":
            print(item.data["data"])
        case "settlement":
            print(item.data["result"] or item.data["error"]["message"])


async def wait_until_it_is_our_move(hub: Coordinator) -> None:
    while hub.statistics().busy_sessions and not await hub.questions():
        await trio.sleep(0.05)


async def main(text: str, database: str = "research.db") -> None:
    agents = [Agent("researcher", researcher), Agent("reader", reader), Agent("writer", writer)]
    async with open_coordinator(database, agents=agents, sinks=[Sink("terminal", show)]) as hub:
        if text not in ("yes", "no"):
            await hub.session("researcher", "me").send(text, reply_to=Route("terminal", "stdout"))
        elif questions := await hub.questions():
            await hub.answer(questions[0].id, text == "yes")
        else:
            print("There is no question to answer.")
        await wait_until_it_is_our_move(hub)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    trio.run(main, " ".join(sys.argv[1:]))
