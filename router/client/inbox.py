"""Direct messages that have arrived, and the credit that bounds them."""

from collections import deque
from typing import Any, Generic, TypeVar

from router.client.errors import Closed
from router.client.exchange import Exchange
from router.client.pending import Signal
from router.wire import frames
from router.wire.ids import RouterId

INBOX_BYTES = 512 * 1024  # of frames, so that empty messages count too


class BaseMessage:
    """What the two shells' messages have in common."""

    __slots__ = ("_call", "_epoch", "_link", "_sender", "payload")

    def __init__(self, link: Any, payload: bytes, sender: bytes, call: int | None, epoch: object):
        self.payload = payload
        self._link, self._sender, self._call, self._epoch = link, sender, call, epoch

    @property
    def sender(self) -> RouterId:
        """Who sent it, as the server's slot table says."""
        return RouterId.unpack(self._sender)

    @property
    def is_request(self) -> bool:
        """Whether the sender awaits a reply."""
        return self._call is not None

    def __repr__(self) -> str:
        return f"<Message from {self.sender}: {self.payload[:40]!r}>"


M = TypeVar("M", bound=BaseMessage)


class Inbox(Signal, Generic[M]):
    def __init__(self, exchange: Exchange) -> None:
        super().__init__()
        self._exchange = exchange
        self._messages: deque[tuple[M, int]] = deque()
        self._closed = False
        self.dormant = False  # it asks for no messages until the first `take`
        # Running totals of frame bytes.
        self._arrived = self._taken = self._allowed = 0

    def first_credit(self) -> int:
        """The credit for a new connection: the room that older messages have left."""
        self._allowed = max(self._arrived, self._taken + INBOX_BYTES * (not self.dormant))
        return self._allowed - self._arrived

    def put(self, message: M, size: int) -> None:
        self._messages.append((message, size))
        self._arrived += size
        self.notify()

    def take(self) -> M | None:
        if self._closed:
            raise Closed("the client is closed")
        if self.dormant:
            self.dormant = False
            self.grant()
        if not self._messages:
            return None
        message, size = self._messages.popleft()
        self._taken += size
        self.grant(at_least=INBOX_BYTES // 4)
        return message

    def grant(self, at_least: int = 1) -> None:
        room = self._taken + INBOX_BYTES - self._allowed
        if room >= at_least and self._exchange.epoch and not self.dormant:
            self._allowed += room
            self._exchange.tell(frames.CREDIT.pack(room))

    def close(self) -> None:
        self._closed = True
        self.notify()
