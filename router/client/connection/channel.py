"""Frames on their way out, and the questions that await their answers."""

import itertools
import math
from collections.abc import Callable, Iterator
from copy import copy
from typing import Any, Generic, NamedTuple, TypeVar, cast

from msgspec import Struct

from router.client.errors import (
    Busy,
    Closed,
    ConnectionLost,
    Refused,
    RouterError,
    Unavailable,
    Unreachable,
    code_name,
)
from router.client.pending import Pending
from router.wire.errors import Malformed
from router.wire.frames import PART_BYTES, Layout, split_frame
from router.wire.limits import MAX_CLIENT_BODY, MAX_JOB_WAITS, MAX_LARGE_PAYLOAD
from router.wire.vocabulary import Status

T = TypeVar("T")

LONGEST_STEP = 0.25  # a longer gap between ticks is our own pause, not the server's silence


class Callbacks(Struct):
    on_answer: Callable[[int, int, bytes], None]  # status, count, detail
    on_loss: Callable[[RouterError], None] | None = None
    timed: bool = True  # if its answer is overdue, the connection is given up


class ServerInfo(NamedTuple):
    store: str = ""  # the same for as long as the server's store is
    run: str = ""  # the same until it restarts
    time: int = 0  # the last that it told us, in milliseconds
    max_payload: int = MAX_LARGE_PAYLOAD


