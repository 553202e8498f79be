"""The submission contract, as one suite."""

from .admission import AdmissionCases
from .attempts import AttemptCases
from .endings import EndingCases
from .joins import JoinCases


class SubmissionStoreContract(AdmissionCases, AttemptCases, EndingCases, JoinCases):
    """Subclass it under a name that starts with `Test`, and define `open_store`.

    That gives an empty object with the methods of `SubmissionStore`, such as `store.submissions`.
    """
