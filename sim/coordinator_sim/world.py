"""What a scenario can do, and what a handler can tell the simulator."""

import inspect
from collections import Counter
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TypeAlias

import apsw

from coordinator import Coordinator, InvalidInput

from .client import Client
from .determinism import stream
from .machine import current_lane, is_alive
from .process import StoreDriver
from .remote import RemoteHub

current_world: ContextVar["World | None"] = ContextVar("current_world", default=None)


class World:
    """The scenario's handle on a simulation. It stands outside the process, and survives its crashes."""

    hub: Coordinator
    """The hub of whichever boot is running. It adds keys, and repeats each call until it is answered."""

    def __init__(self, client: Client) -> None:
        self._machine = machine = client.machine
        self._client = client
        self._scripted = stream(machine.seed, "scripted faults")
        self._inspections: list[Callable[[apsw.Connection], object]] = []
        self.seed = machine.seed
        self.hub = RemoteHub(client)
        self.effects: Counter[str] = machine.effects
        """How often each `effect` has happened."""
        self.faults: Counter[str] = machine.trace.faults
        """How often each kind of fault has struck so far."""
        self.random = stream(machine.seed, "scenario")

    @property
    def crashes(self) -> int:
        """The kills and power losses so far."""
        return self._machine.crashes

    def now_ms(self) -> int:
        """The simulated wall clock."""
        return self._machine.now_ms()

    async def kill(self) -> None:
        """Kill the process, and return once the next one is open."""
        await self._crash("kill")

    async def power_loss(self) -> None:
        """Like `kill`, and the disk loses some or all of what was not synced."""
        await self._crash("power_loss")

    async def _crash(self, kind: str) -> None:
        await self._client.process.serving()
        self._machine.crash(kind, self._scripted)
        await self._client.process.serving()

    async def restart(self) -> None:
        """Stop the process cleanly, and return once the next one is open."""
        await self.hub.stop()
        await self._client.process.serving()

    def jump_clock(self, seconds: float) -> None:
        """Set the wall clock forward, or back if `seconds` is negative. No time passes."""
        self._machine.jump_clock(seconds)

    async def run_store(self, driver: StoreDriver, *, kill: bool = False) -> None:
        """Stop or kill the coordinator, and give one boot to `await driver(store)` on the bare store.

        A fault may end that boot early. The next boot is a coordinator again.
        """
        await self._client.process.serving()
        done = self._client.process.give_next_boot_to(driver)
        await (self.kill() if kill else self.restart())
        await done.wait()

    def calm(self) -> None:
        """Turn the random faults off for the rest of the run."""
        if not self._client.injector.is_calm:
            self._client.injector.calm()
            self._machine.trace.add(current_lane.get(), "faults stop")

    # For checkers. Each does nothing when called by a boot that has ended.

    def note(self, text: str) -> None:
        """Add a line to the timeline."""
        if is_alive():
            self._machine.trace.add(current_lane.get(), "note", "", text)

    def reached(self, branch: str) -> None:
        """Count a case of your own in the report's `branches`."""
        if is_alive():
            self._machine.trace.branches[branch] += 1

    def require(self, condition: object, check: str, message: str = "") -> None:
        """Fail the run unless `condition` holds. In a handler, `assert` would only fail the submission."""
        if not condition and is_alive():
            self._machine.fail(check, message or check)

    def inspect_file(self, inspection: Callable[[apsw.Connection], object]) -> None:
        """Have `inspection(connection)` called on the database that the run leaves."""
        if inspect.iscoroutinefunction(inspection):
            raise InvalidInput(
                "inspect_file takes a plain `def`, which it calls after the event loop has ended"
            )
        self._inspections.append(inspection)


def effect(label: str) -> None:
    """Count a pretend side effect in `world.effects`. The process may crash right after it.

    It does nothing outside a simulation, or in a process that has already crashed.
    """
    world = current_world.get()
    if world is not None and is_alive():
        world.effects[label] += 1
        world._machine.trace.add(current_lane.get(), "effect", "", str(label))
        if (recording := world._client.witness.recording) is not None:
            recording.effect(str(label))
        world._client.injector.tick()


Scenario: TypeAlias = Callable[[World], Awaitable[object]]