class Channel:
    """It outlives connections. A question asked while offline is queued until there is one."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.now = 0.0  # which the shell sets before each step
        self.outgoing = bytearray()
        self.epoch: object | None = None  # stands for the connection, while it is usable
        self.failure: RouterError | None = None  # why the last one ended or could not be made
        self.tags = itertools.count(1)
        self._asked: dict[int, Callbacks] = {}
        self._offline: dict[int, tuple[bytes, Callbacks, float]] = {}  # with a deadline each
        self._uploads: dict[int, Iterator[bytes]] = {}  # large frames, which go one at a time
        self.uploaded_at = 0.0  # when a part of one was last written
        self.server = ServerInfo()
        self.silence = 0.0  # seconds since the server last sent anything
        self.heard_before = self._heard_at = 0.0  # what it sent last was sent after `heard_before`
        self._timed = 0  # the questions that are asked and timed
        self._unanswered_for = 0.0  # since one of those was last answered
        self._ticked_at = 0.0
        self._sealed = False
        self._closed_why: str | None = None
        self.lost_name: Refused | None = None  # until a call has raised it

    def written(self, count: int) -> None:
        """Note that the shell has written the first `count` bytes of `outgoing`."""
        del self.outgoing[:count]
        if self._uploads:
            # The server cannot answer a large frame before it has it all, but it is taking it.
            self.silence, self._unanswered_for, self.uploaded_at = 0.0, 0.0, self.now
            self._add_part()

    def ask(self, tag: int, frame: bytes, callbacks: Callbacks, patience: float = math.inf) -> None:
        """Send a question now, or else if a connection comes within `patience` and the timeout."""
        if self.epoch:
            self.ask_now(tag, frame, callbacks)
        else:
            self._offline[tag] = (frame, callbacks, self.now + min(patience, self.timeout))

    def ask_now(self, tag: int, frame: bytes, callbacks: Callbacks, rest: bytes = b"") -> None:
        """`rest` completes the frame."""
        if callbacks.timed and tag not in self._asked:  # the handshake asks twice under one tag
            if not self._timed:  # the next tick adds the time since the last, which was before
                since_tick = self.now - self._ticked_at
                self._unanswered_for = -(since_tick if since_tick < LONGEST_STEP else LONGEST_STEP)
            self._timed += 1
        self._asked[tag] = callbacks
        if self._sealed:
            return
        if len(frame) - 4 + len(rest) <= MAX_CLIENT_BODY:
            self.outgoing += frame
            self.outgoing += rest
        else:
            self._uploads[tag] = split_frame(tag, frame, rest)
            self._add_part()

    def tell(self, frame: bytes) -> None:
        """Send a statement. It is about this connection, so without one it is dropped."""
        if self.epoch and not self._sealed:
            self.outgoing += frame

    def seal(self) -> None:
        """The socket is being half-closed, so nothing more can be sent."""
        self._sealed = True

    def withdraw(self, tag: int) -> None:
        """Take back a question, if it has not been sent."""
        self._offline.pop(tag, None)

    def withdraw_upload(self, tag: int) -> None:
        """If a large question has yet to begin, end it as the server would one that it dropped."""
        if tag in self._uploads and tag != next(iter(self._uploads)):
            self.answered(tag, Status.BUSY, 0, memoryview(b"other large messages were ahead of it"))

    def answered(self, tag: int, status: int, count: int, detail: memoryview) -> None:
        callbacks = self._asked.pop(tag, None)
        if callbacks is None:
            raise Malformed(f"an Answer has the unknown tag {tag}")
        if tag in self._uploads:  # it is answered before its end
            del self._uploads[tag]
            self._add_part()
        if callbacks.timed:
            self._timed, self._unanswered_for = self._timed - 1, 0.0
        try:
            callbacks.on_answer(status, count, detail.tobytes())
        except BaseException:
            self._asked.setdefault(tag, callbacks)  # the connection ends, and it must hear so
            raise

    def heard(self) -> None:
        self.silence, self.heard_before, self._heard_at = 0.0, self._heard_at, self.now

    def has_asked(self) -> bool:
        return bool(self._asked)

    def has_queued(self) -> bool:
        return bool(self._offline)

    def close(self, why: str) -> None:
        """From now on the program can start nothing, and settle nothing."""
        self._closed_why = self._closed_why or why

    def check_open(self) -> None:
        if self._closed_why:
            raise Closed(self._closed_why)

    def check_ready(self) -> None:
        """Before a new call."""
        if self._closed_why or self.lost_name:
            self.check_open()
            refusal, self.lost_name = self.lost_name, None
            raise cast(Refused, refusal)

    def go_online(self, server: ServerInfo) -> None:
        self.epoch, self.server = object(), server

    def send_queued(self) -> None:
        queued, self._offline = self._offline, {}
        for tag, (frame, callbacks, _) in queued.items():
            self.ask_now(tag, frame, callbacks)

    def go_offline(self, error: RouterError) -> None:
        self.failure = error
        self.drop_connection()

    def drop_connection(self) -> None:
        self.epoch = None
        self.outgoing.clear()
        self._uploads.clear()
        self._timed, self._sealed = 0, False
        asked, self._asked = self._asked, {}
        for callbacks in asked.values():
            if callbacks.on_loss:
                callbacks.on_loss(self.unknown_outcome())

    def unknown_outcome(self) -> ConnectionLost:
        return ConnectionLost(f"{self.failure}; the outcome is unknown")

    def not_connected(self) -> RouterError:
        if self.lost_name:
            return copy(self.lost_name)
        return Unreachable(f"not connected: {self.failure or 'no server has answered yet'}")

    def expire_queued(self, until: float) -> None:
        for tag in [tag for tag, (_, _, deadline) in self._offline.items() if deadline <= until]:
            if (queued := self._offline.pop(tag, None)) and queued[1].on_loss:
                queued[1].on_loss(self.not_connected())

    def tick(self) -> None:
        step, self._ticked_at = min(self.now - self._ticked_at, LONGEST_STEP), self.now
        self.silence += step
        self._unanswered_for += step

    def is_overdue(self) -> bool:
        """Whether the server has owed an answer for the whole timeout."""
        return self._timed > 0 and self._unanswered_for >= self.timeout

    def _add_part(self) -> None:
        """Only a little waits in `outgoing`, so that other frames can get in between the parts."""
        while self._uploads and len(self.outgoing) < PART_BYTES:
            tag, parts = next(iter(self._uploads.items()))
            if part := next(parts, None):
                self.outgoing += part
            else:
                del self._uploads[tag]


class Question(Pending[T], Generic[T]):
    """A call that is one question, whose answer `read` turns into a value."""

    def __init__(
        self,
        channel: Channel,
        read: Callable[[int, bytes], T],
        layout: Layout,
        *fields: object,
        patience: float = math.inf,
        timed: bool = True,
    ) -> None:
        """Unless it is `timed`, the server may take as long as it needs."""
        self._channel, self._read, self._tag = channel, read, next(channel.tags)
        frame = layout.pack(self._tag, *fields)
        channel.ask(self._tag, frame, Callbacks(self._answered, self.fail, timed), patience)

    def abandon(self) -> None:
        self._channel.withdraw(self._tag)

    def _answered(self, status: int, count: int, detail: bytes) -> None:
        if status == Status.ACCEPTED:
            self.succeed(self._read(count, detail))
        elif status == Status.BUSY:
            self.fail(Busy(detail.decode(errors="replace")))
        elif status == Status.UNAVAILABLE:
            self.fail(Unavailable(detail.decode(errors="replace")))
        else:
            self.fail(Refused(detail.decode(errors="replace"), code_name(count)))


Ask = Callable[[float], Pending[Any]]  # is given the seconds for which the server is to wait


class Waits:
    """Questions that wait for a job to end. A connection may have only so many at once."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._asked = channel, 0
        self._line: dict[Pending[Any], tuple[Ask, float]] = {}  # each with its deadline

    def add(self, ask: Ask, seconds: float) -> Pending[Any]:
        outcome = Pending[Any]()
        self._line[outcome] = ask, self._channel.now + seconds
        self._move_up()
        return outcome

    def tick(self) -> None:
        self.expire(self._channel.now)

    def expire(self, until: float) -> None:
        """One whose time is up is asked all the same. It no longer waits, and so needs no place."""
        for outcome in [each for each, (_, deadline) in self._line.items() if deadline <= until]:
            self._ask(outcome)

    def _move_up(self) -> None:
        while self._line and self._asked < MAX_JOB_WAITS:
            self._ask(next(iter(self._line)))

    def _ask(self, outcome: Pending[Any]) -> None:
        def answered() -> None:
            self._asked -= 1
            outcome.fail(question.error) if question.error else outcome.succeed(question.value)
            self._move_up()

        ask, deadline = self._line.pop(outcome)
        question, self._asked = ask(max(0.0, deadline - self._channel.now)), self._asked + 1
        question.add_listener(answered)
