"""Delayed jobs fall due without any event, so they are followed in the store."""

import math
from typing import Protocol

from router.core.queues.groups.journal import Journal
from router.core.queues.groups.lane import Lane, ReadAhead
from router.core.queues.groups.partitions import Mover
from router.core.scheduler import Verb, run
from router.store.reads import Scan, Unread
from router.store.records import EARLY, START, Job, Position, first_wait, lane_of, position

COUNTED_BYTES, MOVED_BYTES = 512 * 1024, 128 * 1024  # in one step


class Owner(Mover, Protocol):
    is_deleted: bool


class Delays:
    """Most need only be counted, since their lanes hand them out. Early ones have to be moved."""

    def __init__(self, journal: Journal, read_ahead: ReadAhead, backlog: Owner) -> None:
        self._journal, self._scheduler, self._backlog = journal, journal.scheduler, backlog
        self.not_due = 0  # of those that are only counted
        # For each lane of those: how far they are known to be due, and when the next is.
        self._counted: dict[int, Position] = {}
        self._next_due: dict[int, float] = {}
        self._early = Lane(lane_of(EARLY), read_ahead)

    def count(self, job: Job, change: int) -> None:
        counted = self._counted.get(lane_of(job.state, job.priority), START)
        self.not_due += change * (position(job) > counted)

    def note_due(self, lane: int, due: float) -> None:
        self._next_due[lane] = min(due, self._next_due.get(lane, math.inf))
        self._scheduler.repeat(self._tick)

    def note_early(self, job: Job) -> None:
        self._early.rewind(job)
        self._scheduler.repeat(self._tick)

    def start_over(self, lanes: list[Lane], delayed: int) -> None:
        self.not_due = delayed
        for lane in lanes:
            self._counted[lane.id] = START
            self.note_due(lane.id, 0.0)
        if self._backlog.counts[EARLY]:
            self._early.cursor, self._early.unread = START, Unread(0, 0)
            self._scheduler.repeat(self._tick)

    def _tick(self) -> None:
        early, wall = self._early, self._scheduler.wall
        if self._backlog.is_deleted or not (self._next_due or early.unread):
            return self._scheduler.stop_repeating(self._tick)
        for lane in [id for id, due in self._next_due.items() if due <= wall]:
            run(self._count_due(lane))
        return None if early.is_reading else run(self._move_due(early))

    def _count_due(self, lane: int) -> Verb[None]:
        backlog = self._backlog
        while not backlog.is_deleted and self._next_due.get(lane, math.inf) <= self._scheduler.wall:
            del self._next_due[lane]
            after = self._counted.get(lane, START)
            scan = Scan(backlog.id, lane, after, COUNTED_BYTES, self._scheduler.wall)
            page = yield from self._journal.scan(scan, with_bodies=False)
            if self._counted.get(lane, START) == after and not backlog.is_deleted:
                self._counted[lane], self.not_due = page.end, self.not_due - len(page.jobs)
            if page.unread:
                self.note_due(lane, page.unread.due)

    def _move_due(self, lane: Lane) -> Verb[None]:
        backlog, lane.is_reading = self._backlog, True
        while lane.unread and lane.unread.due <= self._scheduler.wall and not backlog.is_deleted:
            yield from self._journal.await_room()
            scan = Scan(backlog.id, lane.id, lane.cursor, MOVED_BYTES, self._scheduler.wall)
            page = yield from self._journal.scan(scan, with_bodies=False)
            if lane.cursor == scan.after and not backlog.is_deleted:
                lane.load([], page)
                for job in page.jobs:
                    if job.number in backlog.sought:  # it may yet stay, and would then go first
                        lane.rewind(job)
                        break
                    backlog.move(job, first_wait(job))
        lane.is_reading = False
