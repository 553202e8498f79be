"""A pydantic-ai agent behind FastAPI, which streams, hears follow-ups in mid-turn, and survives a kill.

    pip install '.[pydantic-ai]' fastapi uvicorn 'pydantic-ai-slim[openai]'
    python examples/fastapi_agent.py openai:gpt-4o-mini --port 8000 --database support.db
    curl -N localhost:8000/chats/alice -H 'Idempotency-Key: 1' --json '{"text": "Refund order 7"}'

Kill it in the middle of an answer, start it again, and repeat the request: the turn goes on from its last
recorded step. The route has no authentication, so the server listens on loopback alone.
"""

import argparse
import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Any

import pydantic_ai
import uvicorn
from fastapi import Body, Depends, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic_ai.models import Model

from coordinator import Agent, Conflict, CoordinatorError, Delta, InvalidInput, Overloaded, Reset
from coordinator.aio import open_coordinator
from coordinator.integrations.pydantic_ai import as_agent

STATUSES = {InvalidInput: 400, Conflict: 409, Overloaded: 429}


# The agent


async def refund(order: int) -> str:
    """Give the customer their money back for an order."""
    await asyncio.sleep(2)  # Time in which to send a follow-up.
    print(f"refunding order {order}")
    return f"Order {order} is refunded."


def support_agent(model: Model | str, tools: list[Callable[..., Awaitable[Any]]]) -> Agent:
    assistant = pydantic_ai.Agent(model, instructions="You help the customers of a shop.", tools=tools)
    return as_agent("support", assistant, once=["refund"])


# The server


async def watch_chat(request: Request, chat: str) -> AsyncIterator[Any]:
    """It opens before the message is sent, so that no delta is missed."""
    async with request.state.hub.session("support", chat).watch() as events:
        yield events


async def say(
    request: Request,
    chat: str,
    text: Annotated[str, Body(embed=True)],
    events: Annotated[Any, Depends(watch_chat)],
    idempotency_key: Annotated[str | None, Header()] = None,
) -> StreamingResponse:
    """Answer with lines of JSON: the submission's id, the chat's live events, and then the outcome."""
    hub = request.state.hub
    submission_id = (await hub.session("support", chat).send(text, key=idempotency_key)).submission_id

    async def lines() -> AsyncIterator[dict[str, Any]]:
        yield {"type": "accepted", "id": submission_id}
        if (await hub.get(submission_id)).status != "settled":
            async for event in events:
                if isinstance(event, Delta):
                    yield event.data
                elif isinstance(event, Reset):
                    yield {"type": "reset"}
                elif event.kind == "settlement" and event.submission_id == submission_id:
                    break
        settlement = await hub.wait(submission_id)
        yield {"type": settlement.outcome, "answer": settlement.result}

    body = (json.dumps(line) + "\n" async for line in lines())
    return StreamingResponse(body, media_type="application/x-ndjson")


async def refuse(_: Request, error: Exception) -> JSONResponse:
    status = next((status for kind, status in STATUSES.items() if isinstance(error, kind)), 503)
    return JSONResponse({"error": str(error)}, status)


def create_app(database: str, agent: Agent) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
        async with open_coordinator(database, agents=[agent]) as hub:
            yield {"hub": hub}

    app = FastAPI(lifespan=lifespan, exception_handlers={CoordinatorError: refuse})
    app.post("/chats/{chat}")(say)
    return app


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a pydantic-ai model, such as openai:gpt-4o-mini")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--database", default="support.db", help="a file, or a postgresql:// URL")
    options = parser.parse_args(arguments)
    app = create_app(options.database, support_agent(options.model, [refund]))
    uvicorn.run(app, host="127.0.0.1", port=options.port)


if __name__ == "__main__":
    main()
