"""Every frame's layout. docs/reference/protocol.md says what each one means."""

import struct
from collections.abc import Iterator
from enum import IntEnum, IntFlag
from typing import Any

from router.wire.errors import Malformed

PART_BYTES = 65_000
LENGTH = struct.Struct(">I")
START = struct.Struct(">IB")  # of a frame: its length and its type
MAGIC = b"SLOTROUT"
VERSION = 1, 31  # the two numbers that a Hello must give
SERVER_VERSION = 3  # in the answer. A server of 2 would hang up on the verdict that cancels
# The flags of a publish.
HAS_HEADERS, IS_OPTIONAL, IS_FOLLOW_UP, HAS_OPTIONS, IS_RELEASE = 1, 2, 4, 8, 16
ONLY_COUNTS, HAS_PARTITION = 1, 2  # of a purge


class Reason(IntEnum):
    """Why a ProtocolError was sent."""

    BAD_FRAME = 1
    TOO_LONG = 2
    TRUNCATED = 3
    NO_SLOT = 4
    NO_TOKEN = 5
    STANDBY = 6


class Mode(IntFlag):
    """How a subscriber joins."""

    LOSSY = 1
    SHUT = 2  # its window stays at 0 until it sends Resize
    TAP = 4  # it is lossy, and does not count as a receiver
    RESUMING = 8  # its policy counts only if the group has to be made again
    STOPPABLE = 32  # it is to be sent Stop


class Layout:
    """A frame type: fixed fields, then texts of a length byte each, then perhaps a tail."""

    is_answered = False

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


class QuestionLayout(Layout):
    """A frame type that is answered."""

    is_answered = True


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

# From the client. Each gets one Answer with its tag, which for Hello is 0.
# magic, version, shared, credit, client id, process id; name, token, host
HELLO = QuestionLayout(29, "8sHIBI16sI", texts=3)
PING = QuestionLayout(17, "Q")  # tag
HEARTBEAT = QuestionLayout(30, "Q")  # tag
SEND_BUNDLE = QuestionLayout(18, "Q", texts=1, tail=True)  # tag; address; bundle
REQUEST = QuestionLayout(19, "Q", texts=1, tail=True)  # tag; address; payload
REPLY = QuestionLayout(20, "Q12sQ", tail=True)  # tag, caller, call; payload
SEND_WITH = QuestionLayout(67, "Q", texts=1, tail=True)  # as SendBundle, but with headers
REQUEST_WITH = QuestionLayout(68, "Q", texts=1, tail=True)  # likewise
REPLY_WITH = QuestionLayout(69, "Q12sQ", tail=True)  # likewise
RESIGN = QuestionLayout(77, "Q")  # tag
# tag, stream, serial, resend, sent after, delay, priority, flags; queue; bundle
PUBLISH = QuestionLayout(64, "QIQBQQBB", texts=1, tail=True)
# tag, mode, window, retry timeout; pattern, group; policy
SUBSCRIBE = QuestionLayout(65, "QBII", texts=2, tail=True)
RESIZE = QuestionLayout(66, "QQI")  # tag, subscriber, window
UNSUBSCRIBE = QuestionLayout(23, "QQ")  # tag, subscriber
SYNC = QuestionLayout(31, "Q")  # tag
REQUEUE = QuestionLayout(25, "QQQ")  # tag, subscriber, number
DECLARE_GROUP = QuestionLayout(70, "Q", texts=2, tail=True)  # tag; pattern, group; policy
DELETE_GROUP = QuestionLayout(24, "QB", texts=2)  # tag, if empty; pattern, group
GROUPS = QuestionLayout(71, "Q", texts=2)  # tag; the pattern and the name to go on after
# tag, flags; pattern, group, queue; perhaps a partition as a text, and the cursor
PURGE = QuestionLayout(73, "QB", texts=3, tail=True)
PAUSE = QuestionLayout(74, "QB", texts=2)  # tag, paused; pattern, group
# tag, action, first, end, limit; pattern, group, queue, id; reason
SWEEP_DEAD = QuestionLayout(76, "QBQQI", texts=4, tail=True)
PEERS = QuestionLayout(27, "QI")  # tag, first slot
STATS = QuestionLayout(28, "Q")  # tag
KICK = QuestionLayout(75, "Q", texts=1)  # tag; address
COMMAND = QuestionLayout(78, "Q", texts=1, tail=True)  # tag; name; arguments, in MessagePack

