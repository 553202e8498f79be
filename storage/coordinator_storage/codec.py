"""Records to and from JSON, for all but the hottest paths."""

from datetime import datetime
from typing import TypeVar

import cattrs

from .errors import InvalidInput
from .values import Json, Limits, clean_json, dumps, json_deep_equal, loads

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


def copy_record(record: object, record_type: type[T], limits: Limits) -> T:
    """Return a storable copy of a caller's record, or refuse one whose fields are not of their types."""
    what = f"the {record_type.__name__}"
    if not isinstance(record, record_type):
        raise InvalidInput(f"expected a {record_type.__name__}, not {type(record).__name__}")
    try:
        given = clean_json(to_json(record), what, limits)
        copy = from_json(given, record_type)
    except (cattrs.BaseValidationError, AttributeError, TypeError) as error:
        raise InvalidInput(f"{what} is malformed: {'; '.join(cattrs.transform_error(error))}") from None
    for name, stored in to_json(copy).items():
        if not json_deep_equal(stored, given[name]):
            raise InvalidInput(f"{what} has a value of the wrong type in {name}")
    return copy
