"""One subscription's messages, numbered in order and stored in pages.

A page is a row of records. A record is consecutive messages from one batch: when they came, their
count, an envelope (the queue's name, as a delivery carries it), their lengths, their payloads.
No Python object stands for a message until it is taken.
"""

import struct
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from router.core.queues.pages import Page, Pool
from router.core.region import PAGE_BYTES
from router.core.trim import trim
from router.wire.batches import fitting

MAX_REPACKED = 256

_RECORD = struct.Struct("=dHH")  # time, count, size of the envelope


def record_size(envelope: bytes, count: int, payload_bytes: int) -> int:
    return _RECORD.size + len(envelope) + 2 * count + payload_bytes


def _head(envelope: bytes, lengths: Sequence[int], now: float) -> bytes:
    """A record up to its payloads."""
    table = struct.pack(f"={len(lengths)}H", *lengths)
    return _RECORD.pack(now, len(lengths), len(envelope)) + envelope + table


@dataclass(slots=True, eq=False)
class Run:
    """Consecutive messages of one record. Its views are good while one of them is unsettled."""

    page: Page
    record: int  # the record's offset in the page
    first: int  # the first message's number
    lengths: tuple[int, ...]
    start: int  # the first payload's offset in the page
    size: int  # of all payloads
    suspect: bool = False  # it was held by a connection that broke
    # What follows changes only in a run of one message.
    attempt: int = 1
    failed_by: int = 0  # the id of the member that should not get the retry
    failed_after: int = 0  # how many that member had acked by then

    @property
    def published_at(self) -> float:
        time: float = _RECORD.unpack_from(self.page.memory, self.record)[0]
        return time

    @property
    def envelope(self) -> bytes:
        start = self.record + _RECORD.size
        size = _RECORD.unpack_from(self.page.memory, self.record)[2]
        return bytes(self.page.memory[start : start + size])

    @property
    def payloads(self) -> memoryview:
        return self.page.memory[self.start : self.start + self.size]

    def only(self, number: int) -> "Run":
        """The run of just one of its messages."""
        if len(self.lengths) == 1:
            return self
        index = number - self.first
        start, size = self.start + sum(self.lengths[:index]), self.lengths[index]
        return Run(self.page, self.record, number, (size,), start, size, self.suspect)


