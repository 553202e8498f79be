"""The same coordinator for an asyncio program. Every other name is imported from `coordinator`."""

from .opening import open_coordinator

__all__ = ["open_coordinator"]
