"""What an installation holds, and what importing it costs."""

import ast
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

CHECKOUT = Path(__file__).parent.parent
SOURCES = {
    "coordinator": CHECKOUT,
    "coordinator_storage": CHECKOUT / "storage",
    "coordinator_sim": CHECKOUT / "sim",
}
FRAMEWORKS = {"pydantic_ai", "agents", "langgraph"}
DISTRIBUTIONS = {
    "agents": "openai_agents",
    "pydantic_ai": "pydantic_ai_slim",
    "pydantic_core": "pydantic",
    "opentelemetry": "opentelemetry_api",
}
EXTRAS = {
    "starlette",
    "sse_starlette",
    "h11",
    "h2",
    "httpx",
    "jinja2",
    "psycopg",
    "pytest",
    "hypothesis",
    "opentelemetry",
    "prometheus_client",
    *FRAMEWORKS,
}


def loaded_by(module, folder):
    script = f"import sys, {module}; print(*sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, check=True
    )
    return {name.partition(".")[0] for name in result.stdout.split()}


def test_the_library_loads_no_extra_and_no_library_of_the_commands(tmp_path):
    (tmp_path / "storage.py").write_text("raise ImportError('this one belongs to the host')")
    loaded = loaded_by("coordinator", tmp_path)
    assert "coordinator_storage" in loaded
    assert not loaded & {*EXTRAS, "click", "rich", "coordinator_sim"}


def test_the_commands_need_no_extra_to_start(tmp_path):
    assert not loaded_by("coordinator.cli", tmp_path) & EXTRAS


def imported_in(folder):
    nodes = [node for path in folder.rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - SOURCES.keys()


@pytest.mark.parametrize(
    ("package", "extras", "others"),
    [
        ("coordinator", ["http", "langgraph", "openai-agents", "pydantic-ai", "tracing"], set()),
        ("coordinator_storage", ["postgres"], {"pytest"}),  # Whoever runs the contract suites has it.
        ("coordinator_sim", [], set()),
    ],
)
def test_every_library_that_is_imported_is_declared_with_a_lower_bound(package, extras, others):
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    lines = sum((project["optional-dependencies"][extra] for extra in extras), project["dependencies"])
    declared = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in lines if ">=" in line}
    imported = {DISTRIBUTIONS.get(name, name) for name in imported_in(SOURCES[package] / package)}
    assert imported - declared == others


WITHOUT_A_PRIVATE_NAME = """
import sys, anyio._backends._asyncio, trio
exec(sys.argv[1])
from coordinator import Agent, InvalidInput
from coordinator_sim import simulate
async def echo(turn):
    return turn.message.body
async def scenario(world):
    await world.hub.session("echo", "alice").prompt("hello")
try:
    simulate(scenario, agents=[Agent("echo", echo)], seed=1, handlers=sys.argv[2])
    print("it ran")
except InvalidInput as error:
    print(error)
"""
NO_TRIO_SWITCH = "sys.modules['trio._core._run'] = type(sys)('trio._core._run')"
NO_ANYIO_THREADS = "del anyio._backends._asyncio.AsyncIOBackend.run_sync_in_worker_thread"


@pytest.mark.parametrize(
    ("change", "handlers", "expected"),
    [
        (NO_TRIO_SWITCH, "trio", r"trio [\d.]+ lacks .*_ALLOW_DETERMINISTIC.*session-coordinator\[sim]"),
        (NO_ANYIO_THREADS, "asyncio", r"anyio [\d.]+ lacks .*run_sync_in_worker.*session-coordinator\[sim]"),
        (NO_ANYIO_THREADS, "trio", "it ran"),
    ],
    ids=["trio", "anyio", "anyio, which trio handlers do not need"],
)
def test_the_simulator_names_a_library_that_lacks_a_private_name(change, handlers, expected):
    command = [sys.executable, "-c", WITHOUT_A_PRIVATE_NAME, change, handlers]
    assert re.search(expected, subprocess.check_output(command, text=True))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    (path,) = WheelBuilder(str(CHECKOUT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(path) as archive:
        yield archive


def test_the_wheel_holds_the_three_typed_packages_and_nothing_else(wheel):
    shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    modules = {
        path.relative_to(folder).as_posix()
        for package, folder in SOURCES.items()
        for path in (folder / package).rglob("*.py")
    }
    console = {path.relative_to(CHECKOUT).as_posix() for path in CHECKOUT.glob("coordinator/console/[st]*/*")}
    assert {"coordinator/console/static/console.js", "coordinator/console/templates/turn.html"} < console
    assert shipped == modules | console | {f"{package}/py.typed" for package in SOURCES}


def test_the_wheel_installs_both_commands(wheel):
    (name,) = (name for name in wheel.namelist() if name.endswith("/entry_points.txt"))
    scripts = wheel.read(name).decode().splitlines()
    assert {"coordinator = coordinator.cli:main", "coordinator-sim = coordinator_sim.cli:main"} <= set(
        scripts
    )


def test_nothing_is_raised_inside_except_star():
    """Python 3.11.2, which Debian 12 has, would put it in a group."""
    raised = [
        f"{path}:{node.lineno}"
        for package, root in SOURCES.items()
        for path in (root / package).rglob("*.py")
        if "except*" in (text := path.read_text())
        for statement in ast.walk(ast.parse(text))
        if isinstance(statement, ast.TryStar)
        for handler in statement.handlers
        for node in ast.walk(handler)
        if isinstance(node, ast.Raise) and node.exc
    ]
    assert raised == []
