"""Subscriptions with one member and a backlog in pages, and the lossy kinds of those."""

from abc import abstractmethod
from collections import deque
from itertools import repeat

from router.core.counters import Discard
from router.core.queues.member import Member, Run
from router.core.queues.memory.backlog import PagedBacklog, Pool
from router.core.queues.messages import Messages
from router.core.queues.subscription import RUNS_PER_TASK, Context, Demand, Subscription
from router.core.region import PAGE_BYTES
from router.wire.limits import MAX_PAYLOAD, MAX_WINDOW_BYTES


class PagedSubscription(Subscription):
    def __init__(self, context: Context, pool: Pool, id: int, pattern: bytes) -> None:
        super().__init__(context, id, pattern)
        self._pool, self._memory = pool, context.large_memory
        self.backlog = PagedBacklog(pool, context.large_memory, self.publishers.wake)

    def __str__(self) -> str:
        holders = "".join(f" of client {member.client}" for member in self.members)
        return f"subscription {self.pattern.decode()}{holders}"

    def append(self, messages: Messages) -> None:
        """The caller has checked its `room`."""
        self._counters.copies += len(messages.lengths)
        if self.closed:  # while they awaited their commit
            self._discard(Discard.SUBSCRIPTION_ENDED, len(messages.lengths))
        else:
            self.backlog.append(messages)
            self.wake()

    def extend(self, parts: list[Messages]) -> None:
        for part in parts:
            self.append(part)

    def prepare(self, parts: list[Messages]) -> None:
        """Keep room for messages that await a commit. `commit` will follow."""

    def commit(self, parts: list[Messages], is_committed: bool) -> None:
        if is_committed:
            self.extend(parts)

    def close(self, reason: Discard) -> None:
        super().close(reason)
        self.backlog.clear()

    def _serve(self, member: Member, share: int) -> int:
        consumer, most, given = member.consumer, self._window_room(member), 0
        for _ in range(RUNS_PER_TASK):
            count, room = min(min(most, share) - given, self._may_send()), consumer.room()
            run = self._peek(member, count, room) if count > 0 and room else None
            held = member.unacked_bytes
            if run is None or (held and held + len(run.payloads) > MAX_WINDOW_BYTES):
                break
            if not consumer.take(run):
                break
            self._hand_out(member, run)
            given += len(run.lengths)
        if given < most and consumer.room():
            self._idle[member] = None
        return given

    def _window_room(self, member: Member) -> int:
        return member.window - len(member.unacked)

    @abstractmethod
    def _peek(self, member: Member, most: int, room: int) -> Run | None:
        """What `member` should get next: up to `most` messages in `room` bytes.

        If the first message alone is larger than that, it is given all the same.
        """

    @abstractmethod
    def _hand_out(self, member: Member, run: Run) -> None:
        """Note that what `_peek` gave has been taken."""

    def size(self) -> int:
        return len(self.backlog.pages) * PAGE_BYTES + self.backlog.large_bytes

    def oldest_age(self) -> float | None:
        if not self.backlog.waiting:
            return None
        return max(0, self._scheduler.wall - self.backlog.peek(1, PAGE_BYTES).envelope.published_at)


class Lossy(PagedSubscription):
    """A message is settled once it is sent, and a full backlog drops its oldest.

    An Ack only says that the client has room for more.
    """

    max_pages = 4

    def __init__(self, context: Context, pool: Pool, id: int, pattern: bytes) -> None:
        super().__init__(context, pool, id, pattern)
        self._buffered: deque[int] = deque()  # about the size of each message in the client

    def __len__(self) -> int:
        return self.backlog.waiting

    def room(self, demand: Demand, granted: bool = False) -> int:
        return PAGE_BYTES + demand.large

    def append(self, messages: Messages) -> None:
        backlog, size = self.backlog, len(messages.payloads)
        if size > MAX_PAYLOAD:
            if not self._make_room_for_large(size):
                self._counters.copies += 1
                self._discard(Discard.LOSSY_OVERFLOW, 1)
                return
            size = 0
        may_grow = backlog.held < max(1, min(self.max_pages, self._pool.shared_free))
        if not may_grow and 2 * len(messages.lengths) + size > backlog.tail_room():
            self._drop_oldest_page()
        super().append(messages)

    def ack(self, member: Member, numbers: range) -> None:
        for _ in numbers[: len(self._buffered)]:
            member.unacked_bytes -= self._buffered.popleft()
        self.offer(member)

    def in_flight(self) -> int:
        return len(self._buffered)

    def waiting(self) -> int:
        return len(self)

    def _may_have_more(self) -> bool:
        return self.backlog.waiting > 0

    def _window_room(self, member: Member) -> int:
        return member.window - len(self._buffered)

    def _make_room_for_large(self, size: int) -> bool:
        backlog = self.backlog
        while not self._may_hold(size):
            if not backlog.waiting:
                backlog.skip_number()
                return False
            self._drop_oldest_page()
        return True

    def _may_hold(self, size: int) -> bool:
        return self._memory.may_hold(size, self.backlog.large_bytes)

    def _drop_oldest_page(self) -> None:
        self._discard(Discard.LOSSY_OVERFLOW, self.backlog.drop_oldest_page())

    def _peek(self, member: Member, most: int, room: int) -> Run | None:
        return self.backlog.peek(most, room).run() if self.backlog.waiting else None

    def _hand_out(self, member: Member, run: Run) -> None:
        count = len(run.lengths)
        each = sum(run.lengths) // count
        self._buffered.extend(repeat(each, count))
        member.unacked_bytes += each * count
        self._count_acks(count)
        self.backlog.take(run.source)
        self.backlog.forget_large([run.first])
        self.backlog.settle(run.source.page, count)


class Tap(Lossy):
    """It watches what others are sent, and keeps out of the memory that their answers depend on."""

    max_pages = 1  # its own

    def _may_hold(self, size: int) -> bool:
        return not self._memory.held and super()._may_hold(size)

    def _discard(self, reason: Discard, count: int) -> None:
        self._counters.discards[Discard.TAP_BEHIND] += count
