import os
from contextlib import asynccontextmanager

import pytest

from coordinator.aio import open_coordinator

from . import bots
from .provider import Provider, client_of

# No framework may call home, from here or from a process that a test starts.
os.environ |= {
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


@pytest.fixture(params=bots.FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture
def provider():
    return Provider()


@pytest.fixture
def open_bot(framework, provider, tmp_path):
    """Yields the hub and Alice's session. Each block is another run of the program."""

    @asynccontextmanager
    async def open_bot(sinks=(), rates=(), database=tmp_path / "bot.db", max_running=256, **options):
        async with provider.serving() as url, client_of(url) as client:
            agent = bots.make(framework, client, provider.act, **options)
            async with open_coordinator(
                database, agents=[agent], sinks=sinks, rates=rates, max_running=max_running, drain=0
            ) as hub:
                yield hub, hub.session("support", "alice")

    return open_bot
