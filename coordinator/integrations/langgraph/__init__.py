"""A LangGraph graph, made durable. It needs the `langgraph` extra."""

from .. import _shared

try:
    from .running import as_agent, run
except ModuleNotFoundError as error:
    raise _shared.missing_extra("langgraph", error) from error

__all__ = ["as_agent", "run"]
