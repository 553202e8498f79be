"""A pydantic-ai agent, made durable. It needs the `pydantic-ai` extra."""

from .. import _shared

try:
    from .running import as_agent, run
except ModuleNotFoundError as error:
    raise _shared.missing_extra("pydantic-ai", error) from error

__all__ = ["as_agent", "run"]
