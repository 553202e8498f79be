"""A submission's input: how it is made, checked, stored as JSON and read back."""

from contextlib import suppress
from typing import Any, Protocol
from urllib.parse import unquote

import attrs

from ..environment import Environment
from ..errors import InvalidInput
from ..values import (
    ABSENT,
    MAX_INTEGER,
    Absent,
    Cleaner,
    Json,
    Limits,
    check_integer,
    check_name,
    clean_json,
    clean_object,
    dumps,
    loads,
)
from .records import DispatchInput, Durability, Message, Route, SubmissionInput


class _Addressed(Protocol):
    @property
    def agent(self) -> str: ...
    @property
    def id(self) -> str: ...
    @property
    def session(self) -> str: ...


def escape(part: str) -> str:
    return part.replace("%", "%25").replace(":", "%3A")


def session_key(agent: str, id: str, name: str) -> str:
    key = f"agent:{agent}:{id}:{name}"
    if "%" in key or key.count(":") != 3:
        return f"agent:{escape(agent)}:{escape(id)}:{escape(name)}"
    return key


def instance_prefix(agent: str, id: str) -> str:
    """What the keys of all of an instance's sessions begin with, and no other."""
    return session_key(agent, id, "")


def split_session_key(key: str) -> tuple[str, str, str]:
    """Return the agent, the instance id and the session's name."""
    parts = [unquote(part) for part in key.split(":")[1:]]
    if len(parts) != 3 or not all(parts) or session_key(*parts) != key:
        raise InvalidInput(f"{key!r:.100} is not a session key, like agent:chat:alice:default")
    return parts[0], parts[1], parts[2]


def submission_store_session_id(input: _Addressed) -> str:
    """The key of the session that `input` is for: `agent:<name>:<id>:<session>`, each part escaped."""
    if not (input.agent and input.id and input.session):
        raise InvalidInput("an agent, an instance id and a session name must not be empty")
    return session_key(input.agent, input.id, input.session)


def create_dispatch_agent_submission_input(dispatch: DispatchInput) -> SubmissionInput:
    """Make the input that `admit_dispatch` stores, whose submission id is the `dispatch_id`."""
    fields = attrs.asdict(dispatch, recurse=False)
    return SubmissionInput(kind="dispatch", submission_id=fields.pop("dispatch_id"), **fields)


def create_direct_agent_submission_input(
    *,
    agent: str,
    id: str,
    session: str = "default",
    message: Message,
    initial_data: Json = ABSENT,
    uid: str | Absent | None = ABSENT,
    join_while_busy: bool = True,
    tenant_id: str | None = None,
    actor: dict[str, Json] | None = None,
    durability: Durability | None = None,
    environment: Environment | None = None,
) -> SubmissionInput:
    """Make the input of a direct submission, with a new id and the present time."""
    environment = environment or Environment()
    return SubmissionInput(
        kind="direct",
        submission_id=environment.new_id(),
        accepted_at=environment.now_ms(),
        agent=agent,
        id=id,
        session=session,
        message=message,
        initial_data=initial_data,
        uid=uid,
        join_while_busy=join_while_busy,
        tenant_id=tenant_id,
        actor=actor,
        durability=durability,
    )


# Checking what a caller passed


def clean_message(message: object, limits: Limits) -> tuple[Message, int]:
    """Return a storable copy of a `str` or a `Message`, and its size in bytes."""
    cleaner = Cleaner("the message", limits)
    if isinstance(message, str):
        return Message(cleaner.copy(message)), cleaner.size
    if not isinstance(message, Message):
        raise InvalidInput(
            f"a message is a str or a Message, not {type(message).__name__}; JSON goes in Message(data=...)"
        )
    if not isinstance(message.body, str):
        raise InvalidInput(f"a message's body must be a str, not {type(message.body).__name__}")
    if message.kind not in ("user", "signal"):
        raise InvalidInput(f'a message\'s kind must be "user" or "signal", not {message.kind!r:.60}')
    cleaned = Message(
        cleaner.copy(message.body),
        kind=message.kind,
        type=None if message.type is None else check_name(message.type, "the message's type", limits),
        data=None if message.data is None else cleaner.copy(message.data),
        attachments=cleaner.copy(message.attachments) if message.attachments else (),
    )
    return cleaned, cleaner.size


