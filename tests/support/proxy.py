"""A proxy on loopback that can tamper with what the server sends, and cut connections."""

import socket
import threading
from contextlib import suppress

from tests.support import raw


class Proxy:
    def __init__(self, port, tamper=lambda frame: frame):
        """`tamper` turns each of the server's frames into the bytes to pass on."""
        self._upstream, self._tamper = port, tamper
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = set()
        self._cuts_due = 0
        _in_background(self._accept)

    def cut(self):
        for sock in list(self._sockets):
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def cut_mid_frame(self):
        """End whichever connection speaks next, one byte short of the end of what it says."""
        self._cuts_due += 1

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                _in_background(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        with suppress(OSError), client, socket.socket() as server:
            server.connect(("127.0.0.1", self._upstream))
            for sock in client, server:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets |= {client, server}
            up = _in_background(self._pump, client, server, lambda frame: frame)
            self._pump(server, client, self._tamper)
            up.join()
            self._sockets -= {client, server}

    def _pump(self, source, sink, tamper):
        pending, ending = b"", socket.SHUT_RDWR
        with suppress(OSError):
            while data := source.recv(65_536):
                whole = raw.split(pending := pending + data)
                pending = pending[sum(map(len, whole)) :]
                passed = b"".join(map(tamper, whole))
                if self._cuts_due and passed:
                    self._cuts_due -= 1
                    sink.sendall(passed[:-1])
                    source.shutdown(socket.SHUT_RDWR)
                    break
                sink.sendall(passed)
            else:
                ending = socket.SHUT_WR
        with suppress(OSError):
            sink.shutdown(ending)


def _in_background(target, *arguments):
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread
