"""The routes behind the AI SDK's `useChat`. An assistant message is a submission, and has its id."""

from collections.abc import AsyncIterator, Iterable

import anyio
from sse_starlette import ServerSentEvent

from coordinator_storage.errors import Conflict, CoordinatorError, InvalidInput, NotFound
from coordinator_storage.sessions.history import Entry
from coordinator_storage.submissions.inputs import split_session_key
from coordinator_storage.submissions.records import Message, Submission
from coordinator_storage.turns.calls import Question, retry_id
from coordinator_storage.values import Json, check_integer

from ..protocol.operations import HISTORY_PAGE, LONGEST_HISTORY_PAGE
from ..protocol.records import to_ascii
from ..protocol.streaming import Events
from ..records import SessionStatus
from ..watching import Watch
from .calls import Call
from .chunks import Answer, Chunk, Part, calls_under_review, text_of
from .responses import Forbidden, NoContent

_FIRST_LOOK_SECONDS, _LAST_LOOK_SECONDS = 0.05, 1.0
"""A question is no event of a watch, so a turn that has gone quiet is looked at."""

_LISTED = "stored:"
"""It begins the id of a user's message in `list_messages`, which does not know the message's key."""
_FILE_FIELDS = ("type", "url", "mediaType", "filename")
_STOPPING = "the server is stopping, and the turn will go on; resume the stream"


class ChatStream(Events):
    def __init__(self, call: Call, watch: Watch, answer: Answer, id: str, *, is_settled: bool) -> None:
        self._call = call
        self._is_stopping = anyio.Event()
        super().__init__(
            self._encode(self._follow(watch, answer, id, is_settled)),
            headers={"X-Vercel-AI-UI-Message-Stream": "v1"},
            shutdown_event=self._is_stopping,
            shutdown_grace_period=2 * _LAST_LOOK_SECONDS,
        )

    @staticmethod
    async def _encode(batches: AsyncIterator[Iterable[Chunk]]) -> AsyncIterator[ServerSentEvent]:
        """A stream that merely ended would pass for a whole answer."""
        try:
            async for chunks in batches:
                for chunk in chunks:
                    yield ServerSentEvent(to_ascii(chunk), sep="\n")
        except CoordinatorError as error:
            yield ServerSentEvent(to_ascii({"type": "error", "errorText": str(error)}), sep="\n")
        yield ServerSentEvent("[DONE]", sep="\n")

    async def _follow(
        self, watch: Watch, answer: Answer, id: str, is_settled: bool
    ) -> AsyncIterator[Iterable[Chunk]]:
        call, pause = self._call, _FIRST_LOOK_SECONDS
        questions: list[Question] = []
        yield answer.start()
        while not is_settled:
            with anyio.move_on_after(pause) as quiet:
                event = await anext(watch, None)
            if self._is_stopping.is_set() or (not quiet.cancelled_caught and event is None):
                raise CoordinatorError(_STOPPING)
            if quiet.cancelled_caught and questions:
                yield answer.ask(questions)
                return
            if quiet.cancelled_caught:
                status = await call.session.status()
                questions = await _waited_for(call, status) if status.submission_id == id else []
                # What it emitted during this look comes before its question, so the watch is read again.
                pause = _FIRST_LOOK_SECONDS if questions else min(2 * pause, _LAST_LOOK_SECONDS)
                is_settled = status.state == "idle" and pause == _LAST_LOOK_SECONDS  # It has been deleted.
            elif event is not None and event.submission_id == id:
                pause, questions = 4 * _FIRST_LOOK_SECONDS, []
                if isinstance(event, Entry):
                    is_settled = event.kind == "settlement"
                else:
                    yield answer.take(event)
        yield answer.finish(await call.hub.wait(id))


async def _waited_for(call: Call, status: SessionStatus) -> list[Question]:
    return await call.reach.questions(call.session.key) if status.state == "waiting" else []


def _choose(messages: Json, message: Json, id: Json) -> tuple[str, str, list[Part]]:
    """An approval may be in an earlier message than the last, and then the request names that one."""
    for each in messages if isinstance(messages, list) else ():
        message = each
        if isinstance(each, dict) and (each.get("id"), each.get("role")) == (id, "assistant"):
            break
    if not (
        isinstance(message, dict)
        and isinstance(message.get("id"), str)
        and message.get("role") in ("user", "assistant")
        and isinstance(parts := message.get("parts"), list)
        and all(isinstance(part, dict) and isinstance(part.get("type"), str) for part in parts)
    ):
        raise InvalidInput(
            'the last of messages must look like {"id": "1", "role": "user", "parts": [{"type": "text", '
            '"text": "hello"}]}'
        )
    return message["id"], message["role"], parts


def _message_of(parts: list[Part], call: Call) -> Message:
    texts = [part.get("text") for part in parts if part["type"] == "text"]
    # Other fields could mean something to a framework, such as the id of a file that is somebody else's.
    files = [
        {name: part[name] for name in _FILE_FIELDS if part.get(name) is not None}
        for part in parts
        if part["type"] == "file"
    ]
    strings = [*texts, *(value for file in files for value in [file.get("url"), *file.values()])]
    if not strings or not all(isinstance(value, str) for value in strings):
        raise InvalidInput("a user's message needs a part with a text, or one with a file's url, as strings")
    if call.reach.is_scoped and not all(file["url"].startswith("data:") for file in files):
        raise Forbidden("this caller may attach a file only as a data: URL")
    return Message("\n".join(map(str, texts)), attachments=files)


