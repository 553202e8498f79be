"""How an argument travels, as its annotation decides.

A client *copies* an argument, which refuses what JSON cannot carry and lets a retry send the same again.
It then *encodes* the copy, for a body or for a query, and the server *decodes* that. Neither side judges
more than the type: the method itself does the rest, so its errors are the same from anywhere.
"""

import json
import math
import re
import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import attrs

from coordinator_storage.codec import copy_record, to_json
from coordinator_storage.directory.records import DirectoryEntry
from coordinator_storage.errors import InvalidInput
from coordinator_storage.submissions.inputs import clean_message, clean_route, message_to_json
from coordinator_storage.submissions.records import Message, Route
from coordinator_storage.values import (
    EPOCH,
    Absent,
    Json,
    Limits,
    check_integer,
    check_moment,
    check_seconds,
    check_text,
    clean_json,
    show,
)

from ..session import Session, as_list, key_of
from .records import from_json

_EARLIEST_MS = 10**11
"""It is in 1973. As seconds it would be in the year 5138."""


def _unchanged(value: Any, *_: object) -> Any:
    return value


@attrs.frozen(kw_only=True)
class Kind:
    """Each function that can refuse is given the argument's name."""

    schema: dict[str, Json]
    copy: Callable[[Any, str, Limits], Any]
    encode: Callable[[Any], Json] = _unchanged
    decode: Callable[[Json, str], Any] = _unchanged
    encode_text: Callable[[Any], str] = str
    decode_text: Callable[[str, str], Any] = _unchanged


def check_object(
    value: object, what: str, *, required: Collection[str] = (), optional: Collection[str] = ()
) -> dict[str, Any]:
    """A misspelt name is refused, because ignoring it would change what the request means."""

    def known() -> str:
        return ", ".join([*required, *optional]) or "nothing"

    if not isinstance(value, dict):
        raise InvalidInput(f"{what} must be a JSON object; it takes {known()}")
    for name in value:
        if name not in required and name not in optional:
            raise InvalidInput(f"{what} has the unknown name {name!r:.60}; it takes {known()}")
    for name in required:
        if name not in value:
            raise InvalidInput(f"{what} lacks {name!r}")
    return value


