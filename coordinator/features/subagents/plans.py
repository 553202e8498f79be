"""What a turn asks of its subagents, checked before anything starts."""

import graphlib
from collections.abc import Iterable, Sequence

import attrs

from coordinator_storage.completions.records import CompletionOutcome, Mode
from coordinator_storage.errors import InvalidInput
from coordinator_storage.submissions.inputs import clean_message, message_to_json
from coordinator_storage.submissions.records import Message, Settlement
from coordinator_storage.values import Json, check_name

from ...settings import Settings

DEEPEST_NESTING = 8
MOST_TASKS = 256


def _as_names(after: Iterable[str]) -> tuple[str, ...]:
    if isinstance(after, str):
        return (after,)
    if not isinstance(after, Iterable):
        raise InvalidInput(f"after must be a list of subtasks' names, not {type(after).__name__}")
    return tuple(after)


@attrs.frozen
class Subtask:
    """A message for a new child session of `agent`, under a `name` of its own within its `call` or `spawn`.

    It starts once the subtasks named in `after` have completed, and finds their results by name in
    `message.data["results"]`. If one of them does not complete, it never runs.
    """

    name: str
    agent: str
    message: str | Message
    after: tuple[str, ...] = attrs.field(default=(), kw_only=True, converter=_as_names)


@attrs.frozen(kw_only=True)
class Completion:
    """How a `call` ended. `results` has each subtask's settlement by name, aborted if it never ran.

    `outcome` is "failed" if any failed, else "terminated" if any was aborted or never ran, else "completed".
    `summary` is their results or errors as text, cut to 4,096 bytes.
    """

    outcome: CompletionOutcome
    summary: str
    results: dict[str, Settlement]


@attrs.frozen(kw_only=True)
class ChildTask:
    """One subtask of an open dispatch, with its child session. `outcome` is `None` until it has ended."""

    name: str
    agent: str
    session_key: str
    submission_id: str
    outcome: CompletionOutcome | None


@attrs.frozen(kw_only=True)
class Dispatch:
    """The subagents of one `call` or `spawn`, as `session.children()` lists them.

    `hub.abort(dispatch_id)` stops them. `submission_id` is the turn that began them. `mode` is "single" for
    one subtask, "parallel" if none comes after another, "chain" if they form a line, and otherwise "graph".
    """

    dispatch_id: str
    mode: Mode
    submission_id: str
    created_at: int
    tasks: tuple[ChildTask, ...]


def check_subtasks(subtasks: Sequence[Subtask], depth: int, settings: Settings) -> list[dict[str, Json]]:
    """Return the subtasks as clean JSON, or refuse them all."""
    if not 1 <= len(subtasks) <= MOST_TASKS:
        raise InvalidInput(f"a dispatch takes from 1 to {MOST_TASKS} subtasks, not {len(subtasks)}")
    if depth >= DEEPEST_NESTING:
        raise InvalidInput(
            f"subagents nest to a depth of {DEEPEST_NESTING} at most, and this one is that deep"
        )
    checked: dict[str, dict[str, Json]] = {}
    for subtask in subtasks:
        if not isinstance(subtask, Subtask):
            raise InvalidInput(
                f"each subtask must be a Subtask(name, agent, message), unlike {subtask!r:.60}"
            )
        name = check_name(subtask.name, "a subtask's name", settings.limits)
        if name in checked:
            raise InvalidInput(f"two subtasks are named {name!r}; give each its own name")
        agent = settings.agent(check_name(subtask.agent, "a subtask's agent", settings.limits)).name
        message, _ = clean_message(subtask.message, settings.limits)
        after = [check_name(other, "a name in after", settings.limits) for other in subtask.after]
        if after and not isinstance(message.data, dict | None):
            raise InvalidInput(
                f'subtask {name!r} gets results in data["results"], so its data must be a dict'
            )
        checked[name] = {
            "name": name,
            "agent": agent,
            "after": list(dict.fromkeys(after)),
            "message": message_to_json(message),
        }
    _check_graph({name: task["after"] for name, task in checked.items()})
    return list(checked.values())


def _check_graph(graph: dict[str, list[str]]) -> None:
    for name, after in graph.items():
        for other in after:
            if other not in graph:
                raise InvalidInput(
                    f"subtask {name!r} comes after {other!r}, which is not one of the subtasks"
                )
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        raise InvalidInput(f"the subtasks form a cycle: {' -> '.join(map(repr, error.args[1]))}") from None
