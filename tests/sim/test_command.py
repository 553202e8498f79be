"""`coordinator-sim`, and that a seed means the same in every process."""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from coordinator_sim import cli
from coordinator_sim.search import Subject

ROOT = Path(__file__).parents[2]

CARELESS = """
from coordinator import Agent
from examples.double_charge import careless, scenario

agents = [Agent("shop", careless)]
options = {"lease": 5}
"""

FICKLE = """
from coordinator import Agent
from coordinator_sim import Faults
from examples.double_charge import charge_card

async def fickle(turn):
    await turn.step("charge", charge_card, turn.attempt)
    await turn.step("again", charge_card, "")

async def scenario(world):
    await world.hub.session("shop", "a").prompt("tea")

agents = [Agent("shop", fickle)]
"""

DIGESTS = """
import sys
from coordinator_sim.workload import built_in

print(*(built_in().run(int(seed)).digest for seed in sys.argv[1:]))
assert "hypothesis" not in sys.modules
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    (tmp_path / "careless_shop.py").write_text(CARELESS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    return lambda line: CliRunner().invoke(cli.main, line.split(), catch_exceptions=False)


def test_one_seed_gives_one_digest_in_any_process_whatever_ran_before():
    def digests(hash_seed, seeds):
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
        printed = subprocess.check_output([sys.executable, "-c", DIGESTS, *seeds], env=environment, text=True)
        return dict(zip(seeds, printed.split(), strict=True))

    seeds = [str(seed) for seed in range(8)]
    first = digests("1", seeds)
    assert first == digests("2", seeds[::-1])
    assert len(set(first.values())) == len(seeds)


def test_a_sweep_counts_the_same_for_any_number_of_jobs(command):
    line = "run --seeds 3:7 --feature Turns --json --jobs"
    one, two = (json.loads(command(f"{line} {jobs}").stdout) for jobs in (1, 2))
    assert (one["runs"], one["loops"]) == (4, {"trio": 2, "asyncio": 2})
    assert one["crashes"] == one["faults"].get("kill", 0) + one["faults"].get("power_loss", 0) > 0
    assert {**one, "cpu_seconds": 0} == {**two, "cpu_seconds": 0}


@pytest.fixture
def module(command, tmp_path):
    """Write a scenario module under a name that no other test has imported."""

    def write(text, suffix=""):
        name = tmp_path.name + suffix
        (tmp_path / f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        return f"{name}:scenario"

    return write


def test_a_sweep_prints_its_verdict_and_outcomes_and_its_tables_only_on_request(command):
    result = command("run --seeds 0:10 examples.double_charge:scenario")
    verdict, outcomes = result.stdout.splitlines()
    assert result.exit_code == 0
    assert verdict.startswith("PASSED. 10 runs passed and 0 failed (10 on trio)")
    assert outcomes == "Outcomes: 30 completed, 0 aborted, 0 failed"
    verbose = command("run --seeds 0:10 examples.double_charge:scenario --verbose").stdout
    assert "power_loss" in verbose and "step.recorded" in verbose
    assert verbose.splitlines()[-1] == outcomes


def test_a_module_can_tolerate_a_replay_mismatch_which_then_shows_in_the_outcomes(command, module):
    strict = command(f"everywhere {module(FICKLE)}")
    assert strict.exit_code == 1
    assert "[replay mismatch]" in strict.stdout
    assert strict.stdout.splitlines()[-2].startswith("FAILED. ")
    lenient = command("everywhere " + module(FICKLE + "tolerate = ['replay mismatch']", "_lenient"))
    assert lenient.exit_code == 0
    assert re.search(r" ([1-9]\d*) failed \(\1 raised\)$", lenient.stdout)


def test_the_full_search_makes_more_runs(command, module, monkeypatch):
    """One in ten of the points is enough to tell. `test_scenarios.py` runs them all."""
    crash_points = Subject.crash_points
    monkeypatch.setattr(Subject, "crash_points", lambda *args, full: crash_points(*args, full=full)[::10])
    name = module(FICKLE + "async def shop(turn): pass\nagents = [Agent('shop', shop)]")
    short, full = (json.loads(command(f"everywhere {name} --json {flag}").stdout) for flag in ("", "--full"))
    assert 0 < short["runs"] < full["runs"]


@pytest.mark.parametrize(
    ("lines", "has_faults"),
    [
        ("from coordinator import Agent, Sink", True),
        ("faults = Faults.none(); FAULTS = Faults()", False),
        ("FAULTS = Faults.none(); import json as faults", False),
        ("AGENTS = agents; import json as agents", True),
        ("import json as daemon, json as sinks, json as options; from logging import handlers", True),
        ("class Daemon: pass\nclass Options: pass\nclass Agents: pass", True),
    ],
)
def test_what_a_module_imports_is_not_taken_for_a_setting(command, module, lines, has_faults):
    name = module(f"{FICKLE}tolerate = 'replay mismatch'\n{lines}")
    result = command(f"run --seeds 0:3 --json {name}")
    assert result.exit_code == 0
    assert bool(json.loads(result.stdout)["faults"]) == has_faults


@pytest.mark.parametrize(
    ("lines", "words"),
    [("import json as agents", "AGENTS"), ("options = [1]", "a dict"), ("handlers = {}", "rename it")],
)
def test_a_global_that_cannot_be_a_setting_is_explained(command, module, lines, words):
    result = command(f"run {module(FICKLE + lines)}")
    assert result.exit_code == 2
    assert words in result.stderr


def test_a_long_built_in_sweep_fails_if_it_never_reached_something(command, monkeypatch):
    assert command("run --seeds 0:1 --feature Turns").exit_code == 0
    monkeypatch.setattr(cli, "COVERAGE_SEEDS", 1)
    result = command("run --seeds 0:1 --feature Turns")
    assert result.exit_code == 1
    assert "Never reached: " in result.stdout
    assert "FAILED for lack of coverage" in result.stdout


def test_a_rare_branch_is_required_only_of_a_longer_sweep(command, monkeypatch):
    monkeypatch.setattr(cli, "COVERAGE_SEEDS", 1)
    monkeypatch.setattr(cli, "never_reached", lambda *_: ["a head start ran out"])
    assert command("run --seeds 0:2 --feature Turns").exit_code == 0
    monkeypatch.setitem(cli._RARE_SEEDS, "a head start ran out", 2)
    assert command("run --seeds 0:2 --feature Turns").exit_code == 1


@pytest.mark.parametrize("search", ["run --seeds 0:200", "everywhere"])
def test_a_failure_prints_a_command_that_replays_it(command, search):
    found = command(f"{search} careless_shop:scenario --json")
    (failure,) = json.loads(found.stdout)["failures"]
    replayed = command(failure["replay"].removeprefix("coordinator-sim") + " --shortest --trace trace.json")
    assert found.exit_code == replayed.exit_code == 1
    assert "charged 2 times" in failure["text"]
    assert "charged 2 times" in replayed.stdout
    assert any(
        "FAULT" in event["name"] for event in json.loads(Path("trace.json").read_text())["traceEvents"]
    )


def test_a_replay_shows_the_timeline_and_the_digest(command):
    digest = json.loads(command("replay 3 --json").stdout)["digest"]
    result = command("replay 3")
    assert result.exit_code == 0
    assert "attempt starts" in result.stdout
    assert digest in result.stdout


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run --seeds 5", "A:B"),
        ("run --seeds 5:5", "above A"),
        ("run --jobs 0", "--jobs"),
        ("run careless_shop", "module:function"),
        ("run nowhere:scenario", "cannot load"),
        ("run careless_shop:nothing", "cannot load"),
        ("run json:dumps", "must define `agents`"),
        ("run --scale nan", "--scale"),
        ("run --feature Nothing", "not a feature"),
        ("replay 1 --crash soon", "not a crash point"),
    ],
)
def test_bad_arguments_are_explained(command, line, words):
    result = command(line)
    assert result.exit_code == 2
    assert words in result.stderr
