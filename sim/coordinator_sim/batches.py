"""Many runs, shared out among processes."""

import multiprocessing
import time
import traceback
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TypeAlias

import attrs

from .faults import Fault
from .program import Loop
from .reports import SimulationFailed, Summary
from .search import crash_at
from .targets import Target

Trial: TypeAlias = tuple[int, str | None]
"""A seed, and the crash point that replaces its faults, if any."""


def schedule_for(crash: str | None) -> Sequence[Fault] | None:
    return None if crash is None else [] if crash == "none" else [crash_at(crash)]


@attrs.frozen
class Failure:
    seed: int
    check: str
    replay: str
    text: str


@attrs.frozen
class Result:
    summary: Summary
    cpu_seconds: float
    loop: Loop
    failure: Failure | None


def describe(failure: SimulationFailed) -> str:
    cause = traceback.format_exception(failure.__cause__) if failure.__cause__ else []
    return "".join([*cause, "\n" if cause else "", str(failure)])


def _run_trial(target: Target, trial: Trial) -> Result:
    seed, crash = trial
    began, summary, failure = time.process_time(), Summary(), None
    try:
        summary.add(target.load().check(seed, schedule_for(crash), shrink=crash is None))
    except SimulationFailed as failed:
        summary.add(failed.report)
        failed.replay += f" --crash {crash}" if crash else ""
        failure = Failure(seed, failed.check, failed.replay, describe(failed))
    except Exception as error:
        error.add_note(f"It was raised by seed {seed}.")
        raise
    return Result(summary, time.process_time() - began, target.loop_of(seed), failure)


def run_trials(target: Target, trials: Iterator[Trial], jobs: int) -> Iterator[Result]:
    """Results come in the order of the trials, so the first failure is the same for any number of jobs."""
    if jobs == 1:
        yield from map(partial(_run_trial, target), trials)
        return
    with multiprocessing.get_context("spawn").Pool(jobs) as pool:
        yield from pool.imap(partial(_run_trial, target), trials, chunksize=4)
