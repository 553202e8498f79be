"""The `coordinator` command."""

import click

from .copy import copy


@click.group(commands=[copy])
@click.version_option(package_name="session-coordinator")
def main() -> None:
    """Durable, ordered message handling for AI-agent daemons."""
