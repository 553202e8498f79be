"""The limits, and the checks of single numbers, names and texts."""

import enum
import json
import math
import re
import reprlib
import sys
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Final, TypeAlias

import attrs

from ..errors import InvalidInput

Json: TypeAlias = Any

MAX_INTEGER: Final = 2**53
"""The largest time or count that is stored. Sums of a few still fit a 64-bit column."""

MAX_INTEGER_BITS: Final = 14_000
"""Python refuses to print or parse a longer integer."""

EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)

_LONGEST_SECONDS: Final = MAX_INTEGER // 2000
_MAX_DEPTH: Final = 300  # Encoding and copying recurse, within Python's default limit.
_MAX_MESSAGE_BYTES: Final = 128 * 2**20  # Escaped six-fold, it still fits SQLite's longest text.

_replace_surrogates: Final = partial(re.compile(r"[\ud800-\udfff]").sub, "\ufffd")


class Absent(enum.Enum):
    """Marks an argument that was left out, where `None` is a value."""

    ABSENT = enum.auto()

    def __repr__(self) -> str:
        return "ABSENT"


ABSENT: Final = Absent.ABSENT


def show(value: object) -> str:
    """A short `repr`, for an error's message."""
    is_huge = isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS
    return "an enormous integer" if is_huge else reprlib.repr(value)


def check_integer(value: object, what: str, *, least: int = 0, most: int = MAX_INTEGER) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= most:
        raise InvalidInput(f"{what} must be an integer from {least} to {most}, not {show(value)}")
    return value


def check_seconds(value: object, what: str, *, positive: bool = False) -> float:
    if isinstance(value, timedelta):
        raise InvalidInput(f"{what} must be a number of seconds, not a timedelta; pass its total_seconds()")
    if not isinstance(value, int | float) or isinstance(value, bool) or not value >= 0:
        raise InvalidInput(f"{what} must be a number of seconds, zero or more, not {show(value)}")
    if value > sys.float_info.max and isinstance(value, int):
        raise InvalidInput(f"{what} is too large a number of seconds; for no limit, pass math.inf")
    if positive and not value:
        raise InvalidInput(f"{what} must be more than zero seconds")
    return value


def check_moment(value: object, what: str) -> int:
    """Return an aware `datetime` as epoch milliseconds, rounded up so that nothing happens before it."""
    if not isinstance(value, datetime):
        raise InvalidInput(f"{what} must be a datetime, not {type(value).__name__}")
    if value.utcoffset() is None:
        raise InvalidInput(f"{what} is a naive datetime, which could mean any zone; give it a tzinfo")
    return max(0, -((EPOCH - value) // timedelta(milliseconds=1)))


def check_priority(value: object) -> int:
    return check_integer(value, "priority", least=-100, most=100)


def to_ms(seconds: float) -> int:
    return math.ceil(seconds * 1000) if seconds < _LONGEST_SECONDS else _LONGEST_SECONDS * 1000


@attrs.frozen(kw_only=True)
class Limits:
    """What a caller may store. Reading what is already stored is never limited.

    `message_bytes`, at most 128 MiB, and `depth`, at most 300, bound every JSON value, and not only messages.
    `name_bytes` bounds ids, names and keys. `backlog` is how many messages may wait in one session, with
    delayed ones counted apart.
    """

    message_bytes: int = 16 * 2**20
    depth: int = 100
    name_bytes: int = 256
    backlog: int = 10_000

    def __attrs_post_init__(self) -> None:
        check_integer(self.message_bytes, "Limits.message_bytes", least=1, most=_MAX_MESSAGE_BYTES)
        check_integer(self.depth, "Limits.depth", least=1, most=_MAX_DEPTH)
        check_integer(self.name_bytes, "Limits.name_bytes", least=1)
        check_integer(self.backlog, "Limits.backlog", least=1)


def utf8_size(text: str, what: str) -> int:
    if text.isascii():
        return len(text)
    try:
        return len(text.encode())
    except UnicodeEncodeError as error:
        raise InvalidInput(
            f"{what} has a lone surrogate at character {error.start}, which is not valid Unicode; "
            "remove or replace it"
        ) from None


def check_text(value: object, what: str) -> str:
    """Return `value` if it is text that can be looked for."""
    if not isinstance(value, str):
        raise InvalidInput(f"{what} must be a string, not {type(value).__name__}")
    utf8_size(value, what)
    return value


def check_name(value: object, what: str, limits: Limits) -> str:
    """Return `value` if it can serve as an id, a key or a name."""
    if not isinstance(value, str) or not value:
        raise InvalidInput(f"{what} must be a non-empty string, not {show(value)}")
    if len(value) > limits.name_bytes or utf8_size(value, what) > limits.name_bytes:
        raise InvalidInput(f"{what} is longer than {limits.name_bytes} bytes (Limits.name_bytes)")
    return value if type(value) is str else str.__str__(value)


def mend_texts(texts: list[str]) -> list[str]:
    """Make each valid Unicode: a pair of surrogates becomes its character, and a lone one U+FFFD."""
    # Parsing joins the pairs. A trip through UTF-16 would too, but calls an error handler for each.
    return list(map(_replace_surrogates, json.loads(json.dumps(texts))))


def clip(text: str, max_bytes: int) -> str:
    """Make any text storable: escape lone surrogates, and cut it on a character boundary."""
    return text[:max_bytes].encode(errors="backslashreplace")[:max_bytes].decode(errors="ignore")
