"""A pydantic-ai agent behind FastAPI, which streams, hears follow-ups in mid-turn, and survives a kill.

    pip install fastapi uvicorn 'pydantic-ai-slim[openai]'
    python examples/fastapi_agent.py openai:gpt-4o-mini
    curl -N localhost:8000/chats/alice -H 'Idempotency-Key: 1' --json '{"text": "Refund order 7"}'

Kill it in the middle of an answer, start it again, and repeat the request: the turn goes on from its last
recorded step. The route has no authentication, so the server listens on loopback alone.
"""

import asyncio
import json
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any

import pydantic_ai
import uvicorn
from fastapi import Body, Depends, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import TypeAdapter
from pydantic_ai import messages
from pydantic_ai.models import Model
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.toolsets import FunctionToolset, WrapperToolset

from coordinator import (
    Agent,
    Conflict,
    CoordinatorError,
    Delta,
    InvalidInput,
    Overloaded,
    Reset,
    StepFailed,
    StepInterrupted,
    Turn,
)
from coordinator.aio import open_coordinator

RESPONSE = TypeAdapter(messages.ModelResponse)
STATUSES = {InvalidInput: 400, Conflict: 409, Overloaded: 429}


# The agent


class RecordedModel(WrapperModel):
    """Each request is a step: it streams while it runs, and a replay gets the whole response at once."""

    def __init__(self, model: Model | str, turn: Turn) -> None:
        super().__init__(model)
        self.turn = turn

    async def request(self, *args: Any, **kwargs: Any) -> messages.ModelResponse:
        stream = partial(self._stream, *args, **kwargs)
        return RESPONSE.validate_python(await self.turn.step("model", stream, timeout=120, retries=2))

    async def _stream(self, *args: Any, **kwargs: Any) -> Any:
        async with self.wrapped.request_stream(*args, **kwargs) as stream:
            async for event in stream:
                match event:
                    case messages.PartStartEvent(part=messages.TextPart(content=text)):
                        self.turn.emit(text)
                    case messages.PartDeltaEvent(delta=messages.TextPartDelta(content_delta=text)):
                        self.turn.emit(text)
        return RESPONSE.dump_python(stream.get(), mode="json")


class RecordedTools(WrapperToolset[Turn]):
    """Each call is a step that runs at most once. The ids come from a recorded response, so they replay."""

    async def call_tool(self, name: str, tool_args: Any, ctx: pydantic_ai.RunContext[Turn], tool: Any) -> Any:
        call = partial(self.wrapped.call_tool, name, tool_args, ctx, tool)
        try:
            return await ctx.deps.step(f"{name} {ctx.tool_call_id}", call, once=True)
        except StepInterrupted:
            return "The call was interrupted, and may have taken effect. Do not repeat it; tell the user."
        except StepFailed as error:
            return f"The call failed: {error.message}"


def support_agent(model: Model | str, tools: list[Callable[..., Awaitable[Any]]]) -> Agent:
    assistant = pydantic_ai.Agent(
        name="support",
        instructions="You help the customers of a shop.",
        deps_type=Turn,
        toolsets=[RecordedTools(FunctionToolset(tools))],
    )

    async def support(turn: Turn) -> str:
        notes = await turn.history(kinds=["note"], limit=50)
        history = messages.ModelMessagesTypeAdapter.validate_python([m for note in notes for m in note.data])
        async with assistant.iter(
            turn.message.body, model=RecordedModel(model, turn), deps=turn, message_history=history
        ) as run:
            async for node in run:
                if assistant.is_model_request_node(node):
                    follow_ups = [messages.UserPromptPart(message.body) for message in await turn.take()]
                    node.request.parts = [*node.request.parts, *follow_ups]
        turn.append(json.loads(run.result.new_messages_json()))
        return run.result.output

    return Agent("support", support)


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
    """Answer with lines of JSON: the submission's id, the chat's live text, and then the outcome."""
    hub = request.state.hub
    submission_id = (await hub.session("support", chat).send(text, key=idempotency_key)).submission_id

    async def lines() -> AsyncIterator[dict[str, Any]]:
        yield {"accepted": submission_id}
        if (await hub.get(submission_id)).status != "settled":
            async for event in events:
                if isinstance(event, Delta):
                    yield {"text": event.data}
                elif isinstance(event, Reset):
                    yield {"reset": True}
                elif event.kind == "settlement" and event.submission_id == submission_id:
                    break
        settlement = await hub.wait(submission_id)
        yield {"outcome": settlement.outcome, "answer": settlement.result}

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


async def refund(order: int) -> str:
    """Give the customer their money back for an order."""
    await asyncio.sleep(2)  # Time in which to send a follow-up.
    print(f"refunding order {order}")
    return f"Order {order} is refunded."


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    uvicorn.run(create_app("support.db", support_agent(sys.argv[1], [refund])), host="127.0.0.1")
