"""The real store in either engine, with a disk whose room the test decides."""

from contextlib import contextmanager

from router.store.database import DiskFull
from router.store.postgres import PostgresDatabase
from router.store.postgres_url import PostgresUrl
from router.store.sqlite import SqliteDatabase
from router.store.store import Store


class QuickStore(Store):
    def __init__(self, url=None):
        """With `url` it is in PostgreSQL."""
        self.disk = _Postgres(PostgresUrl.parse(url)) if url else _Sqlite(None)
        assert not url or self.disk.try_lock()
        super().__init__(self.disk)


class _Disk:
    free = 2**40
    is_full = False  # every commit fails, whatever `free` says

    def disk_free(self):
        return self.free

    @contextmanager
    def transaction(self, sync):
        with super().transaction(sync):
            yield
            if self.is_full:
                self.execute("ROLLBACK")
                raise DiskFull

    def commit(self, statement, values):
        if self.is_full:
            raise DiskFull
        super().commit(statement, values)


class _Sqlite(_Disk, SqliteDatabase):
    pass


class _Postgres(_Disk, PostgresDatabase):
    pass
