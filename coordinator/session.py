"""The handle on one session."""

from collections.abc import Awaitable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from functools import partial
from typing import Any, Literal

from coordinator_storage.directory.addresses import session_address
from coordinator_storage.directory.checks import check_display_name
from coordinator_storage.errors import InvalidInput, Overloaded
from coordinator_storage.loops import Future, checkpoint, checkpoint_if_cancelled
from coordinator_storage.schedules.tables import Schedule, schedules_of
from coordinator_storage.schedules.timetable import Timetable
from coordinator_storage.sessions.history import Entry, read_history
from coordinator_storage.submissions.inputs import clean_message, session_key
from coordinator_storage.submissions.records import Kind, Message, Receipt, Route, Settlement
from coordinator_storage.turns.calls import Question
from coordinator_storage.values import (
    ABSENT,
    Absent,
    Json,
    Limits,
    check_integer,
    check_moment,
    check_name,
    check_priority,
    check_seconds,
    check_text,
    clean_json,
    clean_object,
    show,
    to_ms,
)

from . import traces
from .core.admission import Incoming, Request, admit, content_digest
from .core.removal import abort_session
from .core.session import SessionState
from .features.messaging.adapters import INBOUND, Inbound
from .features.messaging.directory import Messaging
from .features.messaging.membership import set_inbound, set_name
from .features.questions import Questions, encode_answer
from .features.schedules import Schedules, check_schedule
from .features.subagents.plans import Dispatch
from .features.subagents.results import list_children
from .features.subagents.stopping import Stopper
from .features.waits import Waits
from .limiter import ByteLimiter
from .records import SessionStatus
from .supervisors.root import Root
from .waiting import wait_for_settlement
from .watching import Watch, open_watch

_ROW_BYTES = 1024  # About what a submission costs besides its message.
_SLICE_BYTES = 2**20


def as_list(items: object, what: str, limits: Limits) -> list[Any]:
    """An endless iterable is read no further than a backlog could hold."""
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise InvalidInput(f"{what} must be a list, not {type(items).__name__}")
    listed = [item for _, item in zip(range(limits.backlog + 1), items, strict=False)]
    if len(listed) > limits.backlog:
        raise Overloaded(
            f"over {limits.backlog} {what} cannot fit the backlog (Limits.backlog); send fewer at once"
        )
    return listed


def key_of(session: object, what: str) -> str:
    """It takes a key, or any kind of handle: a blocking client's is no `Session`."""
    if not isinstance(key := getattr(session, "key", session), str):
        raise InvalidInput(f"{what} must be a Session or its key, not {type(session).__name__}")
    return check_text(key, what)


