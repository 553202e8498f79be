"""The copy of a graph that a turn runs. The host's own graph, nodes and tools are left as they are."""

from collections.abc import Callable
from typing import Any, TypeAlias

from langchain_core.runnables import Runnable, RunnableBinding, RunnableWithFallbacks
from langgraph.channels import BinaryOperatorAggregate, DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.constants import TASKS
from langgraph.graph import END, add_messages
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from ... import InvalidInput, ReplayMismatch
from .tools import with_steps

Graph: TypeAlias = Pregel[Any, Any, Any, Any]

_TRIGGER_PREFIX = "branch:to:"


def adapt(graph: Graph, once: frozenset[str]) -> Graph:
    if not isinstance(graph, Pregel):
        raise InvalidInput(f"graph must be compiled, or an @entrypoint, and not a {type(graph).__name__}")
    tools: set[str] = set()
    adapted = _adapt_graph(graph, tools)
    if unknown := sorted(once - tools):
        raise InvalidInput(
            f"once names {unknown[0]!r}, which is in no ToolNode of the graph or its subgraph nodes; "
            f"their tools are {sorted(tools)}"
        )
    return adapted


def check_takes_a_message(graph: Graph) -> None:
    """A state with `messages` can be given the message, and an `@entrypoint` its text."""
    if "messages" not in graph.channels and graph.output_channels != END:
        raise InvalidInput(
            'the graph has no "messages", so it needs input=, such as lambda turn: {"q": turn.message.body}'
        )


def check_can_resume(graph: Graph, values: dict[str, Any]) -> None:
    """LangGraph passes over a node that is due and is gone, and ends as if its work were done."""
    due = [key.removeprefix(_TRIGGER_PREFIX) for key in values if key.startswith(_TRIGGER_PREFIX)]
    for node in (*due, *(send.node for send in values.get(TASKS, ()))):
        if node not in graph.nodes:
            raise ReplayMismatch(
                f"the turn had come to the node {node!r}, which the graph no longer has; "
                "keep a node until no unfinished turn is at it"
            )


def subgraph_with_messages(graph: Graph, namespace: str) -> Graph | None:
    """The node that runs in that namespace, if it is a graph that hands its messages up."""
    node = graph.nodes.get(namespace.rpartition("|")[2].partition(":")[0])
    if node is not None and isinstance(node.bound, Pregel) and "messages" in node.bound.output_channels:
        return node.bound
    return None


def _adapt_graph(graph: Graph, tools: set[str]) -> Graph:
    if graph.interrupt_before_nodes or graph.interrupt_after_nodes:
        raise InvalidInput(
            "a graph that resumes after a crash would pass interrupt_before and interrupt_after unasked; "
            "call interrupt() in the node instead"
        )
    nodes = {name: node.copy({"bound": _adapt_node(node.bound, tools)}) for name, node in graph.nodes.items()}
    channels = {name: _whole(channel) for name, channel in graph.channels.items()}
    return graph.copy({"nodes": nodes, "channels": channels})


def _adapt_node(node: Runnable[Any, Any], tools: set[str]) -> Runnable[Any, Any]:
    if isinstance(node, ToolNode):
        tools.update(node.tools_by_name)
        return with_steps(node)
    if isinstance(node, Pregel):
        return _adapt_graph(node, tools)
    if isinstance(node, RunnableWithFallbacks):
        return node.model_copy(update={"runnable": _adapt_node(node.runnable, tools)})
    if isinstance(node, RunnableBinding):
        return node.model_copy(update={"bound": _adapt_node(node.bound, tools)})
    return node


def _whole(channel: Any) -> Any:
    """Two kinds save space by leaving their value out of a checkpoint. Memory needs it there."""
    reducer: Callable[[Any, Any], Any]
    if isinstance(channel, DeltaChannel):
        reducer = lambda value, update: channel.reducer(value, [update])  # noqa: E731
    elif isinstance(channel, TranscriptChannel):
        reducer = add_messages
    else:
        return channel
    whole = BinaryOperatorAggregate(channel.typ, reducer)
    whole.key = channel.key
    return whole
