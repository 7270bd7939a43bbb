"""Listing a group's jobs and purging them, a short step for each call."""

import heapq
import math
import struct
from operator import attrgetter, methodcaller
from typing import NamedTuple, Self

from router.core.counters import Discard
from router.core.queues.engine import Engine
from router.core.queues.groups.group import Group
from router.core.queues.keys import Copy
from router.core.queues.verbs.lookups import Facts, as_copies, describe_all, state_of
from router.core.scheduler import Verb
from router.store import records
from router.store.reads import Scan
from router.store.records import (
    ADMITTED,
    BEHIND,
    DEAD,
    DELAYED,
    EARLY,
    GONE,
    START,
    STEP,
    Job,
    Kept,
    State,
    lane_of,
)
from router.wire.bundles import fitting
from router.wire.errors import BadValue
from router.wire.limits import MAX_PEEK, MAX_PRIORITY, check_count
from router.wire.vocabulary import JobState

LISTED_BYTES, PURGED_BYTES = 64 * 1024, 512 * 1024  # in one step

_PACKED = struct.Struct(">dqBdq")
# The lanes to go through, each with whether that is for the jobs that were not yet due.
_IN_TURN = [
    (lane_of(state, priority), False)
    for priority in range(MAX_PRIORITY, -1, -1)
    for state in reversed(list(State)[: State.SUSPECT])
]
_HELD_BACK = [(lane_of(BEHIND), False), (lane_of(STEP), False)]
_EARLY = [(lane_of(EARLY), False), (lane_of(EARLY), True)]
_LATER = [(lane_of(DELAYED, priority), True) for priority in range(MAX_PRIORITY, -1, -1)]
_STAGES = {
    JobState.WAITING: _IN_TURN + _HELD_BACK + _EARLY[:1],
    JobState.DELAYED: _LATER + _EARLY[1:],
    JobState.DEAD: [(lane_of(DEAD), False)],
}


class Cursor(NamedTuple):
    """The caller keeps it between steps, so the server remembers nothing."""

    began_at: float
    end: int  # jobs with this turn or a later one came after it began, and are left out
    stage: int = 0
    due: float = START[0]  # this and the next are of the last job that it passed
    turn: int = START[1]

    @classmethod
    def read(cls, packed: bytes, engine: Engine) -> Self:
        """Without any bytes, it begins now."""
        if not packed:
            return cls(engine.scheduler.wall, engine.journal.next_number)
        if len(packed) == _PACKED.size:
            cursor = cls(*_PACKED.unpack(packed))
            if math.isfinite(cursor.began_at + cursor.due) and abs(cursor.turn) <= 2**62:
                return cursor
        raise BadValue("the cursor is not one that the server gave")


Step = tuple[list[Job], Cursor | None]


class Filter(NamedTuple):
    """An empty field matches any job."""

    state: JobState
    queue: bytes = b""
    partition: bytes = b""
    only_held_back: bool = False  # by a partition or a batch

    def matches(self, job: Job) -> bool:
        return self.queue in (b"", job.queue) and self.partition in (b"", job.partition)


def describe_group(group: Group) -> Facts:
    return {
        "pattern": group.pattern.decode(),
        "group": group.name.decode(),
        "waiting": group.waiting() - group.held_back(),
        "held_back": group.held_back(),
        "in_flight": group.in_flight(),
        "delayed": group.delayed(),
        "dead": group.dead(),
        "members": len(group.members),
        "paused": group.is_paused(),
        **group.policy._asdict(),
    }


# Each of these also returns the cursor to go on from, which is empty at the end.


def find_jobs(
    engine: Engine, group: Group, wanted: Filter, limit: int | None, place: bytes
) -> Verb[tuple[list[Facts], bytes]]:
    """Jobs that wait come in the order of handing out, and history comes newest first."""
    if limit is not None:
        check_count("the limit", limit, 1, MAX_PEEK)
    copies, place = yield from list_copies(engine, group, wanted, place, with_bodies=True)
    return (yield from describe_all(engine, copies[:limit])), place


