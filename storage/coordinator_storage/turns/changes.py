"""How a step's changes to `turn.state` are stored, and made again.

What is recorded is the value that each changed part has when the step ends, and not the operation that
changed it. Setting a value twice does no harm, so it does not matter if another step records it too.
Of a list, or a long string, only the changed tail is kept, or a loop of appends would store its square.

The handler may hold on to a list or a dict from before the step. So a replay changes it in place if the
step did, and leaves it alone if the step put another in its stead.

A retry makes the changes in a state that later turns may have added to. So each change is stored with the
size that its part had when the turn began, and what the step added goes behind what has been added since.
The retry's own steps may have added to it as well. That is allowed for if the change is an *addition*: the
step only lengthened a list, and nobody else did meanwhile, so no other record holds those items.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import NamedTuple, TypeAlias

from ..values import Json, json_deep_equal

Path: TypeAlias = tuple[str, ...]


_LONG_STRING = 1024


class Change(NamedTuple):
    start: int = 0
    """The first item that differs. For a dict, whose items have their own changes, one of those below."""
    is_new_object: bool = False
    is_addition: bool = False


SAME_ORDER = -1
_OTHER_ORDER = -2
_ADDITION = -1
"""It stands for a size."""


def merged(first: Change, second: Change) -> Change:
    is_dict_throughout = first.start < 0 and second.start < 0
    start = min(first.start, second.start)
    return Change(
        start if is_dict_throughout else max(start, 0),
        first.is_new_object or second.is_new_object,
        first.is_addition and second.is_addition,
    )


def change_of(old_state: Json, path: Path, start: int, is_new_object: bool) -> Change:
    old = _find(old_state, path)
    has_grown = isinstance(old, list) and start == len(old) and (start > 0 or not is_new_object)
    return Change(start, is_new_object, has_grown)


def _make_dict(parent: dict[str, Json], path: list[str]) -> dict[str, Json]:
    for key in path:
        if not isinstance(parent.get(key), dict):
            parent[key] = {}
        parent = parent[key]
    return parent


def _set(parent: dict[str, Json], key: str, start: int, is_new_object: bool, value: Json) -> None:
    old = parent.get(key)
    if start < 0:
        if is_new_object and isinstance(old, dict):
            parent[key] = dict(old)
    elif isinstance(old, list) and isinstance(value, list) and not is_new_object:
        old[start:] = value
    else:
        parent[key] = old[:start] + value if start and old and type(old) is type(value) else value


def _find(value: Json, path: Path) -> Json:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def differences(old: Json, new: Json, path: Path) -> Iterator[tuple[Path, int]]:
    if isinstance(old, dict) and isinstance(new, dict):
        keys, is_changed = {**old, **new}, False
        for key in keys:
            is_shared = key in old and key in new
            for found in differences(old[key], new[key], (*path, key)) if is_shared else [((*path, key), 0)]:
                is_changed = True
                yield found
        if list(new) != [key for key in keys if key in new]:
            yield path, _OTHER_ORDER
        elif is_changed:
            yield path, SAME_ORDER
    elif not path or (type(old) is type(new) and json_deep_equal(old, new)):
        return
    elif isinstance(old, list) and isinstance(new, list):
        pairs = enumerate(zip(old, new, strict=False))
        yield path, next((n for n, pair in pairs if not json_deep_equal(*pair)), min(len(old), len(new)))
    elif isinstance(old, str) and isinstance(new, str) and len(old) > _LONG_STRING and new.startswith(old):
        yield path, len(old)
    else:
        yield path, 0


def describe(parts: dict[Path, Change], state: Json) -> list[Json]:
    """Each is `[path]` for a part that is gone, or `[path, start, is_new_object, value]`."""
    changes: list[Json] = []
    for path, (start, is_new, _) in sorted(parts.items(), key=lambda part: len(part[0])):
        if any(path[:n] in parts and parts[path[:n]].start == 0 for n in range(1, len(path))):
            continue  # The whole of a part around it is stored.
        parent, value = _find(state, path[:-1]), _find(state, path)
        if path and not (isinstance(parent, dict) and path[-1] in parent):
            changes.append([path])
        elif start < 0 and isinstance(value, dict):
            changes.append([path, start, is_new, list(value) if start == _OTHER_ORDER else []])
        elif start > 0 and isinstance(value, list | str):
            changes.append([path, start, is_new, value[start:]])
        elif path:
            changes.append([path, 0, is_new, value])
    return changes


def size_before(path: Path, is_addition: bool, first_state: Json) -> int | None:
    """The length of the part when the turn began, or `None` if it had none. An addition needs neither."""
    if is_addition:
        return _ADDITION
    part = _find(first_state, path)
    return len(part) if isinstance(part, list | str | dict) else None


def rebased(changes: list[Json], sizes: list[int | None], first_state: Json, state: Json) -> list[Json]:
    """The changes for a turn that began with `first_state`. Their own turn's leaves them as they are."""
    return [
        _added(it, _find(state, it[0]))
        if size == _ADDITION
        else _rebased(it, size, _find(first_state, it[0]))
        for it, size in zip(changes, sizes, strict=True)
    ]


def _added(change: Json, part: Json) -> Json:
    return [change[0], len(part), *change[2:]] if len(change) > 1 and isinstance(part, list) else change


def _rebased(change: Json, size: int | None, part: Json) -> Json:
    if len(change) == 1 or change[1] < 0 or type(change[3]) is not type(part):
        return change
    path, start, is_new_object, value = change
    if isinstance(part, dict) and size is None:
        return [path, start, is_new_object, {**deepcopy(part), **value}]
    is_growth = start >= (size or 0) and (start > 0 or size is None or not is_new_object)
    if is_growth and (isinstance(part, list) or (isinstance(part, str) and start)):
        return [path, start + len(part) - (size or 0), is_new_object and size is not None, value]
    return change


def applied(changes: list[Json], state: Json) -> Json:
    holder = {"state": state}
    for path, *change in changes:
        parents, key = ["state", *path][:-1], path[-1] if path else "state"
        if change:
            _set(_make_dict(holder, parents), key, *change)
        elif isinstance(parent := _find(holder, tuple(parents)), dict):
            parent.pop(key, None)
    state = holder["state"]
    for path, *change in changes:
        if change and change[0] == _OTHER_ORDER and isinstance(part := _find(state, path), dict):
            part.update({key: part.pop(key) for key in change[2] if key in part})
    return state
