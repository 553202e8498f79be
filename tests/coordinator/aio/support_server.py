"""examples/fastapi_agent.py with a scripted model. As a program, it serves on an inherited socket."""

import asyncio
import json
import socket
import sys
from pathlib import Path

import uvicorn
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from examples.fastapi_agent import create_app, support_agent


def scripted_model(in_mid_answer):
    """It has order 7 refunded, and then repeats all that the user has said."""

    async def stream(history, _):
        parts = [part for message in history for part in message.parts]
        if not any(part.part_kind == "tool-return" for part in parts):
            yield {0: DeltaToolCall("refund", json.dumps({"order": 7}), tool_call_id="call-1")}
            return
        yield "You said: "
        await in_mid_answer()
        yield " / ".join(part.content for part in parts if part.part_kind == "user-prompt")

    return FunctionModel(stream_function=stream)


async def until_exists(name):
    while not Path(name).exists():
        await asyncio.sleep(0.01)


async def refund(order: int) -> str:
    with open("refunds", "a") as refunds:
        print(order, file=refunds)
    await until_exists("refund may end")
    return "refunded"


if __name__ == "__main__":
    agent = support_agent(scripted_model(lambda: until_exists("answer may end")), [refund])
    server = uvicorn.Server(uvicorn.Config(create_app("support.db", agent), log_level="warning"))
    server.run([socket.socket(fileno=int(sys.argv[1]))])
