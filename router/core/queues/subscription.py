"""What every subscription does: it shares its messages among its members, within their windows."""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from router.core.counters import Counters, Discard
from router.core.large_memory import LargeMemory
from router.core.queues.consumer import Run
from router.core.queues.member import Ending, Member
from router.core.queues.messages import Messages
from router.core.scheduler import Scheduler
from router.core.trim import trim
from router.core.wait_queue import WaitQueue
from router.wire.limits import MAX_WINDOW_BYTES
from router.wire.policy import Policy

MAX_IN_FLIGHT = 262_144  # in the whole server; beyond it, one for each subscription
RUNS_PER_TASK = 32
TIMEOUTS_PER_TASK = 64


@dataclass(frozen=True, slots=True)
class Context:
    """What all subscriptions share."""

    scheduler: Scheduler
    counters: Counters
    large_memory: LargeMemory
    policy: Policy  # the default


class Claim(NamedTuple):
    """How a publish asks for room."""

    groups: int  # that it goes to, which all draw on what is free in the store
    others: int  # the other subscriptions, which all draw on the free pages
    waits_for_commit: bool
    large: int = 0  # the size of its one message, if that travels in parts
    is_follow_up: bool = False
    is_mixed: bool = False  # its messages have different options, and so take more room
    granted: bool = False  # it has waited here, and there was room for it then
    has_room: bool = False  # what it brings is counted here already


class BusyAnswer(NamedTuple):
    at: float
    queue: bytes
    need: int  # bytes


