"""The commits that the tables do not have yet.

A commit appends one row to the table `log`. Memory keeps what those rows add up to, so only a start
reads them, and a query can lay them over the tables.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Self

from msgspec import msgpack, structs

from router.store.records import Changes, Job, newness
from router.store.rows import Row, encode, is_sealed, seal

# Between two folds, so that one is brief, and fits in the room that is kept for a full disk.
MAX_JOBS, MAX_BYTES = 4_096, 2 * 2**20
MAX_BODY_BYTES = 4 * 2**20  # since only a fold deletes those whose jobs have ended

_decode = msgpack.Decoder(Changes).decode


class Log:
    def __init__(self, last_id: int = 0) -> None:
        self.first_id = self.last_id = last_id  # of its rows. Ids rise with every commit
        self._jobs = self._bytes = self.body_bytes = 0
        self.changes = Changes()  # of all its commits, with the published jobs among the others
        self._keyed: dict[tuple[bytes, bytes], dict[int, Job]] = defaultdict(dict)
        # By the name of a batch, and then by group and id: its jobs, and the steps after it.
        self.batches: dict[bytes, dict[tuple[int, bytes], Job]] = {}
        self.steps: dict[bytes, dict[tuple[int, bytes], Job]] = {}

    @classmethod
    def read(cls, rows: Iterable[Row]) -> tuple[Self, list[str]]:
        """With what is damaged."""
        log, faults, expected = cls(), list[str](), None
        for row in sorted(rows, key=lambda row: row[0]):
            id, is_first = row[:2]
            if not (is_sealed(row) and (id == expected if expected else is_first)):
                faults.append(f"row {expected or id} of its table `log` is missing or damaged")
            if is_sealed(row):
                log.add(row, _decode(row[2]))
            log.first_id, expected = log.first_id or id, id + 1
        return log, faults

    def next_row(self, packed: bytes) -> Row:
        return seal((self.last_id + 1, int(not self.last_id), packed))

    def add(self, row: Row, changes: Changes) -> None:
        """It has been committed."""
        self.last_id = row[0]
        self._bytes += len(row[2])
        self._merge(changes)

    def starting_over(self, rest: Changes) -> tuple["Log", Row]:
        """The log that follows a fold, and its first row."""
        jobs = {group: list(its.values()) for group, its in rest.jobs.items()}
        packed = encode(structs.replace(rest, jobs={}, published=jobs))  # which is the smaller way
        log, row = Log(self.last_id), seal((self.last_id or 1, 1, packed))
        log.add(row, rest)
        return log, row

    def is_full(self) -> bool:
        return (
            self._jobs >= MAX_JOBS or self._bytes >= MAX_BYTES or self.body_bytes >= MAX_BODY_BYTES
        )

    def is_empty(self) -> bool:
        changes = self.changes
        return self.first_id == self.last_id and not any(
            (changes.jobs, changes.groups, changes.receipts, changes.schedules, changes.paces)
        )

    def with_key(self, queue: bytes, key: bytes) -> dict[int, Job]:
        """By group, the newest such job that it has."""
        return self._keyed.get((queue, key), {})

    def _merge(self, new: Changes) -> None:
        total = self.changes
        total.next_number, total.is_clean = new.next_number, new.is_clean
        for group, jobs in new.jobs.items():
            self._put(group, jobs.values())
        for group, published in new.published.items():
            self._put(group, published)
        total.groups |= new.groups
        total.unscheduled |= new.unscheduled
        total.bodies |= new.bodies
        total.receipts |= new.receipts
        total.schedules |= new.schedules
        total.paces |= new.paces
        total.joined |= new.joined

    def _put(self, group: int, jobs: Collection[Job]) -> None:
        latest = self.changes.jobs.setdefault(group, {})
        self._jobs += len(jobs)
        for job in jobs:
            latest[job.id] = job
            if job.key:
                holders = self._keyed[job.queue, job.key]
                if group not in holders or newness(job.id) >= newness(holders[group].id):
                    holders[group] = job
            if job.batch:
                self.batches.setdefault(job.batch, {})[group, job.id] = job
            if job.after:
                self.steps.setdefault(job.after, {})[group, job.id] = job
