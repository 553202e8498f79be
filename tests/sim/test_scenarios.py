"""What a user's scenario can count on."""

import json
import logging
import random
from contextlib import suppress

import apsw
import attrs
import pytest
import trio

import coordinator_sim
from coordinator import Agent, Entry, InvalidInput, Route, Sink, open_coordinator
from coordinator_sim import Fault, Faults, SimulationFailed, clock, crash_everywhere, effect, simulate, sweep
from coordinator_sim.faults import KINDS
from coordinator_sim.run import run


async def pay(label):
    effect(label)
    await trio.sleep(1)
    return label


async def shop(turn):
    return await turn.step("pay", pay, turn.message.body)


SHOP = [Agent("shop", shop)]


async def buy(world):
    receipt = await world.hub.session("shop", "a").send("tea")
    assert (await world.hub.wait(receipt.submission_id)).result == "tea"


async def buy_exactly_once(world):
    await buy(world)
    assert world.effects["tea"] == 1, "paid twice"


def scripted(scenario, **options):
    return simulate(scenario, **{"agents": SHOP, "faults": Faults.none(), **options})


def test_the_exports_are_pinned():
    assert coordinator_sim.__all__ == [
        *("Fault", "Faults", "Report", "SimulationFailed", "Summary", "World"),
        *("crash_everywhere", "effect", "simulate", "sweep"),
    ]


def test_a_sound_handler_completes_under_the_default_faults():
    async def buy_often(world):
        for _ in range(3):
            await buy(world)

    summary = sweep(buy_often, agents=SHOP, seeds=range(40))
    assert (summary.runs, summary.submissions) == (40, 120)
    assert summary.crashes >= 20


def test_no_fault_fires_when_they_are_off_and_only_those_chosen_otherwise():
    assert not sweep(buy_exactly_once, agents=SHOP, seeds=range(5), faults=Faults.none()).faults
    fired = sweep(buy, agents=SHOP, seeds=range(10), faults=Faults.only("pause", "restart")).faults
    assert set(fired) & set(KINDS) == {"pause", "restart"}


@pytest.mark.parametrize(("fault", "crashes"), [("kill", 1), ("power_loss", 1), ("restart", 0)])
def test_a_scripted_fault_interrupts_a_step_which_then_runs_again(fault, crashes):
    async def scenario(world):
        receipt = await world.hub.session("shop", "a").send("tea")
        await trio.sleep(0.5)
        await getattr(world, fault)()
        assert (await world.hub.wait(receipt.submission_id)).result == "tea"

    report = scripted(scenario, drain=0)
    assert (report.effects["tea"], report.crashes, report.faults[fault]) == (2, crashes, 1)


def test_a_crashed_boot_has_no_more_effects_and_writes_nothing():
    async def stubborn(turn):
        try:
            await trio.sleep(1)
        finally:
            with trio.CancelScope(shield=True):
                await turn.step("farewell", pay, f"farewell {turn.attempt}")

    async def scenario(world):
        await world.hub.session("stubborn", "a").send("hello")
        await trio.sleep(0.5)
        await world.kill()

    assert scripted(scenario, agents=[Agent("stubborn", stubborn)]).effects == {"farewell 2": 1}


def test_agents_sinks_and_the_daemon_are_fresh_in_each_boot():
    def agents():
        seen = []

        async def count(turn):
            seen.append(turn.message.body)
            return len(seen)

        return [Agent("count", count)]

    def sinks():
        effect("sinks made")

        async def deliver(item):
            effect(f"delivered {item.data['result']}")

        return [Sink("out", deliver)]

    async def daemon(hub):
        effect("daemon started")
        try:
            await trio.sleep_forever()
        finally:
            effect("daemon stopped")

    async def scenario(world):
        session = world.hub.session("count", "a")
        assert [(await session.prompt("x")).result for _ in range(2)] == [1, 2]
        await world.kill()
        assert (await session.prompt("x", reply_to=Route("out", 1))).result == 1

    report = scripted(scenario, agents=agents, sinks=sinks, daemon=daemon)
    assert report.effects == {"sinks made": 2, "daemon started": 2, "daemon stopped": 1, "delivered 1": 1}


