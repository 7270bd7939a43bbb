"""A router's connection to its SQLite file."""

import math
import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from router.store.database import RESCUE, SQLITE, Blocked, Damaged, DiskFull, Locked, StoreError
from router.store.schema import (
    BODIES,
    FORMAT,
    INDEXES,
    STORE,
    TABLES,
    check_format,
    create_statements,
)
from router.store.sqlite.folder import FILE, LOG, PAGE_BYTES, Folder

TEMPORARY = "temporary"
OLDEST_VERSION = 3, 33, 0  # allows thousands of values in a statement, and checks one table
LOG_BYTES = 12 * 2**20  # the write-ahead log is copied into the file when it is this long
SLACK_BYTES = 4 * 2**20  # of unused pages, which are not worth giving back
SHRINK_SECONDS = 0.02

_SETTINGS = (
    "journal_mode = WAL",
    "fullfsync = ON",  # on macOS, a plain fsync does not reach the disk
    "secure_delete = OFF",  # some builds would write every deleted byte once more
    "temp_store = MEMORY",
    "cache_size = -8192",  # KiB
    "cell_size_check = ON",  # so that a damaged page is noticed before a write spreads it
    f"wal_autocheckpoint = {LOG_BYTES // PAGE_BYTES}",
    f"journal_size_limit = {2 * LOG_BYTES}",
    "busy_timeout = 100",  # ms. After that, publishers are told, and the commit is tried again
)
# Our statements are fixed, so even a plain error means that the file is not as we wrote it.
_DAMAGE = (
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_CONSTRAINT,
    sqlite3.SQLITE_MISMATCH,
    sqlite3.SQLITE_TOOBIG,
    sqlite3.SQLITE_READONLY,
)
_FAILURES = OSError, sqlite3.Error, UnicodeDecodeError  # the last if an error quotes damaged text


