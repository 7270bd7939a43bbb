"""A group's rate, its concurrency, and its rate for each partition."""

import math
from collections import OrderedDict
from collections.abc import Callable
from operator import methodcaller

from router.core.queues.groups.journal import Journal
from router.core.scheduler import Verb, run
from router.store.records import GroupRow, Job, Kept
from router.wire.policy import Policy

# A timer is never exactly on time. Lateness up to this long is made up for by the next jobs, and
# the gaps are longer by as much a second, so that no second has more than its share.
SLACK = 0.02
OPEN_SECONDS = 1.0
MAX_STARTS = 4_096  # that memory has, in all groups

Starts = OrderedDict[tuple[int, bytes], float]  # by group and partition, the oldest first


class Limits:
    """A group with a rate hands out only up to a time that the store has been told.

    It moves that on a second at a time, and a restart counts from there, so it gives no extra job.
    """

    def __init__(self, journal: Journal, row: GroupRow, wake: Callable[[], None]) -> None:
        self._journal = journal
        self._scheduler = journal.scheduler
        self._row = row
        self._wake = wake
        ago = max(0, self._scheduler.wall - row.open_until)
        self._last = self._scheduler.now - ago  # when its last job was due to go
        self._open_until = -math.inf  # a time of day, as the store has it
        self._open_for = OPEN_SECONDS  # longer on a slow disk
        self.is_extending = False

    def allow_one(self, policy: Policy, in_flight: int) -> bool:
        """If it is too early, `wake` is called when the time has come."""
        if in_flight >= (policy.concurrency or math.inf):
            return False
        if not policy.rate:
            return True
        if self._scheduler.now < (due := self._last + (1 + SLACK) / policy.rate):
            self._scheduler.call_at(due, self._wake)
            return False
        if not self.is_extending and self._open_until - self._scheduler.wall < self._open_for / 2:
            run(self._extend())
        return self._scheduler.wall <= self._open_until

    def note_handed_out(self, policy: Policy) -> None:
        if policy.rate:
            now, due = self._scheduler.now, self._last + (1 + SLACK) / policy.rate
            self._last = due if now - due <= SLACK else now

    def _extend(self) -> Verb[None]:
        row, began, self.is_extending = self._row, self._scheduler.now, True
        row.open_until = self._scheduler.wall + self._open_for
        self._journal.next.changes.groups[row.id] = row
        yield from self._journal.stored(Kept.SETTINGS)
        self._open_until, self.is_extending = row.open_until, False
        self._open_for = max(OPEN_SECONDS, 4 * (self._scheduler.now - began))
        self._wake()


class Paces:
    """When each of a group's partitions last started a job. The store has them all."""

    def __init__(
        self, journal: Journal, starts: Starts, group: int, wake: Callable[[], None]
    ) -> None:
        self._journal, self._scheduler = journal, journal.scheduler
        self._starts, self._group, self._wake = starts, group, wake
        self.interval = 0.0  # between two starts, if there is a rate
        self.is_reading = False

    def due(self, job: Job) -> float | None:
        """When it may start, or None if that has to be read."""
        last, wall = self._starts.get((self._group, job.partition)), self._scheduler.wall
        if last is None:
            return None
        if last > wall:  # the clock has been put back
            last = self._set(job, wall)
        elif last < self._journal.started_at <= wall and self._may_have_run(job):
            last = self._set(job, self._journal.started_at)
        return last + self.interval

    def note_start(self, job: Job) -> None:
        due, wall = self.due(job) or 0, self._scheduler.wall
        self._set(job, due if 0 <= wall - due <= SLACK else wall)

    def note_pulled(self, job: Job) -> None:
        """It leaves its turn without being handed out, as when its worker reclaims it."""
        if self._may_have_run(job):
            self._set(job, self._scheduler.wall)

    def read(self, partitions: list[bytes]) -> Verb[None]:
        self.is_reading = True
        found = yield from self._journal.ask(methodcaller("paces", self._group, partitions))
        for partition, stored in found.items():
            key = self._group, partition
            self._remember(key, self._journal.next.changes.paces.get(key, stored))
        self.is_reading = False
        self._wake()

    def _may_have_run(self, job: Job) -> bool:
        """A crash can lose the last starts."""
        journal = self._journal
        was_in_line = job.turn < journal.first_number and job.due <= journal.started_at
        return journal.has_crashed and was_in_line

    def _set(self, job: Job, time: float) -> float:
        self._journal.next.changes.paces[key := (self._group, job.partition)] = time
        self._remember(key, time)
        return time

    def _remember(self, key: tuple[int, bytes], time: float) -> None:
        self._starts[key] = time
        self._starts.move_to_end(key)
        if len(self._starts) > MAX_STARTS:
            self._starts.popitem(last=False)
