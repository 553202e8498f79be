"""What a caller may store in the directory."""

from datetime import datetime
from typing import TypeVar

import attrs

from ..codec import copy_record, to_json
from ..errors import InvalidInput
from ..values import (
    Limits,
    check_integer,
    check_name,
    check_text,
    show,
    utf8_size,
)
from .addresses import Address, looks_like_address
from .records import DirectoryEntry

T = TypeVar("T")

_ADDRESS_BYTES = 2000  # With a name or a message id beside it, it must fit an index entry.
_ADDRESS_FIELDS = ("address", "parent_address", "receiver", "subscriber", "target")
_NAME_FIELDS = ("message_id", "name", "display_name", "tenant", "runtime_kind", "claimed_by")


def check_address(address: str) -> str:
    """For looking something up. A session's own address may be longer than a caller may store."""
    return str(Address.parse(check_text(address, "an address")))


def check_new_address(address: str) -> str:
    if isinstance(address, str) and utf8_size(address[: _ADDRESS_BYTES + 1], "an address") > _ADDRESS_BYTES:
        raise InvalidInput(f"an address is at most {_ADDRESS_BYTES} bytes; use shorter ids")
    return check_address(address)


def check_display_name(name: object, limits: Limits) -> str:
    name = check_name(name, "a name", limits)
    if looks_like_address(name):
        raise InvalidInput(f"the name {name!r} starts like an address; choose another")
    return name


def check_moment(moment: object, what: str) -> datetime:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise InvalidInput(f"{what} must be a datetime with a time zone, not {show(moment)}")
    if not 1 < moment.year < 9999:  # Moved to UTC, it must still be a datetime.
        raise InvalidInput(f"{what} must be in the years 2 to 9998")
    return moment


def clean_record(record: object, record_type: type[T], limits: Limits) -> T:
    """Return a storable copy of one of the directory's records."""
    copy = copy_record(record, record_type, limits)
    for name in to_json(copy):
        _check_field(name, getattr(copy, name), limits)
    return copy


def _check_field(name: str, value: object, limits: Limits) -> None:
    if isinstance(value, datetime):
        check_moment(value, name)
    elif type(value) is int and name != "selection":
        check_integer(value, name)
    elif isinstance(value, str) and name in _ADDRESS_FIELDS:
        check_new_address(value)
    elif isinstance(value, str) and name in _NAME_FIELDS:
        check_name(value, name, limits)


def clean_entry(entry: object, limits: Limits) -> DirectoryEntry:
    copy = clean_record(entry, DirectoryEntry, limits)
    # `attrs.evolve` with another address carries the old one's parts along.
    parsed = Address.parse(copy.address)
    return attrs.evolve(copy, parsed=parsed, object_kind=parsed.object_kind)
