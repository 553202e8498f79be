"""What the integrations have in common: their options, events, questions and memory.

Each one runs the framework's own loop from the top in every attempt, with the model's requests and the
tools' calls as steps. No prompt is among a step's JSON arguments, so a deploy may edit it.
"""

import asyncio
import inspect
import json
import logging
import re
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import attrs

from coordinator_storage.loops import on_trio
from coordinator_storage.turns.calls import retry_id
from coordinator_storage.values import Json, check_integer

from .. import Entry, InvalidInput, Message, Route, TooLarge, Turn

logger = logging.getLogger("coordinator.integrations")

Maker: TypeAlias = Callable[[Turn], Any | Awaitable[Any]]
"""The host's function that makes something for a turn. It runs again in each attempt."""

REMEMBERED_TURNS = 20
_RETRIES_WITH_NO_NOTE = 3
"""How many in a row are seen through. One leaves none if it is aborted in the queue."""

INTERRUPTED = "The call was interrupted, and may have taken effect. Do not repeat it; tell the user."
UNFINISHED = "The turn ended before this call did. It may or may not have taken effect."
_DENIED = "The call was not approved, and did not run."


def missing_extra(extra: str, error: ModuleNotFoundError) -> ModuleNotFoundError:
    advice = f"run: pip install 'session-coordinator[{extra}]'"
    return ModuleNotFoundError(f"this needs the {extra} extra ({error}); {advice}", name=error.name)


def no_stand_in(step: str) -> str:
    """For a unit test that gives `run_turn` a value for one of our other steps."""
    return f"steps names {step!r}, but a value can stand in only for a tool's step, 'tool <name>'"


def _names(once: Collection[str]) -> frozenset[str]:
    if isinstance(once, str) or not isinstance(once, Collection) or not all(type(it) is str for it in once):
        raise InvalidInput('once must be a list of names, such as once=["refund"]')
    return frozenset(once)


@attrs.frozen
class Options:
    once: frozenset[str] = attrs.field(converter=_names)
    remember: int
    ask_to: Route | None
    rate: str | None

    def __attrs_post_init__(self) -> None:
        check_integer(self.remember, "remember")
        if not isinstance(self.ask_to, Route | None):
            raise InvalidInput(f"ask_to must be a Route(...), not {type(self.ask_to).__name__}")
        if not isinstance(self.rate, str | None):
            raise InvalidInput(
                f'rate must be the name of a Rate, such as rate="openai", not {type(self.rate).__name__}'
            )

    def where_called(self, turn: Turn) -> "Options":
        """A run inside a step is no part of the chat."""
        return attrs.evolve(self, remember=0) if is_in_step(turn) else self


def check_maker(maker: object, what: str) -> None:
    if maker is not None and not callable(maker):
        raise InvalidInput(f"{what} must be a function of the turn, such as {what}=lambda turn: ...")


async def make(maker: Maker | None, turn: Turn) -> Any:
    made = None if maker is None else maker(turn)
    return await made if inspect.isawaitable(made) else made


def require_asyncio(framework: str) -> None:
    if on_trio():
        raise InvalidInput(f"{framework} runs on asyncio; open with coordinator.aio.open_coordinator")


def is_in_step(turn: Turn) -> bool:
    try:
        return bool(turn.idempotency_key)
    except InvalidInput:
        return False


def arguments_of(text: str | None) -> Json:
    """The text itself if it is not JSON, which has no NaN."""
    try:
        json.dumps(arguments := json.loads(text or "{}"), allow_nan=False)
    except (ValueError, RecursionError):
        return text
    return arguments


def text_of(message: Message) -> str:
    """What the model reads. A signal is labelled, so that it does not pass for the user's own words."""
    if message.kind != "signal":
        return message.body
    sender = message.data.get("sender") if isinstance(message.data, dict) else None
    origin = f" from {sender}" if isinstance(sender, str) else ""
    return f"[{message.type or 'signal'}{origin}] {message.body}"


class Upload(NamedTuple):
    media_type: str
    base64: str
    filename: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


