"""The one row of `coordinator_owner`, which names the last commit and the owner that made it.

Every commit replaces the stamp, and fails unless it finds the one that its owner last saw. So it is
applied to the very state that it was decided on, or not at all: neither another owner's commit nor a
restored backup can come in between. An owner's first commit raises the epoch.
"""

import re
from typing import NamedTuple, Self

import apsw

from .layout import Statement

# One text of a fixed length is rewritten in place, and can be found in its page without SQLite's help.
_PATTERN = re.compile(rb"commit (\d{19}), epoch (\d{19}), owner (\w{32})")
_CREATE = """create table if not exists coordinator_owner (
    one integer primary key on conflict ignore, stamp text not null) strict"""


class Stamp(NamedTuple):
    commit: int
    epoch: int
    owner: str

    def __str__(self) -> str:
        return f"commit {self.commit:019}, epoch {self.epoch:019}, owner {self.owner}"

    @classmethod
    def find(cls, content: bytes) -> Self | None:
        match = _PATTERN.search(content)
        return cls(int(match[1]), int(match[2]), match[3].decode()) if match else None

    def followed_by(self, owner: str) -> "Stamp":
        return Stamp(self.commit + 1, self.epoch + (owner != self.owner), owner)


def create_stamp(owner: str) -> list[Statement]:
    """They leave a stamp that exists as it is."""
    return [(_CREATE, ()), ("insert into coordinator_owner values (1, ?)", (str(Stamp(0, 0, owner)),))]


def fence(old: Stamp, new: Stamp) -> Statement:
    """The first statement of every commit. On any other stamp than `old`, it breaks the `not null`."""
    return "update coordinator_owner set stamp = case stamp when ? then ? end", (str(old), str(new))


def stamp_page(connection: apsw.Connection) -> int | None:
    """The number of the page that holds the stamp. Format 1 has none."""
    page: int | None = connection.execute(
        "select rootpage from sqlite_schema where name = 'coordinator_owner'"
    ).get
    return page


def read_stamp(connection: apsw.Connection) -> Stamp | None:
    if stamp_page(connection) is None:
        return None
    return Stamp.find(connection.execute("select cast(stamp as blob) from coordinator_owner").get or b"")
