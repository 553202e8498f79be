"""Cases for a dispatch that its caller takes from beginning to end."""

from functools import partial
from typing import Any

import attrs
import pytest

from ...completions.hashes import compute_completion_delivery_id, compute_completion_intent_revision
from ...completions.records import COMPLETION_DURABILITY_VERSION, CompletionProvider, CompletionTarget
from ...errors import Conflict, NotFound
from ..base import AWKWARD_TEXTS, Contract, case, expect_equal, expect_fields, race
from .steps import CREATED_AT, TARGET, Dispatch, resource


class DispatchCases(Contract[CompletionProvider]):
    @case
    async def test_the_same_seed_gives_the_same_handle_in_any_state(self, store: CompletionProvider) -> None:
        dispatch, abandoned = Dispatch(store), Dispatch(store, "abandoned")
        handle = await dispatch.begin()
        expect_fields(handle, dispatch_id="dispatch", reservation_id="reservation", delivery_group_id="group")
        expect_equal(await Dispatch(store, created_at=CREATED_AT + 99).begin(), handle)
        await dispatch.require()
        intent = await dispatch.finalize()
        expect_fields(intent, created_at=CREATED_AT)
        expect_equal(await dispatch.begin(), handle)
        expect_equal(await dispatch.owed(), [intent])
        await dispatch.acknowledge(intent)
        expect_equal(await dispatch.begin(), handle)
        other = await abandoned.begin()
        await abandoned.abandon()
        expect_equal(await abandoned.begin(), other)
        expect_equal(await dispatch.owed(), [])

    @case
    async def test_any_other_seed_is_a_conflict(self, store: CompletionProvider) -> None:
        handle = await Dispatch(store).begin()
        differences: dict[str, Any] = {
            "reservation_id": "other",
            "delivery_group_id": "other",
            "mode": "chain",
            "target": attrs.evolve(TARGET, correlation_id=""),
            "reply_target": "main",
            "origin_cwd": "/other",
            "expected_tasks": ("task", "other"),
        }
        for name, value in differences.items():
            with pytest.raises(Conflict):
                await Dispatch(store, **{name: value}).begin()
        expect_equal(await Dispatch(store).begin(), handle)

    @case
    async def test_one_of_concurrent_rival_seeds_wins(self, store: CompletionProvider) -> None:
        async def begins(reservation_id: str) -> bool:
            try:
                await Dispatch(store, reservation_id=reservation_id).begin()
            except Conflict:
                return False
            return True

        results = await race(*(partial(begins, name) for name in "wxyz"))
        expect_equal(results.count(True), 1)
        expect_equal([await begins(name) for name in "wxyz"], results)

    @case
    async def test_writes_need_a_known_dispatch_and_its_reservation(self, store: CompletionProvider) -> None:
        dispatch = await Dispatch(store).prepare()
        await dispatch.stage(resource())
        strangers = {NotFound: Dispatch(store, "unknown"), Conflict: Dispatch(store, reservation_id="wrong")}
        for error, stranger in strangers.items():
            for write in (
                stranger.require,
                partial(stranger.stage, resource(summary="forged")),
                partial(stranger.commit, resource()),
                stranger.finalize,
                stranger.abandon,
            ):
                with pytest.raises(error):
                    await write()
        expect_equal(await dispatch.owed(), [])
        intent = await dispatch.finalize(resource())
        expect_fields(intent, resources=(resource(),))
        with pytest.raises(NotFound):
            await strangers[NotFound].acknowledge(intent)
        with pytest.raises(Conflict):
            await strangers[Conflict].finalize(resource())

    @case
    async def test_an_intent_has_the_seed_the_verdict_and_both_hashes(
        self, store: CompletionProvider
    ) -> None:
        full = resource(name="name", agent="agent")
        dispatch = await Dispatch(store, mode="graph", reply_target="main").prepare(full)
        intent = await dispatch.finalize(full, kind="additional", outcome="terminated")
        expect_fields(
            intent,
            version=COMPLETION_DURABILITY_VERSION,
            dispatch_id="dispatch",
            reservation_id="reservation",
            mode="graph",
            kind="additional",
            target=TARGET,
            reply_target="main",
            outcome="terminated",
            summary="all done",
            resources=(full,),
            created_at=CREATED_AT,
            finalized_at=CREATED_AT + 4,
            delivery_id=compute_completion_delivery_id(intent),
            content_revision=compute_completion_intent_revision(intent),
        )

    @case
    async def test_an_intent_has_the_callers_order_and_stored_contents(
        self, store: CompletionProvider
    ) -> None:
        dispatch = await Dispatch(store).prepare(resource("a"), resource("unlisted"))
        await dispatch.stage(resource("b"))
        intent = await dispatch.finalize(resource("b", summary="other"), resource("a", outcome="failed"))
        expect_fields(intent, resources=(resource("b"), resource("a")))

    @case
    async def test_staging_replaces_a_publication_until_it_is_committed(
        self, store: CompletionProvider
    ) -> None:
        dispatch = await Dispatch(store).prepare()
        await dispatch.stage(resource(summary="first"))
        await dispatch.stage(resource(summary="second"))
        await dispatch.commit(resource())
        await dispatch.stage(resource(summary="third"))
        expect_fields(await dispatch.finalize(resource()), resources=(resource(summary="second"),))

    @case
    async def test_a_publication_must_be_staged_in_its_own_dispatch(self, store: CompletionProvider) -> None:
        await (await Dispatch(store, "other").prepare()).stage(resource())
        dispatch = await Dispatch(store).prepare()
        with pytest.raises(Conflict):
            await dispatch.commit(resource())
        with pytest.raises(Conflict):
            await dispatch.finalize(resource())
        expect_equal(await dispatch.owed(), [])

    @case
    async def test_finalizing_needs_a_required_notification(self, store: CompletionProvider) -> None:
        dispatch = Dispatch(store)
        await dispatch.begin()
        with pytest.raises(Conflict):
            await dispatch.finalize()

    @case
    async def test_a_dispatch_yields_one_intent_at_most(self, store: CompletionProvider) -> None:
        dispatch = await Dispatch(store).prepare()
        await dispatch.stage(resource())
        first, *rest = await race(*(partial(dispatch.finalize, resource(), summary=text) for text in "wxyz"))
        expect_equal(rest, [first] * 3)
        await dispatch.stage(resource(summary="later"))
        await dispatch.require("failure")
        await dispatch.abandon()
        expect_equal(await dispatch.finalize(kind="failure", outcome="failed"), first)
        expect_equal(await dispatch.owed(), [first])
        await dispatch.acknowledge(first)
        expect_equal(await dispatch.finalize(), first)
        expect_equal(await dispatch.owed(), [])

    @case
    async def test_summaries_are_cut_on_a_character_before_hashing(self, store: CompletionProvider) -> None:
        long, exact = resource("long", summary="é" * 3000), resource("exact", summary="x" * 4096)
        dispatch = await Dispatch(store).prepare(long, exact)
        intent = await dispatch.finalize(long, exact, summary="x" + "🦊" * 2000)
        expect_equal([each.summary for each in intent.resources], ["é" * 2048, "x" * 4096])
        expect_fields(
            intent, summary="x" + "🦊" * 1023, content_revision=compute_completion_intent_revision(intent)
        )

    @case
    async def test_awkward_text_is_stored_unchanged(self, store: CompletionProvider) -> None:
        for text in AWKWARD_TEXTS:
            target = CompletionTarget(workspace_id=text, session_id=text, correlation_id=text)
            published = resource(text, summary=text, name=text, origin_cwd=text)
            dispatch = Dispatch(store, text, reservation_id=text, target=target, expected_tasks=(text,))
            (intent,) = await (await dispatch.prepare(published)).owed()
            expect_fields(intent, dispatch_id=text, target=target, summary=text, resources=(published,))
            await dispatch.acknowledge(intent)
            expect_equal(await dispatch.owed(), [])

    @case
    async def test_an_acknowledgement_must_match_and_may_repeat(self, store: CompletionProvider) -> None:
        dispatch = await Dispatch(store).prepare()
        intent = await dispatch.finalize()
        mismatches: list[dict[str, Any]] = [
            {"delivery_id": "0" * 64},
            {"content_revision": "0" * 64},
            {"target": attrs.evolve(TARGET, correlation_id="other")},
        ]
        for owed in ([intent], []):
            for fields in mismatches:
                with pytest.raises(Conflict):
                    await dispatch.acknowledge(intent, **fields)
            expect_equal(await dispatch.owed(), owed)
            await dispatch.acknowledge(intent)
        with pytest.raises(Conflict):
            await (await Dispatch(store, "still open").prepare()).acknowledge(intent)

    @case
    async def test_an_abandoned_dispatch_never_yields_an_intent(self, store: CompletionProvider) -> None:
        dispatch = await Dispatch(store).prepare(resource())
        await dispatch.abandon()
        await dispatch.abandon()
        await dispatch.begin()
        with pytest.raises(Conflict):
            await dispatch.finalize(resource())
        expect_equal(await dispatch.owed(), [])
