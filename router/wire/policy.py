"""A group's policy: how it retries, and whether it expires."""

import struct
from typing import NamedTuple, Self

from router.wire.errors import Malformed
from router.wire.limits import MAX_RETRIES, MAX_SECONDS, check_count, check_range

DEFAULT_BACKOFF = (1.0, 10.0, 60.0)
MAX_BACKOFF_STEPS = 32

_NOT_GIVEN = 2**32 - 1


class Policy(NamedTuple):
    """A value that is not given is None, or empty."""

    retries: int | None = None
    backoff: tuple[float, ...] = ()  # seconds before each retry; the last one repeats
    expires: float | None = None  # seconds without a member, after which the group is deleted

    @classmethod
    def unpack(cls, packed: bytes | memoryview) -> Self:
        if len(packed) % 4 or len(packed) == 4:
            raise Malformed("a policy is neither empty nor two or more u32")
        retries, expires, *steps = struct.unpack(f">{len(packed) // 4}I", packed) or (_NOT_GIVEN, 0)
        backoff = tuple(ms / 1000 for ms in steps)
        return cls(None if retries == _NOT_GIVEN else retries, backoff, expires / 1000 or None)

    def pack(self) -> bytes:
        retries = _NOT_GIVEN if self.retries is None else self.retries
        steps = [round(seconds * 1000) for seconds in self.backoff]
        return struct.pack(
            f">{2 + len(steps)}I", retries, round((self.expires or 0) * 1000), *steps
        )

    def check(self) -> Self:
        if self.retries is not None:
            check_count("the number of retries", self.retries, 0, MAX_RETRIES)
        check_count("the number of steps in the backoff", len(self.backoff), 0, MAX_BACKOFF_STEPS)
        for seconds in self.backoff:
            check_range("a step of the backoff", seconds, 0, MAX_SECONDS, " s")
        if self.expires is not None:
            check_range("expires", self.expires, 0.001, MAX_SECONDS, " s")
        return self

    def over(self, other: "Policy") -> "Policy":
        """`other`, with the values that this one gives in place of its own."""
        retries = other.retries if self.retries is None else self.retries
        return Policy(retries, self.backoff or other.backoff, self.expires or other.expires)

    @property
    def retries_allowed(self) -> int:
        """Of a policy that has been laid `over` the default."""
        assert self.retries is not None
        return self.retries

    def delay_after(self, attempt: int) -> float:
        return self.backoff[min(attempt, len(self.backoff)) - 1]