class Session:
    """One queue of messages, which are handled in order, a turn at a time. Get it from `hub.session`.

    It is a cheap handle: the session itself is made by its first message.
    """

    __slots__ = ("_limiter", "_root", "_root_key", "agent", "id", "key", "name")

    def __init__(
        self, root: Root, limiter: ByteLimiter, agent: str, id: str, name: str, root_key: str | None
    ) -> None:
        self._root = root
        self._limiter = limiter
        self._root_key = root_key
        self.agent = agent
        self.id = id
        self.name = name
        self.key = session_key(agent, id, name)

    def __repr__(self) -> str:
        return f"<Session {self.key!r}>"

    @property
    def address(self) -> str:
        """Where other agents can `tell` it something."""
        return session_address(self.key, self._root_key)

    # Sending

    async def send(
        self,
        message: str | Message,
        *,
        key: str | None = None,
        join: bool = True,
        reply_to: Route | None = None,
        delay: float | None = None,
        at: datetime | None = None,
        interrupt: bool = False,
        priority: int | None = None,
        initial_data: Json = ABSENT,
        uid: str | Absent | None = ABSENT,
        tenant: str | None = None,
        actor: dict[str, Json] | None = None,
    ) -> Receipt:
        """Queue a message, and return once it is durable. `hub.wait` gives its outcome.

        The same `key` and content give the first receipt again, and other content raises `Conflict`. With
        `join`, a running turn may take the message. Its settlement is delivered to `reply_to`. The handler
        finds `actor`, such as who sent it, on the message.

        `delay`, in seconds, or `at` keeps it out of the queue until then. `interrupt` aborts the running turn
        in the same commit. `priority` stands in for the agent's. A full backlog raises `Overloaded`.

        The message that creates an instance gives it its `initial_data` and its `tenant`, and any other
        tenant then gets `NotFound`. `uid=None` requires a new instance, and a receipt's `uid` that very one.
        """
        request = self._request(
            "dispatch", join, reply_to, delay, at, interrupt, priority, initial_data, uid, tenant, actor
        )
        return (await self._admit(request, (message,), (key,)))[0]

    async def send_many(
        self,
        messages: Iterable[str | Message],
        *,
        keys: Iterable[str | None] | None = None,
        join: bool = True,
        reply_to: Route | None = None,
        delay: float | None = None,
        at: datetime | None = None,
        interrupt: bool = False,
        priority: int | None = None,
        initial_data: Json = ABSENT,
        uid: str | Absent | None = ABSENT,
        tenant: str | None = None,
        actor: dict[str, Json] | None = None,
    ) -> list[Receipt]:
        """Queue all of the messages, in order and in one commit, or none of them.

        `keys` has a key or `None` for each. The other keywords are those of `send`, and apply to all.
        """
        limits = self._root.settings.limits
        listed = as_list(messages, "messages", limits)
        listed_keys = [None] * len(listed) if keys is None else as_list(keys, "keys", limits)
        if len(listed_keys) != len(listed):
            raise InvalidInput(
                f"there are {len(listed)} messages and {len(listed_keys)} keys; give one for each"
            )
        request = self._request(
            "dispatch", join, reply_to, delay, at, interrupt, priority, initial_data, uid, tenant, actor
        )
        return await self._admit(request, listed, listed_keys)

    async def prompt(
        self,
        message: str | Message,
        *,
        key: str | None = None,
        reply_to: Route | None = None,
        delay: float | None = None,
        at: datetime | None = None,
        interrupt: bool = False,
        priority: int | None = None,
        initial_data: Json = ABSENT,
        uid: str | Absent | None = ABSENT,
        tenant: str | None = None,
        actor: dict[str, Json] | None = None,
    ) -> Settlement:
        """Give a message a turn of its own, and wait for its settlement. Cancelling this aborts nothing.

        The keywords are those of `send`. It does not raise if the turn fails, so check the `outcome`.
        """
        request = self._request(
            "direct", False, reply_to, delay, at, interrupt, priority, initial_data, uid, tenant, actor
        )
        receipt = await self._admit_prompt(request, message, key)
        return await wait_for_settlement(self._root, receipt.submission_id)

    async def _send_prompt(
        self, message: str | Message, *, key: str | None = None, **options: Any
    ) -> Receipt:
        """Queue a message for a turn of its own, like `prompt`, and return once it is durable."""
        return await self._admit_prompt(self._request("direct", False, **options), message, key)

    async def _admit_prompt(self, request: Request, message: str | Message, key: str | None) -> Receipt:
        engine = self._root.current()
        if caller := engine.current_caller():
            engine.feature(Waits).check_for_deadlock(caller.attempt, self.key)
        return (await self._admit(request, (message,), (key,)))[0]

    def _request(
        self,
        kind: Kind,
        join: bool,
        reply_to: Route | None = None,
        delay: float | None = None,
        at: datetime | None = None,
        interrupt: bool = False,
        priority: int | None = None,
        initial_data: Json = ABSENT,
        uid: str | Absent | None = ABSENT,
        tenant: str | None = None,
        actor: dict[str, Json] | None = None,
    ) -> Request:
        settings = self._root.settings
        limits = settings.limits
        settings.agent(self.agent)
        if (delay is not None) + (at is not None) + bool(interrupt) > 1:
            raise InvalidInput("delay=, at= and interrupt= each say when a message is for; give only one")
        is_past = isinstance(delay, int | float) and delay < 0
        return Request(
            items=(),
            kind=kind,
            join=bool(join),
            reply_to=None if reply_to is None else settings.route(reply_to),
            delay_ms=0 if delay is None or is_past else to_ms(check_seconds(delay, "delay")),
            past_delay=delay if is_past else None,
            due_at=None if at is None else check_moment(at, "at"),
            interrupts=bool(interrupt),
            priority=None if priority is None else check_priority(priority),
            initial_data=ABSENT
            if initial_data is ABSENT
            else clean_json(initial_data, "initial_data", limits),
            uid=uid if uid is ABSENT or uid is None else check_name(uid, "uid", limits),
            tenant=None if tenant is None else check_name(tenant, "tenant", limits),
            actor=None if actor is None else clean_object(actor, "actor", limits),
        )

    def _admit(
        self, request: Request, messages: Sequence[object], keys: Sequence[object]
    ) -> Awaitable[list[Receipt]]:
        if (tracer := self._root.settings.tracer) is None:
            return self._check_and_admit(request, messages, keys)
        return self._admit_traced(tracer, request, messages, keys)

    async def _admit_traced(
        self, tracer: traces.Tracer, request: Request, messages: Sequence[object], keys: Sequence[object]
    ) -> list[Receipt]:
        with traces.ending(traces.start_send(tracer, self.agent, self.key), is_current=False) as span:
            request.trace = span.context
            receipts = await self._check_and_admit(request, messages, keys)
            if len(receipts) == 1:
                (receipt,) = receipts
                span.set(
                    {traces.MESSAGE_ID: receipt.submission_id, "coordinator.duplicate": receipt.duplicate}
                )
            else:
                span.set({"messaging.batch.message_count": len(receipts)})
            return receipts

    async def _check_and_admit(
        self, request: Request, messages: Sequence[object], keys: Sequence[object]
    ) -> list[Receipt]:
        unchecked = zip(messages, keys, strict=True)
        size = self._add_items(request, unchecked, self._limiter.capacity)
        await checkpoint_if_cancelled()
        if len(request.items) < len(messages):
            return await self._admit_alone(request, unchecked, size)
        answer = await self._limiter.enter_with(size, partial(self._start, request))
        try:
            return await answer.wait()
        finally:
            self._limiter.leave(size)

    async def _admit_alone(
        self, request: Request, unchecked: Iterator[tuple[object, object]], size: int
    ) -> list[Receipt]:
        """A batch that fills the limiter cannot be overtaken, so other tasks may run while it is checked."""
        await self._limiter.enter(size)
        try:
            while self._add_items(request, unchecked, _SLICE_BYTES) > _SLICE_BYTES:
                await checkpoint()
            return await self._start(request).wait()
        finally:
            self._limiter.leave(size)

    def _add_items(self, request: Request, unchecked: Iterator[tuple[object, object]], most: int) -> int:
        """Check messages into the request until they pass `most` bytes, and return their size."""
        limits, size, items = self._root.settings.limits, 0, list(request.items)
        for message, key in unchecked:
            cleaned, message_size = clean_message(message, limits)
            size += message_size + _ROW_BYTES
            if key is None:
                items.append(Incoming(cleaned))
            else:
                items.append(
                    Incoming(cleaned, check_name(key, "key", limits), content_digest(cleaned, request))
                )
            if size > most:
                break
        request.items = items
        return size

    def _start(self, request: Request) -> Future[list[Receipt]]:
        return self._root.current().request(self.key, admit, request)

    async def answer(
        self, value: Json, *, key: str | None = None, actor: dict[str, Json] | None = None
    ) -> Question | None:
        """Answer the oldest open question that was put to this session's user, and return it, if any.

        That includes its subagents' questions, and none that `to=` sent elsewhere. The same `key` again does
        nothing, and returns the same.
        """
        limits = self._root.settings.limits
        answer = encode_answer(value, actor, limits)
        key = None if key is None else check_name(key, "key", limits)
        await checkpoint()
        return await self._root.current().feature(Questions).answer_oldest(self.key, key, answer)

    # Schedules

    async def schedule(
        self,
        name: str,
        message: str | Message,
        *,
        cron: str | None = None,
        tz: str | None = None,
        every: float | None = None,
        at: datetime | None = None,
        catch_up: float | None = None,
        overlap: Literal["skip", "queue"] = "skip",
        reply_to: Route | None = None,
        tenant: str | Absent | None = ABSENT,
    ) -> Schedule:
        """Have the message sent by `cron` in the zone `tz`, or `every` so many seconds, or once `at` a time.

        `cron` has five fields, as in "0 8 * * *", or is a name such as "@daily". `tz` is a name such as
        "Europe/Berlin", and by default UTC.

        Setting the same again changes nothing, and setting another under that name replaces it. Missed times
        fold into one run, which is skipped if it is over `catch_up` seconds late. So is a run whose last is
        unsettled, unless `overlap="queue"`. It creates the session if need be, with that `tenant`.
        """
        settings, timetable = self._root.settings, Timetable.of(cron, tz, every, at)
        key = self.key, check_name(name, "a schedule's name", settings.limits)
        row, content = check_schedule(settings, key, message, timetable, catch_up, overlap, reply_to)
        tenant, size = self._check_creation(tenant), len(content.message)
        await self._limiter.enter(size)
        try:
            engine = self._root.current()
            return await engine.call(self.key, engine.feature(Schedules).put, row, content, tenant)
        finally:
            self._limiter.leave(size)

    async def unschedule(self, name: str) -> bool:
        """Remove a schedule, and say whether there was one. A run that it has begun goes on."""
        name, engine = check_name(name, "a schedule's name", self._root.settings.limits), self._root.current()
        return await engine.call(self.key, engine.feature(Schedules).remove, name)

    async def schedules(self) -> list[Schedule]:
        """Its schedules, by name."""
        journal = await self._root.journal()
        return [row.record() for row in await journal.select_all(schedules_of(self.key))]

    # The directory

    async def set_name(self, name: str | None, *, tenant: str | Absent | None = ABSENT) -> None:
        """Let other agents reach it by this name, or with `None` by none. Raises `Conflict` if it is taken.

        It creates the session if need be, so a tenant's new session must be given its `tenant`.
        """
        name = None if name is None else check_display_name(name, self._root.settings.limits)
        tenant, engine = self._check_creation(tenant), self._root.current()
        await engine.call(self.key, set_name, engine.feature(Messaging).router.roster, name, tenant)

    async def set_inbound(self, policy: Inbound | None, *, tenant: str | Absent | None = ABSENT) -> None:
        """Decide on all mail from now on: "accept", "hold" or "refuse", or with `None` as the agent does.

        It creates the session if need be, with that `tenant`.
        """
        if policy is not None and policy not in INBOUND:
            raise InvalidInput(f"the policy must be None or one of {INBOUND}, not {show(policy)}")
        await self._root.current().call(self.key, set_inbound, policy, self._check_creation(tenant))

    def _check_creation(self, tenant: str | Absent | None) -> str | Absent | None:
        settings = self._root.settings
        settings.agent(self.agent)
        return tenant if tenant is ABSENT or tenant is None else check_name(tenant, "tenant", settings.limits)

    # Stopping and deleting

    async def abort(
        self, *, key: str | None = None, subagents: bool = True, delayed: bool = False
    ) -> list[str]:
        """Ask all unsettled work here and in subagents to stop, and return this session's submission ids.

        With a `key`, a repeat returns the same ids and leaves newer work alone. With `subagents=False` those
        go on, and their completion comes as a signal. With `delayed=True`, delayed messages are aborted too.
        """
        if key is not None:
            key = check_name(key, "key", self._root.settings.limits)
        return await self._root.current().call(self.key, abort_session, key, bool(subagents), bool(delayed))

    async def delete(self) -> None:
        """Remove its data and its subagents', but not its keys. Raises `Busy` while work is unsettled."""
        await self._root.current().feature(Stopper).delete(self.key)

    # Looking

    async def history(
        self,
        *,
        after: int | None = None,
        before: int | None = None,
        kinds: Collection[str] | None = None,
        limit: int | None = None,
    ) -> list[Entry]:
        """The entries between two offsets, oldest first. With `limit` and no `after`, the newest.

        `kinds` picks among "input", "settlement", "note" and "summary".
        """
        journal = await self._root.journal()
        return await read_history(journal, self.key, after=after, before=before, kinds=kinds, limit=limit)

    def watch(self, *, after: int | None = None, draft: bool = False) -> AbstractAsyncContextManager[Watch]:
        """Follow the entries after an offset (`None`: from now), with live deltas. No entry is lost.

        Enter it with `async with`, and iterate over that for each `Entry`, `Delta` and `Reset`. With `draft`,
        the deltas that the running turn has emitted so far come before the live ones.
        """
        after = None if after is None else check_integer(after, "after")
        return open_watch(self._root, self.agent, self.key, after, draft=bool(draft))

    async def status(self) -> SessionStatus:
        """What the session is doing or waiting for, since when, and its backlog."""
        return await self._root.current().call(self.key, SessionState.status)

    async def children(self) -> list[Dispatch]:
        """The subagents of each `call` or `spawn` of this session that is still open."""
        return await list_children(await self._root.journal(), self.key)
