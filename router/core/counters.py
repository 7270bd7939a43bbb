"""What has happened so far, in plain integers."""

from collections import deque
from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

Log = Callable[[int, str], None]  # takes a `logging` level and a line, and never blocks


class Discard(StrEnum):
    """Every way in which an Accepted message can be dropped."""

    RECEIVER_LEFT = "receiver_left"
    SUBSCRIPTION_ENDED = "subscription_ended"
    GROUP_DELETED = "group_deleted"
    LOSSY_OVERFLOW = "lossy_overflow"
    DEAD_LETTERS_FULL = "dead_letters_full"


class Cause(StrEnum):
    """Every way in which a connection can end."""

    CLOSED = "closed"
    IO_ERROR = "io_error"
    PROTOCOL_ERROR = "protocol_error"
    NO_SLOT = "no_slot"
    BAD_HELLO = "bad_hello"
    NO_TOKEN = "no_token"
    CLOSE_DEADLINE = "close_deadline"
    SHUTDOWN = "shutdown"


class Disconnect(NamedTuple):
    at: float
    client: str | None
    peer: str
    cause: Cause
    detail: str


class Counters:
    """Whoever sees an event adds to its count directly, since a call would slow every message."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.accepted = 0  # messages, direct and published
        self.busy = 0  # answers, each for one message or the rest of one batch
        self.unavailable = 0  # likewise
        self.refused = 0  # questions that broke a rule or a limit
        self.published = 0  # the part of `accepted` that went to queues
        self.written = 0  # direct messages handed to their receiver's socket
        self.copies = 0  # messages put in backlogs: one for each matching subscription
        self.acked = 0  # copies settled by an Ack, or sent to a lossy subscriber
        self.retries = 0
        self.dead = 0  # copies that were rejected or used up their retries
        self.in_flight = 0  # copies out of their backlog and not yet settled
        self.discards = dict.fromkeys(Discard, 0)
        self.disconnects = dict.fromkeys(Cause, 0)
        self.recent_disconnects: deque[Disconnect] = deque(maxlen=20)

    def count_disconnect(self, disconnect: Disconnect) -> None:
        self.disconnects[disconnect.cause] += 1
        self.recent_disconnects.appendleft(disconnect)
