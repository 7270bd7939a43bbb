"""A row of the store, for as long as memory has something to do with it."""

from typing import NamedTuple

from router.core.connections.connection import Connection
from router.core.queues.messages import Frame, Messages, jobs_frame, jobs_overhead
from router.store.records import BatchRow
from router.wire import frames
from router.wire.batches import fitting, ranges
from router.wire.headers import split_headers


class StoredBatch:
    """The two sets of messages are integers, with a bit for each message, lowest first."""

    __slots__ = ("_known_offset", "loaded_at", "payloads", "row", "unsent", "unsettled")

    def __init__(self, row: BatchRow, unsettled: int) -> None:
        self.row = row
        self.unsettled = unsettled
        self.unsent = unsettled  # the unsettled ones that are not in flight
        self.payloads: bytes | memoryview | None = None  # only while it is in the head of its lane
        self.loaded_at = 0.0  # when it came there
        self._known_offset = (0, 0)  # of one message, so that going through them all is linear

    def has_in_flight(self) -> bool:
        return self.unsettled != self.unsent

    def bits(self, numbers: range) -> int:
        return ((1 << len(numbers)) - 1) << (numbers.start - self.row.first)

    def lengths(self, numbers: range) -> tuple[int, ...]:
        first = self.row.first
        return self.row.lengths[numbers.start - first : numbers.stop - first]

    def messages(self, numbers: range, payloads: bytes | memoryview = b"") -> Messages:
        envelope = self.row.envelope.from_index(numbers.start - self.row.first)
        return Messages(envelope, self.lengths(numbers), payloads)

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

    def load(self, payloads: bytes | memoryview, now: float) -> None:
        self.payloads, self.loaded_at = payloads, now

    def unload(self) -> None:
        self.payloads = None

    def peek(self, most: int, room: int) -> "BatchRun":
        """The first unsent messages: up to `most` in a frame of `room`, but at least one."""
        index = _trailing_zeros(self.unsent)
        count = min(most, _trailing_zeros(~(self.unsent >> index)))
        lengths = self.row.lengths[index : index + count]
        lengths = lengths[: fitting(lengths, room - jobs_overhead(self.row.envelope.queue)) or 1]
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

    @property
    def first(self) -> int:
        return self.numbers.start

    def frame(self, receiver: Connection, tag: int) -> Frame:
        row = self.batch.row
        if row.death:
            return dead_letter_frame(receiver, tag, row, self.payloads)
        messages = self.batch.messages(self.numbers, self.payloads)
        return jobs_frame(receiver, tag, self.first, row.attempt, messages)


def dead_letter_frame(receiver: Connection, tag: int, row: BatchRow, body: memoryview) -> Frame:
    """A dead letter has a row to itself."""
    death, (queue, id, published_at, _, has_headers) = row.death, row.envelope
    assert death is not None
    if has_headers and not receiver.takes_headers:
        body = split_headers(body)[1]
    texts = frames.pack_texts(queue, death.pattern, death.group, death.reason)
    fields = len(texts) + len(body), tag, row.first, row.attempt, death.origin
    if receiver.takes_headers:
        facts = id.to_bytes(16), round(published_at * 1e6), round(death.died_at * 1e6), has_headers
        return frames.DEAD_LETTER_WITH.head(*fields, *facts) + texts, body
    return frames.DEAD_LETTER.head(*fields) + texts, body


def _trailing_zeros(bits: int) -> int:
    return (bits & -bits).bit_length() - 1
