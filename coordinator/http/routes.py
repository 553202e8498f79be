"""The routes. Each is one call of the public API, with JSON on both sides."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeAlias
from urllib.parse import quote

import anyio
import attrs
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from .. import Conflict, Coordinator, InvalidInput, Message, NotFound, Route, Session, Unavailable
from .events import EventStream
from .metrics import MEDIA_TYPE, render_metrics
from .requests import check_object, parse_integer, parse_json, parse_moment, parse_seconds, read_header
from .responses import MethodNotAllowed, Reply, reply_with_list, wait_for_disconnect

_PAGE_ENTRIES = 100
_MOST_PAGE_ENTRIES = 1000
_SENDING_OPTIONS = (
    "key",
    "reply_to",
    "delay",
    "at",
    "interrupt",
    "priority",
    "initial_data",
    "uid",
    "tenant",
    "actor",
)
_SUBMISSION_FIELDS = (
    *("submission_id", "session_key", "kind", "status", "attempt_count", "joined_into"),
    *("accepted_at", "started_at", "abort_requested_at", "settled_at"),
)


@attrs.frozen(kw_only=True)
class Call:
    """An authorized request that has been read. `ids` are the segments at its route's wildcards."""

    hub: Coordinator
    request: Request
    ids: list[str]
    query: dict[str, str]
    body: bytearray
    exits: AsyncExitStack
    """Closed once the response has been sent."""

    @property
    def session(self) -> Session:
        agent, id, *_ = self.ids
        if "id" in self.query and id != "-":
            raise InvalidInput("the id is in both the path and the query; with ?id=, put - in the path")
        return self.hub.session(agent, self.query.get("id", id), self.query.get("name", "default"))

    def fields(self, *, required: Collection[str] = (), optional: Collection[str] = ()) -> dict[str, Any]:
        content = parse_json(self.body, self.hub.limits) if self.body else {}
        return check_object(content, "the request's body", required=required, optional=optional)

    def integer(self, name: str) -> int | None:
        return parse_integer(self.query[name], name) if name in self.query else None

    def key(self, in_body: Any) -> Any:
        in_header = read_header(self.request, "Idempotency-Key")
        if in_header is not None and in_body not in (None, in_header):
            raise InvalidInput("Idempotency-Key differs from the body's key; send only one of them")
        return in_body if in_header is None else in_header

    @asynccontextmanager
    async def while_connected(self) -> AsyncIterator[None]:
        """End a long wait when its client leaves. The work that it waited for goes on."""

        async def cancel_at_disconnect() -> None:
            await wait_for_disconnect(self.request.receive)
            tasks.cancel_scope.cancel()

        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(cancel_at_disconnect)
                yield
                tasks.cancel_scope.cancel()
                return
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        raise ClientDisconnect


# Sessions


def _with_message(call: Call, options: Collection[str]) -> dict[str, Any]:
    """The arguments of `send`, `prompt` or `schedule`, which check the values themselves."""
    fields = call.fields(required=["message"], optional=options)
    if not isinstance(message := fields["message"], str | dict):
        raise InvalidInput('message must be a string, or an object like {"body": "hello", "data": {}}')
    if isinstance(message, dict):
        optional = ["kind", "type", "data", "attachments"]
        fields["message"] = Message(**check_object(message, "message", required=["body"], optional=optional))
    if (route := fields.get("reply_to")) is not None:
        check_object(route, "reply_to", required=["sink", "target"], optional=["meta"])
        fields["reply_to"] = Route(**route)
    for name in ("join", "interrupt"):
        if not isinstance(fields.get(name, True), bool):
            raise InvalidInput(f"{name} must be true or false")
    if fields.get("at") is not None:
        fields["at"] = parse_moment(fields["at"], "at")
    return fields


def _sending(call: Call, *extra_options: str) -> dict[str, Any]:
    fields = _with_message(call, [*_SENDING_OPTIONS, *extra_options])
    return {**fields, "key": call.key(fields.get("key"))}


async def send(call: Call) -> Response:
    receipt = await call.session.send(**_sending(call, "join"))
    root = quote(call.request.scope.get("root_path", ""))
    return Reply(receipt, 202, {"Location": f"{root}/submissions/{quote(receipt.submission_id, safe='')}"})


async def prompt(call: Call) -> Response:
    async with call.while_connected():
        settlement = await call.session.prompt(**_sending(call))
    return Reply(settlement)


async def abort_session(call: Call) -> Response:
    key = call.key(call.fields(optional=["key"]).get("key"))
    return Reply({"submission_ids": await call.session.abort(key=key)})


async def read_status(call: Call) -> Response:
    return Reply(await call.session.status())


async def read_history(call: Call) -> Response:
    entries = await call.session.history(
        after=call.integer("after"),
        before=call.integer("before"),
        kinds=call.query["kinds"].split(",") if "kinds" in call.query else None,
        limit=parse_integer(call.query.get("limit", str(_PAGE_ENTRIES)), "limit", _MOST_PAGE_ENTRIES),
    )
    return await reply_with_list("entries", entries)


