"""Run slots: how many turns may run at once, in all, for each agent and for each tenant, and who is next.

Tenants take turns, and sessions with no tenant take theirs as one more. Within a tenant the session that
has waited longest goes first, where each step of priority counts as a minute's wait. So a low priority is
passed over for a bounded time, and no priority takes a slot from another tenant.

A freed slot goes straight to whoever is next among those with room. So a free slot means that nobody who
could use it waits, and a newcomer that takes it overtakes no one.

The lines are kept by agent and then by tenant. Finding the next costs a look at each agent, and at the
few tenants that can be at their cap at once, however many wait.
"""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Callable
from itertools import count
from typing import Literal, NamedTuple

from coordinator_storage.submissions.waiting import SlotWait

from ..settings import Settings

PRIORITY_SECONDS = 60


class _Place(NamedTuple):
    """Places sort in the order in which one tenant's are served."""

    rank: float
    ticket: int
    priority: int
    key: str
    agent: str
    tenant: str | None


class Scheduler:
    """`wake` is given the key of a session that was in line, once it holds a slot. `clock` is monotonic."""

    def __init__(self, settings: Settings, wake: Callable[[str], object], clock: Callable[[], float]) -> None:
        self.is_open = True
        """Whether a turn may start. Those that have started may always go on."""
        self._wake = wake
        self._clock = clock
        self._total = settings.max_running
        self._agent_limits = {name: it.max_running or self._total for name, it in settings.agents.items()}
        self._tenant_limit = settings.max_running_per_tenant
        self._holders: dict[str, tuple[str, str | None]] = {}
        """The agent and the tenant of each session that holds a slot."""
        self._by_agent: Counter[str] = Counter()
        self._by_tenant: Counter[str | None] = Counter()
        self._places: dict[str, _Place] = {}
        self._lines: dict[str, OrderedDict[str | None, list[_Place]]] = {}
        self._turns: dict[str | None, int] = {}
        """For each tenant that waits, when it began to or was last served."""
        self._tickets = count()

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def waiting(self) -> int:
        return len(self._places)

    def slot_of(self, key: str) -> Literal["held", "wanted", "none"]:
        return "held" if key in self._holders else "wanted" if key in self._places else "none"

    def why_waiting(self, key: str) -> SlotWait | None:
        """What keeps a session in line, if that is more than the slots being taken."""
        if (place := self._places.get(key)) is None:
            return None
        if self._is_capped(place.tenant):
            return "tenant_cap"
        if self._total > self._agent_limits[place.agent] <= self._by_agent[place.agent]:
            return "agent_cap"
        if self._first_of(place.tenant, list(self._lines)).priority > place.priority:
            return "priority"
        return "tenants" if len(self._turns) > 1 else None

    def close(self) -> None:
        self.is_open = False

    def request(self, key: str, agent: str, tenant: str | None, priority: int) -> bool:
        """Say whether the session holds a slot now. If not, it is in line."""
        if key in self._holders:
            return True
        if (place := self._places.get(key)) is not None:
            if priority != place.priority:  # It keeps the time that it has waited.
                line = self._lines[agent][tenant]
                del line[bisect_left(line, place)]
                rank = place.rank - PRIORITY_SECONDS * (priority - place.priority)
                self._join_line(place._replace(rank=rank, priority=priority))
            return False
        if self._has_room(agent) and not self._is_capped(tenant):
            self._grant(key, agent, tenant)
            return True
        rank, ticket = self._clock() - PRIORITY_SECONDS * priority, next(self._tickets)
        self._turns.setdefault(tenant, ticket)
        self._join_line(_Place(rank, ticket, priority, key, agent, tenant))
        return False

    def release(self, key: str) -> None:
        """Give up the slot, or the place in line for one, if the session has either."""
        if key in self._places:
            self._leave_line(self._places[key])
        elif key in self._holders:
            agent, tenant = self._holders.pop(key)
            self._by_agent[agent] -= 1
            if tenant is not None:
                self._by_tenant[tenant] -= 1
                if not self._by_tenant[tenant]:
                    del self._by_tenant[tenant]
            while self._lines and (place := self._next()):  # Two caps may each have kept somebody waiting.
                self._turns[place.tenant] = next(self._tickets)
                for lines in self._lines.values():
                    if place.tenant in lines:
                        lines.move_to_end(place.tenant)
                self._leave_line(place)
                self._grant(place.key, place.agent, place.tenant)
                self._wake(place.key)

    def _next(self) -> _Place | None:
        agents, tenants = [agent for agent in self._lines if self._has_room(agent)], []
        for agent in agents:
            for tenant in self._lines[agent]:
                if not self._is_capped(tenant):
                    tenants.append(tenant)
                    break
        return self._first_of(min(tenants, key=self._turns.__getitem__), agents) if tenants else None

    def _first_of(self, tenant: str | None, agents: list[str]) -> _Place:
        return min(self._lines[agent][tenant][0] for agent in agents if tenant in self._lines[agent])

    def _has_room(self, agent: str) -> bool:
        return len(self._holders) < self._total and self._by_agent[agent] < self._agent_limits[agent]

    def _is_capped(self, tenant: str | None) -> bool:
        return self._tenant_limit is not None and self._by_tenant[tenant] >= self._tenant_limit

    def _grant(self, key: str, agent: str, tenant: str | None) -> None:
        self._holders[key] = agent, tenant
        self._by_agent[agent] += 1
        if tenant is not None:
            self._by_tenant[tenant] += 1

    def _join_line(self, place: _Place) -> None:
        self._places[place.key] = place
        insort(self._lines.setdefault(place.agent, OrderedDict()).setdefault(place.tenant, []), place)

    def _leave_line(self, place: _Place) -> None:
        del self._places[place.key]
        lines = self._lines[place.agent]
        line = lines[place.tenant]
        del line[bisect_left(line, place)]
        if not line:
            del lines[place.tenant]
            if not lines:
                del self._lines[place.agent]
            if not any(place.tenant in others for others in self._lines.values()):
                del self._turns[place.tenant]
