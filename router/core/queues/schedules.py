"""Publishing a job at each of a schedule's times, in the commit that moves the schedule on."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import msgpack

from router.core.queues.admission import Admission
from router.core.queues.consumer import Rights
from router.core.queues.messages import Publish, Result, Then
from router.core.queues.publishing import Publishing
from router.core.queues.registry import Registry
from router.core.shares import Shares
from router.store.records import ScheduleRow
from router.wire.errors import Refusal
from router.wire.headers import pack_headers
from router.wire.limits import MAX_RESULT, check_payload
from router.wire.options import JobOptions
from router.wire.timetable import Timetable
from router.wire.vocabulary import Status

MAX_SCHEDULES = 10_000
MAX_BYTES = 16 * 2**20  # in all their definitions
RETRY_SECONDS = 1.0
SKEW_SECONDS = 60  # if the clock goes back by less, a schedule waits for it
DUE_PER_TASK = 8

Key = tuple[bytes, bytes]  # a queue and a name


class Definition(NamedTuple):
    timetable: Timetable
    payload: bytes
    headers: dict[str, str]
    priority: int = 0
    partition: bytes = b""
    replace: bool = False

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        try:
            timetable, *rest = msgpack.unpackb(packed)
            return cls(Timetable(*timetable), *rest)
        except (ValueError, TypeError):  # it is listed, with a fault, until it is set or removed
            return cls(Timetable("?", None, "UTC"), b"", {})

    def job(self, name: bytes, time: float) -> tuple[JobOptions, bytes]:
        """With `replace`, the schedule's name is the key."""
        headers = pack_headers(self.headers | {"scheduled-for": self.timetable.show(time)})
        key = name if self.replace else b""
        options = JobOptions(True, self.priority, 0, 0, self.partition, key, self.replace)
        return options, headers + self.payload


@dataclass(slots=True, eq=False)
class Schedule:
    row: ScheduleRow
    timetable: Timetable
    next_at: float | None = None  # until it has been worked out, which is slow for many at once
    problem: str = ""  # why its last publish was not accepted
    is_unreadable: bool = False  # then it is late for good, and publishes nothing

    def next_time(self) -> float:
        if self.next_at is None and (fault := self.timetable.fault()):
            self.next_at, self.is_unreadable = self.row.since, True
            self.problem = f"{fault}, so set it again"
        if self.next_at is None:
            self.next_at = self.timetable.after(self.row.since)
            if self.next_at == self.row.last_at:  # the clock has been put back
                self.next_at = self.timetable.after(self.next_at)
        return self.next_at

    def outline(self) -> dict[str, object]:
        """Without the job that it publishes."""
        return {
            "queue": self.row.queue.decode(),
            "name": self.row.name.decode(),
            **self.timetable._asdict(),
            "last_at": self.row.last_at or None,
            "next_at": self.next_time(),
            "problem": self.problem or None,
        }

    def move_to(self, row: ScheduleRow) -> None:
        self.row, self.next_at, self.problem = row, None, ""


class _Save(NamedTuple):
    finish: Callable[[bool], None]


