"""`coordinator bench` measures real turns, and harms no database."""

import json
import sys

import apsw
import pytest
from click.testing import CliRunner

from coordinator.cli.bench import bench
from coordinator.cli.bench.floor import measure_floor
from coordinator.cli.bench.tally import Tally


def run(*arguments):
    return CliRunner().invoke(bench, [str(argument) for argument in arguments], catch_exceptions=False)


def figures(*arguments):
    result = run("--json", *arguments)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_the_figures_describe_the_turns_in_the_file(tmp_path):
    path = tmp_path / "bench.db"
    found = figures("--database", path, "--count", 40, "--sessions", 4, "--payload-size", 50, "--keys")
    file = apsw.Connection(str(path))
    stored = "select count(*), count(distinct session_key), min(length(result)) from submissions"
    assert file.execute(stored).get == (40, 4, len('""') + 50)
    assert file.execute("select count(*) from keys").get == found["turns"] == 40
    assert found["turns_per_second"] == pytest.approx(40 / found["seconds"])
    assert found["share_of_floor"] == found["turns_per_second"] / found["floor_turns_per_second"]
    assert 0 < found["p50_ms"] <= found["p99_ms"] <= 1000 * found["seconds"]
    assert [entry for entry in tmp_path.iterdir() if entry.is_dir()] == []


def test_a_lone_message_costs_two_commits():
    assert figures("--count", 10, "--sessions", 1)["commits_per_turn"] == 2


def test_it_prints_for_a_reader_by_default():
    assert "5 of 200 bytes on 5 sessions" in run("--count", 5, "--database", ":memory:").stdout


def test_a_file_that_holds_data_is_left_alone(tmp_path):
    path = tmp_path / "bot.db"
    path.write_bytes(b"precious")
    result = run("--database", path)
    assert (result.exit_code, path.read_bytes(), list(tmp_path.iterdir())) == (1, b"precious", [path])
    assert "name a new file" in result.stderr


def test_a_missing_folder_is_named_as_the_cause(tmp_path):
    assert "folder does not exist" in run("--database", tmp_path / "missing" / "bench.db").stderr


def test_on_postgres_each_run_has_a_namespace_of_its_own(postgres_database):
    first, second = (figures("--database", postgres_database, "--count", 3, "--keys") for _ in range(2))
    assert first["namespace"] != second["namespace"]
    assert second["commits_per_turn"] > 0


def test_a_wrong_echo_voids_the_measurement(monkeypatch):
    async def mumble(turn):
        return "something else"

    monkeypatch.setattr(sys.modules["coordinator.cli.bench"], "echo", mumble)
    result = run("--count", 5)
    assert (result.exit_code, result.stdout.strip()) == (1, "")
    assert "something else" in result.stderr


def test_a_failure_of_the_floor_is_named(monkeypatch):
    def fill_the_disk(*_, **__):
        raise apsw.FullError("database or disk is full")

    monkeypatch.setattr(sys.modules["coordinator.cli.bench"], "measure_floor", fill_the_disk)
    assert run("--count", 1).stderr.strip() == "Error: database or disk is full"


def test_percentiles_are_by_nearest_rank():
    tally = Tally()
    tally.take()
    tally.record(0, "", "")
    tally.latencies[:] = [number / 1000 for number in range(200, 0, -1)]
    assert (tally.summary()["p50_ms"], tally.summary()["p99_ms"]) == (100, 198)


def test_the_floor_does_the_work_that_defines_it(tmp_path):
    path = str(tmp_path / "floor.db")
    settings = measure_floor(path, Tally(300), sessions=7, payload_bytes=200)
    file = apsw.Connection(path)
    assert settings == {"journal_mode": "wal", "synchronous": 2}
    assert file.execute("select count(*) from submissions where status = 'settled'").get == 300
    assert file.execute("select count(*) from history").get == 600
    assert file.execute("select count(*) from sqlite_schema where type = 'index'").get == 3
