"""The completion contract, as one suite."""

from .dispatches import DispatchCases
from .recovery import RecoveryCases


class CompletionStoreContract(DispatchCases, RecoveryCases):
    """Subclass it under a name that starts with `Test`, and define `open_store`.

    That gives an empty `CompletionProvider`, such as `store.completions`.
    """
