"""Direct messages from extended clients: batches, requests and replies."""

from typing import NamedTuple

from router.core.connections.connection import Connection
from router.core.connections.directory import Directory
from router.core.counters import Counters
from router.core.direct.requests import PendingRequests
from router.wire import frames
from router.wire.batches import Batch, check_message, fitting, strip_headers
from router.wire.errors import Code, Refusal
from router.wire.frames import Layout, Status
from router.wire.headers import split_headers
from router.wire.limits import MAX_PAYLOAD

_DELIVER_HEAD = frames.DELIVER.head_size
_CALL_HEAD = frames.CALL.head_size


class _Message(NamedTuple):
    """`body` is good only while its frame is being handled, unless it is large."""

    body: memoryview
    has_headers: bool
    head_size: int  # of the frame that will deliver it

    @property
    def need(self) -> int:
        """Credit, and room in the send buffer. A large message needs as much as a whole frame."""
        return self.head_size + min(len(self.body), MAX_PAYLOAD)

    def fits(self, sender: Connection, receiver: Connection, granted: bool) -> bool:
        size = len(self.body)
        if size > MAX_PAYLOAD and not receiver.can_take(self.body, self.has_headers):
            return False
        return _has_room(sender, receiver, self.need, size, granted)

    def for_receiver(
        self, receiver: Connection, plain: Layout, with_headers: Layout
    ) -> tuple[Layout, memoryview]:
        if not self.has_headers:
            return plain, self.body
        if receiver.takes_headers:
            return with_headers, self.body
        return plain, split_headers(self.body)[1]


