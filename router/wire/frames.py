"""Every frame's layout. docs/reference/protocol.md says what each one means."""

import struct
from enum import IntEnum, IntFlag
from typing import Any

from router.wire.errors import Malformed

LENGTH = struct.Struct(">I")
START = struct.Struct(">IB")  # of a frame: its length and its type
MAGIC = b"SLOTROUT"
VERSION = 1
HAS_HEADERS, IS_OPTIONAL = 1, 2  # the flags of a publish


class Reason(IntEnum):
    """Why a ProtocolError was sent."""

    BAD_FRAME = 1
    TOO_LONG = 2
    TRUNCATED = 3
    NO_SLOT = 4
    NO_TOKEN = 5
    STANDBY = 6


class Status(IntEnum):
    """What an Answer says. The first three equal the types of the base protocol's answers."""

    ACCEPTED = 3
    BUSY = 4
    UNAVAILABLE = 5
    REFUSED = 6
    UNKNOWN = 7  # only for a publish that is resent


class Feature(IntFlag):
    """The additions to the protocol that a client says it takes."""

    ANY_ORDER = 1  # an answer may pass earlier ones that wait for the disk
    HEADERS = 2  # it takes the frames that carry headers, ids and times
    LARGE = 4  # it takes frames in parts
    CODES = 8  # the count of an Answer that is Refused says why
    SERVICES = 16  # it takes Failed and Abandoned


class Resend(IntEnum):
    """Whether a publish has been sent before, with no answer."""

    NO = 0
    SAME_RUN = 1
    AFTER_RESTART = 2


class Verdict(IntEnum):
    """The ways to settle a job other than an Ack."""

    RELEASE = 0
    NACK = 1
    REJECT = 2
    FAIL = 3  # a Nack with the delay that the group's backoff gives


class Mode(IntFlag):
    """How a subscriber joins."""

    LOSSY = 1
    SHUT = 2  # its window stays at 0 until it sends Resize
    TAP = 4  # it is lossy, and does not count as a receiver
    RESUMING = 8  # its policy counts only if the group has to be made again


class Sweep(IntEnum):
    """What to do with the dead letters that match."""

    LIST = 0
    COUNT = 1
    REQUEUE = 2
    PURGE = 3


class Layout:
    """A frame type: fixed fields, then texts of a length byte each, then perhaps a tail."""

    def __init__(self, type: int, fixed: str = "", texts: int = 0, tail: bool = False) -> None:
        self.type = type
        self._head = struct.Struct(">IB" + fixed)
        self._fixed = struct.Struct(">x" + fixed)
        self._size = self._fixed.size
        self._count = len(self._fixed.unpack(bytes(self._fixed.size)))
        self._texts = texts
        self._tail = tail
        self.head_size = self._head.size

    def head(self, rest: int, *fixed: int | bytes) -> bytes:
        """The start of a frame that `rest` more bytes will complete."""
        return self._head.pack(self._size + rest, self.type, *fixed)

    def pack(self, *fields: Any, more: int = 0) -> bytes:
        """The frame, but for the last `more` bytes of its tail. That saves copying a large one."""
        count = self._count
        rest = fields[-1] if self._tail else b""
        if self._texts:
            rest = pack_texts(*fields[count : count + self._texts]) + rest
        return self._head.pack(self._size + len(rest) + more, self.type, *fields[:count]) + rest

    def unpack(self, body: memoryview) -> tuple[Any, ...]:
        """The fields of a body. A tail is a view of `body`, and lives no longer than it."""
        at, texts = self._size, self._texts
        try:
            fields = self._fixed.unpack_from(body)
            while texts:
                start, at, texts = at + 1, at + 1 + body[at], texts - 1
                fields += (body[start:at].tobytes(),)
        except (struct.error, IndexError):
            raise Malformed(f"a frame of type {self.type} is too short") from None
        if self._tail and at <= len(body):
            return fields + (body[at:],)  # noqa: RUF005  # twice as quick as unpacking
        if at != len(body):
            raise Malformed(f"a frame of type {self.type} has the wrong length")
        return fields


def pack_texts(*texts: bytes) -> bytes:
    packed = b""
    for text in texts:
        packed += len(text).to_bytes() + text
    return packed


# The base protocol.
REGISTER = Layout(1, "12s")  # id
SEND = Layout(2, "12s", tail=True)  # destination; payload
ACCEPTED = Layout(3)
BUSY = Layout(4)
UNAVAILABLE = Layout(5)
DELIVER = Layout(6, "12s", tail=True)  # sender; payload
PROTOCOL_ERROR = Layout(7, "B")  # reason

