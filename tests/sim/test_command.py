"""`coordinator-sim`, and that a seed means the same in every process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from coordinator_sim import cli

ROOT = Path(__file__).parents[2]

CARELESS = """
from coordinator import Agent
from examples.double_charge import careless, scenario

agents = [Agent("shop", careless)]
options = {"lease": 5}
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
    one, two = (json.loads(command(f"run --seeds 3:7 --json --jobs {jobs}").stdout) for jobs in (1, 2))
    assert one["runs"] == 4
    assert one["crashes"] == one["faults"].get("kill", 0) + one["faults"].get("power_loss", 0) > 0
    assert {**one, "cpu_seconds": 0} == {**two, "cpu_seconds": 0}


def test_a_sweep_prints_its_faults_and_branches(command):
    result = command("run --seeds 0:10 examples.double_charge:scenario")
    assert result.exit_code == 0
    for part in ("power_loss", "step.recorded", "10 runs passed and 0 failed"):
        assert part in result.stdout


def test_a_long_built_in_sweep_fails_if_it_never_reached_something(command, monkeypatch):
    assert command("run --seeds 0:1").exit_code == 0
    monkeypatch.setattr(cli, "COVERAGE_SEEDS", 1)
    result = command("run --seeds 0:1")
    assert result.exit_code == 1
    assert "Never reached: " in result.stdout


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
        ("run --feature Nothing", "not a feature"),
        ("replay 1 --crash soon", "not a crash point"),
    ],
)
def test_bad_arguments_are_explained(command, line, words):
    result = command(line)
    assert result.exit_code == 2
    assert words in result.stderr
