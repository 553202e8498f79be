"""Generations, listeners and pins of the provider registry."""

import pytest
from trio.testing import assert_checkpoints, wait_all_tasks_blocked

from coordinator_storage import Conflict, ProviderRegistry


class Provider:
    """Equal to any other and unhashable, so that only identity can tell two apart."""

    __hash__ = None

    def __eq__(self, other):
        return True


FIRST, SECOND = Provider(), Provider()


@pytest.fixture
def registry():
    return ProviderRegistry()


def test_each_change_of_provider_is_a_new_generation(registry):
    heard = []
    registry.subscribe(heard.append)
    registry.register(FIRST)
    dispose = registry.register(SECOND)
    assert registry.current() is SECOND
    dispose()
    dispose()
    assert [(each.generation, id(each.provider)) for each in heard] == list(
        enumerate(map(id, [None, FIRST, SECOND, None]))
    )
    assert registry.snapshot() is heard[-1]


@pytest.mark.parametrize("successor", [FIRST, SECOND], ids=["itself", "another"])
def test_a_replaced_registration_clears_nothing(registry, successor):
    dispose = registry.register(FIRST)
    registry.register(successor)
    dispose()
    assert registry.current() is successor
    assert registry.snapshot().generation == 2


def test_each_subscription_ends_by_itself(registry):
    heard = []
    unsubscribe = registry.subscribe(heard.append)
    registry.subscribe(heard.append)
    unsubscribe()
    unsubscribe()
    registry.register(FIRST)
    assert [each.generation for each in heard] == [0, 0, 1]


def test_a_listener_that_raises_is_logged_and_skipped(registry, caplog):
    heard = []
    registry.subscribe(lambda snapshot: 1 / 0)
    registry.subscribe(heard.append)
    registry.register(FIRST)
    assert len(heard) == 2
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError] * 2


def test_a_listener_hears_nothing_once_another_has_unsubscribed_it(registry):
    heard = []
    registry.subscribe(lambda snapshot: snapshot.generation and unsubscribe())
    unsubscribe = registry.subscribe(heard.append)
    registry.register(FIRST)
    assert len(heard) == 1


def test_a_listener_that_registers_leaves_nobody_with_old_news(registry):
    heard = []
    registry.subscribe(lambda snapshot: snapshot.provider is FIRST and registry.register(SECOND))
    registry.subscribe(heard.append)
    dispose_first = registry.register(FIRST)
    dispose_first()
    assert heard[-1].provider is registry.current() is SECOND


def test_pins_are_counted_and_each_release_counts_once(registry):
    release, release_other = registry.pin_dispatch("d", FIRST), registry.pin_dispatch("d", FIRST)
    release()
    release()
    assert registry.provider_for_dispatch("d") is FIRST
    release_other()
    assert registry.provider_for_dispatch("d") is None


def test_a_pin_outlives_its_providers_replacement_and_keeps_others_out(registry):
    registry.register(FIRST)
    release = registry.pin_dispatch("d", FIRST)
    registry.register(SECOND)
    with pytest.raises(Conflict, match="pinned to another provider"):
        registry.pin_dispatch("d", SECOND)
    assert registry.provider_for_dispatch("d") is FIRST
    release()
    registry.pin_dispatch("d", SECOND)
    release()
    assert registry.provider_for_dispatch("d") is SECOND


async def test_the_idle_wait_ends_with_that_providers_last_pin(registry, nursery):
    with assert_checkpoints():
        await registry.wait_for_provider_idle(FIRST)
    releases = [registry.pin_dispatch("other", SECOND), *(registry.pin_dispatch(id, FIRST) for id in "aab")]
    registry.pin_dispatch("for good", Provider())
    for _ in range(2):
        nursery.start_soon(registry.wait_for_provider_idle, FIRST)
    for release in releases:
        await wait_all_tasks_blocked()
        assert len(nursery.child_tasks) == 2
        release()
    await wait_all_tasks_blocked()
    assert not nursery.child_tasks
