"""A shop's support bot: a webhook, a pydantic-ai agent, refunds that staff approve, and a daily digest.

    pip install '.[http,pydantic-ai]' fastapi uvicorn
    export WEBHOOK_SECRET=$(openssl rand -hex 16) STAFF_TOKEN=$(openssl rand -hex 16)
    uvicorn examples.support_bot:app --workers 2 &
    say() { curl localhost:8000/webhook -H "Authorization: Bearer $WEBHOOK_SECRET" \
        --json '{"id": "'$1'", "chat": "alice", "text": "'"$2"'"}'; }

    say 1 Hello; say 1 Hello; say 2 "Anyone there?"    # One answer, for a repeat and a burst.
    say 3 "Refund order 17"    # Approve it at localhost:8000/staff/console/inbox, with $STAFF_TOKEN.
    say 4 "Forget me"

Kill a worker at any moment, and the other goes on. To see a turn fail after it has paid, `touch outage`
before you approve. Then remove the file and press Retry: the customer is answered, and not paid again.

The model is a script, unless $MODEL names one, such as openai:gpt-4o-mini, whose client you have installed.
Calls to the chat service and the bank are printed, unless $CHAT_URL and $BANK_URL say where to post them.
"""

import os
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import httpx
import pydantic_ai
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, Field
from pydantic_ai import ModelMessage, ModelResponse, RunContext, TextPart, ToolCallPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

from coordinator import Agent, Conflict, Coordinator, Outgoing, Route, Sink, Turn
from coordinator.aio import open_coordinator
from coordinator.http import create_app
from coordinator.integrations.pydantic_ai import as_agent

WEBHOOK_SECRET = os.environ["WEBHOOK_SECRET"]
STAFF_TOKEN = os.environ["STAFF_TOKEN"]  # It allows everything, in every chat.
STAFF = Route("chat", "#staff")


# The outside world


async def call(service: str, key: str, **body: str) -> None:
    """A crash can repeat a call, so the service must drop one whose key it has seen."""
    if url := os.environ.get(f"{service.upper()}_URL"):
        async with httpx.AsyncClient(timeout=30) as client:
            (await client.post(url, json=body, headers={"Idempotency-Key": key})).raise_for_status()
    else:
        print(service, body, flush=True)


async def deliver(item: Outgoing) -> None:
    if item.kind == "post":
        text = item.data
    elif item.kind == "question":
        text = f"{item.data['data']} Answer in the console, or by its id: {item.data['id']}"
    elif item.data["outcome"] == "completed":
        text = item.data["result"]
    else:
        text = "Sorry, I could not finish that. Our staff will look into it."
    await call("chat", item.id, to=item.route.target, text=text)


async def scripted_model(messages: list[ModelMessage], _: AgentInfo) -> ModelResponse:
    if Path("outage").exists():
        raise ConnectionError("the model is down")
    news = messages[-1].parts
    if results := [str(part.content) for part in news if part.part_kind == "tool-return"]:
        return ModelResponse([TextPart(" ".join(results))])
    text = " / ".join(str(part.content) for part in news if part.part_kind == "user-prompt")
    if match := re.search(r"refund order (\d+)", text.lower()):
        return ModelResponse([ToolCallPart("refund", {"order": int(match[1])})])
    return ModelResponse([TextPart(f"You said: {text}")])


# The agents

model = os.environ.get("MODEL") or FunctionModel(scripted_model)
assistant = pydantic_ai.Agent(model, deps_type=Turn, instructions="You help the customers of a shop.")


@assistant.tool
async def refund(context: RunContext[Turn], order: int) -> str:
    """Give the customer their money back for an order, if staff agree."""
    turn = context.deps
    await turn.post("waiting", "I have asked our staff, and will write again when they have decided.")
    question = f"Refund order {order} to {turn.session.id}?"
    if not await turn.ask("approve", question, to=STAFF, returns=bool, timeout=86400, default=False):
        return f"The refund of order {order} was not approved."
    # The key names the order, so even a customer who asks twice is paid once.
    await call("bank", f"refund-{order}", order=str(order), customer=turn.session.id)
    return f"Order {order} is refunded."


async def digest(turn: Turn) -> str:
    questions = await turn.hub.questions()
    to_retry = await turn.hub.submissions(needs_retry=True, limit=1000)
    return f"Refunds to approve: {len(questions)}. Failed turns to retry: {len(to_retry)}."


# The server


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Coordinator]]:
    agents = [as_agent("support", assistant, deps=lambda turn: turn, debounce=1), Agent("digest", digest)]
    sinks = [Sink("chat", deliver)]
    # One worker runs the turns. The others forward to it, and take over if it dies.
    async with open_coordinator("support.db", agents=agents, sinks=sinks, shared=True) as hub:
        await hub.session("digest", "staff").schedule("daily", "digest", cron="0 8 * * *", reply_to=STAFF)
        app.mount("/staff", create_app(hub, token=STAFF_TOKEN))
        yield {"hub": hub}


app = FastAPI(lifespan=lifespan, openapi_url=None)


class Update(BaseModel):
    id: str = Field(pattern=r"^[\w-]{1,64}$")
    chat: str = Field(pattern=r"^[\w-]{1,64}$")  # No customer can be "#staff".
    text: str = Field(min_length=1, max_length=4096)


async def authenticate(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> None:
    if not secrets.compare_digest(bearer.credentials.encode(), WEBHOOK_SECRET.encode()):
        raise HTTPException(401)


@app.post("/webhook", status_code=204, dependencies=[Depends(authenticate)])
async def receive(update: Update, request: Request) -> None:
    """The chat service redelivers until this succeeds. With its id as the key, that does no harm."""
    hub: Coordinator = request.state.hub
    if update.text.lower().strip(" .!") == "forget me":
        await hub.erase("support", update.chat, key=update.id)
        # Sent directly, since the person no longer has a session to reply from.
        await call("chat", f"{update.chat}/{update.id}", to=update.chat, text="I have forgotten you.")
        return
    try:
        session = hub.session("support", update.chat)
        await session.send(update.text, key=update.id, reply_to=Route("chat", update.chat))
    except Conflict:
        raise HTTPException(409, "That id came before, with another text.") from None
