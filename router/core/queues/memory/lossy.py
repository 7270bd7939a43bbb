"""The subscription that never slows a publisher."""

from collections import deque
from collections.abc import Callable
from itertools import repeat

from router.core.counters import Discard
from router.core.queues.member import Member
from router.core.queues.memory.backlog import PageRun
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

    kind = "lossy"
    max_pages = 4

    def __init__(self, context: Context, pool: Pool, id: int, pattern: bytes) -> None:
        super().__init__(context, pool, id, pattern)
        self._buffered: deque[int] = deque()  # about the size of each message in the client
        self._buffered_bytes = 0

    def __len__(self) -> int:
        return self.backlog.waiting

    def room(self, claim: Claim) -> int:
        return PAGE_BYTES + claim.large

    def prepare(self, messages: Messages) -> Callable[[bool], None]:
        return lambda committed: self.append(messages) if committed else None

    def append(self, messages: Messages) -> None:
        backlog, size = self.backlog, len(messages.payloads)
        if size > MAX_PAYLOAD:
            if not self._make_room_for_large(messages):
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
            self._buffered_bytes -= self._buffered.popleft()
        self._offer(member)

    def nack(self, member: Member, number: int, delay: float, reason: bytes) -> None:
        """It is settled already."""

    def release(self, member: Member, number: int) -> None:
        """It is settled already."""

    def reject(self, member: Member, number: int, reason: bytes) -> None:
        """It is settled already."""

    def in_flight(self) -> int:
        return len(self._buffered)

    def waiting(self) -> int:
        return len(self)

    def delayed(self) -> int:
        return 0

    def is_failing(self) -> bool:
        return False

    def _may_have_more(self) -> bool:
        return self.backlog.waiting > 0

    def _window_room(self, member: Member) -> int:
        return member.window - len(self._buffered)

    def _window_bytes(self, member: Member) -> int:
        return self._buffered_bytes

    def _make_room_for_large(self, messages: Messages) -> bool:
        backlog, size = self.backlog, len(messages.payloads)
        if not self._can_take(messages.payloads, messages.envelope.has_headers):
            return False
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

    def _peek(self, member: Member, most: int, room: int) -> PageRun | None:
        return self.backlog.peek(most, room) if self.backlog.waiting else None

    def _hand_out(self, member: Member, run: PageRun) -> None:
        count = len(run.lengths)
        each = len(run.messages().payloads) // count
        self._buffered.extend(repeat(each, count))
        self._buffered_bytes += each * count
        self._count_acks(count)
        self.backlog.take(run)
        self.backlog.forget_large([run.first])
        self.backlog.settle(run.page, count)


class Tap(Lossy):
    """It watches what others are sent, and keeps out of the memory that their answers depend on."""

    kind = "tap"
    max_pages = 1  # its own

    def _may_hold(self, size: int) -> bool:
        return not self._memory.held and super()._may_hold(size)

    def _discard(self, reason: Discard, count: int) -> None:
        self._counters.discards[Discard.TAP_BEHIND] += count
