"""pydantic-ai's own suite for durable engines. A recovery opens a copy of the database, taken in mid-run."""

import shutil

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from coordinator import Agent, StepFailed
from coordinator.aio import open_coordinator
from coordinator.integrations._shared import Options
from coordinator.integrations.pydantic_ai.engine import Durability
from coordinator.integrations.pydantic_ai.steps import Run, running

from ..coordinator.aio.conftest import on_asyncio


class Watched:
    """A turn that lists its steps, and can save the database as a kill after each would leave it."""

    def __init__(self, turn, report, save):
        self._turn = turn
        self._report = report
        self._save = save

    def __getattr__(self, name):
        return getattr(self._turn, name)

    async def step(self, name, *args, **options):
        try:
            result = await self._turn.step(name, *args, **options)
        except StepFailed:
            self._report.failed.append(name)
            raise
        self._report.units.append(name)
        await self._save(self._turn.hub, len(self._report.units))
        return result


class Engine:
    name = "session-coordinator"

    def __init__(self, folder):
        self._folder = folder

    def durability(self):
        return Durability()

    async def run(self, agent, prompt):
        async def save(hub, after):
            await hub.backup(self._folder / f"after-{after}.db")

        self._agent, self._prompt = agent, prompt
        return await self._finish(self._folder / "first.db", save)

    async def recover(self, run, *, after=None):
        async def save(hub, after):
            pass

        copy = shutil.copy(self._folder / f"after-{after}.db", self._folder / f"recovered-{after}.db")
        return await self._finish(copy, save)

    async def _finish(self, database, save):
        report = EngineRun("run", "")

        async def handler(turn):
            with running(Run.begin(Watched(turn, report, save), Options((), 0, None, None))):
                try:
                    report.output = (await self._agent.run(turn.message.body)).output
                except Exception as error:
                    report.output = error
            await save(turn.hub, None)

        async with open_coordinator(database, agents=[Agent("bot", handler)]) as hub:
            assert (await hub.session("bot", "alice").prompt(self._prompt, key="1")).error is None
        return report


class TestConformance(DurableEngineSuite):
    # In this suite, pytest-trio would claim the cases.
    test_case = on_asyncio(DurableEngineSuite.test_case)
    test_scenario = on_asyncio(DurableEngineSuite.test_scenario)
    test_concurrent_units_keep_their_results = on_asyncio(
        DurableEngineSuite.test_concurrent_units_keep_their_results
    )

    @pytest.fixture
    def engine(self, tmp_path_factory):
        return Engine(tmp_path_factory.mktemp("engine"))
