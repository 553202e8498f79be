"""Tool events for watchers. As callbacks they come from any tool, even one that a node calls by itself."""

from contextlib import suppress
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command
from pydantic_core import to_jsonable_python

from ... import StaleAttempt, Turn
from .._shared import emit_tool_call, emit_tool_result


class ToolEvents(BaseCallbackHandler):
    run_inline = True
    ignore_chain = ignore_chat_model = ignore_llm = True

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._calls: dict[UUID, tuple[str, str]] = {}

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, *, run_id: UUID, **more: Any) -> None:
        call = self._calls[run_id] = more.get("tool_call_id") or str(run_id), serialized["name"]
        arguments = input_str if more.get("inputs") is None else more["inputs"]
        with suppress(StaleAttempt):
            emit_tool_call(self._turn, *call, to_jsonable_python(arguments, fallback=repr))

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        id, name = self._calls.pop(run_id)
        if isinstance(output, Command):
            messages = output.update.get("messages", ()) if isinstance(output.update, dict) else ()
            output = next((it for it in messages if getattr(it, "tool_call_id", None) == id), None)
        result = output.content if isinstance(output, ToolMessage) else output
        with suppress(StaleAttempt):
            emit_tool_result(self._turn, id, name, to_jsonable_python(result, fallback=repr))

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        call = self._calls.pop(run_id)
        if isinstance(error, Exception) and not isinstance(error, GraphBubbleUp):
            with suppress(StaleAttempt):
                emit_tool_result(self._turn, *call, f"The call failed with {type(error).__name__}: {error}")