# Questions. Each gets one Answer with its tag, which for Hello is 0.
HELLO = Layout(16, "8sHBI", texts=2)  # magic, version, shared, credit; name, token
PING = Layout(17, "Q")  # tag
SEND_BATCH = Layout(18, "Q", texts=1, tail=True)  # tag; address; batch
REQUEST = Layout(19, "Q", texts=1, tail=True)  # tag; address; payload
REPLY = Layout(20, "Q12sQ", tail=True)  # tag, caller, call; payload
PUBLISH = Layout(21, "Q", texts=1, tail=True)  # tag; queue; batch
SUBSCRIBE = Layout(22, "QBII", texts=2)  # tag, lossy, window, retry timeout; pattern, group
UNSUBSCRIBE = Layout(23, "QQ")  # tag, subscriber
DELETE_GROUP = Layout(24, "QB", texts=2)  # tag, if empty; pattern, group
REQUEUE = Layout(25, "QQQ")  # tag, subscriber, number
LIST_DEAD = Layout(26, "QQ")  # tag, first number
PEERS = Layout(27, "QI")  # tag, first slot
STATS = Layout(28, "Q")  # tag
# magic, version, features, shared, credit, client id, process id; name, token, host
HELLO_WITH = Layout(29, "8sHIBI16sI", texts=3)
HEARTBEAT = Layout(30, "Q")  # tag
SYNC = Layout(31, "Q")  # tag
# tag, stream, serial, resend, sent after, delay, priority, flags; queue; batch
PUBLISH_WITH = Layout(64, "QIQBQQBB", texts=1, tail=True)
# tag, mode, window, retry timeout; pattern, group; policy
SUBSCRIBE_WITH = Layout(65, "QBII", texts=2, tail=True)
RESIZE = Layout(66, "QQI")  # tag, subscriber, window
SEND_WITH = Layout(67, "Q", texts=1, tail=True)  # as SendBatch, with headers in each message
REQUEST_WITH = Layout(68, "Q", texts=1, tail=True)  # likewise
REPLY_WITH = Layout(69, "Q12sQ", tail=True)  # likewise
DECLARE_GROUP = Layout(70, "Q", texts=2, tail=True)  # tag; pattern, group; policy
GROUPS = Layout(71, "Q", texts=2)  # tag; the pattern and the name to go on after
PEEK = Layout(72, "QI", texts=2, tail=True)  # tag, limit; pattern, group; cursor
PURGE = Layout(73, "QB", texts=3, tail=True)  # tag, only count; pattern, group, queue; cursor
PAUSE = Layout(74, "QB", texts=2)  # tag, paused; pattern, group
KICK = Layout(75, "Q", texts=1)  # tag; address
# tag, action, first, end, limit; pattern, group, queue, id
SWEEP_DEAD = Layout(76, "QBQQI", texts=4)
RESIGN = Layout(77, "Q")  # tag

# Statements, which get no answer.
CREDIT = Layout(32, "I")  # bytes
CANCEL = Layout(33, "Q")  # tag
ACK = Layout(34, "QQH")  # subscriber, first number, count
HOLD = Layout(35, "QQH")  # subscriber, first number, count
NACK = Layout(36, "QQI")  # subscriber, number, delay
RELEASE = Layout(37, "QQ")  # subscriber, number
REJECT = Layout(38, "QQ", texts=1)  # subscriber, number; reason
DECLINE = Layout(39, "12sQ")  # caller, call
ACK_JOBS = Layout(40, "QQH")  # group identity, first number, count
SETTLE_JOB = Layout(41, "QQIBI", texts=1)  # group identity, number, attempt, verdict, delay; reason
RECLAIM = Layout(42, "QQHI")  # subscriber, first number, count, attempt
NACK_WITH = Layout(43, "QQI", texts=1)  # subscriber, number, delay; reason
FAIL = Layout(46, "12sQ", texts=1)  # caller, call; why

# In both directions.
LARGE = Layout(44, "QI", tail=True)  # the tag of a question, the size of a body; its start
PART = Layout(45, tail=True)  # more of that body

# From the server.
ANSWER = Layout(48, "QBI", tail=True)  # tag, status, count; detail
ROOM = Layout(49, "Q")  # tag
ENDED = Layout(50, "Q")  # tag of a Request or a Subscribe
CALL = Layout(51, "12sQ", tail=True)  # caller, call; payload
RETURN = Layout(52, "Q", tail=True)  # tag; payload
JOBS = Layout(53, "QQI", texts=1, tail=True)  # subscriber, first number, attempt; queue; batch
# subscriber, number, attempts, origin; queue, pattern, group, reason; payload
DEAD_LETTER = Layout(54, "QQIQ", texts=4, tail=True)
LOST = Layout(55, "QQH")  # subscriber, first number, count
DELIVER_WITH = Layout(56, "12s", tail=True)  # as Deliver, with headers in the message
CALL_WITH = Layout(57, "12sQ", tail=True)  # likewise
RETURN_WITH = Layout(58, "Q", tail=True)  # likewise
# subscriber, first number, attempt, first id, published at, has headers; queue; batch
JOBS_WITH = Layout(59, "QQI16sQB", texts=1, tail=True)
# as DeadLetter, with id, published at, died at and has headers after the origin
DEAD_LETTER_WITH = Layout(60, "QQIQ16sQQB", texts=4, tail=True)
FAILED = Layout(96, "Q", texts=1)  # tag of a Request; why
ABANDONED = Layout(97, "12sQ")  # caller, call

# Only inside an Answer.
# id, published at, due at, attempt, priority, has headers; queue; message
WAITING = Layout(61, "16sQQIBB", texts=1, tail=True)
SWEPT = Layout(62, "QQIB")  # next number, end, letters with no home, stopped at a full home