def clean_route(route: object, limits: Limits) -> Route:
    if not isinstance(route, Route):
        raise InvalidInput(f"a route must be a Route(sink, target), not {type(route).__name__}")
    return Route(
        check_name(route.sink, "the route's sink", limits),
        clean_json(route.target, "the route's target", limits),
        meta=clean_json(route.meta, "the route's meta", limits),
    )


def check_durability(durability: object) -> Durability:
    if not isinstance(durability, Durability):
        raise InvalidInput(f"durability must be a Durability, not {type(durability).__name__}")
    check_integer(durability.max_retry, "max_retry", least=1)
    check_integer(durability.timeout_at, "timeout_at")
    return durability


def clean_input(input: SubmissionInput, limits: Limits) -> SubmissionInput:
    """Return a storable copy of a whole input."""
    for name in ("submission_id", "agent", "id", "session"):
        check_name(getattr(input, name), name, limits)
    for name in ("uid", "instance_uid", "tenant_id"):
        if getattr(input, name) is not None and not (name == "uid" and input.uid is ABSENT):
            check_name(getattr(input, name), name, limits)
    check_integer(input.accepted_at, "accepted_at")
    initial_data = input.initial_data
    return attrs.evolve(
        input,
        message=clean_message(input.message, limits)[0],
        initial_data=ABSENT if initial_data is ABSENT else clean_json(initial_data, "initial_data", limits),
        join_while_busy=input.join_while_busy is not False,
        actor=clean_object(input.actor, "actor", limits),
        durability=None if input.durability is None else check_durability(input.durability),
        reply_to=None if input.reply_to is None else clean_route(input.reply_to, limits),
    )


# The stored form. It is written by hand because every message passes here, and leaves defaults out.


def message_to_json(message: Message) -> dict[str, Json]:
    return {
        "body": message.body,
        "kind": message.kind,
        "type": message.type,
        "data": message.data,
        "attachments": list(message.attachments),
    }


def message_from_json(value: dict[str, Json]) -> Message:
    return Message(
        value["body"],
        kind=value.get("kind", "user"),
        type=value.get("type"),
        data=value.get("data"),
        attachments=value.get("attachments", ()),
    )


def route_to_json(route: Route) -> dict[str, Json]:
    return {"sink": route.sink, "target": route.target, "meta": route.meta}


def route_from_json(value: dict[str, Json]) -> Route:
    return Route(value["sink"], value["target"], meta=value.get("meta"))


def input_to_json(input: SubmissionInput) -> dict[str, Json]:
    value: dict[str, Json] = {
        "kind": input.kind,
        "submission_id": input.submission_id,
        "agent": input.agent,
        "id": input.id,
        "session": input.session,
        "message": message_to_json(input.message),
        "accepted_at": input.accepted_at,
    }
    if input.instance_uid is not None:
        value["instance_uid"] = input.instance_uid
    if not input.join_while_busy:
        value["join_while_busy"] = False
    return value | _options(input)


def payload_of(input: SubmissionInput) -> str:
    """The JSON of what no column says: for most inputs, one string. Format 1 stored `input_to_json`."""
    message, options = input.message, _options(input)
    if message.kind == "user" and message.type is message.data is None and not message.attachments:
        return dumps({"message": {"body": message.body}, **options} if options else message.body)
    return dumps({"message": message_to_json(message), **options})


