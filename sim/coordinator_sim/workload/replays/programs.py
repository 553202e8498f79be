"""Handlers as data, and drawing one from a seed.

A program keeps to what the manual asks of a handler, so any trace of a restart in it is the runtime's fault.
`_Context` holds the few things that this rules out, each with its reason.
"""

import itertools
import random
from collections.abc import Callable
from typing import Literal, TypeAlias

import attrs

Block: TypeAlias = tuple["Node", ...]
Edit: TypeAlias = Literal["append", "assign", "delete"]

DURATIONS = (0.0, 0.01, 0.01, 0.05, 0.05, 0.3, 1.5)
"""Few and repeated, so that calls often end in the same instant."""

_EDITS: tuple[Edit, ...] = ("append", "append", "assign", "assign", "delete")
_DEEPEST = 3
LONG_SLEEP = 5.0
"""Long enough to tell a sleep that starts again from one that a restart has only delayed."""


@attrs.frozen(kw_only=True)
class Step:
    id: str
    name: str
    has_argument: bool = True
    """Steps of one name are told apart by their argument, or without one by their order."""
    seconds: float = 0.0
    pause: float = 0.0
    """A plain sleep before the call."""
    body: Block = ()
    once: bool = False
    thread: bool = False
    retries: int = 0
    failures: int = 0
    """The outside world fails this many requests, and then works."""
    failure: Literal["raise", "retry after", "stall"] = "raise"
    escapes: bool = False
    """Its `StepFailed` is not caught at the call."""
    swallows: bool = False
    """When cancelled, it returns what it has."""
    first_edit: Edit | None = None
    last_edit: Edit | None = None
    keys: tuple[str, ...] = ()
    """The keys of `turn.state` that nothing else changes while it runs. Its own edits go to the first."""
    shares: bool = False
    """It ends by adding to a key that concurrent steps add to as well."""


@attrs.frozen
class Ask:
    id: str
    answered_after: float | None
    timeout: float | None = None
    """It is counted from the first call, so each attempt passes another."""


@attrs.frozen
class Sleep:
    id: str
    seconds: float
    is_computed: bool
    """It sleeps until a time of day, so each attempt passes another duration."""


@attrs.frozen
class Simple:
    id: str
    kind: Literal["post", "take", "now", "call", "note", "hang", "raise"]


@attrs.frozen
class Change:
    id: str
    key: str
    edit: Edit


@attrs.frozen
class Branches:
    """`style` picks among the loop's idioms. With `is_race`, the first branch to end cancels the others."""

    id: str
    branches: tuple[Block, ...]
    style: int
    is_race: bool
    awaits_losers: bool = True
    takes_turns: bool = False
    """They run one at a time, as behind a lock, and each retry reverses their order."""


@attrs.frozen
class Finally:
    body: Block
    cleanup: Block
    is_shielded: bool


@attrs.frozen
class Swallow:
    """It catches cancellation and the program's errors, and goes on."""

    body: Block


@attrs.frozen
class Deadline:
    seconds: float
    step: Step


Node: TypeAlias = Step | Ask | Sleep | Simple | Change | Branches | Finally | Swallow | Deadline


@attrs.frozen(kw_only=True)
class _Context:
    key: str = "main"
    """Each branch edits a key of its own, so that its value does not depend on scheduling."""
    depth: int = 0
    in_step: bool = False
    """`take` and `append` are refused there."""
    is_concurrent: bool = False
    """Concurrent readings of `now()` may swap, since nothing tells them apart."""
    is_exposed: bool = False
    """It may be cancelled. Whether that falls before or after a plain sleep is not kept through a restart."""
    may_raise: bool = True
    may_share_names: bool = True
    """In a retry, a step of a place's own task takes the next record of its name, whatever its arguments."""


