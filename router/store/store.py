"""The store as the server sees it: load it once, and then run one transaction at a time.

A commit appends to the log. A fold brings the tables up to date, and empties the log. A start does
the same, so recovery is the code that runs all day.
"""

import heapq
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, TypeVar

from msgspec import structs

from router.store import scans, sql, tidying
from router.store.database import Blocked, Damaged, Database, DiskFull, Mark, StoreError
from router.store.folding import bodies_of, endings, plan_fold, rest_of
from router.store.log import Log
from router.store.migrations import migrate
from router.store.reads import BAD_INDEX, Reads, Scan
from router.store.records import (
    FINISHED,
    LENT,
    ORPHANS,
    PLAIN_LETTERS,
    START,
    Changes,
    Contents,
    GroupRow,
    Job,
    Kept,
    Outcome,
    ReceiptRow,
    ScheduleRow,
    Totals,
    Transaction,
    lane_of,
)
from router.store.rows import Row, encode, is_sealed
from router.store.schema import BODIES, GROUPS, LOG, RECEIPTS, SCHEDULES, TOTALS, Table
from router.store.tables import Edit, read_totals
from router.store.tidying import Scrub, set_aside
from router.units import plural

COMMIT_BYTES = 32 * 1024  # about what a commit writes beside its jobs
MEASURE_BYTES = 2**20  # the disk is asked for its free space after this much has been written
BATCH_SECONDS = 86_400  # for which one that has ended is remembered
TIDIED_GROUPS = 16  # in one step
MAX_ROW_ID = 2**63 - 2**48  # a start takes a higher one for damage
LOST_COMMITS = "its last commits were lost, so Accepted jobs may be gone and acked ones may repeat"

_APPEND = "INSERT INTO log VALUES (?, ?, ?, ?)"
_ANY_WRITE = "UPDATE store SET beats = beats + 1"  # a commit that changes nothing syncs nothing

T = TypeVar("T")


