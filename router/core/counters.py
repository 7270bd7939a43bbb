"""What has happened so far, in plain integers."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from functools import partial
from operator import add
from typing import NamedTuple, Self

Log = Callable[[int, str], None]  # takes a `logging` level and a line, and never blocks


class LogLine(str):
    """A line of the log that also has its facts as data."""

    facts: Mapping[str, object]

    @classmethod
    def of(cls, text: str, facts: Mapping[str, object]) -> Self:
        line = cls(text)
        line.facts = facts
        return line


class Discard(StrEnum):
    """Every way in which an Accepted message can be dropped."""

    RECEIVER_LEFT = "receiver_left"
    CALLER_STALLED = "caller_stalled"
    SUBSCRIPTION_ENDED = "subscription_ended"
    GROUP_DELETED = "group_deleted"
    GROUP_EXPIRED = "group_expired"
    LOSSY_OVERFLOW = "lossy_overflow"
    DEAD_LETTERS_FULL = "dead_letters_full"
    DEAD_LETTER_DELETED = "dead_letter_deleted"
    PURGED = "purged"
    CANCELLED = "cancelled"
    EXPIRED = "expired"
    TAP_BEHIND = "tap_behind"
    STORE_DAMAGED = "store_damaged"


class RefusalCause(StrEnum):
    """The causes of a refused message that leave no other trace."""

    NO_SUBSCRIPTION = "no_subscription"
    NO_GROUP = "no_group"  # and the message had an option that needs one
    STORE_BEHIND = "store_behind"
    LARGE_MEMORY = "large_memory"
    RULE = "rule"  # such as a missing grant, or a limit on its size


class Cause(StrEnum):
    """Every way in which a connection can end."""

    CLOSED = "closed"
    IO_ERROR = "io_error"
    PROTOCOL_ERROR = "protocol_error"
    NO_SLOT = "no_slot"
    BAD_HELLO = "bad_hello"
    NO_TOKEN = "no_token"
    CLOSE_DEADLINE = "close_deadline"
    REPLACED = "replaced"  # by a new connection of the same client
    KICKED = "kicked"
    REVOKED = "revoked"  # its token or one of its grants was taken away
    VANISHED = "vanished"
    SHUTDOWN = "shutdown"


class Disconnect(NamedTuple):
    at: float
    client: str | None
    peer: str
    cause: Cause
    detail: str


class Incident(NamedTuple):
    at: float
    where: str = ""  # a queue, a pattern, a client or an error


class Histogram:
    """Of times in seconds."""

    __slots__ = ("_bounds", "_counts", "_new", "_total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self._total = bounds, [0] * (len(bounds) + 1), 0.0
        self._new: list[float] = []  # counting many at once is much quicker

    def add(self, *times: float) -> None:
        self._new += times
        if len(self._new) >= 16:
            self._counts, self._total = self._with_new()
            self._new = []

    def read(self) -> tuple[dict[str, int], float]:
        """How many were within each bound, and their sum."""
        counts, total = self._with_new()
        return dict(zip((*map(str, self._bounds), "inf"), counts, strict=True)), total

    def _with_new(self) -> tuple[list[int], float]:
        times = sorted(self._new)
        within = map(partial(bisect_right, times), (*self._bounds, math.inf))
        return list(map(add, self._counts, within)), self._total + max(0, sum(times))


class Counters:
    """Whoever sees an event adds to its count directly, since a call would slow every message."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.accepted = 0  # messages, direct and published
        self.busy = 0  # answers, each for one message or the rest of one bundle
        self.unavailable = 0  # likewise
        self.refused = 0  # questions that broke a rule or a limit
        self.forbidden = 0  # frames whose account lacked a grant
        self.published = 0  # the part of `accepted` that went to queues
        self.written = 0  # direct messages handed to their receiver's socket
        self.copies = 0  # messages put in backlogs: one for each matching subscription
        self.acked = 0  # copies settled by an Ack, or sent to a lossy subscriber
        self.retries = 0
        self.dead = 0  # copies that were rejected or used up their retries
        self.duplicates = 0  # messages whose key was taken, which went to nobody
        self.history_dropped = 0  # jobs that were forgotten before their time, for lack of room
        self.results_dropped = 0  # likewise
        self.in_flight = 0  # the weight of the copies that are handed out and not yet settled
        self.measured_queues = 0  # that have figures of their own in some group
        self.discards = dict.fromkeys(Discard, 0)
        self.last_discards: dict[Discard, Incident] = {}
        self.last_refusals: dict[RefusalCause, Incident] = {}
        self.last_limits: dict[str, Incident] = {}  # that refused someone, by what they limit
        self.disconnects = dict.fromkeys(Cause, 0)
        self.recent_disconnects: deque[Disconnect] = deque(maxlen=20)

    def discard(self, reason: Discard, count: int, at: float, pattern: bytes) -> None:
        if count:
            self.discards[reason] += count
            self.last_discards[reason] = Incident(at, pattern.decode())

    def note_refusal(self, cause: RefusalCause, at: float, where: object = "") -> None:
        self.last_refusals[cause] = Incident(at, str(where))

    def count_disconnect(self, disconnect: Disconnect) -> None:
        self.disconnects[disconnect.cause] += 1
        self.recent_disconnects.appendleft(disconnect)
