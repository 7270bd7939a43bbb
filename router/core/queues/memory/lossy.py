"""The subscription that never slows a publisher."""

from collections import deque
from itertools import repeat

from router.core.counters import Discard
from router.core.queues.member import Member, Run
from router.core.queues.memory.paged import PagedSubscription
from router.core.queues.memory.pages import Pool
from router.core.queues.messages import Messages
from router.core.queues.subscription import Claim, Context
from router.core.region import PAGE_BYTES
from router.wire.limits import MAX_PAYLOAD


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

    def room(self, claim: Claim, granted: bool = False) -> int:
        return PAGE_BYTES + claim.large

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
