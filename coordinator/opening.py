"""Opening a coordinator: all of the wiring, and closing it however its block ends."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from typing import Protocol

import attrs
import trio

from coordinator_storage.completions.records import CompletionTarget
from coordinator_storage.environment import Environment
from coordinator_storage.errors import InvalidInput
from coordinator_storage.journal import Database, Transaction, open_backend
from coordinator_storage.journal.opening import check_database, is_postgres
from coordinator_storage.schema import SCHEMA
from coordinator_storage.values import Limits

from .actors.engine import Engine, Feature
from .actors.tasks import LoopFor, Tasks
from .features.erasing import Eraser
from .features.janitor import Janitor
from .features.messaging.adapters import Adapter, check_adapters
from .features.messaging.directory import Messaging
from .features.outbox.outbox import Outbox
from .features.outbox.relay import Relay
from .features.questions import Questions
from .features.rates import Rates
from .features.schedules import Schedules
from .features.subagents.collector import Collector
from .features.subagents.dispatching import Subagents
from .features.subagents.providers import KnownProviders
from .features.subagents.stopping import Stopper
from .features.waits import Waits
from .handlers.agent import Agent
from .handlers.running import Handlers
from .hub import Coordinator
from .settings import Rate, Settings, Sink, by_name
from .supervisors.root import Root
from .traces import Tracer

DEFAULT_LIMITS = Limits()


def _make_features(providers: KnownProviders, engine: Engine) -> list[Feature]:
    """Their hooks run in this order, and so does their recovery, which may add items for the relay."""
    outbox, rates = Outbox(engine), Rates(engine)
    stopper = Stopper(engine, outbox, providers.note_closed)
    messaging, relay = Messaging(engine, outbox), Relay(engine, outbox, rates)
    return [
        outbox,
        Subagents(engine, outbox, stopper, providers),
        stopper,
        Collector(engine, outbox, providers),
        messaging,
        Waits(stopper),
        Questions(engine),
        Schedules(engine),
        rates,
        relay,
        Eraser(engine, stopper, messaging.router, relay),
        Janitor(engine),
    ]


def _make_providers(root: Root) -> KnownProviders:
    def ask_later(tx: Transaction, target: CompletionTarget) -> None:
        root.current().feature(Collector).ask_later(tx, target)

    def on_decided(dispatch_id: str) -> None:
        if root.engine is not None:
            root.engine.feature(Collector).end_grace(dispatch_id)

    return KnownProviders(root.journal, root.settings.limits, ask_later, on_decided)


def _make_tracer(tracing: bool) -> Tracer | None:
    if not isinstance(tracing, bool):
        raise InvalidInput(
            f"tracing must be True or False, not {type(tracing).__name__}; "
            "give a provider to opentelemetry.trace.set_tracer_provider"
        )
    if not tracing:
        return None
    from .otel import OpenTelemetry

    return OpenTelemetry()


class Listening(Protocol):
    def open(
        self,
        hub: Coordinator,
        announce: Callable[[str], None],
        wait_available: Callable[[], Awaitable[object]],
    ) -> AbstractAsyncContextManager[None]: ...


@attrs.frozen
class Opener:
    """It opens coordinators whose host's code runs where `loop_for` says.

    With `listening` they serve others, but never forward: that is for `coordinator serve`.
    """

    loop_for: LoopFor
    listening: Listening | None = None
    tracer: Tracer | None = None
    """The simulator's, in place of OpenTelemetry."""

    @asynccontextmanager
    async def open_coordinator(
        self,
        database: Database,
        *,
        agents: Iterable[Agent],
        sinks: Iterable[Sink] = (),
        adapters: Iterable[Adapter] = (),
        rates: Iterable[Rate] = (),
        max_running: int = 256,
        max_running_per_tenant: int | None = None,
        lease: float = 30.0,
        cancel_grace: float = 10.0,
        drain: float = 10.0,
        lock_timeout: float = 0.0,
        retain: float | None = None,
        limits: Limits = DEFAULT_LIMITS,
        namespace: str | None = None,
        shared: bool = False,
        listen: str | None = None,
        token: str | None = None,
        tracing: bool = False,
        environment: Environment | None = None,
    ) -> AsyncIterator[Coordinator]:
        """Own `database`, resume whatever it holds, and run turns for the length of the `async with` block.

        `database` is a path, `":memory:"` or a `postgresql://` URL, where `namespace` tells several
        coordinators apart. If another owns it for longer than `lock_timeout`, this raises `Locked`. `sinks`
        deliver replies, `adapters` deliver mail to outside agents, and steps and sinks share the `rates`.
        `max_running` and `max_running_per_tenant` cap the turns at work. All durations are seconds.

        Leaving the block lets turns run for `drain`, and cancelling it does not; either way, those that are
        cut short resume at the next open and lose nothing. A handler may ignore cancellation for
        `cancel_grace`. On Postgres, a turn whose owner has died resumes once its `lease` is over. With
        `retain`, settled work older than that is deleted.

        With `shared`, any number of processes open it: one owns it, the others forward to that one, and one
        of them takes over when it ends. `listen="HOST:PORT"` and `token` let other machines in.

        With `tracing`, sends, turns, steps and deliveries are OpenTelemetry spans. `environment` replaces the
        clock, the ids and the disk, for tests.
        """
        if not trio.lowlevel.in_trio_task():
            raise RuntimeError(
                "coordinator.open_coordinator runs under trio; "
                "in asyncio, use coordinator.aio.open_coordinator"
            )
        if not isinstance(limits, Limits):
            raise InvalidInput(f"limits must be a Limits(...), not {type(limits).__name__}")
        named_agents = by_name(agents, Agent, limits)
        settings = Settings(
            agents=named_agents,
            sinks=by_name(sinks, Sink, limits),
            adapters=check_adapters(adapters, limits),
            rates=by_name(rates, Rate, limits),
            max_running=max_running,
            max_running_per_tenant=max_running_per_tenant,
            lease=lease,
            cancel_grace=cancel_grace,
            drain=drain,
            retain=retain,
            limits=limits,
            tracer=self.tracer or _make_tracer(tracing),
        )
        name, environment = check_database(database, namespace), environment or Environment()
        if shared and not is_postgres(name) and name != ":memory:":
            name = os.path.join(environment.cwd(), name)  # It may be opened much later, from another folder.
        own = partial(self._own, name, namespace, settings, named_agents, environment, not shared)
        if not shared and (listen is not None or token is not None):
            raise InvalidInput("listen= and token= are for a coordinator that others use; pass shared=True")
        if shared and name != ":memory:":
            from .sharing import share

            opening = share(name, namespace, limits, lock_timeout, listen, token, own)
        else:
            opening = own(lock_timeout, self.listening)
        async with opening as hub:
            yield hub

    @asynccontextmanager
    async def _own(
        self,
        database: str,
        namespace: str | None,
        settings: Settings,
        agents: Mapping[str, Agent],
        environment: Environment,
        may_stand_by: bool,
        lock_timeout: float,
        listening: Listening | None,
    ) -> AsyncIterator[Coordinator]:
        async with open_backend(
            database, SCHEMA, environment, lock_timeout=lock_timeout, namespace=namespace
        ) as backend:
            spare_nurseries = min(settings.max_running, environment.tuning.idle_actors)
            tasks = Tasks(self.loop_for, settings.cancel_grace, spare_nurseries)
            root = Root(settings, backend, environment, tasks)
            providers = _make_providers(root)
            hub = Coordinator(root, providers)
            start_turn = Handlers(hub, agents, environment).start
            run = partial(root.run, partial(_make_features, providers), start_turn, may_stand_by)
            async with listening.open(hub, backend.announce, root.available) if listening else nullcontext():
                # A nursery here would wrap the exceptions of the caller's block in a group.
                trio.lowlevel.spawn_system_task(run, name="coordinator root", context=tasks.context.copy())
                try:
                    await root.wait_opened()
                    try:
                        yield hub
                    except Exception:
                        await _drain(root)
                        raise
                    await _drain(root)
                finally:
                    root.request_stop(drain=False)
                    await root.wait_closed(shield=True)


async def _drain(root: Root) -> None:
    root.request_stop()
    await trio.lowlevel.checkpoint()
    await root.wait_closed()


open_coordinator = Opener(lambda _: None).open_coordinator
