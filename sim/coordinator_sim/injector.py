"""Carries out a schedule of faults."""

import random
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import attrs

from .disk import DATABASE, Call, FileName
from .faults import CRASHES, Fault
from .machine import Machine
from .points import FAULTS_AT

_DISK_ERRORS = {"write_error": "write", "sync_error": "sync"}


class DiskCall(NamedTuple):
    call: Call
    file: FileName
    tick: int


@attrs.define(eq=False)
class _Trap:
    """A fault that waits for a certain call to the disk."""

    fault: Fault
    calls_left: int
    boot: int

    def counts(self, call: Call, name: FileName, boot: int) -> bool:
        if self.fault.kind in _DISK_ERRORS:
            return call == _DISK_ERRORS[self.fault.kind]
        match self.fault.moment:
            case "sync":
                return call == "sync"
            case "checkpoint":
                return name == DATABASE
            case "recovery":
                return boot > self.boot
        return True


class Injector:
    def __init__(
        self, machine: Machine, schedule: Iterable[Fault], disk_log: list[DiskCall] | None = None
    ) -> None:
        self.ticks = 0
        self.is_calm = False
        self.ready: defaultdict[str, list[Fault]] = defaultdict(list)
        """By kind, the faults that strike the next commit, point or client call that they fit."""
        self._machine = machine
        self._due = deque(sorted(schedule, key=lambda fault: fault.tick))
        self._traps: list[_Trap] = []
        self._after_reopening: list[Fault] = []
        self._disk_log = disk_log
        if disk_log is not None:
            machine.disk.before_call = self._before_disk_call

    def calm(self) -> None:
        """Let no more faults happen."""
        self.is_calm = True
        self._due = deque(fault for fault in self._due if fault.outlasts_calm)
        self._traps = [trap for trap in self._traps if trap.fault.outlasts_calm]
        self._after_reopening.clear()
        self.ready.clear()
        self._machine.disk.is_full, self._machine.disk.before_read = False, None

    def tick(self) -> None:
        self.ticks += 1
        while self._due and self._due[0].tick <= self.ticks:
            self._arm(self._due.popleft())

    def take(self, kind: str) -> Fault | None:
        return self.ready[kind].pop(0) if self.ready.get(kind) else None

    def take_at(self, point: str) -> Fault | None:
        """The fault to raise at a named point, if one is ready for it."""
        ready = self.ready.get(FAULTS_AT.get(point, ""))
        for fault in ready or ():
            # Half of the actor crashes wait for a rare point, where more is under way.
            if point != "actor.message" or fault.seed % 2:
                self.ready[fault.kind].remove(fault)
                return fault
        return None

    def opened(self) -> None:
        while self._after_reopening:
            fault = self._after_reopening.pop(0)
            self._arm(attrs.evolve(fault, moment="delay" if fault.moment == "reopening" else "sync"))

    def _arm(self, fault: Fault) -> None:
        match fault.moment:
            case "tick":
                self._strike(fault)
            case "delay":
                self._machine.clock.call_later(fault.delay, partial(self._strike, fault))
            case "reopening" | "first sync":
                self._after_reopening.append(fault)
            case "sync":
                self._set_trap(fault, 1)
            case _:
                self._set_trap(fault, fault.count)

    def _strike(self, fault: Fault) -> None:
        machine = self._machine
        if machine.halted_at is not None or (self.is_calm and not fault.outlasts_calm):
            return
        if fault.kind in CRASHES:
            self._crash(fault)
        elif fault.kind == "restart":
            machine.request_restart(skip_drain=fault.seed % 3 == 0)
        elif fault.kind in _DISK_ERRORS:
            self._set_trap(fault, fault.count if fault.kind == "write_error" else 1 + fault.seed % 2)
        elif fault.kind == "read_error":
            machine.disk.before_read = partial(self._before_read, iter(range(fault.count - 1)))
        elif fault.kind == "disk_full":
            machine.trace.fault(fault.kind, f"for {fault.seconds:.3f} s")
            machine.disk.is_full = True
            machine.clock.call_later(fault.seconds, partial(setattr, machine.disk, "is_full", False))
        elif fault.kind in ("clock_forward", "clock_back"):
            machine.jump_clock(fault.seconds if fault.kind == "clock_forward" else -fault.seconds)
        elif fault.kind == "pause":
            machine.trace.fault(fault.kind, f"for {fault.seconds:.3f} s")
            machine.clock.now += fault.seconds
        else:
            self.ready[fault.kind].append(fault)

    def _crash(self, fault: Fault, detail: str = "") -> None:
        machine = self._machine
        boot = machine.boots[-1]
        if boot.is_alive and boot.number > 1 and not boot.is_open:
            machine.trace.faults["crash_in_recovery"] += 1
        if boot.is_alive or fault.kind == "power_loss":
            machine.crash(fault.kind, random.Random(fault.seed), detail)

    def _before_read(self, sound_reads: Iterator[int]) -> bool:
        if next(sound_reads, None) is not None:
            return True
        self._machine.disk.before_read = None
        self._machine.trace.fault("read_error")
        return False

    def _set_trap(self, fault: Fault, calls: int) -> None:
        self._traps.append(_Trap(fault, calls, len(self._machine.boots)))
        self._machine.disk.before_call = self._before_disk_call

    def _before_disk_call(self, call: Call, name: FileName) -> bool:
        machine = self._machine
        if self._disk_log is not None:
            self._disk_log.append(DiskCall(call, name, self.ticks))
        for trap in self._traps:
            if trap.counts(call, name, len(machine.boots)):
                trap.calls_left -= 1
                if trap.calls_left <= 0:
                    self._traps.remove(trap)
                    return self._spring(trap.fault, f"in a {call} of db{name}", name == DATABASE)
        if not self._traps and self._disk_log is None:
            machine.disk.before_call = None
        return True

    def _spring(self, fault: Fault, detail: str, in_checkpoint: bool) -> bool:
        trace = self._machine.trace
        if fault.kind in _DISK_ERRORS:
            trace.fault(fault.kind, detail)
        else:
            trace.faults["crash_in_checkpoint" if in_checkpoint else "crash_in_commit"] += 1
            self._crash(fault, detail)
        return False
