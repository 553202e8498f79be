"""Noticing that a chat model's provider has refused a request."""

from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import ContextOverflowError, ModelInvalidRequestError

from .._refusals import is_refusal

REFUSALS = (ContextOverflowError, ModelInvalidRequestError)


class Refusals(BaseCallbackHandler):
    """A callback tells a model's error from that of any other client that a node uses."""

    run_inline = True
    ignore_chain = ignore_chat_model = True

    def __init__(self) -> None:
        self._unnamed: list[BaseException] = []

    def on_llm_error(self, error: BaseException, **_: Any) -> None:
        if is_refusal(error) and not isinstance(error, REFUSALS):
            self._unnamed.append(error)

    def to_record(self, error: BaseException) -> BaseException:
        """The graph's error, as one of `REFUSALS` if it is a refusal."""
        if error not in self._unnamed:
            return error
        refusal = ModelInvalidRequestError(f"{type(error).__name__}: {error}")
        refusal.__cause__ = error
        return refusal
