"""Copying a whole store into an empty one, of either engine."""

from collections.abc import Callable, Iterator
from typing import Any

from router.store.database import Database, DiskFull, StoreError
from router.store.reads import Reads
from router.store.staging import Staging
from router.store.writes import Writes

ROWS, BYTES = 1_024, 8 * 2**20  # that are in memory at once

# In an order that their references allow, with what each row takes.
# The table `staged` is not copied: its commits are merged into these as they are read.
_TABLES = {
    "groups": "0",
    "deleted_groups": "0",
    "batches": "size",
    "progress": "0",
    "receipts": "0",
    "damaged": "length(payloads)",
}


def copy_store(
    source: Database, target: Database, progress: Callable[[int], None]
) -> tuple[int, int]:
    """Return how many groups and messages it had. It is one transaction: all of it, or nothing.

    The copy keeps the store's identity, so clients take it for the same one.
    """
    old, new = Reads(source), Reads(target)
    staging = Staging(source, Writes(source, old))
    staging.load()
    with staging.reading():
        store_id, groups = old.value("SELECT id FROM store"), [row for row, _ in old.groups()]
    if not groups:
        raise StoreError(f"the store {source.location} is empty, so there is nothing to copy")
    with target.reading():
        if any(new.value(f"SELECT count(*) FROM {table}") for table in (*_TABLES, "staged")):
            raise StoreError(f"the store {target.location} is not empty; nothing was copied")
    writes, copied = Writes(target, new), 0
    try:
        with target.transaction(sync=True):
            target.execute("UPDATE store SET id = ?", (store_id,))
            for table in _TABLES:
                for rows in _pages(source, staging, table):
                    writes.insert_rows(table, rows)
                    progress(copied := copied + len(rows))
    except DiskFull:
        raise StoreError(f"the disk of {target.location} is full; nothing was copied") from None
    return sum(bool(group.id) for group in groups), sum(group.messages for group in groups)


def _pages(source: Database, staging: Staging, table: str) -> Iterator[list[tuple[Any, ...]]]:
    outline = f"SELECT id, {_TABLES[table]} FROM {table} WHERE id > ? ORDER BY id LIMIT {ROWS}"
    last = -1
    while True:
        after, room = last, BYTES
        with staging.reading():
            for id, size in list(source.execute(outline, (after,))):
                if room > 0:
                    last, room = id, room - size
            rows = list(
                source.execute(f"SELECT * FROM {table} WHERE id > ? AND id <= ?", (after, last))
            )
        if not rows:
            return
        yield rows
