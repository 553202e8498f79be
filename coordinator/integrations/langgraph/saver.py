"""A checkpoint saver that holds one turn's checkpoints in memory, and writes each change to the log first.

LangGraph keeps a task's answers as a list, and adds to it whichever answer it is resumed with. If that list
were stored before the pause that follows it, a crash in between would have the same answer given again, and
taken for that of the task's next question. So what a task writes when it is interrupted is *held*, and is
stored in one record with the pause.

A subgraph with `checkpointer=True` keeps its namespace from one use to the next. When its parent resumes,
LangGraph takes any checkpoint there that has versions for this use's, and drops the input. So one from an
earlier use is given without its versions, and its values are carried forward until they are written again.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from copy import deepcopy
from itertools import islice
from typing import Any, TypeAlias

import attrs
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    writes_sort_key,
)
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME
from langgraph.types import Interrupt

from coordinator_storage.values import Json

from .codec import Codec, plain_json
from .log import Record
from .pieces import Pieces
from .tools import TASK_PREFIX

Place: TypeAlias = tuple[str, str]
"""A thread, and the namespace of a graph or a subgraph in it."""


@attrs.define
class _Saved:
    packed: Json = None
    """It is `None` while only the writes of its tasks have come."""
    parent: str | None = None
    is_seed: bool = False
    """Then it is not packed."""
    joined: list[Json] = attrs.Factory(list)
    writes: dict[tuple[str, int], tuple[str, str, Json]] = attrs.Factory(dict)
    """By task and index: the task's path, the channel and the packed value."""


def _place_of(config: RunnableConfig) -> Place:
    return config["configurable"]["thread_id"], config["configurable"].get("checkpoint_ns", "")


