"""`python -m benchmarks`."""

import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from .machine import describe_code, describe_machine
from .report import render, rewrite
from .results import Results, load_results
from .sections import SECTIONS, Plan
from .settings import SETTINGS, is_tuned
from .trial import Figures, TrialFailed
from .workloads import CONTENDERS, WORKLOADS

_KEPT_RESULTS = Path(__file__).parent / "results"
_PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
_ON_REQUEST = ("soak",)
_TUNED = ("peers", "postgres")
_FULL = {"rounds": 3, "seconds": 1.5, "turns_each": 3, "scale": 1}
"""A run with less of any of these does not replace the results that are kept."""
_FOLDER = click.Path(file_okay=False, path_type=Path)
_POSITIVE = click.FloatRange(min=0, min_open=True)


@click.group(invoke_without_command=True)
@click.option(
    "-s",
    "--section",
    "sections",
    multiple=True,
    type=click.Choice(list(SECTIONS)),
    help="Repeatable.  [default: all but soak]",
)
@click.option("-w", "--workload", "workloads", multiple=True, type=click.Choice(list(WORKLOADS)))
@click.option("-c", "--contender", "contenders", multiple=True, type=click.Choice(list(CONTENDERS)))
@click.option("--rounds", type=click.IntRange(min=1), default=_FULL["rounds"], show_default=True)
@click.option(
    "--seconds",
    type=_POSITIVE,
    default=_FULL["seconds"],
    show_default=True,
    help="The least that a measurement lasts.",
)
@click.option(
    "--turns-each",
    type=click.IntRange(min=0),
    default=_FULL["turns_each"],
    show_default=True,
    help="The least turns in a measurement, for each client.",
)
@click.option("--scale", type=click.FloatRange(0, 1, min_open=True), default=1, help="Shrinks fixed sizes.")
@click.option(
    "--results",
    "folder",
    type=_FOLDER,
    help="Where the JSON goes.  [default: benchmarks/results, or nowhere for a narrowed or short run]",
)
@click.pass_context
def main(
    context: click.Context,
    sections: tuple[str, ...],
    workloads: tuple[str, ...],
    contenders: tuple[str, ...],
    folder: Path | None,
    **options: Any,
) -> None:
    """Measure the coordinator beside its peers. The databases go in $TMPDIR."""
    if context.invoked_subcommand:
        return
    is_partial = bool(workloads or contenders)
    is_kept = not is_partial and all(options[name] >= least for name, least in _FULL.items())
    folder = folder or (_KEPT_RESULTS if is_kept else None)
    sections = sections or (("peers",) if is_partial else tuple(s for s in SECTIONS if s not in _ON_REQUEST))
    tuning, measured = (load_results(_KEPT_RESULTS) | load_results(folder or _KEPT_RESULTS)).get("tuning"), {}
    for name in (name for name in SECTIONS if name in sections):
        with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
            plan = Plan(
                scratch=Path(scratch),
                workloads=workloads or list(WORKLOADS),
                contenders=contenders or list(CONTENDERS),
                tuning=measured.get("tuning", tuning),
                **options,
            )
            results = Results(describe_machine(plan.scratch), options, commit=describe_code())
            if is_kept and name in _TUNED and not is_tuned(plan.tuning, results.machine):
                raise click.ClickException(
                    "the peers' settings were not chosen on this machine with these versions; add `-s tuning`"
                )
            measured[name] = _run_section(name, plan, results)
        if folder:
            results.save(folder / f"{name}.json")
    click.echo("\n\n".join(render(measured).values()))


def _run_section(name: str, plan: Plan, results: Results) -> Results:
    with closing(SECTIONS[name](plan)) as trials:
        for trial in trials:
            try:
                figures = trial.run(plan.scratch)
            except TrialFailed as error:
                raise click.ClickException(str(error)) from None
            measurement = {"case": trial.case, "contender": trial.contender, "figures": figures}
            if settings := {key: trial.arguments[key] for key in SETTINGS if key in trial.arguments}:
                measurement["settings"] = settings
            results.measurements.append(measurement)
            click.echo(f"{name}: {trial.case}, {trial.contender} {_headline(figures)}", err=True)
    if not results.measurements:
        raise click.ClickException(f"in `{name}`, none of those contenders runs any of those workloads")
    return results


def _headline(figures: Figures) -> str:
    names = ("turns_per_second", "p50_ms", "seconds")
    return " ".join(f"{name}={figures[name]:,.2f}" for name in names if name in figures)


@main.command()
@click.option("--results", "folder", type=_FOLDER, default=_KEPT_RESULTS)
@click.option("--page", type=click.Path(exists=True, dir_okay=False, path_type=Path), default=_PAGE)
def report(folder: Path, page: Path) -> None:
    """Rewrite the marked regions of the page from the results, and draw its charts beside it."""
    from .report.charts import draw_charts

    if not (measured := load_results(folder)):
        raise click.ClickException(f"there are no results in {folder}; run `make bench` first")
    page.write_text(rewrite(page.read_text(), render(measured) | draw_charts(measured, page.parent)))


if __name__ == "__main__":
    main()
