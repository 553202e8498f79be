"""Putting the directory right at open, and pruning it afterwards."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import attrs
import trio

from coordinator_storage.directory.ledger import moment_of, put_delivery, release_names
from coordinator_storage.directory.records import DeliveryOutcome, DeliveryRecord, DirectoryEntry
from coordinator_storage.directory.tables import (
    DELIVERIES,
    HOLDS,
    SUBSCRIPTIONS,
    LeaseRow,
    SubscriptionRow,
    leases_to_verify,
    unreceipted,
)
from coordinator_storage.journal import Journal, Lookup, Query, Transaction
from coordinator_storage.loops import checkpoint

from .adapters import confirm_alive
from .envelopes import uncertain
from .roster import is_gone
from .router import Router

R = TypeVar("R")

logger = logging.getLogger("coordinator")

_CHECKS_AT_ONCE = 64


@attrs.frozen(kw_only=True)
class DirectoryRecovery:
    """What the last open found left over from the run before it.

    `unavailable` has the addresses of runtimes that no adapter confirmed, and `uncertain` the ids of mail
    whose delivery was cut short. The names and subscriptions are those of holders that are gone.
    """

    unavailable: tuple[str, ...]
    uncertain: tuple[str, ...]
    released_names: tuple[str, ...]
    dropped_subscriptions: tuple[str, ...]


async def recover(router: Router) -> DirectoryRecovery:
    """Nothing else runs yet. Each step can be done again, so a crash between two commits does no harm."""
    report = DirectoryRecovery(
        unavailable=await _verify_runtimes(router),
        uncertain=await _finish_deliveries(router),
        released_names=await _sweep_names(router),
        dropped_subscriptions=await _sweep_subscriptions(router),
    )
    await router.holds.load()
    counts = {name: len(items) for name, items in attrs.asdict(report, recurse=False).items() if items}
    if counts:
        logger.info("the directory was recovered: %s", counts)
    return report


async def _sweep(
    journal: Journal, rows: list[R], mend: Callable[[Transaction, R], Awaitable[str | None]]
) -> tuple[str, ...]:
    """Mend each row, a page to a commit, and return what is to be reported. The host's tasks run between."""
    reported, size = [], journal.environment.tuning.page_rows
    for start in range(0, len(rows), size):
        tx = journal.begin()
        for row in rows[start : start + size]:
            if (name := await mend(tx, row)) is not None:
                reported.append(name)
            await checkpoint()
        await journal.commit(tx)
    return tuple(reported)


async def _verify_runtimes(router: Router) -> tuple[str, ...]:
    engine, roster = router.engine, router.roster
    await roster.load()
    live, gone = [entry for entry in roster.outside.values() if entry.is_live], set(roster.outside)
    unchecked = iter(live)

    @trio.lowlevel.enable_ki_protection
    async def check() -> None:
        for entry in unchecked:
            if await confirm_alive(engine, entry):
                gone.discard(entry.address)
            if entry.parent_address is not None and await roster.find(entry.parent_address) is None:
                gone.add(entry.parent_address)
            await checkpoint()

    async with trio.open_nursery() as nursery:
        for _ in live[:_CHECKS_AT_ONCE]:
            nursery.start_soon(check)
    gone.update(child.address for child in roster.descendants(gone))

    async def mark(tx: Transaction, entry: DirectoryEntry) -> str:
        return roster.put(tx, entry, "unavailable").address

    return await _sweep(engine.journal, [entry for entry in live if entry.address in gone], mark)


async def _finish_deliveries(router: Router) -> tuple[str, ...]:
    """See that every stored envelope gets a receipt, and return the ids of those that are uncertain.

    An adapter is called only after a claim, so an envelope with none has not been delivered, and can
    still go. We never store one like that, but a program that drives the store does.
    """
    journal = router.engine.journal

    async def finish(tx: Transaction, found: tuple[int, str]) -> str | None:
        _, id = found
        (row,), holds = await journal.read(
            Lookup(DELIVERIES, (id,)), Query(HOLDS, [("message_id", "=", id)], index="holds_by_id")
        )
        record: DeliveryRecord = row.record()
        if record.claimed_by is not None:
            journal.environment.reached("directory.uncertain")
            outcome = uncertain("the coordinator stopped during the delivery")
        elif holds:
            outcome = DeliveryOutcome(status="held", reason=holds[0].reason)
        else:
            router.resume_later(tx, id, record.message.to)
            return None
        outcome = attrs.evolve(outcome, message_id=id)
        put_delivery(tx, attrs.evolve(record, outcome=outcome, updated_at=moment_of(tx)))
        return None if record.claimed_by is None else id

    rows: list[Any] = await journal.select_all(
        attrs.evolve(unreceipted(), columns=("updated_us", "message_id"))
    )
    return tuple(sorted(await _sweep(journal, sorted(rows), finish)))


async def _sweep_names(router: Router) -> tuple[str, ...]:
    async def release_if_void(tx: Transaction, row: LeaseRow) -> str | None:
        if not is_gone(await router.roster.find(row.address), row.generation):
            return None
        release_names(tx, [row], tx.now * 1000)
        return row.name

    journal = router.engine.journal
    return await _sweep(journal, await journal.select_all(leases_to_verify()), release_if_void)


async def _sweep_subscriptions(router: Router) -> tuple[str, ...]:
    roster, notices, journal = router.roster, router.notices, router.engine.journal

    async def drop_if_void(tx: Transaction, row: SubscriptionRow) -> str | None:
        target, subscriber = await roster.find(row.target), await roster.find(row.subscriber)
        is_void = is_gone(target, row.target_generation) or is_gone(subscriber, row.subscriber_generation)
        if target is None or is_void or tx.now >= row.expires_at:
            notices.drop(tx, [row])
            return row.message_id
        if target.status == "idle":
            notices.fire(tx, [row], target)
        else:
            notices.track(row)
        return None

    rows = await journal.select_all(Query(SUBSCRIPTIONS, order=SUBSCRIPTIONS.key))
    return await _sweep(journal, rows, drop_if_void)
