"""A frame that is too large travels in parts, so that other frames can pass it."""

from collections.abc import Iterator

from router.wire import frames
from router.wire.errors import Malformed

PART_BYTES = 65_000


def split_frame(tag: int, head: bytes, payload: bytes | memoryview) -> Iterator[bytes]:
    """The frames that carry one whose start, with its length, is `head`."""
    yield frames.LARGE.pack(tag, len(head) - 4 + len(payload), head[4:])
    view = memoryview(payload)
    for at in range(0, len(view), PART_BYTES):
        part = view[at : at + PART_BYTES]
        yield frames.PART.head(len(part)) + part


class Assembly:
    """The body of a frame that is arriving in parts."""

    def __init__(self, size: int) -> None:
        self.body = memoryview(bytearray(size))
        self._filled = 0

    def add(self, part: memoryview) -> bool:
        """Return whether it is now whole."""
        start, self._filled = self._filled, self._filled + len(part)
        if self._filled > len(self.body):
            raise Malformed("the parts of a frame add up to more than its size")
        self.body[start : self._filled] = part
        return self._filled == len(self.body)
