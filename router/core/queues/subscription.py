"""A subscription: its backlog, its members, and their windows.

Each message in it is in exactly one place: waiting in the backlog, or taken. A taken message is in
one member's flight, returned (to go out again as soon as possible), or delayed.
"""

import heapq
from bisect import insort
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from router.core.connections.connection import Connection
from router.core.counters import Counters, Discard
from router.core.queues.backlog import Backlog, Run
from router.core.queues.pages import Pool
from router.core.scheduler import Scheduler
from router.core.trim import trim
from router.core.wait_queue import Waiter, WaitQueue
from router.wire import frames
from router.wire.batches import pack_lengths

MAX_PENDING_RETRIES = 128  # with this many returned or delayed, nothing new is handed out
MAX_IN_FLIGHT = 262_144  # in the whole server; beyond it, one for each subscription


@dataclass(frozen=True, slots=True)
class Context:
    """What all subscriptions share."""

    scheduler: Scheduler
    counters: Counters
    pool: Pool
    max_retries: int
    dead_letter: Callable[["Subscription", Run, bytes], None]
    on_shared_room: Callable[[], None]


@dataclass(slots=True, eq=False)
class Member:
    """A subscriber: one connection's place in one subscription."""

    id: int
    subscription: "Subscription"
    connection: Connection
    tag: int
    window: int
    in_flight: dict[int, float] = field(default_factory=dict)  # number: deadline, earliest first
    acked: int = 0
    waiter: Waiter | None = None  # for room in its connection's range


