"""Publishing a job at each of a schedule's times, in the commit that moves the schedule on."""

import heapq
import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

from msgspec import MsgspecError, msgpack

from router.core.queues.groups.journal import Journal
from router.core.queues.member import Rights
from router.core.queues.messages import Grants, Publish, Result
from router.core.queues.publishing import Publishing
from router.core.queues.routes import Routes
from router.core.scheduler import Verb, run
from router.core.shares import Shares
from router.core.wait_queue import Waiter
from router.store.records import Kept, ScheduleRow
from router.wire.errors import Refusal
from router.wire.headers import pack_headers
from router.wire.options import JobOptions
from router.wire.timetable import Timetable
from router.wire.vocabulary import Status

MAX_SCHEDULES = 10_000
MAX_BYTES = 16 * 2**20  # in all their definitions
RETRY_SECONDS = 1.0
SKEW_SECONDS = 60  # if the clock goes back by less, a schedule waits for it
CATCH_UP_SECONDS = 5  # times that are later than this make one job between them
DUE_PER_TASK = 8

Key = tuple[bytes, bytes]  # a queue and a name


class Definition(NamedTuple):
    timetable: Timetable
    payload: bytes
    headers: dict[str, str]
    priority: int = 0
    partition: bytes = b""
    replace: bool = False
    expires: float = 0.0

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        try:
            return msgpack.decode(packed, type=cls)
        except (MsgspecError, ValueError):  # it is listed with a fault, until it is set or removed
            return cls(Timetable("?", None, "UTC"), b"", {})

    def job(self, name: bytes, time: float) -> tuple[JobOptions, bytes]:
        """With `replace`, the schedule's name is the key."""
        headers = pack_headers(self.headers | {"scheduled-for": self.timetable.show(time)})
        key = name if self.replace else b""
        options = JobOptions(True, self.priority, 0, 0, self.partition, key, self.replace)
        return options._replace(expires=self.expires), headers + self.payload


@dataclass(slots=True, eq=False)
class Schedule:
    row: ScheduleRow
    timetable: Timetable
    next_at: float | None = None  # until it has been worked out, which is slow for many at once
    problem: str = ""  # why its last publish was not accepted
    is_unreadable: bool = False  # then it is late for good, and publishes nothing
    commits: int = 0  # that its row awaits
    waiter: Waiter | None = None  # its place among those who wait for room

    def next_time(self) -> float:
        if self.next_at is None and (fault := self.timetable.fault()):
            self.next_at, self.is_unreadable = self.row.since, True
            self.problem = f"{fault}, so set it again"
        if self.next_at is None:
            self.next_at = self.timetable.after(self.row.since)
            if self.next_at == self.row.last_at:  # the clock has been put back
                self.next_at = self.timetable.after(self.next_at)
        return self.next_at

    def move_to(self, row: ScheduleRow) -> None:
        self.row, self.next_at, self.problem = row, None, ""


