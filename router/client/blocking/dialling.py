"""Opening a socket to a server."""

import socket
from contextlib import ExitStack

from router.client.dialer import GREETING_BYTES, Dial, NoGreeting
from router.wire import tcp


def open_socket(dial: Dial) -> tuple[socket.socket, bytes]:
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
                greeting = _read_greeting(sock)
                sock.setblocking(False)
                undo.pop_all()
                return sock, greeting
        except OSError as error:
            failure = error
    raise failure


def _read_greeting(sock: socket.socket) -> bytes:
    try:
        return sock.recv(GREETING_BYTES)
    except TimeoutError:
        raise NoGreeting from None
