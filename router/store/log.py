"""The commits that the tables do not have yet.

A commit appends one row to the table `log`. Memory keeps what those rows add up to, so only a start
reads them, and a query can lay them over the tables.
"""

from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter
from typing import Self

from msgspec import msgpack

from router.store.records import Changes, Job, newness
from router.store.rows import Row, encode, is_sealed, seal

# Between two folds, so that one is brief, and fits in the room that is kept for a full disk.
MAX_JOBS, MAX_BYTES = 4_096, 2 * 2**20
MAX_BODY_BYTES = 4 * 2**20  # since only a fold deletes those whose jobs have ended

decode = msgpack.Decoder(Changes).decode
_KEY = attrgetter("key")


class Log:
    def __init__(self, last_id: int = 0) -> None:
        self.first_id = self.last_id = last_id  # of its rows. Ids rise with every commit
        self._jobs = self._bytes = self.body_bytes = 0
        self._sum = Changes()
        self._unread: list[bytes] = []  # a commit is not unpacked while its publishers wait
        self._keyed: dict[tuple[bytes, bytes], dict[int, Job]] = defaultdict(dict)

    @classmethod
    def read(cls, rows: Iterable[Row]) -> tuple[Self, list[str]]:
        """With what is damaged."""
        log, faults, expected = cls(), list[str](), None
        for row in sorted(rows, key=lambda row: row[0]):
            id, is_first = row[:2]
            if not (is_sealed(row) and (id == expected if expected else is_first)):
                faults.append(f"row {expected or id} of its table `log` is missing or damaged")
            if is_sealed(row):
                log.add(row, 0)
            log.first_id, expected = log.first_id or id, id + 1
        return log, faults

    def next_row(self, changes: bytes) -> Row:
        return seal((self.last_id + 1, int(not self.last_id), changes))

    def add(self, row: Row, jobs: int) -> None:
        """It has been committed."""
        self.last_id = row[0]
        self._unread.append(row[2])
        self._jobs += jobs
        self._bytes += len(row[2])

    def starting_over(self, rest: Changes) -> tuple["Log", Row]:
        """The log that follows a fold, and its first row."""
        log, row = Log(self.last_id), seal((self.last_id or 1, 1, encode(rest)))
        log.add(row, sum(map(len, rest.jobs.values())))
        return log, row

    def is_full(self) -> bool:
        return (
            self._jobs >= MAX_JOBS or self._bytes >= MAX_BYTES or self.body_bytes >= MAX_BODY_BYTES
        )

    def is_empty(self) -> bool:
        changes = self.changes
        return self.first_id == self.last_id and not any(
            (changes.jobs, changes.groups, changes.receipts, changes.schedules)
        )

    @property
    def changes(self) -> Changes:
        """What all its commits add up to, with the published jobs among the others."""
        for packed in self._unread:
            self._merge(decode(packed))
        self._unread.clear()
        return self._sum

    def with_key(self, queue: bytes, key: bytes) -> dict[int, Job]:
        """By group, the newest such job that it has."""
        return self._keyed.get((queue, key), {}) if self.changes.jobs else {}

    def _merge(self, new: Changes) -> None:
        total = self._sum
        total.next_number, total.is_clean = new.next_number, new.is_clean
        for group, jobs in (*new.jobs.items(), *new.published.items()):
            total.jobs.setdefault(group, {}).update(jobs)
            for job in filter(_KEY, jobs.values()):
                holders = self._keyed[job.queue, job.key]
                if newness(job.id) >= newness(holders.get(group, job).id):
                    holders[group] = job
        total.groups |= new.groups
        total.unscheduled |= new.unscheduled
        total.bodies |= new.bodies
        total.receipts |= new.receipts
        total.schedules |= new.schedules
