"""The blocking shell's socket and thread.

A thread that waits reads the socket itself, which saves waking another thread for each answer.
If several wait, one reads for all, and wakes only those whose answers have come. The background
thread keeps time, starts a thread for each dial, and reads only when nobody else does.
"""

import _thread
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar, TypeVarTuple

from router.client.blocking import process
from router.client.blocking.sockets import Doorbell, Stream, open_socket, wait_for_socket
from router.client.connection.dialer import Dial
from router.client.connection.options import Options
from router.client.errors import RouterError
from router.client.pending import Pending, Signal
from router.client.session import ABANDONED, LOG, Session, Shell

T = TypeVar("T")
A = TypeVarTuple("A")
P = TypeVar("P", bound=Pending[Any])

SLICE = 0.05  # no wait is longer, so a flag that a signal handler has set is soon seen
STALE = 0.005  # after this long without a read, look for a lost connection before sending
READ_BYTES = 128 * 1024


class BlockingDriver:
    def __init__(self, options: Options, shell: Callable[["BlockingDriver"], Shell]) -> None:
        self.clock = time.monotonic
        self._shell = shell(self)
        self._reset(options)
        self._start_thread()
        if not options.lazy:
            self._wait_or_shut(self.session.first_connection)

    def _reset(self, options: Options) -> None:
        self.session = Session(options, self._shell)
        self.lock = threading.RLock()
        self._stepping = self._is_in_socket_call = False
        self._doorbell: Doorbell | None = None
        self._parked: dict[threading.Condition, None] = {}  # threads that wait while another reads
        self._to_wake: list[threading.Condition] = []
        self._wake_thread = threading.Event()
        self._socket: Stream | None = None
        self._given_up: Stream | None = None  # an earlier one, which the session wants kept open
        self._reader: int | None = None  # the thread that waits on the socket
        self._read_at = self._ticked_at = 0.0
        self._pid, self._has_thread = os.getpid(), False

    def step(self, action: Callable[[*A], T], *args: *A) -> T:
        """Run `action` under the lock, and send what results. Nothing else changes the session."""
        if self._pid != os.getpid():  # uWSGI forks without running Python's hooks
            self.leave_parent()
        with self.lock:
            return self._step(action, args)

    def start(self, action: Callable[[*A], T], *args: *A) -> T:
        """A step that begins a call on `own_session()`, unless the client is closed."""
        with self.lock:
            if not (self._reader or time.monotonic() - self._read_at < STALE):
                self._step(self._read, ())
            self.session.channel.check_ready()
            return self._step(action, args)

    def finish(self, pending: P) -> P:
        """Wait for what a step has just begun."""
        try:
            self.wait(pending, pending.if_done, math.inf, False)
        except BaseException:
            self.step(pending.abandon)
            raise
        return pending

    def wait_for_news(self, timeout: float) -> bool:
        news = self.own_session().consumers.news
        if self.step(self._read_news):
            return True
        deadline = time.monotonic() + timeout
        try:
            return bool(timeout and self.wait(news, self._take_news, timeout))
        except TimeoutError:
            if time.monotonic() < deadline:
                raise  # a signal handler's
            return False

    def fileno(self) -> int:
        self.own_session()
        return self.step(self._open_doorbell)

    def wait(
        self,
        signal: Signal,
        attempt: Callable[[], T | None],
        timeout: float = math.inf,
        steps: bool = True,
    ) -> T:
        """Read until `attempt`, which runs under the lock, gives something, as `signal` tells.

        Unless it `steps`, it has nothing to send.
        """
        channel, me, looked = self._session_here().channel, threading.get_ident(), False
        deadline = time.monotonic() + timeout
        reading: Stream | None = None
        try:
            while True:
                if self.session.channel is not channel:
                    channel.check_open()  # which raises, since a signal handler has forked
                with self.lock:
                    value = (
                        self._step(self._look, (reading, attempt)) if steps or looked else attempt()
                    )
                    reading = None
                    if value is not None:
                        return value
                    if (left := deadline - time.monotonic()) <= 0 and looked:
                        raise TimeoutError(f"no message came within {timeout:g} s")
                    looked, pause = True, SLICE if left > SLICE else max(0.0, left)
                    unsent = bool(channel.outgoing)
                    # A signal handler may close the socket at any point here, or be this very call.
                    descriptor = sock.fileno() if (sock := self._socket) else -1
                    if descriptor < 0 or (self._reader and self._reader != me):
                        self._park(signal, min(pause, 0.002) if unsent else pause)
                        continue
                    reading, self._reader = sock, me
                wait_for_socket(descriptor, unsent, pause)
        finally:
            if reading and self._reader == me:
                with self.lock:
                    self._stop_reading(reading)
            if self._parked and not self._reader:
                with self.lock:
                    for successor in islice(self._parked, 1):
                        successor.notify()

    def close(self, error: BaseException | None = None) -> None:
        session = self._session_here()
        with self.lock:
            if self._stepping:  # a signal handler has interrupted a step
                return session.close_soon(error)
            closed = self.step(session.close, error)
        self._wait_or_shut(closed)
        return session.log_dropped()

    def _wait_or_shut(self, pending: Pending[None]) -> None:
        try:
            self.wait(pending, pending.if_done).result()
        except BaseException:
            self.step(self.session.close_now)
            self.step(self._disconnect, None)
            raise

    def is_interrupting(self) -> bool:
        """Whether the caller is a signal handler that has interrupted a step."""
        self._session_here()
        with self.lock:
            return self._stepping

    def see_acks_through(self) -> None:
        if self._has_thread:
            self.finish(self.start(self.own_session().sync)).result()

    def drop(self) -> None:
        """The client object is gone."""
        self.session.close_soon(ABANDONED)

    def leave_parent(self) -> None:
        """In a forked child: forget the parent's connection, without touching it."""
        if self._socket:
            self._socket.close()
        self._close_leftovers()
        old, was_closed = self.session, self.session.closing
        old.leave_to_parent()
        name = old.options.name if old.options.shared else b""  # the parent keeps any other
        self._reset(replace(old.options, name=name, lazy=True))
        if name:  # the child gets no calls until it shows that it takes them
            self.session.inbox.stay_dormant()
        if was_closed:
            self.session.close(None)

    def own_session(self) -> Session:
        """The session, which in a forked child begins to connect at its first use."""
        if self._pid != os.getpid():
            self.leave_parent()
        if not self._has_thread:
            self._start_thread()
        return self.session

    def _session_here(self) -> Session:
        if self._pid != os.getpid():
            self.leave_parent()
        return self.session

    def _start_thread(self) -> None:
        with self.lock:
            is_first, self._has_thread = not self._has_thread, True
        if is_first:
            process.watch(self)
            # Under gevent, a `threading.Thread` that ends in a forked child prints a traceback.
            _thread.start_new_thread(self._keep, (self.session,))

    def _keep(self, session: Session) -> None:
        # Under gevent this is a greenlet, which lives on in a forked child and must end there.
        while session is self._session_here() and not session.closed.done:
            for dial in self.step(session.start_dials):
                self._start_dial(session, dial)
            pause = self.step(self._catch_up)
            if self._socket and not session.channel.epoch:
                with suppress(TimeoutError):
                    self.wait(session.first_connection, self._handshake_is_over, SLICE)
            else:
                self._wake_thread.wait(pause)
        if session is self.session:
            self.step(self._close_leftovers)
            session.log_dropped()

    def _start_dial(self, session: Session, dial: Dial) -> None:
        try:
            _thread.start_new_thread(self._dial, (session, dial))
        except RuntimeError:  # the interpreter is ending, and the last Acks must still be sent
            self._dial(session, dial)

    def _dial(self, session: Session, dial: Dial) -> None:
        try:
            self.step(self._adopt, session, dial, *open_socket(dial))
        except OSError as error:
            self.step(session.dial_failed, dial, error)
        self._wake_thread.set()

    # All that follows runs under the lock.

    def _open_doorbell(self) -> int:
        self.session.channel.check_open()
        self._doorbell = self._doorbell or Doorbell(self._socket)
        return self._doorbell.fileno()

    def _read_news(self) -> bool:
        if not self._reader:
            self._read()
        return bool(self._take_news())

    def _take_news(self) -> bool | None:
        self.session.channel.check_open()
        if self._doorbell:
            self._doorbell.answer()
        return self.session.consumers.news.take()

    def _close_leftovers(self) -> None:
        doorbell, self._doorbell = self._doorbell, None
        if doorbell:
            doorbell.close()
        self._keep_open(None)

    def _keep_open(self, sock: Stream | None) -> None:
        last, self._given_up = self._given_up, sock
        if last:
            last.close()

    def _step(self, action: Callable[..., T], args: tuple[Any, ...]) -> T:
        if self._stepping:
            raise RuntimeError("a signal handler may call only stop() and close()")
        session = self.session
        try:
            self._stepping = True
            session.channel.now = time.monotonic()
            result = action(*args)
            if session.channel.outgoing or session.closing:
                self._write()
            if self._doorbell and session.consumers.news.is_set:
                self._doorbell.ring()
            while self._to_wake:
                self._to_wake.pop().notify()
            return result
        except (RouterError, ValueError, TypeError):
            raise  # a call was refused before it changed anything
        except BaseException:
            is_intact, self._is_in_socket_call = self._is_in_socket_call, False
            self._disconnect(session.interrupted(is_intact))
            raise
        finally:
            self._stepping = False

    def _park(self, signal: Signal, seconds: float) -> None:
        woken, parked = threading.Condition(self.lock), self._parked
        wake = partial(self._to_wake.append, woken)
        try:
            parked[woken] = None
            signal.add_listener(wake)
            woken.wait(seconds)
        finally:
            parked.pop(woken, None)
            signal.remove_listener(wake)

    def _adopt(self, session: Session, dial: Dial, sock: Stream, greeting: bytes) -> None:
        self._read()  # the old socket may have come back to life, and its reader not yet woken
        if session is not self.session or not session.accepts(dial, greeting):
            return sock.close()
        if self._socket:
            self._disconnect(session.replaced())
        self._socket = sock
        if self._doorbell:
            self._doorbell.watch(sock)
        session.connected(dial)
        try:
            session.receive(greeting)
        except RouterError as error:
            self._disconnect(error)
        return self._to_wake.extend(self._parked)

    def _look(self, readable: Stream | None, attempt: Callable[[], T]) -> T:
        if readable:
            while self._read() == READ_BYTES:  # what is further on may cancel a call
                pass
            self._stop_reading(readable)
        if self.session.channel.now - self._ticked_at >= SLICE:
            self._tick()
        return attempt()

    def _catch_up(self) -> float:
        """Read and tick, and return how long the thread may then sleep."""
        self._wake_thread.clear()
        while not self._reader and self._read() > READ_BYTES // 2:  # TLS makes a full read less
            pass
        self._tick()
        return self.session.tick_interval()

    def _read(self) -> int:
        if not self._socket:
            return 0
        self._read_at = self.session.channel.now
        try:
            self._is_in_socket_call = True
            data = self._socket.recv(READ_BYTES)
            self._is_in_socket_call = False
            if data:
                self.session.receive(data)
            else:
                self._disconnect(None)
            return len(data)
        except (RouterError, OSError) as error:
            self._failed(error)
            return 0

    def _write(self) -> None:
        session, channel, sock = self.session, self.session.channel, self._socket
        try:
            while sock and channel.outgoing:
                self._is_in_socket_call = True
                count = sock.send(channel.outgoing)
                self._is_in_socket_call = False
                channel.written(count)
            if sock and session.closing and session.take_eof():
                sock.shutdown(socket.SHUT_WR)
        except OSError as error:
            self._failed(error)

    def _failed(self, error: RouterError | OSError) -> None:
        if not isinstance(error, RouterError) and not error.errno:
            raise error  # a signal handler's TimeoutError
        self._is_in_socket_call = False
        if not isinstance(error, BlockingIOError):
            self._disconnect(error)

    def _tick(self) -> None:
        self._ticked_at = self.session.channel.now
        if self.session.channel.epoch:
            self._keep_open(None)
        try:
            self.session.tick()
        except RouterError as error:
            self._disconnect(error)

    def _handshake_is_over(self) -> bool | None:
        return bool(self.session.channel.epoch or not self._socket) or None

    def _stop_reading(self, sock: Stream) -> None:
        self._reader = None
        if sock not in (self._socket, self._given_up):
            sock.close()

    def _disconnect(self, cause: RouterError | OSError | None) -> None:
        sock, self._socket = self._socket, None
        if self._doorbell:
            self._doorbell.watch(None)
        if sock and self.session.must_keep_open(cause):
            self._keep_open(sock)
        elif sock:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            if not self._reader:  # a thread that waits on it closes it, once it has woken
                sock.close()
        self.session.lost(cause)
        self._wake_thread.set()
        self._to_wake.extend(self._parked)


def log_later(level: int, line: str) -> None:
    """Log from a thread of its own, since a log handler may itself use the client."""
    with suppress(RuntimeError):  # the interpreter is ending
        _thread.start_new_thread(LOG.log, (level, line))
