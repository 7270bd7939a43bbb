"""Which of the jobs at the head of a lane may not be handed out, and what becomes of them.

One that has expired is cancelled. One that is too early for its partition's rate is delayed. One
whose key a worker holds is passed over, and its lane goes back for it when the key is let go.
"""

from collections.abc import Callable
from functools import partial

from msgspec import structs

from router.core.queues.groups.backlog import Backlog
from router.core.queues.groups.lane import Lane
from router.core.scheduler import Scheduler, run
from router.store.reads import Name
from router.store.records import DELAYED, Job, position

AT_ONCE = 128


class Gate:
    def __init__(self, scheduler: Scheduler, backlog: Backlog, wake: Callable[[], None]) -> None:
        self._scheduler, self._backlog, self._wake = scheduler, backlog, wake
        self._paces = backlog.paces
        self.held: dict[Name, int] = {}  # how many jobs of each key are in flight
        self.passed_over: dict[Name, dict[Lane, Job]] = {}  # the first in each lane

    def count_passing(self, jobs: list[Job]) -> int:
        """How many of the first may go out together."""
        paces = self._paces
        seen: set[object] = set()
        for count, job in enumerate(jobs):
            if job.expires_at and job.expires_at <= self._scheduler.wall:
                return count
            if job.key:
                if (name := (job.queue, job.key)) in self.held or name in seen:
                    return count
                seen.add(name)
            if job.partition and paces.interval:
                due = paces.due(job)
                if due is None or due > self._scheduler.wall or job.partition in seen:
                    return count
                seen.add(job.partition)
        return len(jobs)

    def divert(self, lane: Lane, jobs: list[Job]) -> bool:
        """Take those of them that may not go out of the head. Return whether there were any."""
        paces, wall, backlog = self._paces, self._scheduler.wall, self._backlog
        diverted, expired, early, unknown = [], [], [], set()
        for job in jobs:
            if job.expires_at and job.expires_at <= wall:
                expired.append(job)
            elif (job.queue, job.key) in self.held:
                firsts = self.passed_over.setdefault((job.queue, job.key), {})
                outline = structs.replace(job, message=b"")
                firsts[lane] = min(outline, firsts.get(lane, outline), key=position)
            elif not (paces.interval and job.partition):
                continue
            elif (due := paces.due(job)) is None:
                unknown.add(job.partition)
                continue
            elif due <= wall:
                continue
            else:
                early.append((job, due))
            diverted.append(job)
        if diverted:
            lane.take(diverted)
        backlog.cancel(expired)
        for job, due in early:
            backlog.move(job, DELAYED, due)
        if unknown and not paces.is_reading:
            run(paces.read(sorted(unknown)))
        return bool(diverted)

    def note_held(self, job: Job) -> None:
        name = job.queue, job.key
        self.held[name] = self.held.get(name, 0) + 1

    def note_let_go(self, job: Job) -> None:
        if count := self.held.pop(name := (job.queue, job.key)) - 1:
            self.held[name] = count
        elif name in self.passed_over:
            self._scheduler.defer(partial(self._go_back, name))  # its lane may be being dealt

    def _go_back(self, name: Name) -> None:
        for lane, first in self.passed_over.pop(name, {}).items():
            lane.rewind(first)
        self._wake()

    def wake_when_due(self) -> None:
        """Ticks are too far apart to keep a rate."""
        now, wall = self._scheduler.now, self._scheduler.wall
        dues = (lane.unread.due for lane in self._backlog.lanes if lane.unread)
        if due := min((due for due in dues if due > wall), default=0):
            self._scheduler.call_at(now + due - wall, self._ring)

    def _ring(self) -> None:
        self._wake()  # whose own timer is the group's rate's
