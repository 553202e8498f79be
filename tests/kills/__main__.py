"""`python -m tests.kills`: kill a real daemon with SIGKILL, again and again, with every feature in use."""

import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import click

from ..postgres_server import find_binaries, run_server
from . import frameworks, stories
from .rounds import play_round
from .witness import ACROSS_A_KILL, CIRCUMSTANCES, Violation

FEATURES = stories.FEATURES + frameworks.FEATURES

KILLS_IN_A_ROUND = 20
"""Each round has a new database, so that checking it after a kill stays quick."""

COVERAGE_KILLS = 50
"""From this many on, each feature must also have been cut by a kill, and each circumstance have come up."""


def never_exercised(counts, kills):
    wanted = [*FEATURES]
    if kills >= COVERAGE_KILLS:
        wanted += [*(feature + ACROSS_A_KILL for feature in FEATURES), *CIRCUMSTANCES]
    return [name for name in wanted if not counts[name]]


def show(counts):
    click.echo(f"{'Feature':<36}{'Checked':>9}{'Across a kill':>15}")
    for feature in FEATURES:
        click.echo(f"{feature:<36}{counts[feature]:>9,}{counts[feature + ACROSS_A_KILL]:>15,}")
    click.echo(f"\n{'Circumstance':<36}{'Times':>9}")
    for name in CIRCUMSTANCES:
        click.echo(f"{name:<36}{counts[name]:>9,}")


@click.command()
@click.option("--kills", type=click.IntRange(1), default=100, show_default=True)
@click.option("--postgres", is_flag=True, help="Start a Postgres server, and use that in place of SQLite.")
def main(kills, postgres):
    """Kill a real daemon at random moments, and check all that it does against a witness outside it."""
    if postgres and find_binaries() is None:
        raise click.UsageError("--postgres needs a server's programs (on Debian: apt-get install postgresql)")
    counts, source, began = Counter(), random.Random(), time.monotonic()
    with ExitStack() as exits:
        server = exits.enter_context(run_server()) if postgres else None
        while (left := kills - counts["kills"]) > 0:
            folder = Path(tempfile.mkdtemp(prefix="coordinator-kills-"))
            with ExitStack() as round_exits:
                database = (
                    round_exits.enter_context(server.database()) if server else str(folder / "kills.db")
                )
                try:
                    counts += play_round(database, folder, min(left, KILLS_IN_A_ROUND), source)
                except Violation as violation:
                    sys.exit(f"FAILED. {violation}\nWhat the witness heard is kept in {folder}.")
            shutil.rmtree(folder)
            click.echo(f"{counts['kills']:,} of {kills:,} kills", err=True)
    show(counts)
    if missing := never_exercised(counts, kills):
        sys.exit(f"FAILED for lack of coverage. Never exercised: {', '.join(missing)}")
    click.echo(
        f"\nPASSED. {counts['kills']:,} kills on {'Postgres' if postgres else 'SQLite'}: "
        f"{counts['turns']:,} turns and {counts['checks']:,} checks, in {time.monotonic() - began:.0f} s"
    )


if __name__ == "__main__":
    main()
