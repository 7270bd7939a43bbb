"""All that a store holds, read out of one format or place and written into another."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, count, groupby, islice
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from msgspec import structs

from router.store import sql
from router.store.database import Database
from router.store.log import Log
from router.store.reads import Reads
from router.store.records import (
    DAMAGED,
    DEAD,
    JOB_BYTES,
    ORPHANS,
    PLAIN_LETTERS,
    RETURNED,
    Changes,
    GroupRow,
    Job,
    KeyRow,
    ReceiptRow,
    ScheduleRow,
    Tally,
    Totals,
    counted,
    pace_name,
    state_of,
    tally_name,
)
from router.store.rows import BLOCK, JobRow, Row, encode, is_sealed, mend, unpack
from router.store.schema import (
    DAMAGED_LANE,
    GROUPS,
    JOBS,
    KEYS,
    LOG,
    RECEIPTS,
    SCHEDULES,
    TALLIES,
    TOTALS,
    Table,
)
from router.store.tables import DELETE_UNUSED_BODIES, Edit, read_totals
from router.wire.errors import BadValue
from router.wire.names import check_name, check_pattern
from router.wire.policy import Policy

PAGE_ROWS, PAGE_BYTES = 1_024, 8 * 2**20  # that are in memory at once


class Source(Protocol):
    def rows(self, table: Table) -> Iterator[Row]:
        """All of them, sound or not."""


class Tables:
    """A database as a Source. No statement takes long, so a standby sees that we are alive."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def rows(self, table: Table) -> Iterator[Row]:
        return chain.from_iterable(self.pages(table))

    def pages(self, table: Table) -> Iterator[list[Row]]:
        key, marks = table.key, ", ".join("?" * len(table.key.split()))
        large = next((name for name in ("payloads", "packed") if name in table.types), None)
        size = f"coalesce(length({large}), 0)" if large else "0"
        after = f"FROM {table.name} WHERE ({key}) > ({marks})"
        outline = f"SELECT {size} {after} ORDER BY {key} LIMIT {PAGE_ROWS}"
        page = f"SELECT {table.columns} {after} ORDER BY {key} LIMIT ?"
        places = [list(table.types).index(name) for name in key.split(", ")]
        last: Row = (-math.inf,) if key == "id" else (b"", 0)[: len(places)]
        while True:
            with self._database.reading():
                wanted, room = PAGE_ROWS, PAGE_BYTES
                if large:
                    sizes = list(self._database.execute(outline, last))
                    wanted = 1 + sum((room := room - size) > 0 for (size,) in sizes)
                rows: list[Row] = list(self._database.execute(page, (*last, wanted)))
            if not rows:
                return
            last = [rows[-1][place] for place in places]
            yield rows


@dataclass
class Dump:
    """In today's terms, whatever the format. The iterators read as they go."""

    groups: dict[int, GroupRow]  # the sound ones
    damaged_groups: list[Row]  # each begins with what should be an id, a pattern and a name
    expected: int  # jobs and dead letters, by the totals. It is right once `jobs` has been read
    next_number: int
    last_commit: int
    receipts: list[ReceiptRow]
    schedules: list[ScheduleRow] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # other damage, which no total shows
    bodies: list[tuple[int, bytes]] = field(default_factory=list)  # beside those in their table
    keys: Iterable[KeyRow] = ()
    tallies: Iterable[dict[bytes, Tally]] = ()  # what the jobs do not show. They are read last
    jobs: Iterable[Job] = ()  # the sound ones. Their bodies have not been checked
    has_its_key: Callable[[Job], bool] = bool  # whether an entry is to be made from the job


