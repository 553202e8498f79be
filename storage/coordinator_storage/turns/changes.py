"""How a step's changes to `turn.state` are stored, and made again.

What is recorded is the value that each changed part has when the step ends, and not the operation that
changed it. Setting a value twice does no harm, so it does not matter if another step records it too.
Of a list, or a long string, only the changed tail is kept, or a loop of appends would store its square.

The handler may hold on to a list or a dict from before the step. So a replay changes it in place if the
step did, and leaves it alone if the step put another in its stead.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from ..values import Json, json_deep_equal

Path: TypeAlias = tuple[str, ...]


_LONG_STRING = 1024


class Change(NamedTuple):
    start: int = 0
    """The first item that differs. For a dict, whose items have their own changes, one of those below."""
    is_new_object: bool = False


SAME_ORDER = -1
_OTHER_ORDER = -2


def merged(first: Change, second: Change) -> Change:
    is_dict_throughout = first.start < 0 and second.start < 0
    start = min(first.start, second.start)
    return Change(start if is_dict_throughout else max(start, 0), first.is_new_object or second.is_new_object)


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
    for path, (start, is_new) in sorted(parts.items(), key=lambda part: len(part[0])):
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
