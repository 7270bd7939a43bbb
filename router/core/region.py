"""The one mapping that holds the slots and the pages, and how it is divided."""

import mmap
from contextlib import suppress

from router.wire.limits import MAX_CLIENT_BODY

SLOT_BYTES = 133_141
RECEIVE_BUFFER_BYTES = 4 + MAX_CLIENT_BODY
SEND_BUFFER_BYTES = SLOT_BYTES - RECEIVE_BUFFER_BYTES
PAGE_BYTES = 68 * 1024  # holds the largest bundle, so no message spans two pages


def region_bytes(slots: int, queue_memory: int) -> int:
    return slots * SLOT_BYTES + queue_memory


class Region:
    """Pages, then two buffers for each slot. The system backs a part when it is first written."""

    def __init__(self, slots: int, queue_memory: int) -> None:
        # Private: a shared mapping is slower to touch, and a forked child could write to it.
        self.memory = mmap.mmap(-1, region_bytes(slots, queue_memory), flags=mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_NOHUGEPAGE"):
            with suppress(OSError):  # a kernel built without huge pages
                self.memory.madvise(mmap.MADV_NOHUGEPAGE)  # with them, one byte costs 2 MiB
        self.view = memoryview(self.memory)
        self.pages = queue_memory // PAGE_BYTES
        self._queue_memory = queue_memory

    def receive_buffer_start(self, slot: int) -> int:
        return self._queue_memory + slot * SLOT_BYTES

    def send_buffer_start(self, slot: int) -> int:
        return self.receive_buffer_start(slot) + RECEIVE_BUFFER_BYTES

    def release(self) -> None:
        """Give the memory back now. Closing the mapping would fail while a view of it is left."""
        self.memory.madvise(mmap.MADV_DONTNEED)

    def page(self, index: int) -> memoryview:
        """A page, which is its taker's until the pool has it back."""
        return self.view[index * PAGE_BYTES : (index + 1) * PAGE_BYTES]