def _config_of(place: Place, id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": place[0], "checkpoint_ns": place[1], "checkpoint_id": id}}


def is_lasting(namespace: str) -> bool:
    """The others have in them the id of a task or of a tool's call, and end with that."""
    return ":" not in namespace and f"|{TASK_PREFIX}" not in namespace


def _is_on_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class Saver(BaseCheckpointSaver[int]):
    """`store(record)` must see to it that `apply(record)` is called, in this attempt and the rest."""

    def __init__(self, codec: Codec, store: Callable[[Record], Awaitable[None]]) -> None:
        self._codec = codec
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._pieces = Pieces()
        self._places: dict[Place, dict[str, _Saved]] = {}
        self._held: list[Record] = []
        self._blocking: set[Place] = set()

    def with_allowlist(self, extra_allowlist: object) -> "Saver":
        return self  # The list is for the default serializer, which is never used.

    # The log

    def apply(self, record: Record) -> None:
        self._pieces.add(record["pieces"])
        for change in record["changes"]:
            if "delete" in change:
                self._places = {at: it for at, it in self._places.items() if at[0] != change["delete"]}
                continue
            thread, namespace, id = change["at"]
            saved = self._places.setdefault((thread, namespace), {}).setdefault(id, _Saved())
            if "checkpoint" in change:
                saved.packed, saved.parent = change["checkpoint"], change["parent"]
            for position, (channel, packed) in enumerate(change.get("writes", ())):
                key = change["task"], WRITES_IDX_MAP.get(channel, position)
                if key[1] < 0 or key not in saved.writes:
                    saved.writes[key] = change["path"], channel, packed

    async def _write(self, *changes: Record, **more: Json) -> None:
        pieces: dict[str, Json] = {}
        for change in changes:
            if "checkpoint" in change:
                change["checkpoint"] = self._pieces.pack(change["checkpoint"], pieces)
            for write in change.get("writes", ()):
                write[1] = self._pieces.pack(write[1], pieces)
        await self._store({"changes": list(changes), "pieces": pieces, **more})

    async def write_held(self, **more: Json) -> None:
        """`more` goes in the same record."""
        held, self._held = self._held, []
        await self._write(*held, **more)

    # What the turn knows without the log. Values are as the codec gives them.

    def assume(self, value: Json) -> None:
        """Every attempt has this value already, so no checkpoint need store any of it."""
        pieces: dict[str, Json] = {}
        self._pieces.pack(value, pieces)
        self._pieces.add(pieces)

    def seed(self, place: Place, content: Json) -> None:
        """Begin with what earlier turns left. A deploy may change it, so no record may refer to it."""
        self._places[place] = {content["id"]: _Saved(content, is_seed=True)}

    def join(self, place: Place, messages: list[Json]) -> None:
        """Add to the messages of the newest checkpoint."""
        self._saved_in(place)[0][1].joined += messages

    def namespaces(self) -> list[str]:
        return [place[1] for place in self._places if self._saved_in(place)]

    def newest(self, place: Place) -> Json:
        """The checkpoint, with its `metadata` as one more key."""
        return self._content_of(self._saved_in(place)[0][1])

    def first(self, place: Place) -> Json:
        """The checkpoint that this turn began with there. In a retry, the seed may be newer."""
        saved = [it for _, it in self._saved_in(place)]
        return self._content_of(next((it for it in reversed(saved) if not it.is_seed), saved[0]))

    def begun_from(self, place: Place, id: str) -> list[str]:
        """The namespaces of the subgraphs that the tasks of that checkpoint have run."""
        children = (it for it in self.namespaces() if it and it.rpartition("|")[0] == place[1])
        parents = {it: self.newest((place[0], it))["metadata"].get("parents", {}) for it in children}
        return [child for child, ids in parents.items() if ids.get(place[1]) == id]

    def interrupts(self, place: Place) -> list[Interrupt]:
        """Those that the tasks of the newest checkpoint have raised since the last pause."""
        at = [*place, self._saved_in(place)[0][0]]
        writes = (write for change in self._held if change["at"] == at for write in change["writes"])
        raised = (self._codec.decode(value) for channel, value in writes if channel == INTERRUPT)
        return list({it.id: it for interrupts in raised for it in interrupts}.values())

    # Reading

    def _saved_in(self, place: Place) -> list[tuple[str, _Saved]]:
        """The newest first. That is not by id: ids come from the wall clock, which may be set back."""
        return [it for it in reversed(list(self._places.get(place, {}).items())) if it[1].packed is not None]

    def _content_of(self, saved: _Saved) -> Json:
        content = deepcopy(saved.packed) if saved.is_seed else self._pieces.unpack(saved.packed)
        if saved.joined:
            content["channel_values"]["messages"] += saved.joined
        return content

    def _tuple_of(self, place: Place, id: str, saved: _Saved) -> CheckpointTuple:
        checkpoint = self._codec.decode(self._content_of(saved))
        writes = sorted(saved.writes.items(), key=lambda it: writes_sort_key(it[1][0], *it[0]))
        return CheckpointTuple(
            _config_of(place, id),
            checkpoint,
            checkpoint.pop("metadata"),
            None if saved.parent is None else _config_of(place, saved.parent),
            [(key[0], it[1], self._codec.decode(self._pieces.unpack(it[2]))) for key, it in writes],
        )

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._get(config)

    def _get(self, config: RunnableConfig) -> CheckpointTuple | None:
        place, wanted = _place_of(config), config["configurable"].get("checkpoint_id")
        found = (it for it in self._saved_in(place) if not wanted or it[0] == wanted)
        if (newest := next((self._tuple_of(place, *it) for it in found), None)) is None:
            return None
        parents = config["configurable"].get("checkpoint_map")
        if wanted or not (parents and is_lasting(place[1])) or parents == newest.metadata.get("parents"):
            return newest
        newest.checkpoint["channel_versions"], newest.checkpoint["versions_seen"] = {}, {}
        return newest._replace(pending_writes=[])

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        wanted = (config or {}).get("configurable", {})
        end = None if before is None else before["configurable"]["checkpoint_id"]
        tuples = (
            self._tuple_of(place, id, saved)
            for place in list(self._places)
            if place == (wanted.get("thread_id", place[0]), wanted.get("checkpoint_ns", place[1]))
            for id, saved in self._saved_in(place)
            if wanted.get("checkpoint_id") in (None, id) and (end is None or id < end)
        )
        for found in islice((it for it in tuples if (filter or {}).items() <= it.metadata.items()), limit):
            yield found

    # Writing

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        place, id = _place_of(config), checkpoint["id"]
        content = self._codec.encode({**checkpoint, "metadata": metadata})
        if place[1] and is_lasting(place[1]) and self._saved_in(place):
            for key, value in self.newest(place)["channel_values"].items():
                if key not in checkpoint["channel_versions"]:
                    content["channel_values"].setdefault(key, value)
        parent = config["configurable"].get("checkpoint_id")
        await self._write({"at": [*place, id], "checkpoint": content, "parent": parent})
        return _config_of(place, id)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        error, raised = (dict(writes).get(channel) for channel in (ERROR, INTERRUPT))
        if isinstance(error, asyncio.CancelledError):
            return
        if isinstance(error, BaseException):  # With any output, a resume would take the task for finished.
            writes = [write for write in writes if write[0].startswith("__error")]
        if is_held := isinstance(raised, list | tuple):
            writes = [(INTERRUPT, [*map(_as_json, raised)]), *(it for it in writes if it[0] == RESUME)]
        else:
            writes = [write for write in writes if write[0] != RESUME]
        change = {
            "at": [*_place_of(config), config["configurable"]["checkpoint_id"]],
            "task": task_id,
            "path": task_path,
            "writes": [[channel, self._codec.encode(value)] for channel, value in writes],
        }
        if is_held:
            self._held.append(change)
        else:
            await self._write(change)

    async def adelete_thread(self, thread_id: str) -> None:
        await self._write({"delete": thread_id})

    # For a subgraph that a node runs with `invoke`. It writes from threads of its own.

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if _is_on_a_loop():  # It holds up the loop until it ends, so its writes cannot be waited for.
            self._blocking.add(_place_of(config))
        return self._get(config)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        self._on_the_loop(config, self.aput(config, checkpoint, metadata, new_versions))
        return _config_of(_place_of(config), checkpoint["id"])

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self._on_the_loop(config, self.aput_writes(config, writes, task_id, task_path))

    def _on_the_loop(self, config: RunnableConfig, work: Coroutine[Any, Any, object]) -> None:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        if _place_of(config) not in self._blocking:
            future.result()


def _as_json(interrupt: Interrupt) -> Interrupt:
    """Its value goes to a person, and never back to the graph. So any class will do."""
    value = plain_json(interrupt.value, "the value of an interrupt")
    return Interrupt(value, interrupt.id, response_schema=interrupt.response_schema)
