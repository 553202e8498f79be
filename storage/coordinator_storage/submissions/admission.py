"""The one algorithm of admission, for any store that keeps rows."""

import inspect
from collections.abc import Awaitable, Generator, Mapping
from typing import Any, Generic, Literal, Protocol, TypeVar

import attrs

from ..values import dumps, json_deep_equal, loads
from .inputs import input_to_json, submission_store_session_id
from .records import DispatchReceipt, Kind, SubmissionInput

S = TypeVar("S")
S_co = TypeVar("S_co", covariant=True)


@attrs.frozen(kw_only=True, slots=False)
class DispatchAdmission(Generic[S]):
    """How an admission went. `kind` says which other field, if any, is set."""

    kind: Literal["submission", "retained_receipt", "conflict"]
    submission: S | None = None
    receipt: DispatchReceipt | None = None


@attrs.frozen(kw_only=True, slots=False)
class InsertRow:
    """What `insert_if_absent` must store. `payload` is the whole input, as JSON text."""

    submission_id: str
    store_session_id: str
    kind: Kind
    payload: str
    accepted_at: int


class AdmissionBackend(Protocol[S_co]):
    """Callbacks inside the caller's transaction. The first three may be plain or async.

    A row is an object or a mapping with `kind` and `payload`, the latter as text or already parsed.
    """

    def get_dispatch_receipt(self, submission_id: str, /) -> Any:
        """Return the `DispatchReceipt` that a deleted session left for this id, or `None`."""

    def insert_if_absent(self, row: InsertRow, /) -> Any:
        """Store the row, unless one has its submission id."""

    def get_existing(self, submission_id: str, /) -> Any:
        """Return the row with this id, which may be the one just inserted."""

    def parse_submission(self, row: Any, /) -> S_co:
        """Turn a row from `get_existing` into whatever the admission should hold."""


_Steps = Generator[Any, Any, DispatchAdmission[S]]


def _steps(input: SubmissionInput, backend: AdmissionBackend[S]) -> _Steps[S]:
    """Yields each callback's answer, and is sent it back, awaited if it had to be."""
    if input.kind == "dispatch":
        receipt = yield backend.get_dispatch_receipt(input.submission_id)
        if receipt is not None:
            return DispatchAdmission(kind="retained_receipt", receipt=receipt)
    value = input_to_json(input)
    payload = dumps(value)
    yield backend.insert_if_absent(
        InsertRow(
            submission_id=input.submission_id,
            store_session_id=submission_store_session_id(input),
            kind=input.kind,
            payload=payload,
            accepted_at=input.accepted_at,
        )
    )
    row = yield backend.get_existing(input.submission_id)
    if row is None:
        raise RuntimeError(f"the backend has no row for {input.submission_id!r} right after inserting it")
    kind, stored = _field(row, "kind"), _field(row, "payload")
    if kind != input.kind or not (stored == payload or _is_same_json(stored, value)):
        return DispatchAdmission(kind="conflict")
    return DispatchAdmission(kind="submission", submission=backend.parse_submission(row))


def _field(row: Any, name: str) -> Any:
    return getattr(row, name, None) or (row.get(name) if isinstance(row, Mapping) else None)


def _is_same_json(stored: Any, value: Any) -> bool:
    try:
        return json_deep_equal(loads(stored) if isinstance(stored, str) else stored, value)
    except (ValueError, RecursionError):
        return False


def admit_submission_with_backend(
    input: SubmissionInput, backend: AdmissionBackend[S]
) -> DispatchAdmission[S] | Awaitable[DispatchAdmission[S]]:
    """Look for a retained receipt, insert unless present, read back, and compare.

    The result is plain if every callback's was, and otherwise must be awaited.
    """
    steps = _steps(input, backend)
    try:
        answer = next(steps)
        while not hasattr(answer, "__await__"):
            answer = steps.send(answer)
    except StopIteration as finished:
        admission: DispatchAdmission[S] = finished.value
        return admission
    return _finish(steps, answer)


async def _finish(steps: _Steps[S], answer: Any) -> DispatchAdmission[S]:
    try:
        while True:
            answer = steps.send(await answer if inspect.isawaitable(answer) else answer)
    except StopIteration as finished:
        admission: DispatchAdmission[S] = finished.value
        return admission
