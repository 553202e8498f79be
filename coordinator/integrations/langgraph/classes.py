"""The classes whose instances a graph may store: those that its own code mentions.

What is stored has a label, and only this search gives a label a meaning. So a changed database can make
no class that the graph does not use, and import nothing. A class that the search misses is refused when
it is first stored, and not after a crash. The host then lists it in `types=`.
"""

import dataclasses
import inspect
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from pathlib import PosixPath
from types import CodeType, FunctionType, ModuleType
from typing import Any, get_args, get_origin, get_type_hints
from uuid import UUID

from langchain_core import messages
from langchain_core.documents import Document
from langchain_core.runnables import Runnable
from langgraph.checkpoint.serde import types as checkpoint_types
from langgraph.pregel import Pregel
from langgraph.types import Command, Interrupt, Overwrite, TimeoutPolicy
from pydantic import BaseModel, ImportString
from typing_extensions import is_typeddict

_ALWAYS: list[type] = [
    *(date, datetime, time, timedelta, Decimal, PosixPath, UUID),
    *(Command, Document, Interrupt, Overwrite, TimeoutPolicy),
    *(messages.AIMessage, messages.AIMessageChunk, messages.ChatMessage, messages.FunctionMessage),
    *(messages.HumanMessage, messages.RemoveMessage, messages.SystemMessage, messages.ToolMessage),
    *(it for it in vars(checkpoint_types).values() if isinstance(it, type) and issubclass(it, tuple)),
]

_LINKS = (
    *("func", "afunc", "coroutine", "__func__", "__self__", "__wrapped__"),
    *("bound", "runnable", "steps", "tools_by_name", "args_schema", "schema", "pydantic_object", "tools"),
)
"""The attributes through which LangChain's objects lead to the host's functions and schemas."""

_MOST_ITEMS = 256
"""A longer list among a function's globals is data, and not a list of tools or tasks."""


def find_classes(*roots: object) -> dict[str, type]:
    """By label. That is the class's name, so moving it to another module changes nothing."""
    seen: dict[int, Any] = {}
    queue = deque(roots)
    while queue:
        if id(it := queue.popleft()) not in seen:
            seen[id(it)] = it
            with suppress(Exception):  # A lazy proxy may raise at the first look.
                queue.extend(_mentioned_by(it))
    found = [it for it in seen.values() if issubclass(type(it), type) and it not in (*_ALWAYS, ImportString)]
    uses = Counter(kind.__name__ for kind in (*_ALWAYS, *found))
    return {kind.__name__: kind for kind in _ALWAYS} | {
        kind.__name__ if uses[kind.__name__] == 1 else f"{kind.__qualname__} of {kind.__module__}": kind
        for kind in found
    }


def _mentioned_by(it: Any) -> Iterable[object]:
    if isinstance(it, ModuleType):
        return ()
    if (origin := get_origin(it)) is not None:
        return origin, *get_args(it)
    if isinstance(it, type):
        return _parts_of_class(it)
    if isinstance(it, Pregel):
        return _parts_of_graph(it)
    if isinstance(it, FunctionType):
        return _parts_of_function(it)
    if isinstance(it, partial):
        return it.func, *it.args, *it.keywords.values()
    if isinstance(it, dict | list | tuple):
        return () if len(it) > _MOST_ITEMS else [*(it.values() if isinstance(it, dict) else it)]
    if inspect.ismethod(it) or _package_of(type(it)).startswith("lang") or isinstance(it, Runnable):
        return [part for name in _LINKS if (part := _attribute(it, name)) is not None]
    if type(it).__name__ == "TypeAliasType":
        return [it.__value__]
    return [_attribute(type(it), "__call__")] if callable(it) else ()


def _attribute(it: object, name: str) -> object:
    with suppress(Exception):  # A property may raise anything.
        part = getattr(it, name, None)
        return None if name == "schema" and inspect.ismethod(part) else part
    return None


def _package_of(it: object) -> str:
    return str(getattr(it, "__module__", "")).partition(".")[0]


def _hints_of(it: object) -> Iterable[object]:
    try:
        return get_type_hints(it).values()
    except Exception:  # A name may exist only for type checkers.
        return getattr(it, "__annotations__", {}).values()


def _parts_of_class(kind: type) -> Iterable[object]:
    if issubclass(kind, Runnable):
        return ()
    if issubclass(kind, BaseModel):
        origin = getattr(kind, "__pydantic_generic_metadata__", {}).get("origin")
        return [origin, *(field.annotation for field in kind.model_fields.values())]
    is_record = dataclasses.is_dataclass(kind) or is_typeddict(kind) or issubclass(kind, tuple)
    return _hints_of(kind) if is_record else ()


def _parts_of_graph(graph: Pregel[Any, Any, Any, Any]) -> Iterator[object]:
    yield from (getattr(channel, "ValueType", None) for channel in graph.channels.values())
    yield from (node.bound for node in graph.nodes.values())
    if (builder := getattr(graph, "builder", None)) is not None:
        yield from builder.schemas
        yield from (branch.path for branches in builder.branches.values() for branch in branches.values())


def _parts_of_function(function: FunctionType) -> Iterator[object]:
    """Its closure is always followed, since `create_agent` keeps the response's schema there."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is not yet bound.
            yield cell.cell_contents
    yield getattr(function, "__wrapped__", None)
    package = _package_of(function)
    if package in sys.stdlib_module_names or package.startswith(("langchain", "langgraph", "langsmith")):
        return
    yield from _hints_of(function)
    names = dict.fromkeys(_names_in(function.__code__))
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        if isinstance(value, ModuleType):
            yield from (part for name in names if isinstance(part := vars(value).get(name), type))
        elif not isinstance(value, FunctionType) or _package_of(value) == package or package == "__main__":
            yield value


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
