"""Run slots: how many turns may run at once, in all and for each agent. First come, first served."""

from collections import Counter, OrderedDict
from itertools import count
from typing import Protocol

from ..settings import Settings


class Claimant(Protocol):
    agent_name: str
    has_slot: bool

    def wake(self) -> None: ...


class Slots:
    """A freed slot goes straight to whoever has waited longest, so a free slot means that nobody waits."""

    def __init__(self, settings: Settings) -> None:
        self.used = 0
        self._total = settings.max_running
        self._limits = {name: agent.max_running or self._total for name, agent in settings.agents.items()}
        self._used_by: Counter[str] = Counter()
        self._queues: dict[str, OrderedDict[Claimant, int]] = {}
        self._tickets = count()

    @property
    def waiting(self) -> int:
        return sum(map(len, self._queues.values()))

    def _has_room(self, agent: str) -> bool:
        return self.used < self._total and self._used_by[agent] < self._limits[agent]

    def _grant(self, claimant: Claimant) -> None:
        claimant.has_slot = True
        self.used += 1
        self._used_by[claimant.agent_name] += 1

    def take(self, claimant: Claimant) -> bool:
        """Say whether the claimant has a slot now. If not, it is woken when it has one."""
        if not claimant.has_slot:
            if self._has_room(claimant.agent_name):
                self._grant(claimant)
            else:
                if claimant.agent_name not in self._queues:
                    self._queues[claimant.agent_name] = OrderedDict()
                self._queues[claimant.agent_name].setdefault(claimant, next(self._tickets))
        return claimant.has_slot

    def give_back(self, claimant: Claimant) -> None:
        """Give up the slot, or the place in line for one."""
        if not claimant.has_slot:
            self._leave_line(claimant)
            return
        claimant.has_slot = False
        self.used -= 1
        self._used_by[claimant.agent_name] -= 1
        if self._queues:
            firsts = [
                next(iter(line.items())) for agent, line in self._queues.items() if self._has_room(agent)
            ]
            if firsts:
                longest_waiting, _ = min(firsts, key=lambda first: first[1])
                self._leave_line(longest_waiting)
                self._grant(longest_waiting)
                longest_waiting.wake()

    def _leave_line(self, claimant: Claimant) -> None:
        if line := self._queues.get(claimant.agent_name):
            line.pop(claimant, None)
            if not line:
                del self._queues[claimant.agent_name]
