"""The commands that change something. Only the owner writes, so each is one call of a client.

A short name is looked up in the database, as the reading commands do. Behind an HTTP URL there is none to
read, so there an id is given whole.
"""

import json
import os
import sys
from collections.abc import Callable, Collection
from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple

import click
import trio

from coordinator_storage import CoordinatorError, NotFound, Unavailable, open_store
from coordinator_storage.codec import to_json
from coordinator_storage.inspection.naming import Sort, guess, name_instance

from .. import Receipt
from .terminal import Report, inert, print_line

if TYPE_CHECKING:
    from ..sync import Coordinator, Session

TOKEN_VARIABLE = "COORDINATOR_TOKEN"

_COUNTED_SESSIONS = 1000


class _Owner(NamedTuple):
    hub: "Coordinator"
    database: str
    namespace: str | None
    is_at_server: bool

    def resolve(self, name: str, among: Collection[Sort], *, must_exist: bool = True) -> Report:
        async def look_up() -> Report:
            async with open_store(self.database, read_only=True, namespace=self.namespace) as store:
                return await store.inspector.resolve(name, among=among, must_exist=must_exist)

        return guess(name, among) if self.is_at_server else trio.run(look_up)

    def session(self, found: Report) -> "Session":
        return self.hub.session(**found["session"])


class _Done(NamedTuple):
    report: object
    text: str
    has_succeeded: bool = True


def _acting(command: Callable[..., _Done]) -> click.Command:
    """Make a command of `def command(owner, ...)`."""

    @click.command()
    @click.argument("database")
    @click.option("--namespace", metavar="NAME", help="The namespace, if DATABASE is a postgresql:// URL.")
    @click.option(
        "--timeout",
        type=click.FloatRange(min=0, min_open=True),
        default=3.0,
        show_default=True,
        metavar="SECONDS",
        help="How long to try to reach the owner.",
    )
    @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    @wraps(command)
    def invoke(database: str, namespace: str | None, timeout: float, as_json: bool, **options: Any) -> None:
        try:
            from ..client.finding import is_server_url
            from ..sync import connect
        except ModuleNotFoundError as error:
            raise click.ClickException(str(error)) from None
        token = os.environ.get(TOKEN_VARIABLE) or None
        try:
            with connect(database, timeout=timeout, token=token, namespace=namespace) as hub:
                done = command(_Owner(hub, database, namespace, is_server_url(database)), **options)
        except CoordinatorError as error:
            raise click.ClickException(
                inert(error).replace("pass token=", f"set ${TOKEN_VARIABLE}")
            ) from None
        if as_json:
            click.echo(json.dumps(to_json(done.report), indent=2))
        else:
            for line in done.text.splitlines():
                print_line(line)
        click.get_current_context().exit(0 if done.has_succeeded else 1)

    return invoke