class Subscription:
    def __init__(self, context: Context, id: int, pattern: bytes) -> None:
        self._scheduler, self._counters = context.scheduler, context.counters
        self._default_policy = context.policy
        self.id, self.pattern = id, pattern
        self.members: dict[Member, None] = {}
        self.publishers = WaitQueue(context.scheduler)  # those that got Busy
        self.last_busy: BusyAnswer | None = None
        self.acked = self.retries = self.died = 0
        self.closed = False
        self._idle: OrderedDict[Member, None] = OrderedDict()  # might take more, next first

    @abstractmethod
    def __len__(self) -> int:
        """Its unsettled messages, wherever they are."""

    def __bool__(self) -> bool:
        return True

    # Publishing.

    def room(self, claim: Claim) -> int:
        """The bytes that it can take now, counting two for each message's length."""
        return 0

    def prepare(self, parts: list[Messages]) -> None:
        """Keep room for messages that await a commit. One of the next two methods will follow."""

    def commit(self, parts: list[Messages]) -> None:
        """Take them."""

    def roll_back(self, parts: list[Messages]) -> None:
        """Free that room."""

    def note_busy(self, queue: bytes, need: int) -> str:
        """Return what to tell the publisher."""
        self.last_busy = BusyAnswer(self._scheduler.now, queue, need)
        return f"{self} is full"

    # Members.

    def join(self, member: Member) -> None:
        self.members[member] = None

    def resize(self, member: Member, window: int) -> None:
        member.resize(window)
        self.offer(member)

    def leave(self, member: Member, ending: Ending) -> None:
        del self.members[member]
        self._idle.pop(member, None)
        trim(self.members)
        trim(self._idle)

    def offer(self, member: Member) -> None:
        """`member` may have room for more."""
        if member in self.members:
            self._idle[member] = None
        self._wake()

    def serve(self, member: Member) -> None:
        """Hand out to `member` now, since room is being kept for it."""
        self._serve(member, member.window, partial(self._peek, member))
        self._wake()

    def close(self, reason: Discard) -> None:
        """Discard everything. The members have left."""
        self.closed = True
        self._discard(reason, len(self))
        self.publishers.wake_all()

    # Settling. Each touches only what `member` holds.

    def hold(self, member: Member, numbers: range) -> None:
        """Start their retry timeouts again."""
        member.hold(numbers, self._scheduler.now)

    @abstractmethod
    def ack(self, member: Member, numbers: range) -> None: ...

    def nack(self, member: Member, number: int, delay: float, reason: bytes) -> None:
        """Have it sent again after `delay`, at the cost of a retry."""

    def release(self, member: Member, number: int) -> None:
        """Have it sent again, at no cost."""

    def report_progress(self, member: Member, number: int, text: bytes) -> None:
        """Keep it for as long as the job is in flight."""

    def reject(self, member: Member, number: int, reason: bytes) -> None:
        """Make it a dead letter."""

    # For the status.

    @abstractmethod
    def size(self) -> int:
        """The bytes that it takes up."""

    @abstractmethod
    def in_flight(self) -> int: ...

    def delayed(self) -> int:
        return 0

    def held_back(self) -> int:
        return 0

    def waiting(self) -> int:
        return max(0, len(self) - self.in_flight() - self.delayed())

    def is_attended(self) -> bool:
        """A member with a window of 0 takes nothing, so it counts only while it runs a job."""
        return any(member.window or member.unacked for member in self.members)

    def is_paused(self) -> bool:
        return False

    def hung_members(self) -> list[Member]:
        """Those that have let a job time out, or have fallen silent while they hold one."""
        return []

    def is_failing(self) -> bool:
        """Whether so many of its messages have failed that it holds the rest back."""
        return False

    def oldest_age(self) -> float | None:
        return None

    # Handing out.

    @abstractmethod
    def _peek(self, member: Member, most: int, room: int) -> Run | None:
        """What `member` should get next: up to `most` messages in `room` bytes.

        If the first message alone is larger than that, it is given all the same.
        """

    @abstractmethod
    def _hand_out(self, member: Member, run: Run) -> None:
        """Note that what `_peek` gave has been taken."""

    def _window_room(self, member: Member) -> int:
        return member.window - len(member.unacked)

    def _wake(self) -> None:
        """There may be something to hand out."""
        if self.members and len(self):
            self._scheduler.repeat(self._tick)
            if self._idle:
                self._scheduler.defer(self._dispatch)

    def _tick(self) -> None:
        """Time out what is overdue, and hand out whatever was only waiting for time to pass."""
        if not (self.members and len(self)):
            return self._scheduler.stop_repeating(self._tick)
        most, now = TIMEOUTS_PER_TASK, self._scheduler.now
        for member in self.members:
            if member.unacked:
                member.tick(now)
                for number in member.overdue(now, most):
                    self.nack(member, number, 0, b"timed out")
                    member.note_timeout(now)
                    most -= 1
                if not most:
                    return self._scheduler.defer(self._tick)
        return self._wake()

    def _dispatch(self) -> None:
        """Go round the idle members, giving each an equal share of what waits."""
        runs = 0
        for others in reversed(range(len(self._idle))):
            if runs >= RUNS_PER_TASK or not self._may_have_more():
                break
            member, _ = self._idle.popitem(last=False)
            share = self.waiting() // (others + 1) + 1
            runs += self._serve(member, share, partial(self._peek, member))
        if runs and self._idle and self._may_have_more():
            self._scheduler.defer(self._dispatch)

    @abstractmethod
    def _may_have_more(self) -> bool:
        """False if no member could be given anything now."""

    def _serve(self, member: Member, share: int, peek: Callable[[int, int], Run | None]) -> int:
        """Give `member` up to `share` messages from `peek`. Return in how many runs."""
        consumer, runs, most = member.consumer, 0, self._window_room(member)
        while share > 0 and most > 0 and runs < RUNS_PER_TASK and (room := consumer.room()):
            allowed = MAX_IN_FLIGHT - self._counters.in_flight
            if allowed <= 0 and self.in_flight():
                break
            run, held = peek(min(most, share, max(allowed, 1)), room), member.unacked_bytes
            if run is None or (held and held + len(run.payloads) > MAX_WINDOW_BYTES):
                break
            if not consumer.take(run):
                break
            self._hand_out(member, run)
            share, most, runs = share - len(run.lengths), most - len(run.lengths), runs + 1
        if most > 0 and consumer.room():
            self._idle[member] = None
        return runs

    def _discard(self, reason: Discard, count: int) -> None:
        self._counters.discard(reason, count, self._scheduler.now, self.pattern)

    def _count_acks(self, count: int) -> None:
        self.acked += count
        self._counters.acked += count

    def _count_retry(self) -> None:
        self.retries += 1
        self._counters.retries += 1

    def _count_death(self) -> None:
        self.died += 1
        self._counters.dead += 1
