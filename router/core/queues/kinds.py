"""The subscriptions that are not ordinary groups."""

from dataclasses import replace
from typing import NamedTuple

from router.core.counters import Counters, Discard
from router.core.queues.backlog import Run, record_size
from router.core.queues.subscription import Context, Member, Subscription
from router.wire import frames
from router.wire.limits import MAX_SECONDS
from router.wire.names import DEAD_LETTERS

LOSSY_PAGES = 4


class Plain(Subscription):
    """One member, whose window slides: it starts at the oldest unsettled message."""

    kind = "plain"

    def leave(self, member: Member, broken: bool) -> None:
        super().leave(member, broken=False)  # it ends with its member, so nothing is retried

    def _window_room(self, member: Member) -> int:
        base = next(iter(self.unacked), self.backlog.next_number)
        return base + member.window - self.backlog.next_number


class Lossy(Subscription):
    """One member. A message is settled once it is sent, and a full backlog drops its oldest.

    An Ack only says that the client has room for more.
    """

    kind = "lossy"
    _buffered = 0

    def has_room(self, size: int) -> bool:
        return True

    def store(self, envelope: bytes, lengths: tuple[int, ...], payloads: memoryview) -> None:
        size = record_size(envelope, len(lengths), len(payloads))
        may_grow = len(self.backlog.pages) < LOSSY_PAGES and self._context.pool.unreserved
        if not self.backlog.fits(size) and not may_grow:
            self._counters.discards[Discard.LOSSY_OVERFLOW] += self.backlog.drop_oldest_page()
        super().store(envelope, lengths, payloads)

    def ack(self, member: Member, numbers: range) -> None:
        self._buffered = max(0, self._buffered - len(numbers))
        self._offer(member)

    def in_flight(self) -> int:
        return self._buffered

    def _window_room(self, member: Member) -> int:
        return member.window - self._buffered

    def _hand_out(self, member: Member, run: Run) -> None:
        count = len(run.lengths)
        self._buffered += count
        self._count_acks(count)
        self.backlog.settle(run.page, count)


class DeadLetterMetadata(NamedTuple):
    """What a dead letter remembers."""

    attempts: int
    origin: int  # the id of the subscription that it died in
    queue: bytes
    pattern: bytes
    group: bytes
    reason: bytes

    @classmethod
    def of(cls, run: Run) -> "DeadLetterMetadata":
        return cls(*_METADATA.unpack(memoryview(run.envelope)))


_METADATA = frames.Layout(0, "IQ", texts=4)


class DeadLetters(Subscription):
    """The built-in group. It has pages of its own, and its messages never die again."""

    def __init__(self, context: Context) -> None:
        # Counters of its own keep a message from being counted again for passing through here.
        context = replace(context, counters=Counters(context.counters.log))
        super().__init__(context, 0, DEAD_LETTERS, DEAD_LETTERS, context.pool.for_dead_letters)
        self.retry_timeout = MAX_SECONDS

    def admit(self, origin: Subscription, run: Run, reason: bytes) -> bool:
        """Copy a message here, if there is room."""
        metadata = DeadLetterMetadata(
            run.attempt, origin.id, run.envelope[1:], origin.pattern, origin.group, reason
        )
        envelope = _METADATA.pack(*metadata)[4:]
        if not self.backlog.fits(record_size(envelope, 1, run.size)):
            return False
        self.store(envelope, run.lengths, run.payloads)
        return True

    def listing(self, first: int, size: int) -> bytes:
        """The frames of the letters from number `first` on, until they pass `size` bytes."""
        held = (run for number, run in self.unacked.items() if number >= first)
        listed = bytearray()
        for runs in (held, self.backlog.browse(first)):
            for run in runs:
                frame = self.head(0, run) + run.payloads
                if listed and len(listed) + len(frame) > size:
                    return bytes(listed)
                listed += frame
        return bytes(listed)

    def head(self, tag: int, run: Run) -> bytes:
        attempts, origin, *names = DeadLetterMetadata.of(run)
        texts = frames.pack_texts(*names)
        rest = len(texts) + run.size
        return frames.DEAD_LETTER.head(rest, tag, run.first, attempts, origin) + texts

    def reject(self, member: Member, number: int, reason: bytes) -> None:
        self.ack(member, range(number, number + 1))

    def _retry(
        self, member: Member, number: int, reason: bytes, delay: float = 0, suspect: bool = False
    ) -> None:
        self._put_back(number, delay)
