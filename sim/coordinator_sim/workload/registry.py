"""The features of the built-in workload."""

from .approvals import Approvals
from .bursts import Bursts
from .capacity import Capacity
from .daylight import DaylightSaving
from .deletion import Deletion
from .directory import Directory
from .erasure import Erasure
from .fairness import Fairness
from .feature import Feature
from .pauses import SinkPauses
from .permits import Permits
from .rates import Rates
from .replays import Replays
from .replays.retried import RetriedReplays
from .replies import Replies
from .retries import Retries
from .rivals import Rivals
from .schedules import Schedules
from .stores import BareStore
from .subagents import Subagents
from .traces import Traces
from .turns import Turns
from .waits import Waits
from .watches import Watches

FEATURES: tuple[type[Feature], ...] = (
    Turns,
    Deletion,
    Watches,
    BareStore,
    Subagents,
    Replies,
    SinkPauses,
    Waits,
    Directory,
    Capacity,
    Rivals,
    Replays,
    Approvals,
    Schedules,
    Bursts,
    Fairness,
    Rates,
    Retries,
    Erasure,
    DaylightSaving,
    Permits,
    Traces,
    RetriedReplays,
)
