"""Letting each partition's next jobs into their group's line.

A job with a partition is stored behind the line. Memory has the partitions that have moved lately,
each with its next jobs and a count of those in the line. Any other is read when it gains or loses a
job, and after a start they all are.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from itertools import groupby, islice
from operator import attrgetter
from typing import Protocol

from router.core.queues.groups.journal import Journal
from router.core.queues.groups.lane import Lane, ReadAhead
from router.core.queues.groups.limits import Paces
from router.core.queues.member import Member
from router.core.scheduler import Verb, run
from router.core.trim import trim
from router.store.reads import Scan
from router.store.records import ADMITTED, BEHIND, START, Job, Position, State, lane_of

AT_ONCE = 256
MAX_WANTED = 16_384  # beyond which it forgets which they are, and goes through them all
PARTITION_BYTES = 2_048  # what one counts for in memory, beside its jobs

_PARTITION = attrgetter("partition")


class Mover(Protocol):
    id: int
    counts: list[int]
    changed: dict[bytes, Job]
    sought: Counter[int]
    holders: dict[int, Member]
    paces: Paces

    def move(self, job: Job, state: State) -> None: ...


class Partition(Lane):
    __slots__ = ("_forget", "in_line", "next_up")

    def __init__(self, read_ahead: ReadAhead, in_line: int, forget: Callable[[], object]) -> None:
        super().__init__(lane_of(BEHIND), read_ahead)
        self.in_line, self._forget = in_line, forget
        self.next_up = 0  # the number of a job in the line that has yet to start

    def evict(self) -> None:
        self._read_ahead.shrink(self, self.size)
        self._forget()


class Partitions:
    def __init__(self, journal: Journal, read_ahead: ReadAhead, backlog: Mover) -> None:
        self._journal, self._read_ahead, self._backlog = journal, read_ahead, backlog
        self.limit = 1  # of each one's jobs in the line
        self.known: dict[bytes, Partition] = {}
        self.lingering: Counter[bytes] = Counter()  # jobs that are done, and are still held
        self._touched: dict[bytes, None] = {}  # that may be able to move up
        self._wanted: dict[bytes, None] = {}  # that have to be read first
        self._walked_to: bytes | None = None  # while it is going through them all
        self._walks_again = self._is_reading = False

    def add(self, jobs: list[Job]) -> None:
        """They have just been committed, behind the line."""
        for name, its in groupby(jobs, _PARTITION):
            if partition := self.known.get(name):
                partition.add(list(its), 0, may_keep=True)
            self.touch(name)

    def remove(self, job: Job) -> None:
        if partition := self.known.get(job.partition):
            partition.remove(job)
            self.touch(job.partition)

    def count(self, job: Job, change: int) -> None:
        """It has joined the line, or has left it."""
        if partition := self.known.get(job.partition):
            partition.in_line += change
            if change > 0 and not job.started_at:
                partition.next_up = job.number
        if change < 0:
            self.note_start(job)

    def note_start(self, job: Job) -> None:
        """Under a rate, jobs join the line one by one, so that they start in order."""
        if (partition := self.known.get(job.partition)) and partition.next_up == job.number:
            partition.next_up = 0
        self.touch(job.partition)

    def count_lingering(self, name: bytes, change: int) -> None:
        self.lingering[name] += change
        if not self.lingering[name]:
            del self.lingering[name]
        self.touch(name)

    def touch(self, name: bytes) -> None:
        self._touched[name] = None
        self._journal.scheduler.defer(self._move_up)

    def start_over(self) -> None:
        for partition in list(self.known.values()):
            partition.evict()
        self._walk()

    def _move_up(self) -> None:
        for name in list(islice(self._touched, AT_ONCE)):
            del self._touched[name]
            if self._backlog.counts[BEHIND]:
                self._admit(name)
        trim(self._touched)
        if self._touched:
            self._journal.scheduler.defer(self._move_up)

    def _admit(self, name: bytes) -> None:
        if (partition := self.known.get(name)) is None:
            return self._want(name)
        limit, is_paced = self.limit - self.lingering.get(name, 0), self._backlog.paces.interval
        while partition.in_line < limit and not (is_paced and partition.next_up):
            if not partition.head:
                return self._want(name) if partition.unread else None
            job = partition.head[0]
            if job.number in self._backlog.sought:  # it may yet stay, and would then go first
                break
            partition.take([job])
            self._backlog.move(job, ADMITTED)
        return None

    def _want(self, name: bytes) -> None:
        if len(self._wanted) >= MAX_WANTED:
            if partition := self.known.get(name):  # the walk passes over those that are known
                partition.evict()
            return self._walk()
        self._wanted[name] = None
        return self._start_reading()

    def _walk(self) -> None:
        self._walks_again = self._walked_to is not None
        self._walked_to = self._walked_to or b""
        self._start_reading()

    def _start_reading(self) -> None:
        if not self._is_reading:
            self._is_reading = True
            self._journal.scheduler.defer(lambda: run(self._read_all()))

    def _read_all(self) -> Verb[None]:
        id = self._backlog.id
        while self._backlog.counts[BEHIND] and (self._wanted or self._walked_to is not None):
            if (after := self._walked_to) is not None and len(self._wanted) < AT_ONCE:
                names = yield from self._journal.ask(
                    lambda reads: reads.partitions_after(id, after)
                )
                self._wanted |= dict.fromkeys(name for name in names if name not in self.known)
                self._walked_to = names[-1] if names else b"" if self._walks_again else None
                self._walks_again &= bool(names)
            if self._wanted:
                yield from self._read(list(islice(self._wanted, max(1, AT_ONCE // self.limit))))
        self._wanted, self._walked_to, self._is_reading = {}, None, False

    def _read(self, names: list[bytes]) -> Verb[None]:
        journal, backlog, size = self._journal, self._backlog, self._read_ahead.share()
        scans = [
            Scan(backlog.id, lane_of(BEHIND), self._cursor(name), size, partition=name)
            for name in names
        ]
        found = yield from journal.ask(lambda reads: reads.partitions(backlog.id, scans))
        changed = defaultdict(list)
        for job in filter(_PARTITION, backlog.changed.values()):
            changed[job.partition].append(job)
        for scan, (in_line, page) in zip(scans, found, strict=True):
            if not backlog.counts[BEHIND]:  # as when its group has been deleted
                return
            if self._cursor(name := scan.partition) != scan.after and scan.after != START:
                continue
            del self._wanted[name]
            if old := self.known.get(name):
                old.evict()
            in_line = [job for job in in_line if job.id not in backlog.changed]
            in_line += [job for job in changed[name] if job.state < BEHIND]
            partition = Partition(self._read_ahead, len(in_line), partial(self._forget, name))
            self.known[name] = partition
            for job in in_line:
                if not (job.started_at or job.number in backlog.holders):
                    partition.next_up = job.number
            self._read_ahead.grow(partition, PARTITION_BYTES)
            partition.load([job for job in page.jobs if job.id not in backlog.changed], page)
            self._admit(name)

    def _cursor(self, name: bytes) -> Position:
        partition = self.known.get(name)
        return partition.cursor if partition and not partition.head else START

    def _forget(self, name: bytes) -> None:
        del self.known[name]
        trim(self.known)
