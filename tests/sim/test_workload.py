"""The product passes a fixed set of seeds, and those seeds do reach what they are meant to."""

import pytest
import sniffio

from coordinator_sim import Summary
from coordinator_sim.faults import KINDS
from coordinator_sim.search import crash_at
from coordinator_sim.workload import built_in
from coordinator_sim.workload.feature import Feature
from coordinator_sim.workload.registry import FEATURES

TRIED_FIRST = {
    "BareStore": [1068, 1153],
    "Directory": [1010, 1040],
    "Fairness": [1013, 1071],
    "Replays": [1012, 1017, 1022],
    "Subagents": [1012, 1014, 1015, 1016, 1020, 1030],
    "Turns": [1018],
}
"""Seeds that are known to reach a rare branch. They only shorten the search."""

WHEN_FOUND = [feature.__name__ for feature in FEATURES[:22]]
"""A full-size seed repeats its run only with the features that it had."""


def test_the_built_in_workload_passes_under_every_fault():
    """`.ci/run` goes on from here with more seeds."""
    summary = built_in().sweep(range(50))
    assert summary.submissions > 30 * summary.runs
    assert summary.crashes > 2 * summary.runs
    assert set(KINDS) <= set(summary.faults)


@pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: feature.__name__)
def test_a_feature_reaches_each_of_its_branches(feature):
    subject, summary = built_in([feature.__name__]), Summary()
    for seed in *TRIED_FIRST.get(feature.__name__, ()), *range(1000, 1600):
        summary.add(subject.check(seed))
        missing = set(feature.branches) - set(summary.branches)
        if not missing:
            break
    assert not missing


def test_the_built_in_workload_survives_a_sample_of_all_crash_points():
    subject = built_in(scale=0.15)
    points = subject.crash_points(0)
    for point in points[:: len(points) // 30 | 1]:
        assert subject.check(0, [crash_at(point)]).crashes >= 1


@pytest.mark.parametrize(("seed", "loop"), [(0, "trio"), (1, "asyncio")])
def test_every_handler_and_sink_of_a_seed_runs_on_its_loop(monkeypatch, seed, loop):
    guarded, found = Feature.guarded, set()

    def noting_the_loop(feature, fn):
        return guarded(feature, lambda it: found.add(sniffio.current_async_library()) or fn(it))

    monkeypatch.setattr(Feature, "guarded", noting_the_loop)
    built_in(scale=0.15).check(seed)
    assert found == {loop}


def test_a_backlog_that_the_bare_store_has_filled_is_no_failure():
    assert built_in(WHEN_FOUND).check(1250100).submissions


def test_two_cancellations_of_a_branch_do_not_become_one_while_a_replay_reads_its_record():
    assert built_in(["Replays"]).check(3063779).submissions


def test_the_commit_that_ends_a_backoff_leaves_the_next_ones_timer_alone():
    assert built_in(["Replays"]).check(3069639).submissions


def test_a_post_that_was_stored_and_never_returned_may_arrive_before_later_ones():
    assert built_in(["Replays"]).check(3088164).submissions


def test_a_result_that_was_on_its_way_when_the_abort_came_is_replayed_after_the_abort():
    assert built_in(["Replays"]).check(3090445).submissions


@pytest.mark.parametrize("seed", [3003826, 3013172], ids=["full", "sync error"])
def test_a_cleanup_replay_that_begins_on_a_failing_disk_may_be_lost(seed):
    assert built_in(["Replays"]).check(seed).submissions


def test_a_notice_that_was_claimed_before_an_abort_may_have_its_cleanup_replay_long_after():
    assert built_in(WHEN_FOUND).check(2055837).submissions


def test_a_session_may_say_that_it_is_restarting_before_it_names_a_cause():
    assert built_in(WHEN_FOUND).check(2062990).submissions


def test_an_attempt_that_a_fault_has_ended_does_not_show_that_its_turn_only_waits():
    assert built_in(WHEN_FOUND).check(2130360).submissions
