"""The process under test, started again each time that it ends."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial

import attrs
import trio

from coordinator import Coordinator
from coordinator.opening import Opener
from coordinator_storage import Closed, Store, Unavailable, open_store
from coordinator_storage.errors import unwrapped

from .asyncio_loop import open_asyncio_loop, run_on
from .determinism import log_uniform, stream
from .environment import Hardware, SimulatedEnvironment
from .injector import Injector
from .machine import Boot, Machine, current_boot
from .program import Setup
from .trace import OPENS, PROCESS
from .witness import Witness

StoreDriver = Callable[[Store], Awaitable[object]]


class Process:
    hub: Coordinator
    """The hub of the last boot that had one."""

    def __init__(self, machine: Machine, injector: Injector, witness: Witness, setup: Setup) -> None:
        self.refusal: Exception | None = None
        """Why the very first open failed, if the options were at fault."""
        self._machine = machine
        self._injector = injector
        self._witness = witness
        self._setup = setup
        self._hardware = Hardware.draw(machine.seed)
        self._serving: Boot | None = None
        self._next_opening = trio.Event()
        self._store_jobs: list[tuple[StoreDriver, trio.Event]] = []

    async def run(self, nursery: trio.Nursery) -> None:
        downtimes = stream(self._machine.seed, "downtime")
        while True:
            boot = self._machine.begin_boot()
            driver, done = self._store_jobs.pop(0) if self._store_jobs else (None, trio.Event())
            nursery.start_soon(
                self._run_boot, boot, partial(self._drive_store, driver) if driver else self._serve
            )
            await boot.ended.wait()
            done.set()
            await trio.sleep(log_uniform(downtimes, 0.01, 3))

    async def serving(self) -> Boot:
        """Wait until a coordinator is open, and return its boot."""
        while not (self._serving and self._serving.is_alive and not self._serving.stop_requested.is_set()):
            await self._next_opening.wait()
        return self._serving

    def give_next_boot_to(self, driver: StoreDriver) -> trio.Event:
        self._store_jobs.append((driver, trio.Event()))
        return self._store_jobs[-1][1]

    async def shut_down(self) -> bool:
        """Stop the process, and say whether it got to the end of that without a crash."""
        boot, crashes = await self.serving(), self._machine.crashes
        boot.stop_requested.set()
        await boot.ended.wait()
        return self._machine.crashes == crashes

    async def _run_boot(
        self, boot: Boot, body: Callable[[Boot, SimulatedEnvironment], Awaitable[None]]
    ) -> None:
        current_boot.set(boot)
        try:
            with boot.scope:
                await body(boot, SimulatedEnvironment(self._machine, self._injector, self._hardware, boot))
        except Exception as group:
            if boot.is_alive:
                self._judge_exit(boot, unwrapped(group))
        self._machine.end_boot(boot)

    def _judge_exit(self, boot: Boot, error: BaseException) -> None:
        if isinstance(error, Unavailable | Closed):
            self._machine.trace.add(PROCESS, "exits with", "", type(error).__name__)
            return
        if boot.number == 1 and not boot.is_open and isinstance(error, TypeError | ValueError):
            self.refusal = error
        self._machine.fail("process", f"the process died of {error!r}", error)

    def _judge_escape(self, boot: Boot, error: BaseException) -> None:
        if boot.is_alive:
            self._machine.fail("internal error", f"{error!r} escaped into the event loop", error)

    async def _serve(self, boot: Boot, environment: SimulatedEnvironment) -> None:
        setup, witness, program = self._setup, self._witness, self._setup.make_program()
        agents = [
            attrs.evolve(it, handler=witness.watching(witness.watching_steps(it.handler)))
            for it in program.agents
        ]
        options = {"sinks": program.sinks, "adapters": program.adapters, **setup.options}
        with (
            open_asyncio_loop(partial(self._judge_escape, boot))
            if setup.handlers == "asyncio"
            else nullcontext() as loop,
            trio.CancelScope() as block,
        ):
            opener = Opener(lambda _: loop, tracer=setup.tracer)
            async with opener.open_coordinator(
                boot.mount.path, agents=agents, environment=environment, **options
            ) as hub:
                self._announce(boot, hub)
                async with trio.open_nursery() as nursery:
                    if program.daemon is not None and loop:
                        nursery.start_soon(run_on, loop, program.daemon, hub)
                    elif program.daemon is not None:
                        nursery.start_soon(program.daemon, hub)
                    await boot.stop_requested.wait()
                    (block if boot.skips_drain else nursery.cancel_scope).cancel()

    def _announce(self, boot: Boot, hub: Coordinator) -> None:
        if boot.is_alive:
            boot.is_open = True
            self.hub, self._serving = hub, boot
            self._machine.trace.add(PROCESS, OPENS)
            self._injector.opened()
            self._next_opening.set()
            self._next_opening = trio.Event()

    async def _drive_store(self, driver: StoreDriver, boot: Boot, environment: SimulatedEnvironment) -> None:
        async with open_store(boot.mount.path, environment=environment) as store:
            if boot.is_alive:
                boot.is_open = True
                self._machine.trace.add(PROCESS, "bare store opens")
                await driver(store)
