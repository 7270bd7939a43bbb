"""The client's state machine. It has no socket, no thread and no clock.

A shell does the I/O that the session asks for, and tells it what happened:

- Before anything else, it calls `channel.set_time`.
- When `start_dial` gives an endpoint, it connects, and calls `connected` or `lost`.
- It writes `channel.outgoing`, and then half-closes the socket if `take_eof` says so.
- It passes what it reads to `receive`, and calls `tick` after each `tick_interval`.
- When either of those raises, or the socket ends, it closes the socket and calls `lost`.
"""

import logging
import math
import os
from collections.abc import Callable
from typing import Any

from router.client.channel import Channel
from router.client.consuming.consumers import Consumers
from router.client.dialer import Dialer
from router.client.errors import Closed, ConnectionLost, Refused, RouterError, Unreachable
from router.client.handshake import Handshake
from router.client.inbox import Inbox
from router.client.options import Options
from router.client.pending import Pending
from router.client.sending.requests import PendingRequests
from router.client.sending.send_queues import SendQueues
from router.client.shell import LOG, Shell
from router.wire import frames
from router.wire.errors import Malformed
from router.wire.frames import Reason
from router.wire.ids import RouterId
from router.wire.limits import MAX_SERVER_BODY
from router.wire.tcp import Endpoint
from router.wire.units import plural

TICK = 0.1
BRIEF_CLOSE = 0.5  # how long a close may take when no Ack depends on it

# A client that was never closed may have been left by a crash, so its current job is blamed.
ABANDONED = Exception("the client was never closed")

# What a frame's content can do to the code that reads it.
_UNREADABLE = Malformed, ValueError, TypeError, LookupError, AttributeError, RecursionError


