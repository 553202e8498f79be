"""Looking at a database from outside, in reads so short that a live owner never notices."""

from .inspector import Inspector

__all__ = ["Inspector"]
