"""The client's state machine. It has no socket, no thread and no clock.

A shell does the I/O that the session asks for, and tells it what happened:

- Before anything else, it sets `channel.now`.
- For each of `start_dials`, side by side, it opens a socket and reads its first bytes, or calls
  `dial_failed`.
- If `accepts` wants that socket, it ends the one it has, calls `connected`, and uses the new one.
- It writes `channel.outgoing`, and then half-closes the socket if `take_eof` says so.
- It passes what it reads to `receive`, and calls `tick` after each `tick_interval`.
- When either of those raises, or the socket ends, it stops using the socket and calls `lost`.
- It closes that socket at once, unless `must_keep_open`: then only when it is online again.
"""

import logging
import math
import operator
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from router.client.connection.channel import Callbacks, Channel, Question, ServerInfo, Waits
from router.client.connection.dialer import Dial, Dialer, describe
from router.client.connection.handshake import REGISTER_HEAD, Greeting
from router.client.connection.heartbeat import GIVE_UP, Heartbeat
from router.client.connection.options import Options
from router.client.consuming.consumers import Consumers
from router.client.consuming.inbox import BaseMessage, Inbox
from router.client.consuming.jobs import BaseDeadLetter, BaseJob
from router.client.errors import Closed, ConnectionLost, Mismatch, Refused, RouterError, Unreachable
from router.client.pending import Pending
from router.client.sending.requests import Requests
from router.client.sending.send_queues import SendQueues
from router.net.tcp import Endpoint
from router.units import plural
from router.wire import frames
from router.wire.errors import Malformed
from router.wire.frames import Assembly, Reason
from router.wire.ids import RouterId
from router.wire.limits import MAX_LARGE_PAYLOAD, MAX_OVERHEAD, MAX_SERVER_BODY

LOG = logging.getLogger("router.client")

TICK = 0.1
STAY_SECONDS = 3.0  # for a server to restart, before one with another store is used
BRIEF_CLOSE = 0.5  # how long a close may take when no Ack depends on it

# A client that was never closed may have been left by a crash, so its current job is blamed.
ABANDONED = Exception("the client was never closed")

# What a frame's content can do to the code that reads it.
_UNREADABLE = Malformed, ValueError, TypeError, LookupError, AttributeError, RecursionError


class Shell(NamedTuple):
    """The classes that a shell wants its messages in, and the driver that they act through.

    Every driver has `clock()`, `own_session()` and `step(action, *args)`, which runs an action on
    the session and sends what results. Its `start` does the same for a new call, if one may begin.
    """

    driver: Any
    message: type[BaseMessage] = BaseMessage
    job: type[BaseJob] = BaseJob
    dead_letter: type[BaseDeadLetter] = BaseDeadLetter
    log: Callable[[int, str], None] = LOG.log
    # Runs a step once the callers that are ready to run have done so. Only asyncio can know that.
    soon: Callable[[Callable[[], None]], object] = operator.call


