"""What plain and lossy subscriptions have in common: one member, and a backlog in pages."""

from router.core.counters import Discard
from router.core.queues.memory.backlog import PagedBacklog, PageRun
from router.core.queues.memory.pages import Pool
from router.core.queues.messages import Messages
from router.core.queues.subscription import Context, Subscription
from router.core.region import PAGE_BYTES


class PagedSubscription(Subscription[PageRun]):
    def __init__(self, context: Context, pool: Pool, id: int, pattern: bytes) -> None:
        super().__init__(context, id, pattern)
        self._pool = pool
        self.backlog = PagedBacklog(pool, self.publishers.wake)

    def __str__(self) -> str:
        holders = "".join(f" of client {member.connection}" for member in self.members)
        return f"subscription {self.pattern.decode()}{holders}"

    def append(self, messages: Messages) -> None:
        """The caller has checked its `room`."""
        self._counters.copies += len(messages.lengths)
        if self.closed:  # while they awaited their commit
            self._counters.discards[Discard.SUBSCRIPTION_ENDED] += len(messages.lengths)
        else:
            self.backlog.append(messages, self._scheduler.now)
            self._wake()

    def close(self, reason: Discard) -> None:
        super().close(reason)
        self.backlog.clear()

    def size(self) -> int:
        return len(self.backlog.pages) * PAGE_BYTES

    def oldest_age(self) -> float | None:
        if not self.backlog.waiting:
            return None
        return self._scheduler.now - self.backlog.peek(1, PAGE_BYTES).published_at
