"""One run: faults on, then faults off until everything has finished, then the audit of the file."""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import apsw
import trio

from coordinator import ReplayMismatch
from coordinator_storage import InvalidInput, Unavailable, open_store
from coordinator_storage.errors import unwrapped
from coordinator_storage.values import check_seconds

from .audit import Audit
from .client import Client
from .clock import Stalled
from .determinism import run_repeatably, stream
from .disk import Disk
from .faults import Fault, draw_schedule
from .injector import DiskCall, Injector
from .machine import Machine, is_alive
from .points import InjectedFault
from .process import Process
from .program import Setup
from .recording import Recording
from .reports import Report
from .vfs import Mount
from .witness import Ending, Witness
from .world import World, current_world

_DEFAULT_LEASE_SECONDS = 30.0
_FAULTY_DRAIN_SECONDS = 60.0
_UNWINDING_READINGS = 100_000
_SMALL_PAGE_BYTES = 1024


@cache
def _empty_database() -> bytes:
    """Most runs start from this, since creating the tables would be much of a short run's work."""

    async def create(path: Path) -> None:
        async with open_store(path):
            pass

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "empty.db")
        with closing(apsw.Connection(str(path))) as connection:
            connection.execute(f"pragma page_size={_SMALL_PAGE_BYTES}; vacuum")
        trio.run(create, path)
        with closing(apsw.Connection(str(path))) as connection:  # As in a file that was migrated.
            connection.execute("delete from coordinator_wiped")
        return path.read_bytes()


class _LogReader(logging.Handler):
    """The runtime survives a bug of its own by restarting something. Here that must fail the run."""

    def __init__(self, machine: Machine, witness: Witness) -> None:
        super().__init__()
        self._witness = witness
        self._machine = machine
        self._errors_seen: Counter[Mount] = Counter()

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if not is_alive() or (error is not None and error is self._witness.last_raised):
            return
        if error is None:
            self._judge_journal(record)
        elif isinstance(error, ReplayMismatch):  # One among branches is known only once the handler returns.
            self._witness.saw_mismatch("a turn", error, error)
        # `Unavailable` only passes on some other failure, which is judged where it arose.
        elif not isinstance(error := unwrapped(error), InjectedFault | Unavailable):
            self._machine.fail("internal error", f"{record.getMessage()}: {error!r}", error)

    def _judge_journal(self, record: logging.LogRecord) -> None:
        """The journal takes any exception in a commit for the disk's, and logs it with no traceback."""
        mount = self._machine.boots[-1].mount
        for error in record.args or ():
            if isinstance(error, Exception):
                if mount.errors == self._errors_seen[mount]:
                    self._machine.fail("internal error", f"with a sound disk, {record.getMessage()}", error)
                self._errors_seen[mount] = mount.errors

    @contextmanager
    def installed(self) -> Iterator[None]:
        logger = logging.getLogger("coordinator")
        usual = logger.handlers, logger.propagate, logger.level
        logger.handlers, logger.propagate = [self], False
        logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            logger.handlers, logger.propagate = usual[:2]
            logger.setLevel(usual[2])


