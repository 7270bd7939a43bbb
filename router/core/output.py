"""What waits to be written to one connection."""

from router.core.agenda import Agenda
from router.core.ledger import Discard, Ledger
from router.core.region import OUTPUT_BYTES, Region
from router.core.turns import Line
from router.wire import frames

ANSWER_ROOM = 4_096  # with this much owed, the connection's input is left unread
UNLIMITED = 2**62

_DIRECT = {frames.DELIVER.type, frames.CALL.type, frames.RETURN.type}
_NOTHING = memoryview(b"")


class Output:
    """Two lanes: answers, and deliveries in the slot's range.

    They leave in rounds: the answers that are queued when a round begins, then the deliveries that
    were. So frames never mix, neither lane starves, and no delivery overtakes an earlier answer.
    """

    __slots__ = (
        "_agenda",
        "_leaving",
        "_ledger",
        "_region",
        "_round_end",
        "_start",
        "_written",
        "answers",
        "bytes_out",
        "credit",
        "credit_line",
        "credited_at",
        "end",
        "limit",
        "max_queued",
        "queued",
        "range_line",
        "spare",
        "stalled",
        "starved_at",
    )

    def __init__(
        self, region: Region, start: int, max_queued: int | None, agenda: Agenda, ledger: Ledger
    ) -> None:
        self._region, self._agenda, self._ledger = region, agenda, ledger
        self.answers = bytearray()
        self._leaving = _NOTHING  # this round's answers
        # Offsets in the region: _start <= _written <= _round_end <= end <= limit.
        self._start = self._written = self._round_end = self.end = start
        self.limit = start + OUTPUT_BYTES
        self.queued = 0  # direct messages in the range, a partly written one included
        self.max_queued = max_queued or UNLIMITED
        self.credit = UNLIMITED  # bytes of direct messages that the client has room for
        self.spare = 0  # route_sends keeps `direct_room()` here during a pass
        self.stalled = False  # the last write was short
        self.credited_at = 0.0
        self.starved_at: float | None = None  # of a refusal for want of credit, until more comes
        self.range_line = Line(agenda)
        self.credit_line = Line(agenda)
        self.bytes_out = 0

    @property
    def waiting(self) -> int:
        """Bytes not yet written."""
        return len(self.answers) + len(self._leaving) + self.end - self._written

    def answers_full(self) -> bool:
        return len(self.answers) + len(self._leaving) >= ANSWER_ROOM

    def range_room(self, has_turn: bool) -> int:
        return self.limit - self.end - (0 if has_turn else self.range_line.reserved)

    def credit_room(self, has_turn: bool) -> int:
        return self.credit - (0 if has_turn else self.credit_line.reserved)

    def places(self, has_turn: bool) -> int:
        """How many more direct messages may wait."""
        return self.max_queued - self.queued - (not has_turn and self.range_line.reserved > 0)

    def has_range_for(self, size: int, has_turn: bool) -> bool:
        return self.range_room(has_turn) >= size and self.places(has_turn) > 0

    def direct_room(self, has_turn: bool) -> int:
        if self.places(has_turn) <= 0:
            return 0
        return min(self.range_room(has_turn), self.credit_room(has_turn))

    def merely_full(self) -> bool:
        """Whether a write that has not been tried yet may make room."""
        return self.end > self._start and not self.stalled

    def answer(self, frame: bytes) -> None:
        self.answers += frame
        self._agenda.dirty[self] = None

    def deliver(self, head: bytes, payload: memoryview) -> None:
        """Copy one frame into the range. The caller has checked that there is room."""
        view, middle = self._region.view, self.end + len(head)
        view[self.end : middle] = head
        self.end = middle + len(payload)
        view[middle : self.end] = payload
        self._agenda.dirty[self] = None

    def send_buffer(self) -> memoryview:
        """The next bytes to write, if any. The view is good until the next call into the core."""
        if not self._leaving and self._written == self._round_end:
            self._round_end = self.end
            if self.answers:
                self._leaving, self.answers = memoryview(self.answers), bytearray()
        return self._leaving or self._region.view[self._written : self._round_end]

    def sent(self, count: int) -> bool:
        """Note that `count` bytes of `send_buffer()` were written. Return whether more wait."""
        self.bytes_out += count
        if self._leaving:
            self.stalled = count < len(self._leaving)
            self._leaving = self._leaving[count:] if self.stalled else _NOTHING
            return self.stalled or self._written < self.end or bool(self.answers)
        self._written += count
        self.stalled = self._written < self._round_end
        if self._written == self.end:
            self._ledger.written += self.queued
            self.queued = 0
            self._written = self._round_end = self.end = self._start
        else:
            self._free_written_frames()
        if self.range_line.reserved:
            self.range_line.nudge()
        return self._written < self.end or bool(self.answers)

    def drop_unbegun(self) -> None:
        """Keep, of the deliveries, only one that is partly written."""
        begun = self._written > self._start
        kept = int(begun and self._is_direct(self._start))
        self._round_end = self.end = self._frame_end(self._start) if begun else self._start
        self._ledger.discards[Discard.RECEIVER_LEFT] += self.queued - kept
        self.queued = kept

    def drop_all(self) -> None:
        """Let go of the range: the slot's next holder may have it at once."""
        self._ledger.discards[Discard.RECEIVER_LEFT] += self.queued
        self.queued = 0
        self.answers, self._leaving = bytearray(), _NOTHING
        self._written = self._round_end = self.limit = self.end = self._start
        self._agenda.dirty.pop(self, None)

    def _free_written_frames(self) -> None:
        at, direct = self._start, 0
        while (stop := self._frame_end(at)) <= self._written:
            direct += self._is_direct(at)
            at = stop
        if freed := at - self._start:
            self._region.memory.move(self._start, at, self.end - at)
            self._written -= freed
            self._round_end -= freed
            self.end -= freed
            self.queued -= direct
            self._ledger.written += direct

    def _frame_end(self, at: int) -> int:
        length: int = frames.LENGTH.unpack_from(self._region.view, at)[0]
        return at + 4 + length

    def _is_direct(self, at: int) -> bool:
        return self._region.view[at + 4] in _DIRECT
