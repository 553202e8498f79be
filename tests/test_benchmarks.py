"""The benchmark measures what it says, refuses what it cannot trust, and reports misses."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import apsw
import attrs
import pytest
from click.testing import CliRunner

from benchmarks import __main__ as command
from benchmarks.__main__ import main
from benchmarks.contenders import ours, peers
from benchmarks.machine import describe_code
from benchmarks.probes import aged, commits, names, pages, parked, profile, scaling, schedules, soak, unhooked
from benchmarks.report import render, rewrite
from benchmarks.report.markdown import spread
from benchmarks.report.tables import BY_SECTION
from benchmarks.results import Results, load_results
from benchmarks.sections import SECTIONS, Plan
from benchmarks.settings import CANDIDATES, best_settings, is_tuned, name_of
from benchmarks.trial import Trial, TrialFailed
from benchmarks.workloads import CONTENDERS, WORKLOADS
from coordinator.cli.bench.tally import WrongEcho
from coordinator_storage.journal import sqlite

PAGE = (Path(__file__).parent.parent / "docs" / "performance.md").read_text()
MACHINE = {"processor": "abacus", "cores": 2, "memory_gib": 1, "sync_ms": 1.0, "versions": {"Python": "3"}}


def results_of(rates):
    others = {"p50_ms": 1.0, "p99_ms": 2.0, "commits_per_turn": 2.0}
    measurements = [
        {"case": case, "contender": contender, "figures": {"turns_per_second": rate, **others}}
        for (case, contender), rounds in rates.items()
        for rate in rounds
    ]
    return Results(MACHINE, {}, measurements)


@pytest.fixture
def no_other_connections(monkeypatch):
    """A trial has its process to itself, but a test does not."""
    connections, earlier = apsw.connections, apsw.connections()
    monkeypatch.setattr(apsw, "connections", lambda: [c for c in connections() if c not in earlier])


@pytest.mark.parametrize("workload", ["sessions-100-keys", "one-producer", "five-steps", "asyncio"])
def test_the_turns_that_are_counted_are_in_the_file(workload, tmp_path, no_other_connections):
    figures, load = ours.measure(tmp_path, workload, 0.01), WORKLOADS[workload]
    file = apsw.Connection(str(tmp_path / "ours.db"))
    turns = file.execute("select count(*) from submissions where outcome = 'completed'").get
    assert 0 < figures["turns"] < turns
    assert file.execute("select count(*) from keys").get == turns * load.keys
    assert file.execute("select count(*) from calls").get == turns * load.steps


def test_a_busy_host_does_not_starve_the_journal(tmp_path, no_other_connections):
    assert ours.measure(tmp_path, "busy-host", 0.01)["turns"] > 0


def test_durability_is_read_from_the_writer(tmp_path, monkeypatch, no_other_connections):
    monkeypatch.setattr(sqlite, "SYNCHRONOUS", "off")
    assert ours.measure(tmp_path, "one-in-flight", 0.01)["durability"]["synchronous"] == 0


@pytest.mark.parametrize("figures", [{"durability": {"journal_mode": "wal", "synchronous": 1}}, {}])
def test_weaker_or_unreported_durability_fails_the_trial(figures, tmp_path):
    trial = Trial("floor", "floor", "contenders.floor:measure", {"workload": "sessions-100", "seconds": 0.01})
    (tmp_path / "sitecustomize.py").write_text(
        f"import benchmarks.contenders.floor as floor\nfloor.measure = lambda *_, **__: {figures}"
    )
    with pytest.MonkeyPatch.context() as patch, pytest.raises(TrialFailed, match="weaker durability"):
        patch.setenv(
            "PYTHONPATH", os.pathsep.join([str(tmp_path), str(Path(__file__).parent.parent), *sys.path])
        )
        trial.run(tmp_path)


@pytest.mark.skipif(not shutil.which("cc") or not Path("/proc").exists(), reason="needs Linux and cc")
def test_the_command_runs_a_selection_on_the_slow_disk_and_keeps_no_path(tmp_path):
    arguments = ["-w", "slow-disk", "-c", "ours", "--rounds", "1", "--seconds", "0.01", "--turns-each", "1"]
    result = CliRunner().invoke(main, [*arguments, "--results", str(tmp_path)], catch_exceptions=False)
    assert "| Syncs 5 ms slower |" in result.stdout
    (measurement,) = load_results(tmp_path)["peers"].measurements
    assert measurement["figures"]["delayed_syncs"] > 0
    assert "/" not in (tmp_path / "peers.json").read_text()


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """The folder of the results that are kept, for a command whose trials take no time."""
    figures = {"turns_per_second": 1.0, "p50_ms": 1.0, "p99_ms": 1.0, "commits_per_turn": 2.0}
    monkeypatch.setattr(Trial, "run", lambda *_: figures)
    monkeypatch.setattr(command, "describe_machine", lambda _: MACHINE)
    monkeypatch.setattr(command, "describe_code", lambda: "abc")
    monkeypatch.setattr(command, "_KEPT_RESULTS", tmp_path)
    monkeypatch.setattr("benchmarks.sections._on_postgres", lambda trials: (trial for trial in trials))
    return tmp_path


@pytest.mark.parametrize("less", ["--rounds=2", "--seconds=1", "--turns-each=2", "--scale=0.5", "-cours"])
def test_a_shortened_run_does_not_replace_the_results(less, kept):
    assert CliRunner().invoke(main, ["-s", "directory", less]).exit_code == 0
    assert load_results(kept) == {}


def test_a_full_run_needs_tuned_peers_and_records_their_settings_and_the_commit(kept):
    assert "add `-s tuning`" in CliRunner().invoke(main, ["-s", "postgres"]).stderr
    CliRunner().invoke(main, ["-s", "tuning", "-s", "postgres"], catch_exceptions=False)
    tuning, postgres = (load_results(kept)[name] for name in ("tuning", "postgres"))
    assert {m["contender"] for m in postgres.measurements if "settings" in m} == {"dbos", "huey"}
    assert postgres.commit == "abc"
    assert not is_tuned(tuning, MACHINE | {"processor": "slide rule"})
    assert not is_tuned(tuning, MACHINE | {"versions": {"Python": "4"}})
    assert not is_tuned(Results(MACHINE, {}, tuning.measurements[:5]), MACHINE)


def test_a_selection_that_runs_nothing_is_refused(kept):
    assert "none of those contenders" in CliRunner().invoke(main, ["-w", "asyncio", "-c", "huey"]).stderr


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_commit_is_that_of_the_measured_code(tmp_path):
    def commit(path):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text("one")
        for arguments in (["init"], ["add", "."], ["commit", "-m", path]):
            git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
            subprocess.run(git, cwd=tmp_path, check=True, capture_output=True)
        return describe_code(tmp_path)

    first = commit("coordinator/hub.py")
    assert commit("benchmarks/results/peers.json") == first
    assert (second := commit("storage/schema.py")) != first
    (tmp_path / "coordinator/hub.py").write_text("two")
    assert describe_code(tmp_path) == f"{second}-edited"


class Parrot:
    def __init__(self, reply=lambda body: body):
        self.reply = reply
        self.sessions = []

    def send(self, number, session, body):
        self.sessions.append(session)
        peers.announce(number)
        return lambda: self.reply(body)

    def count_results(self):
        return len(self.sessions)


@pytest.mark.parametrize("workload", ["sessions-100", "one-producer"])
def test_a_peers_wrong_echo_voids_the_measurement(workload):
    parrot = Parrot(lambda body: body if len(parrot.sessions) < 3 else body.upper())
    with pytest.raises(WrongEcho):
        peers.drive(parrot, WORKLOADS[workload], 0, 3, 2)


def test_a_peer_that_stores_no_steps_voids_the_measurement():
    with pytest.raises(RuntimeError, match="the results that the peer stored"):
        peers.drive(Parrot(), WORKLOADS["five-steps"], 0, 1, 1)


def test_a_peers_hot_session_is_one_partition():
    parrot = Parrot()
    assert peers.drive(parrot, WORKLOADS["hot-session"], 0, 1, 4)["turns"] < len(parrot.sessions)
    assert set(parrot.sessions) == {"0"}


def test_however_slow_a_contender_is_all_of_its_clients_get_turns(tmp_path, no_other_connections):
    parrot = Parrot()
    assert peers.drive(parrot, WORKLOADS["sessions-1000"], 0, 2, 1)["turns"] == 2000
    assert len(set(parrot.sessions)) == 1000
    assert ours.measure(tmp_path, "sessions-100", 0, 2)["turns"] == 200


def test_a_peers_slow_turn_holds_back_no_other_client():
    class Dawdler(Parrot):
        """The measurement's first turn ends only once its last has been sent."""

        def send(self, number, session, body):
            if number == 10**9:
                self.sessions.append(session)
                return lambda: body
            if number == 10**9 + 199:
                peers.announce(10**9)
            return super().send(number, session, body)

    assert peers.drive(Dawdler(), WORKLOADS["sessions-100"], 0, 2, 1)["turns"] == 200


