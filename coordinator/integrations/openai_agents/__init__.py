"""An agent of the OpenAI Agents SDK, made durable. It needs the `openai-agents` extra."""

from .. import _shared

try:
    from .running import as_agent, run
except ModuleNotFoundError as error:
    raise _shared.missing_extra("openai-agents", error) from error

__all__ = ["as_agent", "run"]
