"""The frames that wait for one connection outside its send buffer. Large ones go in parts."""

from collections.abc import Callable, Iterator
from functools import partial

from router.core.large_memory import STALLED_SECONDS, Drop, LargeMemory
from router.core.scheduler import Scheduler
from router.wire import frames
from router.wire.frames import split_frame
from router.wire.limits import MAX_SERVER_BODY

NOT_READING_SECONDS = 1.0  # TCP reopens a slow reader's window in steps, so this cannot be short


class Outbound:
    """`on_end` is called once, with whether it was all written."""

    def __init__(
        self,
        owner: object,
        head: bytes,
        payload: bytes | memoryview,
        on_end: Callable[[bool], None],
    ) -> None:
        self.owner, self.payload, self.on_end = owner, payload, on_end
        is_small = len(head) - 4 + len(payload) <= MAX_SERVER_BODY
        self._parts = _whole(head, payload) if is_small else split_frame(0, head, payload)
        self._next: bytes | None = None
        self.has_begun = self.is_finished = False

    def take_part(self) -> bytes:
        part = self._next or next(self._parts)
        self._next = next(self._parts, None)
        self.has_begun, self.is_finished = True, self._next is None
        return part


class Outbox:
    """They go one after another."""

    __slots__ = (
        "_droppable",
        "_memory",
        "_moved_at",
        "_must_cancel",
        "_scheduler",
        "_was_stalled",
        "held",
        "is_active",
        "waiting",
    )

    def __init__(self, memory: LargeMemory, scheduler: Scheduler) -> None:
        self._memory, self._scheduler = memory, scheduler
        self.waiting: dict[Outbound, Drop | None] = {}  # those that are held cannot be dropped
        self.held = self._droppable = 0  # bytes
        self._moved_at = 0.0
        self.is_active = False  # there is a frame for `take_part` to give
        self._must_cancel = self._was_stalled = False

    def has_any_of(self, owner: object) -> bool:
        return any(frame.owner is owner for frame in self.waiting)

    def may_hold(self, size: int) -> bool:
        return self._memory.may_hold(size, self.held)

    def is_within_share(self) -> bool:
        """Whether one more that can be dropped may wait here."""
        return self._droppable < self._memory.limit // 4

    def is_stalled(self) -> bool:
        is_still = (
            bool(self.waiting) and self._scheduler.now - self._moved_at >= NOT_READING_SECONDS
        )
        return is_still or self._was_stalled

    def note_stalled(self) -> None:
        """That stands until it has really caught up, since its kernel goes on taking a little."""
        self._was_stalled = True

    def add_held(self, frame: Outbound) -> None:
        self._memory.hold(frame.payload)
        self.held += len(frame.payload)
        self._add(frame, None)

    def add_droppable(self, frame: Outbound) -> bool:
        """Return whether there was memory for it."""
        drop = partial(self._end, frame, False)
        if has_room := self._memory.begin_transfer(drop, len(frame.payload)):
            self._droppable += len(frame.payload)
            self._add(frame, drop)
        return has_room

    def take_part(self) -> bytes:
        """The next frame to write. `part_written` must follow."""
        if self._must_cancel:
            self._must_cancel, self.is_active = False, bool(self.waiting)
            return frames.LARGE.pack(0, 0, b"")
        if self._scheduler.now - self._moved_at >= STALLED_SECONDS / 10:
            self._moved_at = self._scheduler.now
            for drop in filter(None, self.waiting.values()):  # those behind it are moving up
                self._memory.note_progress(drop)
        return next(iter(self.waiting)).take_part()

    def part_written(self) -> None:
        if (frame := next(iter(self.waiting), None)) and frame.is_finished:
            self._end(frame, True)

    def close(self) -> None:
        for frame in list(self.waiting):
            self._end(frame, False)
        self._must_cancel = self.is_active = False

    def _add(self, frame: Outbound, drop: Drop | None) -> None:
        if not self.waiting:
            self._moved_at = self._scheduler.now
        self.waiting[frame], self.is_active = drop, True

    def _end(self, frame: Outbound, is_written: bool) -> None:
        if drop := self.waiting.pop(frame):
            self._memory.end_transfer(drop)
            self._droppable -= len(frame.payload)
            self._was_stalled &= self._droppable > self._memory.limit // 8
        else:
            self._memory.release(frame.payload)
            self.held -= len(frame.payload)
        self._must_cancel |= frame.has_begun and not frame.is_finished
        self.is_active = bool(self.waiting) or self._must_cancel
        # If its last part is already on its way out, it is too late to drop it.
        frame.on_end(is_written or bool(drop and frame.is_finished))


def _whole(head: bytes, payload: bytes | memoryview) -> Iterator[bytes]:
    yield head + payload
