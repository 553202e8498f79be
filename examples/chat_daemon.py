"""A chat daemon on trio, for any OpenAI-compatible endpoint. Kill it at any point and start it again.

python examples/chat_daemon.py --base-url URL --model NAME

The endpoint's key, if it needs one, goes in CHAT_API_KEY. The terminal stands in for a chat service:
each line is a message, `/stop` aborts, and `/yes` or `/no` answers an approval. Replies go to
standard output through a sink, and the model's live draft goes to standard error.
"""

import argparse
import json
import os
import re
import sys
from typing import Any

import attrs
import trio
from openai import APIConnectionError, AsyncOpenAI, InternalServerError, RateLimitError

from coordinator import (
    Agent,
    Coordinator,
    Delta,
    Entry,
    InvalidInput,
    Outgoing,
    Route,
    Session,
    Sink,
    StepFailed,
    StepInterrupted,
    Turn,
    open_coordinator,
)

MAX_ROUNDS = 20
APPROVAL_SECONDS = 24 * 3600
TRANSIENT_ERRORS = (APIConnectionError, InternalServerError, RateLimitError)
SUMMARIZE = "Summarize this conversation in a paragraph. Keep names, facts and open requests."
TERMINAL = Route("terminal", "stdout")


def tool(name: str, description: str, *parameters: str) -> dict[str, Any]:
    properties = {parameter: {"type": "string"} for parameter in parameters}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


TOOLS = [tool("read_notes", "Read the user's notes."), tool("add_note", "Add a line to the notes.", "text")]


@attrs.frozen
class Assistant:
    client: AsyncOpenAI
    model: str
    notes: trio.Path
    compact_after: int

    async def handle(self, turn: Turn) -> str:
        messages = await self.recall(turn)

        def remember(*new: dict[str, Any]) -> None:
            for message in new:
                messages.append(message)
                turn.append(message)

        remember({"role": "user", "content": turn.message.body})
        for _ in range(MAX_ROUNDS):
            remember(*({"role": "user", "content": message.body} for message in await turn.take()))
            reply = await turn.step(
                "model", self.stream_reply, turn, messages, retries=3, retry_on=TRANSIENT_ERRORS
            )
            results = [
                {"role": "tool", "tool_call_id": call["id"], "content": await self.use_tool(turn, call)}
                for call in reply.get("tool_calls", [])
            ]
            # Together, so that a /stop never leaves a tool call without its result in the history.
            remember(reply, *results)
            if not results:
                return reply["content"]
        return f"I gave up after {MAX_ROUNDS} rounds of tools."

    async def recall(self, turn: Turn) -> list[dict[str, Any]]:
        messages = [entry.data for entry in await turn.history(kinds=["summary", "note"])]
        if len(messages) < self.compact_after:
            return messages
        text = await turn.step("summarize", self.summarize, messages, retries=3, retry_on=TRANSIENT_ERRORS)
        summary = {"role": "system", "content": f"The conversation so far: {text}"}
        turn.compact(summary)
        return [summary]

    async def summarize(self, messages: list[Any]) -> str:
        completion = await self.client.chat.completions.create(
            model=self.model, messages=[*messages, {"role": "user", "content": SUMMARIZE}]
        )
        return completion.choices[0].message.content or ""

    async def stream_reply(self, turn: Turn, messages: list[Any]) -> dict[str, Any]:
        text, calls = "", {}
        async with await self.client.chat.completions.create(
            model=self.model, messages=messages, tools=TOOLS, stream=True
        ) as stream:
            async for chunk in stream:
                for delta in (choice.delta for choice in chunk.choices):
                    if delta.content:
                        text += delta.content
                        turn.emit(delta.content)
                    for part in delta.tool_calls or ():
                        empty = {"id": part.id, "type": "function", "function": {"name": "", "arguments": ""}}
                        function = calls.setdefault(part.index, empty)["function"]
                        for field in function:
                            function[field] += getattr(part.function, field, None) or ""
        return {"role": "assistant", "content": text} | ({"tool_calls": [*calls.values()]} if calls else {})

    async def use_tool(self, turn: Turn, call: dict[str, Any]) -> str:
        """Whatever goes wrong is the tool's result, so that the model can mend it or say so."""
        try:
            match call["function"]["name"], json.loads(call["function"]["arguments"] or "{}"):
                case "read_notes", _:
                    return await turn.step("read_notes", self.read_notes)
                case "add_note", {"text": str(text)}:
                    question = f"Add the note {text!r}?"
                    if await turn.ask("approve", question, timeout=APPROVAL_SECONDS) is not True:
                        return "The user did not approve."
                    return await turn.step("add_note", self.add_note, text, once=True)
            return "Error: there is no such tool, or it takes other arguments."
        except (json.JSONDecodeError, StepFailed, StepInterrupted) as error:
            return f"Error: {error}"

    async def read_notes(self) -> str:
        return await self.notes.read_text("utf-8") if await self.notes.exists() else "There are no notes."

    async def add_note(self, text: str) -> str:
        async with await self.notes.open("a", encoding="utf-8") as file:
            await file.write(f"{text}\n")
        return "Added."


