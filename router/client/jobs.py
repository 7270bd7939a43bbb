"""Queue messages in the client, and the frames that settle them."""

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from router.client.exchange import Exchange
from router.wire import frames
from router.wire.batches import ranges
from router.wire.limits import MAX_SECONDS, MAX_TEXT, check_range

if TYPE_CHECKING:
    from router.client.feeds import Feed

ACK_DELAY = 0.001  # Acks that follow each other this closely travel together
RETRY_DELAYS = (1, 10, 60)


class Membership:
    """A subscription's life on one connection. When that ends, settling does nothing."""

    def __init__(self, exchange: Exchange, tag: int, window: int, retry_timeout: float) -> None:
        self._exchange, self._epoch = exchange, exchange.epoch
        self.tag, self.retry_timeout = tag, retry_timeout
        # Overdue messages are replaced by the server, so what overflows is no longer ours.
        self.buffer: deque[Any] = deque(maxlen=2 * window)
        self.acks: list[int] = []  # appended to without the shell's lock
        self.acks_at_once = window // 2 if window >= 32 else 1
        self.acks_due = 0.0
        self.next_number = 0
        self.received = self.settled = 0

    def unsettled(self) -> int:
        """How many the program has taken and not settled."""
        return self.received - self.settled - len(self.buffer)

    def is_current(self) -> bool:
        return self._epoch is self._exchange.epoch

    def tell(self, layout: frames.Layout, *fields: object) -> None:
        if self.is_current():
            self._exchange.tell(layout.pack(self.tag, *fields))

    def send_acks(self) -> None:
        numbers = self.acks[:]
        del self.acks[: len(numbers)]
        self.settled += len(numbers)
        for first, count in ranges(numbers):
            self.tell(frames.ACK, first, count)
        self.acks_due = self._exchange.now + ACK_DELAY


@dataclass(slots=True)
class Delivery:
    """What the messages of one frame have in common."""

    link: Any
    feed: "Feed[Any]"
    membership: Membership
    queue: str
    attempt: int
    pattern: str = ""
    group: str = ""
    reason: str = ""


class BaseJob:
    """What the two shells' queue messages have in common."""

    __slots__ = ("_delivery", "_number", "_settled", "payload")

    def __init__(self, delivery: Delivery, number: int, payload: bytes) -> None:
        self._delivery = delivery
        self._number = number
        self._settled = False
        self.payload = payload

    @property
    def queue(self) -> str:
        """The queue that it was published to."""
        return self._delivery.queue

    @property
    def attempt(self) -> int:
        """Which delivery this is, from 1. For a dead letter, the last that it had."""
        return self._delivery.attempt

    def __repr__(self) -> str:
        kind = type(self).__name__
        return f"<{kind} on {self.queue}, attempt {self.attempt}: {self.payload[:40]!r}>"

    def _ack(self, now: float) -> bool:
        """Note an Ack. Return whether the Acks should be sent now, and not at the next tick."""
        if self._settled:
            return False
        self._settled = self._delivery.feed.active = True
        member = self._delivery.membership
        member.acks.append(self._number)
        return len(member.acks) >= member.acks_at_once or now > member.acks_due or not member.buffer

    def _nack(self, delay: float) -> None:
        check_range("the delay", delay, 0, MAX_SECONDS, " s")
        self._settle(frames.NACK, round(delay * 1000))

    def _reject(self, reason: object) -> None:
        text = str(reason).encode(errors="replace")[:MAX_TEXT]
        self._settle(frames.REJECT, text.decode(errors="ignore").encode())

    def _fail(self, error: BaseException) -> None:
        """Settle it after its `with` block has raised `error`."""
        if isinstance(error, Exception | SystemExit):
            self._nack(RETRY_DELAYS[min(self.attempt, len(RETRY_DELAYS)) - 1])
        else:  # Ctrl-C or a cancelled task is not the job's fault
            self._settle(frames.RELEASE)

    def _settle(self, layout: frames.Layout, *fields: object) -> None:
        if not self._settled:
            self._settled = self._delivery.feed.active = True
            member = self._delivery.membership
            member.settled += 1
            member.send_acks()
            member.tell(layout, self._number, *fields)


class BaseDeadLetter(BaseJob):
    """What the two shells' dead letters have in common."""

    __slots__ = ()

    @property
    def pattern(self) -> str:
        """The pattern of the subscription that it died in."""
        return self._delivery.pattern

    @property
    def group(self) -> str | None:
        """The group that it died in, or None for a plain subscription."""
        return self._delivery.group or None

    @property
    def reason(self) -> str:
        """What was given to `reject`, or else "nacked", "timed out" or "connection lost"."""
        return self._delivery.reason
