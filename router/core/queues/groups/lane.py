"""One ordered part of a backlog. The store has all of it, and memory its first few jobs too."""

from bisect import bisect_left, insort
from collections import OrderedDict
from operator import attrgetter

from router.store.reads import Page, Unread
from router.store.records import START, Job, position, state_of

_SIZE = attrgetter("size")


class ReadAhead:
    """The bound on all heads together. Past it, the one that was filled longest ago is dropped."""

    def __init__(self, limit: int, most_at_once: int) -> None:
        self.limit, self._most_at_once, self.used = limit, most_at_once, 0
        self.lanes: OrderedDict[Lane, None] = OrderedDict()

    def share(self) -> int:
        """The bytes to read at once. A head holds up to two reads, and all the heads should fit."""
        return min(self._most_at_once, self.limit // (2 * len(self.lanes) + 2))

    def has_room(self) -> bool:
        return self.used + self._most_at_once <= self.limit

    def grow(self, lane: "Lane", size: int) -> None:
        lanes = self.lanes
        lane.size += size
        self.used += size
        lanes[lane] = None
        lanes.move_to_end(lane)
        while self.used > self.limit and len(lanes) > 1:
            next(iter(lanes)).evict()

    def shrink(self, lane: "Lane", size: int) -> None:
        lane.size -= size
        self.used -= size
        if not lane.size:
            self.lanes.pop(lane, None)


class Lane:
    """Up to its cursor, each of its jobs is in the head or has been taken from there."""

    __slots__ = (
        "_read_ahead",
        "awaited",
        "cursor",
        "head",
        "id",
        "is_reading",
        "size",
        "state",
        "unread",
    )

    def __init__(self, id: int, read_ahead: ReadAhead) -> None:
        self.id, self.state, self._read_ahead = id, state_of(id), read_ahead
        self.head: list[Job] = []
        self.size = 0  # in memory
        self.cursor = START
        self.unread: Unread | None = None  # what comes next after the cursor
        self.is_reading = False
        self.awaited = 0  # the transaction that will bring it a job that has gone back

    def add(self, jobs: list[Job], now: float, may_keep: bool) -> None:
        """They have just been committed, and are in order. If they are next, they need no read."""
        first, last = jobs[0], jobs[-1]
        is_next = not self.unread and (first.due, first.turn) > self.cursor and last.due <= now
        if may_keep and is_next and (not self.head or self.size < 2 * self._read_ahead.share()):
            self.head += jobs
            self.cursor = last.due, last.turn
            self._read_ahead.grow(self, sum(map(_SIZE, jobs)))
        else:
            self.rewind(first)

    def load(self, jobs: list[Job], page: Page) -> None:
        self.cursor, self.unread = page.end, page.unread
        if jobs:
            self.head += jobs
            self._read_ahead.grow(self, sum(map(_SIZE, jobs)))

    def take(self, jobs: list[Job]) -> None:
        """They are in the head, and most often at its start."""
        if self.head[len(jobs) - 1] is jobs[-1]:
            del self.head[: len(jobs)]
        else:
            taken = {job.id for job in jobs}
            self.head = [job for job in self.head if job.id not in taken]
        self._read_ahead.shrink(self, sum(map(_SIZE, jobs)))

    def remove(self, job: Job) -> None:
        """If the head has it, or a copy of it."""
        at = bisect_left(self.head, position(job), key=position)
        if at < len(self.head) and self.head[at].turn == job.turn:
            self._read_ahead.shrink(self, self.head.pop(at).size)

    def put_back(self, job: Job) -> None:
        if position(job) <= self.cursor:
            insort(self.head, job, key=position)
            self._read_ahead.grow(self, job.size)

    def rewind(self, job: Job) -> None:
        """Have it read from the store, with all that follows it."""
        unread = Unread(job.due, job.published_at)
        if position(job) <= self.cursor:
            at = bisect_left(self.head, position(job), key=position)
            self._read_ahead.shrink(self, sum(map(_SIZE, self.head[at:])))
            self.cursor, self.head[at:] = (job.due, job.turn - 1), []
        self.unread = min(unread, self.unread or unread)

    def evict(self) -> None:
        if self.head:
            self.rewind(self.head[0])

    def start_over(self, now: float) -> None:
        self.evict()
        self.cursor, self.unread = START, Unread(0, now)
