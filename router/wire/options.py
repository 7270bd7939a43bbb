"""What a publisher may say of each message, and the ids that it is told in return."""

import struct
from collections.abc import Iterable
from typing import NamedTuple, Self

from router.wire.errors import BadValue, Malformed
from router.wire.limits import MAX_DELAY, MAX_PRIORITY, check_count, check_range
from router.wire.names import check_label

_HEAD = struct.Struct(">BBQB")  # flags, priority, a time in ms, and the length of the partition
_HAS_HEADERS, _REPLACES, _IS_DUE_AT, _NAMES_JOB = 1, 2, 4, 8
HANDLE = struct.Struct(">QQ")
_DUPLICATE = struct.Struct(">H16s")


class JobOptions(NamedTuple):
    has_headers: bool = False
    priority: int = 0
    delay: float = 0.0
    due_at: float = 0.0  # seconds since 1970, in place of a delay
    partition: bytes = b""
    key: bytes = b""
    replace: bool = False
    only: int = 0  # the id of the one job that it may replace, if it is not any

    @classmethod
    def split(cls, message: memoryview) -> tuple[Self, memoryview]:
        """The options at the start of a message, and the rest of it."""
        try:
            flags, priority, ms, length = _HEAD.unpack_from(message)
            middle = _HEAD.size + length
            last = middle + 1 + message[middle]
            end = last + 16 if flags & _NAMES_JOB else last
        except (struct.error, IndexError):
            end = len(message) + 1
        if end > len(message):
            raise Malformed("a message is too short for its options")
        times = (0.0, ms / 1000) if flags & _IS_DUE_AT else (ms / 1000, 0.0)
        names = message[_HEAD.size : middle].tobytes(), message[middle + 1 : last].tobytes()
        replacing = bool(flags & _REPLACES), int.from_bytes(message[last:end])
        options = cls._make((bool(flags & _HAS_HEADERS), priority, *times, *names, *replacing))
        return options, message[end:]

    def pack(self) -> bytes:
        has_headers, priority, delay, due_at, partition, key, replace, only = self
        flags = _HAS_HEADERS * has_headers | _REPLACES * replace | _IS_DUE_AT * bool(due_at)
        ms = -int(-1000 * (due_at or delay) // 1)  # rounded up, so that no job is early
        head = _HEAD.pack(flags | _NAMES_JOB * bool(only), priority, ms, len(partition))
        return head + partition + len(key).to_bytes() + key + only.to_bytes(16 * bool(only))

    def check(self, now: float) -> None:
        _, _, delay, due_at, partition, key, _, _ = self
        if delay or due_at:
            check_range("the delay", delay or max(0, round(due_at - now)), 0, MAX_DELAY, " s")
        if partition:
            check_label(partition, "partition")
        if key:
            check_label(key, "key")
        self.check_combination()

    def check_combination(self) -> None:
        if self.priority:
            check_count("the priority", self.priority, 0, MAX_PRIORITY)
        if self.partition and self.is_delayed:
            raise BadValue("a job cannot have both a partition and a delay")
        if self.replace and not self.key:
            raise BadValue("replace needs a key, which names the job to be replaced")

    def due(self, now: float) -> float:
        """When a job that is published `now` falls due, or 0 if it is not delayed."""
        return now + self.delay if self.delay else self.due_at and max(now, self.due_at)

    @property
    def is_delayed(self) -> bool:
        return bool(self.delay or self.due_at)

    @property
    def needs_group(self) -> str:
        """What it has that only a group can honour, if anything."""
        if self.is_delayed:
            return "a delayed message"
        return "a key" if self.key else "a partition" if self.partition else ""


NO_OPTIONS = JobOptions()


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
