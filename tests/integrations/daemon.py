"""A framework's bot as a process to kill. Each message gets a session of its own, which is named after it."""

import asyncio
import sys

import httpx2

from coordinator.aio import open_coordinator

from . import bots
from .provider import client_of


async def main(framework, database, url, *messages):
    async def act(tool, order):
        async with httpx2.AsyncClient(trust_env=False, timeout=None) as shop:
            return (await shop.post(f"{url}/act/{tool}/{order}")).json()

    agent = bots.make(framework, client_of(url), act, instructions="Be kind.")
    async with open_coordinator(database, agents=[agent], lease=1) as hub:
        for message in messages:
            print((await hub.session("support", message).send(message)).submission_id, flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
