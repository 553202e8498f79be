"""Fixtures that every part of the suite shares."""

import os
import signal
from collections import Counter

import pytest

from .postgres_server import find_binaries, run_server


@pytest.fixture(scope="session", autouse=True)
def default_sigint():
    """A script's background job starts with SIGINT ignored, and so would each process that a test starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def lacking(package, variable="REQUIRE_POSTGRES"):
    _skip(f"{package} is not installed (on Debian: apt-get install {package})", variable)


def lacking_npm_packages(folder):
    _skip(
        f"Node or its packages are not installed (npm install in {os.path.relpath(folder)})",
        "REQUIRE_BROWSER",
    )


def _skip(reason, variable):
    if os.environ.get(variable) == "1":
        pytest.fail(f"{reason}, and {variable}=1 forbids skipping", pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def postgres_server():
    """A server of this test process's own, started when a test first needs it."""
    if find_binaries() is None:
        lacking("postgresql")
    with run_server() as server:
        yield server


@pytest.fixture
def postgres_database(postgres_server):
    """The URL of an empty Postgres database."""
    with postgres_server.database() as url:
        yield url


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def database(request, tmp_path):
    """The name of an empty database, once for each backend."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_server").emptied_database()
    return ":memory:" if request.param == "memory" else str(tmp_path / "test.db")


@pytest.fixture(params=["sqlite", "postgres"])
def durable_database(request, tmp_path):
    """Like `database`, for the backends that can be closed and opened again. Nothing has opened it yet."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_database")
    return str(tmp_path / "test.db")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, since many tests wait for a process or a disk."""
    return os.cpu_count() + 1


def pytest_collection_modifyitems(items):
    """The simulator's tests are the longest. Left to the end, they would keep one worker busy alone."""
    items.sort(key=lambda item: not item.nodeid.startswith("tests/sim/"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log a lone surrogate, which pytest-xdist cannot send between its processes."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


def pytest_terminal_summary(terminalreporter):
    """One line for each reason, where `-rs` would print hundreds."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count} skipped: {reason.removeprefix('Skipped: ')}")
