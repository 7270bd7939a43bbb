"""One HTTP/1.1 request and its answer, for a WSGI app. h11 does the parsing."""

import io
import re
import time
from collections.abc import Callable, Iterable, Iterator
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from typing import Any
from urllib.parse import quote_from_bytes, unquote

import gevent
import h11

from router.net.tcp import Endpoint

MAX_LINE, MAX_HEADERS = 8_192, 100
CHUNKS_PER_TURN = 128  # of a body, after which other greenlets may run

App = Callable[..., Iterable[bytes]]

_END_OF_HEAD = re.compile(rb"\n\r?\n")
_NOT_ASCII = re.compile(rb"[\x80-\xff]+")
_TARGET = re.compile(r"(?:(?i:https?)://([^/?]+)|(?=/))([^?]*)\??(.*)")


class BadRequest(Exception):
    """Nothing that follows it on its connection can be trusted."""


class HeadTooLong(BadRequest):
    pass


def base_environ(endpoint: Endpoint, has_tls: bool) -> dict[str, Any]:
    return {
        "SERVER_NAME": endpoint.host,
        "SERVER_PORT": str(endpoint.port),
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": "https" if has_tls else "http",
        "wsgi.input": io.BytesIO(),  # whoever wants the body asks `Exchange.body` for it
    }


def read_head(receive: Callable[[bool], bytes], limit: int) -> tuple[bytes, bytes] | None:
    """Return a request's head and what came after it, or None if the caller sent no more.

    `receive` is told whether the request has begun, and gives no bytes at the end.
    """
    data = b""
    while not (end := _END_OF_HEAD.search(data, 0, limit)):
        if len(data) >= limit:
            raise HeadTooLong(f"the request's head is over {limit:,} bytes")
        if data and not data[:1].isalpha():
            raise BadRequest("the request is not plain HTTP")
        if more := receive(bool(data)):
            data = (data + more).lstrip(b"\r\n")
        elif data:
            raise BadRequest("the request's head is cut short")
        else:
            return None
    return data[: end.end()], data[end.end() :]


class Exchange:
    def __init__(self, head: bytes, rest: bytes, environ: dict[str, Any]) -> None:
        """Raises BadRequest."""
        if (line_end := head.index(b"\n")) >= MAX_LINE:
            raise BadRequest(f"the request's first line is over {MAX_LINE:,} bytes")
        if head.count(b"\n") > MAX_HEADERS + 2:
            raise BadRequest(f"the request has over {MAX_HEADERS} headers")
        # curl sends a query's letters as they were typed, which h11 would refuse.
        line = _NOT_ASCII.sub(lambda it: quote_from_bytes(it[0]).encode(), head[:line_end])
        self._parser = h11.Connection(h11.SERVER)
        self._parser.receive_data(line + head[line_end:] + rest)
        self.environ = environ = environ | _describe(self._next_event())
        self._is_modern = environ["SERVER_PROTOCOL"] != "HTTP/1.0"
        is_chunked = "HTTP_TRANSFER_ENCODING" in environ
        if is_chunked and ("CONTENT_LENGTH" in environ or not self._is_modern):
            raise BadRequest("a body in chunks needs HTTP/1.1, and no Content-Length")
        self.length = int(environ.get("CONTENT_LENGTH", 0))  # as far as the head tells
        self._is_read = not (is_chunked or self.length)
        self.expects_continue = self._parser.they_are_waiting_for_100_continue
        wishes = environ.get("HTTP_CONNECTION", "").lower().replace(",", " ").split()
        self._is_last = "close" in wishes or not (self._is_modern or "keep-alive" in wishes)

    @property
    def is_last(self) -> bool:
        """A body that was refused is never read, so its connection has to end."""
        return self._is_last or not self._is_read

    def body(self, receive: Callable[[], bytes]) -> Iterator[bytes]:
        """Raises BadRequest."""
        chunks = 0
        while not self._is_read:
            if (event := self._next_event()) is h11.NEED_DATA:
                self._parser.receive_data(receive())
            elif isinstance(event, h11.Data):
                yield event.data
                if not (chunks := chunks + 1) % CHUNKS_PER_TURN:
                    gevent.sleep(1e-6)  # with 0, no socket would be looked at
            else:
                self._is_read = True

    def rest(self) -> bytes:
        """What has come of the requests after this one."""
        return self._parser.trailing_data[0]

    def answer(self, app: App, is_last: bool = False) -> bytes:
        """The app must state the length of its answer, or give it in one piece."""
        started: list[Any] = []
        parts = app(self.environ, lambda *status_and_headers: started.extend(status_and_headers))
        try:
            body = b"".join(parts)
        finally:
            getattr(parts, "close", lambda: None)()
        status, headers = started
        if is_last or self.is_last:
            headers.append(("Connection", "close"))
        elif not self._is_modern:
            headers.append(("Connection", "keep-alive"))
        return _pack(status, headers, body)

    def _next_event(self) -> Any:
        try:
            return self._parser.next_event()
        except h11.RemoteProtocolError as error:
            why = str(error).replace("bytearray(b", "(")
            raise BadRequest(f"the request is malformed: {why:.200}") from None


def last_answer(status: int, content_type: str, text: str) -> bytes:
    """For a request that never reached the app."""
    length = str(len(body := text.encode()))
    headers = ("Content-Type", content_type), ("Content-Length", length), ("Connection", "close")
    return _pack(f"{status} {HTTPStatus(status).phrase}", headers, body)


def _describe(request: h11.Request) -> dict[str, str]:
    if not request.http_version.startswith(b"1."):
        raise BadRequest("only HTTP/1.1 and HTTP/1.0 are spoken here")
    if not (target := _TARGET.fullmatch(request.target.decode())):
        raise BadRequest("the request's target is neither a path nor a URL")
    environ = {
        "REQUEST_METHOD": request.method.decode(),
        "PATH_INFO": unquote(target[2] or "/", "latin-1"),
        "QUERY_STRING": target[3],
        "SERVER_PROTOCOL": f"HTTP/{request.http_version.decode()}",
    }
    for name, value in request.headers:
        if b"_" not in name:  # or it could pass for one with a dash
            key, text = name.decode().upper().replace("-", "_"), value.decode("latin-1")
            key = key if key in ("CONTENT_LENGTH", "CONTENT_TYPE") else f"HTTP_{key}"
            environ[key] = f"{environ[key]},{text}" if key in environ else text
    if target[1]:
        environ["HTTP_HOST"] = target[1]
    if environ.get("HTTP_EXPECT", "").lower() not in ("", "100-continue"):
        raise BadRequest("only Expect: 100-continue can be met")
    return environ


def _pack(status: str, headers: Iterable[tuple[str, str]], body: bytes) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers if name != "Date")
    head = f"HTTP/1.1 {status}\r\nDate: {_date(int(time.time()))}\r\n{lines}\r\n"
    return head.encode("latin-1") + body


@lru_cache(1)
def _date(second: int) -> str:
    return formatdate(second, usegmt=True)
