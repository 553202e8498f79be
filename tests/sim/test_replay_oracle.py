"""The generated handlers and their oracle accept a right run, and still refuse the wrong one beside it."""

from collections import Counter
from types import SimpleNamespace

import pytest

from coordinator_sim.workload.replays.interpreter import Interpreter
from coordinator_sim.workload.replays.log import Call, Fact, Log, Outcome, Run
from coordinator_sim.workload.replays.oracle import ITEMS, Oracle
from coordinator_sim.workload.replays.programs import Simple


def post(log, key, run, attempt):
    log.moment += 2
    run.facts[key, "ended as"] = Fact("returned", log.moment + 1, is_durable=True)
    node, outcome = Simple(key, "post"), Outcome("returned")
    log.calls.append(Call(key, node, run, attempt, log.moment, (), True, 0.0, 0, outcome=outcome))
    log.first_posts.setdefault(key, log.calls[-1])


@pytest.mark.parametrize("is_replayed", [True, False])
@pytest.mark.parametrize("is_in_a_step", [True, False])
def test_only_the_replayed_post_of_a_step_may_arrive_before_an_earlier_one(is_replayed, is_in_a_step):
    log, first, second = Log("program", None, (), None, 0, "child"), Run("", 0.0), Run("", 1.0)
    if is_replayed:
        post(log, "late", Run("step", 0.0) if is_in_a_step else first, first)
    post(log, "early", second, second)
    post(log, "late", Run("step", 1.0) if is_in_a_step else second, second)
    log.items.update(late={"1": None}, early={"2": None})

    checks = [check for check, _ in Oracle(log, None, Counter()).findings()]
    assert checks == ([] if is_replayed and is_in_a_step else [ITEMS])


def test_a_clock_that_is_set_back_does_not_lengthen_a_computed_wait():
    interpreter = SimpleNamespace(_log=Log("program", None, (), None, 0, "child"))
    calls = [SimpleNamespace(key="sleep", began_ms=ms) for ms in (50_000_000, 50_001_000, 0)]
    assert [Interpreter._seconds_left(interpreter, call, 3.0) for call in calls] == [3.0, 2.0, 3.0]
