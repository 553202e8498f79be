"""One owner for each file, which acknowledges nothing that the next open will not find.

Three things see to that. Locks keep a second owner out. Should one get in, the stamp lets only one of
the two commit. And the files are checked after each commit, before anyone hears of it.

What is lost stays lost. To open the name again would be to carry on with an empty database, or with
somebody else's, or to take this one back from an owner that would then do the same.
"""

import logging
import math
import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import apsw

from ...environment import Environment, FileState
from ...errors import InvalidInput, Locked
from ..backend import Lost
from .files import Damage, Files
from .layout import Statement
from .locks import OWNED, locked
from .stamps import Stamp, fence, read_stamp

logger = logging.getLogger("coordinator")

_FASTEST_TAKEOVER_SECONDS = 0.001
"""Less than it takes to replace the file, open it with its syncs, and commit a claim."""


class Ownership:
    """Making one takes the locks, and creates the file if need be. It is used on the loop."""

    def __init__(self, name: str, path: Path, environment: Environment) -> None:
        self.token = environment.new_id()
        self.stamp: Stamp | None = None
        """That of the last commit that is known to be durable."""
        self.damage: Damage | None = None
        self._name = name
        self._environment = environment
        self._pid = os.getpid()
        self._looked_at = -math.inf
        self._lock_path = f"{path}.lock"
        self.may_have_rival = environment.stat(self._lock_path) is None and path.exists()
        """An owner whose `.lock` file was deleted may be running. It is stopped by our first commit."""
        with ExitStack() as locks:
            locks.callback(environment.lock(path))
            self._lock_inode = self._find(self._lock_path).inode
            with suppress(FileExistsError):
                path.touch(0o600, exist_ok=False)
            self.files = Files(path, self._find(str(path)), self.token, environment)
            if environment.has_descriptor_locks:
                self.may_have_rival = False
                self._lock_database(path, locks)
            self.release = locks.pop_all().close

    def _lock_database(self, path: Path, locks: ExitStack) -> None:
        try:
            locks.enter_context(locked(path, OWNED))
            # The owner of a database that had this name before may still be using its log.
            with suppress(FileNotFoundError), locked(Path(self.files.index_path), OWNED):
                pass
        except BlockingIOError:
            raise Locked(
                f"{path} is in use by an owner that opened it by another name, or whose .lock file was "
                "deleted; stop that one, or set a lock timeout"
            ) from None
        except PermissionError:
            raise InvalidInput(
                f"{self._name} or its -shm file is not writable; check its permissions"
            ) from None

    def _find(self, path: str) -> FileState:
        if (found := self._environment.stat(path)) is None:
            raise FileNotFoundError(f"{path} was removed as it was being opened")
        return found

    def is_alone(self) -> bool:
        """Say whether the locks still keep every other owner out."""
        if self._environment.has_descriptor_locks:
            return True
        found = self._environment.stat(self._lock_path)
        return found is not None and found.inode == self._lock_inode and not self.may_have_rival

    def check(self, connection: apsw.Connection) -> None:
        """Raise if another owner may have started, on this file or on one that took its name."""
        self._check_process()
        if self._environment.has_descriptor_locks:
            # Only a file that took our name can have another owner. To look costs a fifth of a step.
            if (now := time.monotonic()) < self._looked_at + _FASTEST_TAKEOVER_SECONDS:
                return
            self._looked_at = now
        if not self.files.has_its_name():
            self.check_names()
        if not self.is_alone():
            self.check_names()
            self.check_stamp(connection)

    # The stamp

    def fence(self) -> tuple[Statement, Stamp]:
        """The first statement of the next commit, and the stamp that it leaves."""
        if self.stamp is None:
            raise RuntimeError("a commit before the database was connected")
        following = self.stamp.followed_by(self.token)
        return fence(self.stamp, following), following

    def check_stamp(self, connection: apsw.Connection) -> None:
        """A commit that is under way, or that failed, may be in the file. Nothing else is allowed."""
        if self.stamp is None:
            return
        found = read_stamp(connection)
        if found in (self.stamp, self.stamp.followed_by(self.token)):
            return
        if found is not None and found.owner != self.token and found.commit > self.stamp.commit:
            self._give_up(Damage(f"another owner has taken it over, at epoch {found.epoch}"))
        self._give_up(Damage("its content was replaced, as by restoring a backup"))

    # The files

    def check_names(self) -> None:
        self._check_process()
        self._give_up(self.files.check_names())

    def check_files(self, connection: apsw.Connection, *, wrote: bool = False) -> None:
        """No commit may be under way."""
        if self.stamp is None:
            self.check_names()
            return
        self._check_process()
        log_before = self.files.log
        damage = self.files.check_all(connection, self.stamp, wrote=wrote)
        if damage is not None and not self.is_alone() and self.files.check_names() is None:
            self.check_stamp(connection)  # A second owner's checkpoint looks like damage too.
        self._give_up(damage)
        if not wrote and self.files.log != log_before:
            self.check_stamp(connection)

    def _check_process(self) -> None:
        if self.damage is not None or os.getpid() != self._pid:
            self._give_up(self.damage or Damage("this process is a fork of the one that opened it"))

    def _give_up(self, damage: Damage | None) -> None:
        if damage is None:
            return
        text = f"the database {self._name} is lost to this process: {(self.damage or damage).what}"
        if self.damage is None:
            self.damage = damage
            logger.error("%s", text)
        raise Lost(f"{text}; see to its files, and open it again")

    def leave_files(self, damage: Damage) -> bool:
        """Say whether to checkpoint a last time, which saves what only our open log has.

        Our log is moved from beside a database that it would corrupt, and is not deleted, since that
        may be a copy which needs it. Nothing is done to files that another program may have written.
        """
        files = self.files
        if not self.is_alone() or not files.is_log_ours():
            return False
        has_name = self._environment.stat(files.log_path) == files.log
        files.detach()
        if damage.has_foreign_database and has_name:
            aside = f"{files.log_path}.{self.token}"
            os.rename(files.log_path, aside)
            logger.error("the log of the database that was at %s is now %s", self._name, aside)
            Path(files.index_path).unlink(missing_ok=True)
        # The `.lock` file keeps nobody from opening the database by a new name.
        return damage.can_checkpoint and (self._environment.has_descriptor_locks or files.has_its_name())