class Session:
    def __init__(self, options: Options, shell: Shell) -> None:
        self.options, self.shell = options, shell
        self.channel = channel = Channel(options.timeout)
        self.sends = SendQueues(channel, shell.soon)
        self.requests = PendingRequests(channel, self.sends)
        self.inbox: Inbox[Any] = Inbox(channel, shell.driver, shell.message)
        self.consumers = Consumers(channel, shell.driver)
        self.id = RouterId(0, 0)
        self.first_connection: Pending[None] = Pending()
        self.closing = False
        self.closed: Pending[None] = Pending()
        self._dialer = Dialer(options.endpoint)
        self._handshake: Handshake | None = None  # of the socket that is open, if any
        self._incoming = b""
        self._was_connected = False
        self._close_wanted: list[BaseException | None] = []
        self._close_by = math.inf
        self._eof_due = False
        handlers: dict[frames.Layout, Callable[..., None]] = {
            frames.ANSWER: channel.answered,
            frames.ROOM: self.sends.room,
            frames.RETURN: self.requests.replied,
            frames.ENDED: self._ended,
            frames.DELIVER: self.inbox.deliver,
            frames.CALL: self.inbox.call,
            frames.JOBS: self.consumers.jobs,
            frames.DEAD_LETTER: self.consumers.dead_letter,
            frames.REGISTER: self._register,
            frames.PROTOCOL_ERROR: self._protocol_error,
        }
        self._handlers = {layout.type: (layout, handler) for layout, handler in handlers.items()}

    def start_dial(self) -> Endpoint | None:
        """Where the shell is to connect now, if anywhere."""
        return None if self.closing else self._dialer.start(self.channel.now)

    def connected(self) -> bool:
        """A socket is open. Return whether it is still wanted."""
        if not self.closing:
            self._incoming = b""
            self._handshake = Handshake(
                self.options,
                self._dialer.endpoint,
                self.channel,
                self.inbox.first_credit,
                self._go_online,
            )
        return not self.closing

    def receive(self, data: bytes) -> None:
        data = self._incoming + data
        if self._handshake and not self._handshake.registered:
            self._handshake.check_greeting(data)
        view, at = memoryview(data), 0
        try:
            while len(data) - at >= 5:
                (length,) = frames.LENGTH.unpack_from(data, at)
                if not 0 < length <= MAX_SERVER_BODY:
                    raise Malformed(f"a frame declares {length:,} bytes")
                if at + 4 + length > len(data):
                    break
                layout, handler = self._handlers[data[at + 4]]
                handler(*layout.unpack(view[at + 4 : at + 4 + length]))
                at += 4 + length
        except _UNREADABLE as error:
            why = f"{self._dialer.endpoint} sent a malformed frame ({error})"
            raise ConnectionLost(why) from error
        self._incoming = data[at:]

    def tick(self) -> None:
        channel = self.channel
        if self._close_wanted:
            self.close(self._close_wanted[0])
        if not channel.epoch:
            self._give_up_waiting(channel.now)
        for part in (channel, self.sends, self.requests, self.inbox, self.consumers):
            part.tick()
        if self._handshake:
            self._handshake.tick()
            if channel.now >= self._close_by or channel.is_overdue():
                raise self._silence(self._handshake)

    def tick_interval(self) -> float:
        """Short enough that jobs are held, and the next dial is made, in time."""
        interval = min(TICK, self.consumers.shortest_retry_timeout() / 8)
        if self._dialer.in_use or self.closing:
            return interval
        return max(0.0, min(interval, self._dialer.due_at - self.channel.now))

    def lost(self, cause: RouterError | OSError | None) -> None:
        """The connection has ended or could not be made. None is the end of its stream."""
        error = cause if isinstance(cause, RouterError) else self._explain(cause)
        was_online = bool(self.channel.epoch)
        is_news = was_online or str(error) != str(self.channel.failure)
        if is_news and self._was_connected and not self.closing:
            self.shell.log(logging.WARNING, f"{error}; reconnecting")
        self._handshake = None
        self._dialer.ended()
        self.channel.go_offline(error)
        if was_online:
            self.sends.lost()
            self.requests.lost()
        self.consumers.lost()
        if not self.first_connection.done:
            self.first_connection.fail(error)
        if self.closing:
            self._give_up_waiting(math.inf)
            self.closed.succeed(None)

    def close(self, error: BaseException | None) -> Pending[None]:
        """Send the last Acks, leave every subscription, and end the stream.

        It is done when the server ends its side too, since it has then read everything.
        """
        if not self.closing:
            is_hurried = error is not None and not isinstance(error, Exception)  # Ctrl-C, say
            timeout = BRIEF_CLOSE if is_hurried or not self.consumers else self.options.dial_timeout
            self.closing = self._eof_due = True
            self._close_by = self.channel.now + timeout
            self.consumers.close(error)
            self.inbox.close()
            if not self._handshake:
                self.lost(None)
        return self.closed

    def close_soon(self, error: BaseException | None) -> None:
        """Close at the next tick. This alone is safe in a signal handler or a finalizer."""
        self._close_wanted.append(error)

    def take_eof(self) -> bool:
        """Whether the shell is to half-close the socket now. It is True once."""
        if self._eof_due and not self.channel.outgoing:
            self._eof_due = False
            self.channel.seal()
            return True
        return False

    def log_dropped(self) -> None:
        """After a close, and outside any step, since a log handler may itself use the client."""
        if count := self.inbox.discard():
            LOG.warning("closed with %s not taken; dropped", plural(count, "direct message"))

    def leave_to_parent(self) -> None:
        """In a forked child, make this copy inert."""
        self.channel.seal()
        for consumer in self.consumers:
            consumer.end(Closed, "this subscription belongs to the parent process")

    def check_open(self) -> None:
        if self.closing:
            raise Closed("the client is closed")

    def _go_online(self) -> None:
        self._was_connected = True
        self._dialer.succeeded()
        self.channel.go_online()
        self.consumers.resubscribe()  # first, so that what was queued for them finds them
        self.channel.send_queued()
        self.sends.resume()
        if self.first_connection.done:
            where = self._dialer.endpoint
            self.shell.log(logging.INFO, f"connected to {where} again, as {self.id}")
        else:
            self.first_connection.succeed(None)

    def _give_up_waiting(self, until: float) -> None:
        self.requests.expire(until)
        self.sends.expire(until)
        self.channel.expire_queued(until)

    def _silence(self, handshake: Handshake) -> ConnectionLost:
        where, timeout = self._dialer.endpoint, self.options.timeout
        if self.closing:
            return ConnectionLost("the client was closed")
        if handshake.registered:
            return ConnectionLost(f"{where} did not answer within {timeout:g} s")
        return Unreachable(
            f"{where} sent no greeting within {timeout:g} s: it is not a Slot Router "
            "(perhaps an HTTP server, such as the status page), or it is frozen"
        )

    def _explain(self, cause: OSError | None) -> RouterError:
        where = self._dialer.endpoint
        why = "it closed the connection" if cause is None else describe(cause)
        if self.closing:
            return ConnectionLost("the client was closed")
        if self.channel.epoch:
            return ConnectionLost(f"lost the server at {where} ({why})")
        return Unreachable(f"no server answers at {where} ({why}); start one with `slot-router`")

    def _register(self, id: bytes) -> None:
        assert self._handshake is not None
        self._handshake.register()
        self.id = RouterId.unpack(id)

    def _protocol_error(self, reason: int) -> None:
        where = self._dialer.endpoint
        if reason == Reason.NO_SLOT:
            raise Refused(f"{where} has no free slot; --slots sets how many it has")
        raise ConnectionLost(f"{where} ended the connection with protocol error {reason}")

    def _ended(self, tag: int) -> None:
        self.requests.callee_left(tag)
        self.consumers.group_deleted(tag)


def describe(error: OSError) -> str:
    """The system's own words, which asyncio replaces with its own."""
    if error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or str(error) or "timed out"
