"""A few real kills, and proof that the witness can fail. `python -m tests.kills` makes many."""

import random
from collections import Counter

import pytest

from coordinator.handlers.recorder import Recorder

from .__main__ import COVERAGE_KILLS, FEATURES, never_exercised
from .rounds import play_round
from .witness import Violation


def test_every_feature_survives_a_few_kills(tmp_path):
    counts = play_round(str(tmp_path / "kills.db"), tmp_path, 5, random.Random(0))
    assert counts["kills"] == 5
    assert counts["turn resumed"]
    assert not never_exercised(counts, 5)


def overlook_finished_steps():
    read = Recorder.read

    async def read_as_unfinished(recorder, call_id):
        row = await read(recorder, call_id)
        if (row.kind, row.status) == ("step", "done"):
            row.status, row.tries = "running", None
        return row

    Recorder.read = read_as_unfinished


def test_a_step_that_runs_again_after_a_kill_is_caught(tmp_path):
    with pytest.raises(Violation, match="step runs once"):
        play_round(str(tmp_path / "kills.db"), tmp_path, 30, random.Random(0), overlook_finished_steps)


def test_a_long_run_must_have_cut_each_feature():
    counts = Counter(name for name in FEATURES if name != "mail")
    assert never_exercised(counts, 1) == ["mail"]
    assert {"erase across a kill", "step ran again"} <= set(never_exercised(counts, COVERAGE_KILLS))
