"""Where an owner's Unix socket is, and how a path of any length is made short enough to use.

Beside a SQLite file, the socket is found by whoever finds the file, also from another container. A Postgres
owner's is in a folder that belongs to its user, and it records the path in the database.

A socket's address holds about 100 bytes, but the kernel follows symbolic links in it. So a longer path is
reached through a link in that same folder.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path

import attrs

from coordinator_storage.errors import InvalidInput, Unavailable
from coordinator_storage.values import digest

LONGEST_ADDRESS_BYTES = 100

_SHORT_ROOT = "/tmp"
"""Not `$TMPDIR`, which may be long, and may differ between a daemon and a cron job."""


@attrs.frozen(kw_only=True)
class Listener:
    """Where an owner listens. `url` is for other machines."""

    host: str
    uid: int
    socket: str
    url: str | None


def beside(database: str) -> str:
    return f"{os.path.realpath(database)}.sock"


def short_name(text: str) -> str:
    return digest(os.fsencode(text).hex())[:16]


def private_folder() -> Path:
    folder = Path(_SHORT_ROOT, f"coordinator-{os.geteuid()}")
    folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise InvalidInput(f"{folder} must be a folder that only this user can open; remove it")
    return folder


def link_to(path: str) -> Path:
    """A short path that leads to `path`. The same link serves every process of this user."""
    link = private_folder() / short_name(path)
    with suppress(FileExistsError):
        link.symlink_to(path)
    return link


def nobody_listens(name: str) -> Unavailable:
    return Unavailable(
        f"no owner of {name} is listening; "
        "start one with open_coordinator(..., shared=True), or with `coordinator serve`"
    )
