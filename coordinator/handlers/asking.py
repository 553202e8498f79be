"""`turn.ask`: putting a question to somebody, and getting the answer as a type."""

import logging
from collections.abc import Awaitable

from coordinator_storage.codec import to_json
from coordinator_storage.errors import InvalidInput
from coordinator_storage.journal import Transaction
from coordinator_storage.submissions.inputs import route_from_json
from coordinator_storage.submissions.records import Route
from coordinator_storage.turns.calls import CallRow, question_of
from coordinator_storage.values import ABSENT, Json, clean_json, dumps, loads_optional

from ..core.frames import Call
from ..features.outbox.outbox import Outbox
from ..features.questions import Questions
from ..features.subagents.dispatching import root_route_of
from ..schemas import check_against
from ..typed import Typed
from .recorder import Recorder
from .steps import check_duration

logger = logging.getLogger("coordinator")


class Asking:
    """Thousands may wait for days, so it has slots, and no closure or frame that it can spare."""

    __slots__ = ("_data", "_recorder", "_schema", "_seconds", "_to", "_typed")

    def __init__(
        self, recorder: Recorder, data: Json, timeout: float | None, to: Route | None, returns: object
    ) -> None:
        settings = recorder.engine.settings
        self._recorder = recorder
        self._data = clean_json(data, "the question", settings.limits)
        self._seconds = (
            None if timeout is None else max(check_duration(timeout, "timeout", recorder.attempt), 0)
        )
        self._to = None if to is None else settings.route(to)
        self._typed = None if returns is None else Typed(returns)
        self._schema = None if self._typed is None else self._typed.schema()

    def ask(self, name: str) -> Awaitable[CallRow]:
        return self._recorder.run("ask", name, self._data, self._perform)

    def answer_in(self, record: CallRow) -> Json:
        """Returns `ABSENT` if the question must be asked again."""
        if self._typed is None:
            return loads_optional(record.result)
        try:
            return self._typed.decode(record.result or "null", "its answer")
        except InvalidInput:  # Only the schema had judged it, or a deploy has changed the type.
            logger.warning(
                "question %s of submission %r has an answer that its type refuses, and is asked again",
                record.in_words,
                record.submission_id,
            )
            return ABSENT

    def _perform(self, call: Call) -> Awaitable[None]:
        if self._typed is None and call.row.answer_schema is None:
            return self._recorder.wait(call, self._seconds, self._open)
        return self._wait_and_judge(call)

    async def _wait_and_judge(self, call: Call) -> None:
        with self._recorder.engine.feature(Questions).expecting(call.row.call_id, self._check):
            await self._recorder.wait(call, self._seconds, self._open)

    def _open(self, tx: Transaction, wait: CallRow) -> None:
        engine, to = self._recorder.engine, self._to
        users = (stored := root_route_of(self._recorder.attempt)) and route_from_json(stored)
        wait.data, wait.answer_schema, wait.sequence = (
            dumps(self._data),
            self._schema,
            engine.sequence.next(tx),
        )
        if to is not None and to != users:
            wait.route = dumps([to.sink, to.target])
        if route := to or users:
            question = to_json(question_of(wait))
            del question["is_for_user"]  # Its route says so.
            engine.feature(Outbox).send_for(tx, self._recorder.attempt, wait, route, "question", question)

    def _check(self, answer: str, what: str) -> None:
        if self._typed is not None and self._schema is not None:
            check_against(self._schema, answer, what)  # So that a restart refuses nothing more.
            self._typed.decode(answer, what)
