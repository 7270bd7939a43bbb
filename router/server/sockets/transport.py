"""Moving bytes between a socket and the core: a greenlet per connection, in blocking style."""

import select
import socket
import struct
from contextlib import closing, suppress
from time import monotonic

import gevent
from gevent import monkey
from gevent.event import Event
from gevent.hub import Waiter
from gevent.socket import wait_write

from router.core.broker import CLOSE, PAUSE, READ, Step
from router.core.connections.connection import Connection
from router.core.counters import Cause
from router.server.sockets.flusher import Flusher
from router.server.sockets.tls_stream import Stream, TlsStream

CLOSE_DEADLINE = 10.0  # a closing connection that takes no bytes for this long may lose its slot
AUTH_TIMEOUT = 5.0

_poll = monkey.get_original("select", "poll")


class Transport:
    """One connection and its socket."""

    __slots__ = (
        "_connection",
        "_evictable",
        "_flusher",
        "_is_tls",
        "_output",
        "_socket",
        "_stream",
        "_waiter",
        "_writable",
    )

    def __init__(
        self,
        flusher: Flusher,
        evictable: "dict[Transport, None]",
        connection: Connection,
        stream: Stream,
    ) -> None:
        """It puts itself in `evictable` for as long as it is past the close deadline."""
        self._flusher, self._evictable = flusher, evictable
        self._connection, self._output, self._stream = connection, connection.output, stream
        self._is_tls = isinstance(stream, TlsStream)
        self._socket = sock = stream.raw if isinstance(stream, TlsStream) else stream
        self._writable = gevent.get_hub().loop.io(sock.fileno(), 2)  # runs only while more waits
        flusher.add(self._output, self._write)

    def serve(self) -> None:
        """Serve the connection to its end, and free its slot. The socket is left open."""
        flusher, connection = self._flusher, self._connection
        auth_timer = gevent.get_hub().loop.timer(AUTH_TIMEOUT)
        if not connection.authenticated:
            auth_timer.start(self._check_token)
        cause, detail = Cause.SHUTDOWN, ""  # unless it ends by itself
        try:
            self._route()
            while self._output.waiting:
                self._wait_for_room()
            cause = Cause.CLOSED
        except OSError as error:
            cause, detail = Cause.IO_ERROR, error.strerror or ""
        finally:
            auth_timer.close()
            self._writable.close()
            self._evictable.pop(self, None)
            flusher.broker.close(connection, cause, detail)
            flusher.remove(self._output)
            flusher.flush()

    def evict(self) -> None:
        """Free the slot now, for a new client."""
        del self._evictable[self]
        why = f"it took no bytes for {CLOSE_DEADLINE:g} s while closing, and its slot was needed"
        self._abort(Cause.CLOSE_DEADLINE, why)

    def vanished(self, why: str) -> None:
        """End it without trying to deliver any more."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._abort(Cause.VANISHED, why)
        self._flusher.flush()

    def _route(self) -> None:
        with closing(gevent.get_hub().loop.io(self._socket.fileno(), 1)) as readable:
            # Every branch soon waits on the hub, so a client that never pauses holds nobody up.
            step = self._advance()
            while step is not CLOSE:
                if step is READ and not self._has_input():
                    self._flusher.flush()
                    self._waiter: Waiter[Step] = Waiter()
                    readable.start(self._on_readable)
                    step = self._waiter.get()
                    readable.stop()
                    continue
                if step is PAUSE:
                    self._wait_for_store()
                elif step is not READ and self._output.answers_full():
                    self._wait_for_room()
                else:
                    _wait_a_turn()
                if step is READ:
                    self._read()
                step = self._advance()

    def _advance(self) -> Step:
        self._flusher.broker.scheduler.set_time(monotonic())
        return self._flusher.advance(self._connection)

    def _on_readable(self) -> None:
        """This and the next run in the hub."""
        try:
            self._read()
        except OSError as error:
            self._waiter.throw(error)
        else:
            self._flusher.at_end_of_turn.append(self._handle_input)

    def _handle_input(self) -> None:
        """It wakes the greenlet only if there is more to do than to read."""
        step = self._flusher.advance(self._connection)
        if step is not READ or (self._is_tls and self._has_input()):
            self._waiter.switch(step)

    def _read(self) -> None:
        connection = self._connection
        if not connection.cause:  # ended from outside, its buffer may be another's by now
            try:  # noqa: SIM105  # `suppress` would slow every read
                connection.received(self._stream.recv_into(connection.receive_buffer()))
            except BlockingIOError:
                pass

    def _has_input(self) -> bool:
        """Which the socket would not announce."""
        return isinstance(self._stream, TlsStream) and self._stream.has_input

    def _write(self) -> None:
        """Write until all is written or the socket is full."""
        output, send = self._output, self._stream.send
        if output.closed:  # by the core
            self._wake(socket.SHUT_RDWR)
            return
        try:
            while data := output.next_bytes():
                try:
                    count = send(data)
                except BlockingIOError:
                    count = 0
                if not output.sent(count):
                    break
                if output.stalled or output.is_between_parts():
                    self._writable.start(self._on_writable)
                    break
        except OSError as error:
            self._abort(Cause.IO_ERROR, error.strerror or "")

    def _wait_for_room(self) -> None:
        """Wait until the socket takes more, or for the close deadline.

        TCP reopens a reader's window in large steps, so one that reads slowly looks like one that
        has stopped, for minutes. That is why the deadline ends nothing by itself.
        """
        written, overdue = self._output.bytes_out, False
        try:
            wait_write(self._socket.fileno(), CLOSE_DEADLINE)
        except TimeoutError:
            overdue = bool(self._connection.cause) or self._half_closed()
        self._on_writable()
        if overdue and self._output.waiting and self._output.bytes_out == written:
            self._evictable[self] = None
        else:
            self._evictable.pop(self, None)

    def _wait_for_store(self) -> None:
        """Wait for an answer that is owed, unless the flush after the pass has just given it."""
        if self._connection.answers_owed:
            answered = Event()
            self._connection.call_on_answer(answered.set)
            answered.wait()

    def _half_closed(self) -> bool:
        """Whether the end of the stream has arrived, behind input that we have left unread."""
        poll = _poll()
        poll.register(self._socket, getattr(select, "POLLRDHUP", select.POLLHUP))
        return bool(poll.poll(0))

    def _on_writable(self) -> None:
        self._writable.stop()
        self._write()
        self._flusher.flush()

    def _check_token(self) -> None:
        if not self._connection.authenticated:
            self._flusher.broker.auth_timeout(self._connection)
            self._flusher.flush()
            self._wake(socket.SHUT_RD)

    def _abort(self, cause: Cause, detail: str) -> None:
        self._flusher.broker.close(self._connection, cause, detail)
        self._wake(socket.SHUT_RDWR)

    def _wake(self, how: int) -> None:
        """Make the socket ready, so that its greenlet sees that the connection has ended."""
        with suppress(OSError):
            self._socket.shutdown(how)


def _wait_a_turn() -> None:
    hub = gevent.get_hub()
    with closing(hub.loop.timer(0)) as next_turn:
        hub.wait(next_turn)