def list_copies(
    engine: Engine, group: Group, wanted: Filter, place: bytes, with_bodies: bool = False
) -> Verb[tuple[list[Copy], bytes]]:
    cursor, now = Cursor.read(place, engine), engine.scheduler.wall
    if wanted.state is JobState.IN_FLIGHT:
        jobs, following = _running(group, cursor)
    elif stages := _STAGES.get(wanted.state):
        stages = _HELD_BACK if wanted.only_held_back else stages
        jobs, following = yield from _walk(group, stages, cursor, LISTED_BYTES, with_bodies)
    else:
        jobs, following = yield from _history(group, State[wanted.state.name], cursor)
    copies = as_copies(engine, list(filter(wanted.matches, jobs)))
    return [each for each in copies if state_of(each, now) is wanted.state], _pack(following)


def purge(
    engine: Engine, group: Group, wanted: Filter, only_count: bool, place: bytes
) -> Verb[tuple[int, bytes]]:
    """Drop some of the jobs that wait or are delayed.

    It begins with those that are furthest from the line, so that none slips into it unseen.
    """
    stages, backlog, count = _EARLY + _HELD_BACK[::-1] + _IN_TURN + _LATER, group.backlog, 0
    cursor: Cursor | None = Cursor.read(place, engine)
    while cursor:
        jobs, cursor = yield from _walk(group, stages, cursor, PURGED_BYTES, False)
        jobs = [job for job in jobs if wanted.matches(job) and job.id not in backlog.replaced]
        jobs = [job for job in jobs if job.number not in backlog.holders]
        count += len(jobs)
        if jobs and not only_count:
            for job in jobs:
                backlog.pull(job)
            backlog.end(jobs, GONE)
            engine.counters.discards[Discard.PURGED] += len(jobs)
        if cursor and cursor[3:] != START:  # that lane has more than one step's worth
            break
    if count and not only_count:
        yield from engine.journal.stored(Kept.ENDINGS)
    return count, _pack(cursor)


def _pack(cursor: Cursor | None) -> bytes:
    return _PACKED.pack(*cursor) if cursor else b""


def _walk(
    group: Group, stages: list[tuple[int, bool]], cursor: Cursor, size: int, with_bodies: bool
) -> Verb[Step]:
    backlog = group.backlog
    for stage in range(cursor.stage, len(stages)):
        lane, is_later = stages[stage]
        state = records.state_of(lane)
        if not backlog.counts[state] or (
            state < BEHIND and all(it.id != lane for it in backlog.lanes)
        ):
            continue
        start = (cursor.began_at, 2**62) if is_later else START
        after = max(start, cursor[3:]) if stage == cursor.stage else start
        scan = Scan(group.id, lane, after, size, math.inf if is_later else cursor.began_at)
        page = yield from group.journal.scan(scan, with_bodies)
        # One that has been admitted since it began was behind the line until then.
        order = attrgetter("number" if state == ADMITTED else "turn")
        jobs = [job for job in page.jobs if order(job) < cursor.end and not group.closed]
        is_more = page.unread and page.unread.due <= scan.now
        if is_more and (state in (DELAYED, EARLY, ADMITTED) or page.end[1] < cursor.end):
            return jobs, cursor._replace(stage=stage, due=page.end[0], turn=page.end[1])
        if jobs:
            return jobs, Cursor(cursor.began_at, cursor.end, stage + 1)
    return [], None


def _running(group: Group, cursor: Cursor) -> Step:
    numbers = heapq.nsmallest(256, (n for n in group.backlog.holders if n > cursor.turn))
    jobs = [lease.job for number in numbers if (lease := group.lease_of(number))]
    jobs = jobs[: fitting([job.size for job in jobs], LISTED_BYTES, 0) or 1]
    return jobs, cursor._replace(turn=jobs[-1].number) if jobs else None


def _history(group: Group, state: State, cursor: Cursor) -> Verb[Step]:
    before = cursor[3:] if cursor.stage else (1e18, 0)
    query = methodcaller("newest", group.id, lane_of(state), before, LISTED_BYTES // 8)
    page = yield from group.journal.ask(query, needs_fold=True)
    if page.end == START or not group.remembers(page.end[0]):
        return page.jobs, None
    return page.jobs, Cursor(cursor.began_at, cursor.end, 1, *page.end)
