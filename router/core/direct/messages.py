"""Direct messages from extended clients: bundles and requests."""

from typing import NamedTuple

from router.core.connections.connection import Connection
from router.core.connections.directory import Directory
from router.core.counters import Counters
from router.core.direct.requests import PendingRequests
from router.core.scheduler import Scheduler
from router.wire import frames
from router.wire.bundles import Bundle, check_message, fitting, strip_headers
from router.wire.errors import Code, Refusal
from router.wire.headers import split_headers
from router.wire.limits import MAX_PAYLOAD
from router.wire.vocabulary import Status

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

    def suits(self, receiver: Connection) -> bool:
        """A base client takes no large message. Its headers are taken off, and do not count."""
        if receiver.extended or len(self.body) <= MAX_PAYLOAD:
            return True
        return self.has_headers and len(split_headers(self.body)[1]) <= MAX_PAYLOAD


class DirectMessages:
    """A handler for each frame, named after it."""

    def __init__(
        self, directory: Directory, max_payload: int, scheduler: Scheduler, counters: Counters
    ) -> None:
        self._max_payload, self._scheduler = max_payload, scheduler
        self._directory, self._counters = directory, counters
        self.requests = PendingRequests(scheduler)

    def needs_flush(self, source: Connection, tag: int, address: bytes, data: memoryview) -> bool:
        """Whether a SendBundle or a Request might be Busy only for lack of a write.

        The broker asks before it calls the handler, and if so has the server write first.
        """
        need = frames.CALL.head_size + len(data)
        outputs = [holder.output for holder in self._directory.find(address)]
        return not any(output.direct_room(False) >= need for output in outputs) and any(
            output.can_flush() for output in outputs
        )

    def send_bundle(
        self,
        source: Connection,
        tag: int,
        address: bytes,
        data: memoryview,
        has_headers: bool = False,
    ) -> None:
        bundle = Bundle(data)
        bundle.check(has_headers, self._max_payload)
        lengths, payloads = bundle.lengths, bundle.payloads
        granted = bool(source.stop_waiting(tag))
        first = _Message(payloads[: lengths[0]], has_headers, _DELIVER_HEAD)
        target = self._choose(source, tag, address, first, granted)
        if target is None:
            return
        layout = frames.DELIVER_WITH if has_headers and target.extended else frames.DELIVER
        if has_headers and not target.extended:
            lengths, payloads = strip_headers(lengths, payloads)
        output, count = target.output, 1
        if lengths[0] > MAX_PAYLOAD:
            output.deliver_large(source, layout.head(lengths[0], source.packed_id), payloads)
        else:
            count = fitting(lengths, output.direct_room(granted), _DELIVER_HEAD)
            count = min(count, output.places(granted))
            output.deliver_bundle(layout, source.packed_id, lengths[:count], payloads)
        self._accept(source, tag, count)

    def request(
        self,
        source: Connection,
        tag: int,
        address: bytes,
        body: memoryview,
        has_headers: bool = False,
    ) -> None:
        check_message(body, has_headers, self._max_payload)
        self.requests.check_new(source, tag)
        message = _Message(body, has_headers, _CALL_HEAD)
        target = self._choose(source, tag, address, message, bool(source.stop_waiting(tag)), True)
        if target is None:
            return
        layout = frames.CALL_WITH if has_headers and target.extended else frames.CALL
        if has_headers and not target.extended:
            body = split_headers(body)[1]
        if target.extended:
            head = layout.head(len(body), source.packed_id, tag)
        else:
            head = frames.DELIVER.head(len(body), source.packed_id)
        if len(body) > MAX_PAYLOAD:
            target.output.deliver_large(source, head, body)
        else:
            target.output.deliver_request(head, body)
        self.requests.add(source, tag, target)
        # The caller waits for the reply, so this answer need not wake it by itself.
        self._counters.accepted += 1
        source.output.answer_soon(frames.ANSWER.head(0, tag, Status.ACCEPTED, 1))
        source.end_owed()

    def credit(self, source: Connection, size: int) -> None:
        source.output.add_credit(size)

    def cancel(self, source: Connection, tag: int) -> None:
        source.stop_waiting(tag)
        self.requests.abandon(source, tag)

    def resign(self, source: Connection, tag: int) -> None:
        """Make it Unavailable, and answer behind the last message that was accepted for it."""

        def answer_when_written() -> None:
            if source.output.unwritten_direct and not source.cause:
                self._scheduler.after_tick(answer_when_written)
            else:
                source.answer(tag)

        self._withdraw(source)
        answer_when_written()

    def disconnect(self, connection: Connection) -> None:
        """Make it unroutable, and tell everyone who waits for it."""
        self._directory.forget_client(connection)
        self._withdraw(connection)
        for tag in list(connection.waiters):
            connection.stop_waiting(tag)
        for caller, call in self.requests.forget(connection):
            caller.output.answer(frames.ENDED.pack(call))

    def _withdraw(self, connection: Connection) -> None:
        """Those who wait for room at it try again, and find another holder or none."""
        self._directory.withdraw(connection)
        connection.output.buffer_waiters.wake_all()
        connection.output.credit_waiters.wake_all()

    def _choose(
        self,
        source: Connection,
        tag: int,
        address: bytes,
        message: _Message,
        granted: bool,
        by_load: bool = False,
    ) -> Connection | None:
        """A holder of `address` with room. Equals take turns. With none, answer `source`."""
        holders = self._directory.find(address)
        if not holders:
            self._unavailable(source, tag, b"no client has this address")
            return None
        if not message.suits(holders[0]):  # which has no name, and so is the only holder
            why = f"client {holders[0]} takes no message over {MAX_PAYLOAD:,} bytes"
            raise Refusal(Code.TOO_LARGE, why)
        need, size = message.need, len(message.body)
        is_choice = by_load and len(holders) > 1
        for target in sorted(holders, key=self.requests.load) if is_choice else holders:
            if _has_room(source, target, need, size, granted):
                holders.remove(target)
                holders.append(target)
                return target
        # A sender waits at one holder, so pick the likeliest to make room: it is not stalled, and
        # gave credit last. Room at any other holder ends the wait as well.
        target = min(holders, key=lambda c: (c.output.stalled, -c.output.credited_at))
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
            # If it now lacks only something else, it must not hold up others who need the buffer.
            if queue is output.buffer_waiters and output.has_buffer_for(need, granted=True):
                return True
            return any(
                _has_room(source, holder, need, size, granted=holder is target)
                for holder in self._directory.find(address)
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
    if size > MAX_PAYLOAD and not output.outbox.may_hold(size):
        return False
    # A later message must not overtake the same sender's large one.
    return not (output.outbox.is_active and output.outbox.has_any_of(sender))