def test_the_whole_hub_works_across_crashes():
    async def asker(turn):
        return await turn.ask("sure?", turn.message.body)

    async def scenario(world):
        session = world.hub.session("asker", "a")
        assert (session.key, session.id) == ("agent:asker:a:default", "a")
        receipts = await session.send_many(iter("xy"))
        async with session.watch(after=0) as events:
            for receipt in receipts:
                while not (questions := await world.hub.questions(session=session)):
                    await trio.sleep(1)
                await world.power_loss()
                assert await world.hub.answer(questions[0].id, questions[0].data)
                await world.hub.wait(receipt.submission_id)
            offsets = []
            async for event in events:
                offsets += [event.offset] if isinstance(event, Entry) else []
                if len(offsets) == 4:
                    break
                if isinstance(event, Entry):
                    await world.kill()
        assert offsets == [1, 2, 3, 4]
        assert await world.hub.outbox.dead() == []
        assert world.hub.statistics().submissions == 0

    sweep(scenario, agents=[Agent("asker", asker, max_attempts=20)], seeds=range(8))


def test_a_backup_goes_to_a_real_file(tmp_path):
    async def scenario(world):
        await buy(world)
        await world.hub.backup(tmp_path / "copy.db")

    async def read_copy():
        async with open_coordinator(tmp_path / "copy.db", agents=SHOP) as hub:
            return await hub.session("shop", "a").history()

    scripted(scenario)
    assert [entry.kind for entry in trio.run(read_copy)] == ["input", "settlement"]


def test_days_pass_quickly_and_a_question_that_nobody_answers_is_aborted():
    async def patient(turn):
        await turn.sleep("nap", 30 * 86400)
        effect("woke")
        await turn.ask("anyone?", None)

    async def scenario(world):
        await world.hub.session("patient", "a").send("hello")

    report = scripted(scenario, agents=[Agent("patient", patient)])
    assert report.effects["woke"] == 1
    assert report.seconds > 30 * 86400


# Failures


def test_a_failure_names_its_seed_and_is_shrunk_to_the_one_fault_that_matters():
    with pytest.raises(SimulationFailed) as caught:
        sweep(buy_exactly_once, agents=SHOP, seeds=range(200), faults=Faults.only("kill", "clock_back"))
    failure = caught.value
    assert [fault.kind for fault in failure.schedule] == ["kill"]
    assert len(failure.report.schedule) > 1
    assert isinstance(failure.__cause__, AssertionError)
    for part in (f"seed={failure.seed}", "paid twice", "FAULT kill", "agent:shop:a:default", "effect tea"):
        assert part in str(failure)
    with pytest.raises(SimulationFailed) as again:
        simulate(buy_exactly_once, agents=SHOP, seed=failure.seed, schedule=failure.schedule)
    assert again.value.report.digest == failure.shortest.digest


def test_crash_everywhere_finds_a_double_effect_and_passes_a_once_step():
    with pytest.raises(SimulationFailed, match="paid twice"):
        crash_everywhere(buy_exactly_once, agents=SHOP)

    async def careful(turn):
        await turn.step("pay", pay, "tea", once=True)

    async def scenario(world):
        await world.hub.session("shop", "a").prompt("tea")
        assert world.effects["tea"] <= 1

    plain = scripted(scenario, agents=[Agent("shop", careful)])
    summary = crash_everywhere(scenario, agents=[Agent("shop", careful)])
    assert plain.ticks < summary.runs == summary.crashes
    assert summary.branches["step.interrupted"]
    assert summary.faults["crash_in_commit"]
    assert summary.faults["crash_in_checkpoint"]