def read_dump(source: Source) -> Dump:
    """Of a store in today's format."""
    log, faults = Log.read(source.rows(LOG))
    logged = log.changes
    rows = [row for row in source.rows(GROUPS) if row[0] not in logged.groups]
    groups = {row[0]: GroupRow(*row[:-1]) for row in rows if is_sealed(row)} | logged.groups
    receipts = {row[0]: ReceiptRow(*row[:-1]) for row in source.rows(RECEIPTS) if is_sealed(row)}
    schedules = read_schedules(source, SCHEDULES, faults) | logged.schedules
    damaged = [row for row in rows if not is_sealed(row)]
    dump = Dump(groups, damaged, 0, logged.next_number, log.last_id, [], faults=faults)
    dump.receipts = list((receipts | logged.receipts).values())
    dump.schedules = [row for row in schedules.values() if row.id not in logged.unscheduled]
    # The entries of unfinished jobs are made from those, so a job that is lost frees its key.
    entries = (KeyRow(*row[:-1]) for row in source.rows(KEYS) if is_sealed(row))
    paces = {(pace_name(name), id): at for (id, name), at in logged.paces.items()}
    dump.keys = chain(
        (entry for entry in entries if entry.ended_at and (entry.name, entry.group) not in paces),
        (KeyRow(*pace, b"", 0, at) for pace, at in paces.items()),
    )
    had = set[tuple[int, bytes]]()  # in the tables, of the jobs that the log has
    dump.has_its_key = lambda job: job.state < DEAD or job.id in logged.jobs.get(job.group, ())

    def is_counted(group: int, state: int) -> bool:
        return state == DEAD or (state < DEAD and not (group in groups and groups[group].deleted))

    def read_jobs() -> Iterator[Job]:
        for row in map(JobRow._make, source.rows(JOBS)):
            if mended := mend(row):
                for job in unpack(mended):
                    if job.id in logged.jobs.get(job.group, ()):
                        dump.expected -= is_counted(job.group, job.state)
                        had.add((job.group, job.id))
                    else:
                        yield job
            if row.lane == DAMAGED_LANE and not is_sealed(row) and row.count in range(BLOCK + 1):
                dump.expected += row.count  # it has been set aside, and so has left the totals
        for job in chain.from_iterable(jobs.values() for jobs in logged.jobs.values()):
            dump.expected += is_counted(job.group, job.state)
            yield job

    def read_tallies() -> Iterator[dict[bytes, Tally]]:
        rows = filter(is_sealed, source.rows(TALLIES))
        while page := list(islice(rows, PAGE_ROWS)):
            yield {it[0]: structs.replace(Tally(*it[1:-1]), unfinished=0, dead=0) for it in page}
        changes = {tally_name(name): Tally() for name in log.batches}
        for name, jobs in log.batches.items():
            for job, is_new in counted(jobs.values(), logged.joined):
                changes[tally_name(name)].note(job, is_new, (job.group, job.id) in had)
        yield changes

    for row in filter(is_sealed, source.rows(TOTALS)):
        for lane, (jobs, _) in read_totals(row).lanes.items():
            dump.expected += jobs * is_counted(row[0], state_of(lane))
    dump.jobs, dump.tallies = read_jobs(), read_tallies()
    return dump


def read_schedules(source: Source, table: Table, faults: list[str]) -> dict[int, ScheduleRow]:
    rows = list(source.rows(table))
    faults += [f"the schedule in row {row[0]} was damaged" for row in rows if not is_sealed(row)]
    return {row[0]: ScheduleRow(*row[:-1]) for row in rows if is_sealed(row)}


class Written(NamedTuple):
    groups: int
    jobs: int
    lost: int  # that the totals had counted, and that were damaged or missing
    rebuilt: list[tuple[GroupRow, int]]  # those whose own rows were damaged, with their jobs