async def follow(call: Call) -> Response:
    """The header outranks the query, because a browser reconnects to the URL that it began with."""
    last_id = read_header(call.request, "Last-Event-ID")
    after = parse_integer(last_id, "Last-Event-ID") if last_id else call.integer("after") or 0
    return EventStream(await call.exits.enter_async_context(call.session.watch(after=after)))


# Schedules


async def set_schedule(call: Call) -> Response:
    fields = _with_message(call, ["cron", "tz", "every", "at", "catch_up", "overlap", "reply_to", "tenant"])
    return Reply(await call.session.schedule(call.ids[2], **fields))


async def remove_schedule(call: Call) -> Response:
    call.fields()
    return Reply({"removed": await call.session.unschedule(call.ids[2])})


async def list_own_schedules(call: Call) -> Response:
    return await reply_with_list("schedules", await call.session.schedules())


async def list_schedules(call: Call) -> Response:
    after = call.query.get("after_session", ""), call.query.get("after_name", "")
    limit = parse_integer(call.query.get("limit", str(_PAGE_ENTRIES)), "limit", _MOST_PAGE_ENTRIES)
    return await reply_with_list("schedules", await call.hub.schedules(after=after, limit=limit))


# Submissions


async def read_submission(call: Call) -> Response:
    (id,) = call.ids
    if "wait" in call.query:
        with anyio.move_on_after(parse_seconds(call.query["wait"], "wait")):
            async with call.while_connected():
                await call.hub.wait(id)
    if (submission := await call.hub.get(id)) is None:
        raise NotFound(f"there is no submission {id!r:.100}: it never existed, or has been deleted")
    settlement = None if submission.status != "settled" else await call.hub.wait(id)
    return Reply(
        {name: getattr(submission, name) for name in _SUBMISSION_FIELDS} | {"settlement": settlement}
    )


async def wait_for_settlement(call: Call) -> Response:
    async with call.while_connected():
        settlement = await call.hub.wait(call.ids[0])
    return Reply(settlement)


async def abort_submission(call: Call) -> Response:
    call.fields()
    return Reply({"requested": await call.hub.abort(call.ids[0])})


# Questions


async def list_questions(call: Call) -> Response:
    return Reply({"questions": await call.hub.questions(session=call.session.key if call.ids else None)})


async def answer(call: Call) -> Response:
    fields = call.fields(required=["value"], optional=["actor"])
    if not await call.hub.answer(call.ids[0], fields["value"], actor=fields.get("actor")):
        raise Conflict("the question is closed: it has another answer, or it expired or was withdrawn")
    return Reply({"accepted": True})


# The coordinator


async def report_health(call: Call) -> Response:
    if not call.hub.statistics().available:
        raise Unavailable("the coordinator has stopped, or is reopening its database")
    return Reply({"status": "ok"})


async def report_metrics(call: Call) -> Response:
    return Response(render_metrics(call.hub.statistics()), media_type=MEDIA_TYPE)


Operation: TypeAlias = Callable[[Call], Awaitable[Response]]

_SESSION = ("name", "id")

ROUTES: list[tuple[str, str, Operation, tuple[str, ...]]] = [
    ("POST", "sessions/*/*/messages", send, _SESSION),
    ("POST", "sessions/*/*/prompt", prompt, _SESSION),
    ("POST", "sessions/*/*/abort", abort_session, _SESSION),
    ("GET", "sessions/*/*/status", read_status, _SESSION),
    ("GET", "sessions/*/*/history", read_history, (*_SESSION, "after", "before", "kinds", "limit")),
    ("GET", "sessions/*/*/events", follow, (*_SESSION, "after")),
    ("GET", "sessions/*/*/questions", list_questions, _SESSION),
    ("GET", "sessions/*/*/schedules", list_own_schedules, _SESSION),
    ("PUT", "sessions/*/*/schedules/*", set_schedule, _SESSION),
    ("DELETE", "sessions/*/*/schedules/*", remove_schedule, _SESSION),
    ("GET", "schedules", list_schedules, ("after_session", "after_name", "limit")),
    ("GET", "submissions/*", read_submission, ("wait",)),
    ("GET", "submissions/*/settlement", wait_for_settlement, ()),
    ("POST", "submissions/*/abort", abort_submission, ()),
    ("GET", "questions", list_questions, ()),
    ("POST", "questions/*/answer", answer, ()),
    ("GET", "metrics", report_metrics, ()),
    ("GET", "health", report_health, ()),
    ("HEAD", "health", report_health, ()),
]
"""The method, the path, the operation, and the names that its query may have."""


def find_route(method: str, segments: list[str]) -> tuple[Operation, list[str], tuple[str, ...]]:
    """The operation, the segments at its wildcards, and the names that its query may have."""
    allowed = []
    for route_method, pattern, operation, parameters in ROUTES:
        parts = pattern.split("/")
        pairs = list(zip(parts, segments, strict=False))
        if len(parts) == len(segments) and all(part in ("*", segment) for part, segment in pairs):
            if route_method == method:
                return operation, [segment for part, segment in pairs if part == "*"], parameters
            allowed.append(route_method)
    if allowed:
        raise MethodNotAllowed(allowed)
    raise NotFound(
        "there is no such route; routes look like /sessions/AGENT/ID/messages, and a / in an id is %2F"
    )
