"""A watch: entries read from the journal, with live deltas in their places between them."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from coordinator_storage.errors import Closed, Unavailable
from coordinator_storage.journal import Journal
from coordinator_storage.loops import checkpoint
from coordinator_storage.sessions.history import Entry, last_entry, read_some_history
from coordinator_storage.sessions.recent import find_recent_entries
from coordinator_storage.submissions.inputs import split_session_key

from .core.subscribers import BUFFERED_BYTES, Feed, Span
from .records import Delta, Reset
from .supervisors.root import Root

_PAGE_ENTRIES = 32

OVERLAP_MS = 60_000
"""How far back a resumed watch of many sessions looks. It covers a slow commit, and two owners' clocks."""


class Watch:
    """What `watch` yields. `async for` gives each `Entry`, `Delta` and `Reset`, in order.

    It ends when the coordinator stops, or the block does. A slow reader loses deltas, and never entries.
    """

    def __init__(
        self, root: Root, feed: Feed, position: int, span: Span | None, since: int, draft: list[Delta]
    ) -> None:
        self._root = root
        self._feed = feed
        self._entries: deque[Entry] = deque()
        self._position = position
        """For a watch of one session, the offset that it starts after."""
        self._span = span
        """The one that it is part of the way through."""
        self._saved: dict[Span, list[Entry]] = {}
        self._since = since
        self._draft = deque(draft)

    def _resume_at(self) -> int:
        """A time before which it has given every entry. Sessions share no offset, so this stands for one."""
        if not self._entries and self._span is None and self._feed.is_empty:
            self._since = max(self._since, self._root.environment.now_ms() - OVERLAP_MS)
        return self._since

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Entry | Delta | Reset:
        """Wait for the next event. Cancelling this loses none."""
        await checkpoint()
        while not self._entries:
            if self._span is not None:
                await self._read_page(self._span)
            elif self._draft:
                return self._draft.popleft()
            elif isinstance(item := self._feed.pop(), Span):
                item.after = max(item.after, self._position)
                self._span = item
            elif item is not None:
                return item
            elif self._feed.is_closed:
                self._root.check_not_lost()
                raise StopAsyncIteration
            else:
                await self._feed.changed.wait()
        entry = self._entries.popleft()
        if self._draft and (entry.kind, entry.submission_id) == ("settlement", self._draft[0].submission_id):
            self._draft.clear()
        return entry

    async def _read_page(self, span: Span) -> None:
        try:
            journal = (await self._root.available()).journal
            page, _ = await read_some_history(
                journal, span.session_key, after=span.after, before=span.until + 1, limit=_PAGE_ENTRIES
            )
        except Unavailable:
            self._root.check_not_lost()
            return
        except Closed:
            page = [entry for entry in self._saved.get(span, ()) if entry.offset > span.after][:_PAGE_ENTRIES]
            if not page:
                raise StopAsyncIteration from None
        self._entries += page
        if page and page[-1].offset < span.until:
            span.after = page[-1].offset
        else:
            self._span = None

    async def _read_ahead(self, journal: Journal) -> None:
        """Save a buffer's worth of entries, so that a watcher which keeps up sees the last of them."""
        room, room_bytes = journal.environment.tuning.watch_buffer, BUFFERED_BYTES
        for span in [self._span, *self._feed.spans()]:
            if span is not None and room and room_bytes > 0:
                self._saved[span], size = await read_some_history(
                    journal,
                    span.session_key,
                    after=span.after,
                    before=span.until + 1,
                    limit=room,
                    enough_bytes=room_bytes,
                )
                room, room_bytes = room - len(self._saved[span]), room_bytes - size


@asynccontextmanager
async def open_watch(
    root: Root,
    agent: str | None,
    session_key: str | None,
    after: int | None,
    *,
    since: int | None = None,
    draft: bool = False,
) -> AsyncIterator[Watch]:
    journal = await root.journal()
    began_at = root.environment.now_ms()
    feed = Feed(root.environment.tuning.watch_buffer)
    root.subscribers.add_feed((agent, session_key), feed)
    so_far = root.subscribers.drafts.of(session_key) if draft and session_key else []
    try:
        await journal.flush()  # A change from before the subscription may never be published.
        position, span = 0, None
        if session_key is not None:
            (last,) = await journal.read(last_entry(session_key))
            stored = last[0][0] if last else 0
            # A draft's turn may have settled since the subscription, and that entry must not be passed over.
            position = 0 if so_far and after is None else max(stored, after or 0)
            if after is not None and after < stored:
                span = Span(session_key, after, stored)
        elif since is not None:
            for key, offsets in (await find_recent_entries(journal, since)).items():
                if agent in (None, split_session_key(key)[0]):
                    feed.add_earlier_span(key, *offsets)
        watch = Watch(root, feed, position, span, began_at if since is None else since, so_far)
        with root.before_closing(watch._read_ahead):
            yield watch
    finally:
        feed.close()
        root.subscribers.remove_feed((agent, session_key), feed)