def _json(_context: click.Context, _parameter: click.Parameter, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        advice = """to approve or deny, write true or false; a string needs its quotes: '"blue"'"""
        raise click.BadParameter(f"it is not JSON ({error}); {advice}") from None


_key = click.option("--key", help="With the same key, doing this again changes nothing.")
_actor = click.option("--actor", metavar="JSON", callback=_json, help="Who is doing this, as an object.")
_wait = click.option("--wait", is_flag=True, help="Wait for the turn, and print its result.")


def _receipt_or_result(owner: _Owner, receipt: Receipt, wait: bool) -> _Done:
    if not wait:
        return _Done(
            receipt, f"{'Already queued' if receipt.duplicate else 'Queued'} as {receipt.submission_id}."
        )
    try:
        settlement = owner.hub.wait(id := receipt.submission_id)
    except Unavailable as error:
        raise Unavailable(f"the message is queued as {id}, and will run, but {error}") from None
    if settlement.error is not None:
        text = f"The turn {'was aborted' if settlement.outcome == 'aborted' else 'failed'}"
        return _Done(settlement, f"{text}: {settlement.error.type}: {settlement.error.message}", False)
    result = settlement.result
    return _Done(settlement, result if isinstance(result, str) else json.dumps(result, ensure_ascii=False))


@_acting
@click.argument("session")
@click.argument("message")
@_key
@click.option("--tenant", help="The session's tenant, if it has one.")
@_actor
@_wait
def send(owner: _Owner, session: str, message: str, wait: bool, **options: Any) -> _Done:
    """Send MESSAGE to SESSION, such as chat/alice. With - it is read from standard input."""
    found = owner.resolve(session, ["session"], must_exist=False)
    if message == "-":
        try:
            message = sys.stdin.buffer.read().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise click.ClickException(f"standard input is not UTF-8, at byte {error.start}") from None
    return _receipt_or_result(owner, owner.session(found).send(message, **options), wait)


@_acting
@click.argument("question_id")
@click.argument("value", metavar="JSON", callback=_json)
@_actor
def answer(owner: _Owner, question_id: str, value: Any, actor: Any) -> _Done:
    """Answer an open question with a JSON value, such as true."""
    if owner.hub.answer(owner.resolve(question_id, ["question"])["id"], value, actor=actor):
        return _Done({"accepted": True}, "Answered.")
    text = "The question is closed: it has another answer, or it expired or was withdrawn."
    return _Done({"accepted": False}, text, False)


answer.context_settings["ignore_unknown_options"] = True  # A negative number looks like one.


@_acting
@click.argument("id")
def abort(owner: _Owner, id: str) -> _Done:
    """Stop a submission, or all unsettled work of a session such as chat/alice."""
    found = owner.resolve(id, ["session", "submission"])
    if found["type"] == "session":
        ids = owner.session(found).abort()
        nothing = "Nothing to abort: the session has no unsettled work."
    else:
        ids = [found["id"]] if owner.hub.abort(found["id"]) else []
        nothing = "Nothing to abort: it has settled, or has joined another turn."
    return _Done({"submission_ids": ids}, "\n".join(f"Aborting {id}." for id in ids) or nothing)


@_acting
@click.argument("id")
@click.option("--rerun", multiple=True, metavar="STEP", help="Run this interrupted once=True step again.")
@_wait
def retry(owner: _Owner, id: str, rerun: tuple[str, ...], wait: bool) -> _Done:
    """Queue a failed or aborted submission again, or a dead item of the outbox."""
    found = owner.resolve(id, ["submission", "item"])
    if found["type"] != "item":
        try:
            return _receipt_or_result(owner, owner.hub.retry(found["id"], rerun=rerun), wait)
        except NotFound:
            if found["type"] is not None or not any(item.id == id for item in owner.hub.outbox.dead()):
                raise
    owner.hub.outbox.retry(found["id"])
    return _Done({"item_id": found["id"]}, f"Item {found['id']} will be delivered again.")


@_acting
@click.argument("id")
def dismiss(owner: _Owner, id: str) -> _Done:
    """Delete a dead item of the outbox."""
    owner.hub.outbox.dismiss(id := owner.resolve(id, ["item"])["id"])
    return _Done({"item_id": id}, f"Item {id} is dismissed.")


@_acting
@click.argument("person", metavar="AGENT/ID")
@click.argument("id", required=False, metavar="")
@click.option("--yes", is_flag=True, help="Do not ask first.")
def erase(owner: _Owner, person: str, id: str | None, yes: bool) -> _Done:
    """Forget a person, such as chat/alice: all of their sessions, and all that those hold.

    If the agent's name has a slash, give the name and the id as two arguments.
    """
    agent, id, prefix = name_instance(person, id)
    if not (agent and id):
        raise click.UsageError("name the agent and the id, like chat/alice")
    page = owner.hub.sessions(agent=agent, after=prefix, limit=_COUNTED_SESSIONS)
    count = sum(info.id == id for info in page)
    person_id, _, name = id.rpartition("/")
    if not count and person_id and name and owner.hub.session(agent, person_id, name).history(limit=1):
        raise click.UsageError(inert(f"that is one session; to erase its person, name {agent}/{person_id}"))
    sessions = f"{count}{'+' * (count == _COUNTED_SESSIONS)} session{'s' * (count != 1)}"
    whom = inert(f"{id!r} of agent {agent!r}, with {sessions}")
    if not yes:
        click.confirm(f"Erase {whom}? This cannot be undone.", abort=True, err=True)
    owner.hub.erase(agent, id)
    text = f"Erased {whom}." if count else f"Found {whom}. Whatever was left of earlier ones is erased."
    return _Done({"agent": agent, "id": id, "sessions": count}, text)


COMMANDS = (send, answer, abort, retry, dismiss, erase)