def test_rounds_are_interleaved_and_rotate(tmp_path):
    workloads = ["sessions-100-keys", "sessions-1000-keys"]
    plan = Plan(
        scratch=tmp_path,
        rounds=2,
        seconds=1,
        turns_each=1,
        scale=1,
        workloads=workloads,
        contenders=CONTENDERS,
        tuning=None,
    )
    assert [(trial.case, trial.contender) for trial in SECTIONS["peers"](plan)] == [
        (workload, contender)
        for order in (["ours", "dbos"], ["dbos", "ours"])
        for workload in workloads
        for contender in order
    ]


def test_a_peer_gets_the_fastest_settings_that_were_tried():
    slow, fast, *_ = CANDIDATES["huey", "sessions-100"]
    rates = {(name_of("sessions-100", slow), "huey"): [1.0], (name_of("sessions-100", fast), "huey"): [2.0]}
    assert best_settings(results_of(rates), "huey", "five-steps") == fast


def test_copied_rows_are_distinct_and_the_file_takes_new_turns(tmp_path, monkeypatch, no_other_connections):
    monkeypatch.setattr(aged, "_TURNS_EACH", 2)
    monkeypatch.setattr(aged, "TEMPLATE_TURNS", 200)
    database = str(tmp_path / "aged.db")
    assert aged.fill(tmp_path, database, 3)["turns"] == 600
    assert aged.measure(tmp_path, database, 3, 0.01)["turns"] > 0
    turns, sequences, sessions = (
        apsw.Connection(database)
        .execute("select count(*), count(distinct sequence), count(distinct session_key) from submissions")
        .get
    )
    assert (sequences, sessions) == (turns, 300)