class Backlog:
    def __init__(self, pool: Pool, own_pages: int, on_room: Callable[[bool], None]) -> None:
        """`on_room` is called when a page is freed, with whether it was a shared one."""
        self._pool, self._own_pages, self._on_room = pool, own_pages, on_room
        self.pages: dict[Page, None] = {}
        self.next_number = 0  # of the oldest message not yet taken
        self.waiting = 0
        self._unread: deque[Page] = deque()  # the pages with messages not yet taken
        self._tail: Page | None = None
        # Where the next message is in the first unread page, or in the tail if there is none.
        self._record = self._index = self._skip = 0

    def fits(self, size: int) -> bool:
        """Whether a record has room without a shared page."""
        return len(self.pages) < self._own_pages or size <= self._tail_room()

    def append(
        self, envelope: bytes, lengths: Sequence[int], payloads: memoryview, now: float
    ) -> None:
        """Store a batch. The caller has checked that it `fits` or that a shared page is free."""
        room = self._tail_room() - record_size(envelope, 0, 0)
        if 2 * len(lengths) + len(payloads) > room:
            if room > 0 and (count := fitting(lengths, room)):
                size = sum(lengths[:count])
                self._write(envelope, lengths[:count], payloads[:size], now)
                lengths, payloads = lengths[count:], payloads[size:]
            shared = len(self.pages) >= self._own_pages
            self._tail = self._pool.take(self.next_number + self.waiting, shared)
            self.pages[self._tail] = None
            if not self.waiting:
                self._record = 0
        self._write(envelope, lengths, payloads, now)

    def peek(self, most: int, room: int = PAGE_BYTES) -> Run:
        """The oldest waiting messages: up to `most`, within `room` bytes, but at least one."""
        page = self._unread[0]
        _, total, envelope = _RECORD.unpack_from(page.memory, self._record)
        table = self._record + _RECORD.size + envelope
        count = min(most, total - self._index)
        lengths = struct.unpack_from(f"={count}H", page.memory, table + 2 * self._index)
        size = sum(lengths)
        if envelope + 2 * count + size > room:
            lengths = lengths[: fitting(lengths, room - envelope) or 1]
            size = sum(lengths)
        start = table + 2 * total + self._skip
        return Run(page, self._record, self.next_number, lengths, start, size)

    def take(self, run: Run) -> None:
        """Move past what `peek` gave. It keeps its page until it is settled."""
        count = len(run.lengths)
        self.next_number += count
        self.waiting -= count
        self._index += count
        self._skip += run.size
        if self._index == _RECORD.unpack_from(run.page.memory, run.record)[1]:
            self._record, self._index, self._skip = run.start + run.size, 0, 0
            if self._record == run.page.end:
                self._unread.popleft()
                if self._unread:
                    self._record = 0

    def settle(self, page: Page, count: int) -> None:
        page.live -= count
        page.has_holes = True
        if not page.live:
            self._free(page)

    def pinned_page(self) -> Page | None:
        """The last page, if only a few messages that are taken keep it from being free."""
        tail = self._tail
        if tail and tail.has_holes and not self.waiting and tail.live <= MAX_REPACKED:
            return tail
        return None

    def repack(self, page: Page, runs: list[Run]) -> None:
        """Move all that is left in a pinned page, as runs of one, to its start."""
        page.has_holes = False
        records = [
            _head(run.envelope, run.lengths, run.published_at) + run.payloads for run in runs
        ]
        if sum(map(len, records)) < page.end:
            page.end = 0
            for run, record in zip(runs, records, strict=True):
                run.record, page.end = page.end, page.end + len(record)
                run.start = page.end - run.size
                page.memory[run.record : page.end] = record
            self._record = page.end

    def drop_oldest_page(self) -> int:
        """Drop the messages that wait in the first page, and return their count."""
        page = self._unread.popleft()
        count = self._unread[0].first - self.next_number if self._unread else self.waiting
        self.next_number += count
        self.waiting -= count
        self._record = self._index = self._skip = 0
        self.settle(page, count)
        return count

    def browse(self, first: int) -> Iterator[Run]:
        """The waiting messages from number `first` on, where each record holds one."""
        first = max(first, self.next_number)
        pages = list(self._unread)
        while len(pages) > 1 and pages[1].first <= first:
            del pages[0]
        for page in pages:
            at, number = 0, page.first
            while at < page.end:
                table = at + _RECORD.size + _RECORD.unpack_from(page.memory, at)[2]
                (size,) = struct.unpack_from("=H", page.memory, table)
                if number >= first:
                    yield Run(page, at, number, (size,), table + 2, size)
                at, number = table + 2 + size, number + 1

    def clear(self) -> None:
        for page in list(self.pages):
            self._free(page)
        self._unread.clear()
        self.waiting = 0

    def _tail_room(self) -> int:
        return PAGE_BYTES - self._tail.end if self._tail else 0

    def _write(
        self, envelope: bytes, lengths: Sequence[int], payloads: memoryview, now: float
    ) -> None:
        page, count = self._tail, len(lengths)
        assert page is not None
        head = _head(envelope, lengths, now)
        start = page.end + len(head)
        page.memory[page.end : start] = head
        page.end = start + len(payloads)
        page.memory[start : page.end] = payloads
        page.live += count
        self.waiting += count
        if not self._unread or self._unread[-1] is not page:
            self._unread.append(page)

    def _free(self, page: Page) -> None:
        del self.pages[page]
        trim(self.pages)
        shared = len(self.pages) >= self._own_pages
        self._pool.give_back(page, shared)
        if page is self._tail:
            self._tail = None
        self._on_room(shared)