def object_schema(properties: dict[str, Json], required: Collection[str]) -> dict[str, Json]:
    """That of an object which `check_object` checks."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }


# Texts, numbers and times


def _copy_text(value: object, what: str, limits: Limits) -> str:
    """A lone surrogate travels, as the method mends it in free text and refuses it in a name."""
    return str.__str__(value) if isinstance(value, str) else check_text(value, what)


def _copy_integer(value: object, what: str, limits: Limits) -> int:
    return int(check_integer(value, what, least=-(2**53) if isinstance(value, int) and value < 0 else 0))


def parse_integer(text: str, what: str, most: int = 2**53) -> int:
    if not re.fullmatch(r"[0-9]{1,16}", text) or int(text) > most:
        raise InvalidInput(f"{what} must be an integer from 0 to {most}, not {text!r:.60}")
    return int(text)


def _copy_seconds(value: object, what: str, limits: Limits) -> Json:
    if isinstance(value, timedelta):
        check_seconds(value, what)
    if isinstance(value, float) and math.isinf(value):
        return math.copysign(sys.float_info.max, value)
    return clean_json(value, what, limits)


def parse_seconds(text: str, what: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text):
        raise InvalidInput(f"{what} must be a number of seconds, like 30 or 0.5, not {text!r:.60}")
    return float(text)


def _decode_flag(value: Json, what: str) -> bool:
    if not isinstance(value, bool):
        raise InvalidInput(f"{what} must be true or false")
    return value


def _copy_moment(value: Any, what: str, limits: Limits) -> datetime:
    check_moment(value, what)
    moment: datetime = value
    return moment


def _decode_moment(value: Json, what: str) -> datetime:
    """A small number is refused: seconds, taken for milliseconds, would be long past and so due at once."""
    with suppress(TypeError, ValueError, OverflowError):
        if isinstance(value, int) and value >= _EARLIEST_MS:
            return EPOCH + timedelta(milliseconds=value)
        return datetime.fromisoformat(value)
    raise InvalidInput(
        f'{what} must be a time like "2031-05-17T08:00:00+02:00", '
        f"or epoch milliseconds like 1936764000000, not {show(value)}"
    )


TEXT = Kind(schema={"type": "string"}, copy=_copy_text)
SECONDS = Kind(
    schema={"type": "number"},
    copy=_copy_seconds,
    encode_text="{:.3f}".format,
    decode_text=parse_seconds,
)
_INTEGER = Kind(schema={"type": "integer"}, copy=_copy_integer, decode_text=parse_integer)
_FLAG = Kind(
    schema={"type": "boolean"},
    copy=lambda value, *_: bool(value),
    decode=_decode_flag,
    encode_text=json.dumps,
    decode_text=lambda text, what: _decode_flag({"true": True, "false": False}.get(text), what),
)
_JSON = Kind(schema={}, copy=clean_json)
_ISO_TIME: Json = {"type": "string", "format": "date-time"}
_MOMENT = Kind(
    schema={"anyOf": [_ISO_TIME, {"type": "integer", "minimum": _EARLIEST_MS}]},
    copy=_copy_moment,
    encode=datetime.isoformat,
    decode=_decode_moment,
)
_SINCE = Kind(
    schema={"anyOf": [_ISO_TIME, _INTEGER.schema]},
    copy=lambda value, what, _: (check_integer if isinstance(value, int) else check_moment)(value, what),
    decode_text=lambda text, what: (parse_integer if text.isdecimal() else _decode_moment)(text, what),
)


# Records


_MESSAGE_FIELDS = {
    "body": {"type": "string"},
    "kind": {"enum": ["user", "signal"]},
    "type": {"type": ["string", "null"]},
    "data": {},
    "attachments": {"type": "array"},
}


def _decode_message(value: Json, what: str) -> str | Message:
    if isinstance(value, str):
        return value
    if not isinstance(value, dict):
        raise InvalidInput('message must be a string, or an object like {"body": "hello", "data": {}}')
    return Message(**check_object(value, "message", required=["body"], optional=list(_MESSAGE_FIELDS)[1:]))


def _decode_entry(value: Json, what: str) -> DirectoryEntry:
    fields = check_object(value, what, optional=attrs.fields_dict(DirectoryEntry))
    entry: DirectoryEntry = from_json(fields, DirectoryEntry, InvalidInput, f"{what} is malformed")
    return entry


_MESSAGE = Kind(
    schema={"anyOf": [TEXT.schema, object_schema(_MESSAGE_FIELDS, ["body"])]},
    copy=lambda value, _, limits: clean_message(value, limits)[0],
    encode=message_to_json,
    decode=_decode_message,
)
_ROUTE = Kind(
    schema=object_schema({"sink": TEXT.schema, "target": {}, "meta": {}}, ["sink", "target"]),
    copy=lambda value, _, limits: clean_route(value, limits),
    decode=lambda value, what: Route(
        **check_object(value, what, required=["sink", "target"], optional=["meta"])
    ),
)
_ENTRY = Kind(
    schema={"type": "object", "required": ["address", "runtime_kind"]},
    copy=lambda value, _, limits: copy_record(value, DirectoryEntry, limits),
    encode=to_json,
    decode=_decode_entry,
)


# Lists


def _list_of(kind: Kind) -> Kind:
    def copy(items: Any, what: str, limits: Limits) -> list[Any]:
        return [kind.copy(item, what, limits) for item in as_list(items, what, limits)]

    def decode(items: Json, what: str) -> list[Any]:
        if not isinstance(items, list):
            raise InvalidInput(f"{what} must be an array")
        return [kind.decode(item, what) for item in items]

    return Kind(
        schema={"type": "array", "items": kind.schema},
        copy=copy,
        encode=lambda items: list(map(kind.encode, items)),
        decode=decode,
    )


def _decode_pair(text: str, what: str) -> Json:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InvalidInput(f"{what} must be a JSON array of two strings, not {text!r:.60}") from None


_NAMES = attrs.evolve(_list_of(TEXT), encode_text=",".join, decode_text=lambda text, _: text.split(","))
_PAIR = Kind(
    schema={"type": "string", "description": "A JSON array of two strings."},
    copy=clean_json,
    encode_text=json.dumps,
    decode_text=_decode_pair,
)


def _or_none(kind: Kind) -> Kind:
    return attrs.evolve(
        kind,
        schema={"anyOf": [kind.schema, {"type": "null"}]},
        copy=lambda value, what, limits: None if value is None else kind.copy(value, what, limits),
        encode=lambda value: None if value is None else kind.encode(value),
        decode=lambda value, what: None if value is None else kind.decode(value, what),
    )


_KINDS: dict[frozenset[Any], Any] = {
    frozenset(types): kind
    for *types, kind in [
        (str, TEXT),
        (int, _INTEGER),
        (float, SECONDS),
        (bool, _FLAG),
        (Json, _JSON),
        (dict[str, Json], attrs.evolve(_JSON, schema={"type": "object"})),
        (datetime, _MOMENT),
        (datetime, int, _SINCE),
        (str, Message, _MESSAGE),
        (Route, _ROUTE),
        (DirectoryEntry, _ENTRY),
        (str, Session, attrs.evolve(TEXT, copy=lambda value, what, _: key_of(value, what))),
        (Collection[str], _NAMES),
        (tuple[str, str], _PAIR),
    ]
}


def kind_of(annotation: Any) -> Kind:
    """An argument that is `ABSENT` is left out, so it needs no kind."""
    members = set(get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation])
    types = members - {NoneType, Absent}
    origin, inner = get_origin(first := next(iter(types))), get_args(first)
    if origin is Literal:
        kind: Kind = attrs.evolve(TEXT, schema={"enum": list(inner)})
    else:
        kind = _list_of(kind_of(inner[0])) if origin is Iterable else _KINDS[frozenset(types)]
    return _or_none(kind) if NoneType in members else kind
