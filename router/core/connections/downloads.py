"""The large frames that wait to be written to one connection, a part at a time."""

from collections.abc import Callable
from functools import partial

from router.core.large_memory import Drop, LargeMemory
from router.wire import frames
from router.wire.parts import split_frame


class Download:
    """`on_end` is called once, with whether it was all written."""

    def __init__(
        self,
        owner: object,
        head: bytes,
        payload: bytes | memoryview,
        on_end: Callable[[bool], None],
    ) -> None:
        self.owner, self.payload, self.on_end = owner, payload, on_end
        self._parts = split_frame(0, head, payload)
        self._next: bytes | None = None
        self.has_begun = self.is_finished = False

    def take_part(self) -> bytes:
        part = self._next or next(self._parts)
        self._next = next(self._parts, None)
        self.has_begun, self.is_finished = True, self._next is None
        return part


class Downloads:
    """They go one after another."""

    __slots__ = ("_memory", "_must_cancel", "held", "is_active", "waiting")

    def __init__(self, memory: LargeMemory) -> None:
        self._memory = memory
        self.waiting: dict[Download, Drop | None] = {}  # those that are held cannot be dropped
        self.held = 0  # bytes
        self.is_active = False  # there is a frame for `take_part` to give
        self._must_cancel = False

    def has_any_of(self, owner: object) -> bool:
        return any(download.owner is owner for download in self.waiting)

    def may_hold(self, size: int) -> bool:
        return self._memory.may_hold(size, self.held)

    def add_held(self, download: Download) -> None:
        self._memory.hold(download.payload)
        self.held += len(download.payload)
        self.waiting[download], self.is_active = None, True

    def add_droppable(self, download: Download) -> bool:
        """Return whether there was memory for it."""
        drop = partial(self._end, download, False)
        if has_room := self._memory.begin_transfer(drop, len(download.payload)):
            self.waiting[download], self.is_active = drop, True
        return has_room

    def take_part(self) -> bytes:
        """The next frame to write. `part_written` must follow."""
        if self._must_cancel:
            self._must_cancel, self.is_active = False, bool(self.waiting)
            return frames.LARGE.pack(0, 0, b"")
        download, drop = next(iter(self.waiting.items()))
        if drop:
            self._memory.note_progress(drop)
        return download.take_part()

    def part_written(self) -> None:
        if (download := next(iter(self.waiting), None)) and download.is_finished:
            self._end(download, True)

    def close(self) -> None:
        for download in list(self.waiting):
            self._end(download, False)
        self._must_cancel = self.is_active = False

    def _end(self, download: Download, is_written: bool) -> None:
        if drop := self.waiting.pop(download):
            self._memory.end_transfer(drop)
        else:
            self._memory.release(download.payload)
            self.held -= len(download.payload)
        self._must_cancel |= download.has_begun and not download.is_finished
        self.is_active = bool(self.waiting) or self._must_cancel
        # If its last part is already on its way out, it is too late to drop it.
        download.on_end(is_written or bool(drop and download.is_finished))
