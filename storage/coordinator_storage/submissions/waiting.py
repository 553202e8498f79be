"""What keeps a head from running, in the words that `status()` and the commands share.

Only the owner knows its agents, caps and rates. So it leaves the cause in the row, for a reader to tell.
"""

from typing import Literal, TypeAlias

SlotWait: TypeAlias = Literal["tenant_cap", "agent_cap", "priority", "tenants"]

RATE = "rate "

_WORDS = {
    "debounce": "it waits for its session to be quiet (debounce)",
    "tenant_cap": "it waits for a run slot: its tenant is at max_running_per_tenant",
    "agent_cap": "it waits for a run slot: its agent is at its max_running",
    "priority": "it waits for a run slot, behind a session with a higher priority",
    "tenants": "it waits for a run slot, for which tenants take turns",
}


def explain(cause: str) -> str:
    return f"it waits for rate {cause.removeprefix(RATE)!r}" if cause.startswith(RATE) else _WORDS[cause]