class Session:
    def __init__(self, options: Options, shell: Shell) -> None:
        self.options, self.shell = options, shell
        self.channel = channel = Channel(options.timeout)
        self.sends = SendQueues(channel, shell.soon)
        self.requests = Requests(channel, self.sends)
        self.waits = Waits(channel)
        self.inbox: Inbox[Any] = Inbox(channel, shell.driver, shell.message)
        self.consumers = Consumers(channel, shell.driver)
        self.id = RouterId(0, 0)
        self.first_connection: Pending[None] = Pending()
        self.closing = False
        self.closed: Pending[None] = Pending()
        self._dialer = Dialer(options.endpoints, options.dial_timeout, options.tls)
        self._dial = Dial(options.endpoints[0], 0)  # that made the latest socket
        self._began_at: float | None = None  # to dial
        self._client_id = os.urandom(16)  # whoever knows it can take this client's place
        self._heartbeat = Heartbeat(channel, len(options.endpoints) > 1)
        self._stays_until = 0.0  # with the store that it had, even if another server answers
        self._handshake: Greeting | None = None  # of the socket that is open, if any
        self._incoming = b""
        self._assembly: Assembly | None = None
        self._is_logged = options.lazy  # whether the log is to hear of connections coming and going
        self._close_wanted: list[BaseException | None] = []
        self._stop_wanted = False
        self._resigned_on: object = None  # the epoch
        self._close_by = math.inf
        self._eof_due = False
        handlers: dict[frames.Layout, Callable[..., None]] = {
            frames.ANSWER: channel.answered,
            frames.ROOM: self.sends.room,
            frames.RETURN: self.requests.replied,
            frames.ENDED: self._ended,
            frames.FAILED: self.requests.callee_failed,
            frames.ABANDONED: self.inbox.abandoned,
            frames.DELIVER: self.inbox.deliver,
            frames.CALL: self.inbox.call,
            frames.DELIVER_WITH: partial(self.inbox.deliver, has_headers=True),
            frames.CALL_WITH: partial(self.inbox.call, has_headers=True),
            frames.RETURN_WITH: partial(self.requests.replied, has_headers=True),
            frames.JOBS: self.consumers.jobs,
            frames.NAMED_JOBS: self.consumers.named_jobs,
            frames.DEAD_LETTER: self.consumers.dead_letter,
            frames.LARGE: self._large,
            frames.PART: self._part,
            frames.LOST: self.consumers.jobs_lost,
            frames.STOP: self.consumers.stop_job,
            frames.REGISTER: self._register,
            frames.PROTOCOL_ERROR: self._protocol_error,
        }
        self._handlers = {layout.type: (layout, handler) for layout, handler in handlers.items()}

    @property
    def endpoint(self) -> Endpoint:
        """Where the connection is, or is being made."""
        return self._dial.endpoint

    def start_dials(self) -> list[Dial]:
        """Where the shell is to connect now."""
        channel = self.channel
        if self._began_at is None:
            self._began_at = channel.now
        if self._wants_connection():
            return self._dialer.start(channel.now, is_connected=bool(channel.epoch))
        if channel.epoch:
            self._dialer.rest()
        return []

    def dial_failed(self, dial: Dial, error: OSError | None) -> None:
        self._attempt_failed(dial, dial.explain(error))

    def accepts(self, dial: Dial, greeting: bytes) -> bool:
        """Whether to use a new socket. One that is open gives way only to a server with a slot."""
        is_better = greeting.startswith(REGISTER_HEAD) if self._handshake else bool(greeting)
        if is_better and self._wants_connection():
            return True
        self.dial_failed(dial, None)
        return False

    def must_keep_open(self, cause: RouterError | OSError | None) -> bool:
        """Whether the server may still have the connection that we are about to give up.

        If it saw that one end, it would hand our running jobs to other workers. When the next
        connection takes its place instead, it keeps them for us to reclaim.
        """
        return isinstance(cause, RouterError) and bool(self.channel.epoch) and not self.closing

    def replaced(self) -> ConnectionLost:
        """The cause to give `lost`, for a socket that gives way to a new one."""
        self._heartbeat.note_replaced()
        return ConnectionLost(f"the connection to {self.endpoint} fell silent")

    def connected(self, dial: Dial) -> None:
        self._dial, self._incoming, self._assembly = dial, b"", None
        self._heartbeat.await_hello()
        self._handshake = Greeting(
            self.options,
            self._client_id,
            self.endpoint,
            self.channel,
            self.inbox.first_credit,
            self._go_online,
        )

    def receive(self, data: bytes) -> None:
        self.channel.heard()
        data = self._incoming + data
        if self._handshake and not self._handshake.registered:
            self._handshake.check_greeting(data)
        view, at, end = memoryview(data), 0, len(data)
        try:
            while end - at >= 5:
                length, type = frames.START.unpack_from(data, at)
                if not 0 < length <= MAX_SERVER_BODY:
                    raise Malformed(f"a frame declares {length:,} bytes")
                if (stop := at + 4 + length) > end:
                    break
                layout, handler = self._handlers[type]
                handler(*layout.unpack(view[at + 4 : stop]))
                at = stop
        except _UNREADABLE as error:
            why = f"{self.endpoint} sent a malformed frame ({error})"
            raise ConnectionLost(why) from error
        self._incoming = data[at:]

    def tick(self) -> None:
        channel = self.channel
        if self._close_wanted:
            self.close(None)
        if self._stop_wanted and not self.closing:
            self._resign()
        if not channel.epoch:
            self._give_up_waiting(channel.now)
        for part in (channel, self.sends, self.requests, self.waits, self.inbox, self.consumers):
            part.tick()
        if self._handshake:
            self._handshake.tick()
        if channel.epoch and not self.closing:
            self._heartbeat.tick(self.consumers.shortest_retry_timeout())
        if channel.now >= self._close_by and not self.closed.done:
            raise ConnectionLost("the client was closed")
        if channel.is_overdue():
            raise ConnectionLost(f"{self.endpoint} did not answer within {channel.timeout:g} s")
        if self._heartbeat.unanswered_for() >= GIVE_UP:
            raise self.replaced()

    def tick_interval(self) -> float:
        """Short enough that jobs are held, and the next dial is made, in time."""
        interval = min(TICK, self.consumers.shortest_retry_timeout() / 8)
        if not self._wants_connection():
            return interval
        return max(0.0, min(interval, self._dialer.due_at - self.channel.now))

    def lost(self, cause: RouterError | OSError | None) -> None:
        """The connection has ended. None is the end of its stream."""
        error = cause if isinstance(cause, RouterError) else self._explain(cause)
        was_online, was_open = bool(self.channel.epoch), bool(self._handshake)
        self._handshake = None
        self._heartbeat.restart()
        if was_online:
            self._stays_until = self.channel.now + STAY_SECONDS
            self._tell_log(logging.WARNING, f"{error}; reconnecting")
            self.channel.go_offline(error)
            self.sends.lost()
            self.requests.lost()
            self.consumers.lost()
        elif was_open:
            self.channel.drop_connection()
            self._attempt_failed(self._dial, error)
        if self.closing and (not self.consumers.settlements or self.channel.now >= self._close_by):
            self._finish_closing()

    def interrupted(self, is_intact: bool) -> ConnectionLost:
        """A step was cut short, by Ctrl-C or a time limit. Return the cause to give `lost`.

        If that happened in the socket's own call, the session `is_intact` and only the stream is in
        doubt. Otherwise a publish may be half recorded, and could not be sent again safely.
        """
        error = ConnectionLost("the client was interrupted")
        if not is_intact:
            self.sends.fail_all(ConnectionLost(f"{error}; the outcome is unknown"))
        return error

    def close(self, error: BaseException | None) -> Pending[None]:
        """Send the last Acks, leave every subscription, and end the stream.

        It is done when the server ends its side too, since it has then read everything. If the
        connection is down, it goes on dialling for as long as Acks are unconfirmed.
        """
        if not self.closing:
            error = next(iter(self._close_wanted), error)
            self.closing = self._eof_due = True
            is_needed = bool(self.consumers or self.consumers.settlements)
            is_hurried = error is not None and not isinstance(error, Exception)  # Ctrl-C, say
            timeout = self.options.dial_timeout if is_needed and not is_hurried else BRIEF_CLOSE
            self._close_by = self.channel.now + timeout
            self.consumers.close(error)
            self.channel.close("the client is closed")
            self.sends.close()
            self.inbox.close()
            if not self._handshake:
                self.lost(None)
            elif not (self.channel.epoch or self.consumers.settlements):
                self._close_by = -math.inf
        return self.closed

    def close_now(self) -> None:
        """Stop waiting for a close. The shell then ends the socket."""
        self.close(None)
        self._close_by = -math.inf

    def close_soon(self, error: BaseException | None) -> None:
        """Close at the next tick. Unlike `close`, it is safe in a signal handler or a finalizer."""
        self._close_wanted.append(error)

    def stop_soon(self) -> None:
        """Take no more direct messages, from the next tick on. It is safe in a signal handler."""
        self._stop_wanted = True

    def sync(self) -> Pending[None]:
        """Done when the Acks so far are stored."""
        for consumer in self.consumers:
            consumer.session.send_acks()
        return Question(self.channel, lambda *_: None, frames.SYNC)

    def take_eof(self) -> bool:
        """Whether the shell is to half-close the socket now. It is True once."""
        if self._eof_due and self.channel.epoch and not self.channel.outgoing:
            self._eof_due = False
            self.channel.seal()
            return True
        return False

    def log_dropped(self) -> None:
        """After a close, and outside any step, since a log handler may itself use the client."""
        if count := self.inbox.discard():
            LOG.warning("closed with %s not taken; dropped", plural(count, "direct message"))
        if self.consumers.settlements.discard():
            LOG.warning(
                "closed before the server confirmed the last Acks; those jobs may run again"
            )

    def leave_to_parent(self) -> None:
        """In a forked child, make this copy inert."""
        why = "this belongs to the parent process, and cannot be used in a forked child"
        self.channel.seal()
        self.channel.close(why)
        self.inbox.close()
        for consumer in self.consumers:
            consumer.end(Closed, why)

    def _resign(self) -> None:
        channel = self.channel
        self._give_up_name()
        if channel.epoch and self._resigned_on is not channel.epoch:
            self._resigned_on, tag = channel.epoch, next(channel.tags)
            callbacks = Callbacks(lambda *_: self.inbox.note_drained())
            channel.ask_now(tag, frames.RESIGN.pack(tag), callbacks)
        elif not self._handshake:
            self.inbox.note_drained()

    def _give_up_name(self) -> None:
        """The next connection will not ask for it."""
        if self.options.name:
            self.options = replace(self.options, name=b"", shared=False)

    def _lose_name(self, refusal: Refused) -> None:
        """Tell the program, and go on without it, so that its jobs can still be reclaimed."""
        has_waiting_calls = bool(self.sends) or self.channel.has_queued()
        self._give_up_name()
        self.inbox.lose_name(refusal)
        self.channel.lost_name = refusal
        self._give_up_waiting(math.inf)
        if has_waiting_calls:
            self.channel.lost_name = None

    def _wants_connection(self) -> bool:
        if self._handshake:
            return self._heartbeat.is_overdue() and not self.closing
        return not (self.closed.done or self.first_connection.error)

    def _check_store(self, server: ServerInfo) -> None:
        """Jobs, Acks and receipts mean something only to the store that they came from."""
        if server.store == self.channel.server.store:
            return
        is_elsewhere = self.endpoint != self._dialer.endpoint
        has_ties = self.consumers.has_group() or self.consumers.settlements or self.sends
        if is_elsewhere and has_ties and self.channel.now < self._stays_until:
            raise Unreachable(f"{self.endpoint} has another store, and ours may be restarting")
        if self.consumers.settlements.discard():
            self._tell_log(logging.WARNING, "the store is another one, so the last Acks are lost")

    def _attempt_failed(self, dial: Dial, error: RouterError) -> None:
        has_connected = self.first_connection.done
        is_awaited = not (has_connected or self.options.lazy)
        failure = self._dialer.failed(dial, error, hurry=is_awaited or bool(self.sends))
        if has_connected and isinstance(error, Refused) and error.code == "name_taken":
            self._tell_log(logging.WARNING, f"{error}; going on without the name")
            return self._lose_name(error)
        if failure is None or self._handshake:
            return None
        if is_awaited and self._ends_first_try(failure):
            self.first_connection.fail(failure)
        elif str(failure) != str(self.channel.failure):
            if is_awaited and self.options.patience:
                self.shell.log(logging.WARNING, f"waiting for the server: {failure}")
            self._tell_log(logging.WARNING, f"{failure}; reconnecting")
        return self.channel.go_offline(failure)

    def _ends_first_try(self, failure: RouterError) -> bool:
        """Waiting cannot help after a refusal, but it can while a dial is still under way."""
        options = self.options
        limit = max(options.patience, options.dial_timeout * self._dialer.is_dialling)
        waited = self.channel.now - (self._began_at or 0)
        return isinstance(failure, Refused | Mismatch) or waited >= limit

    def _go_online(self, server: ServerInfo) -> None:
        self._check_store(server)
        self._dialer.accepted(self.endpoint, self.channel.now)
        is_same_store = server.store == self.channel.server.store
        if server.run != self.channel.server.run:
            self._heartbeat.note_new_server()
        self.channel.go_online(server)
        self._heartbeat.restart()
        self.consumers.resume(is_same_store)  # first, so that nothing holds up a Reclaim
        self.channel.send_queued()
        self.sends.resume()
        if self.closing:
            self._eof_due = True
        again = " again" if self.first_connection.done else ""
        self._tell_log(logging.INFO, f"connected to {self.endpoint}{again}, as {self.id}")
        self._is_logged = True
        self.first_connection.succeed(None)

    def _finish_closing(self) -> None:
        if not self.channel.failure:
            self.channel.go_offline(ConnectionLost("the client was closed"))
        self._give_up_waiting(math.inf)
        if not self.first_connection.done:
            self.first_connection.fail(Closed("the client is closed"))
        self.closed.succeed(None)

    def _give_up_waiting(self, until: float) -> None:
        self.requests.expire(until)
        self.sends.expire(until)
        self.waits.expire(until)
        self.channel.expire_queued(until)

    def _tell_log(self, level: int, line: str) -> None:
        if self._is_logged and not self.closing:
            self.shell.log(level, line)

    def _explain(self, cause: OSError | None) -> RouterError:
        if self.closing:
            return ConnectionLost("the client was closed")
        if self.channel.epoch:
            return ConnectionLost(f"lost the server at {self.endpoint} ({describe(cause)})")
        return self._dial.explain(cause)

    def _large(self, _: int, size: int, start: memoryview) -> None:
        """It takes the place of one that is unfinished. One of size 0 does no more than that."""
        if size > MAX_LARGE_PAYLOAD + MAX_OVERHEAD:
            raise Malformed(f"a large frame declares {size:,} bytes")
        self._assembly = Assembly(size) if size else None
        if size:
            self._part(start)

    def _part(self, data: memoryview) -> None:
        assembly = self._assembly
        if assembly is None:
            raise Malformed("a Part belongs to no large frame")
        if assembly.add(data):
            self._assembly = None
            layout, handler = self._handlers[assembly.body[0]]
            handler(*layout.unpack(assembly.body))

    def _register(self, id: bytes) -> None:
        assert self._handshake is not None
        self._handshake.register()
        self.id = RouterId.unpack(id)

    def _protocol_error(self, reason: int) -> None:
        where = self.endpoint
        if reason == Reason.NO_SLOT:
            raise Refused(f"{where} has no free slot; --slots sets how many it has", "no_slot")
        if reason == Reason.STANDBY:
            raise Unreachable(f"{where} is a standby, and takes no clients")
        raise ConnectionLost(f"{where} ended the connection with protocol error {reason}")

    def _ended(self, tag: int) -> None:
        self.requests.callee_left(tag)
        self.consumers.group_deleted(tag)
