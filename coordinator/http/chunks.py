"""A turn's events as the chunks of one assistant message, in the AI SDK's UI message stream. It does no I/O.

The protocol only appends. So when a `Reset` says that text will come again, we hold back what repeats the
text that has been shown. If the new text departs from it, the unfinished part is marked as discarded, and a
new part begins. The same mends a text that has lost deltas, once the turn's result shows the holes.

A question becomes a tool call that needs approval, under the question's id. The response then ends, and the
client's next request carries the message back with the answer. LangGraph announces a call before it asks, so
that call's part gets the question. The others ask first, so there the call takes over the question's part.

The client sends its answers once every call in the message's last step has one, and again after each
response for as long as that holds. So no response that ends a turn may leave a call unfinished.

A framework may ask about each of its calls before it runs any, so an approval can come back several times.
Every response begins a step, and fails the approvals that came too late. One that still stands in an earlier
step than the last was therefore taken.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from coordinator_storage.submissions.records import Settlement
from coordinator_storage.turns.calls import Question
from coordinator_storage.values import Json

from ..records import Delta, Reset

Chunk: TypeAlias = dict[str, Json]
Part: TypeAlias = dict[str, Json]

_QUESTION_TOOL = "question"
"""The name for a question that is not a framework's approval."""

_DISCARDED = {"providerMetadata": {"coordinator": {"discarded": True}}}
_CLOSED = "The question had been closed already, by an earlier answer, a timeout or an abort."
_UNFINISHED = "The turn ended before this call did."


def text_of(result: Json) -> str:
    if result is None or isinstance(result, str):
        return result or ""
    return json.dumps(result, ensure_ascii=False)


def _tool_of(part: Part) -> str:
    return str(part.get("toolName") or part["type"].removeprefix("tool-"))


def _has(data: Json, **kinds: type) -> bool:
    return isinstance(data, dict) and all(isinstance(data.get(name), kind) for name, kind in kinds.items())


def _lie_in(pieces: list[str], text: str) -> bool:
    """Say whether they are all in it, in their order."""
    position = 0
    for piece in pieces:
        if (position := text.find(piece, position)) < 0:
            return False
        position += len(piece)
    return True


class _Text:
    """The message's text. Each step's is a part of its own, so that it can be discarded alone."""

    def __init__(self, earlier: str) -> None:
        self._ended: list[tuple[str | None, str]] = [(None, earlier)]
        self._open: list[str] = []
        self._step: str | None = None
        self._id = 0
        self._has_any = False
        self._repeats: dict[str | None, tuple[str, int]] = {}
        """By step, the text that is expected again, and how much of it has come."""

    def reset(self, step: str | None) -> None:
        if step is None:  # A replay skips finished steps, but emits again all that was outside them.
            outside = "".join(text for its_step, text in self._ended if its_step is None)
            self._repeats = {None: (outside + "".join(self._open if self._step is None else ()), 0)}
        if self._open and self._step is not None and step in (None, self._step):
            self._repeats[self._step] = "".join(self._open), 0

    def write(self, text: str, step: str | None) -> Iterator[Chunk]:
        self._has_any |= bool(text)
        if text and step in self._repeats:
            repeat, count = self._repeats.pop(step)
            if not text.startswith(expected := repeat[count : count + len(text)]):
                yield from self._discard(step)
                text = repeat[:count] + text
            else:
                text, count = text[len(expected) :], count + len(expected)
                if count < len(repeat):
                    self._repeats[step] = repeat, count
        if text:
            if step != self._step:
                yield from self._end_part()
            if not self._open:
                self._id, self._step = self._id + 1, step
                yield {"type": "text-start", "id": str(self._id)}
            self._open.append(text)
            yield {"type": "text-delta", "id": str(self._id), "delta": text}

    def _discard(self, step: str | None) -> Iterator[Chunk]:
        if self._open and step == self._step:
            self._open = []
            yield {"type": "text-end", "id": str(self._id), **_DISCARDED}

    def _end_part(self) -> Iterator[Chunk]:
        if self._open:
            self._ended.append((self._step, "".join(self._open)))
            self._open = []
            yield {"type": "text-end", "id": str(self._id)}

    def _release(self) -> Iterator[Chunk]:
        """What was held back has turned out to be all of a new text."""
        repeats, self._repeats = self._repeats, {}
        for step, (repeat, count) in repeats.items():
            if count:
                yield from self._discard(step)
                yield from self.write(repeat[:count], step)

    def end(self) -> Iterator[Chunk]:
        yield from self._release()
        yield from self._end_part()

    def end_with(self, result: str) -> Iterator[Chunk]:
        yield from self._release()
        ended, last = "".join(text for _, text in self._ended), "".join(self._open)
        if not (ended + last).rstrip().endswith(result.rstrip()):
            rest = result.removeprefix(ended)
            if not self._has_any:
                yield from self.write(result, None)
            elif last and _lie_in(self._open, rest):
                if not rest.startswith(last):
                    yield from self._discard(self._step)
                yield from self.write(rest[len("".join(self._open)) :], self._step)
        yield from self._end_part()


class _Tool(NamedTuple):
    name: str
    input: Json


def _announce(id: str, tool: _Tool, **more: Any) -> Chunk:
    return {
        "type": "tool-input-available",
        "toolCallId": id,
        "toolName": tool.name,
        "input": tool.input,
        **more,
    }