async def _turn_of(call: Call, id: str) -> Submission:
    if (turn := await call.reach.submission(id)) is None or turn.session_key != call.session.key:
        raise NotFound(f"there is no message {id!r:.100} in this chat")
    return turn


async def _admit(call: Call, id: str, message: Message) -> tuple[str, bool]:
    """Return the id of its submission, and whether that was there already."""
    session = call.session
    if id.startswith(_LISTED):
        turn = await _turn_of(call, id.removeprefix(_LISTED))
        if turn.input is None or turn.input.message.body != message.body:
            raise Conflict(f"message {id!r} was sent with other content; send a new one")
        return turn.submission_id, True
    receipt = await session.send(
        message,
        key=id,
        join=False,  # The client shows an answer for each message.
        # The user has moved on from a question, and would otherwise wait behind it for good.
        interrupt=bool(await _waited_for(call, await session.status())),
        tenant=await call.reach.tenant_for(session),
    )
    return receipt.submission_id, receipt.duplicate


async def _latest_retry(call: Call, id: str) -> str:
    """Retry it if it did not complete. If that has been done, and ended no better, retry the retry."""
    while (turn := await _turn_of(call, id)).outcome in ("failed", "aborted"):
        call.reach.check_retry(turn)
        id = (receipt := await call.hub.retry(id)).submission_id
        if not receipt.duplicate:
            break
    return id


async def _takes_a_reason(call: Call, question: Question) -> bool:
    """Say whether its asker reads a string as a denial. To `if await turn.ask(...)`, one would be a yes."""
    if calls_under_review(question.data):
        return True
    tool = question.data.get("tool") if isinstance(question.data, dict) else None
    status = await call.hub.session(*split_session_key(question.session_key)).status()
    return any((wait.id, wait.name) == (question.id, f"approve {tool}") for wait in status.waiting_for)


async def _give_answers(call: Call, parts: list[Part]) -> set[str]:
    """Return the ids of the questions that took them."""
    answers: dict[object, Json] = {}
    reasons: dict[object, str] = {}
    for part in parts:
        approval = part["approval"] if isinstance(part.get("approval"), dict) else {}
        id = approval.get("id", part.get("toolCallId"))
        if part.get("state") == "approval-responded":
            if not isinstance(approval.get("id"), str) or type(approval.get("approved")) is not bool:
                raise InvalidInput("an answered approval needs its id, and approved: true or false")
            answers[id] = approval["approved"]
            if not answers[id] and isinstance(reason := approval.get("reason"), str) and reason:
                reasons[id] = reason
        elif part.get("state") == "output-available" and isinstance(id, str):
            answers[id] = part.get("output")
    questions = [it for it in await call.reach.questions(call.session.key) if it.id in answers]
    answers |= {
        it.id: reasons[it.id] for it in questions if it.id in reasons and await _takes_a_reason(call, it)
    }
    return {it.id for it in questions if await call.hub.answer(it.id, answers[it.id])}


async def send_message(
    call: Call, *, messages: Json = None, message: Json = None, trigger: Json = None, messageId: Json = None
) -> ChatStream:
    """Send the last of `messages`, or the answers in it, and stream the turn in the AI SDK's protocol."""
    id, role, parts = _choose(messages, message, messageId)
    watch = await call.exits.enter_async_context(call.reach.watch(call.session, draft=role == "user"))
    if role == "assistant":
        is_settled = (await _turn_of(call, id)).status == "settled"
        answer = Answer(id, parts, await _give_answers(call, parts))
        return ChatStream(call, watch, answer, id, is_settled=is_settled)
    id, is_repeat = await _admit(call, id, _message_of(parts, call))
    if is_repeat and trigger == "regenerate-message":
        id = await _latest_retry(call, id)
    is_settled = is_repeat and (await _turn_of(call, id)).status == "settled"
    return ChatStream(call, watch, Answer(id), id, is_settled=is_settled)


async def resume_stream(call: Call, chat: str) -> ChatStream | NoContent:
    """Stream the session's present turn from its beginning, or give 204 if it is idle. `chat` is ignored."""
    watch = await call.exits.enter_async_context(call.reach.watch(call.session, draft=True))
    if (id := (await call.session.status()).submission_id) is None or not await call.reach.has(
        call.session.key
    ):
        return NoContent()
    return ChatStream(call, watch, Answer(id), id, is_settled=False)


async def list_messages(call: Call, *, limit: int = HISTORY_PAGE) -> list[dict[str, Json]]:
    """What was said in the newest `limit` entries, as the messages that `useChat` starts with."""
    check_integer(limit, "limit", most=LONGEST_HISTORY_PAGE)
    messages: dict[str, dict[str, Json]] = {}
    retried: dict[str, str] = {}
    for entry in await call.session.history(kinds=["input", "settlement"], limit=limit):
        id, data = entry.submission_id, entry.data
        if entry.kind == "settlement" and not data["answered_by"]:
            parts = [{"type": "text", "text": text}] if (text := text_of(data["result"])) else []
            metadata = {"outcome": data["outcome"]}
            messages[id] = {"id": id, "role": "assistant", "parts": parts, "metadata": metadata}
            retried[retry_id(id)] = id
        elif id in retried:  # Its answer takes the place of the one that failed.
            messages.pop(retried[id], None)
        elif data.get("kind") == "user":
            files = [it for it in data["attachments"] if isinstance(it, dict) and it.get("type") == "file"]
            parts = [*files, {"type": "text", "text": data["body"]}]
            messages[_LISTED + id] = {"id": _LISTED + id, "role": "user", "parts": parts}
    return list(messages.values())
