"""A LangGraph graph, made durable. It needs the `langgraph` extra."""

from collections.abc import Callable, Collection
from typing import Any

from coordinator_storage.values import Json

from ... import Agent, InvalidInput, Route, Turn
from .._shared import REMEMBERED_TURNS, Maker, Options, check_maker, make, missing_extra, require_asyncio

try:
    from ._classes import find_classes
    from ._codec import Codec
    from ._graphs import Graph, adapt, check_takes_a_message
    from ._running import Plan, Run, guarded
except ModuleNotFoundError as error:
    raise missing_extra("langgraph", error) from error

__all__ = ["as_agent", "run"]


def as_agent(
    name: str,
    graph: Graph,
    *,
    context: Maker | None = None,
    input: Maker | None = None,
    output: Callable[[Any], object] | None = None,
    types: Collection[type] = (),
    once: Collection[str] = (),
    remember: int = REMEMBERED_TURNS,
    ask_to: Route | None = None,
    **options: Any,
) -> Agent:
    """An agent whose every turn is a `run` of the graph.

    Here `context` and `input` are functions of the turn. The other options are those of `Agent`.
    """
    check_maker(context, "context")
    check_maker(input, "input")
    plan = _plan(graph, output, types, Options(once, remember, ask_to))
    if input is None:
        check_takes_a_message(graph)

    async def handler(turn: Turn) -> Json:
        require_asyncio("LangGraph")
        return await Run(turn, plan, await make(input, turn), await make(context, guarded(turn))).run()

    return Agent(name, handler, **options)


async def run(
    turn: Turn,
    graph: Graph,
    input: object = None,
    *,
    context: object = None,
    output: Callable[[Any], object] | None = None,
    types: Collection[type] = (),
    once: Collection[str] = (),
    remember: int = REMEMBERED_TURNS,
    ask_to: Route | None = None,
) -> Json:
    """Run a compiled graph or an `@entrypoint` to its end, and return its result as JSON.

    `input` takes the place of the turn's message, and `output(state)` of the last message's text. `types` are
    classes in the state that the graph's code does not mention. `once` names the tools that a crash must not
    repeat. The graph sees `remember` earlier turns, and its interrupts are questions, which go to `ask_to`.
    """
    require_asyncio("LangGraph")
    plan = _plan(graph, output, types, Options(once, remember, ask_to))
    return await Run(turn, plan, input, guarded(turn) if context is turn else context).run()


def _plan(
    graph: Graph, output: Callable[[Any], object] | None, types: Collection[type], options: Options
) -> Plan:
    if output is not None and not callable(output):
        raise InvalidInput(
            'output must be a function of the final state, such as lambda state: state["answer"]'
        )
    if not isinstance(types, Collection) or not all(isinstance(it, type) for it in types):
        raise InvalidInput("types must be a list of classes, such as types=[Order]")
    return Plan(adapt(graph, options.once), Codec(find_classes(graph, *types)), options, output)
