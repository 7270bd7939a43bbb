"""The blocking shell's sockets: opening one, TLS on it, and waiting for it."""

import errno
import select
import selectors
import socket
import time
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, TypeAlias

from router.client.connection.dialer import GREETING_BYTES, HANDSHAKE_BYTES, Dial, NoGreeting
from router.client.errors import TlsError
from router.net import tcp

if TYPE_CHECKING:
    from router.client.connection.tls import Cipher

WRITE_BYTES = 64 * 1024  # encrypted at a time


class TlsSocket:
    """In place of `ssl.SSLSocket`, which cannot half-close, and hides input from `poll`.

    Closing it sends nothing, so a forked child can do that without harm to its parent.
    """

    def __init__(self, raw: socket.socket, cipher: "Cipher") -> None:
        self._raw, self._cipher = raw, cipher
        self.fileno, self.shutdown, self.close = raw.fileno, raw.shutdown, raw.close
        self._unsent = memoryview(b"")  # what the socket has not taken of the last write
        self._write_size = 0  # of that write, before it was encrypted

    def shake_hands(self, timeout: float) -> bytes:
        """Return the server's first bytes. Only they show that it has accepted our certificate."""
        raw, cipher, deadline = self._raw, self._cipher, time.monotonic() + timeout
        greeting = b""
        while not (greeting or cipher.has_ended):
            raw.settimeout(max(0.001, deadline - time.monotonic()))
            raw.sendall(cipher.take_handshake())
            if not (data := raw.recv(HANDSHAKE_BYTES)):
                break
            try:
                greeting = cipher.decrypt(data)
            except TlsError:
                with suppress(OSError):
                    raw.send(cipher.take_handshake())
                raise
        return greeting

    def recv(self, size: int) -> bytes:
        """It may give a record more than `size`, so that nothing waits here unseen by `poll`."""
        if self._cipher.has_ended or not (data := self._raw.recv(size)):
            return b""
        if (data := self._cipher.decrypt(data)) or self._cipher.has_ended:
            return data
        raise BlockingIOError(errno.EAGAIN, "the rest of a TLS record is still to come")

    def send(self, data: bytearray) -> int:
        """Bytes count only once they have left, and must be offered again until then."""
        if not self._unsent:
            self._write_size = min(len(data), WRITE_BYTES)
            self._unsent = memoryview(self._cipher.encrypt(data[:WRITE_BYTES]))
        while self._unsent:
            self._unsent = self._unsent[self._raw.send(self._unsent) :]
        return self._write_size

    def sendall(self, data: bytearray) -> None:
        """For a socket that blocks."""
        self._raw.sendall(self._cipher.encrypt(data))


Stream: TypeAlias = socket.socket | TlsSocket


def open_socket(dial: Dial) -> tuple[Stream, bytes]:
    """A non-blocking socket and the first bytes from it. Raises the last address's error."""
    failure = OSError("the host has no address")
    addresses = socket.getaddrinfo(*dial.endpoint, type=socket.SOCK_STREAM)
    for (family, kind, _, _, address), timeout in dial.attempts(addresses):
        try:
            with ExitStack() as undo:
                sock = undo.enter_context(socket.socket(family, kind))
                sock.settimeout(timeout)
                sock.connect(address)
                tcp.tune(sock)
                stream, greeting = read_greeting(sock, dial, timeout)
                sock.setblocking(False)
                undo.pop_all()
                return stream, greeting
        except TlsError:
            raise  # it says more than the failure of the next address would
        except OSError as error:
            failure = error
    raise failure


def read_greeting(sock: socket.socket, dial: Dial, timeout: float) -> tuple[Stream, bytes]:
    """What to use from now on in place of the socket, and the first bytes from it."""
    try:
        if cipher := dial.new_cipher():
            stream = TlsSocket(sock, cipher)
            return stream, stream.shake_hands(timeout)
        return sock, sock.recv(GREETING_BYTES)
    except TimeoutError:
        raise NoGreeting from None


def wait_for_socket(descriptor: int, also_writable: bool, seconds: float) -> None:
    """Return when it is readable, or the time is up. `selectors` would add a tenth to a call."""
    if hasattr(select, "poll"):
        poll = select.poll()
        poll.register(descriptor, select.POLLIN | select.POLLOUT * also_writable)
        poll.poll(seconds * 1000)
    else:  # Windows, whose `select` has no limit on the descriptor's number
        select.select([descriptor], [descriptor] * also_writable, [], seconds)


class Doorbell:
    """One descriptor for another event loop to wait on, which outlasts the client's connections.

    It is readable when the socket is, and from `ring` until `answer`. The ringing is for messages
    that another thread has read from the socket.
    """

    def __init__(self, stream: Stream | None) -> None:
        self._selector = selectors.DefaultSelector()
        self.fileno = self._selector.fileno
        self._bell, self._button = socket.socketpair()
        self._selector.register(self._bell, selectors.EVENT_READ)
        self._is_ringing = False
        self._watched: Stream | None = None
        self.watch(stream)

    def watch(self, stream: Stream | None) -> None:
        """In place of the last one, which must still be open."""
        if self._watched:
            self._selector.unregister(self._watched)
        if stream:
            self._selector.register(stream, selectors.EVENT_READ)
        self._watched = stream

    def ring(self) -> None:
        if not self._is_ringing:
            self._button.send(b"!")
            self._is_ringing = True

    def answer(self) -> None:
        if self._is_ringing:
            self._is_ringing = False
            self._bell.recv(16)

    def close(self) -> None:
        for each in (self._selector, self._bell, self._button):
            each.close()
