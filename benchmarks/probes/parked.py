"""What turns cost while they wait for an answer: in the process that parked them, and in the next."""

import gc
from pathlib import Path
from time import perf_counter

import trio

from coordinator import Agent, Coordinator, Turn, open_coordinator

from ..machine import resident_mib
from ..trial import Figures
from .checks import require

_CLIENTS = 100


async def _ask(turn: Turn) -> object:
    return await turn.ask("approval", turn.message.body)


def _count_tasks(task: trio.lowlevel.Task) -> int:
    return 1 + sum(_count_tasks(child) for nursery in task.child_nurseries for child in nursery.child_tasks)


async def _park(hub: Coordinator, turns: int) -> None:
    async def send(first: int) -> None:
        for number in range(first, turns, _CLIENTS):
            await hub.session("ask", str(number)).send("may I?")

    async with trio.open_nursery() as nursery:
        for first in range(_CLIENTS):
            nursery.start_soon(send, first)
    while hub.statistics().running or hub.statistics().waiting_for_slot:
        await trio.sleep(0.05)


async def _watch(database: str, turns: int, to_park: int, lease: float) -> Figures:
    resident_before, opening_at = resident_mib(), perf_counter()
    async with open_coordinator(database, agents=[Agent("ask", _ask)], lease=lease) as hub:
        open_ms = 1000 * (perf_counter() - opening_at)
        await _park(hub, to_park)
        await trio.sleep(lease / 4)
        commits_before = hub.statistics().commits
        await trio.sleep(lease)
        gc.collect()
        figures = {
            "turns": turns,
            "open_ms": open_ms,
            "idle_seconds": lease,
            "idle_commits": hub.statistics().commits - commits_before,
            "tasks": _count_tasks(trio.lowlevel.current_root_task()),
            "added_mib": resident_mib() - resident_before,
        }
        questions = await hub.questions()
        require(len(questions), turns, "the open questions")
        if turns and not to_park:
            await hub.answer(questions[0].id, "yes")
            require((await hub.wait(questions[0].submission_id)).result, "yes", "a woken turn's result")
        return figures


def measure(folder: Path, database: str | None, turns: int, to_park: int, lease: float) -> Figures:
    """It stays idle for a whole `lease`, in which a turn that held one would have to renew it."""
    return trio.run(_watch, database or str(folder / "empty.db"), turns, to_park, lease)
