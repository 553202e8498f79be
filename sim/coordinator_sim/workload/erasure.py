"""A person with work of every kind is erased, and then comes back."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import apsw
import trio

from coordinator import Agent, Busy, NotFound, Outgoing, Route, Session, Sink, Subtask, Turn, Undeliverable

from ..clock import sleep
from .feature import Feature

_AGENT, _HELPER, _SINK = "erasable", "erasable helper", "erasable"
_MARK = "private-"
_NEVER_DUE_SECONDS = 1e8


def _text(what: str) -> str:
    """Twice, since a value that overflows its page is cut in two."""
    return f"{_MARK}{what} " * 2


async def _handle(turn: Turn) -> None:
    if turn.message.body == _text("message"):
        turn.state["diary"] = _text("state")
        await turn.post("first", _text("dead"))
        await turn.call("help", Subtask("only", _HELPER, _text("task")))
        await turn.tell("news", turn.hub.session(_AGENT, "friend").address, _text("mail"))
        await turn.post("second", _text("owed"))
        await turn.ask("question", _text("question"))


async def _help(turn: Turn) -> str:
    await sleep(0.1)
    return _text("result") * 40


async def _deliver(item: Outgoing) -> None:
    await sleep(0.05)
    raise Undeliverable(_text("reason")) if item.data == _text("dead") else OSError(_text("error"))


class Erasure(Feature):
    branches = ("person erased", "send refused by an erasure", "erasure.resumed")
    ticks = 25
    errors = ("OSError", "Undeliverable")

    _has_erased = False

    def agents(self) -> Iterable[Agent]:
        options: dict[str, Any] = {"max_attempts": 100, "timeout": 1e7}
        return [Agent(_AGENT, _handle, **options), Agent(_HELPER, _help, **options)]

    def sinks(self) -> Iterable[Sink]:
        return [Sink(_SINK, _deliver)]

    async def drive(self) -> None:
        if self.chance(0.6):
            return
        await self.idle(0.3)
        await self.world.hub.session(_AGENT, "friend").set_inbound("hold")
        # The first erasure in a run has the file written anew, as a rule, and the second has not.
        for number in range(self.some(1, 2)):
            self._has_erased = False
            await self._live_and_be_erased(self.world.hub.session(_AGENT, "alice"), f"request {number}")

    async def _live_and_be_erased(self, session: Session, key: str) -> None:
        hub = self.world.hub
        await session.send(_text("delayed"), delay=_NEVER_DUE_SECONDS)
        await session.send(_text("message"), reply_to=Route(_SINK, _text("target")))
        await sleep(self.random.uniform(0, 1))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._write_meanwhile, session)
            await self._erase(key)
        self._has_erased = True
        self.world.reached("person erased")
        self._search_files()
        receipt = await session.send("back")
        await self._erase(key)
        try:
            await hub.wait(receipt.submission_id)
        except NotFound:
            is_expired = self.settings.retain is not None
            self.world.require(is_expired, "a repeat erases nothing", f"{receipt} is gone")

    async def _write_meanwhile(self, session: Session) -> None:
        await sleep(self.random.uniform(0, 0.05))
        try:
            await session.send("meanwhile")
        except Busy:
            self.world.reached("send refused by an erasure")

    async def _erase(self, key: str) -> None:
        while True:
            with suppress(Busy):  # The disk is full.
                return await self.world.hub.erase(_AGENT, "alice", key=key)
            await sleep(5)

    def _search_files(self) -> None:
        for name, file in self.world._machine.disk.files.items():
            found = sorted(set(re.findall(f"{_MARK}[a-z]+".encode(), bytes(file.visible))))
            self.world.require(not found, "erased text is in no file", f"the file {name!r} has {found}")

    def inspect(self, file: apsw.Connection) -> None:
        if self._has_erased:  # It must not have come back, through a late write or a power loss.
            self._search_files()
        left = file.execute("select key from erasures where stage is not null").fetchall()
        self.world.require(not left, "an erasure is finished", f"{left} is not")