def write_dump(
    dump: Dump, database: Database, checks_bodies: bool, progress: Callable[[int], object]
) -> Written:
    """Fill tables that are empty, but for the bodies. The totals are counted afresh."""
    reads, totals = Reads(database), {PLAIN_LETTERS: Totals(), ORPHANS: Totals()}
    edit, written, next_number = Edit(database, reads, totals, count(1)), 0, dump.next_number
    rebuilt = {row[0]: _rebuild(*row[:3]) for row in dump.damaged_groups if row[0] > ORPHANS}
    groups = {id: row for id, row in dump.groups.items() if not row.deleted} | rebuilt
    for id in groups:
        edit.add_group(id)
    entries = (entry for entry in dump.keys if entry.group in groups)
    while some := list(islice(entries, PAGE_ROWS)):
        for entry in some:
            edit.set_key(entry.name, entry.group, entry, is_new=True)
        edit.write()
    for page in _pages(dump.jobs):
        dump.expected += sum(job.state == DAMAGED for job in page) * checks_bodies
        if checks_bodies:
            page = _with_sound_bodies(reads, page)
        for id, its in groupby(sorted(page, key=attrgetter("group")), attrgetter("group")):
            jobs = list(its)
            is_missing = id > ORPHANS and id not in groups and id not in dump.groups
            if is_missing and any(job.state < DEAD for job in jobs):
                groups[id] = rebuilt[id] = _rebuild(id, b"", b"")
                edit.add_group(id)
            jobs = [job for job in jobs if id in groups or job.state == DEAD]
            edit.insert(jobs)
            if id in groups:
                edit.update_keys([job for job in jobs if job.key and dump.has_its_key(job)])
            written += sum(job.state <= DEAD for job in jobs)
            next_number = max([next_number, *(max(job.number, job.turn) + 1 for job in jobs)])
        edit.write()
        progress(written)
    for changes in dump.tallies:
        edit.add_tallies(changes)
    edit.put(GROUPS, map(structs.astuple, groups.values()))
    edit.put(RECEIPTS, map(structs.astuple, dump.receipts))
    edit.put(SCHEDULES, dump.schedules)
    edit.put(LOG, [(dump.last_commit + 1, 1, encode(Changes(next_number)))])
    edit.write()
    counts = {
        id: sum(n for lane, (n, _) in edit.totals[id].lanes.items() if state_of(lane) < DEAD)
        for id in rebuilt
    }
    saved = [(rebuilt[id], jobs) for id, jobs in counts.items()]
    return Written(len(groups), written, max(0, dump.expected - written), saved)


def _pages(jobs: Iterable[Job]) -> Iterator[list[Job]]:
    page, size = list[Job](), 0
    for job in jobs:
        page.append(job)
        size += 2 * JOB_BYTES + (job.body.length if job.body else len(job.message))
        if size >= PAGE_BYTES:
            yield page
            page, size = [], 0
    yield page


def _with_sound_bodies(reads: Reads, jobs: list[Job]) -> list[Job]:
    """A job that had been set aside gets another chance."""
    for start in range(0, len(jobs), BLOCK):
        reads.read_bodies(jobs[start : start + BLOCK])
    sound = [job for job in jobs if job.message or not job.body]
    for job in sound:
        job.message = b"" if job.body else job.message
        if job.state == DAMAGED:
            job.state = DEAD if job.origin else RETURNED
    return sound


def delete_unused_bodies(database: Database) -> None:
    after: int | None = -1
    while after is not None:
        last = sql.value(
            database, "SELECT id FROM bodies WHERE id > ? ORDER BY id LIMIT 1 OFFSET 9999", after
        )
        statement = DELETE_UNUSED_BODIES.format("id > ? AND id <= ?")
        database.execute(statement, (after, last or 2**63 - 1))
        after = last


def _rebuild(id: int, pattern: Any, name: Any) -> GroupRow:
    """Either name may be damaged, and so equal to another group's. The id keeps them apart."""
    group = GroupRow(id, b"rescued", b"rescued-%d" % id, keep=Policy(0).keep, paused=1)
    with suppress(BadValue, TypeError, AttributeError):
        group.pattern = check_pattern(pattern)
        group.name = check_name(b"%s-%s" % (name, group.name), "group name")
    return group
