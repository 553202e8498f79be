"""Storing the host's own values, such as what a tool returns, so that they come back as they were.

Nothing stored names a type. It comes from an annotation in the host's code, and a value counts as storable
only if a trial round trip gives it back equal. The JSON is kept as text, because the model reads `str()` of
a result, and the coordinator's own encoding would turn NaN into `None`.
"""

import dataclasses
import json
from collections.abc import Callable
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, get_type_hints
from uuid import UUID

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_json

from coordinator_storage.values import Json

_JSON_SCALARS = (type(None), bool, int, float, str)
_SCALARS = (*_JSON_SCALARS, date, time, timedelta, Decimal, UUID, Enum)


def _holds(check: Callable[[object], bool], value: object) -> bool:
    try:
        return check(value)
    except RecursionError:  # It contains itself.
        return False


def _is_json(value: object) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    return all(map(_is_json, value)) if type(value) is list else type(value) in _JSON_SCALARS


def _is_data(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_data, value.items()))
    if isinstance(value, list | tuple | set | frozenset | BaseModel):
        return all(map(_is_data, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return all(_is_data(getattr(value, field.name, None)) for field in dataclasses.fields(value))
    return isinstance(value, _SCALARS)


def is_data(value: object) -> bool:
    """Whether it is made of values alone. pydantic would also read a file or an iterator, and use it up."""
    return _holds(_is_data, value)


class Described(str):
    """What the model reads of a value whose type is unknown. It keeps the value's JSON for other readers."""

    json: Json


def as_json(value: object) -> Json:
    """For a reader who needs no more than the content. NaN becomes `None`."""
    if isinstance(value, Described):
        return value.json
    text = json.dumps(value) if _holds(_is_json, value) else to_json(value, fallback=str, bytes_mode="base64")
    return json.loads(text, parse_constant=lambda _: None)


def _adapter(owner: object, name: str) -> TypeAdapter[Any]:
    return TypeAdapter(get_type_hints(owner, include_extras=True)[name])


def pack(value: object, owner: object, name: str) -> list[str] | None:
    """`None` if it would not come back the same. Its type is what `owner` annotates `name` with."""
    if _holds(_is_json, value):
        return ["json", json.dumps(value)]
    if not is_data(value):
        return None
    try:
        adapter = _adapter(owner, name)
        text = adapter.dump_json(value, by_alias=True, round_trip=True, warnings="error").decode()
        return ["typed", text] if adapter.validate_json(text) == value else None
    except Exception:  # The annotation is missing or unusable, or the host's validator objects.
        return None


def unpack(packed: list[str], owner: object, name: str) -> Any:
    form, text = packed
    return json.loads(text) if form == "json" else _adapter(owner, name).validate_json(text)
