"""The built-in workload: every feature at once, under every fault."""

from collections.abc import Collection, Sequence
from functools import partial

import attrs
import trio

from coordinator_storage import InvalidInput

from ..determinism import stream
from ..faults import KINDS, Faults
from ..program import Loop, Setup
from ..reports import Summary
from ..search import Subject
from ..world import World
from .feature import Feature, Settings
from .registry import FEATURES

_FAULTY_SECONDS = 600.0
_TIME_LIMIT_SECONDS = 6 * 3600.0
_CIRCUMSTANCES = ("crash_in_commit", "crash_in_checkpoint", "crash_in_recovery")


def choose(names: Collection[str] = ()) -> list[type[Feature]]:
    """The features of those names, or all of them."""
    known = {feature.__name__: feature for feature in FEATURES}
    if unknown := [name for name in names if name not in known]:
        raise InvalidInput(f"{unknown[0]!r:.60} is not a feature; use {', '.join(known)}")
    return [feature for name, feature in known.items() if name in names or not names]


def built_in(names: Collection[str] = (), *, scale: float = 1.0, loop: Loop | None = None) -> Subject:
    """Without a `loop`, even seeds have their handlers on trio, and odd ones on asyncio."""
    flags = "".join(f" --feature {name}" for name in names) + (f" --scale {scale}" if scale != 1 else "")
    flags += f" --loop {loop}" if loop else ""
    return Subject(
        partial(_setup, choose(names), scale, loop), lambda seed: f"coordinator-sim replay {seed}{flags}"
    )


def never_reached(summary: Summary, names: Collection[str] = ()) -> list[str]:
    """The faults and the required branches that a sweep did not come to."""
    branches = dict.fromkeys(branch for feature in choose(names) for branch in feature.branches)
    return [kind for kind in (*KINDS, *_CIRCUMSTANCES) if not summary.faults[kind]] + [
        branch for branch in branches if not summary.branches[branch]
    ]


def _setup(kinds: Sequence[type[Feature]], scale: float, loop: Loop | None, seed: int) -> Setup:
    settings = Settings.draw(seed, scale, loop)
    features = [kind(settings, stream(seed, kind.__name__)) for kind in kinds]
    source = stream(seed, "fault settings")
    return Setup(
        scenario=partial(_scenario, features),
        agents=lambda: [
            attrs.evolve(agent, handler=it.guarded(agent.handler)) for it in features for agent in it.agents()
        ],
        handlers=settings.loop,
        sinks=lambda: [
            attrs.evolve(sink, deliver=it.guarded(sink.deliver)) for it in features for sink in it.sinks()
        ],
        adapters=lambda: [adapter for feature in features for adapter in feature.adapters()],
        starts_at_ms=settings.clock_change.at - stream(seed, "start").randrange(5_000, 100_000),
        tracer=next((feature.tracer for feature in features if feature.tracer), None),
        faults=Faults(
            most=source.choice((6, 12, 12, 24)),
            span=max(20, round(scale * sum(kind.ticks for kind in kinds))),
            longest_jump=source.choice((10.0, 300.0, 2 * 86400.0)),
        ),
        time_limit=_TIME_LIMIT_SECONDS,
        options={**settings.options(), "rates": [rate for feature in features for rate in feature.rates()]},
    )


async def _scenario(features: Sequence[Feature], world: World) -> None:
    async def calm_later() -> None:
        await trio.sleep(_FAULTY_SECONDS)
        world.calm()

    for feature in features:
        feature.world = world
        world.inspect_file(feature.inspect)
    async with trio.open_nursery() as timer:
        timer.start_soon(calm_later)
        async with trio.open_nursery() as clients:
            for feature in features:
                clients.start_soon(feature.drive)
        await world.hub.wait_idle()
        timer.cancel_scope.cancel()
    world.calm()
    await world.hub.wait_idle()
    for feature in features:
        await feature.check()
