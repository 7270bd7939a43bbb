"""Bringing a store up to today's format, at the start. It is one transaction: all, or nothing."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from router.store import sql
from router.store.database import POSTGRES, Blocked, Damaged, Database, Locked, StoreError
from router.store.migrations import format_1, format_2
from router.store.migrations.dump import Tables, delete_unused_bodies, write_dump
from router.store.rows import Row
from router.store.schema import BODIES, FORMAT, INDEXES, POSTGRES_SETTINGS, STORE, TABLES, Table
from router.store.sqlite.folder import MAX_RESERVE
from router.units import format_size, plural

PROGRESS_SECONDS = 1
READERS = {1: format_1, 2: format_2}
# About what the new rows take in SQLite's own log, and what the file grows by.
BYTES_PER_ROW, BYTES_PER_JOB = 420, 20

_COUNT = {
    1: "SELECT count(*), sum(count) FROM batches",
    2: "SELECT count(*), sum(remaining) FROM jobs",
}
_OLD_INDEXES = {
    1: "batches_in_order batches_by_number batches_by_due dead_letters",
    2: "jobs_in_order jobs_by_number jobs_by_id jobs_by_body jobs_by_due partitions dead_jobs "
    "small_parts",
}


def migrate(database: Database, say: Callable[[str], object]) -> str:
    """Return what damage it found, if any."""
    with database.reading():
        ((found,),) = database.execute("SELECT max(format) FROM store")
    if found == FORMAT:
        return ""
    what = f"the store {database.location} from format {found} to {FORMAT}"
    began = said_at = time.monotonic()

    def progress(done: int, total: int) -> None:
        nonlocal said_at
        if time.monotonic() - said_at >= PROGRESS_SECONDS:
            said_at = time.monotonic()
            say(f"migrated {done:,} of {plural(total, 'job')}")

    say(f"migrating {what}")
    lost = None
    while lost is None:
        try:
            lost = _run(database, found, progress)
        except Locked as error:
            say(f"waiting to migrate: {error}")
            time.sleep(PROGRESS_SECONDS)
        except Blocked as error:
            raise StoreError(f"cannot migrate {what}: {error}. The store is unchanged") from None
    say(f"migrated {what} in {time.monotonic() - began:.1f} s")
    return f"its migration left out {plural(lost, 'damaged or missing job')}" if lost else ""


class _OldTables(Tables):
    """Format 2's rows of jobs are deleted as they are read, so that the new ones get their room."""

    def rows(self, table: Table) -> Iterator[Row]:
        if table is not format_2.JOBS:
            yield from super().rows(table)
            return
        for page in self.pages(replace(table, name="old_jobs")):
            yield from page
            if self._database.dialect is not POSTGRES:
                self._database.execute("DELETE FROM old_jobs WHERE id <= ?", (page[-1][0],))


def _run(database: Database, found: int, progress: Callable[[int, int], object]) -> int:
    """Return how many jobs were lost. No payload is copied: their table stays where it lies."""

    def run(*statements: str) -> None:
        for statement in statements:
            database.execute(statement)

    names, is_postgres = READERS[found].TABLE_NAMES, database.dialect is POSTGRES
    with database.transaction(sync=True):
        if is_postgres:  # a standby would take a long wait, as behind a backup, for silence
            run("SET LOCAL lock_timeout = '500ms'", f"LOCK store, {', '.join(names)}")
        else:
            _check_room(database, found)
        dump = READERS[found].read_dump(_OldTables(database))
        if dump.damaged_groups or dump.faults:
            raise Damaged(next(iter(dump.faults), "a row of `groups` fails its checksum"))
        run(*(f"DROP INDEX {name}" for name in _OLD_INDEXES[found].split()))
        kept = {"jobs", "bodies", "batches", "damaged"}
        if found == 1 and not sql.value(database, "SELECT 1 FROM damaged LIMIT 1"):
            kept.remove("damaged")
        run(*(f"DROP TABLE {name}" for name in names if name not in kept))
        if found == 2:
            run("ALTER TABLE jobs RENAME TO old_jobs")
        run(*(it.create(database.dialect) for it in TABLES if it not in (STORE, BODIES)), *INDEXES)
        lost = write_dump(dump, database, False, lambda done: progress(done, dump.expected)).lost
        run(*(_batches_as_bodies(is_postgres) if found == 1 else ["DROP TABLE old_jobs"]))
        sql.put(database, BODIES, dump.bodies)
        delete_unused_bodies(database)
        run(*(POSTGRES_SETTINGS if is_postgres else ()), f"UPDATE store SET format = {FORMAT}")
    return lost


def _check_room(database: Database, found: int) -> None:
    """The commit could fit in SQLite's log, and then have no room to be copied into the file."""
    ((rows, jobs),) = database.execute(_COUNT[found])
    if (needed := rows * BYTES_PER_ROW + int(jobs or 0) * BYTES_PER_JOB) > database.disk_free():
        raise Blocked(f"it needs {format_size(needed + 2 * MAX_RESERVE)} free on its disk")


def _batches_as_bodies(is_postgres: bool) -> list[str]:
    """To drop a column, SQLite rewrites every row. So there they stay, and may now be null.

    Editing the schema's text is how SQLite's manual says to drop a constraint.
    """
    if is_postgres:
        unused = (name for name in format_1.BATCHES.types if name not in BODIES.types)
        changes = ["ALTER TABLE batches " + ", ".join(f"DROP {name}" for name in unused)]
    else:
        edit = (
            "UPDATE sqlite_master SET sql = replace(sql, ' NOT NULL,', ',') WHERE name = 'batches'"
        )
        changes = ["PRAGMA writable_schema = ON", edit, "PRAGMA writable_schema = OFF"]
    return [*changes, "ALTER TABLE batches RENAME TO bodies"]
