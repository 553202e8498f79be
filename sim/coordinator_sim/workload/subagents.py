"""A tree of subagents that fail, hang and are aborted, under a parent that may be aborted or deleted."""

import math
import random
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import apsw
import attrs
import trio

import coordinator_storage as storage
from coordinator import Agent, Message, NotFound, Subtask, Turn
from coordinator_storage import loops

from ..clock import sleep
from ..machine import is_alive
from .families import MODES, Brood, Job, draw_family
from .feature import Feature, Settings
from .scripts import ScriptedFailure

_AGENT, _HASTY_AGENT = "delegate", "hasty-delegate"
_ROOT, _HOSTED, _SUCCESSOR = "root", "hosted", "successor"
_FATES = {"left alone": 6, "session aborted": 2, "turn aborted": 1, "deleted": 2}
_HANG_SECONDS = 3600.0
_SETTLEMENT_OUTCOMES = {"completed": "completed", "failed": "failed", "terminated": "aborted"}


@attrs.define
class _Run:
    """What was seen of one job."""

    submission_id: str
    instance_id: str
    result: Any = None
    is_passed_on: bool = False
    """Whether another turn has been given its result."""


class _Notice(NamedTuple):
    message: Message
    instance_id: str
    is_late: bool


class Subagents(Feature):
    branches = (
        *(f"heard a {how} of mode {mode}" for how in ("call", "spawn") for mode in MODES),
        *(f"parent {fate}" for fate in _FATES),
        *(f"child {outcome}" for outcome in ("completed", "failed", "aborted", "never ran")),
        "heard in a subagent",
        "heard a host's dispatch",
        "a host's verdict came too late",
        "notice joined",
        "dispatch aborted",
    )
    ticks = 90
    errors = ("ScriptedFailure",)

    def __init__(self, settings: Settings, source: random.Random) -> None:
        super().__init__(settings, source)
        self._jobs = {job.path: job for job in draw_family(source, _ROOT).walk()}
        (self._fate,) = source.choices(list(_FATES), list(_FATES.values()))
        self._takes_notices = self.chance(0.4)
        self._has_hosted = self.chance(0.25)
        self._hosted_outcome = "completed"
        self._runs: dict[str, _Run] = {}
        self._spawners: dict[str, tuple[Job, Brood]] = {}
        """By dispatch id."""
        self._notices: list[_Notice] = []
        self._heard: dict[str, object] = {}
        """By the path of the job that began a dispatch, what was heard of its end."""
        self._cut: set[str] = set()
        """The paths of the jobs under which anything may have been aborted."""
        self._silenced_at = math.inf
        self._aborted: list[str] = []
        self._report_hang, self._hanging = trio.open_memory_channel[Job](math.inf)

    def agents(self) -> Iterable[Agent]:
        return [
            Agent(_AGENT, self._handle, max_attempts=100, timeout=1e7),
            Agent(_HASTY_AGENT, self._handle, max_attempts=100, timeout=2),
        ]

    # Clients

    async def drive(self) -> None:
        async with trio.open_nursery() as rescuers:
            rescuers.start_soon(self._rescue)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._lead)
                if self._has_hosted:
                    nursery.start_soon(self._host)
            await self.world.hub.wait_idle()
            rescuers.cancel_scope.cancel()

    async def _lead(self) -> None:
        session = self.world.hub.session(_AGENT, _ROOT)
        await self.idle(0.3)
        receipt = await session.send(_ROOT, initial_data=_ROOT)
        self.world.reached(f"parent {self._fate}")
        if self._fate == "left alone":
            return
        await sleep(self._jobs[_ROOT].seconds * self.random.uniform(0, 2))
        self._cut.add("")
        if self._fate == "turn aborted":
            with suppress(NotFound):
                await self.world.hub.abort(receipt.submission_id)
        elif self._fate == "session aborted":
            self._aborted = await session.abort()
            self._silenced_at = trio.current_time()
            await self.settlement(receipt.submission_id)
            left = await session.children()
            self.world.require(not left, "aborts reach down", f"an aborted session still has {left}")
        else:
            await self.delete_when_idle(session)
            await session.send(_SUCCESSOR, initial_data=_SUCCESSOR)

    async def _rescue(self) -> None:
        """Abort each child that hangs, or its whole dispatch, unless its parent's abort should do that."""
        hub = self.world.hub
        async for job in self._hanging:
            if self._fate == "session aborted":
                continue
            await self.idle(0.05)
            parent = job.path.rpartition("/")[0]
            with suppress(NotFound):
                if self.chance(0.6):
                    await hub.abort(self._runs[job.path].submission_id)
                    continue
                self._cut.add(parent)
                for dispatch in await hub.session(_AGENT, self._runs[parent].instance_id).children():
                    self.world.reached("dispatch aborted")
                    await hub.abort(dispatch.dispatch_id)

    async def _host(self) -> None:
        """Work that the host does itself, and reports through the journal's provider."""
        await self.idle(0.3)
        hub = self.world.hub
        provider: Any = hub.providers.current()
        now, key = self.world.now_ms(), hub.session(_AGENT, _HOSTED).key
        ref: dict[str, Any] = {"dispatch_id": _HOSTED, "reservation_id": _HOSTED}
        seed = storage.CompletionDispatchSeed(
            **ref,
            delivery_group_id=_HOSTED,
            mode="single",
            target=storage.CompletionTarget(workspace_id="default", session_id=key),
            reply_target="caller",
            origin_cwd="/",
            expected_tasks=("build",),
            created_at=now,
        )
        resource = storage.CompletionResource(
            correlation_id="build",
            publication_id=_HOSTED,
            uri=f"agent://{_HOSTED}",
            origin_cwd="/",
            summary="built",
            outcome="completed",
        )
        await provider.begin_dispatch(seed)
        await provider.require_notification(
            storage.CompletionNotificationRequirement(**ref, kind="single", required_at=now)
        )
        await provider.stage_publication(
            storage.CompletionPublicationInput(**ref, resource=resource, staged_at=now)
        )
        faults = self.world.faults.total()
        await provider.commit_publication(
            storage.CompletionPublicationCommit(**ref, publication_id=_HOSTED, committed_at=now)
        )
        if self.chance(0.7):
            verdict = storage.CompletionFinalizeInput(
                **ref, kind="single", outcome="failed", summary="no", resources=(resource,), finalized_at=now
            )
            await self._finalize(provider, verdict, faults)

    async def _finalize(self, provider: Any, verdict: storage.CompletionFinalizeInput, faults: int) -> None:
        """Give another outcome than salvage would: in good time, or too late."""
        is_late = self.chance(0.3)
        await sleep(10 if is_late else self.random.uniform(0, 2))
        try:
            await provider.finalize_delivery(verdict)
        except storage.Conflict:
            self.world.reached("a host's verdict came too late")
            is_allowed = is_late or self.world.faults.total() > faults
            self.world.require(is_allowed, "a host has its say", "salvage did not wait for a prompt verdict")
        else:
            self._hosted_outcome = verdict.outcome

    # Agents

    async def _handle(self, turn: Turn) -> Any:
        if turn.message.type == "completion":
            self._hear_notice(turn, turn.message)
            return await sleep(0.01)
        if turn.message.body == _SUCCESSOR:
            return None
        job = self._jobs[turn.message.body]
        run = self._begin(turn, job)
        if job.brood is not None:
            await self._delegate(turn, job, job.brood)
        await sleep(job.seconds)
        if job.brood is not None and self._takes_notices:
            for notice in await turn.take():
                self.world.reached("notice joined")
                self._hear_notice(turn, notice)
        if job.conduct == "fail":
            raise ScriptedFailure(job.path)
        if job.conduct != "complete":
            if job.conduct == "hang" and is_alive():
                self._report_hang.send_nowait(job)
            await loops.sleep(_HANG_SECONDS)
            self.world.require(False, "aborts reach down", f"nothing has stopped {job.path}")
        result = [job.path, turn.attempt]
        if is_alive():
            run.result = result
        return result

    async def _delegate(self, turn: Turn, parent: Job, brood: Brood) -> None:
        subtasks = [
            Subtask(
                job.name,
                _HASTY_AGENT if job.conduct == "time out" else _AGENT,
                job.path,
                after=[other.name for other in job.after],
            )
            for job in brood.jobs
        ]
        if brood.how != "call":
            target: Any = brood.how
            self._spawners[await turn.spawn("spawn", *subtasks, reply_target=target)] = parent, brood
            return
        completion = await turn.call("call", *subtasks)
        self._hear(parent.path, completion)
        self._check_outcomes(parent, brood, {name: it.outcome for name, it in completion.results.items()})
        for job in brood.jobs:
            if (settlement := completion.results[job.name]).outcome == "completed":
                self._pass_on(job, settlement.result, "a parent hears the truth")

    # Checks

    def _begin(self, turn: Turn, job: Job) -> _Run:
        require = self.world.require
        run = self._runs.setdefault(job.path, _Run(turn.submission_id, turn.session.id))
        is_first = run.submission_id == turn.submission_id and not run.is_passed_on
        require(is_first, "a task starts once", f"{job.path} was {run}, and starts as {turn.submission_id}")
        for other in job.after:
            self._pass_on(other, turn.message.data["results"][other.name], "dependencies come first")
        return run

    def _pass_on(self, job: Job, result: Any, check: str) -> None:
        run = self._runs.get(job.path)
        # The session of a deleted parent's child goes too, and with it the result.
        is_true = run and run.result and (run.result == result or self._fate == "deleted")
        self.world.require(is_true, check, f"{result} was given as the result of {job.path}, which is {run}")
        if run is not None and is_alive():
            run.is_passed_on = True

    def _hear(self, path: str, news: object) -> None:
        if is_alive():
            first = self._heard.setdefault(path, news)
            self.world.require(first == news, "a parent hears once", f"{path} heard {first}, and then {news}")

    def _hear_notice(self, turn: Turn, message: Message) -> None:
        """It is judged later: after a crash, a notice can come before its `spawn` has returned."""
        self.world.require(turn.initial_data != _SUCCESSOR, "a successor hears nothing", f"it got {message}")
        is_late = trio.current_time() > self._silenced_at + 1 and not self.world.faults["pause"]
        is_cleanup_replay = turn.attempt > 1 and turn.submission_id in self._aborted
        if is_alive():
            self._notices.append(_Notice(message, turn.session.id, is_late and not is_cleanup_replay))

    def _check_notice(self, notice: _Notice) -> None:
        require, intent = self.world.require, notice.message.data
        if intent["dispatch_id"] == _HOSTED:
            self.world.reached("heard a host's dispatch")
            self._hear(_HOSTED, notice.message.submission_id)
            is_true = intent["outcome"] == self._hosted_outcome
            require(is_true, "a host has its say", f"{intent} was heard, not {self._hosted_outcome}")
            return
        if intent["dispatch_id"] not in self._spawners:
            require(self._cut, "a parent hears the truth", f"no spawn returned the dispatch of {intent}")
            return
        parent, brood = self._spawners[intent["dispatch_id"]]
        require(not notice.is_late or parent.path != _ROOT, "aborts reach down", f"{intent} came after one")
        listener = self._runs[_ROOT if brood.how == "main" else parent.path].instance_id
        is_meant = (notice.instance_id, intent["mode"]) == (listener, brood.mode)
        require(is_meant, "a parent hears the truth", f"{notice} is for {listener}, of mode {brood.mode}")
        self._hear(parent.path, notice.message.submission_id)
        outcomes = {it["name"]: _SETTLEMENT_OUTCOMES[it["outcome"]] for it in intent["resources"]}
        self._check_outcomes(parent, brood, outcomes)

    def _is_cut(self, path: str) -> bool:
        """Say whether an abort or a deletion may have reached this job."""
        return any(path != cut and path.startswith(cut) for cut in self._cut)

    def _check_outcomes(self, parent: Job, brood: Brood, outcomes: dict[str, str]) -> None:
        self.world.reached(f"heard a {'call' if brood.how == 'call' else 'spawn'} of mode {brood.mode}")
        if parent.path != _ROOT:
            self.world.reached("heard in a subagent")
        for job in brood.jobs:
            outcome = outcomes.get(job.name)
            self.world.reached(f"child {outcome if job.can_start else 'never ran'}")
            is_true = outcome == job.outcome or (outcome == "aborted" and self._is_cut(job.path))
            self.world.require(is_true, "a parent hears the truth", f"{job.path} was said to be {outcome}")

    async def check(self) -> None:
        for notice in self._notices:
            self._check_notice(notice)
        owed = [_HOSTED] if self._has_hosted else []
        owed += [path for path in self._runs if self._jobs[path].brood and not self._is_cut(path)]
        for path in owed:
            self.world.require(path in self._heard, "a parent hears once", f"{path} never heard")

    def inspect(self, file: apsw.Connection) -> None:
        sql = """select dispatch_id from dispatches where closed_at is null and session_id like ?
            union select dispatch_id from task_messages"""
        for (dispatch_id,) in file.execute(sql, (f"agent:{_AGENT}:%",)).fetchall():
            self.world.require(False, "nothing owed", f"the file is left with dispatch {dispatch_id} open")
