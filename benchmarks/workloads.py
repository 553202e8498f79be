"""What the contenders are asked to do."""

import attrs

from coordinator.cli.bench.tally import Tally

CONTENDERS = {"ours": "session-coordinator", "dbos": "DBOS", "huey": "huey", "floor": "Floor"}

_WITH_PEERS = ("ours", "dbos", "huey")
_WITH_KEYS = ("ours", "dbos")
_ALONE = ("ours",)
_WARM_UP_SHARE = 0.15


@attrs.frozen
class Workload:
    """Each client keeps one message in flight. A `producer` waits for receipts, and for results last."""

    title: str
    contenders: tuple[str, ...] = _WITH_PEERS
    clients: int = 100
    sessions: int = 100
    payload_bytes: int = 200
    keys: bool = False
    producer: bool = False
    steps: int = 0
    sync_delay_ms: int = 0
    busy_host: bool = False
    asyncio: bool = False


# The order of a round. Those that a target compares are close together, since a machine's speed drifts.
# The peers have no loop to share with a host, so the workloads that are about one leave them out.
WORKLOADS = {
    "asyncio": Workload("Through asyncio", _ALONE, asyncio=True),
    "sessions-100": Workload("100 sessions", (*_WITH_PEERS, "floor")),
    "sessions-100-keys": Workload("100 sessions, with keys", _WITH_KEYS, keys=True),
    "sessions-1000": Workload("1,000 sessions", clients=1000, sessions=1000),
    "sessions-1000-keys": Workload(
        "1,000 sessions, with keys", _WITH_KEYS, clients=1000, sessions=1000, keys=True
    ),
    "one-producer": Workload("One producer", clients=1, producer=True),
    "hot-session": Workload("One hot session", sessions=1),
    "one-in-flight": Workload("One in flight", clients=1, sessions=1),
    "five-steps": Workload("Five steps", steps=5),
    "large-messages": Workload("1 MiB, 10 clients", clients=10, sessions=10, payload_bytes=2**20),
    "slow-disk": Workload("Syncs 5 ms slower", sync_delay_ms=5),
    "busy-host": Workload("Busy loop", _ALONE, busy_host=True),
    "three-steps": Workload("Three steps", _ALONE, steps=3),
    "three-steps-asyncio": Workload("Three steps, through asyncio", _ALONE, steps=3, asyncio=True),
}


def warm_up_and_measurement(load: Workload, seconds: float, turns_each: int) -> tuple[Tally, Tally]:
    """The measurement lasts `seconds`, or until there have been `turns_each` turns for each client.

    By time alone, a slow contender would stop before all of its clients had sent a message. It would
    then have fewer in flight than the others, and a shorter queue to wait in.
    The second tally's numbers follow on from far above the first's, so that no key repeats.
    """
    measurement = Tally(seconds=seconds, first=10**9, least=turns_each * load.clients)
    return Tally(seconds=seconds * _WARM_UP_SHARE), measurement
