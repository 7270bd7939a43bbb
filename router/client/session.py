"""The client's state machine. It has no socket, no thread and no clock.

A shell sets `exchange.now`, writes `exchange.outgoing`, and calls `connected`, `receive`, `tick`
and `lost`. When `receive` or `tick` raises, the connection is over: close it and call `lost`.
"""

import logging
import math
import os
import random
from collections.abc import Callable
from typing import Any, NamedTuple

from router.client.errors import ConnectionLost, Refused, RouterError, Unreachable
from router.client.exchange import Asked, Exchange
from router.client.feeds import Feed
from router.client.inbox import BaseMessage, Inbox
from router.client.inquiries import read_dead_letter
from router.client.jobs import BaseDeadLetter, BaseJob, Delivery
from router.client.options import Options
from router.client.outboxes import Outboxes
from router.client.pending import Pending
from router.wire import frames
from router.wire.batches import Batch
from router.wire.frames import Malformed, Reason, Status
from router.wire.ids import RouterId
from router.wire.limits import MAX_SERVER_BODY

TICK = 0.1
NAME_PATIENCE = 0.5  # a name's last holder may have died a moment ago, unknown to the server

LOG = logging.getLogger("router.client")
# A client that was never closed may have been left by a crash, so its current job is blamed.
ABANDONED = Exception("the client was never closed")

# What a frame's content can do to the code that reads it.
_UNREADABLE = Malformed, ValueError, TypeError, LookupError, AttributeError, RecursionError
_REGISTER_HEAD = frames.REGISTER.pack(bytes(12))[:5]
_ERROR_HEAD = frames.PROTOCOL_ERROR.pack(0)[:5]


class Shell(NamedTuple):
    """The classes that a shell wants its messages in, and what they reach it through."""

    link: Any
    message: type[BaseMessage]
    job: type[BaseJob]
    dead_letter: type[BaseDeadLetter]
    log: Callable[[int, str], None] = LOG.log


