"""One queue's publishes. Unlike sends, they are sent again if the connection breaks."""

from collections.abc import Callable

from router.client.connection.channel import Callbacks, Channel, ServerInfo
from router.client.connection.dialer import HURRIED_PAUSE
from router.client.errors import ConnectionLost, Unreachable
from router.client.sending.send_queue import Active, SendQueue
from router.client.sending.sends import JobId, Send, WithOptions
from router.wire import frames
from router.wire.errors import Code
from router.wire.limits import MAX_BUNDLE, MAX_BUNDLE_BYTES
from router.wire.options import NO_OPTIONS, Ids
from router.wire.vocabulary import Resend, Status

_NO_OPTIONS, _ACCEPTED = NO_OPTIONS.pack(), Status.ACCEPTED

Soon = Callable[[Callable[[], None]], object]


class PublishQueue(SendQueue):
    """The publishes that wait while a frame is outstanding go in the next, and share a commit."""

    _stream: int | None = None  # which no other queue has while this one has work
    _is_scheduled = _has_no_place = False
    _resumed_at = 0.0  # an outage must not use up the server's time to answer
    # The frame whose outcome only the server's receipt can tell: its serial, flags, lengths and
    # payloads, and the server as it was known when it was first sent.
    _unanswered: tuple[int, int, bytes, bytes, ServerInfo] | None = None

    def __init__(
        self,
        channel: Channel,
        active: Active,
        name: bytes,
        flags: int,
        streams: list[int],
        soon: Soon,
    ) -> None:
        """`streams` are the free ones, after the lowest that has never been used."""
        super().__init__(
            channel, active, name.decode(), next(channel.tags), frames.pack_texts(name)
        )
        self._flags, self._streams, self._soon = flags, streams, soon

    def abandon(self, send: Send) -> None:
        if send in self._outstanding and not self._channel.epoch:
            self._end(send, self._channel.unknown_outcome())
        super().abandon(send)

    def tick(self) -> None:
        super().tick()
        if self._has_no_place:
            self._has_no_place = False
            self.room()
        if self._outstanding and self._channel.epoch:
            since_sent = self._channel.now - max(self._channel.uploaded_at, self._resumed_at)
            for send in list(self._sends):
                # A short timeout is meant for Busy, and must still leave time for a commit.
                timeout = max(send.timeout, 1) if send.timeout else self._channel.timeout
                if min(self._waited(send), since_sent) >= timeout:
                    why = f"the server did not answer a publish within {timeout:g} s"
                    if send in self._outstanding:
                        self._end(send, ConnectionLost(f"{why}; the outcome is unknown"))
                    else:
                        self._end(send, Unreachable(f"{why}, so this one was not sent"))

    def expire(self, until: float) -> None:
        channel = self._channel
        for send in list(self._sends):
            # One more dial, or an outage just shorter than the timeout would fail it.
            timeout = send.timeout and send.timeout + 1.5 * HURRIED_PAUSE
            if send.is_abandoned or max(send.since, self._progress_at) + timeout <= until:
                was_sent = send in self._outstanding
                self._end(send, channel.unknown_outcome() if was_sent else channel.not_connected())
        self.send_next()

    def lost(self) -> None:
        self._awaits_room, self._refusal = False, None

    def resume(self) -> None:
        first, server = self._unanswered and self._unanswered[-1], self._channel.server
        self._resumed_at = self._channel.now
        if first and first.store == server.store and self._outstanding.keys() & self._sends:
            self._ask(Resend.SAME_RUN if first.run == server.run else Resend.AFTER_RESTART)
        else:
            self._unknown("the server has come back with another store")

    def _rest(self) -> None:
        stream, self._stream, self._unanswered = self._stream, None, None
        super()._rest()
        if stream is not None:
            self._streams.append(stream)

    def _send(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            self._soon(self._send_now)

    def _send_now(self) -> None:
        self._is_scheduled, channel, flags = False, self._channel, self._flags | frames.IS_OPTIONAL
        if self._outstanding or self._awaits_room or not (self._sends and channel.epoch):
            return
        messages: list[bytes] = []
        size = 0
        for send in self._sends:
            self._outstanding[send] = len(some := send.unaccepted[:MAX_BUNDLE])
            messages += some
            if not send.harmless:
                flags = self._flags
            if (size := size + len(some[0]) + 2) > MAX_BUNDLE_BYTES or len(messages) >= MAX_BUNDLE:
                break
        if WithOptions in map(type, messages):  # then all must have them
            messages = [it if type(it) is WithOptions else _NO_OPTIONS + it for it in messages]
            flags |= frames.HAS_OPTIONS
        if self._stream is None:
            self._stream = self._streams.pop()
            if not self._streams:
                self._streams.append(self._stream + 1)
        lengths, payloads = self._take(messages)
        self._unanswered = next(channel.tags), flags, lengths, payloads, channel.server
        self._ask(0)

    def _ask(self, resend: int) -> None:
        assert self._unanswered is not None and self._stream is not None
        serial, flags, lengths, payloads, server = self._unanswered
        tag, middle = self.tag, self._head + lengths
        size = len(middle) + len(payloads)
        head = frames.PUBLISH.head(
            size, tag, self._stream, serial, resend, server.time, 0, 0, flags
        )
        # Each publish has its own timeout here, and a slow disk is no reason to reconnect.
        self._channel.ask_now(tag, head + middle, Callbacks(self._answered, None, False), payloads)

    def _answered(self, status: int, count: int, detail: bytes) -> None:
        if status == _ACCEPTED:
            self._note_ids(detail)
        elif status == Status.UNKNOWN:
            return self._unknown(detail.decode(errors="replace"))
        elif (status, count) == (Status.REFUSED, Code.LIMIT):
            # Too many of our frames wait for room already, so no Room will come for this one.
            self._has_no_place, status = True, Status.BUSY
        self._unanswered = None
        return super()._answered(status, count, detail)

    def _note_ids(self, packed: bytes) -> None:
        """Give each send that is still waiting the id of its first job."""
        first, index = int.from_bytes(packed[:16]), 0
        duplicates = Ids.unpack(packed).duplicates if len(packed) > 16 else {}
        for send, share in self._outstanding.items():
            if index in duplicates:
                send.value = JobId(f"{duplicates[index]:032x}")
                send.value.duplicate = True
            else:
                send.value = JobId(f"{first + index:032x}")
            index += share

    def _unknown(self, why: str) -> None:
        sent, self._outstanding, self._unanswered = self._outstanding, {}, None
        for send in sent:
            error = f"the connection broke during a publish to {self.label}, and {why}"
            self._end(send, ConnectionLost(f"{error}; the outcome is unknown"))
        self.send_next()
