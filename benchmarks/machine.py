"""What the figures were measured on, and what this process holds of it. Linux only."""

import os
import platform
import re
import sqlite3
import statistics
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path
from time import perf_counter
from typing import Any

import apsw

_PACKAGES = {"trio", "psycopg", "dbos", "huey"}
_ROOT = Path(__file__).parent.parent
_MEASURED = ("coordinator", "storage", "benchmarks", ":!benchmarks/results", ":!benchmarks/report")


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def _sync_ms(folder: Path) -> float:
    durations = []
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        for _ in range(50):
            started_at = perf_counter()
            file.write(bytes(4096))
            os.fsync(file.fileno())
            durations.append(perf_counter() - started_at)
    return 1000 * statistics.median(durations)


def describe_code(root: Path = _ROOT) -> str | None:
    """The last commit that changed what is measured, and whether it was edited since. `None` outside git."""

    def git(*arguments: str) -> str:
        done = subprocess.run(["git", *arguments, "--", *_MEASURED], cwd=root, capture_output=True, text=True)
        return done.stdout.strip()

    commit = git("log", "-1", "--format=%h")
    return f"{commit}{'-edited' if git('status', '--porcelain') else ''}" if commit else None


def setup_of(machine: dict[str, Any]) -> str:
    """The hardware and the versions, which must be the same for figures to be compared."""
    versions = ", ".join(f"{package} {version}" for package, version in machine["versions"].items())
    return "{processor}, {cores} cores, {memory_gib} GiB; ".format(**machine) + versions


def describe_machine(folder: Path) -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {package.name: package.version for package in metadata.distributions()}
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
        "sync_ms": _sync_ms(folder),
        "versions": {
            "Python": platform.python_version(),
            "SQLite in apsw": apsw.sqlite_lib_version(),
            "SQLite in sqlite3": sqlite3.sqlite_version,
            **{name: installed[name] for name in sorted(_PACKAGES & installed.keys())},
        },
    }
