"""The demo's verdict: what the journal holds, against what the daemon acknowledged."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from coordinator_storage import Inspector, NotFound, open_store

Acknowledged = Mapping[str, Sequence[str]]
"""For each session's key, its submissions' ids in the order of their receipts."""


@attrs.define
class Tally:
    acknowledged: int = 0
    completed: int = 0
    joined: int = 0
    resumed: int = 0
    lost: int = 0
    settled_twice: int = 0
    reordered: int = 0
    findings: int = 0

    @property
    def is_clean(self) -> bool:
        faults = self.lost + self.settled_twice + self.reordered + self.findings
        return self.completed == self.acknowledged and not faults


async def count_up(database: Path, acknowledged: Acknowledged) -> Tally:
    tally = Tally()
    async with open_store(database, read_only=True) as store:
        for key, ids in acknowledged.items():
            await _count_session(store.inspector, key, ids, tally)
        tally.findings = len((await store.inspector.check())["findings"])
    return tally


async def _count_session(inspector: Inspector, key: str, ids: Sequence[str], tally: Tally) -> None:
    try:
        settlements = [entry["data"] async for entry in inspector.history(key, kinds=["settlement"])]
    except NotFound:
        settlements = []
    times_settled = Counter(settlement["submission_id"] for settlement in settlements)
    tally.acknowledged += len(ids)
    tally.lost += sum(id not in times_settled for id in ids)
    tally.settled_twice += sum(times > 1 for times in times_settled.values())
    in_order = [id for id in ids if id in times_settled]
    as_settled = [id for id in times_settled if id in ids]
    tally.reordered += sum(a != b for a, b in zip(in_order, as_settled, strict=True))
    for id in in_order:
        submission = await inspector.describe(id)
        tally.completed += submission["outcome"] == "completed"
        tally.joined += submission["joined_into"] is not None
        tally.resumed += submission["attempt_count"] > 1


async def read_recorded_steps(database: Path) -> dict[str, set[str]]:
    """For each user whose turn is unfinished, the names of the steps that the journal holds."""
    recorded = {}
    async with open_store(database, read_only=True) as store:
        async for session in store.inspector.sessions(busy=True):
            calls = (await store.inspector.describe(session["submission_id"]))["calls"]
            recorded[session["id"]] = {call["name"] for call in calls if call["kind"] == "step"}
    return recorded
