"""Getting one destination's messages accepted, in order, however often the answer is Busy."""

import math
from copy import copy

from router.client.connection.channel import Callbacks, Channel
from router.client.errors import Busy, Closed, Refused, RouterError, Unavailable, code_name
from router.client.sending.sends import Send
from router.wire import frames
from router.wire.bundles import fitting, pack_lengths
from router.wire.errors import Malformed
from router.wire.limits import MAX_BUNDLE, MAX_BUNDLE_BYTES
from router.wire.vocabulary import Status

_ACCEPTED = Status.ACCEPTED

Active = dict[int, "SendQueue"]  # the queues that have work, by tag


class SendQueue:
    """It has one frame outstanding at a time, so that no message overtakes one that got Busy.

    As it is, it takes one message, as for a request. Nothing has to wait behind that.
    """

    _awaits_room = False
    _refusal: str | None = None  # why it was Busy, if nothing has been accepted since
    _progress_at = 0.0

    def __init__(self, channel: Channel, active: Active, label: str, tag: int, head: bytes) -> None:
        """`label` names its destination in errors, and its frame begins with `head`."""
        self._channel, self._active = channel, active
        self.label, self.tag, self._head = label, tag, head
        self._sends: dict[Send, None] = {}
        self._outstanding: dict[Send, int] = {}  # the messages that each has in the frame

    def add(self, send: Send) -> Send:
        send.queue, send.done = self, False
        send.since = send.since or self._channel.now
        self._active[self.tag], self._sends[send] = self, None
        self.send_next()
        return send

    def abandon(self, send: Send) -> None:
        if send in self._sends and send not in self._outstanding:  # one sent ends with its answer
            self._end(send, Closed("the call was abandoned"))
            self.send_next()

    def forget(self, send: Send) -> None:
        """It has ended in another way."""
        if self._sends.pop(send, self) is None:
            self.send_next()

    def room(self) -> None:
        self._awaits_room = False
        self.send_next()

    def send_next(self) -> None:
        """Send a frame if one is due. With nothing left to send, the queue rests."""
        if self._outstanding and self._channel.epoch:
            return  # its answer will call this again
        if not self._sends:
            self._rest()
        elif self._channel.epoch and not self._awaits_room:
            self._send()

    def tick(self) -> None:
        if self._refusal is not None:
            self._give_up_on_busy()
            self.send_next()

    def expire(self, until: float) -> None:
        """While there is no connection, fail those that have waited for one long enough."""
        for send in list(self._sends):
            timeout = self._channel.timeout if send.timeout == math.inf else send.timeout
            if send.since + timeout <= until:
                self._end(send, self._channel.not_connected())
        self.send_next()

    def lost(self) -> None:
        """A send is never sent again, since only its receiver could tell a repeat."""
        self.fail_all(self._channel.unknown_outcome())

    def resume(self) -> None:
        self.send_next()

    def close(self) -> None:
        """Send no more. What has been sent still gets its answer."""
        for send in [send for send in self._sends if send not in self._outstanding]:
            self._end(send, Closed("the client is closed"))

    def fail_all(self, error: RouterError) -> None:
        for send in list(self._sends):
            self._end(send, copy(error))
        self._rest()

    def _rest(self) -> None:
        if self._refusal is not None:
            self._channel.tell(frames.CANCEL.pack(self.tag))  # its place in the wait for room
            self._awaits_room, self._refusal = False, None
        self._outstanding = {}
        self._active.pop(self.tag, None)

    def _send(self) -> None:
        (send,) = self._sends
        if send.is_too_late(self._channel.now):
            self._end(send, self._busy() if self._refusal else self._channel.not_connected())
            self._rest()
        else:
            self._outstanding[send] = 1
            self._channel.ask_now(self.tag, self._head, Callbacks(self._answered), *send.unaccepted)

    def _take(self, messages: list[bytes]) -> tuple[bytes, bytes]:
        """The lengths and the bytes of those that fit into a frame. The rest have to wait."""
        lengths = list(map(len, messages[:MAX_BUNDLE]))
        count = fitting(lengths, MAX_BUNDLE_BYTES) or 1  # a large one goes alone
        excess = len(messages) - count
        while excess > 0:
            send, share = self._outstanding.popitem()
            if share > excess:
                self._outstanding[send] = share - excess
            excess -= share
        return pack_lengths(lengths[:count]), b"".join(messages[:count])

    def _answered(self, status: int, count: int, detail: bytes) -> None:
        sent = self._outstanding
        if status == _ACCEPTED and not 0 < count <= sum(sent.values()):
            raise Malformed(f"an Answer accepts {count} of {sum(sent.values())} messages")
        self._outstanding = {}
        if status == _ACCEPTED:
            self._refusal, self._progress_at = None, self._channel.now
            for send, share in sent.items():
                if count > 0 and send in self._sends:  # it may have timed out meanwhile
                    send.accepted += (accepted := share if share < count else count)
                    del send.unaccepted[:accepted]
                if send in self._sends and (send.is_abandoned or not send.unaccepted):
                    send.complete()
                    self._sends.pop(send, None)  # last, so that an interrupt still finds it
                count -= share
        elif status == Status.BUSY:
            self._refusal, self._awaits_room = detail.decode(errors="replace"), True
            for send in sent:
                send.refusals += 1
            self._give_up_on_busy()
        else:
            left = (count or MAX_BUNDLE) if status == Status.UNAVAILABLE else 1  # that it is about
            for send, share in sent.items():
                if left > 0:
                    self._end(send, self._not_accepted(status, count, detail))
                left -= share
        self.send_next()

    def _waited(self, send: Send) -> float:
        """Seconds without progress."""
        return self._channel.now - max(send.since, self._progress_at)

    def _give_up_on_busy(self) -> None:
        for send in [send for send in self._sends if send not in self._outstanding]:
            if send.is_abandoned or self._waited(send) >= send.timeout:
                self._end(send, self._busy())

    def _busy(self) -> Busy:
        return Busy(f"{self.label} is busy: {self._refusal or 'full'}")

    def _not_accepted(self, status: int, code: int, detail: bytes) -> RouterError:
        why = detail.decode(errors="replace")
        if status == Status.UNAVAILABLE:
            return Unavailable(f"{self.label} is unavailable: {why}")
        return Refused(f"{self.label} is refused: {why}", code_name(code))

    def _end(self, send: Send, error: RouterError) -> None:
        if send in self._sends and not send.done:  # a reply can come before its Accepted
            send.fail(error)
        self._sends.pop(send, None)


class DirectQueue(SendQueue):
    """A frame to a shared name goes to just one holder, so each call has frames of its own."""

    def __init__(
        self, channel: Channel, active: Active, name: bytes, layout: frames.Layout
    ) -> None:
        super().__init__(channel, active, name.decode(), next(channel.tags), b"")
        self._name, self._layout = name, layout

    def _send(self) -> None:
        send = next(iter(self._sends))
        self._outstanding[send] = len(messages := send.unaccepted[:MAX_BUNDLE])
        lengths, payloads = self._take(messages)
        head = self._layout.pack(self.tag, self._name, lengths, more=len(payloads))
        self._channel.ask_now(self.tag, head, Callbacks(self._answered), payloads)
