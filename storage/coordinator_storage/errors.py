"""Every error that the library raises on purpose, split by cause."""

from typing import Any


class CoordinatorError(Exception):
    """The base of all errors below."""


class InvalidInput(CoordinatorError, ValueError):
    """An argument is malformed or past a limit. Nothing was stored."""


class TooLarge(InvalidInput):
    """A value is past its limit in bytes."""


class UnknownAgent(CoordinatorError):
    """No agent of that name was given to `open_coordinator`."""


class NotFound(CoordinatorError):
    """The thing named does not exist, or belongs to another tenant."""


class Conflict(CoordinatorError):
    """The request contradicts what is stored. For a reused key, `receipt` is the first receipt."""

    def __init__(self, message: str, *, receipt: Any = None) -> None:
        super().__init__(message)
        self.receipt = receipt


class Overloaded(CoordinatorError):
    """The session's backlog is full. Nothing was stored."""


class Busy(CoordinatorError):
    """The session has unsettled work."""


class Locked(CoordinatorError):
    """Another owner holds the database."""


class Unavailable(CoordinatorError):
    """The journal is failing. A write may or may not have happened: retry it with the same key."""


class Closed(CoordinatorError):
    """The coordinator or store has been closed."""


class IncompatibleDatabase(CoordinatorError):
    """The database is not ours, or has a newer format. It was left as it was."""


class StaleAttempt(CoordinatorError):
    """This attempt at the turn is over, so it may write nothing more."""


class StepFailed(CoordinatorError):
    """A step raised or timed out, in this attempt or an earlier one."""

    def __init__(self, name: str, type: str, message: str) -> None:
        super().__init__(name, type, message)
        self.name = name
        self.type = type
        self.message = message

    def __str__(self) -> str:
        return f"step {self.name!r} failed with {self.type}: {self.message}"


class StepInterrupted(CoordinatorError):
    """A `once=True` step was cut short, so nobody knows whether it took effect."""


class ReplayMismatch(CoordinatorError):
    """A handler's recorded calls differ from those of its earlier attempt."""


class Deadlock(CoordinatorError):
    """A turn would wait for work that cannot start until that turn ends."""
