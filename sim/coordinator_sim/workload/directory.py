"""Mail between agents. A seed plays a few short episodes, and one `Postbook` judges them all."""

import random
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import apsw
import trio

from coordinator import (
    Agent,
    Conflict,
    DeliveryOutcome,
    DirectoryEntry,
    Envelope,
    Message,
    NotFound,
    Session,
    Turn,
)

from ..clock import sleep
from ..determinism import log_uniform
from ..machine import is_alive
from .branching import sleep_forever
from .feature import Feature, Settings
from .postbook import TAKEN, Letter, Postbook
from .scripts import ScriptedFailure

_AGENT, _WARY_AGENT = "correspondent", "wary-correspondent"
_OUTSIDE = "session:outsider"
_EPISODES = {"letters": 3, "holds": 3, "notices": 3, "outsider": 3, "successor": 3, "tenants": 2, "names": 2}
_ADAPTER_MANNERS = {"delivered": 6, "refused": 1, "raise": 1, "hang": 0.5}
_RING_CHANCE = 0.08
_HOP_BUDGET = 10
_DEFAULT_HOLD_SECONDS = 300.0


class Directory(Feature):
    branches = (
        *(f"mail {status}" for status in ("delivered", "queued", "held", "refused", "not_found")),
        "mail delivery_uncertain",
        "mail unavailable",
        "mail joined",
        "held mail released",
        "idle notice",
        "mail outlived its receiver",
        "name refused",
        "ring stopped",
        "directory.uncertain",
    )
    ticks = 70
    runtime_kind = "simulated"

    def __init__(self, settings: Settings, source: random.Random) -> None:
        super().__init__(settings, source)
        self._book = Postbook(self)
        self._consulted = trio.Event()
        self._name_holder: str | None = None

    def agents(self) -> Iterable[Agent]:
        return [
            Agent(_AGENT, self._handle, max_attempts=100, timeout=1e7),
            Agent(_WARY_AGENT, self._handle, max_attempts=100, timeout=1e7, inbound=self._screen),
        ]

    def adapters(self) -> Iterable[Any]:
        return [self]

    async def drive(self) -> None:
        episodes = self.random.choices(list(_EPISODES), list(_EPISODES.values()), k=self.some(2, 3))
        if self.chance(_RING_CHANCE):
            episodes = ["ring"]
        async with trio.open_nursery() as nursery:
            for episode in dict.fromkeys(episodes):
                await self.idle(0.15)
                nursery.start_soon(getattr(self, f"_play_{episode}"))

    # Moves

    async def _open(self, id: str, agent: str = _AGENT, policy: Any = None) -> Session:
        session = self.world.hub.session(agent, id)
        await session.set_inbound(policy)
        return session

    def _write(self, body: str, to: str, receiver: str | None, **facts: Any) -> Letter:
        seconds = log_uniform(self.random, 0.002, 1)
        return self._book.letters.setdefault(body, Letter(body, to, receiver, seconds, **facts))

    async def _send(self, letter: Letter) -> DeliveryOutcome:
        directory = self.world.hub.directory
        outcome = await directory.send(letter.to, letter.body, key=letter.body, tenant=letter.tenant)
        self._book.saw_outcome(letter, outcome)
        return outcome

    async def _have_told(self, teller: str, letter: Letter) -> None:
        order = Message(letter.body, type="order", kind="signal")
        receipt = await self.world.hub.session(_AGENT, teller).send(order, tenant=letter.tenant)
        await self.settlement(receipt.submission_id)

    async def _send_somehow(self, letter: Letter) -> None:
        """From a turn, or else from the host, twice at once and under one key."""
        if self.chance(0.4):
            await self._have_told(f"teller of {letter.body}", letter)
            return
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._send, letter)
            await sleep(self.random.choice((0, 0.01, 1)))
            await self._send(letter)

    async def _release(self, letter: Letter, message_id: str) -> None:
        self._book.saw_outcome(letter, await self.world.hub.directory.release(letter.to, message_id))

    async def _replace(self, session: Session) -> None:
        await self.delete_when_idle(session)
        self._book.replaced.add(session.id)
        await session.set_inbound(None)

    # Episodes

    async def _play_letters(self) -> None:
        session = await self._open("reader")
        async with trio.open_nursery() as nursery:
            for number in range(self.some(2, 3)):
                nursery.start_soon(
                    self._send_somehow, self._write(f"letter {number}", session.address, session.id)
                )

    async def _play_holds(self) -> None:
        directory, is_explicit = self.world.hub.directory, self.chance(0.6)
        session = await self._open("holder", _WARY_AGENT, "hold" if is_explicit else None)
        letter = self._write("held", session.address, session.id, verdict="hold")
        sent_at, outcome = trio.current_time(), await self._send(letter)
        if outcome.status != "held" or outcome.message_id is None:
            return
        await self.idle(0.3)
        held = [record.message.body for record in await directory.held(letter.to)]
        is_old = trio.current_time() - sent_at > _DEFAULT_HOLD_SECONDS or self.world.faults["clock_forward"]
        survives = held == [letter.body] or (is_old and not is_explicit)
        self.world.require(survives, "held mail survives", f"{letter} was held, and the mailbox has {held}")
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(self._release, letter, outcome.message_id)
            if self.chance(0.3):
                letter.may_be_refused = True
                await directory.discard(letter.to, outcome.message_id)
        letter.may_be_refused |= trio.current_time() - sent_at > _DEFAULT_HOLD_SECONDS
        if letter.outcome and letter.outcome.status in TAKEN:
            self.world.reached("held mail released")

    async def _play_notices(self) -> None:
        session = await self._open("worker")
        await self._have_told("watcher", self._write("work", session.address, session.id, wants_notice=True))

    async def _play_outsider(self) -> None:
        await self.world.hub.directory.register(
            DirectoryEntry(address=_OUTSIDE, runtime_kind=self.runtime_kind)
        )
        async with trio.open_nursery() as nursery:
            for number in range(self.some(1, 3)):
                await self.idle(0.02)
                letter = self._write(f"outbound {number}", _OUTSIDE, None, is_outbound=True)
                nursery.start_soon(self._send_somehow, letter)

    async def _play_successor(self) -> None:
        """A session is deleted and made again, while mail or a notice for it is on its way."""
        case = self.random.choice(("held", "screened", "notice"))
        if case == "notice":
            worker = await self._open("slow worker")
            letter = self._write("slow work", worker.address, worker.id, wants_notice=True)
            letter.seconds, letter.may_lose_notice = 2.0, True
            await self._have_told("mortal", letter)
            await self._replace(self.world.hub.session(_AGENT, "mortal"))
            return
        session = await self._open("mortal", _WARY_AGENT, "hold" if case == "held" else None)
        letter = self._write("late", session.address, session.id, may_be_refused=True, may_be_lost=True)
        if case == "screened":
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._send_then_set, letter)
                await self._consulted.wait()
                await self._replace(session)
        else:
            letter.generation, outcome = 1, await self._send(letter)
            await self._replace(session)
            await self._release(letter, outcome.message_id or "")
        if letter.outcome and letter.outcome.status == "refused":
            self.world.reached("mail outlived its receiver")

    async def _send_then_set(self, letter: Letter) -> None:
        await self._send(letter)
        self._consulted.set()

    async def _play_tenants(self) -> None:
        """Two tenants have a session of one name."""
        tenants = self.random.sample((None, "acme", "zenith"), 2)
        desks = [self.world.hub.session(_AGENT, f"desk of {tenant}") for tenant in tenants]
        for tenant, desk in zip(tenants, desks, strict=True):
            await desk.set_name("desk", tenant=tenant)
        await self._send(self._write("by name", "desk", desks[0].id, tenant=tenants[0]))
        await self._send_somehow(self._write("trespass", desks[1].address, None, tenant=tenants[0]))

    async def _play_names(self) -> None:
        async with trio.open_nursery() as nursery:
            for number in range(3):
                nursery.start_soon(self._compete, self.world.hub.session(_AGENT, f"rival {number}"))

    async def _compete(self, session: Session) -> None:
        require = self.world.require
        await sleep(self.random.choice((0, 0, 0.05, 0.5)))
        try:
            await session.set_name("prize")
        except Conflict:
            self.world.reached("name refused")
            return
        rival, self._name_holder = self._name_holder, session.id
        require(rival is None, "a name has one holder", f"{session.id} got the name that {rival} has")
        await sleep(log_uniform(self.random, 0.01, 0.5))
        address = None
        with suppress(NotFound):
            address = (await self.world.hub.directory.resolve("prize")).address
        require(address == session.address, "a name has one holder", f"{session.id}'s name means {address}")
        if self.chance(0.7):
            self._name_holder = None
            await (session.delete() if self.chance(0.3) else session.set_name(None))

    async def _play_ring(self) -> None:
        members = [await self._open(f"ring {number}") for number in range(self.random.choice((2, 3)))]
        following = None
        for hop in reversed(range(_HOP_BUDGET + 1)):
            member = members[hop % len(members)]
            following = self._write(f"hop {hop}", member.address, member.id, forward=following, hop=hop)
            following.seconds, following.may_be_refused = 0.01, hop == _HOP_BUDGET
        await self._send(self._book.letters["hop 0"])

    # Agents, their policy and the adapter

    async def _handle(self, turn: Turn) -> None:
        message = turn.message
        if message.type == "order":
            await self._tell(turn, self._book.letters[message.body])
        elif message.type == "idle":
            self._book.saw_notice(turn)
        else:
            letter = self._book.saw_arrival(turn, message)
            self.world.require(letter.hop < _HOP_BUDGET, "a ring stops", f"{letter.body} arrived")
            if letter.forward is not None:
                await self._tell(turn, letter.forward)
            await sleep(letter.seconds)
            for joined in await turn.take() if turn.session.id == "reader" else ():
                self.world.reached("mail joined")
                self._book.saw_arrival(turn, joined)
            letter.is_read |= is_alive()

    async def _tell(self, turn: Turn, letter: Letter) -> None:
        outcome = await turn.tell("tell", letter.to, letter.body, notify_when_idle=letter.wants_notice)
        self._book.saw_outcome(letter, outcome)
        if letter.hop == _HOP_BUDGET and outcome.status == "refused":
            self.world.reached("ring stopped")

    async def _screen(self, envelope: Envelope) -> Any:
        letter = self._book.letters[envelope.body]
        if is_alive():
            letter.generation = envelope.to_generation
            if letter.may_be_lost:
                self._consulted.set()
        await sleep(letter.seconds)
        return letter.verdict

    async def deliver(self, entry: DirectoryEntry, envelope: Envelope) -> DeliveryOutcome:
        manner: Any = self.random.choices(list(_ADAPTER_MANNERS), list(_ADAPTER_MANNERS.values()))[0]
        letter = self._book.saw_handover(envelope, manner)
        await sleep(letter.seconds)
        if manner == "raise":
            raise ScriptedFailure(letter.body)
        if manner == "hang":
            await sleep_forever()
        return DeliveryOutcome(status=manner)

    async def is_alive(self, entry: DirectoryEntry) -> bool:
        return self.chance(0.85)

    # Checks

    async def check(self) -> None:
        await self._book.check()

    def inspect(self, file: apsw.Connection) -> None:
        self._book.inspect(file)
