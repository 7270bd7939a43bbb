"""The subscription that never slows a publisher."""

from collections.abc import Callable

from router.core.counters import Discard
from router.core.queues.member import Member
from router.core.queues.memory.backlog import PageRun
from router.core.queues.memory.paged import PagedSubscription
from router.core.queues.messages import Messages
from router.core.queues.subscription import Claim
from router.core.region import PAGE_BYTES

MAX_PAGES = 4


class Lossy(PagedSubscription):
    """A message is settled once it is sent, and a full backlog drops its oldest.

    An Ack only says that the client has room for more.
    """

    kind = "lossy"
    _buffered = 0  # in the client

    def __len__(self) -> int:
        return self.backlog.waiting

    def room(self, claim: Claim) -> int:
        return PAGE_BYTES

    def prepare(self, messages: Messages) -> Callable[[bool], None]:
        return lambda committed: self.append(messages) if committed else None

    def append(self, messages: Messages) -> None:
        backlog = self.backlog
        may_grow = backlog.held < max(1, min(MAX_PAGES, self._pool.shared_free))
        if (
            not may_grow
            and 2 * len(messages.lengths) + len(messages.payloads) > backlog.tail_room()
        ):
            self._counters.discards[Discard.LOSSY_OVERFLOW] += backlog.drop_oldest_page()
        super().append(messages)

    def ack(self, member: Member, numbers: range) -> None:
        self._buffered = max(0, self._buffered - len(numbers))
        self._offer(member)

    def nack(self, member: Member, number: int, delay: float, reason: bytes) -> None:
        """It is settled already."""

    def release(self, member: Member, number: int) -> None:
        """It is settled already."""

    def reject(self, member: Member, number: int, reason: bytes) -> None:
        """It is settled already."""

    def in_flight(self) -> int:
        return self._buffered

    def delayed(self) -> int:
        return 0

    def is_failing(self) -> bool:
        return False

    def _may_have_more(self) -> bool:
        return self.backlog.waiting > 0

    def _window_room(self, member: Member) -> int:
        return member.window - self._buffered

    def _peek(self, member: Member, most: int, room: int) -> PageRun | None:
        return self.backlog.peek(most, room) if self.backlog.waiting else None

    def _hand_out(self, member: Member, run: PageRun) -> None:
        count = len(run.lengths)
        self._buffered += count
        self._count_acks(count)
        self.backlog.take(run)
        self.backlog.settle(run.page, count)
