"""What one turn leaves for the next, as a thread would.

The messages go into the history, in one note for each turn, so that they are bounded and stored once.
All else in the last checkpoint goes into `turn.state`, where it replaces what was there.

A graph may also remove or rewrite earlier messages, as a summary does. Its note then has a *splice*, which
counts back from the end of the chat. That stays true as turns are forgotten at the other end, and the splice
is forgotten with the last message that it replaced.

A retry goes on from the failed turn's checkpoints, which know nothing of later turns. So it leaves only what
it has changed, on top of what those left.
"""

from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any

import attrs
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.base import empty_checkpoint

from coordinator_storage.values import ABSENT, Json, dumps

from ... import ReplayMismatch, Turn
from .. import _shared
from .codec import Codec

KEY = "langgraph"


@attrs.frozen
class Memory:
    """Its values are as the codec gives them."""

    turn: Turn
    options: _shared.Options
    codec: Codec
    messages: list[Json]
    checkpoints: dict[str, Json]
    """By namespace. A subgraph has one if it was compiled with `checkpointer=True`."""
    is_behind: bool
    """Whether the chat has gone on since `messages`."""

    @classmethod
    async def recall(cls, turn: Turn, options: _shared.Options, codec: Codec) -> "Memory":
        messages: list[Json] = []
        # The checkpoints that a retry inherits refer to the messages that were recalled then.
        items = await _shared.recall(turn, options, KEY, as_at_first=True)
        is_behind = turn.retry_of is not None and items != await _shared.recall(turn, options, KEY)
        for item in items:
            if not (isinstance(item, dict) and item.get("$") == ":splice"):
                messages.append(item)
            elif (end := len(messages) - item["back"]) > 0 or (end == 0 and not item["drop"]):
                messages[max(end - item["drop"], 0) : end] = item["add"]
        checkpoints = turn.state.get(KEY, {}) if options.remember else {}
        return cls(turn, options, codec, messages, checkpoints, is_behind)

    def seeds(self, has_messages: bool) -> dict[str, Json]:
        """The checkpoint that each namespace begins with."""
        seeds = {"": {**empty_checkpoint(), "metadata": {"source": "loop", "step": -2}}, **self.checkpoints}
        for namespace, seed in seeds.items():
            values = {key: it for key, it in seed["channel_values"].items() if self._is_readable(it)}
            seeds[namespace] = {**seed, "channel_values": values}
        if has_messages and (messages := self.readable_messages()):
            root = seeds[""]
            root["channel_values"]["messages"] = messages
            root["channel_versions"] = {"messages": 1, **root["channel_versions"]}
        return seeds

    def readable_messages(self) -> list[Json]:
        return self._paired([it for it in self.messages if self._is_readable(it)], {})

    def _is_readable(self, stored: Json) -> bool:
        """A class that a deploy has changed must not fail every later turn of the session."""
        try:
            self.codec.decode(stored)
        except ReplayMismatch as error:
            _shared.logger.warning("session %r forgets a value: %s", self.turn.session.key, error)
            return False
        return True

    def keep_messages(self, messages: list[Json], results: Mapping[str, ToolMessage]) -> None:
        messages = self._paired(messages, results)
        # A splice counts back from the end, so in a chat that has gone on it would hit other messages.
        changes = _added(self.messages, messages) if self.is_behind else [*_changes(self.messages, messages)]
        # A turn that leaves nothing still counts, or a chat that is too long for the model would stay so.
        _shared.remember(self.turn, self.options, KEY, changes or [_splice(0, 0, [])])

    def without_unanswered(self, messages: list[Json]) -> list[Json]:
        """What a provider has refused would fail every later turn too. That is all since its last answer."""
        kept = list(messages)
        while (
            kept and kept[-1] not in self.messages and not isinstance(self.codec.decode(kept[-1]), AIMessage)
        ):
            kept.pop()
        return kept

    def rebase(self, namespace: str, first: Json, last: Json) -> None:
        """Put in a retry's `last` checkpoint what later turns have changed since its `first`."""
        if (present := self.checkpoints.get(namespace)) is not None:
            last["channel_values"] = _merged(*(it["channel_values"] for it in (first, last, present)))
            last["channel_versions"] = {**present["channel_versions"], **last["channel_versions"]}

    def keep_checkpoints(self, checkpoints: dict[str, Json], has_messages: bool) -> None:
        if self.options.remember:
            for key in ("messages", "structured_response") if has_messages else ():
                checkpoints[""]["channel_values"].pop(key, None)
            self.turn.state[KEY] = {**self.checkpoints, **checkpoints}

    def _paired(self, messages: list[Json], results: Mapping[str, ToolMessage]) -> list[Json]:
        """Give each call a result, and drop each result that has no call, or a provider would refuse them."""
        paired: list[Json] = []
        calls: dict[str, Any] = {}

        def end_calls() -> None:
            for id, name in calls.items():
                unfinished = ToolMessage(_shared.UNFINISHED, tool_call_id=id, status="error")
                paired.append(
                    self.codec.encode(results.get(id, unfinished).model_copy(update={"name": name}))
                )
            calls.clear()

        called: set[str] = set()
        for stored in messages:
            message = self.codec.decode(stored)
            if isinstance(message, ToolMessage):
                calls.pop(message.tool_call_id, None)
                if message.tool_call_id not in called:
                    continue
            else:
                end_calls()
                made = (
                    (*message.tool_calls, *message.invalid_tool_calls)
                    if isinstance(message, AIMessage)
                    else ()
                )
                calls.update((call["id"], call["name"]) for call in made if call["id"])
                called = set(calls)
            paired.append(stored)
        end_calls()
        return paired


def _merged(base: Json, ours: Json, theirs: Json) -> Json:
    """What we added to a list or a dict joins what they added, and any other change replaces theirs."""
    if ours == base or theirs == base:
        return theirs if ours == base else ours
    if base is ABSENT and isinstance(ours, list | dict):
        base = type(ours)()
    if all(isinstance(it, list) for it in (base, ours, theirs)) and ours[: len(base)] == base:
        return theirs + ours[len(base) :]
    if all(isinstance(it, dict) and "$" not in it for it in (base, ours, theirs)):
        merged = {
            key: _merged(*(it.get(key, ABSENT) for it in (base, ours, theirs))) for key in theirs | ours
        }
        return {key: value for key, value in merged.items() if value is not ABSENT}
    return ours


def _added(old: list[Json], new: list[Json]) -> list[Json]:
    """The messages that follow the last of the old ones."""
    if new[: len(old)] == old:
        return new[len(old) :]
    return new[max((n for n, message in enumerate(new, 1) if message in old), default=0) :]


def _changes(old: list[Json], new: list[Json]) -> Iterator[Json]:
    """The splices and the messages that make one into the other."""
    if new[: len(old)] == old:
        yield from new[len(old) :]
        return
    matcher = SequenceMatcher(None, [dumps(it) for it in old], [dumps(it) for it in new], autojunk=False)
    for change, start, end, new_start, new_end in matcher.get_opcodes():
        if change == "equal":
            continue
        added = new[new_start:new_end]
        if len(added) == end - start:  # Each was edited, and is to be forgotten when it would have been.
            yield from (_splice(len(old) - start - n, 1, [it]) for n, it in enumerate(added, 1))
        elif end < len(old):
            yield _splice(len(old) - end, end - start, added)
        else:
            yield from [_splice(0, end - start, [])] * (end > start) + added


def _splice(back: int, drop: int, add: list[Json]) -> Json:
    return {"$": ":splice", "back": back, "drop": drop, "add": add}
