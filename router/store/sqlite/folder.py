"""The folder that an SQLite store is in: who has it, how much room its disk has, and its mark."""

import errno
import fcntl
import os
import struct
import time
from contextlib import suppress
from pathlib import Path

from router.store.database import Mark, StoreError
from router.store.rows import is_sealed, seal

FILE, LOG = "store.db", "store.db-wal"
PAGE_BYTES = 8_192
MAX_RESERVE = 16 * 2**20
REFILL_SECONDS = 1.0  # between tries, once the reserve has been given up
CHUNK_BYTES, DRAWN_BYTES = 2**20, 2**16

_MARK = struct.Struct(">qqq")  # with its checksum


class Folder:
    """It is locked for as long as it is open.

    On a full disk SQLite cannot even delete, because its log must grow first. So the folder has a
    reserve file, which is given up when the rest of the disk is taken.
    """

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            path.mkdir(0o700)
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _close_folder(self._descriptor)
            raise StoreError("another server is using it") from None
        disk = os.fstatvfs(self._descriptor)
        self._least = min(MAX_RESERVE, disk.f_blocks * disk.f_frsize // 8)  # of the reserve
        self.least_log = self._least // 2  # on a full disk, it keeps this much room
        self._file = self._reserve = self._mark = -1
        self._refill_at = 0.0

    def open_files(self) -> None:
        """They stay open until SQLite has closed its file, or it would lose its locks on that."""
        self._file = os.open(self.path / FILE, os.O_WRONLY | os.O_APPEND)
        self._reserve = os.open(self.path / "reserve", os.O_WRONLY | os.O_CREAT, 0o600)
        self._mark = os.open(self.path / "mark", os.O_WRONLY | os.O_CREAT, 0o600)

    def free(self, file_size: int) -> int:
        """What new messages may take, with the file due to have that size after a checkpoint.

        It takes that room now. SQLite ignores zeros at the end of its file.
        """
        with suppress(OSError):
            _lengthen(self._file, file_size)
        missing = self._least - self._reserved()
        if missing > 0 and self._available() > missing + self._least:
            self._fill_reserve(self._least)
        return max(0, self._available() - self._least) if self._reserved() >= self._least else 0

    def size_of(self, name: str) -> int:
        try:
            return os.stat(self.path / name).st_size
        except FileNotFoundError:  # a temporary store's files have no names
            return 0

    def is_out_of_room(self) -> bool:
        """Whether a write fails just now because the disk is full, or a quota is reached."""
        reserved = self._reserved()
        try:
            _lengthen(self._reserve, reserved + self._least)
        except OSError as error:
            return error.errno in (errno.ENOSPC, errno.EDQUOT)
        finally:
            os.ftruncate(self._reserve, reserved)
        return False

    def make_room_to_start(self) -> None:
        if self._available() < self._least // 2:
            with suppress(FileNotFoundError):
                os.truncate(self.path / "reserve", 0)

    def give_up_reserve(self, file_size: int) -> None:
        """The file and its log first take what they need of it."""
        self._refill_at = time.monotonic() + REFILL_SECONDS
        with suppress(OSError):
            self._draw_on_reserve(self._file, file_size)
            with (self.path / LOG).open("r+b") as log:
                self._draw_on_reserve(log.fileno(), self.least_log)
        os.ftruncate(self._reserve, 0)

    def read_mark(self) -> Mark | None:
        with suppress(OSError, struct.error):
            row = _MARK.unpack((self.path / "mark").read_bytes())
            return Mark(*row[:-1]) if is_sealed(row) else None
        return None

    def write_mark(self, mark: Mark) -> None:
        with suppress(OSError):  # the first needs room
            os.pwrite(self._mark, _MARK.pack(*seal(mark)), 0)

    def sync(self) -> None:
        """Make a new file's name outlast a power cut, and the folder's own name too."""
        os.fsync(self._descriptor)
        with suppress(PermissionError):
            parent = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(parent)
            finally:
                _close_folder(parent)

    def close(self) -> None:
        for descriptor in (self._file, self._reserve, self._mark):
            if descriptor >= 0:
                os.close(descriptor)
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # a forked child may have the descriptor too
        _close_folder(self._descriptor)

    def _available(self) -> int:
        disk = os.fstatvfs(self._descriptor)
        return disk.f_bavail * disk.f_frsize

    def _reserved(self) -> int:
        return os.fstat(self._reserve).st_size

    def _draw_on_reserve(self, descriptor: int, size: int) -> None:
        """A little at a time, since another program may take whatever is freed."""
        for left in range(self._reserved(), 0, -DRAWN_BYTES):
            with suppress(OSError):
                return _lengthen(descriptor, size)
            os.ftruncate(self._reserve, max(0, left - DRAWN_BYTES))
        return _lengthen(descriptor, size)

    def _fill_reserve(self, size: int) -> None:
        """A quota shows only when a write fails. So after a failure, it tries for twice as much."""
        if time.monotonic() < self._refill_at:
            return
        reserved = self._reserved()
        try:
            _lengthen(self._reserve, size + (self._least if self._refill_at else 0))
            reserved, self._refill_at = size, 0.0
        except OSError:
            self._refill_at = time.monotonic() + REFILL_SECONDS
        os.ftruncate(self._reserve, reserved)


def _lengthen(descriptor: int, size: int) -> None:
    at = os.fstat(descriptor).st_size
    while at < size:
        at += os.pwrite(descriptor, bytes(min(CHUNK_BYTES, size - at)), at)


def _close_folder(descriptor: int) -> None:
    """gevent's `os.close` leaves it for the loop's next turn, and a stopped server has none."""
    os.closerange(descriptor, descriptor + 1)
