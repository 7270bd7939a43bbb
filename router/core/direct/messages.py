"""Direct messages from extended clients: batches, requests and replies."""

from router.core.connections.connection import Connection
from router.core.connections.directory import Directory
from router.core.counters import Counters
from router.core.direct.requests import PendingRequests
from router.wire import frames
from router.wire.batches import Batch, fitting
from router.wire.frames import Status
from router.wire.limits import check_payload

_DELIVER_HEAD = frames.DELIVER.head_size


class DirectMessages:
    """A handler for each frame, named after it."""

    def __init__(self, directory: Directory, counters: Counters) -> None:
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

    def send_batch(self, source: Connection, tag: int, address: bytes, data: memoryview) -> None:
        batch = Batch(data)
        batch.check()
        granted = source.stop_waiting(tag)
        if target := self._choose(source, tag, address, _DELIVER_HEAD + batch.lengths[0], granted):
            output = target.output
            count = fitting(batch.lengths, output.direct_room(granted), _DELIVER_HEAD)
            count = min(count, output.places(granted))
            output.deliver_batch(source.packed_id, batch.lengths[:count], batch.payloads)
            self._accept(source, tag, count)

    def request(self, source: Connection, tag: int, address: bytes, payload: memoryview) -> None:
        check_payload(len(payload))
        self.requests.check_new(source, tag)
        need = frames.CALL.head_size + len(payload)
        if target := self._choose(source, tag, address, need, source.stop_waiting(tag)):
            if target.extended:
                head = frames.CALL.head(len(payload), source.packed_id, tag)
            else:
                head = frames.DELIVER.head(len(payload), source.packed_id)
            target.output.deliver_request(head, payload)
            self.requests.add(source, tag, target)
            self._accept(source, tag, 1)

    def reply(
        self, source: Connection, tag: int, caller_id: bytes, call: int, payload: memoryview
    ) -> None:
        check_payload(len(payload))
        granted = source.stop_waiting(tag)
        caller = self.requests.find_caller(source, caller_id, call)
        if caller is None:
            return self._unavailable(source, tag, b"nobody awaits this reply")
        need = frames.RETURN.head_size + len(payload)
        if not caller.output.has_buffer_for(need, granted):
            return self._wait_for_buffer(source, tag, caller, need)
        caller.output.deliver_reply(frames.RETURN.head(len(payload), call), payload)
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
        self, source: Connection, tag: int, address: bytes, need: int, granted: bool
    ) -> Connection | None:
        """The next holder of `address` with room. With none, answer `source`."""
        holders = self._directory.find(address)
        if not holders:
            self._unavailable(source, tag, b"no client has this address")
            return None
        for _ in range(len(holders)):
            target = holders[0]
            holders.rotate(-1)
            if target.output.direct_room(granted) >= need:
                return target
        # A sender waits at one holder, so pick the likeliest to make room: it is not stalled, and
        # gave credit last. Room at any other holder ends the wait as well.
        target = min(holders, key=lambda c: (c.output.stalled, -c.output.credited_at))
        if target.output.credit_room(granted) < need:
            self._wait_for_credit(source, tag, target, need, address)
        else:
            self._wait_for_buffer(source, tag, target, need, address)
        return None

    def _wait_for_credit(
        self, source: Connection, tag: int, target: Connection, need: int, address: bytes
    ) -> None:
        def fits() -> bool:
            return target.output.credit >= need or self._any_has_room(address, need)

        source.wait(tag, target.output.credit_waiters, need, fits)
        target.output.note_starved()
        self._busy(source, tag, target)

    def _wait_for_buffer(
        self, source: Connection, tag: int, target: Connection, need: int, address: bytes = b""
    ) -> None:
        def fits() -> bool:
            return target.output.has_buffer_for(need, True) or self._any_has_room(address, need)

        source.wait(tag, target.output.buffer_waiters, need, fits)
        self._busy(source, tag, target)

    def _any_has_room(self, address: bytes, need: int) -> bool:
        return any(c.output.direct_room(False) >= need for c in self._directory.find(address))

    def _accept(self, source: Connection, tag: int, count: int) -> None:
        self._counters.accepted += count
        source.answer(tag, Status.ACCEPTED, count)

    def _busy(self, source: Connection, tag: int, target: Connection) -> None:
        self._counters.busy += 1
        source.answer(tag, Status.BUSY, 0, f"client {target} is full".encode())

    def _unavailable(self, source: Connection, tag: int, why: bytes) -> None:
        self._counters.unavailable += 1
        source.answer(tag, Status.UNAVAILABLE, 0, why)
