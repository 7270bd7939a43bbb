"""What a publisher may say of each message, and the ids that it is told in return."""

import math
import struct
from collections.abc import Iterable
from typing import NamedTuple, Self

from router.wire.errors import BadValue, Malformed
from router.wire.limits import MAX_DELAY, MAX_PRIORITY, check_count, check_range
from router.wire.names import check_batch, check_label

_HEAD = struct.Struct(">BBQB")  # flags, priority, a time in ms, and the length of the partition
_HAS_HEADERS, _REPLACES, _IS_DUE_AT, _NAMES_JOB = 1, 2, 4, 8
_HAS_MORE, _EXPIRES_AT = 16, 32
HANDLE = struct.Struct(">QQ")
_DUPLICATE = struct.Struct(">H16s")
_NO_MORE = 0.0, 0.0, b"", b""


class JobOptions(NamedTuple):
    has_headers: bool = False
    priority: int = 0
    delay: float = 0.0
    due_at: float = 0.0  # seconds since 1970, in place of a delay
    partition: bytes = b""
    key: bytes = b""
    replace: bool = False
    only: int = 0  # the id of the one job that it may replace, if it is not any
    expires: float = 0.0
    expires_at: float = 0.0  # in place of `expires`
    batch: bytes = b""
    after: bytes = b""

    @classmethod
    def split(cls, message: memoryview) -> tuple[Self, memoryview]:
        """The options at the start of a message, and the rest of it."""
        more = _NO_MORE
        try:
            flags, priority, ms, length = _HEAD.unpack_from(message)
            middle = _HEAD.size + length
            last = middle + 1 + message[middle]
            end = stop = last + 16 if flags & _NAMES_JOB else last
            if flags & _HAS_MORE:
                expires, batch_at = int.from_bytes(message[stop : stop + 8]), stop + 8
                after_at = batch_at + 1 + message[batch_at]
                end = after_at + 1 + message[after_at]
                links = bytes(message[batch_at + 1 : after_at]), bytes(message[after_at + 1 : end])
                more = *_times(expires, flags & _EXPIRES_AT), *links
        except (struct.error, IndexError):
            end = len(message) + 1
        if end > len(message):
            raise Malformed("a message is too short for its options")
        times = _times(ms, flags & _IS_DUE_AT)
        names = message[_HEAD.size : middle].tobytes(), message[middle + 1 : last].tobytes()
        replacing = bool(flags & _REPLACES), int.from_bytes(message[last:stop])
        given = bool(flags & _HAS_HEADERS), priority, *times, *names, *replacing, *more
        return cls._make(given), message[end:]

    def pack(self) -> bytes:
        has_headers, priority, delay, due_at, partition, key, replace, only = self[:8]
        flags = _HAS_HEADERS * has_headers | _REPLACES * replace | _IS_DUE_AT * bool(due_at)
        rest = len(key).to_bytes() + key + only.to_bytes(16 * bool(only))
        if self[8:] != _NO_MORE:
            flags |= _HAS_MORE | _EXPIRES_AT * bool(self.expires_at)
            rest += _ms(self.expires_at or self.expires).to_bytes(8)
            rest += (
                len(self.batch).to_bytes() + self.batch + len(self.after).to_bytes() + self.after
            )
        flags |= _NAMES_JOB * bool(only)
        return _HEAD.pack(flags, priority, _ms(due_at or delay), len(partition)) + partition + rest

    def check(self, now: float) -> None:
        if self.delay or self.due_at:
            check_range(
                "the delay", self.delay or max(0, round(self.due_at - now)), 0, MAX_DELAY, " s"
            )
        if self.expires or self.expires_at:
            left = self.expires or max(0, round(self.expires_at - now))
            check_range("expires", left, 0, MAX_DELAY, " s")
        if self.partition:
            check_label(self.partition, "partition")
        if self.key:
            check_label(self.key, "key")
        if self.batch or self.after:
            for name in filter(None, (self.batch, self.after)):
                check_batch(name)
        self.check_combination()

    def check_combination(self) -> None:
        if self.priority:
            check_count("the priority", self.priority, 0, MAX_PRIORITY)
        if self.replace and not self.key:
            raise BadValue("replace needs a key, which names the job to be replaced")
        if self.after and self.after == self.batch:
            raise BadValue(f"a step after the batch {self.after.decode()} cannot be in it too")

    def due(self, now: float) -> float:
        """When a job that is published `now` falls due, or 0 if it is not delayed."""
        return now + self.delay if self.delay else self.due_at and max(now, self.due_at)

    @property
    def is_deferred(self) -> bool:
        """Whether it is for later, and so for groups alone."""
        return bool(self.delay or self.due_at or self.after)

    @property
    def needs_group(self) -> str:
        """What it has that only a group can honour, if anything."""
        has = {
            "a delayed message": self.delay or self.due_at,
            "a step": self.after,
            "a key": self.key,
            "a partition": self.partition,
            "a batch": self.batch,
            "a message that expires": self.expires or self.expires_at,
        }
        return next(filter(has.__getitem__, has), "")


NO_OPTIONS = JobOptions()


def _times(ms: int, is_from_1970: int) -> tuple[float, float]:
    return (0.0, ms / 1000) if is_from_1970 else (ms / 1000, 0.0)


def _ms(seconds: float) -> int:
    """Rounded up, so that no job is early."""
    return math.ceil(1000 * seconds)


class Handle(NamedTuple):
    """Which job a release with a new payload is for. It is packed at the end of that payload."""

    identity: int  # of its group
    number: int

    @classmethod
    def split(cls, message: memoryview) -> tuple[memoryview, Self]:
        if len(message) < HANDLE.size:
            raise Malformed("a release is too short to name its job")
        return message[: -HANDLE.size], cls._make(HANDLE.unpack(message[-HANDLE.size :]))


class Ids(NamedTuple):
    """Those of a bundle are consecutive, except that a duplicate has its original's."""

    first: int
    duplicates: dict[int, int]  # by their places in the bundle

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        if len(packed[16:]) % _DUPLICATE.size:
            raise Malformed("a list of ids has the wrong length")
        pairs = _DUPLICATE.iter_unpack(packed[16:]) if len(packed) > 16 else ()
        return cls(int.from_bytes(packed[:16]), {at: int.from_bytes(id) for at, id in pairs})

    def pack(self) -> bytes:
        packed = self.first.to_bytes(16)
        for index, id in self.duplicates.items():
            packed += _DUPLICATE.pack(index, id.to_bytes(16))
        return packed


def join_keys(keys: Iterable[bytes]) -> bytes:
    return b"\n".join(keys)


def split_keys(joined: bytes) -> tuple[bytes, ...]:
    return tuple(joined.split(b"\n")) if joined else ()
