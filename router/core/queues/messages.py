"""Messages on their way into a subscription, and out of it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from router.wire import frames
from router.wire.batches import pack_lengths


class Messages(NamedTuple):
    """What one publish brings. `payloads` is a view only while its frame is being handled."""

    queue: bytes
    lengths: tuple[int, ...]
    payloads: bytes | memoryview


class Run(Protocol):
    """Messages with consecutive numbers, which go out in one frame."""

    @property
    def lengths(self) -> Sequence[int]: ...

    @property
    def payloads(self) -> memoryview: ...

    def head(self, tag: int) -> bytes:
        """The start of the frame, which the payloads complete."""


def jobs_head(tag: int, first: int, attempt: int, queue: bytes, lengths: Sequence[int]) -> bytes:
    middle = frames.pack_texts(queue) + pack_lengths(lengths)
    return frames.JOBS.head(len(middle) + sum(lengths), tag, first, attempt) + middle


def jobs_overhead(queue: bytes) -> int:
    """The bytes of a Jobs frame, apart from each message's length and payload."""
    return frames.JOBS.head_size + 1 + len(queue) + 2