def test_the_size_of_a_turn_is_taken_from_real_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(aged, "_TURNS_EACH", 1)
    monkeypatch.setattr(aged, "TEMPLATE_TURNS", 100)
    figures = aged.size(tmp_path, 2)
    completed = "select count(distinct session_key) from submissions where outcome = 'completed'"
    assert apsw.Connection(str(tmp_path / "full.db")).execute(completed).get == figures["turns"] == 200
    assert 200 * 400 < figures["file_mib"] * 2**20 < (tmp_path / "full.db").stat().st_size


def test_a_directory_send_is_timed_in_each_file(tmp_path):
    results = Results(
        {}, {}, [{"case": "names", "contender": "ours", "figures": names.measure(tmp_path, [2, 9], 3)}]
    )
    assert re.search(r"[\d.]+ ms among 2 and [\d.]+ ms among 9 named", BY_SECTION["names"](results))


def test_the_profile_counts_each_sample_once_and_notices_a_part_that_is_gone():
    lines = [f"main;{marks[0]};leaf {number} 1" for number, marks in enumerate(profile.PARTS.values())]
    nested, importing = "actors/actor.py;core/admission.py;leaf 0 2", "importlib;core/admission.py 50"
    found = profile.summarize("\n".join([*lines, nested, importing]))
    assert (found["shares"]["admission"], found["largest_function"]) == (0.3, 0.3)
    with pytest.raises(RuntimeError, match="merging transactions"):
        profile.summarize("\n".join(lines[1:]))


def test_the_hooks_of_the_directory_are_found(tmp_path, no_other_connections):
    assert unhooked.measure(tmp_path, workload="one-in-flight", seconds=0.01)["turns"] > 0


def test_commits_are_counted_for_each_call(tmp_path):
    counts = commits.measure(tmp_path)
    assert (counts["The same key again"], counts["`send_many` of 100 to a busy session"]) == (0, 1)
    assert counts["A whole turn with `step`"] == 3


@pytest.mark.parametrize("job", ["backlog", "sessions", "history"])
def test_each_scaling_job_checks_its_work(job, tmp_path):
    assert scaling.measure(tmp_path, job, 7)["seconds"] > 0


