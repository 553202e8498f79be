"""What the contract suites share: how a case gets its store, and how it checks.

The checks raise instead of asserting, so a suite still fails under `python -O`.
"""

from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, Final, Generic, TypeVar

import trio

T = TypeVar("T")
StoreT = TypeVar("StoreT")
SuiteT = TypeVar("SuiteT", bound="Contract[Any]")

AWKWARD_TEXTS: Final = ("nul\x00inside", "50%_off%3A", "a:b:c", "naïve 会话 🦊", "'; DROP TABLE x; -- \\ \"")
"""Text that a backend must store, compare and return unchanged."""


class Contract(Generic[StoreT]):
    """A suite of cases, each of which runs on a new store in a trio run of its own."""

    def open_store(self) -> AbstractAsyncContextManager[StoreT]:
        """Return an async context manager that gives an empty store. Subclasses supply this."""
        raise NotImplementedError(f"{type(self).__name__} must define open_store(), to give an empty store")


def case(body: Callable[[SuiteT, Any], Coroutine[Any, Any, None]]) -> Callable[[SuiteT], None]:
    """Turn `async def test_x(self, store)` into a plain test method, which needs no pytest plugin."""

    async def run(suite: SuiteT) -> None:
        async with suite.open_store() as store:
            await body(suite, store)

    def test(self: SuiteT) -> None:
        trio.run(run, self)

    # With `functools.wraps`, pytest would take `store` for a fixture.
    test.__name__, test.__qualname__, test.__doc__ = body.__name__, body.__qualname__, body.__doc__
    return test


def expect(condition: object, promise: str) -> None:
    __tracebackhide__ = True
    if not condition:
        raise AssertionError(f"expected that {promise}")


def expect_equal(actual: object, expected: object) -> None:
    """`True`, `False` and `None` must be just that, not merely equal."""
    __tracebackhide__ = True
    if actual != expected or isinstance(actual, bool) != isinstance(expected, bool):
        raise AssertionError(f"expected {expected!r:.2000}\n but got {actual!r:.2000}")


def expect_fields(record: object, **expected: object) -> None:
    __tracebackhide__ = True
    expect(record is not None, f"there is a record with {expected!r:.2000}")
    expect_equal({name: getattr(record, name) for name in expected}, expected)


def present(value: T | None) -> T:
    """Return `value`, which must not be `None`."""
    __tracebackhide__ = True
    if value is None:
        raise AssertionError("expected a value, but got None")
    return value


async def race(*calls: Callable[[], Awaitable[T]]) -> list[T]:
    """Run the calls at once, and return their results in the order given."""
    results: dict[int, T] = {}

    async def run(index: int) -> None:
        results[index] = await calls[index]()

    async with trio.open_nursery() as nursery:
        for index in range(len(calls)):
            nursery.start_soon(run, index)
    return [results[index] for index in range(len(calls))]
