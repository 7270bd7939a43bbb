"""One group's jobs. Their states change only here, which also keeps the counts.

A job that has changed stays in `changed` until that is committed, and only then joins its new lane.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from msgspec import structs

from router.core.counters import Discard
from router.core.queues.groups.delays import Delays
from router.core.queues.groups.journal import CHANGE_BYTES, Journal
from router.core.queues.groups.lane import Lane, ReadAhead
from router.core.queues.groups.limits import Paces, Starts
from router.core.queues.groups.partitions import Partitions
from router.core.queues.member import Member
from router.core.scheduler import Verb, run
from router.store.reads import Scan, Unread
from router.store.records import (
    ADMITTED,
    BEHIND,
    CANCELLED,
    DAMAGED,
    DEAD,
    DELAYED,
    DONE,
    EARLY,
    FAILURE,
    GONE,
    KEY_BYTES,
    NEW,
    PLAIN_LETTERS,
    RETURNED,
    STEP,
    SUSPECT,
    Changes,
    Job,
    Kept,
    State,
    Totals,
    failure_id,
    lane_of,
    position,
    state_of,
    stop,
)

LOOKED_BYTES = 512 * 1024  # in one step
BY_REQUEST, REPLACED, EXPIRED = b"cancelled", b"replaced", b"expired"  # why a job was cancelled

Watcher = Callable[[Job | None], None]  # is given a job that has ended, or None if its group has

_LANE, _SIZE, _BATCH = attrgetter("state", "priority"), attrgetter("size"), attrgetter("batch")


class Commons(NamedTuple):
    """What all backlogs share."""

    journal: Journal
    heads: ReadAhead
    partitions: ReadAhead
    starts: Starts
    with_steps: set["Backlog"]
    # These are told of what has been committed.
    on_deaths: Callable[[list[Job]], None]
    on_batches: Callable[[Iterable[bytes]], None]  # whose steps may be able to go
    on_expiry: Callable[[float], None]
    on_damage: Callable[[str], None]


class Backlog:
    def __init__(
        self,
        commons: Commons,
        id: int,
        wake: Callable[[], None] = lambda: None,
        on_room: Callable[[], None] = lambda: None,
    ) -> None:
        """`wake` is called when there may be more to hand out."""
        self._commons, self.id, self._wake, self._on_room = commons, id, wake, on_room
        self._journal, self._room = commons.journal, commons.journal.room
        self._scheduler = commons.journal.scheduler
        self.counts = [0] * (max(State) + 1)  # by state. Only those up to DEAD mean anything
        self.size = self.dead_size = self.keys = 0  # the first includes the others' bytes
        self.keeps_payloads = False
        self.lanes: list[Lane] = []  # highest first
        self.partitions = Partitions(commons.journal, commons.partitions, self)
        self.paces = Paces(commons.journal, commons.starts, id, wake)
        self.delays = Delays(commons.journal, commons.heads, self)
        self.holders: dict[int, Member] = {}  # of the jobs in flight, by number
        self.sought: Counter[int] = Counter()  # numbers that must not be handed out just now
        self.watchers: dict[bytes, dict[Watcher, None]] = {}  # by id
        self.changed: dict[bytes, Job] = {}
        # These two belong to operations, and so are undone if their commit fails.
        self.incoming: list[Job] = []
        self.replaced: dict[bytes, tuple[int, Job]] = {}  # each with the number that is sought
        self.published = self.uncommitted = self.cancelled = self.expired = 0  # jobs
        self.is_attended = self.is_deleted = False
        self.is_stuck = False  # the last commit could not take all its changes
        self._committing: tuple[dict[bytes, Job], list[Job], list[tuple[int, Job]]] = {}, [], []
        self._lanes: dict[int, Lane] = {}

    def __len__(self) -> int:
        return max(0, sum(self.counts[:DEAD]))

    def __bool__(self) -> bool:
        return True

    def is_empty(self) -> bool:
        return not (self.uncommitted or len(self))

    def recount(self, totals: Totals) -> None:
        """Take the store's counts: at a start, and after damage."""
        counts, sizes = [0] * len(self.counts), [0] * len(self.counts)
        for lane, (count, size) in totals.lanes.items():
            counts[state_of(lane)] += count
            sizes[state_of(lane)] += size
            if state_of(lane) <= SUSPECT:
                self.lane(lane)
        self._grow(sum(sizes[:DAMAGED]) + KEY_BYTES * self.keys - self.size)
        self._count_dead(counts[DEAD] - self.counts[DEAD], sizes[DEAD] - self.dead_size)
        self.delays.not_due += counts[DELAYED] - self.counts[DELAYED]
        self.counts = counts
        self._note_steps()
        self.count_keys(totals.keys)

    def count_keys(self, count: int) -> None:
        self._grow(KEY_BYTES * (count - self.keys))
        self.keys = count
        self._on_room()

    def start_over(self) -> None:
        """Read it all from the beginning."""
        self._read_again(self.lanes)
        self.partitions.start_over()

    def recount_delayed(self) -> None:
        """As when the clock has been put back, and jobs that seemed to be due are not."""
        self._read_again([lane for lane in self.lanes if lane.state == DELAYED])

    def _read_again(self, lanes: list[Lane]) -> None:
        for lane in lanes:
            lane.start_over(self._scheduler.wall)
            self.look(lane)
        self.delays.start_over([it for it in lanes if it.state == DELAYED], self.counts[DELAYED])

    # Changing jobs.

    def add(self, jobs: list[Job]) -> None:
        """New ones. They take their room now, and count once they are committed."""
        size, journal = 0, self._journal
        for job in jobs:
            size += job.size
        self.incoming += jobs
        self.uncommitted += len(jobs)
        self.size += size
        self._room.used += size
        self._room.unwritten += size
        journal.next.size += size
        journal.dirty[self.id] = self

    def replace(self, job: Job) -> None:
        """If the next commit succeeds, it is stopped in the store, or as a dead letter deleted.

        The caller then does the same to it in memory. Until then, only a worker may touch it.
        """
        self.replaced[job.id] = job.number, job
        self.sought[job.number] += 1
        self._journal.dirty[self.id] = self

    def move(self, job: Job, state: State, due: float = 0, size: int | None = None) -> None:
        """Put it at the back of that state's lane. It is in no head."""
        journal = self._journal
        self._count(job, -1)
        if size is not None:
            self._grow(size - job.size)
            job.size = size
        job.state, job.turn, job.due = state, journal.take_numbers(), due
        job.message = b"" if job.body else job.message
        self._count(job, 1)
        if state <= SUSPECT:
            lane = self.lane(lane_of(state, job.priority))
            if state >= RETURNED:  # so that it goes ahead of newer jobs
                lane.awaited = journal.begun + 1
        self.note_change(job)

    def note_change(self, job: Job) -> None:
        """It is in no head."""
        journal = self._journal
        self.changed[job.id], journal.dirty[self.id] = job, self
        journal.next.size += CHANGE_BYTES + len(job.message)
        journal.want()

    def end(self, jobs: Sequence[Job], state: State, result: bytes = b"") -> None:
        """They are in no head. Only a watcher or a step waits for this to be committed."""
        changed, counts, now, size = self.changed, self.counts, self._scheduler.wall, 0
        journal, keeps_payloads = self._journal, self.keeps_payloads and state != GONE
        for job in jobs:
            if job.state == NEW:
                counts[NEW] -= 1
            else:
                self._count(job, -1)
            if keeps_payloads and (job.state <= DEAD or job.has_payload):
                job.has_payload, job.message = True, b"" if job.body else job.message
                journal.next.size += len(job.message)
            else:
                job.has_payload, job.message, job.body = False, b"", None
            size += job.size
            job.state, job.ended_at, job.result, job.size = state, now, result, 0
            changed[job.id] = job
        self.size -= size
        self._room.used -= size
        journal.next.size += len(result)
        journal.dirty[self.id] = self
        is_watched = self.watchers and any(job.id in self.watchers for job in jobs)
        if is_watched or (self._commons.with_steps and any(map(_BATCH, jobs))):
            journal.want()
        self._on_room()

    def cancel(self, jobs: Sequence[Job], reason: bytes = b"") -> None:
        """They are in no head, and nobody holds them. Without a reason, they have expired."""
        discards = self._journal.counters.discards
        for job in jobs:
            job.reason, job.loan = job.stopped or reason or EXPIRED, None
        cancelled = sum(bool(job.stopped or reason) for job in jobs)
        self.cancelled += cancelled
        self.expired += len(jobs) - cancelled
        discards[Discard.CANCELLED] += cancelled
        discards[Discard.EXPIRED] += len(jobs) - cancelled
        if jobs:
            self.end(jobs, CANCELLED)

    def add_failure(self, job: Job, reason: bytes, traceback: bytes) -> None:
        """It is history, so it is left out if it would have to wait in memory."""
        id, journal = failure_id(job.id, job.failures), self._journal
        if not journal.is_behind():
            record = Job(self.id, id, job.number, job.number, FAILURE, b"", 0.0, 0, b"")
            record.attempt, record.ended_at = job.attempt, self._scheduler.wall
            record.worker, record.reason, record.result = job.worker, reason, traceback
            self.changed[id], record.failures = record, job.failures
            journal.next.size += len(traceback)
        job.failures += 1

    def pull(self, job: Job) -> None:
        """Take a job that nobody holds out of its turn. It is then to be leased, moved or ended."""
        if job.state == BEHIND:
            self.partitions.remove(job)
        elif job.state <= SUSPECT:
            lane = self.lane(lane_of(job.state, job.priority))
            lane.remove(job)
            if not lane.head:  # or its age would stay the group's oldest
                self.look(lane)
            if self.paces.interval and job.partition:
                self.paces.note_pulled(job)

    def set_aside(self, job: Job) -> None:
        """Its body is damaged."""
        self.move(job, DAMAGED)
        self._grow(-job.size)
        self._journal.counters.discards[Discard.STORE_DAMAGED] += 1
        self._commons.on_damage(f"the message of job {job.id.hex()} fails its checksum")

    def seek(self, numbers: Iterable[int], change: int) -> None:
        for number in numbers:
            self.sought[number] += change
            if not self.sought[number]:
                del self.sought[number]

    def delete(self) -> None:
        """The store sweeps its jobs away. Its dead letters stay."""
        self.is_deleted, self.is_attended = True, False
        self.end([job for job in self.changed.values() if job.state < DEAD], GONE)
        for lane in self.lanes:
            lane.evict()
        self.lanes, self.counts[:DEAD], self.delays.not_due = [], [0] * DEAD, 0
        self._note_steps()
        self.partitions.start_over()
        self._room.used -= self.size - self.dead_size
        self.size, self.keys = self.dead_size, 0
        for watchers in list(self.watchers.values()):
            for watcher in watchers:
                watcher(None)

    def _count(self, job: Job, change: int) -> None:
        state = job.state
        self.counts[state] += change
        if state == DELAYED:
            self.delays.count(job, change)
        elif state == STEP:
            self._note_steps()
        elif state == DEAD:
            self._count_dead(change, change * job.size)
        if job.partition and state < BEHIND:
            self.partitions.count(job, change)

    def _note_steps(self) -> None:
        with_steps = self._commons.with_steps
        (with_steps.add if self.counts[STEP] > 0 else with_steps.discard)(self)

    def _count_dead(self, count: int, size: int) -> None:
        self.dead_size += size
        self._room.dead += count
        self._room.dead_size += size

    def _grow(self, size: int) -> None:
        self.size += size
        self._room.used += size

    # Committing.

    def begin_commit(self, changes: Changes) -> None:
        """The store gets copies of the jobs that may change again while its thread works."""
        if changed := self.changed:
            unfinished = {
                id: structs.replace(job) for id, job in changed.items() if job.state < DONE
            }
            changes.jobs[self.id] = changed | unfinished
        if self.incoming or self.replaced:
            changes.published[self.id] = published = list(map(structs.replace, self.incoming))
            published += [_as_replaced(it) for _, it in self.replaced.values() if it.state <= DEAD]
        self._committing = self.changed, self.incoming, list(self.replaced.values())
        self.changed, self.incoming, self.replaced = {}, [], {}

    def end_commit(self, kept: Kept, bodies: dict[int, bytes]) -> bool:
        (changed, incoming, replaced), self._committing = self._committing, ({}, [], [])
        is_whole = kept == Kept.ALL
        committed = changed if is_whole else self._keep_uncommitted(changed, kept)
        self.is_stuck = len(committed) < len(changed)
        for number, job in replaced:
            self._end_replacing(number, job, is_whole)
        if incoming:
            self._end_publishing(incoming, is_whole, bodies)
        if self.watchers:
            self._tell_watchers(committed)
        if self._commons.with_steps:
            self._commons.on_batches(it.batch for it in committed.values() if it.state >= DEAD)
        newer, holders = self.changed, self.holders
        if moved := [job for job in committed.values() if job.state <= DEAD]:
            moved = [job for job in moved if job.id not in newer and job.number not in holders]
            self._enter(sorted(moved, key=lambda job: (_LANE(job), position(job))), bodies)
        self._wake()
        return bool(self.changed or self.incoming or self.replaced)

    def _keep_uncommitted(self, jobs: dict[bytes, Job], kept: Kept) -> dict[bytes, Job]:
        """Return those that have been committed all the same."""
        ended = {id: job for id, job in jobs.items() if job.state >= DONE and kept >= Kept.ENDINGS}
        self.changed = {id: job for id, job in jobs.items() if id not in ended} | self.changed
        if self.is_deleted:  # the rows that the store has of these are being swept away
            for job in [job for job in self.changed.values() if job.state < DONE]:
                if job.state == DEAD:
                    self.end([job], GONE)
                    self._journal.counters.discards[Discard.DEAD_LETTERS_FULL] += 1
                job.state, job.message, job.body = GONE, b"", None
        return ended

    def _end_replacing(self, number: int, job: Job, is_committed: bool) -> None:
        self.seek([number], -1)
        if job.state == BEHIND:
            self.partitions.touch(job.partition)
        elif job.state == DEAD and not is_committed:
            self._commons.on_deaths([job])

    def _end_publishing(
        self, jobs: list[Job], is_committed: bool, bodies: dict[int, bytes]
    ) -> None:
        size, counters = sum(map(_SIZE, jobs)), self._journal.counters
        self._room.unwritten -= size
        self.uncommitted -= len(jobs)
        counters.copies += len(jobs) * (is_committed and self.id != PLAIN_LETTERS)
        if self.is_deleted:
            counters.discards[Discard.GROUP_DELETED] += len(jobs) * is_committed
        elif is_committed:
            self.published += len(jobs)
            self._enter(jobs, bodies, are_new=True)
        else:
            self._grow(-size)

    def _enter(self, jobs: list[Job], bodies: dict[int, bytes], are_new: bool = False) -> None:
        """Put jobs that have been committed into their lanes."""
        for (state, priority), alike in groupby(jobs, _LANE):
            some, is_loaded = list(alike), True
            if are_new and state == NEW:
                self.counts[NEW] += len(some)
            elif are_new:
                for job in some:
                    self._count(job, 1)
            for job in some:
                if job.body:
                    job.message = bodies.get(job.body.id, b"")
                    is_loaded &= job.body.id in bodies
                if job.expires_at and state < DEAD:
                    self._commons.on_expiry(job.expires_at)
            if state == DEAD:
                self._commons.on_deaths(some)
            elif self.is_deleted:
                continue
            elif state == BEHIND:
                self.partitions.add(some)
            elif state == EARLY:
                self.delays.note_early(min(some, key=position))
            elif state == STEP:
                self._commons.on_batches(job.after for job in some)
            elif state <= SUSPECT:
                lane = self._lanes.get(priority * 16 + state) or self.lane(lane_of(state, priority))
                if state == DELAYED:
                    some.sort(key=position)
                    self.delays.note_due(lane.id, some[0].due)
                lane.add(some, self._scheduler.wall, is_loaded and self.is_attended)

    def _tell_watchers(self, committed: dict[bytes, Job]) -> None:
        for id in self.watchers.keys() & committed.keys():
            if committed[id].state >= DEAD and id not in self.changed:
                for watcher in self.watchers[id]:
                    watcher(committed[id])

    # Reading.

    def lane(self, id: int) -> Lane:
        if id not in self._lanes:
            self._lanes[id] = lane = Lane(id, self._commons.heads)
            self.lanes = sorted([*self.lanes, lane], key=_rank, reverse=True)
        return self._lanes[id]

    def pass_turn(self, lane: Lane) -> None:
        """Within a priority, new jobs with a partition and those without take turns."""
        self.lanes.sort(key=lambda each: (-_rank(each), each is lane))

    def read_ahead(self) -> None:
        """Into spare memory. Only a read that a member awaits may drop another head."""
        heads, now = self._commons.heads, self._scheduler.wall
        for lane in self.lanes:
            is_due = lane.unread and lane.unread.due <= now
            if is_due and lane.size < heads.share() and heads.has_room():
                self.read(lane)

    def read(self, lane: Lane) -> None:
        if not lane.is_reading:
            run(self._read(lane))

    def look(self, lane: Lane) -> None:
        """Find out what is next in it, without reading that."""
        if lane.unread and not lane.is_reading:
            run(self._look(lane))

    def drop_heads(self) -> None:
        for lane in self.lanes:
            lane.evict()

    def _read(self, lane: Lane) -> Verb[None]:
        size, now = max(1, self._commons.heads.share()), self._scheduler.wall
        lane.is_reading, scan = True, Scan(self.id, lane.id, lane.cursor, size, now)
        page = yield from self._journal.scan(scan)
        lane.is_reading = False
        if lane.cursor == scan.after and self.is_attended:
            jobs = self._unclaimed(page.jobs)
            damaged = [job for job in jobs if job.body and not job.message]
            lane.load(
                [job for job in jobs if job.message or not job.body] if damaged else jobs, page
            )
            for job in damaged:
                self.set_aside(job)
        self._wake()

    def _look(self, lane: Lane) -> Verb[None]:
        lane.is_reading, size = True, 1
        while lane.unread and lane.unread.due <= self._scheduler.wall and not self.is_deleted:
            scan = Scan(self.id, lane.id, lane.cursor, size, self._scheduler.wall)
            size = min(LOOKED_BYTES, 1_024 + 8 * size)  # many may be in flight
            page = yield from self._journal.scan(scan, with_bodies=False)
            if lane.cursor == scan.after:
                if first := next(iter(self._unclaimed(page.jobs)), None):
                    lane.unread = Unread(first.due, first.published_at)
                    break
                lane.load([], page)
        lane.is_reading = False
        self._wake()

    def _unclaimed(self, jobs: list[Job]) -> list[Job]:
        """The others will join a lane by themselves, if they are to."""
        changed, holders = self.changed, self.holders
        return [job for job in jobs if job.id not in changed and job.number not in holders]


def _rank(lane: Lane) -> int:
    return lane.id - NEW + ADMITTED if lane.state == NEW else lane.id


def _as_replaced(job: Job) -> Job:
    if job.state == DEAD:
        return structs.replace(job, state=GONE, message=b"", body=None, size=0)
    return stop(
        structs.replace(job, message=b"" if job.body else job.message), job.stopped or REPLACED
    )
