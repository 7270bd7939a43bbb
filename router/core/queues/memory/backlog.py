"""One subscription's messages, numbered in order and kept in pages.

A page is a row of records. A record is consecutive messages from one publish: when they came,
their count, the queue's name, their lengths and their payloads. No Python object stands for a
message until it is handed out.
"""

import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from router.core.queues.memory.pages import Page, Pool
from router.core.queues.messages import Messages, jobs_head, jobs_overhead
from router.core.trim import trim
from router.wire.batches import fitting
from router.wire.limits import MAX_TEXT

_RECORD = struct.Struct("=dHB")  # time, count, size of the queue's name
_RECORD_ROOM = _RECORD.size + MAX_TEXT


class PageRun(NamedTuple):
    """Consecutive messages of one record. `payloads` is good while one of them is unsettled."""

    page: Page
    published_at: float
    queue: bytes
    first: int  # the first message's number
    lengths: tuple[int, ...]
    start: int  # the first payload's offset in the page
    attempt: int = 1

    @property
    def payloads(self) -> memoryview:
        return self.page.memory[self.start : self.start + sum(self.lengths)]

    def head(self, tag: int) -> bytes:
        return jobs_head(tag, self.first, self.attempt, self.queue, self.lengths)

    def only(self, number: int) -> "PageRun":
        """The run of just one of its messages."""
        index = number - self.first
        start = self.start + sum(self.lengths[:index])
        return self._replace(first=number, lengths=(self.lengths[index],), start=start)


class PagedBacklog:
    def __init__(self, pool: Pool, on_room: Callable[[], None]) -> None:
        self._pool, self._on_room = pool, on_room
        self.pages: dict[Page, None] = {}
        self.held = 0  # pages: those in use, and one for each publish that awaits its commit
        self.next_number = 0  # of the oldest message not yet taken
        self.waiting = 0
        self._unread: deque[Page] = deque()  # the pages with messages not yet taken
        self._tail: Page | None = None
        # Where the next message is in the first unread page, or in the tail if there is none.
        self._record = self._index = self._skip = 0

    def tail_room(self) -> int:
        """The bytes of lengths and payloads that fit without another page."""
        return max(0, self._tail.room - _RECORD_ROOM) if self._tail else 0

    def reserve_page(self) -> None:
        self._pool.count_shared(self.held > 0)
        self.held += 1

    def release_page(self) -> None:
        self.held -= 1
        self._pool.count_shared(-(self.held > 0))
        self._on_room()

    def append(self, messages: Messages, now: float) -> None:
        """The caller has checked that they fit the tail, or that it may have another page."""
        queue, lengths, payloads = messages
        if 2 * len(lengths) + len(payloads) > self.tail_room():
            if count := fitting(lengths, self.tail_room()):
                size = sum(lengths[:count])
                self._write(queue, lengths[:count], payloads[:size], now)
                lengths, payloads = lengths[count:], payloads[size:]
            self.reserve_page()
            self._tail = self._pool.take(self.next_number + self.waiting)
            self.pages[self._tail] = None
            if not self.waiting:
                self._record = 0
        self._write(queue, lengths, payloads, now)

    def peek(self, most: int, room: int) -> PageRun:
        """The oldest waiting messages: up to `most` in a frame of `room`, but at least one."""
        page = self._unread[0]
        published_at, total, queue_size = _RECORD.unpack_from(page.memory, self._record)
        table = self._record + _RECORD.size + queue_size
        queue = bytes(page.memory[table - queue_size : table])
        count = min(most, total - self._index)
        lengths = struct.unpack_from(f"={count}H", page.memory, table + 2 * self._index)
        lengths = lengths[: fitting(lengths, room - jobs_overhead(queue)) or 1]
        start = table + 2 * total + self._skip
        return PageRun(page, published_at, queue, self.next_number, lengths, start)

    def take(self, run: PageRun) -> None:
        """Move past what `peek` gave. It keeps its page until it is settled."""
        count, size = len(run.lengths), sum(run.lengths)
        self.next_number += count
        self.waiting -= count
        self._index += count
        self._skip += size
        if self._index == _RECORD.unpack_from(run.page.memory, self._record)[1]:
            self._record, self._index, self._skip = run.start + size, 0, 0
            if self._record == run.page.end:
                self._unread.popleft()
                if self._unread:
                    self._record = 0

    def settle(self, page: Page, count: int) -> None:
        page.settle(count)
        if not page.live:
            self._free(page)

    def drop_oldest_page(self) -> int:
        """Drop the messages that wait in the first page, and return their count."""
        page = self._unread.popleft()
        count = self._unread[0].first - self.next_number if self._unread else self.waiting
        self.next_number += count
        self.waiting -= count
        self._record = self._index = self._skip = 0
        self.settle(page, count)
        return count

    def clear(self) -> None:
        for page in list(self.pages):
            self._free(page)
        self._unread.clear()
        self.waiting = 0

    def _write(
        self, queue: bytes, lengths: Sequence[int], payloads: bytes | memoryview, now: float
    ) -> None:
        page, count = self._tail, len(lengths)
        assert page is not None
        head = _RECORD.pack(now, count, len(queue)) + queue + struct.pack(f"={count}H", *lengths)
        page.write(head, payloads, count)
        self.waiting += count
        if not self._unread or self._unread[-1] is not page:
            self._unread.append(page)

    def _free(self, page: Page) -> None:
        del self.pages[page]
        trim(self.pages)
        self._pool.give_back(page)
        if page is self._tail:
            self._tail = None
        self.release_page()