class Store:
    """Any method may raise StoreError, after which it is not to be used."""

    def __init__(self, database: Database) -> None:
        self.location = database.location
        self._database, self.reads = database, Reads(database)
        self._groups: dict[int, GroupRow] = {}  # as the tables have them
        self._totals: dict[int, Totals] = {}
        self._outcome = Outcome()  # of the transaction that is running
        self._must_fold = False  # the last try failed, so nothing more may go into the log
        self._is_synced, self._now = True, 0.0
        self._id = self._disk_free = self._unmeasured = self._history = 0

    @property
    def lease_until(self) -> float:
        return self._database.lease_until

    def load(self, say: Callable[[str], object] = lambda _: None) -> Contents:
        """Migrate it if need be, and `say` how that is going.

        It commits a write too, so that a store that cannot be written fails the start.
        """
        database, outcome = self._database, Outcome(damage=migrate(self._database, say))
        self._outcome, self._scrub = outcome, Scrub(database)
        with database.reading():
            self._read_tables()
        log = self.reads.log
        if Mark(self._id, log.last_id).is_behind(database.read_mark()):
            outcome.damage = LOST_COMMITS
        contents = Contents(self._id, log.changes.next_number, log.changes.is_clean)
        with suppress(Blocked):  # start even on a full disk, which only Acks and purges free
            self._mending(self._fold)
            self._mending(self._check)
        try:
            changes = Changes(contents.next_number)
            self._append(Transaction(changes, encode(changes), sync=True))
        except Blocked:
            contents.is_clean = False
        self._mending(self._read_contents, contents)
        contents.disk_free = self._disk_free = database.disk_free()
        contents.damage, contents.lost = outcome.damage, outcome.lost
        return contents

    def run(self, transaction: Transaction) -> Outcome:
        outcome, began = Outcome(), time.perf_counter()
        self._outcome, self._now = outcome, transaction.now
        try:
            if self._must_fold or self.reads.log.is_full():
                self._mending(self._fold, transaction)
            self._append(transaction)
        except Blocked as error:
            outcome.kept, outcome.error = Kept.NOTHING, str(error)
            if isinstance(error, DiskFull):
                with suppress(Blocked):
                    self._mending(self._commit_what_fits, transaction)
        else:
            outcome.commit_seconds = time.perf_counter() - began if transaction.sync else None
        if transaction.tidy:
            self._mending(self._tidy, transaction)
        if transaction.queries:
            outcome.results = self._mending(self._answer, transaction)
        if self.reads.damaged:
            with suppress(Blocked):
                self._mending(self._set_aside)
                self._mending(self._fold)
        outcome.damage, self.reads.fault = outcome.damage or self.reads.fault, ""
        if outcome.error or transaction.tidy or self._unmeasured >= MEASURE_BYTES:
            self._disk_free, self._unmeasured = self._database.disk_free(), 0
        outcome.disk_free, outcome.history = self._disk_free, self._history
        return outcome

    def interrupt(self) -> None:
        self._database.interrupt()

    def close(self) -> None:
        with suppress(Blocked, StoreError):  # the next start would fold it
            if self.reads.log.last_id > self.reads.log.first_id:
                self._fold()
        self.reads.log = Log()
        self._database.close()

    def _mending(self, action: Callable[..., T], *arguments: Any) -> T:
        """If it meets damage that is only in the indexes, rebuild those and do it again."""
        try:
            return action(*arguments)
        except Damaged:
            if not self._database.rebuild_indexes():
                raise
        self._outcome.damage = f"{BAD_INDEX}, so the indexes were rebuilt"
        return action(*arguments)

    # Starting.

    def _read_tables(self) -> None:
        database = self._database
        self._id = sql.value(database, "SELECT id FROM store")
        if (last := sql.value(database, "SELECT max(id) FROM jobs") or 0) > MAX_ROW_ID:
            raise Damaged(f"row {last} of its table `jobs` leaves no id for new rows")
        self._row_ids = count(1 + last)
        self._groups = {row[0]: GroupRow(*row) for row in self._all_of(GROUPS)}
        self._totals = {id: Totals() for id in (PLAIN_LETTERS, ORPHANS, *self._groups)}
        self._totals |= {row[0]: read_totals(row) for row in self._all_of(TOTALS)}
        self._history = sum(each.history for each in self._totals.values())
        log, faults = Log.read(database.execute(f"SELECT {LOG.columns} FROM log"))
        if faults or (self._groups and not log.last_id):
            raise Damaged(faults[0] if faults else "its table `log` is empty")
        self.reads.log = log

    def _read_contents(self, contents: Contents) -> None:
        """The disk may have had no room for the fold, so it lays the log over the tables."""
        with self._database.reading():
            logged, edit = self.reads.log.changes, self._new_edit()
            groups = self._groups | logged.groups
            plan_fold(edit, logged, groups)
            contents.groups = [structs.replace(row) for row in groups.values() if not row.deleted]
            contents.totals = self._totals | edit.totals
            for id, totals in contents.totals.items():
                contents.loans += self._loans(id) if lane_of(LENT) in totals.lanes else ()
            contents.next_expiry = scans.next_expiry(self.reads, 0)
            # A damaged receipt is left out. At worst, its publish is stored twice.
            rows = self._database.execute(f"SELECT {RECEIPTS.columns} FROM receipts")
            receipts = {row[0]: ReceiptRow(*row[:-1]) for row in rows if is_sealed(row)}
            contents.receipts = list((receipts | logged.receipts).values())
            schedules = {row[0]: ScheduleRow(*row) for row in self._all_of(SCHEDULES)}
            schedules |= logged.schedules
            contents.schedules = [
                it for it in schedules.values() if it.id not in logged.unscheduled
            ]

    def _loans(self, group: int) -> Iterator[Job]:
        after, is_more = START, True
        while is_more:
            page = self.reads.scan(Scan(group, lane_of(LENT), after, 2**20), with_bodies=False)
            after, is_more = page.end, bool(page.unread)
            yield from page.jobs

    def _all_of(self, table: Table) -> list[Row]:
        """Without their checksums."""
        rows = list(self._database.execute(f"SELECT {table.columns} FROM {table.name}"))
        for row in rows:
            if not is_sealed(row):
                raise Damaged(f"row {row[0]} of its table `{table.name}` fails its checksum")
        return [row[:-1] for row in rows]

    # Writing.

    def _append(self, transaction: Transaction) -> None:
        database, log, sync = self._database, self.reads.log, transaction.sync
        if transaction.changes:
            row = log.next_row(transaction.packed)
            if transaction.bodies:
                with database.transaction(sync):
                    sql.put(database, BODIES, transaction.bodies)
                    database.execute(_APPEND, row)
                size = sum(len(body) for _, body in transaction.bodies)
                self._unmeasured, log.body_bytes = self._unmeasured + size, log.body_bytes + size
            else:
                database.commit(_APPEND, row, sync)
            log.add(row, transaction.changes)
            self._unmeasured += COMMIT_BYTES + len(row[2])
            self._outcome.is_folded = False
        elif sync and not self._is_synced:
            database.commit(_ANY_WRITE, (), sync)
        else:
            return
        self._is_synced = sync
        if sync:  # or a power cut could keep the mark, and rightly lose the commit
            database.write_mark(Mark(self._id, log.last_id))

    def _fold(self, transaction: Transaction | None = None) -> None:
        """Within a `transaction`, history is kept to its time and its limit as well."""
        self._must_fold, outcome, dropped = True, self._outcome, tidying.Forgotten()
        logged = self.reads.log.changes
        with self._folding(logged, sync=False) as edit:  # if it is lost, the log still has them
            if transaction:
                dropped = self._forget(edit, transaction)
        self._must_fold, outcome.is_folded = False, True
        self._count(dropped)

    @contextmanager
    def _folding(self, part: Changes, sync: bool, is_lean: bool = False) -> Iterator[Edit]:
        """Move `part` from the log to the tables. If it `is_lean`, it leaves no history."""
        database, old = self._database, self.reads.log
        rest = rest_of(old.changes, part)
        log, row = old.starting_over(rest)
        with self._editing(sync, rest) as edit:
            database.execute("DELETE FROM log WHERE id >= ?", (old.first_id,))
            edit.bodies |= old.changes.bodies
            plan_fold(edit, part, self._groups | old.changes.groups | part.groups, is_lean)
            edit.write()
            database.execute(_APPEND, row)
            yield edit
        self.reads.log = log
        self._groups |= part.groups

    @contextmanager
    def _editing(self, sync: bool, logged: Changes) -> Iterator[Edit]:
        edit = self._new_edit(bodies_of(logged))
        with self._database.transaction(sync):
            yield edit
            edit.write()
        self._totals |= edit.totals
        self._outcome.totals |= edit.totals
        self._outcome.batches |= edit.batches
        self._history = sum(each.history for each in self._totals.values())

    def _new_edit(self, spared: set[int] | None = None) -> Edit:
        parts = self._database, self.reads, self._totals, self._row_ids
        return Edit(*parts, spared or set(), self._now)

    def _commit_what_fits(self, transaction: Transaction) -> None:
        """On a full disk: what frees room goes straight to the tables, a little at a time."""
        new = transaction.changes or Changes()
        logged, outcome = self.reads.log.changes, self._outcome
        groups = self._groups | logged.groups | new.groups
        for part in endings(logged, new, groups):
            with self._folding(part, transaction.sync, is_lean=True):
                pass
            for id, jobs in part.jobs.items():
                if id in groups and groups[id].keep and not groups[id].deleted:
                    history = [job for job in jobs.values() if job.state in FINISHED]
                    self._count(
                        tidying.Forgotten(len(history), sum(bool(j.result) for j in history))
                    )
        outcome.kept = Kept.ENDINGS
        settings = {id: row for id, row in new.groups.items() if not row.deleted}
        if settings or new.paces:
            part = Changes(new.next_number, groups=settings, paces=new.paces)
            with self._folding(part, transaction.sync):
                pass
        outcome.kept = Kept.SETTINGS

    def _count(self, dropped: tidying.Forgotten) -> None:
        self._outcome.history_dropped += dropped.jobs
        self._outcome.results_dropped += dropped.results
        self._outcome.is_untidy |= dropped.is_more

    # The rest of a transaction.

    def _answer(self, transaction: Transaction) -> list[Any]:
        with self._database.reading():
            results, limit = [], self.reads.bytes_read + transaction.read_limit
            for query in transaction.queries:
                results.append(query(self.reads))
                if self.reads.bytes_read >= limit:
                    break
        return results

    def _tidy(self, transaction: Transaction) -> None:
        """Each step may fail for lack of room, and the next may make some."""
        outcome = self._outcome
        with suppress(Blocked):
            if not (outcome.error or self.reads.log.is_empty()):
                self._fold(transaction)
        with suppress(Blocked):
            is_due = self._history > transaction.history_limit or self._overdue(transaction.now)
            if is_due and not outcome.is_folded:
                with self._editing(False, self.reads.log.changes) as edit:
                    dropped = self._forget(edit, transaction)
                self._count(dropped)
        with suppress(Blocked):
            self._sweep()
        with suppress(Blocked):
            self._check()
            outcome.is_untidy |= self._database.shrink() | self._scrub.is_first_round

    def _overdue(self, now: float) -> list[GroupRow]:
        """The groups whose history is furthest past its time."""
        groups = self._groups | {ORPHANS: GroupRow(ORPHANS, b"", b"", keep=BATCH_SECONDS)}
        ends = ((self._totals[id].oldest + row.keep, id) for id, row in groups.items())
        first = heapq.nsmallest(TIDIED_GROUPS, (each for each in ends if each[0] <= now))
        return [groups[id] for _, id in first]

    def _forget(self, edit: Edit, transaction: Transaction) -> tidying.Forgotten:
        groups, logged = self._overdue(transaction.now), self.reads.log.changes.groups
        is_more = [tidying.expire(edit, logged.get(it.id, it), transaction.now) for it in groups]
        self._outcome.is_untidy |= any(is_more) or len(groups) == TIDIED_GROUPS
        edit.write()
        return tidying.evict(edit, transaction.history_limit)

    def _sweep(self) -> None:
        """A step through the deleted groups. All at once could hold up commits for long."""
        swept = []
        if deleted := [id for id, row in self._groups.items() if row.deleted]:
            with self._editing(False, self.reads.log.changes) as edit:
                swept = tidying.sweep(edit, deleted[: 8 * TIDIED_GROUPS])
        for id in swept:
            del self._groups[id], self._totals[id]
        self._outcome.is_untidy |= len(swept) < len(deleted)

    def _check(self) -> None:
        with self._database.reading():
            self.reads.damaged.update(self._scrub.check_jobs())
            self._outcome.damage = self._scrub.check_keys() or self._outcome.damage
        if self.reads.damaged:
            self._set_aside()

    def _set_aside(self) -> None:
        ids, outcome = self.reads.damaged, self._outcome
        self.reads.damaged = set()
        outcome.damage = f"row {min(ids, default=0)} of its table `jobs` fails its checksum"
        with self._editing(False, self.reads.log.changes) as edit:
            lost = set_aside(edit, ids)
        outcome.lost += (jobs := sum(row.count for row in lost))
        if lost and (group := self._groups.get(lost[0].group_id)):
            whose = f"of group {group.name.decode()} on {group.pattern.decode()}"
            outcome.damage = f"{plural(jobs, 'job')} {whose} failed a checksum, in row {lost[0].id}"
