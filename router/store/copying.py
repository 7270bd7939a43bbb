"""Copying a whole store, of any format and however damaged, into an empty one of either engine."""

from collections.abc import Callable
from contextlib import closing
from itertools import chain
from typing import NamedTuple

from router.store import sql
from router.store.database import Blocked, Damaged, Mark, StoreError
from router.store.location import Given, folder_of, open_stopped, shared_store
from router.store.migrations import READERS, format_1
from router.store.migrations.dump import Source, Tables, delete_unused_bodies, read_dump, write_dump
from router.store.rows import is_sealed
from router.store.schema import BODIES, FORMAT, STORE
from router.store.sqlite.database import SqliteDatabase
from router.store.sqlite.wreck import Wreck
from router.store.store import LOST_COMMITS, Store
from router.units import plural

Progress = Callable[[int], object]  # is given the jobs so far


class Copied(NamedTuple):
    target: str
    groups: int
    jobs: int
    lost: int
    notes: list[str]  # for people, about other damage


def copy_store(old: Given, port: int, new: Given, progress: Progress) -> Copied:
    """It is one transaction. The copy has the same identity, so clients take it for the old one."""
    try:
        with closing(open_stopped(old, port, must_exist=True)) as database:
            if isinstance(database, SqliteDatabase):
                database.check()
            source = Tables(database)
            return _copy(source, next(source.rows(STORE))[0], database.read_mark(), new, progress)
    except Damaged:
        if shared_store(old) or not (folder := folder_of(old, port)):
            raise
    with closing(Wreck(folder)) as wreck:
        old_formats = (n for n, it in READERS.items() if any(map(is_sealed, wreck.rows(it.GROUPS))))
        return _copy(wreck, next(old_formats, FORMAT), wreck.read_mark(), new, progress)


def _copy(source: Source, format: int, mark: Mark | None, new: Given, tell: Progress) -> Copied:
    dump = read_dump(source) if format == FORMAT else READERS[format].read_dump(source)
    if not (dump.groups or dump.damaged_groups or dump.expected or isinstance(source, Wreck)):
        raise StoreError("the store is empty, so there is nothing to copy")
    store_id = next((id for _, id, _ in source.rows(STORE) if isinstance(id, int)), None)
    rows = source.rows(format_1.BATCHES if format == 1 else BODIES)
    bodies = ((row[0], row[-1]) for row in rows if isinstance(row[-1], bytes))
    with closing(open_stopped(new, 0, must_exist=False)) as target:
        contents = Store(target).load()
        if contents.groups or contents.schedules or any(t.lanes for t in contents.totals.values()):
            raise StoreError(f"the store {target.location} is not empty; nothing was copied")
        try:
            with target.transaction(sync=True):
                target.execute("UPDATE store SET id = coalesce(?, id)", (store_id,))
                target.execute("DELETE FROM log")
                sql.put(target, BODIES, chain(bodies, dump.bodies))
                written = write_dump(dump, target, True, tell)
                delete_unused_bodies(target)
        except Blocked as error:
            raise StoreError(f"cannot copy to {target.location}: {error}") from None
    notes = list(dump.faults)
    if dump.last_commit and Mark(store_id or 0, dump.last_commit).is_behind(mark):
        notes.append(LOST_COMMITS)
    notes += [
        f"a group's own row was damaged, so it is now the paused group {group.name.decode()} on "
        f"{group.pattern.decode()}, with {plural(jobs, 'job')} and the default policy"
        for group, jobs in written.rebuilt
    ]
    return Copied(target.location, written.groups, written.jobs, written.lost, notes)
