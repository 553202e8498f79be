"""Questions: listing them, checking an answer's type, and answering by id or as a session's user."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from coordinator_storage.completions.plans import among_descendants, place_of
from coordinator_storage.errors import NotFound
from coordinator_storage.journal import Transaction
from coordinator_storage.sessions.tables import SESSIONS
from coordinator_storage.turns.calls import (
    ANSWER_KEYS,
    CALLS,
    AnswerKeyRow,
    CallRow,
    Question,
    key_of,
    question_of,
    waiting,
)
from coordinator_storage.values import Json, Limits, clean_object, dumps, encode_json, json_deep_equal, loads

from ..actors.engine import Engine, Feature
from ..core.attempt import Attempt
from ..core.commands import Reading, get
from ..core.session import SessionState
from ..schemas import check_against

Check: TypeAlias = Callable[[str, str], None]
"""Given an answer's JSON and the words for it, raises `InvalidInput` if it does not fit."""


class Answer(NamedTuple):
    value: str
    actor: str | None


def encode_answer(value: Json, actor: Json, limits: Limits) -> Answer:
    text = encode_json(value, "the answer", limits)
    return Answer(text, None if actor is None else dumps(clean_object(actor, "actor", limits)))


class Questions(Feature):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._journal = engine.journal
        self._checks: dict[str, Check] = {}

    async def list_open(self, session_key: str | None) -> list[CallRow]:
        """Oldest first: all, or those of one session and its subagents."""
        queries = [waiting(session_key)]
        if session_key is not None and (session := await self._journal.get(SESSIONS, session_key)):
            agents = self._engine.settings.agents
            queries += [among_descendants(waiting(), place_of(session), agent) for agent in agents]
        waits = [wait for query in queries for wait in await self._journal.select_all(query)]
        asked = (wait for wait in waits if wait.kind == "ask")
        return sorted(asked, key=lambda wait: (wait.sequence or 0, wait.created_at))

    # Types

    @contextmanager
    def expecting(self, question_id: str, check: Check) -> Iterator[None]:
        """A handler that waits judges the answer: the stored schema knows no validator, and no deploy."""
        self._checks[question_id] = check
        try:
            yield
        finally:
            if self._checks.get(question_id) is check:
                del self._checks[question_id]

    def _check(self, question: CallRow, value: str) -> None:
        what = f"the answer to {question.name!r}"
        if question.status != "waiting":
            return
        if check := self._checks.get(question.call_id):
            check(value, what)
        elif question.answer_schema is not None:
            check_against(question.answer_schema, value, what)

    # Answering

    async def answer(self, question_id: str, answer: Answer) -> bool:
        question = await self._journal.get(CALLS, *key_of(question_id))
        if question is None or question.kind != "ask":
            await self._journal.flush()
            raise _unknown(question_id)
        self._check(question, answer.value)
        return await self._engine.call(question.session_key, _answer, question_id, answer)

    async def answer_oldest(self, session_key: str, key: str | None, answer: Answer) -> Question | None:
        """The question may be a subagent's, so its actor writes the key, in the commit of the answer."""
        while True:
            own = [it for it in await self.list_open(session_key) if it.route is None]
            # Read last, or a repeat that races its first use could be checked against the next question.
            used = None if key is None else await self._journal.get(ANSWER_KEYS, session_key, key)
            if used is None:
                claim = AnswerKeyRow(session_key, key or "", 0)
                if own:
                    self._check(own[0], answer.value)
                    claim.question_id, claim.asked_in = own[0].call_id, own[0].session_key
                asked_in = claim.asked_in or session_key
                used = await self._engine.call(asked_in, _answer_once, claim, answer)
                if used is claim:
                    return question_of(own[0]) if own else None
            if used is not None:
                return await self._answered_with(used)

    async def _answered_with(self, used: AnswerKeyRow) -> Question | None:
        id = used.question_id
        row = None if id is None else await self._journal.get(CALLS, *key_of(id))
        await self._journal.flush()
        if row is not None or id is None:
            return None if row is None else question_of(row)
        # Its turn has been deleted, and its text with it.
        submission_id, asked_in = key_of(id)[0], used.asked_in or ""
        return Question(id=id, submission_id=submission_id, session_key=asked_in, data=None, expires_at=None)


def _close(session: SessionState, tx: Transaction, wait: CallRow, answer: Answer) -> bool:
    """Say whether the answer came in time."""
    session.shared.timers.catch_up()
    seconds_left = session.shared.timers.seconds_left(wait.call_id)
    if seconds_left is not None and seconds_left <= 0:
        session.end_wait(tx, wait, "expired")
        return False
    wait.actor = answer.actor
    session.end_wait(tx, wait, "done", answer.value)
    return True


def _answer(session: SessionState, tx: Transaction, question_id: str, answer: Answer) -> Reading[bool]:
    if wait := session.waits.get(question_id):
        return _close(session, tx, wait, answer)
    record = yield from get(CALLS, *key_of(question_id))
    if record is None:
        raise _unknown(question_id)
    return record.result is not None and json_deep_equal(loads(record.result), loads(answer.value))


def _answer_once(
    session: SessionState, tx: Transaction, claim: AnswerKeyRow, answer: Answer
) -> Reading[AnswerKeyRow | None]:
    """Return the key's earlier use, or else `claim`, or `None` if its question has closed meanwhile."""
    if claim.key and (earlier := (yield from get(ANSWER_KEYS, claim.session_key, claim.key))):
        return earlier
    if claim.question_id is not None:
        wait = session.waits.get(claim.question_id)
        if wait is None or not _close(session, tx, wait, answer):
            return None
    if claim.key:
        claim.accepted_at = tx.now
        tx.put(ANSWER_KEYS, claim)
    return claim


def replace_question(session: SessionState, tx: Transaction, attempt: Attempt, call_id: str) -> Reading[None]:
    """Set aside a question that the handler no longer asks, so that its answer answers no other."""
    attempt.note_write(tx)
    if wait := session.waits.get(call_id):
        session.end_wait(tx, wait, "replaced")
    elif record := (yield from get(CALLS, *key_of(call_id))):
        record.status = "replaced"
        tx.put(CALLS, record)


def _unknown(question_id: str) -> NotFound:
    return NotFound(f"there is no question {question_id!r:.100}; hub.questions() lists the open ones")