# The terminal


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


def say(text: str) -> None:
    print(f"bot> {printable(text)}", flush=True)


async def deliver(item: Outgoing) -> None:
    if item.kind == "question":
        say(f"{item.data['data']} (/yes or /no)")
    elif item.data["outcome"] == "completed":
        say(item.data["result"])
    elif item.data["outcome"] == "failed":
        say(f"That failed: {item.data['error']['message']}")


async def show_drafts(session: Session, task_status: trio.TaskStatus[None]) -> None:
    async with session.watch() as events:
        task_status.started()
        async for event in events:
            if isinstance(event, Delta):
                print(printable(event.data), end="", file=sys.stderr, flush=True)
            elif not isinstance(event, Entry) or event.kind == "settlement":
                print(file=sys.stderr)


async def obey(hub: Coordinator, session: Session, line: str) -> None:
    if line == "/stop":
        say("Stopped." if await session.abort() else "There is nothing to stop.")
    elif line in ("/yes", "/no"):
        questions = await hub.questions(session=session)
        if not questions or not await hub.answer(questions[0].id, line == "/yes"):
            say("There is nothing to approve.")
    elif line:
        await session.send(line, reply_to=TERMINAL)


async def converse(hub: Coordinator, session: Session) -> None:
    for question in await hub.questions(session=session):
        say(f"Still open: {question.data} (/yes or /no)")
    # Unbuffered, because a thread that is abandoned inside a buffered read holds its lock at exit.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as lines:
        while line := await trio.to_thread.run_sync(lines.readline, abandon_on_cancel=True):
            try:
                await obey(hub, session, line.decode(errors="replace").strip())
            except InvalidInput as error:
                say(str(error))
    while (await session.status()).state in ("queued", "running"):
        await trio.sleep(0.05)


async def main(options: argparse.Namespace) -> None:
    api_key = os.environ.get("CHAT_API_KEY") or "none"
    async with AsyncOpenAI(base_url=options.base_url, api_key=api_key, max_retries=0) as client:
        assistant = Assistant(client, options.model, trio.Path(options.notes), options.compact_after)
        agents, sinks = [Agent("chat", assistant.handle)], [Sink("terminal", deliver)]
        async with (
            open_coordinator(options.db, agents=agents, sinks=sinks) as hub,
            trio.open_nursery() as tasks,
        ):
            session = hub.session("chat", "terminal")
            await tasks.start(show_drafts, session)
            await converse(hub, session)
            await hub.stop()


def http_url(text: str) -> str:
    if not text.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError("it must begin with http:// or https://")
    return text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--base-url", type=http_url, required=True, help="the endpoint, up to and with /v1")
    parser.add_argument("--model", required=True)
    parser.add_argument("--db", default="chat.db")
    parser.add_argument("--notes", default="notes.txt", help="the file that the tools work on")
    parser.add_argument("--compact-after", type=int, default=40, metavar="MESSAGES")
    try:
        trio.run(main, parser.parse_args())
    except* KeyboardInterrupt:
        print("\nUnfinished work resumes at the next start.", file=sys.stderr)
