"""Telling a provider's refusal of a request from its outage.

The memory keeps a message that met an outage. It drops a refused one, which would fail later turns too.

A failed step records only its error's classes and text, and clients give one class to statuses of both
kinds. So where the class would mislead a replay, the step fails with one that does not.
"""

BAD_REQUEST_STATUSES = (400, 413, 415, 422)
NETWORK_ERRORS = (ConnectionError, TimeoutError)
"""What a host's own model raises, where a provider's client has classes of its own."""

_STATUS_OF_CODE = {
    "context_length_exceeded": 400,
    "invalid_request_error": 400,
    "insufficient_quota": 429,
    "rate_limit_exceeded": 429,
    "server_error": 500,
    "server_is_overloaded": 503,
    "service_unavailable_error": 503,
}


def is_refusal(error: object) -> bool:
    return _status_of(error) in BAD_REQUEST_STATUSES


def is_outage(error: object) -> bool:
    """An error that names no cause that we know is neither this nor a refusal."""
    return _status_of(error) not in (None, *BAD_REQUEST_STATUSES)


def _status_of(error: object) -> int | None:
    """An error in a stream has no status, but a code or a type. Some gateways give a status as the code."""
    for field in "status_code", "code", "type":
        word = str(getattr(error, field, None))
        if word in _STATUS_OF_CODE:
            return _STATUS_OF_CODE[word]
        if len(word) == 3 and word.isdecimal():
            return int(word)
    return None