class Schedules:
    def __init__(
        self,
        registry: Registry,
        publishing: Publishing,
        admission: Admission,
        stored: list[ScheduleRow],
    ) -> None:
        self._registry, self._publishing, self._admission = registry, publishing, admission
        self._transactions, self._scheduler = registry.transactions, registry.storage.scheduler
        self.by_key = {
            (row.queue, row.name): Schedule(row, Definition.unpack(row.definition).timetable)
            for row in stored
        }
        self._bytes = sum(len(row.definition) for row in stored)
        reporting = registry.storage.counters, self._scheduler
        self._shares = Shares("schedules", MAX_SCHEDULES, *reporting)
        self._byte_shares = Shares("bytes of schedules", MAX_BYTES, *reporting)
        self._changing: set[Key] = set()  # whose rows await a commit
        self._to_check: list[Key] = []
        self._soonest = self._checked_at = -math.inf
        self._stopped = False

    def set(self, account: Rights, key: Key, definition: Definition, then: Then) -> None:
        """It begins from now, unless its times are as they were. The count is 1 for a change."""
        self._registry.check_enabled()
        check_payload(len(definition.payload), MAX_RESULT)
        definition.job(key[1], 0.001)[0].check(0)
        packed, old = (
            msgpack.packb(definition._replace(headers=dict(sorted(definition.headers.items())))),
            self.by_key.get(key),
        )
        growth = len(packed) - (len(old.row.definition) if old else 0)
        if not old:
            count = len(self.by_key) + len(self._changing - self.by_key.keys()) + 1
            self._shares.check(account, count, lambda: len(self._sizes_of(account)))
        if growth > 0:
            total = self._bytes + growth
            self._byte_shares.check(account, total, lambda: sum(self._sizes_of(account)))
        if key in self._changing:
            return self._transactions.after_removals(
                partial(self._set_later, account, key, definition, then)
            )
        if old and old.row.definition == packed:
            return then(Result(Status.ACCEPTED))
        if refusal := self._admission.refuse_commit():
            return then(refusal)
        row = (
            old.row
            if old
            else ScheduleRow(self._registry.storage.ledger.new_id(), *key, b"", 0.0, 0.0)
        )
        is_as_before = old and old.timetable == definition.timetable
        row = row._replace(
            definition=packed, since=row.since if is_as_before else self._scheduler.wall
        )
        self._bytes += growth
        return self._save(
            row, partial(self._was_set, Schedule(row, definition.timetable), growth, then)
        )

    def remove(self, key: Key, then: Callable[[bool], None]) -> None:
        """`then` is given whether there was one."""
        if key in self._changing:
            self._transactions.after_removals(partial(self.remove, key, then))
        elif schedule := self.by_key.pop(key, None):
            self._bytes -= len(schedule.row.definition)
            self._transactions.delete_schedule(schedule.row.id)
            self._transactions.after_removals(partial(then, True))
        else:
            then(False)

    def describe(
        self, after: Key, limit: int, accepts: Callable[[bytes], bool]
    ) -> list[dict[str, object]]:
        keys = heapq.nsmallest(
            limit, (key for key in self.by_key if key > after and accepts(key[0]))
        )
        return [_describe(self.by_key[key], self._registry) for key in keys]

    def stop(self) -> None:
        self._stopped = True

    def tick(self) -> None:
        wall = self._scheduler.wall
        if not (self._checked_at <= wall < self._soonest or self._to_check):
            self._to_check, self._soonest = list(self.by_key), math.inf
            self._scheduler.defer(self._check_some)
        self._checked_at = wall

    def _sizes_of(self, account: Rights) -> list[int]:
        """An account holds every schedule that it may write, whoever set it."""
        rows = (each.row for each in self.by_key.values())
        return [len(row.definition) for row in rows if account.may_write(row.queue)]

    def _check_some(self) -> None:
        wall, work = self._scheduler.wall, 0
        while self._to_check and work < DUE_PER_TASK and not self._stopped:
            schedule = self.by_key.get(key := self._to_check.pop())
            if schedule and key not in self._changing:
                if schedule.row.since > wall + SKEW_SECONDS:  # the clock was wrong
                    schedule.move_to(schedule.row._replace(since=wall))
                work += schedule.next_at is None or schedule.next_at <= wall
                if schedule.next_time() > wall:
                    self._soonest = min(self._soonest, schedule.next_time())
                elif not schedule.is_unreadable:
                    self._fire(schedule, wall)
        if work == DUE_PER_TASK:
            self._scheduler.defer(self._check_some)

    def _fire(self, schedule: Schedule, wall: float) -> None:
        time = schedule.timetable.latest(schedule.next_time(), wall)
        row = schedule.row._replace(last_at=time, since=time)
        options, message = Definition.unpack(row.definition).job(row.name, time)
        request = Publish(
            row.queue, (len(message),), memoryview(message), [options], True, schedule=row
        )
        self._changing.add((row.queue, row.name))
        try:
            self._publishing.publish(request, partial(self._fired, schedule, row))
        except Refusal as refusal:
            self._fired(schedule, row, Result(Status.REFUSED, why=str(refusal)))

    def _fired(self, schedule: Schedule, row: ScheduleRow, result: Result) -> None:
        self._changing.remove((row.queue, row.name))
        if result.status is not Status.ACCEPTED:
            schedule.problem = result.why
            self._soonest = min(self._soonest, self._scheduler.wall + RETRY_SECONDS)
            return
        schedule.move_to(row)
        self._soonest = min(self._soonest, schedule.next_time())
        if not self._registry.has_group(row.queue):  # so the publish had no commit
            self._save(row, lambda _: None)

    def _save(self, row: ScheduleRow, then: Callable[[bool], None]) -> None:
        def finish(committed: bool) -> None:
            self._changing.remove((row.queue, row.name))
            self._soonest = -math.inf
            then(committed)

        self._changing.add((row.queue, row.name))
        self._transactions.put_schedule(row)
        self._transactions.add(_Save(finish))

    def _set_later(self, account: Rights, key: Key, definition: Definition, then: Then) -> None:
        try:
            self.set(account, key, definition, then)
        except Refusal as refusal:
            then(Result.refused(refusal))

    def _was_set(self, schedule: Schedule, growth: int, then: Then, committed: bool) -> None:
        if committed:
            self.by_key[schedule.row.queue, schedule.row.name] = schedule
        else:
            self._bytes -= growth
        then(Result(Status.ACCEPTED, 1) if committed else self._admission.blocked())


def _describe(schedule: Schedule, registry: Registry) -> dict[str, object]:
    definition = Definition.unpack(schedule.row.definition)
    is_taken = registry.route(schedule.row.queue).targets
    return schedule.outline() | {
        "problem": schedule.problem or (None if is_taken else "no subscription takes it"),
        "priority": definition.priority,
        "partition": definition.partition.decode() or None,
        "replace": definition.replace,
        "headers": definition.headers,
        "payload": definition.payload,
    }