# From the client too: statements, which get no answer.
CREDIT = Layout(32, "I")  # bytes
CANCEL = Layout(33, "Q")  # tag
DECLINE = Layout(39, "12sQ")  # caller, call
FAIL = Layout(46, "12sQ", texts=1)  # caller, call; why
ACK_JOBS = Layout(40, "QQH")  # group identity, first number, count
ACK_RESULT = Layout(47, "QQ", tail=True)  # group identity, number; result
PROGRESS = Layout(79, "QQ", texts=1)  # subscriber, number; text
# group identity, number, attempt, verdict, delay; reason; traceback
SETTLE_JOB = Layout(41, "QQIBI", texts=1, tail=True)
RECLAIM = Layout(42, "QQHI")  # subscriber, first number, count, attempt
HOLD = Layout(35, "QQH")  # subscriber, first number, count
ACK = Layout(34, "QQH")  # subscriber, first number, count
NACK = Layout(43, "QQI", texts=1)  # subscriber, number, delay; reason
RELEASE = Layout(37, "QQ")  # subscriber, number
REJECT = Layout(38, "QQ", texts=1)  # subscriber, number; reason

# In both directions.
LARGE = QuestionLayout(44, "QI", tail=True)  # the tag of a question, the size of a body; its start
PART = Layout(45, tail=True)  # more of that body

# From the server.
ANSWER = Layout(48, "QBI", tail=True)  # tag, status, count; detail
ROOM = Layout(49, "Q")  # tag
ENDED = Layout(50, "Q")  # tag of a Request or a Subscribe
CALL = Layout(51, "12sQ", tail=True)  # caller, call; payload
RETURN = Layout(52, "Q", tail=True)  # tag; payload
DELIVER_WITH = Layout(56, "12s", tail=True)  # as Deliver, with headers in the message
CALL_WITH = Layout(57, "12sQ", tail=True)  # likewise
RETURN_WITH = Layout(58, "Q", tail=True)  # likewise
FAILED = Layout(96, "Q", texts=1)  # tag of a Request; why
ABANDONED = Layout(97, "12sQ")  # caller, call
# subscriber, first number, attempt, first id, published at, has headers; queue; bundle
JOBS = Layout(59, "QQI16sQB", texts=1, tail=True)
# As Jobs, and then the size of the keys; queue, partition; keys, bundle
NAMED_JOBS = Layout(63, "QQI16sQBI", texts=2, tail=True)
# subscriber, number, attempts, origin, id, published at, died at, has headers;
# queue, pattern, group, reason; message
DEAD_LETTER = Layout(60, "QQIQ16sQQB", texts=4, tail=True)
LOST = Layout(55, "QQH")  # subscriber, first number, count
STOP = Layout(98, "QQB")  # subscriber, number, is cancelled

# Only inside an Answer.
SWEPT = Layout(62, "QQIB")  # next number, end, letters with no home, stopped at a full home


def split_frame(tag: int, head: bytes, payload: bytes | memoryview) -> Iterator[bytes]:
    """One that is too large travels in parts, which others can pass. `head` is its start."""
    yield LARGE.pack(tag, len(head) - 4 + len(payload), head[4:])
    view = memoryview(payload)
    for at in range(0, len(view), PART_BYTES):
        part = view[at : at + PART_BYTES]
        yield PART.head(len(part)) + part


class Assembly:
    """The body of a frame that is arriving in parts."""

    def __init__(self, size: int) -> None:
        self.body = memoryview(bytearray(size))
        self._filled = 0

    def add(self, part: memoryview) -> bool:
        """Return whether it is now whole."""
        start, self._filled = self._filled, self._filled + len(part)
        if self._filled > len(self.body):
            raise Malformed("the parts of a frame add up to more than its size")
        self.body[start : self._filled] = part
        return self._filled == len(self.body)
