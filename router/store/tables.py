"""Changing the tables, and keeping each group's totals in step with its rows."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Set
from typing import NamedTuple

from msgspec import msgpack, structs

from router.store import sql
from router.store.database import Database
from router.store.reads import Reads, next_entry
from router.store.records import (
    DAMAGED,
    HISTORY,
    ORPHANS,
    Job,
    KeyRow,
    Tally,
    Totals,
    key_name,
    newness,
    pace_name,
    state_of,
    tally_name,
)
from router.store.rows import JobRow, Row, encode, pack, seal, unpack
from router.store.schema import DEAD_LANE, DONE_LANE, JOBS, KEYS, TALLIES, TOTALS, Table

TALLY_BYTES = 128  # of history, for a batch that has ended

DELETE_UNUSED_BODIES = (
    "DELETE FROM bodies WHERE {} "
    "AND (SELECT 1 FROM jobs WHERE body > 0 AND body = bodies.id LIMIT 1) IS NULL"
)


class Summary(NamedTuple):
    """As much of a row of jobs as is needed to delete it."""

    id: int
    group_id: int
    lane: int
    due: float
    count: int  # type: ignore[assignment]
    size: int
    body: int
    batch: bytes
    is_extra: int


SUMMARY = """jobs.id, CAST(group_id AS BIGINT), CAST(lane AS INTEGER),
    CAST(due AS DOUBLE PRECISION), CAST(count AS INTEGER), CAST(size AS BIGINT),
    CAST(body AS BIGINT), batch, CAST(is_extra AS INTEGER)"""


def read_totals(row: Row) -> Totals:
    return Totals(msgpack.decode(row[1], type=dict[int, tuple[int, int]]), *row[2:4])


class Edit:
    """Changes that are collected, and then written with few statements.

    Its `totals` are copies, so nothing has to be undone if its transaction fails.
    """

    def __init__(
        self,
        database: Database,
        reads: Reads,
        totals: dict[int, Totals],
        ids: Iterator[int],
        spared: Set[int] = frozenset(),
        now: float = 0.0,
    ) -> None:
        """`ids` are for new rows. The bodies that are `spared` stay, though no row has them."""
        self._spared, self._now = spared, now
        self.database, self._reads, self._stored_totals, self._ids = database, reads, totals, ids
        self.totals: dict[int, Totals] = {}  # that have changed
        self.bodies: set[int] = set()  # that may have lost their last job
        self._unwritten: set[int] = set()  # of those totals
        self.unscheduled: set[int] = set()
        self._others: list[tuple[Table, Iterable[Row]]] = []
        self._deleted: list[int] = []
        self._inserted: list[JobRow] = []
        self._keys: dict[tuple[bytes, int], KeyRow | None] = {}
        self.batches: set[bytes] = set()  # whose counts have changed
        self.tallies: dict[bytes, Tally] = defaultdict(Tally)  # those changes, until `write`

    def totals_of(self, group: int) -> Totals:
        """For changing them. A dead letter may outlast its group's."""
        if group not in self.totals:
            if group not in self._stored_totals:
                return self.totals_of(ORPHANS)
            stored = self._stored_totals[group]
            self.totals[group] = structs.replace(stored, lanes=dict(stored.lanes))
        self._unwritten.add(group)
        return self.totals[group]

    def add_group(self, id: int) -> None:
        if id not in self._stored_totals:
            self.totals[id] = Totals()
            self._unwritten.add(id)

    def history(self) -> dict[int, int]:
        """The bytes that each group has."""
        return {id: each.history for id, each in (self._stored_totals | self.totals).items()}

    def put(self, table: Table, rows: Iterable[Row]) -> None:
        """They have yet to be given their checksums."""
        self._others.append((table, rows))

    def insert(self, jobs: Iterable[Job]) -> None:
        """They are of one group, and the tables do not have them."""
        for row in pack(jobs, self._ids):
            self.insert_row(row)

    def insert_row(self, row: JobRow) -> None:
        self._inserted.append(row)
        totals = self.count(row, 1)
        if state_of(row.lane) in HISTORY:
            totals.oldest = min(totals.oldest, row.due)

    def delete(self, row: JobRow | Summary) -> None:
        self._deleted.append(row.id)
        self.bodies.add(row.body)
        self.count(row, -1)

    def replace(self, changed: dict[int, dict[bytes, Job]]) -> set[tuple[int, bytes]]:
        """Put in new versions of jobs, which are by group and id. One that is GONE only leaves.

        Return the jobs in batches that the tables had.
        """
        jobs, had = {group: list(newer.values()) for group, newer in changed.items()}, set()
        for row in self._reads.rows_with(dict(changed)):
            newer = changed.get(row.group_id, {})
            older = unpack(row)
            others = [job for job in older if job.id not in newer]
            if row.batch:
                had |= {(job.group, job.id) for job in older}
            if len(others) < row.count:
                self.delete(row)
                jobs[row.group_id] += others
        for some in jobs.values():
            self.insert(some)
        return had

    def update_keys(self, jobs: Collection[Job]) -> None:
        """For jobs with keys that have changed. Each may only be given once before `write`."""
        names = [key_name(job.queue, job.key) for job in jobs]
        for group in {job.group for job in jobs}:
            self.totals_of(group)  # even if they stay the same, since the engine has only a guess
        stored = {(entry.name, entry.group): entry for entry in self._reads.key_rows(set(names))}
        for name, job in sorted(zip(names, jobs, strict=True), key=lambda it: newness(it[1].id)):
            old = self._keys.get((name, job.group), stored.get((name, job.group)))
            if (new := next_entry(name, old, job)) != old:
                self.set_key(name, job.group, new, is_new=not old)

    def update_paces(self, paces: dict[tuple[int, bytes], float]) -> None:
        entries = [KeyRow(pace_name(name), id, b"", 0, at) for (id, name), at in paces.items()]
        stored = {(it.name, it.group) for it in self._reads.key_rows({it.name for it in entries})}
        for it in entries:
            self.set_key(it.name, it.group, it, is_new=(it.name, it.group) not in stored)

    def set_key(self, name: bytes, group: int, entry: KeyRow | None, is_new: bool) -> None:
        self._keys[name, group], totals = entry, self.totals_of(group)
        totals.keys += is_new - (entry is None)
        totals.oldest = min(totals.oldest, (entry and entry.ended_at) or math.inf)

    def count(self, row: JobRow | Summary, sign: int) -> Totals:
        totals = self.totals_of(row.group_id)
        if state_of(row.lane) != DAMAGED:
            count, size = totals.lanes.pop(row.lane, (0, 0))
            if (count := count + sign * row.count) > 0:
                totals.lanes[row.lane] = count, max(0, size + sign * row.size)
        has_batch = row.batch and isinstance(row.batch, bytes)  # damage can change its type
        if has_batch and not row.is_extra and row.lane <= DEAD_LANE:
            self.tallies[row.batch].count(state_of(row.lane), sign * row.count)
        return totals

    def count_ended_batches(self, change: int) -> Totals:
        return self.count(
            Summary(0, ORPHANS, DONE_LANE, 0, change, change * TALLY_BYTES, 0, b"", 0), 1
        )

    def write(self) -> None:
        """Deletions come first, since the rest may need their room."""
        database = self.database
        sql.with_list(database, "DELETE FROM jobs WHERE id IN ({})", self._deleted)
        used = {row.body for row in self._inserted}
        unused = self.bodies - used - self._spared - {0}
        sql.with_list(database, DELETE_UNUSED_BODIES.format("id IN ({})"), unused)
        gone: dict[int, list[bytes]] = {}
        for (name, group), entry in self._keys.items():
            if entry is None:
                gone.setdefault(group, []).append(name)
        for group, names in gone.items():
            statement = f"DELETE FROM keys WHERE group_id + 0 = {group} AND name IN ({{}})"
            sql.with_list(database, statement, names)
        sql.with_list(database, "DELETE FROM schedules WHERE id IN ({})", self.unscheduled)
        sql.put(database, JOBS, self._inserted)
        for table, rows in self._others:
            sql.put(database, table, map(seal, rows))
        entries = sorted(map(structs.astuple, filter(None, self._keys.values())))
        sql.put(database, KEYS, map(seal, entries))
        self._write_tallies()
        totals = ((id, self.totals[id]) for id in self._unwritten)
        sql.put(
            database, TOTALS, (seal((id, encode(t.lanes), t.keys, t.oldest)) for id, t in totals)
        )
        self._deleted, self._inserted, self._others, self._keys = [], [], [], {}
        self.bodies, self.unscheduled, self._unwritten = set(), set(), set()

    def _write_tallies(self) -> None:
        changes = {name: it for name, it in self.tallies.items() if it != Tally()}
        self.batches |= changes.keys()
        self.tallies.clear()
        self.add_tallies({tally_name(name): it for name, it in changes.items()})

    def add_tallies(self, changes: dict[bytes, Tally]) -> None:
        """They are by the hashes of their names, and are written at once."""
        stored, rows = self._reads.tally_rows(changes), []
        for name, change in sorted(changes.items()):
            old = stored.get(name)
            change.changed_at = max(change.changed_at, self._now)
            new = (old or Tally()) + change
            totals = self.count_ended_batches(new.has_ended() - bool(old and old.has_ended()))
            totals.oldest = min(totals.oldest, new.changed_at if new.has_ended() else math.inf)
            rows.append(seal((name, *structs.astuple(new))))
        sql.put(self.database, TALLIES, rows)
