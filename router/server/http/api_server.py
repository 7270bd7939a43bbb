"""Accepting the API's connections, and answering the requests on each."""

import logging
import socket
from collections import OrderedDict
from contextlib import suppress

import gevent
import gevent.pool

from router.api.app import create_app
from router.api.call import Host
from router.core.accounts import Accounts
from router.core.counters import Log
from router.net import tcp
from router.server.http.handler import base_environ
from router.server.http.line import Bounds, HttpLine
from router.server.preflight import MAX_HTTP_CONNECTIONS
from router.server.sockets.closing import LingeringClose, hang_up
from router.server.sockets.listener import Listener
from router.server.sockets.tls import Tls


class ApiServer:
    def __init__(
        self, listener: Listener, host: Host, memory: int, log: Log, tls: Tls | None
    ) -> None:
        self._log, self._tls, self._bounds = log, tls, Bounds(memory)
        self._lines: OrderedDict[HttpLine, None] = OrderedDict()  # least recently used first
        self._greenlets, self._lingering = gevent.pool.Group(), LingeringClose()
        self._app = create_app(host, listener.is_loopback)
        self._environ = base_environ(listener.endpoint, bool(tls))
        listener.start(self._on_accept)

    def drop_all(self) -> None:
        """Their calls will never be answered, so the outcomes are unknown."""
        self._greenlets.kill()

    def set_accounts(self, accounts: Accounts) -> None:
        for line in self._lines:
            if line.admitted and not accounts.still_allow(*line.admitted):
                line.end()

    def _on_accept(self, sock: socket.socket, peer: str) -> None:
        if len(self._lines) >= MAX_HTTP_CONNECTIONS:
            if (oldest := next((line for line in self._lines if not line.admitted), None)) is None:
                return hang_up(sock)
            del self._lines[oldest]
            oldest.end()
        self._lines[line := HttpLine(sock, peer, self._bounds)] = None
        self._greenlets.spawn(self._serve, line, sock)
        return None

    def _serve(self, line: HttpLine, sock: socket.socket) -> None:
        try:
            with suppress(OSError):
                tcp.tune(sock)
                if stream := self._tls.accept(sock, line.peer) if self._tls else sock:
                    line.stream = stream
                    self._answer_all(line)
                    self._lingering.close(stream)
        except Exception as error:
            self._log(logging.ERROR, f"a request to the HTTP API failed: {error!r}")
        finally:
            self._lines.pop(line, None)
            hang_up(sock)

    def _answer_all(self, line: HttpLine) -> None:
        while line in self._lines:
            self._lines.move_to_end(line)
            if not line.answer_next(self._app, self._environ):
                break
            gevent.sleep(0)  # or a caller that pipelines would keep the others waiting
