"""One process's view of the simulated disk, as a SQLite VFS."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import apsw

from coordinator_storage.environment import FileState

from .disk import DATABASE, SECTOR_BYTES, Call, Disk, FileName


class Mount(apsw.VFS):
    """Serves the database at `path` from `disk` until it is detached. Other paths are real.

    `path` must be an empty real file that no other mount uses: SQLite keeps its locks and its WAL
    index by inode, and those must die with the process.
    """

    def __init__(self, disk: Disk, path: Path) -> None:
        self.name = f"coordinator-sim:{path}"
        super().__init__(self.name, "")
        self.disk = disk
        self.path = path
        self.is_attached = True
        self.errors = 0
        """How many of its calls a fault has made fail."""
        self.locks_deleted = 0
        """How often the `.lock` file has been deleted."""
        self.has_lock_file = True
        self._prefix = str(path)

    def admit(self, call: Call, name: FileName) -> bool:
        """Count a call that would change the disk, and say whether it succeeds."""
        if self.is_attached:
            disk = self.disk
            disk.calls += 1
            if disk.before_call is None:
                return True
            succeeds = disk.before_call(call, name)
            if self.is_attached:
                return succeeds
        raise apsw.IOError("the process is dead")

    def dispose(self) -> None:
        """Leave the process. A run that was abandoned has left its connections open."""
        self.is_attached = False
        for connection in apsw.connections():
            if connection.open_vfs == self.name:
                with suppress(apsw.Error):
                    connection.close(True)
        self.unregister()

    def delete_lock_file(self) -> None:
        self.locks_deleted += 1
        self.has_lock_file = False

    def stat(self, name: FileName) -> FileState | None:
        if not self.is_attached:
            raise OSError("the process is dead")
        if name == ".lock":
            return FileState((0, self.locks_deleted), 0, None) if self.has_lock_file else None
        if name == "-shm":  # It is on the heap, where nothing happens to it.
            return FileState((0, 0), 0, None)
        file = self.disk.files.get(name)
        return None if file is None else FileState((1, id(file)), len(file.visible), file.changes)

    def simulated(self, path: str | None) -> FileName | None:
        return path.removeprefix(self._prefix) if path and path.startswith(self._prefix) else None

    def xOpen(self, name: str | apsw.URIFilename | None, flags: list[int]) -> Any:
        file_name = self.simulated(name.filename() if isinstance(name, apsw.URIFilename) else name)
        if file_name is None:
            return super().xOpen(name, flags)
        if not self.is_attached:
            raise apsw.CantOpenError("the process is dead")
        if file_name == DATABASE:
            return _DatabaseHandle(self, name, flags)
        flags[1] = flags[0]
        return _LogHandle(self, file_name)

    def xAccess(self, pathname: str, flags: int) -> bool:
        if (name := self.simulated(pathname)) is None:
            return super().xAccess(pathname, flags)
        return name in self.disk.files and bool(self.disk.files[name].visible)

    def xDelete(self, filename: str, syncdir: bool) -> None:
        if (name := self.simulated(filename)) is None:
            super().xDelete(filename, syncdir)
            return
        self.admit("delete", name)
        self.disk.delete(name)
        if syncdir:
            self.disk.sync_folder()

    def xSleep(self, microseconds: int) -> int:
        return microseconds


class _Handle:
    def __init__(self, mount: Mount, name: FileName) -> None:
        self._mount = mount
        self._name = name
        self._file = mount.disk.open(name)
        self._syncs_folder = name != DATABASE  # As SQLite's own VFS does, at a log's first sync.

    def _fail(self, error: apsw.Error) -> NoReturn:
        self._mount.errors += 1
        raise error

    def xRead(self, amount: int, offset: int) -> Any:
        if not self._mount.is_attached:
            raise apsw.IOError("the process is dead")
        if (before_read := self._mount.disk.before_read) is not None and not before_read():
            self._fail(apsw.IOError("simulated read error"))
        return self._file.visible[offset : offset + amount]

    def xWrite(self, data: Any, offset: int) -> None:
        if not self._mount.admit("write", self._name):
            self._file.change(offset, bytes(data)[: len(data) // 2])
            self._fail(apsw.IOError("simulated write error"))
        if self._mount.disk.is_full and offset + len(data) > len(self._file.visible):
            self._fail(apsw.FullError("simulated full disk"))
        self._file.change(offset, bytes(data))

    def xSync(self, flags: int) -> None:
        if not self._mount.admit("sync", self._name):
            self._fail(apsw.IOError("simulated sync error"))
        self._file.sync()
        if self._syncs_folder:
            self._syncs_folder = False
            self._mount.disk.sync_folder()

    def xTruncate(self, newsize: int) -> None:
        self._mount.admit("truncate", self._name)
        self._file.change(newsize, None)

    def xFileSize(self) -> int:
        return len(self._file.visible)

    def xSectorSize(self) -> int:
        return SECTOR_BYTES

    def xDeviceCharacteristics(self) -> int:
        return apsw.SQLITE_IOCAP_POWERSAFE_OVERWRITE

    def xFileControl(self, op: int, ptr: int) -> bool:
        return False


class _LogHandle(_Handle):
    def xClose(self) -> None:
        pass


class _DatabaseHandle(_Handle, apsw.VFSFile):
    """A file in pure Python has no shared memory, so no WAL. `unix-excl` keeps it on the heap."""

    def __init__(self, mount: Mount, name: str | apsw.URIFilename | None, flags: list[int]) -> None:
        apsw.VFSFile.__init__(self, "unix-excl", name, flags)
        _Handle.__init__(self, mount, DATABASE)
