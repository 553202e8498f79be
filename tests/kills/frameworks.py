"""A story for each framework's agent. They need asyncio, so their turns wait while a daemon is on trio."""

import random
import re

import anyio
import attrs

from ..integrations import bots, conftest  # noqa: F401  (It keeps the frameworks from calling home.)
from ..integrations.provider import Provider, text_of
from .stories import Story

FEATURES = tuple(bots.FRAMEWORKS)

_RESULT = re.compile(r"(\w+) (\d+) gave (\d+)")


class Assistant(Story):
    framework = None

    @classmethod
    def agents(cls, report):
        """An order's number is its story's."""

        async def act(tool, order):
            run = {"result": random.getrandbits(48), "once": tool == "charge", "key": None}
            report(f"{cls.__name__}-{order}", "step runs", tool, run)
            await anyio.sleep(random.uniform(0, 0.03))
            return f"{tool} {order} gave {run['result']}"

        class Model(Provider):
            def reply_to(self, messages):
                """A result that the model has seen must stand."""
                for message in messages:
                    if message["role"] == "tool" and (seen := _RESULT.match(text_of(message["content"]))):
                        report(f"{cls.__name__}-{seen[2]}", "step gave", seen[1], int(seen[3]))
                calls, answer = super().reply_to(messages)  # Its ids count from one in each daemon.
                return [(f"call_{random.getrandbits(48)}", *call) for _, *call in calls], answer

        agent = bots.make(cls.framework, Model().client_without_sockets(), act)
        return [attrs.evolve(agent, name=cls.__name__)]

    @staticmethod
    def messages(id):
        order = id.split("-")[1]
        return f"call look_up {order}, call charge {order}", f"call refund {order}", "thanks"

    async def play(self):
        buy, regret, thanks = self.messages(self.id)
        await self.wait(await self.send("buy", body=buy))
        request = await self.send("regret", body=regret)
        question = await self.learn("question", self.question)
        self.report("approving")
        await self.hub.answer(question, True)
        await self.wait(request)
        await self.wait(await self.send("thanks", body=thanks))

    @classmethod
    def judge(cls, record):
        endings = [record.ending(key) for key in ("buy", "regret", "thanks")]
        record.require(all(outcome == "completed" for outcome, _ in endings), "turns complete", str(endings))
        bought, refunded, thanked = (result for _, result in endings)
        told = {tool: int(result) for tool, _, result in _RESULT.findall(f"{bought} {refunded}")}
        tools = ["look_up", "refund", *["charge"] * ("The call was interrupted" not in bought)]
        gave = {tool: record.facts.get(f"step {tool}") for tool in tools}
        record.require(told == gave, "results have causes", f"the user was told {told}, not {gave}")
        is_approved = record.runs("refund")[0].at >= record.events["approving"][0].at
        record.require(is_approved, "approval comes first", "the refund did not wait")
        heard = f"heard: {' / '.join(cls.messages(record.id))}; results: "
        record.require(thanked == heard, "the model remembers each message once", thanked)
        yield cls.framework


class PydanticAi(Assistant):
    framework = "pydantic_ai"


class OpenAiAgents(Assistant):
    framework = "openai_agents"


class LangGraph(Assistant):
    framework = "langgraph"


STORIES = (PydanticAi, OpenAiAgents, LangGraph)
