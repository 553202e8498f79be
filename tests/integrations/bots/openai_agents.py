from agents import Agent, OpenAIChatCompletionsModel, RunContextWrapper, function_tool, set_tracing_disabled

from coordinator.integrations.openai_agents import as_agent

set_tracing_disabled(True)  # By default the SDK sends its traces to OpenAI.


def tools_of(act):
    @function_tool
    async def look_up(order: int) -> str:
        return await act("look_up", order)

    @function_tool
    async def charge(order: int) -> str:
        return await act("charge", order)

    @function_tool(needs_approval=True)
    async def refund(order: int) -> str:
        return await act("refund", order)

    @function_tool
    async def whoami(context: RunContextWrapper[str], order: int) -> str:
        return await act("whoami", context.context)

    return [look_up, charge, refund, whoami]


def make(client, act, *, instructions="Be kind.", context=lambda turn: turn.session.id, **options):
    model = OpenAIChatCompletionsModel("mock", client)
    agent = Agent("shop", instructions=instructions, model=model, tools=tools_of(act))
    return as_agent("support", agent, context=context, once=["charge"], **options)