def test_the_short_search_finds_every_trace_that_the_full_one_does(monkeypatch):
    def search(**options):
        traces = set()

        def run_and_keep(*args):
            report = run(*args)
            traces.add(tuple(event for event in report.trace if not event.what.startswith("FAULT")))
            return report

        monkeypatch.setattr("coordinator_sim.search.run", run_and_keep)
        return crash_everywhere(buy, agents=SHOP, **options).runs, traces

    plain = scripted(buy)
    (short_runs, short_traces), (full_runs, full_traces) = search(), search(full=True)
    assert full_runs == plain.ticks + 2 * plain.disk_calls > 2 * short_runs
    assert short_traces == full_traces
    assert len(full_traces) > 10


def test_outcomes_are_counted_whether_or_not_a_client_waited_or_the_session_was_deleted():
    async def moody(turn):
        await trio.sleep({"quick": 0, "slow": 100}[turn.message.body])

    async def scenario(world):
        gone, kept = world.hub.session("moody", "gone"), world.hub.session("moody", "kept")
        await gone.prompt("quick")
        await gone.delete()
        *_, last = await kept.send_many(["quick", "unknown", "slow", "slow"])
        await world.hub.abort(last.submission_id)

    options = {"agents": [Agent("moody", moody, timeout=5)], "faults": Faults.none()}
    assert simulate(scenario, **options).outcomes == {"completed": 2, "failed": 2, "aborted": 1}
    summary = sweep(scenario, seeds=range(2), **options)
    assert summary.outcomes == {"completed": 4, "failed": 4, "aborted": 2}
    assert summary.submissions == summary.outcomes.total()
    assert summary.errors == {"raised": 2, "timed_out": 2}


def test_reports_are_built_and_compared_without_their_outcomes():
    for record in (scripted(buy), sweep(buy, agents=SHOP, seeds=[0])):
        fields = attrs.asdict(record, recurse=False, filter=attrs.filters.exclude("outcomes", "errors"))
        assert record.outcomes
        assert type(record)(**fields) == record


def test_a_handler_that_raises_fails_its_submission_and_not_the_run():
    async def broken(turn):
        raise KeyError("oops")

    async def scenario(world):
        assert (await world.hub.session("broken", "a").prompt("hello")).error.type == "KeyError"

    assert scripted(scenario, agents=[Agent("broken", broken)]).submissions == 1


async def inspect_asynchronously(file):
    raise AssertionError


@pytest.mark.parametrize(
    ("inspection", "words"),
    [
        (lambda file: file.execute("select 1 from nowhere"), "no such table"),
        (lambda file: {}["row"], "KeyError"),
        (inspect_asynchronously, "plain `def`"),
    ],
)
def test_an_inspection_that_goes_wrong_fails_the_run_as_the_scenarios_fault(inspection, words):
    async def scenario(world):
        world.inspect_file(inspection)

    with pytest.raises(SimulationFailed, match=words) as failure:
        scripted(scenario)
    assert failure.value.check == "scenario"


def test_a_daemon_that_raises_fails_the_run():
    async def daemon(hub):
        raise KeyError("oops")

    with pytest.raises(SimulationFailed, match=r"\[process\].*KeyError"):
        scripted(buy, daemon=daemon)


def test_a_scenario_that_never_ends_fails_at_the_time_limit():
    with pytest.raises(SimulationFailed, match="did not finish within 100 simulated seconds"):
        scripted(lambda world: trio.sleep_forever(), time_limit=100)


@pytest.mark.filterwarnings("error")
def test_a_handler_that_spins_fails_the_run_and_spoils_no_later_one(monkeypatch):
    async def spin(turn):
        while True:
            with suppress(trio.Cancelled):
                await trio.lowlevel.checkpoint()

    before = scripted(buy).digest
    monkeypatch.setattr(clock, "PATIENCE_READINGS", 5000)
    with pytest.raises(SimulationFailed, match="tasks keep running"):
        scripted(buy, agents=[Agent("shop", spin)])
    assert scripted(buy).digest == before


