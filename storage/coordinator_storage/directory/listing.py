"""Listing sessions by address, from any address on, with no index on addresses.

A session's address is its key, escaped. That keeps the order of keys in all but one respect: a colon
becomes `%3A`, and so moves from after `9` to just after `%`. So the keys that share a prefix fall into
four ranges by their next character, and if we take those ranges in the order below, we meet the next
characters in the order of addresses.

A range that fits in a page is sorted in memory. In one that does not, the page has all the keys of
each next character but its last. We sort those, and divide the keys of the last in the same way.
"""

from typing import Any, NamedTuple

from ..journal import Condition, Journal, Lookup, Query
from ..loops import checkpoint
from ..sessions.tables import SESSIONS, SessionRow
from ..submissions.inputs import escape
from .addresses import Address

_NEXT_CHARACTERS = (("", "&"), (":", ";"), ("&", ":"), (";", None))
_DEEPEST_START = 256
"""A walk starts at this much of `after`, and reads past what lies between. Its stack grows as the square."""


class _Range(NamedTuple):
    """The keys from `low` up to `high`, or to the end. They share their first `depth` characters."""

    depth: int
    low: str
    high: str | None


def _ranges_under(prefix: str, end: str | None) -> list[_Range]:
    """For a stack, so the first comes last."""
    return [
        _Range(len(prefix), prefix + low, prefix + high if high else end) for low, high in _NEXT_CHARACTERS
    ][::-1]


def _divide(whole: _Range, prefix: str) -> list[_Range]:
    """For a stack: the rest of `whole` from `prefix` on, which is one character deeper."""
    if prefix[-1] == "\U0010ffff":
        return _ranges_under(prefix, whole.high)
    following = prefix[:-1] + ("\ue000" if prefix[-1] == "\ud7ff" else chr(ord(prefix[-1]) + 1))
    return [whole._replace(low=following), *_ranges_under(prefix, following)]


class _Walk:
    """The keys of a tenant's sessions that have this root, in the order of their addresses."""

    def __init__(self, journal: Journal, tenant: str | None, root_key: str | None, after: str) -> None:
        self._journal = journal
        self._of_tenant: Condition = ("tenant", "is", None) if tenant is None else ("tenant", "=", tenant)
        self._root_key = root_key
        self._after = escape(after)
        self.ranges = _ranges_under("", None)
        for length in range(1, min(len(after), _DEEPEST_START) + 1):
            prefix, whole = after[:length], self.ranges.pop()
            while prefix < whole.low or (whole.high is not None and prefix >= whole.high):
                whole = self.ranges.pop()
            self.ranges += _divide(whole, prefix)

    async def next_keys(self) -> list[str]:
        """One read's worth, which may be none. Call it while there are `ranges`."""
        whole = self.ranges.pop()
        where = [("deleted_at", "is", None), self._of_tenant, ("session_key", ">=", whole.low)]
        if whole.high is not None:
            where.append(("session_key", "<", whole.high))
        size = self._journal.environment.tuning.page_rows + 1  # The last of two is longer than the prefix.
        columns = ("session_key", "root_key")
        query = Query(SESSIONS, where, SESSIONS.key, limit=size, index="sessions_by_tenant", columns=columns)
        page: list[Any] = await self._journal.select(query)
        if len(page) == size:
            unfinished = page[-1][0][: whole.depth + 1]
            page = [row for row in page if row[0] < unfinished]
            self.ranges += _divide(whole, unfinished)
        keys = (key for key, root_key in page if root_key == self._root_key and escape(key) > self._after)
        return sorted(keys, key=escape)


async def list_by_address(
    journal: Journal, tenant: str | None, owner_id: str | None, after: str, limit: int | None
) -> list[SessionRow]:
    """A tenant's sessions, and the children of one, whose addresses follow `after`. It may pass `limit`."""
    await journal.flush()
    own: list[SessionRow] = []
    for root_key in dict.fromkeys([owner_id, None]):  # `agent:` comes before `session:`.
        start = str(Address(session_id="") if root_key is None else Address(session_id=root_key, child_id=""))
        if after.startswith(start):
            parsed = Address.parse(after)
            walk = _Walk(journal, tenant, root_key, parsed.child_id or parsed.session_id)
        elif after < start:
            walk = _Walk(journal, tenant, root_key, "")
        else:
            continue
        while walk.ranges and (limit is None or len(own) < limit):
            keys = await walk.next_keys()
            found = await journal.read(*(Lookup(SESSIONS, (key,)) for key in keys)) if keys else []
            # Since the keys were read, a session may have been deleted, and made again for another tenant.
            own += (row for rows in found for row in rows if row.deleted_at is None and row.tenant == tenant)
            await checkpoint()
    return own
