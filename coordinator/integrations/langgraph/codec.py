"""A graph's values as JSON, and back.

JSON stays as it is. Anything else becomes `{"$": label, "value": ...}`, where the label is one of a few
fixed words or belongs to one of the graph's own classes. A record is put together from its fields with no
validation, because it has been through that once, and a validator need not be idempotent.
"""

import dataclasses
import math
from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.types import Send
from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from coordinator_storage.values import Json

from ... import InvalidInput, ReplayMismatch

_LARGEST_PLAIN_INTEGER = 2**53

_BUILDERS: dict[str, Callable[[Any], object]] = {
    **{f":{kind.__name__}": kind for kind in (dict, float, frozenset, int, set, tuple)},
    ":bytes": b64decode,
    ":deque": lambda parts: deque(*parts),
    ":error": RuntimeError,
    ":send": lambda parts: Send(parts[0], parts[1], timeout=parts[2]),
}


def plain_json(value: object, what: str) -> Json:
    """For what leaves the graph, and never comes back: a result or a question."""
    try:
        return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="null")
    except ValueError as error:
        raise InvalidInput(f"{what} cannot be JSON: {error}") from None


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


class Codec:
    def __init__(self, classes: Mapping[str, type]) -> None:
        self._classes = classes
        self._labels = {kind: label for label, kind in classes.items()}

    def encode(self, value: Any) -> Json:
        if value is None or type(value) in (str, bool):
            return value
        if type(value) is list:
            return [self.encode(item) for item in value]
        if isinstance(value, dict) and "$" not in value and all(type(key) is str for key in value):
            return {key: self.encode(item) for key, item in value.items()}
        if not isinstance(value, Enum):
            if isinstance(value, str):
                return "".join(value)
            if isinstance(value, int) and abs(value) <= _LARGEST_PLAIN_INTEGER:
                return int(value)
            if isinstance(value, float) and math.isfinite(value):
                return float(value)
            if isinstance(value, list):
                return self.encode(list(value))
        label, parts = self._take_apart(value)
        return {"$": label, "value": self.encode(parts)}

    def _take_apart(self, value: Any) -> tuple[str, object]:
        kind = type(value)
        if kind in (tuple, set, frozenset):
            return f":{kind.__name__}", list(value)
        if kind in (int, float):
            return f":{kind.__name__}", repr(value)
        if isinstance(value, dict):
            return ":dict", [list(pair) for pair in value.items()]
        if kind is deque:
            return ":deque", [list(value), value.maxlen]
        if kind is bytes:
            return ":bytes", b64encode(value).decode()
        if kind is Send:
            return ":send", [value.node, value.arg, value.timeout]
        if isinstance(value, BaseException):
            return ":error", repr(value)
        if kind not in self._labels:
            raise InvalidInput(
                f"the graph must store a {kind.__name__}, which its schemas and nodes do not mention; "
                f"pass types=[{kind.__name__}], or keep it in the context"
            )
        return self._labels[kind], _parts_of(value)

    def decode(self, stored: Json) -> Any:
        if isinstance(stored, list):
            return [self.decode(item) for item in stored]
        if not isinstance(stored, dict):
            return stored
        if "$" not in stored:
            return {key: self.decode(item) for key, item in stored.items()}
        label, parts = stored["$"], self.decode(stored["value"])
        if label in _BUILDERS:
            return _BUILDERS[label](parts)
        if label not in self._classes:
            raise ReplayMismatch(
                f"a {label!r} was stored, and the graph has no such class now; list it in types="
            )
        try:
            return _build(self._classes[label], parts)
        except (TypeError, ValueError) as error:
            raise ReplayMismatch(f"a {label!r} was stored, and no longer fits its class: {error}") from error


def _parts_of(value: Any) -> object:
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        parts = {name: getattr(value, name) for name in fields} | (value.model_extra or {})
        if isinstance(value, BaseMessage):  # Most of its fields are left alone, and it is stored often.
            return {name: it for name, it in parts.items() if not _is_default(it, fields.get(name))}
        return {**parts, ":unset": sorted(fields.keys() - value.model_fields_set)}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return list(value)
    kind: Any = type(value)
    try:
        adapter = _adapter(kind)
        if adapter.validate_python(stored := adapter.dump_python(value, mode="json")) == value:
            return stored
    except Exception:  # pydantic raises several kinds, and a class's own validator any.
        pass
    raise InvalidInput(
        f"the graph must store a {kind.__name__}, which would not come back from JSON as it is; "
        "use a dataclass or a pydantic model, or keep it in the context"
    )


def _is_default(part: object, field: FieldInfo | None) -> bool:
    if field is None:
        return False
    if field.default_factory in (dict, list):
        return type(part) is field.default_factory and not part
    return type(part) is type(field.default) and part == field.default


def _build(kind: Any, parts: Any) -> object:
    if issubclass(kind, BaseModel):
        fields = kind.model_fields
        _require(parts, [name for name, field in fields.items() if field.is_required()])
        unset = parts.pop(":unset", ())
        # pydantic would inspect the signature of each factory, for each message of the chat.
        empty = {
            name: it.default_factory() for name, it in fields.items() if it.default_factory in (dict, list)
        }
        return kind.model_construct(_fields_set=parts.keys() - set(unset), **{**empty, **parts})
    if dataclasses.is_dataclass(kind):
        return _build_dataclass(kind, parts)
    if issubclass(kind, Enum):
        return kind(parts)
    return kind(*parts) if issubclass(kind, tuple) else _adapter(kind).validate_python(parts)


def _build_dataclass(kind: Any, parts: dict[str, object]) -> object:
    built = object.__new__(kind)
    for field in dataclasses.fields(kind):
        if field.name not in parts and field.default_factory is not dataclasses.MISSING:
            parts[field.name] = field.default_factory()
        elif field.default is dataclasses.MISSING:
            _require(parts, [field.name])
        object.__setattr__(built, field.name, parts.get(field.name, field.default))
    return built


def _require(parts: Mapping[str, object], names: list[str]) -> None:
    if missing := [name for name in names if name not in parts]:
        raise ValueError(f"it has no {missing[0]}, and that field has no default")