def _options(input: SubmissionInput) -> dict[str, Json]:
    value: dict[str, Json] = {}
    if input.initial_data is not ABSENT:
        value["initial_data"] = input.initial_data
    if input.uid is not ABSENT:
        value["uid"] = input.uid
    if input.tenant_id is not None:
        value["tenant_id"] = input.tenant_id
    if input.actor is not None:
        value["actor"] = input.actor
    if input.durability is not None:
        value["durability"] = attrs.asdict(input.durability)
    if input.reply_to is not None:
        value["reply_to"] = route_to_json(input.reply_to)
    return value


def _input_from_json(value: dict[str, Json]) -> SubmissionInput:
    budget, route = value.get("durability"), value.get("reply_to")
    return SubmissionInput(
        kind=value["kind"],
        submission_id=value["submission_id"],
        agent=value["agent"],
        id=value["id"],
        session=value["session"],
        message=message_from_json(value["message"]),
        accepted_at=value["accepted_at"],
        initial_data=value.get("initial_data", ABSENT),
        uid=value.get("uid", ABSENT),
        instance_uid=value.get("instance_uid"),
        join_while_busy=value.get("join_while_busy") is not False,
        tenant_id=value.get("tenant_id"),
        actor=value.get("actor"),
        durability=budget and Durability(max_retry=budget["max_retry"], timeout_at=budget["timeout_at"]),
        reply_to=route and route_from_json(route),
    )


# Checking what was stored


@attrs.frozen(kw_only=True)
class PayloadContext:
    """What a submission's row says of it, which its payload must agree with."""

    kind: str
    submission_id: str
    store_session_id: str
    accepted_at: int


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value <= MAX_INTEGER


def _is_message(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(value.get("body"), str)
        and value.get("kind", "user") in ("user", "signal")
        and isinstance(value.get("type"), str | None)
        and isinstance(value.get("attachments", []), list | tuple)
    )


def _has_sound_options(value: dict[str, Any]) -> bool:
    budget, route = value.get("durability"), value.get("reply_to")
    return (
        all(isinstance(value.get(name), str | None) for name in ("uid", "instance_uid", "tenant_id"))
        and isinstance(value.get("join_while_busy"), bool | None)
        and isinstance(value.get("actor"), dict | None)
        and (
            budget is None
            or (
                isinstance(budget, dict)
                and all(_is_count(budget.get(n)) for n in ("max_retry", "timeout_at"))
            )
        )
        and (
            route is None
            or (isinstance(route, dict) and isinstance(route.get("sink"), str) and "target" in route)
        )
    )


def is_submission_payload(input: object, ctx: PayloadContext) -> bool:
    """Say whether a parsed payload, or a `SubmissionInput`, is well formed and belongs to that row."""
    if isinstance(input, SubmissionInput):
        input = input_to_json(input)
    return (
        isinstance(input, dict)
        and all(isinstance(input.get(name), str) and input[name] for name in ("agent", "id", "session"))
        and ctx.kind in ("dispatch", "direct")
        and input.get("kind") == ctx.kind
        and input.get("submission_id") == ctx.submission_id
        and _is_count(input.get("accepted_at"))
        and input["accepted_at"] == ctx.accepted_at
        and session_key(input["agent"], input["id"], input["session"]) == ctx.store_session_id
        and _is_message(input.get("message"))
        and _has_sound_options(input)
    )


def parse_input(
    payload: str, ctx: PayloadContext, instance_uid: str | None, joins: bool
) -> SubmissionInput | None:
    """Read a stored payload back, or return `None` if it is unreadable."""
    try:
        value = loads(payload)
    except (ValueError, RecursionError):
        return None
    if isinstance(value, str):
        value = {"message": {"body": value}}
    if isinstance(value, dict) and "kind" not in value:
        value.update(instance_uid=instance_uid, join_while_busy=joins)
        with suppress(InvalidInput):
            value["agent"], value["id"], value["session"] = split_session_key(ctx.store_session_id)
        value.update(kind=ctx.kind, submission_id=ctx.submission_id, accepted_at=ctx.accepted_at)
    return _input_from_json(value) if is_submission_payload(value, ctx) else None
