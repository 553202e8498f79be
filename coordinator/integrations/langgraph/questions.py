"""Interrupts as durable questions."""

import asyncio

from coordinator_storage.values import Json, dumps

from ... import InvalidInput, Turn
from ...schemas import check_against
from .._shared import Options, logger

_PER_CALL_KEYS = {"type", "tool_call_id", "name", "args", "description"}


async def ask_all(turn: Turn, options: Options, interrupts: list[Json]) -> dict[str, Json]:
    """Each is `[id, value, schema]`. Returns the answers by id, once all have come."""
    answers = await asyncio.gather(*(_ask(turn, options, value, schema) for _, value, schema in interrupts))
    return {it[0]: answer for it, answer in zip(interrupts, answers, strict=True)}


async def _ask(turn: Turn, options: Options, value: Json, schema: Json) -> Json:
    while True:
        answer = await turn.ask("interrupt", value, to=options.ask_to)
        try:
            answer = _as_decisions(value, schema, answer)
            if schema is not None:
                check_against(dumps(schema), dumps(answer), "the answer")
        except InvalidInput as error:  # The graph would fail on it.
            logger.warning("an interrupt of submission %r is asked again: %s", turn.submission_id, error)
        else:
            return answer


def _as_decisions(value: Json, schema: Json, answer: Json) -> Json:
    """LangChain's human-in-the-loop middleware takes decisions. Let a plain yes or no stand for those.

    Only its exact questions count: to a graph's own `if interrupt(...)`, a decision to reject is true.
    """
    if not isinstance(value, dict):
        return answer
    decision = {"type": "approve" if answer is True else "reject"}
    if answer and isinstance(answer, str):
        decision["message"] = answer
    if schema is not None and value.keys() == _PER_CALL_KEYS and value["type"] == "tool_approval":
        return answer if isinstance(answer, dict) else decision
    if value.keys() != {"action_requests", "review_configs"}:
        return answer
    allowed = [config["allowed_decisions"] for config in value["review_configs"]]
    decisions = answer.get("decisions") if isinstance(answer, dict) else [decision] * len(allowed)
    if not isinstance(decisions, list) or len(decisions) != len(allowed):
        raise InvalidInput(f"the answer needs a list of {len(allowed)} decisions")
    for each, types in zip(decisions, allowed, strict=True):
        if not isinstance(each, dict) or each.get("type") not in types:
            raise InvalidInput(f"the type of a decision must be one of {types}")
    return {"decisions": decisions}