class SqliteDatabase:
    """`database.Database` says what the public methods mean."""

    dialect = SQLITE
    lease_until = math.inf  # the folder's lock lasts as long as the process

    def __init__(self, path: Path | None) -> None:
        """Open the store in a folder, making it if need be. None makes a temporary one."""
        self.location = str(path or TEMPORARY)
        with self._failing_as("open"), ExitStack() as undo, ExitStack() as finally_:
            _check_version()
            if is_temporary := path is None:
                # Its files are deleted while they are open, so they go however the process ends.
                path = Path(tempfile.mkdtemp(prefix="slot-router-"))
                finally_.callback(shutil.rmtree, path)
            assert path is not None
            self._is_durable = self._syncs = not is_temporary
            self._folder = undo.enter_context(closing(Folder(path)))
            self.read_mark, self.write_mark = self._folder.read_mark, self._folder.write_mark
            self._folder.make_room_to_start()
            if not (path / FILE).exists():
                _create(self._folder, durable=not is_temporary)
            _check_files(path)
            self._connection = undo.enter_context(closing(_connect(path / FILE)))
            self.execute = self._connection.execute
            if is_temporary:
                self.execute("PRAGMA locking_mode = EXCLUSIVE")
            self._check_schema()
            for setting in (*_SETTINGS, f"synchronous = {'OFF' if is_temporary else 'FULL'}"):
                self.execute(f"PRAGMA {setting}").fetchall()
            self._check("quick_check(groups)")  # a first read under these settings opens the log
            self._folder.open_files()
            self._resources = undo.pop_all()

    @contextmanager
    def transaction(self, sync: bool) -> Iterator[None]:
        try:
            self._set_sync(sync)
            self.execute("BEGIN IMMEDIATE")
            yield
            self.execute("COMMIT")
        except _FAILURES as error:
            raise self._write_failure(error) from error

    def commit(self, statement: str, values: Sequence[Any], sync: bool) -> None:
        try:
            self._set_sync(sync)
            self.execute(statement, values)
        except _FAILURES as error:
            raise self._write_failure(error) from error

    def reading(self) -> AbstractContextManager[None]:
        return self._failing_as("read")

    def disk_free(self) -> int:
        with self.reading():
            return self._folder.free(self._file_size())

    def shrink(self) -> bool:
        """Only while half of the file is unused, or the disk needs it: it moves live pages."""
        deadline, free = time.monotonic() + SHRINK_SECONDS, self.disk_free()
        try:
            self._cut_log(2 * LOG_BYTES if free else self._folder.least_log)
            if not self._is_sparse(free):
                return False
            while (is_sparse := self._is_sparse(free)) and time.monotonic() < deadline:
                self._connection.executescript("PRAGMA incremental_vacuum(128)")
            self._checkpoint()  # this cuts the file
        except _FAILURES as error:
            raise self._write_failure(error) from error
        return is_sparse

    def rebuild_indexes(self) -> bool:
        """The pages are checked first, or freeing an index's could free some of a table's too."""
        with suppress(Damaged, Blocked), self.transaction(sync=True):
            self._check("quick_check(1)")
            self.execute("REINDEX")
            self._check("integrity_check(jobs)")
            self._check("integrity_check(keys)")
            return True
        return False

    def check(self) -> None:
        """Read all of it, and raise Damaged if SQLite finds fault."""
        with self.reading():
            self._check("integrity_check(1)")

    def interrupt(self) -> None:
        """It never waits for the network."""

    def close(self) -> None:
        self._resources.close()

    def _set_sync(self, sync: bool) -> None:
        if sync != self._syncs and self._is_durable:
            self.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            self._syncs = sync

    def _cut_log(self, size: int) -> None:
        self.execute(f"PRAGMA journal_size_limit = {size}").fetchall()
        if self._folder.size_of(LOG) > size and self._checkpoint():
            self.execute("UPDATE store SET beats = beats + 1")  # the next write is what cuts it

    def _is_sparse(self, free: int) -> bool:
        unused, total = self._pragma("freelist_count"), self._pragma("page_count")
        return unused * PAGE_BYTES > min(free, max(SLACK_BYTES, total * PAGE_BYTES // 2))

    def _file_size(self) -> int:
        """Once it has all that is in the log."""
        return self._pragma("page_count") * PAGE_BYTES

    def _pragma(self, name: str) -> int:
        return int(self.execute(f"PRAGMA {name}").fetchall()[0][0])

    def _checkpoint(self) -> bool:
        """Return whether all of the log is now in the file, which a reader can prevent."""
        ((_, in_log, copied),) = self.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        return bool(in_log == copied)

    def _check(self, pragma: str) -> None:
        finding = self.execute(f"PRAGMA {pragma}").fetchall()[0][0]
        if finding != b"ok":
            raise Damaged(finding.decode(errors="replace").splitlines()[-1])

    def _check_schema(self) -> None:
        """A damaged word of it could change a column's type, and so make every row look damaged."""
        schema = dict(self.execute("SELECT name, sql FROM sqlite_master").fetchall())
        if b"store" not in schema:
            raise Damaged(f"{FILE} is not a Slot Router store, or has lost its table `store`")
        if check_format(self.execute("SELECT max(format) FROM store").fetchall()[0][0]) == FORMAT:
            tables = [table.create(SQLITE) for table in TABLES if table not in (STORE, BODIES)]
            wanted = {sql.encode() for sql in (*tables, *INDEXES)}
            has_key = f"id {SQLITE.key}".encode() in (schema.get(b"bodies") or b"")
            if not (has_key and wanted <= set(schema.values())):
                raise Damaged(f"its tables are not those of format {FORMAT}")

    def _write_failure(self, error: Exception) -> Blocked | StoreError:
        """Roll back. If the cause is a lack of room, make what room there can be."""
        code = getattr(error, "sqlite_errorcode", 0)
        with self._failing_as("write to"):
            self._connection.rollback()
            if code & 0xFF == sqlite3.SQLITE_BUSY:
                return Locked()
            # SQLite reports a quota as it would any other write that fails.
            is_unwritten = code in (sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)
            if code == sqlite3.SQLITE_FULL or (is_unwritten and self._folder.is_out_of_room()):
                self._make_room()
                return DiskFull()
        return self._failure("write to", error)

    def _make_room(self) -> None:
        """After a whole checkpoint, the log starts over in the room that it already has."""
        with suppress(sqlite3.OperationalError):
            if not self._checkpoint():
                return  # the log would only swallow the reserve, which is for when the reader ends
        self._folder.give_up_reserve(self._file_size())
        with suppress(sqlite3.OperationalError):
            self._checkpoint()

    @contextmanager
    def _failing_as(self, verb: str) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            raise self._failure(verb, error) from error

    def _failure(self, verb: str, error: Exception) -> StoreError:
        start = f"cannot {verb} the store {self.location}"
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if isinstance(error, Damaged | UnicodeDecodeError) or code in _DAMAGE:
            return Damaged(f"{start}: it is damaged ({error}); {RESCUE}")
        if isinstance(error, OSError):
            return StoreError(f"{start}: {error.strerror or error}")
        return StoreError(f"{start}: {error} ({getattr(error, 'sqlite_errorname', 'SQLite')})")


def _check_version() -> None:
    if sqlite3.sqlite_version_info < OLDEST_VERSION:
        oldest, ours = (
            ".".join(map(str, v)) for v in (OLDEST_VERSION, sqlite3.sqlite_version_info)
        )
        raise StoreError(f"it needs SQLite {oldest} or later, and this Python has {ours}")


def _connect(file: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(
        file, isolation_level=None, check_same_thread=False, cached_statements=512
    )
    connection.text_factory = bytes  # one flipped bit makes a blob text, which may not be UTF-8
    return connection


def _create(folder: Folder, durable: bool) -> None:
    """It is built under another name, so that a file with the real name is always a whole store."""
    if (folder.path / LOG).exists():
        raise StoreError(f"{FILE} is missing, though its log {LOG} is there")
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
            {";".join(create_statements(SQLITE))};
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
