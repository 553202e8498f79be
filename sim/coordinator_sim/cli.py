"""The `coordinator-sim` command."""

import functools
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from coordinator_storage import CoordinatorError

from .batches import Failure, Trial, describe, run_trials, schedule_for
from .program import LOOPS, Loop
from .reports import SimulationFailed, Summary
from .targets import Target
from .trace import printable
from .workload import never_reached

COVERAGE_SEEDS = 300
"""A built-in sweep of at least this many seeds fails if it misses a fault or a required branch."""

_RARE_SEEDS = {"a head start ran out": 5000, "a permit lapsed": 1000}
"""These need a long time without a fault. Under 2% of seeds reach them, so a short sweep may well not."""

_EVERYWHERE_SCALE = 0.15


@click.group()
def main() -> None:
    """Crash-test a coordinator on a simulated disk and clock.

    SCENARIO is module:function, where the module also defines `agents`. Without one, the built-in
    workload runs.
    """


def _takes_target(*, scale: float) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @click.argument("scenario", required=False)
        @click.option("--feature", multiple=True, help="Run only this feature of the built-in workload.")
        @click.option("--scale", default=scale, callback=_check_scale, help="The built-in workload's size.")
        @click.option(
            "--loop",
            type=click.Choice(LOOPS),
            help="For the built-in handlers. Without it, even seeds use trio and odd ones asyncio.",
        )
        @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
        @functools.wraps(command)
        def with_target(
            scenario: str | None, feature: tuple[str, ...], scale: float, loop: Loop | None, **options: Any
        ) -> None:
            try:
                target = Target(scenario, feature, scale, loop, options.pop("compare", False))
                target.load()
                command(target, **options)
            except CoordinatorError as error:
                raise click.UsageError(printable(str(error))) from error

        return with_target

    return decorate


def _check_scale(context: click.Context, parameter: click.Parameter, scale: float) -> float:
    if not 0.01 <= scale <= 100:  # `FloatRange` lets NaN through.
        raise click.BadParameter("it must be from 0.01 to 100")
    return scale


def _parse_seeds(context: click.Context, parameter: click.Parameter, text: str) -> range:
    try:
        first, end = map(int, text.split(":"))
    except ValueError:
        raise click.BadParameter("write it as A:B, such as 0:1000") from None
    if not 0 < end - first <= 10**9:
        raise click.BadParameter("B must be above A, by at most a billion; B itself is not run")
    return range(first, end)


_jobs = click.option("--jobs", type=click.IntRange(1, 1024), default=1, help="How many processes to use.")
_keep_going = click.option("--keep-going", is_flag=True, help="Do not stop at the first failure.")
_compare = click.option(
    "--compare", is_flag=True, help="Require that each turn ends as it can without a restart."
)
_verbose = click.option(
    "--verbose", is_flag=True, help="Also count each fault and each branch of the runtime."
)


@main.command()
@_takes_target(scale=1.0)
@click.option("--seeds", default="0:1000", callback=_parse_seeds, show_default=True, help="From A up to B.")
@_jobs
@_keep_going
@_verbose
def run(target: Target, seeds: range, jobs: int, keep_going: bool, verbose: bool, as_json: bool) -> None:
    """Run many seeds, and say how they and their submissions ended."""
    outcome = _gather(target, ((seed, None) for seed in seeds), len(seeds), jobs, keep_going)
    if target.name is None and not outcome.failures:
        outcome.never_reached = never_reached(outcome.summary, target.features)
        outcome.lacks_coverage = any(
            len(seeds) >= _RARE_SEEDS.get(missed, COVERAGE_SEEDS) for missed in outcome.never_reached
        )
    outcome.show(as_json, verbose)
    sys.exit(outcome.has_failed)


@main.command()
@_takes_target(scale=_EVERYWHERE_SCALE)
@click.option("--seed", default=0, show_default=True, help="It decides all but the crash.")
@click.option("--full", is_flag=True, help="Crash in every single write to the disk too.")
@_compare
@_jobs
@_keep_going
@_verbose
def everywhere(
    target: Target, seed: int, full: bool, jobs: int, keep_going: bool, verbose: bool, as_json: bool
) -> None:
    """Crash once at every step boundary of one run, and at every stage of its commits."""
    try:
        trials: list[Trial] = [(seed, point) for point in target.load().crash_points(seed, full=full)]
    except SimulationFailed:
        trials = [(seed, "none")]
    outcome = _gather(target, iter(trials), len(trials), jobs, keep_going)
    outcome.show(as_json, verbose)
    sys.exit(outcome.has_failed)


