"""One subscription's messages, numbered in order and kept in pages.

A page is a row of records. A record is consecutive messages from one publish: their count,
their envelope, their lengths and their payloads. No Python object stands for a message until it is
handed out. A large message has a record with an empty payload, and its own is kept apart.
"""

import struct
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from router.core.large_memory import LargeMemory
from router.core.queues.member import Run
from router.core.queues.messages import Envelope, Messages
from router.core.region import PAGE_BYTES, Region
from router.core.trim import trim
from router.wire.bundles import fitting, halfwords
from router.wire.limits import MAX_PAYLOAD, MAX_TEXT

_RECORD = struct.Struct("=H16sd?B")  # count, id, time, has headers, size of the queue's name
_RECORD_ROOM = _RECORD.size + MAX_TEXT


class PoolPage:
    __slots__ = ("end", "first", "index", "live", "memory")

    def __init__(self, index: int, memory: memoryview, first: int) -> None:
        self.index, self.memory = index, memory
        self.first = first  # the number of its first message
        self.end = 0  # bytes written
        self.live = 0  # messages not yet settled; at zero the page is free

    @property
    def room(self) -> int:
        return PAGE_BYTES - self.end

    def write(self, head: bytes, payloads: bytes | memoryview, count: int) -> None:
        start = self.end + len(head)
        self.memory[self.end : start] = head
        self.end = start + len(payloads)
        self.memory[start : self.end] = payloads
        self.live += count

    def settle(self, count: int) -> None:
        self.live -= count