class Subscription:
    """A group. The other kinds are variations on it."""

    kind = "group"

    def __init__(
        self, context: Context, id: int, pattern: bytes, group: bytes, own_pages: int = 1
    ) -> None:
        self._context, self._scheduler, self._counters = (
            context,
            context.scheduler,
            context.counters,
        )
        self.id, self.pattern, self.group = id, pattern, group
        self.retry_timeout = self.scan_due = 0.0
        self.backlog = Backlog(context.pool, own_pages, self._on_room)
        self.publishers = WaitQueue(context.scheduler)  # refused publishers
        self.members: dict[Member, None] = {}
        self.unacked: dict[int, Run] = {}  # by number, oldest first
        self.redeliveries: list[int] = []  # sorted
        self.delayed: list[tuple[float, int]] = []  # a heap of (due, number)
        self._idle: OrderedDict[Member, None] = OrderedDict()  # might take more, next first
        self.acked = self.retries = self.dead = 0
        self.last_refusal: tuple[float, bytes, int] | None = None  # time, queue, bytes needed

    def __len__(self) -> int:
        return self.backlog.waiting + len(self.unacked)

    def __bool__(self) -> bool:
        return True

    def __str__(self) -> str:
        if self.group:
            return f"group {self.group.decode()} on {self.pattern.decode()}"
        holders = "".join(f" of client {member.connection}" for member in self.members)
        return f"subscription {self.pattern.decode()}{holders}"

    def has_room(self, size: int) -> bool:
        """Whether it can store a record of `size` bytes without a shared page."""
        return self.backlog.fits(size)

    def repack_for(self, size: int) -> None:
        if not self.backlog.fits(size) and (page := self.backlog.pinned_page()):
            # One slow job must not use up the only page that its group is sure of.
            left = [number for number, run in self.unacked.items() if run.page is page]
            self.backlog.repack(page, [self._single(number) for number in left])

    def store(self, envelope: bytes, lengths: tuple[int, ...], payloads: memoryview) -> None:
        self.backlog.append(envelope, lengths, payloads, self._scheduler.now)
        self._counters.copies += len(lengths)
        if self._idle:
            self._scheduler.defer(self._dispatch)

    def oldest_age(self) -> float | None:
        if not len(self):
            return None
        oldest = next(iter(self.unacked.values())) if self.unacked else self.backlog.peek(1)
        return self._scheduler.now - oldest.published_at

    def in_flight(self) -> int:
        return len(self.unacked) - len(self.redeliveries) - len(self.delayed)

    def is_paused(self) -> bool:
        return len(self.redeliveries) + len(self.delayed) >= MAX_PENDING_RETRIES

    def join(self, member: Member) -> None:
        self.members[member] = None
        self._offer(member)

    def leave(self, member: Member, broken: bool) -> None:
        """Take back what `member` holds. It costs an attempt only if one message is to blame."""
        del self.members[member]
        self._idle.pop(member, None)
        trim(self.members)
        trim(self._idle)
        if member.waiter:
            member.waiter.leave()
        held, member.in_flight = member.in_flight, {}
        if broken and len(held) == 1:
            self._retry(member, min(held), b"connection lost", suspect=True)
        elif self.group:
            for run in set(map(self.unacked.__getitem__, held)):
                run.suspect |= broken
            self.redeliveries += sorted(held)
            self._scheduler.defer(
                self.redeliveries.sort
            )  # once, however many members leave together
        self._scheduler.defer(self._dispatch)

    def close(self, reason: Discard) -> None:
        """Discard everything. The members have left."""
        self._counters.discards[reason] += len(self)
        self._counters.in_flight -= len(self.unacked)
        self.unacked, self.redeliveries, self.delayed = {}, [], []
        self.backlog.clear()
        self.publishers.wake_all()

    def ack(self, member: Member, numbers: range) -> None:
        flight, taken, settle = member.in_flight, self.unacked, self.backlog.settle
        before = len(taken)
        page, count = None, 0  # neighbours share a page, so it is settled once for them all
        for number in numbers:
            if flight.pop(number, None) is not None:
                if (holder := taken.pop(number).page) is not page:
                    if page:
                        settle(page, count)
                    page, count = holder, 0
                count += 1
        if page:
            settle(page, count)
            acked = before - len(taken)
            member.acked += acked
            self._count_acks(acked)
            self._counters.in_flight -= acked
            trim(flight)
            trim(taken)
            self._offer(member)

    def hold(self, member: Member, numbers: range) -> None:
        flight, deadline = member.in_flight, self._scheduler.now + self.retry_timeout
        for number in numbers:
            if flight.pop(number, None) is not None:
                flight[number] = deadline

    def nack(self, member: Member, number: int, delay: float) -> None:
        if self._take_back(member, number):
            self._retry(member, number, b"nacked", delay)

    def release(self, member: Member, number: int) -> None:
        if self._take_back(member, number):
            self._put_back(number, 0)

    def reject(self, member: Member, number: int, reason: bytes) -> None:
        if self._take_back(member, number):
            self._dead_letter(number, reason)

    def scan(self) -> None:
        """Send again what is overdue, and what has been delayed long enough."""
        scheduler = self._scheduler
        while self.delayed and self.delayed[0][0] <= scheduler.now:
            insort(self.redeliveries, heapq.heappop(self.delayed)[1])
            scheduler.defer(self._dispatch)
        budget = 128
        for member in self.members:
            while member.in_flight:
                number, deadline = next(iter(member.in_flight.items()))
                if deadline > scheduler.now:
                    break
                if (budget := budget - 1) < 0:
                    return scheduler.defer(self.scan)
                self._take_back(member, number)
                self._retry(member, number, b"timed out")
        return None

    def head(self, tag: int, run: Run) -> bytes:
        """The start of the frame that delivers `run`; its payloads follow."""
        middle = run.envelope + pack_lengths(run.lengths)
        return frames.JOBS.head(len(middle) + run.size, tag, run.first, run.attempt) + middle

    def _window_room(self, member: Member) -> int:
        """How many new messages `member` may be sent."""
        return member.window - len(member.in_flight)

    def _offer(self, member: Member) -> None:
        if not member.waiter:
            self._idle[member] = None
        if self.backlog.waiting or self.redeliveries:
            self._scheduler.defer(self._dispatch)

    def _dispatch(self) -> None:
        """Go once round the idle members, sharing out what waits."""
        served = False
        for others in reversed(range(len(self._idle))):
            if not (self.backlog.waiting or self.redeliveries):
                return
            if served:
                break
            member, _ = self._idle.popitem(last=False)
            served |= self._serve(member, share=self.backlog.waiting // (others + 1) + 1)
        if served and self._idle and (self.backlog.waiting or self.redeliveries):
            self._scheduler.defer(self._dispatch)

    def _serve(self, member: Member, share: int, granted: bool = False) -> bool:
        """Send `member` returned messages, then up to `share` new ones. Return whether any went."""
        served = False
        while True:
            room = member.connection.output.buffer_room(granted)
            run = self._next_for(member, share, room - frames.JOBS.head_size - 2)
            if run is None:
                break
            head = self.head(member.tag, run)
            if len(head) + run.size > room:
                self._wait_for_buffer(member, len(head) + run.size)
                return served
            member.connection.output.deliver(head, run.payloads)
            if run.first in self.unacked:
                self.redeliveries.remove(run.first)
                member.in_flight[run.first] = self._scheduler.now + self.retry_timeout
            else:
                self.backlog.take(run)
                self._hand_out(member, run)
                share -= len(run.lengths)
            served = True
        if len(member.in_flight) < member.window:
            self._idle[member] = None
        return served

    def _next_for(self, member: Member, share: int, room: int) -> Run | None:
        flight = member.in_flight
        # A suspect travels alone, so that if it breaks this connection too, it is known to blame.
        if len(flight) >= member.window or (
            len(flight) == 1 and self.unacked[next(iter(flight))].suspect
        ):
            return None
        for number in self.redeliveries:
            if self._may_retry(member, run := self.unacked[number]):
                return None if run.suspect and flight else self._single(number)
        if not self.backlog.waiting or self.is_paused():
            return None
        allowed = max(MAX_IN_FLIGHT - self._counters.in_flight, 0 if self.unacked else 1)
        most = min(share, allowed, self._window_room(member))
        return self.backlog.peek(most, room) if most > 0 else None

    def _may_retry(self, member: Member, run: Run) -> bool:
        """A retry is for another member, unless all are busy and this one has since done well."""
        if run.failed_by != member.id or len(self.members) == 1:
            return True
        has_nothing_else = self.is_paused() or not self.backlog.waiting
        return member.acked > run.failed_after and has_nothing_else and not self._idle

    def _hand_out(self, member: Member, run: Run) -> None:
        numbers = list(range(run.first, run.first + len(run.lengths)))
        self.unacked.update(dict.fromkeys(numbers, run))
        member.in_flight.update(dict.fromkeys(numbers, self._scheduler.now + self.retry_timeout))
        self._counters.in_flight += len(numbers)

    def _wait_for_buffer(self, member: Member, need: int) -> None:
        output = member.connection.output
        member.waiter = output.buffer_waiters.join(
            need, lambda: output.buffer_room(True) >= need, partial(self._resume, member)
        )

    def _resume(self, member: Member) -> None:
        assert member.waiter is not None
        member.waiter.leave()
        member.waiter = None
        self._serve(member, member.window, granted=True)
        self._scheduler.defer(self._dispatch)

    def _take_back(self, member: Member, number: int) -> bool:
        if member.in_flight.pop(number, None) is None:
            return False
        trim(member.in_flight)
        self._offer(member)
        self._scheduler.defer(self._dispatch)
        return True

    def _single(self, number: int) -> Run:
        run = self.unacked[number] = self.unacked[number].only(number)
        return run

    def _retry(
        self, member: Member, number: int, reason: bytes, delay: float = 0, suspect: bool = False
    ) -> None:
        run = self._single(number)
        if run.attempt > self._context.max_retries:
            return self._dead_letter(number, reason)
        run.attempt += 1
        run.failed_by, run.failed_after, run.suspect = member.id, member.acked, suspect
        self.retries += 1
        self._counters.retries += 1
        return self._put_back(number, delay)

    def _put_back(self, number: int, delay: float) -> None:
        if delay:
            heapq.heappush(self.delayed, (self._scheduler.now + delay, number))
        else:
            insort(self.redeliveries, number)

    def _dead_letter(self, number: int, reason: bytes) -> None:
        run = self.unacked.pop(number).only(number)
        trim(self.unacked)
        self.dead += 1
        self._counters.dead += 1
        self._counters.in_flight -= 1
        self._context.dead_letter(self, run, reason)
        self.backlog.settle(run.page, 1)

    def _count_acks(self, count: int) -> None:
        self.acked += count
        self._counters.acked += count

    def _on_room(self, shared: bool) -> None:
        self.publishers.wake()
        if shared:
            self._scheduler.defer(self._context.on_shared_room)
