"""A backup's file: where it may go, and how it is made durable."""

import errno
import os
import sys
from pathlib import Path

from ..errors import InvalidInput


def backup_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise InvalidInput("a backup's target must be the path of a new file")
    return Path(path)


def check_backup_target(path: Path) -> None:
    if path.parts and path.parts[0].startswith("postgres") and path.parts[0].endswith(":"):
        raise InvalidInput("a backup goes to a SQLite file; for a Postgres target, use `coordinator copy`")
    if os.path.lexists(path):
        raise InvalidInput(f"{path} exists already, and a backup overwrites nothing; name a new file")
    if not path.parent.is_dir():
        raise InvalidInput(f"the folder {path.parent} does not exist; create it first")


def sync_file(path: Path) -> None:
    _sync(path, os.O_RDWR)  # Windows syncs only a file that is open for writing.


def sync_folder(path: Path) -> None:
    if sys.platform != "win32":  # There, `os.open` refuses a folder.
        _sync(path, os.O_RDONLY)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        if sys.platform == "darwin":  # There, `fsync` leaves the data in the drive's cache.
            import fcntl

            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            except OSError as error:
                if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                    raise
                os.fsync(descriptor)  # This file system has nothing stronger.
        else:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
