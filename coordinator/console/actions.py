"""What a person can do. Each goes through the hub, and says what it did.

What an action is done to is in its address, since a browser changes the line breaks in a form's fields.
"""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from coordinator_storage.errors import Conflict, InvalidInput, NotFound
from coordinator_storage.inspection.bounded.searching import read_tenant
from coordinator_storage.journal import Journal
from coordinator_storage.submissions.inputs import split_session_key
from coordinator_storage.values import Json, digest

from ..hub import Coordinator
from .fields import Fields, parse_json
from .wording import address, brief, counted, short_name

_ACTOR: dict[str, Json] = {"via": "console"}


class Act(NamedTuple):
    hub: Coordinator
    inspect: Callable[[Callable[[Journal], Awaitable[Any]]], Awaitable[Any]]
    query: Fields
    form: Fields


class Done(NamedTuple):
    text: str
    location: str | None = None
    """Where to go, if not to stay."""


class Action(NamedTuple):
    run: Callable[[Act], Awaitable[Done]]
    ask: Callable[[Fields], tuple[str, str]] | None = None
    """For one that destroys something: the question that must be confirmed first, and its consequences."""


async def _send(act: Act) -> Done:
    key = act.query.need("key")
    session = act.hub.session(*split_session_key(key))
    tenant = await act.inspect(lambda journal: read_tenant(journal, key))
    text, once = act.form.typed_text("message"), act.form.get("once")
    # Going back may bring up a form that was sent, and then another text in it is another message.
    receipt = await session.send(text, key=once and digest([once, text]), tenant=tenant, actor=_ACTOR)
    return Done(f"{'Already sent' if receipt.duplicate else 'Sent'} to {short_name(key)}")


def _ask_to_abort(query: Fields) -> tuple[str, str]:
    if (key := query.get("key")) is None:
        return "Abort this turn?", "Its handler is cancelled. What its steps have done stays done."
    return (
        f"Abort the work of {short_name(key)}?",
        "Its turn, its queued messages and its subagents are stopped. What their steps have done stays done.",
    )


async def _abort(act: Act) -> Done:
    if (key := act.query.get("key")) is None:
        if await act.hub.abort(act.query.need("id")):
            return Done("Asked the turn to stop")
        return Done("Nothing was aborted: it has settled, or has joined another turn")
    if ids := await act.hub.session(*split_session_key(key)).abort(key=act.form.get("once")):
        return Done(f"Asked {counted(len(ids), 'message')} to stop")
    return Done("It had no unsettled message. Any subagents were asked to stop")


def _ask_to_erase(query: Fields) -> tuple[str, str]:
    agent, id, _ = split_session_key(query.need("key"))
    return (
        f"Erase {agent}/{id}?",
        "Its work is aborted. All of its sessions are removed, with their history, subagents, mail and "
        "replies. This cannot be undone.",
    )


async def _erase(act: Act) -> Done:
    agent, id, _ = split_session_key(act.query.need("key"))
    await act.hub.erase(agent, id, key=act.form.get("once"))
    return Done(f"Erased {agent}/{id}", "sessions")


async def _retry(act: Act) -> Done:
    rerun = [parse_json(path, "a step to rerun") for path in act.form.all("rerun")]
    receipt = await act.hub.retry(act.query.need("id"), rerun=rerun)
    text = "It had been retried already" if receipt.duplicate else "Queued a retry, from its finished steps"
    return Done(text, None if act.query.get("stay") else address("turn", id=receipt.submission_id))


async def _answer(act: Act) -> Done:
    if (choice := act.form.get("choice")) is not None:
        value = parse_json(choice, "the choice")
    elif act.form.get("answer") is None:
        raise InvalidInput("the answer is empty")
    else:
        text = act.form.typed_text("answer")
        value = parse_json(text, "the answer") if act.form.get("json") else text
    if not await act.hub.answer(act.query.need("id"), value, actor=_ACTOR):
        raise Conflict("that question has closed, or has another answer, so yours was not used")
    return Done(f"Answered {brief(value, 80)}")


async def _on_dead_reply(act: Act, do: Callable[[str], Awaitable[object]]) -> None:
    try:
        await do(act.query.need("id"))
    except NotFound:
        raise NotFound(
            "there is no such dead reply; it may have been delivered again or dismissed already"
        ) from None


async def _redeliver(act: Act) -> Done:
    await _on_dead_reply(act, act.hub.outbox.retry)
    return Done("Queued it for delivery again")


def _ask_to_dismiss(_: Fields) -> tuple[str, str]:
    return "Dismiss this reply?", "It is deleted, and will never be delivered."


async def _dismiss(act: Act) -> Done:
    await _on_dead_reply(act, act.hub.outbox.dismiss)
    return Done("Dismissed it")


ACTIONS = {
    "send": Action(_send),
    "abort": Action(_abort, _ask_to_abort),
    "erase": Action(_erase, _ask_to_erase),
    "retry": Action(_retry),
    "answer": Action(_answer),
    "redeliver": Action(_redeliver),
    "dismiss": Action(_dismiss, _ask_to_dismiss),
}
