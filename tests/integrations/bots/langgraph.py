from dataclasses import dataclass

from langchain.agents import create_agent
from langchain.agents.middleware import dynamic_prompt
from langchain.tools import ToolRuntime, tool
from langchain_openai import ChatOpenAI
from langgraph.types import interrupt
from pydantic import BaseModel

from coordinator.integrations.langgraph import as_agent


@dataclass
class Customer:
    name: str


class Order(BaseModel):
    """Inferring a schema for each tool of each bot is slow."""

    order: int


def model_of(client):
    """Its blocking client is of no use, so that nothing can go round the given one."""
    clients = {"root_async_client": client, "async_client": client.chat.completions, "client": object()}
    return ChatOpenAI(model="mock", api_key="none", base_url=str(client.base_url), **clients)


def tools_of(act):
    @tool(args_schema=Order)
    async def look_up(order: int) -> str:
        """Find an order."""
        return await act("look_up", order)

    @tool(args_schema=Order)
    async def charge(order: int) -> str:
        """Take the money for an order."""
        return await act("charge", order)

    @tool(args_schema=Order)
    async def refund(order: int) -> str:
        """Give the money back."""
        if interrupt({"tool": "refund", "arguments": {"order": order}}) is not True:
            return "The refund was not approved."
        return await act("refund", order)

    @tool(args_schema=Order)
    async def whoami(order: int, runtime: ToolRuntime[Customer]) -> str:
        """Name the customer."""
        return await act("whoami", runtime.context.name)

    return [look_up, charge, refund, whoami]


def make(client, act, *, instructions="Be kind.", context=lambda turn: Customer(turn.session.id), **options):
    is_text = isinstance(instructions, str)
    prompt = {"system_prompt": instructions} if is_text else {"middleware": [dynamic_prompt(instructions)]}
    graph = create_agent(model_of(client), tools_of(act), context_schema=Customer, **prompt)
    return as_agent("support", graph, context=context, once=["charge"], **options)
