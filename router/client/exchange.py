"""Questions and their answers, across connections. Nothing is ever sent twice."""

import itertools
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from router.client.errors import ConnectionLost, Refused, RouterError, Unreachable
from router.client.options import Options
from router.client.pending import Pending
from router.wire.frames import Layout, Malformed, Status

T = TypeVar("T")

LONGEST_STEP = 0.25  # a longer gap between ticks is our own pause, not the server's silence


class Asked(NamedTuple):
    on_answer: Callable[[int, int, bytes], None]  # status, count, detail
    on_loss: Callable[[RouterError], None] = lambda _: None


class Exchange:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.now = 0.0
        self.outgoing = bytearray()
        self.epoch: object | None = None  # stands for the connection, while it is usable
        self.failure: RouterError | None = None  # why the last one ended or could not be made
        self.tags = itertools.count(1)
        self._asked: dict[int, Asked] = {}
        self._parked: dict[int, tuple[bytes, Asked, float]] = {}  # until there is a connection
        self._silence = 0.0
        self._ticked_at = 0.0

    def ask(self, tag: int, frame: bytes, asked: Asked, patience: float | None = None) -> None:
        """Send a question now, or if a connection comes within `patience` or else the timeout."""
        if self.epoch:
            self.ask_now(tag, frame, asked)
        else:
            patience = self.options.timeout if patience is None else patience
            self._parked[tag] = (frame, asked, self.now + patience)

    def ask_now(self, tag: int, frame: bytes, asked: Asked) -> None:
        if not self._asked:
            self._silence, self._ticked_at = 0.0, self.now
        self._asked[tag] = asked
        self.outgoing += frame

    def tell(self, frame: bytes) -> None:
        """Send a statement. It is about this connection, so without one it is dropped."""
        if self.epoch:
            self.outgoing += frame

    def is_parked(self, tag: int) -> bool:
        return tag in self._parked

    def withdraw(self, tag: int) -> bool:
        """Take back a question, if it has not been sent."""
        return self._parked.pop(tag, None) is not None

    def answered(self, tag: int, status: int, count: int, detail: memoryview) -> None:
        asked = self._asked.get(tag)
        if asked is None:
            raise Malformed(f"an Answer has the unknown tag {tag}")
        self._silence = 0.0
        del self._asked[tag]
        try:
            asked.on_answer(status, count, bytes(detail))
        except BaseException:
            self._asked.setdefault(tag, asked)  # the connection ends, and its asker must hear so
            raise

    def send_parked(self) -> None:
        parked, self._parked = self._parked, {}
        for tag, (frame, asked, _) in parked.items():
            self.ask_now(tag, frame, asked)

    def lost(self, error: RouterError) -> None:
        self.epoch, self.failure = None, error
        self.outgoing.clear()

    def fail_asked(self) -> None:
        asked, self._asked = self._asked, {}
        for question in asked.values():
            question.on_loss(self.unknown_outcome())

    def unknown_outcome(self) -> ConnectionLost:
        return ConnectionLost(f"{self.failure}; the outcome is unknown")

    def not_connected(self) -> Unreachable:
        return Unreachable(f"not connected: {self.failure}")

    def expire_parked(self, until: float) -> None:
        for tag in [tag for tag, (_, _, deadline) in self._parked.items() if deadline <= until]:
            if parked := self._parked.pop(tag, None):
                parked[1].on_loss(self.not_connected())

    def is_overdue(self) -> bool:
        """Whether the server has owed an answer for the whole timeout. To be called regularly."""
        if self._asked:
            self._silence += min(self.now - self._ticked_at, LONGEST_STEP)
            self._ticked_at = self.now
        return bool(self._asked) and self._silence >= self.options.timeout


class Question(Pending[T], Generic[T]):
    """A call that is one question, whose answer `read` turns into a value."""

    def __init__(
        self, exchange: Exchange, read: Callable[[int, bytes], T], layout: Layout, *fields: object
    ) -> None:
        super().__init__()
        self._exchange, self._read, self._tag = exchange, read, next(exchange.tags)
        exchange.ask(self._tag, layout.pack(self._tag, *fields), Asked(self._answered, self.fail))

    def abandon(self) -> None:
        self._exchange.withdraw(self._tag)

    def _answered(self, status: int, count: int, detail: bytes) -> None:
        if status == Status.ACCEPTED:
            self.succeed(self._read(count, detail))
        else:
            self.fail(Refused(detail.decode(errors="replace")))
