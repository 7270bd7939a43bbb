"""One descriptor for another event loop to wait on, which outlasts the client's connections."""

import selectors
import socket

from router.client.blocking.tls_socket import Stream


class Doorbell:
    """It is readable when the socket is, and from `ring` until `answer`.

    The ringing is for messages that another thread has read from the socket.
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
