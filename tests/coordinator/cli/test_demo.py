"""The demo runs for real, and its verdict can go against it."""

import re

import attrs
import pytest
import trio

from coordinator.cli.demo import command
from coordinator.cli.demo.tally import Tally, count_up

from .scene import damage, key, run, run_json


def test_the_demo_kills_a_daemon_and_loses_nothing(tmp_path):
    result = run("demo", "--pace", 0.12, "--keep", tmp_path / "demo.db")
    assert result.exit_code == 0, result.output
    for words in ("died of signal 9", "resumes", "replayed", "join the running turn", "first receipt back"):
        assert words in result.output
    assert re.search(r"acknowledged +8\s+completed +8", result.output)
    settlement = run_json("history", tmp_path / "demo.db", key("alice", "indexer"))[-1]
    assert settlement["data"]["result"]["definitions"] > 100


def test_the_demo_overwrites_no_file(scene):
    assert "must be a new file" in run("demo", "--keep", scene).stderr


@pytest.mark.parametrize(
    ("sql", "fault"),
    [
        ("delete from history where offset = 9", "lost"),
        ("delete from sessions", "lost"),
        (
            "insert into history select session_key, 10, kind, submission_id, data "
            "from history where offset = 9",
            "settled_twice",
        ),
        ("update history set offset = 10 where offset = 6", "reordered"),
        ("delete from debts", "findings"),
    ],
    ids=["entry", "session", "twice", "order", "invariant"],
)
async def test_the_tally_sees_each_fault(scene, ids, sql, fault):
    acknowledged = {key("plain"): ids["plain"]}
    assert (await count_up(scene, acknowledged)).is_clean
    damage(scene, sql)
    tally = await count_up(scene, acknowledged)
    assert getattr(tally, fault)
    assert not attrs.evolve(Tally(), **{fault: getattr(tally, fault)}).is_clean


def test_a_failed_turn_is_not_a_clean_tally(scene, ids):
    assert not trio.run(count_up, scene, {key("fail"): ids["fail"]}).is_clean


def test_a_lost_message_fails_the_demo(scene, monkeypatch):
    async def play(database, pace, stage):
        scene.rename(database)
        stage.acknowledged[key("plain")] = ["acknowledged, and never stored"]

    monkeypatch.setattr(command, "_play", play)
    result = run("demo")
    assert result.exit_code == 1
    assert re.search(r"lost +1", result.output)
