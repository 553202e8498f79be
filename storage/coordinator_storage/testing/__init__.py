"""Contract suites that anyone can run on a backend. They need pytest, and no plugin."""

from .completions import CompletionStoreContract
from .directory import DirectoryStoreContract
from .submissions import SubmissionStoreContract

__all__ = ["CompletionStoreContract", "DirectoryStoreContract", "SubmissionStoreContract"]