class _Run:
    def __init__(
        self, setup: Setup, machine: Machine, injector: Injector, recording: Recording | None
    ) -> None:
        self._setup = setup
        self._machine = machine
        self.injector = injector
        self.witness = Witness(machine, setup.tolerate, recording)
        self.process = Process(machine, self.injector, self.witness, setup)
        self.world = World(Client(machine, self.injector, self.process, self.witness))
        self.stage = "the first open"
        self.stored_endings: dict[str, Ending] = {}

    async def main(self) -> None:
        machine = self._machine
        current_world.set(self.world)
        with machine.scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.process.run, nursery)
                try:
                    await self._play_in_time()
                except Exception as group:
                    self._blame_scenario(unwrapped(group))
                finally:
                    machine.halt()
                    machine.clock.allow(_UNWINDING_READINGS)

    def give_up(self, error: BaseException) -> None:
        if isinstance(error, Stalled):  # After the end, that is only a handler that will not unwind.
            self._machine.fail("liveness", f"{self.stage} did not finish: {error}")
        else:
            self._machine.is_judging = True
            self._machine.fail("internal error", f"{unwrapped(error)!r} brought the event loop down", error)

    async def _play_in_time(self) -> None:
        with trio.move_on_after(self._setup.time_limit) as limit:
            await self.process.serving()
            self.stage = "the scenario"
            await self._setup.scenario(self.world)
            self.stage = "the work that the scenario left"
            with trio.move_on_after(_FAULTY_DRAIN_SECONDS):
                await self.world.hub.wait_idle()
            self.world.calm()
            await self._drain()
            self.stage = "the last stop"
            while not await self.process.shut_down():
                await self._drain()
        if limit.cancelled_caught:
            limit_text = f"{self._setup.time_limit:g} simulated seconds"
            self._machine.fail("liveness", f"{self.stage} did not finish within {limit_text}")

    async def _drain(self) -> None:
        hub, patience = self.world.hub, _FAULTY_DRAIN_SECONDS
        while True:
            with trio.move_on_after(patience):
                await hub.wait_idle()
                return
            patience *= 2
            for question in await hub.questions():
                if question.expires_at is None:  # Nobody is left to answer it.
                    await hub.abort(question.submission_id)

    def audit(self) -> int:
        """Judge what survives one last power loss, and return how many submissions there were."""
        machine = self._machine
        machine.is_judging, machine.disk.before_call = True, None
        machine.disk.lose_power(stream(machine.seed, "last power loss"))
        mount = machine.mount()
        has_retention = self._setup.options.get("retain") is not None
        try:
            with closing(apsw.Connection(str(mount.path), vfs=mount.name)) as file:
                audit = Audit(file, self.witness, has_retention=has_retention, now_ms=machine.now_ms())
                for finding in audit.findings():
                    machine.fail(*finding)
                self.stored_endings = audit.endings()
                if (recording := self.witness.recording) is not None:
                    endings = self.stored_endings | self.witness.endings
                    recording.finish(file, endings, has_retention=has_retention)
                for inspection in self.world._inspections:
                    self._inspect(inspection, file)
                return int(file.execute("select count(*) from submissions").get)
        except apsw.Error as error:
            machine.fail("integrity", f"the file cannot be read: {error}", error)
        return 0

    def _inspect(self, inspection: Callable[[apsw.Connection], object], file: apsw.Connection) -> None:
        try:
            inspection(file)
        except Exception as error:
            self._blame_scenario(error)

    def _blame_scenario(self, error: BaseException) -> None:
        self._machine.fail("scenario", f"{type(error).__name__}: {error}".removesuffix(": "), error)


def run(
    setup: Setup,
    seed: int,
    schedule: Sequence[Fault] | None = None,
    disk_log: list[DiskCall] | None = None,
    *,
    recording: Recording | None = None,
) -> Report:
    """Run one seed, under its own schedule of faults or the one given. A failure is in the report.

    Each call that changes the disk is added to `disk_log`, and what the turns do to `recording`.
    """
    if trio.lowlevel.in_trio_run():
        raise InvalidInput("a simulation runs its own event loop; call it from a plain `def`")
    if isinstance(seed, bool) or not isinstance(seed, int):
        raise InvalidInput(f"a seed is an integer, not {seed!r:.60}")
    if schedule is None:
        lease = check_seconds(setup.options.get("lease", _DEFAULT_LEASE_SECONDS), "lease")
        schedule = draw_schedule(setup.faults, seed, lease)
    disk = Disk(b"" if stream(seed, "first file").random() < 0.1 else _empty_database())
    with tempfile.TemporaryDirectory(prefix="coordinator-sim-") as folder:
        machine = Machine(seed, disk, Path(folder).resolve(), setup.starts_at_ms)
        one = _Run(setup, machine, Injector(machine, schedule, disk_log), recording)
        scheduling = recording.timing.scheduling if recording else None
        try:
            with _LogReader(machine, one.witness).installed():
                run_repeatably(one.main, scheduling or seed, machine.clock, one.give_up)
            disk_calls = disk.calls
            stored = one.audit() if machine.violation is None else 0
        finally:
            machine.unmount_all()
    if one.process.refusal is not None:
        raise one.process.refusal
    # The file has those that no client waited for, and the witness those that were deleted since.
    endings = one.stored_endings | one.witness.endings
    return Report(
        seed=seed,
        digest=machine.trace.digest(),
        crashes=machine.crashes,
        submissions=max(stored, len({*endings, *one.witness.admissions, *one.witness.attempts})),
        seconds=machine.halted_at or 0.0,
        ticks=one.injector.ticks,
        disk_calls=disk_calls,
        work=machine.clock.readings,
        effects=machine.effects,
        faults=machine.trace.faults,
        branches=machine.trace.branches,
        schedule=tuple(schedule),
        trace=tuple(machine.trace.events),
        violation=machine.violation,
        outcomes=Counter(ending.outcome for ending in endings.values()),
        errors=Counter(str(ending.error_code) for ending in endings.values() if ending.outcome == "failed"),
    )
