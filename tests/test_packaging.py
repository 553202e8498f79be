"""What an installation holds, and what importing it costs."""

import subprocess
import sys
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
EXTRAS = {"starlette", "sse_starlette", "hypercorn", "psycopg", "pytest", "hypothesis"}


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
    assert shipped == modules | {f"{package}/py.typed" for package in SOURCES}


def test_the_wheel_installs_both_commands(wheel):
    (name,) = (name for name in wheel.namelist() if name.endswith("/entry_points.txt"))
    scripts = wheel.read(name).decode().splitlines()
    assert {"coordinator = coordinator.cli:main", "coordinator-sim = coordinator_sim.cli:main"} <= set(
        scripts
    )
