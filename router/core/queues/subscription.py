"""What every kind of subscription has: members, publishers that wait, and figures."""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from router.core.counters import Counters, Discard
from router.core.large_memory import LargeMemory
from router.core.queues.member import Ending, Member
from router.core.scheduler import Scheduler
from router.core.trim import trim
from router.core.wait_queue import WaitQueue
from router.wire.policy import Policy
from router.wire.vocabulary import Verdict

MAX_IN_FLIGHT = 262_144  # in the whole server, by weight
WEIGHT_BYTES = 512  # a message weighs 1, and 1 more for each of these that memory keeps of it
RUNS_PER_TASK = 64
TIMED_OUT = b"timed out"
TIMEOUTS_PER_TASK = 64


@dataclass(frozen=True, slots=True)
class Context:
    """What all subscriptions share."""

    scheduler: Scheduler
    counters: Counters
    large_memory: LargeMemory
    policy: Policy  # the default


class Demand(Struct):
    """How a publish asks for room."""

    groups: int  # that it goes to, which all draw on what is free in the store
    others: int  # the other subscriptions, which all draw on the free pages
    large: int = 0  # the size of its one message, if that travels in parts
    is_follow_up: bool = False


class BusyAnswer(NamedTuple):
    at: float
    queue: bytes
    need: int  # bytes


class Subscription:
    is_stored = False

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

    def room(self, demand: Demand, granted: bool = False) -> int:
        """The bytes that it can take now. It has `granted` them to a publisher that waited."""
        return 0

    def note_busy(self, queue: bytes, need: int) -> str:
        """Return what to tell the publisher."""
        self.last_busy = BusyAnswer(self._scheduler.now, queue, need)
        return f"{self} is full"

    # Members.

    def join(self, member: Member) -> None:
        self.members[member] = None

    def resize(self, member: Member, window: int) -> None:
        member.window = window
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
        self.wake()

    def serve(self, member: Member) -> None:
        """Hand out to `member` now, since room is being kept for it."""
        self._serve(member, member.window)
        self.wake()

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

    def settle(
        self, member: Member, number: int, verdict: Verdict, delay: float = 0, reason: bytes = b""
    ) -> None:
        """With anything but an Ack."""

    def report_progress(self, member: Member, number: int, text: bytes) -> None:
        """Keep it for as long as the job is in flight."""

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

    def _serve(self, member: Member, share: int) -> int:
        """Give it up to `share` messages, and return how many. If it has room left, it is idle."""
        return 0

    def _dispatch(self) -> None:
        """Go round the idle members, giving each an equal share of what waits."""
        idle, waiting, served = self._idle, self.waiting(), 0
        for others in reversed(range(len(idle))):
            if served == RUNS_PER_TASK or not self._may_have_more():
                break
            count = self._serve(idle.popitem(last=False)[0], max(0, waiting) // (others + 1) + 1)
            waiting, served = waiting - count, served + bool(count)
        if served and idle and self._may_have_more():
            self._scheduler.defer(self._dispatch)

    def _may_have_more(self) -> bool:
        """False if no member could be given anything now."""
        return False

    def wake(self) -> None:
        """There may be something to hand out."""
        if self.members and len(self):
            self._scheduler.repeat(self._tick)
            if self._idle:
                self._scheduler.defer(self._dispatch)

    def _tick(self) -> None:
        """Time out what is overdue, and hand out whatever was only waiting for time to pass."""
        if not (self.members and len(self)):
            self._scheduler.stop_repeating(self._tick)
        elif self._time_out(self.members):
            self.wake()

    def _time_out(self, members: Iterable[Member]) -> bool:
        """Return False if there are more, for which `_tick` will be called again."""
        most, now = TIMEOUTS_PER_TASK, self._scheduler.now
        for member in members:
            if member.unacked:
                member.tick(now)
                for number in member.overdue(now, most):
                    self.settle(member, number, Verdict.NACK, 0, TIMED_OUT)
                    member.note_timeout(now)
                    most -= 1
                if not most:
                    self._scheduler.defer(self._tick)
                    return False
        return True

    def _may_send(self) -> int:
        """How many more the server's limit allows. Beyond it, each subscription may have one."""
        allowed = MAX_IN_FLIGHT - self._counters.in_flight
        return allowed if allowed > 0 else int(not self.in_flight())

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
