"""JSON values and names: what may be stored, and how it is encoded and compared.

Everything from a caller passes through `clean_json` or `check_name` before it nears a batch, so
that one bad value cannot fail the commit that it shares with other callers.
"""

from .checks import (
    ABSENT,
    EPOCH,
    MAX_INTEGER,
    Absent,
    Json,
    Limits,
    check_integer,
    check_moment,
    check_name,
    check_priority,
    check_seconds,
    check_text,
    clip,
    mend_texts,
    show,
    to_ms,
    utf8_size,
)
from .cleaning import Cleaner, clean_json, clean_object, most_containers
from .encoding import digest, dumps, encode_json, encode_result, json_deep_equal, loads, loads_optional

__all__ = [
    "ABSENT",
    "EPOCH",
    "MAX_INTEGER",
    "Absent",
    "Cleaner",
    "Json",
    "Limits",
    "check_integer",
    "check_moment",
    "check_name",
    "check_priority",
    "check_seconds",
    "check_text",
    "clean_json",
    "clean_object",
    "clip",
    "digest",
    "dumps",
    "encode_json",
    "encode_result",
    "json_deep_equal",
    "loads",
    "loads_optional",
    "mend_texts",
    "most_containers",
    "show",
    "to_ms",
    "utf8_size",
]
