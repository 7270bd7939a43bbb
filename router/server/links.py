"""Moving bytes between sockets and the core: a greenlet per connection, in blocking style."""

import select
import socket
import time
from contextlib import closing, suppress

import gevent
from gevent import monkey
from gevent.socket import wait_write

from router.core.broker import CLOSE, READ, Broker
from router.core.connection import Connection
from router.core.ledger import Cause
from router.core.output import Output

CLOSE_DEADLINE = 10.0  # a closing connection may go this long without reading
TOKEN_DEADLINE = 5.0

_poll = monkey.get_original("select", "poll")


class Switchboard:
    """Writes what the core has made dirty, whichever greenlet caused it."""

    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self.links: dict[Output, Link] = {}
        self._tasks, self._dirty = broker.agenda.tasks, broker.agenda.dirty
        self._next_turn = gevent.get_hub().loop.timer(0)
        self._behind = False  # deferred work is left over, and gets one pass a turn

    def flush(self) -> None:
        """Do a pass of deferred work, and write each touched socket once. It never yields."""
        if self._tasks and not self._behind:
            self.broker.dispatch(time.monotonic())
            self._behind = bool(self._tasks)
        dirty, links = self._dirty, self.links
        while dirty:
            # Newest first: a message leaves before the Accepted for its sender.
            output = dirty.popitem()[0]
            if not output.stalled:
                links[output].write()
        if self._tasks:
            self._next_turn.start(self._go_on)

    def close(self) -> None:
        self._next_turn.close()

    def _go_on(self) -> None:
        self._next_turn.stop()
        self._behind = False
        self.flush()


class Link:
    """One connection and its socket."""

    __slots__ = ("_board", "_connection", "_output", "_socket", "_writable")

    def __init__(self, board: Switchboard, connection: Connection, sock: socket.socket) -> None:
        self._board, self._connection, self._socket = board, connection, sock
        self._output = connection.output
        self._writable = gevent.get_hub().loop.io(sock.fileno(), 2)  # runs only while stalled
        board.links[self._output] = self

    def serve(self) -> None:
        """Serve the connection to its end, and free its slot. The socket is left open."""
        board, connection = self._board, self._connection
        hub = gevent.get_hub()
        token_deadline = hub.loop.timer(TOKEN_DEADLINE)
        if not connection.admitted:
            token_deadline.start(self._check_token)
        cause, detail = Cause.SHUTDOWN, ""  # unless it ends by itself
        try:
            self._route()
            while self._output.waiting:
                self._wait_for_room()
            cause = Cause.CLOSED
        except TimeoutError as error:
            keepalive_failed = error.errno is not None
            cause = Cause.IO_ERROR if keepalive_failed else Cause.CLOSE_DEADLINE
            detail = error.strerror or f"it read nothing for {CLOSE_DEADLINE:g} s while closing"
        except OSError as error:
            cause, detail = Cause.IO_ERROR, error.strerror or ""
        finally:
            token_deadline.close()
            self._writable.close()
            board.broker.close(connection, cause, detail)
            del board.links[self._output]
            board.flush()

    def write(self) -> None:
        """Write until all is written or the socket is full."""
        output, send = self._output, self._socket.send
        try:
            while data := output.send_buffer():
                try:
                    count = send(data)
                except BlockingIOError:
                    count = 0
                if not output.sent(count):
                    return
                if output.stalled:
                    self._writable.start(self._on_writable)
                    return
        except OSError as error:
            self._board.broker.close(self._connection, Cause.IO_ERROR, error.strerror or "")
            self._wake()

    def _route(self) -> None:
        connection, advance, flush = self._connection, self._board.broker.advance, self._board.flush
        receive, now, hub = self._socket.recv_into, time.monotonic, gevent.get_hub()
        readable = hub.loop.io(self._socket.fileno(), 1)
        try:
            while True:
                step = advance(connection, now())
                flush()
                # Each branch gives the other connections a turn: that is the fairness rule.
                if step is READ:
                    hub.wait(readable)
                    if connection.cause:
                        return  # ended from outside; its range may be someone else's by now
                    try:
                        connection.received(receive(connection.recv_buffer()))
                    except BlockingIOError:
                        continue
                elif step is CLOSE:
                    return
                elif self._output.answers_full():
                    self._wait_for_room()
                else:
                    with closing(hub.loop.timer(0)) as next_turn:
                        hub.wait(next_turn)
        finally:
            readable.close()

    def _wait_for_room(self) -> None:
        """Wait until the client has read something. Raise TimeoutError if it is overdue."""
        written = self._output.bytes_out
        overdue = False
        try:
            wait_write(self._socket.fileno(), CLOSE_DEADLINE)
        except TimeoutError:
            overdue = bool(self._connection.cause) or self._half_closed()
        self._on_writable()
        if overdue and self._output.waiting and self._output.bytes_out == written:
            raise TimeoutError

    def _half_closed(self) -> bool:
        """Whether the end of the stream has arrived, behind input that we have left unread."""
        poll = _poll()
        poll.register(self._socket, getattr(select, "POLLRDHUP", select.POLLHUP))
        return bool(poll.poll(0))

    def _on_writable(self) -> None:
        self._writable.stop()
        self.write()
        self._board.flush()

    def _check_token(self) -> None:
        if not self._connection.admitted:
            self._board.broker.expel(self._connection)
            self._board.flush()
            self._wake()

    def _wake(self) -> None:
        """Make the socket readable, so that its greenlet sees that the connection has ended."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)