@main.command()
@click.argument("seed", type=int)
@_takes_target(scale=1.0)
@click.option("--trace", type=click.Path(dir_okay=False, path_type=Path), help="Write a trace for Perfetto.")
@click.option("--shortest", is_flag=True, help="If it fails, show and trace the run with the fewest faults.")
@click.option("--crash", help="Replace the seed's faults by one crash, as `everywhere` names it, or by none.")
@_compare
def replay(
    target: Target, seed: int, trace: Path | None, shortest: bool, crash: str | None, as_json: bool
) -> None:
    """Run one seed, and show its timeline."""
    failure = None
    try:
        report = target.load().check(seed, schedule_for(crash))
    except SimulationFailed as failed:
        report, failure = failed.shortest if shortest else failed.report, describe(failed)
    if trace is not None:
        try:
            report.write_trace(trace)
        except OSError as error:
            raise click.FileError(str(trace), error.strerror) from error
    if as_json:
        names = ("seed", "digest", "crashes", "submissions", "seconds", "effects", "faults", "branches")
        fields = {name: getattr(report, name) for name in (*names, "outcomes", "errors")}
        click.echo(json.dumps(fields | {"failure": failure}))
    else:
        totals = f"{report.submissions} submissions, {report.crashes} crashes, digest {report.digest}"
        click.echo(f"{report.timeline()}\n\n{failure or f'seed {seed} passed: {totals}'}")
    sys.exit(failure is not None)


@attrs.define
class _Outcome:
    summary: Summary = attrs.field(factory=Summary)
    cpu_seconds: float = 0.0
    loops: Counter[str] = attrs.field(factory=Counter)
    failures: list[Failure] = attrs.field(factory=list)
    never_reached: list[str] = attrs.field(factory=list)
    lacks_coverage: bool = False

    @property
    def has_failed(self) -> bool:
        return bool(self.failures) or self.lacks_coverage

    def show(self, as_json: bool, verbose: bool) -> None:
        summary = self.summary
        if as_json:
            rest = {"cpu_seconds": self.cpu_seconds, "loops": self.loops, "never_reached": self.never_reached}
            failures = [attrs.asdict(failure) for failure in self.failures]
            click.echo(json.dumps({**attrs.asdict(summary, recurse=False), **rest, "failures": failures}))
            return
        if verbose:
            Console().print(_table("Fault", summary.faults), _table("Branch", summary.branches))
        for failure in self.failures:
            click.echo(f"{failure.text}\n")
        if self.never_reached and (verbose or self.lacks_coverage):
            click.echo(f"Never reached: {', '.join(self.never_reached)}")
        verdict = (
            "FAILED for lack of coverage" if self.lacks_coverage else "FAILED" if self.failures else "PASSED"
        )
        failed = len(self.failures)
        loops = " and ".join(f"{self.loops[loop]:,} on {loop}" for loop in LOOPS if self.loops[loop])
        click.echo(
            f"{verdict}. {summary.runs - failed:,} runs passed and {failed:,} failed ({loops}): "
            f"{summary.submissions:,} submissions, {summary.crashes:,} crashes and "
            f"{summary.seconds / 3600:,.1f} simulated hours, in {self.cpu_seconds:.1f} s of CPU"
        )
        click.echo(_outcomes(summary))


def _outcomes(summary: Summary) -> str:
    completed, aborted, failed = (summary.outcomes[name] for name in ("completed", "aborted", "failed"))
    causes = ", ".join(f"{count:,} {code}" for code, count in summary.errors.most_common())
    counts = f"Outcomes: {completed:,} completed, {aborted:,} aborted, {failed:,} failed"
    return f"{counts} ({causes})" if causes else counts


def _gather(target: Target, trials: Iterator[Trial], total: int, jobs: int, keep_going: bool) -> _Outcome:
    outcome, console = _Outcome(), Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        for result in progress.track(run_trials(target, trials, jobs), total, description="Simulating"):
            outcome.summary.add(result.summary)
            outcome.cpu_seconds += result.cpu_seconds
            outcome.loops[result.loop] += 1
            if result.failure is not None:
                outcome.failures.append(result.failure)
                if not keep_going:
                    break
    return outcome


def _table(heading: str, counts: Counter[str]) -> Table:
    table = Table(heading)
    table.add_column("Times", justify="right")
    for name, count in sorted(counts.items()):
        table.add_row(Text(printable(name)), f"{count:,}")
    return table
