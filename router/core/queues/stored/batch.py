"""A row of the store, for as long as memory has something to do with it."""

from typing import NamedTuple

from router.core.queues.messages import jobs_head, jobs_overhead
from router.store.records import BatchRow
from router.wire import frames
from router.wire.batches import fitting, ranges


class StoredBatch:
    """The two sets of messages are integers, with a bit for each message, lowest first."""

    __slots__ = ("_known_offset", "loaded_at", "payloads", "row", "unsent", "unsettled")

    def __init__(self, row: BatchRow, unsettled: int) -> None:
        self.row = row
        self.unsettled = unsettled
        self.unsent = unsettled  # the unsettled ones that are not in flight
        self.payloads: bytes | None = None  # only while it is in the head of its lane
        self.loaded_at = 0.0  # when it came there
        self._known_offset = (0, 0)  # of one message, so that going through them all is linear

    def has_in_flight(self) -> bool:
        return self.unsettled != self.unsent

    def bits(self, numbers: range) -> int:
        return ((1 << len(numbers)) - 1) << (numbers.start - self.row.first)

    def lengths(self, numbers: range) -> tuple[int, ...]:
        first = self.row.first
        return self.row.lengths[numbers.start - first : numbers.stop - first]

    def unsent_among(self, numbers: range) -> list[range]:
        first = self.row.first
        inside = range(max(numbers.start, first), min(numbers.stop, first + len(self.row.lengths)))
        unsent = ranges(number for number in inside if self.unsent >> (number - first) & 1)
        return [range(start, start + count) for start, count in unsent]

    def offset(self, number: int) -> int:
        """Where a message's payload begins."""
        index = number - self.row.first
        start, offset = self._known_offset if self._known_offset[0] <= index else (0, 0)
        offset += sum(self.row.lengths[start:index])
        self._known_offset = index, offset
        return offset

    def load(self, payloads: bytes, now: float) -> None:
        self.payloads, self.loaded_at = payloads, now

    def unload(self) -> None:
        self.payloads = None

    def peek(self, most: int, room: int) -> "BatchRun":
        """The first unsent messages: up to `most` in a frame of `room`, but at least one."""
        index = _trailing_zeros(self.unsent)
        count = min(most, _trailing_zeros(~(self.unsent >> index)))
        lengths = self.row.lengths[index : index + count]
        lengths = lengths[: fitting(lengths, room - jobs_overhead(self.row.queue)) or 1]
        first = self.row.first + index
        assert self.payloads is not None
        start = self.offset(first)
        payloads = memoryview(self.payloads)[start : start + sum(lengths)]
        return BatchRun(self, range(first, first + len(lengths)), lengths, payloads)

    def take(self, bits: int) -> None:
        self.unsent &= ~bits

    def settle(self, bits: int) -> None:
        self.unsent &= ~bits
        self.unsettled &= ~bits


class BatchRun(NamedTuple):
    """Consecutive messages of one batch."""

    batch: StoredBatch
    numbers: range
    lengths: tuple[int, ...]
    payloads: memoryview

    def head(self, tag: int) -> bytes:
        row = self.batch.row
        if row.death:
            return dead_letter_head(tag, row)
        return jobs_head(tag, self.numbers.start, row.attempt, row.queue, self.lengths)


def dead_letter_head(tag: int, row: BatchRow) -> bytes:
    """A dead letter has a row to itself."""
    death = row.death
    assert death is not None
    texts = frames.pack_texts(row.queue, death.pattern, death.group, death.reason)
    rest = len(texts) + row.lengths[0]
    return frames.DEAD_LETTER.head(rest, tag, row.first, row.attempt, death.origin) + texts


def _trailing_zeros(bits: int) -> int:
    return (bits & -bits).bit_length() - 1
