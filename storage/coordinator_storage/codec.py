"""Records to and from JSON, for all but the hottest paths."""

from datetime import datetime
from typing import TypeVar

import cattrs

from .values import Json, dumps, loads

T = TypeVar("T")

converter = cattrs.Converter(unstruct_collection_overrides={tuple: list})
converter.register_unstructure_hook(datetime, datetime.isoformat)
converter.register_structure_hook(datetime, lambda text, _: datetime.fromisoformat(text))


def to_json(record: object) -> Json:
    return converter.unstructure(record)


def from_json(value: Json, record_type: type[T]) -> T:
    return converter.structure(value, record_type)


def to_text(record: object) -> str:
    return dumps(to_json(record))


def from_text(text: str, record_type: type[T]) -> T:
    return from_json(loads(text), record_type)
