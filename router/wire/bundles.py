"""Many payloads in one frame: a count, every length, then every payload.

With the lengths apart, a run of messages is two slices, and moves without a step per message.
A large message is alone in its bundle, and its count is written as 0, with no length.
"""

import io
import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

from router.wire.errors import BadValue, Malformed
from router.wire.headers import read_headers, split_headers
from router.wire.limits import MAX_BUNDLE, MAX_BUNDLE_BYTES, MAX_PAYLOAD, check_payload
from router.wire.options import JobOptions


def pack_lengths(lengths: Sequence[int]) -> bytes:
    """The part of a bundle that comes before its payloads."""
    if lengths[0] > MAX_PAYLOAD:
        return bytes(2)
    return halfwords(len(lengths) + 1).pack(len(lengths), *lengths)


@lru_cache(maxsize=MAX_BUNDLE + 1)
def halfwords(count: int) -> struct.Struct:
    """The layout of `count` 16-bit numbers. It is cached here, since `struct` keeps only 100."""
    return struct.Struct(f">{count}H")


def strip_headers(
    lengths: Sequence[int], messages: memoryview
) -> tuple[tuple[int, ...], memoryview]:
    """The lengths and the payloads of messages that have headers, without those."""
    payloads = [split_headers(message)[1] for message in slices(lengths, messages)]
    joined = payloads[0] if len(payloads) == 1 else memoryview(b"".join(payloads))
    return tuple(map(len, payloads)), joined


def slices(lengths: Sequence[int], messages: memoryview) -> Iterator[memoryview]:
    return (messages[start:end] for start, end in pairwise(accumulate(lengths, initial=0)))


def check_message(message: memoryview, has_headers: bool, max_payload: int) -> None:
    """Raise BadValue if it is past a limit."""
    if has_headers:
        headers, message = split_headers(message)
        read_headers(bytes(headers))
    check_payload(len(message), max_payload)


def fitting(lengths: Sequence[int], room: int, overhead: int = 2) -> int:
    """How many of the first messages fit in `room`, at `overhead` bytes more for each."""
    if sum(lengths) + overhead * len(lengths) <= room:
        return len(lengths)
    ends = list(accumulate(lengths))
    return bisect_right(range(len(ends)), room, key=lambda i: ends[i] + overhead * (i + 1))


def ranges(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """Cover `numbers` with as few (first, count) pairs as possible, of a bundle's size at most."""
    found, rest = [], sorted(set(numbers))
    while rest:
        first, count = rest[0], len(rest) if len(rest) < MAX_BUNDLE else MAX_BUNDLE
        if rest[count - 1] - first >= count:  # within a run, number minus position is constant
            count = bisect_right(range(count), first, key=lambda index: rest[index] - index)
        found.append((first, count))
        del rest[:count]
    return found


class Bundle:
    """A bundle as it was received. It borrows `data`, and lives no longer than that."""

    __slots__ = ("lengths", "payloads")

    def __init__(self, data: memoryview) -> None:
        count = int.from_bytes(data[:2])
        self.payloads = data[2 + 2 * count :]
        self.lengths: tuple[int, ...]
        if not count and len(self.payloads) > MAX_PAYLOAD:
            self.lengths = (len(self.payloads),)
            return
        if not count or len(data) < 2 + 2 * count:
            raise Malformed("a bundle is empty or too short for its count")
        self.lengths = halfwords(count).unpack_from(data, 2)
        if sum(self.lengths) != len(self.payloads):
            raise Malformed("a bundle's lengths do not add up to its size")

    def take_options(self, max_payload: int) -> list[JobOptions]:
        """Take each message's options off it. Raises BadValue if it is past a limit."""
        self._check_size()
        options, messages, at, packed = [], [], 0, b""
        for length in self.lengths:
            whole = self.payloads[at : (at := at + length)]
            if not packed or whole[: len(packed)] != packed:  # most have those of the one before
                its, message = JobOptions.split(whole)
                packed = bytes(whole[: length - len(message)])
            messages.append(message := whole[len(packed) :])
            if its.has_headers or length > MAX_PAYLOAD:
                check_message(message, its.has_headers, max_payload)
            options.append(its)
        self.lengths = tuple(map(len, messages))
        self.payloads = message if len(messages) == 1 else memoryview(b"".join(messages))
        return options

    def check(self, has_headers: bool, max_payload: int) -> None:
        """Raise BadValue if it is past a limit."""
        if self._check_size() > MAX_BUNDLE_BYTES or has_headers:
            for message in slices(self.lengths, self.payloads):
                check_message(message, has_headers, max_payload)

    def _check_size(self) -> int:
        count = len(self.lengths)
        size = len(self.payloads) + 2 * count
        if count > MAX_BUNDLE or (size > MAX_BUNDLE_BYTES and count > 1):
            raise BadValue(
                f"the bundle is {count:,} messages in {size:,} bytes; "
                f"the limits are {MAX_BUNDLE:,} and {MAX_BUNDLE_BYTES:,}"
            )
        return size

    def __iter__(self) -> Iterator[bytes]:
        if len(self.lengths) == 1:
            return iter((bytes(self.payloads),))
        return map(io.BytesIO(self.payloads).read, self.lengths)
