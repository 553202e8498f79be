"""What the daemons' fork server imports, so that no daemon spends its short life on imports."""

import asyncio

import psycopg  # noqa: F401

from coordinator.testing import run_turn

from . import daemon, frameworks  # noqa: F401

for _kind in frameworks.STORIES:  # A framework imports much of itself at its first request.
    asyncio.run(run_turn(*_kind.agents(lambda *_: None), "call look_up 0"))
