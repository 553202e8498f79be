"""A model's provider and the shop that the tools act on, as one local server.

The user's newest message scripts the model. To "call look_up 1, call refund 2" it answers with those calls.
Otherwise, and once they have results, it repeats all that it was told. To "fail 503" it gives that status,
and to "fail with code server_error" it puts that in its stream. Like a real provider, it refuses a history in
which a call and its result are not paired, and one that is longer than `context_characters`.
"""

import asyncio
import json
import math
import re
import socket
import ssl
from collections import defaultdict
from contextlib import asynccontextmanager

import httpx2
import uvicorn
from openai import AsyncOpenAI
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

_WAIT = {"retry-after": "90"}
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading the system's is slow, and none is used.


def text_of(content):
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or ())


def unpaired(messages):
    open_calls = set()
    for message in messages:
        if message["role"] == "tool":
            if message["tool_call_id"] not in open_calls:
                return True
            open_calls.remove(message["tool_call_id"])
        elif open_calls:
            return True
        else:
            open_calls = {call["id"] for call in message.get("tool_calls") or ()}
    return bool(open_calls)


class Provider:
    """`log` has each place that work came to: "request", "mid-answer", or a tool and its order."""

    def __init__(self):
        self.log = []
        self.requests = []
        self.hung_up = []
        self.context_characters = math.inf
        self.is_down = False
        self._held = defaultdict(asyncio.Event)
        self.app = Starlette(
            routes=[
                Route("/v1/chat/completions", self._chat, methods=["POST"]),
                Route("/act/{tool}/{order}", self._act, methods=["POST"]),
            ]
        )

    def hold(self, *places):
        for place in places:
            self._held[place].clear()

    def release(self):
        while self._held:
            self._held.popitem()[1].set()

    def let_others_pass(self, place):
        """Whatever is held there stays held."""
        del self._held[place]

    async def reached(self, place, times=1):
        while self.log.count(place) < times:
            await asyncio.sleep(0.005)

    async def arrive(self, place):
        self.log.append(place)
        try:
            if place in self._held:
                await self._held[place].wait()
        except asyncio.CancelledError:
            self.hung_up.append(place)
            raise

    async def act(self, tool, order):
        await self.arrive(f"{tool} {order}")
        return f"{tool} {order} is done"

    async def _act(self, request):
        return JSONResponse(await self.act(**request.path_params))

    def reply_to(self, messages):
        """Either the calls, as `(id, name, arguments)`, or the two halves of an answer."""
        since = max((n for n, it in enumerate(messages) if it["role"] == "assistant"), default=-1) + 1
        new = messages[since:]
        said = [text_of(it["content"]) for it in new if it["role"] == "user"]
        if wanted := re.findall(r"call (\w+) (\d+)", said[-1] if said else ""):
            return [
                (f"call_{len(self.requests)}_{n}", name, json.dumps({"order": int(order)}))
                for n, (name, order) in enumerate(wanted)
            ], None
        heard = " / ".join(text_of(it["content"]) for it in messages if it["role"] == "user")
        results = " / ".join(text_of(it["content"]) for it in new if it["role"] == "tool")
        return [], (f"heard: {heard}; ", f"results: {results}")

    async def _chat(self, request):
        body = await request.json()
        self.requests.append(messages := body["messages"])
        number = len(self.requests)
        if self.is_down:
            return JSONResponse({"error": {"message": "the model is down"}}, 503)
        if unpaired(messages):
            return JSONResponse({"error": {"message": "a tool call has no result"}}, 400)
        if sum(len(text_of(it.get("content"))) for it in messages) > self.context_characters:
            return JSONResponse({"error": {"message": "too long", "code": "context_length_exceeded"}}, 400)
        if failure := re.fullmatch(r"fail (\d+)", text_of(messages[-1]["content"])):
            return JSONResponse({"error": {"message": "the model is unwell"}}, int(failure[1]), _WAIT)
        if failure := re.fullmatch(r"fail with (code|type) (\w+)", text_of(messages[-1]["content"])):
            event = {"error": {"message": "the model is unwell", failure[1]: failure[2]}}
            return StreamingResponse(iter([f"data: {json.dumps(event)}\n\n"]), media_type="text/event-stream")
        calls, halves = self.reply_to(messages)
        await self.arrive("request")
        tool_calls = [
            {"index": n, "id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for n, (id, name, arguments) in enumerate(calls)
        ]
        head = {"id": f"answer_{number}", "created": 1, "model": body["model"]}
        reason = "tool_calls" if calls else "stop"
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        if not body.get("stream"):
            message = {
                "role": "assistant",
                "content": halves and "".join(halves),
                "tool_calls": tool_calls or None,
            }
            choices = [{"index": 0, "message": message, "finish_reason": reason}]
            return JSONResponse({**head, "object": "chat.completion", "choices": choices, "usage": usage})

        def chunk(delta, reason=None, **more):
            choices = [{"index": 0, "delta": delta, "finish_reason": reason}]
            event = {**head, "object": "chat.completion.chunk", "choices": choices, **more}
            return f"data: {json.dumps(event)}\n\n"

        async def chunks():
            if calls:
                yield chunk({"role": "assistant", "tool_calls": tool_calls})
            else:
                yield chunk({"role": "assistant", "content": halves[0]})
                await self.arrive("mid-answer")
                yield chunk({"content": halves[1]})
            yield chunk({}, reason, usage=usage)
            yield "data: [DONE]\n\n"

        return StreamingResponse(chunks(), media_type="text/event-stream")

    def client_without_sockets(self):
        """For the simulator."""
        return client_of("http://provider.invalid", transport=httpx2.ASGITransport(self.app))

    @asynccontextmanager
    async def serving(self):
        """Yields its URL."""
        server = uvicorn.Server(uvicorn.Config(self.app, log_config=None, lifespan="off"))
        server.config.load()
        server.lifespan = server.config.lifespan_class(server.config)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            await server.startup([listener])
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                self.release()
                await _shut_down(server)


async def _shut_down(server):
    """uvicorn's own way sleeps for a tenth of a second, which is longer than most tests take."""
    for listening in server.servers:
        listening.close()
    state = server.server_state
    while state.connections or state.tasks:
        for connection in list(state.connections):
            connection.transport.abort()
        await asyncio.sleep(0.001)


def client_of(url, **options):
    http_client = httpx2.AsyncClient(trust_env=False, verify=_NO_CERTIFICATES, **options)
    return AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=http_client)
