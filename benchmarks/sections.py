"""Each section yields its trials in the order that they run, and holds what they share meanwhile."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import attrs

from .probes.aged import TEMPLATE_TURNS
from .results import Results
from .settings import CANDIDATES, best_settings, name_of
from .trial import Trial
from .workloads import WORKLOADS

T = TypeVar("T")

SCALING_SIZES = {"backlog": 500, "sessions": 1000, "history": 5000}
SHARING_CASES = (
    ("local", "asyncio"),
    ("follower", "asyncio"),
    ("blocking", "asyncio"),
    ("local", "trio"),
    ("follower", "trio"),
)
POSTGRES_CASES = ("postgres-sessions-100", "postgres-one-in-flight")


@attrs.frozen(kw_only=True)
class Plan:
    scratch: Path
    rounds: int
    seconds: float
    turns_each: int
    scale: float
    workloads: Sequence[str]
    contenders: Sequence[str]
    tuning: Results | None

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def interleave(self, *groups: Sequence[T], times: int = 1) -> Iterator[T]:
        """Every round runs every group, and a different member of each goes first."""
        for number in range(self.rounds * times):
            for group in filter(None, groups):
                first = number % len(group)
                yield from (*group[first:], *group[:first])

    def wants(self, case: str, contender: str) -> bool:
        return case.removeprefix("postgres-") in self.workloads and contender in self.contenders

    def trial(self, case: str, contender: str, **arguments: Any) -> Trial:
        workload = case.removeprefix("postgres-")
        if contender in ("dbos", "huey"):
            arguments = best_settings(self.tuning, contender, case) | arguments
        arguments |= {"workload": workload, "seconds": self.seconds, "turns_each": self.turns_each}
        function = f"contenders.{contender}:measure"
        return Trial(case, contender, function, arguments, WORKLOADS[workload].sync_delay_ms)


def _on_postgres(trials: Sequence[Trial]) -> Iterator[Trial]:
    """Give each Postgres case a new database, all on one private server with the default settings."""
    with ExitStack() as stack:
        server = None
        for trial in trials:
            if not trial.case.startswith("postgres-"):
                yield trial
                continue
            from tests.postgres_server import run_server

            server = server or stack.enter_context(run_server(settings={}))
            with server.database() as url:
                yield attrs.evolve(trial, arguments={**trial.arguments, "database": url})


def tuning(plan: Plan) -> Iterator[Trial]:
    groups = (
        [
            attrs.evolve(plan.trial(case, peer, **settings), case=name_of(case, settings))
            for settings in candidates
        ]
        for (peer, case), candidates in CANDIDATES.items()
        if plan.wants(case, peer)
    )
    return _on_postgres(list(plan.interleave(*groups)))


def peers(plan: Plan) -> Iterator[Trial]:
    groups = (
        [plan.trial(name, contender) for contender in load.contenders if plan.wants(name, contender)]
        for name, load in WORKLOADS.items()
    )
    return plan.interleave(*groups)


def postgres(plan: Plan) -> Iterator[Trial]:
    groups = (
        [plan.trial(case, contender) for contender in ("ours", "dbos", "huey") if plan.wants(case, contender)]
        for case in POSTGRES_CASES
    )
    return _on_postgres(list(plan.interleave(*groups)))


def profile(plan: Plan) -> Iterator[Trial]:
    yield Trial("profile", "ours", "probes.profile:measure", {"seconds": 20 * plan.seconds})


def commits(plan: Plan) -> Iterator[Trial]:
    yield Trial("commits", "ours", "probes.commits:measure")


def scaling(plan: Plan) -> Iterator[Trial]:
    def trial(job: str, times: int) -> Trial:
        arguments = {"job": job, "size": plan.scaled(SCALING_SIZES[job]) * times}
        return Trial(f"{job}-{times}x", "ours", "probes.scaling:measure", arguments)

    return plan.interleave(*([trial(job, 1), trial(job, 10)] for job in SCALING_SIZES))


def parked(plan: Plan) -> Iterator[Trial]:
    database, turns = str(plan.scratch / "parked.db"), plan.scaled(10_000)
    for case, arguments in {
        "empty": {"database": None, "turns": 0, "to_park": 0},
        "parked": {"database": database, "turns": turns, "to_park": turns},
        "parked-asyncio": {"database": None, "turns": turns, "to_park": turns, "on_asyncio": True},
        "restarted": {"database": database, "turns": turns, "to_park": 0},
    }.items():
        yield Trial(case, "ours", "probes.parked:measure", {**arguments, "lease": 2 * plan.seconds})


def schedules(plan: Plan) -> Iterator[Trial]:
    arguments = {"idle": plan.scaled(100_000), "due": plan.scaled(10_000)}
    yield Trial("schedules", "ours", "probes.schedules:measure", arguments)


def directory(plan: Plan) -> Iterator[Trial]:
    hooked = attrs.evolve(plan.trial("sessions-100", "ours"), case="with")
    unhooked = attrs.evolve(hooked, case="without", function="probes.unhooked:measure")
    return plan.interleave([hooked, unhooked], times=2)


def names(plan: Plan) -> Iterator[Trial]:
    arguments = {"sizes": [plan.scaled(100), plan.scaled(100_000)], "sends": plan.scaled(1000)}
    yield Trial("names", "ours", "probes.names:measure", arguments)


def sharing(plan: Plan) -> Iterator[Trial]:
    def trial(caller: str, loop: str) -> Trial:
        arguments = {"caller": caller, "loop": loop, "seconds": plan.seconds}
        return Trial(f"{caller}-{loop}", "ours", "probes.sharing:send", arguments)

    takeover = Trial("takeover", "ours", "probes.sharing:takeover")
    return plan.interleave([*(trial(*case) for case in SHARING_CASES), takeover])


def aged(plan: Plan) -> Iterator[Trial]:
    copies = plan.scaled(1_000_000 // TEMPLATE_TURNS)
    full = str(plan.scratch / "aged.db")
    yield Trial("size", "ours", "probes.aged:size", {"copies": plan.scaled(50)})
    yield Trial("fill", "ours", "probes.aged:fill", {"database": full, "copies": copies})
    for number, case in enumerate(plan.interleave(["empty", "aged"])):
        database = full if case == "aged" else str(plan.scratch / f"empty-{number}.db")
        if case == "empty":
            yield Trial("create", "ours", "probes.aged:create", {"database": database})
        arguments = {"database": database, "copies": copies, "seconds": plan.seconds}
        yield Trial(case, "ours", "probes.aged:measure", arguments)


def console(plan: Plan) -> Iterator[Trial]:
    database, copies = str(plan.scratch / "console.db"), plan.scaled(1_000_000 // TEMPLATE_TURNS)
    yield Trial("fill", "ours", "probes.aged:fill", {"database": database, "copies": copies})
    trouble = {"database": database, "count": plan.scaled(10_000)}
    yield Trial("trouble", "ours", "probes.pages:add_trouble", trouble)
    yield Trial("pages", "ours", "probes.pages:measure", {"database": database, "copies": copies})
    from tests.postgres_server import run_server

    with run_server(settings={}) as server:
        yield Trial("copy", "ours", "probes.pages:copy", {"database": database, "url": server.url()})
        arguments = {"database": server.url(), "copies": copies}
        yield Trial("postgres-pages", "ours", "probes.pages:measure", arguments)


def soak(plan: Plan) -> Iterator[Trial]:
    arguments = {"turns": plan.scaled(1_000_000), "sessions": plan.scaled(100_000), "retain": plan.scaled(10)}
    yield Trial("soak", "ours", "probes.soak:measure", arguments, timeout_seconds=None)


SECTIONS: dict[str, Callable[[Plan], Iterator[Trial]]] = {
    section.__name__: section
    for section in (
        tuning,
        peers,
        postgres,
        profile,
        commits,
        scaling,
        parked,
        schedules,
        directory,
        names,
        sharing,
        aged,
        console,
        soak,
    )
}
