from pydantic_ai import Agent, RunContext
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from coordinator.integrations.pydantic_ai import as_agent


def make(client, act, *, instructions="Help.", context=lambda turn: turn.session.id, **options):
    model = OpenAIChatModel("mock", provider=OpenAIProvider(openai_client=client))
    agent = Agent(model, instructions=instructions, deps_type=str)

    @agent.tool_plain
    async def look_up(order: int) -> str:
        return await act("look_up", order)

    @agent.tool_plain
    async def charge(order: int) -> str:
        return await act("charge", order)

    @agent.tool_plain(requires_approval=True)
    async def refund(order: int) -> str:
        return await act("refund", order)

    @agent.tool
    async def whoami(context: RunContext[str], order: int) -> str:
        return await act("whoami", context.deps)

    return as_agent("support", agent, deps=context, once=["charge"], **options)
