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

from router.core.agenda import PASS_EFFORT, Agenda
from router.core.backlog import Backlog, Run
from router.core.connection import Connection
from router.core.ledger import Discard, Ledger
from router.core.pages import Pool
from router.core.trim import trim
from router.core.turns import Line, Waiter
from router.wire import frames
from router.wire.batches import pack_lengths

MAX_SET_ASIDE = 128  # with this many returned or delayed, nothing new is handed out
MAX_IN_FLIGHT = 262_144  # in the whole server; beyond it, one for each subscription


@dataclass(frozen=True, slots=True)
class Context:
    """What all subscriptions share."""

    agenda: Agenda
    ledger: Ledger
    pool: Pool
    max_retries: int
    bury: Callable[["Subscription", Run, bytes], None]
    on_shared_room: Callable[[], None]


@dataclass(slots=True, eq=False)
class Member:
    """A subscriber: one connection's place in one subscription."""

    id: int
    subscription: "Subscription"
    connection: Connection
    tag: int
    window: int
    flight: dict[int, float] = field(default_factory=dict)  # number: deadline, earliest first
    acked: int = 0
    waiter: Waiter | None = None  # for room in its connection's range


class Subscription:
    """A group. The other kinds are variations on it."""

    kind = "group"

    def __init__(
        self, context: Context, id: int, pattern: bytes, group: bytes, own_pages: int = 1
    ) -> None:
        self._context, self._agenda, self._ledger = context, context.agenda, context.ledger
        self.id, self.pattern, self.group = id, pattern, group
        self.retry_timeout = self.scan_due = 0.0
        self.backlog = Backlog(context.pool, own_pages, self._on_room)
        self.line = Line(context.agenda)  # refused publishers
        self.members: dict[Member, None] = {}
        self.taken: dict[int, Run] = {}  # by number, oldest first
        self.returned: list[int] = []  # sorted
        self.delayed: list[tuple[float, int]] = []  # a heap of (due, number)
        self._idle: OrderedDict[Member, None] = OrderedDict()  # might take more, next first
        self.acked = self.retries = self.dead = 0
        self.last_refusal: tuple[float, bytes, int] | None = None  # time, queue, bytes needed

    def __len__(self) -> int:
        return self.backlog.waiting + len(self.taken)

    def __bool__(self) -> bool:
        return True

    def __str__(self) -> str:
        if self.group:
            return f"group {self.group.decode()} on {self.pattern.decode()}"
        holders = "".join(f" of client {member.connection}" for member in self.members)
        return f"subscription {self.pattern.decode()}{holders}"

    def has_room(self, size: int) -> bool:
        """Whether it can store a record of `size` bytes without a shared page."""
        if not self.backlog.fits(size) and (page := self.backlog.pinned_page()):
            # One slow job must not use up the only page that its group is sure of.
            left = [number for number, run in self.taken.items() if run.page is page]
            self.backlog.repack(page, [self._single(number) for number in left])
            self._agenda.effort += 5 * len(left) + len(self.taken) // 10
        return self.backlog.fits(size)

    def store(self, envelope: bytes, lengths: tuple[int, ...], payloads: memoryview) -> None:
        self.backlog.append(envelope, lengths, payloads, self._agenda.now)
        self._ledger.copies += len(lengths)
        if self._idle:
            self._agenda.defer(self._dispatch)

    def oldest_age(self) -> float | None:
        if not len(self):
            return None
        oldest = next(iter(self.taken.values())) if self.taken else self.backlog.peek(1)
        return self._agenda.now - oldest.published_at

    def in_flight(self) -> int:
        return len(self.taken) - len(self.returned) - len(self.delayed)

    def is_paused(self) -> bool:
        return len(self.returned) + len(self.delayed) >= MAX_SET_ASIDE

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
        held, member.flight = member.flight, {}
        if broken and len(held) == 1:
            self._retry(member, min(held), b"connection lost", suspect=True)
        elif self.group:
            for run in set(map(self.taken.__getitem__, held)):
                run.suspect |= broken
            self.returned += sorted(held)
            self._agenda.defer(self.returned.sort)  # once, however many members leave together
            self._agenda.effort += len(held) // 8
        self._agenda.defer(self._dispatch)

    def close(self, reason: Discard) -> None:
        """Discard everything. The members have left."""
        self._ledger.discards[reason] += len(self)
        self._ledger.in_flight -= len(self.taken)
        self.taken, self.returned, self.delayed = {}, [], []
        self.backlog.clear()
        self.line.dismiss()

    def ack(self, member: Member, numbers: range) -> None:
        flight, taken, settle = member.flight, self.taken, self.backlog.settle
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
            self._ledger.in_flight -= acked
            trim(flight)
            trim(taken)
            self._offer(member)

    def hold(self, member: Member, numbers: range) -> None:
        flight, deadline = member.flight, self._agenda.now + self.retry_timeout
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
            self._bury(number, reason)

    def scan(self) -> None:
        """Send again what is overdue, and what has been delayed long enough."""
        agenda = self._agenda
        while self.delayed and self.delayed[0][0] <= agenda.now:
            insort(self.returned, heapq.heappop(self.delayed)[1])
            agenda.defer(self._dispatch)
        for member in self.members:
            while member.flight:
                number, deadline = next(iter(member.flight.items()))
                if deadline > agenda.now:
                    break
                if agenda.effort >= PASS_EFFORT:
                    return agenda.defer(self.scan)
                self._take_back(member, number)
                self._retry(member, number, b"timed out")
        return None

    def head(self, tag: int, run: Run) -> bytes:
        """The start of the frame that delivers `run`; its payloads follow."""
        middle = run.envelope + pack_lengths(run.lengths)
        return frames.JOBS.head(len(middle) + run.size, tag, run.first, run.attempt) + middle

    def _window_room(self, member: Member) -> int:
        """How many new messages `member` may be sent."""
        return member.window - len(member.flight)

    def _offer(self, member: Member) -> None:
        if not member.waiter:
            self._idle[member] = None
        if self.backlog.waiting or self.returned:
            self._agenda.defer(self._dispatch)

    def _dispatch(self) -> None:
        """Go once round the idle members, sharing out what waits."""
        served = False
        for others in reversed(range(len(self._idle))):
            if not (self.backlog.waiting or self.returned):
                return
            if served and self._agenda.effort >= PASS_EFFORT:
                break
            member, _ = self._idle.popitem(last=False)
            served |= self._serve(member, share=self.backlog.waiting // (others + 1) + 1)
        if served and self._idle and (self.backlog.waiting or self.returned):
            self._agenda.defer(self._dispatch)

    def _serve(self, member: Member, share: int, has_turn: bool = False) -> bool:
        """Send `member` returned messages, then up to `share` new ones. Return whether any went."""
        served = False
        while not (served and self._agenda.effort >= PASS_EFFORT):
            room = member.connection.output.range_room(has_turn)
            run = self._next_for(member, share, room - frames.JOBS.head_size - 2)
            if run is None:
                break
            head = self.head(member.tag, run)
            if len(head) + run.size > room:
                self._wait_for_range(member, len(head) + run.size)
                return served
            member.connection.output.deliver(head, run.payloads)
            self._agenda.effort += 8 if served else 30  # the first brings a write with it
            if run.first in self.taken:
                self.returned.remove(run.first)
                member.flight[run.first] = self._agenda.now + self.retry_timeout
            else:
                self.backlog.take(run)
                self._hand_out(member, run)
                share -= len(run.lengths)
            served = True
        if len(member.flight) < member.window:
            self._idle[member] = None
        return served

    def _next_for(self, member: Member, share: int, room: int) -> Run | None:
        flight = member.flight
        # A suspect travels alone, so that if it breaks this connection too, it is known to blame.
        if len(flight) >= member.window or (
            len(flight) == 1 and self.taken[next(iter(flight))].suspect
        ):
            return None
        for number in self.returned:
            if self._may_retry(member, run := self.taken[number]):
                return None if run.suspect and flight else self._single(number)
        if not self.backlog.waiting or self.is_paused():
            return None
        allowed = max(MAX_IN_FLIGHT - self._ledger.in_flight, 0 if self.taken else 1)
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
        self.taken.update(dict.fromkeys(numbers, run))
        member.flight.update(dict.fromkeys(numbers, self._agenda.now + self.retry_timeout))
        self._ledger.in_flight += len(numbers)
        self._agenda.effort += len(numbers) // 8

    def _wait_for_range(self, member: Member, need: int) -> None:
        output = member.connection.output
        member.waiter = output.range_line.join(
            need, lambda: output.range_room(True) >= need, partial(self._resume, member)
        )

    def _resume(self, member: Member) -> None:
        assert member.waiter is not None
        member.waiter.leave()
        member.waiter = None
        self._serve(member, member.window, has_turn=True)
        self._agenda.defer(self._dispatch)

    def _take_back(self, member: Member, number: int) -> bool:
        if member.flight.pop(number, None) is None:
            return False
        trim(member.flight)
        self._agenda.effort += 10
        self._offer(member)
        self._agenda.defer(self._dispatch)
        return True

    def _single(self, number: int) -> Run:
        run = self.taken[number] = self.taken[number].only(number)
        return run

    def _retry(
        self, member: Member, number: int, reason: bytes, delay: float = 0, suspect: bool = False
    ) -> None:
        run = self._single(number)
        if run.attempt > self._context.max_retries:
            return self._bury(number, reason)
        run.attempt += 1
        run.failed_by, run.failed_after, run.suspect = member.id, member.acked, suspect
        self.retries += 1
        self._ledger.retries += 1
        return self._put_back(number, delay)

    def _put_back(self, number: int, delay: float) -> None:
        if delay:
            heapq.heappush(self.delayed, (self._agenda.now + delay, number))
        else:
            insort(self.returned, number)

    def _bury(self, number: int, reason: bytes) -> None:
        run = self.taken.pop(number).only(number)
        trim(self.taken)
        self.dead += 1
        self._ledger.dead += 1
        self._ledger.in_flight -= 1
        self._context.bury(self, run, reason)
        self.backlog.settle(run.page, 1)

    def _count_acks(self, count: int) -> None:
        self.acked += count
        self._ledger.acked += count

    def _on_room(self, shared: bool) -> None:
        self.line.nudge()
        if shared:
            self._agenda.defer(self._context.on_shared_room)