@pytest.mark.filterwarnings("error")
def test_a_handler_that_ignores_cancellation_for_good_does_not_hang_the_run():
    async def deaf(turn):
        with trio.CancelScope(shield=True):
            await trio.sleep_forever()

    async def scenario(world):
        assert (await world.hub.session("deaf", "a").prompt("hello")).error.code == "timed_out"

    assert scripted(scenario, agents=[Agent("deaf", deaf, timeout=5)]).submissions == 1


def test_labels_cannot_steer_the_terminal_and_the_trace_has_a_span_for_each_attempt(tmp_path):
    async def scenario(world):
        await world.hub.session("shop", "a\x1b[2J").send("tea\x1b[2J\nforged")
        await trio.sleep(0.5)
        await world.kill()

    report = scripted(scenario)
    assert "tea\\x1b[2J\\nforged" in report.timeline()
    assert "\x1b" not in report.timeline()
    report.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    first, second = (event["dur"] for event in events if event["ph"] == "X")
    assert 0 < first < 1e6 <= second


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"lease": -1}, InvalidInput, "lease"),
        ({"lease": "long", "faults": Faults.only("pause")}, InvalidInput, "lease"),
        ({"agents": [shop]}, InvalidInput, "Agent"),
        ({"leese": 1}, TypeError, "leese"),
        ({"database": "x.db"}, InvalidInput, "supplies the database"),
        ({"faults": None}, InvalidInput, "must be a Faults"),
        ({"handlers": "gevent"}, InvalidInput, "handlers"),
        ({"seed": "7"}, InvalidInput, "integer"),
        ({"time_limit": 0}, InvalidInput, "time_limit"),
        ({"agents": SHOP[0]}, InvalidInput, "must each be a list"),
        ({"tolerate": ["no receipt lost"]}, InvalidInput, "replay mismatch"),
        ({"tolerate": True}, InvalidInput, "replay mismatch"),
        ({"schedule": ["kill"]}, InvalidInput, "list of Fault"),
        ({"schedule": Fault(kind="kill", tick=1)}, InvalidInput, "list of Fault"),
        ({"daemon": 3}, InvalidInput, "daemon"),
        ({"shared": True}, InvalidInput, "no network"),
    ],
)
def test_bad_options_are_refused_as_such(options, error, words):
    with pytest.raises(error, match=words):
        scripted(buy, **options)


def test_bad_faults_and_empty_sweeps_are_refused():
    with pytest.raises(InvalidInput, match=r"Faults\.kill"):
        Faults(kill=-1)
    with pytest.raises(InvalidInput, match="not a kind of fault"):
        Faults.only("flood")
    with pytest.raises(InvalidInput, match="not a kind of fault"):
        Fault(kind="flood", tick=1)
    with pytest.raises(InvalidInput, match=r"Fault\.tick"):
        Fault(kind="kill", tick="1")
    for kind, moment in ("kill", "soon"), ("clock_back", "sync"):
        with pytest.raises(InvalidInput, match="moment"):
            Fault(kind=kind, tick=1, moment=moment)
    with pytest.raises(InvalidInput, match="range"):
        sweep(buy, agents=SHOP, seeds=5)
    with pytest.raises(InvalidInput, match="nothing was checked"):
        sweep(buy, agents=SHOP, seeds=[])


async def test_a_simulation_inside_a_running_loop_is_refused():
    with pytest.raises(InvalidInput, match="plain `def`"):
        scripted(buy)


def test_a_run_leaves_the_process_as_it_found_it():
    def settings():
        logger, run = logging.getLogger("coordinator"), trio._core._run
        log_settings = list(logger.handlers), logger.level, logger.propagate
        return random.getstate(), log_settings, run._r, run._ALLOW_DETERMINISTIC_SCHEDULING, apsw.vfs_names()

    scripted(buy)
    before = settings()
    simulate(buy, agents=SHOP, seed=1)
    assert settings() == before
