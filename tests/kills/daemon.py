"""The process that is killed: a coordinator with every story's agents, and every story's client."""

import json
import logging
import math
import time
from functools import partial

import anyio
import attrs

import coordinator.aio
from coordinator import Sink, StepFailed, Unavailable

from . import frameworks
from .stories import AT_LEAST_ONCE, AT_MOST_ONCE, RATES, STORIES

STORIES_ON = {"trio": STORIES, "asyncio": STORIES + frameworks.STORIES}
_OPENERS = {"trio": coordinator.open_coordinator, "asyncio": coordinator.aio.open_coordinator}


def main(pipe, database, loop, unfinished, is_last, plant):
    """`unfinished` has the story of each kind to go on with: its number, and what its client has learned."""

    def report(story, what, name=None, value=None):
        """One write, of less than a pipe takes at once. So a kill cannot cut it, or take it back."""
        pipe.send_bytes(json.dumps([time.time(), story, what, name, value]).encode())

    if plant is not None:
        plant()
    logging.getLogger("coordinator").addHandler(_ErrorReporter(report))
    anyio.run(_serve, report, database, loop, unfinished, is_last, backend=loop)


class _ErrorReporter(logging.Handler):
    """The runtime survives a bug of its own by restarting something. Here that must fail the run."""

    def __init__(self, report):
        super().__init__(logging.ERROR)
        self._report = report

    def emit(self, record):
        if record.exc_info and not isinstance(record.exc_info[1], StepFailed | Unavailable):
            self._report(None, "error", value=self.format(record)[-3000:])


async def _serve(report, database, loop, unfinished, is_last):
    async def attempt(handler, turn):
        report(None, "attempt", turn.session.key, [turn.submission_id, turn.attempt])
        return await handler(turn)

    async def deliver(item):
        report(item.route.target, "delivery", item.route.sink, [item.id, item.kind, item.data])
        await anyio.sleep(0.01)

    agents = [
        attrs.evolve(agent, handler=partial(attempt, agent.handler), max_attempts=1000)
        for kind in STORIES_ON[loop]
        for agent in kind.agents(report)
    ]
    sinks = [Sink(AT_LEAST_ONCE, deliver), Sink(AT_MOST_ONCE, deliver, at_most_once=True)]
    # SQLite's next owner must resume at once, whatever the lease. On Postgres it waits for both.
    is_postgres = database.startswith("postgresql:")
    url, lease = (f"{database}&takeover_after=1", 1) if is_postgres else (database, 3600)
    report(None, "opening")
    async with _OPENERS[loop](
        url, agents=agents, sinks=sinks, rates=RATES, lease=lease, lock_timeout=60 * is_postgres
    ) as hub:
        report(None, "open", loop)
        async with anyio.create_task_group() as clients:
            for kind in STORIES_ON[loop]:
                first, learned = unfinished.get(kind.__name__, (0, {}))
                end = first + 2 if is_last else math.inf
                clients.start_soon(_play_in_turn, kind, report, hub, first, end, learned)
        await hub.wait_idle()
        for item in await hub.outbox.dead():
            report(item.route.target, "dead", item.route.sink, [item.id, item.kind, item.data, item.reason])


async def _play_in_turn(kind, report, hub, number, end, learned):
    while number < end:
        story = kind(report, f"{kind.__name__}-{number}", hub, learned)
        story.report("begins")
        try:
            await story.play()
        except Unavailable:  # On a busy machine, Postgres's heartbeat can lapse.
            await anyio.sleep(0.05)
        else:
            story.report("ends")
            number, learned = number + 1, {}
