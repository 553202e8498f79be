"""What one turn's code and its clients saw, over all attempts. The interpreter writes it for the oracle."""

import math
import random
from collections import defaultdict
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs
import trio

from coordinator import Agent, Settlement

from .programs import Ask, Block, Simple, Sleep, Step

Values: TypeAlias = tuple[tuple[str, ...] | None, ...]
"""What some keys of `turn.state` hold."""

SHARED_KEY = "shared"
NO_ANSWER = "no answer"
STEP_TIMEOUT = 2.5
RETRY_AFTER = 3.0


class Outcome(NamedTuple):
    kind: Literal["returned", "failed", "interrupted", "cancelled"]
    value: Any = None


class Fact(NamedTuple):
    """Something that the code has learnt, and could act on."""

    value: object
    moment: int
    is_durable: bool
    """Whether the runtime promises that it was stored before it was shown."""


@attrs.define(eq=False)
class Run:
    """One run of the handler or of a step's function. Runs with one `place` are replays of each other."""

    place: str | None
    began: float
    ended: float = math.inf
    ending: Literal["returned", "raised", "cancelled"] | None = None
    """It stays `None` if a crash or a stop came first."""
    facts: dict[tuple[str, str], Fact] = attrs.field(factory=dict)
    last_result: str | None = None


@attrs.define(eq=False, kw_only=True)
class Attempt(Run):
    number: int
    costly_faults: int
    """How many were over when it began."""
    follows_abort: bool
    untold_at: float
    """The handler had not been cancelled by the coordinator until this time, at least."""
    heard_at: float = 0.0
    """When that cancellation ended a hang."""
    acted_at: int = 0
    """The moment at which the last step that has started was called."""
    first_deadline: float = math.inf
    """The moment at which it first set a timeout of its own."""
    parked_seconds: float = 0.0
    notes: list[Any] = attrs.field(factory=list)
    result: Any = None
    state: Any = None
    error: BaseException | None = None


@attrs.define(eq=False)
class Call:
    key: str
    node: Step | Ask | Sleep | Simple
    run: Run
    attempt: Attempt
    moment: int
    state_before: Values
    is_in_branch: bool
    began: float
    began_ms: int
    state_after: Values = ()
    outcome: Outcome | None = None
    ended: float = math.inf
    ended_ms: int = 0


@attrs.define(eq=False, kw_only=True)
class Execution(Run):
    call: Call
    label: str
    """It is unique, and is the step's result or its error's message."""
    fails: bool
    is_told: bool
    state_before: Values
    state_after: Values = ()
    was_cancelled: bool = False


@attrs.define(eq=False)
class Log:
    name: str
    agent: Agent
    program: Block
    random: random.Random
    sent_ms: int
    child: str
    """The name of the agent that does its subtasks."""
    retried: tuple["Log", ...] = ()
    """The logs of the turns that this one retries, the first one first."""
    is_repaired: bool = False
    """Then neither the outside world nor the program's own code fails."""
    has_taken_turns: bool = False
    has_gone_on_after_a_bug: bool = False
    """It caught one, or had other branches. So its repair may add calls ahead of a branch's end."""
    attempts: list[Attempt] = attrs.field(factory=list)
    calls: list[Call] = attrs.field(factory=list)
    """Those that ended in a living attempt."""
    sleeps: list[Call] = attrs.field(factory=list)
    """All that began in one."""
    first_posts: dict[str, Call] = attrs.field(factory=dict)
    """By key, even if a crash kept it from returning."""
    executions: list[Execution] = attrs.field(factory=list)
    due_ms: dict[str, int] = attrs.field(factory=dict)
    moment: int = 0
    """It counts the facts."""
    alarm_moment: float = math.inf
    alarm: trio.Event = attrs.field(factory=trio.Event)
    """Set at `alarm_moment`, or once the turn is stuck or over: the time for a client to interfere."""
    dozing: trio.Event = attrs.field(factory=trio.Event)
    """Set when a long sleep begins, or once the turn is over."""

    # From outside

    items: defaultdict[str, dict[str, None]] = attrs.field(factory=lambda: defaultdict(dict))
    """By call, in order of arrival, the ids of the posts and questions that reached the sink."""
    answer_delays: dict[str, float | None] = attrs.field(factory=dict)
    abort_asked_at: float | None = None
    is_abort_acknowledged: bool = False
    settlement: Settlement | None = None
    attempt_count: int | None = None
    costly_faults: int = 0
    """How many had struck when the settlement was seen."""
    guests: dict[str, Settlement | None] = attrs.field(factory=dict)
    notes: list[Any] | None = None
    """`None` if retention may have taken some."""
    state: Any = None

    @property
    def has_swapped(self) -> bool:
        """Whether it is a retry that has come to branches in another order."""
        return self.has_taken_turns and any(it.has_taken_turns for it in self.retried)

    def for_retry(self, *, is_repaired: bool) -> "Log":
        """The sink may get this turn's items while the retry runs, so the two share what it knows."""
        same = self.name, self.agent, self.program, self.random, self.sent_ms, self.child
        retry = Log(*same, (*self.retried, self), is_repaired, alarm_moment=self.random.randint(1, 30))
        retry.items, retry.answer_delays = self.items, self.answer_delays
        return retry


def answer_to(key: str) -> str:
    return f"yes to {key}"
