"""The blocking shell's socket and thread.

A thread that waits reads the socket itself, which saves waking another thread for each answer.
If several wait, one reads for all. The background thread reads only when nobody else does; it
keeps time, and reconnects.
"""

import _thread
import atexit
import math
import os
import select
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Concatenate, ParamSpec, TypeVar

from router.client.errors import Closed, ConnectionLost, RouterError
from router.client.options import Options
from router.client.pending import Pending
from router.client.session import ABANDONED, LOG, Session, Shell
from router.wire import tcp

T = TypeVar("T")
P = ParamSpec("P")

SLICE = 0.05  # no wait is longer, so a flag that a signal handler has set is soon seen
STALE = 0.005  # after this long without a read, look for a lost connection before sending
READ_BYTES = 128 * 1024

_links: "weakref.WeakSet[Link]" = weakref.WeakSet()


class Link:
    def __init__(self, options: Options, shell: Callable[["Link"], Shell]) -> None:
        self.dropped = False  # the client object is gone, so the thread should close
        self._close_wanted = False
        self._shell = shell(self)
        self._reset(options)
        try:
            self._dial()
            self.wait(self.session.first_connection.if_done).result()
        except BaseException:
            self.settle(self._disconnect, None)
            raise
        _links.add(self)
        self._start_thread()

    def _reset(self, options: Options) -> None:
        self.session = Session(options, self._shell)
        self._lock = threading.RLock()
        self._stepping = False
        self._changed = threading.Condition(self._lock)
        self._nudge = threading.Event()
        self._socket: socket.socket | None = None
        self._reader: int | None = None  # the thread that waits on the socket
        self._read_at = self._ticked_at = 0.0
        self._forked = False

    def do(self, action: Callable[Concatenate[Session, P], T], *a: P.args, **k: P.kwargs) -> T:
        """Act on the session, and send what results."""

        def act() -> T:
            if session.closing:
                raise Closed("the client is closed")
            if session.exchange.now - self._read_at > STALE and not self._reader:
                self._read()
            return action(session, *a, **k)

        session = self.connected_session()
        return self.settle(act)

    def settle(self, action: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """As `do`, for what needs no connection. Every change to the session goes through here."""
        with self._lock:
            if self._stepping:
                raise RuntimeError("a signal handler may call only stop() and close()")
            try:
                self._stepping = True
                self.session.exchange.now = time.monotonic()
                result = action(*args, **kwargs)
                self._write()
                return result
            except (RouterError, ValueError, TypeError):
                raise  # a call was refused before it changed anything
            except BaseException:
                # Ctrl-C, say. We cannot know how far the step got, so the stream is not trusted.
                self._disconnect(ConnectionLost("the client was interrupted"))
                raise
            finally:
                self._stepping = False

    def run(
        self, call: Callable[Concatenate[Session, P], Pending[T]], *a: P.args, **k: P.kwargs
    ) -> T:
        return self.finish(self.do(call, *a, **k))

    def finish(self, pending: Pending[T]) -> T:
        try:
            self.wait(pending.if_done)
        except BaseException:
            self.settle(pending.abandon)
            raise
        return pending.result()

    def wait(self, attempt: Callable[[], T | None], timeout: float = math.inf) -> T:
        """Read until `attempt`, which runs under the lock, gives something."""
        deadline, me, looked = time.monotonic() + timeout, threading.get_ident(), False
        reading: socket.socket | None = None
        try:
            while True:
                with self._lock:
                    value, reading = self.settle(self._look, reading, attempt), None
                    now = self.session.exchange.now
                    if value is not None:
                        return value
                    if now >= deadline and looked:
                        raise TimeoutError(f"no message came within {timeout:g} s")
                    looked, pause = True, max(0.0, min(SLICE, deadline - now))
                    unsent = bool(self.session.exchange.outgoing)
                    # A signal handler may close the socket at any point here, or be this very call.
                    descriptor = sock.fileno() if (sock := self._socket) else -1
                    if descriptor < 0 or self._reader not in (None, me):
                        self._changed.wait(min(pause, 0.002) if unsent else pause)
                        continue
                    reading, self._reader = sock, me
                    poll = select.poll()
                    poll.register(descriptor, select.POLLIN | select.POLLOUT * unsent)
                poll.poll(pause * 1000)
        finally:
            if reading and self._reader == me:
                with self._lock:
                    self._stop_reading(reading)

    def close(self, error: BaseException | None = None) -> None:
        """Say goodbye, and wait for the server to end the stream: then it has read everything."""
        with self._lock:
            if self._stepping:  # in a signal handler: leave it to the thread
                self._close_wanted = True
                return
            patience = self.settle(self.session.close, error)
        try:
            with suppress(TimeoutError, OSError):
                self.wait(self._all_written, patience)
                if sock := self._socket:
                    sock.shutdown(socket.SHUT_WR)
                self.wait(lambda: None if self._socket else True, patience)
        finally:
            self.settle(self._disconnect, None)

    def leave_parent(self) -> None:
        """In a forked child: forget the parent's connection, without touching it."""
        if self._socket:
            self._socket.close()
        old = self.session
        for feed in old.feeds:
            feed.end(Closed, "this subscription belongs to the parent process")
        old.exchange.epoch = None
        # The parent holds the name.
        self._reset(old.options if old.options.shared else replace(old.options, name=b""))
        self.session.inbox.dormant = old.options.shared  # a replica only once it takes messages
        self.session.closing = old.closing
        self._forked = not old.closing

    def connected_session(self) -> Session:
        """The session, which in a forked child connects at its first use."""
        if self._forked:
            self._connect_in_child()
        return self.session

    def _connect_in_child(self) -> None:
        with self._lock:
            first, self._forked = self._forked, False
        if first:
            self._start_thread()
        self.wait(self.session.first_connection.if_done)

    def _start_thread(self) -> None:
        # Under gevent, a `threading.Thread` that ends in a forked child prints a traceback.
        _thread.start_new_thread(self._keep, (self.session,))

    def _keep(self, session: Session) -> None:
        # Under gevent this is a greenlet, which lives on in a forked child and must end there.
        dial_at = 0.0
        while session is self.session and not session.closing:
            if self.dropped or self._close_wanted:
                return self.close(None if self._close_wanted else ABANDONED)
            if not self._socket and time.monotonic() >= dial_at:
                self._dial()
                dial_at = time.monotonic() + session.backoff()
            self.settle(self._catch_up)
            if not self._socket:
                self._nudge.wait(min(dial_at - time.monotonic(), session.tick_interval()))
            elif session.exchange.epoch:
                self._nudge.wait(session.tick_interval())
            else:
                with suppress(TimeoutError):
                    self.wait(self._greeting_is_over, SLICE)
        return None

    def _dial(self) -> None:
        options = self.session.options
        try:
            sock = socket.create_connection(options.endpoint, options.patience)
            tcp.tune(sock)
            sock.setblocking(False)
        except OSError as error:
            return self.settle(self._disconnect, error)
        with self._lock:
            if self.session.closing:
                return sock.close()
            self._socket = sock
            self.session.exchange.now = time.monotonic()
            self.session.connected()
            return self._changed.notify_all()

    # All that follows runs under the lock.

    def _look(self, readable: socket.socket | None, attempt: Callable[[], T]) -> T:
        if readable:
            self._read()
            self._stop_reading(readable)
        if self.session.exchange.now - self._ticked_at >= SLICE:
            self._tick()
        return attempt()

    def _catch_up(self) -> None:
        self._nudge.clear()
        while not self._reader and self._read() == READ_BYTES:
            pass
        self._tick()

    def _read(self) -> int:
        if not self._socket:
            return 0
        self._read_at = self.session.exchange.now
        try:
            if data := self._socket.recv(READ_BYTES):
                self.session.receive(data)
                self._changed.notify_all()
            else:
                self._disconnect(None)
            return len(data)
        except (RouterError, OSError) as error:
            self._failed(error)
            return 0

    def _write(self) -> None:
        outgoing = self.session.exchange.outgoing
        if outgoing and self._socket:
            try:
                del outgoing[: self._socket.send(outgoing)]
            except OSError as error:
                self._failed(error)

    def _failed(self, error: RouterError | OSError) -> None:
        if isinstance(error, OSError) and not error.errno:
            raise error  # a signal handler's TimeoutError
        if not isinstance(error, BlockingIOError):
            self._disconnect(error)

    def _tick(self) -> None:
        self._ticked_at = self.session.exchange.now
        try:
            self.session.tick()
        except RouterError as error:
            self._disconnect(error)

    def _greeting_is_over(self) -> bool | None:
        return bool(self.session.exchange.epoch or not self._socket) or None

    def _all_written(self) -> bool | None:
        return not (self._socket and self.session.exchange.outgoing) or None

    def _stop_reading(self, sock: socket.socket) -> None:
        self._reader = None
        if sock is not self._socket:
            sock.close()
        self._changed.notify_all()

    def _disconnect(self, cause: RouterError | OSError | None) -> None:
        sock, self._socket = self._socket, None
        if sock:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            if not self._reader:  # or else the reader closes it, once it has woken
                sock.close()
        self.session.lost(cause)
        self._nudge.set()
        self._changed.notify_all()


def log_later(level: int, line: str) -> None:
    """Log from a thread of its own, since a log handler may itself use the client."""
    with suppress(RuntimeError):  # the interpreter is ending
        _thread.start_new_thread(LOG.log, (level, line))


@atexit.register
def _close_all() -> None:
    for link in list(_links):
        link.close(getattr(sys, "last_value", None))


def _after_fork() -> None:
    for link in list(_links):
        link.leave_parent()


os.register_at_fork(after_in_child=_after_fork)
