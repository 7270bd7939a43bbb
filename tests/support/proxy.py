"""A proxy on loopback that can tamper with what the server sends, and fail in several ways."""

import math
import socket
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from tests.support import raw


@dataclass(eq=False)
class _Pair:
    client: socket.socket
    server: socket.socket
    is_deaf: bool = False  # nothing more is passed on, not even the end of a stream

    def cut(self, keep_server_side=False):
        self.is_deaf |= keep_server_side
        for sock in (self.client,) if keep_server_side else (self.client, self.server):
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)


class Proxy:
    def __init__(self, port, tamper=lambda frame: frame, upload_rate=math.inf):
        """`tamper` turns each of the server's frames into the bytes to pass on."""
        self._upstream, self._tamper = port, tamper
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.cuts, self._upload_rate, self._swallows = 0, upload_rate, 0
        self._pairs, self._cuts_due, self._is_down = set(), {}, False
        _in_background(self._accept)

    def cut(self, keep_server_side=False):
        for pair in list(self._pairs):
            pair.cut(keep_server_side)

    def cut_after(self, direction, count):
        """End whichever connection speaks next "up" or "down", after `count` of those bytes.

        A negative count is from the end of what it says.
        """
        self._cuts_due[direction] = count

    def go_deaf(self):
        """Swallow all that the present connections send. New ones work."""
        for pair in list(self._pairs):
            pair.is_deaf = True

    def swallow_next(self):
        self._swallows = 1

    @contextmanager
    def down(self):
        self._is_down = True
        self.cut()
        yield
        self._is_down = False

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
            self._pairs.add(pair := _Pair(client, server, is_deaf=bool(self._swallows)))
            self._swallows = 0
            if not self._is_down:
                up = _in_background(self._pump, pair, "up", client, server, lambda frame: frame)
                self._pump(pair, "down", server, client, self._tamper)
                up.join()
            self._pairs.remove(pair)

    def _pump(self, pair, direction, source, sink, tamper):
        pending, ending = b"", socket.SHUT_RDWR
        with suppress(OSError):
            while data := source.recv(65_536):
                if direction == "up":
                    time.sleep(len(data) / self._upload_rate)
                whole = raw.split(pending := pending + data)
                pending = pending[sum(map(len, whole)) :]
                passed = b"" if pair.is_deaf else b"".join(map(tamper, whole))
                if passed and (count := self._cuts_due.pop(direction, None)) is not None:
                    self.cuts += 1
                    sink.sendall(passed[:count])
                    return pair.cut()
                sink.sendall(passed)
            ending = socket.SHUT_WR
        with suppress(OSError):
            if not pair.is_deaf:
                sink.shutdown(ending)


def _in_background(target, *arguments):
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread
