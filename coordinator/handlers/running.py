"""Running a handler in its task, and turning however it ends into a verdict."""

import logging
from collections.abc import Callable, Mapping
from functools import partial

from coordinator_storage.environment import Environment
from coordinator_storage.errors import InvalidInput
from coordinator_storage.loops import is_cancellation, on_trio
from coordinator_storage.submissions.ledger import Verdict
from coordinator_storage.submissions.records import Failure
from coordinator_storage.values import Json, clean_object, dumps, encode_result

from ..actors.engine import Engine
from ..actors.tasks import UNPROVOKED, current_caller, is_program_ending
from ..core.attempt import Attempt, Conclusion
from ..core.raised import describe, pass_on_interrupt
from ..hub import Coordinator
from .agent import Agent
from .recorder import Recorder
from .threads import Threads
from .turn import Turn

logger = logging.getLogger("coordinator.handlers")
engine_logger = logging.getLogger("coordinator")


class Handlers:
    def __init__(self, hub: Coordinator, agents: Mapping[str, Agent], environment: Environment) -> None:
        self._hub = hub
        self._agents = agents
        self._threads = Threads(environment)

    def start(self, engine: Engine, attempt: Attempt) -> None:
        agent = self._agents[attempt.input.agent]
        engine.tasks.start(agent.handler, partial(self._run, engine, attempt, agent))

    async def _run(
        self, engine: Engine, attempt: Attempt, agent: Agent, cancel: Callable[[], object]
    ) -> None:
        if attempt.has_ended:  # It was cancelled before its task began.
            return
        conclusion = None
        try:
            recorder = Recorder(engine, attempt)
            current_caller.set(recorder.root)
            attempt.begin(cancel, recorder.notice_interruption)
            try:
                recorder.check_ownership()
                value = await agent.handler(Turn(self._hub, self._threads, recorder))
                attempt.replay.check_finished(attempt.replay.root)
            except BaseException as error:  # Even SystemExit is only this turn's failure.
                if is_program_ending(error):
                    attempt.stop()
                    raise
                ending = _conclude_from_error(attempt, error)
            else:
                ending = _conclude(recorder, value)
            if recorder.close():
                await recorder.wait_for_calls()
            engine.environment.reached("attempt.ending")
            conclusion = ending
        except Exception:
            engine_logger.exception(
                "attempt %s at submission %r was lost", attempt.number, attempt.row.submission_id
            )
        finally:
            attempt.end(conclusion)
            if attempt.is_fenced:  # The engine may be waiting for it.
                engine.work.lessened.notify()


def _conclude_from_error(attempt: Attempt, error: BaseException) -> Conclusion | None:
    """Return `None` if the coordinator cut the handler short: then the reason for that decides."""
    if pass_on_interrupt(error) and not attempt.is_fenced:
        attempt.abandon()
    if attempt.is_yet_to_be_told:  # The turn ends for the reason that it was replayed for.
        attempt.tell()
    if attempt.cancel_reason is not None or attempt.is_fenced or (on_trio() and is_cancellation(error)):
        return None
    row = attempt.row
    logger.exception("the handler of submission %r in session %r raised", row.submission_id, row.session_key)
    cause = describe(RuntimeError(UNPROVOKED) if is_cancellation(error) else error)
    return Conclusion(Verdict("failed", None, Failure("raised", *cause)))


def _conclude(recorder: Recorder, value: Json) -> Conclusion:
    limits, state = recorder.engine.settings.limits, recorder.state
    try:
        result = None if value is None else encode_result(value, "the handler's result", limits)
        stored = dumps(clean_object(state.value, "turn.state", limits) or {}) if state.is_used else None
    except InvalidInput as error:
        return Conclusion(Verdict("failed", None, Failure("invalid", *describe(error))))
    return Conclusion(Verdict("completed", None if result == "null" else result), stored)
