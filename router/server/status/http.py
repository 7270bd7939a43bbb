"""Serving the admin app from the router's own loop, without letting it take the loop over."""

import io
import logging
import socket
from contextlib import ExitStack, suppress
from functools import partial

import gevent
import gevent.socket
from gevent.lock import Semaphore

from router.core.counters import Log
from router.server.http.handler import (
    BadRequest,
    Exchange,
    HeadTooLong,
    base_environ,
    last_answer,
    read_head,
)
from router.server.pacing import Pacer
from router.server.sockets.closing import LingeringClose, hang_up
from router.server.sockets.listener import Listener
from router.server.sockets.tls import Tls
from router.server.sockets.tls_stream import Stream, TlsStream
from router_admin.access import LACKS_CERTIFICATE, FindReader
from router_admin.app import create_app
from router_admin.source import Source

MAX_CLIENTS = 32  # one more ends the oldest, so idle clients cannot shut out a probe
MAX_HEAD = 16_384
MAX_ANSWERING = 4
DEADLINE, ANSWER_DEADLINE = 10.0, 60.0  # for the request to come, and for its answer to leave

_PROBES = "/healthz", "/readyz"


class AdminServer:
    """One request per connection. A request's body is never read."""

    def __init__(
        self,
        listener: Listener,
        source: Source,
        pacer: Pacer,
        find_reader: FindReader | None,
        log: Log,
        tls: Tls | None = None,
    ) -> None:
        self._log, self._tls = log, tls
        self._clients: dict[gevent.Greenlet[..., None], None] = {}
        self._lingering = LingeringClose()
        self._pacer, self._answering = pacer, Semaphore(MAX_ANSWERING)
        self._app = create_app(source, find_reader, loopback=listener.is_loopback)
        self._environ = base_environ(listener.endpoint, bool(tls)) | {"wsgi.errors": _ErrorLog(log)}
        listener.start(self._on_accept)

    def close(self) -> None:
        gevent.killall(list(self._clients))

    def _on_accept(self, sock: socket.socket, peer: str) -> None:
        if len(self._clients) >= MAX_CLIENTS:
            oldest = next(iter(self._clients))
            del self._clients[oldest]
            oldest.kill(block=False)
        self._clients[gevent.spawn(self._serve, sock, peer)] = None

    def _serve(self, sock: socket.socket, peer: str) -> None:
        if not self._tls:
            sock = gevent.socket.socket(fileno=sock.detach())
        try:
            with suppress(OSError):
                with gevent.Timeout(DEADLINE, TimeoutError):
                    client = self._tls.accept(sock, peer, lenient=True) if self._tls else sock
                    if client is None:
                        return
                    exchange = self._read(client)
                if exchange:
                    self._answer(client, exchange)
                sock.setblocking(False)
                self._lingering.close(client)
        except Exception as error:  # the router is none the worse for it
            self._log(logging.ERROR, f"a request to the status server failed: {error!r}")
        finally:
            self._clients.pop(gevent.getcurrent(), None)  # type: ignore[call-overload]
            hang_up(sock)

    def _lacks_certificate(self, client: Stream) -> bool:
        is_due = self._tls is not None and self._tls.demands_certificate
        return is_due and not (isinstance(client, TlsStream) and client.has_certificate())

    def _read(self, client: Stream) -> Exchange | None:
        environ = self._environ | {LACKS_CERTIFICATE: self._lacks_certificate(client)}
        try:
            head = read_head(partial(_receive, client), MAX_HEAD)
            return head and Exchange(*head, environ)
        except BadRequest as error:
            status = 431 if isinstance(error, HeadTooLong) else 400
            client.sendall(last_answer(status, "text/plain; charset=utf-8", f"{error}\n"))
            return None

    def _answer(self, client: Stream, exchange: Exchange) -> None:
        with gevent.Timeout(ANSWER_DEADLINE, TimeoutError), ExitStack() as stack:
            if exchange.environ["PATH_INFO"] not in _PROBES:  # which are cheap, and do not queue
                stack.enter_context(self._answering)
                stack.enter_context(self._pacer.turn())
            client.sendall(exchange.answer(self._app, is_last=True))


class _ErrorLog(io.StringIO):
    def __init__(self, log: Log) -> None:
        self._log = log

    def write(self, text: str) -> int:
        self._log(logging.ERROR, text.rstrip())
        return len(text)


def _receive(client: Stream, _: bool) -> bytes:
    if not isinstance(client, TlsStream):  # which waits by itself
        gevent.socket.wait_read(client.fileno())
    return client.recv(MAX_HEAD)
