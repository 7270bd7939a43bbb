"""Direct messages that have arrived, and the credit that bounds them."""

from collections import deque
from copy import copy
from typing import Any, Generic, TypeVar

from router.client.arguments import Headers, Payload, to_message
from router.client.connection.channel import Channel
from router.client.errors import Busy, Closed, Refused, Unavailable
from router.client.pending import Pending, Signal
from router.client.sending.sends import Send
from router.client.twins import Local, call
from router.wire import frames
from router.wire.headers import read_headers, unpack_message
from router.wire.ids import RouterId
from router.wire.text import cut_text

INBOX_BYTES = 512 * 1024  # of frames, so that empty messages count too
LATE_CALLS = 256  # word that a call is abandoned can overtake the call, so some are kept in mind


class BaseMessage(Local):
    """A direct message or a request. `payload` is its bytes."""

    __slots__ = ("_call", "_driver", "_epoch", "_headers", "_sender", "payload")

    def __init__(
        self,
        driver: Any,
        payload: bytes,
        sender: bytes,
        call: int | None,
        epoch: object,
        headers: bytes,
    ):
        self.payload, self._headers = payload, headers
        self._driver, self._sender, self._call, self._epoch = driver, sender, call, epoch

    @property
    def sender(self) -> RouterId:
        """Who sent it, as the server's slot table says."""
        return RouterId.unpack(self._sender)

    @property
    def headers(self) -> dict[str, str]:
        """The headers that it was sent with."""
        return read_headers(self._headers)

    @property
    def is_request(self) -> bool:
        """Whether the sender awaits a reply."""
        return self._call is not None

    @call
    def reply(self, payload: Payload, *, headers: Headers = None) -> Pending[bool]:
        """Answer a request, or else send to the sender. Return False if nobody is there for it."""
        session = self._driver.own_session()
        message = to_message(payload, headers, session.channel.server.max_payload)
        send = Send([message], session.options.timeout, True, (Unavailable,))
        if self._call is None:
            layout = frames.SEND_WITH if headers else frames.SEND_BUNDLE
            self._driver.start(session.sends.add, (layout, str(self.sender).encode(), 0, 0), send)
        else:
            self._driver.start(self._reply, session, bool(headers), send)
        return send

    @call
    def decline(self) -> None:
        """If it is a request, have its caller raise NoReply now."""
        self._driver.step(self._tell, frames.DECLINE)

    @call
    def fail(self, reason: str) -> None:
        """If it is a request, have its caller raise RemoteError with 255 bytes of `reason`."""
        self._driver.step(self._tell, frames.FAIL, cut_text(reason))

    def _reply(self, session: Any, has_headers: bool, send: Send) -> None:
        if self._call is None or self._epoch is not session.channel.epoch:
            send.succeed(False)  # the caller was told that we went away
            return
        layout, tag = frames.REPLY_WITH if has_headers else frames.REPLY, next(session.channel.tags)
        head = layout.head(len(send.unaccepted[0]), tag, self._sender, self._call)
        send.harmless += (Busy,)
        session.sends.add_single("the caller", tag, head, send)

    def _tell(self, layout: frames.Layout, *more: bytes) -> None:
        channel = self._driver.session.channel
        if self._call is not None and self._epoch is channel.epoch:
            channel.tell(layout.pack(self._sender, self._call, *more))

    def __repr__(self) -> str:
        return f"<Message from {self.sender}: {self.payload[:40]!r}>"


M = TypeVar("M", bound=BaseMessage)


class Inbox(Signal, Generic[M]):
    def __init__(self, channel: Channel, driver: Any, message_type: type[M]) -> None:
        self._channel, self._driver, self._message_type = channel, driver, message_type
        self._messages: deque[tuple[M, int]] = deque()
        self._closed = False
        self._dormant = self._is_drained = False
        self._lost_name: Refused | None = None
        self._abandoned: dict[tuple[bytes, int | None], None] = {}  # calls, by caller and number
        self._declines: list[bytes] = []  # for those, once the program is seen to be at work
        # Running totals of frame bytes.
        self._arrived = self._taken = self._allowed = 0

    def stay_dormant(self) -> None:
        """Give no credit, and so get no message, until the first `take`."""
        self._dormant = True

    def first_credit(self) -> int:
        """The credit for a new connection: the room that older messages have left."""
        self._allowed = max(self._arrived, self._taken + INBOX_BYTES * (not self._dormant))
        return self._allowed - self._arrived

    def deliver(self, sender: bytes, body: memoryview, has_headers: bool = False) -> None:
        headers, payload = unpack_message(body, has_headers)
        message = self._message_type(self._driver, payload, sender, None, None, headers)
        self._put(message, frames.DELIVER.head_size + len(body))

    def call(self, sender: bytes, call: int, body: memoryview, has_headers: bool = False) -> None:
        (headers, payload), epoch = unpack_message(body, has_headers), self._channel.epoch
        message = self._message_type(self._driver, payload, sender, call, epoch, headers)
        self._put(message, frames.CALL.head_size + len(body))

    def take(self) -> M | None:
        if self._closed:
            raise Closed("the client is closed")
        if self._dormant and not self._is_drained:
            self._dormant = False
            self._give_credit(at_least=1)
        if self._declines:
            self._channel.tell(b"".join(self._declines))
            self._declines.clear()
        while self._messages:
            message, size = self._messages.popleft()
            self._taken += size
            self._give_credit(at_least=INBOX_BYTES // 4)
            if message._call is None or self._is_awaited(message):
                return message
        if self._is_drained:
            raise Closed("the client was stopped")
        if self._lost_name:
            raise copy(self._lost_name)
        return None

    def abandoned(self, sender: bytes, call: int) -> None:
        """The server is told only at the next `take`, so a hung program goes on looking hung."""
        self._abandoned[sender, call] = None
        self._declines.append(frames.DECLINE.pack(sender, call))
        if len(self._abandoned) > 2 * (len(self._messages) + LATE_CALLS):
            self._forget_taken()
        self.notify()

    def note_drained(self) -> None:
        """No more messages will come."""
        self._is_drained = self._dormant = True
        self.notify()

    def lose_name(self, refusal: Refused) -> None:
        """A service that waited on would never know that its calls now go elsewhere."""
        self._lost_name = refusal
        self.notify()

    def tick(self) -> None:
        self._give_credit(at_least=1)

    def close(self) -> None:
        self._closed = True
        self.notify()

    def discard(self) -> int:
        """Drop the messages that were never taken, and return their count."""
        count = len(self._messages)
        self._messages.clear()
        return count

    def _put(self, message: M, size: int) -> None:
        self._messages.append((message, size))
        self._arrived += size
        self.notify()

    def _is_awaited(self, request: M) -> bool:
        """When our connection ends, the server tells every caller that no reply will come."""
        is_current = request._epoch is self._channel.epoch
        return is_current and (request._sender, request._call) not in self._abandoned

    def _forget_taken(self) -> None:
        waiting = {(message._sender, message._call) for message, _ in self._messages}
        keys = list(self._abandoned)
        self._abandoned = dict.fromkeys([*filter(waiting.__contains__, keys), *keys[-LATE_CALLS:]])
        del self._declines[:-LATE_CALLS]  # to decline a call is to drop all before it

    def _give_credit(self, at_least: int) -> None:
        room = self._taken + INBOX_BYTES - self._allowed
        if room >= at_least and self._channel.epoch and not self._dormant:
            self._allowed += room
            self._channel.tell(frames.CREDIT.pack(room))
