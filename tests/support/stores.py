"""The real store in a temporary file, with a disk whose room the test decides."""

from contextlib import contextmanager

from router.store.database import DiskFull
from router.store.sqlite import SqliteDatabase
from router.store.store import Store


class QuickStore(Store):
    def __init__(self):
        self.disk = _Disk(None)
        super().__init__(self.disk)


class _Disk(SqliteDatabase):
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
