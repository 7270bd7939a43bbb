"""The real store in either engine, with a disk whose room the test decides."""

from contextlib import contextmanager, nullcontext, suppress

from router.store import sql
from router.store.database import DiskFull
from router.store.postgres.database import PostgresDatabase
from router.store.postgres.url import PostgresUrl
from router.store.sqlite.database import SqliteDatabase
from router.store.store import Store

_BYTES = """SELECT (SELECT coalesce(sum(length(packed)), 0) FROM jobs)
    + (SELECT coalesce(sum(length(payloads)), 0) FROM bodies)
    + (SELECT coalesce(sum(length(changes)), 0) FROM log)"""
_SPARE_BYTES = 64  # in a page that is not quite full. No job is as small


class QuickStore(Store):
    def __init__(self, url=None, folder=None):
        """With `url` it is in PostgreSQL."""
        self.disk = _Postgres(PostgresUrl.parse(url)) if url else _Sqlite(folder)
        assert not url or self.disk.try_lock()
        super().__init__(self.disk)

    def _commit_what_fits(self, transaction):
        """A real folder has a reserve, so a page that splits can never keep a job from ending."""
        with self.disk.reserve():
            super()._commit_what_fits(transaction)


class _Disk:
    free = 2**40  # what it claims, whatever the truth
    is_full = False  # as if no page had room for another job
    is_stalled = False  # every commit fails

    def disk_free(self):
        return self.free

    def commit(self, statement, values, sync):
        with self.transaction(sync):
            self.execute(statement, values)

    @contextmanager
    def transaction(self, sync):
        with super().transaction(sync):
            before = self.is_full and sql.value(self, _BYTES)
            yield
            if self.is_stalled or (
                self.is_full and sql.value(self, _BYTES) > before + _SPARE_BYTES
            ):
                self.execute("ROLLBACK")
                raise DiskFull


class _Sqlite(_Disk, SqliteDatabase):
    def fill(self, but_for=0):
        """Give the file a size, and have another table take all but some pages of it."""
        self.execute("CREATE TABLE IF NOT EXISTS another_program (data)")
        self.resize(0)
        with suppress(DiskFull):
            while self._pragma("freelist_count"):
                with SqliteDatabase.transaction(self, sync=False):
                    self.execute("INSERT INTO another_program VALUES (zeroblob(8000))")
        self.resize(but_for)

    @contextmanager
    def reserve(self):
        most = self._pragma("max_page_count")
        self.execute(f"PRAGMA max_page_count = {most + 16}")
        try:
            yield
        finally:
            self.execute(f"PRAGMA max_page_count = {most}")

    def resize(self, more_pages):
        self.execute(f"PRAGMA max_page_count = {self._pragma('page_count') + more_pages}")

    def _make_room(self):
        """The real disk is not full, so its reserve would not help."""


class _Postgres(_Disk, PostgresDatabase):
    reserve = nullcontext
