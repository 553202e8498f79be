"""One run's copies of the host's agents, in which the models, tools and guardrails are durable.

The originals are shared by every session, and are never changed. A `Handoff` names its target only when it is
invoked, and MCP servers list their tools only in a run, so those are copied as they appear.
"""

import dataclasses
from collections.abc import Iterable
from copy import copy
from functools import partial
from typing import Any

from agents import (
    Agent,
    ApplyPatchTool,
    ComputerTool,
    CustomTool,
    FunctionTool,
    Handoff,
    LocalShellTool,
    Model,
    RunConfig,
    RunContextWrapper,
    ShellTool,
    Tool,
)

from ... import InvalidInput
from .guardrails import Guardrails
from .models import DurableProvider, Requests
from .recording import Recording
from .tools import Tools


def _check_tools(tools: Iterable[Tool]) -> None:
    for tool in tools:
        is_local_shell = isinstance(tool, ShellTool) and tool.executor is not None
        if is_local_shell or isinstance(tool, ApplyPatchTool | ComputerTool | CustomTool | LocalShellTool):
            raise InvalidInput(
                f"a {type(tool).__name__} cannot be made durable, and a replay would repeat its calls; "
                "put its work in a function_tool"
            )


def check_agent(first: Agent[Any], once: frozenset[str]) -> None:
    """Refuse what can be seen to be wrong before a run."""
    agents, names, knows_every_tool = [first], set(), True
    for agent in agents:
        _check_tools(agent.tools)
        names |= {
            name
            for it in agent.tools
            if isinstance(it, FunctionTool)
            for name in (it.name, it.qualified_name)
        }
        knows_every_tool &= type(agent) is Agent and not agent.mcp_servers
        for target in agent.handoffs:
            if not isinstance(target, Agent):
                knows_every_tool = False
            elif not any(target is known for known in agents):
                agents.append(target)
    if knows_every_tool and (unknown := once - names):
        raise InvalidInput(
            f"once names {sorted(unknown)}, but the agent's tools are {sorted(names)}; "
            "for a tool of an agent that runs as a tool, name the outer tool"
        )


class Copies:
    def __init__(
        self, recording: Recording, requests: Requests, once: frozenset[str], config: RunConfig
    ) -> None:
        self._requests = requests
        self.guardrails = Guardrails(recording)
        self._tools = Tools(recording, self.guardrails, once, config)
        self._agents: dict[int, tuple[Agent[Any], Agent[Any]]] = {}
        """Each original is held with its copy, so that its id stays its own."""
        self.config = dataclasses.replace(
            config,
            model=self._model(config.model),
            model_provider=DurableProvider(config.model_provider, requests),
            input_guardrails=self.guardrails.of_input(config.input_guardrails),
            output_guardrails=self.guardrails.of_output(config.output_guardrails),
        )

    def agent(self, agent: Agent[Any]) -> Agent[Any]:
        if id(agent) in self._agents:
            return self._agents[id(agent)][1]
        twin = copy(agent)  # `clone` would run a subclass's constructor.
        self._agents[id(agent)] = self._agents[id(twin)] = agent, twin
        twin.model = self._model(agent.model)
        twin.tools = self._durable_tools(agent.tools)
        twin.handoffs = [
            self.agent(it) if isinstance(it, Agent) else self._handoff(it) for it in agent.handoffs
        ]
        twin.input_guardrails = self.guardrails.of_input(agent.input_guardrails)
        twin.output_guardrails = self.guardrails.of_output(agent.output_guardrails)
        vars(twin)["get_all_tools"] = partial(self._get_all_tools, twin)
        return twin

    def _model(self, model: str | Model | None) -> str | Model | None:
        return self._requests.durable(model) if isinstance(model, Model) else model

    def _durable_tools(self, tools: list[Tool]) -> list[Tool]:
        return [self._tools.durable(it) if isinstance(it, FunctionTool) else it for it in tools]

    async def _get_all_tools(self, twin: Agent[Any], run_context: RunContextWrapper[Any]) -> list[Tool]:
        tools = await type(twin).get_all_tools(twin, run_context)
        _check_tools(tools)
        return self._durable_tools(tools)

    def _handoff(self, handoff: Handoff[Any, Any]) -> Handoff[Any, Any]:
        async def invoke(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            return self.agent(await handoff.on_invoke_handoff(context, arguments))

        twin = copy(handoff)
        twin.on_invoke_handoff = invoke
        return twin
