"""Shorter forms in which a SQLite file holds a column. Nothing above the backend sees them.

Each is a pair of SQL expressions, so the work is done on the writer's thread, without the GIL. Each loses
nothing, whatever the value: one that does not have the expected shape is stored as it is, and its SQL type
tells the two apart. Null stays null.

Equal values have equal forms, so an index finds them. But an index has the order of the forms, which is
only fixed: it serves to page through rows, and for a range only where an encoding says so.
"""

from typing import NamedTuple


class Encoding(NamedTuple):
    """In both, `{0}` is the column, and `{name}` another column of the row, which has no encoding."""

    encode: str
    decode: str


HEX = Encoding(
    "iif(lower(hex(unhex({0}))) = {0}, unhex({0}), {0})",
    "iif(typeof({0}) = 'blob', lower(hex({0})), {0})",
)
"""Lower-case hex digits, as the bytes that they spell."""


def choice(*values: str) -> Encoding:
    """One of these words, as its position. They are part of the format, so a new one goes at the end."""
    return Encoding(
        f"case {{0}} {' '.join(f'when {word!r} then {n}' for n, word in enumerate(values))} else {{0}} end",
        f"case {{0}} {' '.join(f'when {n} then {word!r}' for n, word in enumerate(values))} else {{0}} end",
    )


def affixes(prefix: str, suffix: str) -> Encoding:
    """Text that begins with `prefix`, as its other bytes, with one that UTF-8 never uses for a last `suffix`.

    So texts that begin alike stay together, and a range finds them unless its bounds reach into the suffix.
    It works on bytes, because functions of text stop at a NUL.
    """
    data, start = "cast({0} as blob)", len(prefix) + 1
    middle = f"substr({data}, {start}, octet_length({{0}}) - {len(prefix + suffix)})"
    return Encoding(
        f"case when substr({data}, 1, {len(prefix)}) is not x'{prefix.encode().hex()}' then {{0}} "
        f"when substr({data}, -{len(suffix)}) = x'{suffix.encode().hex()}' "
        f"then cast({middle} || x'ff' as blob) else substr({data}, {start}) end",
        f"iif(typeof({{0}}) = 'blob', {prefix!r} || replace({{0}}, x'ff', {suffix!r}), {{0}})",
    )


def since(column: str) -> Encoding:
    """A time, as its distance from another. Neither is negative, so that cannot overflow."""
    return Encoding(f"{{0}} - {{{column}}}", f"{{0}} + {{{column}}}")