def test_parked_turns_are_counted_before_and_after_a_restart(tmp_path):
    database = str(tmp_path / "parked.db")
    before, after = (parked.measure(tmp_path, database, 20, to_park, 0.4) for to_park in (20, 0))
    assert before["tasks"] - after["tasks"] >= 20


def test_only_the_schedules_that_are_due_run(tmp_path):
    figures = schedules.measure(tmp_path, 20, 5)
    measurements = [{"case": "schedules", "contender": "ours", "figures": figures}]
    assert "Another 5, due" in BY_SECTION["schedules"](Results({}, {}, measurements))


def test_the_soak_is_sampled_throughout(tmp_path):
    samples = soak.measure(tmp_path, 200, 20, 1)["samples"]
    assert sorted(sample["turns"] for sample in samples) == list(range(2, 201, 2))


def test_the_report_shows_misses_and_where_a_peer_leads():
    rates = {
        ("sessions-100", "ours"): [900.0, 3000.0, 3100.0],
        ("sessions-100", "dbos"): [50.0],
        ("sessions-100", "huey"): [6000.0],
    }
    regions = render({"peers": results_of(rates | {("busy-host", "huey"): [7.0]})})
    missed, met = regions["targets"].split("\n\n")
    assert re.match(r"\| \*\*Missed.*\| Against huey \| ≥7 \| 0.500 \| See below \|$", missed, re.S)
    assert met.endswith("|---|\n| Against DBOS | ≥35 | 60.0 |")
    assert "| 100 sessions | 3,000 (900\N{EN DASH}3,100) | 50.0 | **6,000** |" in regions["peers"]
    assert "7.00" not in regions["peers"]
    assert re.search("Not measured: .*soak", regions["machine"])


def test_sections_from_different_runs_are_told_apart():
    def lines(**changes):
        first = attrs.evolve(results_of({}), commit="abc", options={"rounds": 3})
        return render({"peers": first, "postgres": attrs.evolve(first, **changes)})["machine"]

    assert "- Commit abc, `--rounds=3`: peers, postgres." in lines()
    assert "- Commit def, `--rounds=3`: postgres." in lines(commit="def")
    assert "- Commit abc, `--rounds=5`: postgres." in lines(options={"rounds": 5})
    assert "peers, postgres" not in lines(machine=MACHINE | {"cores": 4})


def test_figures_have_three_significant_digits():
    assert [spread([value]) for value in (12345.6, 0.012345, 0.0, 12345, 0.9999)] == [
        "12,300",
        "0.0123",
        "0",
        "12,345",
        "1.00",
    ]


def test_the_console_is_measured_on_each_of_its_pages(tmp_path, monkeypatch, no_other_connections):
    monkeypatch.setattr(aged, "_TURNS_EACH", 1)
    monkeypatch.setattr(aged, "TEMPLATE_TURNS", 100)
    monkeypatch.setattr(pages, "_LOADS", 1)
    database = str(tmp_path / "console.db")
    cases = {
        "fill": aged.fill(tmp_path, database, 2),
        "trouble": pages.add_trouble(tmp_path, database, 10),
        "pages": pages.measure(tmp_path, database, 2),
    }
    measurements = [{"case": case, "contender": "ours", "figures": it} for case, it in cases.items()]
    region = BY_SECTION["console"](Results({}, {}, measurements))
    assert "with 10 of each kind" in region
    assert "A turn of many steps" in cases["pages"]["pages"]


def test_rewriting_changes_only_the_marked_regions_and_leaves_none_stale():
    page = "a\n<!-- begin one -->\nold\n<!-- end -->\nb\n<!-- begin two -->\nold\n<!-- end -->\n"
    assert rewrite(page, {"one": r"new \1"}) == (
        "a\n<!-- begin one -->\n\nnew \\1\n\n<!-- end -->\n"
        "b\n<!-- begin two -->\n\nNot measured.\n\n<!-- end -->\n"
    )


def test_the_page_shows_the_results_that_are_kept():
    shown = dict(re.findall(r"<!-- begin (\w+) -->\n\n(.*?)\n\n<!-- end -->", PAGE, re.S))
    assert shown == render(load_results(command._KEPT_RESULTS)), "run `python -m benchmarks report`"