class Session:
    def __init__(self, options: Options, shell: Shell) -> None:
        self.options, self.shell = options, shell
        self.exchange = exchange = Exchange(options)
        self.outboxes = Outboxes(exchange)
        self.inbox: Inbox[Any] = Inbox(exchange)
        self.feeds: list[Feed[Any]] = []
        self.feeds_by_tag: dict[int, Feed[Any]] = {}
        self.id = RouterId(0, 0)
        self.first_connection: Pending[None] = Pending()
        self.closing = False
        self._incoming = b""
        self._registered = False
        self._name_wanted_since: float | None = None
        self._hello_due = False
        self._failures = 0
        self._was_connected = False
        handlers: dict[frames.Layout, Callable[..., None]] = {
            frames.ANSWER: exchange.answered,
            frames.ROOM: self.outboxes.room,
            frames.RETURN: self.outboxes.replied,
            frames.ENDED: self._ended,
            frames.DELIVER: self._deliver,
            frames.CALL: self._call,
            frames.JOBS: self._jobs,
            frames.REGISTER: self._register,
            frames.PROTOCOL_ERROR: self._protocol_error,
        }
        self._handlers = {layout.type: (layout, handler) for layout, handler in handlers.items()}

    def connected(self) -> None:
        """A socket is open. The token is not sent until the other end has shown what it is."""
        self._incoming, self._registered = b"", False
        self._name_wanted_since, self._hello_due = None, False
        self.exchange.ask_now(0, b"", Asked(self._greeted))

    def receive(self, data: bytes) -> None:
        data = self._incoming + data
        if (
            not self._registered
            and len(data) >= 5
            and data[:5] not in (_REGISTER_HEAD, _ERROR_HEAD)
        ):
            what = "an HTTP server" if data.startswith(b"HTTP/") else f"what sent {data[:20]!r}"
            raise Unreachable(f"{self.options.endpoint} is {what}, not a Slot Router")
        view, at = memoryview(data), 0
        try:
            while len(data) - at >= 5:
                (length,) = frames.LENGTH.unpack_from(data, at)
                if not 0 < length <= MAX_SERVER_BODY:
                    raise Malformed(f"a frame declares {length:,} bytes")
                if at + 4 + length > len(data):
                    break
                self._handle(view[at + 4 : at + 4 + length])
                at += 4 + length
        except _UNREADABLE as error:
            why = f"{self.options.endpoint} sent a malformed frame ({error})"
            raise ConnectionLost(why) from error
        self._incoming = data[at:]

    def tick(self) -> None:
        exchange, where = self.exchange, self.options.endpoint
        if not exchange.epoch:
            self._give_up_waiting(exchange.now)
        self.outboxes.tick()
        self.inbox.grant()
        for feed in self.feeds:
            feed.tick()
        self.feeds = [feed for feed in self.feeds if not feed.ended]
        if self._hello_due:
            self._hello()
        if exchange.is_overdue():
            if self._registered:
                raise ConnectionLost(f"{where} did not answer within {self.options.timeout:g} s")
            raise Unreachable(
                f"{where} sent no greeting within {self.options.timeout:g} s: it is not a Slot "
                "Router (perhaps an HTTP server, such as the status page), or it is frozen"
            )

    def tick_interval(self) -> float:
        """Short enough that messages are held in time."""
        timeouts = (feed.membership.retry_timeout for feed in self.feeds if feed.live)
        return min(TICK, min(timeouts, default=math.inf) / 8)

    def lost(self, cause: RouterError | OSError | None) -> None:
        """The connection has ended or could not be made. None is the end of its stream."""
        error = cause if isinstance(cause, RouterError) else self._explain(cause)
        is_news = self.exchange.epoch or str(error) != str(self.exchange.failure)
        if is_news and self._was_connected and not self.closing:
            self.shell.log(logging.WARNING, f"{error}; reconnecting")
        self._hello_due = False
        self.exchange.lost(error)
        self.outboxes.lost()
        self.exchange.fail_asked()
        for feed in self.feeds:
            feed.lost()
        if not self.first_connection.done:
            self.first_connection.fail(error)
        if self.closing:
            self._give_up_waiting(math.inf)

    def backoff(self) -> float:
        """How long to wait before the next attempt to connect."""
        self._failures = min(self._failures + 1, 6)
        return random.uniform(0.5, 1) * min(1.0, 0.02 * 2**self._failures)

    def close(self, error: BaseException | None) -> float:
        """Queue the last Acks and leave every subscription. Return how long to see that through."""
        important = self.feeds and (error is None or isinstance(error, Exception))
        if not self.closing:
            self.closing = True
            for feed in self.feeds:
                feed.close(error)
            self.inbox.close()
        return self.options.patience if important else 0.5

    def _give_up_waiting(self, until: float) -> None:
        self.outboxes.expire(until)
        self.exchange.expire_parked(until)

    def _explain(self, cause: OSError | None) -> RouterError:
        where = self.options.endpoint
        why = "it closed the connection" if cause is None else describe(cause)
        if self.closing:
            return ConnectionLost("the client was closed")
        if self.exchange.epoch:
            return ConnectionLost(f"lost the server at {where} ({why})")
        return Unreachable(f"no server answers at {where} ({why}); start one with `slot-router`")

    def _handle(self, body: memoryview) -> None:
        if body[0] == frames.DEAD_LETTER.type:
            return self._dead_letter(body)
        layout, handler = self._handlers[body[0]]
        return handler(*layout.unpack(body))

    def _register(self, id: bytes) -> None:
        if self._registered:
            raise Malformed("a second Register")
        self._registered, self.id = True, RouterId.unpack(id)
        self._hello()

    def _hello(self) -> None:
        self._hello_due, options = False, self.options
        credit = self.inbox.first_credit()
        frame = frames.HELLO.pack(
            frames.MAGIC, frames.VERSION, options.shared, credit, options.name, options.token
        )
        self.exchange.ask_now(0, frame, Asked(self._greeted))

    def _greeted(self, status: int, _: int, detail: bytes) -> None:
        exchange = self.exchange
        if status == Status.BUSY:
            self._name_wanted_since = self._name_wanted_since or exchange.now
            self._hello_due = exchange.now - self._name_wanted_since < NAME_PATIENCE
            if self._hello_due:
                return
        if status != Status.ACCEPTED:
            why = detail.decode(errors="replace")
            raise Refused(f"{self.options.endpoint} refused the connection: {why}")
        exchange.epoch, self._failures, self._was_connected = object(), 0, True
        for feed in self.feeds:
            if feed.opening.done and not feed.ended:
                feed.subscribe()
        exchange.send_parked()
        if self.first_connection.done:
            self.shell.log(
                logging.INFO, f"connected to {self.options.endpoint} again, as {self.id}"
            )
        else:
            self.first_connection.succeed(None)

    def _protocol_error(self, reason: int) -> None:
        where = self.options.endpoint
        if reason == Reason.NO_SLOT:
            raise Refused(f"{where} has no free slot; --slots sets how many it has")
        raise ConnectionLost(f"{where} ended the connection with protocol error {reason}")

    def _deliver(self, sender: bytes, payload: memoryview) -> None:
        message = self.shell.message(self.shell.link, bytes(payload), sender, None, None)
        self.inbox.put(message, frames.DELIVER.head_size + len(payload))

    def _call(self, sender: bytes, call: int, payload: memoryview) -> None:
        epoch = self.exchange.epoch
        message = self.shell.message(self.shell.link, bytes(payload), sender, call, epoch)
        self.inbox.put(message, frames.CALL.head_size + len(payload))

    def _jobs(self, tag: int, first: int, attempt: int, queue: bytes, batch: memoryview) -> None:
        if feed := self.feeds_by_tag.get(tag):
            delivery = Delivery(self.shell.link, feed, feed.membership, queue.decode(), attempt)
            feed.deliver(delivery, first, Batch(batch))

    def _dead_letter(self, body: memoryview) -> None:
        tag, letter = read_dead_letter(body)
        if feed := self.feeds_by_tag.get(tag):
            delivery = Delivery(
                self.shell.link, feed, feed.membership, letter.queue, letter.attempt
            )
            delivery.pattern, delivery.group = letter.pattern, letter.group or ""
            delivery.reason = letter.reason
            feed.deliver(delivery, letter.number, [letter.payload])

    def _ended(self, tag: int) -> None:
        self.outboxes.callee_left(tag)
        if feed := self.feeds_by_tag.get(tag):
            feed.end(Refused, f"the group {feed.terms.group.decode()} was deleted")


def describe(error: OSError) -> str:
    """The system's own words, which asyncio replaces with its own."""
    if error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or str(error) or "timed out"
