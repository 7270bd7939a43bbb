"""One connection to the API, and the bounds that all of them share."""

import json
import math
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

import gevent
from gevent.socket import wait_read, wait_write

from router.api.app import LINE
from router.api.call import ApiError
from router.core.accounts import Account
from router.core.broker import Broker
from router.core.large_memory import STALLED_SECONDS
from router.core.shares import Shares
from router.server.http.handler import App, BadRequest, Exchange, last_answer, read_head
from router.server.sockets.tls_stream import Stream, TlsStream

MAX_HEAD = 32_768
MAX_WAITING = 1_536
UNCOUNTED = 16_384  # bytes of bodies, for each request
IDLE_SECONDS, STALL_SECONDS = 75.0, 10.0  # between requests, and in the middle of one


class Bounds:
    def __init__(self, memory: int) -> None:
        self.free = memory
        self.holders: dict[HttpLine, None] = {}
        self.scratch = memoryview(bytearray(UNCOUNTED))  # for whichever is receiving
        self._waits: tuple[object, Shares] | None = None

    def waits(self, broker: Broker) -> Shares:
        """Each takeover brings a new broker, whose status is to tell of the refusals."""
        if not self._waits or self._waits[0] is not broker.counters:
            shares = Shares("HTTP waits", MAX_WAITING, broker.counters, broker.scheduler)
            self._waits = broker.counters, shares
        return self._waits[1]

    def make_room(self, size: int) -> bool:
        """A caller that has stalled, in sending its body or in reading its answer, gives way."""
        since = monotonic() - STALLED_SECONDS
        for line in list(self.holders) if size > self.free else ():
            if size > self.free and line.blocked_at < since:
                line.end()
        return size <= self.free


class HttpLine:
    """`api.call.Line` says what the app may ask of it."""

    def __init__(self, sock: socket.socket, peer: str, bounds: Bounds) -> None:
        self.stream: Stream = sock
        self.peer, self._sock, self._bounds = peer, sock, bounds
        self.blocked_at = math.inf  # since when it has waited for its socket
        self.admitted: tuple[Account, str] | None = None  # with the token's hash, during a call
        self._exchange: Exchange | None = None
        self._incoming, self._is_ended = b"", False
        self._reserved, self._undo = 0, list[Callable[[], object]]()

    def answer_next(self, app: App, environ: dict[str, Any]) -> bool:
        """Read a request and answer it. Return whether another may follow."""
        try:
            if not (head := read_head(self._read, MAX_HEAD)):
                return False
            self._exchange = exchange = Exchange(*head, environ | {LINE: self})
            answer = exchange.answer(app)
            self.admitted = None  # so a caller that does not read can be made to give way
            self._write(answer)
            self._undo.clear()
        except BadRequest as error:
            text = json.dumps(ApiError("bad_value", str(error)).body) + "\n"
            self._write(last_answer(400, "application/json", text))
            return False
        finally:
            self._exchange = None
            self._release()
            while self._undo:
                self._undo.pop()()
        self._incoming = exchange.rest() + self._incoming
        return not exchange.is_last

    def end(self) -> None:
        """From another greenlet. Whatever it waits for on its socket then fails."""
        self._is_ended = True
        self._release()
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)

    def admit(self, account: Account, token_hash: str) -> None:
        self.admitted = account, token_hash

    def reserve(self, size: int) -> bool:
        counted = max(0, self._reserved + size - UNCOUNTED) - max(0, self._reserved - UNCOUNTED)
        if not self._bounds.make_room(counted):
            return False
        self._reserved, self._bounds.free = self._reserved + size, self._bounds.free - counted
        if counted:
            self._bounds.holders[self] = None
        return True

    def read_body(self, limit: int) -> bytes:
        exchange, body = self._exchange, bytearray()
        assert exchange is not None
        if exchange.length > limit:
            raise _too_large(limit)
        try:
            if exchange.expects_continue:
                self._write(b"HTTP/1.1 100 Continue\r\n\r\n")
            for chunk in exchange.body(self._read):
                if len(body) + len(chunk) > limit:
                    raise _too_large(limit)
                if not self.reserve(len(chunk)):
                    raise ApiError("busy", "the memory for bodies is in use")
                body += chunk
        except BadRequest as error:
            raise ApiError("bad_value", str(error)) from None
        except TimeoutError:
            raise ApiError("too_slow", f"none of the body came for {STALL_SECONDS:g} s") from None
        return bytes(body)

    def waits(self, broker: Broker) -> Shares:
        return self._bounds.waits(broker)

    @contextmanager
    def watching(self, on_gone: Callable[[], object]) -> Iterator[None]:
        def look() -> None:
            if self.is_gone():
                on_gone()
            if self._is_ended or len(self._incoming) >= MAX_HEAD:
                watcher.stop()

        watcher = gevent.get_hub().loop.io(self._sock.fileno(), 1)
        watcher.start(look)
        try:
            yield
        finally:
            watcher.close()

    def is_gone(self) -> bool:
        """The end can be seen only by reading all that came before it."""
        while len(self._incoming) < MAX_HEAD and self._receive():
            pass
        return self._is_ended

    def if_unsent(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def _read(self, has_begun: bool = True) -> bytes:
        """Wait for some bytes, or for the end. What is held back keeps `is_gone` within bounds."""
        while not (self._incoming or self._is_ended):
            if not (isinstance(self.stream, TlsStream) and self.stream.has_input):
                self._wait(wait_read, STALL_SECONDS if has_begun else IDLE_SECONDS)
            self._receive()
        data, self._incoming = self._incoming[:UNCOUNTED], self._incoming[UNCOUNTED:]
        return data

    def _receive(self) -> bool:
        """Return whether anything came."""
        try:
            count = 0 if self._is_ended else self.stream.recv_into(self._bounds.scratch)
        except BlockingIOError:
            return False
        except OSError:
            count = 0
        self._incoming += self._bounds.scratch[:count]
        self._is_ended = not count
        return bool(count)

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            with suppress(BlockingIOError):
                rest = rest[self.stream.send(rest) :]
            if rest:
                self._wait(wait_write, STALL_SECONDS)

    def _wait(self, wait: Callable[..., None], seconds: float) -> None:
        self.blocked_at = monotonic()
        try:
            wait(self._sock.fileno(), seconds)
        finally:
            self.blocked_at = math.inf

    def _release(self) -> None:
        self._bounds.free += max(0, self._reserved - UNCOUNTED)
        self._reserved = 0
        self._bounds.holders.pop(self, None)


def _too_large(limit: int) -> ApiError:
    return ApiError("too_large", f"the body is over the limit of {limit:,} bytes")
