"""The store as the server sees it: load it once, then run one transaction at a time."""

import time
from contextlib import suppress

from router.store.database import Database, DiskFull
from router.store.reads import Reads
from router.store.records import Contents, Outcome, Transaction
from router.store.writes import Writes

_ANY_WRITE = "UPDATE store SET beats = beats + 1"  # a commit that changes nothing syncs nothing


class Store:
    """Any method may raise StoreError, after which it is not to be used."""

    def __init__(self, database: Database) -> None:
        self.location = database.location
        self._database = database
        self._reads = Reads(database)
        self._writes = Writes(database, self._reads)
        self._untidy, self._unsynced = True, False

    @property
    def lease_until(self) -> float:
        return self._database.lease_until

    def load(self) -> Contents:
        """It commits a write first, so that a store that cannot be written fails the start."""
        database, reads = self._database, self._reads
        with suppress(DiskFull), database.transaction(sync=True):  # Acks are to make room
            database.execute(_ANY_WRITE)
        with database.reading():
            return Contents(
                reads.value("SELECT id FROM store"),
                reads.groups(),
                reads.receipts(),
                reads.last_batch_id() + 1,
                database.disk_free(),
            )

    def run(self, transaction: Transaction) -> Outcome:
        database, reads = self._database, self._reads
        committed, seconds = True, None
        has_writes, sync = transaction.has_writes(), transaction.sync
        if has_writes or (sync and self._unsynced):
            began = time.perf_counter()
            try:
                with database.transaction(sync):
                    self._writes.apply(transaction) if has_writes else database.execute(_ANY_WRITE)
                self._unsynced = not sync
                seconds = time.perf_counter() - began if sync else None
            except DiskFull:
                committed = False
        results, limit = [], reads.bytes_read + transaction.read_limit
        with database.reading():
            for query in transaction.queries:
                results.append(query(reads))
                if reads.bytes_read >= limit:
                    break
        if transaction.tidy:
            self._untidy = self._tidy()
        return Outcome(committed, results, seconds, database.disk_free(), self._untidy)

    def interrupt(self) -> None:
        self._database.interrupt()

    def close(self) -> None:
        self._database.close()

    def _tidy(self) -> bool:
        """Return whether there is more to do."""
        with self._database.reading():
            group_id = self._reads.value("SELECT id FROM deleted_groups LIMIT 1")
        with suppress(DiskFull):
            if group_id is None:
                return self._database.shrink()
            with self._database.transaction(sync=False):
                self._writes.sweep(group_id)
        return True
