"""The one object of the product that a simulation replaces."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TypeVar
from unittest import mock

import attrs
import trio

from coordinator_storage.environment import Environment, FileState, Tuning
from coordinator_storage.loops import runs_on_trio

from .determinism import log_uniform, stream
from .injector import Injector
from .machine import Boot, Machine, current_lane
from .points import InjectedFault

T = TypeVar("T")


@attrs.frozen(kw_only=True)
class Hardware:
    """What a seed decides about the machine and about the product's buffers."""

    tuning: Tuning
    commit_seconds: float
    read_seconds: float

    @classmethod
    def draw(cls, seed: int) -> "Hardware":
        source = stream(seed, "hardware")
        tiny = {
            "uncommitted_bytes": (1, 2000),
            "idle_actors": (0, 0, 1, 3),
            "window_bytes": (1, 1000),
            "page_rows": (1, 2, 7),
            "checkpoint_pages": (1, 30, 200),
            "watch_buffer": (1, 4),
        }
        sizes = {name: source.choice(values) for name, values in tiny.items() if source.random() < 0.4}
        return cls(
            tuning=Tuning(**sizes),
            commit_seconds=log_uniform(source, 0.0005, 0.05),
            read_seconds=log_uniform(source, 0.0001, 0.01) if source.random() < 0.3 else 0.0,
        )


class SimulatedEnvironment(Environment):
    """The world as one boot of the process sees it."""

    has_descriptor_locks = False

    def __init__(self, machine: Machine, injector: Injector, hardware: Hardware, boot: Boot) -> None:
        self.vfs = boot.mount.name
        self.tuning = hardware.tuning
        self._machine = machine
        self._injector = injector
        self._hardware = hardware
        self._boot = boot
        self._jumps_seen = machine.jumps
        self._random = stream(machine.seed, f"product {boot.number}")
        self._delays = stream(machine.seed, f"delays {boot.number}")

    def now_ms(self) -> int:
        return self._machine.now_ms()

    async def wait_to_check_clock(self) -> None:
        """Polling through a simulated year would be most of a run's work, so wait for a jump first."""
        while self._jumps_seen == self._machine.jumps:
            await self._machine.jumped.park()
        self._jumps_seen = self._machine.jumps
        await super().wait_to_check_clock()

    def new_id(self) -> str:
        return f"{self.now_ms() * 1_000_000:016x}{self._random.getrandbits(64):016x}"

    def cwd(self) -> str:
        return "/simulated"

    def describe_process(self) -> str:
        return f"simulated boot {self._boot.number}"

    def lock(self, path: Path) -> Callable[[], None]:
        """It is always free: the last boot has lost the disk, and a rival comes by deleting the lock file."""
        self._boot.mount.has_lock_file = True
        return lambda: None

    def stat(self, path: str) -> FileState | None:
        name = self._boot.mount.simulated(path)
        return super().stat(path) if name is None else self._boot.mount.stat(name)

    def reached(self, point: str) -> None:
        if not self._boot.is_alive:
            return
        trace = self._machine.trace
        trace.branches[point] += 1
        self._injector.tick()
        if self._boot.is_alive and (fault := self._injector.take_at(point)):
            trace.fault(fault.kind, f"at {point}", current_lane.get())
            raise InjectedFault(f"a simulated {fault.kind} at {point}")

    def start_thread(self, fn: Callable[[], T], deliver: Callable[[Callable[[], T]], object]) -> None:
        """`fn` runs on the spot, and its outcome comes after as long as it asked `time.sleep` for."""
        naps: list[float] = []
        ended: Future[T] = Future()
        with mock.patch("time.sleep", naps.append):
            try:
                ended.set_result(fn())
            except BaseException as error:
                ended.set_exception(error)
        self._machine.clock.call_later(sum(naps), partial(deliver, ended.result))

    async def peek(self, fn: Callable[[], T]) -> T:
        """On Postgres a read lets other tasks run, before its snapshot and after, and can be cancelled."""
        if not self._hardware.read_seconds:
            return fn()
        await self._yield_to_others()
        result = fn()
        await self._yield_to_others()
        return result

    @runs_on_trio
    async def _yield_to_others(self) -> None:
        draw = self._delays.random()
        if draw < 0.25:
            await self._machine.clock.sleep(self._hardware.read_seconds * draw * 8)
        elif draw < 0.4:
            await trio.lowlevel.checkpoint()

    async def offload(self, fn: Callable[[], T]) -> T:
        """Virtual time would not wait for a thread, so `fn` runs inline, at one end of a delay."""
        if self._boot.is_alive:
            self._injector.tick()
        seconds = self._hardware.commit_seconds * self._delays.expovariate(1)
        if self._boot.is_alive and (slow := self._injector.take("slow_commit")):
            self._machine.trace.fault(slow.kind, f"for {slow.seconds:.3f} s")
            seconds = slow.seconds
        if self._delays.random() < 0.6:
            await self._machine.clock.sleep(seconds, shield=True)
            return fn()
        try:
            return fn()
        finally:
            await self._machine.clock.sleep(seconds, shield=True)
