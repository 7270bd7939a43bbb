"""Closing a socket so that the last bytes arrive.

Input that meets a closed socket is answered with a reset, which destroys what is still unsent.
"""

import fcntl
import socket
import sys
import termios
import time
from contextlib import suppress

from gevent.socket import wait_read

MAX_LINGERING = 64
LINGER_SECONDS = 10
LINGER_SILENCE = 1


def unsent(sock: socket.socket) -> int:
    """The bytes that the kernel has taken from us, and the peer has not taken from it."""
    try:
        return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    except OSError:
        return 0


def hang_up(sock: socket.socket) -> None:
    """Close for good, even if a forked child still has the descriptor."""
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
    sock.close()


class Lingerer:
    def __init__(self) -> None:
        self._count = 0
        self._scrap = bytearray(65_536)

    def close(self, sock: socket.socket) -> None:
        """Say that we are done, and discard input until the peer is too, or has stopped reading."""
        self._count += 1
        try:
            sock.shutdown(socket.SHUT_WR)
            left, deadline = sys.maxsize, 0.0
            while self._discard(sock) and self._count <= MAX_LINGERING:
                if (still := unsent(sock)) < left:
                    left, deadline = still, time.monotonic() + LINGER_SECONDS
                if time.monotonic() > deadline or not (_speaks(sock) or unsent(sock)):
                    break
        except OSError:
            pass  # the peer is gone
        finally:
            self._count -= 1
            hang_up(sock)

    def _discard(self, sock: socket.socket) -> bool:
        """Return whether more may come."""
        try:
            return sock.recv_into(self._scrap) > 0
        except BlockingIOError:
            return True


def _speaks(sock: socket.socket) -> bool:
    try:
        wait_read(sock.fileno(), LINGER_SILENCE)
    except TimeoutError:
        return False
    return True
