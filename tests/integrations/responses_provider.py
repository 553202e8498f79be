"""The mock provider, with OpenAI's Responses API too.

It answers as `Provider` does, unless the test has put replies in `script`. Each is a text, a list of output
items, an HTTP status, "incomplete", "cut" or a `Failure`. It leaves out stored responses and websockets.
"""

import json
import re
from typing import NamedTuple

from starlette.responses import JSONResponse, StreamingResponse

from .provider import Provider, text_of, unpaired


def call(name, **arguments):
    """An output item. The provider gives it its id."""
    return {"type": "function_call", "name": name, "arguments": json.dumps(arguments)}


def _message(text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "role": "assistant", "status": "completed", "content": content}


def _as_chat(body):
    messages = [{"role": "system", "content": body.get("instructions") or ""}]
    for item in body["input"]:
        if item.get("type") == "function_call":
            if messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            messages[-1].setdefault("tool_calls", []).append({"id": item["call_id"]})
        elif item.get("type") == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
        elif "role" in item:
            messages.append({"role": item["role"], "content": item["content"]})
    return messages


def _event(type, **fields):
    return f"event: {type}\ndata: {json.dumps({'type': type, 'sequence_number': 0, **fields})}\n\n"


class Failure(NamedTuple):
    """An error in the stream, in one of the three forms that it can take."""

    form: str
    code: str

    def event(self):
        error = {"message": "the model is unwell", "code": self.code}
        return {
            "nested": _event("error", error=error),
            "flat": _event("error", **error),
            "response": _event(
                "response.failed", response={"status": "failed", "output": [], "error": error}
            ),
        }[self.form]


class ResponsesProvider(Provider):
    """`requests` has each request as chat messages, and `bodies` has it as it came."""

    def __init__(self):
        super().__init__()
        self.script = []
        self.bodies = []
        self.app.add_route("/v1/responses", self._respond, methods=["POST"])

    def _unscripted(self, messages):
        if failure := re.fullmatch(r"fail (\d+)", text_of(messages[-1]["content"])):
            return int(failure[1])
        calls, halves = self.reply_to(messages)
        return halves or [call(name, **json.loads(arguments)) for _, name, arguments in calls]

    async def _respond(self, request):
        self.bodies.append(body := await request.json())
        self.requests.append(messages := _as_chat(body))
        number = len(self.requests)
        if unpaired(messages):
            return JSONResponse({"error": {"message": "a tool call has no result"}}, 400)
        reply = self.script.pop(0) if self.script else self._unscripted(messages)
        if isinstance(reply, int):
            return JSONResponse({"error": {"message": "the model is unwell"}}, reply)
        if isinstance(reply, Failure):
            return StreamingResponse(iter([reply.event()]), media_type="text/event-stream")
        await self.arrive("request")
        pieces = () if isinstance(reply, list) else (reply,) if isinstance(reply, str) else reply
        output = [
            {"id": f"item_{number}_{n}", **item}
            | ({"call_id": f"call_{number}_{n}"} if item["type"] == "function_call" else {})
            for n, item in enumerate([_message("".join(pieces))] if pieces else reply)
        ]
        status = "incomplete" if reply == "incomplete" else "completed"
        usage = {"input_tokens": 2, "output_tokens": 1, "total_tokens": 3}
        response = {"id": f"answer_{number}", "status": status, "output": output, "usage": usage}
        if not body.get("stream"):
            return JSONResponse(response)

        async def events():
            for n, piece in enumerate(pieces):
                if n:
                    await self.arrive("mid-answer")
                yield _event("response.output_text.delta", delta=piece)
            if reply != "cut":
                yield _event(f"response.{status}", response=response)

        return StreamingResponse(events(), media_type="text/event-stream")