class _Author:
    def __init__(self, source: random.Random, is_retried: bool) -> None:
        self._random = source
        self._is_retried = is_retried
        self._numbers = itertools.count(1)
        self._keys: list[str] = []

    def id(self, kind: str) -> str:
        return f"{kind}{next(self._numbers)}"

    def _chance(self, probability: float) -> bool:
        return self._random.random() < probability

    def block(self, at: _Context, most: int) -> Block:
        return tuple(self._node(at) for _ in range(self._random.randint(1, most)))

    def _node(self, at: _Context) -> Node:
        nests = max(0, _DEEPEST - at.depth) / _DEEPEST
        inside = attrs.evolve(at, depth=at.depth + 1)
        is_alone = not (at.is_concurrent or (at.in_step and at.is_exposed))
        choices: list[tuple[float, Callable[[], Node]]] = [
            (8, lambda: self._call(at)),
            (0 if at.in_step else 1.5, lambda: Simple(self.id("note"), "note")),
            (1 if is_alone else 0, lambda: Simple(self.id("now"), "now")),
            (1, lambda: Change(self.id("change"), at.key, self._random.choice(_EDITS))),
            (3 * nests, lambda: self._outer_step(inside)),
            (3 * nests, lambda: self._together(inside)),
            (4 * nests, lambda: self._race(inside)),
            (3 * nests, lambda: self.guarded(inside, self.block(inside, 2))),
            (0 if at.in_step else 1.5 * nests, lambda: Swallow(self.block(inside, 2))),
            (1.2, lambda: self._deadline(at)),
        ]
        if self._is_retried and at.may_raise:
            choices += [(2, self.bug), (1.5 * nests, lambda: self._in_turns(inside))]
        return self._pick(choices)

    def _pick(self, choices: list[tuple[float, Callable[[], Node]]]) -> Node:
        weights, makers = zip(*choices, strict=True)
        node: Node = self._random.choices(makers, weights)[0]()
        return node

    def bug(self) -> Simple:
        return Simple(self.id("raise"), "raise")

    def _call(self, at: _Context) -> Node:
        seconds = self._random.choice(DURATIONS[1:])
        return self._pick(
            [
                (7, lambda: self._step(at)),
                (1, lambda: Ask(self.id("ask"), seconds, self._random.choice((None, None, 0.05, 1.5)))),
                (1.1, lambda: Sleep(self.id("sleep"), seconds, self._chance(0.6))),
                (0.3, lambda: Sleep(self.id("sleep"), LONG_SLEEP, self._chance(0.3))),
                (0.5, lambda: Simple(self.id("call"), "call")),
                (0.8, lambda: Simple(self.id("post"), "post")),
                (0 if at.in_step else 0.8, lambda: Simple(self.id("take"), "take")),
            ]
        )

    def _plain_step(self, at: _Context) -> Step:
        id, source = self.id("step"), self._random
        step = Step(id=id, name=id, seconds=source.choice(DURATIONS), keys=(at.key,))
        if at.may_share_names and self._chance(0.4):
            return attrs.evolve(step, name="search")
        if not (at.is_exposed or self._is_retried) and self._chance(0.2):
            return attrs.evolve(step, name=f"loop in {at.key}", has_argument=False)
        return step

    def _editing(self, step: Step) -> Step:
        first, last = (self._random.choice(_EDITS) if self._chance(0.2) else None for _ in range(2))
        return attrs.evolve(step, first_edit=first, last_edit=last)

    def _failing(self, step: Step, at: _Context) -> Step:
        retries = self._random.choice((0, 1, 2, 2))
        return attrs.evolve(
            step,
            retries=retries,
            failures=self._random.choice((1, max(1, retries), retries + 1, 99)),
            failure="retry after" if self._chance(0.25) else "raise",
            escapes=at.may_raise and self._chance(0.3),
        )

    def _step(self, at: _Context) -> Step:
        step = attrs.evolve(self._plain_step(at), thread=self._chance(0.1))
        if at.is_concurrent and not at.is_exposed and self._chance(0.3):
            step = attrs.evolve(step, pause=self._random.choice((0.001, 0.02, 0.2)))
        if self._chance(0.04):
            return attrs.evolve(self._failing(step, at), failure="stall")
        step = self._editing(step)
        if self._chance(0.2):
            return self._failing(step, at)
        if self._chance(0.4 if at.in_step else 0.15):
            # As the manual asks, one that an unrecorded wait or a retry can delay has a name of its own.
            name = step.id if step.pause or self._is_retried else step.name
            return attrs.evolve(step, name=name, once=True, has_argument=True, failures=self._chance(0.15))
        if self._is_retried:
            shares = self._is_retried_alone(at) and not step.thread
        else:
            shares = not (at.in_step or at.is_exposed) and self._chance(0.4)
        return attrs.evolve(step, swallows=self._chance(0.3), shares=shares)

    def _is_retried_alone(self, at: _Context) -> bool:
        """A retry merges what steps add to one list only if they ran one at a time."""
        return self._is_retried and not (at.in_step or at.is_concurrent)

    def _outer_step(self, at: _Context) -> Step:
        step, known = self._editing(self._plain_step(at)), len(self._keys)
        inside = attrs.evolve(at, in_step=True, may_raise=False, may_share_names=not self._is_retried)
        body = self.block(inside, 2)
        name = step.id if self._is_retried else step.name  # It may have a `once` step inside.
        step = attrs.evolve(step, name=name, body=body, keys=(at.key, *self._keys[known:]))
        return self._failing(step, at) if self._chance(0.5) else step

    def _new_key(self) -> str:
        self._keys.append(self.id("key"))
        return self._keys[-1]

    def _branches(self, at: _Context) -> tuple[Block, ...]:
        """Each has a call, or the scheduler alone would decide which ends first."""
        keys = [self._new_key() for _ in range(self._random.choice((1, 1, 2)))]
        at = attrs.evolve(at, is_concurrent=True)  # The place's own task may run the first.
        return tuple(
            map(self._branch, [at, *(attrs.evolve(at, key=it, may_share_names=True) for it in keys)])
        )

    def _branch(self, at: _Context) -> Block:
        block = (self._call(at), *(self.block(at, 1) if self._chance(0.4) else ()))
        return (self.guarded(at, block),) if self._chance(0.2) else block

    def _together(self, at: _Context) -> Branches:
        may_raise = at.may_raise and self._chance(0.3)
        at = attrs.evolve(at, may_raise=may_raise, is_exposed=at.is_exposed or may_raise)
        return Branches(self.id("all"), self._branches(at), self._random.randrange(6), is_race=False)

    def _in_turns(self, at: _Context) -> Branches:
        """If the first fails, it alone has used a name that the others use before it in the retry."""
        first, *others = (
            (attrs.evolve(self._plain_step(at), name="search"), *branch)
            for branch in self._branches(attrs.evolve(at, may_share_names=True))
        )
        branches = (*first, self.bug()) if self._chance(0.5) else first, *others
        return Branches(self.id("turns"), branches, 0, is_race=False, takes_turns=True)

    def _race(self, at: _Context) -> Branches:
        id, style = self.id("race"), self._random.randrange(6)
        at = attrs.evolve(at, may_raise=False, is_exposed=True)
        if at.in_step or self._chance(0.8):
            return Branches(id, self._branches(at), style, is_race=True)
        steps = tuple((self._plain_step(attrs.evolve(at, key=self._new_key())),) for _ in range(2))
        return Branches(id, steps, style, is_race=True, awaits_losers=False)

    def guarded(self, at: _Context, body: Block) -> Finally:
        step = self._editing(self._plain_step(at))
        cleanup: list[Node] = [attrs.evolve(step, seconds=0.01, shares=self._is_retried_alone(at))]
        if self._chance(0.2):
            cleanup.append(Simple(self.id("post"), "post"))
        if not at.in_step and self._chance(0.6):
            cleanup.insert(self._random.randint(0, 1), Simple(self.id("note"), "note"))
        return Finally(body, tuple(cleanup), is_shielded=self._chance(0.9))

    def _deadline(self, at: _Context) -> Deadline:
        step = self._editing(self._plain_step(attrs.evolve(at, is_exposed=True)))
        return Deadline(self._random.choice((0.02, 0.3)), step)


def draw_program(source: random.Random, *, may_be_cancelled: bool, stuck_in: str | None = None) -> Block:
    """`stuck_in` is "ask" or "hang", for a program that only an abort or a timeout can end."""
    author, at = _Author(source, is_retried=False), _Context(is_exposed=may_be_cancelled)
    program = author.block(at, 2 if stuck_in else 4)
    if stuck_in is not None:
        program += (Ask(author.id("ask"), None) if stuck_in == "ask" else Simple(author.id("hang"), "hang"),)
    if source.random() < (0.8 if may_be_cancelled else 0.2):
        program = (author.guarded(at, program),)
    if may_be_cancelled and source.random() < 0.2:
        program = (Swallow(program), *author.block(attrs.evolve(at, depth=_DEEPEST), 1))
    return program


def draw_failing_program(source: random.Random, *, may_be_cancelled: bool) -> Block:
    """It fails until it is repaired, at its end if not before."""
    author = _Author(source, is_retried=True)
    at = _Context(is_exposed=may_be_cancelled, may_share_names=False)
    program = (*author.block(at, 3), author.bug())
    return (author.guarded(at, program),) if source.random() < 0.6 else program
