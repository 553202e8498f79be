"""The framework's errors, carried through a step.

Fallbacks and hooks decide by an error's class and status, and `StepFailed` hides both. A replay must take
the branch that the first run took, so the first run too gets an error that was rebuilt from the record.
A record holds a key of the table below, and so never chooses a class of its own.
"""

from pydantic_ai import exceptions
from pydantic_ai.exceptions import FallbackExceptionGroup, ModelAPIError, ModelHTTPError

from coordinator_storage.values import Json

from ... import StepFailed
from .._refusals import Outage, verdict_on
from .messages import to_json

# In both tables, a subclass comes before its base.
_CATEGORIES: dict[str, type[ModelAPIError]] = {
    "rate limit": exceptions.ModelRateLimitError,
    "quota": exceptions.ModelQuotaExceededError,
    "overloaded": exceptions.ModelOverloadedError,
    "unavailable": exceptions.ModelUnavailableError,
    "server": exceptions.ModelServerError,
    "timeout": exceptions.ModelTimeoutError,
    "connection": exceptions.ModelConnectionError,
    "context window": exceptions.ModelContextWindowExceededError,
    "authentication": exceptions.ModelAuthenticationError,
    "not found": exceptions.ModelNotFoundError,
    "schema": exceptions.ModelSchemaTooComplexError,
    "rejected": exceptions.ModelRequestRejectedError,
    "deadline": exceptions.ModelRequestTimeout,
    "empty": exceptions.ModelEmptyResponseError,
    "invalid": exceptions.ModelInvalidResponseError,
}
_MADE_OF_A_MESSAGE = (
    exceptions.ContentFilterError,
    exceptions.OutputTokenLimitExceeded,
    exceptions.UnexpectedModelBehavior,
    exceptions.UsageLimitExceeded,
    exceptions.UserError,
)
_DETAILS = (
    "body", "provider_error_code", "provider_error_type", "retry_after", "in_stream",
    "phase", "timeout", "setting",
)  # fmt: skip


def dump(error: BaseException) -> Json:
    """The record of a provider's error, or of a fallback's group of them. For any other, `None`."""
    if isinstance(error, FallbackExceptionGroup):
        members = [dump(member) for member in error.exceptions]
        return {"members": members} if all(members) else None
    if not isinstance(error, ModelAPIError):
        return None
    return {
        "message": error.message,
        "model": error.model_name,
        "category": next((key for key, kind in _CATEGORIES.items() if isinstance(error, kind)), None),
        "status": error.status_code if isinstance(error, ModelHTTPError) else None,
        "details": {
            name: to_json(getattr(error, name), fallback=str) for name in _DETAILS if hasattr(error, name)
        },
    }


def load(record: Json) -> Exception:
    if "members" in record:
        members = [load(member) for member in record["members"]]
        return FallbackExceptionGroup(f"every model failed: {'; '.join(map(str, members))}", members)
    kind, details = _CATEGORIES.get(record["category"]), record["details"]
    error: ModelAPIError
    if record["status"] is None:
        error = Exception.__new__(kind or ModelAPIError)  # Their constructors differ.
        ModelAPIError.__init__(error, record["model"], record["message"])
    else:
        error = ModelHTTPError.for_category(
            kind,  # type: ignore[arg-type]  # It came with a status, so it is a category that can have one.
            status_code=record["status"],
            model_name=record["model"],
            body=details["body"],
        )
    vars(error).update({name: details[name] for name in _DETAILS if name in details})
    return error


def unmasked(failure: StepFailed) -> Exception | None:
    """The framework's own error behind a failure, if there is one."""
    return next((kind(failure.message) for kind in _MADE_OF_A_MESSAGE if failure.matches(kind)), None)


def is_outage(error: BaseException) -> bool:
    """Say whether the provider failed for a reason that is surely not the messages' fault."""
    if isinstance(error, FallbackExceptionGroup):
        return all(is_outage(member) for member in error.exceptions)
    if isinstance(error, StepFailed):
        return error.matches(Outage)
    if not isinstance(error, ModelAPIError):
        return False
    if (verdict := verdict_on(error)) is not None:
        return verdict is Outage
    return not isinstance(error, exceptions.ModelRequestRejectedError)
