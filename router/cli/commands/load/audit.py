"""What a load test is to do, payloads that can be checked, and the count of their faults."""

import math
import random
import struct
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from zlib import crc32

from router.wire.limits import MAX_PAYLOAD

MIN_SIZE = 16

# A payload is a checksum of the rest, then these, then noise.
_FACTS = struct.Struct("=IIxxH")  # number, due time in µs, sender
_WRAP = 2**32 - 1


@dataclass(frozen=True, kw_only=True)
class Load:
    scenario: str = "direct"
    clients: int = 8
    size: tuple[int, int] = (16, 256)
    rate: float | None = None
    duration: float = math.inf
    count: int | None = None
    batch: int = 128
    churn: float = 0
    slow_readers: int = 0

    @property
    def receivers(self) -> int:
        return self.clients // 2

    @property
    def senders(self) -> int:
        return self.clients - self.receivers


class Latencies:
    """A histogram of microseconds, exact to within 1%."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()

    def add(self, micros: int) -> None:
        spare_bits = max(0, micros.bit_length() - 8)
        self.counts[micros >> spare_bits << spare_bits] += 1

    def percentile(self, percent: float) -> int:
        left = math.ceil(self.counts.total() * percent / 100)
        for micros in sorted(self.counts):
            if (left := left - self.counts[micros]) <= 0:
                return micros
        return 0


class Stream:
    """One sender's messages, numbered from 0. Its memory follows the gaps, not the count."""

    def __init__(self) -> None:
        self.accepted = 0
        self._next = 0
        self._missing: set[int] = set()

    def is_new(self, number: int) -> bool:
        """Note an arrival, and return whether it is the first of its number."""
        if number < self._next:
            was_missing = number in self._missing
            self._missing.discard(number)
            return was_missing
        if number > self._next:
            self._missing.update(range(self._next, number))
        self._next = number + 1
        return True

    def lost(self) -> int:
        """Accepted and not seen."""
        return len(self._missing) + max(0, self.accepted - self._next)


class Tally:
    def __init__(self, senders: int, sizes: tuple[int, int]) -> None:
        self.streams = [Stream() for _ in range(senders)]
        self.latencies = Latencies()
        self.accepted = self.busy = self.unavailable = 0
        self.delivered = self.delivered_bytes = self.redelivered = self.unanswered = 0
        self.duplicated = self.reordered = self.damaged = 0
        noise = random.randbytes(MAX_PAYLOAD)
        self._fillers = [noise[: random.randint(*sizes) - MIN_SIZE] for _ in range(251)]

    def make(self, sender: int, dues: Iterable[float]) -> list[bytes]:
        """The sender's next payloads, one for each time at which one was due."""
        payloads = []
        for number, due in enumerate(dues, self.streams[sender].accepted):
            filler = self._fillers[(number + sender) % len(self._fillers)]
            rest = _FACTS.pack(number, int(due * 1e6) & _WRAP, sender) + filler
            payloads.append(crc32(rest).to_bytes(4) + rest)
        return payloads

    def count_accepted(self, sender: int, count: int) -> None:
        self.streams[sender].accepted += count
        self.accepted += count

    def check(self, payload: bytes, latest: dict[int, int], attempt: int = 1) -> int | None:
        """Count an arrival, and return its due time if it is whole and new.

        `latest` is the receiver's own record of the highest number from each sender. A retry is
        allowed to be late, and to come twice.
        """
        if len(payload) < MIN_SIZE or crc32(payload[4:]).to_bytes(4) != payload[:4]:
            self.damaged += 1
            return None
        number, due, sender = _FACTS.unpack_from(payload, 4)
        if not self.streams[sender].is_new(number):
            self.duplicated += attempt == 1
            self.redelivered += attempt > 1
            return None
        if number >= latest.get(sender, 0):
            latest[sender] = number
        elif attempt == 1:
            self.reordered += 1
        self.delivered += 1
        self.delivered_bytes += len(payload)
        return int(due)

    def due_time(self, payload: bytes) -> int:
        return int(_FACTS.unpack_from(payload, 4)[1])

    def time(self, due: int | None) -> None:
        if due is not None:
            self.latencies.add((int(time.monotonic() * 1e6) - due) & _WRAP)

    def lost(self) -> int:
        return sum(stream.lost() for stream in self.streams)