def calls_under_review(data: Json) -> list[Json]:
    """Those of a question from LangChain's human-in-the-loop middleware, in either of its modes."""
    if _has(data, action_requests=list, review_configs=list) and len(data) == 2:
        return [call for call in data["action_requests"] if _has(call, name=str, args=dict)]
    is_one = _has(data, type=str, tool_call_id=str, name=str, args=dict, description=str)
    return [data] if is_one and data["type"] == "tool_approval" else []


def _asked_in(question: Question) -> _Tool:
    data = question.data
    if len(calls := calls_under_review(data)) == 1:
        return _Tool(calls[0]["name"], calls[0]["args"])
    is_approval = _has(data, tool=str) and "arguments" in data
    return _Tool(data["tool"], data["arguments"]) if is_approval else _Tool(_QUESTION_TOOL, data)


class Answer:
    """`parts` are those that the message has already, and `accepted` the questions they have answered."""

    def __init__(self, id: str, parts: Sequence[Part] = (), accepted: Collection[str] = ()) -> None:
        self._id = id
        self._text = _Text("".join(part["text"] for part in parts if _has(part, text=str)))
        calls = {part["toolCallId"]: part for part in parts if _has(part, toolCallId=str)}
        self._responses = {id: it for id, it in calls.items() if it.get("state") == "approval-responded"}
        last_step = max((n for n, part in enumerate(parts) if part["type"] == "step-start"), default=0)
        taken_earlier = (it for it in parts[:last_step] if it.get("state") == "approval-responded")
        self._accepted = {*accepted, *(part["approval"]["id"] for part in taken_earlier)}
        self._parts = {id: id for id in calls}
        """By the id of a call that is known, that of its part."""
        self._unfinished = {id for id, it in calls.items() if it.get("state") == "input-available"}
        self._approved: dict[str, _Tool] = {}
        """The parts of questions, which wait for their calls."""
        self._announced: dict[str, _Tool] = {}

    def start(self) -> Iterator[Chunk]:
        yield {"type": "start", "messageId": self._id}
        yield {"type": "start-step"}
        for id, part in self._responses.items():
            if part["approval"].get("id") not in self._accepted:
                yield {"type": "tool-output-error", "toolCallId": id, "errorText": _CLOSED}
            elif not part["approval"]["approved"]:
                yield {"type": "tool-output-denied", "toolCallId": id}
            elif _tool_of(part) == _QUESTION_TOOL:
                yield {"type": "tool-output-available", "toolCallId": id, "output": True}
            else:
                self._unfinished.add(id)
                if part["approval"]["id"] == id:
                    self._approved[id] = _Tool(_tool_of(part), part.get("input"))

    def take(self, event: Delta | Reset) -> Iterator[Chunk]:
        if isinstance(event, Reset):
            self._text.reset(event.step)
            return
        data = event.data
        kind = data.get("type") if isinstance(data, dict) else None
        if isinstance(data, str) or (kind == "text" and _has(data, text=str)):
            yield from self._text.write(data if isinstance(data, str) else data["text"], event.step)
        elif kind in ("tool_call", "tool_result") and _has(data, id=str, name=str):
            if data["id"] not in self._parts:
                yield from self._text.end()
                yield from self._call(data["id"], _Tool(data["name"], data.get("arguments", {})))
            if kind == "tool_result" and (id := self._parts[data["id"]]) in self._unfinished:
                self._unfinished.remove(id)
                yield {"type": "tool-output-available", "toolCallId": id, "output": data.get("result")}
        else:
            yield {"type": "data-delta", "data": data}

    def _call(self, id: str, tool: _Tool) -> Iterator[Chunk]:
        if named := [part for part, approved in self._approved.items() if approved.name == tool.name]:
            self._parts[id] = next((part for part in named if self._approved[part] == tool), named[0])
            del self._approved[self._parts[id]]
        else:
            self._parts[id], self._announced[id] = id, tool
            self._unfinished.add(id)
            yield _announce(id, tool, providerExecuted=True)  # Or the client would try to run it.

    def ask(self, questions: Collection[Question]) -> Iterator[Chunk]:
        yield from self._text.end()
        waiting = {id: tool for id, tool in self._announced.items() if id in self._unfinished}
        calls = {}
        for question in questions:
            if (
                id := next((id for id, it in waiting.items() if it == _asked_in(question)), None)
            ) is not None:
                calls[question.id] = id
                del waiting[id]
        if waiting:  # They would keep the client from sending its answers.
            yield {"type": "start-step"}
            calls = {}
        for question in questions:
            id = calls.get(question.id, question.id)
            if id not in self._parts:
                yield _announce(id, _asked_in(question))
            yield {"type": "tool-approval-request", "approvalId": question.id, "toolCallId": id}
        yield {"type": "finish", "finishReason": "tool-calls"}

    def _finish_calls(self, kind: str, **fields: Json) -> Iterable[Chunk]:
        return ({"type": kind, "toolCallId": id, **fields} for id in sorted(self._unfinished))

    def finish(self, settlement: Settlement) -> Iterator[Chunk]:
        if (error := settlement.error) is None:
            yield from self._finish_calls("tool-output-available", output=None)
            yield from self._text.end_with(text_of(settlement.result))
            yield {"type": "finish", "finishReason": "stop"}
            return
        yield from self._text.end()
        yield from self._finish_calls("tool-output-error", errorText=_UNFINISHED)
        is_aborted = settlement.outcome == "aborted"
        yield (
            {"type": "abort"}
            if is_aborted
            else {"type": "error", "errorText": f"{error.type}: {error.message}"}
        )