def converted(attachment: Json, convert: Callable[[Upload], Json]) -> Json:
    """A file from a browser's chat becomes the framework's own kind of part. Any other is left as it is."""
    if not isinstance(attachment, dict) or attachment.get("type") != "file" or "mediaType" not in attachment:
        return attachment
    if found := re.fullmatch(r"data:([^;,]+)[^,]*;base64,(.*)", str(attachment.get("url")), re.DOTALL):
        return convert(Upload(found[1], found[2], str(attachment.get("filename", "file"))))
    return None  # No framework reads this, so it fails its own turn and no later one.


# Events. Emit them inside the step that does the work: a replay then repeats none, and a retry resets them.


def emit_text(turn: Turn, text: str) -> None:
    if text:
        turn.emit({"type": "text", "text": text})


def emit_tool_call(turn: Turn, id: str, name: str, arguments: Json) -> None:
    turn.emit({"type": "tool_call", "id": id, "name": name, "arguments": arguments})


def emit_tool_result(turn: Turn, id: str, name: str, result: Json) -> None:
    turn.emit({"type": "tool_result", "id": id, "name": name, "result": result})


# Approval


async def ask_approval(turn: Turn, options: Options, tool: str, arguments: Json) -> str | None:
    """Return `None` if the call is approved, and otherwise what to tell the model."""
    answer = await turn.ask(f"approve {tool}", {"tool": tool, "arguments": arguments}, to=options.ask_to)
    if answer is True:
        return None
    return f"{_DENIED} The answer was: {answer}" if isinstance(answer, str) and answer else _DENIED


# Memory: one note for each turn, `{framework: messages}`. So whole turns are forgotten, and no call is
# ever parted from its result.


async def recall(turn: Turn, options: Options, framework: str, *, as_at_first: bool = False) -> list[Json]:
    """The messages of the remembered turns. The host's own notes do not count against the bound.

    With `as_at_first`, a retry remembers what the turn that it retries did, and nothing that came later.
    """
    # That turn may lie any way back.
    limit = None if as_at_first and turn.retry_of else options.remember
    while options.remember:
        notes = await turn.history(kinds=["note"], limit=limit)
        ours = [note for note in notes if isinstance(note.data, dict) and list(note.data) == [framework]]
        if limit is None:
            own = _retried_among(ours, {turn.submission_id})
            ours = ours[: next((n for n, note in enumerate(ours) if note.submission_id in own), None)]
        # A retry's note has all that the failed turn's has, and a provider refuses a call's id twice.
        replaced = _retried_among(ours, {turn.submission_id, *(note.submission_id for note in ours)})
        ours = [note for note in ours if note.submission_id not in replaced]
        if limit is None or len(ours) >= options.remember or len(notes) < limit:
            return [message for note in ours[-options.remember :] for message in note.data[framework]]
        limit *= 2
    return []


def _retried_among(notes: list[Entry], retries: set[str]) -> set[str]:
    """The submissions of those notes that one of `retries` has retried, directly or through others."""
    found: set[str] = set()
    for note in reversed(notes):
        id = note.submission_id
        for _ in range(_RETRIES_WITH_NO_NOTE + 1):
            if (id := retry_id(id)) in retries or id in found:
                found.add(note.submission_id)
                break
    return found


@contextmanager
def remembering_if_cancelled(
    turn: Turn, options: Options, framework: str, messages: Callable[[], list[Json]]
) -> Iterator[None]:
    """For the host's functions that come before a run. The message that interrupts may refer to this one."""
    try:
        yield
    except asyncio.CancelledError:
        if not turn.retry_of:  # Its note would replace a fuller one.
            remember(turn, options, framework, messages())
        raise


def will_remember(turn: Turn, options: Options) -> bool:
    """At a stop nothing is stored, and the next attempt comes to the turn's end again."""
    return options.remember > 0 and turn.cancel_reason != "stopping"


def remember(turn: Turn, options: Options, framework: str, messages: list[Json]) -> None:
    """Call it however the turn ends.

    A turn with no messages counts too. What failed it may be in the memory, as when the chat is too long for
    the model, and only newer notes push that out.
    """
    if will_remember(turn, options):
        try:
            turn.append({framework: messages})
        except TooLarge as error:  # The work is done, and its result is worth more than the memory of it.
            logger.warning("the turn of submission %r will not be remembered: %s", turn.submission_id, error)
