"""Direct messages from extended clients: batches, requests and replies."""

from collections import deque

from router.core.agenda import Agenda
from router.core.connection import Connection
from router.core.ledger import Ledger
from router.core.output import UNLIMITED
from router.core.slots import Directory
from router.wire import frames
from router.wire.batches import Batch, fitting
from router.wire.frames import Status
from router.wire.limits import MAX_CALLS, check_payload

_DELIVER_HEAD = frames.DELIVER.head_size


class WriteFirst(Exception):
    """The destination is full but not stalled. Write to it, then take the frame up again."""


class Direct:
    """A handler for each frame, named after it. A ValueError is answered Refused."""

    def __init__(self, directory: Directory, agenda: Agenda, ledger: Ledger) -> None:
        self._directory, self._agenda, self._ledger = directory, agenda, ledger

    def send_batch(self, source: Connection, tag: int, address: bytes, data: memoryview) -> None:
        batch = Batch(data)
        batch.check()
        target, room = self._choose(source, tag, address, _DELIVER_HEAD + batch.lengths[0])
        if target is None:
            return
        output = target.output
        count = min(fitting(batch.lengths, room, _DELIVER_HEAD), output.max_queued - output.queued)
        at = 0
        for length in batch.lengths[:count]:
            head = frames.DELIVER.head(length, source.packed_id)
            output.deliver(head, batch.payloads[at : at + length])
            at += length
        output.credit -= at + count * _DELIVER_HEAD
        self._agenda.effort += count
        self._accept(source, tag, target, count)

    def request(self, source: Connection, tag: int, address: bytes, payload: memoryview) -> None:
        check_payload(len(payload))
        if tag in source.calls:
            raise ValueError(f"the tag {tag} belongs to a request that awaits its reply")
        if len(source.calls) >= MAX_CALLS:
            raise ValueError(f"{MAX_CALLS} requests await their replies, which is the limit")
        target, _ = self._choose(source, tag, address, frames.CALL.head_size + len(payload))
        if target is None:
            return
        if target.extended:
            head = frames.CALL.head(len(payload), source.packed_id, tag)
        else:
            head = frames.DELIVER.head(len(payload), source.packed_id)
        target.output.deliver(head, payload)
        target.output.credit -= len(head) + len(payload)
        source.calls[tag] = target
        target.callers[source.packed_id, tag] = source
        self._accept(source, tag, target, 1)

    def reply(
        self, source: Connection, tag: int, caller_id: bytes, call: int, payload: memoryview
    ) -> None:
        check_payload(len(payload))
        caller = source.callers.get((caller_id, call))
        if caller is None:
            return self._unavailable(source, tag, b"nobody awaits this reply")
        # A reply needs no credit: by asking, the caller promised to have room for it.
        output, need = caller.output, frames.RETURN.head_size + len(payload)
        has_turn = source.stop_waiting(tag)
        if output.range_room(has_turn) < need or output.queued >= output.max_queued:
            return self._wait_for_range(source, tag, caller, need)
        output.deliver(frames.RETURN.head(len(payload), call), payload)
        del source.callers[caller_id, call], caller.calls[call]
        return self._accept(source, tag, caller, 1)

    def decline(self, source: Connection, caller_id: bytes, call: int) -> None:
        if caller := source.callers.pop((caller_id, call), None):
            del caller.calls[call]
            caller.output.answer(frames.ENDED.pack(call))

    def credit(self, source: Connection, size: int) -> None:
        output = source.output
        output.credit = min(output.credit + size, UNLIMITED)
        output.starved = False
        output.credit_line.nudge()

    def cancel(self, source: Connection, tag: int) -> None:
        source.stop_waiting(tag)
        if callee := source.calls.pop(tag, None):
            del callee.callers[source.packed_id, tag]

    def disconnect(self, connection: Connection) -> None:
        """Make it unroutable, and tell everyone who waits for it."""
        self._directory.remove(connection)
        for tag in [*connection.waiters, *connection.calls]:
            self.cancel(connection, tag)
        for caller_id, call in list(connection.callers):
            self.decline(connection, caller_id, call)
        connection.output.range_line.dismiss()
        connection.output.credit_line.dismiss()

    def _choose(
        self, source: Connection, tag: int, address: bytes, need: int
    ) -> tuple[Connection | None, int]:
        """The next holder of `address` with room, and that room. With none, answer `source`."""
        has_turn = source.stop_waiting(tag)
        holders = self._directory.find(address)
        if not holders:
            self._unavailable(source, tag, b"no client has this address")
            return None, 0
        for _ in range(len(holders)):
            target = holders[0]
            holders.rotate(-1)
            if (room := target.output.direct_room(has_turn)) >= need:
                return target, room
            self._agenda.effort += 1
        if holders[0].output.credit_room(has_turn) < need:
            self._wait_for_credit(source, tag, holders, need)
        else:
            self._wait_for_range(source, tag, holders[0], need)
        return None, 0

    def _wait_for_credit(
        self, source: Connection, tag: int, holders: deque[Connection], need: int
    ) -> None:
        def fits() -> bool:
            return any(holder.output.credit >= need for holder in holders)

        target = holders[0]
        target.output.starved = True
        source.wait(tag, target.output.credit_line, need, fits)
        self._busy(source, tag, target)

    def _wait_for_range(self, source: Connection, tag: int, target: Connection, need: int) -> None:
        def fits() -> bool:
            return output.range_room(True) >= need and output.queued < output.max_queued

        output = target.output
        if output.merely_full():
            raise WriteFirst
        source.wait(tag, output.range_line, need, fits)
        self._busy(source, tag, target)

    def _accept(self, source: Connection, tag: int, target: Connection, count: int) -> None:
        target.output.queued += count
        self._ledger.accepted += count
        source.answer(tag, Status.ACCEPTED, count)

    def _busy(self, source: Connection, tag: int, target: Connection) -> None:
        self._ledger.busy += 1
        source.answer(tag, Status.BUSY, 0, f"client {target} is full".encode())

    def _unavailable(self, source: Connection, tag: int, why: bytes) -> None:
        source.stop_waiting(tag)
        self._ledger.unavailable += 1
        source.answer(tag, Status.UNAVAILABLE, 0, why)