class Schedules:
    def __init__(
        self, journal: Journal, routes: Routes, publishing: Publishing, stored: list[ScheduleRow]
    ) -> None:
        self._journal, self._routes, self._publishing = journal, routes, publishing
        self._scheduler, self._started_at = journal.scheduler, journal.scheduler.wall
        self.by_key = {
            (row.queue, row.name): Schedule(row, Definition.unpack(row.definition).timetable)
            for row in stored
        }
        self._bytes = sum(len(row.definition) for row in stored)
        reporting = journal.counters, journal.scheduler
        self._shares = Shares("schedules", MAX_SCHEDULES, *reporting)
        self._byte_shares = Shares("bytes of schedules", MAX_BYTES, *reporting)
        self._being_set: set[Key] = set()
        self._to_check: list[Key] = []
        self._soonest = self._checked_at = -math.inf
        self._is_stopped = False

    def set(self, account: Rights, key: Key, definition: Definition) -> Verb[Result]:
        """It begins from now, unless its times are as they were. The count is 1 for a change."""
        packed = msgpack.encode(
            definition._replace(headers=dict(sorted(definition.headers.items())))
        )
        old = yield from self._settled(key)
        if old and old.row.definition == packed:
            return Result(Status.ACCEPTED)
        growth = len(packed) - (len(old.row.definition) if old else 0)
        if not old:
            count = len(self.by_key) + sum(it not in self.by_key for it in self._being_set) + 1
            self._shares.check(account, count, lambda: len(self._sizes_of(account)))
        if growth > 0:
            total = self._bytes + growth
            self._byte_shares.check(account, total, lambda: sum(self._sizes_of(account)))
        if refusal := self._publishing.admission.refuse_commit():
            return refusal
        row = old.row if old else ScheduleRow(self._journal.take_numbers(), *key, b"", 0.0, 0.0)
        since = row.since if old and old.timetable == definition.timetable else self._scheduler.wall
        self._journal.next.changes.schedules[row.id] = row = row._replace(
            definition=packed, since=since
        )
        self._bytes += growth
        self._being_set.add(key)
        is_committed = yield from self._journal.tried()
        self._being_set.remove(key)
        self._soonest = -math.inf
        if not is_committed:
            self._bytes -= growth
            return self._publishing.admission.blocked()
        self.by_key[key] = Schedule(row, definition.timetable)
        return Result(Status.ACCEPTED, 1)

    def remove(self, key: Key) -> Verb[bool]:
        """Return whether there was one."""
        if schedule := (yield from self._settled(key)):
            del self.by_key[key]
            self._bytes -= len(schedule.row.definition)
            self._journal.next.changes.unscheduled.add(schedule.row.id)
            yield from self._journal.stored(Kept.ENDINGS)
        return bool(schedule)

    def describe(self, after: Key, limit: int, account: Rights) -> list[dict[str, object]]:
        keys = (key for key in self.by_key if key > after and account.may_write(key[0]))
        return [self._describe(self.by_key[key]) for key in heapq.nsmallest(limit, keys)]

    def outline(self, schedule: Schedule) -> dict[str, object]:
        """Without the job that it publishes."""
        row, is_taken = schedule.row, self._routes.is_taken(schedule.row.queue)
        return {
            "queue": row.queue.decode(),
            "name": row.name.decode(),
            **schedule.timetable._asdict(),
            "last_at": row.last_at or None,
            "next_at": schedule.next_time(),
            "problem": schedule.problem or (None if is_taken else "no subscription takes it"),
        }

    def stop(self) -> None:
        self._is_stopped = True

    def tick(self) -> None:
        wall = self._scheduler.wall
        if not (self._checked_at <= wall < self._soonest or self._to_check):
            self._to_check, self._soonest = list(self.by_key), math.inf
            self._scheduler.defer(self._check_some)
        self._checked_at = wall

    def _settled(self, key: Key) -> Verb[Schedule | None]:
        """The schedule, once no commit is changing it."""
        while key in self._being_set or (key in self.by_key and self.by_key[key].commits):
            yield from self._journal.stored(Kept.NOTHING)
        return self.by_key.get(key)

    def _sizes_of(self, account: Rights) -> list[int]:
        """An account holds every schedule that it may write, whoever set it."""
        rows = (each.row for each in self.by_key.values())
        return [len(row.definition) for row in rows if account.may_write(row.queue)]

    def _check_some(self) -> None:
        wall, work = self._scheduler.wall, 0
        while self._to_check and work < DUE_PER_TASK:
            if (schedule := self.by_key.get(self._to_check.pop())) and not schedule.waiter:
                if schedule.row.since > wall + SKEW_SECONDS:  # the clock was wrong
                    schedule.move_to(schedule.row._replace(since=wall))
                work += schedule.next_at is None or schedule.next_at <= wall
                if schedule.next_time() > wall:
                    self._soonest = min(self._soonest, schedule.next_time())
                else:
                    self._fire(schedule)
        if work == DUE_PER_TASK:
            self._scheduler.defer(self._check_some)

    def _fire(self, schedule: Schedule, grants: Grants = frozenset()) -> None:
        """Times that passed with no router, or while its queue took nothing, make one job."""
        wall, time, row = self._scheduler.wall, schedule.next_time(), schedule.row
        is_current = self.by_key.get(key := (row.queue, row.name)) is schedule
        if not is_current or key in self._being_set or schedule.commits:
            return
        definition, was_stopped = Definition.unpack(row.definition), time < self._started_at
        if was_stopped or schedule.problem or definition.replace or time < wall - CATCH_UP_SECONDS:
            time = time if schedule.is_unreadable else schedule.timetable.latest(time, wall)
        while time <= wall and not (self._is_stopped or schedule.is_unreadable):
            row = row._replace(last_at=time, since=time)
            options, message = definition.job(row.name, time)
            request = Publish(row.queue, (len(message),), memoryview(message), [options], True)
            request.grants, request.schedule = grants, row
            schedule.commits += 1
            try:
                self._publishing.publish(request, partial(self._fired, schedule, request))
            except Refusal as refusal:
                self._fired(schedule, request, Result.refused(refusal))
            time = math.inf if schedule.problem else schedule.timetable.after(time)

    def _fired(self, schedule: Schedule, request: Publish, result: Result) -> None:
        schedule.commits -= 1
        if result.status is Status.ACCEPTED and request.schedule:
            schedule.move_to(request.schedule)
            self._soonest = min(self._soonest, schedule.next_time())
            if not self._routes[request.queue].groups:  # so the publish had no commit
                run(self._save(schedule))
            return
        schedule.problem = result.why
        self._soonest = min(self._soonest, self._scheduler.wall + RETRY_SECONDS)
        if result.wait and not schedule.waiter:
            (queue, need, fits), turn = result.wait, partial(self._take_turn, schedule)
            schedule.waiter = queue.join(
                need, fits, partial(self._scheduler.defer, turn), request.grants
            )

    def _take_turn(self, schedule: Schedule) -> None:
        waiter, schedule.waiter, self._soonest = schedule.waiter, None, -math.inf
        if waiter:
            waiter.leave()
            self._fire(schedule, waiter.earlier_grants | {waiter.queue})

    def _save(self, schedule: Schedule) -> Verb[None]:
        self._journal.next.changes.schedules[schedule.row.id] = schedule.row
        schedule.commits += 1
        yield from self._journal.tried()
        schedule.commits, self._soonest = schedule.commits - 1, -math.inf

    def _describe(self, schedule: Schedule) -> dict[str, object]:
        definition = Definition.unpack(schedule.row.definition)
        return self.outline(schedule) | {
            "priority": definition.priority,
            "partition": definition.partition.decode() or None,
            "replace": definition.replace,
            "expires": definition.expires or None,
            "headers": definition.headers,
            "payload": definition.payload,
        }