class DirectMessages:
    """A handler for each frame, named after it."""

    def __init__(self, directory: Directory, max_payload: int, counters: Counters) -> None:
        self._max_payload = max_payload
        self._directory, self._counters = directory, counters
        self.requests = PendingRequests()

    def needs_flush(self, source: Connection, tag: int, address: bytes, data: memoryview) -> bool:
        """Whether a SendBatch or a Request might be Busy only for lack of a write.

        The broker asks before it calls the handler, and if so has the server write first.
        """
        need = frames.CALL.head_size + len(data)
        outputs = [holder.output for holder in self._directory.find(address)]
        return not any(output.direct_room(False) >= need for output in outputs) and any(
            output.can_flush() for output in outputs
        )

    def reply_needs_flush(
        self, source: Connection, tag: int, caller_id: bytes, call: int, payload: memoryview
    ) -> bool:
        """As `needs_flush`, for a Reply."""
        caller = self.requests.find_caller(source, caller_id, call)
        if caller is None or not caller.output.can_flush():
            return False
        return not caller.output.has_buffer_for(frames.RETURN.head_size + len(payload), False)

    def send_batch(
        self,
        source: Connection,
        tag: int,
        address: bytes,
        data: memoryview,
        has_headers: bool = False,
    ) -> None:
        batch = Batch(data)
        batch.check(has_headers, source.payload_limit(self._max_payload))
        lengths, payloads = batch.lengths, batch.payloads
        granted = source.stop_waiting(tag)
        first = _Message(payloads[: lengths[0]], has_headers, _DELIVER_HEAD)
        target = self._choose(source, tag, address, first, granted)
        if target is None:
            return
        layout = frames.DELIVER_WITH if has_headers and target.takes_headers else frames.DELIVER
        if has_headers and not target.takes_headers:
            lengths, payloads = strip_headers(lengths, payloads)
        output, count = target.output, 1
        if lengths[0] > MAX_PAYLOAD:
            output.deliver_large(source, layout.head(lengths[0], source.packed_id), payloads, True)
        else:
            count = fitting(lengths, output.direct_room(granted), _DELIVER_HEAD)
            count = min(count, output.places(granted))
            output.deliver_batch(layout, source.packed_id, lengths[:count], payloads)
        self._accept(source, tag, count)

    def request(
        self,
        source: Connection,
        tag: int,
        address: bytes,
        body: memoryview,
        has_headers: bool = False,
    ) -> None:
        check_message(body, has_headers, source.payload_limit(self._max_payload))
        self.requests.check_new(source, tag)
        message = _Message(body, has_headers, _CALL_HEAD)
        target = self._choose(source, tag, address, message, source.stop_waiting(tag))
        if target is None:
            return
        layout, body = message.for_receiver(target, frames.CALL, frames.CALL_WITH)
        if target.extended:
            head = layout.head(len(body), source.packed_id, tag)
        else:
            head = frames.DELIVER.head(len(body), source.packed_id)
        if len(body) > MAX_PAYLOAD:
            target.output.deliver_large(source, head, body, True)
        else:
            target.output.deliver_request(head, body)
        self.requests.add(source, tag, target)
        self._accept(source, tag, 1)

    def reply(
        self,
        source: Connection,
        tag: int,
        caller_id: bytes,
        call: int,
        body: memoryview,
        has_headers: bool = False,
    ) -> None:
        check_message(body, has_headers, source.payload_limit(self._max_payload))
        granted = source.stop_waiting(tag)
        caller = self.requests.find_caller(source, caller_id, call)
        if caller is None:
            return self._unavailable(source, tag, b"nobody awaits this reply")
        if not caller.can_take(body, has_headers):
            raise _too_large_for(caller)
        message, output = _Message(body, has_headers, frames.RETURN.head_size), caller.output
        layout, body = message.for_receiver(caller, frames.RETURN, frames.RETURN_WITH)
        head, size = layout.head(len(body), call), len(body)
        if size > MAX_PAYLOAD:
            if not output.downloads.may_hold(size):
                source.wait(tag, output.credit_waiters, 0, lambda: output.downloads.may_hold(size))
                return self._busy(source, tag, caller)
            output.deliver_large(None, head, body, False)
        elif output.has_buffer_for(need := len(head) + size, granted):
            output.deliver_reply(head, body)
        else:
            source.wait(tag, output.buffer_waiters, need, lambda: output.has_buffer_for(need, True))
            return self._busy(source, tag, caller)
        self.requests.remove(caller, call)
        return self._accept(source, tag, 1)

    def decline(self, source: Connection, caller_id: bytes, call: int) -> None:
        if caller := self.requests.find_caller(source, caller_id, call):
            self.requests.remove(caller, call)
            caller.output.answer(frames.ENDED.pack(call))

    def credit(self, source: Connection, size: int) -> None:
        source.output.add_credit(size)

    def cancel(self, source: Connection, tag: int) -> None:
        source.stop_waiting(tag)
        self.requests.remove(source, tag)

    def disconnect(self, connection: Connection) -> None:
        """Make it unroutable, and tell everyone who waits for it."""
        self._directory.remove(connection)
        for tag in list(connection.waiters):
            connection.stop_waiting(tag)
        for caller, call in self.requests.forget(connection):
            caller.output.answer(frames.ENDED.pack(call))
        connection.output.buffer_waiters.wake_all()
        connection.output.credit_waiters.wake_all()

    def _choose(
        self, source: Connection, tag: int, address: bytes, message: _Message, granted: bool
    ) -> Connection | None:
        """The next holder of `address` with room. With none, answer `source`."""
        holders = self._directory.find(address)
        if not holders:
            self._unavailable(source, tag, b"no client has this address")
            return None
        for _ in range(len(holders)):
            target = holders[0]
            holders.rotate(-1)
            if message.fits(source, target, granted):
                return target
        able = [holder for holder in holders if holder.can_take(message.body, message.has_headers)]
        if not able:
            raise _too_large_for(holders[0])
        # A sender waits at one holder, so pick the likeliest to make room: it is not stalled, and
        # gave credit last. Room at any other holder ends the wait as well.
        target = min(able, key=lambda c: (c.output.stalled, -c.output.credited_at))
        self._wait_at(target, source, tag, address, message, granted)
        return None

    def _wait_at(
        self,
        target: Connection,
        source: Connection,
        tag: int,
        address: bytes,
        message: _Message,
        granted: bool,
    ) -> None:
        def fits() -> bool:
            return any(
                _has_room(source, holder, need, size, granted=holder is target)
                for holder in self._directory.find(address)
                if holder is target or holder.takes_large or size <= MAX_PAYLOAD
            )

        output, need, size = target.output, message.need, len(message.body)
        queue = output.credit_waiters
        if output.credit_room(granted) < need:
            output.note_starved()
        elif not output.has_buffer_for(need, granted):
            queue = output.buffer_waiters
        source.wait(tag, queue, need, fits)
        self._busy(source, tag, target)

    def _accept(self, source: Connection, tag: int, count: int) -> None:
        self._counters.accepted += count
        source.answer(tag, Status.ACCEPTED, count)

    def _busy(self, source: Connection, tag: int, target: Connection) -> None:
        self._counters.busy += 1
        source.answer(tag, Status.BUSY, 0, f"client {target} is full".encode())

    def _unavailable(self, source: Connection, tag: int, why: bytes) -> None:
        self._counters.unavailable += 1
        source.answer(tag, Status.UNAVAILABLE, 0, why)


def _has_room(
    sender: Connection, receiver: Connection, need: int, size: int, granted: bool
) -> bool:
    output = receiver.output
    if output.direct_room(granted) < need:
        return False
    if size > MAX_PAYLOAD and not output.downloads.may_hold(size):
        return False
    # Or it could overtake the same sender's large message.
    return not (output.downloads.is_active and output.downloads.has_any_of(sender))


def _too_large_for(receiver: Connection) -> Refusal:
    return Refusal(Code.TOO_LARGE, f"client {receiver} takes no message over {MAX_PAYLOAD:,} bytes")
