"""Noticing that a chat model's provider has refused a request."""

from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import ContextOverflowError, ModelInvalidRequestError

from coordinator_storage.errors import first_leaf

from .._refusals import Refusal, verdict_on

REFUSALS = (ContextOverflowError, ModelInvalidRequestError, Refusal)


class Refusals(BaseCallbackHandler):
    """A callback tells a model's error from that of any other client that a node uses."""

    run_inline = True
    ignore_chain = ignore_chat_model = True

    def __init__(self) -> None:
        self._seen: list[BaseException] = []

    def on_llm_error(self, error: BaseException, **_: Any) -> None:
        if isinstance(error, REFUSALS) or verdict_on(error) is Refusal:
            self._seen.append(error)

    def marked(self, error: BaseException) -> BaseException:
        """The graph's error, in a `Refusal` if it is one, or if a node has wrapped one in it."""
        leaf = first_leaf(error)
        if isinstance(error, Exception) and (leaf in self._seen or leaf.__cause__ in self._seen):
            return Refusal("the provider refused a request", [error])
        return error
