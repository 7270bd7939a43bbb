"""The store in an SQLite file."""

import math
import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from router.store.database import DiskFull, StoreError
from router.store.folder import Folder
from router.store.schema import check_format, create_statements

FILE = "store.db"
TEMPORARY = "temporary"
PAGE_BYTES = 8_192
LOG_BYTES = 12 * 2**20  # the write-ahead log is copied into the file when it is this long
SLACK_BYTES = 4 * 2**20  # of unused pages, which are not worth giving back
SHRINK_SECONDS = 0.02

_NO_ROOM = sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE
_SETTINGS = (
    "journal_mode = WAL",
    "foreign_keys = ON",
    "fullfsync = ON",  # on macOS, a plain fsync does not reach the disk
    "secure_delete = OFF",  # some builds would write every deleted byte once more
    "temp_store = MEMORY",
    "cache_size = -8192",  # KiB
    f"wal_autocheckpoint = {LOG_BYTES // PAGE_BYTES}",
    f"journal_size_limit = {2 * LOG_BYTES}",
)


class SqliteDatabase:
    """`database.Database` says what the public methods mean."""

    lease_until = math.inf  # the folder's lock lasts as long as the process

    def __init__(self, path: Path | None) -> None:
        """Open the store in a folder, making it if need be. None makes a temporary one."""
        self.location = str(path or TEMPORARY)
        with self._failing_as("open"), ExitStack() as undo, ExitStack() as finally_:
            if is_temporary := path is None:
                # Its files are deleted while they are open, so they go however the process ends.
                path = Path(tempfile.mkdtemp(prefix="slot-router-"))
                finally_.callback(shutil.rmtree, path)
            assert path is not None
            self._is_durable = self._syncs = not is_temporary
            self._folder = undo.enter_context(closing(Folder(path)))
            self._folder.make_room_to_start()
            if not (path / FILE).exists():
                _create(self._folder, durable=not is_temporary)
            _check_files(path)
            self._connection = undo.enter_context(closing(_connect(path / FILE)))
            self.execute = self._connection.execute
            if is_temporary:
                self.execute("PRAGMA locking_mode = EXCLUSIVE")
            self._check_format()
            for setting in (*_SETTINGS, f"synchronous = {'OFF' if is_temporary else 'FULL'}"):
                self.execute(f"PRAGMA {setting}").fetchall()
            self._check_format()  # a first read under these settings opens the log
            self._folder.open_reserve()
            self._resources = undo.pop_all()

    @contextmanager
    def transaction(self, sync: bool) -> Iterator[None]:
        with self._writing():
            self._set_syncs(sync)
            self.execute("BEGIN IMMEDIATE")
            yield
            self.execute("COMMIT")

    def commit(self, statement: str, values: Sequence[Any]) -> None:
        try:
            self._set_syncs(True)
            self.execute(statement, values)
        except sqlite3.Error as error:
            raise self._write_failure(error) from error

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        with self.reading():
            self.execute("BEGIN IMMEDIATE")
            yield
            self.execute("ROLLBACK")

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, StoreError) as error:
            raise self._failure("read", error) from error

    def disk_free(self) -> int:
        return self._folder.free()

    def shrink(self) -> bool:
        """Only while half of the file is unused, or the disk needs it: it moves live pages."""
        deadline = time.monotonic() + SHRINK_SECONDS
        with self._writing():
            if not self._is_sparse():
                return False
            while (is_sparse := self._is_sparse()) and time.monotonic() < deadline:
                self._connection.executescript("PRAGMA incremental_vacuum(128)")
            self.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()  # this cuts the file
        return is_sparse

    def interrupt(self) -> None:
        """It never waits for the network."""

    def close(self) -> None:
        self._resources.close()

    def _is_sparse(self) -> bool:
        unused, total = (self._pragma(name) for name in ("freelist_count", "page_count"))
        page = self._pragma("page_size")
        return unused * page > min(self.disk_free(), max(SLACK_BYTES, total * page // 2))

    def _pragma(self, name: str) -> int:
        return int(self.execute(f"PRAGMA {name}").fetchall()[0][0])

    def _check_format(self) -> None:
        if not self.execute("SELECT 1 FROM sqlite_master WHERE name = 'store'").fetchall():
            raise StoreError(f"{FILE} is not a Slot Router store")
        check_format(self.execute("SELECT max(format) FROM store").fetchall()[0][0])

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise self._write_failure(error) from error

    def _set_syncs(self, syncs: bool) -> None:
        if self._is_durable and syncs != self._syncs:
            self.execute(f"PRAGMA synchronous = {'FULL' if syncs else 'NORMAL'}")
            self._syncs = syncs

    def _write_failure(self, error: sqlite3.Error) -> DiskFull | StoreError:
        """If the cause is a full disk, it rolls back and makes what room it can."""
        if getattr(error, "sqlite_errorcode", None) not in _NO_ROOM:
            return self._failure("write to", error)
        with self._failing_as("write to"):
            self._connection.rollback()
            self._folder.give_up_reserve()
        with suppress(sqlite3.OperationalError):  # if it works, the log starts over in place
            self.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        return DiskFull()

    @contextmanager
    def _failing_as(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise self._failure(verb, error) from error

    def _failure(self, verb: str, error: OSError | sqlite3.Error) -> StoreError:
        if isinstance(error, OSError):
            why = error.strerror or str(error)
        elif isinstance(error, sqlite3.IntegrityError):
            why = f"it is damaged, since its rows contradict each other ({error}); restore a backup"
        else:
            why = f"{error} ({getattr(error, 'sqlite_errorname', 'SQLite')})"
        return StoreError(f"cannot {verb} the store {self.location}: {why}")


def _connect(file: Path) -> sqlite3.Connection:
    return sqlite3.connect(
        file, isolation_level=None, check_same_thread=False, cached_statements=512
    )


def _create(folder: Folder, durable: bool) -> None:
    """It is built under another name, so that a file with the real name is always a whole store."""
    if (folder.path / f"{FILE}-wal").exists():
        raise StoreError(f"{FILE} is missing, though its log {FILE}-wal is there")
    draft = folder.path / f"{FILE}.new"
    draft.unlink(missing_ok=True)
    draft.touch(0o600)  # SQLite gives its other files the same mode
    with closing(_connect(draft)) as connection:
        connection.executescript(
            f"""
            PRAGMA page_size = {PAGE_BYTES};
            PRAGMA auto_vacuum = INCREMENTAL;
            PRAGMA journal_mode = OFF;
            PRAGMA synchronous = {"FULL" if durable else "OFF"};
            BEGIN;
            {";".join(create_statements(key="INTEGER PRIMARY KEY", bytes="BLOB"))};
            COMMIT;
            """
        )
    draft.rename(folder.path / FILE)
    if durable:
        folder.sync()


def _check_files(path: Path) -> None:
    """SQLite would take an empty file for a new database, and does not say why it cannot write."""
    with (path / FILE).open("r+b") as file:
        if not file.read(1):
            raise StoreError(f"{FILE} is empty")
    if not os.access(path, os.W_OK):
        raise StoreError("the folder is not writable")
