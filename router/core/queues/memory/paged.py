"""What plain and lossy subscriptions have in common: one member, and a backlog in pages."""

from abc import abstractmethod

from router.core.counters import Discard
from router.core.queues.member import Member, Run
from router.core.queues.memory.backlog import PagedBacklog
from router.core.queues.memory.pages import Pool
from router.core.queues.messages import Messages
from router.core.queues.subscription import RUNS_PER_TASK, Context, Subscription
from router.core.region import PAGE_BYTES
from router.wire.limits import MAX_WINDOW_BYTES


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
