"""Cases for what a provider does by itself: listing what is owed, salvage and pruning."""

from functools import partial

import attrs
import pytest

from ...completions.hashes import compute_completion_intent_revision
from ...completions.records import CompletionProvider
from ...errors import NotFound
from ..base import Contract, case, expect_equal, expect_fields, race
from .steps import CREATED_AT, TARGET, Dispatch, resource

_KEPT_MS = 8 * 24 * 3_600_000


class RecoveryCases(Contract[CompletionProvider]):
    @case
    async def test_only_an_equal_target_is_owed_an_intent(self, store: CompletionProvider) -> None:
        expect_equal(await Dispatch(store).owed(), [])
        targets = [
            TARGET,
            attrs.evolve(TARGET, workspace_id="other"),
            attrs.evolve(TARGET, session_id="session\0other"),
            attrs.evolve(TARGET, correlation_id="other"),
            attrs.evolve(TARGET, correlation_id=""),
        ]
        dispatches = [Dispatch(store, str(number), target=target) for number, target in enumerate(targets)]
        intents = [await (await dispatch.prepare()).finalize() for dispatch in dispatches]
        expect_equal([await dispatch.owed() for dispatch in dispatches], [[intent] for intent in intents])

    @case
    async def test_intents_are_listed_by_age_and_then_delivery_id(self, store: CompletionProvider) -> None:
        intents = []
        for number, age in enumerate([0, 1, 1, 1, 1, 1, 2]):
            dispatch = await Dispatch(store, str(number), created_at=CREATED_AT - age).prepare()
            intents.append(await dispatch.finalize())
        intents.sort(key=lambda intent: (intent.created_at, intent.delivery_id))
        expect_equal([await dispatch.owed(), await dispatch.owed()], [intents, intents])
        await dispatch.acknowledge(intents[0])
        expect_equal(await dispatch.owed(), intents[1:])

    @case
    async def test_salvage_finalizes_in_the_order_of_the_tasks(self, store: CompletionProvider) -> None:
        dispatch = Dispatch(store, mode="parallel", expected_tasks=("z", "a"))
        await dispatch.prepare(resource("a"), resource("unexpected"), resource("z"))
        await dispatch.require("graph")
        (intent,) = await dispatch.owed()
        expect_fields(
            intent,
            kind="graph",
            outcome="completed",
            summary="z is done\na is done",
            resources=(resource("z"), resource("a")),
            content_revision=compute_completion_intent_revision(intent),
        )
        expect_equal(await dispatch.finalize(summary="too late"), intent)

    @case
    async def test_salvage_takes_the_worst_outcome(self, store: CompletionProvider) -> None:
        for worst, outcomes in {
            "failed": ("terminated", "failed", "completed"),
            "terminated": ("completed", "terminated"),
        }.items():
            dispatch = Dispatch(store, worst, expected_tasks=outcomes)
            await dispatch.prepare(*(resource(outcome, outcome=outcome) for outcome in outcomes))
            (intent,) = await dispatch.owed()
            expect_fields(intent, outcome=worst)
            await dispatch.acknowledge(intent)

    @case
    async def test_salvage_uses_the_latest_recorded_time(self, store: CompletionProvider) -> None:
        for latest in range(4):
            created, required, staged, committed = (CREATED_AT + (step == latest) for step in range(4))
            dispatch = Dispatch(store, str(latest), created_at=created)
            await dispatch.begin()
            await dispatch.require(at=required)
            await dispatch.stage(resource(), at=staged)
            await dispatch.commit(resource(), at=committed)
            await dispatch.commit(resource(), at=CREATED_AT + 99)
            (intent,) = await dispatch.owed()
            expect_fields(intent, finalized_at=CREATED_AT + 1)
            await dispatch.acknowledge(intent)

    @case
    async def test_a_salvaged_summary_is_cut_too(self, store: CompletionProvider) -> None:
        dispatch = Dispatch(store, expected_tasks=("a", "b"))
        await dispatch.prepare(resource("a", summary="a" * 3000), resource("b", summary="b" * 3000))
        expect_fields((await dispatch.owed())[0], summary="a" * 3000 + "\n" + "b" * 1095)

    @case
    async def test_salvage_waits_for_the_requirement_and_every_commit(
        self, store: CompletionProvider
    ) -> None:
        unrequired = Dispatch(store, "unrequired")
        await unrequired.begin()
        await unrequired.stage(resource())
        await unrequired.commit(resource())
        await Dispatch(store, "ambiguous").prepare(resource(), resource(publication_id="second"))
        dispatch = await Dispatch(store, expected_tasks=("a", "b")).prepare(resource("a"))
        for step in (dispatch.stage, dispatch.commit):
            expect_equal(await dispatch.owed(), [])
            await step(resource("b"))
        expect_equal([intent.dispatch_id for intent in await dispatch.owed()], ["dispatch"])

    @case
    async def test_concurrent_publications_and_salvage_give_one_intent(
        self, store: CompletionProvider
    ) -> None:
        tasks = tuple("abcdef")
        dispatch = await Dispatch(store, expected_tasks=tasks).prepare()
        for step in (dispatch.stage, dispatch.commit):
            await race(*(partial(step, resource(task)) for task in tasks))
        first, *rest = await race(*[dispatch.owed] * 4)
        expect_equal([intent.resources for intent in first], [tuple(map(resource, tasks))])
        expect_equal(rest, [first] * 3)

    @case
    async def test_closed_dispatches_are_pruned_after_eight_days(self, store: CompletionProvider) -> None:
        closed_at = CREATED_AT + _KEPT_MS
        applied = await Dispatch(store, "applied").prepare(resource())
        intent = await applied.finalize(resource())
        await applied.acknowledge(intent, applied_at=closed_at)
        abandoned = await Dispatch(store, "abandoned").prepare(resource())
        await abandoned.abandon(at=closed_at)
        await store.prune(closed_at + _KEPT_MS - 1)
        for dispatch in (applied, abandoned):
            await dispatch.abandon(at=closed_at + _KEPT_MS)
        await store.prune(closed_at + _KEPT_MS + 1)
        for dispatch in (applied, abandoned):
            with pytest.raises(NotFound):
                await dispatch.abandon()
            # Its publications went with it, so a namesake has nothing to salvage.
            expect_equal(await (await dispatch.prepare()).owed(), [])

    @case
    async def test_pruning_never_drops_what_is_owed(self, store: CompletionProvider) -> None:
        intent = await (await Dispatch(store, "finalized", created_at=1).prepare()).finalize()
        still_open = await Dispatch(store, "open").prepare(resource())
        await store.prune(CREATED_AT + 1000 * _KEPT_MS)
        first, second = await still_open.owed()
        expect_equal((first, second.resources), (intent, (resource(),)))
