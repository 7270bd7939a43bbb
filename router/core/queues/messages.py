"""Messages on their way into a subscription, and out of it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from router.core.connections.connection import Connection
from router.store.records import Envelope
from router.wire import frames
from router.wire.batches import pack_lengths, strip_headers

Frame = tuple[bytes, bytes | memoryview]  # its start, and the payloads that complete it


class Messages(NamedTuple):
    """What one publish brings. `payloads` may be a view that is good only while it is handled."""

    envelope: Envelope
    lengths: tuple[int, ...]
    payloads: bytes | memoryview
    delay: float = 0.0


class Run(Protocol):
    """Messages with consecutive numbers, which go out in one frame."""

    @property
    def first(self) -> int: ...

    @property
    def lengths(self) -> Sequence[int]: ...

    def frame(self, receiver: Connection, tag: int) -> Frame: ...


def jobs_frame(
    receiver: Connection, tag: int, first: int, attempt: int, messages: Messages
) -> Frame:
    (queue, id, published_at, _, has_headers), lengths, payloads, _ = messages
    if has_headers and not receiver.takes_headers:
        lengths, payloads = strip_headers(lengths, memoryview(payloads))
    middle = frames.pack_texts(queue) + pack_lengths(lengths)
    rest = len(middle) + len(payloads)
    if receiver.takes_headers:
        facts = id.to_bytes(16), round(published_at * 1e6), has_headers
        return frames.JOBS_WITH.head(rest, tag, first, attempt, *facts) + middle, payloads
    return frames.JOBS.head(rest, tag, first, attempt) + middle, payloads


def jobs_overhead(queue: bytes) -> int:
    """The most bytes in a frame of jobs, apart from each message's length and payload."""
    return frames.JOBS_WITH.head_size + 1 + len(queue) + 2
