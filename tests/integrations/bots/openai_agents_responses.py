"""The SDK's default: a model that is given by name, and the Responses API."""

from agents import Agent, OpenAIProvider, RunConfig

from coordinator.integrations.openai_agents import as_agent

from .openai_agents import tools_of


def make(client, act, *, instructions="Be kind.", **options):
    agent = Agent("shop", instructions=instructions, model="mock", tools=tools_of(act))
    options["run_config"] = RunConfig(model_provider=OpenAIProvider(openai_client=client))
    return as_agent("support", agent, context=lambda turn: turn.session.id, once=["charge"], **options)
