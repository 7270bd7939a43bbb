"""What waits to be written to one connection."""

import math
from collections.abc import Callable, Sequence

from router.core.connections.outbound import Outbound, Outbox
from router.core.counters import Counters, Discard
from router.core.large_memory import LargeMemory, keep
from router.core.region import SEND_BUFFER_BYTES, Region
from router.core.scheduler import Scheduler
from router.core.wait_queue import WaitQueue
from router.wire import frames

ANSWER_ROOM = 4_096  # with this much owed, the connection's input is left unread
JOINED_BYTES = 4_096  # deliveries up to this size are copied, to leave in one write with answers
UNLIMITED = 2**62

_DIRECT = {frames.DELIVER.type, frames.CALL.type, frames.RETURN.type}
_DIRECT |= {frames.DELIVER_WITH.type, frames.CALL_WITH.type, frames.RETURN_WITH.type}
_NOTHING = memoryview(b"")


class Output:
    """Three kinds of frame: answers, deliveries in the slot's send buffer, and large frames.

    They leave in rounds: first the answers that are queued when the round begins, then the
    deliveries that were, then one part of a large frame. So frames never mix, no kind starves
    another, and no delivery overtakes an earlier answer.

    Room is reserved for the first sender in each wait queue. `granted` says that the one who asks
    is that sender, and may use it.
    """

    __slots__ = (
        "_counters",
        "_direct_until",
        "_dirty",
        "_large_direct",
        "_last_frame",
        "_leaving",
        "_part",
        "_region",
        "_round_end",
        "_scheduler",
        "_start",
        "_unhurried",
        "_written",
        "answers",
        "behind_since",
        "buffer_waiters",
        "bytes_out",
        "closed",
        "credit",
        "credit_waiters",
        "credited_at",
        "end",
        "limit",
        "max_queued",
        "outbox",
        "queued",
        "spare",
        "stalled",
        "starved_at",
    )

    def __init__(
        self,
        region: Region,
        slot: int,
        max_queued: int | None,
        dirty: "dict[Output, None]",
        unhurried: "dict[Output, None]",
        large_memory: LargeMemory,
        scheduler: Scheduler,
        counters: Counters,
    ) -> None:
        """It puts itself in `dirty` or `unhurried` whenever it has something new to write."""
        self._region, self._dirty, self._unhurried = region, dirty, unhurried
        self._scheduler, self._counters = scheduler, counters
        self.answers = bytearray()
        self._leaving = _NOTHING  # this round's answers
        self._last_frame = b""
        self.outbox = Outbox(large_memory, scheduler)
        self._part = _NOTHING  # of a frame in the outbox: the end of this round
        # Offsets in the region: _start <= _written <= _round_end <= end <= limit.
        self._start = self._written = self._round_end = self.end = region.send_buffer_start(slot)
        self.limit = self._start + SEND_BUFFER_BYTES
        self.queued = 0  # direct messages in the send buffer, a partly written one included
        self.max_queued = max_queued or UNLIMITED
        self.credit = UNLIMITED  # bytes of direct messages that the client has room for
        self.spare = 0  # route_sends keeps `direct_room()` here while it runs
        self.stalled = False  # the last write was short
        self.behind_since = math.inf  # the first short write since it last had nothing to write
        self.credited_at = 0.0
        self.starved_at: float | None = None  # of a Busy for lack of credit, until more comes
        self.buffer_waiters = WaitQueue(scheduler)
        self.credit_waiters = WaitQueue(scheduler)
        self.bytes_out = self._direct_until = self._large_direct = 0
        self.closed = False

    @property
    def waiting(self) -> int:
        """Bytes not yet written, with each large frame counted whole."""
        answers = len(self.answers) + len(self._leaving) + len(self._last_frame)
        large = sum(len(frame.payload) for frame in self.outbox.waiting)
        return answers + self.end - self._written + len(self._part) + large

    @property
    def unwritten_direct(self) -> int:
        """The direct messages that are here, large ones included."""
        return self.queued + self._large_direct

    def answers_full(self) -> bool:
        return len(self.answers) + len(self._leaving) >= ANSWER_ROOM

    def buffer_room(self, granted: bool) -> int:
        return self.limit - self.end - (0 if granted else self.buffer_waiters.reserved)

    def credit_room(self, granted: bool) -> int:
        return self.credit - (0 if granted else self.credit_waiters.reserved)

    def places(self, granted: bool) -> int:
        """How many more direct messages may wait."""
        return self.max_queued - self.queued - (not granted and self.buffer_waiters.reserved > 0)

    def has_buffer_for(self, size: int, granted: bool) -> bool:
        return self.buffer_room(granted) >= size and self.places(granted) > 0

    def direct_room(self, granted: bool) -> int:
        if self.places(granted) <= 0:
            return 0
        buffer, credit = self.buffer_room(granted), self.credit_room(granted)
        return buffer if buffer < credit else credit

    def can_flush(self) -> bool:
        """Whether a write that has not been tried yet may make room."""
        return self.end > self._start and not self.stalled

    def is_between_parts(self) -> bool:
        """Whether all that is left to write is more of a large message, which can wait a turn."""
        return (
            self.outbox.is_active
            and not (self._leaving or self._part or self.answers)
            and (self._written == self.end)
        )

    def set_credit(self, size: int) -> None:
        self.credit = size

    def add_credit(self, size: int) -> None:
        self.credit = min(self.credit + size, UNLIMITED)
        self.credited_at, self.starved_at = self._scheduler.now, None
        self.credit_waiters.wake()

    def note_starved(self) -> None:
        self.starved_at = self._scheduler.now

    def answer(self, frame: bytes) -> None:
        if not self.closed:  # an answer that waited for a commit may find the connection closed
            self.answers += frame
            self._dirty[self] = None

    def answer_soon(self, frame: bytes) -> None:
        """Have it leave with whatever is written next, or else in a few milliseconds."""
        self.answers += frame
        self._unhurried[self] = None

    def end_with(self, frame: bytes) -> None:
        """Have `frame` written once all else has been."""
        if not self.closed:
            self._last_frame = frame
            self._dirty[self] = None

    # The callers of the `deliver` methods have checked that there is room.

    def deliver(self, head: bytes, payload: bytes | memoryview) -> None:
        """Copy one frame into the send buffer."""
        view, middle = self._region.view, self.end + len(head)
        view[self.end : middle] = head
        self.end = middle + len(payload)
        view[middle : self.end] = payload
        self._dirty[self] = None

    def deliver_reply(self, head: bytes, payload: memoryview) -> None:
        """A reply needs no credit: by asking, the caller promised to have room for it."""
        self.deliver(head, payload)
        self.queued += 1

    def deliver_request(self, head: bytes, payload: memoryview) -> None:
        self.deliver(head, payload)
        self.credit -= len(head) + len(payload)
        self.queued += 1

    def deliver_large(self, sender: object, head: bytes, payload: memoryview) -> None:
        """A direct message in parts. It may take the credit below zero."""
        self.credit -= len(head) + len(payload)
        self._large_direct += 1
        self.send(Outbound(sender, head, keep(payload), self._end_large), may_drop=False)

    def queue_reply(self, head: bytes, payload: memoryview, on_drop: Callable[[], None]) -> bool:
        """For one that does not fit the send buffer. Return whether there was memory for it."""

        def on_end(is_written: bool) -> None:
            self._end_large(is_written)
            if not (is_written or self.closed):
                on_drop()

        if not self.outbox.is_within_share():
            return False
        is_queued = self.send(Outbound(None, head, keep(payload), on_end), may_drop=True)
        self._large_direct += is_queued
        return is_queued

    def send(self, frame: Outbound, may_drop: bool) -> bool:
        """Put it in the outbox, unless it `may_drop` and there is no memory. Return whether so."""
        if not may_drop:
            self.outbox.add_held(frame)
        elif self.closed or not self.outbox.add_droppable(frame):
            return False
        self._dirty[self] = None
        return True

    def deliver_bundle(
        self, layout: frames.Layout, sender: bytes, lengths: Sequence[int], payloads: memoryview
    ) -> None:
        began, at = self.end, 0
        for length in lengths:
            self.deliver(layout.head(length, sender), payloads[at : at + length])
            at += length
        self.credit -= self.end - began
        self.queued += len(lengths)

    def next_bytes(self) -> memoryview:
        """The next bytes to write, if any. The view is good until the next call into the core."""
        if not (self._leaving or self._part) and self._written == self._round_end:
            self._round_end = self.end
            if self.answers:
                self._leaving, self.answers = memoryview(self.answers), bytearray()
            if self.outbox.is_active:
                self._part = memoryview(self.outbox.take_part())
            elif self._last_frame and not self._leaving and self._written == self.end:
                self._leaving, self._last_frame = memoryview(self._last_frame), b""
        if self._written == self._round_end:
            return self._leaving or self._part
        deliveries = self._region.view[self._written : self._round_end]
        if self._leaving and len(deliveries) <= JOINED_BYTES:
            return memoryview(b"".join((self._leaving, deliveries)))
        return self._leaving or deliveries

    def sent(self, count: int) -> bool:
        """Note that `count` bytes of `next_bytes()` were written. Return whether more wait."""
        self.bytes_out += count
        if self._leaving and count > len(self._leaving):
            count, self._leaving = count - len(self._leaving), _NOTHING
        if self._leaving:
            self.stalled = count < len(self._leaving)
            self._leaving = self._leaving[count:] if self.stalled else _NOTHING
        elif self._written == self._round_end:
            self.stalled = count < len(self._part)
            self._part = self._part[count:] if self.stalled else _NOTHING
            if not self.stalled:
                self.outbox.part_written()
        else:
            self._written += count
            if self.queued:
                self._direct_until = self.bytes_out
            self.stalled = self._written < self._round_end
            if self._written == self.end:
                self._counters.written += self.queued
                self.queued = 0
                self._written = self._round_end = self.end = self._start
            else:
                self._free_written_frames()
            if self.buffer_waiters.reserved:
                self.buffer_waiters.wake()
        if self.stalled:
            self.behind_since = min(self.behind_since, self._scheduler.now)
        if self.stalled or self._written < self.end or self.outbox.is_active:
            return True
        self.behind_since = math.inf
        return bool(self.answers or self._part or self._last_frame)

    def close(self) -> None:
        """Discard what is unwritten. The slot's next holder may have the send buffer at once."""
        self._counters.discards[Discard.RECEIVER_LEFT] += self.queued
        self.queued, self.closed, self._part = 0, True, _NOTHING
        self.outbox.close()
        self.answers, self._leaving, self._last_frame = bytearray(), _NOTHING, b""
        self._written = self._round_end = self.limit = self.end = self._start
        self._dirty.pop(self, None)
        self._unhurried.pop(self, None)

    def hang_up(self) -> None:
        """After `close`: have the server look at it, and so see that its socket is to be ended."""
        self.stalled = False
        self._dirty[self] = None

    def has_direct_in_transit(self, unsent: int) -> bool:
        """Whether a direct message is here, or among the last `unsent` bytes that were written."""
        return self.unwritten_direct > 0 or self.bytes_out - unsent < self._direct_until

    def _end_large(self, is_written: bool) -> None:
        self._large_direct -= 1
        self._counters.written += is_written
        reason = Discard.RECEIVER_LEFT if self.closed else Discard.CALLER_STALLED
        self._counters.discards[reason] += not is_written
        self._direct_until = self.bytes_out
        self.credit_waiters.wake()

    def _free_written_frames(self) -> None:
        view, at, direct = self._region.view, self._start, 0
        while (stop := at + 4 + frames.LENGTH.unpack_from(view, at)[0]) <= self._written:
            direct += view[at + 4] in _DIRECT
            at = stop
        if freed := at - self._start:
            self._region.memory.move(self._start, at, self.end - at)
            self._written -= freed
            self._round_end -= freed
            self.end -= freed
            self.queued -= direct
            self._counters.written += direct