class Pool:
    """Each subscription owns one page, so that stuck ones cannot block the others.

    That caps how many subscriptions there can be. The rest of the pages are shared: a subscription
    may take another while it holds fewer than are free.
    """

    def __init__(self, region: Region) -> None:
        self._region = region
        self.total = total = region.pages
        self.owned = min((total + 1) // 2, max(1_280, total // 4))
        self.shared = self.shared_free = total - self.owned
        self._touched = 0
        self._returned: list[int] = []  # taken first, so that few pages ever become resident

    @property
    def used(self) -> int:
        return self._touched - len(self._returned)

    def count_shared(self, change: int) -> None:
        self.shared_free -= change

    def take(self, first: int) -> PoolPage:
        if self._returned:
            index = self._returned.pop()
        else:
            index = self._touched
            self._touched += 1
        return PoolPage(index, self._region.page(index), first)

    def give_back(self, page: PoolPage) -> None:
        self._returned.append(page.index)


class PageRun(NamedTuple):
    """Consecutive messages of one record. It is good while one of them is unsettled."""

    page: PoolPage
    envelope: Envelope
    first: int  # the first message's number
    lengths: tuple[int, ...]
    start: int  # the first payload's offset in the page
    large: bytes | memoryview | None
    attempt: int = 1

    def run(self) -> Run:
        payloads = self.large or self.page.memory[self.start : self.start + sum(self.lengths)]
        return Run(self.first, self.attempt, self.envelope, self.lengths, payloads, self)

    def only(self, number: int) -> "PageRun":
        """The run of just one of its messages."""
        index = number - self.first
        start = self.start + sum(self.lengths[:index])
        envelope = self.envelope.from_index(index)
        return self._replace(
            envelope=envelope, first=number, lengths=(self.lengths[index],), start=start
        )


class PagedBacklog:
    def __init__(self, pool: Pool, memory: LargeMemory, on_room: Callable[[], None]) -> None:
        self._pool, self._memory, self._on_room = pool, memory, on_room
        self.large: dict[int, bytes | memoryview] = {}  # payloads, by number
        self.large_bytes = 0
        self.pages: dict[PoolPage, None] = {}
        self.held = 0  # pages: those in use, and one for each publish that awaits its commit
        self.next_number = 0  # of the oldest message not yet taken
        self.waiting = 0
        self._unread: deque[PoolPage] = deque()  # the pages with messages not yet taken
        self._tail: PoolPage | None = None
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

    def append(self, messages: Messages) -> None:
        """The caller has checked that they fit the tail, or that it may have another page."""
        envelope, lengths, payloads = messages
        if len(payloads) > MAX_PAYLOAD:
            self._memory.hold(payloads)
            self.large[self.next_number + self.waiting] = payloads
            self.large_bytes += len(payloads)
            lengths, payloads = (0,), b""
        if 2 * len(lengths) + len(payloads) > self.tail_room():
            if count := fitting(lengths, self.tail_room()):
                size = sum(lengths[:count])
                self._write(envelope, lengths[:count], payloads[:size])
                envelope = envelope.from_index(count)
                lengths, payloads = lengths[count:], payloads[size:]
            self.reserve_page()
            self._tail = self._pool.take(self.next_number + self.waiting)
            self.pages[self._tail] = None
            if not self.waiting:
                self._record = 0
        self._write(envelope, lengths, payloads)

    def peek(self, most: int, room: int) -> PageRun:
        """The oldest waiting messages: up to `most` in `room` bytes, but at least one."""
        page = self._unread[0]
        total, id, published_at, has_headers, queue_size = _RECORD.unpack_from(
            page.memory, self._record
        )
        table = self._record + _RECORD.size + queue_size
        queue = bytes(page.memory[table - queue_size : table])
        count = min(most, total - self._index)
        lengths = halfwords(count).unpack_from(page.memory, table + 2 * self._index)
        start = table + 2 * total + self._skip
        envelope = Envelope(queue, int.from_bytes(id) + self._index, published_at, has_headers)
        first, large = self.next_number, self.large.get(self.next_number)
        lengths = (len(large),) if large else lengths[: fitting(lengths, room) or 1]
        return PageRun(page, envelope, first, lengths, start, large)

    def take(self, run: PageRun) -> None:
        """Move past what `peek` gave. It keeps its page until it is settled."""
        count, size = len(run.lengths), 0 if run.large else sum(run.lengths)
        self.next_number += count
        self.waiting -= count
        self._index += count
        self._skip += size
        if self._index == _RECORD.unpack_from(run.page.memory, self._record)[0]:
            self._record, self._index, self._skip = run.start + size, 0, 0
            if self._record == run.page.end:
                self._unread.popleft()
                if self._unread:
                    self._record = 0

    def settle(self, page: PoolPage, count: int) -> None:
        page.settle(count)
        if not page.live:
            self._free(page)

    def forget_large(self, numbers: Iterable[int]) -> None:
        """Let go of the payloads of those that are large."""
        for number in self.large.keys() & numbers if self.large else ():
            payload = self.large.pop(number)
            self._memory.release(payload)
            self.large_bytes -= len(payload)
            self._on_room()

    def skip_number(self) -> None:
        """With nothing waiting, leave a gap for a message that was dropped."""
        self.next_number += 1

    def drop_oldest_page(self) -> int:
        """Drop the messages that wait in the first page, and return their count."""
        page = self._unread.popleft()
        count = self._unread[0].first - self.next_number if self._unread else self.waiting
        self.forget_large(range(self.next_number, self.next_number + count))
        self.next_number += count
        self.waiting -= count
        self._record = self._index = self._skip = 0
        self.settle(page, count)
        return count

    def clear(self) -> None:
        for page in list(self.pages):
            self._free(page)
        self.forget_large(list(self.large))
        self._unread.clear()
        self.waiting = 0

    def _write(
        self, envelope: Envelope, lengths: Sequence[int], payloads: bytes | memoryview
    ) -> None:
        page, count = self._tail, len(lengths)
        assert page is not None
        queue, id, published_at, has_headers = envelope
        head = _RECORD.pack(count, id.to_bytes(16), published_at, has_headers, len(queue))
        page.write(head + queue + halfwords(count).pack(*lengths), payloads, count)
        self.waiting += count
        if not self._unread or self._unread[-1] is not page:
            self._unread.append(page)

    def _free(self, page: PoolPage) -> None:
        del self.pages[page]
        trim(self.pages)
        self._pool.give_back(page)
        if page is self._tail:
            self._tail = None
        self.release_page()
