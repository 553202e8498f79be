"""Telling a provider's refusal of a request from its outage.

The memory keeps a message that met an outage. It drops a refused one, which would fail later turns too.

A replay must decide alike, but a failed step records only its error's classes and text, and clients give one
class to statuses of both kinds. So the step raises the error inside a group whose class is the verdict. A
group of one is recorded with its member's type and text, and `StepFailed.matches` finds the classes of both.
The groups' full names are stored, so they must not move.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from .. import CoordinatorError, StepFailed

_BAD_REQUEST_STATUSES = (400, 413, 415, 422)
_REFUSAL_CODES = re.compile("content_filter|context_length|image|invalid|policy")
_OUTAGE_CODES = re.compile("overloaded|quota|rate_limit|server_error|timeout|unavailable")
_NETWORK_ERRORS = {"APIConnectionError", "ConnectionError", "TimeoutError", "TransportError", "gaierror"}
"""By name, since each provider's client and each fork of httpx has classes of its own."""


class Refusal(ExceptionGroup[Exception]):
    pass


class Outage(ExceptionGroup[Exception]):
    pass


def verdict_on(error: BaseException) -> type[Refusal | Outage] | None:
    """For the error of a model's request. It is `None` if the error shows no cause that we know."""
    if isinstance(error, CoordinatorError):
        return None
    for sign in _signs_in(error):
        if re.fullmatch(r"[45]\d\d", sign):  # Some gateways give a status as the code.
            return Refusal if int(sign) in _BAD_REQUEST_STATUSES else Outage
        if _REFUSAL_CODES.search(sign):
            return Refusal
        if _OUTAGE_CODES.search(sign):
            return Outage
    return Outage if any(kind.__name__ in _NETWORK_ERRORS for kind in type(error).__mro__) else None


def mark_if_outage(error: Exception) -> None:
    """In a request's step, raise it in an `Outage` if it is one."""
    if verdict_on(error) is Outage:
        raise Outage("the provider could not answer", [error]) from None


@contextmanager
def unmarking() -> Iterator[None]:
    """Around such a step, so that the cause of its failure is the provider's own error."""
    try:
        yield
    except StepFailed as failure:
        if isinstance(failure.__cause__, Refusal | Outage):
            failure.__cause__ = failure.__cause__.exceptions[0]
        raise


def _signs_in(error: BaseException) -> list[str]:
    """The surest first. An error in a stream has no status, and frameworks may keep its code only as text."""
    fields = "status_code", "code", "provider_error_code", "type", "provider_error_type"
    try:
        in_text = re.search(r"\bcode='?(\w+)|^(\w+): ", str(error))
        return [
            str(getattr(getattr(error, "response", None), "status_code", "")),
            *(str(getattr(error, field, "")) for field in fields),
            (in_text[1] or in_text[2]) if in_text else "",
        ]
    except Exception:  # It would be recorded in place of the error that could not be read.
        return []
