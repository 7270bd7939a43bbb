"""The client's state machine on a gevent socket, for one greenlet and one connection.

It has no thread and no timer, so that ten thousand of them cost nothing while they wait.
"""

import socket
import time
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

import gevent
import gevent.socket

from router.client.blocking.sockets import Stream, read_greeting
from router.client.calls.base import BaseClient
from router.client.connection.options import Options
from router.client.sending.sends import Send
from router.client.session import TICK, Session, Shell
from router.net import tcp

T = TypeVar("T")
P = ParamSpec("P")


class GreenClient:
    def __init__(self, options: Options) -> None:
        self.clock = time.monotonic
        self.session = Session(options, Shell(self))
        self.calls = BaseClient(self)
        self._channel = self.session.channel
        self._ticked_at = time.monotonic()
        self._channel.now = self._ticked_at
        (dial,) = self.session.start_dials()
        try:
            sock = gevent.socket.create_connection(dial.endpoint)
            tcp.tune(sock)
            stream, greeting = read_greeting(sock, dial, dial.timeout)
        except OSError as error:
            raise dial.explain(error) from None
        sock.settimeout(None)
        self._socket: Stream = stream
        self._readable = gevent.get_hub().loop.io(self._socket.fileno(), 1)
        self.session.connected(dial)
        self.session.receive(greeting)
        self.wait(self.session.first_connection.if_done)

    def step(self, action: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """What results is sent by the next `flush`."""
        return action(*args, **kwargs)

    start = step

    def own_session(self) -> Session:
        return self.session

    def send(self, begun: Iterable[Send]) -> Send:
        """See one of `calls` through to its end or its failure."""
        for send in begun:
            if self.wait(send.if_done).error:
                break
        return send

    def wait(self, attempt: Callable[[], T | None]) -> T:
        """Read until `attempt` gives something. A lost connection is an error."""
        while (value := attempt()) is None:
            try:
                self.flush()
                if self._read():
                    continue
                self.session.lost(None)
            except OSError as error:
                self.session.lost(error)
            raise self._channel.unknown_outcome()
        return value

    def flush(self) -> None:
        self._channel.now = now = time.monotonic()
        if now - self._ticked_at >= TICK:
            self._ticked_at = now
            self.session.tick()
        if outgoing := self._channel.outgoing:
            self._socket.sendall(outgoing)
            self._channel.written(len(outgoing))

    def leave(self) -> None:
        """Half-close, and read all that the server had accepted for us."""
        for consumer in self.session.consumers:
            consumer.close()
        self.flush()
        self._socket.shutdown(socket.SHUT_WR)
        while self._read():
            pass
        self.close()

    def close(self) -> None:
        self._readable.close()
        self._socket.close()

    def _read(self) -> bool:
        gevent.get_hub().wait(self._readable)  # a busy socket would never let the others run
        try:
            data = self._socket.recv(128 * 1024)
        except BlockingIOError:  # only a part of a TLS record has come
            return True
        self._channel.now = time.monotonic()
        self.session.receive(data)
        return bool(data)
