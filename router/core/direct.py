"""Direct messages from extended clients: batches, requests and replies."""

from router.core.agenda import Agenda
from router.core.connection import Connection
from router.core.ledger import Ledger
from router.core.output import UNLIMITED
from router.core.slots import Directory
from router.core.trim import trim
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
        has_turn = source.stop_waiting(tag)
        target = self._choose(source, tag, address, _DELIVER_HEAD + batch.lengths[0], has_turn)
        if target is None:
            return
        output = target.output
        count = fitting(batch.lengths, output.direct_room(has_turn), _DELIVER_HEAD)
        count = min(count, output.places(has_turn))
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
        need = frames.CALL.head_size + len(payload)
        target = self._choose(source, tag, address, need, source.stop_waiting(tag))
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
        has_turn = source.stop_waiting(tag)
        caller = source.callers.get((caller_id, call))
        if caller is None:
            return self._unavailable(source, tag, b"nobody awaits this reply")
        # A reply needs no credit: by asking, the caller promised to have room for it.
        output, need = caller.output, frames.RETURN.head_size + len(payload)
        if not output.has_range_for(need, has_turn):
            return self._wait_for_range(source, tag, caller, need)
        output.deliver(frames.RETURN.head(len(payload), call), payload)
        self._end_call(caller, call)
        return self._accept(source, tag, caller, 1)

    def decline(self, source: Connection, caller_id: bytes, call: int) -> None:
        if caller := source.callers.get((caller_id, call)):
            self._end_call(caller, call)
            caller.output.answer(frames.ENDED.pack(call))

    def credit(self, source: Connection, size: int) -> None:
        output = source.output
        output.credit = min(output.credit + size, UNLIMITED)
        output.credited_at, output.starved_at = self._agenda.now, None
        output.credit_line.nudge()

    def cancel(self, source: Connection, tag: int) -> None:
        source.stop_waiting(tag)
        if tag in source.calls:
            self._end_call(source, tag)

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
        self, source: Connection, tag: int, address: bytes, need: int, has_turn: bool
    ) -> Connection | None:
        """The next holder of `address` with room. With none, answer `source`."""
        holders = self._directory.find(address)
        if not holders:
            self._unavailable(source, tag, b"no client has this address")
            return None
        for _ in range(len(holders)):
            target = holders[0]
            holders.rotate(-1)
            if target.output.direct_room(has_turn) >= need:
                return target
            self._agenda.effort += 1
        # Of replicas, wait for the one that is most alive; but room at any other will do.
        target = min(holders, key=lambda c: (c.output.stalled, -c.output.credited_at))
        if target.output.credit_room(has_turn) < need:
            self._wait_for_credit(source, tag, target, need, address)
        else:
            self._wait_for_range(source, tag, target, need, address)
        return None

    def _wait_for_credit(
        self, source: Connection, tag: int, target: Connection, need: int, address: bytes
    ) -> None:
        def fits() -> bool:
            return target.output.credit >= need or self._any_has_room(address, need)

        target.output.starved_at = self._agenda.now
        source.wait(tag, target.output.credit_line, need, fits)
        self._busy(source, tag, target)

    def _wait_for_range(
        self, source: Connection, tag: int, target: Connection, need: int, address: bytes = b""
    ) -> None:
        def fits() -> bool:
            return target.output.has_range_for(need, True) or self._any_has_room(address, need)

        if target.output.merely_full():
            raise WriteFirst
        source.wait(tag, target.output.range_line, need, fits)
        self._busy(source, tag, target)

    def _any_has_room(self, address: bytes, need: int) -> bool:
        holders = self._directory.find(address)
        self._agenda.effort += len(holders)
        return any(holder.output.direct_room(False) >= need for holder in holders)

    def _end_call(self, caller: Connection, call: int) -> None:
        callee = caller.calls.pop(call)
        del callee.callers[caller.packed_id, call]
        trim(callee.callers)

    def _accept(self, source: Connection, tag: int, target: Connection, count: int) -> None:
        target.output.queued += count
        self._ledger.accepted += count
        source.answer(tag, Status.ACCEPTED, count)

    def _busy(self, source: Connection, tag: int, target: Connection) -> None:
        self._ledger.busy += 1
        source.answer(tag, Status.BUSY, 0, f"client {target} is full".encode())

    def _unavailable(self, source: Connection, tag: int, why: bytes) -> None:
        self._ledger.unavailable += 1
        source.answer(tag, Status.UNAVAILABLE, 0, why)
