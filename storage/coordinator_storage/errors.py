"""Every error that the library raises on purpose, split by cause."""

import builtins
import reprlib
from collections.abc import Sequence
from typing import Any


class CoordinatorError(Exception):
    """The base of every error that the library raises on purpose."""


class InvalidInput(CoordinatorError, ValueError):
    """An argument is malformed or past a limit. Nothing was stored."""


class TooLarge(InvalidInput):
    """A value has too many bytes, or too many lists and dicts. Nothing was stored."""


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
    """It cannot be done yet, as when a session has unsettled work or is being erased. Try again later."""


class Locked(CoordinatorError):
    """Another process owns the database. Stop that one, wait with `lock_timeout`, or use `shared=True`."""


class Unavailable(CoordinatorError):
    """The database or its owner cannot be reached, or has failed.

    A write may or may not have happened, so repeat it with the same key.
    """


class Closed(CoordinatorError):
    """The coordinator or store has been closed."""


class IncompatibleDatabase(CoordinatorError):
    """The database is not ours, or has a newer format. It was left as it was."""


class StaleAttempt(CoordinatorError):
    """This attempt at the turn is over, so it may write nothing more."""


class StepFailed(CoordinatorError):
    """A step raised, timed out or returned what cannot be stored, in this attempt or an earlier one.

    `name` is the step's. `type` and `message` describe its exception, which you can test with `matches`.
    """

    _classes: Sequence[str] | None = None

    def __init__(self, name: str, type: str, message: str) -> None:
        super().__init__(name, type, message)
        self.name = name
        self.type = type
        self.message = message

    def matches(self, kind: builtins.type[BaseException] | tuple[builtins.type[BaseException], ...]) -> bool:
        """Say whether the step raised this class or a subclass, or a group that holds one.

        Classes are compared by their modules and names, so the answer is the same on replay. A failure that
        release 1.0 stored matches only the name of its own class, and `Exception`.
        """
        kinds = check_error_types(kind, "what a failure is matched with")
        if self._classes is None:  # Format 1 kept the name alone.
            return any(each.__name__ == self.type or issubclass(Exception, each) for each in kinds)
        return any(_full_name(each) in self._classes for each in kinds)

    def __str__(self) -> str:
        return f"step {self.name!r} failed with {self.type}: {self.message}"


def step_failed(name: str, type: str, message: str, classes: Sequence[str] | None = None) -> StepFailed:
    failure = StepFailed(name, type, message)
    failure._classes = classes
    return failure


def unwrapped(error: BaseException) -> BaseException:
    """See through any groups that hold one exception alone."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def first_leaf(error: BaseException) -> BaseException:
    """The first exception in any groups, whatever else they hold."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def classes_of(error: BaseException) -> list[str]:
    """What `StepFailed.matches` needs to know of an error."""
    inner = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    names = [_full_name(kind) for kind in type(error).__mro__[:-1]]
    return list(dict.fromkeys(names + [name for each in inner for name in classes_of(each)]))


def check_error_types(kinds: object, what: str) -> tuple[type[BaseException], ...]:
    listed: tuple[Any, ...] = kinds if isinstance(kinds, tuple) else (kinds,)
    for kind in listed:
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise InvalidInput(
                f"{what} must be an exception class or a tuple of them, not {reprlib.repr(kind)}"
            )
    return listed


class StepInterrupted(CoordinatorError):
    """A `once=True` step was cut short, so nobody knows whether it took effect."""


class ReplayMismatch(CoordinatorError):
    """A handler's recorded calls differ from those of its earlier attempt."""


class Deadlock(CoordinatorError):
    """A turn would wait for work that cannot start until that turn ends."""
