"""A `once` mark or a rate, for the work of a step that cannot have that option itself.

A tool's step cannot be `once`: parallel calls share its name, and may come to it in another order on replay.
A request's step cannot pause a rate: it would have to fail with `RetryAfter`, and fallbacks and retry
policies go by the provider's own error.

So the work runs in an inner step that has the option. That step leaves the result to the outer one to
store. If a crash comes between the two, the work counts as cut short.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

from coordinator_storage.errors import first_leaf

from .. import InvalidInput, RetryAfter, StepFailed, StepInterrupted, Turn
from ._shared import INTERRUPTED, no_stand_in

T = TypeVar("T")

Kinds: TypeAlias = type[Exception] | tuple[type[Exception], ...]

REQUEST = "model request"
_RAN = "ran"
"""What an inner step stores. Any other value is a unit test's stand-in."""
_PAUSE_SECONDS = 1.0
"""For a provider that does not say how long to wait."""


async def at_most_once(
    turn: Turn, tool: str, call: Callable[[], Awaitable[T]], timeouts: Kinds = ()
) -> T | str:
    """The tool's result, or what to tell the model. A call that raises `timeouts` may have taken effect."""

    def as_timeout(error: Exception) -> Exception | None:
        return TimeoutError(str(error)) if isinstance(error, timeouts) else None

    results = await _in_a_step(turn, f"once {tool}", call, as_timeout, once=True)
    return results[0] if results else INTERRUPTED


async def within_rate(
    turn: Turn, rate: str | None, request: Callable[[], Awaitable[T]], limits: Kinds = ()
) -> T:
    """`limits` is as for `pause_for`."""
    if rate is None:
        return await request()
    responses: list[T] = []
    while not responses:  # Each earlier attempt may have left a step.
        responses = await _in_a_step(turn, REQUEST, request, lambda it: pause_for(it, limits), rate=rate)
    return responses[0]


def pause_for(error: BaseException, limits: Kinds) -> RetryAfter | None:
    """If a provider has refused a request as one too many: with status 429, or as one of `limits`."""
    error = first_leaf(error)  # A group is of fallbacks, and the rate is the first model's.
    if not (isinstance(error, limits) or getattr(error, "status_code", None) == 429):
        return None
    headers = getattr(getattr(error, "response", None), "headers", {})
    asked: list[tuple[Any, int]] = [
        (getattr(error, "retry_after", None), 1),
        (headers.get("retry-after-ms"), 1000),
        (headers.get("retry-after"), 1),
    ]
    for amount, per_second in asked:
        with suppress(TypeError, ValueError, InvalidInput):
            return RetryAfter(float(amount) / per_second)
    return RetryAfter(_PAUSE_SECONDS)


async def _in_a_step(
    turn: Turn,
    name: str,
    work: Callable[[], Awaitable[T]],
    recorded_as: Callable[[Exception], Exception | None],
    **options: Any,
) -> list[T]:
    """Return the work's result in a list, or raise its error. It is empty if the step was replayed."""
    results: list[T] = []
    errors: list[Exception] = []
    has_begun = False

    async def perform() -> str:
        nonlocal has_begun
        has_begun = True
        try:
            results.append(await work())
        except Exception as error:
            errors.append(error)
            if (other := recorded_as(error)) is None:
                raise
            raise other from error
        return _RAN

    try:
        if await turn.step(name, perform, **options) != _RAN:
            raise InvalidInput(no_stand_in(name))
    except (StepFailed, StepInterrupted):
        # The work raised a `CancelledError` of its own. For a `once` tool, that is an interruption.
        if has_begun and not errors and "once" not in options:
            raise
    if errors:
        raise errors[0]
    return results
